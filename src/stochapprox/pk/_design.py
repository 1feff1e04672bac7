"""A model's predictions for one event table, with all that does not change prepared once."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stochapprox._arguments import Array
from stochapprox.pk._columns import find
from stochapprox.pk._records import MODELLED_DURATION, MODELLED_RATE, EventTable
from stochapprox.pk._schedule import ACTION, DOSE_PARAMETERS, GIVEN, INFLOW, MAX_OVERLAP

MAX_DOSES = 100_000  # of one subject, up to its last record
Parameters = Mapping[str, Array]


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
    """`kernel` is `_closed_form.predict` or `_integration.predict`, which begin alike."""

    def __init__(
        self,
        table: EventTable,
        slots: ParameterSlots,
        check_parameters: Callable[[list[str]], None],
        kernel: Callable[..., None],
        kernel_arguments: tuple[Any, ...],
    ) -> None:
        self.table, self.observed = table, table.observed
        self._slots, self._check_parameters = slots, check_parameters
        self._kernel, self._kernel_arguments = kernel, kernel_arguments
        self._most_records = int(np.diff(table.starts).max())
        self._most_actions = _most_actions(table)
        self._layouts: dict[tuple[tuple[str, ...], ...], tuple[Array, Array, bool]] = {}

    def predictor(self, rows: Array) -> Callable[[Parameters, Parameters], Array]:
        """A function of the parameters by subject and by row, of shape (draws, chosen rows)."""
        rows = np.asarray(rows, bool)
        records, subjects = self.table.records, len(self.table.starts) - 1
        if rows.shape != records.shape:
            raise ValueError(f"rows must have shape {records.shape}, not {rows.shape}")
        columns = np.where(rows, np.cumsum(rows) - 1, -1)
        spans, chosen = _spans(self.table, rows), int(rows.sum())

        def predict(by_subject: Parameters, by_row: Parameters) -> Array:
            subject_slots, row_slots, doses_vary = self._layout(tuple(by_subject), tuple(by_row))
            draws = _draws([*by_subject.values(), *by_row.values()])
            result = np.empty((draws, chosen))
            self._kernel(
                result,
                _stack(by_subject, draws, subjects),
                _stack(by_row, draws, len(records)),
                subject_slots,
                row_slots,
                self._slots.defaults.copy(),
                doses_vary,
                records,
                spans,
                columns,
                # Each call has its own scratch, so threads can share a predictor.
                np.empty(self._most_actions, ACTION),
                np.empty(self._most_records, GIVEN),
                np.empty(self._slots.compartments, INFLOW),
                *self._kernel_arguments,
            )
            return result

        return predict

    def _layout(
        self, by_subject: tuple[str, ...], by_row: tuple[str, ...]
    ) -> tuple[Array, Array, bool]:
        if (by_subject, by_row) not in self._layouts:
            names = [*by_subject, *by_row]
            self._check_parameters(names)
            self._check_modelled_infusions(names)
            self._layouts[by_subject, by_row] = (
                np.array([self._slots.positions[name] for name in by_subject], np.int64),
                np.array([self._slots.positions[name] for name in by_row], np.int64),
                any(map(self._slots.acts_on_doses, names)),
            )
        return self._layouts[by_subject, by_row]

    def _check_modelled_infusions(self, names: list[str]) -> None:
        in_table_order = self.table.records[np.argsort(self.table.records["row"])]
        has_rates = find(self.table.frame, "RATE") is not None
        for compartment in range(self._slots.compartments):
            for code, kind in ((MODELLED_RATE, "rate"), (MODELLED_DURATION, "duration")):
                name = dose_parameter(kind, compartment)
                needs_it = in_table_order["rate"] == code
                needs_it &= in_table_order["compartment"] == compartment
                if name not in names:
                    self.table.refuse(needs_it, "RATE", f"which needs the parameter {name!r}")
                elif not has_rates and in_table_order["amount"].any() and not needs_it.any():
                    raise ValueError(
                        f"the parameter {name!r} acts on doses whose RATE is {code}, "
                        "but the table has no column RATE"
                    )


def _most_actions(table: EventTable) -> int:
    """A bound on the length of any subject's schedule, whatever its parameters."""
    records, firsts = table.records, table.starts[:-1]
    sizes = np.diff(table.starts)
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
        table.refuse(faulty, "ADDL" if doses[largest] > 1 else "AMT", reason)
    earlier_doses = (records["steady_state"] > 0) * (MAX_OVERLAP + 1)
    # A record may restart, add a steady state and predict. A dose may start and end.
    return int(np.add.reduceat(3 + 2 * (doses + earlier_doses), firsts).max())


def _spans(table: EventTable, rows: Array) -> Array:
    """For each subject with a chosen row: its number, the range of its records up to the last
    chosen one, and the range of its columns in the result."""
    firsts = table.starts[:-1]
    is_chosen = rows[table.records["row"]]
    stops = np.maximum.reduceat(is_chosen * np.arange(1, len(rows) + 1), firsts)
    edges = np.r_[0, np.cumsum(rows)][table.starts]
    spans = np.column_stack([np.arange(len(firsts)), firsts, stops, edges[:-1], edges[1:]])
    return np.ascontiguousarray(spans[stops > 0], np.int64)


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
