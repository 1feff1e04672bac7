"""Data files as NONMEM and Monolix take them."""

import csv
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from stochapprox._tables import cells, roles
from stochapprox._tables.labels import coded
from stochapprox.pk._clock import DATE_ORDERS, elapsed_hours
from stochapprox.pk._order import starts_again

_ROLES = (
    *("ID", "TIME", "DV", "AMT", "EVID", "MDV", "CMT", "RATE", "TINF", "II", "ADDL", "SS"),
    *("OCC", "CENS", "LIMIT"),
)
_SEPARATORS = (",", "\t", ";", "|", " ")
_HEADER_WITHIN = 1000  # lines
_DROPPED = ("DROP", "SKIP")


def read_events(
    path: str | os.PathLike[str],
    *,
    roles: Mapping[str, str] | None = None,
    names: str | Iterable[str] | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read a data file of NONMEM or Monolix, under the file's own column names.

    Cells may be parted by commas, tabs, semicolons or spaces, and "." is missing. Titles, comments
    and repeated headers are skipped. A column headed `CONC=DV` appears under both names.
    `DATE=DROP`, or a DATE beside times such as 8:30, turns TIME into hours from each subject's
    first record.

    ID is text, as it is written. Where a later block of rows uses an ID again, with its own doses
    and its clock started again, it is another subject, as in NONMEM: "7 (2)" follows "7".

    Parameters
    ----------
    path
    roles
        The columns that stand for ID, TIME, DV, AMT, EVID, MDV, CMT, RATE, TINF, II, ADDL, SS, OCC,
        CENS or LIMIT, such as ``{"AMT": "DOSE"}``. Each appears under its role's name too.
    names
        For a file with no header, or in place of it: its columns' names, as in `$INPUT`.
    encoding

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from stochapprox import pk
    >>> lines = ["Study 1", "#ID TIME DOSE CONC=DV", "1 0 100 .", "1 2 . 4.1"]
    >>> with TemporaryDirectory() as folder:
    ...     path = Path(folder, "study.txt")
    ...     _ = path.write_text("\\n".join(lines))
    ...     print(pk.read_events(path, roles={"AMT": "DOSE"}))
      ID  TIME   DOSE  CONC   DV    AMT
    0  1     0  100.0   NaN  NaN  100.0
    1  1     2    NaN   4.1  4.1    NaN
    """
    given = {cells.standard_name(role): name for role, name in (roles or {}).items()}
    if unknown := [role for role in given if role not in _ROLES]:
        raise ValueError(f"roles maps a role to its column, but {unknown[0]!r} is none of {_ROLES}")
    try:
        lines = Path(path).read_text(encoding).split("\n")
        cells.check_rows(len(lines) - _HEADER_WITHIN)
        return _events(lines, given, names)
    except UnicodeError as error:
        raise ValueError(f"{path} is not in {encoding}, so pass its encoding=: {error}") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _events(
    lines: list[str], given: dict[str, str], names: str | Iterable[str] | None
) -> pd.DataFrame:
    first, separator, header = _header(lines, given)
    repeated = header
    if names is not None:
        header = _split(names.replace(",", " "), " ") if isinstance(names, str) else list(names)
    elif not header:
        raise ValueError(
            "no line names columns such as ID and TIME. Pass their names=, or their roles="
        )
    rows = _rows(lines, first, separator, header, repeated)
    frame = _with_roles(_named(rows, header), given)
    subjects = next((each.name for each in roles.lookalikes(frame, "ID")), None)
    subjects = subjects if cells.find(frame, "ID") is None else cells.require(frame, "ID").name
    frame = frame[~roles.comments(frame, subjects)].reset_index(drop=True)
    labels = {subjects, given.get("ID")}
    decimal_comma = separator != "," and _has_decimal_commas(frame)
    if subjects is not None:
        frame = _with_elapsed_time(frame, header, subjects)
    for name in frame.select_dtypes(exclude=float).columns:
        column = frame[name].mask(frame[name].isin(cells.BLANK))
        frame[name] = column if name in labels else _typed(column, decimal_comma)
    if subjects is not None and _dates(frame) is None:  # by dates, a clock starts again daily
        frame[subjects] = _distinct_subjects(frame, frame[subjects])
    return frame


def _dates(frame: pd.DataFrame) -> pd.Series | None:
    columns = (cells.find(frame, name) for name in DATE_ORDERS)
    return next(
        (each for each in columns if each is not None and not cells.blanks(each).all()), None
    )


def _with_elapsed_time(frame: pd.DataFrame, header: list[str], subjects: Hashable) -> pd.DataFrame:
    """`DATE=DROP`, or a time such as 8:30, says that TIME is the time of day.

    Otherwise it may be elapsed already, so the dates stay, and a fit refuses them.
    """
    dates, times = _dates(frame), cells.find(frame, "TIME")
    if dates is None or times is None:
        return frame
    is_dropped = dates.name not in [heading.lstrip("#") for heading in header]
    if not (is_dropped or times.str.contains(":").any()):
        return frame
    hours = elapsed_hours(dates, times, frame[subjects])
    return frame.assign(**{str(times.name): hours}).drop(columns=dates.name)


def _split(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == " " else line
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [field.strip() for field in fields]


def _header(lines: list[str], given: dict[str, str]) -> tuple[int, str, list[str]]:
    """The first line after the header, the separator, and the header's cells if there is one.

    It is the line that names the most roles, and then has the most cells. In a file
    with none, the data begin with the first line of numbers.
    """
    best: tuple[int, str, list[str]] = (0, ",", [])
    most = (0, 0)
    known = {*_ROLES, *map(cells.standard_name, given.values())}
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            fields = list(filter(None, _split(line, separator)))
            names = [cells.standard_name(part) for field in fields for part in field.split("=")]
            count = sum(name in known or _suggests_a_role(name) for name in names)
            # One name may be a word of a title, and a header has no numbers.
            if count > 1 and not any(map(_is_number, fields)) and (count, len(fields)) > most:
                best, most = (index + 1, separator, _split(line, separator)), (count, len(fields))
            elif (
                not most[0] and len(fields) > max(most[1], 2) and all(map(_is_number, fields[1:3]))
            ):
                best, most = (index, separator, []), (0, len(fields))
    return best


def _suggests_a_role(name: str) -> bool:
    return any(roles.suggests(name, role) for role in ("ID", "TIME", "AMT"))


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d*)([eE][-+]?\d+)?", cell))


def _rows(
    lines: list[str], first: int, separator: str, header: list[str], repeated: list[str]
) -> list[list[str]]:
    rows: list[list[str]] = []
    width = len(header)
    named = max(index for index, name in enumerate(header, start=1) if name)
    marks = ("#", "@") if separator == ";" else ("#", "@", ";")
    flags_comments = cells.standard_name(header[0]) == "C"
    for number, line in enumerate(lines[first:], start=first + 1):
        fields = _split(line, separator)
        start = fields[0] if fields else ""
        if not any(fields) or fields == repeated or start.startswith(marks):
            continue
        # NONMEM's IGNORE=C, and lines of words alone, such as one of units.
        if (flags_comments and start.startswith(("C", "c"))) or not any(map(_is_number, fields)):
            continue
        if any(fields[width:]) or len(fields) < named:
            raise ValueError(f"line {number} has {len(fields)} cells, but there are {named} names")
        rows.append(fields[:width] + [""] * (width - len(fields)))
    if not rows:
        raise ValueError("there are no rows of data")
    return rows


def _named(rows: list[list[str]], header: list[str]) -> pd.DataFrame:
    """A column without a name is left out."""
    table, columns = pd.DataFrame(rows, dtype=str), {}
    for position, heading in enumerate(header):
        synonyms = [name.strip() for name in heading.lstrip("#").split("=")]
        if any(name.upper() in _DROPPED for name in synonyms):  # but a date still counts
            synonyms = [name for name in synonyms if name.upper() in DATE_ORDERS]
        for name in filter(None, synonyms):
            if name in columns:
                raise ValueError(f"two columns are named {name!r}")
            columns[name] = table[position]
    return pd.DataFrame(columns)


def _with_roles(frame: pd.DataFrame, given: dict[str, str]) -> pd.DataFrame:
    """A column that has a role's name, and not the role, gives way."""
    columns = {role: cells.require(frame, name) for role, name in given.items()}
    replaced = [name for name in frame.columns if cells.standard_name(name) in given]
    return frame.drop(columns=replaced).assign(**columns)


def _has_decimal_commas(frame: pd.DataFrame) -> bool:
    """Unless each comma could also group thousands. Those are then refused where they are used."""
    distinct = pd.Series(pd.unique(frame.to_numpy().ravel()), dtype=str)
    commas = distinct[distinct.str.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?")]
    return not commas.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()


def _typed(column: pd.Series, decimal_comma: bool) -> pd.Series:
    """Numbers, if every cell is one or is missing."""
    plain = column
    if decimal_comma:
        grouped = column.str.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}").to_numpy(bool, na_value=False)
        cells.refuse(grouped, column, "whose point may group thousands, as others have a comma")
        plain = column.str.replace(",", ".")
    values, is_text = cells.parsed(plain)
    if is_text.any():
        return column
    whole = np.all((values == values.round()) & (abs(values) < 2**53))
    return pd.Series(values.astype(np.int64) if whole else values, column.index)


def _distinct_subjects(frame: pd.DataFrame, labels: pd.Series) -> pd.Series:
    """With a number added to the label of each later subject that has an earlier one's ID."""
    time, amount = cells.find(frame, "TIME"), cells.find(frame, "AMT")
    amount = next(roles.lookalikes(frame, "AMT"), None) if amount is None else amount
    subjects, _ = coded(labels)
    if time is None or amount is None or subjects.min() < 0:
        return labels
    order = np.argsort(subjects, kind="stable")
    opens_block = np.r_[True, np.diff(subjects) != 0]
    is_dose = roles.is_set(amount)
    again = np.zeros(len(frame), bool)
    again[order] = starts_again(
        subjects[order], opens_block[order], cells.parsed(time)[0][order], is_dose[order]
    )
    # The same subject may go on: after a reset, on another occasion, or with another drug.
    if (events := cells.find(frame, "EVID")) is not None:
        again &= ~(cells.parsed(events)[0] >= roles.RESET)
    for role, rows in (("OCC", np.ones(len(frame), bool)), ("CMT", is_dose), ("OUTPUT", ~is_dose)):
        for column in roles.lookalikes(frame, role):
            kinds = pd.Series(coded(column)[0]).where(rows).groupby(np.cumsum(opens_block))
            earliest = kinds.transform("min")
            again &= (earliest == earliest.groupby(subjects).transform("first")).to_numpy()
    count = pd.Series(again).groupby(subjects).cumsum() + 1
    return labels.where(count == 1, labels + " (" + count.astype(str) + ")")
