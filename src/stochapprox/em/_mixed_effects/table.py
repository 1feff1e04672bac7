"""A user's DataFrame, sorted by subject, as the arrays that a model function gets."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.labels import label, refuse_lookalikes

_BLANK = ("", ".")  # NONMEM writes a missing value as a dot
_ROWS_NAMED = 5


def column_of(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    if not isinstance(name, Hashable):
        raise TypeError(
            f"one column's name is needed, not {name!r}. There is one level of grouping: to group "
            "by several columns at once, join them into one"
        )
    if name not in frame.columns:
        raise KeyError(f"the table has no column {name!r}. It has {list(frame.columns)}")
    if isinstance(frame[name], pd.DataFrame):
        raise ValueError(f"the table has several columns named {name!r}")
    return frame[name]


def named_like(frame: pd.DataFrame, name: str) -> Hashable | None:
    """The column of that name in any letter case, if there is one."""
    found = [each for each in frame.columns if str(each).strip().upper() == str(name).upper()]
    if len(found) > 1:
        raise ValueError(f"the table has several columns for {name}: {found}")
    return found[0] if found else None


def blanks(column: pd.Series) -> Array:
    missing = column.isna().to_numpy()
    if column.dtype.kind in "biufmM":
        return missing
    return missing | column.astype(str).str.strip().isin(_BLANK).to_numpy()


def numbers_in(column: pd.Series, must: bool) -> Array | None:
    """The column as floats, or None if it is text. A mixture of the two is refused."""
    if column.dtype.kind in "mM":
        raise ValueError(f"column {column.name!r} holds dates or durations: give plain numbers")
    plain = column if column.dtype.kind in "biuf" else column.astype(object)
    numbers = pd.to_numeric(plain, errors="coerce").to_numpy(float, na_value=np.nan)
    text = np.isnan(numbers) & ~blanks(column)
    if not text.any():
        return numbers
    mostly_text = text.sum() > len(text) / 2
    if must or not mostly_text:
        first = text.argmax()
        raise ValueError(
            f"column {column.name!r} has the text {column.iloc[first]!r} in row "
            f"{column.index[first]}, where a number is needed"
        )
    return None


def refuse_gaps(column: pd.Series, gaps: Array) -> None:
    if gaps.any():
        raise ValueError(
            f"column {column.name!r} is missing or infinite in {gaps.sum()} of {len(gaps)} rows, "
            f"first in row {', '.join(map(str, column.index[gaps][:_ROWS_NAMED]))}"
        )


def as_frame(data: Any) -> pd.DataFrame:
    if type(data).__module__.startswith("polars") and hasattr(data, "to_dict"):
        data = data.to_dict(as_series=False)  # `to_pandas` would need pyarrow
    if not isinstance(data, pd.DataFrame | Mapping):
        raise TypeError(f"the data must be a DataFrame, not {type(data).__name__}")
    return data if isinstance(data, pd.DataFrame) else pd.DataFrame(data)


class Table(Mapping[str, Array]):
    """A column is read when it is first used, so the others may hold anything.

    Attributes
    ----------
    labels
        Of the subjects, sorted. Without a `group`, all the rows are one subject.
    order, subjects
        For each sorted row, its position in the user's table and the index of its subject.
    counts, firsts
        For each subject, how many rows it has and where they begin.
    """

    def __init__(self, frame: pd.DataFrame, group: str | None) -> None:
        if frame.empty:
            raise ValueError("the table has no rows to use")
        if group is None:
            codes = np.zeros(len(frame), int)
            found = ["all"]
        else:
            column = column_of(frame, group)
            refuse_gaps(column, blanks(column))
            codes, found = pd.factorize(column)
        labels = [label(each) for each in found]
        self.labels = sorted(set(labels), key=lambda each: (isinstance(each, str), each))
        refuse_lookalikes(self.labels, group)
        self.group = group
        position = {each: index for index, each in enumerate(self.labels)}
        subjects = np.array([position[each] for each in labels])[codes]
        self.order = np.argsort(subjects, kind="stable")
        self.frame = frame.iloc[self.order]
        self.subjects = subjects[self.order]
        self.counts = np.bincount(subjects)
        self.firsts = np.cumsum(self.counts) - self.counts
        self.used: dict[str, Array] = {}
        self._filled: set[str] = set()

    def fill_constants(self, names: Iterable[str]) -> None:
        """Fill the blanks of these columns, in each subject whose other rows agree."""
        for name in names:
            column = column_of(self.frame, name)
            if not (missing := blanks(column)).any():
                continue
            by_subject = column.mask(missing).groupby(self.subjects)
            distinct = by_subject.transform("nunique").to_numpy()
            if (unknown := missing & (distinct > 1)).any():
                raise ValueError(
                    f"column {name!r} changes within a subject, so every row needs a value, but it "
                    f"is missing for {self.where(unknown.argmax())}. To carry each value forward, "
                    "use the DataFrame's groupby and ffill"
                )
            self.frame = self.frame.copy()
            self.frame[name] = column.mask(distinct == 1, by_subject.transform("first").to_numpy())
            self._filled.add(name)

    def had_blanks(self, name: str) -> bool:
        return name in self._filled

    def numbers(self, name: str, must: bool = True) -> Array:
        column = column_of(self.frame, name)
        values = numbers_in(column, must)
        if values is None:
            refuse_gaps(column, column.isna().to_numpy())
            return np.array(column, object)
        refuse_gaps(column, ~np.isfinite(values))
        return values

    def __getitem__(self, name: str) -> Array:
        if name not in self.used:
            self.used[name] = self.numbers(name, must=False).view()
            self.used[name].flags.writeable = False
        return self.used[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.frame.columns)

    def __len__(self) -> int:
        return len(self.frame.columns)

    def where(self, row: int | np.integer[Any]) -> str:
        return f"subject {self.labels[self.subjects[row]]!r}, row {self.frame.index[row]}"

    def unsorted(self, values: Array) -> Array:
        """Along the last axis, back in the order of the user's rows."""
        return values[..., np.argsort(self.order)]
