"""How Python hands work to a CPU kernel: a planned list of tasks, and each step's numbers.

Threads claim tasks until none is left, so one that starts late delays no other. Tasks do not
depend on the number of threads, and so neither does the result.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stochapprox.optim._kernels import threads
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.cpu import ir
from stochapprox.optim._kernels.cpu.compiler import c_function
from stochapprox.optim._kernels.spec import Coefficients

# The elements that a thread claims at a time: few enough to share out, many enough to stream.
TILE = 1 << 15
_LONG_TILE = 1 << 18  # for a tensor that has at least four

_NEXT_TASK, _TASK_COUNT, _TASKS, _INPUTS, _COLUMNS = range(5)  # a job's integers. The last repeats
_COEFFICIENT_COUNT = Coefficients._fields.index("grad_scale")
BUFFER_COUNT = 6


def tile_length(size: int) -> int:
    return _LONG_TILE if size >= 4 * _LONG_TILE else TILE


class Inputs:
    """The memory that holds what a step may change: coefficients, addresses and step counts."""

    def __init__(self, batch: Batch, state_names: Sequence[str]) -> None:
        self.tensor_count = len(batch.params)
        self.columns = [column * self.tensor_count for column in batch.columns(state_names)]
        integers = BUFFER_COUNT + self.tensor_count + len(batch.tensors)
        self._layout = struct.Struct(f"{_COEFFICIENT_COUNT}d{integers}q")
        self.memory = (ctypes.c_char * self._layout.size)()
        self._lengths = [param.nbytes for param in batch.params]
        self._may_share = sum(param.numel() for param in batch.params) > TILE
        self._starts: list[int] = []
        self._overlap = False
        self.threads = 1

    def set(self, batch: Batch, k: Coefficients, buffers: Sequence[int]) -> None:
        """`buffers` are the six addresses of working memory, or zeros."""
        addresses = batch.addresses()
        numbers = k[:_COEFFICIENT_COUNT]
        self._layout.pack_into(self.memory, 0, *numbers, *buffers, *batch.steps, *addresses)
        self.threads = torch.get_num_threads() if self._may_share else 1
        if self.threads > 1 and self._params_overlap(addresses[: self.tensor_count]):
            self.threads = 1  # they then take their steps in turn, as in AdamW

    def _params_overlap(self, starts: list[int]) -> bool:
        if starts != self._starts:
            extents = sorted(zip(starts, self._lengths, strict=True))
            self._overlap = any(at + size > later for (at, size), (later, _) in pairwise(extents))
            self._starts = starts
        return self._overlap


class Job:
    """A table of tasks, a row each, for any kernel that reads such rows."""

    def __init__(self, tasks: Sequence[Sequence[int]], inputs: Inputs | None = None) -> None:
        self._tasks = np.array(tasks, np.int64)
        header = [0, len(tasks), self._tasks.ctypes.data]
        if inputs:  # its addresses follow its step counts
            header.append(ctypes.addressof(inputs.memory))
            header += [BUFFER_COUNT + inputs.tensor_count + start for start in inputs.columns]
        self._header = (ctypes.c_int64 * max(len(header), _COLUMNS))(*header)
        self._address = ctypes.addressof(self._header)

    def run(self, kernel: Any, thread_count: int) -> None:
        self._header[_NEXT_TASK] = 0
        threads.run(kernel, self._address, thread_count)


class Task:
    """Within a kernel: the task that this thread has claimed, and the step's `Inputs`."""

    def __init__(self, header: ir.Array, index: ir.Value) -> None:
        self.index = index
        self._header = header
        self._numbers = ir.Array(header[_INPUTS], ir.DOUBLE)
        self._integers = ir.Array(header[_INPUTS], ir.LONG).after(_COEFFICIENT_COUNT)

    def read(self, fields: type[tuple[Any, ...]]) -> Any:
        return ir.Array(self._header[_TASKS], ir.LONG).record(fields, self.index)

    def coefficients(self) -> Any:
        """A `Coefficients` of float64 values."""
        numbers: list[Any] = [self._numbers[index] for index in range(_COEFFICIENT_COUNT)]
        return Coefficients(*numbers)

    def buffer(self, index: int, kind: Any) -> ir.Array:
        return ir.Array(self._integers[index], kind)

    def steps(self, tensor: ir.Value) -> ir.Value:
        return self._integers[tensor + BUFFER_COUNT]

    def address(self, column: int, tensor: ir.Value) -> ir.Value:
        """The columns are x, g, and then the named state."""
        return self._integers[self._header[_COLUMNS + column] + tensor]


@cache
def kernel(write_task: Callable[..., None], *variant: Any) -> Any:
    """The C function that does `write_task(task, *variant)` for each task of a job."""

    def write(address: ir.Value) -> None:
        header = ir.Array(address, ir.LONG)

        def claim() -> ir.Value:
            counter = header.pointer(_NEXT_TASK)
            return ir.Value(ir.BUILDER.get().atomic_rmw("add", counter, ir.LONG(1), "monotonic"))

        for index in ir.repeat(claim, header[_TASK_COUNT]):
            write_task(Task(header, index), *variant)

    parts = (f"{x.__module__}.{x.__name__}" if callable(x) else x for x in (write_task, *variant))
    return c_function(write, repr(list(parts)))
