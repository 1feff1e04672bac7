"""Where the rows are: in memory, on disk, or on a Dask cluster. Work goes to them in pieces."""

import copy
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from stochapprox._arguments import Array, finite_array
from stochapprox._solver.finite_sums import Indices

_NUMBERS_AT_A_TIME = 1 << 18  # 2 MB of float64 in a piece's rows, or in its responsibilities
_MIN_PIECE_LIMIT = 4096  # rows that a piece may have however wide, to repay its fixed costs
_MIN_PIECE = 1000  # rows that are worth a thread,
_NUMBERS_FOR_A_THREAD = 400_000  # if rows × components × (columns + overhead) comes to this
_ROW_OVERHEAD = 6
_MAX_THREAD_PIECES = 16  # beyond these, rows are cut further only to limit a piece's memory
_MIN_DASK_ROWS = 2000  # of a batch in each block: fewer are not worth a task
Work = Callable[..., Any]  # (rows, weights, *arguments)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def is_dask(data: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(data, sys.modules["dask.array"].Array)


def _clean(rows: Any) -> Array:
    if type(rows) is np.ndarray and rows.dtype == float and rows.flags.carray:
        return rows
    filled = np.ma.filled(np.asanyarray(rows, float), np.nan)
    # Writable, or Numba would compile everything again for read-only arrays.
    return np.require(np.asarray(filled), requirements=["C", "W"])


def _apply(work: Work, rows: Any, weights: Any, indices: Indices | None, arguments: Any) -> Any:
    if indices is not None:
        # `take` is faster, but would first copy the whole of an array that is not contiguous.
        rows = rows.take(indices, axis=0) if rows.flags.c_contiguous else rows[indices]
        weights = None  # the indices were drawn in proportion to them
    weights = np.ones(len(rows)) if weights is None else _clean(weights)
    return work(_clean(rows), weights, *arguments)


class Source(ABC):
    """`count` weighted rows, each of `features` numbers."""

    least_batch = 1

    def __init__(self, data: Any, weights: Any) -> None:
        self.data = data
        self.count, self.features = data.shape
        self.weights = None if weights is None else _read_weights(weights, self.count)
        self.total_weight = float(self.count if self.weights is None else self.weights.sum())
        # A weight counts its row that often, but weights below 1 do not make the rows any fewer.
        rows = self.count if self.weights is None else np.count_nonzero(self.weights)
        self.observations = max(self.total_weight, float(rows))

    @cached_property
    def _cumulative(self) -> Array:
        assert self.weights is not None
        return np.cumsum(self.weights)

    def draw(self, rng: Generator, size: int) -> Indices:
        """Sorted indices, drawn in proportion to the weights. A batch then needs none."""
        if self.weights is None:
            return np.sort(rng.integers(self.count, size=size))
        points = np.sort(rng.random(size)) * self._cumulative[-1]
        return np.searchsorted(self._cumulative, points, side="right").astype(np.int64)

    @contextmanager
    def threads(self) -> Iterator[None]:
        yield

    @abstractmethod
    def map(self, work: Work, indices: Indices | None, *arguments: Any) -> Iterable[Any]:
        """The work's result on each piece of those rows, or of all."""

    def deferred_map(self, work: Work, indices: Indices | None, *arguments: Any) -> list[Any]:
        """As `map`, but results stay where the rows are, for `defer` to use."""
        return list(self.map(work, indices, *arguments))

    def defer(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the function where the rows are. Its arguments may be deferred results."""
        return function(*arguments)

    def result(self, deferred: Any) -> Any:
        return deferred

    @abstractmethod
    def each_row(self, work: Callable[[Array], NDArray[Any]]) -> Any:
        """The results of `work(rows)`, joined along their first axis."""


class LocalSource(Source):
    def __init__(self, data: Any, weights: Any, components: int) -> None:
        super().__init__(data, weights)
        width = max(self.features, components)
        self.longest_piece = max(_NUMBERS_AT_A_TIME // width, _MIN_PIECE_LIMIT)
        numbers = components * (self.features + _ROW_OVERHEAD)
        self.shortest_piece = max(_NUMBERS_FOR_A_THREAD // numbers, _MIN_PIECE)
        self._map: Callable[..., Iterable[Any]] = map

    def _pieces(self, count: int) -> list[slice]:
        """They do not depend on the threads, and so neither does any result."""
        worthwhile = min(count // self.shortest_piece, _MAX_THREAD_PIECES)
        pieces = 1 << (worthwhile // 2).bit_length()  # rounded down to a power of two, at least 1
        length = min(math.ceil(count / pieces), self.longest_piece)
        return [slice(first, first + length) for first in range(0, count, length)]

    @contextmanager
    def threads(self) -> Iterator[None]:
        """Share the pieces among as many threads as BLAS may use. Its own gain little here."""
        if self.count < 2 * self.shortest_piece:
            yield
            return
        blas = _libraries().select(user_api="blas")
        count = min((library["num_threads"] for library in blas.info()), default=1)
        if count == 1:
            yield
            return
        with blas.limit(limits=1), ThreadPoolExecutor(count) as pool:
            self._map = pool.map
            try:
                yield
            finally:
                self._map = map
                pool.shutdown(cancel_futures=True)

    def map(self, work: Work, indices: Indices | None, *arguments: Any) -> Iterable[Any]:
        if indices is None and self.count < min(2 * self.shortest_piece, self.longest_piece):
            return [_apply(work, self.data, self.weights, None, arguments)]

        def on_piece(piece: slice) -> Any:
            if indices is not None:
                return _apply(work, self.data, None, indices[piece], arguments)
            weights = None if self.weights is None else self.weights[piece]
            return _apply(work, self.data[piece], weights, None, arguments)

        return self._map(on_piece, self._pieces(self.count if indices is None else len(indices)))

    def each_row(self, work: Callable[[Array], NDArray[Any]]) -> Any:
        template = work(np.empty((0, self.features)))
        result = np.empty((self.count, *template.shape[1:]), template.dtype)
        for piece in self._pieces(self.count):
            result[piece] = work(_clean(self.data[piece]))
        return result


class DaskSource(Source):
    def __init__(self, data: Any, weights: Any) -> None:
        if data.ndim != 2 or data.dtype.kind not in "biuf":
            raise ValueError(f"X must be real numbers in 2 dimensions, not {data!r}")
        if np.isnan(data.shape).any():
            data = data.copy().compute_chunk_sizes()
        super().__init__(data.rechunk({1: -1}), weights)
        if not self.data.size:
            raise ValueError(f"X is empty: its shape is {data.shape}")
        self.edges = np.cumsum([0, *self.data.chunks[0]])
        self.least_batch = _MIN_DASK_ROWS * self.data.numblocks[0]

    @cached_property
    def _blocks(self) -> list[tuple[Any, Any]]:
        """Each block's delayed rows and weights."""
        import dask.array

        arrays = [self.data]
        if self.weights is not None:
            arrays.append(dask.array.from_array(self.weights, chunks=self.data.chunks[:1]))
        if hasattr(dask.base.get_scheduler(collections=arrays), "__self__"):  # a cluster's client
            arrays = list(dask.persist(*arrays))  # or each pass would load, or send, them again
        self._kept = arrays  # the cluster frees what no array refers to
        blocks = [array.to_delayed(optimize_graph=False).ravel() for array in arrays]
        weights = blocks[1] if self.weights is not None else [None] * len(blocks[0])
        return list(zip(blocks[0], weights, strict=True))

    def map(self, work: Work, indices: Indices | None, *arguments: Any) -> Iterable[Any]:
        import dask

        results: Iterable[Any] = dask.compute(*self.deferred_map(work, indices, *arguments))
        return results

    def deferred_map(self, work: Work, indices: Indices | None, *arguments: Any) -> list[Any]:
        import dask

        shared = dask.delayed(_OpaqueWork(work, arguments), traverse=False)
        tasks = []
        for (rows, weights), (first, end) in zip(self._blocks, pairwise(self.edges), strict=True):
            if indices is None:
                within_block = None
                count = end - first
            else:
                low, high = np.searchsorted(indices, [first, end])
                within_block = indices[low:high] - first
                count = high - low
            if count:
                tasks.append(dask.delayed(_OpaqueWork.apply)(shared, rows, weights, within_block))
        return tasks

    def defer(self, function: Callable[..., Any], *arguments: Any) -> Any:
        import dask

        return dask.delayed(_on_copies)(function, *arguments)

    def result(self, deferred: Any) -> Any:
        return copy.deepcopy(deferred.compute())  # as in `_on_copies`

    def each_row(self, work: Callable[[Array], NDArray[Any]]) -> Any:
        template = work(np.empty((0, self.features)))
        return self.data.map_blocks(
            lambda rows: work(_clean(rows)),
            chunks=(self.data.chunks[0], *template.shape[1:]),
            drop_axis=[] if template.ndim == 2 else 1,
            meta=template,
        )


def _on_copies(function: Callable[..., Any], *arguments: Any) -> Any:
    """Arrays arrive read-only from the network, and Numba would compile again for those."""
    return function(*copy.deepcopy(arguments))


class _OpaqueWork:
    """Dask would take the arguments' tuples apart, looking for tasks."""

    def __init__(self, work: Work, arguments: tuple[Any, ...]) -> None:
        self.work = work
        self.arguments = arguments

    def apply(self, rows: Any, weights: Any, indices: Indices | None) -> Any:
        return _apply(self.work, rows, weights, indices, copy.deepcopy(self.arguments))


def _read_weights(value: Any, count: int) -> Array:
    weights = finite_array("sample_weight", value)
    if not weights.ndim:
        weights = np.full(count, weights)
    if weights.shape != (count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, and X has {count} rows")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must not be negative, and its weights not all zero")
    return weights
