"""How the CPU kernels read and write 16-bit floats. portable/rounding.py defines the result."""

import torch

from stochapprox.optim._kernels.cpu import ir
from stochapprox.optim._kernels.cpu.ir import FLOAT, HALF, INT, SHORT, Value
from stochapprox.optim._kernels.portable.rounding import (
    EXPONENT,
    FLOAT16_PRECISION_BITS,
    FRACTION_START,
    FRACTION_UNIT,
    HALF_BFLOAT16_STEP,
    HASH_MULTIPLIER,
    HASH_SHIFT,
    INVERSE_SPACING_BITS,
    MIN_NORMAL_FLOAT16_BITS,
    NOISE_BITS,
    SPARE_NOISE_BITS,
)

# What holds each dtype in memory.
STORED_AS = {
    torch.float64: ir.DOUBLE,
    torch.float32: FLOAT,
    torch.bfloat16: SHORT,
    torch.float16: SHORT,
    torch.int8: ir.BYTE,
}


def hashed(counter: Value) -> Value:
    return ((counter ^ (counter >> HASH_SHIFT)) * HASH_MULTIPLIER) >> (32 - NOISE_BITS)


def widened(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return (stored.to(INT, signed=False) << 16).view(FLOAT)
    return stored.view(HALF).to(FLOAT) if dtype == torch.float16 else stored


def rounded(value: Value, dtype: torch.dtype, noise: Value | int = HALF_BFLOAT16_STEP) -> Value:
    """As that dtype stores it. Without noise, a bfloat16 is the nearest."""
    if dtype == torch.bfloat16:
        return ((value.view(INT) + noise) >> 16).to(SHORT)
    if dtype != torch.float16:
        return value
    assert isinstance(noise, Value)
    # These powers of two are made from bits, which takes less time than multiplying them.
    binade = ir.at_least(value.view(INT) & EXPONENT, MIN_NORMAL_FLOAT16_BITS)
    spacing, inverse = binade - FLOAT16_PRECISION_BITS, INVERSE_SPACING_BITS - binade
    fraction = ir.multiply_add((noise >> SPARE_NOISE_BITS).to(FLOAT), FRACTION_UNIT, FRACTION_START)
    units = ir.floor(ir.multiply_add(value, inverse.view(FLOAT), fraction))
    return (units * spacing.view(FLOAT)).to(HALF).view(SHORT)
