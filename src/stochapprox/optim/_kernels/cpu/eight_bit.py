"""8-bit momentum on the CPU, a group to a vector. `_formats/eight_bit.py` defines the codes."""

from typing import NamedTuple

import torch
from torch import Tensor

from stochapprox.optim._kernels.cpu import ir, jobs
from stochapprox.optim._kernels.cpu.ir import BYTE, FLOAT, INT, SHORT, Value
from stochapprox.optim._kernels.cpu.rounding import hashed, widened
from stochapprox.optim._kernels.portable.eight_bit import (
    BITS_OF_ONE,
    DROPPED_BITS,
    GROUP,
    LEAST_SCALE,
    SPAN,
    row_length,
)
from stochapprox.optim._kernels.portable.rounding import (
    BFLOAT16_DROPS,
    NOISE_BITS,
    POSITION_STRIDE,
    STEP_STRIDE,
)

_SIGN_BIT = 1 << 31


def decoded(codes: Value, scale: Value) -> Value:
    unit = widened(scale, torch.bfloat16) * (1 / SPAN)
    signed = codes.to(INT)
    u = ((abs(signed) << DROPPED_BITS) + BITS_OF_ONE).view(FLOAT)
    return (ir.multiply_add(u, unit, -unit).view(INT) | (signed & _SIGN_BIT)).view(FLOAT)


def scaling(values: Value) -> tuple[Value, Value]:
    """A group's stored scale s, and the factor SPAN / s."""
    # Floats that are not negative have the order of their bits, with NaN last.
    largest = abs(values).view(INT).reduced(ir.at_least)
    scale = ((largest + BFLOAT16_DROPS) >> 16).to(SHORT)
    return scale, SPAN / ir.at_least(widened(scale, torch.bfloat16), LEAST_SCALE)


def encoded(values: Value, factor: Value, counter: Value) -> Value:
    """A group's codes, given the noise counter of its first element."""
    u = ir.multiply_add(abs(values), factor, 1)
    # In the upper half of 32 bits, the sum is taken modulo 2¹⁶ for nothing.
    slope, intercept = (hashed(each) << NOISE_BITS for each in (counter, counter + POSITION_STRIDE))
    noise = (slope * ir.lane_numbers(GROUP) + intercept) >> (32 - DROPPED_BITS)
    size_codes = (u.view(INT) + noise - BITS_OF_ONE) >> DROPPED_BITS
    return ir.where(values.view(INT) < 0, -size_codes, size_codes).to(BYTE)


class _CodedRows(NamedTuple):
    """A task of a pass over one tensor, for the steps that cannot read codes themselves."""

    codes: int
    scales: int
    values: int
    first: int
    stop: int
    length: int
    counter: int


def _write_pass(task: jobs.Task, encodes: bool) -> None:
    rows = task.read(_CodedRows)
    groups = (rows.length + (GROUP - 1)) // GROUP
    for row in ir.each(rows.first, rows.stop):
        start = row * rows.length
        codes = ir.Array(rows.codes, BYTE).after(start)
        values = ir.Array(rows.values, FLOAT).after(start)
        scales = ir.Array(rows.scales, SHORT).after(row * groups)
        for span in ir.spans(0, rows.length, GROUP):
            group = span.start // GROUP
            if encodes:
                counter = (rows.counter + (start + span.start) * POSITION_STRIDE).to(INT)
                scales[group], factor = scaling(values[span])
                codes[span] = encoded(values[span], factor, counter)
            else:
                values[span] = decoded(codes[span], scales[group])


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    values = torch.empty(codes.shape, dtype=torch.float32, device=codes.device)
    _run(False, codes, scales, values, 0)
    return values


def encode(values: Tensor, codes: Tensor, scales: Tensor, step: int | Tensor, offset: int) -> None:
    _run(True, codes, scales, values, (offset * POSITION_STRIDE + int(step) * STEP_STRIDE) % 2**32)


def _run(encodes: bool, codes: Tensor, scales: Tensor, values: Tensor, counter: int) -> None:
    if not codes.numel():
        return
    addresses = [tensor.data_ptr() for tensor in (codes, scales, values)]
    rows, length = len(scales), row_length(codes.shape)
    height = max(jobs.tile_length(codes.numel()) // length, 1)
    starts = range(0, rows, height)
    tasks = [(*addresses, first, min(first + height, rows), length, counter) for first in starts]
    threads = torch.get_num_threads() if len(tasks) > 1 else 1
    jobs.Job(tasks).run(jobs.kernel(_write_pass, encodes), threads)
