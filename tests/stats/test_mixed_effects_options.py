"""Censoring, held estimates, blocks, covariates' forms, and what a fit then reports."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from quadrature import marginal, maximum, table
from scipy import optimize, stats

from benchmarks.studies import STUDIES, concentration, line
from stochapprox import plot
from stochapprox.em import Covariate, MixedEffects
from stochapprox.em._mixed_effects import censoring
from stochapprox.em._mixed_effects.outcomes import Normal

pytestmark = pytest.mark.filterwarnings("error")
SLEEP = STUDIES["sleepstudy"].frame()
LINE = {"intercept": 250, "slope": 10}
TIMES = np.arange(6.0)


def sleep_fit(start=LINE, **settings):
    return MixedEffects(line, start, **settings).fit(SLEEP, "Reaction", "Subject", seed=0)


def decay(p, d):
    return p["level"] * np.exp(-p["rate"] * d["t"])


def decaying(subjects, seed, weight=1.0):
    rng = np.random.default_rng(seed)
    level = 20 * weight**0.75 * rng.lognormal(0, 0.4, (subjects, 1))
    return rng.normal(level * np.exp(-0.6 * TIMES), 1.0)


def decay_model(start=None, **settings):
    start = {"level": 10, "rate": 0.3} | (start or {})
    return MixedEffects(decay, start, random="level", positive=["level", "rate"], **settings)


def assert_near(fit, expected):
    found = fit.estimates().dropna()
    assert (abs(found.estimate - expected) < 0.05 * found.standard_error).all()


@pytest.mark.parametrize("bounded", [False, True])
def test_censored_responses_enter_by_their_probabilities(bounded):
    y = decaying(30, 0)
    below, above = y < 3, y > 25
    lowest, highest = (-3.0, 60.0) if bounded else (-np.inf, np.inf)

    def log_likelihoods(p, z):
        normal = stats.norm(p[0] * np.exp(p[2] * z - p[1] * TIMES), p[3])
        low, high = normal.cdf(3) - normal.cdf(lowest), normal.sf(25) - normal.sf(highest)
        return np.log(np.select([below, above], [low, high], normal.pdf(y)) + 1e-300).sum(axis=2)

    best, most = maximum(log_likelihoods, [20, 0.6, 0.4, 1])
    frame = table(y.clip(3, 25), t=TIMES, CENS=1 * below - 1 * above)
    if bounded:
        frame["limit"] = frame.CENS.map({1: lowest, -1: highest, 0: "."})
    fit = decay_model().fit(frame, "y", "id", seed=0)
    assert_near(fit, [best[0], best[1], best[2] ** 2, best[3]])
    assert fit.log_likelihood == pytest.approx(most, abs=0.02)
    assert (fit.residuals(frame).residual.isna() == (frame.CENS != 0)).all()


@given(low=st.floats(-30, 30), width=st.sampled_from([0.01, 1, 10, np.inf]), flip=st.booleans())
def test_intervals_far_in_a_tail_have_a_truncated_normal_s_moments(low, width, flip):
    ends = (-low - width, -low) if flip else (low, low + width)
    arguments = (
        Normal("additive"),
        2 + 3 * np.array(ends)[:, None],
        np.full(4000, 2.0),
        {"additive": 3},
    )
    inside = np.clip(0, *ends)
    expected = stats.norm.logpdf(inside) - stats.truncnorm.logpdf(inside, *ends)
    assert censoring.log_probabilities(*arguments)[0] == pytest.approx(expected, abs=1e-6)
    draws = (censoring.draw_within(*arguments, np.random.default_rng(0)) - 2) / 3
    assert stats.kstest(draws, stats.truncnorm(*ends).cdf).statistic < 0.04


@pytest.mark.parametrize(
    ("columns", "cause"),
    [({"CENS": 2}, "CENS must be 0, 1 or -1"), ({"CENS": 1, "LIMIT": 99}, "LIMIT must be below")],
)
def test_faulty_censoring_is_named(columns, cause):
    with pytest.raises(ValueError, match=f"row 0, .*{cause}"):
        decay_model().fit(table(decaying(5, 0), t=TIMES, **columns), "y", "id")


TRUTH = {"level": 22, "rate": 0.62, "var(level)": 0.2, "sd(additive error)": 1.1}


@pytest.mark.parametrize("held", [*([name] for name in TRUTH), list(TRUTH)], ids=str)
def test_held_estimates_stay_and_the_rest_maximise_the_likelihood(held):
    y = decaying(20, 1)
    is_held, values = np.isin(list(TRUTH), held), np.array([*TRUTH.values()])

    def log_likelihoods(free, z):
        p = values.copy()
        p[~is_held] = free
        return stats.norm.logpdf(y, p[0] * np.exp(p[2] ** 0.5 * z - p[1] * TIMES), p[3]).sum(axis=2)

    best, most = [], marginal(log_likelihoods, values[~is_held])
    if not is_held.all():
        best, most = maximum(log_likelihoods, values[~is_held])
    fit = decay_model(TRUTH, fix=held).fit(table(y, t=TIMES), "y", "id", seed=0)
    assert fit.converged
    assert list(fit.estimates().estimate[held]) == pytest.approx(values[is_held], rel=1e-12)
    assert_near(fit, best)
    assert fit.aic == pytest.approx(2 * len(best) - 2 * most, abs=0.04)


@pytest.mark.parametrize("coefficient", [None, 0.75])
@pytest.mark.parametrize("fix", [[], ["level"]], ids=str)
def test_a_power_of_a_covariate_is_about_its_reference(coefficient, fix):
    weight = np.random.default_rng(0).uniform(10, 60, (20, 1))
    y = decaying(20, 2, weight / 70)

    def log_likelihoods(free, z):
        p = list(free)
        p[:0] = [20] * len(fix)
        p[2:2] = [coefficient] if coefficient else []
        curves = p[0] * (weight / 70) ** p[2] * np.exp(p[3] ** 0.5 * z - p[1] * TIMES)
        return stats.norm.logpdf(y, curves, p[4]).sum(axis=2)

    best, _ = maximum(
        log_likelihoods, [20][len(fix) :] + [0.6] + [0.7] * (not coefficient) + [0.2, 1]
    )
    covariates = {"level": Covariate("WT", 70, form="power", coefficient=coefficient)}
    model = decay_model({"level": 20}, covariates=covariates, fix=fix)
    assert_near(model.fit(table(y, t=TIMES, WT=weight), "y", "id", seed=0), best)


def test_a_reference_moves_only_the_typical_value():
    frame = SLEEP.assign(arm=np.where(SLEEP.Subject % 2, "b", "a"))

    def fitted(*covariates):
        model = MixedEffects(lambda p, d: p["m"], {"m": 250}, covariates={"m": covariates})
        return model.fit(frame, "Reaction", "Subject", seed=0).fixed

    plain, moved = fitted("Days", "arm"), fitted(Covariate("Days", 4), Covariate("arm", "b"))
    typical, slope, arm = plain
    assert list(moved.index) == ["m", "m:Days", "m:arm[a]"]
    assert list(moved) == pytest.approx([typical + 4 * slope + arm, slope, -arm], abs=0.2)


def test_blocks_match_the_closed_form_of_a_linear_model():
    rng, t = np.random.default_rng(0), np.linspace(-1, 1, 7)
    design = t[:, None] ** np.arange(3)
    root = np.array([[1, 0, 0], [0, 0.8, 0], [0.9, 0, 0.7]])
    y = rng.normal((rng.standard_normal((40, 3)) @ root.T + [1, 2, 3]) @ design.T, 0.4)

    def covariance(p):
        factor = np.array([[p[3], 0, 0], [0, p[4], 0], [p[5], 0, p[6]]])
        return factor @ factor.T

    def cost(p):
        spread = design @ covariance(p) @ design.T + p[7] ** 2 * np.eye(7)
        return -stats.multivariate_normal(design @ p[:3], spread).logpdf(y).sum()

    best = optimize.minimize(cost, [1, 2, 3, 1, 1, 1, 1, 0.4])
    model = MixedEffects(
        lambda p, d: p["a"] + p["b"] * d["t"] + p["c"] * d["t"] ** 2,
        {"a": 0, "b": 0, "c": 0},
        covariance=[["c", "a"]],
    )
    fit = model.fit(table(y, t=t), "y", "id", seed=0)
    assert fit.covariance.to_numpy() == pytest.approx(covariance(best.x), rel=0.01)
    assert fit.aic == pytest.approx(16 + 2 * best.fun, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fix": "Slope"}, "fix names 'Slope'"),
        ({"fix": "var(slope)"}, r"fix names 'var\(slope\)'"),
        ({"start": LINE | {"var(x)": 1}}, r"start names 'var\(x\)'"),
        ({"start": LINE | {"var(slope)": 1}, "fix": "var(slope)", "covariance": "full"}, "held"),
        ({"covariance": ["intercept", "slope"]}, "list of blocks"),
        ({"covariance": [["slope", "x"]]}, "covariance names 'x'"),
        ({"covariance": [["slope"], ["slope", "intercept"]]}, "in two blocks"),
        ({"covariates": {"slope": Covariate("Days", 1, form="power")}}, "'slope' in positive"),
        (
            {"covariates": {"slope": Covariate("Days", 1, form="power")}, "positive": "slope"},
            "row 0",
        ),
        ({"covariates": {"slope": ["Days", Covariate("Days", 1)]}}, "twice"),
    ],
)
def test_faulty_settings_are_named(settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sleep_fit(**settings)


def test_likelihood_ratio_tests_match_lme4_s_statistics():
    full, diagonal, intercept = (
        sleep_fit(covariance="full"),
        sleep_fit(),
        sleep_fit(random="intercept"),
    )
    assert full.likelihood_ratio_test(diagonal) == pytest.approx((0.0639, 1, 0.8004), abs=0.01)
    statistic, degrees, p_value = intercept.likelihood_ratio_test(full)
    assert (statistic, degrees) == pytest.approx((42.139, 2), abs=0.01)
    assert p_value == pytest.approx(stats.chi2.sf(statistic, [1, 2]).mean(), rel=1e-9, abs=0)

    with pytest.raises(ValueError, match="compare these by their aic"):
        intercept.likelihood_ratio_test(sleep_fit(random="slope"))
    in_seconds = STUDIES["sleepstudy"].fit(frame=SLEEP.eval("Reaction = Reaction / 1000"))
    with pytest.raises(ValueError, match="different responses"):
        diagonal.likelihood_ratio_test(in_seconds)


def marginal_covariance(fit, days):
    design = np.column_stack([np.ones(len(days)), days])
    own = fit.covariance.to_numpy()
    return design, own, design @ own @ design.T + fit.error["additive"] ** 2 * np.eye(len(days))


def test_a_new_subject_s_estimates_have_the_closed_form_of_a_linear_model():
    fit = sleep_fit(covariance="full")
    samples = {"Subject": "new", "Days": [1, 7], "Reaction": [300.0, 310]}
    design, prior, spread = marginal_covariance(fit, samples["Days"])
    gain = prior @ design.T @ np.linalg.inv(spread)
    mean = fit.fixed + gain @ (samples["Reaction"] - design @ fit.fixed)
    deviation = np.sqrt((prior - gain @ design @ prior).diagonal())
    found = fit.individual_estimates(samples, level=0.9).loc["new"]
    for column, quantile in {"estimate": 0, "low": -1.645, "high": 1.645}.items():
        assert (abs(found[column] - mean - quantile * deviation) < 0.02 * deviation).all()
    later = {"Subject": ["new", "other"], "Days": 9}
    expected = [found.estimate @ [1, 9], fit.fixed @ [1, 9]]
    assert list(fit.predict(later, given=samples)) == pytest.approx(expected)


def test_npde_are_a_linear_model_s_whitened_residuals():
    fit, frame = sleep_fit(covariance="full"), SLEEP.sample(frac=1, random_state=0)
    found = fit.npde(frame, 20_000, seed=0)
    for _, rows in frame.groupby("Subject"):
        design, _, spread = marginal_covariance(fit, rows.Days)
        whitened = np.linalg.solve(np.linalg.cholesky(spread), rows.Reaction - design @ fit.fixed)
        central = abs(whitened) < 2
        assert found[rows.index].to_numpy()[central] == pytest.approx(whitened[central], abs=0.1)
    with pytest.raises(ValueError, match="raise studies"):
        fit.npde(frame, 20)


@pytest.mark.slow
def test_npde_are_normal_with_half_of_the_responses_censored():
    y = decaying(150, 3)
    frame = table(y.clip(4), t=TIMES, CENS=1 * (y < 4))
    errors = decay_model().fit(frame, "y", "id", seed=0).npde(frame, seed=0)
    assert stats.kstest(errors, "norm").pvalue > 0.01


def test_prediction_correction_undoes_different_doses():
    frame = STUDIES["Theoph"].frame().query("Time > 0")
    start = {"ka": 1.5, "V": 0.5, "CL": 0.04}
    model = MixedEffects(concentration, start, positive=start, outcome="proportional")
    fit = model.fit(frame, "conc", "Subject", seed=0)
    factors = np.where(frame.Subject % 3, 1, 10)
    raised = frame.assign(Dose=frame.Dose * factors, conc=frame.conc * factors)

    def relative_percentiles(data):
        ax = plot.predictive_check(fit, data, "Time", bins=1, prediction_corrected=True, seed=0)
        pyplot.close(ax.figure)
        typical = fit.predict(data, individual=False).median()
        return [each.get_ydata()[0] / typical for each in ax.lines[1:]]

    ratios = frame.conc / fit.predict(frame, individual=False)
    for data in (frame, raised):
        assert relative_percentiles(data) == pytest.approx(np.percentile(ratios, [10, 50, 90]))


SAVED = {
    "start": LINE | {"sd(additive error)": 25},
    "covariates": {"intercept": Covariate("Days", 4)},
    "fix": ["slope", "sd(additive error)"],
}


@pytest.mark.parametrize(
    "change",
    [
        {"random": ["intercept", "slope"]},
        {"covariates": None},
        {"covariates": {"slope": Covariate("Days", 4)}},
        {"covariates": {"intercept": "Days"}},
        {"fix": ["slope"]},
        {"start": SAVED["start"] | {"slope": 7}},
        {"start": SAVED["start"] | {"sd(additive error)": 26}},
    ],
    ids=str,
)
def test_a_saved_fit_opens_only_in_its_own_model(change, tmp_path):
    fit, path = sleep_fit(**SAVED), tmp_path / "fit.json"
    fit.save(path)
    assert MixedEffects(line, **SAVED).load(path).summary() == fit.summary()
    with pytest.raises(ValueError, match="another model"):
        MixedEffects(line, **SAVED | change).load(path)


def test_a_fit_of_format_1_is_refused_by_a_model_with_other_correlations():
    path = Path(__file__).parents[1] / "stored" / "sleepstudy-1.json"
    with pytest.raises(ValueError, match="another model, in its random effects"):
        MixedEffects(line, LINE).load(path)
