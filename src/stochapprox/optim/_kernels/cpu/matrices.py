"""`MatrixPasses` on the CPU: each pass is a call or two, however many matrices there are."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.cpu import jobs, operands
from stochapprox.optim._kernels.cpu import matrix_kernels as kernels
from stochapprox.optim._kernels.matrices import MatrixPasses, Workspace
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Coefficients

_MIN_TILE_ROWS = 64  # so that the tiles' column sums are far smaller than the matrix
_CACHE_LINE = 16  # in numbers. Threads must not write their column sums to the same one


class CPUPasses(MatrixPasses):
    def __init__(self, batch: Batch, space: Workspace, scratch: Scratch) -> None:
        tiles, matrices = [], []
        sums_at = 0
        for index, matrix in enumerate(space.matrices):
            rows, columns = matrix.rows, matrix.columns
            height = max(jobs.tile_length(rows * columns) // columns, _MIN_TILE_ROWS)
            starts = range(0, rows, height)
            matrices.append(kernels.RowTile(index, 0, rows, sums_at, len(starts)))
            for first in starts:
                tiles.append(kernels.RowTile(index, first, min(first + height, rows), sums_at))
                sums_at += columns
            sums_at += -sums_at % _CACHE_LINE
        column_sums = scratch.vector("sums", sums_at, space.squares.dtype, space.squares.device)
        self._vectors = space.squares, space.scales, space.bounds, space.directions, column_sums
        self._table = np.array(space.matrices, np.int64)
        self._table_address = self._table.ctypes.data
        self._inputs = jobs.Inputs(batch, (*operands.STATE_NAMES, *space.moment_names))
        self._tiles, self._matrices = (jobs.Job(each, self._inputs) for each in (tiles, matrices))
        dtypes = operands.Dtypes.of(batch)
        variant = kernels.MatrixVariant(dtypes, space.directions.dtype, space.corrects_bias)
        # For the passes that read only vectors, one kernel serves all that share an arithmetic.
        number = space.squares.dtype
        of_vectors = variant._replace(
            dtypes=operands.Dtypes(number, number, None), directions=number
        )

        @cache
        def kernel(write_pass: Callable[[Any], None], by_tile: bool, adjusts: bool) -> Any:
            return jobs.kernel(
                kernels.write, write_pass, variant if by_tile else of_vectors, adjusts
            )

        self._kernel = kernel
        self._adjusts = False

    def begin(self, batch: Batch, k: Coefficients) -> None:
        self._inputs.set(batch, k, [self._table_address, *map(Tensor.data_ptr, self._vectors)])
        self._adjusts = k.adjusts_gradient

    def end(self) -> None:
        pass

    def measure(self) -> None:
        self._by_tile(kernels.measure)
        self._by_matrix(kernels.add_tiles)

    def advance(self, takes_roots: bool = False) -> None:
        self._by_matrix(kernels.advance_with_roots if takes_roots else kernels.advance)

    def advance_outputs(self) -> None:
        self._by_matrix(kernels.advance_outputs)

    def step_drop_in(self) -> None:
        self._by_tile(kernels.step_drop_in)
        self._by_matrix(kernels.add_tiles)

    def step_scaled(self) -> None:
        self._by_tile(kernels.step_scaled)

    def scale_momentum(self) -> None:
        self._by_tile(kernels.scale_momentum)

    def measure_directions(self) -> None:
        self._by_tile(kernels.measure_directions)
        self._by_matrix(kernels.add_tiles)

    def move(self) -> None:
        self._by_tile(kernels.move)

    def _by_tile(self, write_pass: Callable[[Any], None]) -> None:
        self._tiles.run(self._kernel(write_pass, True, self._adjusts), self._inputs.threads)

    def _by_matrix(self, write_pass: Callable[[Any], None]) -> None:
        self._matrices.run(self._kernel(write_pass, False, False), 1)
