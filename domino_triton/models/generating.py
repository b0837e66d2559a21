"""`generate` as in transformers: checks a call on all ranks, and shapes its result."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..generation.decoding import NO_TOKEN
from ..generation.generate import generate
from ..planning.batch import to_device
from ..scheduler.capturing import bound_for_a_graph
from ..sharding.consistency import Activity, require_replicas
from ..sharding.meetings import meet
from .decoder import Tokens, check_ids
from .generation_settings import GenerationSettings, check_room, read_settings
from .lone_rank import refuse_if_alone
from .media import refuse_media_inputs
from .model import Model
from .modes import without_dropout
from .token_checks import TOKEN_TYPES
from .token_reader import BatchTensors


@dataclass(frozen=True)
class Generated(Mapping[str, Tensor]):
    """What `generate` returns under `return_dict_in_generate`, to be read by attribute or key."""

    sequences: Tensor  # [sequences, prompt + new]
    token_logprobs: Tensor  # fp32 [sequences, new], with 0 after a sequence's end
    completion_mask: Tensor  # bool [sequences, new]: up to and with the stop token

    def __getitem__(self, key: str) -> Tensor:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def generate_text(
    model: Model,
    ids: Tensor,
    mask: Tensor | None,
    generation_config: Any,
    keywords: dict[str, Any],
) -> Tensor | Generated:
    if bound_for_a_graph():
        raise RuntimeError("generate cannot run inside dt.graphed; call it before the step")
    refuse_if_alone(model.ranks)
    meet(model.ranks.tp, "generate", model.ranks.timeout)
    refuse_media_inputs(keywords)
    token_types = {name: keywords.pop(name, None) for name in TOKEN_TYPES}
    check_ids("input_ids", ids, ids.shape)
    positions = model.config.max_position_embeddings
    stored = model.generation_config
    settings = read_settings(stored, generation_config, keywords, ids.shape[1], positions)
    on_host = ids.cpu().long()
    ids = to_device(on_host, model.ranks.device)
    if mask is None:
        mask = _mask_from_padding(on_host, settings)

    inputs = _read_prompts(model, on_host, mask, settings, token_types).inputs
    is_token = inputs.rows.batch.real.cpu()
    prompts = [row[real] for row, real in zip(on_host, is_token, strict=True)]
    _check_lengths([len(each) for each in prompts], settings.max_new_tokens, positions)
    _gather_weights(model)

    repeats = settings.num_return_sequences
    repeated = [prompt for prompt in prompts for _ in range(repeats)]
    with torch.inference_mode(False), torch.no_grad(), without_dropout(model):
        call = model.engine.describe(inputs)
        with torch.autocast(ids.device.type, enabled=False):  # The call has its type.
            new = generate(model.engine, call, repeated, settings.sampling, settings.max_new_tokens)

    real = new.ids != NO_TOKEN
    padding = [settings.pad_token_id, *settings.sampling.eos_token_id, 0]
    completions = new.ids.where(real, next(each for each in padding if each is not None))
    sequences = torch.cat([ids.repeat_interleave(repeats, 0), completions], 1)
    if settings.return_dict_in_generate:
        return Generated(sequences, new.logprobs, real)
    return sequences


def _mask_from_padding(ids: Tensor, settings: GenerationSettings) -> Tensor | None:
    """As in transformers, a padding token counts as padding unless it is also a stop token."""
    pad = settings.pad_token_id
    return None if pad is None or pad in settings.sampling.eos_token_id else ids != pad


def _read_prompts(
    model: Model,
    ids: Tensor,
    mask: Tensor | None,
    settings: GenerationSettings,
    token_types: dict[str, Tensor | None],
) -> Tokens:
    """Raises on every rank of the tp group if the batch is wrong, or if they disagree."""
    digest = zlib.crc32(repr(settings).encode())
    tokens = model.decoder.read_tokens(BatchTensors(ids, mask, **token_types), digest=digest)
    model.engine.errors.record(tokens.error, wait=True)
    hooked = [
        point.name
        for point in tokens.hooked
        if point.module._forward_hooks or point.module._forward_pre_hooks
    ]
    if hooked:
        raise ValueError(f"generate calls no hooks, and {hooked[0]} has one; remove it first")
    return tokens


def _check_lengths(lengths: list[int], new_tokens: int, positions: int) -> None:
    if 0 in lengths:
        raise ValueError(f"prompt {lengths.index(0)} is all padding; it needs at least one token")
    check_room(max(lengths), new_tokens, positions, "max_new_tokens")


def _gather_weights(model: Model) -> None:
    """Brings the weights up to date. If that takes the other replicas, it checks that they come."""
    ranks = model.ranks
    model.finish_pending()
    if model.engine.options.shard_weights:
        require_replicas(ranks.dp, ranks.device, Activity.READING)
    model.make_room()
    for sublayer in model.decoder.sublayers:
        sublayer.check()
