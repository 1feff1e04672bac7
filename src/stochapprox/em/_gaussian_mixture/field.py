"""The E-step on a source of rows, and EM's mean field on the sufficient statistics."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._solver.finite_sums import Indices
from stochapprox.em._finite_sum_em import EMTerms
from stochapprox.em._gaussian_mixture.e_step import MOMENTS, NOTHING, e_step
from stochapprox.em._gaussian_mixture.m_step import factorise, m_step, try_to_factorise
from stochapprox.em._gaussian_mixture.objective import MixtureObjective
from stochapprox.em._gaussian_mixture.parameters import Components, diagonal, outer
from stochapprox.em._gaussian_mixture.sources import Source


def _sums(rows: Array, weights: Array, *arguments: Any) -> tuple[Any, ...]:
    return e_step(rows, weights, *arguments)[:4]


class MixtureField(EMTerms):
    """h(s) = E-step(M-step(s)) − s. `indices` of None stand for all the rows.

    The solver's x holds s as its only row. With zᵢₖ = (xᵢ − originₖ) / scales, s is in turn

        s⁰ₖ = meanᵢ rᵢₖ        s¹ₖ = meanᵢ rᵢₖ zᵢₖ        s²ₖ = meanᵢ rᵢₖ zᵢₖ zᵢₖᵀ

    or only the diagonal of s², if the covariances are diagonal. Each origin is fixed near its
    component, so that no offset in the data can cancel the digits of a covariance.
    """

    def __init__(
        self,
        source: Source,
        objective: MixtureObjective,
        origins: Array,
        scales: Array,
        any_missing: bool,
    ) -> None:
        self.source = source
        self.objective = objective
        self.origins = origins
        self.scales = scales
        self.any_missing = any_missing
        self.count = source.count
        self.value = -math.inf  # of the objective, at the latest full pass
        self.rows_read = 0
        # SPIDER validates each iterate, and then uses it in two steps.
        self._recent_m_steps: deque[tuple[Array, Components]] = deque(maxlen=2)

    def _averages(self, components: Components, indices: Indices | None, task: int) -> list[Any]:
        """The objective and the moments: the sums of each piece, over the rows' weight."""
        gaussians, penalty = factorise(components, self.objective, self.any_missing)
        pieces = iter(self.source.map(_sums, indices, gaussians, task))
        totals: Sequence[Any] = next(pieces)
        for sums in pieces:
            totals = [total + added for total, added in zip(totals, sums, strict=True)]
        self.rows_read += self.count if indices is None else len(indices)
        weight = self.source.total_weight if indices is None else len(indices)
        log_likelihood, *moments = (total / weight for total in totals)
        if indices is None:
            self.value = log_likelihood - penalty
        return [log_likelihood - penalty, *moments]

    def evaluate(self, components: Components, indices: Indices | None) -> float:
        """The objective on those rows."""
        return float(self._averages(components, indices, NOTHING)[0])

    def iteration(self, components: Components) -> Components:
        """Plain EM, which needs no fixed origins."""
        _, totals, firsts, seconds = self._averages(components, None, MOMENTS)
        return m_step(totals, firsts, seconds, components.means, self.objective)

    def e_step(self, components: Components, indices: Indices | None) -> Array:
        """The statistics s, averaged over those rows."""
        _, totals, firsts, seconds = self._averages(components, indices, MOMENTS)
        features = len(self.scales)
        seconds = seconds[:, :features, :features]
        if components.has_matrices:
            seconds = np.where(np.tri(features, dtype=bool), seconds, seconds.mT)
        return self._packed(components.means, totals, firsts, seconds)

    def m_step(self, statistics: Array) -> Components:
        count, features = self.origins.shape
        totals, firsts, seconds = np.split(statistics, [count, count * (1 + features)])
        return m_step(
            totals.copy(),  # Numba would compile again for the solver's read-only array
            firsts.reshape(count, features) * self.scales,
            seconds.reshape(count, -1, features) * outer(self.scales, self.objective.has_matrices),
            self.origins,
            self.objective,
        )

    def statistics(self, components: Components) -> Array:
        """Those whose M-step gives these components."""
        weights, means, covariances = components
        floor, _, prior, scale = self.objective[:4]
        own = weights[:, None, None]
        seconds = (own + prior) * covariances - prior * scale
        seconds -= own * diagonal(floor, components.has_matrices)
        return self._packed(means, weights, np.zeros_like(means), seconds)

    def _packed(self, means: Array, totals: Array, firsts: Array, seconds: Array) -> Array:
        """s, from moments about the `means` in the data's own units."""
        matrices, shifts = self.objective.has_matrices, means - self.origins
        shifted = firsts + totals[:, None] * shifts
        if matrices:
            seconds = seconds + firsts[:, :, None] * shifts[:, None]
            seconds += shifts[:, :, None] * shifted[:, None]
        else:
            seconds = seconds + (shifts * (firsts + shifted))[:, None]
        seconds /= outer(self.scales, matrices)
        return np.concatenate([totals, (shifted / self.scales).ravel(), seconds.ravel()])

    def _components(self, x: Array) -> Components:
        for iterate, components in self._recent_m_steps:
            if iterate is x:
                return components
        components = self.m_step(x[0])
        self._recent_m_steps.append((x, components))
        return components

    def batch(self, rng: Generator, size: int) -> Indices:
        return self.source.draw(rng, size)

    def mean(self, x: Array, indices: Indices | None) -> Array:
        return self.e_step(self._components(x), indices) - x

    def mean_of_all(self, x: Array) -> Array:
        return self.mean(x, None)

    def valid(self, x: Array) -> bool:
        """No weight is negative, and every covariance has a Cholesky factor."""
        if not (x[0, : len(self.origins)] >= 0).all():
            return False
        return try_to_factorise(self._components(x), self.objective, False)[-1] < 0
