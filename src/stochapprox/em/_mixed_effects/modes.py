"""A search for subjects whose posterior has a second mode, which a fit from one start misses."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.chains import Chains
from stochapprox.em._mixed_effects.integral import Integral
from stochapprox.em._mixed_effects.nodes import log_normal_density
from stochapprox.em._mixed_effects.population import Population

_SWEEPS = 25  # a chain need only come near a mode, since a proposal is then fitted there
_CHAINS_IN_ALL = 1500  # over all subjects, which limits the search's cost in a large study
_ROWS_IN_ALL = 20_000  # and the same for its rows
_MAX_CHAINS = 48  # for each subject
_VARIANCE_INFLATION = 1e-6  # so that perfectly correlated effects have a Cholesky factor
# In an integral's steps, each half a posterior standard deviation.
_PROPOSAL_SCALE = 4  # near the best for a random walk
_APART = 6  # closer points belong to the same mode
# In log density.
_MIN_VALLEY_DEPTH = 2  # two modes have a valley between them, and a long ridge has none
_MAX_DEFICIT = 10  # a mode this far below the known one holds no probability to speak of
_NEGLIGIBLE_DEFICIT = 6  # and in log probability, of a mode that need not be integrated
_LARGEST_LOG_WEIGHT = 3  # at a mode that the proposal reaches


def take_in_other_modes(integral: Integral, vector: Array) -> tuple[bool, Array]:
    """Whether any proposal changed; and each subject's probability in its lesser mode."""
    has_rival, centres = _rival_modes(integral, vector)
    shares = np.zeros(integral.subjects)
    if not len(suspects := np.flatnonzero(has_rival)):
        return False, shares
    known = integral.of_subjects(suspects)
    rival = Integral(known.population, centres[:, suspects], known.steps, integral.rng)
    rival.fit_proposals(vector)
    gains = rival.by_subject(vector) - integral.by_subject(vector)[suspects]
    distinct = _apart(known, rival.centres[:, None])[0] & np.isfinite(gains)

    # The rival's proposal, in the units of the known one.
    (mean, factor), (rival_mean, rival_factor) = known.proposal(vector), rival.proposal(vector)
    means = np.zeros_like(integral.mean_correction)
    factors = np.zeros_like(integral.scale_correction)
    means[suspects] = np.linalg.solve(factor, rival_mean - mean)
    factors[suspects] = np.linalg.solve(factor, rival_factor)
    reach = integral.log_proposal_density(means)[suspects, 0]
    log_volumes = np.linalg.slogdet(factors[suspects]).logabsdet
    peak = gains + log_normal_density(0 * mean)[:, 0] - log_volumes
    missed = distinct & (gains > -_NEGLIGIBLE_DEFICIT) & (peak - reach > _LARGEST_LOG_WEIGHT)

    replaces = missed & (gains > _NEGLIGIBLE_DEFICIT)
    integral.mixtures.cover(suspects[missed & ~replaces], means, factors, integral.rng)
    if replaces.any():
        integral.adopt(rival.of_subjects(np.flatnonzero(replaces)), suspects[replaces])
    integral.redraw()
    shares[suspects] = np.where(distinct, np.exp(np.minimum(gains, 0)), 0.0)
    return bool(missed.any()), np.minimum(shares, 1 - shares)


def _rival_modes(integral: Integral, vector: Array) -> tuple[Array, Array]:
    """Which subjects seem to have another mode; and for those, a point near it."""
    population = integral.population
    affordable = min(_CHAINS_IN_ALL // population.subjects, _ROWS_IN_ALL // population.rows)
    count = min(max(affordable, 1), _MAX_CHAINS)
    scales, least_deviations = _PROPOSAL_SCALE * integral.steps, integral.least_steps.min(axis=1)
    chains, log_posterior = chains_from_prior(
        population, vector, count, scales, least_deviations, _SWEEPS, integral.rng
    )
    known = integral.centres[:, None]
    at_known = log_posterior(known)
    at_chains = log_posterior(chains.latent)
    at_midpoints = log_posterior((chains.latent + known) / 2)
    beyond_valley = at_midpoints < np.minimum(at_known, at_chains) - _MIN_VALLEY_DEPTH
    high_enough = at_chains > at_known - _MAX_DEFICIT
    is_rival = _apart(integral, chains.latent) & beyond_valley & high_enough

    # Of several, the one that the proposal reaches least.
    effects, cholesky, _ = population.structure.split(vector)
    deviations = (chains.latent - population.means(effects)[:, None]).transpose(2, 0, 1)
    mean, factor = integral.proposal(vector)
    in_proposal_units = np.linalg.solve(factor, np.linalg.pinv(cholesky) @ deviations - mean)
    log_weights = at_chains - integral.log_proposal_density(in_proposal_units).T

    has_rival = np.any(is_rival, axis=0)
    best_chains = np.where(is_rival, log_weights, -np.inf).argmax(axis=0)
    return has_rival, chains.latent[:, best_chains, np.arange(integral.subjects)]


def chains_from_prior(
    population: Population,
    vector: Array,
    count: int,
    proposal_scales: Array,
    least_deviations: Array,
    sweeps: int,
    rng: Generator,
) -> tuple[Chains, Callable[[Array], Array]]:
    """So many for each subject, after so many sweeps; and the log density that they sample."""
    effects, cholesky, errors = population.structure.split(vector)
    means = population.means(effects)[:, None]
    # The chains must be able to move in every direction, even one with no variance.
    covariance = cholesky @ cholesky.T * (1 + _VARIANCE_INFLATION * np.eye(len(cholesky)))
    cholesky = np.linalg.cholesky(covariance + np.diag(least_deviations**2))

    noise = rng.standard_normal((len(cholesky), count, population.subjects))
    chains = Chains(population, means + np.tensordot(cholesky, noise, 1), proposal_scales)
    log_likelihoods = population.log_likelihoods(effects, errors, chains.latent)
    for _ in range(sweeps):
        log_likelihoods = chains.sweep(effects, cholesky, errors, log_likelihoods, rng)

    def log_posterior(latent: Array) -> Array:
        whitened = np.einsum("ab,bcs->acs", np.linalg.inv(cholesky), latent - means)
        log_prior = -np.square(whitened).sum(axis=0) / 2
        return log_prior + population.log_likelihoods(effects, errors, latent)

    return chains, log_posterior


def _apart(integral: Integral, latent: Array) -> Array:
    """Whether each draw is far from its subject's centre, shape (draws, subjects)."""
    distances = abs(latent - integral.centres[:, None]) / integral.steps[:, None]
    return distances.max(axis=0) > _APART
