"""Momentum in 8 bits.

Each row is cut into groups, and a group keeps its largest size s, rounded up to a bfloat16. An
element's code is its sign, times the 3 exponent bits and the first 4 fraction bits of the float

    u = 1 + 247·|m| / s,    which lies in [1, 248].

This is telephony's μ-law (ITU-T G.711). Codes are 3 to 6% apart down to s/100, and s/3952 apart at
zero. It takes no division for each element, and as it is linear between codes, stochastic rounding
is unbiased. Rounding to nearest would lose every change of under 2%, which at β = 0.99 is most.

Each back end has this arithmetic in its own `eight_bit.py`, and the fused ones use it in mid-step.

References
----------
T. Dettmers, M. Lewis, S. Shleifer and L. Zettlemoyer (2022), "8-bit Optimizers via Block-wise
Quantization", arXiv:2110.02861.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM
from stochapprox.optim._distributed import shards
from stochapprox.optim._formats.codes import Codes
from stochapprox.optim._formats.floats import Extent, StateForm
from stochapprox.optim._kernels.backends import Backend
from stochapprox.optim._kernels.batch import Batch, FloatMomenta
from stochapprox.optim._kernels.portable.eight_bit import GROUP, row_length
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import MOMENTUM_SCALE

# A shorter vector is not worth it, and in full precision its shards need not be gathered.
_LEAST_VECTOR = 1 << 16


@dataclass(frozen=True)
class EightBit(Codes):
    TENSORS = MOMENTUM, MOMENTUM_SCALE
    CODE_DTYPE = torch.int8

    @property
    def name(self) -> str:
        return "int8"

    def applies_to(self, shape: torch.Size) -> bool:
        return len(shape) > 1 or shape.numel() >= _LEAST_VECTOR

    def momentum_forms(self, param: Tensor) -> dict[str, StateForm]:
        extent, rows = (Extent.ROW, len(param)) if param.ndim > 1 else (Extent.TENSOR, 1)
        groups = math.ceil(row_length(param.shape) / GROUP)
        return {
            MOMENTUM: StateForm(Extent.ELEMENT, param.shape, self.CODE_DTYPE),
            MOMENTUM_SCALE: StateForm(extent, (rows, groups), torch.bfloat16),
        }

    def decode(self, stored: Sequence[Tensor], shape: torch.Size, backend: Backend) -> Tensor:
        return backend.decode(*stored)

    def encode(
        self, values: Tensor, stored: Sequence[Tensor], step: Any, offset: int, backend: Backend
    ) -> None:
        codes, scales = stored
        backend.encode(values, codes, scales, step, offset)

    def plan_copies(self, batch: Batch, backend: Backend, scratch: Scratch) -> FloatMomenta:
        stored = (tensor for name in self.TENSORS for tensor in batch.state[name])
        if backend.plan_decoding and all(tensor.is_contiguous() for tensor in stored):
            return backend.plan_decoding(batch, [*map(shards.real_offset, batch.wholes)], scratch)
        return super().plan_copies(batch, backend, scratch)

    def fits_kernels(self, stretches: Sequence[int]) -> bool:
        return all(length % GROUP == 0 for length in stretches)
