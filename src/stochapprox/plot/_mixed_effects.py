"""Figures of a mixed-effects fit. Those with several panels return the figure."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stochapprox._arguments import Array, whole_number
from stochapprox.plot._axes import axes

if TYPE_CHECKING:
    from stochapprox.em import MixedEffectsFit

# A line of the predictive check: its statistic along a first axis, its colour, and its legend.
_Line = tuple[Callable[[Array], Any], str, str | None]
_PERCENTILES: list[_Line] = [
    (partial(np.nanpercentile, q=10, axis=0), "C0", "10% and 90%"),
    (partial(np.nanpercentile, q=50, axis=0), "C1", "median"),
    (partial(np.nanpercentile, q=90, axis=0), "C0", None),
]
_MAX_LEVELS = 10  # percentiles of a response with so few values say little
_TITLE: dict[str, Any] = {"parse_math": False, "fontsize": 10}
_BAND_PERCENTILES = (2.5, 97.5)  # over the simulated studies
_MIN_COLUMNS = 4  # of panels, which fill a page's width. Many panels form a square instead
_DOTS: dict[str, Any] = {"marker": "o", "markersize": 3, "linestyle": "", "alpha": 0.6}


def convergence(fit: "MixedEffectsFit") -> Figure:
    """Plot each estimate by iteration: SAEM's, then a few of Newton's method."""
    figure, (panels,) = _panels(len(fit.history.columns), 1, height=1.9)
    for ax, (name, path) in zip(panels, fit.history.items(), strict=True):
        ax.plot(path.to_numpy(), linewidth=1)
        ax.set_title(str(name), **_TITLE)
    figure.supxlabel("iteration", fontsize=10)
    return figure


def individual_fits(
    fit: "MixedEffectsFit",
    data: Any,
    x: str,
    subjects: Iterable[Any] | None = None,
    *,
    output: Any = None,
) -> Figure:
    """Plot each subject's observations, own curve and population curve against the column `x`.

    Between rows, the other columns keep the value of the row before.

    Parameters
    ----------
    fit : MixedEffectsFit
    data : DataFrame
    x : str
    subjects : list, optional
        Their labels, 100 at most. By default the first 12.
    output : optional
        In a fit of several outputs, the one to show. By default each has its own panels.
    """
    subjects = None if subjects is None else list(subjects)
    outputs = _outputs(fit, output)
    by_output = [fit._curves(data, x, subjects, each) for each in outputs]
    figure, groups = _panels(len(by_output[0]), len(outputs), height=2.1, sharex=True, sharey=True)
    for name, curves, panels in zip(outputs, by_output, groups, strict=True):
        for ax, (label, (points, curve)) in zip(panels, curves.items(), strict=True):
            ax.plot(curve["x"], curve["population"], "--", color="grey", label="population")
            ax.plot(curve["x"], curve["individual"], color="C0", label="individual")
            ax.plot(points["x"], points["observed"], color="black", **_DOTS)
            ax.set_title(str(label) if name is None else f"{label}: {name}", **_TITLE)
    groups[0][0].legend(fontsize=8)
    figure.supxlabel(str(x), **_TITLE)
    figure.supylabel(str(fit.y), **_TITLE)
    return figure


def observed_against_predicted(fit: "MixedEffectsFit", data: Any, *, output: Any = None) -> Figure:
    """Plot the observations against the population's predictions, and against the subjects' own.

    Each of several outputs has a row of panels, unless `output` chooses one.
    """
    outputs, residuals = _outputs(fit, output), fit.residuals(data)
    figure, groups = _panels(2, len(outputs), height=3.6, width=4, sharex=True, sharey=True)
    for name, panels in zip(outputs, groups, strict=True):
        table = residuals[_rows_of(residuals, name)]
        centre = table["observed"].mean()
        for ax, kind in zip(panels, ("population", "individual"), strict=True):
            ax.plot(table[kind], table["observed"], **_DOTS)
            ax.axline((centre, centre), slope=1, color="black", linewidth=1)
            ax.set_xlabel(f"{kind} prediction")
        panels[0].set_ylabel(f"observed {fit.y if name is None else name}", parse_math=False)
    return figure


def residuals(
    fit: "MixedEffectsFit", data: Any, x: str | None = None, *, output: Any = None
) -> Figure:
    """Plot standardised residuals against the prediction, a column `x` and normal quantiles.

    Each of several outputs has a row of panels, unless `output` chooses one.
    """
    from scipy.special import ndtri

    outputs, table = _outputs(fit, output), fit.residuals(data)
    abscissae = [("individual prediction", table["individual"].to_numpy())]
    if x is not None:
        abscissae.append((x, fit._numbers(data, x)))
    figure, groups = _panels(len(abscissae) + 1, len(outputs), height=3.2, width=3.3, sharey=True)
    for name, (*panels, quantile_panel) in zip(outputs, groups, strict=True):
        rows = _rows_of(table, name)
        for ax, (label, values) in zip(panels, abscissae, strict=True):
            ax.plot(values[rows], table["residual"][rows], **_DOTS)
            ax.axhline(0, color="black", linewidth=1)
            ax.set_xlabel(str(label), parse_math=False)

        ordered = np.sort(table["residual"][rows].dropna())
        probabilities = (np.arange(len(ordered)) + 0.5) / len(ordered)
        quantile_panel.plot(ndtri(probabilities), ordered, **_DOTS)
        quantile_panel.axline((0, 0), slope=1, color="black", linewidth=1)
        quantile_panel.set_xlabel("normal quantile")
        panels[0].set_ylabel(
            "residual" if name is None else f"residual of {name}", parse_math=False
        )
    return figure


def predictive_check(
    fit: "MixedEffectsFit",
    data: Any,
    x: str,
    *,
    output: Any = None,
    bins: int = 10,
    studies: int = 300,
    prediction_corrected: bool = False,
    seed: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the data's 10th, 50th and 90th percentiles over 95% bands from simulated studies.

    This is the visual predictive check (VPC) of pharmacometrics. A censored observation is drawn
    from its posterior, inside its interval. A response with at most 10 values, such as a binary or
    an ordinal one, shows the share of each value above the lowest instead.

    Parameters
    ----------
    fit : MixedEffectsFit
    data : DataFrame
    x : str
        The column to plot against, usually time.
    output : optional
        In a fit of several outputs, the one to show. By default each has a panel in a new figure,
        and the first of those is returned.
    bins : int
        Of about equal counts. A column with no more distinct values gets a bin for each.
    studies : int
    prediction_corrected : bool
        Multiply each observed and simulated value by its bin's median population prediction over
        its own. That makes rows with different doses or covariates comparable (pcVPC). Shares are
        not corrected.
    seed : int, optional
    ax : matplotlib.axes.Axes, optional

    References
    ----------
    Bergstrand, Hooker, Wallin and Karlsson (2011). Prediction-corrected visual predictive checks
    for diagnosing nonlinear mixed-effects models. The AAPS Journal 13.
    """
    outputs, bins = _outputs(fit, output), whole_number("bins", bins)
    if len(outputs) > 1 and ax is not None:
        raise ValueError(f"one ax shows one output: pass output=, one of {outputs}")
    study, *columns = fit._beside_simulations(data, studies, np.random.default_rng(seed))
    panels = [axes(ax)] if len(outputs) == 1 else _panels(len(outputs), 1, height=4, width=5)[1][0]
    for name, panel in zip(outputs, panels, strict=True):
        rows = study.outputs == (0 if name is None else study.names.index(name))
        if not rows.any():
            raise ValueError(f"the table has no observation of {name!r}: choose another by output=")
        abscissa = study.table.of_rows(rows).numbers(x)
        typical, observed, simulated = (each[..., rows].T for each in columns)
        groups, label = _binned(abscissa, bins), str(fit.y if name is None else name)
        levels = np.unique(simulated[np.isfinite(simulated)])
        if len(levels) <= _MAX_LEVELS:
            lines, label = _shares(levels), f"share of {label}"
        else:
            lines = _PERCENTILES
            if prediction_corrected:
                factors, label = _corrections(typical, groups), f"prediction-corrected {label}"
                observed, simulated = observed * factors, simulated * factors[:, None]
            panel.plot(abscissa, observed, ".", color="grey", markersize=4, alpha=0.6)
        centres = [np.median(abscissa[group]) for group in groups]
        for statistic, colour, legend in lines:
            of_studies = [statistic(simulated[group]) for group in groups]
            band = np.nanpercentile(of_studies, _BAND_PERCENTILES, axis=1)
            panel.fill_between(centres, *band, color=colour, alpha=0.25, linewidth=0)
            of_data = [statistic(observed[group]) for group in groups]
            panel.plot(centres, of_data, color=colour, label=legend)
        panel.legend(title="observed (line), simulated (band)")
        panel.set_xlabel(str(x), parse_math=False)
        panel.set_ylabel(label, parse_math=False)
    return panels[0]


def _shares(levels: Array) -> list[_Line]:
    def share_from(level: float, values: Array) -> Any:
        return (values >= level).sum(axis=0) / np.isfinite(values).sum(axis=0)

    return [
        (partial(share_from, level), f"C{index}", f"{level:g} or more")
        for index, level in enumerate(levels[1:])
    ]


def _outputs(fit: "MixedEffectsFit", chosen: Any) -> list[Any]:
    """Those to show. The only output of a fit is None."""
    if chosen is None or (not fit.outputs and [chosen] == list(fit._record.outputs)):
        return list(fit.outputs) or [None]
    if chosen not in fit.outputs:
        raise ValueError(f"output is {chosen!r}, but the fit's outputs are {list(fit.outputs)}")
    return [chosen]


def _rows_of(residuals: Any, output: Any) -> Array:
    return (
        np.full(len(residuals), True) if output is None else np.array(residuals["output"] == output)
    )


def _corrections(typical: Array, groups: list[Array]) -> Array:
    """A row with a population prediction of zero, such as one before any dose, stays as it is."""
    if (typical < 0).any():
        raise ValueError("a prediction-corrected check needs predictions that are not negative")
    factors = np.ones(len(typical))
    for group in groups:
        if (scaled := group & (typical > 0)).any():
            factors[scaled] = np.median(typical[scaled]) / typical[scaled]
    return factors


def _binned(values: Array, bins: int) -> list[Array]:
    """A mask for each bin, in order. Equal values stay together."""
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) > bins:
        midranks = np.cumsum(counts) - counts / 2
        bin_of_distinct = (midranks * bins / len(values)).astype(int)
        codes = bin_of_distinct[codes]
    return [codes == code for code in np.unique(codes)]


def _panels(
    count: int, groups: int, height: float, width: float = 2.4, **sharing: Any
) -> tuple[Figure, list[list[Axes]]]:
    """A new figure with so many groups of `count` panels, each of this size in inches.

    Axes are shared only within a group.
    """
    from matplotlib import pyplot

    columns = min(count, max(_MIN_COLUMNS, math.isqrt(count)))
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(width * columns, height * rows * groups), layout="constrained")
    panels = []
    places = figure.add_gridspec(groups)
    for group in range(groups):
        grid = list(
            places[group].subgridspec(rows, columns).subplots(squeeze=False, **sharing).flat
        )
        for index in range(count, len(grid)):
            grid[index].remove()
            grid[index - columns].tick_params(labelbottom=True)  # now the lowest in its column
        panels.append([axes(ax) for ax in grid[:count]])
    return figure, panels
