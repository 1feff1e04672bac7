"""MixedEffects against references and simulated truth."""

import warnings

import numpy as np

from benchmarks.studies import STUDIES, THEOPH, simulated_study
from benchmarks.tables import header, peak_allocated, print_chosen, row, timed


def references() -> None:
    columns = ["estimate, in standard errors", "standard error", "log-likelihood", "converged"]
    header("worst miss in 10 seeds", [*columns, "median seconds"])
    for name, study in STUDIES.items():
        frame = study.frame()
        fits, seconds = zip(*(timed(study.fit, seed, frame) for seed in range(10)), strict=True)
        estimate, error, likelihood = np.max([study.misses(fit) for fit in fits], axis=0)
        converged = sum(fit.converged for fit in fits)
        cells = [f"{estimate:.3f}", f"{error:.1%}", f"{likelihood:.3f}", str(converged)]
        row(name, [*cells, f"{np.median(seconds):.2f}"])


def coverage() -> None:
    covered, converged = [], 0
    for seed in range(200):
        frame, truth = simulated_study(30, seed)
        fit = THEOPH.fit(frame, "conc", "Subject", seed=seed)
        table, converged = fit.estimates(), converged + fit.converged
        covered.append((table.low <= truth) & (truth <= table.high))
    header(f"{converged} of 200 converged", truth.index)
    row("coverage, %", [f"{share:.1f}" for share in 100 * np.mean(covered, axis=0)])


def scaling() -> None:
    header("subjects × 8 rows", ["seconds", "allocated, MB", "converged"])
    for subjects in (100, 1000, 10_000):
        arguments = simulated_study(subjects, seed=0)[0], "conc", "Subject"
        fit, seconds = timed(THEOPH.fit, *arguments, seed=0)
        peak = peak_allocated(THEOPH.fit, *arguments, seed=0)
        row(f"{subjects:,}", [f"{seconds:.1f}", f"{peak / 1e6:.0f}", str(fit.converged)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_chosen(__doc__, references, coverage, scaling)
