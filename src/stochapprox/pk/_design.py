"""A model's predictions for one event table, with all that does not change prepared once."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables.cells import find
from stochapprox._tables.labels import Label
from stochapprox._tables.table import rows_of
from stochapprox.pk import _invented_rows
from stochapprox.pk._advice import on_records
from stochapprox.pk._records import MODELLED_DURATION, MODELLED_RATE, EventTable
from stochapprox.pk._schedule import ACTION, DOSE_PARAMETERS, GIVEN, INFLOW, MAX_OVERLAP

MAX_DOSES = 100_000  # of one subject, up to its last record
_SOLVES_PER_THREAD = 32  # at least, or starting it would take longer
Parameters = Mapping[str, Array]
Predictor = Callable[[Parameters, Parameters], Array]


class ParameterSlots(NamedTuple):
    """Where a kernel finds each parameter among its values: the dose parameters of each
    compartment come first, and then those of the model."""

    positions: Mapping[str, int]
    defaults: Array
    compartments: int

    @classmethod
    def of(cls, compartments: int, names: tuple[str, ...]) -> "ParameterSlots":
        for_doses = [
            dose_parameter(name, each) for each in range(compartments) for name in DOSE_PARAMETERS
        ]
        defaults = [*DOSE_PARAMETERS.values()] * compartments + [np.nan] * len(names)
        positions = {name: slot for slot, name in enumerate([*for_doses, *names])}
        return cls(positions, np.array(defaults), compartments)

    def acts_on_doses(self, name: str) -> bool:
        return self.positions[name] < self.compartments * len(DOSE_PARAMETERS)


def dose_parameter(name: str, compartment: int) -> str:
    """`F` for the first compartment, `F2` for the second, and so on."""
    return f"{name}{compartment + 1}" if compartment else name


class DosingDesign:
    def __init__(
        self, events: EventTable, slots: ParameterSlots, solver: Callable[["Part"], Predictor]
    ) -> None:
        self.events, self.slots, self._solver = events, slots, solver
        self.most_actions = _most_actions(events)
        self._layouts: dict[tuple[tuple[str, ...], ...], tuple[Array, Array, bool]] = {}

    def predictor(self, subjects: Array, outputs: Array, names: Sequence[Label] = ()) -> Predictor:
        """A function of those subjects' parameters, by subject and by row.

        `outputs` has a code for each of their rows, and −1 for one that is not predicted. The
        result has shape (draws, predicted rows).
        """
        return self._solver(Part(self, subjects, outputs))

    def notes(self) -> list[str]:
        return on_records(self.events)

    def on_grid(self, x: str, grid: Array) -> tuple[pd.DataFrame, Array]:
        if find(self.events.frame, "TIME").name != x:  # type: ignore[union-attr]
            raise ValueError(f"the curves of an event table are against TIME, not {x!r}")
        return _invented_rows.with_times(self.events, grid)

    def probe(self) -> tuple[dict[str, Any], Array]:
        return _invented_rows.probe(self.events)

    def layout(
        self, by_subject: tuple[str, ...], by_row: tuple[str, ...]
    ) -> tuple[Array, Array, bool]:
        """The slots of those parameters, and whether any of them acts on the doses."""
        if (by_subject, by_row) not in self._layouts:
            names = [*by_subject, *by_row]
            self._check_modelled_infusions(names)
            self._layouts[by_subject, by_row] = (
                np.array([self.slots.positions[name] for name in by_subject], np.int64),
                np.array([self.slots.positions[name] for name in by_row], np.int64),
                any(map(self.slots.acts_on_doses, names)),
            )
        return self._layouts[by_subject, by_row]

    def _check_modelled_infusions(self, names: list[str]) -> None:
        in_table_order = self.events.records[np.argsort(self.events.records["row"])]
        has_rates = find(self.events.frame, "RATE") is not None
        for compartment in range(self.slots.compartments):
            for code, kind in ((MODELLED_RATE, "rate"), (MODELLED_DURATION, "duration")):
                name = dose_parameter(kind, compartment)
                needs_it = in_table_order["rate"] == code
                needs_it &= in_table_order["compartment"] == compartment
                if name not in names:
                    self.events.refuse(needs_it, "RATE", f"which needs the parameter {name!r}")
                elif not has_rates and in_table_order["amount"].any() and not needs_it.any():
                    raise ValueError(
                        f"the parameter {name!r} acts on doses whose RATE is {code}, "
                        "but the table has no column RATE"
                    )


class Part:
    """Some subjects of a design, with their rows numbered from 0.

    Attributes
    ----------
    rows, outputs
        The rows that are predicted, and the output of each.
    subjects, times
        Of every row.
    """

    def __init__(self, design: DosingDesign, subjects: Array, outputs: Array) -> None:
        table = design.events.table
        in_table = rows_of(subjects, table.firsts, table.counts)
        counts = table.counts[subjects]
        self.design, self.firsts = design, np.cumsum(counts) - counts
        self.records = design.events.records[in_table]
        self.records["row"] += np.arange(len(in_table)) - in_table
        self.subjects = np.arange(len(subjects)).repeat(counts)
        self.times = np.empty(len(in_table))
        self.times[self.records["row"]] = self.records["time"]
        self.rows = np.flatnonzero(outputs >= 0)
        self.outputs = outputs[self.rows].astype(np.int64)

    def at_rows(
        self, name: str, by_subject: Parameters, by_row: Parameters, rows: Any = slice(None)
    ) -> Array:
        if name in by_row:
            return by_row[name][..., rows]
        values = by_subject[name]
        return values[..., self.subjects[rows]] if np.ndim(values) else values

    def solver(
        self, kernel: Callable[..., None], *own_arguments: Any, threads: int = 1
    ) -> Predictor:
        """`kernel` is `_closed_form.predict` or `_integration.predict`, which begin alike."""
        design, records, slots = self.design, self.records, self.design.slots
        columns = np.full(len(records), -1)
        columns[self.rows] = np.arange(len(self.rows))
        spans, most_records = self._spans(columns >= 0), np.bincount(self.subjects).max()

        def predict(by_subject: Parameters, by_row: Parameters) -> Array:
            draws = _draws([*by_subject.values(), *by_row.values()])
            by_subject, by_row = (
                {name: each[name] for name in each if name in slots.positions}
                for each in (by_subject, by_row)
            )
            subject_slots, row_slots, doses_vary = design.layout(tuple(by_subject), tuple(by_row))
            values = (
                _stack(by_subject, draws, len(self.firsts)),
                _stack(by_row, draws, len(records)),
            )
            result = np.empty((draws, len(self.rows)))

            def solve(own_draws: slice, own_spans: Array) -> None:
                kernel(
                    result[own_draws],
                    *(np.ascontiguousarray(each[:, own_draws]) for each in values),
                    subject_slots,
                    row_slots,
                    slots.defaults.copy(),
                    doses_vary,
                    records,
                    own_spans,
                    columns,
                    # Each call has its own scratch, so threads can share a predictor.
                    np.empty(design.most_actions, ACTION),
                    np.empty(most_records, GIVEN),
                    np.empty(slots.compartments, INFLOW),
                    *own_arguments,
                )

            _in_threads(solve, draws, spans, min(threads, draws * len(spans) // _SOLVES_PER_THREAD))
            return result

        return predict

    def _spans(self, predicted: Array) -> Array:
        """For each subject with a predicted row: its number, the range of its records up to the
        last such one, and the range of its columns in the result."""
        firsts, ends = self.firsts, np.arange(1, len(predicted) + 1)
        stops = np.maximum.reduceat(predicted[self.records["row"]] * ends, firsts)
        edges = np.r_[0, np.cumsum(predicted)][np.r_[firsts, len(predicted)]]
        spans = np.column_stack([np.arange(len(firsts)), firsts, stops, edges[:-1], edges[1:]])
        return np.ascontiguousarray(spans[stops > 0], np.int64)


def _in_threads(
    solve: Callable[[slice, Array], None], draws: int, spans: Array, count: int
) -> None:
    """Divide the draws among so many threads, or if those are few, the subjects."""
    if count < 2:
        return solve(slice(None), spans)
    shares = [(slice(None), spans[each::count].copy()) for each in range(count)]
    if draws >= len(spans):
        edges = np.linspace(0, draws, count + 1).astype(int)
        shares = [(slice(*pair), spans) for pair in pairwise(edges)]
    with ThreadPoolExecutor(count) as pool:
        for each in [pool.submit(solve, *share) for share in shares]:
            each.result()
    return None


def _most_actions(events: EventTable) -> int:
    """A bound on the length of any subject's schedule, whatever its parameters."""
    records, firsts, sizes = events.records, events.table.firsts, events.table.counts
    period_starts = np.flatnonzero(records["resets"])
    period_ends = np.maximum.reduceat(records["time"], period_starts)
    time_left = period_ends[np.cumsum(records["resets"]) - 1] - records["time"]
    with np.errstate(over="ignore"):
        # Twice the schedule's allowance for rounding, so that no dose goes uncounted.
        time_left += 4e-14 * np.repeat(np.maximum.reduceat(abs(records["time"]), firsts), sizes)
        that_fit = time_left / np.where(records["interval"] > 0, records["interval"], 1)
    doses = records["is_dose"] * (1 + np.minimum(records["additional"], np.floor(that_fit)))

    too_many = np.repeat(np.add.reduceat(doses, firsts) > MAX_DOSES, sizes)
    if too_many.any():
        largest = np.argmax(doses * too_many)
        faulty = np.arange(len(records)) == records["row"][largest]
        reason = f"and that subject has over {MAX_DOSES:,} doses, which is the limit"
        events.refuse(faulty, "ADDL" if doses[largest] > 1 else "AMT", reason)
    earlier_doses = (records["steady_state"] > 0) * (MAX_OVERLAP + 1)
    # A record may restart, add a steady state and predict. A dose may start and end.
    return int(np.add.reduceat(3 + 2 * (doses + earlier_doses), firsts).max())


def _draws(values: list[Array]) -> int:
    for value in values:
        if getattr(value, "ndim", 0) == 2 and len(value) != 1:
            return len(value)
    return 1


def _stack(parameters: Parameters, draws: int, width: int) -> Array:
    stacked = np.empty((len(parameters), draws, width))
    for index, value in enumerate(parameters.values()):
        stacked[index] = value
    return stacked
