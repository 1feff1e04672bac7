"""`minimize`: a search from values, or the root of a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, function, whole_number
from stochapprox._solver import oracles, scipy_method
from stochapprox._solver.loop import Loop
from stochapprox._solver.memory_limit import check_memory
from stochapprox._solver.objective import Downhill, Objective
from stochapprox._solver.oracles import Layout
from stochapprox._solver.reading import read_bounds, read_seed, read_start, read_trace
from stochapprox._solver.rules import Plain
from stochapprox._solver.run import Run, run_for
from stochapprox._solver.schedules import Constant
from stochapprox._solver.search.perturbation import (
    STEP_COST,
    SURVEY_COST,
    PerturbationState,
    steps_within,
)
from stochapprox._solver.search.trust_region import MAX_MODEL_UNKNOWNS, TrustRegionState
from stochapprox._solver.settings import RunSettings
from stochapprox._solver.stopping import Callback


def minimize(
    objective: Callable[..., ArrayLike] | None,
    x0: ArrayLike,
    evaluations: int = 20_000,
    *,
    gradient: Callable[[Any, Generator], ArrayLike] | None = None,
    bounds: Any = None,
    common_random_numbers: bool = False,
    replicates: int | None = None,
    seed: int | np.random.SeedSequence | Generator | None = None,
    tolerance: ArrayLike | None = None,
    callback: Callback | None = None,
    trace: int | bool = False,
    skip_failures: bool = False,
    **from_scipy: Any,
) -> Run:
    """Find the x at which a noisy function's mean has a local minimum.

    With up to 15 unknowns it fits a quadratic model in a trust region, and keeps a move only if
    fresh values confirm it. With more it is simultaneous perturbation (SPSA). Neither has anything
    to tune. With a `gradient` it is `solve`.

    It can also be the `method` of `scipy.optimize.minimize`, with these keywords as `options`. The
    function, the bounds, the callback and the result then have SciPy's forms.

    Parameters
    ----------
    objective : callable or None
        ``objective(x, rng)`` returns a number, and takes its randomness from `rng`, a
        `numpy.random.Generator`. With replicates it returns one for each.
    x0 : float or array_like
        The start. Its sizes set the first probes.
    evaluations : int
        The most calls of `objective`, or of `gradient` if there is one. Draws that
        `skip_failures` repeats come on top.
    gradient : callable, optional
        ``gradient(x, rng)`` returns a noisy gradient, of x's shape. `objective` is then not called.
    bounds : (lower, upper), optional
        As in `solve`. No point outside is evaluated, and a minimum on a bound can converge.
    common_random_numbers : bool
        Give the evaluations that are compared generators in the same state. Most of the noise then
        cancels, if nearby points use their random numbers alike.
    replicates, seed, tolerance, callback, trace, skip_failures
        As in `solve`.
    **from_scipy
        What `scipy.optimize.minimize` passes to a method.

    Returns
    -------
    Run
        Its `average` is the estimate. From values, that is never clearly worse than x0.

    Warns
    -----
    ConvergenceWarning
        If the run did not converge. Its `average` is still the best point that it found.

    References
    ----------
    J. C. Spall (1992), "Multivariate Stochastic Approximation Using a Simultaneous Perturbation
    Gradient Approximation", IEEE Transactions on Automatic Control 37(3).

    Examples
    --------
    >>> import stochapprox as sa
    >>> run = sa.minimize(lambda x, rng: ((x - 1) ** 2).sum() + rng.normal(), [0, 0], 2000, seed=0)
    >>> print(run.converged, run.average.round(1))
    True [1. 1.]
    """
    if from_scipy.keys() >= scipy_method.ARGUMENTS:
        assert objective is not None
        settings = {
            "gradient": gradient,
            "bounds": bounds,
            "common_random_numbers": common_random_numbers,
            "replicates": replicates,
            "seed": seed,
            "tolerance": tolerance,
            "callback": callback,
            "trace": trace,
            "skip_failures": skip_failures,
        }
        for_scipy = scipy_method.minimize_for_scipy(
            minimize, objective, x0, evaluations, settings, **from_scipy
        )
        return cast(Run, for_scipy)  # only SciPy gets its own result, so users keep a checked type
    if from_scipy:
        raise TypeError(f"minimize() got an unexpected keyword argument {min(from_scipy)!r}")

    start = read_start(x0, automatic=gradient is not None)
    if replicates is not None:
        replicates = whole_number("replicates", replicates)
    layout = Layout(start.shape, replicates)
    limits = _read_limits(bounds, start, layout)
    free = int(np.count_nonzero(limits[0] < limits[1]))
    few = gradient is None and free <= MAX_MODEL_UNKNOWNS
    check_memory(layout, automatic=gradient is not None, modelled=free * few)
    oracle: oracles.OracleState
    if gradient is None:
        function("objective", objective, "(x, rng)")
        assert objective is not None
        evaluations = whole_number("evaluations", evaluations, STEP_COST + SURVEY_COST)
        steps = evaluations // STEP_COST if few else steps_within(evaluations)
        rows = np.tile(np.clip(start.ravel(), *limits), (layout.rows[0], 1))
        search = TrustRegionState if few else PerturbationState
        oracle = search(Objective(objective, layout), rows, limits, bool(common_random_numbers))
    else:
        function("gradient", gradient, "(x, rng)")
        if common_random_numbers:
            raise ValueError("common_random_numbers is for differences of values, not a gradient")
        steps = whole_number("evaluations", evaluations)
        oracle = oracles.start(Downhill(gradient, layout), layout)
    run_settings = RunSettings(
        layout=layout,
        rule=Plain(),
        schedule=Constant(1.0) if gradient is None else None,  # the probes set their own length
        bounds=None if bounds is None else limits,
        trace_every=read_trace(trace),
        skips_failures=bool(skip_failures),
        minimises=True,
    )
    loop = Loop(oracle, start, run_settings, read_seed(seed))
    return run_for(loop, steps, tolerance, callback)


def _read_limits(bounds: Any, start: Array, layout: Layout) -> tuple[Array, Array]:
    if hasattr(bounds, "lb"):  # SciPy's `Bounds`
        bounds = np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    lower, upper = read_bounds((None, None) if bounds is None else bounds, start, layout)
    if (lower == upper).all():
        raise ValueError(f"bounds is (lower, upper), and allows only the point {lower}")
    return lower, upper
