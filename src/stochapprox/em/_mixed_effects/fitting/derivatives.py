"""The gradient and the Hessian of the log-likelihood, from one sample of the posteriors.

Each estimate moves some *inputs* of p(y | φ), in proportion to a multiplier x: a fixed effect moves
a latent value by its covariate, and an entry of Λ by a coordinate of η. Direct effects and errors
are inputs themselves. For such a term, with input r and multiplier x, a draw has the score

    s = x·uᵣ − ∂ᵣx        uᵣ = (Tᵀη)ᵣ + the slope of log p(y | φ) along the rest of that input

T is the part of an input that η takes up (see `transport`). Integration by parts moves that
derivative on to the prior, so it calls no model, and is smooth even where a lag time puts a kink in
the predictions. ∂ᵣx is the change of x that comes with it. The gradient is E s, and the Hessian is

    Cov(s, s′) + E[x·x′·(H − TᵀT)ᵣᵣ′] − ∂ᵣ′x·E[x′uᵣ] − ∂ᵣx′·E[x·uᵣ′] + ∂ᵣ′x·∂ᵣx′

where H has the second derivatives of log p(y | φ). With T = Λ⁻¹ this is the identity of Louis
(1982), "Finding the observed information matrix when using the EM algorithm", Journal of the Royal
Statistical Society B 44.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.differences import gradient_and_hessian, stencil
from stochapprox.em._mixed_effects.population import Cohort
from stochapprox.em._mixed_effects.sampling.draws import Draws
from stochapprox.em._mixed_effects.sampling.transport import Transport

_NO_WEIGHT = 1e-14  # a draw below this may have derivatives that overflow


class Derivatives(NamedTuple):
    """By all the entries of the vector. Those that are held have no meaning."""

    scores: Array  # each subject's gradient
    complete: Array  # the information if the draws were data
    missing: Array  # what their being unknown takes from that

    @property
    def information(self) -> Array:
        return self.complete - self.missing


def direct_inputs(cohort: Cohort) -> Array:
    """The entries of the vector that are fitted, and act on p(y | φ) with φ held."""
    structure = cohort.structure
    no_entries = np.zeros_like(structure.correlated)
    errors = np.ones(len(structure.error_names), bool)
    return np.flatnonzero(
        structure.join(cohort.population.is_direct, no_entries, errors) & structure.free
    )


def derivatives(draws: Draws, transport: Transport, steps: Array, loose_step: float) -> Derivatives:
    """`steps` are the finite differences' steps in the `direct_inputs`."""
    cohort = draws.batch.cohort
    slopes, bends = _differenced(draws, loose_step * transport.loose, steps)
    weights = draws.weights
    slopes[:, weights < _NO_WEIGHT] = bends[:, :, weights < _NO_WEIGHT] = 0

    dimension, loose = transport.loose.shape
    in_steps = np.zeros((loose + len(steps), dimension + len(steps)))  # a unit move of each input
    in_steps[:loose, :dimension] = transport.to_loose / loose_step
    in_steps[loose:, dimension:] = np.diag(1 / steps)
    uptake = np.zeros((dimension + 1, dimension + len(steps)))  # T, with a last row for constants
    uptake[:dimension, :dimension] = transport.to_standardised

    inputs, coordinates, x, to_vector = _terms(cohort, draws.points)
    flat = weights.ravel()
    points = draws.points.swapaxes(0, 1).reshape(dimension, -1)
    u = uptake[:-1].T @ points + in_steps.T @ slopes.reshape(len(slopes), len(flat))
    changes = uptake[coordinates][:, inputs]  # of each term's x, by each term's input
    scores = to_vector.T @ (x * u[inputs] - changes.diagonal()[:, None])
    scores = scores.reshape(-1, *weights.shape)
    by_subject = np.einsum("psd,sd->ps", scores, weights)
    deviations = ((scores - by_subject[..., None]) * np.sqrt(weights)).reshape(len(scores), -1)

    weighted = x * flat
    crossed = changes * (weighted @ u.T)[:, inputs].T
    hessian = len(weights) * changes * changes.T - crossed - crossed.T
    hessian -= (weighted @ x.T) * (uptake.T @ uptake)[np.ix_(inputs, inputs)]
    loadings = in_steps[:, inputs]
    for first, second in combinations_with_replacement(range(len(loadings)), 2):
        left, right = np.flatnonzero(loadings[first]), np.flatnonzero(loadings[second])
        block = (weighted[left] * bends[first, second].ravel()) @ x[right].T
        block *= np.outer(loadings[first, left], loadings[second, right])
        hessian[np.ix_(left, right)] += block
        if first != second:
            hessian[np.ix_(right, left)] += block.T
    return Derivatives(by_subject.T, -to_vector.T @ hessian @ to_vector, deviations @ deviations.T)


def _terms(cohort: Cohort, points: Array) -> tuple[Array, Array, Array, Array]:
    """For each term: its input, the coordinate of η that multiplies it or −1, and that multiplier
    at each draw. Last, the matrix that adds the terms up by the entries of the vector."""
    structure, dimension = cohort.structure, cohort.dimension
    _, places, _ = structure.split(np.arange(len(structure.names), dtype=float) + 1)
    same_unit = np.equal.outer(cohort.occasions, cohort.occasions)
    places = places[cohort.variates][:, cohort.variates] * same_unit
    rows, columns = np.nonzero(places)
    latents, effects = cohort.mean_pairs
    direct = direct_inputs(cohort)

    inputs = np.r_[rows, latents, dimension + np.arange(len(direct))]
    entries = np.r_[places[rows, columns].astype(int) - 1, effects, direct]
    coordinates = np.r_[columns, np.full(len(inputs) - len(columns), -1)]
    x = np.ones((len(inputs), len(points), points.shape[2]))
    x[: len(rows)] = points.swapaxes(0, 1)[columns]
    x[len(rows) : len(rows) + len(latents)] = cohort.mean_design.T[..., None]
    return inputs, coordinates, x.reshape(len(x), -1), np.eye(len(structure.names))[entries]


def _differenced(draws: Draws, loose: Array, steps: Array) -> tuple[Array, Array]:
    """The derivatives of log p(y | φ) at each draw, along `loose` and then the direct inputs."""
    cohort = draws.batch.cohort
    structure, size = cohort.structure, loose.shape[1] + len(steps)
    of_latent, of_direct = np.split(stencil(size), [loose.shape[1]], axis=1)
    vectors = np.tile(draws.vector, (len(of_direct), 1))
    vectors[:, direct_inputs(cohort)] += of_direct * steps
    effects = vectors[:, : structure.effects]
    errors = vectors[:, len(structure.names) - len(structure.error_names) :]

    # Points that differ only in their errors share one call of the model.
    sharing: dict[bytes, list[int]] = {}
    for point, key in enumerate(np.hstack([of_latent + 0.0, effects])):
        sharing.setdefault(key.tobytes(), []).append(point)
    values = np.empty((len(vectors), *draws.log_rule.shape))
    for points in sharing.values():
        latent = draws.latent + loose @ of_latent[points[0], :, None]
        values[points] = cohort.log_likelihoods(effects[points[0]], errors[points], latent)
    draws.log_likelihoods = values[0].copy()
    return gradient_and_hessian(values, size)
