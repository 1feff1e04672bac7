"""The fused CPU step: hands the compiled loops a table of addresses, read afresh each call."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM, SECOND_MOMENT
from stochapprox.optim._kernels import addressed, cpu_rank_one, cpu_worker, threads
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.cpu_arithmetic import Coefficients
from stochapprox.optim._kernels.spec import StepSpec
from stochapprox.optim._kernels.storage import format_of, negligible, working_dtype

# The elements that a thread claims at a time: few enough to share out, many enough to stream.
_TILE = 1 << 15
_LONG_TILE = 1 << 18  # for a tensor that has at least four
_MIN_TILE_ROWS = 64  # for a factored v, so that the tiles' column sums take little memory


def step(batch: Batch, spec: StepSpec) -> None:
    """Update the parameters and state in place."""
    addressed.step(batch, spec, _CPUJob)


class _CPUJob:
    """The memory that the threads read. What follows from shapes and strides is filled in once."""

    def __init__(self, batch: Batch, block_lengths: list[int], spec: StepSpec) -> None:
        # State that the mode lacks is never read, so any type will do for it.
        state = [batch.state.get(name, batch.params) for name in (MOMENTUM, SECOND_MOMENT)]
        formats = [format_of(tensors[0].dtype) for tensors in (batch.params, batch.grads, *state)]
        x, g, m, v = (each.numba_type for each in formats)
        if spec.rank_one:
            self.worker_for = partial(cpu_rank_one.worker, x, g, m)
        else:
            code = int(spec.mode.code)
            options = max(block_lengths, default=1) > 1, spec.signal_fraction
            self.worker_for = partial(cpu_worker.worker, code, x, g, m, v, *options)
        self.reads_steps = spec.corrects_bias or any(each.rounded for each in formats)
        self.itemsize = batch.params[0].itemsize
        self.dtype = working_dtype(batch.params[0].dtype)

        self.table = _table(batch, block_lengths, _MIN_TILE_ROWS if spec.rank_one else 1)
        self.sizes = self.table[cpu_worker.SIZE]
        self.coefficients: np.ndarray = np.zeros(
            len(Coefficients._fields), format_of(self.dtype).numba_type
        )
        self.job = np.zeros(cpu_worker.JOB_LENGTH, np.int64)
        self.job[cpu_worker.TENSORS] = len(batch.params)
        self.job[cpu_worker.TABLE] = self.table.ctypes.data
        self.job[cpu_worker.COEFFICIENTS] = self.coefficients.ctypes.data
        if spec.signal_fraction:
            self.tile_sums = np.zeros((self.table[cpu_worker.TILES_END, -1], 2))
            self.job[cpu_worker.TILE_SUMS] = self.tile_sums.ctypes.data
        if spec.rank_one:
            self._reserve_column_sums()
        self.job_address = self.job.ctypes.data
        self.addresses: list[list[int]] = [[] for _ in batch.columns]
        self.parallel = False

    def run(self, batch: Batch, spec: StepSpec) -> None:
        for row, tensors in enumerate(batch.columns):
            addresses = list(map(Tensor.data_ptr, tensors))
            if addresses != self.addresses[row]:
                self._point(row, addresses)
        if self.reads_steps:
            self.table[cpu_worker.STEP] = batch.steps
        self.coefficients[:] = coefficients(spec, self.dtype)
        self.job[cpu_worker.NEXT_TILE] = self.job[cpu_worker.TILES_DONE] = 0
        count = torch.get_num_threads() if self.parallel else 1
        worker = self.worker_for(spec.maximize or spec.coupled_decay != 0)
        threads.run(worker, self.job_address, count)

    def _reserve_column_sums(self) -> None:
        tiles = np.diff(self.table[cpu_worker.TILES_END], prepend=0)
        lengths = tiles * self.table[cpu_worker.BLOCK_LENGTH]
        self.table[cpu_worker.SUMS_START] = np.cumsum(lengths) - lengths
        # PyTorch aligns memory to cache lines, and NumPy does not.
        self.tile_sums = torch.empty(lengths.sum(), dtype=self.dtype, device="cpu").numpy()
        self.job[cpu_worker.TILE_SUMS] = self.tile_sums.ctypes.data

    def _point(self, row: int, addresses: list[int]) -> None:
        if 0 in addresses and self.sizes[np.equal(addresses, 0)].any():
            raise RuntimeError(addressed.FREED_STORAGE)
        self.addresses[row] = []  # an interruption here must not leave the two out of step
        self.table[row] = addresses
        if row == cpu_worker.PARAM:
            self.parallel = self.sizes.sum() > _TILE and not self._params_overlap()
        self.addresses[row] = addresses

    def _params_overlap(self) -> bool:
        """Whether two parameters share memory; they then take their steps in turn, as in AdamW."""
        starts = self.table[cpu_worker.PARAM]
        ends = starts + self.sizes * self.itemsize
        order = np.argsort(starts)
        return bool((ends[order[:-1]] > starts[order[1:]]).any())


def _table(batch: Batch, block_lengths: list[int], min_blocks: int) -> np.ndarray:
    """All but the addresses and step counts. A tile holds at least `min_blocks` whole blocks."""
    sizes = np.array([param.numel() for param in batch.params])
    blocks = np.array(block_lengths or 1)
    wanted = np.where(sizes >= 4 * _LONG_TILE, _LONG_TILE, _TILE)
    tile_lengths = np.maximum(wanted // blocks, min_blocks) * blocks
    table = np.zeros((cpu_worker.TABLE_ROWS, len(sizes)), np.int64)
    table[cpu_worker.SIZE] = sizes
    table[cpu_worker.OFFSET] = batch.offsets or 0
    table[cpu_worker.BLOCK_LENGTH] = blocks
    table[cpu_worker.TILE_LENGTH] = tile_lengths
    table[cpu_worker.TILES_END] = np.cumsum(np.ceil(sizes / tile_lengths))
    return table


def coefficients(spec: StepSpec, dtype: torch.dtype) -> Coefficients:
    weights = spec.moment_weights
    lr = float(spec.lr)
    return Coefficients(
        lr=lr,
        shrink=1 - lr * spec.decoupled_decay,
        sign=-1.0 if spec.maximize else 1.0,
        coupled_decay=spec.coupled_decay,
        beta=spec.beta,
        one_minus_beta=spec.one_minus_beta,
        moment_old=weights.old,
        moment_new=weights.new,
        eps=spec.eps,
        floor=negligible(dtype),
    )
