# mypy: disable-error-code="untyped-decorator"
"""The Triton programs of the coordinate-wise modes."""

import triton
import triton.language as tl

from stochapprox._modes import KernelCode
from stochapprox.optim._kernels import spec
from stochapprox.optim._kernels.triton.common import (
    DECAY_GIVEN,
    ENTRY_LENGTH,
    FIRST_TILE,
    FLOOR,
    FOUND_INF_GIVEN,
    GRAD,
    GRAD_SCALE_GIVEN,
    LR_GIVEN,
    MOMENTUM,
    MOMENTUM_SCALE,
    OFFSET,
    PARAM,
    SECOND_MOMENT,
    SIGNAL,
    SIZE,
    STEP,
    UNSPECIALISED,
    WIDE_LOAD,
    at_least,
    bias_corrected,
    effective_gradient,
    given_or,
    pointer,
    seeded_weights,
)
from stochapprox.optim._kernels.triton.eight_bit import GROUP, decoded, encoded
from stochapprox.optim._kernels.triton.rounding import (
    noise,
    rounded,
    to_nearest,
    widened,
)

# A program can read only those globals that are `constexpr`.
TILE = tl.constexpr(1024)
WARPS = 4
_GROUPS = tl.constexpr(TILE.value // GROUP.value)  # of an 8-bit momentum, in a tile
_SIGNAL_MEMORY = tl.constexpr(float(spec.SIGNAL_MEMORY))
_SUMS_AT_A_TIME = tl.constexpr(1024)
_SIGNAL_COUNT = tl.constexpr(spec.SIGNAL_COUNT)
_GRAD_POWER = tl.constexpr(spec.GRAD_POWER)
_MOMENTUM_POWER = tl.constexpr(spec.MOMENTUM_POWER)

_G = tl.constexpr(KernelCode.G.value)
_C = tl.constexpr(KernelCode.C.value)
_C_FULL = tl.constexpr(KernelCode.C_FULL.value)
_M = tl.constexpr(KernelCode.M.value)
_RATIO = tl.constexpr(KernelCode.RATIO.value)
_ADAM = tl.constexpr(KernelCode.ADAM.value)


@triton.jit
def _direction_and_square(
    CODE: tl.constexpr, g: tl.tensor, previous: tl.tensor, m: tl.tensor, weights: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Each mode's d, and the square that is its v, or is averaged into its stored v."""
    beta, one_minus_beta, moment_old, moment_new = weights  # noqa: RUF059
    if CODE == _C:
        direction = m
        square = moment_new * (g * g) + moment_old * (previous * previous)
    elif CODE == _C_FULL:
        new_term = g + beta * previous
        direction = m
        square = moment_new * (new_term * new_term) + moment_old * (previous * previous)
    elif CODE == _M:
        direction = m
        square = m * m
    elif CODE == _ADAM:
        direction = m
        square = g * g
    else:
        tl.static_assert((CODE == _G) | (CODE == _RATIO), "the kernel lacks this mode's arithmetic")
        direction = g
        square = g * g
    return direction, square


@triton.jit
def _step_size(
    CODE: tl.constexpr, m: tl.tensor, v: tl.tensor, lr: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    if CODE == _RATIO:
        size = lr * (tl.abs(m) / at_least(v + eps * eps, FLOOR * FLOOR))
    else:
        size = lr / at_least(tl.sqrt(v) + eps, FLOOR)
    return size


@triton.jit
def _read(start: tl.tensor, count: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """A tile as it is stored. One that is whole and aligned is read 16 bytes at a time."""
    lanes = tl.arange(0, TILE)
    if WHOLE:
        stored = tl.load(tl.multiple_of(start + lanes, WIDE_LOAD))
    else:
        stored = tl.load(start + lanes, lanes < count, other=0)
    return stored


@triton.jit
def _write(start: tl.tensor, count: tl.tensor, stored: tl.tensor, WHOLE: tl.constexpr) -> None:
    lanes = tl.arange(0, TILE)
    if WHOLE:
        tl.store(tl.multiple_of(start + lanes, WIDE_LOAD), stored)
    else:
        tl.store(start + lanes, stored, lanes < count)


@triton.jit
def _step_tile(
    entry: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    scalars: tl.tuple,
    weights: tl.tuple,
    sums: tl.tensor,
    CODE: tl.constexpr,
    SIGNAL_FRACTION: tl.constexpr,
    X_TYPE: tl.constexpr,
    G_TYPE: tl.constexpr,
    M_TYPE: tl.constexpr,
    V_TYPE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    lr, shrink, sign, grad_scale, unscales, coupled_decay, eps = scalars
    beta, one_minus_beta, moment_old, moment_new = weights
    x_start = pointer(entry + PARAM, X_TYPE) + start
    g_start = pointer(entry + GRAD, G_TYPE) + start
    stored_x = _read(x_start, count, WHOLE)
    x = widened(stored_x)
    unscaled = widened(_read(g_start, count, WHOLE)) * (1 / grad_scale)
    g = effective_gradient(unscaled, x, sign, coupled_decay, X_TYPE)
    # Every read comes before the first write, so that the reads overlap.
    previous = tl.zeros_like(g)
    if M_TYPE is not None:
        m_start = pointer(entry + MOMENTUM, M_TYPE) + start
        stored_m = _read(m_start, count, WHOLE)
        if tl.int8 == M_TYPE:
            starts = tl.arange(0, _GROUPS) * GROUP
            scales = pointer(entry + MOMENTUM_SCALE, tl.uint16) + (start + starts) // GROUP
            old_scales = tl.load(scales, starts < count, other=0)
            previous = tl.reshape(decoded(tl.reshape(stored_m, _GROUPS, GROUP), old_scales), TILE)
        else:
            previous = widened(stored_m)
    if V_TYPE is not None:
        v_start = pointer(entry + SECOND_MOMENT, V_TYPE) + start
        previous_v = widened(_read(v_start, count, WHOLE))
    position = (tl.load(entry + OFFSET) + start).to(tl.uint32)
    bits = noise(position + tl.arange(0, TILE).to(tl.uint32), step, stored_x)

    m = beta * previous + one_minus_beta * g
    direction, v = _direction_and_square(CODE, g, previous, m, weights)
    if M_TYPE is not None:
        if tl.int8 == M_TYPE:
            codes, new_scales = encoded(tl.reshape(m, _GROUPS, GROUP), position + starts, step)
            _write(m_start, count, tl.reshape(codes, TILE), WHOLE)
            tl.debug_barrier()  # every thread has read its scale before one of them writes it
            tl.store(scales, new_scales, starts < count)
        else:
            _write(m_start, count, rounded(m, bits, m_start), WHOLE)
    if V_TYPE is not None:
        v = moment_old * previous_v + moment_new * v
        _write(v_start, count, rounded(v, bits, v_start), WHOLE)
    moved = shrink * x - _step_size(CODE, m, v, lr, eps) * direction
    _write(x_start, count, rounded(moved, bits, x_start), WHOLE)
    if unscales:  # as fused AdamW does, for whatever reads the gradient after the step
        _write(g_start, count, to_nearest(unscaled, g_start), WHOLE)
    if SIGNAL_FRACTION:
        tl.store(sums, tl.sum(g * g))
        tl.store(sums + 1, tl.sum(m * m))


@triton.jit(do_not_specialize=UNSPECIALISED)
def step_tiles(
    table: tl.tensor,
    owners: tl.tensor,
    sums: tl.tensor,
    given: tl.tensor,
    device_lr: tl.tensor,
    device_decay: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    lr: tl.tensor,
    sign: float,
    decoupled_decay: float,
    coupled_decay: float,
    beta: float,
    one_minus_beta: float,
    moment_old: float,
    moment_new: float,
    log_beta: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    CODE: tl.constexpr,
    SIGNAL_FRACTION: tl.constexpr,
    CORRECTS_BIAS: tl.constexpr,
    X_TYPE: tl.constexpr,
    G_TYPE: tl.constexpr,
    M_TYPE: tl.constexpr,
    V_TYPE: tl.constexpr,
) -> None:
    """One program per tile. `owners` holds each tile's tensor, and `sums` gets its Σg² and Σm².

    The type of state that the mode lacks is None.
    """
    if given_or(0.0, found_inf, given, FOUND_INF_GIVEN) != 0:
        return
    tile = tl.program_id(0).to(tl.int64)
    entry = table + tl.load(owners + tile) * ENTRY_LENGTH
    start = (tile - tl.load(entry + FIRST_TILE)) * TILE
    count = tl.minimum(tl.load(entry + SIZE) - start, TILE).to(tl.int32)
    step = tl.load(pointer(entry + STEP, tl.int64))

    rate = given_or(lr, device_lr, given, LR_GIVEN)
    shrink = 1 - rate * given_or(decoupled_decay, device_decay, given, DECAY_GIVEN)
    if SIGNAL_FRACTION:
        record = pointer(entry + SIGNAL, tl.float32)
        fraction = tl.load(record + _MOMENTUM_POWER) / at_least(
            tl.load(record + _GRAD_POWER), FLOOR * FLOOR
        )
        rate *= tl.where(
            tl.load(record + _SIGNAL_COUNT) > 0,
            tl.sqrt(tl.minimum(fraction, 1.0, tl.PropagateNan.ALL)),
            1.0,
        )
    seeded = step > 0
    if CORRECTS_BIAS:
        rate, eps = bias_corrected(rate, eps, (step + 1, step + 1), log_beta, log_beta2)
        seeded = step >= 0  # by zeros
    scale = given_or(1.0, grad_scale, given, GRAD_SCALE_GIVEN)
    scalars = rate, shrink, sign, scale, (given & GRAD_SCALE_GIVEN) != 0, coupled_decay, eps
    weights = seeded_weights((beta, one_minus_beta, moment_old, moment_new), seeded)
    low_bits = tl.load(entry + PARAM) | tl.load(entry + GRAD)
    low_bits |= tl.load(entry + MOMENTUM) | tl.load(entry + SECOND_MOMENT)
    place = entry, start, count, step, scalars, weights, sums + 2 * tile
    if (count == TILE) & (low_bits % WIDE_LOAD == 0):
        _step_tile(*place, CODE, SIGNAL_FRACTION, X_TYPE, G_TYPE, M_TYPE, V_TYPE, WHOLE=True)
    else:
        _step_tile(*place, CODE, SIGNAL_FRACTION, X_TYPE, G_TYPE, M_TYPE, V_TYPE, WHOLE=False)


@triton.jit(do_not_specialize=UNSPECIALISED)
def finish_tensors(
    table: tl.tensor,
    sums: tl.tensor,
    given: tl.tensor,
    found_inf: tl.tensor,
    SIGNAL_FRACTION: tl.constexpr,
) -> None:
    """One program per tensor. Tiles are added in a fixed order, so that replicas agree."""
    if given_or(0.0, found_inf, given, FOUND_INF_GIVEN) != 0:
        return
    entry = table + tl.program_id(0) * ENTRY_LENGTH
    size = tl.load(entry + SIZE)
    tl.atomic_add(pointer(entry + STEP, tl.int64), 1)
    if SIGNAL_FRACTION:  # noqa: SIM102
        if size > 0:
            _advance_signal(entry, sums, size)


@triton.jit
def _advance_signal(entry: tl.tensor, sums: tl.tensor, size: tl.tensor) -> None:
    record = pointer(entry + SIGNAL, tl.float32)
    count = tl.minimum(tl.load(record + _SIGNAL_COUNT) + 1, _SIGNAL_MEMORY)
    grad_power = tl.load(record + _GRAD_POWER)
    first = tl.load(entry + FIRST_TILE)
    end = first + (size + (TILE - 1)) // TILE
    grad_sums = tl.zeros((_SUMS_AT_A_TIME,), tl.float32)
    momentum_sums = tl.zeros((_SUMS_AT_A_TIME,), tl.float32)
    while first < end:
        tiles = first + tl.arange(0, _SUMS_AT_A_TIME)
        grad_sums += tl.load(sums + 2 * tiles, tiles < end, other=0.0)
        momentum_sums += tl.load(sums + 2 * tiles + 1, tiles < end, other=0.0)
        first += _SUMS_AT_A_TIME
    grad_power += (tl.sum(grad_sums) / size - grad_power) / count
    tl.debug_barrier()  # every thread has read the record before one of them writes it
    tl.store(record + _SIGNAL_COUNT, count)
    tl.store(record + _GRAD_POWER, grad_power)
    tl.store(record + _MOMENTUM_POWER, tl.sum(momentum_sums) / size)
