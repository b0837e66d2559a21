"""Gives the embedding and the head another number of rows, split afresh over the tp ranks."""

from dataclasses import replace

import torch

from ..kernels import cards
from ..nn.embedding import Embedding
from ..nn.lm_head import LMHead
from ..planning.sublayer import check_sizes
from ..sharding.factory import ParameterFactory, fill_random
from ..sharding.full_tensors import gather_full
from ..sharding.placement import split_evenly
from ..sharding.ranks import Ranks
from ..sharding.record import all_masters_of, owner_of, placement_of
from ..sharding.sharded_tensor import copy_of_parameter, own_boxes, set_placement
from ..sharding.weight_ring import RingBucket
from .decoder import Decoder
from .files.tokenizer_files import after_resize
from .peft_methods import adapter_of


def resize_vocabulary(
    decoder: Decoder,
    new_num_tokens: int | None,
    pad_to_multiple_of: int | None,
    mean_resizing: bool,
) -> None:
    """Does transformers' `resize_token_embeddings`. Every rank calls it."""
    check_sizes(new_num_tokens=new_num_tokens, pad_to_multiple_of=pad_to_multiple_of)
    old_size = decoder.config.vocab_size
    tokens = new_num_tokens or old_size
    unit = pad_to_multiple_of or 1
    size = cards.ceil_div(tokens, unit) * unit
    files = decoder.source.tokenizer_files
    if tokens != old_size:
        files = after_resize(files, tokens)
    if size != old_size:
        _resize_ends(decoder, size, mean_resizing)
    decoder.source.tokenizer_files = files


def _resize_ends(decoder: Decoder, size: int, mean_resizing: bool) -> None:
    ends = decoder.vocabulary_ends.values()
    if adapter_of(decoder) is not None or all_masters_of([end.weight for end in ends]):
        raise ValueError("resize the embeddings before adding an adapter or making an optimizer")
    # It may refuse, and nothing has changed yet.
    split_evenly(size, decoder.ranks.tp.size, "vocabulary entries")

    seed = None if mean_resizing else decoder.ranks.common_seed()
    tied = decoder.head.weight is decoder.embedding.weight
    for end in ends:
        _resize(end, size, decoder.ranks, seed)
    if tied:
        decoder.head.weight = decoder.embedding.weight
    decoder.config.vocab_size = size
    decoder.source.resized = True
    decoder.update_token_checks()
    _reshard(decoder)
    decoder.engine.forget_programs()


def _reshard(decoder: Decoder) -> None:
    """Under `shard_weights`, learned positions leave the old matrix's bucket for the new one's."""
    for name, parameter in list(decoder.embedding.named_parameters(recurse=False)):
        placement = placement_of(parameter)
        if placement is not None and isinstance(owner_of(parameter), RingBucket):
            copy = copy_of_parameter(parameter, placement).requires_grad_(parameter.requires_grad)
            setattr(decoder.embedding, name, copy)
    decoder.engine.shard_weights()


@torch.no_grad()
def _resize(end: Embedding | LMHead, size: int, ranks: Ranks, seed: int | None) -> None:
    """Resizes one matrix.

    New rows are random, or without a seed the old ones' mean, which disturbs a softmax least.
    """
    old = end.weight
    old_placement = placement_of(old)
    assert old_placement is not None
    ((name, full),) = gather_full(old, old_placement, ranks.tp)

    end.size = size
    end.make_weight(ParameterFactory(ranks, old.dtype))
    end.weight.requires_grad_(old.requires_grad)
    fresh = placement_of(end.weight)
    assert fresh is not None
    placement = replace(old_placement, pieces=(fresh.pieces[0]._replace(name=name),))
    set_placement(end.weight, placement)

    (box,) = own_boxes(end.weight, placement)
    if seed is None:
        box.values.copy_(full.mean(0, dtype=torch.float32))
    else:
        fill_random(box, seed, old_placement.std)
    kept = full[box.slices]
    box.values[: len(kept)] = kept
