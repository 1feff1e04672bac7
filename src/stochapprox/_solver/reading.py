"""The arguments that `solve`, `minimize` and `Stepper` share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, finite_array, whole_number
from stochapprox._solver.memory_limit import check_memory
from stochapprox._solver.oracles import Layout


def read_start(x0: ArrayLike, automatic: bool) -> Array:
    """`automatic` tells whether the run finds its own step size, which takes more memory."""
    if isinstance(x0, np.ndarray) and x0.size:  # a view may be far too large to copy
        check_memory(Layout(x0.shape, None), automatic)
    start = finite_array("x0", x0)
    if not start.size:
        raise ValueError("x0 is empty: give a start for each unknown")
    return start


def read_seed(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        allowed = "a whole number of at least 0, a SeedSequence or a Generator"
        raise type(error)(f"seed must be {allowed}, not {seed!r}") from None


def read_trace(trace: int | bool) -> int:
    """Every how many steps an iterate is kept, or 0."""
    return int(trace) if isinstance(trace, bool) else whole_number("trace", trace, 0)


def read_bounds(bounds: Any, start: Array, layout: Layout) -> tuple[Array, Array]:
    _refuse_pairs(bounds, start)
    try:
        lower, upper = bounds
    except (TypeError, ValueError):
        raise ValueError(f"bounds must be a pair (lower, upper), not {bounds!r}") from None
    lower = layout.each_coordinate("the lower bound", _with_infinity(lower, -np.inf))
    upper = layout.each_coordinate("the upper bound", _with_infinity(upper, np.inf))
    if not (lower <= upper).all() or (lower == np.inf).any() or (upper == -np.inf).any():
        raise ValueError(f"bounds is (lower, upper), and {lower} to {upper} allows no point")
    return lower, upper


def _with_infinity(side: Any, infinity: float) -> Any:
    """None stands for no bound, on a whole side or for one unknown."""
    if isinstance(side, list | tuple):
        return [_with_infinity(each, infinity) for each in side]
    return infinity if side is None else side


def _refuse_pairs(bounds: Any, start: Array) -> None:
    """SciPy has a pair for each unknown. With two, that would pass for (lower, upper)."""
    try:
        pairs = np.array(bounds, float)  # None becomes NaN, which excludes nothing
    except (TypeError, ValueError):
        return
    if pairs.shape != (start.size, 2):
        return

    def hold_the_start(lower: Array, upper: Array) -> bool:
        return not ((start.ravel() < lower) | (start.ravel() > upper)).any()

    sides = {type(side) for side in bounds} if isinstance(bounds, tuple) else {tuple}
    if start.size != 2 or (isinstance(bounds, list) and isinstance(bounds[0], tuple)):
        refused = True
    elif tuple in sides:  # as SciPy's are written, so refused if they make sense as SciPy's
        refused = not (pairs[:, 0] >= pairs[:, 1]).any() or hold_the_start(*pairs.T)
    else:
        # ([0, None], [0, None]) would fix the first unknown, which is seldom what it means.
        repeated = np.isnan(pairs).any() and np.array_equal(pairs[0], pairs[1], equal_nan=True)
        unlikely = repeated or not hold_the_start(*pairs)
        refused = list in sides and hold_the_start(*pairs.T) and unlikely
    if refused:
        lower = np.where(np.isnan(pairs[:, 0]), -np.inf, pairs[:, 0]).tolist()
        upper = np.where(np.isnan(pairs[:, 1]), np.inf, pairs[:, 1]).tolist()
        raise ValueError(
            "bounds is one tuple of two lists (lower, upper), each with a number for every "
            "unknown, and not a pair for each unknown. If these are such pairs, "
            f"write bounds={(lower, upper)}".replace("inf", "np.inf")
        )
