"""A subject's records, unrolled into the actions that a model takes, in order of time.

Lag, bioavailability and modelled rates move doses, so each draw may have its own schedule.
"""

import math
from heapq import heappop, heappush
from typing import Any

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.pk._records import MODELLED_DURATION, MODELLED_RATE

# The kinds of action. A model first advances to the action's time, unless it is RESTART.
RESTART, ADD_STEADY_STATE, ADD_AMOUNT, SET_RATE, PREDICT = range(5)
# The kinds of entry in the queue of what is still to come.
_STEADY_STATE, _DOSE_STARTS, _INFUSION_ENDS = range(3)

# Each compartment has these among a model's values, in this order and with these defaults.
DOSE_PARAMETERS = {"lag": 0.0, "F": 1.0, "rate": math.nan, "duration": math.nan}
PER_COMPARTMENT = len(DOSE_PARAMETERS)
# At steady state, a dose's lag and duration together may span this many intervals.
MAX_OVERLAP = 100
# Times this close, relative to their size, differ by rounding: 3 × 0.1 ties with 0.3.
_SAME_TIME = 1e-14

ACTION = np.dtype(
    [
        ("kind", np.int64),
        ("time", np.float64),
        ("row", np.int64),  # whose parameters hold in the interval that ends here
        ("target", np.int64),  # a compartment, or for PREDICT a column of the result or −1
        ("amount", np.float64),
        ("rate", np.float64),
        # The rest describe a steady state. An interval of 0 is a constant infusion.
        ("duration", np.float64),
        ("interval", np.float64),
        ("since_dose", np.float64),
    ]
)
# What a dose record gives under one draw. A bolus has a duration of 0.
GIVEN = np.dtype([(name, np.float64) for name in ("lag", "amount", "rate", "duration")])
# What flows into a compartment. The count lets the rate return to exactly 0.
INFLOW = np.dtype([("rate", np.float64), ("infusions", np.int64)])


@jit
def load(values: Array, source: Array, slots: Array, draw: int, column: int) -> bool:
    """Copy one subject's or one row's parameters into `values`, and tell if any has changed."""
    changed = False
    for index in range(len(slots)):
        value = source[index, draw, column]
        changed |= value != values[slots[index]]
        values[slots[index]] = value
    return changed


@jit
def schedule(
    actions: Array,
    records: Array,
    columns: Array,
    values: Array,
    by_row: Array,
    row_slots: Array,
    draw: int,
    given: Array,
    inflows: Array,
) -> int:
    """Fill `actions` and count them, or return 0 if a dose's parameters are impossible.

    `columns` gives each row's column in the result, or −1. `given` and `inflows` are scratch.
    """
    queue = [(0.0, 0, 0, 0)]  # time, kind, record, and which of its repeats
    count = 0
    for index in range(len(records)):
        record = records[index]
        now, row = record.time, record.row
        if record.resets:
            queue.clear()
            for inflow in inflows:
                inflow.rate, inflow.infusions = 0.0, 0
            _set(actions[count], RESTART, now, row, 0)
            count += 1

        if record.is_dose:
            load(values, by_row, row_slots, draw, row)
            slot = PER_COMPARTMENT * record.compartment
            lag, fraction = values[slot], values[slot + 1]
            if not _resolve(
                given[index], record, lag, fraction, values[slot + 2], values[slot + 3]
            ):
                return 0
            repeat = 0
            if record.steady_state:
                heappush(queue, (now, _STEADY_STATE, index, 0))
            if record.steady_state and record.interval > 0:
                # Earlier doses of the series may still be waiting, or running.
                overlap = (lag + given[index].duration) / record.interval
                if overlap > MAX_OVERLAP:
                    return 0
                repeat = -int(overlap)
            if record.amount > 0:
                start = now + lag + repeat * record.interval
                heappush(queue, (max(start, now), _DOSE_STARTS, index, repeat))

        due = now + _SAME_TIME * (abs(now) + abs(records[0].time))
        while len(queue) and queue[0][0] <= due:
            time, kind, origin, repeat = heappop(queue)
            source, dose, action = records[origin], given[origin], actions[count]
            count += 1
            _set(action, SET_RATE, min(time, now), row, source.compartment)
            if kind == _STEADY_STATE:
                _describe_steady_state(action, source, dose)
            elif kind == _INFUSION_ENDS:
                action.rate = _change(inflows[source.compartment], dose.rate, -1)
            else:
                start = source.time + dose.lag + repeat * source.interval
                if dose.duration > 0:
                    action.rate = _change(inflows[source.compartment], dose.rate, 1)
                    heappush(queue, (max(start + dose.duration, time), _INFUSION_ENDS, origin, 0))
                else:
                    action.kind, action.amount = ADD_AMOUNT, dose.amount
                if repeat < source.additional:
                    start = source.time + dose.lag + (repeat + 1) * source.interval
                    heappush(queue, (max(start, time), _DOSE_STARTS, origin, repeat + 1))

        # Where parameters vary, each record ends an interval, whether it is predicted or not.
        if columns[row] >= 0 or len(row_slots):
            _set(actions[count], PREDICT, now, row, columns[row])
            count += 1
    return count


@jit
def _set(action: Any, kind: int, time: float, row: int, target: int) -> None:
    action.kind, action.time, action.row, action.target = kind, time, row, target


@jit
def _resolve(
    dose: Any, record: Any, lag: float, fraction: float, rate: float, duration: float
) -> bool:
    """As in NONMEM, F scales an infusion's duration if its rate is fixed, and else its rate."""
    dose.lag, dose.amount = lag, fraction * record.amount
    if record.rate == MODELLED_DURATION or record.duration > 0:
        dose.duration = duration = record.duration or duration
        dose.rate = dose.amount / duration if duration > 0 else 0.0
    elif record.rate == 0:
        dose.duration, dose.rate = 0.0, 0.0
    else:
        dose.rate = rate if record.rate == MODELLED_RATE else record.rate
        dose.duration = dose.amount / dose.rate
    # An infusion too short to move the clock would lose its drug.
    if 0 <= dose.duration < _SAME_TIME**0.75 * (abs(record.time) + lag + record.interval):
        dose.duration = 0.0
    none_negative = lag >= 0 and fraction >= 0 and dose.rate >= 0 and dose.duration >= 0
    return bool(none_negative and math.isfinite(lag + dose.amount + dose.rate + dose.duration))


@jit
def _change(inflow: Any, rate: float, infusions: int) -> float:
    inflow.infusions += infusions
    inflow.rate = inflow.rate + infusions * rate if inflow.infusions else 0.0
    return float(inflow.rate)


@jit
def _describe_steady_state(action: Any, record: Any, dose: Any) -> None:
    action.kind, action.interval = ADD_STEADY_STATE, record.interval
    action.amount, action.rate, action.duration = dose.amount, dose.rate, dose.duration
    if record.interval > 0:
        still_waiting = int(dose.lag / record.interval)
        action.since_dose = max((still_waiting + 1) * record.interval - dose.lag, 0.0)


@jit
def dosing_cycle(action: Any) -> tuple[float, float, float, float]:
    """One interval at steady state: its bolus, the first rate and how long it lasts, and the
    rate after that. An infusion longer than the interval overlaps the next ones."""
    if action.duration == 0:
        return action.amount, 0.0, 0.0, 0.0
    always_running = int(action.duration / action.interval)
    length = max(action.duration - always_running * action.interval, 0.0)
    return 0.0, (always_running + 1) * action.rate, length, always_running * action.rate
