"""Markdown tables, printed as their rows are measured, and the measurements in them."""

import argparse
import random
import time
import tracemalloc
from collections.abc import Callable

import numpy as np


def print_chosen(description: str, *tables: Callable[[], None]) -> None:
    """Run the table that the command line names."""
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("table", choices=by_name)
    by_name[parser.parse_args().table]()


def row(label: str, cells) -> None:
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def header(label: str, columns) -> None:
    print()
    row(label, columns)
    row("---", ["--:"] * len(columns))


def timed(function: Callable, *arguments, **settings) -> tuple:
    """The call's result, and its seconds."""
    start = time.perf_counter()
    return function(*arguments, **settings), time.perf_counter() - start


def peak_allocated(function: Callable, *arguments, **settings) -> int:
    """The most bytes that the call holds at once. Tracing slows it, so time it apart."""
    tracemalloc.start()
    function(*arguments, **settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def interleaved(jobs: dict[str, Callable], rounds: int) -> dict[str, np.ndarray]:
    """Each job's seconds in each round, after one round of warming up. The order is shuffled."""
    order, shuffler, times = list(jobs), random.Random(0), {name: [] for name in jobs}
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(timed(jobs[name])[1])
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}


def paired(gaps: np.ndarray) -> str:
    """Their mean, and its standard error."""
    return f"{gaps.mean():+.3f} ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.3f}"
