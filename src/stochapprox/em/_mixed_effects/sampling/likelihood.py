"""The log-likelihood that a fit reports, and the posterior means, from draws that have no bias."""

from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.sampling.nodes import log_sum_exp
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler

_REPEATS = 4  # independent samples, whose spread gives the standard error
_WANTED_ERROR = 0.005
_NEEDED_ERROR = 0.03  # far below any difference that matters between models,
_NEEDED_ERROR_PER_SUBJECT = 0.004  # or in a large study this, added in quadrature
_PRICE = 0.5  # of a draw, which here needs no derivatives
_SURPRISE = 3  # times that variance
_MAX_ROUNDS = 3


class Likelihood(NamedTuple):
    value: float
    error: float  # its Monte Carlo standard error
    means: list[Array]  # of η, for each cohort; shape (subjects, dimension, 1)


def likelihood(sampler: PosteriorSampler, variances: Array) -> Likelihood:
    """`variances` are those of each subject's log-likelihood from one sample, by earlier draws.

    They choose the number of draws. If these draws chose it themselves, the lucky ones would stay.
    """
    subjects = len(sampler.frames)
    needed = max(_NEEDED_ERROR**2, _NEEDED_ERROR_PER_SUBJECT**2 * subjects)
    targets = _REPEATS * needed, _REPEATS * _WANTED_ERROR**2, _PRICE
    sampler.refine(variances, *targets)
    for _ in range(_MAX_ROUNDS):
        sampler.settle()
        value, variances, means = _from_repeats(sampler)
        # A draw in a tail that no earlier one saw shows where a proposal must grow.
        if variances.sum() < _SURPRISE * targets[0] or not sampler.refine(variances, *targets):
            break
    return Likelihood(value, float(np.sqrt(variances.sum() / _REPEATS)), means)


def _from_repeats(sampler: PosteriorSampler) -> tuple[float, Array, list[Array]]:
    value, variances = 0.0, np.empty(len(sampler.frames))
    means = [np.empty((len(each.subjects), each.dimension, 1)) for each in sampler.cohorts]
    for repeats in zip(*(sampler.sample() for _ in range(_REPEATS)), strict=True):
        batch = repeats[0].batch
        pooled, ratios = _pooled([each.log_marginals for each in repeats])
        # Dividing by the control removes more of the noise, and for a linear model all of it.
        control, control_ratios = _pooled([each.log_control for each in repeats])
        value += (pooled - control).sum()
        # By the delta method, a logarithm's error is the relative error of its argument.
        variances[batch.cohort.subjects] = (ratios - control_ratios).var(axis=0, ddof=1)
        own = [each.points @ each.weights[..., None] for each in repeats]
        means[batch.number][batch.members] = np.mean(own * ratios[..., None, None], axis=0)
        sampler.learn(*repeats)
    return float(value), variances, means


def _pooled(logs: list[Array]) -> tuple[Array, Array]:
    """The logarithm of the repeats' mean, and each repeat as a multiple of that mean."""
    pooled = log_sum_exp(np.transpose(logs)) - np.log(len(logs))
    return pooled, np.exp(logs - pooled)
