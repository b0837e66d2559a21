"""What `get_input_embeddings()` and `get_output_embeddings()` return: a sublayer's vocabulary matrix alone."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor

from ..planning.hook_warnings import WarnsOfHooks
from ..planning.sublayer import Sublayer

NAMES = ("weight", "token_rows")


class _VocabularyParameters(MutableMapping[str, Any]):
    """Reads and writes the sublayer's own entries, so it follows a resize, an adapter or an assignment."""

    def __init__(self, sublayer: Sublayer) -> None:
        self.sublayer = sublayer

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
            raise AttributeError(
                f"the vocabulary's matrix has no {name}, and no kernel would read one"
            )
        self.sublayer._parameters[name] = parameter

    def __delitem__(self, name: str) -> None:
        del self.sublayer._parameters[name]


class VocabularyView(WarnsOfHooks):
    """The token embedding or the output matrix, as transformers has them.

    Our embedding also holds the learned positions, and our head the final norm. This module has neither, so freezing
    it leaves them alone. `weight` is this rank's rows; the sizes are those of the whole matrix.
    """

    weight: Tensor

    def __init__(self, sublayer: Sublayer) -> None:
        super().__init__()
        vars(self).update(
            sublayer=sublayer, _parameters=_VocabularyParameters(sublayer)
        )  # It is no child module.

    @property
    def num_embeddings(self) -> int:
        return vars(self)["sublayer"].size

    @property
    def embedding_dim(self) -> int:
        return vars(self)["sublayer"].hidden

    out_features = num_embeddings
    in_features = embedding_dim

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("the embedding and the head run only inside their model; call the model")
