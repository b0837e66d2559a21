"""The samples that a run prints at each evaluation: its replies to a few held-out prompts.

Here they are "previews", since a sample is a sequence of a batch everywhere else. Decoding is
greedy, so it draws no random number, and a reply changes only when the model does.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from ..data.packing import Samples
from ..data.pairs import PairSamples
from ..data.stop_tokens import model_stops
from ..data.tokenizer import can_load_tokenizer, load_tokenizer
from ..data.tokens.cache import PLAIN_TEXT
from ..sharding.all_ranks import HostPeers
from ..sharding.sharded_tensor import local_shape
from .diagnoses import attempt
from .machine import GIB
from .worker import Worker

DEFAULT_COUNT = 3
DEFAULT_TOKENS = 48
TEXT_PROMPT = 32  # tokens with which a document of plain text is begun
SHOWN_PROMPT = 96  # tokens at a prompt's end
MOST_CANDIDATES = 1000  # prompts that are looked at, for a few that differ
SPARE_BYTES = GIB // 2  # for the activations of generation


class Preview(TypedDict):
    prompt: str
    reply: str


class Previews:
    """Writes replies to the same prompts whenever it is asked. Every rank has one, and calls it."""

    def __init__(self, worker: Worker, peers: HostPeers) -> None:
        job = worker.job
        settings = job.settings
        self.worker = worker
        self.peers = peers
        self.count = DEFAULT_COUNT if settings.samples is None else settings.samples
        if settings.objective == "reward":
            self.count = 0
        positions = job.config.max_position_embeddings
        self.new_tokens = settings.sample_tokens or min(DEFAULT_TOKENS, positions // 2)
        self.longest_prompt = min(job.layout.seq, positions - self.new_tokens)

    def write(self) -> list[Preview] | str:
        """Returns the previews, or why there are none. Only the first rank gets their text."""
        if not self.count:
            return []
        if not self._prompts:
            return f"no held-out prompt has at most {self.longest_prompt:,} tokens"
        if not self._has_room():
            return "too little of the card is free"
        outcome = attempt(self._generate, self.peers)
        if isinstance(outcome, Exception):
            return f"{type(outcome).__name__}: {outcome}"
        return outcome

    @cached_property
    def _prompts(self) -> list[tuple[int, ...]]:
        assert self.worker.held_out is not None
        candidates = _prompts_in(self.worker.held_out, self.longest_prompt)
        return list(dict.fromkeys(islice(candidates, MOST_CANDIDATES)))[: self.count]

    def _has_room(self) -> bool:
        """Whether every card has. A rank that ran out of memory alone would strand the others."""
        model = self.worker.model
        layout = self.worker.job.layout
        device = model.ranks.device
        if device.type != "cuda":
            return True
        tokens = sum(len(prompt) + self.new_tokens for prompt in self._prompts)
        # At most a key and a value of the hidden size, in each layer.
        values = 2 * tokens * model.config.hidden_size * len(model.decoder.layers) // layout.tp
        if layout.shard_weights and layout.dp > 1:  # Generation gathers them all.
            values += sum(local_shape(parameter).numel() for parameter in model.parameters())
        needed = values * layout.itemsize + SPARE_BYTES
        if needed > torch.cuda.mem_get_info(device)[0]:
            torch.cuda.empty_cache()
        lacking = torch.tensor(int(needed > torch.cuda.mem_get_info(device)[0]))
        if self.peers.group is not None:
            dist.all_reduce(lacking, dist.ReduceOp.MAX, self.peers.group)
        return not lacking

    def _generate(self) -> list[Preview]:
        from transformers import GenerationConfig

        job = self.worker.job
        model: Any = self.worker.model
        prompts = [torch.tensor(prompt) for prompt in self._prompts]
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        stops = model_stops(job.tokenizer_files, job.config)
        # The model's own may ask for sampling or beams, and must reach the export as it came.
        model.generation_config = GenerationConfig(eos_token_id=list(stops) or None)
        try:
            out = model.generate(
                ids.clamp(min=0),
                attention_mask=ids >= 0,
                max_new_tokens=self.new_tokens,
                return_dict_in_generate=True,
            )
        finally:
            model.generation_config = None
        if self.peers.rank:
            return []
        replies = out.sequences[:, ids.shape[1] :]
        return [
            Preview(prompt=self._ending(prompt), reply=self._text(reply[written].tolist()))
            for prompt, reply, written in zip(
                self._prompts, replies, out.completion_mask, strict=True
            )
        ]

    def _ending(self, prompt: tuple[int, ...]) -> str:
        text = self._text(list(prompt[-SHOWN_PROMPT:]))
        return text if len(prompt) <= SHOWN_PROMPT else f"...{text}"

    def _text(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _tokenizer(self) -> Any:
        files = self.worker.job.tokenizer_files
        return load_tokenizer(files) if can_load_tokenizer(files) else None


def _prompts_in(held_out: Samples, longest: int) -> Iterator[tuple[int, ...]]:
    """Yields what comes before each document's first trained token, or the start of plain text."""
    corpus = held_out.corpus
    loss_starts = corpus.loss_starts()
    openings = np.minimum(corpus.lengths() // 2, min(TEXT_PROMPT, longest))
    lengths = np.where(loss_starts == PLAIN_TEXT, openings, loss_starts)
    numbers: Iterator[int] = iter(range(corpus.documents))
    if isinstance(held_out, PairSamples):
        numbers = (2 * held_out.pair_at(number) for number in range(held_out.per_epoch))
    for number in numbers:
        if 0 < lengths[number] <= longest:
            tokens = corpus.document(number)[: lengths[number]].astype(np.int64)
            yield tuple(np.maximum(tokens, ~tokens).tolist())
