"""`minimize` as a `method=` of `scipy.optimize.minimize`."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stochapprox._arguments import Array, whole_number
from stochapprox._solver.run import ConvergenceWarning, Run
from stochapprox._solver.search.perturbation import STEP_COST, SURVEY_COST

# SciPy passes these to every custom method.
ARGUMENTS = {"args", "jac", "hess", "hessp", "constraints"}
_FINAL_SHARE = 50  # this part of the budget, at most, estimates the value at the answer
_MOST_FINAL = 100
_FEWEST = STEP_COST + SURVEY_COST + 1
_STOPPED = 99  # SciPy's own status and words
_STOPPED_MESSAGE = "`callback` raised `StopIteration`."


def minimize_for_scipy(
    minimize: Callable[..., Run],
    fun: Callable[..., Any],
    x0: Any,
    evaluations: int,
    settings: dict[str, Any],
    *,
    args: tuple[Any, ...],
    jac: Callable[..., Any] | None,
    hess: Any,
    hessp: Any,
    constraints: Any,
    tol: float | None = None,
    maxfev: int | None = None,
    maxiter: int | None = None,
    disp: bool = False,
    **unknown: Any,
) -> Any:
    """`settings` are the keywords of `minimize`, of which SciPy fills in its own forms of two."""
    from scipy.optimize import OptimizeResult

    if unknown:
        raise TypeError(f"stochapprox.minimize has no option {min(unknown)!r}")
    if constraints or hess is not None or hessp is not None:
        raise ValueError("stochapprox.minimize takes bounds, but no constraints or Hessian")
    for name in ("common_random_numbers", "replicates", "gradient"):
        if settings[name]:
            raise ValueError(f"{name} needs a function of (x, rng): call stochapprox.minimize")
    evaluations = whole_number("evaluations", evaluations if maxfev is None else maxfev, _FEWEST)
    final = min(max(evaluations // _FINAL_SHARE, 1), _MOST_FINAL)
    together = jac is not None and getattr(jac, "__self__", None) is fun and hasattr(fun, "fun")
    if together:
        fun, jac = _uncached(fun.fun)  # type: ignore[attr-defined]
    stops = _Stops(settings["callback"], maxiter)
    settings = settings | {
        "gradient": jac and partial(_without_rng, jac, args),
        "bounds": _lower_and_upper(settings["bounds"], len(x0)),
        "callback": stops,
        "tolerance": settings["tolerance"] if tol is None else tol,
    }
    # SciPy's methods report through `success`, and do not warn.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        run = minimize(partial(_without_rng, fun, args), x0, evaluations - final, **settings)
    if disp:
        print(run)
    final = 0 if run.diverged else final
    values = [_value(fun, run.average, args, settings["skip_failures"]) for _ in range(final)]
    finite = [value for value in values if np.isfinite(value)]
    return OptimizeResult(
        x=run.average,
        fun=float(np.mean(finite)) if finite else np.nan,
        success=run.converged,
        status=_STOPPED if stops.by_callback else int(not run.converged),
        message=_STOPPED_MESSAGE if stops.by_callback else run.message,
        nit=run.steps,
        nfev=final + (0 if jac and not together else run.evaluations),
        njev=run.evaluations if jac else 0,
        run=run,
    )


def _without_rng(function: Callable[..., Any], args: tuple[Any, ...], x: Any, _rng: Any) -> Any:
    """Unlike a lambda, this lets the result be pickled."""
    return function(x, *args)


def _part(both: Callable[..., Any], index: int, *arguments: Any) -> Any:
    return both(*arguments)[index]


def _uncached(both: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """For jac=True. SciPy's cache would repeat one draw of the noise whenever x repeats."""
    return partial(_part, both, 0), partial(_part, both, 1)


def _value(fun: Callable[..., Any], x: Array, args: tuple[Any, ...], skips: bool) -> float:
    try:
        return float(np.asarray(fun(x.copy(), *args)).item())
    except Exception:
        if skips:
            return np.nan
        raise


def _lower_and_upper(bounds: Any, size: int) -> tuple[Any, Any] | None:
    """From a `Bounds`, or a pair for each coordinate."""
    if bounds is None:
        return None
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    if np.shape(np.array(bounds, object)) not in ((size, 2), (1, 2)):
        raise ValueError(f"SciPy's bounds are a pair (min, max) for each of the {size} unknowns")
    lower = [-np.inf if low is None else low for low, _ in bounds]
    upper = [np.inf if high is None else high for _, high in bounds]
    return np.array(lower), np.array(upper)


class _Stops:
    """SciPy's callback gets x, or a result if its parameter has that name."""

    def __init__(self, callback: Any, maxiter: int | None) -> None:
        self.callback = callback
        self.last = None if maxiter is None else whole_number("maxiter", maxiter)
        names = set(inspect.signature(callback).parameters) if callback else None
        self.wants_result = names == {"intermediate_result"}
        self.by_callback = False

    def __call__(self, step: int, x: Array) -> bool:
        from scipy.optimize import OptimizeResult

        try:
            if self.wants_result:
                self.callback(intermediate_result=OptimizeResult(x=x, fun=np.nan, nit=step))
            elif self.callback:
                self.callback(x)
        except StopIteration:
            self.by_callback = True
        return self.by_callback or step == self.last
