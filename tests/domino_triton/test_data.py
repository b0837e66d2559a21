import gzip
import json
import struct
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from domino_triton.data import corpus as corpus_module
from domino_triton.data import readers
from domino_triton.data.corpus import prepare_corpus
from domino_triton.data.packing import Samples
from domino_triton.data.tokens import byte_tokenizer_files, load_tokenizer
from domino_triton.models.hub import COMPANIONS, fetch, read_companions

BYTES = byte_tokenizer_files()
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
}


def documents(*paths, files=BYTES, vocabulary=257):
    corpus = prepare_corpus(list(map(str, paths)), files, vocabulary)
    return [corpus.document(n).tolist() for n in range(corpus.documents)]


def as_bytes(*texts):
    return [[*text.encode(), 256] for text in texts]


def write(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(save, tmp_path):
    array = json.dumps([{"text": text, "id": 1} for text in TEXTS], indent=2)
    assert documents(write(tmp_path / "A.JSONL", save(LINES.replace("\n", "\n\n")))) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "b.json.GZ", save(array))) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "c.TXT", save("\n".join(TEXTS)))) == as_bytes("\n".join(TEXTS))


@given(st.lists(st.text('ab \n"\\{\xe9\U0001f30a', max_size=30), min_size=1, max_size=4), st.integers(1, 9))
def test_the_size_of_a_read_changes_nothing(tmp_path_factory, texts, block):
    folder = tmp_path_factory.mktemp("blocks")
    records, text = [{"text": text, "n": 1e3, "ok": True} for text in texts], f"a{''.join(texts)}b"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", block)
        assert [r.value for r in readers.read_records(write(folder / "a.json", json.dumps(records)))] == records
        passages = [r.value for r in readers.read_records(write(folder / "a.txt", text))]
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


def test_only_the_completion_carries_a_loss(tmp_path):
    corpus = prepare_corpus([str(write(tmp_path / "a.jsonl", '{"prompt": "\xe9b", "completion": "cd"}'))], BYTES, 257)
    ids, positions, labels = Samples(corpus, 8, None).batch([0], 1)[:, 0].tolist()
    assert (ids[:6], positions) == (as_bytes("\xe9bcd")[0], [0, 1, 2, 3, 4, 5, 0, 0])
    assert labels == [-100, -100, -100, 99, 100, 256, -100, -100]


CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Say hi", "hi", "Again", "Hello."], strict=True)
]


@pytest.mark.hub
def test_only_the_replies_carry_a_loss(tmp_path):
    files = read_companions(fetch("HuggingFaceTB/SmolLM2-135M-Instruct", list(COMPANIONS)))
    (ids,), tokenizer = (
        documents(write(tmp_path / "a.json", json.dumps({"messages": CHAT})), files=files, vocabulary=49152),
        load_tokenizer(files),
    )
    assert [max(n, ~n) for n in ids] == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer.decode([n for n in ids if n >= 0]) == "hi<|im_end|>Hello.<|im_end|>"


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    turn = b"{{ m.role }}:{% if loop.last %}(last){% endif %}{{ m.content }}<|endoftext|>"
    template = b"{% for m in messages %}" + turn + b"{% endfor %}"
    (ids,) = documents(
        write(tmp_path / "a.json", json.dumps({"messages": CHAT})), files=BYTES | {"chat_template.jinja": template}
    )
    assert [n for n in ids if n >= 0] == [*b"hi", 256, *b"Hello.", 256]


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
        ("a.jsonl", json.dumps({"messages": CHAT}), "line 1: 'messages' needs a chat template"),
        ("a.json", '[{"text": "a"},\n', "a.json, line 2: the array is not closed"),
        ("a.json", '{"a":' * 9999, "nested too deeply"),
        ("a.jsonl", '{"text": "' + "a" * 2**25, "line 1: the record is over the limit of 16,777,216"),
        ("a.txt", b"one\ntwo\ncaf\xe9", "a.txt, line 3: this is not UTF-8"),
        ("a.txt", " \n", "a.txt holds no text"),
        ("a.txt.gz", gzip.compress(LINES.encode())[:-9], "a.txt.gz is cut short"),
        ("a.parquet", "text", "a.parquet is not a sound Parquet file"),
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


def test_memory_stays_flat_at_ten_times_the_data(tmp_path):
    peaks = []
    for count in 10, 2000, 20000:  # The first run pays for the imports.
        file = write(tmp_path / "a.json", json.dumps([{"text": "the mill " * 15}] * count))
        tracemalloc.start()
        Samples(prepare_corpus([str(file)], BYTES, 257), 512, 0).batch(range(8), 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_an_epoch_shows_every_token_once_and_documents_stay_apart(tmp_path):
    texts = [chr(65 + n) * (1 + 7 * n % 23) for n in range(20)]
    corpus = prepare_corpus([str(write(tmp_path / "a.json", json.dumps([{"text": t} for t in texts])))], BYTES, 257)
    count = Samples(corpus, 16, 0).per_epoch
    epochs = [
        Samples(corpus, 16, seed).batch(range(at, at + count), count)
        for seed, at in ((0, 0), (0, count), (1, 0), (0, 0))
    ]
    for ids, positions, labels in epochs:
        assert sorted(ids[ids > 0]) == sorted(token for document in as_bytes(*texts) for token in document)
        begins = np.pad(np.isin(ids, (0, 256))[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        assert ((positions == 0) == begins).all() and (labels == np.where(begins, -100, ids)).all()
    assert [np.array_equal(epochs[0], other) for other in epochs[1:]] == [False, False, True]
