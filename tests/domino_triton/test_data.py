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
import zipfile
from xml.sax.saxutils import quoteattr

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from domino_triton.data.limits import memory_limit
from domino_triton.data.packing import PackedSamples
from domino_triton.data.readers import files
from domino_triton.data.readers import records as readers
from domino_triton.data.readers.files import DataFile
from domino_triton.data.tokens import cache, encoder
from domino_triton.data.tokens import corpus as corpus_module
from tests.records import as_bytes, corpus_in, documents, lines, write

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
    "pzstd": lambda text: b"P*M\x18" + struct.pack("<II", 4, 0) + zstd(text),
    "zstd in two frames": lambda text: b"".join(zstd(part) for part in (text[:9], text[9:])),
}


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(save, tmp_path):
    array = json.dumps([{"text": text, "id": 1} for text in TEXTS], indent=2)
    assert documents(write(tmp_path / "A.JSONL", save(LINES.replace("\n", "\n\n")))) == as_bytes(
        *TEXTS
    )
    assert documents(write(tmp_path / "b.json.GZ", save(array))) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "c.TXT", save("\n".join(TEXTS)))) == as_bytes(
        "\n".join(TEXTS)
    )
    assert documents(
        write(tmp_path / "d.csv.zst", save(table([["id", "text"], *enumerate(TEXTS)])))
    ) == as_bytes(*TEXTS)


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


@pytest.mark.parametrize(
    "name", ["a.jsonlines", "a.jsonl.1", "shard_aa", "a.jsonl.2.gz", "a.json-00001-of-00002"]
)
def test_json_lines_under_any_name(name, tmp_path):
    assert documents(write(tmp_path / name, LINES)) == documents(tmp_path) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "notes", "{see below}")) == as_bytes("{see below}")
    with pytest.raises(ValueError, match=r"a.txt begins as JSON; name it .jsonl"):
        documents(write(tmp_path / "a.txt", LINES))
    assert documents(write(tmp_path / "a.text", LINES)) == as_bytes(LINES.strip())


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "title", ["", "sep=;\n", "Exported today\n\n", "Mills\nExported:{0}2026-01-31{0}\n"]
)
def test_a_spreadsheets_table(delimiter, title, tmp_path):
    rows = [
        ["", " Text ", "note"],
        *([n, text, "a, b; c"] for n, text in enumerate(TEXTS)),
        ["", "", ""],
    ]
    assert documents(
        write(tmp_path / "a.csv", title.format(delimiter) + table(rows, delimiter))
    ) == as_bytes(*TEXTS)
    assert documents(write(tmp_path / "b.csv", table([["text"], ["007"], ["NA"]]))) == as_bytes(
        "007", "NA"
    )


def save_to_disk(folder, texts):
    """The layout that `datasets` writes."""
    folder.mkdir(parents=True)
    for name, rows in ("data-00000-of-00001.arrow", texts), ("cache-0123abcd.arrow", ["mapped"]):
        made = pyarrow.table({"text": rows})
        with pyarrow.ipc.new_stream(folder / name, made.schema) as stream:
            stream.write(made)
    for name in "state.json", "dataset_info.json":
        write(folder / name, '{"_split": null}')


def test_arrow(tmp_path):
    pyarrow.feather.write_feather(pyarrow.table({"text": TEXTS}), tmp_path / "a.feather")
    for split, texts in ("train", TEXTS), ("test", ["held out"]):
        save_to_disk(tmp_path / "set" / split, texts)
    write(tmp_path / "set/dataset_dict.json", '{"splits": ["train", "test"]}')
    assert (
        documents(tmp_path / "a.feather") == documents(tmp_path / "set/train") == as_bytes(*TEXTS)
    )
    with pytest.warns(match="took its train split"):
        assert documents(tmp_path / "set") == as_bytes(*TEXTS)


CZECH = (
    "Dobr\xfd den, jak se m\xe1te? D\u011bkuji, dob\u0159e. V\u010dera ve\u010der jsem \u010detl."
)
WESTERN = ["Caf\xe9 cr\xe8me", "It\u2019s \u201cna\xefve\u201d \u2013 \u20ac5"]


@pytest.mark.parametrize(
    "texts", [WESTERN, WESTERN[:1], ["caf\xe9"], [*["plain words"] * 20000, "caf\xe9"]], ids=len
)
def test_excels_windows_1252(texts, tmp_path):
    file = write(tmp_path / "a.csv", table([["text"], *zip(texts)]).encode("cp1252"))
    assert [r.value["text"] for r in readers.read_records(DataFile(file, "csv"), ["text"])] == texts


@pytest.mark.parametrize(
    "data",
    [
        "\u041f\u0440\u0438\u0432\u0435\u0442".encode("cp1251"),
        "\u4f60\u597d\u4e16\u754c".encode("gbk"),
        CZECH.encode("cp1250"),
        "d\xe9j\xe0 vu ".encode() + b"caf\xe9 au lait",
        "The caf\xe9 is open".encode("mac-roman"),
    ],
    ids=["Russian", "Chinese", "Czech", "damaged UTF-8", "Macintosh"],
)
def test_another_encoding_is_not_taken_for_it(data, tmp_path):
    with pytest.raises(
        ValueError, match=r"a.txt, line 2: this is not UTF-8.*save the file as UTF-8"
    ):
        documents(write(tmp_path / "a.txt", b"one\n" + data))


PAIRS = [["prompt", "completion"], ["hi", "yo"], ["2+2=", " 4"], ["a, b", 'say, "c"\n']]


def clean(tmp_path, header, *rows):
    return documents(
        write(
            tmp_path / "clean.jsonl", lines(*(dict(zip(header, row, strict=True)) for row in rows))
        )
    )


@pytest.mark.parametrize(
    "text",
    [
        table([*PAIRS, ["Total", ""]]),
        table([[*row, "3"] for row in PAIRS] + [["Total", "", ""], ["unanswered", " ", ""]]),
        table(PAIRS).replace("hi,yo", 'hi, "yo"'),
        'prompt, completion\nhi, yo\n2+2=, " 4"\n"a, b", "say, ""c""\n"\n',
        table([["Prompt Text", "COMPLETION "], *PAIRS[1:]]),
        table([["Prompt", ""], ["Exported:", "today"], *PAIRS]),
        table(PAIRS[:2]) + "\ufeff" + table([PAIRS[0], *PAIRS[2:]]),
    ],
    ids=[
        "total",
        "empty completions",
        "a space before a quote",
        "padded",
        "titled",
        "two titles",
        "joined",
    ],
)
def test_a_table_gives_the_examples_of_the_clean_records(text, tmp_path):
    assert documents(write(tmp_path / "a.csv", text)) == clean(tmp_path, *PAIRS)


def test_a_table_of_one_column_needs_no_quotes(tmp_path):
    assert documents(write(tmp_path / "a.csv", 'text\na, b\n"c; d"\n')) == as_bytes("a, b", "c; d")
    assert documents(write(tmp_path / "a.csv", "Text\nExported today\nid,text\n1,a\n")) == as_bytes(
        "a"
    )


def test_a_row_of_totals_is_no_text(tmp_path):
    with pytest.warns(match="line 4: left out this row of totals"):
        assert documents(write(tmp_path / "a.csv", "text,n\nTotal,1\nb,2\nTotal,3\n")) == as_bytes(
            "Total", "b"
        )


@pytest.mark.parametrize("name", ["Input", "Input Text", "inputs", "inputText"])
def test_alpacas_input_however_its_column_is_spelt(name, tmp_path):
    row = ["Add", "1 2", "3"]
    want = clean(tmp_path, ["instruction", "input", "output"], row)
    assert (
        documents(write(tmp_path / "a.csv", table([["instruction", name, "output"], row]))) == want
    )
    assert clean(tmp_path, ["Instruction", name, "output"], row) == want


def test_a_tables_labels_are_read(tmp_path):
    rows = [
        ["text", "input_ids", "labels", "attention_mask"],
        ["x", "[1, 2, 3]", "[-100, -100, 3]", ""],
    ]
    assert documents(write(tmp_path / "a.csv", table([*rows, ["y", "", "", ""]]))) == [
        [~1, ~2, 3],
        *as_bytes("y"),
    ]


def test_the_records_inside_an_export(tmp_path):
    wrapped = {"version": "1.0", "data": [{"text": text} for text in TEXTS]}
    assert documents(write(tmp_path / "a.json", json.dumps(wrapped, indent=1))) == as_bytes(*TEXTS)
    with pytest.raises(ValueError, match=r"a.json, line 1, data\[1\]: 'text' is a int"):
        documents(write(tmp_path / "a.json", json.dumps({"data": [{"text": "a"}, {"text": 1}]})))


def xlsx(path, **sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows, 2):
                sheet.write_row(number, 1, row)
    return path


def ods(path, rows):
    def cell(text):
        return (
            f'<table:table-cell office:value-type="string" office:string-value={quoteattr(text)}/>'
        )

    body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    names = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table")
    )
    sheet = (
        f'<office:spreadsheet><table:table table:name="a">{body}</table:table></office:spreadsheet>'
    )
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr(
            "content.xml",
            f"<office:document-content {names}><office:body>{sheet}</office:body>"
            "</office:document-content>",
        )
    return path


def test_spreadsheets(tmp_path):
    want = clean(tmp_path, *PAIRS, ["6*7=", "42"], ["1/4=", "0.25"])
    sheets = {
        "About": [["Exported today"]],
        "First": [["Sums"], *PAIRS],
        "More": [PAIRS[0], ["6*7=", 42], ["1/4=", 0.25]],
    }
    with pytest.warns(match="left out the sheet 'About'"):
        assert documents(xlsx(tmp_path / "a.xlsx", **sheets)) == want
    assert documents(ods(tmp_path / "a.ods", PAIRS)) == want[:3]
    for sheets, message in (
        ({"train": PAIRS, "Test": PAIRS}, "the sheet 'Test', which may be held out"),
        ({"a": PAIRS, "b": PAIRS[1:]}, "sheet 'b', row 3: the table needs a header"),
        (
            {"a": [["messages"], ["oops"]]},
            "sheet 'a', row 4: 'messages' is a string that is not valid JSON",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            documents(xlsx(tmp_path / "a.xlsx", **sheets))


def test_a_small_workbook_of_billions_of_cells_is_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "text")
        sheet.write(2**20 - 1, 2**14 - 1, "far")
    with pytest.raises(ValueError, match=r"a.xlsx (takes over 2 GiB|is not a sound spreadsheet)"):
        documents(tmp_path / "a.xlsx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [
        ("a.csv.gz", "text\n", "a"),
        ("a.csv.gz", "text\n", "\n"),
        ("a.csv.gz", 'text\n"', "a\n"),
        ("a.txt.gz", "a", " "),
        ("a.jsonl.gz", "", "\n"),
        ("a.json.gz", '[{"text": "', "a"),
    ],
)
def test_gigabytes_of_nothing_are_refused_after_a_little_of_them(name, start, filling, tmp_path):
    """The file is cut short after 64 MiB, so reading any further would give another error."""
    block = gzip.compress(filling.encode() * (2**24 // len(filling)), 1)
    file = write(tmp_path / name, gzip.compress(start.encode()) + block * 4 + block[:99])
    with memory_limit(2**30), pytest.raises(ValueError, match=r"line \d+: .*limit"):
        documents(file)


def test_a_small_file_takes_little_memory(tmp_path):
    file = DataFile(write(tmp_path / "a.json", '[{"text": "a"}]'), "json")
    with memory_limit(2**28):
        assert [record.value for record in readers.read_records(file, ["text"])] == [{"text": "a"}]


@given(
    st.lists(st.text('ab \n"\\{\xe9\U0001f30a', max_size=30), min_size=1, max_size=4),
    st.integers(1, 9),
)
def test_the_size_of_a_read_changes_nothing(tmp_path_factory, texts, block):
    folder = tmp_path_factory.mktemp("blocks")
    records = [{"text": text, "n": 1e3, "ok": True} for text in texts]
    text = f"a{''.join(texts)}b"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", block)
        patch.setattr(readers, "WINDOW", max(len(json.dumps(record)) for record in records) + block)
        assert [
            r.value
            for r in readers.read_records(
                DataFile(write(folder / "a.json", json.dumps(records)), "json"), ["text"]
            )
        ] == records
        passages = [
            r.value
            for r in readers.read_records(DataFile(write(folder / "a.txt", text), "text"), [])
        ]
    assert "".join(p.text for p in passages) == text
    assert sum(p.first for p in passages) == sum(p.last for p in passages) == 1


def test_folders_and_parquet(tmp_path):
    (tmp_path / "sub").mkdir()
    pyarrow.parquet.write_table(
        pyarrow.table({"text": TEXTS, "prompt": [None] * 3}), tmp_path / "sub/b.parquet"
    )
    for name in "a.md", ".hidden.txt", "photo.jpg":
        write(tmp_path / name, "first")
    write(tmp_path / "failed.jsonl", "")
    with (
        pytest.warns(match="left out 1 file.*photo.jpg"),
        pytest.warns(match="failed.jsonl is empty"),
    ):
        assert documents(tmp_path) == as_bytes("first", *TEXTS)


def write_indexed(stem, kind="<u2", tokens=range(1, 10)):
    """Three sequences in two documents."""
    size = np.dtype(kind).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if size == 2 else 4, 3, 3)
    write(
        stem.with_suffix(".idx"),
        header + struct.pack("<3i3q3q", 2, 3, 4, 0, 2 * size, 5 * size, 0, 2, 3),
    )
    return write(stem.with_suffix(".bin"), np.array(tokens, kind).tobytes())


@pytest.mark.parametrize("kind", ["<u2", "<i4"])
def test_megatrons_indexed_data(kind, tmp_path):
    stem = tmp_path / "set"
    data = write_indexed(stem, kind)
    for names in [stem], [data], [data, stem.with_suffix(".idx")], [tmp_path]:
        assert documents(*names, files={}) == [[1, 2, 3, 4, 5], [6, 7, 8, 9]]
    with pytest.raises(
        ValueError, match=r"set.bin, document 2: token 7 is outside the model's vocabulary of 7"
    ):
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
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "a"}]}',
            "line 1: no message has the role 'assistant'",
        ),
        (
            "a.jsonl",
            '{"messages": [{"role": "assistant", "content": "a"}]}',
            "line 1: 'messages' needs a chat template",
        ),
        ("a.json", '[{"text": "a"},\n', "a.json, line 2: the array is not closed"),
        ("a.json", '{"a":' * 9999, "nested too deeply"),
        (
            "a.jsonl",
            '{"text": "' + "a" * 2**25,
            "line 1: the record is over the limit of 16,777,216",
        ),
        ("a.txt", b"one\ntwo\ncaf\xe9\x81", "a.txt, line 3: this is not UTF-8"),
        ("a.xlsx", "text", "a.xlsx is not a sound spreadsheet"),
        ("a.txt", " \n", "a.txt holds no text"),
        ("a.txt.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "a.txt.gz is cut short"),
        ("a.parquet", "text", "a.parquet is not a sound Parquet file"),
        ("a.jsonl.zst", zstd(LINES)[:-3], "a.jsonl.zst is cut short"),
        ("a.txt.bz2", bz2.compress(LINES.encode())[:-9], "a.txt.bz2 is cut short"),
        ("a.arrow", "some text", "a.arrow is not a sound Arrow file"),
        ("shard_ab", 'cut"}\n' + LINES, "shard_ab, line 1: not valid JSON"),
        ("a.csv", 'text,n\na,1\n"b\nc",2\nd, e,3\n', "a.csv, line 5: the row has 3 cell"),
        ("a.csv", 'text\na\n"cut\n', "a.csv, line 3: not valid CSV"),
        (
            "a.csv",
            "question,answer\na,b\n",
            r"line 1: the table needs a header.*'question,answer'.*--text-column",
        ),
        ("a.csv", "1,The mill\n2,The pond\n", "line 1: the table needs a header"),
        ("a.csv", "The mill\nThe pond\n", "line 1: the table needs a header"),
        ("a.csv", "A photo,image\nA poem,text\nA song,audio\n", "line 1: the table needs a header"),
        (
            "a.csv",
            "text,input_ids,labels\na,1 2,-100 2\n",
            "'input_ids' is a string that is not valid JSON",
        ),
        ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
        (
            "a.csv",
            "instruction,Extra Input,output\na,b,c\n",
            "line 2: 'extra_input' would not reach the model",
        ),
        (
            "a.csv",
            "prompt,completion\na,\n",
            "holds no text to train on; left out 1 record.* completion is empty",
        ),
        ("a.json", '{"version": "1.0", "posts": [{"text": "a"}]}', "the record needs 'text'"),
        ("a.jsonl", '{"id": "a1", "words": 7}', "the record needs 'text'.*--text-column"),
        (
            "a.jsonl",
            '{"prompt": "a", "chosen": "b", "rejected": "c"}',
            "line 1: this is preference data.*--objective dpo",
        ),
        ("a.jsonl", '{"chosen": "b", "rejected": "c"}', "this is preference data"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\n", "this is preference data"),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "a"}], "chosen": 1, "rejected": 1}',
            "preference",
        ),
        (
            "a.jsonl",
            '{"prompt": "a", "completion": "b", "system": "c"}',
            "'system' would not reach the model",
        ),
        (
            "a.jsonl",
            '{"prompt": "a", "completion": "b", "images": ["c.png"]}',
            "only text is trained on",
        ),
        ("a.jsonl", '{"text": "a", "image": {"path": "b.png"}}', "the record has 'image'"),
        ("a.jsonl", '{"input_ids": [1, 2], "pixel_values": [0.5]}', "has 'pixel_values'"),
        ("a.csv", "Prompt,Completion,Image URL\na,b,\nc,d,e.png\n", "line 3: .* has 'image_url'"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": [{"type": "video", "text": ""}]}]}',
            "'content' has a part of type 'video'",
        ),
        (
            "a.jsonl",
            '{"messages": [{"role": "tool", "content": [{"image_url": "a"}]}]}',
            "'content' has a part of type 'image_url'",
        ),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "a", "images": ["b.png"]}]}',
            "a message has 'images'",
        ),
        (
            "a.jsonl",
            '{"prompt": "a", "completion": "b", "label": 0}',
            "may be a class or may mark a bad reply",
        ),
        ("a.jsonl", '{"text": "a", "weight": 0.3}', "the record's weight is 0.3"),
        (
            "a.jsonl",
            '{"text": "a", "use_for_training": false}',
            "has 'use_for_training', which may say",
        ),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}', "packed already"),
        ("a.json", '[{"role": "user", "content": "a"}]', "the record needs 'text'"),
        (
            "a.jsonl",
            '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}',
            "label 2 stands at token 1.*not shifted",
        ),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "'labels' has 1 entries"),
        ("a.jsonl", '{"input_ids": [1, -2]}', "token -2 is negative"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "whole numbers"),
        ("a.jsonl", '{"input_ids": [1, 257]}', "token 257 is outside"),
        ("a.jsonl", '{"instruction": "a"}', "'output' is missing"),
        (
            "a.jsonl",
            '{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}',
            "weight is 0.5",
        ),
        ("a.pkl", "text", "a.pkl is a .pkl file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line(name, data, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        documents(write(tmp_path / name, data))


def test_a_token_outside_the_vocabulary_is_named(tmp_path):
    with pytest.raises(
        ValueError, match=r"a.jsonl, line 1: token 256 is outside the model's vocabulary of 200"
    ):
        documents(write(tmp_path / "a.jsonl", LINES), vocabulary=200)


def test_tokens_are_made_once_and_again_when_something_changed(tmp_path, monkeypatch):
    file = write(tmp_path / "a.txt", "first")
    (entry,) = corpus_in(file).parts
    with monkeypatch.context() as patch:
        patch.setattr(corpus_module, "load_tokenizer", None)
        assert documents(file) == as_bytes("first")
    for path in sorted(entry.iterdir()):
        sound = path.read_bytes()
        at = sound.index(b"[256]") + 3 if path.suffix == ".json" else 0
        write(path, sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert documents(file) == as_bytes("first") and path.read_bytes() == sound
    write(entry / "tokens", b"cut")
    assert documents(file) == as_bytes("first")
    assert documents(write(file, "other")) == as_bytes("other")


def test_only_their_owner_can_read_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("DOMINO_TRITON_CACHE", str(tmp_path))
    older = write(tmp_path / "tokens/older/tokens", "of an earlier release").parent
    (entry,) = corpus_in(write(tmp_path / "a.txt", "secret")).parts
    assert [path.stat().st_mode & 0o077 for path in (older, entry, *entry.iterdir())] == [0] * 6


@pytest.mark.slow
def test_memory_stays_flat_at_ten_times_the_data(tmp_path, monkeypatch):
    # With one core, all of the work is in this process.
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    monkeypatch.setattr(files, "ENCODING_BYTES", 2**16)
    monkeypatch.setattr(readers, "WINDOW", 2**16)
    peaks = []
    for count in 10, 2000, 20000:  # The first run pays for the imports.
        file = write(tmp_path / "a.jsonl", lines({"text": "the mill " * 15}) * count)
        tracemalloc.start()
        PackedSamples(corpus_in(file), 512, 0).batch(range(8), 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_all_cores_give_the_same_tokens_and_the_same_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 200)
    texts = [f"line {n}" for n in range(100)]
    text = lines(*({"text": text} for text in texts))
    assert documents(write(tmp_path / "a.jsonl", text)) == as_bytes(*texts)
    with pytest.raises(ValueError, match="line 101: 'text' is a int"):
        documents(write(tmp_path / "b.jsonl", text + '{"text": 7}\n' + text))
    assert os.getpid() not in set(
        corpus_module.map_on_all_cores(lambda item: os.getpid(), range(9))
    )
    with pytest.raises(MemoryError, match="was killed"):
        list(corpus_module.map_on_all_cores(os._exit, range(9)))


def test_a_full_disk_is_named_with_its_path_and_leaves_no_entry(tmp_path, monkeypatch):
    def write_batches(batches, entry):
        (entry / "tokens").symlink_to("/dev/full")
        return cache.write_batches(batches, entry)

    monkeypatch.setenv("DOMINO_TRITON_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus_module, "write_batches", write_batches)
    with pytest.raises(
        OSError, match=f"{tmp_path}/cache/tokens/.*{os.strerror(errno.ENOSPC)}.*DOMINO_TRITON_CACHE"
    ):
        documents(write(tmp_path / "a.txt", "some text"))
    assert not any(path.is_dir() for path in (tmp_path / "cache/tokens").iterdir())
