"""Generates from prompts on an engine, whose batch and settings have been checked."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn.attention import Attention
from ..nn.engine import Engine
from ..nn.latent_attention import LatentAttention
from ..nn.lm_head import LMHead
from ..planning.call import Call
from ..sharding.ranks import Ranks
from .decoding import NO_TOKEN, Decoding, NewTokens, Sequences
from .passes import Passes
from .sampler import Sampler, Sampling


def generate(
    engine: Engine,
    call: Call,
    prompts: Sequence[Tensor],
    sampling: Sampling,
    max_new_tokens: int,
) -> NewTokens:
    """Continues each prompt, whose ids are on the host. Equal ones are read and cached once.

    `call` is what the engine would make of a forward pass now.
    """
    ranks = engine.ranks
    head = list(engine.sublayers.values())[-1]
    assert isinstance(head, LMHead)
    passes = Passes(engine, call)
    sampler = Sampler(sampling, head, ranks.tp)
    seed = _seed(ranks, sampling.do_sample)
    program = passes.step(len(prompts))
    weights = program.prepared(passes.weights(program.setup))

    longest = max(map(len, prompts))
    ids = seed.new_empty(len(prompts), 0)
    logprobs = ids.float()
    numbers = list(range(len(prompts)))
    for end in _ends_of_runs(engine, longest, max_new_tokens):
        done = ids.shape[1]
        so_far = [torch.cat(pair) for pair in zip(prompts, ids.cpu(), strict=True)]
        sequences = _sequences(so_far, numbers, longest + done - 1, done)
        new = Decoding(passes, weights, sampler, sequences, seed).run(end - done)
        ids = F.pad(ids, (0, new.ids.shape[1]), value=NO_TOKEN)
        logprobs = F.pad(logprobs, (0, new.ids.shape[1]))
        ids[numbers, done:] = new.ids
        logprobs[numbers, done:] = new.logprobs
        ended = {NO_TOKEN, *sampling.eos_token_id}
        numbers = [n for n, last in enumerate(ids[:, -1].tolist()) if last not in ended]
        if not numbers:
            break
    if not logprobs.isfinite().all():
        raise RuntimeError("the logits have inf or NaN, so the weights have probably diverged")
    return NewTokens(ids, logprobs)


def _seed(ranks: Ranks, sampled: bool) -> Tensor:
    """Each rank draws from torch's generator, and the tp group's first wins.

    Replicas differ even if they were seeded alike.
    """
    if not sampled:
        return torch.zeros((), dtype=torch.long, device=ranks.device)
    seed = torch.randint(2**62, (1,), device="cpu") ^ ranks.replica_salt
    return ranks.tp.broadcast(seed.to(ranks.device))[0]


def _ends_of_runs(engine: Engine, longest: int, max_new_tokens: int) -> list[int]:
    """Returns the numbers of new tokens after which the caches no longer serve.

    LongRoPE rotates every key otherwise once a batch outgrows its original length. As in
    transformers, all the text so far is then read again.
    """
    ends = {max_new_tokens}
    for sublayer in engine.sublayers.values():
        rope = sublayer.rope if isinstance(sublayer, Attention | LatentAttention) else None
        if rope is not None and rope.original_length:
            ends.add(rope.original_length - longest + 1)
    return sorted(end for end in ends if 0 < end <= max_new_tokens)


def _sequences(
    texts: Sequence[Tensor],
    numbers: Sequence[int],
    last_position: int,
    first_step: int,
) -> Sequences:
    """Describes the `texts` that have those numbers."""
    places: dict[bytes, int] = {}
    distinct: list[Tensor] = []
    prompt = []
    for number in numbers:
        key = texts[number].numpy().tobytes()
        if key not in places:
            places[key] = len(distinct)
            distinct.append(texts[number])
        prompt.append(places[key])
    return Sequences(distinct, prompt, numbers, last_position, first_step)
