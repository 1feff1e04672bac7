# mypy: disable-error-code="untyped-decorator"
"""What the Triton programs that step many tensors share: their table, and a step's scalars.

Step counts stay on the device, and so do the decisions that rest on them: whether to seed the
state, which noise rounds it, and whether GradScaler skips the step.
"""

import torch
import triton
import triton.language as tl

from stochapprox.optim._kernels import spec
from stochapprox.optim._kernels.matrices import Matrix

# A program can read only those globals that are `constexpr`.
FLOOR = tl.constexpr(spec.negligible(torch.float32))
_CEILING = tl.constexpr(spec.ceiling(torch.float32))
_FLOAT16_CEILING = tl.constexpr(spec.ceiling(torch.float16))
WIDE_LOAD = tl.constexpr(16)  # bytes, to which its address must be aligned

# The table's entry for a tensor: eight addresses, and some sizes if its programs have no records.
STEP, PARAM, GRAD, MOMENTUM, MOMENTUM_SCALE, R, C, V = map(tl.constexpr, range(8))
SECOND_MOMENT, SIGNAL = R, C  # for those programs
SIZE, OFFSET, FIRST_TILE, ROW_LENGTH, COPY_AT, ENTRY_LENGTH = map(tl.constexpr, range(8, 14))

# The record of a matrix: the fields of `Matrix`, and then where its tiles and their sums begin.
(
    TENSOR, START, POSITION, ROWS, ALL_ROWS, COLUMNS, ROW_STRIDE, OUTPUTS, INPUTS, R_AT, C_AT,
    OUTPUTS_AT, INPUTS_AT, ROWS_AT, COLUMNS_AT, DIRECTION_AT,
    FIRST_MATRIX_TILE, SUMS_AT, RECORD_LENGTH,
) = map(tl.constexpr, range(len(Matrix._fields) + 3))  # fmt: skip

# The bits of `given`, which says what a step has on the device. They are tested when it runs, so
# that the program that was verified on first use is the one that GradScaler and schedulers get.
LR_GIVEN, DECAY_GIVEN, GRAD_SCALE_GIVEN, FOUND_INF_GIVEN = map(tl.constexpr, (1, 2, 4, 8))
UNSPECIALISED = "given", "device_lr", "device_decay", "grad_scale", "found_inf"


@triton.jit
def pointer(entry: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(entry).to(tl.pointer_type(TYPE))


@triton.jit
def given_or(
    default: tl.tensor, address: tl.tensor, given: tl.tensor, BIT: tl.constexpr
) -> tl.tensor:
    """`address` can always be read, but holds the value only if that bit is set."""
    return tl.where((given & BIT) != 0, tl.load(address), default)


@triton.jit
def bias_corrected(
    lr: tl.tensor, eps: tl.tensor, terms: tl.tuple, log_beta: tl.tensor, log_beta2: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Adam's corrections of d and v, which average so many `terms`, moved into α and ε."""
    terms_in_d, terms_in_v = terms
    # In float32, 1 − βᵗ would cancel most of the digits.
    first = (1 - tl.exp(terms_in_d.to(tl.float64) * log_beta)).to(tl.float32)
    root_of_second = tl.sqrt((1 - tl.exp(terms_in_v.to(tl.float64) * log_beta2)).to(tl.float32))
    return lr * (root_of_second / first), eps * root_of_second


@triton.jit
def at_least(value: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """A GPU's own maximum would turn NaN into the floor, and so hide it."""
    return tl.maximum(value, floor, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clipped(value: tl.tensor, size: tl.tensor) -> tl.tensor:
    """NaN stays so."""
    return tl.where(value > size, size, tl.where(value < -size, -size, value))


@triton.jit
def effective_gradient(
    grad: tl.tensor, x: tl.tensor, sign: tl.tensor, coupled_decay: tl.tensor, X_TYPE: tl.constexpr
) -> tl.tensor:
    """After the ceiling, `maximize` and coupled decay."""
    CEILING: tl.constexpr = _FLOAT16_CEILING if tl.float16 == X_TYPE else _CEILING
    g = sign * (clipped(grad, CEILING) + 0.0 * grad)  # 0 × an infinite gradient is NaN, and shows
    return tl.where(coupled_decay != 0, g + coupled_decay * x, g)  # but not 0 × an infinite mask


@triton.jit
def seeded_weights(weights: tl.tuple, is_seeded: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of the old m and g, and of the old v and the new square. A first step keeps only the new."""
    beta, one_minus_beta, moment_old, moment_new = weights
    return (
        tl.where(is_seeded, beta, 0.0),
        tl.where(is_seeded, one_minus_beta, 1.0),
        tl.where(is_seeded, moment_old, 0.0),
        tl.where(is_seeded, moment_new, 1.0),
    )
