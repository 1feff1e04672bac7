"""What the columns of a study mean, and those that look as if they should mean something."""

import re
from collections.abc import Collection, Hashable, Iterator

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables import cells
from stochapprox._tables.labels import coded

OBSERVATION, DOSE, OTHER_EVENT, RESET, RESET_AND_DOSE = range(5)  # EVID

# For each role, the words with which a column's name begins if it may be meant for it.
_LOOKALIKES = {
    "ID": r"(\w+ )?(U?SUBJ\w*|PATIENT\w*|PAT|PARTICIPANT|INDIVIDUAL|PERSON|ANIMAL|VOLUNTEER)"
    r"|(?!ADM|EVENT)(\w+ )?ID|PTID|PATID|PID|SID",
    "TIME": r"TIME\w*|TAFD|HOURS?",
    "AMT": r"AMT|AMOUNT|DOSE",
    "RATE": r"(INF\w* ?|DOSE ?)?RATE",
    "TINF": r"(INF\w* ?|DOSE ?)?DUR(ATION)?|T ?INF(USION)?|INF(USION)? ?(T|TIME|LENGTH)|INFUSION",
    "II": r"II|TAU",
    "ADDL": r"ADDL|ADDITIONAL|N ?DOSES",
    "SS": r"SS|STEADY ?STATE",
    "EVID": r"EVID|EVENT ?ID",
    "CMT": r"CMT|COMPARTMENT|ROUTE|ADM|ADMID|ADMINISTRATION",
    "MDV": r"MDV|MISSING ?DV|IGNORED?|EXCL(UDED?)?|OMIT",
    "CENS": r"(IS ?)?(CENS(OR\w*)?|B ?L?LO?Q\w*|BQL\w*|BLOD|ALO?Q|BELOW)",
    "LIMIT": r"LIMIT",
    "LOQ": r"L?LO[QD]",
    "OUTPUT": r"DV ?ID|Y ?TYPE|OBS(ERVATION)? ?(ID|TYPE)|ANALYTE|ENDPOINT|CMT"
    r"|OUTEQ|PARAMCD|PCTESTCD|COMPOUND",
    "OCC": r"OCC\d*|OCCASION|PER(IOD)?|VISIT",
    "KIND": r"TYPE|FLAG|OUTPUT|MATRIX",
}
_NO = ("NO", "N", "F", "NONE")  # a flag in words
_MAX_OUTPUTS = 20  # a column with more kinds than these numbers the observations
_RECODING = {
    "EVID": ". RxODE's old code for a bolus, such as 101, becomes EVID 1 with a CMT",
    "SS": ". If the column only labels samples, drop it",
}


def comments(frame: pd.DataFrame, group: Hashable | None) -> Array:
    """The rows that NONMEM is told to skip: by a # at their start, or by a C in a first column C.

    If every subject's label starts with #, that is just how they are written.
    """
    skipped = np.zeros(len(frame), bool)
    first = frame.iloc[:, 0]
    subjects = None if group is None else cells.named(frame, group)
    for column in (first, subjects):
        if column is None or column.dtype.kind in "biufmM":
            continue
        flags = cells.standard_name(column.name) == "C"
        marked = cells.text(column).str.match(r"#|C\b|C\d*$" if flags else "#").to_numpy(bool)
        # Among other words, a # is no comment: it may be a colour.
        if not marked.all() and (column is subjects or not cells.parsed(column)[1][~marked].any()):
            skipped |= marked
    if subjects is not None and first.dtype.kind not in "biufmM" and subjects.equals(first):
        is_text = cells.parsed(first)[1] & ~skipped
        prefixed = cells.text(first).str.fullmatch(r"C\s*[\d.]+").to_numpy(bool)
        if (prefixed == is_text).all() and prefixed.mean() < 1 / 2:
            reason = (
                "which may be a comment, as under IGNORE=C: drop such rows, or rename the subject"
            )
            cells.refuse(prefixed, first, reason)
    return skipped


def code(frame: pd.DataFrame, name: str, last: int, missing: float | Array = 0.0) -> Array:
    codes = cells.optional_numbers(frame, name, missing)
    reason = f"but only the codes 0 to {last} are supported{_RECODING.get(name, '')}"
    cells.refuse_in(frame, name, ~np.isin(codes, np.arange(last + 1)), reason)
    return codes.astype(np.int64)


def suggests(name: Hashable, role: str) -> bool:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    words = " ".join(re.findall(r"[A-Z0-9]+", apart.upper()))
    return bool(re.match(rf"({_LOOKALIKES[role]})( |$)", words))


def lookalikes(
    frame: pd.DataFrame, role: str, used: Collection[Hashable] = ()
) -> Iterator[pd.Series]:
    """The columns that nothing uses, and whose names suggest that role."""
    for position, name in enumerate(frame.columns):
        if name not in used and suggests(name, role):
            yield frame.iloc[:, position]


def is_set(column: pd.Series) -> Array:
    """For each cell, whether it is neither missing, nor 0, nor a word for no."""
    if column.dtype.kind in "mM":
        return column.notna().to_numpy()
    values, is_text = cells.parsed(column)
    if is_text.any():
        is_text &= ~cells.text(column).isin(_NO).to_numpy()
    return is_text | (np.nan_to_num(values) != 0)


def differs(column: pd.Series, rows: Array, within: Array | None = None) -> Array:
    """Which of these rows differ from the first of them that has a value and the same `within`."""
    codes, _ = coded(column)
    stated = rows & (codes >= 0)
    groups = np.zeros(len(codes), int) if within is None else within
    firsts = pd.Series(codes).where(stated).groupby(groups).transform("first").to_numpy()
    return stated & (codes != firsts)


def refuse_ignored(
    frame: pd.DataFrame, role: str, rows: Array, used: Collection[Hashable], remedy: str = ""
) -> None:
    """If a column that looks like that role, and is not read as it, is set in one of the rows."""
    for column in lookalikes(frame, role, used):
        if cells.standard_name(column.name) != role:
            reason = f"but that column would be ignored: {remedy or f'name it {role}'}, or drop it"
            cells.refuse(rows & is_set(column), column, reason)


def refuse_mixed_outputs(
    frame: pd.DataFrame, observed: Array, outputs: Array, used: Collection[Hashable]
) -> None:
    """If a column tells kinds of observation apart that have the same one of the `outputs`."""
    for column in lookalikes(frame, "OUTPUT", used):
        is_compartment = cells.standard_name(column.name) == "CMT"
        if is_compartment and cells.find(frame, "AMT") is None and cells.parsed(column)[1].any():
            continue  # comments, in a table of another field
        if column.nunique() <= _MAX_OUTPUTS:
            # 0 is NONMEM's code for the default compartment.
            stated = is_set(column) if is_compartment else True
            cells.refuse(
                differs(column, observed & stated, outputs),
                column,
                "and differs in earlier observations, but they count as one output. Pass "
                f"output={column.name!r} with a model of several outputs, keep one kind of "
                "observation, or drop the column",
            )
