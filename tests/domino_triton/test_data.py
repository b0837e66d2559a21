"""Files and folders, as people save them."""

import bz2
import csv
import errno
import gzip
import io
import json
import lzma
import os
import struct
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from domino_triton.data import corpus as corpus_module
from domino_triton.data import readers, store, tokens, workers
from domino_triton.data.corpus import prepare_corpus
from domino_triton.data.files import DataFile
from domino_triton.data.packing import Samples
from tests.records import BYTES, as_bytes, documents, lines, write

TEXTS = ["The mill, caf\xe9 \U0001f30a", "line one\n\n  line\u2028two", "x"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
SAVED_AS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16BE with no BOM": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd in two frames": lambda text: b"".join(zstd(part) for part in (text[:9], text[9:])),
}


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(save, tmp_path):
    array = json.dumps([{"text": text, "id": 1} for text in TEXTS], indent=2)
    assert documents(write(tmp_path / "A.JSONL", save(LINES.replace("\n", "\n\n")))) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "b.json.GZ", save(array))) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "c.TXT", save("\n".join(TEXTS)))) == as_bytes("\n".join(TEXTS))
    assert documents(write(tmp_path / "d.csv.zst", save(table([["id", "text"], *enumerate(TEXTS)])))) == as_bytes(
        *TEXTS
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"text": "a", "score": NaN}{"text": "b"}\n\ufeff{"text": "c"},\n',
        '{"text": "a"}\n{\n "text": "b"\n}\n{"text":\n"c"}',
        '[{"text": "a"},\n{"text": "b"},\n]\n[{"text": "c"}]',
    ],
)
def test_json_records_however_they_are_laid_out(text, tmp_path):
    assert documents(write(tmp_path / "a.json", text)) == as_bytes(*"abc")


@pytest.mark.parametrize("name", ["a.jsonlines", "a.jsonl.1", "shard_aa", "a.jsonl.2.gz", "a.json-00001-of-00002"])
def test_json_lines_under_any_name(name, tmp_path):
    assert documents(write(tmp_path / name, LINES)) == documents(tmp_path) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "notes", "{see below}")) == as_bytes("{see below}")
    with pytest.warns(match="begins as JSON, but is learnt as text"):
        assert documents(write(tmp_path / "a.txt", LINES)) == as_bytes(LINES.strip())


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "sep=;\n", "Exported today\n\n"])
def test_a_spreadsheets_table(delimiter, title, tmp_path):
    rows = [["", " Text ", "note"], *([n, text, "a, b; c"] for n, text in enumerate(TEXTS)), ["", "", ""]]
    assert documents(write(tmp_path / "a.csv", title + table(rows, delimiter))) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "b.csv", table([["text"], ["007"], ["NA"]]))) == as_bytes("007", "NA")


def save_to_disk(folder, texts):
    """The layout that `datasets` writes."""
    folder.mkdir(parents=True)
    for name, rows in ("data-00000-of-00001.arrow", texts), ("cache-0123abcd.arrow", ["mapped"]):
        with pyarrow.ipc.new_stream(folder / name, (made := pyarrow.table({"text": rows})).schema) as stream:
            stream.write(made)
    for name in "state.json", "dataset_info.json":
        write(folder / name, '{"_split": null}')


def test_arrow(tmp_path):
    pyarrow.feather.write_feather(pyarrow.table({"text": TEXTS}), tmp_path / "a.feather")
    for split, texts in ("train", TEXTS), ("test", ["held out"]):
        save_to_disk(tmp_path / "set" / split, texts)
    write(tmp_path / "set/dataset_dict.json", '{"splits": ["train", "test"]}')
    assert documents(tmp_path / "a.feather") == documents(tmp_path / "set/train") == as_bytes(*TEXTS)
    with pytest.warns(match="took its train split"):
        assert documents(tmp_path / "set") == as_bytes(*TEXTS)


CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: "b*"}, {split: test, path: a.jsonl}]
---
"""


@pytest.mark.parametrize(
    ("train", "held_out", "card"),
    [
        ("train.jsonl", "test.jsonl", "About"),
        ("data/train_sft-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "About"),
        ("train/eval-harness.jsonl", "dev/0.jsonl", "About"),
        ("chats.jsonl", "chats_test.jsonl", "About"),
        ("wiki.train.txt", "wiki.valid.txt", "About"),
        ("b.jsonl", "a.jsonl", CARD),
    ],
    ids=range(6),
)
def test_a_data_sets_folder_gives_one_split(train, held_out, card, tmp_path):
    for name, text in (train, "seen"), (held_out, "unseen"):
        write(tmp_path / name, text if name.endswith(".txt") else lines({"text": text}))
    write(tmp_path / "README.md", card)
    with pytest.warns(match="has splits: took .* left out"):
        assert documents(tmp_path) == as_bytes("seen")
        assert documents(tmp_path, held_out=True) == as_bytes("unseen")


def test_a_card_keeps_a_data_sets_other_configurations_out(tmp_path):
    for name in "b.jsonl", "other/b.jsonl":
        write(tmp_path / name, lines({"text": name}))
    write(tmp_path / "README.md", CARD)
    with pytest.warns(match="took its train split"):
        assert documents(tmp_path) == as_bytes("b.jsonl")


def test_documents_are_not_taken_for_splits(tmp_path):
    names = "a.txt", "night train.txt", "README.md", "test_train.py", "the test of time.txt", "train.py"
    for name in names:
        write(tmp_path / name, name)
    assert documents(tmp_path) == as_bytes(*names)


def test_links_are_followed_once_and_a_broken_one_is_named(tmp_path):
    for name in "set/a.txt", "elsewhere/b.txt":
        write(tmp_path / name, name)
    for name, target in ("more", "../elsewhere"), ("same", "../elsewhere"), ("loop", "."), ("gone.jsonl", "nowhere"):
        (tmp_path / "set" / name).symlink_to(target)
    with pytest.warns(match="gone.jsonl, a broken link to nowhere"):
        assert documents(tmp_path / "set") == as_bytes("set/a.txt", "elsewhere/b.txt")


@given(st.lists(st.text('ab \n"\\{\xe9\U0001f30a', max_size=30), min_size=1, max_size=4), st.integers(1, 9))
def test_the_size_of_a_read_changes_nothing(tmp_path_factory, texts, block):
    folder = tmp_path_factory.mktemp("blocks")
    records, text = [{"text": text, "n": 1e3, "ok": True} for text in texts], f"a{''.join(texts)}b"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", block)
        assert [
            r.value for r in readers.read_records(DataFile(write(folder / "a.json", json.dumps(records)), "json"))
        ] == records
        passages = [r.value for r in readers.read_records(DataFile(write(folder / "a.txt", text), "text"))]
    assert (
        "".join(p.text for p in passages) == text
        and sum(p.first for p in passages) == sum(p.last for p in passages) == 1
    )


def test_folders_and_parquet(tmp_path):
    (tmp_path / "sub").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS, "prompt": [None] * 3}), tmp_path / "sub/b.parquet")
    for name in "a.md", ".hidden.txt", "photo.jpg":
        write(tmp_path / name, "first")
    write(tmp_path / "failed.jsonl", "")
    with pytest.warns(match="left out 1 file.*photo.jpg"), pytest.warns(match="failed.jsonl is empty"):
        assert documents(tmp_path) == as_bytes("first", *TEXTS)


def write_indexed(stem, kind="<u2", tokens=range(1, 10)):
    """Three sequences in two documents."""
    size = np.dtype(kind).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if size == 2 else 4, 3, 3)
    write(stem.with_suffix(".idx"), header + struct.pack("<3i3q3q", 2, 3, 4, 0, 2 * size, 5 * size, 0, 2, 3))
    return write(stem.with_suffix(".bin"), np.array(tokens, kind).tobytes())


@pytest.mark.parametrize("kind", ["<u2", "<i4"])
def test_megatrons_indexed_data(kind, tmp_path):
    data = write_indexed(stem := tmp_path / "set", kind)
    for names in [stem], [data], [data, stem.with_suffix(".idx")], [tmp_path]:
        assert documents(*names, files={}) == [[1, 2, 3, 4, 5], [6, 7, 8, 9]]
    with pytest.raises(ValueError, match=r"set.bin, document 2: token 7 is outside the model's vocabulary of 7"):
        documents(data, vocabulary=7)
    with pytest.raises(ValueError, match=r"set.bin has \d+ bytes.*cut short"):
        documents(write_indexed(stem, kind, range(8)))
    with pytest.raises(ValueError, match=r"set.idx is empty or cut short"):
        documents(write(stem.with_suffix(".idx"), stem.with_suffix(".idx").read_bytes()[:-3]))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "a"\n{"text": "b"}', "a.jsonl, line 5: not valid JSON"),
        ("a.jsonl", LINES + '{"text": "cut', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", LINES + '{"body": "a"}', r"line 4: the record needs 'text'.*\['body'\]"),
        ("a.jsonl", '{"prompt": "a"}', "line 1: 'completion' is missing"),
        ("a.jsonl", '{"text": 7}', "line 1: 'text' is a int, not a string"),
        ("a.jsonl", r'{"text": "\ud800"}', "line 1: 'text' holds half"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: no message has the role 'assistant'"),
        (
            "a.jsonl",
            '{"messages": [{"role": "assistant", "content": "a"}]}',
            "line 1: 'messages' needs a chat template",
        ),
        ("a.json", '[{"text": "a"},\n', "a.json, line 2: the array is not closed"),
        ("a.json", '{"a":' * 9999, "nested too deeply"),
        ("a.jsonl", '{"text": "' + "a" * 2**25, "line 1: the record is over the limit of 16,777,216"),
        ("a.txt", b"one\ntwo\ncaf\xe9", "a.txt, line 3: this is not UTF-8"),
        ("a.txt", " \n", "a.txt holds no text"),
        ("a.txt.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "a.txt.gz is cut short"),
        ("a.parquet", "text", "a.parquet is not a sound Parquet file"),
        ("a.jsonl.zst", zstd(LINES)[:-3], "a.jsonl.zst is cut short"),
        ("a.txt.bz2", bz2.compress(LINES.encode())[:-9], "a.txt.bz2 is cut short"),
        ("a.arrow", "some text", "a.arrow is not a sound Arrow file"),
        ("shard_ab", 'cut"}\n' + LINES, "shard_ab, line 1: not valid JSON"),
        ("a.csv", 'text,n\na,1\n"b\nc",2\nd, e,3\n', "a.csv, line 5: the row has 3 cell"),
        ("a.csv", 'text\na\n"cut\n', "a.csv, line 3: not valid CSV"),
        ("a.csv", "question,answer\na,b\n", r"line 2: the record needs.*'answer', 'question'.*--text-column"),
        ("a.json", '[{"role": "user", "content": "a"}]', "the record needs 'text'"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "label 2 stands at token 1.*not shifted"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "'labels' has 1 entries"),
        ("a.jsonl", '{"input_ids": [1, -2]}', "token -2 is negative"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "whole numbers"),
        ("a.jsonl", '{"input_ids": [1, 257]}', "token 257 is outside"),
        ("a.jsonl", '{"instruction": "a"}', "'output' is missing"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "weight is 0.5"),
        ("a.pkl", "text", "a.pkl is a .pkl file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line(name, data, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        documents(write(tmp_path / name, data))


def test_a_token_outside_the_vocabulary_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"a.jsonl, line 1: token 256 is outside the model's vocabulary of 200"):
        documents(write(tmp_path / "a.jsonl", LINES), vocabulary=200)


def test_tokens_are_made_once_and_again_when_something_changed(tmp_path, monkeypatch):
    file = write(tmp_path / "a.txt", "first")
    (entry,) = prepare_corpus([str(file)], BYTES, 257).parts
    with monkeypatch.context() as patch:
        patch.setattr(corpus_module, "load_tokenizer", None)
        assert documents(file) == as_bytes("first")
    write(entry / "tokens", b"cut")
    assert documents(file) == as_bytes("first")
    assert documents(write(file, "other")) == as_bytes("other")


@pytest.mark.slow
def test_memory_stays_flat_at_ten_times_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})  # So that all of it is in this process.
    peaks = []
    for count in 10, 2000, 20000:  # The first run pays for the imports.
        file = write(tmp_path / "a.jsonl", lines({"text": "the mill " * 15}) * count)
        tracemalloc.start()
        Samples(prepare_corpus([str(file)], BYTES, 257), 512, 0).batch(range(8), 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_all_cores_give_the_same_tokens_and_the_same_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    monkeypatch.setattr(tokens, "BATCH_CHARACTERS", 200)
    texts = [f"line {n}" for n in range(100)]
    text = lines(*({"text": text} for text in texts))
    assert documents(write(tmp_path / "a.jsonl", text)) == as_bytes(*texts)
    with pytest.raises(ValueError, match="line 101: 'text' is a int"):
        documents(write(tmp_path / "b.jsonl", text + '{"text": 7}\n' + text))
    assert os.getpid() not in set(workers.in_parallel(lambda item: os.getpid(), range(9)))
    with pytest.raises(MemoryError, match="was killed"):
        list(workers.in_parallel(os._exit, range(9)))


def test_a_full_disk_is_named_with_its_path_and_leaves_no_entry(tmp_path, monkeypatch):
    def write_batches(batches, entry):
        (entry / "tokens").symlink_to("/dev/full")
        return store.write_batches(batches, entry)

    monkeypatch.setenv("DOMINO_TRITON_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus_module, "write_batches", write_batches)
    with pytest.raises(OSError, match=f"{tmp_path}/cache/tokens/.*{os.strerror(errno.ENOSPC)}.*DOMINO_TRITON_CACHE"):
        documents(write(tmp_path / "a.txt", "some text"))
    assert not any(path.is_dir() for path in (tmp_path / "cache/tokens").iterdir())
