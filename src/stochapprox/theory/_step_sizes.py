"""Step sizes in any of the forms that `stochapprox.solve` takes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, finite_array, whole_number
from stochapprox._limits import check_limit

StepSizes = float | Callable[[int], float] | ArrayLike
_MAX_STEPS = 100_000_000  # whose sizes take 800 MB


def read_step_sizes(step_sizes: StepSizes, steps: int | None) -> Array:
    """One size for each step, shape (steps,)."""
    if steps is not None:
        steps = whole_number("steps", steps)
    elif callable(step_sizes) or np.ndim(step_sizes) == 0:
        raise ValueError("a number or a schedule as step_sizes needs steps=")

    count = max(steps or 0, np.size(step_sizes))  # type: ignore[arg-type]
    check_limit("the number of steps", count, _MAX_STEPS, "their sizes are held in memory")
    if callable(step_sizes):
        step_sizes = np.fromiter(map(step_sizes, range(1, count + 1)), float)
    sizes = finite_array("step_sizes", step_sizes)
    if steps is not None and sizes.ndim == 0:
        sizes = np.full(steps, sizes)
    if sizes.ndim > 1 or (sizes < 0).any() or not sizes.any():
        raise ValueError("step_sizes must be one number for each step: none negative, not all zero")
    if steps not in (None, len(sizes)):
        raise ValueError(f"step_sizes lists {len(sizes)} sizes, for {steps} steps")
    return sizes
