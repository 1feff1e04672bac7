"""The order in which a table's records act, and rows whose order leaves that in doubt."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables import roles
from stochapprox._tables.cells import find, optional_numbers, refuse_in, standard_name
from stochapprox._tables.labels import coded
from stochapprox._tables.table import Table

_COLUMNS_OF_EVENTS = ("AMT", "CMT", "EVID", "MDV", "RATE", "TINF", "DUR", "II", "ADDL", "SS", "DV")
_REMEDIES = (
    "Start a new occasion with EVID 4, give another subject its own ID, as pk.read_events does, "
    "or sort the rows"
)


def acting_order(
    table: Table, records: Array, resets: Array, occasions: Sequence[str]
) -> tuple[Array, Array]:
    """By time between resets, with ties in the table's order; and the rows that are resets."""
    frame, subjects, time = table.frame, table.subjects, records["time"]
    if table.group is None:
        _refuse_several_subjects(table)
    opens_subject = np.zeros(len(time), bool)
    opens_subject[table.firsts] = True
    goes_back = np.r_[False, time[1:] < time[:-1]] & ~opens_subject & ~resets
    for column in (*map(table.column, occasions), *roles.lookalikes(frame, "OCC")):
        washouts = _washouts(table, column, records, resets, goes_back)
        resets, goes_back = resets | washouts, goes_back & ~washouts
    if not goes_back.any():
        return records["row"], resets

    earliest = np.minimum.reduceat(time, table.firsts)[subjects]
    has_later_reset = np.isin(subjects, subjects[resets & ~(opens_subject & (time == earliest))])
    refuse_in(
        frame,
        "TIME",
        goes_back & has_later_reset,
        "which is earlier than the row before. This subject has a reset (EVID 3 or 4), "
        "so its rows cannot be sorted safely: put them in order",
    )
    # Sorting would merge two subjects, or two occasions, into one with the doses of both.
    doses = pd.DataFrame({"id": subjects, "time": time, "into": records["compartment"]})
    repeated = doses.assign(is_dose=records["is_dose"]).duplicated().to_numpy()
    refuse_in(
        frame,
        "TIME",
        repeated & records["is_dose"] & np.isin(subjects, subjects[goes_back]),
        f"where this subject already has a dose, and its rows are out of order. {_REMEDIES}",
    )
    refuse_in(
        frame,
        "TIME",
        starts_again(subjects, goes_back | opens_subject, time, records["is_dose"]),
        f"where this subject's clock starts again, with doses and samples. {_REMEDIES}",
    )
    return np.lexsort((time, np.cumsum(opens_subject | resets))), resets


def starts_again(subjects: Array, opens_run: Array, time: Array, is_dose: Array) -> Array:
    """The first rows of the runs that read as another subject's, in rows grouped by subject.

    Such a run has doses and samples, as the one before it has, and covers some of the same time.
    Rows that are merely out of order do not look so: they also form runs that lack the one or the
    other, and more of them.
    """
    firsts = np.flatnonzero(opens_run)
    owners = subjects[firsts]
    whole = np.logical_or.reduceat(is_dose, firsts) & np.logical_or.reduceat(~is_dose, firsts)
    mostly_whole = np.bincount(owners, whole) > np.bincount(owners) / 2
    broken = np.bincount(owners)[owners] > 1
    mostly_whole &= 2 * whole[broken].sum() > broken.sum()
    starts, ends = np.minimum.reduceat(time, firsts), np.maximum.reduceat(time, firsts)
    overlaps = (owners[1:] == owners[:-1]) & (starts[1:] < ends[:-1]) & (starts[:-1] < ends[1:])
    again = np.zeros(len(time), bool)
    again[firsts[1:]] = overlaps & whole[1:] & whole[:-1] & mostly_whole[owners[1:]]
    return again


def _refuse_several_subjects(table: Table) -> None:
    """In a table with no ID: by a column's name, or by one that tells simultaneous doses apart."""
    frame = table.frame
    known = {name for name in frame.columns if standard_name(name) in _COLUMNS_OF_EVENTS}
    known |= {column.name for column in roles.lookalikes(frame, "OUTPUT")}
    everywhere = np.ones(len(frame), bool)
    named = roles.lookalikes(frame, "ID", known | table.used)
    suspects = [column for column in named if roles.differs(column, everywhere).any()]
    is_dose = optional_numbers(frame, "AMT") > 0
    keys = [find(frame, name) for name in ("TIME", "CMT")]
    keys = [np.array(each) for each in keys if each is not None]
    if keys and is_dose.sum() > 1:
        moments = frame.groupby(keys, dropna=False, sort=False).ngroup().to_numpy()
        others = (column for name, column in frame.items() if name not in known)
        suspects += [
            column
            for column in others
            if column.nunique() < len(frame) and roles.differs(column, is_dose, moments).any()
        ]
    if suspects:
        name = suspects[0].name
        raise ValueError(
            f"the table has no column of subjects, but {name!r} may be one: rename it, or pass "
            f"group={name!r}. If all the rows are of one subject, add a constant ID"
        )


def _washouts(
    table: Table, column: pd.Series, records: Array, resets: Array, goes_back: Array
) -> Array:
    """The rows at which the clock starts again with a new occasion, as Monolix reads them."""
    subjects, time, is_dose = table.subjects, records["time"], records["is_dose"]
    codes, _ = coded(column)
    opens = np.r_[True, (np.diff(subjects) != 0) | (np.diff(codes) != 0)]
    washouts = goes_back & starts_again(subjects, opens, time, is_dose)

    # With the rows of such occasions mixed, they would add up to one with the doses of both.
    order = np.lexsort((time, codes, subjects))
    grouped = np.r_[True, (np.diff(subjects) != 0) | (np.diff(codes[order]) != 0)]
    overlapping = np.zeros(len(time), bool)
    overlapping[order] = starts_again(subjects, grouped, time[order], is_dose[order])
    refuse_in(
        table.frame,
        "TIME",
        overlapping & ~np.isin(subjects, subjects[washouts | resets]),
        f"which is also within another {column.name} of this subject, and their rows are mixed. "
        f"Sort the rows by {column.name} and then by time",
    )
    return washouts
