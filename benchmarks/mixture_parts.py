"""What each part of the mixture's objective and search is worth: take it out, and fit again.

MIXTURE_PARTS may name some of the rows, with semicolons between.
"""

import os
import warnings
from functools import cache
from unittest.mock import patch

import numpy as np
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score

from benchmarks.mixture_data import DESIGN, JUDGED
from benchmarks.rounded_likelihood import recording_steps, rounded_score
from benchmarks.tables import header, row
from stochapprox.em import GaussianMixture
from stochapprox.em._gaussian_mixture import objective, search, splits
from stochapprox.em._gaussian_mixture.columns import ColumnScales

SEEDS = range(2)
# Rows, columns, clusters, the distance between two in standard deviations, and if they form a line.
MADE_UP = {
    "60 × 2": (60, 2, 3, 4, True),
    "100 × 3": (100, 3, 3, 3.5, True),
    "400 × 10": (400, 10, 3, 3, True),
    "200 × 50": (200, 50, 3, 10, False),
    "500 × 200": (500, 200, 4, 9, False),
    "1000 × 30": (1000, 30, 5, 8, False),
    "3000 × 8": (3000, 8, 15, 8, False),
}
DRAWS = range(20)


def _without_start(index: int):
    whole = splits._starts
    return patch.object(
        splits, "_starts", lambda *given: [s for i, s in enumerate(whole(*given)) if i != index]
    )


def _with_scales(change):
    whole = ColumnScales.of
    return patch.object(ColumnScales, "of", lambda *given: change(whole(*given)))


PARTS = {
    "without growth": patch.object(
        search.Search, "_grown", lambda self, _, size: self._partition(size)
    ),
    "without k-means": patch.object(search.Search, "_k_means_confirms", lambda *_: False),
    "without the exchanges": patch.object(search.Search, "_improve", lambda *_: None),
    "without the cut across the longest axis": _without_start(0),
    "without the cut across the most bimodal": _without_start(1),
    "without core and halo": _without_start(2),
    "without the pile at an end": _without_start(3),
    "without the margin for chance": patch.object(search, "_DEVIATIONS", 0),
    "with matrices however few the rows": patch.object(search, "_ROWS_PER_COLUMN", 1e-9),
    "without the prior": patch.object(objective, "PRIOR_ROWS", 1e-9),
    "with a prior of one row": patch.object(objective, "PRIOR_ROWS", 1.0),
    "with the data's covariance as Ψ": _with_scales(lambda s: s._replace(widths=1e6 * s.units)),
    "without rounding": _with_scales(lambda s: s._replace(steps=3e-5 * s.units)),
}


@cache
def _real(name: str) -> tuple[np.ndarray, ...]:
    X, held_out = DESIGN[name].split()
    return X, held_out[:JUDGED], recording_steps(np.r_[X, held_out])


def _held_out(name: str) -> float:
    (X, *judge), (_, size, form) = _real(name), DESIGN[name]
    fits = [GaussianMixture(size, covariance_type=form, random_state=seed).fit(X) for seed in SEEDS]
    return np.mean([rounded_score(fit, *judge) for fit in fits])


def _recovery(kind: type, name: str) -> float:
    """The mean adjusted Rand index on small tables of correlated normal clusters."""
    (rows, columns, size, distance, in_line), indices = MADE_UP[name], []
    for rng in map(np.random.default_rng, DRAWS):
        labels = rng.choice(size, rows, p=rng.dirichlet(np.full(size, 10)))
        centres = np.arange(size)[:, None] if in_line else rng.normal(size=(size, columns)) / 2**0.5
        X = distance / columns**0.5 * centres[labels] * np.ones(columns)
        for k in range(size):
            mixing = np.eye(columns) + rng.normal(size=(columns, columns)) / 2 / columns**0.5
            X[labels == k] += rng.normal(size=((labels == k).sum(), columns)) @ mixing
        found = kind(size, random_state=int(rng.integers(99))).fit_predict(X)
        indices.append(adjusted_rand_score(labels, found))
    return np.mean(indices)


def _summary(changes: np.ndarray, names: list[str]) -> list[str]:
    worst = f"{changes.min():+.2f}, {names[changes.argmin()]}" if changes.min() < -0.005 else "none"
    return [f"{changes.mean():+.3f}", worst]


def main() -> None:
    real = [name for name in DESIGN if name != "digits"]  # whose few wild rows would be the mean
    scores = np.array([_held_out(name) for name in real])
    ours, theirs = (
        np.array([_recovery(kind, name) for name in MADE_UP])
        for kind in (GaussianMixture, mixture.GaussianMixture)
    )
    header("recovery", MADE_UP)
    row("ours", [f"{index:.2f}" for index in ours])
    row("scikit-learn", [f"{index:.2f}" for index in theirs])
    header("fit", ["held-out, mean", "largest loss", "recovery, mean", "largest loss"])
    for part in os.environ.get("MIXTURE_PARTS", ";".join(PARTS)).split(";"):
        with PARTS[part]:
            held_out = [_held_out(name) for name in real] - scores
            recovery = [_recovery(GaussianMixture, name) for name in MADE_UP] - ours
        row(part, [*_summary(held_out, real), *_summary(recovery, list(MADE_UP))])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
