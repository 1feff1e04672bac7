"""The log-likelihood by importance sampling, as a smooth function of the parameters.

Write a subject's latent values as φ = Cβ + Λη, with η standard normal. With draws ηₘ from a
proposal q, its likelihood is

    p(y) = ∫ p(y | η) N(η; 0, I) dη ≈ meanₘ p(y | ηₘ) N(ηₘ; 0, I) / q(ηₘ)

q is placed by a Laplace approximation, the prior times a quadratic fit to the subject's own
log-likelihood, and corrected by the posterior's measured moments. See Pinheiro and Bates (1995),
"Approximations to the log-likelihood function in the nonlinear mixed-effects model", Journal of
Computational and Graphical Statistics 4.

The standardised draws stay fixed while the parameters vary (common random numbers), so finite
differences see no noise. For a linear model the result is exact.
"""

from copy import copy
from functools import partial

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.mixtures import Mixtures
from stochapprox.em._mixed_effects.nodes import (
    Nodes,
    log_logistic_density,
    log_normal_density,
    log_sum_exp,
)
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.quadratic_fit import QuadraticFit

# The draws
_DRAWS_PER_DIMENSION = 12  # at first, and enough to match the normal's covariance exactly
_MIN_DRAWS = 32
_CHEAP_PREDICTIONS = 1 << 15  # a small study gets more draws, since so many cost next to nothing
_TARGET_NOISE = 0.01  # in each subject's log-likelihood: the draws double until it is reached,
_MAX_DRAWS = 1024  # or until this limit on time,
_MAX_CHECKING_DRAWS = 4096  # which a failed check of the estimates may pass,
_MAX_PREDICTIONS = 1 << 14  # or for subjects with many rows this one, for each subject,
_MAX_NUMBERS = 1 << 24  # or this one on memory: 128 MB in an array

# The proposals
_MIXTURE_DRAWS = 256  # if so many leave too much noise, the subjects to blame get mixtures:
_UNEVEN_WEIGHTS = 1.1  # those whose squared weights add up to this much more than a normal's
_MIXTURE_ROUNDS = 2
_MIN_STEP_FRACTION = 1e-2  # of the first steps, so that differences survive a variance of zero
_OVERSHOOT = 5  # in log density
_REFITS_OF_ALL = 2  # later ones are of the subjects that have not settled
_MAX_REFITS = 20
_SETTLED_OFFSET = 0.2  # standard deviations from a proposal's mean to its posterior's,
_SETTLED_EXCESS = 0.5  # and the excess of its squared weights over a normal's,
_MAX_UNSETTLED = 0.005  # for all but this share of subjects: in a large study, some never settle


class Integral:
    """Call it on a vector that `Structure` lays out, for the log-likelihood there.

    `centres` and `steps`, of shape (dimension, subjects), are the points and the finite-difference
    steps of the quadratic fits: roughly each posterior's mean, and half its standard deviation.
    """

    def __init__(
        self, population: Population, centres: Array, steps: Array, rng: Generator
    ) -> None:
        self.population = population
        self.centres = centres.copy()
        self.steps = steps.copy()
        self.least_steps = _MIN_STEP_FRACTION * steps
        self.rng = rng
        self.dimension, self.subjects = centres.shape
        self.identity = np.eye(self.dimension)
        self.quadratic_fit = QuadraticFit(self.dimension)

        # From each Laplace approximation to the measured posterior, in the former's own units.
        self.mean_correction: Array = np.zeros((self.subjects, self.dimension, 1))
        self.scale_correction: Array = np.tile(self.identity, (self.subjects, 1, 1))

        self.mixtures = Mixtures(self.dimension)

        cheap = min(_CHEAP_PREDICTIONS // population.rows, _MIXTURE_DRAWS)
        least = max(_DRAWS_PER_DIMENSION * self.dimension, _MIN_DRAWS, cheap)
        self.draws = 1 << (least - 1).bit_length()  # Sobol points need a power of two
        self.redraw()

    def __call__(self, vector: Array) -> float:
        try:
            total = self.by_subject(vector).sum()
        except np.linalg.LinAlgError:  # only at absurd parameters
            return -np.inf
        return float(total) if total < np.inf else -np.inf

    def by_subject(self, vector: Array, nodes: Nodes | None = None) -> Array:
        _, log_weights, _ = self._weighted_draws(vector, nodes or self.nodes)
        return log_sum_exp(log_weights)

    def _new_nodes(self, draws: int) -> Nodes:
        nodes = Nodes.drawn(self.subjects, self.dimension, draws, self.rng)
        if len(members := self.mixtures.members):
            own = self._mixture_nodes(draws)
            nodes.points[members], nodes.log_factors[members] = own.points, own.log_factors
        return nodes

    def _mixture_nodes(self, draws: int) -> Nodes:
        points = self.mixtures.draw(draws, self.rng)
        return Nodes(points, -self.mixtures.log_density(points) - np.log(draws))

    def _laplace(self, vector: Array) -> tuple[Array, Array]:
        """The mean of η in the Laplace approximation, and a triangular factor of its covariance.

        With the quadratic fit's gradient g and information J at the centre c,

            precision = I + ΛᵀJΛ        mean = precision⁻¹ Λᵀ(g + J(c − Cβ))
        """
        effects, cholesky, errors = self.population.structure.split(vector)
        log_likelihoods = partial(self.population.log_likelihoods, effects, errors)
        gradient, information = self.quadratic_fit(log_likelihoods, self.centres, self.steps)
        scaled = cholesky / self.steps.T[..., None]  # Λ, in units of each subject's steps
        offsets = (self.centres - self.population.means(effects)) / self.steps
        precision = self.identity + scaled.mT @ information @ scaled
        whitener = np.linalg.inv(np.linalg.cholesky(precision))
        gradient_at_zero = scaled.mT @ (gradient + information @ offsets.T[..., None])
        factor = whitener.mT
        return factor @ (whitener @ gradient_at_zero), factor

    def proposal(self, vector: Array) -> tuple[Array, Array]:
        """Each subject's mean of η, and a factor of its covariance."""
        laplace_mean, laplace_factor = self._laplace(vector)
        mean = laplace_mean + laplace_factor @ self.mean_correction
        return mean, laplace_factor @ self.scale_correction

    def log_proposal_density(self, points: Array) -> Array:
        """At points in the units of `proposal`."""
        members = self.mixtures.members
        densities = log_logistic_density(points)
        densities[members] = self.mixtures.log_density(points[members])
        return densities

    def placed(self, vector: Array, nodes: Nodes) -> tuple[Array, Array, Array]:
        """The draws of η, their log weights without p(y | η), and the proposal's factor."""
        mean, factor = self.proposal(vector)
        draws = mean + factor @ nodes.points
        log_jacobian = np.linalg.slogdet(factor).logabsdet[:, None]
        return draws, nodes.log_factors + log_jacobian + log_normal_density(draws), factor

    def latent(self, vector: Array, draws: Array) -> Array:
        """φ for these draws of η, in the layout of `Population`."""
        effects, cholesky, _ = self.population.structure.split(vector)
        return self.population.means(effects)[:, None] + (cholesky @ draws).transpose(1, 2, 0)

    def _weighted_draws(self, vector: Array, nodes: Nodes) -> tuple[Array, Array, Array]:
        """As `placed`, but a subject's weights add up to its likelihood."""
        effects, _, errors = self.population.structure.split(vector)
        draws, log_weights, factor = self.placed(vector, nodes)
        own = self.population.log_likelihoods(effects, errors, self.latent(vector, draws))
        return draws, log_weights + own.T, factor

    def _posterior_moments(self, vector: Array) -> tuple[Array, Array, Array]:
        """η's mean and its second moment about the proposal's, by importance sampling.

        Also the misfit, which is above 1 if the two means are far apart, or few draws count.
        """
        # A proposal that was fitted to the integral's own nodes would bias it, by an amount that
        # adds up over the subjects.
        nodes = self._new_nodes(self.draws)
        draws, log_weights, factor = self._weighted_draws(vector, nodes)
        weights = np.exp(log_weights - log_sum_exp(log_weights)[:, None])
        weights = np.nan_to_num(weights, nan=1 / self.draws)[:, None]  # if no draw is possible
        mean = (draws * weights).sum(axis=2, keepdims=True)
        deviations = draws - mean
        covariance = (deviations * weights) @ deviations.mT
        # Few effective draws say little, so shrink towards the proposal's own covariance.
        effective_size = 1 / np.square(weights).sum(axis=2, keepdims=True)
        shrinkage = 1 / (1 + effective_size / (self.dimension + 1))
        covariance += shrinkage * (factor @ factor.mT - covariance)
        move = mean - draws.mean(axis=2, keepdims=True)
        # A proposal that is far off sees only its posterior's edge, and would narrow to a crawl.
        covariance += move @ move.mT
        offsets = abs(np.linalg.solve(factor, move)).max(axis=(1, 2))
        excess = _unevenness(nodes, log_weights) - 1
        return mean, covariance, np.fmax(offsets / _SETTLED_OFFSET, excess / _SETTLED_EXCESS)

    def fit_proposals(self, vector: Array, most_refits: int = _MAX_REFITS) -> None:
        """Match each proposal's mean and covariance to its posterior's, until they settle."""
        self._undo_overshoots(vector)
        for _ in range(min(most_refits, _REFITS_OF_ALL)):
            misfits = self._refit(vector)
        for _ in range(_REFITS_OF_ALL, most_refits):
            unsettled = np.flatnonzero(misfits > 1)
            if len(unsettled) <= _MAX_UNSETTLED * self.subjects:
                break
            part = self.of_subjects(unsettled)
            misfits[unsettled] = part._refit(vector)
            self.adopt(part, unsettled)
        self._fit_mixtures(vector)

    def _undo_overshoots(self, vector: Array) -> None:
        """Laplace's mean is a Newton step from the centre. If that leads far down, stay there."""
        effects, cholesky, errors = self.population.structure.split(vector)
        mean, factor = self._laplace(vector)
        centre = (np.linalg.pinv(cholesky) @ (self.centres - self.population.means(effects))).T
        both = np.concatenate([mean + factor @ self.mean_correction, centre[..., None]], axis=2)
        own = self.population.log_likelihoods(effects, errors, self.latent(vector, both))
        at_mean, at_centre = own + log_normal_density(both).T
        overshot = self._without_mixtures & (at_mean < at_centre - _OVERSHOOT)
        self.mean_correction[overshot] = np.linalg.solve(factor, both[..., 1:] - mean)[overshot]

    @property
    def _without_mixtures(self) -> Array:
        return ~np.isin(np.arange(self.subjects), self.mixtures.members)

    def _refit(self, vector: Array) -> Array:
        """Returns the misfits. A proposal with a mixture stays, as the mixture is in its units."""
        effects, cholesky, _ = self.population.structure.split(vector)
        plain = self._without_mixtures
        mean, covariance, misfits = self._posterior_moments(vector)
        self.posterior_covariances = covariance
        centres = self.population.means(effects) + (cholesky @ mean)[..., 0].T
        latent_variances = np.einsum("ab,sbc,ac->as", cholesky, covariance, cholesky)
        steps = np.maximum(np.sqrt(latent_variances) / 2, self.least_steps)
        self.centres = np.where(plain, centres, self.centres)
        self.steps = np.where(plain, steps, self.steps)
        laplace_mean, laplace_factor = self._laplace(vector)
        factor = np.linalg.cholesky(covariance)
        self.mean_correction[plain] = np.linalg.solve(laplace_factor, mean - laplace_mean)[plain]
        self.scale_correction[plain] = np.linalg.solve(laplace_factor, factor)[plain]
        return np.where(plain, misfits, 0.0)

    def _fit_mixtures(self, vector: Array) -> None:
        if len(members := self.mixtures.members):
            part = self.of_subjects(members)
            for _ in range(_MIXTURE_ROUNDS):
                nodes = self._mixture_nodes(self.draws)
                self.mixtures.refit(nodes.points, part._weighted_draws(vector, nodes)[1])
            self.redraw()

    def adapt(self, vector: Array) -> None:
        """Fit the proposals to the posteriors at these parameters, and choose the draws' number.

        `noise` is then the Monte Carlo standard deviation of a subject's log-likelihood.
        """
        self.fit_proposals(vector)
        while True:
            rules = self.nodes, self._new_nodes(self.draws)
            weights = [self._weighted_draws(vector, nodes)[1] for nodes in rules]
            present, independent = map(log_sum_exp, weights)
            self.noise = float(np.sqrt(np.mean((present - independent) ** 2) / 2))
            if self.noise <= _TARGET_NOISE:
                return
            if self.draws >= _MIXTURE_DRAWS:
                uneven = np.maximum(*map(_unevenness, rules, weights)) > _UNEVEN_WEIGHTS
                self.mixtures.add(np.flatnonzero(uneven), self.rng)
            if not self.double_draws(vector, _MAX_DRAWS):
                self._fit_mixtures(vector)
                return

    def double_draws(self, vector: Array, most: int = _MAX_CHECKING_DRAWS) -> bool:
        """Unless that would pass a limit."""
        numbers = self.draws * max(self.subjects * self.dimension, self.population.rows)
        for_each_subject = self.draws * self.population.rows / self.subjects
        if self.draws >= most or for_each_subject >= _MAX_PREDICTIONS or numbers >= _MAX_NUMBERS:
            return False
        self.draws *= 2
        self.redraw()
        self.fit_proposals(vector, most_refits=1)
        return True

    def finer(self) -> "Integral":
        """The same proposals, with twice as many draws, all new."""
        other = copy(self)
        other.draws *= 2
        other.redraw()
        return other

    def redraw(self) -> None:
        self.nodes = self._new_nodes(self.draws)

    def of_subjects(self, chosen: Array) -> "Integral":
        """These subjects alone, with as many draws, and without their mixtures."""
        part = copy(self)
        part.population, part.subjects = self.population.of_subjects(chosen), len(chosen)
        part.mixtures = Mixtures(self.dimension)
        part.least_steps = self.least_steps[:, chosen]
        part.centres, part.steps = self.centres[:, chosen], self.steps[:, chosen]
        part.mean_correction = self.mean_correction[chosen]
        part.scale_correction = self.scale_correction[chosen]
        part.redraw()
        return part

    def adopt(self, part: "Integral", subjects: Array) -> None:
        """Take the proposals of `part`, which has just these subjects, and drop their mixtures."""
        self.centres[:, subjects], self.steps[:, subjects] = part.centres, part.steps
        self.mean_correction[subjects] = part.mean_correction
        self.scale_correction[subjects] = part.scale_correction
        if np.isin(subjects, self.mixtures.members).any():
            self.mixtures.remove(subjects)
            self.redraw()


def _unevenness(nodes: Nodes, log_weights: Array) -> Array:
    """Each subject's sum of squared weights, over that of a normal posterior on these nodes."""
    own, normal = (
        log_sum_exp(2 * logs) - 2 * log_sum_exp(logs)
        for logs in (log_weights, nodes.log_factors + log_normal_density(nodes.points))
    )
    return np.exp(own - normal)
