"""Compare AutoBCOS with tuned peers. Finished runs are never repeated."""

import argparse
from pathlib import Path

from experiments.ledger import Ledger, at_once
from experiments.no_tuning import report, timing
from experiments.no_tuning.contenders import AUTO
from experiments.no_tuning.protocol import OPTIMIZERS, Protocol
from experiments.no_tuning.tasks import TASKS

_NAME = "no-tuning"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments.no_tuning", description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="(default: all)")
    add("--peers", nargs="*", choices=OPTIMIZERS, default=OPTIMIZERS, help="beside AdamW")
    add("--out", type=Path, default=Path("runs/experiments"), help="(default: %(default)s)")
    add("--workers", type=int, default=2, help="runs at a time (default: %(default)s)")
    options = parser.parse_args(arguments)
    tasks = [TASKS[name] for name in options.tasks]
    names = list(dict.fromkeys([AUTO.name, *options.peers]))
    with Ledger(options.out / f"{_NAME}.csv", options.workers) as ledger:
        by_task = at_once(lambda task: Protocol(ledger, task).results(names), tasks)
    results = dict(zip(tasks, by_task, strict=True))
    timings = timing.step_times(
        results, options.out / f"{_NAME}-steps.json"
    )  # the workers are gone
    print(report.write(results, timings, options.out / _NAME))


if __name__ == "__main__":
    main()
