"""The check of a root, from the steps after the burn-in.

The iterates spread around the root, and so are the design of a regression of H on x. Unless the
values have vanished, three tests must hold. Each compares like with like, so units do not matter.

- The slope is clear of zero: every mix of the coordinates was pulled back many times over.
- The root lies among the iterates: the mean value is zero within its noise.
- The field is straight across them, so that this mean is that at their average.
"""

import math

import numpy as np

from stochapprox._arguments import Array
from stochapprox._solver.box import Flags
from stochapprox._solver.failures import cause_of_divergence
from stochapprox._solver.inference.finding import CHANCE, Finding, standard_errors
from stochapprox._solver.loop import Loop
from stochapprox._solver.records.running_sums import stride_length
from stochapprox._solver.records.summary import Summary
from stochapprox._solver.search.gain_regression import weakest_slope
from stochapprox._solver.search.local_fit import LocalFit
from stochapprox._solver.status import Status, first_that_applies

# For a random walk, 1/(2·relaxations) has the Cramér–von Mises law, whose tail gives this.
_FEWEST_RELAXATIONS = 4 * math.log(math.sqrt(8 / math.pi) / CHANCE)
_SLOPE_OF_A_WALK = 1.57  # standard errors: the median of Dickey and Fuller's law
_FEWEST_ITERATES = 10
_SETTLED_GAIN = 4096  # steps. Before them, a bound may have kept the gain far too small
_BEYOND_A_BOUND = 2.5  # standard errors, which is about the reach of the 95% interval
_MOST_MOVE_GROWTH = 3  # in mean square. Moves that grow by more are still searching
_BIAS_SHARE = 0.25  # beside √(V/n), so that the 95% interval reaches 1.7 times the bias
# Without noise, the last values fall to this share of the first. Either they are still falling,
# and x has all but come to rest, or only rounding moves x.
_VANISHED = 1e-8
_AT_REST = 1e-3
_ROUNDING = 1e-12
_FAR = 1e12  # times the start. Rounding can freeze an iterate that was thrown so far
_EARLY_PART = 8  # the first values are those of at most this part of the run
_STRAYING = 2  # times the variance: the square distance of an iterate that is leaving the rest
_EXPLODED = 1e3  # times the first values, in root mean square


def judge(loop: Loop, summary: Summary, noisy: Flags) -> Finding:
    rule, history = loop.settings.rule, loop.history
    chance = standard_errors(4 * loop.x.shape[1])  # two tests of each, on two sides
    held = (history.constrained_at > (loop.step + summary.burn_in) // 2)[:, None]

    # Momentum smooths the path over more than a stride, which hides some of its moves.
    hidden = max(rule.correlation_time / stride_length(loop.step), 1)
    returns = hidden * summary.relaxations > _FEWEST_RELAXATIONS
    returns &= summary.late_square_move <= _MOST_MOVE_GROWTH * summary.early_square_move
    returns &= (summary.count >= _FEWEST_ITERATES) & (summary.first_value != 0)
    # A constraint turns x back too, so there the values themselves must show the slope.
    # Its square score is half the relaxations, or a quarter for iterates on one side of the root.
    one_sided = loop.tuner is not None and loop.step >= _SETTLED_GAIN
    returns &= ~(held & _within_reach(loop, summary)) | (
        summary.slope_score < -math.sqrt(_FEWEST_RELAXATIONS / (2 + 2 * one_sided))
    )
    # A constraint keeps the iterates to one side, and each standard error of their mean value is
    # one of bias. Only with one unknown can the line of H on x lead from there to the estimate.
    if loop.tuner is not None and loop.x.shape[1] == 1:
        pushed = abs(summary.score_at_average) > np.where(held, _BEYOND_A_BOUND, chance)
    else:
        pushed = abs(summary.mean_score) > np.where(held, 1, chance)
    pushed &= rule.seeks_root
    # A parabola that turns among the iterates pulls from one side only. A slighter one biases the
    # average, which only the interval of an automatic run allows for.
    bend = np.minimum(np.sqrt(summary.relaxations) / 2, chance if loop.tuner is None else np.inf)
    curved = rule.seeks_root & (abs(summary.curvature_score) > bend)

    def anywhere(flags: Flags) -> Flags:
        return np.asarray((noisy & flags).any(axis=1))

    statuses = first_that_applies(
        {
            Status.AT_A_BOUND: anywhere(summary.undecided | (pushed & held)),
            Status.MOVING: anywhere(pushed),
            Status.TOO_SHORT: anywhere(~returns)
            & (loop.tuner is not None and loop.step <= LocalFit.STEPS),
            Status.FLAT: anywhere(~returns),
            Status.CURVED: anywhere(curved),
        }
    )
    judged = noisy & (statuses == Status.CONVERGED)[:, None]
    slowest = _slowest_mix(loop, summary, judged)
    statuses = first_that_applies(
        {Status.TOO_MANY_UNKNOWNS: np.isnan(slowest), Status.FLAT: slowest < _FEWEST_RELAXATIONS},
        statuses,
    )
    cause = cause_of_divergence(history.previous_x - loop.x0, history.latest_value)
    spread = np.hypot(np.sqrt(summary.scaling / summary.count), _BIAS_SHARE * summary.bias)
    return Finding(
        burn_in=summary.burn_in,
        average=summary.average,
        spread=spread if summary.count > 1 else spread + np.inf,
        margin=summary.lag + np.zeros_like(spread),
        degrees=np.zeros_like(spread),
        statuses=np.where(_exploded(loop, summary), cause, statuses),
    )


def _within_reach(loop: Loop, summary: Summary) -> Flags | bool:
    """The coordinates that a constraint may have turned back."""
    if loop.settings.bounds is None:
        return True
    lower, upper = loop.settings.bounds
    room = np.minimum(summary.mean_x - lower, upper - summary.mean_x)
    return np.asarray(room < standard_errors() * np.sqrt(summary.variance))


def _slowest_mix(loop: Loop, summary: Summary, judged: Flags) -> Array:
    """Its relaxations, which are NaN where there are too many coordinates to find it."""
    path, several = loop.history.thinned_path, judged.sum(axis=1) > 1
    if path is None:
        return np.where(several, np.nan, np.inf)
    hidden = max(loop.settings.rule.correlation_time / path.spacing, 1)
    fewest = hidden * path.fewest_relaxations(summary.burn_in, judged)
    # Picking the slowest of many makes any mix look slower than it is, a flat one too. This undoes
    # that for one at the threshold, by the bias of a sample eigenvalue that is above the rest.
    typical = np.median(np.where(judged, summary.relaxations, np.inf), axis=1)
    selection = 1.7 * judged.sum(axis=1) * _FEWEST_RELAXATIONS / typical**2
    fewest *= 1 + np.fmin(selection, 0.5)
    if loop.tuner is not None and loop.tuner.group_size > 1:
        # A matrix of gains turns as it is learned, which can hide a flat mix from the path.
        memory = np.maximum(loop.tuner.memory.correlation_time().mean(axis=1), 1)
        slope = weakest_slope(loop.tuner.pool, judged) * np.sqrt(memory)
        fewest = np.where(slope < _SLOPE_OF_A_WALK, 0, fewest)
    return np.where(several, fewest, np.inf)


def vanished(loop: Loop, summary: Summary) -> Flags:
    """Without noise there is nothing to mix: the values die away, and x comes to rest."""
    x0, x = loop.x0, loop.x
    spread = np.sqrt(summary.variance)
    last_move = abs(x - loop.history.previous_x)
    at_rest = (spread <= _AT_REST * abs(x - x0)) | (summary.count * last_move <= _AT_REST * spread)
    usual_value = np.sqrt(summary.mean_square_value)
    small = summary.recent_value <= _VANISHED * summary.first_value
    dying = (summary.recent_value <= _AT_REST * usual_value) & at_rest
    # Rare events leave long spells of zeros too, but do not grow smaller.
    dying &= usual_value <= _AT_REST * summary.first_value
    if loop.settings.burn_in is None:
        dying &= summary.late_square_move <= _AT_REST * summary.early_square_move
    rounding = (
        (usual_value <= _VANISHED * summary.first_value)
        & (spread <= _ROUNDING * np.maximum(abs(x), abs(x0)))
        & (abs(x) <= _FAR * np.maximum(abs(x0), 1))
    )
    # Values that stop without fading are those of a response that saturates, or of a flat field.
    faded = (summary.last_nonzero <= _VANISHED * summary.first_value) & (summary.first_value > 0)
    if loop.tuner is not None:  # a given step size may land on the root at once, but this cannot
        faded &= summary.last_nonzero > 0
    return small & faded & (dying | rounding) & (summary.count >= _FEWEST_ITERATES)


def _exploded(loop: Loop, summary: Summary) -> Flags:
    """Still growing at the end, and by more than one wild value could explain."""
    if loop.settings.minimises and loop.tuner is None:  # the radius sets the size of these steps
        return np.zeros(len(loop.x), bool)
    history = loop.history
    last_size = abs(history.latest_value).max(axis=1)
    early_size = np.max(history.early_sizes[: 1 + loop.step // _EARLY_PART], axis=0)
    usual_size = np.sqrt(summary.mean_square_value.max(axis=1))
    growing = (usual_size > _EXPLODED * early_size) & (last_size > usual_size) & (early_size > 0)
    distance = np.square(loop.x - summary.average).sum(axis=1)
    return growing & (distance > _STRAYING * summary.variance.sum(axis=1))
