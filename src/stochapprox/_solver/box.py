"""Newton's step within bounds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stochapprox._arguments import Array

Flags = NDArray[np.bool_]
_PIVOTS = 8  # changes of the pressed set. Two or three are usual


def times(matrices: Array, vectors: Array) -> Array:
    """Each replicate's matrix times its vector."""
    return (matrices @ vectors[..., None])[..., 0]


def free_inverse(slope: Array, pressed: Flags) -> Array:
    """The inverse of `slope` among the coordinates that are not pressed, and zero elsewhere.

    It is the pseudo-inverse, so that a singular replicate does not stop the others.
    """
    free = ~(pressed[:, :, None] | pressed[:, None, :])
    identity = np.eye(slope.shape[1])
    sizes = abs(np.where(free, slope, 0)).max(axis=2, keepdims=True)
    sizes = np.where(sizes > 0, sizes, 1.0)
    rows = np.where(free & np.isfinite(slope / sizes), slope / sizes, identity)
    return np.where(free, np.linalg.pinv(rows) / sizes.mT, 0)


@dataclass(frozen=True)
class BoxStep:
    """Arrays have a leading axis for the replicates."""

    move: Array
    force: Array  # what is left of the field, where it presses a coordinate to its bound


def newton_in_box(value: Array, slope: Array, lower: Array, upper: Array) -> BoxStep:
    """Where value − slope·move is zero, or points through the bound that the move ends on.

    This is the primal-dual active-set method. `lower` and `upper` limit the move.
    """
    fixed = lower == upper
    at_lower, at_upper = fixed | ((lower >= 0) & (value < 0)), (upper <= 0) & (value > 0)
    for _ in range(_PIVOTS):
        pressed = at_lower | at_upper
        move = np.where(at_lower, lower, np.where(at_upper, upper, 0))
        move = move + times(free_inverse(slope, pressed), value - times(slope, move))
        force = value - times(slope, move)
        outward = np.where(at_lower, np.minimum(force, 0), at_upper * np.maximum(force, 0))
        at_lower = fixed | np.where(at_lower, force < 0, move < lower)
        at_upper = ~fixed & np.where(at_upper, force > 0, move > upper)
        if ((at_lower | at_upper) == pressed).all():
            break
    return BoxStep(np.clip(move, lower, upper), outward)
