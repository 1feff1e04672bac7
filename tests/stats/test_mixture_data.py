"""Data as people bring it: untidy, degenerate, on disk, or on a cluster."""

import copy
import functools
import os
import pickle
import signal
import tracemalloc
from itertools import product

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from matplotlib.figure import Figure
from mixtures import FORMS, blobs, each_form, each_method, same_clusters, start_of, with_holes
from numpy.testing import assert_allclose, assert_array_equal

from stochapprox import plot
from stochapprox.em import GaussianMixture

quiet = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
CONTAINERS = {
    "float32": lambda X: X.astype(np.float32),
    "integers": lambda X: X.astype(np.int16),
    "objects": lambda X: X.astype(object),
    "lists": lambda X: X.tolist(),
    "Fortran order": np.asfortranarray,
    "DataFrame": lambda X: pd.DataFrame(X, index=np.arange(len(X))[::-1]).add_prefix("x"),
}
CHANGES_OF_VALUE = {
    "offset": lambda X: X + 1e8,
    "small units": lambda X: X * 1e-6,
    "large units": lambda X: X * 1e40,
    "constant column": lambda X: np.c_[X, np.full(len(X), 1e8 + 0.1)],
    "units by column": lambda X: X * [1e-6, 1, 1e6],
}
CHANGES = CONTAINERS | CHANGES_OF_VALUE


@functools.cache
def tidy_rows(method):
    return np.round(10 * blobs({"exact": 600, "minibatch": 12_000}[method], spacing=2)[0])


def clusters_of(rows, form, method):
    fit = GaussianMixture(3, covariance_type=form, method=method, tol=1e-5, random_state=0)
    return fit.fit_predict(rows)


@functools.cache
def tidy_clusters(form, method):
    return clusters_of(tidy_rows(method), form, method)


# Any container becomes the same float64 rows, before the covariance type matters.
@pytest.mark.parametrize(
    ("change", "form"), [*product(CONTAINERS, ["full"]), *product(CHANGES_OF_VALUE, FORMS)]
)
@pytest.mark.parametrize("method", ["exact", pytest.param("minibatch", marks=pytest.mark.slow)])
def test_untidy_data_gives_the_same_clusters(form, change, method):
    if form == "spherical" and change in ("units by column", "constant column"):
        pytest.skip("a sphere is another model in other units or dimensions")
    untidy = CHANGES[change](tidy_rows(method))
    assert_array_equal(clusters_of(untidy, form, method), tidy_clusters(form, method))


def test_row_order_changes_nothing():
    X, labels = blobs(components=6, spacing=1.5)
    fit = GaussianMixture(6, random_state=0, tol=1e-4)
    assert_allclose(fit.fit(X[labels.argsort()]).means_, fit.fit(X).means_)


@each_form
def test_tight_distant_clusters_keep_their_variance(form):
    X = np.random.default_rng(0).normal(size=(2000, 2)) + np.repeat([[0], [1e5]], 1000, axis=0)
    fit = GaussianMixture(2, covariance_type=form, random_state=0).fit(X)
    assert_allclose(fit._components().matrices(), [np.eye(2)] * 2, atol=0.1)


DEGENERATE = {
    "one point": np.full((50, 3), 7.1),
    "two points": np.repeat([[0, 0, 0], [1, 2, 3.3]], 25, axis=0),
    "repeated column": blobs()[0][:, [0, 1, 1]],
    "a lone outlier": np.r_[blobs()[0], [[1e9, 0, 0]]],
    "more columns than rows": blobs(6, 20)[0],
    "a point mass": np.r_[blobs()[0], np.full((300, 3), 30)],
}


@quiet
@each_form
@pytest.mark.parametrize("method", ["exact", pytest.param("spider", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_data_gives_a_valid_fit(form, method, name):
    """A "spider" fit begins with the rounds of a "minibatch" one."""
    X = DEGENERATE[name]
    fit = GaussianMixture(4, covariance_type=form, method=method, max_iter=10, random_state=0)
    fit.fit(X)
    assert fit.weights_.sum() == pytest.approx(1)
    assert np.isfinite(np.linalg.cholesky(fit._components().matrices())).all()
    assert np.isfinite(fit.score_samples(X)).all()


X = blobs(40)[0]


@pytest.mark.parametrize(
    ("settings", "rows", "weights", "message"),
    [
        ({"reg_covar": 0}, DEGENERATE["two points"], None, "component 0 is singular"),
        ({}, X * [1, np.inf, 1], None, "column 1 of X contains infinity"),
        ({}, pd.DataFrame({"a": X[:, 0], "b": np.nan}), None, "column 'b' .* only missing"),
        ({}, X[:1, :2], None, "n_samples = 1"),
        ({}, X, -np.ones(40), "must not be negative"),
        ({}, X, np.ones(3), "sample_weight has shape"),
        ({"method": "fast"}, X, None, "method must be one of"),
        ({"tol": -1}, X, None, "tol must be"),
        ({"means_init": [[0, 0]]}, X, None, r"means_init must have shape \(2, 3\)"),
        ({"weights_init": [1, 1]}, X, None, "add up to 1"),
        ({"precisions_init": -np.array([np.eye(3)] * 2)}, X, None, "positive definite"),
        ({"precisions_init": 1e-200 * np.array([np.eye(3)] * 2)}, X, None, "overflowed"),
        ({"warm_start": True, "n_components": 3}, X, None, "cannot continue"),
    ],
)
def test_an_error_names_its_cause_and_keeps_the_earlier_fit(settings, rows, weights, message):
    fit = GaussianMixture(2, random_state=0).fit(X).set_params(**settings)
    before = copy.deepcopy(vars(fit))
    with pytest.raises(ValueError, match=message):
        fit.fit(rows, sample_weight=weights)
    np.testing.assert_equal(vars(fit), before)


def test_a_batch_that_overflows_is_refused_and_keeps_the_earlier_fit():
    fit = GaussianMixture(2, random_state=0).fit(X)
    before = copy.deepcopy(vars(fit))
    with pytest.raises(ValueError, match="overflowed"):
        fit.partial_fit(1e80 * X)
    np.testing.assert_equal(vars(fit), before)


def test_a_masked_value_is_missing():
    holes = with_holes(X)
    masked = np.ma.array(X, mask=np.isnan(holes))
    assert_allclose(GaussianMixture().fit(masked).means_, GaussianMixture().fit(holes).means_)


@pytest.mark.slow
def test_a_memory_mapped_array_is_never_loaded_whole(tmp_path):
    rows, labels = blobs(100_000, 10, spacing=10)
    np.save(tmp_path / "rows.npy", np.tile(rows.astype(np.float32), (20, 1)))
    mapped, fit = np.load(tmp_path / "rows.npy", mmap_mode="r"), GaussianMixture(3, random_state=0)
    fit.fit(rows)
    tracemalloc.start()
    fit.fit(mapped).score(mapped)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < mapped.nbytes / 4
    assert same_clusters(fit.predict(rows), labels)


@each_method
def test_a_dask_array_without_a_cluster(method):
    rows, labels = blobs(9000, spacing=10)
    rows, labels = with_holes(rows[labels.argsort()], 0.01), np.sort(labels)
    lazy = da.from_array(rows, chunks=((4000, 0, 4998, 2), (2, 1)))
    weights = np.linspace(1, 2, 9000)
    fit = GaussianMixture(3, method=method, random_state=0).fit(lazy, sample_weight=weights)
    local = GaussianMixture(3, random_state=0).fit(rows, sample_weight=weights)
    assert fit.score(lazy) == pytest.approx(local.score(rows), abs=1e-5)
    assert same_clusters(fit.predict(lazy).compute(), labels)
    assert_allclose(fit.impute(lazy).compute(), fit.impute(rows))
    assert_allclose(fit.predict_proba(lazy).compute(), fit.predict_proba(rows))


def _block(block_id=None):
    return blobs(50_000, spacing=1.5, seed=block_id[0])[0]


@pytest.mark.slow
@quiet
def test_a_cluster_sends_only_statistics_and_survives_losing_a_worker(monkeypatch):
    lazy = da.map_blocks(_block, chunks=((50_000,) * 4, (3,)), dtype=float)
    rows = lazy.compute(scheduler="synchronous")
    shared = {"n_components": 3, "method": "exact", "tol": 0, "max_iter": 8, "reg_covar": 1e-6}
    shared |= start_of(GaussianMixture(3, max_iter=0, random_state=0).fit(rows))
    expected = GaussianMixture(**shared).fit(rows)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        sizes, gather = [], client.gather

        def measured(*arguments, **keywords):
            results = gather(*arguments, **keywords)
            sizes.append(len(pickle.dumps(results)))
            return results

        def lose_a_worker(self, progress, fit):
            if len(fit.values) == 3:
                holder = max(client.has_what().items(), key=lambda each: len(each[1]))[0]
                os.kill(client.run(os.getpid)[holder], signal.SIGKILL)
                lost.append(holder)

        lost = []
        monkeypatch.setattr(client, "gather", measured)
        GaussianMixture(3, max_iter=2, method="minibatch", random_state=0).fit(lazy)
        monkeypatch.setattr(GaussianMixture, "_report", lose_a_worker)
        fit = GaussianMixture(**shared).fit(lazy)
        assert lost[0] not in client.nthreads()
    assert 0 < max(sizes) < 10_000
    assert_allclose(fit.covariances_, expected.covariances_)


@each_form
def test_ellipses_hold_nine_tenths_and_labels_stay_text(form):
    frame = pd.DataFrame(blobs()[0], columns=["$a$", "b", "_c"])
    fit = GaussianMixture(3, covariance_type=form, random_state=0).fit(frame)
    ax = plot.mixture(fit, frame, (0, 2), ax=Figure().subplots())
    rows, labels = fit.sample(30_000)
    inside = ax.lines[1].get_path().contains_points(rows[labels == 1][:, [0, 2]])
    assert inside.mean() == pytest.approx(0.9, abs=0.01)
    assert (ax.get_xlabel(), ax.xaxis.label.get_parse_math()) == ("$a$", False)
    ax = plot.likelihood_by_pass({"fit": fit}, ax=Figure().subplots())
    assert ax.lines[0].get_ydata().tolist() == fit.lower_bounds_


def test_one_column_is_drawn_as_densities():
    rows = blobs(size=1)[0]
    fit = GaussianMixture(3, random_state=0).fit(rows)
    lines = plot.mixture(fit, rows, ax=Figure().subplots()).lines
    areas = [np.trapezoid(line.get_ydata(), line.get_xdata()) for line in lines]
    assert_allclose(areas, fit.weights_, atol=1e-3)


def test_a_plot_shows_rows_whatever_their_period():
    X = np.random.default_rng(0).normal(size=(20_000, 2))
    X[::2, 1] = np.nan
    points = plot.mixture(GaussianMixture().fit(X), X).collections[0].get_offsets()
    assert np.ma.count(points[:, 1]) > 2000


@pytest.mark.parametrize(
    "stored_as",
    [
        lambda frame: frame.astype({"a": "Int64"}).astype({"a": "category"}),
        lambda frame: frame.astype(object).where(frame.notna(), pd.NA),
        lambda frame: frame.convert_dtypes().to_numpy(),
        lambda frame: frame.assign(a=frame["a"].to_numpy().astype("timedelta64[s]")),
        lambda frame: frame.to_numpy().astype("timedelta64[s]"),
    ],
    ids=["categories", "pd.NA", "array of pd.NA", "a duration", "array of durations"],
)
def test_every_kind_of_missing_value_is_nan(stored_as):
    frame = pd.DataFrame({"a": [1, 2, np.nan, 4, 2, 3], "b": [1, 5, 2, 7, 3, 3]})
    means = [GaussianMixture().fit(each).means_ for each in (frame, stored_as(frame))]
    np.testing.assert_allclose(*means)


def test_a_column_of_text_is_named():
    with pytest.raises(ValueError, match="column 'species' does not hold numbers"):
        GaussianMixture().fit(pd.DataFrame({"mass": [1, 2], "species": ["Adelie", "Gentoo"]}))


@pytest.mark.parametrize("extra", [lambda X: X[:, 0] / 1000, lambda X: np.ones(len(X))])
def test_redundant_columns_do_not_change_the_choice_of_size(extra):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2)) + [4, 0] * rng.integers(2, size=(200, 1))
    padded = np.column_stack([X, *(times * extra(X) for times in range(1, 7))])
    plain, fit = (GaussianMixture([1, 2, 3], random_state=0).fit(each) for each in (X, padded))
    assert fit.n_components_ == plain.n_components_ == 2
    assert fit.scores_["parameters"].tolist() == [5, 11, 17]
    assert fit.bic(padded) == pytest.approx(fit.scores_["bic"][2])


@pytest.mark.parametrize("wrong", [{"weights_": [1.0]}, {"covariances_": np.eye(2)}])
def test_attributes_set_by_hand_must_agree_in_shape(wrong):
    mixture = GaussianMixture(2, covariance_type="tied")
    right = {"weights_": [0.5, 0.5], "means_": np.eye(2, 3), "covariances_": np.eye(3)}
    vars(mixture).update(right | wrong)
    with pytest.raises(ValueError, match="must have shape"):
        mixture.score(np.eye(3))
    vars(mixture).update(right)
    with pytest.raises(ValueError, match="set by hand has no fit to continue"):
        mixture.partial_fit(np.eye(3))


@pytest.mark.parametrize("unit", ["s", "ns"])
@pytest.mark.parametrize("as_array", [False, True])
def test_dates_in_another_unit_get_the_same_answers(unit, as_array):
    days = np.random.default_rng(0).normal(np.repeat([300, 700], 50), 40).astype("timedelta64[D]")

    def stored(unit):
        dates = (np.datetime64("2020") + days).astype(f"datetime64[{unit}]")
        return dates[:, None] if as_array else pd.DataFrame({"x": np.arange(100) % 7, "on": dates})

    mixture = GaussianMixture(2, random_state=0).fit(stored("us"))
    expected = mixture.score_samples(stored("us"))
    np.testing.assert_array_equal(mixture.score_samples(stored(unit)), expected)
