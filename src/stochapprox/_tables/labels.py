"""Labels of subjects and of factors' levels, which files turn from numbers to text and back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables.cells import BLANK

Label = str | int | float


def label(value: Any) -> Label:
    """A form that survives JSON, and that a change from int to float leaves equal."""
    if isinstance(value, Real) and math.isfinite(value):
        return int(value) if value == int(value) else float(value)  # type: ignore[call-overload]
    return str(value).strip()


def as_read(each: Label) -> Label:
    """What a CSV reader might make of it: 7 for "07", and "a" for "a "."""
    if not isinstance(each, str):
        return each
    try:
        number = int(each) if each.isdecimal() else float(each)
    except ValueError:
        return each.strip()
    return label(number) if math.isfinite(number) else each.strip()


def coded(column: pd.Series) -> tuple[Array, list[Label]]:
    """Each cell's position among the labels, or −1 if it is blank; and the labels, sorted.

    7, 7.0 and "7" are one label. "07" and "7" are two, and so are "1.1" and "1.10".
    """
    codes, found = pd.factorize(column)
    labels = [label(each) for each in found]
    numeric = {each for each in labels if not isinstance(each, str)}
    if numeric:
        labels = [_merged(each, numeric, column) for each in labels]

    def order(each: Label) -> tuple[bool, Label, str]:
        read = as_read(each)
        return isinstance(read, str), read, str(each)

    distinct = sorted(set(labels) - set(BLANK), key=order)
    position = {each: index for index, each in enumerate(distinct)}
    return np.array([*(position.get(each, -1) for each in labels), -1])[codes], distinct


def _merged(each: Label, numeric: set[int | float], column: pd.Series) -> Label:
    """The number that a text stands for, in a column that has that number too."""
    read = as_read(each)
    if read not in numeric:
        return each
    if str(read) != str(each):
        raise ValueError(
            f"{column.name} has both {read!r} and {each!r}: if they are the same, write them the "
            "same way"
        )
    return read


def _alike(first: Label, second: Label) -> bool:
    """Of two labels that are read as the same. "07" and "7" are both text, and differ."""
    if isinstance(first, str) and isinstance(second, str):
        return first.strip() == second.strip()
    return True


def _by_reading(labels: Iterable[Label]) -> dict[Label, list[Label]]:
    groups = defaultdict(list)
    for each in labels:
        groups[as_read(each)].append(each)
    return groups


def positions(labels: Sequence[Label], known: Sequence[Label]) -> list[int | None]:
    """Of each label among the known ones, where 7 finds "7", and "7" finds 7."""
    position = {each: index for index, each in enumerate(known)}
    if all(each in position for each in labels):
        return [position[each] for each in labels]
    by_reading = _by_reading(known)
    found = []
    for each in labels:
        candidates = [other for other in by_reading.get(as_read(each), []) if _alike(each, other)]
        if each not in position and len(candidates) > 1:
            raise ValueError(f"the label {each!r} could be any of the fitted {candidates}")
        found.append(position.get(each, position[candidates[0]] if candidates else None))
    return found
