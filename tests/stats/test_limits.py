"""A job that is too large is refused by name, before its memory is taken."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from stochapprox import theory
from stochapprox.em import MixedEffects

WIDE = np.zeros(40_000)


def pull(x, rng):
    return rng.normal(size=np.shape(x)) - x


def constant(p, d):
    return p["a"]


def fit_rows(subjects):
    frame = pd.DataFrame({"id": subjects, "y": np.zeros_like(subjects, np.int8)}, copy=False)
    return MixedEffects(constant, {"a": 0}).fit(frame, "y", "id")


def fit_factors():
    rows = np.arange(500)
    factors = {f"f{number}": ((rows + number) % 50).astype(str) for number in range(25)}
    model = MixedEffects(constant, {"a": 0}, covariates={"a": list(factors)})
    return model.fit(pd.DataFrame(factors | {"id": rows // 2, "y": rows}), "y", "id")


def declare(parameters, covariance):
    return MixedEffects(constant, {f"p{i}": 1 for i in range(parameters)}, covariance=covariance)


JOBS = {
    "estimate, draws": (lambda: theory.estimate(pull, [0, 0], 1, draws=10**9), "draws"),
    "estimate, points": (lambda: theory.estimate(pull, [0, 0], 1, points=10**9), "points"),
    "target, draws": (lambda: theory.bcos_target(pull, [0, 0], 1, draws=10**9), "draws"),
    "target, unknowns": (lambda: theory.bcos_target(pull, WIDE, 1), "unknowns"),
    "aiming, points": (lambda: theory.check_aiming(pull, [0, 0], radius=1, points=1e9), "points"),
    "aiming, unknowns": (lambda: theory.check_aiming(pull, WIDE, radius=1), "unknowns"),
    "linear": (lambda: theory.linear(np.broadcast_to(WIDE, WIDE.shape * 2), 1), "unknowns"),
    "listed step sizes": (
        lambda: theory.linear([[1]], 1).bound(np.broadcast_to(0.1, 10**8 + 1), 1),
        "steps",
    ),
    "rows": (lambda: fit_rows(np.zeros(10_000_001, np.int8)), "rows"),
    "subjects": (lambda: fit_rows(np.arange(1_000_001, dtype=np.int32)), "subjects"),
    "parameters": (lambda: declare(20_000, "diagonal"), "estimates"),
    "correlations": (lambda: declare(500, "full"), "estimates"),
    "factors": (fit_factors, "estimates"),
}


@pytest.mark.parametrize("name", JOBS)
def test_oversized_job_is_refused_in_little_memory(name):
    import scipy.optimize  # noqa: F401 (or its import would count)

    job, cause = JOBS[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{cause}.* past the limit of"):
            job()
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
