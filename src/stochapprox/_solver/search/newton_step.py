"""The arithmetic of one automatic step, for Numba. Short flat loops let the compiler vectorise."""

import numpy as np
from numpy.typing import NDArray

from stochapprox._arguments import Array
from stochapprox._solver.search.noise_memory import BLOCK, SQUARES, TOTAL

_JITTER = 1e-5
_SCRAMBLER = 2654435761  # Knuth's multiplicative hash, so that no generator is drawn from


def newton_step(
    x: Array,
    value: Array,
    direction: Array,
    gains: tuple[Array, Array, NDArray[np.int64]],
    rate: float,
    reach: Array,
    shared: bool,
    step: int,
    records: tuple[Array, Array, Array],
) -> tuple[Array, Array]:
    """Return x + rate·G·direction, cut to the reach, and x + G·value.

    `gains` holds each G's diagonal, the matrices, and the rows whose matrix is not diagonal.
    `records` are updated: the sum of the moves' squares, how many were cut, and the largest share
    of one that was taken; the sums of a `NoiseMemory`; and a place for the pair (x, value).
    """
    diagonal, matrices, coupled = gains
    moves, sums, pair = records
    replicates, size = x.shape
    to_root = np.empty_like(x)
    wanted = np.empty_like(x)
    taken = np.empty_like(x)
    start, drawn, limit = x.ravel(), value.ravel(), reach.ravel()
    newton, whole_move, move = to_root.ravel(), wanted.ravel(), taken.ravel()
    along = direction.ravel()

    for i in range(x.size):
        newton[i] = diagonal[i] * drawn[i]
        whole_move[i] = rate * diagonal[i] * along[i]
    for row in coupled:
        for i in range(size):
            of_value = of_direction = 0.0
            for j in range(size):
                of_value += matrices[row, 0, i, j] * value[row, j]
                of_direction += matrices[row, 0, i, j] * direction[row, j]
            to_root[row, i] = of_value
            wanted[row, i] = rate * of_direction

    for i in range(x.size):
        move[i] = min(max(whole_move[i], -limit[i]), limit[i])
    if shared:  # the move keeps its direction
        for row in range(replicates):
            excess = 1.0
            for i in range(size):
                excess = max(excess, abs(wanted[row, i]) / reach[row, i])
            for i in range(size):
                taken[row, i] = wanted[row, i] / excess

    for i in range(x.size):
        pair[0, i] = start[i]
        pair[1, i] = drawn[i]
    for i in range(x.size):
        moves[0, i] += move[i] * move[i]
        moves[1, i] += move[i] != whole_move[i]
        moves[2, i] = max(moves[2, i], move[i] / whole_move[i] if whole_move[i] != 0 else 0.0)
    for i in range(x.size):
        sums[TOTAL, i] += newton[i]
        sums[SQUARES, i] += newton[i] * newton[i]
        sums[BLOCK, i] += newton[i]
    # Where unknowns stand in for each other exactly, no noise moves their difference, and the path
    # could not show that nothing holds it. So each move is made a little longer or shorter.
    for row in range(replicates):
        for i in range(size):
            taken[row, i] *= 1 + _JITTER * ((step * (2 * i + 1) * _SCRAMBLER >> 24 & 255) / 128 - 1)
    for i in range(x.size):
        move[i] += start[i]
        newton[i] += start[i]
    return taken, to_root
