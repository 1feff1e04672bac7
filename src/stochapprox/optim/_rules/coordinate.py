"""BCOS as published, in any of the modes of `_modes.py`: a step size for each block.

    x ← (1 − αλ)·x − s·γ·d

The mode gives d and γ. s is 1, or with `signal_fraction` √min(1, mean(m²)/q) as of the previous
step, where q is a slow average of mean(g²). One q for the whole tensor trains better than one for
each row, or than putting q into the denominator. The previous s keeps the step to one pass.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from stochapprox._modes import MODES, MOMENTUM, SECOND_MOMENT, Mode
from stochapprox.optim._distributed import shards
from stochapprox.optim._formats.floats import Extent, StateForm
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.spec import (
    MOMENTUM_SCALE,
    SIGNAL,
    SIGNAL_COUNT,
    SIGNAL_LENGTH,
    Coefficients,
    working_dtype,
)
from stochapprox.optim._private_apis import foreach
from stochapprox.optim._rules.rule import Context, Numbers, UpdateRule, coefficients_in


@dataclass(frozen=True, kw_only=True)
class Coordinate(UpdateRule):
    mode_name: str
    block: str | int = "coordinate"
    signal_fraction: bool = False

    def _second_moment(self, param: Tensor) -> StateForm | None:
        if SECOND_MOMENT not in self.mode.state:
            return None
        if self.block == "coordinate":
            return StateForm(Extent.ELEMENT, param.shape, self.storage.squares_dtype)
        extent = Extent.ROW if self.takes_shards(param) else Extent.TENSOR
        blocks = math.ceil(param.numel() / self._block_length(param))
        return StateForm(extent, (blocks,), working_dtype(param.dtype).to_real())

    def _signal(self, param: Tensor) -> StateForm | None:
        form = StateForm(Extent.TENSOR, (SIGNAL_LENGTH,), working_dtype(param.dtype).to_real())
        return form if self.signal_fraction else None

    STATE: ClassVar = {SECOND_MOMENT: _second_moment, SIGNAL: _signal}

    def plan(self, batch: Batch, context: Context) -> Step:
        step = self._plan_kernel(self.mode, batch, context)
        if not (self.signal_fraction and shards.is_sharded(batch.wholes[0])):
            return step

        def step_and_share_signals(batch: Batch, k: Coefficients) -> None:
            step(batch, k)
            _average_signals_over_shards(batch)

        return step_and_share_signals

    def _plan_kernel(self, mode: Mode, batch: Batch, context: Context) -> Step:
        lengths = []
        if self.block != "coordinate":
            lengths = [self._block_length(x) * (1 + x.is_complex()) for x in batch.wholes]
        offsets = list(map(shards.real_offset, batch.wholes))
        return context.backend.plan_coordinates(batch, mode, lengths, offsets)

    def plan_accumulation(self, batch: Batch, context: Context) -> Step:
        """Mode "c" keeps m alone. "ratio" also keeps a v of g, and corrects no bias."""
        mode = MODES["ratio" if self.mode.corrects_bias else "c"]

        def narrowed(batch: Batch) -> Batch:
            kept = batch.state.keys() & {*mode.state, MOMENTUM_SCALE}
            return replace(batch, state={name: batch.state[name] for name in kept})

        offsets = list(map(shards.real_offset, batch.wholes))
        step = context.backend.plan_coordinates(narrowed(batch), mode, [], offsets)
        return lambda batch, k: step(narrowed(batch), k)

    def coefficients(self, numbers: Numbers) -> Coefficients:
        return coefficients_in(self.mode, numbers)

    def describe(self) -> tuple[str, str]:
        return f"mode {self.mode_name}", ""

    def __str__(self) -> str:
        return f"mode {self.mode_name!r}"

    @property
    def mode(self) -> Mode:
        return MODES[self.mode_name]

    @property
    def keeps_momentum(self) -> bool:
        return MOMENTUM in self.mode.state

    @property
    def takes_sparse_gradients(self) -> bool:
        return self.mode.corrects_bias  # so a row's first gradient needs no seeding

    @property
    def skips_overflows(self) -> bool:
        return True

    def accumulation_problem(self) -> str | None:
        if self.signal_fraction:
            return "signal_fraction"
        return None if self.mode.follows_momentum else str(self)

    def triton_obstacle(self) -> str | None:
        return None if self.block == "coordinate" else "that kernel has no blocks"

    def takes_shards(self, param: Tensor) -> bool:
        if self.block == "coordinate":
            return True
        row, length = param.shape[1:].numel(), self._block_length(param)
        # A stored v can be cut as the rows are only if it has one number for each.
        divides_row = length == row or (row % length == 0 and SECOND_MOMENT not in self.mode.state)
        return divides_row and shards.is_cut_by_rows(param)

    def takes_memory_order(self, param: Tensor) -> bool:
        row, length = param.shape[1:].numel(), self._block_length(param)
        has_whole_rows = param.stride(0) == row and length % row == 0
        return self.block == "coordinate" or length == param.numel() or has_whole_rows

    def stretches(self, param: Tensor) -> list[int]:
        return [param.numel()] if self.block == "coordinate" else [1]

    def _block_length(self, param: Tensor) -> int:
        """How many consecutive elements, in row-major order, share a step size."""
        named = {"coordinate": 1, "row": param.shape[1:].numel(), "tensor": param.numel()}
        length = named[self.block] if isinstance(self.block, str) else self.block
        return max(min(length, param.numel()), 1)


def _average_signals_over_shards(batch: Batch) -> None:
    """A record is linear in means over the elements, so shards combine by their sizes."""
    records = batch.state[SIGNAL]
    shares = [shards.local(param).numel() / max(param.numel(), 1) for param in batch.wholes]
    means = torch.stack(foreach.mul(records, shares))
    shards.add_up(means, batch.wholes[0])
    means[:, SIGNAL_COUNT].round_()
    foreach.copy_(records, means.unbind())
