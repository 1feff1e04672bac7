"""The Newton–Schulz iteration of `_rules/orthogonalise.py`, for a whole small matrix at a time.

On such a matrix PyTorch's thirty calls take longer than their arithmetic. Here the products that
are symmetric also take only half the work.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stochapprox.optim._kernels import portable
from stochapprox.optim._kernels.cpu import ir, jobs, products
from stochapprox.optim._kernels.cpu.ir import FLOAT, Array, Span, Value
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import (
    LONGEST_RUN,
    OBLONG,
    SMALL_PRODUCT,
    Iteration,
    negligible,
    product_size,
)

_LANES = products.LANES  # the short side is padded with zeros to a multiple of this,
_LONG_PADDING = 8  # and the long side to one of this
_MOST_IN_CACHE = 1 << 26  # of n²m. The products are not cut into blocks for a cache
_SQUARES = 5  # the working matrices that have the short side's size


class _ThreadsShare(NamedTuple):
    """A task. The kernel works on a copy of each matrix that has the long side down."""

    address: int
    matrices: int
    long: int
    short: int
    long_stride: int
    short_stride: int
    height: int  # of the padded copy
    width: int
    stride: int  # of its rows, and of every working matrix's
    is_oblong: int
    memory: int


class Orthogonaliser:
    """For stacks of one shape. It overwrites small ones."""

    def __init__(self, iteration: Iteration, scratch: Scratch) -> None:
        self._iteration = iteration
        self._scratch = scratch
        self._planned_for: tuple[object, ...] = ()
        self._memory = torch.empty(0, device="cpu")

    def __call__(self, x: Tensor) -> Tensor:
        count, rows, columns = x.shape
        threads = torch.get_num_threads()
        # A thread takes whole matrices, where PyTorch would share out each product.
        limit = _MOST_IN_CACHE if count >= threads else SMALL_PRODUCT
        if x.dtype != torch.float32 or product_size(rows, columns) > limit:
            return portable.plan_orthogonalisation(self._iteration, self._scratch)(x)
        threads = threads if count > 1 else 1
        if self._planned_for != (x.data_ptr(), x.shape, threads, self._memory.data_ptr()):
            self._plan(x, threads)
            self._planned_for = x.data_ptr(), x.shape, threads, self._memory.data_ptr()
        self._job.run(self._kernel, threads)
        return x

    def _plan(self, x: Tensor, threads: int) -> None:
        count, rows, columns = x.shape
        sides = (rows, columns, columns, 1) if rows >= columns else (columns, rows, 1, columns)
        long, short = sides[:2]
        height, width = long + -long % _LONG_PADDING, short + -short % _LANES
        stride = (
            width | _LANES
        )  # an odd number of cache lines, so that rows do not evict each other
        size = (2 * height + _SQUARES * width) * stride
        each = -(-count // threads)
        starts = range(0, count, each)
        self._memory = self._scratch.vector("products", size * len(starts), x.dtype, x.device)
        tasks = [
            _ThreadsShare(
                x.data_ptr() + start * rows * columns * x.itemsize,
                min(each, count - start),
                *sides,
                height,
                width,
                stride,
                long > OBLONG * short,
                self._memory.data_ptr() + start // each * size * x.itemsize,
            )
            for start in starts
        ]
        self._job, self._kernel = jobs.Job(tasks), jobs.kernel(_write, self._iteration)


def _write(task: jobs.Task, iteration: Iteration) -> None:
    own = task.read(_ThreadsShare)
    height, width, stride = own.height, own.width, own.stride
    x = Array(own.memory, FLOAT)
    spare_x = x.after(height * stride)
    gram, square, factor, product, spare = (
        spare_x.after((height + width * index) * stride) for index in range(_SQUARES)
    )
    multiply = products.multiplier()

    def set_gram() -> None:
        multiply(gram, x, 1, stride, x, width, height, width, stride, True)

    def set_square(result: Array, left: Array, right: Array) -> None:
        """All of these are polynomials in the first A, so they commute and stay symmetric."""
        multiply(result, left, stride, 1, right, width, width, width, stride, True)

    def apply(right: Array) -> None:
        multiply(spare_x, x, stride, 1, right, height, width, width, stride, False)
        _copy(spare_x, x, height * stride)

    steps = ir.table(iteration.steps, FLOAT)
    for index in ir.each(0, own.matrices):
        matrix = Array(own.address, FLOAT).after(index * own.long * own.short)
        _read(matrix, x, own)
        for step in ir.each(0, len(iteration.steps)):
            # An oblong matrix takes runs of steps on A alone.
            place_in_run = ir.where(own.is_oblong > 0, step - step // LONGEST_RUN * LONGEST_RUN, 0)
            with ir.when(place_in_run.equals(0)):
                set_gram()
            with ir.when(place_in_run > 0):
                set_square(spare, factor, gram)
                set_square(gram, spare, factor)
            set_square(square, gram, gram)
            bound = ir.Variable(ir.constant(1, FLOAT))  # on A's eigenvalues
            with ir.when(step.equals(0) & iteration.has_tight_bound):
                largest = ir.sqrt(ir.sqrt(_sum_of_squares(square, width, width, stride)))
                bound.value = ir.at_least(largest, 1 / width.to(FLOAT))  # so it is, unless X is 0
            _set_factor(factor, gram, square, steps.after(step * 3), bound.value, own)
            with ir.when(place_in_run > 0):
                set_square(spare, factor, product)
            ends_run = own.is_oblong.equals(0) | place_in_run.equals(LONGEST_RUN - 1)
            ends_run |= step.equals(len(iteration.steps) - 1)
            so_far = Array(ir.where(place_in_run > 0, spare.address, factor.address), FLOAT)
            with ir.when(ends_run):
                apply(so_far)
            with ir.when(ends_run.equals(0)):
                _copy(so_far, product, width * stride)
        _write_back(x, matrix, own)


def _read(matrix: Array, x: Array, own: Any) -> None:
    """Over its norm."""
    size = own.long * own.short
    total = ir.sqrt(_sum_of_squares(matrix, 1, size, 0))
    scale = 1 / ir.at_least(total, negligible(torch.float32))
    for span in ir.spans(0, own.height * own.stride, _LANES, ragged=False):
        x[span] = ir.constant(0, FLOAT)
    _transfer(matrix, x, own, lambda values: values * scale)


def _write_back(x: Array, matrix: Array, own: Any) -> None:
    _transfer(matrix, x, own, None)


def _transfer(matrix: Array, x: Array, own: Any, read: Callable[[Value], Value] | None) -> None:
    """From the matrix through `read` to its copy, or without that the other way."""

    def move(in_matrix: Value | Span, in_copy: Value | Span) -> None:
        if read:
            x[in_copy] = read(matrix[in_matrix])
        else:
            matrix[in_matrix] = x[in_copy]

    with ir.when(own.short_stride.equals(1)):
        for row in ir.each(0, own.long):
            for span in ir.spans(0, own.short, _LANES):
                move(span.after(row * own.long_stride), span.after(row * own.stride))
    with ir.when(own.short_stride > 1):
        for top in ir.each(0, own.long, _LANES):  # a cache line of each of the matrix's rows
            for column in ir.each(0, own.short):
                for row in ir.each(top, ir.at_most(top + _LANES, own.long)):
                    move(column * own.short_stride + row, row * own.stride + column)


def _copy(source: Array, target: Array, length: Value) -> None:
    for span in ir.spans(0, length, _LANES, ragged=False):
        target[span] = source[span]


def _sum_of_squares(matrix: Array, rows: Value | int, length: Value, stride: Value | int) -> Value:
    total = ir.Variable(ir.constant(0, FLOAT, 2 * _LANES))
    for row in ir.each(0, rows):
        for span in ir.spans(row * stride, length, 2 * _LANES):
            total.value = ir.multiply_add(matrix[span], matrix[span], total.value)
    return total.value.total()


def _set_factor(
    factor: Array, gram: Array, square: Array, quintic: Array, bound: Value, own: Any
) -> None:
    """F for X/√bound, and divided by √bound too."""
    a = quintic[0] / ir.sqrt(bound)
    b, c = (quintic[power] / ir.sqrt(bound) / bound for power in (1, 2))
    for row in ir.each(0, own.width):
        for span in ir.spans(row * own.stride, own.width, _LANES, ragged=False):
            factor[span] = ir.multiply_add(c / bound, square[span], b * gram[span])
    for row in ir.each(0, own.width):
        factor[row * (own.stride + 1)] += a
