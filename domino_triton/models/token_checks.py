"""Finds what is wrong with a batch of tokens, in a few kernels and without waiting for the host.

Each check gives an error code on the device; see sharding/device_errors.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning.batch import Batch, to_device
from ..sharding.consistency import MESSAGES, digest, unlike_numbers
from ..sharding.device_errors import LARGEST, ErrorKind, Messages
from ..sharding.ranks import Ranks
from .multimodal import WHOLE_MODELS

WRONG_BOUNDS = (
    "cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 to at most the number of tokens"
)
NOT_TEXT = (
    "token_type_ids or mm_token_type_ids marks a token of an image or a video, and only the text "
    "model runs here; leave out such records"
)
MEDIA_TOKEN = (
    "token id {} stands for an image, a video or a sound, and only the text model runs here; "
    "leave out such records"
)


class TokenChecks:
    """The limits on a model's ids, labels and positions, and the words for passing each.

    `media` are ids in the vocabulary that only hold the place of an image or the like.
    """

    def __init__(
        self,
        vocabulary: int,
        positions: int,
        ranks: Ranks,
        media: Sequence[int] = (),
    ) -> None:
        outside = f"is outside this model's vocabulary of {vocabulary}"
        too_long = f"is outside this model's {positions} positions; use shorter sequences"
        self.messages: Messages = {
            ErrorKind.TOKEN: f"token id {{}} {outside}".format,
            ErrorKind.LABEL: f"label {{}} {outside}; -100 marks a token with no label".format,
            ErrorKind.POSITION: f"position {{}} {too_long}".format,
            ErrorKind.DOCUMENTS: WRONG_BOUNDS.format,
            ErrorKind.TOKEN_TYPE: lambda token: MEDIA_TOKEN.format(token) if token else NOT_TEXT,
            ErrorKind.UNLIKE_BATCHES: _unlike_batches,
        }
        limits = [vocabulary, vocabulary, positions]
        codes = [ErrorKind.TOKEN.code, ErrorKind.LABEL.code, ErrorKind.POSITION.code]
        table = torch.tensor([limits, codes], device=ranks.device)
        self.limits, self.codes = table[:, :, None, None]  # [3, 1, 1] each
        self.media = torch.tensor(media, device=ranks.device) if media else None
        self.tp = ranks.tp

    def examine(
        self,
        ids: Tensor,
        targets: Tensor,
        labelled: Tensor,
        batch: Batch,
        found: Tensor | None,
        shared: Tensor | int | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns a copy of the ids, the tp group's worst error code, and its count of real tokens.

        `ids`, `targets` and `labelled` are [batch, sequence]. The copy lets the caller go on to
        overwrite its own. `found` is an error code that this rank has found already, and `shared` a
        digest of anything else that the tp ranks must agree on.
        """
        values = torch.stack([ids, targets, batch.position])
        count = batch.count
        outside = (values < 0) | (values >= self.limits)
        wrong = outside & torch.stack([batch.real, labelled, batch.real])
        error = values.clamp(-LARGEST, LARGEST).add_(self.codes).mul_(wrong).max()
        if self.media is not None:
            is_media = (ids[..., None] == self.media).any(-1) & batch.real
            error = error.maximum(((ids + ErrorKind.TOKEN_TYPE.code) * is_media).max())
        if found is not None:
            error = error.maximum(found)
        if batch.masked:
            error = error.maximum(batch.holes())
        if self.tp.size > 1:
            own = digest(values) + batch.shape_number + (0 if found is None else found)
            if shared is not None:
                own = own + shared
            unlike, count = unlike_numbers(self.tp, own, batch.real.sum())
            error = error.maximum(unlike)
        return values[0], error, count


def _unlike_batches(value: int) -> str:
    return f"{MESSAGES[ErrorKind.UNLIKE_BATCHES](value)}, and the same share_prompts"


def check_token_types(
    config: Any,
    shape: torch.Size,
    device: torch.device,
    error: Tensor | None,
    **token_types: Tensor | None,
) -> Tensor | None:
    """Returns the worse of `error` and the code for a token that a processor has marked as media.

    Text has the type 0. Other families' types mean something else: GPT-2 embeds them.
    """
    for name, types in token_types.items():
        if types is None:
            continue
        if not any(config.model_type in whole.text_types for whole in WHOLE_MODELS.values()):
            raise ValueError(f"{name} is not supported for a {config.model_type}; leave it out")
        if not isinstance(types, Tensor) or types.shape != shape:
            raise ValueError(f"{name} must be a tensor of the input's shape, {list(shape)}")
        found = (to_device(types, device) != 0).any() * ErrorKind.TOKEN_TYPE.code
        error = found if error is None else error.maximum(found)
    return error


def document_starts(
    shape: torch.Size,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    seq_idx: Tensor | None,
    device: torch.device,
) -> tuple[Tensor | None, Tensor | None]:
    """Reads the documents of a batch that transformers' padding-free collator has flattened.

    Returns whether each token begins one, [batch, sequence], and an error code. Either is None if
    no argument bears on it.
    """
    starts = None
    error = None
    bounds = [
        to_device(each, device) for each in (cu_seq_lens_q, cu_seq_lens_k) if each is not None
    ]
    if bounds:
        starts, error = _starts_from_bounds(shape, bounds[0], bounds[-1])
    if seq_idx is not None:
        if seq_idx.shape != shape:
            raise ValueError(f"seq_idx is {list(seq_idx.shape)}, not {list(shape)} like the input")
        changes = F.pad(to_device(seq_idx, device).diff() != 0, (1, 0))
        starts = changes if starts is None else starts | changes
    return starts, error


def _starts_from_bounds(shape: torch.Size, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    sequences, length = shape
    if sequences != 1:
        raise ValueError(
            f"cu_seq_lens_q describes one flattened sequence, and input_ids is {list(shape)}"
        )
    is_list = queries.ndim == 1 and len(queries) > 0 and not queries.is_floating_point()
    if not is_list or queries.shape != keys.shape:
        raise ValueError(
            f"cu_seq_lens_q is {queries.dtype} {list(queries.shape)} and "
            f"cu_seq_lens_k {list(keys.shape)}; they must be the same list of integers"
        )
    inside = queries.long().clamp(0, length)
    differ = ((inside != queries) | (inside != keys)).any()
    wrong = differ | (inside.diff() < 0).any() | (inside[0] != 0)
    starts = torch.zeros(length + 1, dtype=torch.bool, device=queries.device)
    starts.index_fill_(0, inside, True)
    return starts[None, :-1], wrong * ErrorKind.DOCUMENTS.code
