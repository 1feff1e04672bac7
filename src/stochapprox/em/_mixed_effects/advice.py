"""Notes on rows that are often coded otherwise than their user means."""

import numpy as np
import pandas as pd

from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.start import first_effects
from stochapprox.em._mixed_effects.table import named_like

_OTHER_UNITS = 30  # times the median subject's responses, each beside its own typical predictions


def on_rows(
    frame: pd.DataFrame, population: Population, start: dict[str, float], converged: bool
) -> list[str]:
    notes = []
    outcome = population.outcome
    columns = [named_like(frame, name) for name in ("CENS", "MDV")]
    if None not in columns:
        codes = frame[columns].apply(pd.to_numeric, errors="coerce").fillna(0)
        if count := (codes != 0).all(axis=1).sum():
            notes.append(f"{count} censored rows have MDV 1, and so are left out.")
    if not converged and len(outcome.error_names) == 2 and np.any(outcome.y == 0):
        notes.append(
            "Responses of 0 that are predicted as 0, as before a dose, pull the additive error to "
            "zero: drop them, or mark them as censored."
        )
    if not converged and outcome.error_names:
        notes += _on_units(population, start)
    return notes


def _on_units(population: Population, start: dict[str, float]) -> list[str]:
    """By the start's predictions, since such a subject leaves the estimates meaningless."""
    structure, table = population.structure, population.table
    effects = first_effects(structure, start)
    plain = Population(population.study, structure, population.outcome)  # without a shear
    with np.errstate(all="ignore"):
        prediction = plain.predict(effects, plain.means(effects)[:, None])[0]
        observed, predicted = np.add.reduceat(
            abs(np.array([plain.outcome.y, prediction])), table.firsts, 1
        )
        ratios = observed / predicted / np.median(observed / predicted)
        distances = np.nan_to_num(abs(np.log(ratios)), posinf=0)
    if distances.max() < np.log(_OTHER_UNITS):
        return []
    subject = distances.argmax()
    return [
        f"The responses of subject {table.labels[subject]!r} are {ratios[subject]:.2g} times as "
        "large as is usual: check its units and doses."
    ]
