"""How a parameter is read as matrices that map inputs to outputs."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

AXES = ("out in", "in out", "stack out in", "stack in out")
USE_FSDP2 = "as FullyShardedDataParallel does, shard with fully_shard (FSDP2), which keeps shapes"


@dataclass(frozen=True)
class MatrixLayout:
    """`axes` names the parameter's first axes, and the last name covers all that follow.

    A fused weight's outputs are cut into `parts` of these sizes, each a matrix of its own.
    """

    axes: str = "out in"
    parts: tuple[int, ...] = ()

    def __str__(self) -> str:
        if len(self.parts) > 3 and len(set(self.parts)) == 1:
            return f"{self.axes}; {len(self.parts)} parts of {self.parts[0]}"
        return f"{self.axes}; {' + '.join(map(str, self.parts))}" if self.parts else self.axes

    @property
    def stacked(self) -> bool:
        return self.axes.startswith("stack")

    @property
    def transposed(self) -> bool:
        return self.axes.endswith("out")

    def stored_shape(self, shape: torch.Size) -> tuple[int, int, int]:
        """(matrices in the stack, rows, columns), as they lie in memory."""
        if self.stacked:
            return shape[0], shape[1], shape[2:].numel()
        return 1, shape[0], shape[1:].numel()

    def sizes(self, shape: torch.Size) -> tuple[int, int, int]:
        """(matrices in the stack, outputs, inputs)."""
        count, rows, columns = self.stored_shape(shape)
        return (count, columns, rows) if self.transposed else (count, rows, columns)

    def part_ranges(self, shape: torch.Size) -> list[range]:
        """The outputs of each part."""
        sizes = self.parts or (self.sizes(shape)[1],)
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def mismatch(self, shape: torch.Size) -> str | None:
        """Why a parameter of this shape cannot be read so, or None if it can."""
        if len(shape) < len(self.axes.split()):
            return f"has shape {tuple(shape)}, which lacks the axes {self.axes!r}"
        outputs = self.sizes(shape)[1]
        if self.parts and sum(self.parts) != outputs:
            return f"has {outputs} outputs, but its parts {list(self.parts)} add up otherwise"
        return None
