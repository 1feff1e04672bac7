"""Missing values and times, which scikit-learn's validation refuses or turns into numbers."""

from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array

_NUMBERS = "biuf"  # NumPy's kinds: booleans, signed and unsigned integers, floats
_TIMES = "mM"  # durations and dates


def with_nan_for_missing(X: Any) -> Any:
    """A table keeps its column names. Plain numbers are not copied."""
    if np.ma.isMaskedArray(X):
        return np.ma.filled(X.astype(float), np.nan)
    if isinstance(X, np.ndarray) and X.dtype == object:
        return np.where(pd.isna(X), np.nan, X)
    if isinstance(X, pd.DataFrame) and any(dtype.kind not in _NUMBERS for dtype in X.dtypes):
        columns = [_numbers(column) for _, column in X.items()]
        return pd.DataFrame(np.column_stack(columns), columns=X.columns)
    return X


def in_universal_time(X: Any) -> Any:
    """With plain dates in place of those that have a time zone."""
    if not isinstance(X, pd.DataFrame):
        return X
    for position, dtype in enumerate(X.dtypes):
        if isinstance(dtype, pd.DatetimeTZDtype):
            X = X.copy(deep=False)
            X.isetitem(position, X.iloc[:, position].dt.tz_convert(None))
    return X


def time_types(X: Any) -> dict[int, np.dtype[Any]]:
    """By position, of the columns that hold dates or durations."""
    if isinstance(X, pd.DataFrame):
        types = list(X.dtypes)
    else:
        types = [X.dtype] * X.shape[1] if isinstance(X, np.ndarray) and X.ndim == 2 else []
    return {
        position: each
        for position, each in enumerate(types)
        if isinstance(each, np.dtype) and each.kind in _TIMES
    }


def in_time_units(X: Any, fitted: dict[int, np.dtype[Any]]) -> Any:
    """With dates and durations in the units of the fit, since pandas chooses a unit by itself."""
    other = [each for each, own in time_types(X).items() if fitted.get(each, own) != own]
    if other and isinstance(X, np.ndarray):
        return X.astype(fitted[other[0]])
    return X.astype({X.columns[each]: fitted[each] for each in other}) if other else X


def times_as_numbers(values: Array) -> Array:
    """In their own unit. NumPy would read a missing one as −2⁶³."""
    if values.dtype.kind not in _TIMES:
        return values
    return np.where(np.isnat(values), np.nan, values.astype(np.int64))


def _numbers(column: pd.Series) -> Array:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in _TIMES:
        return times_as_numbers(column.to_numpy())
    try:
        return column.astype(object).where(column.notna(), np.nan).to_numpy(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"column {column.name!r} does not hold numbers: drop it, or encode it ({error})"
        ) from None
