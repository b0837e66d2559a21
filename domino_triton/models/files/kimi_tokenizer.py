"""Reads Kimi's and Moonlight's tokenizer, which is published as a tiktoken vocabulary and code.

The code is never run. All that it adds to the vocabulary is a pattern that splits text into words.
Without that, transformers would take another pattern, and so give other tokens.
"""

import base64
import json
from functools import lru_cache
from typing import Any

from .hub import CONFIG
from .tokenizer_files import SETTINGS, Files

VOCABULARY = "tiktoken.model"
_MODULES = ("tokenization_kimi.py", "tokenization_moonshot.py")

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
    sources = [files[name] for name in _MODULES if name in files]
    return any(all(word.encode() in source for word in WORDS) for source in sources)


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
