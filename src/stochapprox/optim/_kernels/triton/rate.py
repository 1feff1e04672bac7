"""The automatic rate on the GPU: a launch for each batch of parameters, and four for the step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._kernels.triton import launching
from stochapprox.optim._kernels.triton import rate_programs as programs
from stochapprox.optim._kernels.triton.launching import Launcher

_TILE = programs.TILE.value
_FLOAT_BYTES = torch.float32.itemsize


class BatchLook:
    """It notes the coordinates at these row-major `positions`, of tensors with any strides."""

    def __init__(
        self, params: list[Tensor], grads: list[Tensor], positions: list[NDArray[np.int64]]
    ) -> None:
        self._device = device = params[0].device
        sizes = np.array([len(own) for own in positions], np.int64)
        tiles = launching.tile_counts(sizes, programs.TILE)
        count = int(tiles.sum())
        self.tensor_count = len(params)
        self.owners = np.arange(len(params)).repeat(tiles)  # of each tile
        self.firsts = _TILE * (np.arange(count) - (np.cumsum(tiles) - tiles)[self.owners])
        length = programs.NOTE_LENGTH.value
        self._notes = torch.empty(count * length, dtype=torch.float32, device=device)
        notes = self._notes.data_ptr() + _FLOAT_BYTES * length * np.arange(count)
        self.columns = [notes, np.minimum(sizes[self.owners] - self.firsts, _TILE)]
        self.columns.append(sizes[self.owners])
        offsets = [
            np.concatenate(list(map(_offsets_by_tile, tensors, positions)))
            for tensors in (params, grads)
        ]
        self._offsets = launching.uploaded(np.stack(offsets, axis=1), device)
        self._addresses: list[int] = []
        x_type, g_type = (launching.storage_type(each[0].dtype) for each in (params, grads))
        self._launch = Launcher(programs.look, count, device, X_TYPE=x_type, G_TYPE=g_type)

    def __call__(
        self, params: list[Tensor], grads: list[Tensor], k: Coefficients, now: Tensor
    ) -> None:
        addresses = [*map(Tensor.data_ptr, params), *map(Tensor.data_ptr, grads)]
        if addresses != self._addresses:
            by_tensor = np.reshape([*map(Tensor.numel, params), *addresses], (3, -1))
            self._table = _table([*self.columns, *by_tensor[:, self.owners]], self._device)
            self._addresses = addresses
        lr = launching.as_float32(k.lr, self._device)
        self._launch(self._table, now, self._offsets, lr, k.sign, k.gain)


class RateLaunches:
    """An `estimate` is t, the t of the latest look, u and d, each as a tensor on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.now = torch.empty(programs.NOW_LENGTH.value, dtype=torch.float32, device=device)
        self.rate, self.decay = self.now[programs.RATE.value], self.now[programs.DECAY.value]
        self._begin = Launcher(programs.begin_step, 1, device)
        self._end = Launcher(programs.end_step, 1, device)
        self._planned_for: object = None

    def begin(self, estimate: Sequence[Tensor], width: float) -> None:
        """Set `rate` and `decay`."""
        self._begin(self.now, *estimate, width)

    def end(self, estimate: Sequence[Tensor], looks: list[BatchLook], addresses: list[int]) -> None:
        """Advance the estimate, and the samples at these addresses: one for each tensor seen."""
        if (looks, addresses) != self._planned_for:
            self._plan(looks, addresses)
        table, tiles = self._table, len(self._table)
        self._add(table, self.now, tiles, estimate[-1])
        self._end(table, self.now, tiles, *estimate)
        self._rescale(table, self.now)

    def _plan(self, looks: list[BatchLook], addresses: list[int]) -> None:
        by_look = np.split(
            addresses, np.cumsum([look.tensor_count for look in looks[:-1]], dtype=int)
        )
        blocks = [
            [*look.columns, own[look.owners] + _FLOAT_BYTES * look.firsts]
            for look, own in zip(looks, by_look, strict=True)
        ]
        self._table = _table(np.concatenate(blocks, axis=1), self.device)
        self._add = Launcher(programs.add_look, len(self._table), self.device)
        self._rescale = Launcher(programs.rescale_samples, len(self._table), self.device)
        self._planned_for = looks, addresses


def _offsets_by_tile(tensor: Tensor, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where those coordinates lie in its memory."""
    offsets = np.zeros(-(-len(positions) // _TILE) * _TILE, np.int64)
    for length, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        positions, index = np.divmod(positions, max(length, 1))
        offsets[: len(index)] += stride * index
    return offsets.reshape(-1, _TILE)


def _table(columns: Any, device: torch.device) -> Tensor:
    rows = np.zeros((len(columns[0]), programs.ROW_LENGTH.value), np.int64)
    rows[:, : len(columns)] = np.transpose(columns)
    return launching.uploaded(rows, device)
