"""Problems drawn at random, and the model search's parts against independent calculations."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import binom, t

import stochapprox as sa
from benchmarks.battery import outcome_of
from benchmarks.random_problems import BOUNDS, NOISES, RandomProblem, run_on
from stochapprox._solver.box import newton_in_box
from stochapprox._solver.search import local_model
from stochapprox._solver.search.probes import Probes

RUNS = 24
seeds = st.integers(0, 10**6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["solve", "gradient", "minimize"])
@settings(max_examples=12)
@given(seeds, st.sampled_from([*NOISES]), st.sampled_from([*BOUNDS]))
def test_a_run_that_says_converged_is_covered(method, seed, noise, bound):
    problem = RandomProblem.drawn(seed, noise, bound, most_unknowns=3)
    run = run_on(problem, method, 1200, RUNS, seed)
    assert (np.clip(run.average, *problem.bounds) == run.average).all()
    assert np.median(problem.mean(run.average)) < problem.noise_size
    result = outcome_of(run, problem.answer)
    if method == "solve" and bound == "pressed":
        assert not result.converged
    elif bound in ("none", "huge", "one-sided"):
        assert result.converged >= RUNS / 2
    # Intervals that cover 92% of the time miss more often than this once in 1000 problems.
    assert result.converged - result.covered <= binom.isf(1e-3, result.converged, 0.08)


def test_a_minimums_interval_grows_with_its_level_as_students_does():
    run = sa.minimize(lambda x, rng: x**2 + 0.1 * rng.normal(), 1, 500, seed=0)
    levels = np.array([0.5, 0.8, 0.99])
    highs = [run.confidence_interval(level)[1] for level in levels]
    _, quantiles = t.interval(levels, run._finding.degrees.item())
    assert_allclose(np.diff(highs) / np.diff(quantiles), run._finding.spread.item())


@given(seeds, st.integers(1, 5))
def test_the_step_within_bounds_is_that_of_bounded_least_squares(seed, size):
    rng = np.random.default_rng(seed)
    root = np.eye(size) + 0.3 * rng.normal(size=(size, size))
    target, lower, upper = 2 * rng.normal(size=size), -rng.random(size), rng.random(size)
    step = newton_in_box((root.T @ target)[None], (root.T @ root)[None], lower[None], upper[None])
    expected = scipy.optimize.lsq_linear(root, target, (lower, upper), method="bvls").x
    assert_allclose(step.move[0], expected, atol=1e-9)
    assert_allclose(step.force[0], root.T @ (target - root @ expected), atol=1e-9)


@settings(max_examples=20)
@given(seeds, st.integers(1, 4), st.integers(-60, 60))
def test_the_model_finds_a_polynomials_slope_and_curvature_whatever_the_seeds_add(seed, size, unit):
    rng = np.random.default_rng(seed)
    gradient, cubic = rng.normal(size=(2, size))
    hessian = rng.normal(size=(size, size))
    hessian += hessian.T
    points = rng.uniform(-1, 1, (1, 60, 4, size))
    squares = np.square(points).sum(axis=-1)
    values = points @ gradient + (points @ hessian * points).sum(axis=-1) / 2
    values += (points @ cubic + squares) * squares + 100 * rng.normal(size=(1, 60, 1))
    probes = Probes(points, 10.0**unit * values, np.ones(60))
    identity = np.eye(size)[None]
    regression = local_model.Regression(probes, np.zeros((1, size)), identity, identity[0, :1], 3)
    noise = np.full((1, 1), (100 * 10.0**unit) ** 2)
    model = local_model.fit(regression, noise, noise)
    coefficients, _ = regression.solve(np.array([[1, 1, 1, 1e12]]), np.array([[1e12]]))
    scale = regression.unit.item() / 10.0**unit
    assert_allclose(scale * coefficients[0, :size], gradient, atol=1e-6)
    assert_allclose(scale * regression.terms.hessian(coefficients)[0], hessian, atol=1e-6)
    assert model.noise[0, 3] > 100 * model.noise[0, :3].max()
