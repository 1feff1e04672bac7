"""Event tables as users bring them give the clean result, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import polars
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stochapprox import pk
from stochapprox._tables.table import Table

MODEL = pk.Compartments(1)
VALUES = {"CL": 2, "V": "WT"}
CSV = """\
ID,TIME,AMT,EVID,MDV,CMT,RATE,II,ADDL,SS,WT
1,0,100,1,1,1,.,12,1,.,20
1,0.1,.,0,0,1,.,.,.,.,20
1,13,.,0,0,1,.,.,.,.,25
1,20,.,2,1,.,.,.,.,.,30
2,0,50,1,1,1,10,8,.,1,10
2,2,.,0,0,1,.,.,.,.,10
2,7,.,0,1,1,.,.,.,.,10
"""
CLEAN = pd.read_csv(io.StringIO(CSV), na_values=".").fillna(0)


def simulate(events, **values):
    return pk.simulate(MODEL, VALUES | values, events)


def changed(row, **cells):
    events = CLEAN.assign(**{name: CLEAN.get(name, 0) for name in cells}).astype(object)
    for name, value in cells.items():
        events.loc[row, name] = value
    return events


FORMS = {
    "dots": lambda _: pd.read_csv(io.StringIO(CSV)),
    "padded text": lambda _: pd.read_csv(io.StringIO(CSV.replace(",", " , ")), dtype=str),
    "commented header": lambda _: pd.read_csv(io.StringIO("#" + CSV)),
    "nullable": lambda _: pd.read_csv(io.StringIO(CSV), na_values=".").convert_dtypes(),
    "lower case": lambda frame: frame.rename(columns=str.lower),
    "float32": lambda frame: frame.astype("float32"),
    "categories": lambda frame: frame.astype("category"),
    "mapping": lambda frame: frame.to_dict("list"),
    "polars": lambda frame: polars.DataFrame(frame.to_dict("list")),
    "named subjects": lambda frame: frame.assign(ID=frame.ID.map({1: "b", 2: "B"})),
    "mixed labels": lambda frame: frame.assign(ID=[1, "1", 1.0, " 1", 2, 2, 2]),
    "ID as the index": lambda frame: frame.set_index("ID"),
    "ID and TIME as the index": lambda frame: frame.set_index(["ID", "TIME"]),
    "named compartments": lambda frame: frame.assign(CMT="Central"),
    "no EVID or MDV": lambda frame: frame.drop(columns=["EVID", "MDV", "CMT"]),
    "unused columns": lambda frame: frame.assign(DATE=".", TINF=0, ADM=None, DVID=frame.EVID),
    "negative times": lambda frame: frame.assign(TIME=frame.TIME - 16),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(form):
    assert_allclose(simulate(FORMS[form](CLEAN)), simulate(CLEAN), rtol=1e-14)


def test_an_interval_takes_the_values_of_the_record_that_ends_it():
    first = 100 * np.exp(-0.1 * 2 / 20)
    second = (first * np.exp(-11.9 * 2 / 25) + 100) * np.exp(-2 / 25)
    expected = [5, first / 20, second / 25, second * np.exp(-7 * 2 / 30) / 30]
    before = CLEAN.copy()
    assert_allclose(simulate(CLEAN)[:4], expected, rtol=1e-14)
    pd.testing.assert_frame_equal(CLEAN, before)


def test_rows_may_come_in_any_order():
    for order in np.random.default_rng(0).permuted(np.tile(np.arange(7), (10, 1)), axis=1):
        assert_array_equal(simulate(CLEAN.iloc[order]), simulate(CLEAN)[order])
    assert_array_equal(simulate(changed(0, EVID=4).iloc[[0, 2, 1]]), simulate(CLEAN)[[0, 2, 1]])


def test_ties_keep_the_order_of_the_table():
    events = {"TIME": [5, 0, 0, 0], "AMT": [0, 0, 100, 0], "WT": 20}
    assert_allclose(simulate(events, CL=0), [5, 0, 5, 5])


def test_another_column_can_name_the_subject():
    events = CLEAN.rename(columns={"ID": "patient"})
    assert_array_equal(pk.simulate(MODEL, VALUES, events, group="patient"), simulate(CLEAN))
    with pytest.raises(ValueError, match=r"no column of subjects, but 'WT' may be one"):
        simulate(events.drop(columns="patient"))
    with pytest.raises(ValueError, match=r"row 4.*give another subject its own ID"):
        simulate(CLEAN.assign(ID=1))


@pytest.mark.parametrize(
    ("absent", "expected"),
    [([], [1, 2, 5]), (["EVID"], [1, 2, 5]), (["MDV"], [1, 2, 5, 6])],
)
def test_observations_follow_evid_and_mdv(absent, expected):
    observed = MODEL._observation_records(CLEAN.drop(columns=absent))
    assert np.flatnonzero(observed).tolist() == expected


@pytest.mark.parametrize(
    ("row", "cells", "message"),
    [
        (1, {"TIME": "08:30"}, "clock times"),
        (1, {"TIME": "0,1"}, "comma"),
        (1, {"TIME": "."}, "needs a time"),
        (1, {"TIME": np.inf}, "not finite"),
        (1, {"ID": None}, "needs a subject"),
        (0, {"AMT": "100 mg"}, "not a number"),
        (0, {"AMT": -1}, "negative"),
        (0, {"AMT": "."}, "is a dose"),
        (1, {"AMT": 5}, "not a dose"),
        (1, {"RATE": 5}, "not a dose"),
        (1, {"EVID": 5}, "codes 0 to 4"),
        (1, {"MDV": 100}, "codes 0 to 1"),
        (0, {"SS": 3}, "codes 0 to 2"),
        (0, {"RATE": -3}, "-1 and -2"),
        (0, {"RATE": -1}, "needs the parameter 'rate'"),
        (0, {"RATE": -2}, "needs the parameter 'duration'"),
        (0, {"II": -1}, "negative"),
        (0, {"ADDL": 1.5}, "whole number"),
        (0, {"ADDL": 1, "II": 0}, "needs an II"),
        (0, {"ADDL": 1e30, "II": 1e-9}, "100,000 doses"),
        (4, {"SS": 1, "II": 0}, "needs an II"),
        (4, {"II": 8, "AMT": 0}, "has no interval"),
        (0, {"CMT": -1}, "turning a compartment off"),
        (0, {"CMT": 2}, r"only in CMT 1 \(central\)"),
        (0, {"CMT": "gut"}, "one of central"),
        (1, {"CMT": 2}, "only its central compartment"),
        (1, {"WT": 0}, r"V must be in \(0, inf\)"),
        (1, {"WT": "."}, "V must be in"),
        (2, {"DVID": "pca"}, "one kind of observation"),
        (2, {"YTYPE": 2}, "one kind of observation"),
        (4, {"Tinf": 1}, "not AMT / RATE"),
        (0, {"DUR": -1}, "negative"),
        (0, {"DURATION": 10}, "name it TINF"),
        (0, {"Rate mg/h": 10}, "name it RATE"),
        (0, {"InfusionTime": 10}, "name it TINF"),
        *(
            (2, {name: 1}, f"{name.upper()} is not supported")
            for name in ["DATE", "dat2", "PCMT", "CALL", "CONT", "L2"]
        ),
    ],
)
def test_a_faulty_cell_is_named(row, cells, message):
    events = changed(row, **cells).rename(index=lambda label: label + 100)
    with pytest.raises(ValueError, match=f"{next(iter(cells))} is .* row {row + 100}, .*{message}"):
        simulate(events)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (CLEAN.drop(columns="TIME"), "no column 'TIME'"),
        (CLEAN.rename(columns={"AMT": "DOSE"}), "no column 'AMT'.*roles={'AMT': 'DOSE'}"),
        (CLEAN.rename(columns={"RATE": "Rate (mg/h)"}), "name it RATE"),
        (CLEAN.rename(columns={"ID": "Subject"}), "pass group='Subject'"),
        (CLEAN.rename(columns={"ID": "PatientID"}), "pass group='PatientID'"),
        (CLEAN.drop(columns="CMT").assign(ADM=CLEAN.ID), "ADM is 2 in row 4.*compartment in CMT"),
        (CLEAN.rename(columns={"ADDL": "Additional doses"}), "name it ADDL"),
        (CLEAN.rename(columns={"SS": "SteadyState"}), "name it SS"),
        ({"TIME": range(10_000_001), "AMT": 0}, "rows is 10,000,001"),
        (CLEAN.assign(time=0), "all stand for TIME"),
        (CLEAN.assign(TIME=pd.to_timedelta(CLEAN.TIME, "h")), "TIME holds dates"),
        (CLEAN[:0], "no rows"),
        (changed(3, EVID=3).iloc[[0, 2, 1, 3]], "row 1.*has a reset"),
        ({"TIME": [0, 1], "AMT": [1]}, "do not make a table"),
        ("events.csv", "must be a pandas or polars DataFrame"),
    ],
)
def test_a_faulty_table_is_refused(events, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(events)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"cl": 2, "V": 20}, "needs a value for 'CL', and has no parameter 'cl'"),
        (VALUES | {"F2": 1}, "no parameter 'F2'"),
        (VALUES | {"CL": -1}, r"CL must be a number in \[0, inf\)"),
        (VALUES | {"CL": None}, "CL must be a number"),
        (VALUES | {"CL": [1, 2]}, "each of the 7 rows"),
        (VALUES | {"CL": CLEAN.WT[::-1]}, "index is not the table's"),
        (VALUES | {"CL": "CRCL"}, "no column 'CRCL'"),
        (VALUES | {"lag": 1e4}, "row 4.*100 of its intervals"),
        (VALUES | {"CL": 0}, "row 4.*no steady state"),
    ],
)
def test_faulty_parameters_are_named(values, message):
    with pytest.raises(ValueError, match=message):
        pk.simulate(MODEL, values, CLEAN)


def test_a_duration_that_cannot_act_is_refused():
    with pytest.raises(ValueError, match="no column RATE"):
        simulate(CLEAN.drop(columns="RATE"), duration=2)


def test_a_dose_parameter_is_read_only_in_dose_records():
    assert_allclose(simulate(CLEAN, F=np.where(CLEAN.AMT, 2, np.nan))[:4], 2 * simulate(CLEAN)[:4])


@pytest.mark.parametrize("arguments", [(0,), (4,), (1.5,), (1, "oral")])
def test_unknown_models_are_refused(arguments):
    with pytest.raises(ValueError, match=r"(count|absorption) must be"):
        pk.Compartments(*arguments)


@pytest.mark.parametrize("form", ["dots", "lower case", "categories", "no EVID or MDV"])
def test_added_times_lie_on_the_curve(form):
    events, times = FORMS[form](CLEAN).iloc[[2, 0, 3, 1]], np.array([0, 0.05, 6, 13, 15, 40])
    extended, added = MODEL._design(Table(events, "ID")).on_grid(events.columns[1], times)
    result = simulate(extended)
    assert_array_equal(extended.rename(columns=str.upper).TIME[added], times)
    assert_allclose(result[~added], simulate(CLEAN)[:4], rtol=1e-14)
    at_six = 100 * np.exp(-0.1 * 2 / 20 - 5.9 * 2 / 25) / 25
    assert_allclose(result[added][[0, 2, 3]], [5, at_six, simulate(CLEAN)[2]], rtol=1e-14)


def test_added_times_respect_resets():
    events = pd.DataFrame({"TIME": [0, 5, 0, 9], "AMT": [20, 0, 60, 0], "EVID": [1, 0, 4, 0]})
    extended, added = MODEL._design(Table(events, None)).on_grid("TIME", np.array([1, 7, 12]))
    assert_allclose(simulate(extended, CL=0, V=20)[added], [1, 3, 3, 3])


def test_too_many_rows_of_doses_are_not_blamed_on_addl():
    with pytest.raises(ValueError, match=r"AMT .*100,000 doses"):
        pk.simulate(pk.Compartments(1), {"CL": 1, "V": 1}, {"TIME": range(100_001), "AMT": 1})
