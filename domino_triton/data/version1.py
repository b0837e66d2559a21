"""The rows of a run whose checkpoints name no version of the data rules, so that it resumes where it stopped.

These rules pack everything end to end and search for a reply in its chat. They are frozen, faults and all: the
checkpoint's fingerprint is of the tokens that they give. No new run uses them.
"""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .corpus import Corpus, assemble
from .examples import Example
from .fields import string
from .files import DataFile
from .listing import Skip, list_files
from .readers import Passage, Record, read_records
from .store import PLAIN, Batch, Summary, write_batches
from .tokenizer import Files, load_tokenizer
from .tokens import check_vocabulary, in_batches, opening_of

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".py"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".bin", ".idx"), "indexed"),
    ".parquet": "parquet",
}


def _kind(path: Path) -> str | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _kind_of_named(path: Path) -> str:
    if path.suffix.lower() in (".csv", ".tsv", ".arrow", ".feather", ".zst", ".bz2", ".xz"):
        raise ValueError(f"this run reads data as the release that began it, so not {path}; give it as JSON lines")
    return _kind(path) or "text"


def _in_folder(folder: Path, skip: Skip) -> Iterator[DataFile]:
    for path in folder.iterdir():
        if path.name.startswith(".") or skip(path):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _in_folder(path, skip)
        elif path.is_file() and (kind := _kind(path)):
            yield DataFile(path, kind)


def _chat(given: Any, where: str, tokenizer: Any) -> Example:
    messages = []
    for each in given:
        message = {key: value for key, value in each.items() if value is not None}
        if message.get("tool_calls"):
            message.setdefault("content", "")
        role = string(message, "role", where).strip().lower()
        messages.append(message | {"role": role, "content": string(message, "content", where)})

    def render(count: int, prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompt)

    text, spans = render(len(messages)), [(0, 0)]
    for n in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        before, through = render(n, prompt=True) if n else None, render(n + 1)
        if before is not None and through.startswith(before) and text.startswith(through):
            spans.append((len(before), len(through.rstrip())))
            continue
        at, asked = spans[-1][1], messages[n - 1]["content"].strip() if n else ""
        reply = messages[n]["content"].rpartition("</think>")[2].strip()
        start = text.index(reply, max(text.find(asked, at), at) + len(asked))
        spans.append((start, start + len(reply) + 1))
    return Example(text, where, spans[1:], templated=True)


def _example(record: Record, tokenizer: Any) -> Example:
    value, where = record.value, record.where
    if isinstance(value, Passage):
        return Example(value.text, where, None, value.first, value.last)
    try:
        if value.get("messages") is not None:
            return _chat(value["messages"], where, tokenizer)
        if value.get("prompt") is not None and value.get("completion") is not None:
            prompt, completion = string(value, "prompt", where), string(value, "completion", where)
            return Example(prompt + completion, where, [(len(prompt), len(prompt) + len(completion))])
        return Example(string(value, "text", where), where)
    except Exception as error:  # The run read every record once, so any fault means that this is other data.
        raise ValueError(f"--data differs from that of the run, which could not have read {where} ({error})") from None


def _tokenize(examples: list[Example], tokenizer: Any, vocabulary: int) -> Batch:
    opening, closing = opening_of(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ranged, batch = any(example.learnt is not None for example in examples), Batch()
    encoded = tokenizer([example.text for example in examples], add_special_tokens=False, return_offsets_mapping=ranged)
    for number, example in enumerate(examples):
        if not len(ids := np.array(encoded["input_ids"][number], np.int32)) and example.first:
            continue
        if example.learnt is not None:
            starts, ends = np.array(encoded["offset_mapping"][number]).T
            learnt = np.any([(np.maximum(ends, starts + 1) > a) & (starts < b) for a, b in example.learnt], 0)
            ids = np.where(learnt, ids, ~ids)
        if not example.templated:
            ids = np.concatenate([opening * example.first, ids, closing * example.last]).astype(np.int32)
        check_vocabulary(ids, vocabulary, example.where)
        batch.add(ids, PLAIN, example.last)
    return batch


def prepare_corpus(names: Sequence[str], tokenizer_files: Files, vocabulary: int, skip: Skip) -> Corpus:
    tokenizer_files = {name: data for name, data in tokenizer_files.items() if name != "config.json"}

    def write(texts: Sequence[DataFile], entry: Path) -> Summary:
        tokenizer = load_tokenizer(tokenizer_files)
        examples = (_example(record, tokenizer) for file in texts for record in read_records(file))
        batches = in_batches(examples, lambda example: len(example.text))
        return write_batches((_tokenize(batch, tokenizer, vocabulary) for batch in batches), entry)

    def in_folder(folder: Path) -> list[DataFile]:
        return sorted(_in_folder(folder, skip), key=lambda file: str(file.path).lower())

    files = list_files(names, in_folder, _kind_of_named)
    found = assemble(files, tokenizer_files, vocabulary, ("version", 1), write)
    return Corpus([part for part, _ in found], zlib.crc32(repr([each["checksum"] for _, each in found]).encode()))
