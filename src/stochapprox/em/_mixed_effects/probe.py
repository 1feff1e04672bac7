"""A model's answers on invented rows, by which a saved fit knows its own functions.

Answers, unlike source or bytecode, survive a new comment or a new version of Python, and do change
with a global value or a helper that a function uses.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables.labels import Label
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects import random_effects
from stochapprox.em._mixed_effects.outcomes import Outcome
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.protocol import Model, RowParameters, spread_of

Probe = dict[str, Any]
_SUBJECT = "invented subject"
_TOLERANCE = 1e-5  # above an ODE solver's error


def taken(population: Population, vector: Array, levels: Sequence[Array]) -> Probe | None:
    """With parameters from among the subjects' own. None if the model refuses such rows."""
    study, rng = population.study, np.random.default_rng(0)
    effects, _, _ = population.structure.split(vector)
    columns, subjects = study.design.probe()
    fitted = defaultdict(list)
    for cohort in population.cohorts:
        latent = cohort.prior(vector)[0] + random_effects.of_cohort(cohort, levels)
        for values in cohort.parameter_values(effects, latent):
            for name, each in values.items():
                fitted[name].append(each.ravel())
    has_own = [each._name == "own" for each in population.outcomes]
    probe = {
        "columns": [[name, values] for name, values in columns.items()],
        "subjects": subjects.tolist(),
        "parameters": {
            name: spread_of(np.concatenate(each), subjects.max() + 1, rng)
            for name, each in fitted.items()
        },
        "responses": [
            spread_of(study.y[study.outputs == code], len(subjects), rng) if own else None
            for code, own in enumerate(has_own)
        ],
    }
    try:
        return probe | {"answers": _answers(probe, study.model, population.outcomes, study.names)}
    except (ArithmeticError, LookupError, ValueError):
        return None


def differs(
    probe: Probe, model: Model, outcomes: Sequence[Outcome], names: Sequence[Label]
) -> bool:
    try:
        answers = np.array(_answers(probe, model, outcomes, names))
    except KeyError:  # it reads other columns or parameters
        return True
    stored = np.array(probe["answers"], float)
    typical = np.median(np.nan_to_num(abs(stored), posinf=0), axis=1, keepdims=True)
    return not np.isclose(answers, stored, _TOLERANCE, _TOLERANCE * typical, equal_nan=True).all()


def _answers(
    probe: Probe, model: Model, outcomes: Sequence[Outcome], names: Sequence[Label]
) -> list[list[float]]:
    """Each output's predictions, and then its log-likelihoods if those are the user's own."""
    subjects = np.array(probe["subjects"])
    table = Table(pd.DataFrame({_SUBJECT: subjects, **dict(probe["columns"])}), _SUBJECT)
    design, everyone = model._design(table), np.arange(len(table.labels))
    values = {name: np.array([each]) for name, each in probe["parameters"].items()}
    answers = []
    with np.errstate(all="ignore"):
        for code, (outcome, y) in enumerate(zip(outcomes, probe["responses"], strict=True)):
            prediction = design.predictor(everyone, np.full(len(subjects), code), names)(values, {})
            answers.append(prediction)
            if y is not None:
                p = RowParameters(values, {}, subjects, slice(None))
                answers.append(outcome.log_likelihood(np.array(y), prediction, p))
    return [np.ravel(each).astype(float).tolist() for each in answers]
