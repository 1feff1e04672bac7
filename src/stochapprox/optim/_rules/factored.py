"""The factored rule, for embeddings, heads and other matrices that are not hidden layers.

With a and b from the factored second moment:

    M ← β·M + (1 − β)·G,    N = β·M + (1 − β)·G
    Xᵢⱼ ← (1 − αλ)·Xᵢⱼ − gain·α·aᵢ·bⱼ·Nᵢⱼ

N is Nesterov's momentum. A parameter's first gradient seeds M, r and c.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from stochapprox._modes import MomentWeights
from stochapprox.optim._formats.floats import Extent, StateForm
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.spec import Coefficients, working_dtype
from stochapprox.optim._roles.layout import USE_FSDP2, MatrixLayout
from stochapprox.optim._rules.factored_moment import Matrices, MatrixRule
from stochapprox.optim._rules.rule import Context, Numbers, coefficients

OUTPUT_MOMENT, INPUT_MOMENT = "output_moment", "input_moment"
# The default β₂, unless β is larger: the step of an idle row, βᵗ/√β₂ᵗ, would then grow.
_BETA2 = 0.95


def by_output(rule: "Factored", param: Tensor) -> StateForm:
    count, outputs, _ = rule.layout.sizes(param.shape)
    return StateForm(Extent.TENSOR, (count, outputs), working_dtype(param.dtype))


def by_input(rule: "Factored", param: Tensor) -> StateForm:
    count, _, inputs = rule.layout.sizes(param.shape)
    parts = len(rule.layout.part_ranges(param.shape))
    return StateForm(Extent.TENSOR, (count, parts, inputs), working_dtype(param.dtype))


@dataclass(frozen=True, kw_only=True)
class Factored(MatrixRule):
    """A rule for hidden matrices subclasses this, and has its own `plan`."""

    layout: MatrixLayout = field(default_factory=MatrixLayout)
    gain: float = 1.0

    STATE: ClassVar = {OUTPUT_MOMENT: by_output, INPUT_MOMENT: by_input}
    MOMENTS: ClassVar[tuple[str, ...]] = OUTPUT_MOMENT, INPUT_MOMENT
    NAME: ClassVar[str] = "factored"  # a subclass's is its `direction`

    def plan(self, batch: Batch, context: Context) -> Step:
        return Matrices(self, batch, context).step_scaled

    def reading(self, batch: Batch, tensor: int) -> tuple[MatrixLayout, torch.Size]:
        return self.layout, batch.wholes[tensor].shape

    def coefficients(self, numbers: Numbers) -> Coefficients:
        beta2 = max(_BETA2, numbers.beta) if numbers.beta2 is None else numbers.beta2
        return coefficients(numbers, beta2, MomentWeights(new=1 - beta2, old=beta2), self.gain)

    def describe(self) -> tuple[str, str]:
        return self.NAME, f"gain {self.gain:g}" if type(self) is Factored else str(self.layout)

    @property
    def densifies_gradients(self) -> bool:
        return True

    def problem(self, param: Tensor) -> str | None:
        if problem := self.layout.mismatch(param.shape):
            remedy = f". If a wrapper has flattened it, {USE_FSDP2}" if param.ndim < 2 else ""
            return problem + remedy
        return "is complex: give it a group without a matrix rule" if param.is_complex() else None

    def stretches(self, param: Tensor) -> list[int]:
        if self.layout.transposed:
            return list(map(len, self.layout.part_ranges(param.shape)))
        return [self.layout.sizes(param.shape)[2]]

    def simplest(self) -> Self:
        return replace(self, layout=MatrixLayout(), gain=1.0)
