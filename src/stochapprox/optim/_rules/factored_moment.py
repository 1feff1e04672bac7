"""Adafactor's second moment, which every matrix rule keeps in place of a v for each element.

For each matrix, with gradient G and rows i for its outputs:

    rᵢ ← β₂·rᵢ + (1 − β₂)·meanⱼ Gᵢⱼ²,    cⱼ ← β₂·cⱼ + (1 − β₂)·meanᵢ Gᵢⱼ²

Then rᵢ·cⱼ / mean(c) stands for the mean of Gᵢⱼ², and its inverse root is about aᵢ·bⱼ, with

    aᵢ = 1 / (√rᵢ + ε),    bⱼ = 1 / √(cⱼ / mean(c) + δ)

Without δ = 0.01, a step would have no bound where a row and a column are both nearly idle.

One wild entry would fill mean(c), and so lengthen the step of every other row and column for as
long as it is remembered. So if both a row's and a column's sum of G² pass

    L = 2·(the usual sum of G² over the whole matrix) + 100·(the largest rᵢ·cⱼ / mean(c)),

each such sum counts as L. The usual sum comes from mean(c), or from the present median row or
column if that is larger. A rule that measures G before it moves also clips G at √L.

One wild batch would fill such a rule's momentum, which it would then follow at full speed for a
hundred steps. So if the mean of G² in both the median row and the median column passes 64·mean(c),
it clips G at 8·√mean(c). A gradient that stays so large is caught up with in a few steps. A
micro-batch, which is added to c with nothing forgotten, is not clipped: c may not have filled yet.

References
----------
N. Shazeer and M. Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost",
arXiv:1804.04235.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.matrices import Matrix, Workspace
from stochapprox.optim._kernels.spec import Coefficients, working_dtype
from stochapprox.optim._roles.layout import MatrixLayout
from stochapprox.optim._rules.rule import Context, UpdateRule

_ALIGNMENT = 32  # of each stack, in elements. The last bit of a product can depend on it


@dataclass(frozen=True, kw_only=True)
class MatrixRule(UpdateRule):
    MOMENTS: ClassVar[tuple[str, ...]]  # the names of r and c in its state, and of any v by output

    @abstractmethod
    def reading(self, batch: Batch, tensor: int) -> tuple[MatrixLayout, torch.Size]:
        """How it reads that parameter as matrices, and the shape that the layout applies to."""

    def plan_accumulation(self, batch: Batch, context: Context) -> Step:
        return Matrices(self, batch, context).step_scaled

    def takes_shards(self, param: Tensor) -> bool:
        return shards.is_cut_by_rows(param)


class Stack(NamedTuple):
    """Directions of one shape, or this process's rows of them."""

    directions: Tensor  # (count, rows, columns)
    heights: tuple[int, ...]  # the rows on each process, if shards cut these matrices


class Matrices:
    """A batch's matrices, with the passes over them, and the memory that those work in.

    With a dtype for them, there is also room for a direction D for each matrix.
    """

    def __init__(
        self,
        rule: MatrixRule,
        batch: Batch,
        context: Context,
        directions_dtype: torch.dtype | None = None,
        corrects_bias: bool = False,
    ) -> None:
        x, whole = batch.params[0], batch.wholes[0]
        self._sharded = whole if shards.is_sharded(whole) else None
        outputs, inputs, *_ = (sum(map(Tensor.numel, batch.state[name])) for name in rule.MOMENTS)
        by_shape = defaultdict(list)
        for matrix, heights in _cut(rule, batch, outputs, bool(directions_dtype)):
            by_shape[matrix.rows, matrix.columns, heights].append(matrix)

        def vector(use: str, length: int, dtype: torch.dtype | None = None) -> Tensor:
            return context.scratch.vector(use, length, dtype or working_dtype(x.dtype), x.device)

        size = sum(map(Tensor.numel, batch.params)) if directions_dtype else 0
        size += _ALIGNMENT * len(by_shape)
        directions = vector("directions", size, directions_dtype)
        matrices = []
        self.stacks = []
        start = 0
        for (rows, columns, heights), alike in by_shape.items():
            if directions_dtype and (rows or heights):
                stack = directions.narrow(0, start, len(alike) * rows * columns)
                self.stacks.append(Stack(stack.view(len(alike), rows, columns), heights))
            for matrix in alike:
                matrices.append(matrix._replace(direction_at=start))
                start += rows * columns
            start += -start % _ALIGNMENT
        self.squares = vector("squares", outputs + inputs)
        self.scales = vector("scales", outputs + inputs)
        vectors = self.squares, self.scales, vector("bounds", len(matrices)), directions
        space = Workspace(matrices, rule.MOMENTS, corrects_bias, *vectors)
        self.passes = context.backend.plan_matrices(batch, space, context.scratch)

    def measure(self, measuring_pass: Callable[[], None]) -> None:
        """Run a pass that sets `squares`, and complete them with the other shards' shares."""
        if self._sharded is None:
            measuring_pass()
        else:
            self.squares.zero_()
            measuring_pass()
            shards.add_up(self.squares, self._sharded)

    def step_scaled(self, batch: Batch, k: Coefficients) -> None:
        """Advance r and c, and step along Nesterov's momentum times aᵢ·bⱼ."""
        self.passes.begin(batch, k)
        self.measure(self.passes.measure)
        self.passes.advance()
        self.passes.step_scaled()
        self.passes.end()


def _cut(
    rule: MatrixRule, batch: Batch, all_outputs: int, needs_heights: bool
) -> Iterator[tuple[Matrix, tuple[int, ...]]]:
    """Each matrix, and its rows on each process. Outputs and inputs are in the order of r and c."""
    outputs_at, inputs_at = 0, all_outputs
    for tensor, whole in enumerate(batch.wholes):
        layout, shape = rule.reading(batch, tensor)
        count, all_rows, row_stride = layout.stored_shape(shape)
        _, outputs, inputs = layout.sizes(shape)
        parts = layout.part_ranges(shape)
        # Of the rows of all its matrices, counted through the stack, those that are here.
        per_slice = count * all_rows // max(len(whole), 1)
        own = shards.own_rows(whole) if whole.numel() else range(0)
        held = range(own.start * per_slice, own.stop * per_slice)
        groups = shards.process_groups(whole, "shards") if needs_heights else []
        cuts = shards.rows_by_rank(all_rows, groups[0].size()) if groups else []
        for index in range(count if whole.numel() else 0):
            for number, part in enumerate(parts):
                rows, columns = (
                    (range(inputs), part) if layout.transposed else (part, range(inputs))
                )
                top = index * all_rows + rows.start
                here = _overlap(range(top, top + len(rows)), held) or range(top, top)
                r_at, c_at = index * outputs + part.start, (index * len(parts) + number) * inputs
                places = outputs_at + r_at, inputs_at + c_at
                rows_at, columns_at = reversed(places) if layout.transposed else places
                position = here.start * row_stride + columns.start
                matrix = Matrix(
                    tensor=tensor,
                    start=position - held.start * row_stride,
                    position=position,
                    rows=len(here),
                    all_rows=len(rows),
                    columns=len(columns),
                    row_stride=row_stride,
                    outputs=len(part),
                    inputs=inputs,
                    r_at=r_at,
                    c_at=c_at,
                    outputs_at=places[0],
                    inputs_at=places[1],
                    rows_at=rows_at + here.start - top,
                    columns_at=columns_at,
                )
                # A shard of a stack holds whole matrices.
                yield matrix, () if layout.stacked else tuple(len(_overlap(rows, c)) for c in cuts)
        outputs_at += count * outputs
        inputs_at += count * len(parts) * inputs


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
