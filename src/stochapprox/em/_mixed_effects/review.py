"""Checks of a study: for columns that a fit would pass over, and rows that may be coded amiss.

What would make the result wrong is refused. What is the modeller's choice gets a note.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._limits import check_limit
from stochapprox._tables import cells, roles
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects.fitting.start import first_effects, typical
from stochapprox.em._mixed_effects.outcomes import Normal, Outcome
from stochapprox.em._mixed_effects.population import Cohort, Population
from stochapprox.em._mixed_effects.structure import Structure
from stochapprox.em._mixed_effects.study import Study

_MAX_RANDOM_EFFECTS = 64  # of one subject. Its peak costs the square of their number
_OTHER_UNITS = 30  # times the median subject's responses, each beside its own typical predictions
_OFF_THE_START = 0.1  # added to each effect, since one that starts at zero hides its term
_SAME_PREDICTION = 1e-3  # of the largest: lets through a function that has a solver of its own


def check_variation(study: Study, outcomes: Sequence[Outcome]) -> None:
    table, y = study.table, study.columns.y
    if len(table.labels) < 2:
        raise ValueError(f"column {table.group!r} has one subject, and random effects need several")
    for code, outcome in enumerate(outcomes):
        own = study.y[study.outputs == code]
        of = f" of {study.names[code]!r}" if len(outcomes) > 1 else ""
        if not len(own):
            raise ValueError(f"column {study.columns.output!r} has no observation{of}")
        # A count can be constant and still inform, through its exposure or its trials.
        if (isinstance(outcome, Normal) or outcome._name == "ordinal") and np.ptp(own) == 0:
            raise ValueError(
                f"column {y!r} has the same value in every row{of}, so no error to fit"
            )
    for column, units in zip(study.columns.occasions, study.units[1:], strict=True):
        if len(units.subjects) == len(table.labels):
            raise ValueError(
                f"column {column!r} has one value for each subject, so it has no occasions"
            )


def check_dimension(study: Study, structure: Structure) -> None:
    widths = np.bincount(structure.levels, minlength=len(study.units))
    counts = widths @ [np.bincount(units.subjects) for units in study.units]
    what = f"the number of random effects of subject {study.table.labels[counts.argmax()]!r}"
    check_limit(what, counts.max(), _MAX_RANDOM_EFFECTS, "join some occasions, or vary less")


def check_independence(population: Population, effects: Array) -> None:
    """A fit calls a function on some subjects at a time, which must not change their curves."""
    structure, effects = population.structure, effects + _OFF_THE_START
    vector = structure.join(effects, 0.0 * structure.correlated, 0.0 * population.powers)

    def curves(cohort: Cohort) -> Array:
        with np.errstate(all="ignore"):
            return cohort.predicted(effects, cohort.prior(vector)[0]).values[0].astype(float)

    cohort = max(population.cohorts, key=lambda each: len(each.subjects))
    together = curves(cohort)
    rule = "Compute a mean or the like before the fit, as a column, and read columns only through d"
    for member in (0, len(cohort.subjects) - 1):
        subject = population.study.table.labels[cohort.subjects[member]]
        try:
            alone = curves(cohort.of(np.array([member])))
        except (ValueError, IndexError) as error:
            message = f"the model fails on the rows of subject {subject!r} alone: {error}. {rule}"
            raise ValueError(message) from error
        slack = _SAME_PREDICTION * abs(alone[np.isfinite(alone)]).max(initial=0)
        if not np.allclose(together[cohort.owners == member], alone, 0, slack, equal_nan=True):
            raise ValueError(
                f"the model's predictions for subject {subject!r} depend on other subjects' rows. "
                + rule
            )


def read_responses(population: Population, effects: Array) -> Population:
    """Check the study's responses, once a call of the model has shown which columns it reads."""
    study, outcomes = population.study, population.outcomes
    frame, used = study.table.frame, study.table.used
    with np.errstate(all="ignore"):
        typical(population, effects)
    flags = cells.find(frame, "CENS")
    all_normal = all(isinstance(each, Normal) for each in outcomes)
    is_the_models = flags is not None and flags.name in used
    study.check_responses(outcomes, censors=not is_the_models or (all_normal and "CENS" in used))

    exact = study.wanted & np.isnan(study.intervals[0])
    censor = "mark censored rows in a column CENS, with their limit as the response"
    roles.refuse_ignored(frame, "CENS", exact, used, censor)
    roles.refuse_ignored(frame, "MDV", study.wanted, used)
    if cells.find(frame, "LIMIT") is None:
        roles.refuse_ignored(frame, "LIMIT", study.wanted & ~exact, used)
    is_measured = np.array([isinstance(each, Normal) for each in outcomes])[study.outputs]
    for column in roles.lookalikes(frame, "LOQ", used):
        limits = cells.parsed(column)[0]
        reason = f"and the response is below it, but not censored: {censor}, or drop the column"
        cells.refuse(exact & is_measured & (study.y < limits) & (limits != 0), column, reason)
    if study.columns.output is not None:
        used = used - {cells.require(frame, study.columns.output).name}
    roles.refuse_mixed_outputs(frame, study.wanted, study.outputs, used)
    return population


def notes_on(
    table: Table, population: Population, start: dict[str, float], converged: bool
) -> list[str]:
    """`table` has all the user's rows."""
    study = population.study
    notes = [*_on_rows(table, study), *_on_unused_columns(study), *study.design.notes()]
    for code, outcome in enumerate(population.outcomes):
        is_combined = isinstance(outcome, Normal) and len(outcome._errors) == 2
        if not converged and is_combined and np.any(study.y[study.outputs == code] == 0):
            notes.append(
                "Responses of 0 that are predicted as 0, as before a dose, pull the additive error "
                "to zero: drop them, or mark them as censored."
            )
    return notes if converged else notes + _on_units(population, start)


def _on_rows(table: Table, study: Study) -> list[str]:
    """Those that are left out, or are read in a way that their user may not expect."""
    frame, y = table.frame, table.column(study.columns.y)
    records, marked = study.model._observation_records(frame), np.zeros(len(frame), bool)
    for column in roles.lookalikes(frame, "CENS"):
        marked |= roles.is_set(column)
    is_missing = cells.optional_numbers(frame, "MDV") != 0
    # Only MDV says that a response is not meant. NONMEM's files have all sorts of values in doses.
    has_events = study.model._reads_history and cells.find(frame, "EVID") is not None
    unsaid = ~records & ~is_missing & (not has_events or cells.find(frame, "MDV") is not None)
    counts = {
        "rows are commented out, and so are left out.": table.comments,
        "responses are censored.": (~np.isnan(study.intervals[0])).sum(),
        "censored rows have MDV 1, and so are left out.": (marked & is_missing).sum(),
        "censored rows have no response, and so are left out. To count them, give their limit as "
        "the response, with CENS 1.": (marked & records & cells.blanks(y)).sum(),
        "rows have a response that is left out, as AMT or EVID makes them no observations.": (
            unsaid & roles.is_set(y)
        ).sum(),
        "subjects have an ID that was used before, and count as others. If they are the same, read "
        "the file with roles={'OCC': the column of periods}.": sum(
            bool(re.fullmatch(r".+ \(\d+\)", str(each))) for each in table.labels
        ),
    }
    return [f"{count} {text}" for text, count in counts.items() if count]


def _on_unused_columns(study: Study) -> list[str]:
    table, frame = study.table, study.table.frame

    def varies_within_subjects(column: pd.Series) -> bool:
        return bool(roles.differs(column, study.wanted, table.subjects).any())

    unused = [
        column.name
        for role in ("OCC", "KIND")
        if role == "KIND" or cells.find(frame, "AMT") is not None  # a visit may be a single row
        for column in roles.lookalikes(frame, role, table.used)
        if varies_within_subjects(column)
    ]
    if np.isnan(study.intervals).all():
        limits = [*roles.lookalikes(frame, "LIMIT", table.used)]
        limits += roles.lookalikes(frame, "LOQ", table.used)
        unused += [column.name for column in limits if roles.is_set(column).any()]
    if study.model._reads_history:  # Monolix's way to give a dose's route, or a second amount
        doses = roles.is_set(cells.require(frame, "AMT"))
        others = roles.lookalikes(frame, "AMT", {*table.used, cells.require(frame, "AMT").name})
        unused += [each.name for each in others if _is_more_doses(roles.is_set(each), doses, study)]
    if not unused:
        return []
    return [
        f"Nothing uses the columns {unused}: see output=, occasions=, AMT and CENS if they matter."
    ]


def _is_more_doses(is_set: Array, doses: Array, study: Study) -> bool:
    """Such a column is set in some rows that are no doses, and not in the samples' rows."""
    return bool((is_set & ~doses).any() and not is_set[study.wanted].all())


def _on_units(population: Population, start: dict[str, float]) -> list[str]:
    """By the start's predictions, since such a subject leaves the estimates meaningless."""
    study = population.study
    normal = [code for code, each in enumerate(population.outcomes) if isinstance(each, Normal)]
    with np.errstate(all="ignore"):
        prediction = typical(population, first_effects(population.structure, start))
        for code in normal:
            sizes = np.where(study.outputs == code, abs(np.array([study.y, prediction])), 0)
            observed, predicted = np.add.reduceat(sizes, study.table.firsts, axis=1)
            ratios = observed / predicted
            ratios /= np.median(ratios[~np.isnan(ratios)])
            distances = np.nan_to_num(abs(np.log(ratios)), posinf=0)
            if distances.max() > np.log(_OTHER_UNITS):
                subject = distances.argmax()
                return [
                    f"The responses of subject {study.table.labels[subject]!r} are "
                    f"{ratios[subject]:.2g} times as large as is usual: check its units and doses."
                ]
    return []
