"""The estimate that a run's path gives."""

from dataclasses import replace

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.constraints import constrain_step
from stochapprox._solver.inference.finding import standard_errors
from stochapprox._solver.loop import Loop
from stochapprox._solver.records.running_sums import Stretch
from stochapprox._solver.records.summary import Summary
from stochapprox._solver.search.local_fit import LocalFit

# V/n, at which the 95% interval reaches 2.7 standard errors, as random scaling's does in the mean
# square. Points that follow their own noise overstate the slope, so the usual 2 are too few.
_SCALING_PER_VARIANCE = 1 / 6
_ROUNDING = 16  # in the last place, which is all the error that is left without noise
_GAIN_ERROR = 0.25  # the share of the Newton step from the mean iterate that may be wrong
_MOST_BIAS = 2  # standard deviations of the iterates
_LEAST_MAGNIFICATION = 5  # below it, the estimate of the bias would be mostly noise


def summarise(loop: Loop) -> Summary:
    summary = loop.history.sums.summary(loop.step)
    if loop.tuner is not None:
        summary = _aimed(summary, loop, loop.tuner.local_fit)
    summary = loop.oracle.refine(summary)
    if loop.settings.minimises and loop.settings.bounds is not None:
        summary = _pressed(summary, loop.tuner is not None, *loop.settings.bounds)
    return summary


def _aimed(summary: Summary, loop: Loop, fit: LocalFit | None) -> Summary:
    """The automatic step size knows the slope, so it averages the points that its steps aimed at.

    Unlike the iterates, those do not lag, and no bound or trust region cuts them off.
    """
    if fit is not None and loop.step <= LocalFit.STEPS and loop.settings.burn_in is None:
        root, variance = fit.root(loop.x)
        summary = replace(summary, scaling=_SCALING_PER_VARIANCE * variance * summary.count)
    else:
        root = summary.mean_aim
        newton_error = _GAIN_ERROR * abs(root - summary.average)
        curvature, certainty = _curvature_bias(summary, loop.history.sums.earlier)
        # A larger one is the trace of a wild start, since the field is straight across the spread.
        spread = np.sqrt(summary.variance)
        removed = np.where(abs(curvature) < spread / 2, certainty * curvature, 0)
        root = root - removed
        bias = np.hypot(newton_error, np.minimum(abs(curvature), _MOST_BIAS * spread))
        left = _bias_by_parabola(summary, removed)
        summary = replace(summary, bias=bias + _ROUNDING * np.spacing(abs(root)), lag=left)
    if loop.settings.constrained:
        aimed, root = root, constrain_step(loop.x, root, loop.settings)
        if not loop.settings.minimises:  # the root may lie just beyond, where the steps aimed
            # Iterates that are kept to one side of it lean on a gain that they measure poorly.
            held = (loop.history.constrained_at > summary.burn_in)[:, None]
            leaning = held * _GAIN_ERROR * abs(root - summary.mean_x)
            summary = replace(summary, lag=summary.lag + abs(aimed - root) + leaning)
    return replace(summary, average=root)


def _pressed(summary: Summary, by_gradient: bool, lower: Array, upper: Array) -> Summary:
    """A coordinate that stays by a bound, and is clearly pushed through it, ends on it.

    Probes are too wide to show that, so without a gradient only the oracle's pins decide.
    """
    mean_x = summary.mean_x
    bound = np.where(summary.mean_value > 0, upper, lower)
    offset = abs(mean_x - bound)
    spread = np.sqrt(summary.variance)
    near = offset <= 2 * spread + 4 * np.spacing(abs(mean_x))
    pushed = by_gradient & (abs(summary.mean_score) > standard_errors(2 * len(lower)))
    # Steep walls push hard on the mean iterate, even where the gradient at the bound points inward.
    through = (summary.mean_aim - bound) * summary.mean_value >= 0
    pressed = (near & pushed & through) | (lower == upper)
    # The others' minimum is that for the mean iterate, and not for the bound. A coupling is at most
    # about one of their typical steps for each of the pressed coordinate's.
    step = np.sqrt(summary.late_square_move)
    steps_off = np.where(pressed & (offset > 0), offset / step, 0)
    knock_on = np.linalg.norm(steps_off, axis=1, keepdims=True) * step
    return replace(
        summary,
        average=np.where(pressed, bound, summary.average),
        scaling=np.where(pressed, 0, summary.scaling),
        bias=np.where(pressed, 0, summary.bias),
        lag=summary.lag + np.where(pressed, offset, knock_on),
        exact=pressed | summary.exact,
    )


def _bias_by_parabola(summary: Summary, removed: Array) -> Array:
    """How far the field's bend across the iterates may still bias their mean, beyond `removed`.

    A square term whose score is c biases it by c/√2 standard errors. Unlike Richardson's estimate,
    this holds in a short run, whose gain was still changing at the end of the burn-in. The score's
    own error of 1 is taken off, and the √2 is left as slack.
    """
    standard_error = np.sqrt(2 * summary.variance / summary.relaxations)
    score = summary.curvature_score
    left = np.maximum(abs(score) - 1, 0) * standard_error - np.sign(score) * removed
    # Iterates that only approach the root have no such bias, and no standard error.
    return np.nan_to_num(np.where(summary.has_mixed, np.maximum(left, 0), 0), posinf=0)


def _curvature_bias(summary: Summary, earlier: list[Stretch]) -> tuple[Array, Array | float]:
    """Richardson's extrapolation: a curved field biases the aims in proportion to the spread.

    The larger steps at the end of the burn-in spread further, and so show that bias magnified.
    Returns it, and the share of it that is clear of its noise, as in James and Stein's shrinkage.
    """
    if not earlier:
        return np.zeros_like(summary.average), 0.0
    shape = len(earlier), *summary.average.shape
    means = np.reshape([each.mean for each in earlier], shape)
    variances = np.reshape([each.variance for each in earlier], shape)
    aims = np.reshape([each.mean_aim for each in earlier], shape)
    squares = variances + (means - summary.average) ** 2
    ratios = np.nan_to_num(squares / summary.variance, nan=1).mean(axis=2, keepdims=True)
    # A stretch that spreads further than its step size explains was still on its way.
    counts = np.reshape([each.count for each in earlier], (-1, 1, 1))
    usual = summary.count / counts
    weights = counts / np.maximum(ratios / usual, 1) ** 2
    weights /= weights.sum(axis=0)
    magnification = np.maximum((weights * ratios).sum(axis=0) - 1, _LEAST_MAGNIFICATION)
    shift = np.nan_to_num((weights * (aims - summary.mean_aim)).sum(axis=0))
    noise = 2 * summary.variance / summary.relaxations * (1 + (weights**2 * usual).sum(axis=0))
    chance = (shift.shape[1] + 2) / np.nan_to_num(shift**2 / noise).sum(axis=1, keepdims=True)
    return np.nan_to_num(shift / magnification), np.maximum(1 - chance, 0)
