"""Momentum in 8 bits, in PyTorch's operations. `_formats/eight_bit.py` defines the codes."""

import torch
from torch import Tensor
from torch.nn import functional

from stochapprox.optim._kernels.portable import rounding

GROUP = 64
SPAN = 247.0  # code 127 stands for u = 1 + SPAN, and so for s
DROPPED_BITS = 19  # of u's fraction
NOISE_SHIFT, NOISE_MASK = DROPPED_BITS - rounding.NOISE_BITS, (1 << rounding.NOISE_BITS) - 1
BITS_OF_ONE = 0x3F800000
_QUIET_NAN = 0x7FC00000  # rounded up, a NaN with more bits set would become −0
LEAST_SCALE = 1e-30  # for the division, which must not overflow


def row_length(shape: torch.Size) -> int:
    """A row is a slice along the first axis, which no shard cuts. A vector is one row."""
    return shape[1:].numel() if len(shape) > 1 else shape.numel()


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """A new, contiguous float32 tensor."""
    groups = _in_groups(codes, scales).int()
    u = ((groups.abs() << DROPPED_BITS) + BITS_OF_ONE).view(torch.float32)
    sizes = (u - 1) * (scales.float() * (1 / SPAN))[..., None]
    return _like(codes, sizes.copysign_(groups))


def encode(values: Tensor, codes: Tensor, scales: Tensor, step: int | Tensor, offset: int) -> None:
    """Overwrite `codes` and `scales`. The step count and a shard's offset choose the noise."""
    groups = _in_groups(values.float(), scales)
    sizes = groups.abs()
    largest = sizes.view(torch.int32).amax(dim=-1).clamp_max_(_QUIET_NAN)
    rounded_up = (largest + rounding.BFLOAT16_DROPS) & ~rounding.BFLOAT16_DROPS
    scale = rounded_up.view(torch.float32)
    u = sizes.mul_((SPAN / scale.clamp_min(LEAST_SCALE))[..., None]).add_(1)
    noise = _noise(codes, scales, step, offset) << NOISE_SHIFT
    size_codes = (u.view(torch.int32) - BITS_OF_ONE + noise) >> DROPPED_BITS
    codes.copy_(_like(codes, size_codes.where(groups >= 0, -size_codes)))
    scales.copy_(scale)


def _noise(codes: Tensor, scales: Tensor, step: int | Tensor, offset: int) -> Tensor:
    """a·lane + b, modulo 2¹⁶: two hashes for a group, and any two of its lanes are independent."""
    rows, groups = (torch.arange(size, device=codes.device) for size in scales.shape)
    starts = rows[:, None, None] * row_length(codes.shape) + groups[:, None] * GROUP
    a, b = (rounding.noise_at(starts + lane, codes, step, offset) for lane in (0, 1))
    return (a * torch.arange(GROUP, dtype=torch.int32, device=codes.device) + b) & NOISE_MASK


def _in_groups(tensor: Tensor, scales: Tensor) -> Tensor:
    """With shape (rows, groups, GROUP). Zeros fill each row's last group."""
    rows, groups = scales.shape
    length = row_length(tensor.shape)
    padded = functional.pad(tensor.reshape(rows, length), (0, groups * GROUP - length))
    return padded.view(rows, groups, GROUP)


def _like(codes: Tensor, groups: Tensor) -> Tensor:
    return groups.flatten(1)[:, : row_length(codes.shape)].contiguous().view(codes.shape)
