"""The proposals of importance sampling: for some subjects alone, and from a poor place."""

import numpy as np
import pytest
from quadrature import table
from scipy import stats
from scipy.special import logsumexp

from benchmarks.pk_studies import censored_study
from stochapprox.em import MixedEffects
from stochapprox.em._mixed_effects.integral import Integral
from stochapprox.em._mixed_effects.modes import take_in_other_modes
from stochapprox.em._mixed_effects.study import observed_study

TIMES = np.linspace(0.5, 4, 12)
SUBJECTS, SPREAD, ERROR = 20, 0.3, 0.02
VECTOR = np.array([0, 0, SPREAD, SPREAD, ERROR])


def population_of(model, frame, y, group):
    study, _ = observed_study(model._model, frame, y, group, [])
    return model._population(study, y, None)[0]


def test_some_subjects_of_an_event_table_have_their_likelihoods_in_the_whole():
    study, _ = censored_study(9, seed=0)
    whole = population_of(MixedEffects(**study.settings), study.frame, "DV", "ID")
    effects, errors = np.log([1.5, 30, 4]), np.array([0.1, 0.1])
    latent = effects[:, None, None] + np.random.default_rng(0).normal(0, 0.3, (3, 5, 9))
    expected = whole.log_likelihoods(effects, errors, latent)
    some = whole.of_subjects(np.array([1, 4, 5, 8]))
    for part, chosen in ((some, [1, 4, 5, 8]), (some.of_subjects(np.array([0, 3])), [1, 8])):
        assert part.rows == 9 * len(chosen)
        found = part.log_likelihoods(effects, errors, latent[..., chosen])
        np.testing.assert_array_equal(found, expected[:, chosen])


def wave(a, b, t):
    return a * np.sin(b * t)


def with_a_stray(place, seed):
    """An integral whose first subject is at that place, with the short steps of a stuck chain.

    Also each subject's log-likelihood, by a grid.
    """
    rng = np.random.default_rng(seed)
    latent = rng.normal(0, SPREAD, (2, SUBJECTS))
    y = rng.normal(wave(*np.exp(latent)[..., None], TIMES), ERROR)
    every_row = np.tile(TIMES, SUBJECTS)  # a function may hold arrays as long as the table
    start = {"a": 1, "b": 1}
    model = MixedEffects(lambda p, d: wave(p["a"], p["b"], every_row), start, positive=start)

    offsets, cell = np.linspace(-0.15, 0.15, 201, retstep=True)
    exact = []
    for responses, (a, b) in zip(y, latent.T, strict=True):
        grid = np.array(np.meshgrid(a + offsets, b + offsets))
        own = stats.norm.logpdf(responses, wave(*np.exp(grid)[..., None], TIMES), ERROR).sum(axis=2)
        exact.append(logsumexp(own + stats.norm.logpdf(grid, 0, SPREAD).sum(axis=0), b=cell**2))

    steps = np.full(latent.shape, 0.005)
    latent[:, 0], steps[:, 0] = place(latent[:, 0]), 0.0005
    return Integral(population_of(model, table(y), "y", "id"), latent, steps, rng), exact


@pytest.mark.parametrize("seed", range(3))
def test_a_proposal_that_starts_far_off_comes_to_its_posterior(seed):
    integral, exact = with_a_stray(lambda truth: truth + np.array([-2, 0.2]), seed)
    integral.fit_proposals(VECTOR)
    np.testing.assert_allclose(integral.by_subject(VECTOR), exact, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_subject_in_a_false_mode_moves_to_the_true_one(seed):
    integral, exact = with_a_stray(lambda _: np.array([-1, 2]), seed)
    integral.fit_proposals(VECTOR)
    assert integral.by_subject(VECTOR)[0] < exact[0] - 100
    changed, _ = take_in_other_modes(integral, VECTOR)
    assert changed
    np.testing.assert_allclose(integral.by_subject(VECTOR), exact, atol=0.01)
