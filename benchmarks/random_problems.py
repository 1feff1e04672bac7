"""Problems drawn at random, for `solve` and `minimize`: how often a converged interval covers.

Each has its own units, offset, conditioning and lopsidedness, and a kind of noise and of bound.
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np

import stochapprox as sa
from benchmarks.battery import COLUMNS, Outcome, cells_of, outcome_of
from benchmarks.tables import header, row

# Each has mean 0, and variance 1 at the answer. The second argument is the distance from it.
NOISES = {
    "normal": lambda rng, distance: rng.standard_normal(distance.shape),
    "skewed": lambda rng, distance: rng.standard_exponential(distance.shape) - 1,
    "heavy-tailed": lambda rng, distance: rng.standard_t(4, distance.shape) / 2**0.5,
    "two-valued": lambda rng, distance: rng.choice([-0.5, 2], distance.shape, p=[0.8, 0.2]),
    "growing": lambda rng, distance: np.hypot(1, distance) * rng.standard_normal(distance.shape),
}
# The first unknown's limits, from the answer and in its own units.
BOUNDS = {
    "none": (-np.inf, np.inf),
    "huge": (-1e12, 1e12),
    "one-sided": (-3, np.inf),
    "near the answer": (-0.2, 4),
    "at the answer": (0, 4),
    "pressed": (0, np.inf),  # the function goes on falling beyond it
    "equal": (0, 0),
}
_PUSH = 0.5


@dataclass(frozen=True)
class RandomProblem:
    """In y = shape·(x − answer)/units, f is Σ(e^(a·y) − a·y − 1)/a², which is about ½|y|²."""

    answer: np.ndarray
    units: np.ndarray
    value_unit: float
    shape: np.ndarray
    lopsidedness: float  # a
    start: np.ndarray
    noise: str
    noise_size: float
    bound: str

    @staticmethod
    def drawn(seed: int, noise: str, bound: str, most_unknowns: int = 4) -> "RandomProblem":
        rng = np.random.default_rng(seed)
        size = rng.integers(1 + (bound == "equal"), most_unknowns + 1)
        units = 10 ** (rng.uniform(-6, 6) + rng.uniform(-1, 1, size))
        answer = units * rng.choice([-1, 1], size) * 10 ** rng.uniform(-1, 2, size)
        turn = np.linalg.qr(rng.standard_normal((size, size)))[0]
        shape = 10 ** rng.uniform(-0.5, 0.5, (size, 1)) * turn
        start = answer + units * rng.uniform(0.5, 2, size)
        scales = 10 ** rng.uniform(-9, 9), 10 ** rng.uniform(-1.5, -0.5)
        lopsidedness = rng.uniform(0.01, 0.6)
        return RandomProblem(
            answer, units, scales[0], shape, lopsidedness, start, noise, scales[1], bound
        )

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        limits = np.repeat([[-np.inf], [np.inf]], len(self.answer), axis=1)
        limits[:, 0] = self.answer[0] + self.units[0] * np.array(BOUNDS[self.bound])
        return limits[0], limits[1]

    def _bent(self, x):
        """a·y, cut where the exponential would overflow."""
        y = (x - self.answer) / self.units @ self.shape.T
        return np.minimum(self.lopsidedness * y, 100)

    def mean(self, x):
        bent = self._bent(x)
        bowl = (np.expm1(bent) - bent).sum(axis=-1) / self.lopsidedness**2
        push = _PUSH * (x[..., 0] - self.answer[0]) / self.units[0] * (self.bound == "pressed")
        return bowl + push

    def objective(self, x, rng):
        mean = self.mean(x)
        noise = self.noise_size * NOISES[self.noise](rng, np.sqrt(abs(mean)))
        return self.value_unit * (mean + noise)

    def oracle(self, x, rng):
        """Minus the gradient."""
        slopes = np.expm1(self._bent(x)) / self.lopsidedness
        noise = self.noise_size * NOISES[self.noise](rng, slopes)
        gradient = (slopes + noise) @ self.shape
        gradient[..., 0] += _PUSH * (self.bound == "pressed")
        return -self.value_unit * gradient / self.units


def run_on(problem: RandomProblem, method: str, budget: int, runs: int, seed: int) -> sa.Run:
    settings = {"bounds": problem.bounds, "replicates": runs, "seed": seed}
    with warnings.catch_warnings(action="ignore", category=sa.ConvergenceWarning):
        if method == "solve":
            return sa.solve(problem.oracle, problem.start, budget, **settings)
        if method == "gradient":
            settings["gradient"] = lambda x, rng: -problem.oracle(x, rng)
        return sa.minimize(problem.objective, problem.start, budget, **settings)


def outcome(problem: RandomProblem, method: str, budget: int, runs: int, seed: int) -> Outcome:
    """Its half-width is in the problem's own units."""
    run = run_on(problem, method, budget, runs, seed)
    rootless = method == "solve" and problem.bound == "pressed"
    free = slice(int(problem.bound in ("pressed", "equal") and len(problem.answer) > 1), None)
    result = outcome_of(run, None if rootless else problem.answer)
    low, high = np.array(run.confidence_interval())[:, run.converged]
    width = np.median(((high - low) / 2 / problem.units)[:, free]) if len(low) else np.nan
    return Outcome(result.runs, result.converged, result.covered, width)


def report(method: str, first_seed: int, budget: int) -> None:
    kinds = [(noise, bound) for noise in NOISES for bound in BOUNDS] * 2
    outcomes = [
        (kind, outcome(RandomProblem.drawn(seed, *kind), method, budget, 30, seed))
        for seed, kind in enumerate(kinds, first_seed)
    ]
    header("family", COLUMNS)
    for family in (*NOISES, *BOUNDS):
        label = f"{family} noise" if family in NOISES else f"bounds: {family}"
        row(label, cells_of([each for kind, each in outcomes if family in kind]))
    row("all", cells_of([each for _, each in outcomes]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["solve", "minimize", "gradient"])
    parser.add_argument("--seed", type=int, default=1000, help="the design used 0")
    parser.add_argument("--budget", type=int, default=3000)
    arguments = parser.parse_args()
    report(arguments.method, arguments.seed, arguments.budget)
