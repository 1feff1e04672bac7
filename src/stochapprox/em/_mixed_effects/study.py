"""A model bound to a table: which rows are observations, and how to predict them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.table import Table, column_of, named_like, numbers_in

Values = Mapping[str, Array]  # of parameters, on their natural scale
Function = Callable[[Values, Mapping[str, Array]], Any]


class _Design(Protocol):
    observed: Array  # for each row, whether it is an observation record

    def predictor(self, rows: Array) -> Callable[[Values, Values], Array]: ...


@runtime_checkable
class EventModel(Protocol):
    """One whose prediction depends on the subject's earlier rows, as those of `pk` do."""

    @property
    def _description(self) -> str: ...

    def _check_parameters(self, names: Sequence[str]) -> None: ...

    def _flip_flop(self, values: Mapping[str, float]) -> dict[str, float]: ...

    def _absorbs_faster(self, values: Mapping[str, float]) -> bool: ...

    def _design(self, frame: pd.DataFrame, subjects: Array) -> _Design: ...

    def _with_times(self, frame: pd.DataFrame, times: Array) -> tuple[pd.DataFrame, Array]: ...


Model = Function | EventModel


class _ParameterValues(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        raise KeyError(f"the model uses the parameter {name!r}, but start has only {list(self)}")


class Study:
    """Parameters come as two mappings, of shapes (draws, subjects) and (draws, rows of `table`).

    Attributes
    ----------
    table
        The rows that the model reads.
    predicted
        Those of them that it predicts.
    """

    def __init__(self, model: Model, table: Table, wanted: Array | None = None) -> None:
        """Only an event model may read more rows than are `wanted`."""
        self.model = model
        self.table = table
        self.wanted = np.ones(len(table.frame), bool) if wanted is None else wanted
        self.predicted = table if wanted is None else Table(table.frame[wanted], table.group)
        self._from_events: Callable[[Values, Values], Array] | None = None
        if isinstance(model, EventModel):
            self._design = model._design(table.frame, table.subjects)
            self._from_events = self._design.predictor(self.wanted)

    def sparing_all_but(self, subjects: Array) -> "Study":
        """One that may predict NaN for the other subjects. A function still gets the whole table,
        since it may hold arrays of that length."""
        if not self._from_events:
            return self
        rows = self.wanted & np.isin(self.table.subjects, subjects)
        from_events, columns = self._design.predictor(rows), np.flatnonzero(rows[self.wanted])

        def padded(by_subject: Values, by_row: Values) -> Array:
            own = from_events(by_subject, by_row)
            prediction = np.full((len(own), len(self.predicted.subjects)), np.nan)
            prediction[:, columns] = own
            return prediction

        other = copy(self)
        other._from_events = padded
        return other

    def predict(self, by_subject: Values, by_row: Values) -> Any:
        if self._from_events:
            return self._from_events(by_subject, by_row)
        assert callable(self.model)
        return self.model(self.at_predicted_rows(by_subject, by_row), self.table)

    def at_predicted_rows(self, by_subject: Values, by_row: Values) -> Values:
        values = _ParameterValues()
        for name, each in by_subject.items():
            values[name] = each.repeat(self.predicted.counts, axis=1)
        for name, each in by_row.items():
            values[name] = each if self.predicted is self.table else each[:, self.wanted]
        return values


def table_for(model: Model, frame: pd.DataFrame, group: str | None, used: Iterable[str]) -> Table:
    """An event table often has a subject's covariates, the columns `used`, in only some rows."""
    table = Table(frame, group)
    if isinstance(model, EventModel):
        table.fill_constants(used)
    return table


def in_our_letter_case(model: Model, frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    if not isinstance(model, EventModel):
        return frame
    absent = [name for name in names if isinstance(name, str) and name not in frame.columns]
    found = {named_like(frame, name): name for name in absent}
    return frame.rename(columns={own: ours for own, ours in found.items() if own is not None})


def observation_records(model: Model, frame: pd.DataFrame, group: str) -> Array:
    """For each row, whether it is one, and not a dose, a reset or a row that is marked MDV."""
    if isinstance(model, EventModel):
        table = Table(frame, group)
        return table.unsorted(model._design(table.frame, table.subjects).observed)
    records = np.ones(len(frame), bool)
    for name in ("EVID", "MDV"):
        if (column := named_like(frame, name)) is not None:
            records &= np.nan_to_num(numbers_in(column_of(frame, column), must=True)) == 0  # type: ignore[arg-type]
    return records


def observed_study(
    model: Model, frame: pd.DataFrame, y: str, group: str, covariates: Iterable[str]
) -> tuple[Study, int]:
    """The study that predicts the rows with a response; and how many observations lack theirs."""
    records = observation_records(model, frame, group)
    known = records & ~np.isnan(responses(frame, y, records))
    if not known.any():
        raise ValueError(f"column {y!r} has no rows with a value, so there is nothing to fit")
    dropped = int(records.sum() - known.sum())
    if not isinstance(model, EventModel):
        return Study(model, Table(frame[known], group)), dropped
    everyone = Table(frame, group)
    subjects = everyone.unsorted(everyone.subjects)
    kept = np.isin(subjects, subjects[known])
    table = table_for(model, frame[kept], group, covariates)
    return Study(model, table, known[kept][table.order]), dropped


def responses(frame: pd.DataFrame, y: str, records: Array) -> Array:
    """NaN but in these rows, whatever the others hold."""
    values = np.full(len(frame), np.nan)
    values[records] = numbers_in(column_of(frame, y)[records], must=True)
    return values
