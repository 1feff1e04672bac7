"""Each outcome's likelihood, draws and residuals, against SciPy and quadrature."""

import pickle

import numpy as np
import pandas as pd
import pytest
from quadrature import maximum, table
from scipy import stats
from scipy.special import expit

from stochapprox import pk, plot
from stochapprox.em import MixedEffects, Outcome

pytestmark = pytest.mark.filterwarnings("error")
TIMES = np.arange(6.0)


def decay(p, d):
    return p["level"] * np.exp(-p["speed"] * d["t"])


def curves(subjects, rng):
    return 20 * rng.lognormal(0, 0.4, (subjects, 1)) * np.exp(-0.6 * TIMES)


def decay_fit(frame, outcome, **more):
    start = {"level": 5, "speed": 0.2} | more
    model = MixedEffects(decay, start, random="level", positive=start, outcome=outcome)
    return model.fit(frame, "y", "id", seed=0)


def assert_near(fit, expected, log_likelihood):
    found = fit.estimates()
    assert (abs(found.estimate - expected) < 0.05 * found.standard_error).all()
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=0.02)


LAWS = {
    "combined1": (lambda f, e: stats.norm(f, e[0] + e[1] * f), [0.3, 0.15]),
    "lognormal": (lambda f, e: stats.lognorm(e[0], scale=f), [0.3]),
}


@pytest.mark.parametrize("censored", [False, True])
@pytest.mark.parametrize("name", LAWS)
def test_a_new_error_model_matches_quadrature(name, censored):
    (law, errors), rng = LAWS[name], np.random.default_rng(0)
    y = law(curves(30, rng), errors).rvs(random_state=rng)
    below, above = censored & (y < 1.5), censored & (y > 25)

    def log_likelihoods(p, z):
        own = law(p[0] * np.exp(p[2] ** 0.5 * z - p[1] * TIMES), p[3:])
        return np.select([below, above], [own.logcdf(1.5), own.logsf(25)], own.logpdf(y)).sum(
            axis=2
        )

    frame = table(np.select([below, above], [1.5, 25], y), t=TIMES, CENS=1 * below - 1 * above)
    fit = decay_fit(frame, name)
    assert_near(fit, *maximum(log_likelihoods, [20, 0.6, 0.2, *errors]))
    exact = frame.CENS == 0
    quantiles = law(fit.predict(frame), fit.error.to_numpy()).cdf(frame.y)[exact]
    assert list(fit.residuals(frame).residual[exact]) == pytest.approx(stats.norm.ppf(quantiles))
    assert stats.kstest(fit.npde(frame, seed=0), "norm").pvalue > 0.01


def test_an_additive_part_that_is_not_there_comes_out_as_zero():
    rng = np.random.default_rng(0)
    f = curves(30, rng)
    frame = table(rng.normal(f, 0.05 * f**1.3), t=TIMES)
    fit = decay_fit(frame, "combined1")
    assert fit.error["additive"] == 0
    assert fit.log_likelihood == pytest.approx(
        decay_fit(frame, "proportional").log_likelihood, abs=0.01
    )


def scores(subjects, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(2.5, 1, (subjects, 1)) - 0.5 * TIMES
    return np.searchsorted([0, 1, 2.5], logits + rng.logistic(size=logits.shape))


def falling_logit(p, d):
    return p["a"] - p["b"] * d["t"]


def ordinal_fit(frame):
    model = MixedEffects(falling_logit, {"a": 0, "b": 0}, random="a", outcome="ordinal")
    return model.fit(frame, "y", "id", seed=0)


@pytest.mark.parametrize("written", ["from 0", "with gaps", "in words"])
def test_an_ordinal_response_matches_quadrature(written):
    y = scores(40, 0)

    def log_likelihoods(p, z):
        cuts, logits = (
            np.r_[-np.inf, np.cumsum([0, *p[3:]]), np.inf],
            p[0] + p[2] ** 0.5 * z - p[1] * TIMES,
        )
        return np.log(expit(cuts[y + 1] - logits) - expit(cuts[y] - logits)).sum(axis=2)

    frame = table(np.array([1, 2, 5, 10])[y] if written == "with gaps" else y, t=TIMES)
    if written == "in words":
        frame["y"] = pd.Categorical.from_codes(frame.y, ["none", "mild", "bad", "awful"], True)
    fit = ordinal_fit(frame)
    assert_near(fit, *maximum(log_likelihoods, [2, 0.5, 1, 1, 1.5]))
    assert fit.error.index[1] == ("width(5)" if written == "with gaps" else "width(2)")


def test_ordered_levels_are_known_by_their_names_and_their_declared_order():
    y, words = scores(40, 0), ["none", "mild", "bad", "awful"]
    frame = table(y, t=TIMES)
    in_words = frame.assign(y=pd.Categorical.from_codes(frame.y, words, True))
    falling = frame.assign(y=pd.Categorical.from_codes(frame.y, [9, 5, 2, 1], True))
    clean, fit = ordinal_fit(frame), pickle.loads(pickle.dumps(ordinal_fit(in_words)))
    assert ordinal_fit(falling).fixed.equals(clean.fixed)
    patient = {"id": 0, "t": [0, 1]}
    expected = clean.individual_estimates(patient | {"y": [2, 3]})
    for responses in (["bad", "awful"], pd.Categorical(["bad", "awful"], ordered=True)):
        assert fit.individual_estimates(patient | {"y": responses}).equals(expected)
    with pytest.raises(ValueError, match="y is 'worse' in row 1, but the levels are"):
        fit.individual_estimates(patient | {"y": ["bad", "worse"]})


def test_a_limit_of_quantification_is_not_held_against_counts_and_laws_must_be_nested():
    frame, counts = drawn_and_fitted("poisson")
    assert decay_fit(frame.assign(LLOQ=0.5), "poisson").fixed.equals(counts.fixed)
    with pytest.raises(ValueError, match="compare these by their aic"):
        counts.likelihood_ratio_test(decay_fit(frame, "combined"))


class Student(Outcome):
    def log_likelihood(self, y, prediction, p):
        return stats.t.logpdf(y, 4, prediction, p["width"])

    def draw(self, prediction, p, rng):
        return prediction + p["width"] * rng.standard_t(4, prediction.shape)

    def residual(self, y, prediction, p):
        return (y - prediction) / p["width"]


def drawn_and_fitted(name):
    rng = np.random.default_rng(0)
    f = curves(60, rng)
    if name == "ordinal":
        frame = table(scores(60, 1), t=TIMES)
        return frame, ordinal_fit(frame)
    if name == "binomial":
        frame = table(rng.binomial(3, f / (f + 5)), t=TIMES, n=3)
        start = {"level": 1, "speed": 0.2}
        model = MixedEffects(
            lambda p, d: expit(np.log(decay(p, d))),
            start,
            random="level",
            positive=start,
            outcome=name,
        )
        return frame, model.fit(frame, "y", "id", trials="n", seed=0)
    if name == "poisson":
        frame = table(rng.poisson(f), t=TIMES)
        return frame, decay_fit(frame, name)
    frame = table(f + 0.5 * rng.standard_t(4, f.shape), t=TIMES)
    return frame, decay_fit(frame, Student(), width=2)


@pytest.mark.parametrize("name", ["ordinal", "binomial", "poisson", "own"])
def test_simulations_npde_and_the_predictive_check_work_for_every_outcome(name):
    frame, fit = drawn_and_fitted(name)
    simulated = fit.simulate(frame, 300, seed=0).groupby(frame.t).mean()
    gaps = frame.groupby("t").y.mean() - simulated.mean(axis=1)
    assert (abs(gaps) < 3 * simulated.std(axis=1)).all()
    assert stats.kstest(fit.npde(frame, seed=0), "norm").pvalue > 0.01
    assert (
        stats.kstest(fit.npde(frame.assign(t=frame.t[::-1].values), seed=0), "norm").pvalue < 1e-3
    )
    assert 0.8 < fit.residuals(frame).residual.std() < 1.5

    lines = plot.predictive_check(fit, frame, "t", seed=0).lines
    if name in ("ordinal", "binomial"):
        assert list(lines[1].get_ydata()) == list((frame.y >= 2).groupby(frame.t).mean())
    else:
        assert list(lines[2].get_ydata()) == list(frame.groupby("t").y.median())


def test_a_log_likelihood_alone_says_how_to_simulate():
    frame, _ = drawn_and_fitted("own")
    fit = decay_fit(frame, Student().log_likelihood, width=2)
    with pytest.raises(ValueError, match=r"Outcome that also has a method draw"):
        fit.npde(frame)


@pytest.mark.parametrize(
    ("outcome", "columns", "cause"),
    [
        ("lognormal", {"y": [1, 0, 2, 3]}, "y is 0 in row 1, but a lognormal"),
        ("ordinal", {"y": ["a", "b", "a", "b"]}, "y is 'a' in row 0.*ordered Categorical"),
        ("ordinal", {"y": 1}, "same value"),
        ("poisson", {"CENS": [0, 1, 0, 0]}, "CENS needs a normal"),
        (Student, {}, "must be an instance"),
        ("normal", {}, "outcome must be one of"),
    ],
)
def test_a_response_that_an_outcome_cannot_take_is_named(outcome, columns, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        decay_fit({"id": [0, 0, 1, 1], "t": [0, 1, 0, 1], "y": [4, 2, 5, 1]} | columns, outcome)


def bolus_study():
    rng = np.random.default_rng(0)
    y = curves(20, rng) + 0.5 * rng.standard_t(4, (20, 6))
    return table(np.where(TIMES > 0, y, np.nan), TIME=TIMES, t=TIMES, AMT=1 * (TIMES == 0))


def test_a_closed_form_takes_its_user_s_parameters_and_those_of_an_error_model():
    derived = {"V": lambda level: 1 / level, "CL": lambda speed, V: speed * V}
    start, frame = {"level": 5, "speed": 0.2, "width": 2}, bolus_study()
    settings = {"random": "level", "positive": start, "outcome": Student()}
    fit = MixedEffects(pk.Compartments(1, parameters=derived), start, **settings).fit(
        frame, "y", "id", seed=0
    )
    expected = decay_fit(frame, Student(), width=2)
    pd.testing.assert_frame_equal(fit.estimates(), expected.estimates(), rtol=1e-3)


def elimination(central, k):
    return -k * central


def with_a_pulse(central, k, t):
    return -k * central + (3 < t < 3.5)


def concentration(central, V):
    return central / V


def half_of_it(concentration):
    return concentration / 2


CHANGES = {
    "a function": (decay, lambda p, d: decay(p, d) * 1.001),
    "a function, at late times": (decay, lambda p, d: decay(p, d) * (d["t"] < 5)),
    "a function's columns": (decay, lambda p, d: decay(p, {"t": d["AMT"]})),
    "derived parameters": [
        pk.Compartments(1, parameters={"V": lambda level: 1 / level, "CL": each})
        for each in (lambda speed, V: speed * V, lambda speed, V: speed * V / np.log(2))
    ],
    "an output": [
        pk.Compartments(
            1, parameters={"V": lambda level: 1 / level, "CL": lambda speed: speed}, output=each
        )
        for each in (None, half_of_it)
    ],
}


@pytest.mark.parametrize(
    "change", [*CHANGES, "an outcome", pytest.param("an ODE", marks=pytest.mark.slow)]
)
def test_a_saved_fit_is_refused_by_functions_that_have_changed(change, tmp_path):
    outcomes, start = ["additive"] * 2, {"level": 5, "speed": 0.2}
    models = CHANGES.get(change, [decay, decay])
    if change == "an outcome":
        outcomes = [lambda y, f, p, size=size: stats.t.logpdf(y, size, f) for size in (4, 5)]
    if change == "an ODE":
        start = {"V": 0.1, "k": 0.2}
        models = [pk.ODE(each, ["central"], concentration) for each in (elimination, with_a_pulse)]
    fitted, changed = (
        MixedEffects(model, start, positive=start, random=[*start][:1], outcome=outcome)
        for model, outcome in zip(models, outcomes, strict=True)
    )
    fit = fitted.fit(bolus_study(), "y", "id", seed=0)
    fit.save(tmp_path / "fit.json")
    assert fitted.load(tmp_path / "fit.json").summary() == fit.summary()
    with pytest.raises(ValueError, match="another model: its functions"):
        changed.load(tmp_path / "fit.json")


def test_a_pickled_fit_does_not_predict_by_a_function_that_has_changed(monkeypatch):
    pickled = pickle.dumps(decay_fit(bolus_study(), "additive"))
    monkeypatch.setitem(globals(), "decay", lambda p, d: p["level"])
    with pytest.raises(ValueError, match="another model"):
        pickle.loads(pickled).predict(bolus_study())
