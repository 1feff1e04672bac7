"""Swap DropInBCOS into scripts that were tuned for AdamW. Finished runs are never repeated."""

import argparse
from fractions import Fraction
from pathlib import Path

import numpy as np
from scipy.stats import sem

from experiments import images
from experiments.drop_in.protocol import Comparison, compare, trials
from experiments.ledger import Ledger, at_once

_KINDS = ("gpt", "fine-tuning", "images", "recommender")
_INTRODUCTION = """# DropInBCOS at AdamW's settings

Written by `python -m experiments.drop_in`; see [the method](../measured.md#adamws-own-settings).
Scores are means over three seeds, on test data, and lower is better. Losses are in nats.

| task | betas, decay | lr | × best | score | AdamW | DropInBCOS | difference ± SE |
| --- | --- | --: | --: | --- | --: | --: | --: |
"""


def _row(each: Comparison) -> str:
    script, metric = each.trial.script, each.trial.task.metric
    differences = np.subtract(each.drop_in, each.adamw)
    digits = 2 if "%" in metric else 3
    cells = [
        each.trial.name,
        f"{script.betas}, {script.weight_decay}",
        f"{each.lr:g}",
        str(Fraction(each.multiple).limit_denominator()),
        metric,
        *(f"{np.mean(scores):.{digits}f}" for scores in (each.adamw, each.drop_in)),
        f"{differences.mean():+.{digits}f} ± {sem(differences):.{digits}f}",
    ]
    return f"| {' | '.join(cells)} |\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments.drop_in", description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=_KINDS, default=_KINDS, help="(default: all)")
    add("--out", type=Path, default=Path("runs/experiments"), help="(default: %(default)s)")
    add("--workers", type=int, default=2, help="runs at a time (default: %(default)s)")
    add("--data", type=Path, default=images.FASHION_MNIST, help="Fashion-MNIST or CIFAR-10")
    options = parser.parse_args(arguments)
    chosen = [trial for kind in options.tasks for trial in trials(kind, options.data)]
    with Ledger(options.out / "drop-in.csv", options.workers) as ledger:
        results = at_once(lambda trial: compare(trial, ledger), chosen)
    table = _INTRODUCTION + "".join(_row(each) for result in results for each in result)
    (options.out / "drop-in.md").write_text(table, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()
