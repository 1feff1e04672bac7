"""Rows that no user gave: for a smooth curve, and for telling one model from another."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array, finite_array
from stochapprox._tables.cells import find, numbers
from stochapprox._tables.roles import OTHER_EVENT
from stochapprox.pk._records import EventTable

_ADDED_RECORD = {"AMT": 0, "RATE": 0, "II": 0, "ADDL": 0, "SS": 0, "EVID": OTHER_EVENT, "MDV": 1}
_PROBE_TIMES = 24
_PROBE_DOSES = (0.5, 1, 2, 4)  # in proportion to the mean dose, one for each invented subject


def with_times(table: EventTable, times: Array) -> tuple[pd.DataFrame, Array]:
    """One subject's table with records added at these times, and which rows those are.

    An added record follows those at its time. Otherwise it copies the covariates of the next
    record, which hold in the interval that it splits.
    """
    times = np.sort(finite_array("times", times).ravel())
    frame, rows, known = table.frame, table.records["row"], table.records["time"]

    # Where the clock goes back at a reset, a time joins every run of records that reaches it.
    edges = np.r_[0, np.flatnonzero(np.diff(known) < 0) + 1, len(known)]
    runs = []
    for start, stop in pairwise(edges):
        own = times[np.minimum(times, known.max()) <= known[stop - 1]]
        own = own[own >= known[start]] if start else own
        after = start + np.searchsorted(known[start:stop], own, side="right")
        previous = np.maximum(after - 1, start)
        copies_previous = (known[previous] == own) | (after == stop)
        runs.append((own, after, np.where(copies_previous, previous, after)))
    times, places, sources = map(np.concatenate, zip(*runs, strict=True))

    extended = frame.iloc[np.insert(rows, places, rows[sources])].reset_index(drop=True)
    added = np.insert(np.zeros(len(rows), bool), places, True)
    for name, value in {"TIME": times, **_ADDED_RECORD}.items():
        column = find(extended, name)
        if column is not None:
            cells = numbers(column)
            cells[added] = value
            extended[column.name] = cells
    column = find(extended, "CMT")
    if column is not None:
        extended[column.name] = column.astype(object).mask(added, table.observed_compartment.max())
    return extended, added


def probe(table: EventTable) -> tuple[dict[str, Any], Array]:
    """A few invented subjects, with doses and times of the study's size; and each row's subject.

    Each gets a dose of every kind that the study has, into every compartment that has any.
    """
    records = table.records
    doses = pd.DataFrame(
        {"CMT": records["compartment"] + 1, "RATE": np.minimum(records["rate"], 0)}
    ).assign(AMT=records["amount"])
    doses = doses[doses["AMT"] > 0].groupby(["CMT", "RATE"], as_index=False).mean()
    times = np.quantile(records["time"], np.linspace(0, 1, _PROBE_TIMES))
    one = pd.concat([doses.assign(TIME=times[0]), pd.DataFrame({"TIME": times})]).fillna(0)
    frame = pd.concat([one.assign(AMT=factor * one["AMT"]) for factor in _PROBE_DOSES])
    columns = {str(name): frame[name].tolist() for name in frame}
    return columns, np.arange(len(_PROBE_DOSES)).repeat(len(one))
