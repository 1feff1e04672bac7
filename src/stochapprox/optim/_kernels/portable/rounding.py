"""Stochastic rounding in PyTorch operations. The fused kernels compute the same bits.

A value rounds up with a probability equal to its fractional distance from the float below, so that
it is right on average: noise is added below the bits that are kept, and the sum is rounded down.

An element's noise is a hash of three things that every replica, shard and resumed run agrees on:
its position, the parameter's step count, and its old value if that has 16 bits, which tells
tensors of one shape apart. Its weight and its state share that noise, which biases neither.

References
----------
S. Gupta, A. Agrawal, K. Gopalakrishnan and P. Narayanan (2015), "Deep Learning with Limited
Numerical Precision", arXiv:1502.02551.
"""

from typing import Any

import torch
from torch import Tensor

# Large odd numbers, which spread consecutive positions and steps over all 32 bits.
POSITION_STRIDE, STEP_STRIDE = 0x9E3779B9, 0x85EBCA6B
# The second round of Chris Wellons's integer hash "lowbias32", whose top bits are the noise. It
# leaves correlations under 0.02 between neighbours and between steps. A second round is too slow.
HASH_SHIFT, HASH_MULTIPLIER, NOISE_BITS = 15, 0x846CA68B, 16

# The bits of a float32's fraction that bfloat16 lacks, and those of its exponent.
BFLOAT16_DROPS, EXPONENT = 0xFFFF, 0x7F800000
# float16's spacing is 2⁻¹⁰ of a value's binade, or of 2⁻¹⁴ below that. As the bits of float32s:
MIN_NORMAL_FLOAT16_BITS, FLOAT16_PRECISION_BITS = (127 - 14) << 23, 10 << 23
INVERSE_SPACING_BITS = ((2 * 127 + 10) << 23) - 2**32  # less a binade's, those of 1/spacing
# A float32 has 13 more bits, so a fraction of that spacing takes 13 bits of noise. It starts just
# under half a unit, which the sum drops, unless the value is subnormal and so lies between units.
SPARE_NOISE_BITS, FRACTION_UNIT, FRACTION_START = 3, 2.0**-13, 2.0**-14 - 2.0**-24
HALF_BFLOAT16_STEP = 0x8000  # in place of noise, this rounds to the nearest


def noise(param: Tensor, step: int | Tensor, offset: int) -> Tensor:
    """16 bits for each element of a real parameter whose first element is at `offset`."""
    positions = torch.arange(param.numel(), device=param.device).view(param.shape)
    return noise_at(positions, param, step, offset)


def noise_at(positions: Tensor, param: Tensor, step: int | Tensor, offset: int) -> Tensor:
    """The same, for elements at these `positions` after `offset`."""
    bits = positions.int().mul_(_wrapped(POSITION_STRIDE))
    bits += _wrapped(_wrapped(offset * POSITION_STRIDE) + step * STEP_STRIDE)
    if param.element_size() == 2:
        bits = bits ^ (param.view(torch.int16).int() & 0xFFFF)
    bits ^= _shifted(bits, HASH_SHIFT)
    return _shifted(bits.mul_(_wrapped(HASH_MULTIPLIER)), 32 - NOISE_BITS)


def store(stored: Tensor, value: Tensor, bits: Tensor) -> None:
    """Write a float32 `value` into a 16-bit tensor, so that it is right on average."""
    if stored.dtype == torch.bfloat16:
        rounded = ((value.view(torch.int32) + bits) & ~BFLOAT16_DROPS).view(torch.float32)
    else:
        binade = (value.view(torch.int32) & EXPONENT).clamp_min_(MIN_NORMAL_FLOAT16_BITS)
        spacing = (binade - FLOAT16_PRECISION_BITS).view(torch.float32)
        fraction = (bits >> SPARE_NOISE_BITS).float() * FRACTION_UNIT + FRACTION_START
        rounded = (value / spacing).add_(fraction).floor_().mul_(spacing)
    stored.copy_(torch.where(value.isfinite(), rounded, value))


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """A logical shift; PyTorch has arithmetic on signed integers only."""
    return (bits >> shift) & ((1 << (32 - shift)) - 1)


def _wrapped(number: Any) -> Any:
    """The int32 with the same low 32 bits."""
    return (number + 2**31) % 2**32 - 2**31
