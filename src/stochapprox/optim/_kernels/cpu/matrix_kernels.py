"""The kernels of the CPU's `MatrixPasses`. Most take a tile of whole rows as their task."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from stochapprox._modes import MAX_FACTORED_MOMENTUM, MAX_FACTORED_STEP, SPIKE_ENTRIES, SPIKE_TOTALS
from stochapprox.optim._kernels.cpu import ir, jobs, operands
from stochapprox.optim._kernels.cpu.ir import DOUBLE, Value, multiply_add
from stochapprox.optim._kernels.cpu.operands import LANES, Dtypes, Elements, Operands
from stochapprox.optim._kernels.cpu.rounding import STORED_AS, rounded, widened
from stochapprox.optim._kernels.matrices import (
    INPUT_DAMPING,
    SURGE,
    Matrix,
)

MATRICES, SQUARES, SCALES, BOUNDS, DIRECTIONS, COLUMN_SUMS = range(6)  # the buffers of `Inputs`
_R, _C, _V = range(operands.OWN_COLUMNS, operands.OWN_COLUMNS + 3)


class MatrixVariant(NamedTuple):
    dtypes: Dtypes
    directions: torch.dtype
    corrects_bias: bool


class RowTile(NamedTuple):
    """A task: some rows of a matrix, or all. Each tile has its own sums for the columns."""

    matrix: int
    first: int
    stop: int
    sums_at: int
    tiles: int = 1


class _Work:
    """Within a kernel: what a task refers to."""

    def __init__(self, task: jobs.Task, variant: MatrixVariant, adjusts: bool) -> None:
        self.task, self.variant = task, variant
        self.number = number = variant.dtypes.number
        self.rows = rows = task.read(RowTile)
        self.matrix = matrix = task.buffer(MATRICES, ir.LONG).record(Matrix, rows.matrix)
        self.steps = task.steps(matrix.tensor)
        seeds = not variant.corrects_bias
        self.exact = operands.coefficients(task, self.steps, seeds)
        self.k = operands.narrowed(self.exact, number)
        offset = matrix.position - matrix.start
        self.tensor = Operands(task, matrix.tensor, offset, variant.dtypes, adjusts)
        self.r = ir.Array(task.address(_R, matrix.tensor), number).after(matrix.r_at)
        self.c = ir.Array(task.address(_C, matrix.tensor), number).after(matrix.c_at)
        self.squares, self.scales = task.buffer(SQUARES, number), task.buffer(SCALES, number)
        self.bound = task.buffer(BOUNDS, number).after(rows.matrix)
        self.column_sums = task.buffer(COLUMN_SUMS, number).after(rows.sums_at)
        self._row_scales = self.scales.after(matrix.rows_at)
        self._column_scales = self.scales.after(matrix.columns_at)
        directions = task.buffer(DIRECTIONS, STORED_AS[variant.directions])
        self.directions = directions.after(matrix.direction_at)

    def each_row(self) -> Iterator[Value]:
        return ir.each(self.rows.first, self.rows.stop)

    def stretch(self, row: Value) -> tuple[Value, Value]:
        return self.matrix.start + row * self.matrix.row_stride, self.matrix.columns

    def across(self, row: Value) -> Iterator[tuple[ir.Span, Elements]]:
        """A loop over a row's columns."""
        for at in self.tensor.each(*self.stretch(row)):
            yield at.columns, at

    def measured_rows(self) -> Iterator[tuple[Value, Callable[[ir.Span, Value], None]]]:
        """A loop over the rows, with a function that adds squares to a row's and columns' sums."""
        for columns in ir.spans(0, self.matrix.columns, LANES):
            self.column_sums[columns] = ir.constant(0, self.number)
        per_column = 1 / self.matrix.columns.to(self.number)
        row_sum = ir.Variable(self.tensor.zeros())

        def add(columns: ir.Span, squares: Value) -> None:
            self.column_sums[columns] += squares
            row_sum.value += squares

        for row in self.each_row():
            row_sum.value = self.tensor.zeros()
            yield row, add
            self.squares[self.matrix.rows_at + row] = row_sum.value.total() * per_column

    def scaling(self, row: Value) -> Callable[[ir.Span, Value], Value]:
        row_scale = self._row_scales[row]
        return lambda columns, values: row_scale * values * self._column_scales[columns]

    def direction(self, row: Value, columns: ir.Span) -> Value:
        stored = self.directions[columns.after(row * self.matrix.columns)]
        return widened(stored, self.variant.directions)

    def nesterov(self, at: Elements, bound: Value) -> Value:
        """Advance m on the way."""
        new_term = self.k.one_minus_beta * ir.clip(at.grad, bound)
        momentum = multiply_add(self.k.beta, at.previous, new_term)
        at.store_momentum(momentum)
        return multiply_add(self.k.beta, momentum, new_term)

    def fold(self, vector: ir.Array, length: Value, combine: Callable[..., Value]) -> Value:
        """The sum or the maximum of numbers that are not negative."""
        result = ir.Variable(ir.constant(0, self.number, LANES))
        for span in ir.spans(0, length, LANES):
            result.value = combine(result.value, vector[span])
        return result.value.reduced(combine)

    def mean_of_c(self) -> Value:
        inputs = self.matrix.inputs
        mean = self.fold(self.c, inputs, Value.__add__) / inputs.to(self.number)
        return ir.at_least(mean, self.variant.dtypes.floor**2)


def write(task: jobs.Task, write_pass: Callable[[_Work], None], *variant: Any) -> None:
    write_pass(_Work(task, *variant))


def measure(work: _Work) -> None:
    for row, add in work.measured_rows():
        for columns, at in work.across(row):
            add(columns, at.grad * at.grad)


def measure_directions(work: _Work) -> None:
    for row, add in work.measured_rows():
        scaled = work.scaling(row)
        for columns, _ in work.across(row):
            direction = scaled(columns, work.direction(row, columns))
            add(columns, direction * direction)


def add_tiles(work: _Work) -> None:
    """In order, whichever threads summed them."""
    matrix = work.matrix
    for columns in ir.spans(0, matrix.columns, LANES):
        total = ir.Variable(ir.constant(0, work.number, LANES))
        for tile in ir.each(0, work.rows.tiles):
            total.value += work.column_sums[columns.after(tile * matrix.columns)]
        work.squares[columns.after(matrix.columns_at)] = total.value / matrix.all_rows.to(
            work.number
        )


def scale_momentum(work: _Work) -> None:
    bound = work.bound[0]
    for row in work.each_row():
        scaled, directions = work.scaling(row), work.directions.after(row * work.matrix.columns)
        for columns, at in work.across(row):
            direction = scaled(columns, work.nesterov(at, bound))
            directions[columns] = rounded(direction, work.variant.directions)


def step_scaled(work: _Work) -> None:
    bound, rate = work.bound[0], work.k.gain * work.k.lr
    for row in work.each_row():
        scaled = work.scaling(row)
        for columns, at in work.across(row):
            at.move(rate * scaled(columns, work.nesterov(at, bound)))


def move(work: _Work) -> None:
    rate = ir.where(work.bound[0].equals(0), 0, work.k.gain * work.k.lr)
    for row in work.each_row():
        scaled = work.scaling(row)
        for columns, at in work.across(row):
            at.move(rate * scaled(columns, work.direction(row, columns)))


def step_drop_in(work: _Work) -> None:
    """The bias corrections are moved into α, ε and the two limits. Nesterov's d has g twice."""
    k, exact = work.k, work.exact
    of_lr, of_eps = operands.bias_corrections(exact, work.steps + 2, work.steps + 1)
    rate, eps = (exact.lr * of_lr).to(work.number), (exact.eps * of_eps).to(work.number)
    longest_step = (MAX_FACTORED_STEP / of_lr).to(work.number)
    longest_momentum = (MAX_FACTORED_MOMENTUM / of_lr).to(work.number)
    old_per_mean = k.moment_old / work.mean_of_c()
    r = work.r.after(work.matrix.rows_at - work.matrix.outputs_at)

    def find(row_weight: Value, add: Callable[..., None], at: Elements) -> list[Value]:
        at.prefetch()
        new_term = k.one_minus_beta * at.grad
        momentum = multiply_add(k.beta, at.previous, new_term)
        square = at.grad * at.grad
        add(at.columns, square)
        root = ir.sqrt(multiply_add(k.moment_new, square, row_weight * work.c[at.columns]))
        return [momentum, multiply_add(k.beta, momentum, new_term), root]

    def store(at: Elements, momentum: Value, nesterov: Value, root: Value) -> None:
        divisor = ir.floored(root + eps, work.variant.dtypes.floor)
        at.move(rate * ir.clip(nesterov / divisor, longest_step))
        at.store_momentum(ir.clip(momentum, longest_momentum * divisor))

    for row, add in work.measured_rows():
        in_this_row = partial(find, r[row] * old_per_mean, add)
        work.tensor.in_two_stages(*work.stretch(row), in_this_row, store)


def advance(work: _Work, takes_roots: bool = False) -> None:
    matrix, k, number = work.matrix, work.k, work.number
    by_output, by_input = (
        work.squares.after(matrix.outputs_at),
        work.squares.after(matrix.inputs_at),
    )
    limit = _spike_limit(work, by_output, by_input)
    is_idle = work.fold(by_input, matrix.inputs, Value.__add__).equals(0)
    surge = limit if work.variant.corrects_bias else _surge_limit(work, by_output, by_input)
    work.bound[0] = ir.where(is_idle, 0, ir.sqrt(ir.at_most(limit, surge)))
    for moments, squares, length, terms in (
        (work.r, by_output, matrix.outputs, matrix.inputs),
        (work.c, by_input, matrix.inputs, matrix.outputs),
    ):
        most = ir.at_most(limit / terms.to(number), surge)
        for span in ir.spans(0, length, LANES):
            new_term = k.moment_new * ir.at_most(squares[span], most)
            moments[span] = multiply_add(k.moment_old, moments[span], new_term)
    mean = work.mean_of_c()
    for span in ir.spans(0, matrix.outputs, LANES):
        a = 1 / ir.floored(ir.sqrt(work.r[span]) + k.eps, work.variant.dtypes.floor)
        work.scales[span.after(matrix.outputs_at)] = ir.sqrt(a) if takes_roots else a
    for span in ir.spans(0, matrix.inputs, LANES):
        b = 1 / ir.sqrt(work.c[span] / mean + INPUT_DAMPING)
        work.scales[span.after(matrix.inputs_at)] = ir.sqrt(b) if takes_roots else b


def advance_with_roots(work: _Work) -> None:
    advance(work, takes_roots=True)


def advance_outputs(work: _Work) -> None:
    matrix, k, least = work.matrix, work.k, work.variant.dtypes.floor**2
    v = ir.Array(work.task.address(_V, matrix.tensor), work.number).after(matrix.r_at)
    for span in ir.spans(0, matrix.outputs, LANES):
        own = span.after(matrix.outputs_at)
        squares = work.squares[own] / (work.scales[own] * work.scales[own])
        averaged = multiply_add(k.moment_old, v[span], k.moment_new * squares)
        moment = v[span] = ir.at_least(ir.where(v[span] > least, averaged, squares), least)
        work.scales[own] = 1 / (ir.sqrt(moment) + k.eps)


def _spike_limit(work: _Work, by_output: ir.Array, by_input: ir.Array) -> Value:
    """L, or infinity if it is not exceeded by both a row and a column."""
    outputs, inputs, number = work.matrix.outputs, work.matrix.inputs, work.number
    weight: Value | float = 1.0
    if work.variant.corrects_bias:
        held = 1 - ir.power(work.exact.beta2, work.steps.to(DOUBLE))
        weight = ir.where(work.steps.equals(0), 1, held).to(number)
    mean = work.mean_of_c()
    largest = work.fold(work.r, outputs, ir.at_least) * (
        work.fold(work.c, inputs, ir.at_least) / mean
    )
    peak = ir.at_most(
        inputs.to(number) * work.fold(by_output, outputs, ir.at_least),
        outputs.to(number) * work.fold(by_input, inputs, ir.at_least),
    )

    def limit_for(usual: Value) -> Any:
        return (
            SPIKE_TOTALS * (outputs * inputs).to(number) * usual + SPIKE_ENTRIES * largest / weight
        )

    result = ir.Variable(ir.constant(float("inf"), number))
    with ir.when(peak > limit_for(mean / weight)):  # seldom, so the medians may be slow
        medians = ir.at_least(_median(work, by_output, outputs), _median(work, by_input, inputs))
        limit = limit_for(ir.at_least(mean / weight, medians))
        result.value = ir.where(peak > limit, limit, result.value)
    return result.value


def _surge_limit(work: _Work, by_output: ir.Array, by_input: ir.Array) -> Value:
    """Of each Gᵢⱼ², or infinity if there is no surge."""
    outputs, inputs, mean = work.matrix.outputs, work.matrix.inputs, work.mean_of_c()
    limit = ir.where(mean > work.variant.dtypes.floor**2, SURGE * mean, float("inf"))
    limit = ir.where(work.exact.moment_old < 1, limit, float("inf"))
    peak = ir.at_most(
        work.fold(by_output, outputs, ir.at_least), work.fold(by_input, inputs, ir.at_least)
    )
    result = ir.Variable(ir.constant(float("inf"), work.number))
    with ir.when(peak > limit):  # seldom, so the medians may be slow
        medians = ir.at_most(_median(work, by_output, outputs), _median(work, by_input, inputs))
        result.value = ir.where(medians > limit, limit, result.value)
    return result.value


def _median(work: _Work, squares: ir.Array, length: Value) -> Value:
    """The lower median of those that are not zero, found bit by bit. Their bits are in order."""
    integer = ir.LONG if work.number == DOUBLE else ir.INT

    def count_from(least: Value | int) -> Value:
        count = ir.Variable(ir.constant(0, ir.INT, LANES))
        for span in ir.spans(0, length, LANES):
            count.value = ir.where(
                squares[span].view(integer) >= least, count.value + 1, count.value
            )
        return count.value.total()

    half = count_from(1) >> 1
    median = ir.Variable(ir.constant(0, integer))
    for place in ir.each(0, integer.width - 1):
        bit = ir.constant(1 << (integer.width - 2), integer) >> place.to(integer)
        median.value = ir.where(
            count_from(median.value | bit) > half, median.value | bit, median.value
        )
    return median.value.view(work.number)
