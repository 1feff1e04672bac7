"""The user's equations, integrated from each dose to the next."""

import math
from typing import Any

import numpy as np

from stochapprox._arguments import Array
from stochapprox._jit import jit
from stochapprox.pk._cyrk import solve
from stochapprox.pk._equations import FIRST_RATE, MAX_OUTPUTS, NOISE, ORIGIN
from stochapprox.pk._schedule import (
    ADD_AMOUNT,
    ADD_STEADY_STATE,
    PER_COMPARTMENT,
    PREDICT,
    RESTART,
    SET_RATE,
    dosing_cycle,
    load,
    schedule,
)

# Each holds between one dose and the next. Equations that need more explicit steps are stiff.
MAX_EXPLICIT_STEPS, MAX_STIFF_STEPS = 200, 20_000
MAX_CYCLES = 5_000  # of dosing, on the way to steady state
_MAX_DOUBLINGS = 40  # of the length of a constant infusion, on the way to steady state
# An input that is written in terms of t can hide between the points at which the solver looks.
# With these steps from each record to the next, the points are under 1% of the way apart.
_LEAST_EXPLICIT_STEPS, _LEAST_STIFF_STEPS = 32, 128
_NOISE_IN_TOLERANCES = 100  # the solver bounds each step's mean error, not each state's total


@jit
def predict(
    result: Array,
    by_subject: Array,
    by_row: Array,
    subject_slots: Array,
    row_slots: Array,
    values: Array,
    doses_vary: bool,
    records: Array,
    spans: Array,
    columns: Array,
    actions: Array,
    given: Array,
    inflows: Array,
    tolerances: Array,
    outputs: Array,
    reads_time: bool,
    derivatives: int,
    output: Any,
    initial: Any,
    integrate: Any,
    succeeded: Any,
    length_of: Any,
    states_of: Any,
    free: Any,
    explicit_method: int,
    stiff_method: int,
) -> None:
    """`values` ends in the equations' parameters, and `tolerances` has a row for each subject.

    `outputs` tells, for each column of the result, which of the model's outputs it is.
    """
    size, library = len(inflows), (integrate, succeeded, length_of, states_of, free)
    parameters = values[PER_COMPARTMENT * size :]
    context = np.zeros(FIRST_RATE + size + len(parameters))
    state, prediction, is_stiff = np.empty(size), np.empty(MAX_OUTPUTS), np.zeros(1, np.bool_)
    times, path = np.empty(len(actions)), np.empty((len(actions), size))
    for span in range(len(spans)):
        subject, start, stop, first_column, stop_column = spans[span]
        own_records = records[start:stop]
        context[NOISE] = _NOISE_IN_TOLERANCES * tolerances[subject, 1]
        methods = (explicit_method, stiff_method)
        solver = (derivatives, tolerances[subject], methods, is_stiff, reads_time, library)
        count = 0
        for draw in range(len(result)):
            load(values, by_subject, subject_slots, draw, subject)
            if doses_vary or draw == 0:
                count = schedule(
                    actions, own_records, columns, values, by_row, row_slots, draw, given, inflows
                )
            is_stiff[0], possible, first, now = False, count > 0, 0, 0.0
            while possible and first < count:
                load(values, by_row, row_slots, draw, actions[first].row)
                for index in range(len(parameters)):
                    context[FIRST_RATE + size + index] = parameters[index]
                    possible &= math.isfinite(parameters[index])
                if actions[first].kind == RESTART:
                    now = actions[first].time
                origin = context[ORIGIN] = now
                last = first
                if not reads_time:
                    last = _end_of_stretch(actions, first, count, by_row, row_slots, size, draw)
                stops = _elapsed_times(times, actions, first, last, origin)
                if possible and stops:
                    possible = _advance(path, state, times[:stops], context, solver)

                reached = 0
                for index in range(first, last + 1):
                    action = actions[index]
                    now = action.time
                    if possible and reached < stops and now - origin == times[reached]:
                        _copy(state, path[reached])
                        reached += 1
                    if not possible:
                        break
                    if action.kind == PREDICT:
                        output(prediction.ctypes, now - origin, state.ctypes, context.ctypes)
                        if action.target >= 0:
                            result[draw, action.target] = prediction[outputs[action.target]]
                            possible = math.isfinite(result[draw, action.target])
                    else:
                        context[ORIGIN] = now
                        possible = _take(action, state, context, initial, solver)
                first = last + 1
            if not possible:
                for column in range(first_column, stop_column):
                    result[draw, column] = np.nan


@jit
def _end_of_stretch(
    actions: Array, first: int, count: int, by_row: Array, row_slots: Array, size: int, draw: int
) -> int:
    """The last action that the solver can reach without a change of input or of parameters."""
    last = first
    while actions[last].kind == PREDICT and last + 1 < count and actions[last + 1].kind != RESTART:
        row, next_row = actions[last].row, actions[last + 1].row
        for index in range(len(row_slots)):
            is_in_equations = row_slots[index] >= PER_COMPARTMENT * size
            if is_in_equations and by_row[index, draw, row] != by_row[index, draw, next_row]:
                return last
        last += 1
    return last


@jit
def _elapsed_times(times: Array, actions: Array, first: int, last: int, origin: float) -> int:
    """Fill `times` with the distinct ones after `origin`, and count them."""
    count, latest = 0, 0.0
    for index in range(first, last + 1):
        if actions[index].time - origin > latest:
            times[count] = latest = actions[index].time - origin
            count += 1
    return count


@jit
def _advance(path: Array, state: Array, times: Array, context: Array, solver: Any) -> bool:
    """Once the explicit method has failed, the stiff one serves the rest of this subject."""
    derivatives, tolerances, methods, is_stiff, reads_time, library = solver
    while True:
        method = methods[1] if is_stiff[0] else methods[0]
        limit = MAX_STIFF_STEPS if is_stiff[0] else MAX_EXPLICIT_STEPS
        least = _LEAST_STIFF_STEPS if is_stiff[0] else _LEAST_EXPLICIT_STEPS
        longest = times[-1] / least if reads_time else np.inf
        if solve(
            path, state, times, context, tolerances, derivatives, method, limit, longest, library
        ):
            return True
        if is_stiff[0]:
            return False
        is_stiff[0] = True


@jit
def _take(action: Any, state: Array, context: Array, initial: Any, solver: Any) -> bool:
    if action.kind == RESTART:
        for index in range(len(state)):
            context[FIRST_RATE + index] = 0.0
        initial(state.ctypes, 0.0, state.ctypes, context.ctypes)
    elif action.kind == ADD_AMOUNT:
        state[action.target] += action.amount
    elif action.kind == SET_RATE:
        context[FIRST_RATE + action.target] = action.rate
    elif action.kind == ADD_STEADY_STATE:
        steady, alone = np.empty(len(state)), context.copy()
        initial(steady.ctypes, 0.0, steady.ctypes, context.ctypes)
        for index in range(len(state)):
            state[index] -= steady[index]
            alone[FIRST_RATE + index] = 0.0
        if not _find_steady_state(steady, action, alone, solver):
            return False
        for index in range(len(state)):
            state[index] += steady[index]
    finite = True
    for value in state:
        finite &= math.isfinite(value)
    return finite


@jit
def _find_steady_state(state: Array, action: Any, context: Array, solver: Any) -> bool:
    """Repeat the dosing interval, or lengthen a constant infusion, until `state` stays put."""
    relative, absolute = solver[1][0], solver[1][1]
    before, path, length = np.empty(len(state)), np.empty((1, len(state))), np.empty(1)
    is_constant = action.interval == 0
    bolus, first_rate, first_length, second_rate = (
        (0.0, action.rate, np.inf, 0.0) if is_constant else dosing_cycle(action)
    )
    since_dose = 0.0 if is_constant else action.since_dose
    settled = False
    for cycle in range(_MAX_DOUBLINGS if is_constant else MAX_CYCLES):
        _copy(before, state)
        # The last pass runs from the latest dose to the record.
        span = since_dose if settled else 2.0**cycle if is_constant else action.interval
        context[ORIGIN] = action.time - span - (0.0 if settled else since_dose)
        state[action.target] += bolus
        for rate, step in (
            (first_rate, min(first_length, span)),
            (second_rate, span - first_length),
        ):
            if step > 0:
                context[FIRST_RATE + action.target], length[0] = rate, step
                if not _advance(path, state, length, context, solver):
                    return False
                _copy(state, path[0])
                context[ORIGIN] += step
        if settled:
            return True
        settled = True
        for index in range(len(state)):
            settled &= abs(state[index] - before[index]) <= absolute + relative * abs(state[index])
    return False


@jit
def _copy(target: Array, source: Array) -> None:
    """`target[:] = source` takes Numba seconds longer to compile."""
    for index in range(len(target)):
        target[index] = source[index]
