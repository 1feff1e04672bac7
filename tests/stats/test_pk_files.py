"""Study files as users bring them give the clean file's fit, or an error that names the cause."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stochapprox import pk
from stochapprox.em import MixedEffects

pytestmark = pytest.mark.filterwarnings("error")
TEXT = """\
ID,TIME,AMT,DV,WT
1.1,0,100,.,70.5
1.1,0.5,.,4.25,70.5
1.10,0,50,.,81
1.10,2,.,1.5,81
"""
CLEAN = pd.DataFrame(
    {
        "ID": ["1.1", "1.1", "1.10", "1.10"],
        "TIME": [0, 0.5, 0, 2],
        "AMT": [100, np.nan, 50, np.nan],
        "DV": [np.nan, 4.25, np.nan, 1.5],
        "WT": [70.5, 70.5, 81, 81],
    }
)
HEADER, *ROWS = TEXT.splitlines()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "study.csv"

    def read(text, **options):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return pk.read_events(path, **options)

    return read


@given(
    separator=st.sampled_from([",", ", ", ";", "\t", " ", "   ", " \t", "|"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    titles=st.lists(
        st.sampled_from(
            [
                "Study 12 of 2024",
                "C,Data Desc: dose, time,,",
                "# ID and TIME are 2 of 5",
                "",
                "1 2 3",
            ]
        )
    ),
    comment=st.sampled_from(["", "# a remark, 1, 2", "#7,0,100,.,70", "@ x", "header", "units"]),
    place=st.integers(0, 4),
    marks=st.sets(st.sampled_from(["BOM", "hash", "trailing", "quotes"])),
)
def test_every_layout_gives_the_clean_table(read, separator, end, titles, comment, place, marks):
    def laid_out(line):
        cells = [f'"{cell}"' if "quotes" in marks else cell for cell in line.split(",")]
        return separator.join(cells)

    header = "#" * ("hash" in marks and "quotes" not in marks) + laid_out(HEADER)
    rows = [laid_out(row) + separator * ("trailing" in marks) for row in ROWS]
    rows.insert(
        place, {"header": header, "units": laid_out("no.,h,mg,mg/L,kg")}.get(comment, comment)
    )
    text = "\ufeff" * ("BOM" in marks) + end.join([*titles, header, *rows])
    pd.testing.assert_frame_equal(read(text), CLEAN)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (TEXT.replace("DV", "CONC=DV"), {}),
        (TEXT.replace("DV", "DV=CONC").replace(",.", ","), {}),
        (TEXT.replace(",.", ",NA"), {}),
        ("\n".join(ROWS), {"names": "ID TIME AMT CONC=DV WT"}),
        (TEXT.lower(), {"names": HEADER.split(",")}),
        (TEXT.replace("TIME,AMT,DV", "h,mg,Y"), {"roles": {"time": "h", "AMT": "mg", "DV": "y"}}),
        (TEXT.replace("ID,TIME", "who,TIME"), {"roles": {"ID": "who"}}),
        (TEXT.replace("\n", ",9\n").replace("WT,9", "WT,SITE=DROP"), {}),
        ("C," + "\n.,".join([HEADER, *ROWS]) + "\nC,9,0,1,.,70\nC wrong label,9,1,.,2,70", {}),
        (TEXT.replace(",", ";").replace(".5", ",5").replace(".25", ",25"), {}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_columns_find_their_roles(read, text, options):
    pd.testing.assert_frame_equal(read(text, **options)[CLEAN.columns], CLEAN)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (TEXT.encode("utf-16"), {}, "pass its encoding="),
        ("CID,TIME,AMT\n1,0,1\n1,1,0\nC1,2,0", {"roles": {"ID": "CID"}}, "may be a comment"),
        ("", {}, "no line names columns"),
        ("\n".join(ROWS), {}, "Pass their names="),
        (HEADER, {}, "no rows of data"),
        (TEXT.replace("4.25", "4,25"), {}, "line 3 has 6 cells, but there are 5 names"),
        (TEXT.replace(",.,4", ",4"), {}, "line 3 has 4 cells"),
        (TEXT.replace("WT", "DV"), {}, "two columns are named 'DV'"),
        (TEXT, {"roles": {"AMT": "DOSE"}}, "no column 'DOSE'"),
        (TEXT, {"roles": {"DOSE": "AMT"}}, "'DOSE' is none of"),
        (TEXT.replace(",", ";").replace("0.5;", "0,5;").replace("100", "1.000"), {}, "thousands"),
    ],
)
def test_a_faulty_file_is_named(read, text, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, **options)


def cohort(seed, delay=0.0):
    rng, times = np.random.default_rng(seed), np.array([0, 1, 2, 4, 8, 16, 24.0])
    frame = pd.DataFrame({"ID": np.arange(1, 7).repeat(7), "TIME": np.tile(times, 6)})
    volume, clearance = rng.lognormal(np.log([[20], [2]]), 0.2, (2, 6)).repeat(7, axis=1)
    curve = 100 / volume * np.exp(-clearance / volume * frame.TIME)
    frame["AMT"] = 100 * (frame.TIME == 0)
    frame["DV"] = (curve * rng.lognormal(0, 0.1, 42)).round(3).where(frame.AMT == 0)
    return frame.assign(TIME=frame.TIME + delay)


STUDY, START = cohort(0), {"CL": 1, "V": 10}


def by_hand(p, d):
    return 100 / p["V"] * np.exp(-p["CL"] / p["V"] * d["TIME"])


def fitted(frame, model=None, **settings):
    model = MixedEffects(
        model or pk.Compartments(1), START, positive=START, outcome="proportional", **settings
    )
    return model.fit(frame, "DV", "ID", seed=0)


def assert_same_fit(fit, clean):
    pd.testing.assert_frame_equal(fit.estimates(), clean.estimates())


@pytest.mark.parametrize("model", [None, by_hand])
@pytest.mark.parametrize("mark", ["#", "C"])
def test_rows_that_are_commented_out_are_left_out(read, model, mark):
    out = STUDY.ID == 2
    marked = STUDY.assign(ID=STUDY.ID.astype(str).mask(out, "#2"))
    if mark == "C":
        marked = STUDY.assign(C=np.where(out, "C", "."))[["C", *STUDY.columns]]
    text, clean = marked.to_csv(index=False), fitted(STUDY[~out], model)
    assert_same_fit(fitted(read(text), model), clean)
    frame = pd.read_csv(io.StringIO(text))
    fit = fitted(frame, model)
    assert_same_fit(fit, clean)
    assert "7 rows are commented out" in fit.message
    assert list(fit.predict(frame).isna()) == list(out)


def test_a_c_before_a_numbered_subject_is_refused():
    with pytest.raises(ValueError, match=r"ID is 'C2' in row 7, which may be a comment"):
        fitted(STUDY.assign(ID=STUDY.ID.astype(str).replace("2", "C2")))


def test_labels_that_all_start_with_a_hash_are_labels():
    assert_same_fit(fitted(STUDY.assign(ID="#" + STUDY.ID.astype(str))), fitted(STUDY))


@cache
def two_cohorts():
    return pd.concat([STUDY, cohort(1, delay=0.5)], ignore_index=True)


def test_a_later_cohort_that_uses_the_same_ids_is_other_subjects(read):
    events = read(two_cohorts().to_csv(index=False))
    assert list(events.ID[[0, 41, 42]]) == ["1", "6", "1 (2)"]
    assert "6 subjects have an ID that was used before" in fitted(events).message
    by_arm = two_cohorts().assign(TRT=np.arange(84) // 42).to_csv(index=False)
    assert read(by_arm, roles={"OCC": "TRT"}).ID.nunique() == 6
    assert_same_fit(fitted(events), fitted(two_cohorts().assign(ID=np.arange(12).repeat(7))))
    for frame in (two_cohorts(), two_cohorts().sort_values("ID", kind="stable")):
        with pytest.raises(ValueError, match=r"row 42, where this subject's clock starts again"):
            fitted(frame)


@pytest.mark.parametrize(
    "layout", ["doses first", "by time", "by period", "by occasion", "by visit"]
)
def test_one_subject_in_several_blocks_stays_one(read, layout):
    second = np.arange(84) >= 42
    frame = {
        "doses first": STUDY.sort_values("AMT", kind="stable", ascending=False),
        "by time": STUDY.sort_values("TIME", kind="stable"),
        "by period": two_cohorts().assign(EVID=(two_cohorts().AMT > 0) * (1 + 3 * second)),
        "by occasion": two_cohorts().assign(OCC=1 + second),
        "by visit": two_cohorts().assign(TIME=two_cohorts().TIME + 500 * second),
    }[layout]
    fit = fitted(read(frame.to_csv(index=False)))
    assert len(fit.random_effects) == 6
    assert fit.fixed["CL"] == pytest.approx(2, rel=0.15)
    assert ("separate blocks" in fit.message) == (layout not in ("doses first", "by time"))
    assert ("Nothing uses the columns ['OCC']" in fit.message) == (layout == "by occasion")


def test_shuffled_rows_with_many_doses_are_sorted():
    one = pd.DataFrame({"TIME": [0, 5, 24, 30], "AMT": [100, 0] * 2})
    frame = pd.concat([one.assign(ID=each) for each in range(60)], ignore_index=True)
    expected = pk.simulate(pk.Compartments(1), START, frame)
    shuffled = frame.sample(frac=1, random_state=0)
    assert list(pk.simulate(pk.Compartments(1), START, shuffled)) == list(expected[shuffled.index])


def test_overlapping_occasions_whose_rows_are_mixed_are_refused():
    frame = two_cohorts().assign(OCC=np.arange(84) // 42).sort_values(["ID", "TIME"])
    with pytest.raises(ValueError, match="also within another OCC"):
        fitted(frame)


LOW = STUDY.DV < 1


@pytest.mark.parametrize("model", [None, by_hand])
@pytest.mark.parametrize("name", ["cens", "#CENS", " Cens "])
def test_censoring_is_read_under_any_spelling(name, model):
    frame = STUDY.assign(DV=STUDY.DV.clip(1))
    clean = fitted(frame.assign(CENS=1 * LOW), model)
    assert_same_fit(fitted(frame.assign(**{name: 1 * LOW}), model), clean)
    assert f"{LOW.sum()} responses are censored" in clean.message
    without = fitted(STUDY.assign(DV=STUDY.DV.mask(LOW), **{name: 1 * LOW}), model)
    assert f"{LOW.sum()} censored rows have no response" in without.message
    assert clean.fixed["CL"] > fitted(frame, model).fixed["CL"] * 1.03


@pytest.mark.parametrize("model", [None, by_hand])
@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("BLQ", 1 * LOW, "in a column CENS"),
        ("bql flag", np.where(LOW, "yes", "no"), "in a column CENS"),
        ("Censored", LOW, "in a column CENS"),
        ("LLOQ", 1, "the response is below it"),
        ("EXCLUDE", 1 * LOW, "name it MDV"),
        ("OBSID", 1 + LOW, "count as one output"),
        ("Analyte", np.where(LOW, "parent", "metabolite"), "count as one output"),
    ],
)
def test_a_column_that_should_matter_is_not_passed_over(name, values, cause, model):
    with pytest.raises(ValueError, match=f"{name} is .* in row .*{cause}"):
        fitted(STUDY.assign(**{name: values}), model)


def test_such_columns_are_harmless_where_they_change_nothing_or_are_used():
    harmless = {
        "BLQ": "N",
        "DURATION": 0,
        "OBSID": 1,
        "obs_id": range(42),
        "ADM": 1,
        "heart rate": 70,
    }
    fit = fitted(STUDY.assign(**harmless))
    assert_same_fit(fit, fitted(STUDY))
    assert fit.message == fitted(STUDY).message
    assert "['LLOQ']" in fitted(STUDY.assign(LLOQ=0.01)).message
    for name in ("DURATION", "DUR", "cens"):
        fit = fitted(STUDY.assign(**{name: STUDY.ID % 2}), covariates={"V": name})
        expected = fitted(STUDY.assign(x=STUDY.ID % 2), covariates={"V": "x"})
        assert fit.log_likelihood == expected.log_likelihood


def test_a_response_in_a_dose_s_row_and_a_sample_at_an_additional_dose_get_notes():
    assert "6 rows have a response that is left out" in fitted(STUDY.fillna(0.5)).message
    repeated = STUDY.assign(II=24 * (STUDY.AMT > 0), ADDL=1 * (STUDY.AMT > 0))
    repeated["DV"] += 5 * (repeated.TIME == 24)
    assert "6 samples are at the very time of an additional dose" in fitted(repeated).message


@pytest.mark.parametrize("name", ["TINF", "dur"])
def test_an_infusion_may_be_given_by_its_duration(read, name):
    events, values = {"TIME": [0, 1], "AMT": [100, 0]}, {"CL": 2, "V": 20}
    expected = 100 / 10 / 2 * -np.expm1(-0.1)
    by_role = read("TIME,AMT,DURATION\n0,100,10\n1,0,0", roles={"TINF": "DURATION"})
    for table in (events | {name: [10, 0]}, by_role):
        assert pk.simulate(pk.Compartments(1), values, table)[1] == pytest.approx(expected)
        halved = pk.simulate(pk.Compartments(1), values | {"F": 0.5}, table)
        assert halved[1] == pytest.approx(expected / 2)


@pytest.mark.parametrize(
    ("heading", "dates", "times"),
    [
        ("DATE=DROP", ["1", "2", "2"], ["8", "7.5", "23"]),
        ("DATE", ["12/31/99", "1/1/00", "1/1/00"], ["8:00", "7:30", "23:00:00"]),
        ("DROP=DAT1", ["29.2.2024", "1.3.2024", "1.3.2024"], ["08:00", "7.5", "23:00"]),
        ("dat2", ["2023-02-28", "2023-03-01", "2023-03-01"], ["8:00", "7:30", "23:00"]),
        ("DAT3=SKIP", ["30/4", "1/5", "1/5"], ["8", "7.5", "23"]),
    ],
)
def test_dates_and_times_of_day_become_elapsed_hours(read, heading, dates, times):
    rows = zip("111", dates, times, ["100,.", "100,.", ".,2"], strict=True)
    later = f"2,{dates[1]},{times[2]},50,."
    events = read("\n".join([f"ID,{heading},TIME,AMT,DV", *map(",".join, rows), later]))
    assert events.columns.tolist() == ["ID", "TIME", "AMT", "DV"]
    assert events["ID"].tolist() == list("1112")
    assert events["TIME"].tolist() == [0, 23.5, 39, 0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,1/2/20,30,.,1", "TIME is '30' in row 1, which is no time of day"),
        ("1,13/2/20,8,.,1", "DATE is '13/2/20' in row 1, .* in the order m/d/y"),
        ("1,.,8,.,1", "DATE is '.' in row 1"),
    ],
)
def test_faulty_dates_are_named(read, row, cause):
    with pytest.raises(ValueError, match=cause):
        read(f"ID,DATE=DROP,TIME,AMT,DV\n1,1/1/20,8,100,.\n{row}")


def test_dates_beside_times_that_may_be_elapsed_are_left_to_the_user(read):
    events = read("ID,DATE,TIME,AMT,DV\n1,1,8,100,.\n1,1,9,.,3\n1,2,8,100,.\n1,2,9,.,4")
    assert events["ID"].tolist() == list("1111")
    with pytest.raises(ValueError, match="DATE is not supported"):
        pk.simulate(pk.Compartments(1), {"CL": 1, "V": 30}, events)


def test_an_observation_of_a_state_that_the_output_does_not_read_is_refused():
    model = pk.ODE(
        lambda parent, metabolite, k: (-k * parent, k * parent),
        ["parent", "metabolite"],
        output=lambda parent: parent,
    )
    events = {"TIME": [0, 1], "AMT": [100, 0]}
    for compartment in (0, 1, 3):
        predicted = pk.simulate(model, {"k": 1}, events | {"CMT": [1, compartment]})
        assert predicted[1] == pytest.approx(100 / np.e)
    with pytest.raises(ValueError, match=r"CMT is 2 in row 1, .*does not read that state"):
        pk.simulate(model, {"k": 1}, events | {"CMT": [1, 2]})
