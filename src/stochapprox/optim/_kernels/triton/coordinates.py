"""The coordinate-wise modes on the GPU: one launch for every tile, and one for every tensor."""

import numpy as np
import torch

from stochapprox._modes import SECOND_MOMENT, Mode
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.spec import SIGNAL, Coefficients
from stochapprox.optim._kernels.triton import coordinate_programs as programs
from stochapprox.optim._kernels.triton import launching
from stochapprox.optim._kernels.triton.launching import Launcher


class CoordinateLaunches:
    def __init__(
        self, batch: Batch, mode: Mode, block_lengths: list[int], offsets: list[int]
    ) -> None:
        device = batch.params[0].device
        sizes = [param.numel() for param in batch.params]
        tiles = launching.tile_counts(sizes, programs.TILE)
        constants = sizes, offsets, np.cumsum(tiles) - tiles
        self._table = launching.AddressTable((SECOND_MOMENT, SIGNAL), constants)
        self._owners = launching.owners_of(tiles, device)
        self._sums = torch.empty(max(2 * len(self._owners), 1), dtype=torch.float32, device=device)
        variant = launching.storage_types(batch) | {
            "V_TYPE": launching.storage_type(batch.dtype_of(SECOND_MOMENT)),
            "CODE": int(mode.code),
            "SIGNAL_FRACTION": SIGNAL in batch.state,
            "CORRECTS_BIAS": mode.corrects_bias,
        }
        self._step = Launcher(
            programs.step_tiles, len(self._owners), device, programs.WARPS, **variant
        )
        self._finish = Launcher(programs.finish_tensors, len(sizes), device, **variant)

    def __call__(self, batch: Batch, k: Coefficients) -> None:
        table, scalars = self._table.of(batch), launching.scalars(k, self._sums)
        self._step(table, self._owners, self._sums, *scalars)
        self._finish(table, self._sums, scalars.given, scalars.found_inf)
