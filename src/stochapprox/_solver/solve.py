"""`solve`: check the user's arguments, and start a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from stochapprox._arguments import function, whole_number
from stochapprox._solver import oracles
from stochapprox._solver.loop import Loop
from stochapprox._solver.memory_limit import check_memory
from stochapprox._solver.oracles import Layout, Oracle, StatefulOracle
from stochapprox._solver.reading import read_bounds, read_seed, read_start, read_trace
from stochapprox._solver.rules import Plain, Rule
from stochapprox._solver.run import Run, run_for
from stochapprox._solver.schedules import Schedule, as_schedule
from stochapprox._solver.settings import RunSettings
from stochapprox._solver.stopping import Callback


@runtime_checkable
class Planned(Protocol):
    """A plan from `stochapprox.theory`."""

    @property
    def steps(self) -> int: ...

    @property
    def step_size(self) -> float: ...


def solve(
    oracle: Oracle,
    x0: ArrayLike,
    steps: int | Planned = 20_000,
    *,
    step_size: float | Schedule | ArrayLike | None = None,
    rule: Rule | None = None,
    replicates: int | None = None,
    seed: int | np.random.SeedSequence | np.random.Generator | None = None,
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    project: Callable[[Any], ArrayLike] | None = None,
    tolerance: ArrayLike | None = None,
    callback: Callback | None = None,
    burn_in: int | None = None,
    weights: Schedule | ArrayLike | None = None,
    trace: int | bool = False,
    skip_failures: bool = False,
) -> Run:
    """Find the x at which a noisy oracle's mean is zero, by x ← x + step size × oracle(x, rng).

    This is the Robbins–Monro method, and `Run.average` is the Polyak–Ruppert average.

    **x moves along the oracle's value**, so that value must be positive on average below the root
    and negative above it. Return target − output if the output rises with x. To minimise a
    function, return minus its gradient.

    Parameters
    ----------
    oracle : callable
        ``oracle(x, rng)`` returns an array of x's shape, and takes its randomness from `rng`, a
        `numpy.random.Generator`. Or a `MiniBatch`, a `Spider`, or an oracle from a submodule.
    x0 : float or array_like
        The start. It is never changed.
    steps : int or Plan
        How many steps to take, or with `tolerance` or `callback` the most. A plan from
        `stochapprox.theory` sets the step size too, and its answer is the `random_iterate`.
    step_size : float, callable or sequence, optional
        A constant, a function of the step's number 1, 2, ..., such as `Polynomial`, or a size for
        each step. By default the run finds its own.
    rule : Rule, optional
        How the oracle's value becomes a direction: by default `Plain`, or another such as
        `Momentum`, or one of your own.
    replicates : int, optional
        Make this many independent runs at once. x then has a leading axis of that length, in the
        oracle and in the results, and the oracle must draw separate noise for each row.
    seed : int, SeedSequence or Generator, optional
    bounds : (lower, upper), optional
        Clip every iterate. Each is a number, or a list or array that broadcasts to x0. None, alone
        or in a list, is no bound. SciPy's pair for each unknown is refused.
    project : callable, optional
        ``project(x)`` returns the nearest allowed point. It is applied to every iterate.
    tolerance : float or array_like, optional
        Stop once the run has converged, and its 95% interval reaches no further than this on
        either side, in every coordinate and replicate.
    callback : callable, optional
        ``callback(step, x)`` is called after every step. A true result stops the run.
    burn_in : int, optional
        How many first iterates the average and the interval leave out. By default between an
        eighth and a quarter of those so far.
    weights : callable or sequence, optional
        ``weights(k)`` is the weight of the iterate that step k starts from, in `weighted_average`
        and `random_iterate`. By default that step's size, or k if the run finds its own.
    trace : int or bool
        Keep every n-th iterate, or with True all of them.
    skip_failures : bool
        Draw again when the oracle raises an exception, or returns NaN or infinity, up to 30 times
        at one point. `Run.skipped` counts those draws. The root is then that of the draws that
        succeed.

    Returns
    -------
    Run

    Raises
    ------
    Exception
        Whatever the oracle or the callback raises, and a ValueError if the oracle returns NaN. Its
        attribute `run` is the run so far, which can be resumed, or None if there is none.

    Warns
    -----
    ConvergenceWarning
        If any replicate did not converge, unless `callback` stopped the run. A plan aims at its
        own precision, so its run warns only of divergence.

    References
    ----------
    H. Robbins and S. Monro (1951), "A Stochastic Approximation Method", Annals of Mathematical
    Statistics 22.

    B. T. Polyak and A. B. Juditsky (1992), "Acceleration of Stochastic Approximation by
    Averaging", SIAM Journal on Control and Optimization 30(4).

    Examples
    --------
    The 90th percentile of the normal distribution, which is 1.2816:

    >>> import stochapprox as sa
    >>> run = sa.solve(lambda x, rng: 0.9 - (rng.normal() <= x), x0=0, seed=0)
    >>> low, high = run.confidence_interval(0.95)
    >>> print(run.converged, low < 1.2816 < high, high - low < 0.2)
    True True True
    """
    planned = isinstance(steps, Planned)
    if isinstance(steps, Planned):
        if step_size is not None or rule not in (None, Plain()):
            raise ValueError("a plan has its own step size, and holds only for the plain rule")
        step_size = steps.step_size
        steps = steps.steps
    rule = Plain() if rule is None else rule
    if not isinstance(rule, Rule):
        raise TypeError(
            f"rule must be a step rule such as stochapprox.Momentum(), not {rule!r}: for one of "
            "your own, subclass stochapprox.Rule"
        )
    if step_size is None:
        step_size = rule._default_step_size()
    if step_size is None and isinstance(oracle, StatefulOracle):
        step_size = oracle._default_step_size()
        oracle = oracle._under_automatic_steps() if step_size is None else oracle
    if bounds is not None and project is not None:
        raise ValueError("give bounds or project, not both: a projection can clip as well")
    if project is not None:
        function("project", project, "x")
    if burn_in is not None and whole_number("burn_in", burn_in, 0) >= whole_number("steps", steps):
        raise ValueError(f"burn_in={burn_in} leaves none of the {steps} steps to average")
    if replicates is not None:
        replicates = whole_number("replicates", replicates)
    start = read_start(x0, automatic=step_size is None)
    layout = Layout(start.shape, replicates)
    check_memory(layout, automatic=step_size is None)
    settings = RunSettings(
        layout=layout,
        rule=rule,
        schedule=None if step_size is None else as_schedule(step_size),
        weights=None if weights is None else as_schedule(weights, "weights"),
        burn_in=None if burn_in is None else int(burn_in),
        bounds=None if bounds is None else read_bounds(bounds, start, layout),
        project=project,
        skips_failures=bool(skip_failures),
        trace_every=read_trace(trace),
    )
    loop = Loop(oracles.start(oracle, layout), start, settings, read_seed(seed))
    return run_for(loop, steps, tolerance, callback, planned)
