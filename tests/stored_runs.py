"""Runs, steppers and fits of release 0.2 that `stored_objects_2.py` leaves out.

`stored/runs-2.pickle.gz` holds each one's pickle or file, beside what that release showed of it.
The pickles name the functions here, so never rename or change those.
"""

import numpy as np
import pytest
from stored_objects import RULES, TARGET, line, oracles, pull, pull_on_one
from stored_objects_2 import concentration, elimination, noisy_distance

import stochapprox as sa
from stochapprox import em, pk, td

UPPER = 2.0  # below the last coordinate of TARGET
RATES = 0.5 / np.arange(1, 8)
# A Stepper's step_size, and its value at step 6 by the documented formula.
STEP_SIZES = {
    "constant": (0.3, 0.3),
    "polynomial": (sa.Polynomial(0.5, 0.7, 2), 0.5 / (6 + 2) ** 0.7),
    "warmup-cosine": (sa.WarmupCosine(0.2, 20, 10, 0.01), 0.2 * 6 / 10),
    "listed": (RATES, RATES[5]),
}
LINES = {
    "one slope": em.MixedEffects(line, {"level": 8, "slope": 1}, random="level"),
    "many slopes": em.MixedEffects(line, {"level": 8, "slope": 1}, covariance="full"),
}


def noisy_gradient(x, rng):
    return -pull(x, rng)


def interrupt(step, x):
    if step == 50:
        raise KeyboardInterrupt


def ode_model():
    equations = pk.ODE(elimination, ["central"], concentration)
    return em.MixedEffects(equations, {"CL": 1, "V": 10}, positive=["CL", "V"])


def with_a_step_size():
    """Every rule and oracle keeps state of its own in a run."""
    for name, rule in RULES.items():
        yield name, sa.solve(pull, [0, 0, 0], 20, rule=rule, step_size=0.05, seed=0)
    transient = td.MarkovChain([[0, 1], [0, 1]], [1, 2], np.eye(2), 0.9), [0, 0]
    for name, (oracle, x0) in (oracles() | {"a transient state": transient}).items():
        yield name, sa.solve(oracle, x0, 20, step_size=0.05, seed=0)


def automatic():
    """(name, run, the point that it seeks) for each."""
    zeros = [0, 0, 0]
    yield "one unknown", sa.solve(pull_on_one, 0, 50, seed=0), 2
    yield "replicates", sa.solve(pull, zeros, 50, replicates=2, trace=10, seed=0), TARGET
    with pytest.raises(KeyboardInterrupt) as caught:
        sa.solve(pull, zeros, callback=interrupt, seed=0)
    yield "interrupted", caught.value.run, TARGET
    yield "gradient", sa.minimize(None, zeros, 50, gradient=noisy_gradient, seed=0), TARGET
    bounded = sa.minimize(noisy_distance, zeros, 400, bounds=(-5, UPPER), seed=0)
    yield "bounds", bounded, np.minimum(TARGET, UPPER)
    common = sa.minimize(noisy_distance, zeros, 400, common_random_numbers=True, seed=0)
    yield "common random numbers", common, TARGET


def stepper(step_size):
    told, rng = sa.Stepper([0, 0, 0], step_size=step_size), np.random.default_rng(0)
    for _ in range(5):
        told.tell(pull(told.ask(), rng))
    return told


def shown(run):
    names = "x", "average", "steps", "evaluations", "burn_in", "converged", "message"
    return {name: getattr(run, name) for name in names}
