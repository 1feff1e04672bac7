"""Predictions for a model, its parameters and an event table."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import NON_NEGATIVE, POSITIVE, Array, number, real_array
from stochapprox._tables import roles
from stochapprox._tables.cells import as_frame, find, numbers, refuse
from stochapprox._tables.outputs import output_codes
from stochapprox._tables.table import Table
from stochapprox.pk._model import DosingModel
from stochapprox.pk._schedule import MAX_OVERLAP

_ANY = "(-inf, inf)"


def simulate(
    model: DosingModel,
    parameters: Mapping[str, Any],
    events: Any,
    *,
    group: Hashable = None,
    output: Hashable = None,
) -> Any:
    """The model's prediction at each record of an event table, without noise.

    The table follows NONMEM's conventions (Beal, Sheiner, Boeckmann and Bauer, NONMEM Users
    Guides). The prediction in a dose's own row is the one just after that dose.

    Parameters
    ----------
    model
        A `Compartments` or an `ODE`.
    parameters
        For each name a number, a value for each row, or the name of a column. Between two
        records, the values of the later one hold.
    events
        A pandas or polars DataFrame, or a mapping of columns. It needs TIME and AMT, and may have
        ID, EVID, MDV, CMT, RATE, TINF, II, ADDL and SS, in any letter case.
    group
        The column that names each row's subject. By default that is ID, and a table without one
        is a single subject.
    output
        For a model of several outputs, the column that says which of them each row is.

    Returns
    -------
    ndarray of shape (rows,)
        In the table's order. A row that is commented out, or names no output, has NaN. For a model
        of several outputs and no `output`, a DataFrame with a column for each.

    Examples
    --------
    The trough and the peak at steady state, for 100 mg every 12 hours:

    >>> from stochapprox import pk
    >>> events = {"TIME": [0, 12], "AMT": [100, 0], "II": [12, 0], "SS": [1, 0]}
    >>> peak, trough = pk.simulate(pk.Compartments(1), {"CL": 2, "V": 20}, events)
    >>> print(f"{trough:.3f} to {peak:.3f}")
    2.155 to 7.155
    """
    if not isinstance(model, DosingModel):
        raise TypeError(f"model must be a pk.Compartments or a pk.ODE, not {model!r:.80}")
    if not isinstance(parameters, Mapping | pd.Series):
        raise TypeError(f"parameters must map names to values, not be {parameters!r:.80}")
    if output is not None and not model._outputs:
        raise ValueError(f"output names a column, but {model!r} has no named outputs")
    parameters = dict(parameters)
    model._check_parameters(list(parameters))
    frame = as_frame(events)
    table = Table(frame, "ID" if group is None and find(frame, "ID") is not None else group)
    for value in parameters.values():
        if isinstance(value, str):
            table.column(value)  # which marks it as used
    design = model._design(table)
    records, observed = design.events.records, design.events.observed
    is_dose = np.empty(len(records), bool)
    is_dose[records["row"]] = records["is_dose"]
    constant, by_row = _checked_values(model, parameters, table, is_dose)

    def predicted(outputs: Array) -> Array:
        values = np.full(len(outputs), np.nan)
        predict = design.predictor(np.arange(len(table.labels)), outputs)
        with np.errstate(all="ignore"):
            values[outputs >= 0] = predict(constant, by_row)[0]
        if (failed := (outputs >= 0) & ~np.isfinite(values)).any():
            raise ValueError(
                f"{model!r} has no prediction for the subject in row "
                f"{table.frame.index[failed.argmax()]}. With these parameters the solution is not "
                "finite or cannot be followed, a modelled rate is 0, or an SS dose has no steady "
                f"state or lasts over {MAX_OVERLAP} of its intervals"
            )
        return table.unsorted(values)

    same = np.zeros(len(records), int)
    if output is not None:
        return predicted(output_codes(table.column(output), model._outputs, observed))
    if model._outputs:
        columns = {name: predicted(same + code) for code, name in enumerate(model._outputs)}
        return pd.DataFrame(columns, frame.index)
    roles.refuse_mixed_outputs(table.frame, observed, same, table.used)
    return predicted(same)


def _checked_values(
    model: DosingModel, parameters: dict[str, Any], table: Table, is_dose: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The parameters that are constant, and those with a value for each row of the table."""
    constant, by_row = {}, {}
    for name, value in parameters.items():
        in_kernel = name in model._slots.positions and name not in model._derived
        acts_on_doses = in_kernel and model._slots.acts_on_doses(name)
        bounds = NON_NEGATIVE if acts_on_doses else model._bounds(name) if in_kernel else _ANY
        if not isinstance(value, str) and np.ndim(value) == 0:
            constant[name] = np.array(number(name, np.asarray(value).item(), bounds))
            continue
        column = table.column(value) if isinstance(value, str) else _as_column(name, value, table)
        values = by_row[name] = numbers(column)
        too_low = {POSITIVE: values <= 0, NON_NEGATIVE: values < 0}.get(bounds, False)
        faulty = (too_low | np.isnan(values)) & (is_dose if acts_on_doses else True)
        refuse(faulty, column, f"but {name} must be in {bounds}")
    return constant, by_row


def _as_column(name: str, value: Any, table: Table) -> pd.Series:
    if isinstance(value, pd.Series) and not value.index.equals(table.index):
        raise ValueError(
            f"{name} is a Series whose index is not the table's: "
            "reindex it, or pass its values in the table's order"
        )
    values = real_array(name, value)
    if values.shape != table.index.shape:
        raise ValueError(
            f"{name} must be a number, a column's name or a value for each of the "
            f"{len(table.index)} rows, not an array of shape {values.shape}"
        )
    return pd.Series(values[table.positions], table.frame.index, name=name)
