"""`MatrixPasses` on the GPU: each pass is a launch or two, however many matrices there are."""

from typing import Any

import numpy as np
import torch

from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.matrices import MatrixPasses, Workspace
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._kernels.triton import launching, moment_programs
from stochapprox.optim._kernels.triton import tile_programs as tiles
from stochapprox.optim._kernels.triton.coordinate_programs import finish_tensors

_ADVANCE_SCALARS = "given", "found_inf", "moment_old", "moment_new", "log_beta2", "eps"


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
        is_bfloat16 = space.directions.dtype == torch.bfloat16
        self._directions = space.directions.view(torch.uint16) if is_bfloat16 else space.directions
        self._types = launching.storage_types(batch)

    def begin(self, batch: Batch, k: Coefficients) -> None:
        self._table = self._addresses.of(batch)
        self._scalars = launching.scalars(k, self._unused)
        self._gain = k.gain

    def end(self) -> None:
        skipping = self._scalars["given"], self._scalars["found_inf"]
        self._launch(finish_tensors, len(self._table), self._unused, *skipping, False)

    def measure(self) -> None:
        self._by_tile(tiles.MEASURE)
        self._add_tiles()

    def advance(self, takes_roots: bool = False) -> None:
        space = self._space
        self._by_matrix(
            moment_programs.advance,
            space.squares,
            space.scales,
            space.bounds,
            **{name: self._scalars[name] for name in _ADVANCE_SCALARS},
            CORRECTS_BIAS=space.corrects_bias,
            TAKES_ROOTS=takes_roots,
        )

    def advance_outputs(self) -> None:
        numbers = (self._scalars[name] for name in ("moment_old", "moment_new", "eps"))
        space = self._space
        self._by_matrix(moment_programs.advance_outputs, space.squares, space.scales, *numbers)

    def step_drop_in(self) -> None:
        self._by_matrix(moment_programs.mean_columns, self._space.bounds)  # which are idle here
        self._by_tile(tiles.DROP_IN)
        self._add_tiles()

    def step_scaled(self) -> None:
        self._by_tile(tiles.STEP_SCALED)

    def scale_momentum(self) -> None:
        self._by_tile(tiles.SCALE_MOMENTUM)

    def measure_directions(self) -> None:
        self._by_tile(tiles.MEASURE_DIRECTIONS)
        self._add_tiles()

    def move(self) -> None:
        self._by_tile(tiles.MOVE)

    def _by_tile(self, code: Any) -> None:
        self._launch(
            tiles.pass_over_tiles,
            len(self._owners),
            self._records,
            self._owners,
            self._sums,
            self._space.scales,
            self._space.bounds,
            self._directions if code in tiles.WITH_DIRECTIONS else None,
            self._gain,
            **self._scalars,
            **self._types,
            PASS=code.value,
            num_warps=tiles.DROP_IN_WARPS if code is tiles.DROP_IN else tiles.WARPS,
        )

    def _add_tiles(self) -> None:
        with torch.cuda.device_of(self._unused):
            if count := len(self._owners):
                tiles.add_tiles[(count,)](
                    self._records, self._owners, self._sums, self._space.squares
                )

    def _by_matrix(self, program: Any, *arguments: Any, **named: Any) -> None:
        count, warps = len(self._records), moment_programs.WARPS
        self._launch(program, count, self._records, *arguments, **named, num_warps=warps)

    def _launch(self, program: Any, count: int, *arguments: Any, **named: Any) -> None:
        if count:
            with torch.cuda.device_of(self._unused):
                program[(count,)](self._table, *arguments, **named)
