"""Tokenizers, and examples as int32 tokens. A token that carries no loss is stored as its complement, ~id."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .examples import Example

END = "<|endoftext|>"
BATCH_CHARACTERS = 2**18


def byte_tokenizer_files() -> dict[str, bytes]:
    """Token i is byte i, and 256 ends a document."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # ByteLevel shows a byte as itself if it is printable, and otherwise as the next character from 256 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (character for character in alphabet if ord(character) > 255)
    tokenizer = Tokenizer(models.BPE({chr(b) if chr(b) in alphabet else next(others): b for b in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "pad_token": END}
    settings_file = json.dumps(settings | {"model_input_names": ["input_ids", "attention_mask"]}, indent=2).encode()
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": settings_file}


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    from transformers import AutoTokenizer

    if not files.keys() & {"tokenizer.json", "vocab.json", "tokenizer.model"}:
        raise ValueError("the model has no tokenizer files; name a model that has with --tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            (Path(folder) / name).write_bytes(data)
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, model_max_length=2**62)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise ValueError(f"the tokenizer's files cannot be read: {error}") from None


def _in_batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        if (size := size + len(example.text) + 64) >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def tokenize(examples: Iterable[Example], tokenizer: Any, vocabulary: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Each example's tokens, and whether a document ends with them. Empty documents are left out."""
    marked = tokenizer("a")["input_ids"]
    opening = marked[: marked.index(tokenizer("a", add_special_tokens=False)["input_ids"][0])]
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for batch in _in_batches(examples):
        ranged = any(example.labelled is not None for example in batch)
        texts = [example.text for example in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, return_offsets_mapping=ranged)
        for number, example in enumerate(batch):
            ids = np.array(encoded["input_ids"][number], dtype=np.int32)
            if not len(ids) and example.first:
                continue
            if example.labelled is not None:
                starts, ends = np.array(encoded["offset_mapping"][number]).T
                labelled = np.any([(np.maximum(ends, starts + 1) > a) & (starts < b) for a, b in example.labelled], 0)
                ids = np.where(labelled, ids, ~ids)
            if not example.templated:
                ids = np.concatenate([opening * example.first, ids, closing * example.last]).astype(np.int32)
            if (highest := np.maximum(ids, ~ids).max(initial=0)) >= vocabulary:
                raise ValueError(f"{example.where}: token {highest} is outside the model's vocabulary of {vocabulary}")
            yield ids, example.last
