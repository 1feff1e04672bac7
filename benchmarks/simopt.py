"""`minimize` on SimOpt's problems, beside ASTRO-DF, Nelder–Mead, CMA-ES and Py-BOBYQA.

Each solver gets the problem's own start and budget, and values alone. A run's score is the mean of
the objective at its answer. The peers' scores are kept in a file, so the benchmark can be resumed.
"""

import argparse
import copy
import csv
import logging
import warnings
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

import stochapprox as sa
from benchmarks.simulators import DESIGN, HELD_ASIDE, Simulator, simulator
from benchmarks.tables import header, row

STORE = Path(__file__).with_name("results") / "simopt.csv"
RUNS = 15
_SLOW_RUNS = 3  # Py-BOBYQA takes minutes for 10,000 evaluations
_REPLICATIONS = 500


def ours(task: Simulator, common: bool, seed: int) -> np.ndarray:
    bounds = task.lower, task.upper
    settings = {"bounds": bounds, "common_random_numbers": common, "seed": seed}
    return sa.minimize(task, task.start, task.budget, **settings).average


def _of_simopt(name: str, **factors):
    def solve(task: Simulator, common: bool, seed: int) -> np.ndarray:
        from simopt.directory import solver_directory
        from simopt.experiment.run_solver import _run_mrep

        solver = solver_directory[name](fixed_factors={"crn_across_solns": common, **factors})
        path, _ = _run_mrep(solver, copy.deepcopy(task.problem), seed)
        return np.array(path["solution"].iloc[-1], float)

    return solve


def _sizes(task: Simulator) -> np.ndarray:
    return np.where(task.start != 0, abs(task.start), 1.0)


def cma_es(task: Simulator, common: bool, seed: int) -> np.ndarray:
    """Common random numbers are shared within a generation. The answer is the final mean."""
    import cma

    # It needs two unknowns, so a lone one gets a partner that does nothing.
    size, sizes = len(task.start), _sizes(task)
    start, lower, upper = np.resize(task.start / sizes, max(size, 2)), task.lower, task.upper
    bounds = [np.resize(side / sizes, len(start)).tolist() for side in (lower, upper)]
    search = cma.CMAEvolutionStrategy(
        start, 0.3, {"bounds": bounds, "seed": seed + 1, "verbose": -9}
    )
    rng = np.random.default_rng(seed)
    for _ in range(task.budget // search.popsize):
        points, shared = search.ask(), rng.integers(2**63)
        streams = [np.random.default_rng(shared) if common else rng for _ in points]
        search.tell(
            points, [task(x[:size] * sizes, each) for x, each in zip(points, streams, strict=True)]
        )
    return search.result.xfavorite[:size] * sizes


def bobyqa(task: Simulator, common: bool, seed: int) -> np.ndarray:
    """In its noisy mode. With common random numbers it minimises a mean over ten fixed seeds."""
    import pybobyqa

    np.random.seed(seed)  # noqa: NPY002 (its only source of directions)
    rng, sizes = np.random.default_rng(seed), _sizes(task)
    seeds = rng.integers(2**63, size=10)

    def objective(x):
        streams = map(np.random.default_rng, seeds) if common else [rng]
        return np.mean([task(x * sizes, stream) for stream in streams])

    result = pybobyqa.solve(
        objective,
        task.start / sizes,
        bounds=(np.maximum(task.lower / sizes, -1e20), np.minimum(task.upper / sizes, 1e20)),
        maxfun=task.budget // (len(seeds) if common else 1),
        objfun_has_noise=not common,
        do_logging=False,
    )
    return result.x * sizes


PEERS = {
    "ASTRO-DF": _of_simopt("ASTRODF", use_gradients=False),
    "Nelder–Mead": _of_simopt("NELDMD"),
    "CMA-ES": cma_es,
    "Py-BOBYQA": bobyqa,
}


def score(solve, task: Simulator, common: bool, seed: int) -> float:
    return task.mean(solve(task, common, seed), _REPLICATIONS)


def peer_scores(name: str, peer: str, common: bool) -> list[float]:
    task, key = simulator(name), [name, peer, str(common)]
    STORE.parent.mkdir(exist_ok=True)
    STORE.touch()
    with STORE.open(encoding="utf-8", newline="") as file:
        scores = [float(line[-1]) for line in csv.reader(file) if line[:3] == key]
    slow = peer == "Py-BOBYQA" and task.budget > 1000 and not common
    for seed in range(len(scores), _SLOW_RUNS if slow else RUNS):
        scores.append(float(f"{score(PEERS[peer], task, common, seed):.7g}"))
        with STORE.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow([*key, seed, scores[-1]])
    return scores


def report(names: tuple[str, ...]) -> None:
    header("problem", ["start", "minimize", *PEERS, "share"])
    ranks = []
    for name in names:
        task = simulator(name)
        start = task.mean(task.start, _REPLICATIONS)
        for common in (False, True):
            mine = np.median([score(ours, task, common, seed) for seed in range(RUNS)])
            theirs = [np.median(peer_scores(name, peer, common)) for peer in PEERS]
            share = (start - mine) / (start - min(theirs))
            ranks.append(rankdata([mine, *theirs]))
            cells = [f"{each:.4g}" for each in (start, mine, *theirs)]
            row(name + ", common" * common, [*cells, f"{share:.2f}"])
    row("mean rank", ["", *(f"{each:.1f}" for each in np.mean(ranks, axis=0)), ""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["design", "held-aside"])
    warnings.simplefilter("ignore")
    logging.disable()
    report(HELD_ASIDE if parser.parse_args().part == "held-aside" else DESIGN)
