"""Reads Kimi's and Moonlight's tokenizer, which is published as a tiktoken vocabulary and code.

The code is never run. It adds a pattern that splits text into words, without which transformers
would take another, and so give other tokens. Later revisions also prepare a chat's tools.
"""

import base64
import json
from functools import lru_cache, partial
from typing import Any

from .hub import CONFIG
from .tokenizer_files import SETTINGS, Files

VOCABULARY = "tiktoken.model"
MODULES = ("tokenization_kimi.py", "tokenization_moonshot.py")
_TYPESCRIPT = "tools_ts_str"  # a template's variable, which Kimi K2.5's code fills

_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def is_kimis(files: Files) -> bool:
    """Whether the files have only a tiktoken vocabulary, and code that spells out `WORDS`."""
    if VOCABULARY not in files or "tokenizer.json" in files:
        return False
    return bool(_code(files))


def _code(files: Files) -> bytes:
    sources = [files[name] for name in MODULES if name in files]
    return next((each for each in sources if all(word.encode() in each for word in WORDS)), b"")


def prepare_chats_as_its_code(tokenizer: Any, files: Files) -> None:
    """Gives a tokenizer from `without_code` what the code's `apply_chat_template` does."""
    code = _code(files)
    if b"def apply_chat_template" in code:
        # A subclass would be saved under its own name, which transformers could not load.
        tokenizer.apply_chat_template = partial(_apply_chat_template, tokenizer, code)


def _apply_chat_template(
    tokenizer: Any,
    code: bytes,
    conversation: Any,
    tools: Any = None,
    *positional: Any,
    **options: Any,
) -> Any:
    if b"deep_sort_dict(tools)" not in code:
        raise ValueError(
            "the tokenizer's code changes chats in a way that we do not know, and is never run; "
            "give a tokenizer that has a tokenizer.json"
        )
    if tools and _TYPESCRIPT.encode() in code and not options.get(_TYPESCRIPT):
        template = tokenizer.get_chat_template(options.get("chat_template"), tools)
        if _TYPESCRIPT in template:
            raise ValueError(
                "the tokenizer's code declares tools in TypeScript, and is never run; "
                f"give that text as {_TYPESCRIPT!r} in the record's 'chat_template_kwargs'"
            )
    apply = type(tokenizer).apply_chat_template
    return apply(tokenizer, conversation, _with_sorted_keys(tools), *positional, **options)


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_sorted_keys, value))
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return value


def without_code(files: Files, settings: dict[str, Any]) -> dict[str, bytes]:
    """Returns the same tokenizer as files that transformers reads. `settings` are its own."""
    from tokenizers import AddedToken, Tokenizer

    tokenizer = Tokenizer.from_str(_converted(files[VOCABULARY]))
    added = {int(number): each for number, each in settings.get("added_tokens_decoder", {}).items()}
    first = tokenizer.get_vocab_size()
    if max(added, default=0) >= first + 2**16:
        raise ValueError(
            f"{SETTINGS} has token {max(added)}, far beyond the {first} in {VOCABULARY}"
        )
    for number in range(first, max(added, default=0) + 1):
        token = added.get(number, {"content": f"<|reserved_token_{number}|>"})
        special = token.get("special", True)
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, special=special)])

    kept = {name: value for name, value in settings.items() if name != "auto_map"}
    others = {name: data for name, data in files.items() if name not in (VOCABULARY, CONFIG)}
    return others | {
        "tokenizer.json": tokenizer.to_str().encode(),
        SETTINGS: json.dumps(kept | {"tokenizer_class": "PreTrainedTokenizerFast"}).encode(),
    }


@lru_cache(1)
def _converted(vocabulary: bytes) -> str:
    """Returns a tokenizer.json. Each line of `vocabulary` has a token in base64, and its rank."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    try:
        rows = [line.split() for line in vocabulary.splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    except ValueError as error:
        raise ValueError(f"{VOCABULARY} has a line that is no token and rank: {error}") from None
    if len(ranks) < 256 or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{VOCABULARY} lacks some ranks; download it again")
    converter: Any = TikTokenConverter(pattern="|".join(WORDS))
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own needs the tiktoken package.
    return converter.converted().to_str()
