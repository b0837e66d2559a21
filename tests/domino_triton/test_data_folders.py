"""Which files `--data` and `--eval-data` mean: folders, splits, the hub, and mixes."""

import shutil
import warnings
from collections import Counter

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects
from hypothesis import given
from hypothesis import strategies as st

from domino_triton.data.packing import pack
from domino_triton.data.tokens.corpus import Corpus
from domino_triton.run.job import prepare
from domino_triton.run.settings import Settings
from domino_triton.run.sources import RunSources
from tests.records import as_bytes, corpus_in, documents, lines, write

CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: "b*"}, {split: test, path: a.jsonl}]
- config_name: other
  data_files: [{split: train_sft, path: "other/**/s*"}, {split: train_gen, path: other/g.jsonl}]
---
"""


def fill(folder, *names):
    """Each file holds its own name."""
    for name in names:
        write(folder / name, lines({"text": name}) if ".json" in name else name)
    return folder


def texts(corpus):
    return [
        bytes(corpus.document(number)[:-1].tolist()).decode() for number in range(corpus.documents)
    ]


def sources(data, eval_data=()):
    return RunSources(Settings(data=tuple(map(str, data)), eval_data=tuple(map(str, eval_data))))


@pytest.mark.parametrize(
    ("train", "held_out", "card"),
    [
        ("train.jsonl", "test.jsonl", "About"),
        ("Train.jsonl", "TestData.jsonl", "About"),
        (
            "data/train_sft-00000-of-00001.jsonl",
            "data/validation-00000-of-00001-0a1b2c3d4e.jsonl",
            "About",
        ),
        ("train/eval-harness.jsonl", "dev/0.jsonl", "About"),
        ("train/a.md", "test/a.md", "About"),
        ("chats.jsonl", "chats_test.jsonl", "About"),
        ("wiki.train.txt", "wiki.valid.txt", "About"),
        ("b.jsonl", "a.jsonl", CARD),
        (
            "en/train.jsonl",
            "en/test.jsonl",
            "---\nconfigs: [{config_name: en, data_dir: ./en}]\n---\n",
        ),
    ],
    ids=range(9),
)
def test_a_data_sets_folder_gives_one_split(train, held_out, card, tmp_path):
    write(fill(tmp_path, train, held_out) / "README.md", card)
    with pytest.warns(match="has splits: took .* left out"):
        assert documents(tmp_path) == as_bytes(train)
        both = sources([tmp_path], [tmp_path])
        assert (texts(both.data), texts(both.eval_data)) == ([train], [held_out])


def test_a_configuration_and_a_split_are_chosen_by_name(tmp_path):
    write(
        fill(tmp_path, "a.jsonl", "b.jsonl", "other/s.jsonl", "other/g.jsonl", "raw.zip")
        / "README.md",
        CARD,
    )
    for choice, name in (
        ("", "b.jsonl"),
        (":test", "a.jsonl"),
        (":other:train_sft", "other/s.jsonl"),
    ):
        assert documents(f"{tmp_path}{choice}") == as_bytes(name)
    for choice in ":other", ":other:train":
        with pytest.raises(ValueError, match="has the splits train_sft, train_gen; choose one"):
            documents(f"{tmp_path}{choice}")
    with pytest.raises(
        ValueError, match=r"extra.jsonl is in none of the splits that README.md lists"
    ):
        documents(fill(tmp_path, "extra.jsonl"))


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["billing_faq.jsonl", "dev_tools_faq.jsonl"], "dev_tools_faq.jsonl may be held out"),
        (["dev_tools_faq.jsonl", "train.jsonl"], "dev_tools_faq.jsonl may be held out"),
        (["a.jsonl", "test_kitchen/b.jsonl"], "b.jsonl may be held out"),
        (
            ["dev_tools_faq.jsonl", "test_kitchen.jsonl"],
            "has the splits validation, test; choose one",
        ),
        (
            ["extra.jsonl", "test.jsonl", "train.jsonl"],
            "extra.jsonl lies beside a data set's splits",
        ),
        (["extra.txt", "test.txt", "train.txt"], "extra.txt lies beside a data set's splits"),
    ],
)
def test_a_folder_that_leaves_a_doubt_is_refused_and_the_way_out_works(names, doubt, tmp_path):
    with pytest.raises(ValueError, match=doubt):
        documents(fill(tmp_path, *names))
    assert documents(f"{tmp_path}:all") == as_bytes(*names)
    if names[-1].startswith("train"):
        assert documents(f"{tmp_path}:train") == as_bytes(names[-1])


def test_documents_are_not_taken_for_splits(tmp_path):
    names = (
        "a.txt",
        "night train.txt",
        "README.md",
        "test/a.py",
        "test_train.py",
        "the test of time.txt",
        "train.py",
    )
    assert documents(fill(tmp_path, *names)) == as_bytes(*names)


def test_what_made_or_describes_the_records_is_not_trained_on(tmp_path):
    fill(tmp_path, "a.jsonl", "NOTES.md", "README.md", "requirements.txt", "scrape.py", "~$a.xlsx")
    with pytest.warns(match=r"left out 1 script\(s\) beside records, such as .*scrape.py"):
        assert documents(tmp_path) == as_bytes("a.jsonl")
    with pytest.raises(ValueError, match="has 11 scripts, and records"):
        documents(fill(tmp_path, *(f"{number}.py" for number in range(10))))


def test_links_are_followed_once_and_what_cannot_be_read_is_refused(tmp_path):
    folder = fill(tmp_path, "set/a.txt", "elsewhere/b.txt") / "set"
    for name, target in ("more", "../elsewhere"), ("same", "../elsewhere"), ("loop", "."):
        (folder / name).symlink_to(target)
    assert documents(folder) == as_bytes("set/a.txt", "elsewhere/b.txt")
    with pytest.raises(ValueError, match=r"rest.zip is a .zip file"):
        documents(fill(folder, "rest.zip"))
    (folder / "gone.jsonl").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"gone.jsonl is a broken link to nowhere"):
        documents(folder)


@pytest.mark.parametrize(
    "alias",
    [None, shutil.copy, lambda file, to: to.symlink_to(file)],
    ids=["itself", "copy", "link"],
)
def test_held_out_files_are_never_trained_on(alias, tmp_path):
    folder = fill(tmp_path / "data", "a.jsonl", "sub/b.jsonl")
    held_out = folder / "sub/b.jsonl"
    if alias:
        alias(held_out, tmp_path / "c.jsonl")
        held_out = tmp_path / "c.jsonl"
    for data in [folder], [folder / "a.jsonl", folder / "sub/b.jsonl"]:
        with pytest.warns(match=r"left 1 file\(s\) of --eval-data out of training"):
            assert texts(sources(data, [held_out]).data) == ["a.jsonl"]
    for data, eval_data in ([folder], [folder]), ([folder / "sub"], [held_out]):
        with pytest.raises(
            ValueError, match="is in --eval-data too, so nothing is left to train on"
        ):
            sources(data, eval_data).data  # noqa: B018


COMMIT = "1234567890" * 4


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A download that notes what it is asked, and serves the folder "served" as org/set."""

    def download(name, repo_type, allow_patterns, revision, token):
        asked.append((revision, token))
        if (name, repo_type) != ("org/set", "dataset"):
            raise PermissionError(f"401 for Bearer {token}")
        names = [
            path.relative_to(served).as_posix() for path in served.rglob("*") if path.is_file()
        ]
        for each in filter_repo_objects(names, allow_patterns=allow_patterns):
            write(tmp_path / COMMIT / each, (served / each).read_bytes())
        return str(tmp_path / COMMIT)

    asked = []
    served = tmp_path / "served"
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return asked


def test_a_data_set_on_the_hub_is_fetched_a_split_at_a_time_and_pinned(hub, tmp_path):
    write(
        fill(tmp_path / "served", "a.jsonl", "b.jsonl", "other/s.jsonl", "other/g.jsonl")
        / "README.md",
        CARD,
    )
    job = prepare(Settings(data=("org/set",), eval_data=("org/set",), token="secret", device="cpu"))
    assert (texts(job.data), texts(job.eval_data)) == (["b.jsonl"], ["a.jsonl"])
    assert job.settings.data == (f"org/set@{COMMIT}",)
    assert set(hub) == {
        (None, "secret"),
        (COMMIT, "secret"),
    }
    assert not (tmp_path / COMMIT / "other").exists()
    assert texts(sources(["org/set@v2:other:train_sft"]).data) == ["other/s.jsonl"]
    assert ("v2", None) in hub
    with pytest.raises(
        FileNotFoundError, match=r"'org/gated' is not a file, a folder or a data set.*Bearer \*\*\*"
    ):
        prepare(Settings(data=("org/gated",), token="secret", device="cpu"))
    hub.clear()
    for typo in "served/c", "org/c.jsonl":
        with pytest.raises(FileNotFoundError, match=f"data file {typo} does not exist"):
            documents(typo)
    assert not hub


def test_a_hub_set_with_no_card_goes_by_its_files_names(hub, tmp_path):
    fill(tmp_path / "served", "train.jsonl", "test.jsonl", "set.py", "README.md")
    both = sources(["org/set"], ["org/set"])
    assert (texts(both.data), texts(both.eval_data)) == (["train.jsonl"], ["test.jsonl"])


def test_the_real_client_finds_a_data_set_in_its_cache_offline(tmp_path, monkeypatch):
    repo = tmp_path / "datasets--org--set"
    write(repo / "refs/main", COMMIT)
    write(fill(repo / "snapshots" / COMMIT, "a.jsonl", "b.jsonl") / "README.md", CARD)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert texts(sources(["org/set"]).data) == ["b.jsonl"]


@given(
    st.lists(
        st.tuples(st.integers(1, 6), st.sampled_from([0.1, 0.25, 1, 3])), min_size=1, max_size=3
    )
)
def test_a_mix_keeps_its_shares_all_along_and_an_epoch_shows_everything(tmp_path_factory, sets):
    folder = tmp_path_factory.mktemp("mix")
    weights = [weight for _, weight in sets]
    corpora = []
    for number, (rows, _) in enumerate(sets):
        records = ({"input_ids": [number, row], "labels": [-100, row]} for row in range(rows))
        corpora.append(corpus_in(write(folder / f"{number}.jsonl", lines(*records)), files={}))
    mix = pack(Corpus.mixed(corpora, weights), 2, 0)
    seen = list(map(tuple, mix.batch(range(2 * mix.per_epoch), 2 * mix.per_epoch)[0].tolist()))
    epoch = Counter(seen[: mix.per_epoch])
    assert epoch.keys() == {
        (number, row) for number, (rows, _) in enumerate(sets) for row in range(rows)
    }
    assert min(epoch.values()) == 1
    for number, weight in enumerate(weights):
        own = [epoch[number, row] for row in range(sets[number][0])]
        assert max(own) - min(own) <= 1
        assert abs(sum(own) - mix.per_epoch * weight / sum(weights)) < len(sets)
        for count in range(len(seen)):
            assert abs(
                sum(row[0] == number for row in seen[:count]) - count * sum(own) / mix.per_epoch
            ) < len(sets)


def test_a_mixs_fingerprint_follows_its_shares(tmp_path):
    names = tuple(str(fill(tmp_path, name) / name) for name in ("a.txt", "b.txt"))
    with warnings.catch_warnings(action="error"):
        found = [
            RunSources(Settings(data=names, data_weights=w)).data.fingerprint
            for w in ((), (1, 3), (2, 6), (3, 1))
        ]
    assert len(set(found)) == 3 and found[1] == found[2]
