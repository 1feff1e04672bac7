"""A loop that moves the bytes of a BCOS-c step and does almost no arithmetic: the speed limit."""

from typing import NamedTuple

import torch

from stochapprox.optim._kernels.cpu import ir, jobs


class _Stretch(NamedTuple):
    x: int
    g: int
    m: int
    start: int
    length: int


def _write(task: jobs.Task) -> None:
    stretch = task.read(_Stretch)
    x, g, m = (ir.Array(address, ir.FLOAT) for address in stretch[:3])
    for span in ir.spans(stretch.start, stretch.length, 16):
        weight, grad, momentum = x[span], g[span], m[span]
        x[span], m[span] = weight + grad, momentum + grad


class BarePass:
    """Reads three flat arrays as large as the model and writes two, on the kernel's threads."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        size = sum(param.nbytes for param in params) // 4  # in float32, whatever the dtype
        self.arrays = [torch.randn(size) for _ in range(3)]
        addresses, tile = [array.data_ptr() for array in self.arrays], jobs.tile_length(size)
        starts = range(0, size, tile)
        self.job = jobs.Job([(*addresses, start, min(tile, size - start)) for start in starts])

    def step(self) -> None:
        self.job.run(jobs.kernel(_write), torch.get_num_threads())
