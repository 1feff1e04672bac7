"""With no step size given, intervals cover and averages are near the optimum."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stochapprox as sa
from benchmarks.battery_problems import CASES
from benchmarks.noisy_problems import PROBLEMS, score

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
REPLICATES = 400
SAMPLING_ERROR = 2 * np.sqrt(0.92 * 0.08 / REPLICATES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scale", "distance"),
    [
        ("90% quantile", 1e-3, 10),
        ("90% quantile", 1e3, 1e-3),
        ("logistic regression", 1e-3, 10),
        ("TD(0)", 1e-3, 10),
        ("non-symmetric", 1e3, 1e-3),
        ("skewed noise", 1e-3, 10),
    ],
)
def test_coverage_and_error(name, scale, distance):
    problem = PROBLEMS[name].in_units(1, scale)
    start = problem.root + distance * problem.unit
    run = sa.solve(problem.oracle, start, replicates=REPLICATES, seed=0)
    coverage, error = score(problem, run)
    assert 0.92 <= coverage.mean() <= 0.98
    assert 0.92 - SAMPLING_ERROR <= coverage.min() <= coverage.max() <= 0.99
    assert error <= 1.5
    assert run.converged.mean() > 0.95


@settings(max_examples=10)
@given(st.integers(-30, 30), st.integers(-20, 20), st.sampled_from(["TD(0)", "30 unknowns"]))
def test_units_change_nothing_but_the_units(value_exponent, x_exponent, name):
    problem, unit = PROBLEMS[name].in_units(1, 1), 2.0**x_exponent
    scaled = problem.in_units(unit, 2.0**value_exponent)
    plain = sa.solve(problem.oracle, problem.root + 1, 200, seed=0)
    run = sa.solve(scaled.oracle, (problem.root + 1) * unit, 200, seed=0)
    np.testing.assert_allclose(run.average / unit, plain.average, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("root", "start"), [(1e6, 0), (1e-6, 0), (0, 1e6), (1e6, 1e6), (0, 0)])
def test_any_distance_is_crossed(root, start):
    noise = min(abs(root) or 1, 1)
    run = sa.solve(
        lambda x, rng: root - x + noise * rng.normal(size=x.shape), start, replicates=50, seed=0
    )
    assert np.sqrt(np.mean((run.average - root) ** 2)) < 1.5 * noise / np.sqrt(run.steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("30 unknowns", sa.Plain()),
        ("non-symmetric", sa.Momentum()),
        ("30 unknowns", sa.BCOSRule("m")),
        ("non-symmetric", sa.BCOSRule("g", block="tensor")),
    ],
)
def test_other_rules_and_many_unknowns_tune_too(name, rule):
    problem = PROBLEMS[name].in_units(1, 100)
    run = sa.solve(problem.oracle, problem.root + 10, rule=rule, replicates=40, seed=0)
    coverage, error = score(problem, run)
    assert coverage.mean() >= 0.92
    assert error < 2


@pytest.mark.parametrize("name", ["correlation 0.9", "correlation −0.7"])
def test_noise_with_a_memory_leaves_the_gain_of_the_order_of_the_inverse_slope(name):
    run = sa.solve(CASES[name].make_oracle(), [0], 4000, replicates=40, seed=0)
    assert 0.1 < np.median(run._loop.tuner.gain) < 10


def test_noise_that_feeds_on_the_error_does_not_throw_the_run_off():
    case = CASES["least squares, 60 unknowns"]
    run = sa.solve(case.make_oracle(), case.start, 3000, replicates=10, seed=0)
    assert np.square(run.average - case.root).mean(axis=1).max() < 1  # which is the start's


@pytest.mark.slow
def test_stopping_at_a_tolerance_keeps_the_coverage():
    problem = PROBLEMS["90% quantile"]
    runs = [sa.solve(problem.oracle, [0], tolerance=0.2, seed=seed) for seed in range(100)]
    assert max(run.steps for run in runs) < 20_000
    assert np.mean([score(problem, run)[0] for run in runs]) >= 0.92
