"""The log-likelihood that a fit reports, from fresh draws that have no bias.

Most come from each subject's proposal. The rest come from the prior, so that a tail which the
proposal misses cannot hide from the standard error. See Hesterberg (1995), "Weighted average
importance sampling and defensive mixture distributions", Technometrics 37.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects import nodes
from stochapprox.em._mixed_effects.integral import Integral
from stochapprox.em._mixed_effects.nodes import log_normal_density, log_sum_exp

_DRAWS_PER_DEFENSIVE_DRAW = 4
_REPEATS = 8  # independent sets of draws, whose spread gives the standard error
_TARGET_ERROR = 0.01  # far below any difference that matters between models,
_TARGET_ERROR_PER_SUBJECT = 0.0005  # or in a large study this, added in quadrature
# Quasi-random points gain more from larger sets than from more of them.
_GROWTH = 4
_NEAR_TARGET = 1.5  # times it. Such an error takes more sets instead, and keeps those that it has
_MAX_REPEATS = 24
_MAX_PREDICTIONS = 1 << 20  # in a set that grows


class Draws(NamedTuple):
    standardised: Array  # η, shape (subjects, dimension, draws)
    log_weights: Array  # a subject's add up to its likelihood
    log_control: Array  # the same rule's estimate of a normal's integral, which is truly 1
    control_error: Array  # and the error in its estimate of that normal's mean


def unbiased_draws(integral: Integral, vector: Array, count: int) -> Draws:
    """`count` from each proposal, and some more from the prior."""
    mean, factor = integral.proposal(vector)
    defensive = count // _DRAWS_PER_DEFENSIVE_DRAW
    sizes = integral.subjects, integral.dimension
    mixtures, members = integral.mixtures, integral.mixtures.members
    from_proposal = nodes.logistic_points(*sizes, count, integral.rng)
    from_proposal[members] = mixtures.draw(count, integral.rng)
    from_prior = nodes.antithetic(ndtri(nodes.shifted_sobol(*sizes, defensive // 2, integral.rng)))
    draws = np.concatenate([mean + factor @ from_proposal, from_prior], axis=2)

    in_proposal_units = np.linalg.inv(factor) @ (draws - mean)
    log_volume = np.linalg.slogdet(factor).logabsdet[:, None]
    log_proposal = integral.log_proposal_density(in_proposal_units)
    log_prior = log_normal_density(draws)
    log_mixture = np.logaddexp(
        np.log(count) + log_proposal - log_volume, np.log(defensive) + log_prior
    )
    effects, _, errors = integral.population.structure.split(vector)
    own = integral.population.log_likelihoods(effects, errors, integral.latent(vector, draws)).T
    control_weights = log_normal_density(in_proposal_units) - log_volume - log_mixture
    log_control, control_error = log_sum_exp(control_weights), _mean(draws - mean, control_weights)
    log_control[members] = control_error[:, members] = 0  # no normal is like their posteriors
    return Draws(draws, own + log_prior - log_mixture, log_control, control_error)


def _mean(draws: Array, log_weights: Array) -> Array:
    """Shape (dimension, subjects)."""
    return np.einsum("sad,sd->as", draws, np.exp(log_weights - log_sum_exp(log_weights)[:, None]))


def reported_likelihood(integral: Integral, vector: Array) -> tuple[float, float, Array]:
    """The log-likelihood, its Monte Carlo standard error, and the posterior means of η."""
    target = max(_TARGET_ERROR, _TARGET_ERROR_PER_SUBJECT * np.sqrt(integral.subjects))
    count, repeats = integral.draws // 2, []
    while True:
        repeats += [_repeat(integral, vector, count) for _ in range(_REPEATS)]
        value, error, means = _from_repeats(repeats)
        largest = _GROWTH * count * integral.population.rows > _MAX_PREDICTIONS
        if error < target or largest or len(repeats) >= _MAX_REPEATS:
            return value, error, means
        if not error < _NEAR_TARGET * target:
            count, repeats = _GROWTH * count, []


def _repeat(integral: Integral, vector: Array, count: int) -> tuple[Array, Array, Array]:
    """Each subject's log-likelihood, its control, and its mean of η, from one set of draws."""
    draws = unbiased_draws(integral, vector, count)
    mean = _mean(draws.standardised, draws.log_weights) - draws.control_error
    return log_sum_exp(draws.log_weights), draws.log_control, mean


def _from_repeats(repeats: list[tuple[Array, Array, Array]]) -> tuple[float, float, Array]:
    """Dividing by the control removes most of the noise, and for a linear model all of it."""
    likelihoods, controls, means = map(list, zip(*repeats, strict=True))
    (pooled, ratios), (control, control_ratios) = map(_pooled, (likelihoods, controls))
    # By the delta method, a logarithm's error is the relative error of its argument.
    error = np.sqrt((ratios - control_ratios).var(axis=0, ddof=1).sum() / len(repeats))
    mean = np.mean(np.nan_to_num(means) * ratios[:, None], axis=0)
    return float((pooled - control).sum()), float(error), mean


def _pooled(logs: list[Array]) -> tuple[Array, Array]:
    """The logarithm of the repeats' mean, and each repeat as a multiple of that mean."""
    pooled = log_sum_exp(np.transpose(logs)) - np.log(len(logs))
    return pooled, np.exp(logs - pooled)
