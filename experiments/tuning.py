"""The searches, which are the same for every optimizer. They see validation losses alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from experiments.ledger import at_once, rank

Trial = tuple[Any, float]  # a dataclass of an optimizer's settings, and its learning rate

LADDERS = {
    "beta": (0.5, 0.7, 0.8, 0.9, 0.95, 0.98),
    "weight_decay": (0.0, 0.03, 0.1, 0.3, 1.0, 3.0),
    "beta2": (0.8, 0.9, 0.95, 0.99, 0.999),
    "embedding": (0.25, 1, 4, 16, 64),
}
SHARES = tuple(2 ** (rung / 2) for rung in range(-8, 3))
_MAX_RATES = 8  # in a check of the rate


def rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


def coordinate_search(
    loss: Callable[[Any, float], float], start: Trial, names: list[str], trials: int
) -> Trial:
    """Move one setting at a time, for as long as that helps, until `trials` are spent.

    The rate moves by factors of 2 in the first round, and by finer ones in each later round.
    """
    best = start
    seen = {best: rank(loss(*best))}
    for round_ in range(trials):
        for name in ("lr", *names):
            for way in (1, -1):
                while len(seen) < trials:
                    trial = _neighbour(best, name, way, rate_factor=2 ** (1 / (round_ + 1)))
                    if trial in seen:
                        break
                    seen[trial] = rank(loss(*trial))
                    if seen[trial] >= seen[best]:
                        break
                    best = trial
    return best


def _neighbour(trial: Trial, name: str, way: int, rate_factor: float) -> Trial:
    """At the end of a ladder, the trial itself."""
    contender, lr = trial
    if name == "lr":
        return contender, rounded(lr * rate_factor**way)
    ladder = LADDERS[name]
    rung = min(max(ladder.index(getattr(contender, name)) + way, 0), len(ladder) - 1)
    return replace(contender, **{name: ladder[rung]}), lr


def check_rate(loss: Callable[[float], float], guess: float) -> dict[float, float]:
    """Losses at rates that double, in order, from around `guess` until the best one is inside."""
    rates = [guess / 2, guess, guess * 2]
    while True:
        losses = at_once(lambda rate: rank(loss(rate)), rates)
        best = int(np.argmin(losses))
        if 0 < best < len(rates) - 1 or len(rates) == _MAX_RATES:
            return dict(zip(rates, losses, strict=True))
        rates = [rates[0] / 2, *rates] if best == 0 else [*rates, rates[-1] * 2]


def vertex(losses: dict[float, float]) -> float:
    """The rate at the bottom of a parabola in log rate, through the best and its neighbours."""
    best = min(losses, key=losses.__getitem__)
    below, at, above = (losses.get(best * factor, math.inf) for factor in (0.5, 1, 2))
    curvature = below - 2 * at + above
    if not 0 < curvature < math.inf:
        return best
    return rounded(best * 2 ** ((below - above) / (2 * curvature)))


def steps_to_reach(
    target: float, loss: Callable[[int], float], steps: int, shares: tuple[float, ...] = SHARES
) -> float:
    """The length of the run that ends at `target`, or NaN if none from 1/16 to twice `steps` does.

    `loss` trains for so many steps, with a whole schedule. Lengths are these `shares` of `steps`,
    and the two on either side of the target are interpolated in log length.
    """
    lengths = [round(steps * share) for share in shares]
    rung = sum(share <= 0.5 for share in shares) - 1
    reached = loss(lengths[rung]) <= target
    way = -1 if reached else 1
    while 0 <= rung + way < len(lengths):
        near, far = lengths[rung], lengths[rung + way]
        if (loss(far) <= target) != reached:
            fraction = (loss(near) - target) / (loss(near) - loss(far))
            return float(near * (far / near) ** fraction)
        rung += way
    return math.nan
