# mypy: disable-error-code="untyped-decorator"
"""8-bit momentum in Triton. `_formats/eight_bit.py` defines the codes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stochapprox.optim._kernels.portable import eight_bit, rounding
from stochapprox.optim._kernels.triton.rounding import hashed, widened

# A program can read only those globals that are `constexpr`.
GROUP = tl.constexpr(eight_bit.GROUP)
_SPAN, _LEAST_SCALE = tl.constexpr(eight_bit.SPAN), tl.constexpr(eight_bit.LEAST_SCALE)
_DROPPED_BITS = tl.constexpr(eight_bit.DROPPED_BITS)
_BITS_OF_ONE = tl.constexpr(eight_bit.BITS_OF_ONE)
_NOISE_SHIFT, _NOISE_MASK = tl.constexpr(eight_bit.NOISE_SHIFT), tl.constexpr(eight_bit.NOISE_MASK)
_BFLOAT16_DROPS = tl.constexpr(rounding.BFLOAT16_DROPS)
_GROUPS_AT_A_TIME = tl.constexpr(16)


@triton.jit
def decoded(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """From codes of shape (groups, GROUP), and each group's stored scale."""
    signed = codes.to(tl.int32)
    u = ((tl.abs(signed) << _DROPPED_BITS) + _BITS_OF_ONE).to(tl.float32, bitcast=True)
    sizes = (u - 1) * (widened(scales) / _SPAN)[:, None]
    return tl.where(signed < 0, -sizes, sizes)


@triton.jit
def encoded(values: tl.tensor, starts: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverse, for groups whose first elements have these positions in their parameter."""
    sizes = tl.abs(values)
    # Floats that are not negative have the order of their bits, with NaN last. A GPU's own NaN has
    # every bit set, and must not be rounded further up.
    largest = tl.minimum(tl.max(sizes.to(tl.int32, bitcast=True), 1), 0x7FC00000)
    scales = ((largest + _BFLOAT16_DROPS) >> 16).to(tl.uint16)
    factors = tl.full((), _SPAN, tl.float32) / tl.maximum(widened(scales), _LEAST_SCALE)
    u = sizes * factors[:, None] + 1
    slopes = hashed(starts, step, 0).to(tl.int32)
    intercepts = hashed(starts + 1, step, 0).to(tl.int32)
    noise = (slopes[:, None] * tl.arange(0, GROUP)[None, :] + intercepts[:, None]) & _NOISE_MASK
    noisy = u.to(tl.int32, bitcast=True) + (noise << _NOISE_SHIFT)
    size_codes = (noisy - _BITS_OF_ONE) >> _DROPPED_BITS
    return tl.where(values < 0, -size_codes, size_codes).to(tl.int8), scales


@triton.jit(do_not_specialize=["count", "offset"])
def pass_over_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    step: tl.tensor | None,
    count: tl.tensor,
    row_length: tl.tensor,
    offset: tl.tensor,
) -> None:
    """Encodes if it has a step count, and otherwise decodes."""
    groups = tl.program_id(0).to(tl.int64) * _GROUPS_AT_A_TIME + tl.arange(0, _GROUPS_AT_A_TIME)
    in_a_row = (row_length + (GROUP - 1)) // GROUP
    columns = groups % in_a_row * GROUP
    starts = groups // in_a_row * row_length + columns
    lanes = tl.arange(0, GROUP)[None, :]
    places = starts[:, None] + lanes
    inside = (groups < count)[:, None] & (columns[:, None] + lanes < row_length)
    if step is None:
        stored = tl.load(codes + places, inside, other=0)
        tl.store(values + places, decoded(stored, tl.load(scales + groups, groups < count)), inside)
    else:
        momenta = tl.load(values + places, inside, other=0.0)
        new_codes, new_scales = encoded(momenta, offset + starts, tl.load(step))
        tl.store(codes + places, new_codes, inside)
        tl.store(scales + groups, new_scales, groups < count)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    values = torch.empty(codes.shape, dtype=torch.float32, device=codes.device)
    _launch(codes, scales, values, None, 0)
    return values


def encode(values: Tensor, codes: Tensor, scales: Tensor, step: int | Tensor, offset: int) -> None:
    count = step if isinstance(step, Tensor) else torch.full((), step, device=codes.device)
    _launch(codes, scales, values, count, offset)


def _launch(
    codes: Tensor, scales: Tensor, values: Tensor, step: Tensor | None, offset: int
) -> None:
    """All three tensors are contiguous."""
    if codes.numel():
        programs = triton.cdiv(scales.numel(), _GROUPS_AT_A_TIME.value)
        sizes = scales.numel(), eight_bit.row_length(codes.shape), offset
        with torch.cuda.device_of(codes):
            pass_over_groups[(programs,)](codes, scales.view(torch.uint16), values, step, *sizes)
