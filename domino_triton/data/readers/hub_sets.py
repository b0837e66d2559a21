"""Data sets by their names on the Hugging Face hub: ORG/NAME[@REVISION][:CONFIG][:SPLIT]."""

import re
from pathlib import Path

from ...models.hub import download_failure
from .files import KINDS, suffix_of
from .splits import DOCUMENTS, read_card, wanted_split

_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?(?P<choices>(:[^:]+){0,2})"
)


def _parts(name: str) -> re.Match[str] | None:
    """None for a path: one that begins with a folder that exists, or ends as a data file does."""
    parts = _NAME.fullmatch(name)
    if parts is None or Path(name).exists():
        return None
    repo = Path(parts["repo"])
    return (
        parts
        if parts["revision"] or not (repo.parent.exists() or suffix_of(repo) in KINDS)
        else None
    )


def is_on_hub(name: str) -> bool:
    return _parts(name) is not None


def _snapshot(parts: re.Match[str], patterns: list[str], token: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        repo, revision = parts["repo"], parts["revision"]
        folder = snapshot_download(
            repo, repo_type="dataset", allow_patterns=patterns, revision=revision, token=token
        )
        return Path(folder)
    except Exception as error:  # The hub's client raises a dozen kinds.
        reason = download_failure(error, token)
        raise FileNotFoundError(
            f"data {parts[0]!r} is not a file, a folder or a data set on the hub ({reason}); "
            "a gated or private one needs an access token"
        ) from None


def pinned(name: str, token: str | None) -> str:
    """A hub name with today's commit in it, so that a run resumes on the same data. A path stays as it is."""
    parts = _parts(name)
    if parts is None:
        return name
    commit = _snapshot(parts, ["README.md"], token).name
    return (
        f"{parts['repo']}@{commit}{parts['choices']}"
        if re.fullmatch(r"[0-9a-f]{40}", commit)
        else name
    )


def download(name: str, held_out: bool, token: str | None) -> tuple[Path, list[str]]:
    """A data set's folder, and the choices to make in it. If its card lists splits, only one is fetched."""
    parts = _parts(name)
    assert parts is not None
    choices = parts["choices"].split(":")[1:]
    card = read_card(_snapshot(parts, ["README.md"], token), choices)
    if card is None or not card.splits:
        within = card.within if card else ""
        patterns = [f"{within}*{suffix}*" for suffix in KINDS if suffix not in DOCUMENTS]
    else:
        split = wanted_split(Path(parts["repo"]), list(card.splits), card.split, held_out)
        patterns = [
            pattern.replace("**/", "*") for pattern in card.splits[split]
        ]  # The client's * crosses folders.
        choices = choices if card.split else [*choices, split]
    return _snapshot(parts, patterns, token), choices
