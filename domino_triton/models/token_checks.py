"""Finds what is wrong with a batch of tokens, on the host or the device and with no wait.

Each check gives an error code in a tensor; see sharding/device_errors.py.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning.batch import Batch
from ..sharding.consistency import MESSAGES
from ..sharding.device_errors import LARGEST, ErrorKind, Messages
from .multimodal import WHOLE_MODELS, media_token_ids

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
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class TokenChecks:
    """The limits on a model's ids, labels and positions, and the words for passing each.

    State:
        tables  For the host and for the device: the limits, their error codes, and the ids that
                only hold the place of an image or the like.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        vocabulary = config.vocab_size
        positions = config.max_position_embeddings
        self.model_type = config.model_type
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
        media = list(media_token_ids(config))
        self.tables = {
            place.type: [torch.tensor(each, device=place) for each in (limits, codes, media)]
            for place in (torch.device("cpu"), device)
        }

    def check_token_types(self, shape: torch.Size, token_types: Sequence[Any]) -> None:
        """Refuses those that are not a processor's. GPT-2's mean something else: it embeds them."""
        for name, types in zip(TOKEN_TYPES, token_types, strict=True):
            if types is None:
                continue
            if not any(self.model_type in whole.text_types for whole in WHOLE_MODELS.values()):
                raise ValueError(f"{name} is not supported for a {self.model_type}; leave it out")
            if not isinstance(types, Tensor) or types.shape != shape:
                raise ValueError(f"{name} must be a tensor of the input's shape, {list(shape)}")

    def examine(
        self,
        values: Tensor,
        labelled: Tensor,
        batch: Batch,
        found: Tensor | None,
        token_types: Sequence[Tensor | None],
    ) -> Tensor:
        """Returns the worst error code, of which `found` is one already.

        `values` is [3, batch, sequence]: the ids, the targets and the positions. Text has the token
        type 0.
        """
        limits, codes, media = self.tables[values.device.type]
        outside = (values < 0) | (values >= limits[:, None, None])
        wrong = outside & torch.stack([batch.real, labelled, batch.real])
        errors = [values.clamp(-LARGEST, LARGEST).add_(codes[:, None, None]).mul_(wrong).max()]
        if len(media):
            ids = values[0]
            is_media = (ids[..., None] == media).any(-1) & batch.real
            errors.append(((ids + ErrorKind.TOKEN_TYPE.code) * is_media).max())
        for types in token_types:
            if types is not None:
                errors.append((types != 0).any() * ErrorKind.TOKEN_TYPE.code)
        if found is not None:
            errors.append(found)
        if batch.masked:
            errors.append(batch.holes())
        return reduce(torch.maximum, errors)


def _unlike_batches(value: int) -> str:
    return f"{MESSAGES[ErrorKind.UNLIKE_BATCHES](value)}, and the same share_prompts"


def document_starts(
    shape: torch.Size,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Reads the documents of a batch that transformers' padding-free collator has flattened.

    Returns whether each token begins one, [batch, sequence], and an error code. Either is None if
    no argument bears on it.
    """
    starts = None
    error = None
    bounds = [each for each in (cu_seq_lens_q, cu_seq_lens_k) if each is not None]
    if bounds:
        starts, error = _starts_from_bounds(shape, bounds[0], bounds[-1])
    if seq_idx is not None:
        if seq_idx.shape != shape:
            raise ValueError(f"seq_idx is {list(seq_idx.shape)}, not {list(shape)} like the input")
        changes = F.pad(seq_idx.diff() != 0, (1, 0))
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
