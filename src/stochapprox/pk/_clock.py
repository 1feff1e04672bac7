"""Elapsed hours from a file's dates and times of day, as NM-TRAN works them out."""

import pandas as pd

from stochapprox._tables import cells

# The order of the month, the day and the year under each name. A single number counts days.
DATE_ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_COMMON_YEAR = "2001"  # for dates that give none


def elapsed_hours(dates: pd.Series, times: pd.Series, subjects: pd.Series) -> pd.Series:
    """From each subject's earliest record. The dates and times are text."""
    parts = (times + ":0:0").str.split(":", expand=True).iloc[:, :3]
    hours = parts.apply(pd.to_numeric, errors="coerce").astype(float) @ [1, 1 / 60, 1 / 3600]
    reason = f"which is no time of day. If {dates.name} is not to count, give it another name"
    cells.refuse((~hours.between(0, 24)).to_numpy(), times, reason)
    order = DATE_ORDERS[cells.standard_name(dates.name)]
    days = _days(dates, order)
    reason = f"which is neither a day's number nor a date in the order {'/'.join(order)}"
    cells.refuse(days.isna().to_numpy(), dates, reason)
    hours += 24 * (days - days.groupby(subjects).transform("min"))
    return hours - hours.groupby(subjects).transform("min")


def _days(dates: pd.Series, order: str) -> pd.Series:
    if dates.str.fullmatch(r"-?\d+").all():
        return dates.astype(float)
    fields = dates.str.split(r"\D", expand=True)
    if fields.shape[1] == 2:
        fields.insert(order.index("y"), "year", _COMMON_YEAR)
    if fields.shape[1] != len(order):
        return pd.Series(float("nan"), dates.index)
    year, month, day = (fields.iloc[:, order.index(each)] for each in "ymd")
    form = "%Y-%m-%d" if year.str.len().max() > 2 else "%y-%m-%d"
    parsed = pd.to_datetime(year + "-" + month + "-" + day, format=form, errors="coerce")
    return (parsed - parsed.min()).dt.days
