"""Normalised prediction distribution errors."""

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.study import Study

_STUDIES_PER_ROW = 5  # of one subject: fewer would estimate its covariance too poorly


def normalised_errors(study: Study, observed: Array, simulated: Array, rng: Generator) -> Array:
    """For each row. `simulated` has shape (studies, rows), and NaN where the model is undefined.

    Each output is decorrelated alone, so that a misfit of one does not show in another.
    """
    table, errors = study.table, np.full(len(observed), np.nan)
    for subject, first, count in zip(table.labels, table.firsts, table.counts, strict=True):
        outputs = study.outputs[first : first + count]
        for code in np.unique(outputs[outputs >= 0]):
            rows = first + np.flatnonzero(outputs == code)
            own = simulated[:, rows][np.isfinite(simulated[:, rows]).all(axis=1)]
            if len(own) < _STUDIES_PER_ROW * len(rows):
                raise ValueError(
                    f"subject {subject!r} has {len(rows)} observations, which need at least "
                    f"{_STUDIES_PER_ROW * len(rows)} simulated studies, not {len(own)}: raise "
                    "studies"
                )
            # The observation counts as one more study, which leaves its rank exactly uniform.
            together = _without_ties(np.vstack([observed[rows], own]), rng)
            factor = np.linalg.cholesky(np.atleast_2d(np.cov(together, rowvar=False)))
            decorrelated = np.linalg.solve(factor, together.T)
            below = (decorrelated[:, 1:] < decorrelated[:, :1]).sum(axis=1)
            errors[rows] = ndtri((below + 0.5) / len(together))
    return errors


def _without_ties(studies: Array, rng: Generator) -> Array:
    """A discrete response becomes the normal score of its rank, with ties broken at random."""
    for values in studies.T:
        if len(np.unique(values)) < len(values):
            ranks = np.lexsort((rng.random(len(values)), values)).argsort()
            values[:] = ndtri((ranks + 0.5) / len(values))
    return studies
