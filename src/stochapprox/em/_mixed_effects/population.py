"""The model on one study, for many draws of every subject's parameters at once."""

from collections.abc import Iterator
from copy import copy

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.outcomes import Outcome
from stochapprox.em._mixed_effects.structure import FROM_LINK, Structure
from stochapprox.em._mixed_effects.study import Study, Values

_NUMBERS_AT_A_TIME = 12_000  # the model's temporary arrays then stay in cache


class Population:
    """`latent` has shape (random parameters, draws, subjects), on the link scale.

    It includes the terms that are constant within each subject.

    Attributes
    ----------
    table
        The rows that are predicted.
    design, subject_design
        What multiplies each fixed effect, at each row that the model reads and for each subject.
    in_mean
        Which effects only shift the latent values' mean. The rest act on the model directly.
    acts_on
        The same for each random parameter alone, shape (random parameters, effects).
    shear, origin
        Typical values gain shear @ (values − origin). That takes nearly collinear parameters
        apart while they are fitted, as centring does for a covariate; see `start`.
    """

    def __init__(self, study: Study, structure: Structure, outcome: Outcome) -> None:
        self.study = study
        self.structure = structure
        self.table = study.predicted
        self.outcome = outcome
        self.subjects = len(self.table.labels)
        self.rows = len(self.table.subjects)

        read = study.table
        count = len(structure.links)
        self.design = structure.design(read)
        self.subject_design = self.design[:, read.firsts]
        constant_within = (self.design == self.subject_design[:, read.subjects]).all(axis=1)
        self.in_mean = constant_within & np.isin(structure.owners, structure.random_indices)
        self.acts_on = self.in_mean & np.equal.outer(structure.random_indices, structure.owners)
        owned = np.equal.outer(range(count), structure.owners)
        self._direct_by_subject = list(map(np.flatnonzero, owned & constant_within & ~self.in_mean))
        self._direct_by_row = list(map(np.flatnonzero, owned & ~constant_within))
        self.draws_predicted = 0
        self.shear = np.zeros((count, count))
        self.origin = np.zeros(count)

    def means(self, effects: Array) -> Array:
        """Of the latent values, shape (random parameters, subjects)."""
        return np.where(self.acts_on, effects, 0.0) @ self.subject_design

    def unsheared(self, vector: Array) -> Array:
        """The vector that `Structure` reports, for one that is being fitted."""
        plain = vector.copy()
        plain[: len(self.origin)] += self._offsets(vector)
        return plain

    def _offsets(self, effects: Array) -> Array:
        return self.shear @ (effects[: len(self.origin)] - self.origin)

    def parameter_values(self, effects: Array, latent: Array) -> tuple[Values, Values]:
        """Those with one value for each subject, and those that change from row to row."""
        latent_of = dict(zip(self.structure.random, latent, strict=True))
        offsets = self._offsets(effects)
        by_subject, by_row = {}, {}
        for index, (name, link) in enumerate(self.structure.links.items()):
            values = latent_of.get(name, 0) + offsets[index]
            if len(direct := self._direct_by_subject[index]):
                values = values + effects[None, direct] @ self.subject_design[direct]
            if len(direct := self._direct_by_row[index]):
                values = values.repeat(self.study.table.counts, axis=1)
                by_row[name] = FROM_LINK[link](values + effects[direct] @ self.design[direct])
            else:
                by_subject[name] = FROM_LINK[link](values)
        return by_subject, by_row

    def predict(self, effects: Array, latent: Array) -> Array:
        """Shape (draws, rows)."""
        prediction = np.asarray(self.study.predict(*self.parameter_values(effects, latent)))
        shape = (latent.shape[1], self.rows)
        self.draws_predicted += shape[0]
        allowed = (shape, (1, self.rows), (self.rows,))
        if prediction.dtype.kind not in "biuf" or prediction.shape not in allowed:
            raise ValueError(
                f"the model must return a real prediction for each draw and row, shape {shape}, "
                f"but returned {prediction.dtype} of shape {prediction.shape}"
            )
        return prediction if prediction.shape == shape else np.broadcast_to(prediction, shape)

    def log_densities(
        self, effects: Array, errors: Array, latent: Array, prediction: Array | None = None
    ) -> Array:
        """Of each row. The `prediction` from these effects and latent values may be known."""
        if prediction is None:
            prediction = self.predict(effects, latent)
        parameters = None
        if self.outcome.reads_parameters:
            parameters = self.study.at_predicted_rows(*self.parameter_values(effects, latent))
        return self.outcome.log_density(prediction, errors, parameters)

    def log_likelihoods(
        self, effects: Array, errors: Array, latent: Array, prediction: Array | None = None
    ) -> Array:
        """Of each subject's rows, shape (draws, subjects); −∞ wherever the model is undefined."""
        sums = np.empty(latent.shape[1:])
        for part in self.parts(len(sums)):
            known = None if prediction is None else prediction[part]
            log_densities = self.log_densities(effects, errors, latent[:, part], known)
            sums[part] = np.add.reduceat(log_densities, self.table.firsts, axis=1)
        return np.where(sums < np.inf, sums, -np.inf)

    def parts(self, draws: int) -> Iterator[slice]:
        """As many draws as are best taken at a time."""
        length = max(_NUMBERS_AT_A_TIME // self.rows, 1)
        return (slice(first, first + length) for first in range(0, draws, length))

    def of_subjects(self, chosen: Array) -> "Population":
        return _Subpopulation(self, chosen)


class _Subpopulation(Population):
    """Some of the subjects, for their `means` and `log_likelihoods` alone."""

    def __init__(self, whole: Population, chosen: Array) -> None:
        self.whole, self.chosen = copy(whole), chosen
        self.whole.study = whole.study.sparing_all_but(chosen)
        self.structure, self.acts_on = whole.structure, whole.acts_on
        self.subject_design = whole.subject_design[:, chosen]
        self.subjects = len(chosen)
        spared = self.whole.study is not whole.study
        self.rows = int(whole.table.counts[chosen].sum()) if spared else whole.rows

    def log_likelihoods(
        self, effects: Array, errors: Array, latent: Array, prediction: Array | None = None
    ) -> Array:
        padded = self.whole.means(effects)[:, None].repeat(latent.shape[1], axis=1)
        padded[..., self.chosen] = latent
        return self.whole.log_likelihoods(effects, errors, padded)[:, self.chosen]

    def of_subjects(self, chosen: Array) -> Population:
        return self.whole.of_subjects(self.chosen[chosen])
