"""Occasions and several outputs, against the exact likelihood of a linear model."""

import io
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from quadrature import standard_errors
from scipy import optimize, stats
from stored_fits_3 import ANSWERS, MODELS, study
from stored_objects import assert_same_answers, plain

from stochapprox import pk, plot
from stochapprox.em import MixedEffects

# The second is from the reference's SLSQP, in SciPy 1.13.
pytestmark = pytest.mark.filterwarnings("error", "ignore:Values in x were outside bounds")
STORED = Path(__file__).parents[1] / "stored"


def best_fit(frame, moments, start):
    """The maximum of a normal likelihood, its standard errors and its value."""
    subjects = [
        {name: np.array(each) for name, each in rows.items()} for _, rows in frame.groupby("id")
    ]

    def log_likelihood(p):
        total = 0
        for rows in subjects:
            mean, covariance = moments(p, rows)
            gap = rows["y"] - mean
            total -= gap @ np.linalg.solve(covariance, gap) + np.linalg.slogdet(covariance)[1]
        return (total - len(frame) * np.log(2 * np.pi)) / 2

    best = optimize.minimize(
        lambda p: -log_likelihood(p),
        start,
        method="SLSQP",
        tol=1e-9,
        bounds=[(each / 5, 5 * each) for each in start],
    )
    return best.x, standard_errors(log_likelihood, best.x), -best.fun


def assert_matches(fit, estimates, errors, log_likelihood):
    found = fit.estimates()
    assert fit.converged
    assert abs((found.estimate - estimates) / errors).max() < 0.03
    assert list(found.standard_error) == pytest.approx(errors, rel=0.03)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=0.01)


def line(p, d):
    return p["a"] + p["b"] * d["t"]


def same(column):
    return np.equal.outer(column, column)


@cache
def visits():
    """One to four visits of each subject, some of them treated, in a random order of rows."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(40):
        own = rng.normal([10, 2], [1.5, 0.6])
        for visit in rng.choice(list("ABCDE"), rng.integers(1, 5), replace=False):
            treated, t = rng.integers(2), np.arange(3.0)
            a, b = own + rng.normal([1.5 * treated, 0], [0.8, 0.4])
            columns = {"id": subject, "visit": visit, "treated": treated, "t": t}
            rows.append(pd.DataFrame(columns | {"y": rng.normal(a + b * t, 0.4)}))
    return pd.concat(rows, ignore_index=True).sample(frac=1, random_state=0)


def nested_moments(p, rows):
    a, b, treatment, var_a, var_b, by_visit_a, by_visit_b, error = p
    slopes = np.outer(rows["t"], rows["t"])
    covariance = var_a + var_b * slopes + same(rows["visit"]) * (by_visit_a + by_visit_b * slopes)
    mean = a + b * rows["t"] + treatment * rows["treated"]
    return mean, covariance + error**2 * np.eye(len(mean))


@cache
def nested_fit():
    settings = {"covariates": {"a": "treated"}, "occasions": {"visit": ["a", "b"]}}
    return MixedEffects(line, {"a": 1, "b": 1}, **settings).fit(visits(), "y", "id", seed=0)


def test_nested_effects_match_the_exact_likelihood():
    fit = nested_fit()
    assert list(fit.estimates().index[5:7]) == ["var(a|visit)", "var(b|visit)"]
    assert_matches(fit, *best_fit(visits(), nested_moments, [10, 2, 1.5, 2, 0.4, 0.6, 0.2, 0.4]))


def test_the_effects_of_occasions_and_the_predictions_are_the_best_linear_ones():
    fit, frame = nested_fit(), visits()
    p = fit.estimates().estimate.to_numpy()
    for subject, rows in frame.groupby("id"):
        mean, covariance = nested_moments(p, {name: np.array(each) for name, each in rows.items()})
        weights = np.linalg.solve(covariance, rows.y - mean)
        by_visit = pd.Series(p[5] * weights).groupby(rows.visit.to_numpy()).sum()
        found = fit.occasion_effects["visit"].loc[subject, "a"]
        assert found.to_dict() == pytest.approx(by_visit.to_dict(), abs=0.005)
        assert list(fit.predict(rows)) == pytest.approx(
            list(rows.y - p[7] ** 2 * weights), abs=0.01
        )

    rows = frame[frame.id == 3]
    as_new = rows.assign(id="new")
    assert list(fit.predict(as_new, given=as_new)) == pytest.approx(
        list(fit.predict(rows)), abs=0.01
    )
    own = fit.random_effects.loc[3] + fit.fixed[:2]
    between_visits = own.a + own.b * rows.t + p[2] * rows.treated
    for later in (rows.assign(visit="Z"), rows.drop(columns="visit")):
        assert list(fit.predict(later)) == pytest.approx(list(between_visits))


def test_simulations_share_effects_within_subjects_and_occasions():
    fit = nested_fit()
    rows = {"id": 0, "visit": np.array(list("AABB")), "t": np.array([0, 2, 0, 2.0]), "treated": 0}
    _, expected = nested_moments(fit.estimates().estimate.to_numpy(), rows)
    assert np.cov(fit.simulate(rows, 40_000, seed=0)) == pytest.approx(expected, rel=0.04)
    one_visit = fit.simulate(rows | {"visit": "A"}, 5, seed=0)
    del rows["visit"]
    assert fit.simulate(rows, 5, seed=0).equals(one_visit)


def test_a_parameter_may_vary_by_occasion_alone_and_by_two_columns():
    frame = visits().assign(half=lambda rows: rows.visit < "C")

    def moments(p, rows):
        covariance = p[2] * same(rows["half"]) + p[3] * same(rows["visit"])
        return p[0] + p[1] * rows["t"], covariance + p[4] ** 2 * np.eye(len(covariance))

    model = MixedEffects(line, {"a": 1, "b": 1}, random=[], occasions={"half": "a", "visit": "a"})
    fit = model.fit(frame, "y", "id", seed=0)
    assert_matches(fit, *best_fit(frame, moments, [10, 2, 2, 1, 0.7]))
    assert fit.individual_estimates(frame).estimate.nunique() == 2


@cache
def two_outputs():
    rng, t = np.random.default_rng(1), np.tile(np.arange(4.0), 2)
    a, b = rng.multivariate_normal([10, 2], [[2, 0.5], [0.5, 0.5]], 30).T[..., None]
    kind = np.repeat(["level", "gap"], 4)
    y = np.where(kind == "level", rng.normal(a + b * t, 0.5), rng.normal(3 + a - b * t, 2))
    columns = {"id": np.arange(30).repeat(8), "t": np.tile(t, 30), "kind": np.tile(kind, 30)}
    return pd.DataFrame(columns | {"y": y.ravel()}).sample(frac=0.8, random_state=0)


def both(p, d):
    return {"level": p["a"] + p["b"] * d["t"], "gap": p["c"] + p["a"] - p["b"] * d["t"]}


def paired(function=both, outcome=None, frame=None, output="kind"):
    outcome = outcome or {"level": "additive", "gap": "additive"}
    start = {"a": 1, "b": 1, "c": 0}
    model = MixedEffects(function, start, random=["a", "b"], covariance="full", outcome=outcome)
    return model.fit(two_outputs() if frame is None else frame, "y", "id", output=output, seed=0)


def test_two_outputs_match_the_exact_likelihood():
    def moments(p, rows):
        is_gap = rows["kind"] == "gap"
        design = np.column_stack([np.ones(len(is_gap)), np.where(is_gap, -1, 1) * rows["t"]])
        spread = design @ [[p[3], p[4]], [p[4], p[5]]] @ design.T
        return design @ p[:2] + p[2] * is_gap, spread + np.diag(np.where(is_gap, p[7], p[6]) ** 2)

    fit = paired()
    assert list(fit.error.index) == ["level additive", "gap additive"]
    assert_matches(fit, *best_fit(two_outputs(), moments, [10, 2, 3, 2, 0.2, 0.5, 0.5, 2]))
    assert fit.outputs == two_outputs().kind.value_counts().to_dict()
    assert f"gap: {fit.outputs['gap']} observations, additive outcome" in fit.summary()


@pytest.mark.parametrize("way", ["numbers", "capitals", "one array"])
def test_outputs_may_be_named_in_other_ways(way):
    frame, clean = two_outputs(), paired()
    if way == "one array":
        fit = paired(
            lambda p, d: np.where(d["kind"] == "gap", *[*both(p, d).values()][::-1]), "additive"
        )
    else:
        kinds = (
            frame.kind.map({"level": 1, "gap": 2}) if way == "numbers" else frame.kind.str.upper()
        )
        fit = paired(frame=frame.assign(kind=kinds))
    assert fit.error.to_dict() == pytest.approx(clean.error.to_dict(), rel=0.002)


def test_residuals_and_plots_are_by_output():
    fit, frame = paired(), two_outputs()
    table = fit.residuals(frame)
    assert list(table.output) == list(frame.kind)
    errors = frame.kind.map(lambda kind: fit.error[f"{kind} additive"])
    assert list(table.residual) == pytest.approx(list((frame.y - fit.predict(frame)) / errors))
    for _, values in fit.npde(frame, seed=0).groupby(frame.kind):
        assert stats.kstest(values, "norm").pvalue > 0.05

    gaps = frame.kind == "gap"
    panels = plot.predictive_check(fit, frame, "t", bins=1, seed=0).figure.axes
    assert [each.get_ylabel() for each in panels] == ["level", "gap"]
    assert panels[1].lines[2].get_ydata() == [frame.y[gaps].median()]
    figures = [
        plot.observed_against_predicted(fit, frame),
        plot.residuals(fit, frame, "t", output="gap"),
        plot.individual_fits(fit, frame, "t", [0, 1]),
    ]
    assert np.array_equal(figures[0].axes[3].lines[0].get_ydata(), frame.y[gaps])
    assert np.array_equal(figures[1].axes[1].lines[0].get_ydata(), table.residual[gaps])
    t, curve = figures[2].axes[3].lines[1].get_data()
    assert curve == pytest.approx(both(fit.individual_parameters().loc[1], {"t": t})["gap"])
    for figure in figures:
        figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"output": None}, "pass output="),
        ({"outcome": "additive", "output": None}, r"returns the outputs \['level', 'gap'\]"),
        ({"frame": two_outputs().replace("gap", "slope")}, "kind is 'slope' in row"),
        ({"frame": two_outputs().replace({"gap": 1, "level": 0})}, "kind is 0 in row"),
        ({"frame": two_outputs().query("kind == 'gap'")}, "no observation of 'level'"),
        ({"frame": two_outputs().assign(DVID=lambda rows: rows.t)}, "count as one output"),
    ],
)
def test_faulty_outputs_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        paired(**change)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"occasions": ["visit"]}, "must be a mapping"),
        ({"occasions": {"visit": "c"}}, "occasions names 'c'"),
        ({"occasions": {"id": "a"}}, "one value for each subject"),
        ({"occasions": {"day": "a"}}, "no column 'day'"),
        ({"occasions": {"gappy": "a"}}, "gappy is missing in row"),
        ({"occasions": {"visit": "a"}, "covariance": [["a", "a|visit"]]}, "different levels"),
        ({"occasions": {name: ["a", "b"] for name in ("y", "y2", "y3")}}, "past the limit of 64"),
    ],
)
def test_faulty_occasions_are_named(settings, cause):
    frame = visits().eval("y2 = y\ny3 = y").assign(gappy=lambda rows: rows.visit.where(rows.t > 0))
    with pytest.raises((TypeError, ValueError), match=cause):
        MixedEffects(line, {"a": 1, "b": 1}, **settings).fit(frame, "y", "id")


@pytest.mark.slow
@pytest.mark.parametrize("restart", ["EVID 4", "the clock alone"])
def test_a_closed_form_with_outputs_and_occasions_matches_its_function(restart):
    def by_hand(p, d):
        concentration = 100 / p["V"] * np.exp(-p["k"] * d["TIME"])
        return {"cp": concentration, "pain": p["a"] - p["b"] * concentration}

    events, ours = study(), MODELS["events"]
    if restart == "the clock alone":
        events = events.drop(columns="EVID")
    settings = {name: vars(ours)[f"_{name}"] for name in ("start", "random", "outcome")}
    plain_model = MixedEffects(by_hand, positive=["V", "k"], occasions={"OCC": "k"}, **settings)
    found = ours.fit(events, "DV", "ID", output="DVID", seed=0)
    expected = plain_model.fit(events.query("AMT == 0"), "DV", "ID", output="DVID", seed=0)
    pd.testing.assert_frame_equal(found.estimates(), expected.estimates(), rtol=1e-3)


def test_outputs_of_a_model_and_its_outcomes_must_agree():
    model = pk.Compartments(1, output={"cp": lambda concentration: concentration})
    with pytest.raises(ValueError, match=r"outcome names \['pk'\], but the model's outputs"):
        MixedEffects(model, {"CL": 1, "V": 1}, outcome={"pk": "additive"})
    with pytest.raises(ValueError, match="but the model has one"):
        MixedEffects(pk.Compartments(1), {"CL": 1, "V": 1}).fit(study(), "DV", "ID", output="DVID")


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_of_format_3_opens_whole_from_its_file_and_its_pickle(name, tmp_path):
    pickled, answers = pickle.loads((STORED / "fits-3.pickle").read_bytes())[name]
    assert b"Record" not in pickled
    for fit in (MODELS[name].load(STORED / f"{name}-3.json"), pickle.loads(pickled)):
        assert_same_answers(plain(ANSWERS(fit)), answers)
        fit.save(tmp_path / "fit.json")
        assert (tmp_path / "fit.json").read_bytes() == (STORED / f"{name}-3.json").read_bytes()
