"""The log-likelihood that a fit reports, and the posterior means, from draws that have no bias."""

from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.sampling.nodes import log_sum_exp
from stochapprox.em._mixed_effects.sampling.sampler import Sampler

_REPEATS = 4  # independent samples, whose spread gives the standard error
_WANTED_ERROR = 0.005
_NEEDED_ERROR = 0.05  # far below any difference that matters between models,
_NEEDED_ERROR_PER_SUBJECT = 0.004  # or in a large study this, added in quadrature


class Likelihood(NamedTuple):
    value: float
    error: float  # its Monte Carlo standard error
    means: list[Array]  # of η, for each cohort; shape (subjects, dimension, 1)


def likelihood(sampler: Sampler, variances: Array) -> Likelihood:
    """`variances` are those of each subject's log-likelihood from one sample, by earlier draws.

    They choose the number of draws. If these draws chose it themselves, the lucky ones would stay.
    """
    subjects = len(sampler.counts)
    needed = max(_NEEDED_ERROR**2, _NEEDED_ERROR_PER_SUBJECT**2 * subjects)
    sampler.refine(variances, _REPEATS * needed, _REPEATS * _WANTED_ERROR**2)
    sampler.settle()
    value = variance = 0.0
    means = [np.empty((len(each.subjects), each.dimension, 1)) for each in sampler.cohorts]
    for repeats in zip(*(sampler.sample() for _ in range(_REPEATS)), strict=True):
        pooled, ratios = _pooled([each.log_marginals for each in repeats])
        # Dividing by the control removes more of the noise, and for a linear model all of it.
        control, control_ratios = _pooled([each.log_control for each in repeats])
        value += (pooled - control).sum()
        # By the delta method, a logarithm's error is the relative error of its argument.
        variance += (ratios - control_ratios).var(axis=0, ddof=1).sum() / _REPEATS
        own, batch = [each.points @ each.weights[..., None] for each in repeats], repeats[0].batch
        means[batch.index][batch.members] = np.mean(own * ratios[..., None, None], axis=0)
    return Likelihood(float(value), float(np.sqrt(variance)), means)


def _pooled(logs: list[Array]) -> tuple[Array, Array]:
    """The logarithm of the repeats' mean, and each repeat as a multiple of that mean."""
    pooled = log_sum_exp(np.transpose(logs)) - np.log(len(logs))
    return pooled, np.exp(logs - pooled)
