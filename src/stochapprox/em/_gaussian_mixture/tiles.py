"""Blocks of rows, and the E-step's matrix products on them.

A block is stored column by column, so that every inner loop runs over its rows and vectorises.
Matrix products take four columns, a tile, at a time, which is several times faster than BLAS on
such thin and triangular matrices.
"""

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit

BLOCK = 128  # rows: few enough to stay in cache, and enough to repay the start of a loop
TILE = 4  # columns: the 16 numbers of a product of two tiles fit in registers
_CACHE_LINE = 8  # numbers
Four = tuple[float, float, float, float]


@jit
def aligned_zeros(count: int) -> Array:
    """Aligned to a cache line: a vector that straddles two is read at half the speed."""
    buffer = np.zeros(count + _CACHE_LINE)
    first = -np.int64(buffer.ctypes.data // buffer.itemsize) % _CACHE_LINE
    return buffer[first : first + count]


@jit
def transpose(rows: Array, columns: Array) -> None:
    """A short block repeats its last row."""
    last = len(rows) - 1
    for i in range(0, BLOCK, TILE):
        a, b = rows[min(i, last)], rows[min(i + 1, last)]
        c, d = rows[min(i + 2, last)], rows[min(i + 3, last)]
        for j in range(len(columns)):
            out = columns[j, i : i + TILE]
            out[0], out[1], out[2], out[3] = a[j], b[j], c[j], d[j]


@jit
def _row_of_tile(tile: Array, i: int) -> Four:
    """A tile is flat, so that the compiler can see that its columns do not overlap."""
    return tile[i], tile[BLOCK + i], tile[2 * BLOCK + i], tile[3 * BLOCK + i]


@jit
def _four_entries(matrix: Array, a: int, j: int) -> Four:
    return matrix[a, j], matrix[a, j + 1], matrix[a, j + 2], matrix[a, j + 3]


@jit
def dot(u: Four, v: Four) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2] + u[3] * v[3]


@jit
def _plus_multiple(u: Four, factor: float, v: Four) -> Four:
    return u[0] + factor * v[0], u[1] + factor * v[1], u[2] + factor * v[2], u[3] + factor * v[3]


@jit
def add_mahalanobis(tiles: Array, whitener: Array, whitened: Array, log_joint: Array) -> None:
    """Add −‖Wv‖²/2 for each row v of the tiles. `whitened` has room for one tile of Wv."""
    for a in range(0, len(whitener), TILE):
        for i in range(TILE * BLOCK):
            whitened[i] = 0.0
        for j in range(0, a + 1, TILE):
            w0 = _four_entries(whitener, a, j)
            w1 = _four_entries(whitener, a + 1, j)
            w2 = _four_entries(whitener, a + 2, j)
            w3 = _four_entries(whitener, a + 3, j)
            tile = tiles[j // TILE]
            for i in range(BLOCK):
                v = _row_of_tile(tile, i)
                whitened[i] += dot(w0, v)
                whitened[BLOCK + i] += dot(w1, v)
                whitened[2 * BLOCK + i] += dot(w2, v)
                whitened[3 * BLOCK + i] += dot(w3, v)
        for i in range(BLOCK):
            z = _row_of_tile(whitened, i)
            log_joint[i] -= 0.5 * dot(z, z)


@jit
def add_outer_products(tiles: Array, seconds: Array) -> None:
    """Add vvᵀ for each row v of the tiles. Only the lower triangle is complete."""
    for a in range(0, len(seconds), TILE):
        left = tiles[a // TILE]
        for j in range(0, a + 1, TILE):
            right = tiles[j // TILE]
            s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0, 0.0)
            for i in range(BLOCK):
                u = _row_of_tile(left, i)
                v = _row_of_tile(right, i)
                s0 = _plus_multiple(s0, u[0], v)
                s1 = _plus_multiple(s1, u[1], v)
                s2 = _plus_multiple(s2, u[2], v)
                s3 = _plus_multiple(s3, u[3], v)
            for b in range(TILE):
                seconds[a, j + b] += s0[b]
                seconds[a + 1, j + b] += s1[b]
                seconds[a + 2, j + b] += s2[b]
                seconds[a + 3, j + b] += s3[b]
