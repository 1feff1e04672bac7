"""`minimize` on standard functions: beside SPSA at its best gains, and beside Py-BOBYQA.

An excess is the median, over runs, of the true function less its minimum.
"""

import argparse
import logging
import warnings
from collections import defaultdict

import numpy as np
import scipy.optimize

import stochapprox as sa
from benchmarks.battery import COLUMNS, Outcome, cells_of, outcome_of
from benchmarks.objectives import BOUNDED, KINKED, RIPPLED, Objective, problems, rosenbrock
from benchmarks.tables import header, row

RUNS = 15
_GAINS = np.geomspace(1e-6, 100, 17)
_RADII = np.array([0.03, 0.1, 0.3, 1.0])


def excess(objective: Objective, points) -> float:
    return float(np.median(np.nan_to_num(objective.mean(np.array(points)), nan=np.inf)))


def ours(objective: Objective, evaluations: int) -> sa.Run:
    return sa.minimize(objective, objective.start, evaluations, replicates=RUNS, seed=0)


def _spsa(objective, evaluations, gains, radii, runs, seed) -> np.ndarray:
    """Spall's algorithm and exponents. Returns the last iterates: (settings, runs, size)."""
    rng, steps = np.random.default_rng(seed), evaluations // 2
    x = np.tile(objective.start, (len(gains), runs, 1))
    gains, radii = gains[:, None, None], radii[:, None, None]
    for k in range(steps):
        # The settings share their signs, which spares time.
        probe = radii / (k + 1) ** 0.101 * rng.choice([-1.0, 1.0], x.shape[1:])
        difference = objective(x + probe, rng) - objective(x - probe, rng)
        x -= gains / (k + 1 + steps / 10) ** 0.602 * difference[..., None] / (2 * probe)
    return x


def best_spsa(objective: Objective, evaluations: int) -> float:
    """The best pair of the grid is chosen on some runs, and scored on others."""
    gains, radii = (each.ravel() for each in np.meshgrid(_GAINS, _RADII))
    trials = _spsa(objective, evaluations, gains, radii, 3, seed=1)
    best = np.argsort([excess(objective, each) for each in trials])[:3]
    finals = _spsa(objective, evaluations, gains[best], radii[best], RUNS, seed=2)
    return min(excess(objective, each) for each in finals)


def bobyqa(objective: Objective, evaluations: int) -> float:
    """In its noisy mode."""
    import pybobyqa

    ends = []
    for seed in range(RUNS):
        np.random.seed(seed)  # noqa: NPY002 (its only source of directions)
        rng = np.random.default_rng(seed)
        ends.append(
            pybobyqa.solve(
                lambda x, rng=rng: objective(x, rng),
                objective.start.copy(),
                maxfun=evaluations,
                objfun_has_noise=True,
                do_logging=False,
            ).x
        )
    return excess(objective, ends)


def _local_minima(objective: Objective, run: sa.Run) -> np.ndarray:
    """The one below each converged answer."""
    if objective.mean not in RIPPLED:
        return np.full_like(objective.start, objective.mean is rosenbrock)
    starts = run.average[run.converged]
    return np.array([scipy.optimize.minimize(objective.mean, x).x for x in starts])


def report(held_aside: bool) -> None:
    header("function, unknowns, evaluations, noise", ["minimize", "best SPSA", *COLUMNS])
    ratios, families = [], defaultdict(list)
    for name, objective, evaluations in problems(held_aside):
        run = ours(objective, evaluations)
        excesses = excess(objective, run.average), best_spsa(objective, evaluations)
        ratios.append(excesses[0] / excesses[1])
        outcome = outcome_of(run, _local_minima(objective, run))
        families[objective.mean.__name__].append(outcome)
        row(name, [*(f"{each:.2g}" for each in excesses), *cells_of([outcome])])
    header("function", COLUMNS)
    for family, outcomes in families.items():
        row(family, cells_of(outcomes))
    row("all", cells_of([each for outcomes in families.values() for each in outcomes]))
    ahead, within = (sum(ratio <= limit for ratio in ratios) for limit in (1, 3))
    print(f"\nOf {len(ratios)}, ahead of the best SPSA on {ahead}, within 3 times on {within}.")


def report_valley() -> None:
    """Py-BOBYQA's steps take milliseconds, so it has only the smaller problems."""
    header("unknowns, evaluations, noise", ["minimize", "Py-BOBYQA"])
    for name, objective, evaluations in problems(held_aside=False):
        if objective.mean is rosenbrock and len(objective.start) <= 10 and evaluations <= 2000:
            mine = excess(objective, ours(objective, evaluations).average)
            row(name, [f"{mine:.2g}", f"{bobyqa(objective, evaluations):.2g}"])


def verdicts(name: str, runs: int) -> tuple[Outcome, float]:
    """With the largest excess of a run that converged, in the noise's standard deviations."""
    objective, evaluations, bounds, best = (BOUNDED | KINKED)[name]
    settings = {"bounds": bounds, "replicates": runs, "seed": 0}
    run = sa.minimize(objective, objective.start, evaluations, **settings)
    excesses = objective.mean(run.average[run.converged]) - objective.mean(best)
    return outcome_of(run, best), excesses.max(initial=0) / objective.noise


def report_verdicts(names) -> None:
    header("problem", [*COLUMNS, "largest excess ÷ noise"])
    for name in names:
        outcome, largest = verdicts(name, 400)
        row(name, [*cells_of([outcome]), f"{largest:.2g}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["design", "held-aside", "valley", "bounds", "kinks"])
    part = parser.parse_args().part
    warnings.simplefilter("ignore")  # many gains of the grid overflow
    logging.disable()
    if part == "valley":
        report_valley()
    elif part in ("bounds", "kinks"):
        report_verdicts(BOUNDED if part == "bounds" else KINKED)
    else:
        report(part == "held-aside")
