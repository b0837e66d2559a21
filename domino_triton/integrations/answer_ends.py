"""Keeps TRL's labels from teaching gpt-oss not to stop.

Its template ends only a chat's last answer in <|return|>, where generation stops, and earlier ones
in <|end|>. A model cannot know which answer is the last, so that <|end|> must have no loss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..planning.batch import NO_LABEL

ANSWER_HEADER = "<|channel|>final<|message|>"
STOP = "<|return|>"
END = "<|end|>"

Collator = Callable[[Any], Any]


@dataclass(frozen=True)
class WithoutAnswerEnds:
    """Takes the label from each `end` whose message began with `header`."""

    collate: Collator
    header: list[int]  # Its last token opens the text of any message.
    end: int

    def __call__(self, records: Any) -> Any:
        batch = self.collate(records)
        ids = batch["input_ids"]
        opens_answer = torch.ones_like(ids, dtype=torch.bool)
        for back, token in enumerate(reversed(self.header)):
            opens_answer &= ids.roll(back, 1) == token
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        latest_opening = positions.where(ids == self.header[-1], 0).cummax(1).values
        closes_answer = (ids == self.end) & opens_answer.gather(1, latest_opening)
        batch["labels"] = batch["labels"].masked_fill(closes_answer, NO_LABEL)
        return batch


def without_answer_ends(collate: Collator, processing_class: Any) -> Collator:
    """Wraps the collator if the tokenizer has gpt-oss's format, and otherwise returns it."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if tokenizer.eos_token != STOP or END not in tokenizer.get_added_vocab():
        return collate
    header = tokenizer.encode(ANSWER_HEADER, add_special_tokens=False)
    return WithoutAnswerEnds(collate, header, tokenizer.convert_tokens_to_ids(END))
