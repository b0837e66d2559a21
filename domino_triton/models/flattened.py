"""The documents of a flattened batch, as transformers' padding-free collator describes them beside its positions."""

from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning.batch import to_device
from ..sharding.device_errors import ErrorKind, Messages


def _wrong_bounds(_: int) -> str:
    return "cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 to at most the number of tokens"


MESSAGES: Messages = MappingProxyType({ErrorKind.DOCUMENTS: _wrong_bounds})


def _from_bounds(shape: torch.Size, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    if shape[0] != 1:
        raise ValueError(
            f"cu_seq_lens_q describes one flattened sequence, and input_ids is {list(shape)}"
        )
    if (
        queries.ndim != 1
        or queries.shape != keys.shape
        or queries.is_floating_point()
        or not len(queries)
    ):
        raise ValueError(
            f"cu_seq_lens_q is {queries.dtype} {list(queries.shape)} and cu_seq_lens_k {list(keys.shape)}; "
            "they must be the same list of integers"
        )
    inside = queries.long().clamp(0, shape[1])
    wrong = (
        ((inside != queries) | (inside != keys)).any()
        | (inside.diff() < 0).any()
        | (inside[0] != 0)
    )
    begins = torch.zeros(shape[1] + 1, dtype=torch.bool, device=queries.device).index_fill_(
        0, inside, True
    )
    return begins[None, :-1], wrong * ErrorKind.DOCUMENTS.code


def documents_of(
    shape: torch.Size,
    queries: Tensor | None,
    keys: Tensor | None,
    numbers: Tensor | None,
    device: torch.device,
) -> tuple[Tensor | None, Tensor | None]:
    """The places that begin a document, and any fault, from `cu_seq_lens_q`, `cu_seq_lens_k` and `seq_idx`."""
    begins = fault = None
    if given := [to_device(bounds, device) for bounds in (queries, keys) if bounds is not None]:
        begins, fault = _from_bounds(shape, given[0], given[-1])
    if numbers is not None:
        if numbers.shape != shape:
            raise ValueError(f"seq_idx is {list(numbers.shape)}, not {list(shape)} like the input")
        changes = F.pad(to_device(numbers, device).diff() != 0, (1, 0))
        begins = changes if begins is None else begins | changes
    return begins, fault
