"""The modes' steps on the CPU: one pass over every tensor, or two over each block."""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stochapprox._modes import MODES, SECOND_MOMENT, KernelCode, Mode
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.cpu import ir, jobs, operands
from stochapprox.optim._kernels.cpu.ir import DOUBLE, Value, multiply_add
from stochapprox.optim._kernels.cpu.operands import Dtypes, Elements, Operands
from stochapprox.optim._kernels.cpu.rounding import STORED_AS, rounded, widened
from stochapprox.optim._kernels.spec import (
    GRAD_POWER,
    MOMENTUM_POWER,
    SIGNAL,
    SIGNAL_COUNT,
    SIGNAL_MEMORY,
    Coefficients,
)

_SECOND_MOMENT, _SIGNAL = operands.OWN_COLUMNS, operands.OWN_COLUMNS + 1
_SUMMED_AT_A_TIME = 1 << 15  # in float32. A longer block's total is kept in float64


class _Tile(NamedTuple):
    """Whole blocks of a tensor."""

    tensor: int
    start: int
    stop: int
    block_length: int
    offset: int


class _TensorTiles(NamedTuple):
    tensor: int
    first: int
    stop: int
    size: int


class _CoordinateVariant(NamedTuple):
    mode: str
    dtypes: Dtypes
    v: torch.dtype | None
    has_blocks: bool
    has_signal: bool


class CoordinateStep:
    def __init__(
        self, batch: Batch, mode: Mode, block_lengths: list[int], offsets: list[int]
    ) -> None:
        tiles: list[_Tile] = []
        by_tensor = []
        for tensor, param in enumerate(batch.params):
            size, block = param.numel(), block_lengths[tensor] if block_lengths else 1
            length = max(jobs.tile_length(size) // block, 1) * block
            first = len(tiles)
            for start in range(0, size, length):
                tiles.append(
                    _Tile(tensor, start, min(start + length, size), block, offsets[tensor])
                )
            if size:
                by_tensor.append(_TensorTiles(tensor, first, len(tiles), size))
        options = max(block_lengths, default=1) > 1, SIGNAL in batch.state
        self._variant = _CoordinateVariant(
            mode.name, Dtypes.of(batch), batch.dtype_of(SECOND_MOMENT), *options
        )
        self._kernel = cache(partial(jobs.kernel, _write_tile, self._variant))
        self._inputs = jobs.Inputs(batch, (*operands.STATE_NAMES, SECOND_MOMENT, SIGNAL))
        self._tiles, self._tensors = (jobs.Job(each, self._inputs) for each in (tiles, by_tensor))
        self._tile_sums = np.zeros((len(tiles), 2))  # Σg² and Σm′², for the signal fraction
        self._buffers = [self._tile_sums.ctypes.data] + [0] * (jobs.BUFFER_COUNT - 1)

    def __call__(self, batch: Batch, k: Coefficients) -> None:
        self._inputs.set(batch, k, self._buffers)
        self._tiles.run(self._kernel(k.adjusts_gradient), self._inputs.threads)
        if self._variant.has_signal:
            self._tensors.run(jobs.kernel(_write_signal, self._variant.dtypes.x), 1)


def _terms(mode: Mode, at: Elements, k: Any) -> tuple[Value, Value, Value]:
    """m′, d, and the square whose mean over a block is v, or is averaged into a stored v."""
    grad, previous = at.grad, at.previous
    momentum = multiply_add(k.beta, previous, k.one_minus_beta * grad)
    match mode.code:
        case KernelCode.C | KernelCode.C_FULL:
            new = grad if mode.code == KernelCode.C else multiply_add(k.beta, previous, grad)
            square = multiply_add(k.moment_new * new, new, k.moment_old * previous * previous)
            return momentum, momentum, square
        case KernelCode.M:
            return momentum, momentum, momentum * momentum
        case KernelCode.ADAM:
            return momentum, momentum, grad * grad
        case KernelCode.G | KernelCode.RATIO:
            return momentum, grad, grad * grad
    raise NotImplementedError(f"the CPU kernel lacks the arithmetic of mode {mode.name!r}")


def _step_size(mode: Mode, momentum_rms: Value, moment: Value, k: Any, floor: float) -> Any:
    if mode.code == KernelCode.RATIO:
        return k.lr * (momentum_rms / ir.floored(moment + k.eps * k.eps, floor**2))
    return k.lr / ir.floored(ir.sqrt(moment) + k.eps, floor)


def _write_tile(task: jobs.Task, variant: _CoordinateVariant, adjusts: bool) -> None:
    tile, mode, number = task.read(_Tile), MODES[variant.mode], variant.dtypes.number
    steps = task.steps(tile.tensor)
    k = operands.coefficients(task, steps, seeds=not mode.corrects_bias)
    if mode.corrects_bias:
        of_lr, of_eps = operands.bias_corrections(k, steps + 1, steps + 1)
        k = k._replace(lr=k.lr * of_lr, eps=k.eps * of_eps)
    k = operands.narrowed(k, number)
    if variant.has_signal:
        record = ir.Array(task.address(_SIGNAL, tile.tensor), number)
        fraction = record[MOMENTUM_POWER] / ir.at_least(record[GRAD_POWER], variant.dtypes.floor**2)
        factor = ir.where(record[SIGNAL_COUNT] > 0, ir.sqrt(ir.at_most(fraction, 1)), 1)
        k = k._replace(lr=k.lr * factor)
    tensor = Operands(task, tile.tensor, tile.offset, variant.dtypes, adjusts)
    v = ir.Array(task.address(_SECOND_MOMENT, tile.tensor), STORED_AS[variant.v or torch.float32])
    write = _write_blocks if variant.has_blocks else _write_coordinates
    sums = write(mode, tile, tensor, v, variant.v, k)
    if variant.has_signal:
        tile_sums = task.buffer(0, DOUBLE).after(task.index * 2)
        tile_sums[0], tile_sums[1] = sums


def _write_coordinates(
    mode: Mode, tile: Any, tensor: Operands, v: ir.Array, v_dtype: torch.dtype | None, k: Any
) -> list[Value]:
    """Returns Σg² and Σm′², as `_write_blocks` does."""
    sums = [ir.Variable(tensor.zeros()) for _ in range(2)]

    def find(at: Elements) -> tuple[Value, Value]:
        at.prefetch()
        momentum, direction, moment = _terms(mode, at, k)
        if v_dtype:
            moment = multiply_add(k.moment_old, widened(v[at.span], v_dtype), k.moment_new * moment)
            v[at.span] = rounded(moment, v_dtype, at.noise)
        for total, term in zip(sums, (at.grad, momentum), strict=True):
            total.value = multiply_add(term, term, total.value)
        return momentum, _step_size(mode, abs(momentum), moment, k, tensor.dtypes.floor) * direction

    def store(at: Elements, momentum: Value, step: Value) -> None:
        at.move(step)
        at.store_momentum(momentum)

    tensor.in_two_stages(tile.start, tile.stop - tile.start, find, store)
    return [total.value.total().to(DOUBLE) for total in sums]


def _write_blocks(
    mode: Mode, tile: Any, tensor: Operands, v: ir.Array, v_dtype: torch.dtype | None, k: Any
) -> list[Value]:
    """Two passes over each block, the second from cache: one for its step size, one to move."""
    tile_sums = [ir.Variable(ir.constant(0, DOUBLE)) for _ in range(2)]
    for start in ir.each(tile.start, tile.stop, tile.block_length):
        stop = ir.at_most(start + tile.block_length, tile.stop)
        grad_sum, momentum_sum, square_sum = _block_sums(mode, tensor, start, stop, k)
        tile_sums[0].value += grad_sum
        tile_sums[1].value += momentum_sum
        count, number = (stop - start).to(DOUBLE), tensor.dtypes.number
        moment = (square_sum / count).to(number)
        if v_dtype:
            block = start // tile.block_length
            moment = v[block] = multiply_add(k.moment_old, v[block], k.moment_new * moment)
        size = _step_size(
            mode, ir.sqrt(momentum_sum / count).to(number), moment, k, tensor.dtypes.floor
        )
        for at in tensor.each(start, stop - start):
            momentum, direction, _ = _terms(mode, at, k)
            at.move(size * direction)
            at.store_momentum(momentum)
    return [total.value for total in tile_sums]


def _block_sums(mode: Mode, tensor: Operands, start: Value, stop: Value, k: Any) -> list[Value]:
    """Σg², Σm′², and the sum of the squares behind v."""
    totals = [ir.Variable(ir.constant(0, DOUBLE)) for _ in range(3)]
    for first in ir.each(start, stop, _SUMMED_AT_A_TIME):
        sums = [ir.Variable(tensor.zeros()) for _ in totals]
        for at in tensor.each(first, ir.at_most(stop - first, _SUMMED_AT_A_TIME)):
            at.prefetch()
            momentum, _, square = _terms(mode, at, k)
            for own, term in zip(
                sums, (at.grad * at.grad, momentum * momentum, square), strict=True
            ):
                own.value += term
        for total, own in zip(totals, sums, strict=True):
            total.value += own.value.total().to(DOUBLE)
    return [total.value for total in totals]


def _write_signal(task: jobs.Task, dtype: torch.dtype) -> None:
    """Add up a tensor's tiles in order, whichever threads stepped them."""
    tiles, number = task.read(_TensorTiles), Dtypes(dtype, dtype, None).number
    sums = [ir.Variable(ir.constant(0, DOUBLE)) for _ in range(2)]
    for tile in ir.each(tiles.first, tiles.stop):
        for index, total in enumerate(sums):
            total.value += task.buffer(0, DOUBLE)[tile * 2 + index]
    grad_power, momentum_power = (
        (total.value / tiles.size.to(DOUBLE)).to(number) for total in sums
    )
    record = ir.Array(task.address(_SIGNAL, tiles.tensor), number)
    count = record[SIGNAL_COUNT] = ir.at_most(record[SIGNAL_COUNT] + 1, SIGNAL_MEMORY)
    record[GRAD_POWER] += (grad_power - record[GRAD_POWER]) / count
    record[MOMENTUM_POWER] = momentum_power
