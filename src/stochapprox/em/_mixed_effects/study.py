"""A model and its outcomes, bound to a table: which rows count, and what each of them is."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables import cells
from stochapprox._tables.labels import Label, coded, label, positions
from stochapprox._tables.outputs import output_codes
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects.censoring import intervals_in
from stochapprox.em._mixed_effects.outcomes import Normal, Outcome, refuse_other_than_counts
from stochapprox.em._mixed_effects.protocol import Model


@dataclass(frozen=True)
class Columns:
    """What a user's columns are for."""

    y: Hashable
    trials: Hashable | None = None
    output: Hashable | None = None
    covariates: Sequence[str] = ()
    occasions: Sequence[str] = ()
    words: Sequence[Label] = ()  # the levels of y in their order, if it is not read as numbers


class Units(NamedTuple):
    """The subjects, or their occasions. A subject's units are adjacent."""

    of_rows: Array
    subjects: Array  # of each unit
    labels: list[Label]  # of each occasion, within its subject


class Study:
    """Attributes
    ----------
    table
        The rows that the model reads.
    outputs
        For each of those, its position among the outputs' `names`, or −1 if it is not predicted.
    y, trials, intervals
        For each of those too. `y` is NaN but in observations, and `intervals` but in censored ones.
    dropped
        How many observations lack a response.
    """

    def __init__(
        self,
        model: Model,
        table: Table,
        columns: Columns,
        names: Sequence[Label],
        *,
        of_responses: bool,
        numbered: bool = True,
    ) -> None:
        """It predicts every row that names an output, or else just those with a response."""
        self.model, self.columns, self.names = model, columns, names
        wanted = np.ones(len(table.frame), bool)
        y = np.full(len(wanted), np.nan)
        self.dropped = 0
        records = model._observation_records(table.frame)
        if of_responses:
            y[records] = _responses(table.column(columns.y)[records], columns.words)
            wanted = ~np.isnan(y)
            self.dropped = int(records.sum() - wanted.sum())
            if not wanted.any():
                raise ValueError(
                    f"column {columns.y!r} has no rows with a value, among the {records.sum()} "
                    "that are observations by AMT, EVID and MDV"
                )
        outputs = np.zeros(len(wanted), int)
        if columns.output is not None:
            stated = table.column(columns.output)
            needed = wanted if of_responses else records & ~cells.blanks(stated)
            outputs = output_codes(stated, names, needed, numbered)
        outputs[~wanted] = -1

        read = outputs >= 0
        if not read.any():
            raise ValueError(f"column {columns.output!r} names none of the outputs {list(names)}")
        if model._reads_history:
            read = np.isin(table.subjects, table.subjects[read])
        self.table = table.of_rows(read)
        self.y, self.outputs = y[read], outputs[read]
        self.wanted = self.outputs >= 0
        if model._reads_history:  # such tables often have a subject's covariates in just one row
            self.table.fill_constants(columns.covariates)
        self.units = [_subjects(self.table), *map(self._occasions, columns.occasions)]
        self.design = model._design(self.table, columns.occasions)
        self.trials = np.ones(len(self.y))
        self.intervals = np.full((2, len(self.y)), np.nan)

    @staticmethod
    def responses_in(model: Model, table: Table, y: Hashable) -> Array:
        """The rows of the table that are observations, and have a response."""
        records = np.flatnonzero(model._observation_records(table.frame))
        missing = cells.text(table.column(y).iloc[records]).isin(cells.MISSING_NUMBER)
        return records[~missing.to_numpy()]

    def _occasions(self, name: str) -> Units:
        codes, labels = self.table.codes(name, "but each record needs an occasion")
        pairs, of_rows = np.unique(self.table.subjects * len(labels) + codes, return_inverse=True)
        subjects, own = np.divmod(pairs, len(labels))
        return Units(of_rows, subjects, [labels[each] for each in own])

    def read_trials(self, outcomes: Sequence[Outcome]) -> None:
        binomial = [code for code, each in enumerate(outcomes) if each._name == "binomial"]
        if self.columns.trials is not None and (rows := np.isin(self.outputs, binomial)).any():
            own = self.table.of_rows(rows)
            self.trials[rows] = own.numbers(self.columns.trials)
            refuse_other_than_counts(self.trials[rows], own.column(self.columns.trials), np.inf)

    def check_responses(self, outcomes: Sequence[Outcome], censors: bool) -> None:
        """With the column CENS, unless that is the model's own business."""
        frame, column = self.table.frame, self.table.column(self.columns.y)
        if censors:
            self.intervals[:, self.wanted] = intervals_in(frame[self.wanted], self.y[self.wanted])
        censored = ~np.isnan(self.intervals[0])
        for code, outcome in enumerate(outcomes):
            rows = self.outputs == code
            outcome._check(self.y[rows], column[rows], self.trials[rows])
            if not isinstance(outcome, Normal):
                reason = "but CENS needs a normal or lognormal outcome. Drop or rename the column"
                cells.refuse_in(frame, "CENS", rows & censored, reason)
        if self.model._reads_history:
            reason = "but with CENS 1 it must hold the limit of quantification"
            cells.refuse(self.intervals[1] == 0, column, reason)


def _subjects(table: Table) -> Units:
    return Units(table.subjects, np.arange(len(table.labels)), ["all"] * len(table.labels))


def ordered_words(column: pd.Series) -> list[Label]:
    """The levels of an ordinal response, unless it is in numbers that rise with them."""
    if not getattr(column.dtype, "ordered", False):
        reason = "but an ordinal response takes numbers, or an ordered Categorical of words"
        cells.refuse(cells.parsed(column)[1], column, reason)
        return []
    values, _ = cells.parsed(column.cat.categories.to_series())
    return [] if (np.diff(values) > 0).all() else list(map(label, column.cat.categories))


def _responses(column: pd.Series, words: Sequence[Label]) -> Array:
    """Words count from 0."""
    if not words:
        return cells.numbers(column)
    codes, found = coded(column)
    values = np.array([*positions(found, words), None], float)[codes]
    cells.refuse((codes >= 0) & np.isnan(values), column, f"but the levels are {list(words)}")
    return values
