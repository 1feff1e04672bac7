"""Figures of Gaussian mixtures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from stochapprox._arguments import Array, whole_number
from stochapprox.plot._axes import axes, legend

_ELLIPSE_TAIL = 0.1  # the probability of a component outside its ellipse
_DENSITY_DEVIATIONS = 4  # further from its mean, a normal density cannot be told from zero
_CURVE_POINTS = 200  # enough to look smooth
_MAX_ROWS = 5000  # more would only hide each other
_MARKERS_AREA = 10_000  # square points for all the rows together, so that many get small markers
_MARKER_AREA_LIMITS = (4, 25)


def mixture(
    fitted: Any,
    X: Any = None,
    columns: tuple[int | str, int | str] = (0, 1),
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the components of a `stochapprox.em.GaussianMixture` in two of its columns.

    Each ellipse holds 90% of its component. A mixture of one column is drawn as densities.

    Parameters
    ----------
    fitted : GaussianMixture
    X : array_like, optional
        Rows to draw beneath, coloured by component. At most 5000 are taken.
    columns : pair of int or str
        Their positions, or their names if the mixture was fitted to a table.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> from stochapprox.em import GaussianMixture
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> len(mixture(GaussianMixture().fit(X), X).lines)
    1
    """
    matrices = _covariance_matrices(fitted)
    weights, means = np.asarray(fitted.weights_, float), np.asarray(fitted.means_, float)
    ax = axes(ax)
    size = means.shape[1]
    names = getattr(fitted, "feature_names_in_", [f"column {index}" for index in range(size)])
    shown = _read_columns(columns, list(names))
    if X is not None:
        _draw_rows(ax, fitted, _subsample(X), shown)

    lines: list[Line2D] = []
    for index, covariance in enumerate(matrices):
        mean = means[index, shown]
        cholesky = np.linalg.cholesky(covariance[np.ix_(shown, shown)])
        if size == 1:
            x, y = _density(mean.item(), cholesky.item(), weights[index])
        else:
            x, y = _ellipse(mean, cholesky)
        lines += ax.plot(x, y, color=f"C{index}")

    ax.set_xlabel(names[shown[0]], parse_math=False)
    ax.set_ylabel(names[shown[1]] if size > 1 else "density", parse_math=False)
    legend(ax, lines, [f"{index}: {weight:.0%}" for index, weight in enumerate(weights)])
    return ax


def _covariance_matrices(fitted: Any) -> Array:
    """Shape (K, d, d). The mixture may be scikit-learn's."""
    if not hasattr(fitted, "means_"):
        raise ValueError("the mixture has not been fitted: call its fit first")
    if hasattr(fitted, "_components"):  # ours, which knows which attributes were set by hand
        return np.asarray(fitted._components().matrices())
    components, size = np.shape(fitted.means_)
    covariances = np.asarray(fitted.covariances_, float)
    if fitted.covariance_type not in ("full", "tied"):
        covariances = covariances.reshape(components, -1, 1) * np.eye(size)
    return np.broadcast_to(covariances, (components, size, size))


def _read_columns(columns: tuple[int | str, int | str], names: list[str]) -> list[int]:
    if (size := len(names)) == 1:
        return [0]
    if unknown := [each for each in columns if isinstance(each, str) and each not in names]:
        raise ValueError(f"the mixture has no column {unknown[0]!r}, only {names}")
    shown = [
        names.index(each) if isinstance(each, str) else whole_number("a column", each, 0)
        for each in columns
    ]
    if max(shown) >= size or len(set(shown)) != 2:
        raise ValueError(f"columns must be two different numbers below {size}, not {columns!r}")
    return shown


def _subsample(X: Any) -> Any:
    """At random and not evenly spaced, since rows often repeat a pattern."""
    if len(X) <= _MAX_ROWS:
        return X
    picks = np.unique(np.random.default_rng(0).integers(len(X), size=_MAX_ROWS))
    if hasattr(X, "iloc"):
        return X.iloc[picks]
    if hasattr(X, "shape"):  # which may be on disk, and too large to convert
        return X[picks]
    return np.asarray(X)[picks]


def _draw_rows(ax: Axes, fitted: Any, X: Any, shown: list[int]) -> None:
    rows = np.asarray(X, float)[:, shown]
    labels = np.asarray(fitted.predict(X))
    if len(shown) == 1:
        ax.hist(rows[np.isfinite(rows)], bins=50, density=True, color="0.85")
        return
    colours = [f"C{label}" for label in labels]
    area = float(np.clip(_MARKERS_AREA / len(rows), *_MARKER_AREA_LIMITS))
    ax.scatter(rows[:, 0], rows[:, 1], s=area, c=colours, alpha=0.4, linewidths=0)


def _density(mean: float, deviation: float, weight: float) -> tuple[Array, Array]:
    """The curve of one component's term in the mixture's density."""
    from scipy.stats import norm

    scores = np.linspace(-_DENSITY_DEVIATIONS, _DENSITY_DEVIATIONS, _CURVE_POINTS)
    return mean + deviation * scores, weight / deviation * norm.pdf(scores)


def _ellipse(mean: Array, cholesky: Array) -> tuple[Array, Array]:
    """A contour of the squared Mahalanobis distance, which is χ² with two degrees of freedom."""
    from scipy.stats import chi2

    radius = np.sqrt(chi2.isf(_ELLIPSE_TAIL, df=2))
    angles = np.linspace(0, 2 * np.pi, _CURVE_POINTS)
    circle = radius * np.array([np.cos(angles), np.sin(angles)])
    x, y = mean[:, None] + cholesky @ circle
    return x, y


def likelihood_by_pass(fits: Mapping[str, Any], *, ax: Axes | None = None) -> Axes:
    """Plot the log-likelihood of named `GaussianMixture` fits against the passes over the data.

    Examples
    --------
    >>> from stochapprox.em import GaussianMixture
    >>> likelihood_by_pass({"one": GaussianMixture().fit([[0], [1]])}).get_xlabel()
    'passes over the data'
    """
    ax = axes(ax)
    lines = [ax.plot(fit.passes_, fit.lower_bounds_, ".-")[0] for fit in fits.values()]
    ax.set(xlabel="passes over the data", ylabel="log-likelihood per row")
    legend(ax, lines, list(fits))
    return ax


def bic_by_components(fitted: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the BIC of each size that a `GaussianMixture` with a range, or "auto", has tried.

    A ring marks the size that was chosen, and a cross each at which a component collapsed.

    Examples
    --------
    >>> from stochapprox.em import GaussianMixture
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> bic_by_components(GaussianMixture(range(1, 4), random_state=0).fit(X)).get_xlabel()
    'components'
    """
    if not hasattr(fitted, "scores_"):
        raise ValueError('the mixture has no scores_: fit it with n_components="auto", or a range')
    bic, collapsed = fitted.scores_["bic"], fitted.scores_["collapsed"]
    chosen = bic.loc[[fitted.n_components_]]
    ax = axes(ax)
    ax.plot(bic.index, bic.to_numpy(), ".-")
    lines = ax.plot(chosen.index, chosen.to_numpy(), "o", markersize=12, fillstyle="none")
    if collapsed.any():
        lines += ax.plot(bic.index[collapsed], bic[collapsed].to_numpy(), "x", color="C3")
    ax.set(xlabel="components", ylabel="BIC (lower is better)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(ax, lines, ["chosen", "a component collapsed"][: len(lines)])
    return ax
