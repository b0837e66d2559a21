"""What attention and the MLP share: Megatron's pair of projections."""

from torch import Tensor

from ..planning.setup import Setup
from ..planning.sublayer import Context, RowFormat
from ..sharding.factory import ParameterFactory
from .projection import Projecting, Projection


class ParallelBlock(Projecting[Context]):
    """A column-parallel projection "in", work on this rank's columns, and a row-parallel "out".

    Only its projections read `normed` and `d_partial`, so they choose the format of those rows.
    """

    in_weight: Tensor  # [this rank's columns, hidden]
    in_bias: Tensor | None
    out_weight: Tensor  # [hidden, this rank's columns]
    out_bias: Tensor | None  # [hidden]

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self.projections = {
            "in": Projection(self, "in_weight", "in_bias"),
            "out": Projection(self, "out_weight"),
        }

    def output_bias(self) -> Tensor | None:
        return self.out_bias

    def input_format(self, setup: Setup) -> RowFormat:
        """Returns the format that all its projections ask for, and otherwise the plain one."""
        formats = {projection.row_format(setup) for projection in self.projections.values()}
        return formats.pop() if len(formats) == 1 else super().input_format(setup)

    def columns(self, setup: Setup) -> list[slice]:
        return setup.column_slices(self.hidden)
