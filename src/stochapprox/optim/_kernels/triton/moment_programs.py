# mypy: disable-error-code="untyped-decorator"
"""The Triton programs on a matrix's r and c. Each matrix has one program."""

import triton
import triton.language as tl

from stochapprox import _modes
from stochapprox.optim._kernels import matrices
from stochapprox.optim._kernels.triton import common as at
from stochapprox.optim._kernels.triton.common import FLOOR, at_least, given_or, pointer

WARPS = 8
_AT_A_TIME = tl.constexpr(4096)  # a vocabulary's rows take few rounds
_INPUT_DAMPING = tl.constexpr(matrices.INPUT_DAMPING)
_SPIKE_TOTALS = tl.constexpr(_modes.SPIKE_TOTALS)
_SPIKE_ENTRIES = tl.constexpr(_modes.SPIKE_ENTRIES)
_SURGE = tl.constexpr(matrices.SURGE)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _moments(table: tl.tensor, records: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's matrix, its tensor's entry, r and c, and their lengths."""
    matrix = records + tl.program_id(0) * at.RECORD_LENGTH
    entry = table + tl.load(matrix + at.TENSOR) * at.ENTRY_LENGTH
    r = pointer(entry + at.R, tl.float32) + tl.load(matrix + at.R_AT)
    c = pointer(entry + at.C, tl.float32) + tl.load(matrix + at.C_AT)
    return matrix, entry, r, c, tl.load(matrix + at.OUTPUTS), tl.load(matrix + at.INPUTS)


@triton.jit
def _mean_and_largest(vector: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    totals = tl.zeros((_AT_A_TIME,), tl.float32)
    largest = tl.zeros((_AT_A_TIME,), tl.float32)
    first = length * 0
    while first < length:
        places = first + tl.arange(0, _AT_A_TIME)
        values = tl.load(vector + places, places < length, other=0.0)
        totals += values
        largest = tl.maximum(largest, values)
        first += _AT_A_TIME
    return tl.sum(totals) / length, tl.max(largest)


@triton.jit
def _count_from(squares: tl.tensor, length: tl.tensor, least: tl.tensor) -> tl.tensor:
    counts = tl.zeros((_AT_A_TIME,), tl.int32)
    first = length * 0
    while first < length:
        places = first + tl.arange(0, _AT_A_TIME)
        bits = tl.load(squares + places, places < length, other=0.0).to(tl.int32, bitcast=True)
        counts += (bits >= least).to(tl.int32)
        first += _AT_A_TIME
    return tl.sum(counts)


@triton.jit
def _median(squares: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The lower median of those that are not zero, found bit by bit. Their bits are in order."""
    half = _count_from(squares, length, 1) // 2
    median = half * 0
    bit = median + (1 << 30)
    while bit > 0:
        median = tl.where(_count_from(squares, length, median | bit) > half, median | bit, median)
        bit = bit >> 1
    return median.to(tl.float32, bitcast=True)


@triton.jit
def _average_into(
    moments: tl.tensor, squares: tl.tensor, length: tl.tensor, most: tl.tensor, weights: tl.tuple
) -> None:
    moment_old, moment_new = weights
    first = length * 0
    while first < length:
        places = first + tl.arange(0, _AT_A_TIME)
        inside = places < length
        new = tl.minimum(tl.load(squares + places, inside, other=0.0), most, tl.PropagateNan.ALL)
        old = tl.load(moments + places, inside, other=0.0)
        tl.store(moments + places, moment_old * old + moment_new * new, inside)
        first += _AT_A_TIME


@triton.jit
def mean_columns(table: tl.tensor, records: tl.tensor, means: tl.tensor) -> None:
    _, _, _, c, _, inputs = _moments(table, records)
    tl.store(means + tl.program_id(0), at_least(_mean_and_largest(c, inputs)[0], FLOOR * FLOOR))


@triton.jit(do_not_specialize=at.UNSPECIALISED)
def advance(
    table: tl.tensor,
    records: tl.tensor,
    squares: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    given: tl.tensor,
    found_inf: tl.tensor,
    moment_old: float,
    moment_new: float,
    log_beta2: tl.tensor,
    eps: float,
    CORRECTS_BIAS: tl.constexpr,
    TAKES_ROOTS: tl.constexpr,
) -> None:
    if given_or(0.0, found_inf, given, at.FOUND_INF_GIVEN) != 0:
        return
    matrix, entry, r, c, outputs, inputs = _moments(table, records)
    outputs_at, inputs_at = tl.load(matrix + at.OUTPUTS_AT), tl.load(matrix + at.INPUTS_AT)
    by_output, by_input = squares + outputs_at, squares + inputs_at
    step = tl.load(pointer(entry + at.STEP, tl.int64))
    if CORRECTS_BIAS:
        held = (1 - tl.exp(tl.maximum(step, 1).to(tl.float64) * log_beta2)).to(tl.float32)
        weights = moment_old, moment_new
    else:
        held = 1.0
        weights = tl.where(step > 0, moment_old, 0.0), tl.where(step > 0, moment_new, 1.0)

    mean, largest_c = _mean_and_largest(c, inputs)
    mean = at_least(mean, FLOOR * FLOOR)
    allowance = _mean_and_largest(r, outputs)[1] * (largest_c / mean) * _SPIKE_ENTRIES / held
    mean_square, largest_input = _mean_and_largest(by_input, inputs)
    largest_output = _mean_and_largest(by_output, outputs)[1]
    peak = tl.minimum(inputs * largest_output, outputs * largest_input)
    per_usual = (outputs * inputs).to(tl.float32) * _SPIKE_TOTALS
    limit = per_usual * (mean / held) + allowance
    if peak > limit:  # seldom, so the medians may be slow
        medians = tl.maximum(_median(by_output, outputs), _median(by_input, inputs))
        limit = per_usual * tl.maximum(mean / held, medians) + allowance
    limit = tl.where(peak > limit, limit, _INFINITY)
    surge = limit
    if not CORRECTS_BIAS:
        surge = tl.where((mean > FLOOR * FLOOR) & (moment_old < 1), mean * _SURGE, _INFINITY)
        level = tl.minimum(largest_output, largest_input)
        if level > surge:
            level = tl.minimum(_median(by_output, outputs), _median(by_input, inputs))
        surge = tl.where(level > surge, surge, _INFINITY)
    tl.debug_barrier()  # every thread has read r and c before one of them writes
    _average_into(r, by_output, outputs, tl.minimum(limit / inputs, surge), weights)
    _average_into(c, by_input, inputs, tl.minimum(limit / outputs, surge), weights)

    if not CORRECTS_BIAS:  # the drop-in pass reads r and c themselves
        bound = tl.sqrt(tl.minimum(limit, surge))
        tl.store(bounds + tl.program_id(0), tl.where(mean_square == 0, 0.0, bound))
        tl.debug_barrier()
        mean = at_least(_mean_and_largest(c, inputs)[0], FLOOR * FLOOR)
        first = outputs * 0
        while first < tl.maximum(outputs, inputs):
            places = first + tl.arange(0, _AT_A_TIME)
            a = 1 / at_least(tl.sqrt(tl.load(r + places, places < outputs, other=0.0)) + eps, FLOOR)
            b = 1 / tl.sqrt(tl.load(c + places, places < inputs, other=0.0) / mean + _INPUT_DAMPING)
            if TAKES_ROOTS:
                a, b = tl.sqrt(a), tl.sqrt(b)
            tl.store(scales + outputs_at + places, a, places < outputs)
            tl.store(scales + inputs_at + places, b, places < inputs)
            first += _AT_A_TIME


@triton.jit
def advance_outputs(
    table: tl.tensor,
    records: tl.tensor,
    squares: tl.tensor,
    scales: tl.tensor,
    moment_old: float,
    moment_new: float,
    eps: float,
) -> None:
    matrix, entry, _, _, outputs, _ = _moments(table, records)
    moments = pointer(entry + at.V, tl.float32) + tl.load(matrix + at.R_AT)
    first = outputs * 0
    while first < outputs:
        places = first + tl.arange(0, _AT_A_TIME)
        own, inside = tl.load(matrix + at.OUTPUTS_AT) + places, places < outputs
        a = tl.load(scales + own, inside, other=1.0)
        new = tl.load(squares + own, inside, other=0.0) / (a * a)
        old = tl.load(moments + places, inside, other=0.0)
        v = tl.where(old > FLOOR * FLOOR, moment_old * old + moment_new * new, new)
        v = at_least(v, FLOOR * FLOOR)
        tl.store(moments + places, v, inside)
        tl.store(scales + own, 1 / (tl.sqrt(v) + eps), inside)
        first += _AT_A_TIME
