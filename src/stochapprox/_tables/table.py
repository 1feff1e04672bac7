"""A user's table, with its rows grouped by subject."""

from collections.abc import Hashable, Iterable
from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables import cells, roles
from stochapprox._tables.labels import Label, coded


class Table:
    """A column is read when it is first used, so the others may hold anything.

    Attributes
    ----------
    frame
        The rows that are no comments, by subject, and otherwise in the user's order.
    labels
        Of the subjects, sorted. Without a `group`, all the rows are one subject.
    positions, subjects
        For each row, its position in the user's table and the index of its subject.
    counts, firsts
        For each subject, how many rows it has and where they begin.
    comments
        How many of the user's rows are commented out.
    used
        The labels of the columns that have been read.
    """

    def __init__(self, frame: pd.DataFrame, group: Hashable | None) -> None:
        self.index = frame.index
        self.used: set[Hashable] = set()
        self.group = group
        self._filled: set[Hashable] = set()
        if frame.empty:
            raise ValueError("the table has no rows")
        self.frame = frame
        self.positions = np.flatnonzero(~roles.comments(frame, group))
        self.comments = len(frame) - len(self.positions)
        if not len(self.positions):
            raise ValueError("the table has no rows but comments")
        self.frame = frame.iloc[self.positions] if self.comments else frame
        self.labels: list[Label] = ["all"]
        self.subjects = np.zeros(len(self.frame), int)
        if group is not None:
            self.subjects, self.labels = self.codes(group, "but each record needs a subject")
        self._keep(np.argsort(self.subjects, kind="stable"))

    def _keep(self, rows: Array) -> None:
        present, self.subjects = np.unique(self.subjects[rows], return_inverse=True)
        self.labels = [self.labels[each] for each in present]
        self.frame, self.positions = self.frame.iloc[rows], self.positions[rows]
        self.counts = np.bincount(self.subjects)
        self.firsts = np.cumsum(self.counts) - self.counts

    def of_rows(self, chosen: Array) -> "Table":
        """It shares `used` with this one."""
        other = copy(self)
        other._keep(np.flatnonzero(chosen))
        return other

    def column(self, name: Hashable) -> pd.Series:
        column = cells.require(self.frame, name)
        self.used.add(column.name)
        return column

    def codes(self, name: Hashable, if_blank: str) -> tuple[Array, list[Label]]:
        column = self.column(name)
        codes, labels = coded(column)
        cells.refuse(codes < 0, column, if_blank)
        return codes, labels

    def numbers(self, name: Hashable) -> Array:
        column = self.column(name)
        values = cells.numbers(column)
        cells.refuse(np.isnan(values), column, "where a number is needed")
        return values

    def numbers_or_text(self, name: Hashable) -> Array:
        """Text, if most of the cells are. A few among numbers are mistakes, and are refused."""
        column = self.column(name)
        if cells.parsed(column)[1].mean() <= 1 / 2:
            return self.numbers(name)
        cells.refuse(column.isna().to_numpy(), column, "where a value is needed")
        return np.array(column, object)

    def fill_constants(self, names: Iterable[str]) -> None:
        """Fill the blanks of these columns, in each subject whose other rows agree."""
        for name in names:
            column = self.column(name)
            if not (missing := cells.blanks(column)).any():
                continue
            by_subject = column.mask(missing).groupby(self.subjects)
            distinct = by_subject.transform("nunique").to_numpy()
            if (unknown := missing & (distinct > 1)).any():
                raise ValueError(
                    f"column {name!r} changes within a subject, so every row needs a value, but it "
                    f"is missing for {self.where(unknown.argmax())}. To carry each value forward, "
                    "use the DataFrame's groupby and ffill"
                )
            self.frame = self.frame.copy()
            constants = by_subject.transform("first").to_numpy()
            self.frame[column.name] = column.mask(distinct == 1, constants)
            self._filled.add(name)

    def had_blanks(self, name: str) -> bool:
        return name in self._filled

    def where(self, row: int | np.integer[Any]) -> str:
        return f"subject {self.labels[self.subjects[row]]!r}, row {self.frame.index[row]}"

    def unsorted(self, values: Array) -> Array:
        """Along the last axis, in the order of the user's rows, with NaN for those left out."""
        result = np.full((*values.shape[:-1], len(self.index)), np.nan)
        result[..., self.positions] = values
        return result


def rows_of(subjects: Array, firsts: Array, counts: Array) -> Array:
    """The rows of these subjects, where subject i has `counts[i]` rows from `firsts[i]` on."""
    own = counts[subjects]
    return np.repeat(firsts[subjects] - (np.cumsum(own) - own), own) + np.arange(own.sum())
