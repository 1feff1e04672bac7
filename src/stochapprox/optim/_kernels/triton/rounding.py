# mypy: disable-error-code="untyped-decorator"
"""How the Triton programs read and write 16-bit floats. portable/rounding.py defines the result."""

import triton
import triton.language as tl

from stochapprox.optim._kernels.portable import rounding

# A program can read only those globals that are `constexpr`.
_HALF_BFLOAT16_STEP = tl.constexpr(rounding.HALF_BFLOAT16_STEP)
_POSITION_STRIDE = tl.constexpr(rounding.POSITION_STRIDE)
_STEP_STRIDE = tl.constexpr(rounding.STEP_STRIDE)
_HASH_SHIFT = tl.constexpr(rounding.HASH_SHIFT)
_HASH_MULTIPLIER = tl.constexpr(rounding.HASH_MULTIPLIER)
_DISCARDED_BITS = tl.constexpr(32 - rounding.NOISE_BITS)
_BFLOAT16_DROPS = tl.constexpr(rounding.BFLOAT16_DROPS)
_EXPONENT = tl.constexpr(rounding.EXPONENT)
_MIN_NORMAL_FLOAT16_BITS = tl.constexpr(rounding.MIN_NORMAL_FLOAT16_BITS)
_FLOAT16_PRECISION_BITS = tl.constexpr(rounding.FLOAT16_PRECISION_BITS)
_INVERSE_SPACING_BITS = tl.constexpr(rounding.INVERSE_SPACING_BITS)
_SPARE_NOISE_BITS = tl.constexpr(rounding.SPARE_NOISE_BITS)
_FRACTION_UNIT = tl.constexpr(rounding.FRACTION_UNIT)
_FRACTION_START = tl.constexpr(rounding.FRACTION_START)
_BFLOAT16_NAN = tl.constexpr(0x7FC0)


@triton.jit
def widened(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.uint16:
        value = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def hashed(positions: tl.tensor, step: tl.tensor, weight_bits: tl.tensor) -> tl.tensor:
    bits = positions.to(tl.uint32) * _POSITION_STRIDE + tl.cast(step, tl.uint32) * _STEP_STRIDE
    bits ^= weight_bits
    return ((bits ^ (bits >> _HASH_SHIFT)) * _HASH_MULTIPLIER) >> _DISCARDED_BITS


@triton.jit
def noise(positions: tl.tensor, step: tl.tensor, stored_x: tl.tensor) -> tl.tensor:
    if stored_x.dtype == tl.float32:
        bits = hashed(positions, step, 0)
    else:
        bits = hashed(positions, step, stored_x.to(tl.uint16, bitcast=True).to(tl.uint32))
    return bits


@triton.jit
def rounded(value: tl.tensor, bits: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`value` as the pointer `like` stores it."""
    if like.dtype.element_ty == tl.uint16:
        kept = (value.to(tl.uint32, bitcast=True) + (bits & _BFLOAT16_DROPS)) >> 16
        stored = tl.where(value == value, kept, _BFLOAT16_NAN).to(tl.uint16)
    elif like.dtype.element_ty == tl.float16:
        binade = tl.maximum(value.to(tl.int32, bitcast=True) & _EXPONENT, _MIN_NORMAL_FLOAT16_BITS)
        spacing = (binade - _FLOAT16_PRECISION_BITS).to(tl.float32, bitcast=True)
        inverse = (-binade + _INVERSE_SPACING_BITS).to(tl.float32, bitcast=True)
        fraction = (bits >> _SPARE_NOISE_BITS).to(tl.float32) * _FRACTION_UNIT + _FRACTION_START
        stored = (tl.floor(value * inverse + fraction) * spacing).to(tl.float16)
    else:
        stored = value
    return stored


@triton.jit
def to_nearest(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    if like.dtype.element_ty == tl.float16:
        stored = value.to(tl.float16)
    else:
        stored = rounded(value, tl.full((), _HALF_BFLOAT16_STEP, tl.uint32), like)
    return stored
