"""An end sublayer's matrix as a module of its own, which is how transformers has it.

`get_input_embeddings()`, `get_output_embeddings()` and a classifier's `score` return one.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor

from ..planning.hook_refusals import MayRefuseHooks
from ..planning.sublayer import Sublayer

NAMES = ("weight", "token_rows")
HOOK_FOR_HEAD = "model.layers[-1], or the model, whose output has last_hidden_state and logits"


class _MatrixParameters(MutableMapping[str, Any]):
    """The sublayer's own entries, so it follows a resize, an adapter or an assignment."""

    def __init__(self, sublayer: Sublayer) -> None:
        self.sublayer: Any = sublayer

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.sublayer._parameters if name in NAMES)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        if name not in NAMES:
            raise KeyError(name)
        return self.sublayer._parameters[name]

    def __setitem__(self, name: str, parameter: Any) -> None:
        if name not in NAMES:
            raise AttributeError(f"this matrix has no {name}, and no kernel would read one")
        self.sublayer._parameters[name] = parameter

    def __delitem__(self, name: str) -> None:
        del self.sublayer._parameters[name]


class MatrixView(MayRefuseHooks):
    """The matrix of the embedding or of a head, which is [sublayer.size, sublayer.hidden] in all.

    Our embedding also holds the learned positions, and a head the final norm. This module has
    neither, so freezing it leaves them alone.
    """

    weight: Tensor

    def __init__(self, sublayer: Sublayer, hook_instead: str | None = HOOK_FOR_HEAD) -> None:
        super().__init__()
        self.hook_instead = hook_instead
        # Held through the mapping, so that the sublayer does not become a child of this module.
        self._matrix = _MatrixParameters(sublayer)
        self._parameters = self._matrix  # type: ignore[assignment]

    @property
    def num_embeddings(self) -> int:
        return self._matrix.sublayer.size

    @property
    def embedding_dim(self) -> int:
        return self._matrix.sublayer.hidden

    out_features = num_embeddings
    in_features = embedding_dim

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("the embedding and the head run only inside their model; call the model")
