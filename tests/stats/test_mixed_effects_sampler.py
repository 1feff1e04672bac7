"""The sampler: for some subjects alone, from a poor place, and the derivatives from its draws."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from quadrature import table
from scipy import stats
from scipy.special import logsumexp

from benchmarks.pk_studies import censored_study
from stochapprox._tables.table import Table
from stochapprox.em import MixedEffects
from stochapprox.em._mixed_effects.fitting.derivatives import derivatives, direct_inputs
from stochapprox.em._mixed_effects.sampling import nodes, search
from stochapprox.em._mixed_effects.sampling.likelihood import likelihood
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler
from stochapprox.em._mixed_effects.sampling.transport import Transport

TIMES = np.linspace(0.5, 4, 12)
SUBJECTS, SPREAD, ERROR = 20, 0.3, 0.02
VECTOR = np.array([0, 0, SPREAD, SPREAD, ERROR])


@pytest.fixture(autouse=True)
def _as_in_a_fit():
    with np.errstate(all="ignore"):
        yield


def population_of(model, frame, y, group):
    return model._population(Table(frame, group), y, None, None)[0]


@given(dimension=st.integers(1, 30), seed=st.integers(0, 99))
def test_the_rule_integrates_a_normal_s_first_moments(dimension, seed):
    points, densities = nodes.drawn((), dimension, 64, np.random.default_rng(seed))
    assert densities == pytest.approx(nodes.log_density(points), abs=1e-4)
    weights = np.exp(stats.norm.logpdf(points).sum(axis=0) - densities) / len(densities)
    assert weights.sum() == pytest.approx(1, abs=1e-3)
    assert points @ weights == pytest.approx(0, abs=1e-12)
    assert (points * weights) @ points.T == pytest.approx(np.eye(dimension), abs=3e-3)


def test_the_rule_has_no_bias_where_it_is_not_exact():
    points, densities = nodes.drawn((20_000,), 3, 2, np.random.default_rng(0))
    skewed = np.exp(stats.skewnorm.logpdf(points, 3).sum(axis=1) - densities).mean(axis=1)
    assert abs(skewed.mean() - 1) < 4 * stats.sem(skewed) < 0.02


def test_some_subjects_of_an_event_table_have_their_likelihoods_in_the_whole():
    study, _ = censored_study(9, seed=0)
    (whole,) = population_of(MixedEffects(**study.settings), study.frame, "DV", "ID").cohorts
    effects, errors = np.log([1.5, 30, 4]), np.array([0.1, 0.1])
    latent = effects[:, None] + np.random.default_rng(0).normal(0, 0.3, (9, 3, 5))
    expected = whole.log_likelihoods(effects, errors, latent)
    some = whole.of(np.array([1, 4, 5, 8]))
    for part, chosen in ((some, [1, 4, 5, 8]), (some.of(np.array([0, 3])), [1, 8])):
        assert len(part.rows) == 9 * len(chosen)
        found = part.log_likelihoods(effects, errors, latent[chosen])
        np.testing.assert_array_equal(found, expected[chosen])


def wave(a, b, t):
    return a * np.sin(b * t)


def with_a_stray(place, seed):
    """A sampler whose first subject is at that place, with a narrow proposal.

    Also each subject's log-likelihood, by a grid.
    """
    rng = np.random.default_rng(seed)
    latent = rng.normal(0, SPREAD, (2, SUBJECTS))
    y = rng.normal(wave(*np.exp(latent)[..., None], TIMES), ERROR)
    start = {"a": 1, "b": 1}
    model = MixedEffects(lambda p, d: wave(p["a"], p["b"], d["t"]), start, positive=start)

    offsets, cell = np.linspace(-0.15, 0.15, 201, retstep=True)
    exact = []
    for responses, (a, b) in zip(y, latent.T, strict=True):
        grid = np.array(np.meshgrid(a + offsets, b + offsets))
        own = stats.norm.logpdf(responses, wave(*np.exp(grid)[..., None], TIMES), ERROR).sum(axis=2)
        exact.append(logsumexp(own + stats.norm.logpdf(grid, 0, SPREAD).sum(axis=0), b=cell**2))

    sampler = PosteriorSampler(population_of(model, table(y, t=TIMES), "y", "id"), VECTOR, rng)
    latent[:, 0] = place(latent[:, 0])
    (proposals,) = sampler.proposals
    proposals.means[:, 0, :, 0] = latent.T / SPREAD
    proposals.factors *= 0.01 / SPREAD
    proposals.factors[0] /= 10
    return sampler, exact


def by_subject(sampler):
    values = np.empty(SUBJECTS)
    for draws in sampler.sample(np.full(SUBJECTS, 1024)):
        values[draws.batch.members] = draws.log_marginals
    return values


@pytest.mark.parametrize("seed", range(3))
def test_a_proposal_that_starts_far_off_comes_to_its_posterior(seed):
    sampler, exact = with_a_stray(lambda truth: truth + np.array([-2, 0.2]), seed)
    search.locate(sampler)
    np.testing.assert_allclose(by_subject(sampler), exact, atol=0.01)
    sampled = likelihood(sampler, np.full(SUBJECTS, 1e-4))
    assert abs(sampled.value - sum(exact)) < 4 * sampled.error < 0.04


@pytest.mark.parametrize("seed", range(3))
def test_a_subject_in_a_false_mode_moves_to_the_true_one(seed):
    sampler, exact = with_a_stray(lambda _: np.array([-1, 2]), seed)
    for _ in range(20):
        search.climb(sampler)
    assert by_subject(sampler)[0] < exact[0] - 100
    assert search.take_in_other_peaks(sampler)[0]
    sampler.settle()
    np.testing.assert_allclose(by_subject(sampler), exact, atol=0.01)


@pytest.mark.parametrize("pinned", [0, 1, 2])
def test_derivatives_match_differences_of_a_grid_however_the_draws_follow(pinned):
    """With correlated effects, a covariate that changes within subjects, and a direct effect."""
    rng, t = np.random.default_rng(0), np.arange(4.0)
    x, y = rng.normal(size=(6, 4)), rng.normal(2 * np.exp(-0.3 * t), 0.6, (6, 4))
    model = MixedEffects(
        lambda p, d: p["a"] * np.exp(-p["k"] * d["t"]) + p["c"],
        {"a": 2, "k": 0.3, "c": 0.1},
        random=["a", "k"],
        positive="k",
        covariates={"a": "x"},
        covariance="full",
    )
    population = population_of(model, table(y, t=t, x=x), "y", "id")
    grid = np.reshape(np.meshgrid(*[np.linspace(-6, 6, 61)] * 2), (2, -1, 1, 1))
    standardised = (x - x.mean()) / x.std()

    def exact(v):
        a = v[0] + v[3] * standardised + v[4] * grid[0]
        k = np.exp(v[1] + v[5] * grid[0] + v[6] * grid[1])
        own = stats.norm.logpdf(y, a * np.exp(-k * t) + v[2], v[7]).sum(axis=2)
        return logsumexp(own - np.square(grid).sum(axis=0)[..., 0] / 2, axis=0).sum()

    vector, moves = np.array([2, -1, 0.1, 0.2, 0.5, 0.2, 0.5, 0.7]), 1e-3 * np.eye(8)
    gradient = [(exact(vector + a) - exact(vector - a)) / 2e-3 for a in moves]
    hessian = [
        [
            sum(i * j * exact(vector + i * a + j * b) for i in (1, -1) for j in (1, -1))
            for a in moves
        ]
        for b in moves
    ]

    sampler = PosteriorSampler(population, vector, rng)
    search.locate(sampler)
    (cohort,) = population.cohorts
    directions = np.array([[0.8, -0.6], [0.6, 0.8]])[:, :pinned]
    transport = Transport(cohort, vector, directions, np.ones(2))
    steps = np.full(len(direct_inputs(cohort)), 1e-3)
    parts = [
        derivatives(each, transport, steps, 1e-3) for each in sampler.sample(np.full(6, 1 << 14))
    ]
    assert sum(each.scores.sum(axis=0) for each in parts) == pytest.approx(gradient, abs=0.03)
    assert sum(each.information for each in parts) == pytest.approx(
        -np.array(hessian) / 4e-6, abs=0.25
    )
