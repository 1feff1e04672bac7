"""Whether `solve` converges, and whether it is right when it says so, on the battery."""

import argparse
import re
import warnings
from dataclasses import dataclass

import numpy as np
from scipy.stats import gmean

import stochapprox as sa
from benchmarks.battery_problems import CASES, FAMILIES, HELD_ASIDE, Case
from benchmarks.tables import header, row


@dataclass(frozen=True)
class Outcome:
    runs: int
    converged: int
    covered: float  # of those, each counting for the share of its intervals that hold the root
    half_width: float  # their median, in geometric mean over the coordinates

    @property
    def coverage(self) -> float:
        return self.covered / self.converged if self.converged else np.nan


def outcome_of(run: sa.Run, root: np.ndarray | None) -> Outcome:
    """`root` may have a row for each converged run. Without one, no interval covers."""
    low, high = np.array(run.confidence_interval(0.95))[:, run.converged]
    if root is None or not len(low):
        return Outcome(run.replicates, len(low), 0, np.nan)
    covered = ((low <= root) & (root <= high)).mean(axis=1).sum()
    half_widths = np.median(high - low, axis=0) / 2
    noisy = half_widths[half_widths > 1e-9 * abs(np.atleast_2d(root)[0])]
    return Outcome(run.replicates, len(low), covered, gmean(noisy) if noisy.size else np.nan)


def outcome(case: Case, runs: int, seed: int = 0) -> Outcome:
    with warnings.catch_warnings(action="ignore", category=sa.ConvergenceWarning):
        run = sa.solve(case.make_oracle(), case.start, replicates=runs, seed=seed, **case.settings)
    return outcome_of(run, case.root)


def cells_of(outcomes: list[Outcome]) -> list[str]:
    """Every problem has the same weight, so its runs count in proportion as they converge."""
    converged = np.mean([each.converged / each.runs for each in outcomes])
    covered = np.mean([each.covered / each.runs for each in outcomes])
    widths = [each.half_width for each in outcomes if each.half_width > 0]
    return [
        f"{100 * converged:.1f}",
        f"{100 * covered / converged:.1f}" if converged else "",
        f"{gmean(widths):.3g}" if widths else "",
    ]


COLUMNS = ["converged, %", "of which covered, %", "half-width"]


def report(names: list[str], runs: int, seed: int) -> None:
    header("problem", COLUMNS)
    outcomes = {}
    for name in names:
        size = CASES[name].start.size
        outcomes[name] = outcome(CASES[name], max(runs // size, runs // 25), seed)
        row(name, cells_of([outcomes[name]]))
    header("family", COLUMNS)
    posed = {"all that are well posed": [name for name in names if CASES[name].well_posed]}
    for family, members in (FAMILIES | posed).items():
        if chosen := [outcomes[name] for name in members if name in outcomes]:
            row(family, cells_of(chosen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["design", "held-aside"])
    parser.add_argument("--runs", type=int, default=1000, help="divided by the unknowns")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--matching", default="", help="a pattern for the problems' names")
    arguments = parser.parse_args()
    held_aside = arguments.part == "held-aside"
    names = [name for name in CASES if (name in HELD_ASIDE) == held_aside]
    names = [name for name in names if re.search(arguments.matching, name)]
    report(names, arguments.runs, arguments.seed)
