"""Runs and a stepper in format 3. `stored/runs-3.pickle.gz` holds each beside what it showed.

The pickles name the functions here, so never rename or change those.
"""

import numpy as np
from stored_objects import RULES, TARGET, oracles, pull, pull_on_one
from stored_objects_2 import noisy_distance
from stored_runs import shown

import stochapprox as sa


def wide_bowl(x, rng):
    return np.square(x - 1).sum() + 0.1 * rng.normal()


def runs():
    """(name, run, the point that it seeks or None) for each."""
    zeros = [0, 0, 0]
    yield "one unknown", sa.solve(pull_on_one, 0, 50, seed=0), 2
    yield "replicates", sa.solve(pull, zeros, 50, replicates=2, trace=10, seed=0), TARGET
    yield "a model", sa.minimize(noisy_distance, zeros, 150, bounds=(-5, 9), seed=0), TARGET
    yield "perturbation", sa.minimize(wide_bowl, np.zeros(16), 100, bounds=(-5, 9), seed=0), 1
    for name in ("Momentum", "BCOSRule with blocks"):
        yield name, sa.solve(pull, zeros, 20, rule=RULES[name], step_size=0.05, seed=0), None
    for name, (oracle, x0) in oracles().items():
        yield name, sa.solve(oracle, x0, 20, step_size=0.05, seed=0), None


def answers(run):
    return shown(run) | {"status": run.status, "interval": run.confidence_interval()}
