"""Single steps of a fit, whose faults a whole fit would hide, against closed forms.

The model is yᵢⱼ ~ N(φᵢ, σ²) with φᵢ ~ N(μ, ω²), so that each posterior is normal.
"""

import numpy as np
import pytest
from quadrature import table
from scipy import stats

from stochapprox._tables.table import Table
from stochapprox.em import MixedEffects
from stochapprox.em._mixed_effects.fitting.saem import Saem
from stochapprox.em._mixed_effects.fitting.scales import Resolutions
from stochapprox.em._mixed_effects.sampling import search
from stochapprox.em._mixed_effects.sampling.likelihood import likelihood
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler

ROWS = 2
START = np.array([0.0, 1.0, 1.0])  # μ, ω and σ


@pytest.fixture(autouse=True)
def _as_in_a_fit():
    with np.errstate(all="ignore"):
        yield


def study(subjects):
    """Responses from far other values than `START`, and a sampler at `START`."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(2, 1.5, (subjects, 1)), 1, (subjects, ROWS))
    model = MixedEffects(lambda p, d: p["a"] + 0 * d["t"], {"a": 0})
    population, *_ = model._population(Table(table(y, t=np.arange(ROWS)), "id"), "y", None, None)
    return y, PosteriorSampler(population, START, rng)


def test_saem_takes_ems_step_in_the_mean_and_the_spread():
    y, sampler = study(2000)
    variance = 1 / (1 + ROWS)
    centres = variance * y.sum(axis=1)
    saem = Saem(sampler, Resolutions(np.ones(1), np.ones(1)), lambda _: None)
    moved = START + np.mean([saem.draw(START[None], sampler.rng)[0] for _ in range(5)], axis=0)
    limit = 4 * np.sqrt(variance / (5 * len(y)))  # four standard errors, with one draw of each
    assert moved[0] == pytest.approx(centres.mean(), abs=limit)
    assert moved[1] == pytest.approx(np.sqrt(centres.var() + variance), abs=limit)


def test_resampled_draws_have_the_posteriors_moments():
    """From the first proposal, which is the prior."""
    y, sampler = study(500)
    variance = 1 / (1 + ROWS)
    scores = []
    for draws in sampler.sample(np.full(len(y), 256)):
        centres = variance * y[draws.batch.members].sum(axis=1, keepdims=True)
        scores.append((draws.resampled(4, sampler.rng).latent[:, 0] - centres) / np.sqrt(variance))
    scores = np.concatenate(scores)
    assert abs(scores.mean()) < 4 / np.sqrt(len(y))
    assert scores.var() == pytest.approx(1, abs=4 * np.sqrt(2 / len(y)))


def test_the_likelihood_misses_by_as_much_as_its_error_says():
    y, sampler = study(50)
    exact = stats.multivariate_normal(cov=np.eye(ROWS) + 1).logpdf(y).sum()
    search.locate(sampler)
    samples = [likelihood(sampler, np.zeros(len(y))) for _ in range(100)]
    misses = np.array([(each.value - exact) / each.error for each in samples])
    assert np.sqrt(np.mean(misses**2)) == pytest.approx(1, abs=4 / np.sqrt(2 * len(misses)))
