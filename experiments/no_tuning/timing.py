"""Seconds for a whole training step, with the optimizers interleaved and nothing else running."""

import json
import random
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from tqdm import tqdm

from experiments.no_tuning.protocol import RACERS, Result
from experiments.no_tuning.tasks import Task, Training

Timings = dict[str, dict[str, float]]  # by task, and then by optimizer

_WARM_UP = 3  # steps, which compile
_MIN_ROUNDS, _MIN_SECONDS = 12, 6


def step_times(results: dict[Task, dict[str, Result]], path: Path) -> Timings:
    """Those that the file at `path` lacks are measured, and added. Delete it to measure again."""
    timings: Timings = json.loads(path.read_bytes()) if path.exists() else {}
    for task, own in tqdm(results.items(), desc="timing", disable=None):
        racers = {name: result for name, result in own.items() if name in RACERS}
        if not racers.keys() <= timings.get(task.name, {}).keys():
            timings[task.name] = _measured(task, racers)
            path.write_text(json.dumps(timings, indent=2) + "\n", encoding="utf-8")
    return timings


def _measured(task: Task, racers: dict[str, Result]) -> dict[str, float]:
    """Means from a run's start, where AutoBCOS works hardest. A median would hide that work."""
    torch.set_num_threads(1)  # as in the runs
    task = replace(task, steps=max(task.steps, _WARM_UP + _MIN_ROUNDS))
    trainings = {name: Training(task, x.contender, x.lr, seed=0) for name, x in racers.items()}
    seconds: dict[str, list[float]] = {name: [] for name in trainings}
    order = list(trainings)
    shuffler = random.Random(0)
    for done in range(task.steps):
        spent = sum(sum(each[_WARM_UP:]) for each in seconds.values())
        if done >= _WARM_UP + _MIN_ROUNDS and spent >= _MIN_SECONDS:
            break
        shuffler.shuffle(order)
        for name in order:
            start = time.perf_counter()
            trainings[name].step()
            seconds[name].append(time.perf_counter() - start)
    return {name: round(fmean(each[_WARM_UP:]), 6) for name, each in seconds.items()}
