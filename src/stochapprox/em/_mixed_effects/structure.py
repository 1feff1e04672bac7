"""Which parameters a model has, and where each sits in the vector that is fitted.

That vector holds, in order: each parameter's value on its link scale at the mean covariates; a
coefficient for each standardised term; the free entries of the Cholesky factor Λ, where ΛΛᵀ is the
covariance of the random effects; and the outcomes' errors. The last two kinds may have either sign,
so a variance of zero is no boundary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from stochapprox._arguments import Array
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects.covariates import Term  # pickled fits look for it here

FROM_LINK = {"identity": np.asarray, "log": np.exp, "logit": expit}
TO_LINK = {"identity": np.asarray, "log": np.log, "logit": logit}


@dataclass(frozen=True)
class Structure:
    links: dict[str, str]  # by parameter
    random: list[str]  # the parameters that vary between subjects
    full: bool  # whether all the random effects of a level are correlated
    terms: list[Term]
    error_names: list[str]
    blocks: Sequence[Sequence[str]] = ()  # otherwise, the sets of them that are
    held: Sequence[str] = ()  # of `names`, those that are not fitted
    occasions: Sequence[tuple[str, Sequence[str]]] = ()  # each column, and what varies by it

    @cached_property
    def effects(self) -> int:
        """How many fixed effects there are."""
        return len(self.links) + len(self.terms)

    @cached_property
    def owners(self) -> Array:
        """The index of the parameter that each fixed effect acts on."""
        names = list(self.links)
        owners = names + [term.parameter for term in self.terms]
        return np.array([names.index(name) for name in owners])

    @cached_property
    def variates(self) -> list[str]:
        """The names of Λ's rows: "CL" between subjects, and "CL|OCC" between occasions."""
        by_occasion = [f"{name}|{column}" for column, names in self.occasions for name in names]
        return [*self.random, *by_occasion]

    @cached_property
    def levels(self) -> Array:
        """Of each variate: 0 for subjects, and from 1 on for the columns of occasions."""
        sizes = [len(self.random), *(len(names) for _, names in self.occasions)]
        return np.arange(len(sizes)).repeat(sizes)

    @cached_property
    def varied(self) -> Array:
        """The index of the parameter that each variate acts on."""
        names = [*self.random, *(name for _, each in self.occasions for name in each)]
        return np.array([list(self.links).index(name) for name in names])

    @cached_property
    def correlated(self) -> Array:
        """For each pair of random effects, whether Ω has that entry."""
        pairs = np.eye(len(self.variates), dtype=bool) | self.full
        for block in self.blocks:
            members = np.isin(self.variates, block)
            pairs |= np.outer(members, members)
        return pairs & np.equal.outer(self.levels, self.levels)

    @property
    def partners(self) -> dict[str, list[str]]:
        """By random effect, those of its block."""
        pairs = zip(self.variates, self.correlated, strict=True)
        return {name: sorted(np.array(self.variates)[block].tolist()) for name, block in pairs}

    @cached_property
    def free(self) -> Array:
        """For each entry of the vector, whether it is fitted."""
        return np.array([name not in self.held for name in self.names])

    @cached_property
    def entries(self) -> tuple[Array, Array]:
        """The rows and the columns of Λ's free entries."""
        rows, columns = np.nonzero(np.tril(self.correlated))
        return rows, columns

    def design(self, table: Table) -> Array:
        """What multiplies each fixed effect, shape (effects, rows)."""
        intercepts = [np.ones(len(table.subjects))] * len(self.links)
        return np.array(intercepts + [term.values(table) for term in self.terms])

    def split(self, vector: Array) -> tuple[Array, Array, Array]:
        """The fixed effects, Λ and the errors."""
        size = len(self.variates)
        end = self.effects + len(self.entries[0])
        cholesky = np.zeros((size, size))
        cholesky[self.entries] = vector[self.effects : end]
        return vector[: self.effects], cholesky, vector[end:]

    def join(self, effects: Array, cholesky: Array, errors: Array) -> Array:
        return np.concatenate([effects, cholesky[self.entries], errors])

    @cached_property
    def names(self) -> list[str]:
        """Of the reported quantities."""
        pairs = [(self.variates[i], self.variates[j]) for i, j in zip(*self.entries, strict=True)]
        covariances = [f"var({a})" if a == b else f"cov({b}, {a})" for a, b in pairs]
        errors = [
            name if name.startswith("width(") else f"sd({name} error)" for name in self.error_names
        ]
        return [*self.links, *(term.name for term in self.terms), *covariances, *errors]

    def reported(self, vector: Array) -> Array:
        """Effects in the covariates' own units, still on the link scale; covariances; errors."""
        effects, cholesky, errors = self.split(vector)
        effects = effects.copy()
        for index, term in enumerate(self.terms, len(self.links)):
            effects[index] /= term.scale
            effects[self.owners[index]] -= effects[index] * term.centre
        return self.join(effects, cholesky @ cholesky.T, abs(errors))

    def natural(self, reported: Array) -> Array:
        """The reported quantities, with each typical value taken back from its link scale."""
        values = reported.copy()
        for index, link in enumerate(self.links.values()):
            values[index] = FROM_LINK[link](values[index])
        return values
