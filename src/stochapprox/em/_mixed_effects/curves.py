"""Subjects' fitted curves on a fine grid, for plots."""

from typing import Any

import numpy as np
import pandas as pd

from stochapprox._tables import cells
from stochapprox._tables.labels import Label, label, positions
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects.predictions import Predictions
from stochapprox.em._mixed_effects.protocol import as_model

_DEFAULT_CURVES = 12  # three rows of four panels
_MAX_CURVES = 100  # more panels than these cannot be read
_CURVE_POINTS = 150  # enough to look smooth in a panel


def curves(
    fit: Predictions, data: Any, x: str, subjects: Any, output: Label | None
) -> dict[Label, tuple[pd.DataFrame, pd.DataFrame]]:
    """Each subject's residuals of that output, and its means on a grid. Both have a column "x"."""
    record, table = fit._record, fit._table(data)
    if as_model(fit._model)._reads_history:
        table.fill_constants(fit._columns.covariates)
    chosen = table.labels[:_DEFAULT_CURVES] if subjects is None else list(map(label, subjects))
    if not 0 < len(chosen) <= _MAX_CURVES:
        raise ValueError(f"subjects must list from 1 to {_MAX_CURVES} labels, not {len(chosen)}")
    x = table.column(x).name
    result = {}
    for subject, place in zip(chosen, positions(chosen, table.labels), strict=True):
        if place is None:
            raise ValueError(f"column {record.group!r} has no subject {subject!r}")
        own = table.of_rows(table.subjects == place)
        points = fit.residuals(own.frame).assign(x=cells.numbers(own.column(x)))
        on_grid, shown = _on_grid(fit, own, x)
        if output is not None:
            points = points[points["output"] == output]
            on_grid[own.column(record.output).name] = output
        curve = fit._means(on_grid).assign(x=cells.numbers(on_grid[x]))[shown]
        # A gap in the line, where the clock of an event table starts again.
        curve.loc[np.diff(curve["x"], prepend=-np.inf) < 0] = np.nan
        result[subject] = points, curve
    return result


def _on_grid(fit: Predictions, table: Table, x: str) -> tuple[pd.DataFrame, Any]:
    """One subject's table with many more values of x, and which of its rows form the curve."""
    observed = table.numbers(x)
    grid = np.unique(observed)
    if not any(term.column == x and term.levels for term in fit._record.structure.terms):
        grid = np.union1d(grid, np.linspace(grid[0], grid[-1], _CURVE_POINTS))
    return as_model(fit._model)._design(table, fit._columns.occasions).on_grid(x, grid)
