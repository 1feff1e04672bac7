"""The drop-in rule: AdamW's step for a matrix, on the factored second moment, in one pass.

    m ← β·m + (1 − β)·g
    v = β₂·rᵢ·cⱼ / mean(c) + (1 − β₂)·g²
    x ← (1 − αλ)·x − α·clip(n̂ / (√v̂ + ε), ±2),    n = β·m + (1 − β)·g

Hats are Adam's bias corrections. r and c are those of the previous step, which keeps the step to
one pass. It is clipped because both can be far below an element's own g². n is Nesterov's
momentum, which wins back what the coarser v loses at high learning rates.

r and c do not remember one wild entry as AdamW's v does, so m must not either: what is kept of it
is clipped at 10·(√v̂ + ε). It then falls to the usual size in a few steps, not in hundreds.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stochapprox._modes import MODES, row_axes
from stochapprox.optim._formats.floats import Extent, StateForm
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.spec import Coefficients, working_dtype
from stochapprox.optim._roles.layout import MatrixLayout
from stochapprox.optim._rules.factored_moment import Matrices, MatrixRule
from stochapprox.optim._rules.rule import Context, Numbers, coefficients_in

ROW_MOMENT, COLUMN_MOMENT = "row_moment", "column_moment"
_MODE = MODES["adam"]


@dataclass(frozen=True, kw_only=True)
class DropIn(MatrixRule):
    def _by_row(self, param: Tensor) -> StateForm:
        """Axes of length 1 let it broadcast against the parameter, as they do the columns'."""
        cut = row_axes(param.shape)
        shape = param.shape[:cut] + (1,) * (param.ndim - cut)
        return StateForm(Extent.TENSOR, shape, working_dtype(param.dtype))

    def _by_column(self, param: Tensor) -> StateForm:
        cut = row_axes(param.shape)
        shape = (1,) * cut + tuple(param.shape[cut:])
        return StateForm(Extent.COLUMN, shape, working_dtype(param.dtype))

    STATE: ClassVar = {ROW_MOMENT: _by_row, COLUMN_MOMENT: _by_column}
    MOMENTS = ROW_MOMENT, COLUMN_MOMENT

    def plan(self, batch: Batch, context: Context) -> Step:
        matrices = Matrices(self, batch, context, corrects_bias=True)
        passes = matrices.passes

        def step(batch: Batch, k: Coefficients) -> None:
            passes.begin(batch, k)
            matrices.measure(passes.step_drop_in)
            passes.advance()
            passes.end()

        return step

    def reading(self, batch: Batch, tensor: int) -> tuple[MatrixLayout, torch.Size]:
        """From the state, because the rows of a sparse gradient have a shape of their own."""
        sizes = [batch.state[name][tensor].numel() for name in self.MOMENTS]
        return MatrixLayout(), torch.Size(sizes)

    def coefficients(self, numbers: Numbers) -> Coefficients:
        return coefficients_in(_MODE, numbers)

    def describe(self) -> tuple[str, str]:
        return f"mode {_MODE.name}", ""

    @property
    def takes_sparse_gradients(self) -> bool:
        return True

    @property
    def skips_overflows(self) -> bool:
        return True

    def takes_memory_order(self, param: Tensor) -> bool:
        return row_axes(param.shape) == 1 and param.stride(0) == param.shape[1:].numel()

    def stretches(self, param: Tensor) -> list[int]:
        return [param.shape[row_axes(param.shape) :].numel()]
