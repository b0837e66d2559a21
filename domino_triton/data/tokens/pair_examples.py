"""Turns a record into the two examples of a preference pair, for DPO or for a reward model."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np

from ..chats.conversations import Message, make_conversation
from ..chats.templates import common_prefix
from ..fields import Fields, is_blank, record_is_trained, refuse_media
from ..preferences import (
    ChatPair,
    TextPair,
    lacks_its_prompt,
    margin_of,
    read_pair,
    sides_of,
    with_request,
)
from ..readers.files import DataRecord, Passage
from .examples import NOT_TRAINED, RecordParser, SkippedRecord, TextExample, fields_of

_NO_FLAGS = ("in_gsm8k_train",)  # Argilla's Orca pairs have it.


class PairExample(NamedTuple):
    """The trained spans of a side are its replies."""

    chosen: TextExample
    rejected: TextExample
    prompt_hash: int  # of its text, and 0 if there is none
    margin: float


class PairParser:
    """Makes pairs of records. `objective` is "dpo" or "reward"."""

    def __init__(self, tokenizer: Any, objective: str) -> None:
        self.objective = objective
        self.single = RecordParser(tokenizer, None)

    def parse(self, given: DataRecord) -> PairExample | SkippedRecord:
        where = given.where
        if isinstance(given.value, Passage):
            raise ValueError(
                f"{where}: this is plain text, and --objective {self.objective} needs records with "
                "'chosen' and 'rejected'"
            )
        record, with_nulls = fields_of(given)
        record = with_request(record, where)
        sides = sides_of(with_nulls, where)
        if sides is None:
            return SkippedRecord(where, "that are ties")
        if not record_is_trained(record, where, _NO_FLAGS, has_reply=True):
            return SkippedRecord(where, NOT_TRAINED)
        refuse_media(record, "the record", where)
        for name in sides:
            if is_blank(record, name):
                return SkippedRecord(where, f"whose {name} is empty")

        pair = read_pair(record, sides, self.single.has_template, where)
        margin = margin_of(record, where) if self.objective == "reward" else 0.0
        if isinstance(pair, TextPair):
            if lacks_its_prompt(with_nulls, record):
                return SkippedRecord(where, "whose prompt is empty")
            return self._of_texts(pair, margin, where)
        return self._of_chats(pair, record, margin, where)

    def _of_texts(self, pair: TextPair, margin: float, where: str) -> PairExample | SkippedRecord:
        prompt, *replies = pair
        if not all(map(str.strip, replies)):
            return SkippedRecord(where, "with an empty reply")
        if self.objective == "dpo" and not prompt:
            raise ValueError(
                f"{where}: the pair has no 'prompt', and its two sides do not begin alike; "
                "DPO compares two replies to one prompt"
            )
        texts = [prompt + reply for reply in replies]
        chosen, rejected = (TextExample(each, where, [(len(prompt), len(each))]) for each in texts)
        return PairExample(chosen, rejected, _hash([prompt]), margin)

    def _of_chats(
        self,
        pair: ChatPair,
        record: Fields,
        margin: float,
        where: str,
    ) -> PairExample | SkippedRecord:
        chosen = self._side(pair.prompt, pair.chosen, record, where)
        rejected = self._side(pair.prompt, pair.rejected, record, where)
        if chosen is None or rejected is None:
            return SkippedRecord(where, "with a reply that is empty, or not to be trained on")
        # A question is no newer under another system prompt.
        texts = [each["content"] for each in pair.prompt if each["role"] != "system"]
        return PairExample(chosen, rejected, _hash(texts), margin)

    def _side(
        self,
        prompt: list[Message],
        replies: list[Message],
        record: Fields,
        where: str,
    ) -> TextExample | None:
        messages = [dict(message) for message in (*prompt, *replies)]
        chat = make_conversation(messages, record, where, len(prompt))
        if len(chat.trained) < sum(message["role"] == "assistant" for message in replies):
            return None
        template = self.single.template_for(chat, "chosen", where)
        text, spans, stops = template.render(chat, where)
        if not spans:
            return None
        if self.objective == "reward":
            # Whoever uses the model scores the template's own text, at its last token.
            own = template.own_text(chat, where)
            start = min(spans[0][0], len(common_prefix(text, own)))
            return TextExample(own, where, [(start, len(own))], templated=True)
        if text[spans[-1][1] :].isspace():  # As in TRL, a line break after the turn counts too.
            spans[-1] = (spans[-1][0], len(text))
        return TextExample(text, where, spans, templated=True, stops=stops)


def _hash(texts: list[str]) -> int:
    words = " ".join(texts).split()
    if not words:
        return 0
    return int.from_bytes(hashlib.blake2b(json.dumps(words).encode(), digest_size=8).digest())


def first_difference(chosen: np.ndarray, rejected: np.ndarray) -> int | None:
    """Returns the first position at which two sides have different tokens, if there is one."""
    shorter = min(len(chosen), len(rejected))
    one, other = (np.maximum(side[:shorter], ~side[:shorter]) for side in (chosen, rejected))
    differing = np.flatnonzero(one != other)
    if len(differing):
        return int(differing[0])
    return None if len(chosen) == len(rejected) else shorter


def align_replies(chosen: np.ndarray, rejected: np.ndarray, difference: int) -> int:
    """Has both sides' trained tokens begin at one position, in place, and returns that.

    A prompt's last characters may join one reply's first token and not the other's. The two
    probabilities could not be compared if they then followed different tokens.
    """
    starts = [int(np.argmax(np.r_[side >= 0, True])) for side in (chosen, rejected)]
    common = min(*starts, difference)
    for side, start in zip((chosen, rejected), starts, strict=True):
        side[common:start] = ~side[common:start]
    return max(common, 1)  # Nothing comes before the first token, so that is never trained on.
