# mypy: disable-error-code="untyped-decorator, no-any-return"
"""The compiled function that each thread of the CPU kernel runs: it claims tiles, and steps them.

Tiles do not depend on the number of threads, and so neither does the result.
"""

from functools import cache
from typing import Any

import numba
import numpy as np

from stochapprox.optim._kernels.cpu_arithmetic import (
    Coefficients,
    bias_corrections,
    compiled,
    rescaled,
)
from stochapprox.optim._kernels.cpu_compile import as_c_function
from stochapprox.optim._kernels.cpu_eight_bit import (
    close,
    opened,
    room_for_a_stretch,
    stretch_length,
)
from stochapprox.optim._kernels.cpu_intrinsics import (
    flush_subnormals,
    increment,
    pointer,
    restore_subnormals,
)
from stochapprox.optim._kernels.cpu_loops import (
    BY_CODE,
    Floats,
    Sums,
    coefficients_at,
    step_blocks,
    step_coordinates,
)
from stochapprox.optim._kernels.eight_bit import GROUP
from stochapprox.optim._kernels.rounding import POSITION_STRIDE, STEP_STRIDE
from stochapprox.optim._kernels.spec import (
    GRAD_POWER,
    MOMENTUM_POWER,
    SIGNAL_COUNT,
    SIGNAL_LENGTH,
    SIGNAL_MEMORY,
)
from stochapprox.optim._kernels.storage import ADDRESSED

# A job is these integers. TILE_SUMS points to Σg² and Σm′² for each tile, or is zero.
NEXT_TILE, TILES_DONE, TENSORS, TABLE, TILE_SUMS, COEFFICIENTS, JOB_LENGTH = range(7)
# Its table has a column per tensor. The first rows are the addresses of `Batch.columns`.
PARAM, GRAD, MOMENTUM, SECOND_MOMENT, SIGNAL, ROW_MOMENT, COLUMN_MOMENT = map(
    ADDRESSED.index,
    ("param", "grad", "momentum", "second_moment", "signal", "row_moment", "column_moment"),
)
MOMENTUM_SCALE = ADDRESSED.index("momentum_scale")
STEP, OFFSET, SIZE, BLOCK_LENGTH, TILE_LENGTH, TILES_END = range(len(ADDRESSED), len(ADDRESSED) + 6)
# For a factored v: where a tensor's column sums begin in TILE_SUMS, and its finished tiles.
SUMS_START, OWN_TILES_DONE, TABLE_ROWS = range(TILES_END + 1, TILES_END + 4)

_CORRECTS_BIAS = tuple(mode.corrects_bias for mode in BY_CODE)


@compiled
def _signal_factor(record: Floats, floor: float) -> float:
    """√min(1, mean(m²)/q), from the state that the previous step left."""
    grad_power = max(record[GRAD_POWER], floor * floor)
    return np.sqrt(min(record[MOMENTUM_POWER], grad_power) / grad_power)


@numba.njit(inline="always")  # LLVM would otherwise optimise the loops once more, which is slow
def _step_tile(
    code: int,
    column: Any,
    tile: int,
    storage: Any,
    room: Floats,
    k: Coefficients,
    blocks: bool | None,
) -> Sums:
    """Step a tensor's `tile`-th tile, given its column of the table."""
    size = column[SIZE]
    length = column[BLOCK_LENGTH]
    start = tile * column[TILE_LENGTH]
    stop = min(start + column[TILE_LENGTH], size)
    # State that the mode lacks has address zero, and is never read.
    x = numba.carray(pointer(column[PARAM]), size, storage[0])[start:stop]
    g = numba.carray(pointer(column[GRAD]), size, storage[1])[start:stop]
    m = numba.carray(pointer(column[MOMENTUM]), size, storage[2])[start:stop]
    v = numba.carray(pointer(column[SECOND_MOMENT]), size, storage[3])[start // length :]
    record = numba.carray(pointer(column[SIGNAL]), SIGNAL_LENGTH, type(k.lr))
    if _CORRECTS_BIAS[code]:
        k = rescaled(k, *bias_corrections(k, column[STEP] + 1, column[STEP] + 1))
    if column[SIGNAL] and record[SIGNAL_COUNT]:
        k = rescaled(k, _signal_factor(record, k.floor), 1.0)
    counter = (column[OFFSET] + start) * POSITION_STRIDE + column[STEP] * STEP_STRIDE
    scales = numba.carray(pointer(column[MOMENTUM_SCALE]), size, np.uint16)[start // GROUP :]
    grad_sum = momentum_sum = 0.0
    for first in range(0, x.size, stretch_length(m)):  # once, unless m is in 8 bits
        part = slice(first, first + stretch_length(m))
        own_scales = scales[first // GROUP :]
        own_counter = counter + first * POSITION_STRIDE
        momenta = opened(m[part], own_scales, room)
        if blocks is not None and length > 1:
            sums = step_blocks(code, x, g, momenta, v, length, counter, k)
        else:
            sums = step_coordinates(
                code, x[part], g[part], momenta, v[part], own_counter, k, storage[4], storage[5]
            )
        close(m[part], own_scales, momenta, own_counter)
        grad_sum += sums[0]
        momentum_sum += sums[1]
    return grad_sum, momentum_sum


@compiled
def _advance_signals(table: Any, tile_sums: Floats, dtype: Any) -> None:
    """Add up each tensor's tiles in order, whichever threads stepped them."""
    first = 0
    for tensor in range(table.shape[1]):
        size = table[SIZE, tensor]
        grad_sum = momentum_sum = 0.0
        for tile in range(first, table[TILES_END, tensor]):
            grad_sum += tile_sums[tile, 0]
            momentum_sum += tile_sums[tile, 1]
        first = table[TILES_END, tensor]
        if size:
            record = numba.carray(pointer(table[SIGNAL, tensor]), SIGNAL_LENGTH, dtype)
            record[SIGNAL_COUNT] = min(record[SIGNAL_COUNT] + 1, SIGNAL_MEMORY)
            record[GRAD_POWER] += (grad_sum / size - record[GRAD_POWER]) / record[SIGNAL_COUNT]
            record[MOMENTUM_POWER] = momentum_sum / size


@compiled
def _claim_tiles(
    job: Any, code: int, storage: Any, arithmetic: Any, blocks: bool | None, signals: bool | None
) -> None:
    """Claim tiles until none is left, so that a thread that starts late delays no other.

    Numba compiles nothing for `blocks` or `signals` if it is None, which halves its time.
    """
    table = numba.carray(pointer(job[TABLE]), (TABLE_ROWS, job[TENSORS]), np.int64)
    k = coefficients_at(job[COEFFICIENTS], arithmetic)
    ends = table[TILES_END]
    tile_sums = numba.carray(pointer(job[TILE_SUMS]), (ends[-1], 2), np.float64)
    room = room_for_a_stretch()
    tensor = 0
    first = 0  # of that tensor's tiles
    while True:
        tile = increment(job, NEXT_TILE)
        if tile >= ends[-1]:
            return
        while tile >= ends[tensor]:
            first = ends[tensor]
            tensor += 1
        grad_sum, momentum_sum = _step_tile(
            code, table[:, tensor], tile - first, storage, room, k, blocks
        )
        if signals is not None and job[TILE_SUMS]:
            tile_sums[tile, 0] = grad_sum
            tile_sums[tile, 1] = momentum_sum
            if increment(job, TILES_DONE) == ends[-1] - 1:
                _advance_signals(table, tile_sums, arithmetic)


@cache
def worker(
    code: int, x: type, g: type, m: type, v: type, has_blocks: bool, signal: bool, adjusts: bool
) -> Any:
    """The C function `void (int64 *job)` for one mode, and for x, g, m and v of these types.

    It may measure the `signal` fraction, and may be one that `adjusts` the gradient. The loops over
    blocks always can, so one function serves them all.
    """
    options = has_blocks, has_blocks or signal, has_blocks or adjusts
    return _worker(code, x, g, m, v, *(option or None for option in options))


@cache
def _worker(code: int, x: type, g: type, m: type, v: type, *options: bool | None) -> Any:
    arithmetic = np.float64 if x is np.float64 else np.float32
    blocks, sums, adjusts = options

    def work(job: Any) -> None:
        before = flush_subnormals()
        _claim_tiles(job, code, (x, g, m, v, sums, adjusts), arithmetic, blocks, sums)
        restore_subnormals(before)

    names = (each.__name__ for each in (x, g, m, v))
    return as_c_function(work, str(code), *map(str, options), *names)
