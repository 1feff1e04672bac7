"""The solver's time per step beside a bare loop, and its error beside the optimum."""

import warnings
from functools import partial

import numpy as np

import stochapprox as sa
from benchmarks.noisy_problems import PROBLEMS, Problem
from benchmarks.tables import header, interleaved, print_chosen, row


def _oracle(x, rng):
    return 1 - x + rng.standard_normal(x.shape)


def _bare(shape: tuple[int, ...], steps: int) -> np.ndarray:
    """The least that gives an averaged answer."""
    rng, x, total = np.random.default_rng(0), np.zeros(shape), np.zeros(shape)
    for step in range(1, steps + 1):
        x = x + 0.5 / step**0.6 * _oracle(x, rng)
        total += x
    return total / steps


def speed() -> None:
    header("10 unknowns", ["bare loop, µs a step", "given a step size ÷ bare", "automatic ÷ bare"])
    for replicates, steps in [(None, 20_000), (1000, 2000)]:
        solve = partial(sa.solve, _oracle, np.zeros(10), steps, replicates=replicates, seed=0)
        jobs = {
            "bare": partial(_bare, (replicates, 10) if replicates else (10,), steps),
            "given": partial(solve, step_size=sa.Polynomial(0.5)),
            "automatic": solve,
        }
        times = interleaved(jobs, 9)
        ratios = [
            f"{np.median(times[name] / times['bare']):.2f}" for name in ("given", "automatic")
        ]
        label = f"{replicates} replicates" if replicates else "one run"
        row(label, [f"{np.median(times['bare']) / steps * 1e6:.1f}", *ratios])


def _bowl(x, rng):
    return x @ x + rng.standard_normal()


def minimize_speed() -> None:
    budgets = 200, 2000, 20_000
    header("µs an evaluation, by unknowns", [f"{budget:,}" for budget in budgets])
    for size in (2, 10, 15, 30):
        jobs = {each: partial(sa.minimize, _bowl, np.ones(size), each, seed=0) for each in budgets}
        times = interleaved(jobs, 3)
        row(str(size), [f"{np.median(times[each]) / each * 1e6:.0f}" for each in budgets])


def _error_over_optimum(problem: Problem, run: sa.Run) -> float:
    """In the worst coordinate, over the replicates that did not diverge."""
    squares = np.square(run.average[~run.diverged] - problem.root).mean(axis=0)
    return np.sqrt(squares * run.steps / problem.best_variance).max()


def efficiency() -> None:
    header("problem", ["error ÷ optimum, from near", "from far", "diverged, of 400"])
    for name, plain in PROBLEMS.items():
        problem = plain.in_units(1, 1)  # a plain function, so that each step is one draw
        starts = [problem.root + distance * problem.unit for distance in (1e-3, 10)]
        runs = [sa.solve(problem.oracle, start, replicates=200, seed=0) for start in starts]
        errors = [f"{_error_over_optimum(problem, run):.2f}" for run in runs]
        row(name, [*errors, str(sum(run.diverged.sum() for run in runs))])


if __name__ == "__main__":
    warnings.simplefilter("ignore", sa.ConvergenceWarning)
    print_chosen(__doc__, speed, minimize_speed, efficiency)
