# mypy: disable-error-code="untyped-decorator"
# ruff: noqa: SIM109 (Triton does not compile `in`)
"""The Triton programs that pass over the tiles of matrices.

Each tile has sums of its own, which a later launch adds in a fixed order, so that replicas agree.
"""

import triton
import triton.language as tl

from stochapprox._modes import MAX_FACTORED_MOMENTUM, MAX_FACTORED_STEP
from stochapprox.optim._kernels.triton import common as at
from stochapprox.optim._kernels.triton.common import (
    FLOOR,
    WIDE_LOAD,
    at_least,
    bias_corrected,
    clipped,
    effective_gradient,
    given_or,
    pointer,
    seeded_weights,
)
from stochapprox.optim._kernels.triton.eight_bit import GROUP, decoded, encoded
from stochapprox.optim._kernels.triton.rounding import noise, rounded, to_nearest, widened

PASSES = tuple(map(tl.constexpr, range(6)))
MEASURE, DROP_IN, STEP_SCALED, SCALE_MOMENTUM, MEASURE_DIRECTIONS, MOVE = PASSES

# A tile is large, so that its sums are small beside it. A program holds a strip of it at a time.
TILE_ROWS, TILE_COLUMNS = tl.constexpr(64), tl.constexpr(256)
# The drop-in pass holds the most values for each element, so it takes the fewest elements.
_STRIP_ROWS, WARPS = tl.constexpr(16), 8
_DROP_IN_STRIP_ROWS, DROP_IN_WARPS = tl.constexpr(4), 4
_WIDE_ELEMENTS = tl.constexpr(8)  # the most that a wide load holds of 16-bit floats
_ROW_GROUPS = tl.constexpr(TILE_COLUMNS.value // GROUP.value)  # of 8-bit codes, in a tile's row
_SUMS_AT_A_TIME = tl.constexpr(32)
_MAX_STEP, _MAX_MOMENTUM = tl.constexpr(MAX_FACTORED_STEP), tl.constexpr(MAX_FACTORED_MOMENTUM)


@triton.jit
def _locate(records: tl.tensor, owners: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's matrix, its shape, the tile's place down and across it, and all its sums."""
    tile = tl.program_id(0).to(tl.int64)
    matrix = records + tl.load(owners + tile) * at.RECORD_LENGTH
    rows, columns = tl.load(matrix + at.ROWS), tl.load(matrix + at.COLUMNS)
    across = (columns + (TILE_COLUMNS - 1)) // TILE_COLUMNS
    own = tile - tl.load(matrix + at.FIRST_MATRIX_TILE)
    row_sums = sums + tl.load(matrix + at.SUMS_AT)
    return matrix, rows, columns, own // across, own % across, row_sums, row_sums + across * rows


@triton.jit
def _strip(start: tl.tensor, places: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    addresses = start + places
    if ALIGNED:
        addresses = tl.multiple_of(addresses, [1, WIDE_LOAD])
    return addresses


@triton.jit
def _pass_over_strips(
    entry: tl.tensor,
    place: tl.tuple,
    scales: tl.tensor,
    directions: tl.tensor | None,
    scalars: tl.tuple,
    weights: tl.tuple,
    PASS: tl.constexpr,
    X_TYPE: tl.constexpr,
    G_TYPE: tl.constexpr,
    M_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The compiler drops each load whose value a pass does not use."""
    matrix, rows, columns, down, across, row_sums, column_sums = place
    step, bound, rate, correction, shrink, sign, grad_scale, unscales, coupled_decay, eps = scalars
    beta, one_minus_beta, moment_old, moment_new = weights
    # Narrow loads need registers for each address, and a program's worst path limits all of them.
    WIDE_ROWS: tl.constexpr = _DROP_IN_STRIP_ROWS if PASS == DROP_IN else _STRIP_ROWS
    STRIP_ROWS: tl.constexpr = WIDE_ROWS if ALIGNED else WIDE_ROWS // 4
    GROUPS: tl.constexpr = STRIP_ROWS * _ROW_GROUPS
    start, row_stride = tl.load(matrix + at.START), tl.load(matrix + at.ROW_STRIDE)
    position = tl.load(matrix + at.POSITION)
    xs = pointer(entry + at.PARAM, X_TYPE) + start
    grads = pointer(entry + at.GRAD, G_TYPE) + start
    momenta = pointer(entry + at.MOMENTUM, M_TYPE) + start
    if ALIGNED:  # this changes no value, but lets the compiler see the alignment
        columns = columns // _WIDE_ELEMENTS * _WIDE_ELEMENTS
        row_stride = row_stride // _WIDE_ELEMENTS * _WIDE_ELEMENTS
    j = across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    if PASS == DROP_IN:  # r and c themselves, and `bound` is mean(c)
        by_row = pointer(entry + at.R, tl.float32) - tl.load(matrix + at.OUTPUTS_AT)
        by_column = pointer(entry + at.C, tl.float32)
    else:
        by_row = scales
        by_column = scales + tl.load(matrix + at.COLUMNS_AT)
    by_row += tl.load(matrix + at.ROWS_AT)
    b = tl.load(by_column + j, j < columns, other=0.0)[None, :]
    totals = tl.zeros((STRIP_ROWS, TILE_COLUMNS), tl.float32)
    first = down * TILE_ROWS
    end = tl.minimum(first + TILE_ROWS, rows)
    while first < end:
        i = first + tl.arange(0, STRIP_ROWS)
        inside = (i < rows)[:, None] & (j < columns)[None, :]
        places = i[:, None] * row_stride + j[None, :]
        x_places, g_places = _strip(xs, places, ALIGNED), _strip(grads, places, ALIGNED)
        m_places = _strip(momenta, places, ALIGNED)
        a = tl.load(by_row + i, i < rows, other=0.0)[:, None]
        stored_x = tl.load(x_places, inside, other=0)
        x = widened(stored_x)
        bits = noise(position + places, step, stored_x)
        unscaled = widened(tl.load(g_places, inside, other=0)) * (1 / grad_scale)
        if PASS == DROP_IN or PASS == STEP_SCALED:
            g = effective_gradient(unscaled, x, sign, coupled_decay, X_TYPE)
        elif coupled_decay != 0:  # x is read anew, so that a pass that needs it only here need not
            g = effective_gradient(
                unscaled, widened(tl.load(x_places, inside, other=0)), sign, coupled_decay, X_TYPE
            )
        else:
            g = effective_gradient(unscaled, 0.0, sign, 0.0, X_TYPE)
        if directions is not None:
            own = directions + tl.load(matrix + at.DIRECTION_AT)
            d_places = _strip(own, i[:, None] * columns + j[None, :], ALIGNED)

        if PASS == MEASURE:
            value = g
        elif PASS == MEASURE_DIRECTIONS or PASS == MOVE:
            value = a * widened(tl.load(d_places, inside, other=0)) * b
        else:
            stored_m = tl.load(m_places, inside, other=0)
            if tl.int8 == M_TYPE:
                group_rows = first + tl.arange(0, GROUPS) // _ROW_GROUPS
                group_columns = across * TILE_COLUMNS + tl.arange(0, GROUPS) % _ROW_GROUPS * GROUP
                present = (group_rows < rows) & (group_columns < columns)
                starts = group_rows * row_stride + group_columns
                code_scales = (
                    pointer(entry + at.MOMENTUM_SCALE, tl.uint16) + (start + starts) // GROUP
                )
                old_scales = tl.load(code_scales, present, other=0)
                groups = decoded(tl.reshape(stored_m, GROUPS, GROUP), old_scales)
                previous = tl.reshape(groups, STRIP_ROWS, TILE_COLUMNS)
            else:
                previous = widened(stored_m)
            new_term = one_minus_beta * (g if PASS == DROP_IN else clipped(g, bound))
            m = beta * previous + new_term
            nesterov = beta * m + new_term
            if PASS == DROP_IN:
                v = moment_old * (a / bound) * b + moment_new * (g * g)
                divisor = at_least(tl.sqrt(v) + eps, FLOOR)
                value = clipped(nesterov / divisor, correction * _MAX_STEP)
                m = clipped(m, divisor * (correction * _MAX_MOMENTUM))
            else:
                value = a * nesterov * b
            if tl.int8 == M_TYPE:
                codes, new_scales = encoded(tl.reshape(m, GROUPS, GROUP), position + starts, step)
                tl.store(m_places, tl.reshape(codes, STRIP_ROWS, TILE_COLUMNS), inside)
                tl.debug_barrier()  # every thread has read its scale before one of them writes it
                tl.store(code_scales, new_scales, present)
            else:
                tl.store(m_places, rounded(m, bits, momenta), inside)

        if PASS == SCALE_MOMENTUM:
            tl.store(d_places, to_nearest(value, directions), inside)
        elif PASS != MEASURE and PASS != MEASURE_DIRECTIONS:
            tl.store(x_places, rounded(shrink * x - rate * value, bits, xs), inside)
        if PASS == DROP_IN:
            value = g
            if unscales:  # as fused AdamW does, for whatever reads the gradient after the step
                tl.store(g_places, to_nearest(unscaled, grads), inside)
        if PASS == MEASURE or PASS == MEASURE_DIRECTIONS or PASS == DROP_IN:
            tl.store(row_sums + across * rows + i, tl.sum(value * value, 1), i < rows)
            totals += value * value
        first += STRIP_ROWS
    if PASS == MEASURE or PASS == MEASURE_DIRECTIONS or PASS == DROP_IN:
        tl.store(column_sums + down * columns + j, tl.sum(totals, 0), j < columns)


@triton.jit(do_not_specialize=at.UNSPECIALISED)
def pass_over_tiles(
    table: tl.tensor,
    records: tl.tensor,
    owners: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    directions: tl.tensor | None,
    gain: float,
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
    PASS: tl.constexpr,
    X_TYPE: tl.constexpr,
    G_TYPE: tl.constexpr,
    M_TYPE: tl.constexpr,
) -> None:
    """One program per tile. `owners` holds each tile's matrix."""
    if given_or(0.0, found_inf, given, at.FOUND_INF_GIVEN) != 0:
        return
    place = _locate(records, owners, sums)
    matrix = place[0]
    entry = table + tl.load(matrix + at.TENSOR) * at.ENTRY_LENGTH
    step = tl.load(pointer(entry + at.STEP, tl.int64))
    bound = tl.load(bounds + tl.load(owners + tl.program_id(0)))
    alpha = given_or(lr, device_lr, given, at.LR_GIVEN)
    weights = beta, one_minus_beta, moment_old, moment_new
    if PASS == DROP_IN:  # Nesterov's d has g twice
        of_lr, eps = bias_corrected(1.0, eps, (step + 2, step + 1), log_beta, log_beta2)
    else:
        of_lr = tl.where((bound == 0) & (PASS == MOVE), 0.0, gain)
        weights = seeded_weights(weights, step > 0)
    scalars = (
        step,
        bound,
        alpha * of_lr,
        1 / of_lr if PASS == DROP_IN else 1.0,
        1 - alpha * given_or(decoupled_decay, device_decay, given, at.DECAY_GIVEN),
        sign,
        given_or(1.0, grad_scale, given, at.GRAD_SCALE_GIVEN),
        (given & at.GRAD_SCALE_GIVEN) != 0,
        coupled_decay,
        eps,
    )
    addresses = tl.load(entry + at.PARAM) | tl.load(entry + at.GRAD) | tl.load(entry + at.MOMENTUM)
    lengths = tl.load(matrix + at.COLUMNS) | tl.load(matrix + at.ROW_STRIDE)
    lengths |= tl.load(matrix + at.START)
    if directions is not None:
        lengths |= tl.load(matrix + at.DIRECTION_AT)
    work = entry, place, scales
    if (lengths % _WIDE_ELEMENTS == 0) & (addresses % WIDE_LOAD == 0):
        _pass_over_strips(*work, directions, scalars, weights, PASS, X_TYPE, G_TYPE, M_TYPE, True)
    else:
        _pass_over_strips(*work, directions, scalars, weights, PASS, X_TYPE, G_TYPE, M_TYPE, False)


@triton.jit
def _total(
    sums: tl.tensor, places: tl.tensor, length: tl.tensor, terms: tl.tensor, PER_SUM: tl.constexpr
) -> tl.tensor:
    """`sums` has a vector of that `length` for each tile along the axis that has `terms`."""
    count = (terms + (PER_SUM - 1)) // PER_SUM
    total = tl.zeros(places.shape, tl.float32)
    first = count * 0
    while first < count:
        tiles = first + tl.arange(0, _SUMS_AT_A_TIME)[:, None]
        inside = (tiles < count) & (places < length)[None, :]
        total += tl.sum(tl.load(sums + tiles * length + places[None, :], inside, other=0.0), 0)
        first += _SUMS_AT_A_TIME
    return total


@triton.jit
def add_tiles(records: tl.tensor, owners: tl.tensor, sums: tl.tensor, squares: tl.tensor) -> None:
    """One program per tile. Those on the left edge finish rows, and those on the top columns."""
    matrix, rows, columns, down, across, row_sums, column_sums = _locate(records, owners, sums)
    if across == 0:
        i = down * TILE_ROWS + tl.arange(0, TILE_ROWS)
        row_means = _total(row_sums, i, rows, columns, TILE_COLUMNS) / columns
        tl.store(squares + tl.load(matrix + at.ROWS_AT) + i, row_means, i < rows)
    if down == 0:
        j = across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
        column_means = _total(column_sums, j, columns, rows, TILE_ROWS) / tl.load(
            matrix + at.ALL_ROWS
        )
        tl.store(squares + tl.load(matrix + at.COLUMNS_AT) + j, column_means, j < columns)
