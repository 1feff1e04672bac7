"""SimOpt's continuous problems with box bounds, as functions of (x, rng) to minimise."""

import os
from dataclasses import dataclass
from functools import cache

import numpy as np

DESIGN = (
    *("CNTNEWS-1", "DYNAMNEWS-1", "EXAMPLE-1", "IRONORECONT-1"),
    *("PARAMESTI-1", "SAN-1", "SSCONT-1"),
)
HELD_ASIDE = ("AMBULANCE-1", "FIXEDSAN-1", "MM1-1")
_SEED_LIMIT = 4294944443  # the smaller modulus of SimOpt's generator
os.environ.setdefault("MRG32K3A_BACKEND", "rust")


@dataclass(frozen=True)
class Simulator:
    problem: object
    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    budget: int

    def __call__(self, x, rng) -> float:
        """One replication. Each of the model's streams takes its seed from `rng`."""
        from mrg32k3a.mrg32k3a import MRG32k3a

        problem, point = self.problem, tuple(np.asarray(x, float).tolist())
        seeds = rng.integers(1, _SEED_LIMIT, (problem.model.n_rngs, 6)).tolist()
        streams = [MRG32k3a(tuple(seed)) for seed in seeds]
        problem.model.factors.update(problem.vector_to_factor_dict(point))
        problem.model.before_replicate(streams)
        problem.before_replicate(streams)
        return -problem.minmax[0] * float(problem.replicate(point).objectives[0].value())

    def mean(self, x, replications: int) -> float:
        """On seeds that all points share, and that no solver has seen."""
        x = np.clip(x, self.lower, self.upper)
        seeds = np.random.SeedSequence(2**40).spawn(replications)
        return float(np.mean([self(x, np.random.default_rng(seed)) for seed in seeds]))


@cache
def simulator(name: str) -> Simulator:
    from simopt.directory import problem_directory

    problem = problem_directory[name]()
    points = problem.factors["initial_solution"], problem.lower_bounds, problem.upper_bounds
    return Simulator(problem, *np.array(points, float), problem.factors["budget"])
