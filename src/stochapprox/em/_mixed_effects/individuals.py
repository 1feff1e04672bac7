"""The posterior of subjects' random effects, from their own rows, at a fit's estimates."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects import censoring, random_effects
from stochapprox.em._mixed_effects.outcomes import Normal, Parameters
from stochapprox.em._mixed_effects.population import OutputRows, Population
from stochapprox.em._mixed_effects.sampling import search
from stochapprox.em._mixed_effects.sampling.draws import Draws
from stochapprox.em._mixed_effects.sampling.proposals import PIECES
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler

_JUMPS = 8  # draws from the prior, at each climb
_DRAWS_IN_ALL = 1 << 18
_MAX_DRAWS = 1 << 13  # for each subject


def _posteriors(population: Population, vector: Array, rng: Generator) -> Iterator[Draws]:
    sampler = PosteriorSampler(population, vector, rng)
    with np.errstate(all="ignore"):
        search.approach(sampler, _JUMPS)
        search.locate(sampler)
    count = min(_DRAWS_IN_ALL >> population.subjects.bit_length(), _MAX_DRAWS)
    for draws in sampler.sample(
        np.maximum(sampler.frames, PIECES * sampler.frames_for(count // PIECES))
    ):
        with np.errstate(all="ignore"):
            impossible = ~np.isfinite(draws.log_marginals)
        if impossible.any():
            subject = population.study.table.labels[
                draws.batch.cohort.subjects[impossible.argmax()]
            ]
            raise ValueError(f"the fitted model cannot give the responses of subject {subject!r}")
        yield draws


def _quadrature(population: Population, vector: Array) -> Iterator[Draws]:
    """The same draws in every call."""
    return _posteriors(population, vector, np.random.default_rng(0))


def means(population: Population, vector: Array) -> list[Array]:
    """By level."""
    standardised = [
        np.empty((len(each.subjects), each.dimension, 1)) for each in population.cohorts
    ]
    for draws in _quadrature(population, vector):
        standardised[draws.batch.number][draws.batch.members] = (
            draws.points @ draws.weights[..., None]
        )
    return random_effects.by_level(population, vector, standardised)


def summaries(population: Population, vector: Array, quantiles: Sequence[float]) -> Array:
    """The mean and then those quantiles; shape (subjects, random parameters, 1 + quantiles)."""
    count = len(population.structure.random)
    result = np.empty((population.subjects, count, 1 + len(quantiles)))
    for draws in _quadrature(population, vector):
        cohort = draws.batch.cohort
        effects = (cohort.prior(vector)[1] @ draws.points)[:, :count]
        weights = np.broadcast_to(draws.weights[:, None], effects.shape)
        ends: Array | list[Array] = (
            np.quantile(effects, quantiles, 2, weights=weights, method="inverted_cdf")
            if count
            else []
        )
        result[cohort.subjects] = np.stack([(effects * weights).sum(axis=2), *ends], axis=2)
    return result


def imputed(population: Population, vector: Array, rng: Generator) -> Array:
    """The responses, with each censored one drawn from its posterior, inside its interval."""

    def completed(output: OutputRows, prediction: Array, p: Parameters) -> Array:
        y = output.y.copy()
        if isinstance(output.outcome, Normal) and len(rows := output.censored):
            y[rows] = censoring.draw_within(
                output.outcome, output.intervals, prediction[0, rows], p, rng
            )
        return y[None]

    responses = population.study.y.copy()
    if not np.isnan(population.study.intervals).all():
        effects, _, errors = population.structure.split(vector)
        for draws in _posteriors(population, vector, rng):
            cohort = draws.batch.cohort
            with np.errstate(all="ignore"):
                prediction = cohort.predicted(effects, draws.resampled(1, rng).latent)
                responses[cohort.rows] = prediction.by_output(errors, completed)[0]
    return responses
