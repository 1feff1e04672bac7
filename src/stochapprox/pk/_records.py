"""An event table, checked against NONMEM's rules and put in the order in which it acts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables import roles
from stochapprox._tables.cells import find, numbers, optional_numbers, refuse, refuse_in, require
from stochapprox._tables.roles import DOSE, OBSERVATION, OTHER_EVENT, RESET, RESET_AND_DOSE
from stochapprox._tables.table import Table
from stochapprox.pk._order import acting_order

MODELLED_RATE, MODELLED_DURATION = -1, -2  # RATE
DURATION_COLUMNS = ("TINF", "DUR")  # Monolix's name, and nlmixr2's

RECORD = np.dtype(
    [
        ("time", np.float64),
        ("amount", np.float64),
        ("rate", np.float64),
        ("duration", np.float64),  # of an infusion that is given by it, and otherwise 0
        ("interval", np.float64),
        ("additional", np.int64),
        ("steady_state", np.int64),
        ("compartment", np.int64),  # of a dose, from 0
        ("is_dose", np.bool_),
        ("resets", np.bool_),
        ("row", np.int64),  # its position in the table
    ],
    align=True,
)

_UNSUPPORTED = {
    **dict.fromkeys(["DATE", "DAT1", "DAT2", "DAT3"], "put the elapsed time in TIME"),
    **dict.fromkeys([f"XVID{index}" for index in range(1, 6)], "give each event its own row"),
    "PCMT": "name the column of outputs by output=",
    "CALL": "parameters are computed at every record",
    "CONT": "put each record in one row",
    "L1": "name the subject in ID",
    "L2": "observations are taken to be independent",
    "MRG_": "there are no marginal records",
    "RAW_": "there are no raw-data averages",
    "RPT_": "records are not repeated",
    "REPL_": "copy the subjects' rows",
}


def observation_records(frame: pd.DataFrame) -> Array:
    return (_events(frame) == OBSERVATION) & (roles.code(frame, "MDV", last=1) == 0)


def _events(frame: pd.DataFrame) -> Array:
    """EVID. Without it, a record's dose columns and MDV tell its kind, as in NM-TRAN."""
    for name in ("TIME", "AMT"):
        likely = [column.name for column in roles.lookalikes(frame, name)]
        guess = dict(zip([name], likely, strict=False))
        remedy = f". Rename a column, or give pk.read_events roles={guess}"
        require(frame, name, remedy if likely else "")
    gives_drug = (optional_numbers(frame, "AMT") > 0) | (roles.code(frame, "SS", last=2) > 0)
    has_no_value = roles.code(frame, "MDV", last=1) == 1
    implied = np.select([gives_drug, has_no_value], [DOSE, OTHER_EVENT], OBSERVATION)
    return roles.code(frame, "EVID", last=RESET_AND_DOSE, missing=implied)


class EventTable:
    """`observed` and `observed_compartment` follow the table's rows. `records` are sorted by
    subject and time, so a subject has the same range of them as of the rows."""

    def __init__(
        self, table: Table, compartments: Sequence[str], occasions: Sequence[str] = ()
    ) -> None:
        self.table, self.frame = table, table.frame
        event = _events(self.frame)
        self.observed = observation_records(self.frame)
        records = np.zeros(len(self.frame), RECORD)
        records["row"] = np.arange(len(records))
        records["time"] = optional_numbers(self.frame, "TIME", missing=np.nan)
        self.refuse(np.isnan(records["time"]), "TIME", "but each record needs a time")
        records["is_dose"] = np.isin(event, (DOSE, RESET_AND_DOSE))
        self._read_doses(records)
        self._check_doses(records)
        self._read_durations(records)
        self._read_compartments(records, compartments)
        self._refuse_ignored_columns(records)

        order, resets = acting_order(table, records, event >= RESET, occasions)
        records["resets"] = resets | (records["steady_state"] == 1)
        self.records = records[order]
        self.records["resets"][table.firsts] = True

    def refuse(self, faulty: Array, name: str, reason: str) -> None:
        """`faulty` follows the table's rows."""
        refuse_in(self.frame, name, faulty, reason)

    def _read_doses(self, records: Array) -> None:
        amount, rate, interval, additional = (
            optional_numbers(self.frame, name) for name in ("AMT", "RATE", "II", "ADDL")
        )
        self.refuse(amount < 0, "AMT", "but a dose cannot be negative")
        modelled = np.isin(rate, (MODELLED_RATE, MODELLED_DURATION))
        self.refuse((rate < 0) & ~modelled, "RATE", "but its only negative codes are -1 and -2")
        self.refuse(interval < 0, "II", "but an interval cannot be negative")
        is_count = (additional >= 0) & (additional % 1 == 0)
        self.refuse(~is_count, "ADDL", "but it must be a whole number of at least 0")
        records["amount"], records["rate"], records["interval"] = amount, rate, interval
        records["additional"] = np.minimum(additional, 2.0**62)
        records["steady_state"] = roles.code(self.frame, "SS", last=2)

    def _read_durations(self, records: Array) -> None:
        """A RATE beside a duration must agree with it, and then holds."""
        for name in DURATION_COLUMNS:
            column = find(self.frame, name)
            if column is None or column.name in self.table.used:
                continue
            duration = np.nan_to_num(numbers(column)) * (records["amount"] > 0)
            refuse(duration < 0, column, "but a duration cannot be negative")
            has_rate = records["rate"] != 0
            agrees = np.isclose(records["rate"] * duration, records["amount"], rtol=0.02)
            refuse((duration > 0) & has_rate & ~agrees, column, "which is not AMT / RATE")
            records["duration"] = np.where(
                has_rate | (duration == 0), records["duration"], duration
            )

    def _check_doses(self, records: Array) -> None:
        is_dose, rate = records["is_dose"], records["rate"]
        fields = {"AMT": "amount", "RATE": "rate", "ADDL": "additional", "SS": "steady_state"}
        for name, field in fields.items():
            misplaced = ~is_dose & (records[field] != 0)
            self.refuse(misplaced, name, "but that record is not a dose (EVID 1 or 4, with an AMT)")
        no_interval, is_steady = records["interval"] == 0, records["steady_state"] > 0
        has_rate = (rate > 0) | (rate == MODELLED_RATE)
        constant_infusion = is_steady & has_rate & (records["amount"] == 0)
        no_amount = np.isnan(optional_numbers(self.frame, "AMT", missing=np.nan))
        self.refuse(is_dose & no_amount & ~constant_infusion, "AMT", "but that record is a dose")
        self.refuse((records["additional"] > 0) & no_interval, "ADDL", "which needs an II above 0")
        self.refuse(
            is_steady & no_interval & ~constant_infusion,
            "SS",
            "which needs an II above 0, or for a constant infusion an AMT of 0 and a RATE",
        )
        self.refuse(
            constant_infusion & ~no_interval,
            "II",
            "but a constant infusion at steady state (AMT 0 with a RATE) has no interval",
        )

    def _read_compartments(self, records: Array, names: Sequence[str]) -> None:
        """0 stands for the default: the first compartment, or for an observation the output."""
        column = find(self.frame, "CMT")
        by_name = {name.upper(): number for number, name in enumerate(names, start=1)}
        given = np.zeros(len(records)) if column is None else numbers(column, by_name)
        given = np.nan_to_num(given)
        self.refuse(given < 0, "CMT", "but turning a compartment off is not supported")
        self.refuse(given % 1 != 0, "CMT", "but it must be a whole number")
        listed = ", ".join(f"{number} ({name})" for number, name in enumerate(names, start=1))
        unknown = records["is_dose"] & (given > len(names))
        self.refuse(unknown, "CMT", f"but the model takes doses only in CMT {listed}")
        records["compartment"] = np.where(records["is_dose"], np.maximum(given - 1, 0), 0)
        self.observed_compartment = np.where(self.observed, given, 0)

    def _refuse_ignored_columns(self, records: Array) -> None:
        frame, used, doses = self.frame, self.table.used, records["is_dose"]
        for name, remedy in _UNSUPPORTED.items():
            if (column := find(frame, name)) is not None and column.name not in used:
                reason = f"but {name} is not supported: {remedy}, and drop or rename the column"
                refuse(roles.is_set(column), column, reason)
        boluses = doses & (records["rate"] == 0) & (records["duration"] == 0)
        for role in ("RATE", "TINF"):
            roles.refuse_ignored(frame, role, boluses, used)
        for role, rows in {"II": doses, "ADDL": doses, "SS": doses, "EVID": True}.items():
            if find(frame, role) is None:
                roles.refuse_ignored(frame, role, np.asarray(rows), used)
        if find(frame, "CMT") is None:
            for column in roles.lookalikes(frame, "CMT", used):
                refuse(
                    roles.differs(column, doses),
                    column,
                    "and differs in earlier doses, but that column would be ignored: give each "
                    "dose's compartment in CMT, or drop it",
                )
