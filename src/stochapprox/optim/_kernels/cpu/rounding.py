"""How the CPU kernels read and write 16-bit floats. portable/rounding.py defines the result."""

import torch

from stochapprox.optim._kernels.cpu import ir
from stochapprox.optim._kernels.cpu.ir import FLOAT, HALF, INT, SHORT, Value
from stochapprox.optim._kernels.portable.rounding import (
    EXPONENT,
    FLOAT16_DROPS,
    FLOAT16_SPACING,
    HALF_BFLOAT16_STEP,
    HASH_MULTIPLIER,
    HASH_SHIFT,
    MIN_NORMAL_FLOAT16,
    NOISE_BITS,
    TWICE_THE_BITS_OF_ONE,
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
    binade = (value.view(INT) & EXPONENT).view(FLOAT)
    spacing = ir.at_least(binade, MIN_NORMAL_FLOAT16) * FLOAT16_SPACING
    inverse = (TWICE_THE_BITS_OF_ONE - ir.at_most(spacing, 2.0**64).view(INT)).view(FLOAT)
    fraction = (noise & FLOAT16_DROPS).to(FLOAT) * (1 / (FLOAT16_DROPS + 1))
    return (ir.floor(ir.multiply_add(value, inverse, fraction)) * spacing).to(HALF).view(SHORT)
