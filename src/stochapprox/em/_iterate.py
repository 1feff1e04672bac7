"""The estimators' way into the solver's loop."""

from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._solver.loop import Loop
from stochapprox._solver.oracles import Layout, OracleState
from stochapprox._solver.records.running_sums import LARGEST
from stochapprox._solver.rules import Plain
from stochapprox._solver.schedules import Schedule
from stochapprox._solver.settings import RunSettings
from stochapprox.em._overflow import OVERFLOW


def iterate(
    oracle: OracleState,
    x: Array,
    steps: int,
    step_size: Schedule,
    rng: Generator,
    overflow: str = OVERFLOW,
) -> Array:
    """Take `steps` of stochastic approximation from the statistics x, and return the last iterate.

    Estimators judge convergence by their likelihood, so the loop keeps no sums.
    """
    if (abs(x) >= LARGEST).any():
        raise ValueError(overflow)
    settings = RunSettings(
        layout=Layout(x.shape, None), rule=Plain(), schedule=step_size, keeps_sums=False
    )
    loop = Loop(oracle, x, settings, rng)
    loop.advance(steps)
    if loop.failures.count:
        raise ValueError(overflow)
    return loop.x[0]
