"""A table's columns, by their names in any letter case, and their cells as numbers or as text."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._limits import check_limit

MAX_ROWS = 10_000_000
BLANK = ("", ".")  # NONMEM writes a missing value as a dot
MISSING_NUMBER = (*BLANK, "NA", "N/A", "NAN")  # where a label "NA" may be meant as it is


class MissingColumnError(KeyError, ValueError):
    __str__ = ValueError.__str__


def check_rows(count: int) -> None:
    check_limit("the number of rows", count, MAX_ROWS, "take a sample of the subjects")


def as_frame(data: Any) -> pd.DataFrame:
    """A named level of the index, such as ID, counts as a column."""
    if hasattr(data, "get_columns"):  # polars, whose own conversion needs pyarrow
        check_rows(len(data))
        data = {column.name: column.to_numpy() for column in data.get_columns()}
    if isinstance(data, Mapping):
        sized = [each for each in data.values() if hasattr(each, "__len__")]
        check_rows(max(map(len, sized), default=0))
        try:
            return pd.DataFrame(dict(data))
        except ValueError as error:
            raise ValueError(f"the columns do not make a table: {error}") from None
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            "the table must be a pandas or polars DataFrame, or a mapping of columns, not "
            f"{type(data).__name__}. pk.read_events reads a file"
        )
    check_rows(len(data))
    levels = [name for name in data.index.names if isinstance(name, str)]
    absent = [name for name in levels if find(data, name) is None]
    return data.assign(**{name: data.index.get_level_values(name) for name in absent})


def standard_name(label: Hashable) -> str:
    # NONMEM skips a header that starts with #, so many files have one.
    return str(label).strip().lstrip("#").strip().upper()


def find(frame: pd.DataFrame, name: Hashable) -> pd.Series | None:
    """The column with this name in any letter case, if there is one."""
    wanted = standard_name(name)
    labels = [label for label in frame.columns if standard_name(label) == wanted]
    if len(labels) > 1:
        raise ValueError(f"the columns {labels} all stand for {wanted}: keep one of them")
    return frame[labels[0]] if labels else None


def named(frame: pd.DataFrame, name: Hashable) -> pd.Series | None:
    """The column that a user names. An exact match comes before one in another letter case."""
    if not isinstance(name, Hashable):
        raise TypeError(
            f"one column's name is needed, not {name!r}. To group by several columns at once, join "
            "them into one. For occasions within subjects, use occasions="
        )
    return frame[name] if list(frame.columns).count(name) == 1 else find(frame, name)


def require(frame: pd.DataFrame, name: Hashable, remedy: str = "") -> pd.Series:
    column = named(frame, name)
    if column is None:
        raise missing_column(frame, name, remedy)
    return column


def missing_column(frame: pd.DataFrame, name: Hashable, remedy: str = "") -> MissingColumnError:
    others = f"{list(frame.columns)!r:.300}"
    return MissingColumnError(f"the table has no column {name!r}{remedy}. It has {others}")


def text(column: pd.Series) -> pd.Series:
    """The cells without padding and in upper case, with "" for a null."""
    return column.astype(object).where(column.notna(), "").astype(str).str.strip().str.upper()


def blanks(column: pd.Series) -> Array:
    if column.dtype.kind in "biufmM":
        return column.isna().to_numpy()
    return text(column).isin(BLANK).to_numpy()


def parsed(column: pd.Series) -> tuple[Array, Array]:
    """The cells as numbers, with NaN for the others; and which of those hold some other text."""
    kind = column.dtype.kind
    if kind in "mM":
        raise ValueError(
            f"{column.name} holds dates or time spans: convert it to numbers, such as hours "
            "since each subject's first dose"
        )
    # A float32 is read through its digits, or 0.1 would not tie with 0.1.
    if kind in "biu" or (kind == "f" and column.dtype.itemsize == 8):
        return column.to_numpy(float, na_value=np.nan, copy=True), np.zeros(len(column), bool)
    codes, found = pd.factorize(column.astype("string") if kind == "f" else column)
    cells = text(pd.Series([*found, None], dtype=object)).replace({"TRUE": "1", "FALSE": "0"})
    values = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    return values[codes], (np.isnan(values) & ~cells.isin(MISSING_NUMBER).to_numpy())[codes]


def numbers(column: pd.Series, words: Mapping[str, int] | None = None) -> Array:
    """NaN stands for a missing cell. `words` are upper-case names that stand for numbers."""
    values, unread = parsed(column)
    if unread.any():
        cells = text(column)
        for word, number in (words or {}).items():
            values[(cells == word).to_numpy()] = number
        unread &= np.isnan(values)
        clock, comma, limit = (unread & cells.str.contains(mark).to_numpy() for mark in ":,<")
        refuse(limit, column, "which is not a number: give the limit, and mark it in a column CENS")
        refuse(clock, column, "but clock times are not supported: use elapsed time")
        refuse(comma, column, "which has a comma: use a decimal point, and no grouping")
        choices = f" or one of {', '.join(words).lower()}" if words else ""
        refuse(unread, column, f"which is not a number{choices}")
    refuse(np.isinf(values), column, "which is not finite")
    return values


def optional_numbers(frame: pd.DataFrame, name: str, missing: float | Array = 0.0) -> Array:
    """`missing` stands for each missing cell, and for all of a column that is absent."""
    column = find(frame, name)
    values = np.full(len(frame), np.nan) if column is None else numbers(column)
    return np.where(np.isnan(values), missing, values)


def refuse(faulty: Array, column: pd.Series, reason: str) -> None:
    """Raise an error that names the first faulty cell, if there is one."""
    if faulty.any():
        position = int(faulty.argmax())
        cell = column.iloc[position]
        shown = repr(cell) if isinstance(cell, str) else "missing" if pd.isna(cell) else cell
        raise ValueError(f"{column.name} is {shown} in row {column.index[position]}, {reason}")


def refuse_in(frame: pd.DataFrame, name: str, faulty: Array, reason: str) -> None:
    """The same by a column's name. One that is absent is shown as missing."""
    if faulty.any():
        column = find(frame, name)
        absent = pd.Series(np.nan, frame.index, name=name)
        refuse(faulty, absent if column is None else column, reason)
