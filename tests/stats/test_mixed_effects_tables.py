"""Tables as users bring them, and the plots."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from benchmarks.studies import STUDIES, THEOPH, concentration, growth
from stochapprox import plot
from stochapprox.em import MixedEffects

pytestmark = pytest.mark.filterwarnings("error")
STUDY = STUDIES["Theoph"]
FRAME = STUDY.frame()


@pytest.fixture(scope="module")
def clean():
    return STUDY.fit()


def distance(fit, clean, factors=1):
    """In standard errors."""
    expected = clean.estimates()
    return abs(
        (fit.estimates().estimate / factors - expected.estimate) / expected.standard_error
    ).max()


MESSY = {
    "shuffled": lambda f: f.sample(frac=1, random_state=0),
    "repeated index": lambda f: f.set_axis(["row"] * len(f)),
    "two-level index": lambda f: f.set_index(["Subject", "Time"], drop=False),
    "text labels": lambda f: f.assign(Subject="s" + f.Subject.astype(str)),
    "labels of mixed types": lambda f: f.assign(Subject=[str(f.Subject[0]), *f.Subject[1:]]),
    "unused categories": lambda f: f.assign(Subject=pd.Categorical(f.Subject, range(20, 0, -1))),
    "other dtypes": lambda f: f.astype({"conc": "Float64", "Time": "float32", "Dose": str}),
    "unused columns": lambda f: f.assign(note=None, when=pd.Timestamp("2020-01-01")),
    "missing responses": lambda f: pd.concat([f, f.head(7).assign(conc=np.nan, Time=np.nan)]),
    "dose rows": lambda f: pd.concat(
        [f.assign(EVID=0, MDV=0), f.head(7).assign(conc=0.0, EVID=1, MDV=1)]
    ),
}
QUICK = ("shuffled", "missing responses")


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MESSY],
)
def test_messy_tables_give_the_clean_fit(name, clean):
    frame = MESSY[name](FRAME)
    before, fit = frame.copy(), STUDY.fit(frame=frame)
    assert distance(fit, clean) < 0.05
    assert (fit.observations, fit.dropped) == (132, frame.conc.isna().sum())
    assert frame.equals(before)
    kept = frame[frame.conc.notna().to_numpy()]
    expected = clean.predict(FRAME).to_numpy()[kept["rownames"] - 1]
    assert fit.predict(kept).to_numpy() == pytest.approx(expected, abs=0.03)
    assert fit.predict(kept).index.equals(kept.index)


@pytest.mark.slow
def test_units_change_nothing_but_the_units(clean):
    start = {"ka": 1.5 / 3600, "V": 0.5e6, "CL": 0.04e6 / 3600}
    frame = FRAME.assign(Time=FRAME.Time * 3600, conc=FRAME.conc * 1e-6)
    fit = MixedEffects(concentration, start, positive=start).fit(frame, "conc", "Subject", seed=0)
    assert distance(fit, clean, [1 / 3600, 1e6, 1e6 / 3600, 1, 1, 1, 1e-6]) < 0.05
    assert fit.log_likelihood + 132 * np.log(1e-6) == pytest.approx(clean.log_likelihood, abs=0.05)


@pytest.mark.slow
def test_units_and_offsets_of_plain_parameters_change_nothing_else():
    study = STUDIES["Orange"]
    frame = study.frame().eval("age = age * 1e-6 + 1").eval("circumference = circumference * 1e8")
    model = MixedEffects(growth, {"A": 1e10, "mid": 1.0005, "scale": 2e-4}, random="A")
    found = model.fit(frame, "circumference", "Tree", seed=0).estimates().iloc[:3]
    expected, factors = study.fit().estimates().iloc[:3], [1e8, 1e-6, 1e-6]
    assert list((found.estimate - [0, 1, 0]) / factors) == pytest.approx(
        list(expected.estimate), rel=1e-3
    )
    assert list(found.standard_error / factors) == pytest.approx(
        list(expected.standard_error), rel=0.01
    )


def test_unbalanced_groups_and_single_observations(clean):
    frame = FRAME[(FRAME.Subject > 3) | (FRAME.groupby("Subject").cumcount() == 5)].iloc[:-4]
    fit = STUDY.fit(frame=frame)
    assert fit.converged
    assert len(fit.random_effects) == 12
    assert distance(fit, clean) < 2


def spoiled(column, value):
    frame = FRAME.astype({column: object})
    frame.loc[40, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (FRAME.drop(columns="Dose"), "no column 'Dose'"),
        (FRAME.drop(columns="Subject"), "no column 'Subject'"),
        (spoiled("Subject", None), "Subject is missing in row 40"),
        (spoiled("Subject", " "), "Subject is ' ' in row 40, but each record needs a subject"),
        (spoiled("Subject", "04"), "Subject has both 4 and '04'"),
        (spoiled("conc", "<LOQ"), "conc is '<LOQ' in row 40"),
        (spoiled("Time", "1,5"), "Time is '1,5' in row 40"),
        (spoiled("Time", np.nan), "Time is missing in row 40"),
        (spoiled("conc", np.inf), "conc is inf in row 40"),
        (spoiled("Time", -1e6), "returns nan for subject 4, row 40"),
        (FRAME.assign(Dose="high"), r"text in the columns \['Dose'\]"),
        (FRAME.head(0), "no rows"),
        (FRAME.assign(conc=np.nan), "'conc' has no rows with a value"),
        (FRAME.assign(conc=1.0), "'conc' has the same value in every row"),
        (FRAME.head(11), "one subject"),
        (FRAME.to_numpy(), "must be a pandas or polars DataFrame"),
    ],
)
def test_a_faulty_table_is_named(frame, cause):
    with pytest.raises((KeyError, TypeError, ValueError), match=cause):
        THEOPH.fit(frame, "conc", "Subject")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"random": ["Ka"]}, "random names 'Ka'"),
        ({"random": []}, "at least one"),
        ({"start": {"ka": 1, "V": 1}}, "uses the parameter 'CL'"),
        ({"start": {"ka": -1, "V": 1, "CL": 1}, "positive": "ka"}, "start of ka"),
        ({"covariates": {"V": "weight"}}, "no column 'weight'"),
        ({"outcome": "proportional"}, 'subject 1, row 0.*outcome="combined"'),
        ({"outcome": "poisson"}, "whole number"),
        ({"model": lambda p, d: p["V"].mean()}, "for each draw and row"),
    ],
)
def test_a_faulty_model_is_named(settings, cause):
    settings = {"model": concentration, "start": {"ka": 1.5, "V": 0.5, "CL": 0.04}} | settings
    with pytest.raises((KeyError, ValueError), match=cause):
        MixedEffects(**settings).fit(FRAME, "conc", "Subject")


def test_several_columns_for_the_group_are_refused():
    with pytest.raises(TypeError, match=r"not \['Subject', 'Wt'\].*use occasions="):
        THEOPH.fit(FRAME, "conc", ["Subject", "Wt"])


@pytest.mark.parametrize("as_text", [str, "{:03}".format, "{:.1f}".format])
def test_labels_find_their_subjects_as_numbers_or_as_text(clean, as_text):
    in_text = FRAME.assign(Subject=FRAME.Subject.map(as_text))
    assert clean.predict(in_text).equals(clean.predict(FRAME))
    fit = STUDY.fit(frame=in_text)
    assert fit.predict(FRAME).equals(fit.predict(in_text))


def test_codes_in_text_are_a_factor_and_decimals_are_numbers():
    frame = FRAME.assign(site=(FRAME.Subject % 3).map("{:02}".format), Wt=FRAME.Wt.astype(str))
    start = {"ka": 1.5, "V": 0.5, "CL": 0.04}
    model = MixedEffects(concentration, start, positive=start, covariates={"CL": ["site", "Wt"]})
    names = model.fit(frame, "conc", "Subject", seed=0).fixed.index[3:]
    assert list(names) == ["CL:site[01]", "CL:site[02]", "CL:Wt"]


def test_plots_show_the_fit_and_keep_text_as_text():
    odd = "$\\frac$ cost"
    frame = FRAME.assign(Subject=odd + FRAME.Subject.astype(str)).rename(columns={"conc": odd})
    frame = frame.sample(frac=1, random_state=0)
    fit = THEOPH.fit(frame, odd, "Subject", seed=0)
    table, own = fit.residuals(frame), frame.Subject == odd + "5"
    figures = [
        plot.convergence(fit),
        plot.individual_fits(fit, frame, "Time", [odd + "5", odd + "1"]),
        plot.observed_against_predicted(fit, frame),
        plot.residuals(fit, frame, "Time"),
        plot.predictive_check(fit, frame, "Time", bins=1, seed=0).figure,
    ]
    assert figures[0].axes[0].lines[0].get_ydata()[-1] == fit.fixed["ka"]
    curve = np.interp(frame.Time[own], *figures[1].axes[0].lines[1].get_data())
    assert curve == pytest.approx(table.individual[own].to_numpy())
    assert np.array_equal(
        figures[2].axes[1].lines[0].get_xydata(), table[["individual", "observed"]]
    )
    assert np.array_equal(figures[3].axes[1].lines[0].get_data(), [frame.Time, table.residual])
    assert figures[4].axes[0].lines[2].get_ydata() == [frame[odd].median()]
    for figure in figures:
        figure.savefig(io.BytesIO())
        pyplot.close(figure)


def test_one_event_in_every_row_is_fitted_through_its_exposure():
    """The rate of equal subjects is events ÷ time, though the response never varies."""
    frame = pd.DataFrame({"unit": np.repeat(range(6), 4), "time": [1.0, 2, 3, 6] * 6, "events": 1})
    model = MixedEffects(
        lambda p, d: p["rate"] * d["time"], {"rate": 1}, positive="rate", outcome="poisson"
    )
    assert model.fit(frame, "events", "unit", seed=0).fixed["rate"] == pytest.approx(1 / 3, 1e-3)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda d: d["Wt"] - d["Wt"].mean(), "depend on other subjects' rows"),
        (lambda d: d["Wt"] / d["Wt"].max(), "depend on other subjects' rows"),
        (lambda d: FRAME["Wt"].to_numpy(), "fails on the rows of subject .* alone"),
    ],
)
def test_a_function_that_reads_across_subjects_is_refused(weight, message):
    def decay(p, d):
        return (p["level"] + p["slope"] * weight(d)) * np.exp(-0.1 * d["Time"])

    with pytest.raises(ValueError, match=message):
        MixedEffects(decay, {"level": 5, "slope": 0}).fit(FRAME, "conc", "Subject")
