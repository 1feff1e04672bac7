"""`MatrixPasses` on the GPU: each pass is a launch or two, however many matrices there are."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.matrices import MatrixPasses, Workspace
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._kernels.triton import launching, moment_programs
from stochapprox.optim._kernels.triton import tile_programs as tiles
from stochapprox.optim._kernels.triton.coordinate_programs import finish_tensors
from stochapprox.optim._kernels.triton.launching import Launcher


class TritonPasses(MatrixPasses):
    def __init__(self, batch: Batch, space: Workspace, scratch: Scratch) -> None:
        device = batch.params[0].device
        rows = np.array([matrix.rows for matrix in space.matrices], np.int64)
        columns = np.array([matrix.columns for matrix in space.matrices], np.int64)
        down = launching.tile_counts(rows, tiles.TILE_ROWS)
        across = launching.tile_counts(columns, tiles.TILE_COLUMNS)
        counts, lengths = down * across, across * rows + down * columns
        starts = np.cumsum(counts) - counts, np.cumsum(lengths) - lengths
        records = [(*matrix, *own) for matrix, *own in zip(space.matrices, *starts, strict=True)]
        self._space = space
        self._records = launching.uploaded(np.array(records, np.int64), device)
        self._owners = launching.owners_of(counts, device)
        self._sums = scratch.vector("sums", int(lengths.sum()), torch.float32, device)
        self._unused = torch.empty(1, dtype=torch.float32, device=device)
        self._addresses = launching.AddressTable(space.moment_names)
        self._directions = launching.as_stored(space.directions)

        by_tile = partial(Launcher, count=len(self._owners), device=device)
        self._passes = {
            code.value: by_tile(
                tiles.pass_over_tiles,
                warps=tiles.DROP_IN_WARPS if code is tiles.DROP_IN else tiles.WARPS,
                PASS=code.value,
                **launching.storage_types(batch),
            )
            for code in tiles.PASSES
        }
        self._add = by_tile(tiles.add_tiles)
        by_matrix = partial(
            Launcher, count=len(records), device=device, warps=moment_programs.WARPS
        )
        self._advance = [
            by_matrix(moment_programs.advance, CORRECTS_BIAS=space.corrects_bias, TAKES_ROOTS=roots)
            for roots in (False, True)
        ]
        self._advance_outputs = by_matrix(moment_programs.advance_outputs)
        self._mean_columns = by_matrix(moment_programs.mean_columns)
        self._finish = Launcher(finish_tensors, len(batch.params), device, SIGNAL_FRACTION=False)

    def begin(self, batch: Batch, k: Coefficients) -> None:
        self._table = self._addresses.of(batch)
        self._scalars = launching.scalars(k, self._unused)
        self._gain = k.gain

    def end(self) -> None:
        self._finish(self._table, self._unused, self._scalars.given, self._scalars.found_inf)

    def measure(self) -> None:
        self._by_tile(tiles.MEASURE)
        self._add_tiles()

    def advance(self, takes_roots: bool = False) -> None:
        space, k = self._space, self._scalars
        vectors = space.squares, space.scales, space.bounds
        numbers = k.given, k.found_inf, k.moment_old, k.moment_new, k.log_beta2, k.eps
        self._advance[takes_roots](self._table, self._records, *vectors, *numbers)

    def advance_outputs(self) -> None:
        space, k = self._space, self._scalars
        numbers = k.moment_old, k.moment_new, k.eps
        self._advance_outputs(self._table, self._records, space.squares, space.scales, *numbers)

    def step_drop_in(self) -> None:
        self._mean_columns(self._table, self._records, self._space.bounds)  # which are idle here
        self._by_tile(tiles.DROP_IN)
        self._add_tiles()

    def step_scaled(self) -> None:
        self._by_tile(tiles.STEP_SCALED)

    def scale_momentum(self) -> None:
        self._by_tile(tiles.SCALE_MOMENTUM, self._directions)

    def measure_directions(self) -> None:
        self._by_tile(tiles.MEASURE_DIRECTIONS, self._directions)
        self._add_tiles()

    def move(self) -> None:
        self._by_tile(tiles.MOVE, self._directions)

    def _by_tile(self, code: Any, directions: Tensor | None = None) -> None:
        tables = self._table, self._records, self._owners
        vectors = self._sums, self._space.scales, self._space.bounds, directions
        self._passes[code.value](*tables, *vectors, self._gain, *self._scalars)

    def _add_tiles(self) -> None:
        self._add(self._records, self._owners, self._sums, self._space.squares)
