"""The mixture's objective against its literal formula, and attributes that were set by hand."""

import pickle
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from mixtures import FORMS, blobs, each_form, with_holes
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score

from benchmarks.rounded_likelihood import recording_steps, rounded_score
from stochapprox import plot
from stochapprox.em import GaussianMixture

pytestmark = pytest.mark.filterwarnings("ignore:components .* collapsed", "ignore:EM did not")
seeds = st.integers(0, 999)
PRIOR_ROWS = 0.005


def literal_objective(X, weights, means, covariances, rounding, scale):
    """The rounded log-likelihood, and the prior's penalty."""
    terms, penalty = [], 0.0
    for weight, mean, covariance in zip(weights, means, covariances, strict=True):
        precision = np.linalg.inv(covariance)
        density = multivariate_normal(mean, covariance).logpdf(X)
        terms.append(np.log(weight) + density - np.trace(precision @ np.diag(rounding)) / 2)
        ratio = precision @ scale
        penalty += PRIOR_ROWS * (np.trace(ratio) - len(mean) - np.log(np.linalg.det(ratio))) / 2
    return logsumexp(terms, axis=0).sum(), penalty


@each_form
def test_a_fit_is_a_maximum_of_the_literal_objective(form):
    steps = np.array([1, 0.5, 0.1])
    X = (blobs(200, spacing=3)[0] / steps).round() * steps
    fit = GaussianMixture(3, covariance_type=form, tol=1e-13, max_iter=5000, random_state=0).fit(X)
    if form == "spherical":
        steps[:] = steps.min()
    assert_allclose(fit.reg_covar_, steps**2 / 12)
    scale = fit._prior_scale if form in ("full", "tied") else np.diag(fit._prior_scale[0])
    covariances = fit._components().matrices()

    def objective(weights=fit.weights_, means=fit.means_, covariances=covariances):
        return np.subtract(*literal_objective(X, weights, means, covariances, steps**2 / 12, scale))

    assert 200 * fit.lower_bound_ == pytest.approx(objective(), abs=1e-8)
    rounded, _ = literal_objective(X, fit.weights_, fit.means_, covariances, steps**2 / 12, scale)
    count = mixture.GaussianMixture._n_parameters(fit)
    assert fit.bic(X) == pytest.approx(count * np.log(200) - 2 * rounded)
    # Without the prior, the slope in the covariances would be about 0.01.
    for name, value, direction in [
        ("weights", fit.weights_, np.array([1, -1, 0])),
        ("means", fit.means_, np.eye(3)),
        ("covariances", covariances, np.eye(3)),
    ]:
        up, down = (objective(**{name: value + step * direction}) for step in (1e-5, -1e-5))
        assert abs(up - down) / 2e-5 < 1e-3


@settings(max_examples=20)
@given(st.sampled_from(FORMS), st.floats(0, 0.7), seeds)
def test_no_iteration_lowers_the_objective(form, missing, seed):
    X = np.maximum(blobs(80, 5, seed=seed)[0], 0).round(1)
    X[1:] = with_holes(X[1:], missing)
    start = {"weights_init": np.full(4, 0.25), "init_params": "random_from_data"}
    fit = GaussianMixture(4, covariance_type=form, tol=0, max_iter=30, random_state=seed, **start)
    assert np.diff(fit.fit(X).lower_bounds_).min() > -1e-10


@settings(max_examples=15)
@given(st.floats(0.05, 0.9), st.floats(-3, 3), seeds)
def test_a_spike_earns_no_more_than_the_probability_of_its_value(share, power, seed):
    rng, step = np.random.default_rng(seed), 10**power
    X = step * np.where(rng.random(3000) < share, 0, rng.normal(300, 50, 3000).round())[:, None]
    fit = GaussianMixture(2, random_state=seed).fit(X)
    assert_allclose(fit.covariances_[fit.collapsed_], step**2 / 12, rtol=1e-3)
    deviations = np.sqrt(fit.covariances_[:, 0, 0])
    edges = norm.cdf(X + np.array([[[step / 2]], [[-step / 2]]]), fit.means_.T, deviations)
    log_probability = np.log((edges[0] - edges[1]) @ fit.weights_).mean()
    assert log_probability - 0.1 < fit.lower_bound_ + np.log(step) < log_probability


@pytest.mark.parametrize(
    "untidy",
    [
        lambda x: np.r_[x, [7.5, 12.3]],
        lambda x: np.r_[x, 1e9],
        lambda x: np.r_[x, x[:2] + 1e-13],
    ],
    ids=["a few values off the grid", "an outlier", "floating-point noise"],
)
def test_a_columns_step_survives(untidy):
    column = untidy(np.random.default_rng(0).normal(0, 10, 2000).round())
    assert GaussianMixture().fit(column[:, None]).reg_covar_ == pytest.approx(1 / 12)


def test_a_column_with_no_repeated_value_is_not_taken_for_rounded():
    assert GaussianMixture().fit([[0], [1], [2], [4]]).reg_covar_ < 1e-8


def test_the_benchmarks_judge_gives_each_cells_probability():
    X = (blobs(300, 2, 2)[0] @ [[1, 1], [0, 0.2]]).round()
    fit, rows = GaussianMixture(2, random_state=0).fit(X), X[:20]
    normals = map(multivariate_normal, fit.means_, fit.covariances_)
    cells = [each.cdf(rows + 0.5, lower_limit=rows - 0.5) for each in normals]
    expected = np.log(fit.weights_ @ cells).mean()
    assert rounded_score(fit, rows, recording_steps(X)) == pytest.approx(expected, abs=5e-3)


def test_mostly_missing_rows_of_a_nearly_singular_table():
    X = blobs(200, 25)[0]
    X[-1] = 1e8
    X[1:] = with_holes(X[1:], 0.7)
    assert np.isfinite(GaussianMixture(covariance_type="tied", max_iter=20).fit(X).score(X))


@each_form
@pytest.mark.parametrize(
    ("name", "factor"), [("precisions_cholesky_", 10), ("precisions_", 100), ("covariances_", 0.01)]
)
def test_any_attribute_of_a_fit_that_is_changed_counts(form, name, factor):
    X, _ = blobs(100)
    ours = GaussianMixture(2, covariance_type=form, random_state=0).fit(X)
    theirs = mixture.GaussianMixture(2, covariance_type=form)
    theirs.weights_, theirs.means_ = ours.weights_, ours.means_
    theirs.precisions_cholesky_ = 10 * ours.precisions_cholesky_
    getattr(ours, name)[...] *= factor
    assert ours.score(X) == pytest.approx(theirs.score(X))
    assert pickle.loads(pickle.dumps(ours)).score(X) == pytest.approx(theirs.score(X))


def test_changed_attributes_reach_samples_plots_and_further_fits():
    X, _ = blobs(100)
    fit = GaussianMixture(random_state=0).fit(X)
    before = fit.sample(5)[0], plot.mixture(fit, ax=Figure().subplots()).lines[0].get_xydata()
    fit.precisions_cholesky_ = 10 * fit.precisions_cholesky_
    after = fit.sample(5)[0], plot.mixture(fit, ax=Figure().subplots()).lines[0].get_xydata()
    for wide, narrow in zip(before, after, strict=True):
        mean = fit.means_[0, : wide.shape[1]]
        assert_allclose(wide - mean, 10 * (narrow - mean))
    score, fit.reg_covar_ = fit.score(X), 50
    fit.partial_fit(X)
    assert fit.score(X) > score
    assert fit.reg_covar_.tolist() == [50] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"covariances_": [np.eye(2)], "precisions_": [2 * np.eye(2)]}, "by hand, and disagree"),
        ({"covariances_": [[[1, 0.5], [0, 1]]]}, "covariances_ must be symmetric"),
        ({"precisions_": [-np.eye(2)]}, "precisions_ must be symmetric and positive definite"),
        ({"precisions_cholesky_": [np.zeros((2, 2))]}, "precisions_cholesky_ must be"),
        ({"weights_": [-1]}, "weights_ must not be negative"),
        ({"means_": [[0, np.nan]]}, "means_"),
        ({"reg_covar_": [1, 2, 3]}, "reg_covar_ must be"),
    ],
)
def test_attributes_that_make_no_mixture_are_refused(changes, message):
    X, _ = blobs(50, 2)
    fit = GaussianMixture().fit(X)
    vars(fit).update(changes)
    with pytest.raises(ValueError, match=message):
        fit.bic(X)


def test_two_attributes_that_are_changed_alike_outvote_the_third():
    X, _ = blobs(50, 2)
    fit = GaussianMixture().fit(X)
    fit.covariances_, fit.precisions_cholesky_ = [4 * np.eye(2)], [np.eye(2) / 2]
    assert_allclose(fit.score_samples(X), multivariate_normal(fit.means_[0], 4).logpdf(X))


@pytest.mark.parametrize("levels", [[0, 100], [1, 7, 50], [0, 10, 1000]])
def test_a_component_for_each_level_is_preferred_to_a_split_of_noise(levels):
    rng = np.random.default_rng(0)
    labels = rng.integers(len(levels), size=600)
    X = np.column_stack([np.take(levels, labels), rng.normal(size=600)])
    found = GaussianMixture(len(levels), random_state=0).fit_predict(X)
    assert adjusted_rand_score(labels, found) == 1


@pytest.mark.parametrize(
    ("filled", "rows"), [(3.02, 1), (3.02, 150), (1.01, 30), (4.97, 30), (2.5, 30)]
)
def test_a_filled_in_mean_does_not_change_a_columns_step(filled, rows):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=600), rng.integers(1, 6, 600)])
    X[:rows, 1] = filled
    mixture = GaussianMixture("auto", random_state=0).fit(X)
    assert mixture.reg_covar_[1] == pytest.approx(1 / 12)
    assert mixture.n_components_ <= 2


def test_counts_that_skip_a_value_keep_their_step():
    counts = np.repeat([0, 1, 2, 4], [300, 100, 30, 3])
    assert GaussianMixture().fit(counts[:, None]).reg_covar_ == pytest.approx(1 / 12)


def test_one_coarse_column_does_not_blur_spherical_components():
    rng = np.random.default_rng(0)
    cluster, flag = rng.integers(2, size=(2, 1000))
    X = np.column_stack([rng.normal(size=(1000, 2)) + 8 * cluster[:, None], 100 * flag])
    mixture = GaussianMixture(4, covariance_type="spherical", random_state=0).fit(X)
    assert adjusted_rand_score(2 * cluster + flag, mixture.predict(X)) == 1
    assert mixture.covariances_ == pytest.approx(2 / 3, rel=0.2)


def test_later_rows_correct_a_step_that_the_first_ones_suggested():
    rng = np.random.default_rng(0)
    first = np.column_stack([rng.normal(size=900), np.zeros(900)])
    first[0, 1] = 100
    stream = GaussianMixture().partial_fit(first)
    for _ in range(60):
        stream.partial_fit(rng.normal(size=(300, 2)))
    assert np.diag(stream.covariances_[0]) == pytest.approx(1, abs=0.15)

    later = rng.normal(size=(900, 2))
    warm = GaussianMixture(warm_start=True).fit(first).fit(later)
    assert warm.covariances_[0] == pytest.approx(np.cov(later.T, bias=True), abs=1e-4)


def test_small_batches_of_whole_numbers_keep_their_step():
    rng = np.random.default_rng(0)
    stream = GaussianMixture().partial_fit(rng.poisson(20, (900, 2)))
    for size in [1, 2, 3, 10] * 5:
        stream.partial_fit(rng.poisson(20, (size, 2)))
    assert stream.reg_covar_ == pytest.approx(1 / 12)


@pytest.mark.parametrize("form", ["full", "tied", "diag"])
@pytest.mark.parametrize("is_flag", [True, False])
def test_a_column_that_starts_to_vary_late_does_not_spoil_a_stream(form, is_flag):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=5000)
    late = np.arange(5000) % 500 == 200 if is_flag else rng.normal(size=5000)
    X = np.column_stack([rng.normal(size=(5000, 2)) + 5 * np.eye(3, 2)[labels], late])
    X[:500, 2] = 0
    stream = GaussianMixture(3, covariance_type=form, random_state=0)
    for batch in np.split(X, 10):
        stream.partial_fit(batch)
    assert adjusted_rand_score(labels, stream.predict(X)) > 0.95


def test_dates_with_a_time_zone_count_as_their_universal_time():
    dates = pd.date_range("2020-03-01", periods=60, freq="D", tz="UTC")
    plain = pd.DataFrame({"on": dates.tz_convert(None), "x": np.arange(60) % 7})
    zoned = plain.assign(on=dates.tz_convert(timezone(timedelta(hours=9))))
    fit = GaussianMixture().fit(zoned)
    assert_allclose(fit.means_, GaussianMixture().fit(plain).means_, rtol=1e-12)
    assert fit.score(zoned) == fit.score(plain)


def test_the_plot_takes_the_names_of_columns():
    fit = GaussianMixture().fit(pd.DataFrame(blobs(100)[0], columns=list("abc")))
    by_name, by_position = (
        plot.mixture(fit, columns=each, ax=Figure().subplots()).lines[0].get_xydata()
        for each in (("c", "a"), (2, 0))
    )
    assert_allclose(by_name, by_position)
    with pytest.raises(ValueError, match="no column 'z'"):
        plot.mixture(fit, columns=("a", "z"))
