"""Notes for a fit, on records that are often meant otherwise than they are read."""

import numpy as np
import pandas as pd

from stochapprox.pk._records import EventTable


def on_records(events: EventTable) -> list[str]:
    return [*_on_separate_blocks(events), *_on_samples_at_additional_doses(events)]


def _on_separate_blocks(events: EventTable) -> list[str]:
    table, records = events.table, events.records
    is_dose = np.zeros(len(records), bool)
    is_dose[records["row"]] = records["is_dose"]
    # A gap in the positions may also be a comment, but those are not other subjects' rows.
    ranks = np.argsort(np.argsort(table.positions))
    firsts = np.flatnonzero(np.r_[True, (np.diff(ranks) != 1) | (np.diff(table.subjects) != 0)])
    whole = np.logical_or.reduceat([is_dose, events.observed], firsts, axis=1).all(axis=0)
    blocks = np.bincount(table.subjects[firsts])
    if not whole.all() or blocks.max() == 1:
        return []
    return [
        f"Subject {table.labels[blocks.argmax()]!r} has doses and samples in {blocks.max()} "
        "separate blocks of rows. They count as one subject, where NONMEM would see several."
    ]


def _on_samples_at_additional_doses(events: EventTable) -> list[str]:
    records = events.records
    rows = pd.DataFrame({"time": records["time"], "period": np.cumsum(records["resets"])})
    is_series = (records["additional"] > 0) & (records["rate"] == 0) & (records["duration"] == 0)
    series = rows.assign(interval=records["interval"], additional=records["additional"])
    latest = series.where(pd.Series(is_series), axis=0).groupby(rows["period"]).ffill()
    repeats = (rows["time"] - latest["time"]) / latest["interval"]
    ties = (abs(repeats - repeats.round()) < 1e-9) & repeats.round().between(
        1, latest["additional"]
    )
    if not (count := (ties & events.observed[records["row"]]).sum()):
        return []
    return [
        f"{count} samples are at the very time of an additional dose, and count as after it. If "
        "they are troughs, record them slightly earlier."
    ]
