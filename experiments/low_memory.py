"""What 8-bit state, and accumulation and clipping under gradient release, cost in loss."""

import argparse
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import sem
from torch import nn

from experiments import images
from experiments.drop_in.protocol import (
    FRESH_SEEDS,
    Script,
    Trial,
    best_rate,
    groups_with_embedding,
    trials,
)
from experiments.ledger import Ledger, at_once
from stochapprox.optim import BCOS, param_groups

_INTRODUCTION = """# Less memory

Written by `python -m experiments.low_memory`; see [the method](../measured.md#memory).
Losses are in nats, and are means over three seeds on test data.

| task | optimizer | change | loss before | after | difference ± SE |
| --- | --- | --- | --: | --: | --: |
"""
_MICRO_BATCHES = 4
_WHITENED_RATE = 0.0054


@dataclass(frozen=True)
class ModeC:
    name: str = field(default="BCOS c", repr=False)

    def build(self, model: nn.Module, lr: float) -> BCOS:
        return BCOS(param_groups(model), lr)


@dataclass(frozen=True)
class Whitened:
    """As tuned on the smallest GPT."""

    name: str = field(default="BCOS 0.8 0.9 0.3 1", repr=False)

    def build(self, model: nn.Module, lr: float) -> BCOS:
        groups = param_groups(model, direction="whitened")
        for group in groups:
            if group["direction"] or group.get("factored"):  # vectors have their own β₂
                group["beta2"] = 0.9
        return BCOS(groups, lr, beta=0.8, weight_decay=0.3)


@dataclass(frozen=True)
class Changed:
    """A recipe, with one way of saving memory."""

    recipe: Any
    change: str

    @property
    def name(self) -> str:
        return f"{self.recipe.name}, {self.change}"

    def build(self, model: nn.Module, lr: float) -> Any:
        if self.change in ("torchao AdamW8bit", "pytorch-optimizer FlashAdamW"):
            return _peer(self.change, self.recipe, model, lr)
        optimizer = self.recipe.build(model, lr)
        if self.change == "8-bit state":
            for group in optimizer.param_groups:
                group["state_dtype"] = "int8"
        else:
            optimizer.release_gradients(accumulate="accumulate" in self.change, clip=True)
        return optimizer


def _peer(name: str, script: Script, model: nn.Module, lr: float) -> Any:
    if name.startswith("torchao"):
        from torchao.optim import AdamW8bit as Peer
    else:
        from pytorch_optimizer import FlashAdamW as Peer
    groups = groups_with_embedding(model, lr * script.embedding)
    return Peer(groups, lr=lr, betas=script.betas, weight_decay=script.weight_decay)


def _row(ledger: Ledger, case: tuple[Trial, str, Any, float, str]) -> str:
    trial, label, recipe, lr, change = case
    task = replace(trial.task, accumulate=_MICRO_BATCHES) if "accumulate" in change else trial.task
    runs = [(lr, seed) for seed in FRESH_SEEDS]
    before, after = at_once(
        lambda pair: np.array([score.test for score in ledger.scores(*pair, runs)]),
        [(trial.task, recipe), (task, Changed(recipe, change))],
    )
    means = f"{before.mean():.3f} | {after.mean():.3f}"
    difference = f"{np.mean(after - before):+.3f} ± {sem(after - before):.3f}"
    return f"| {trial.name} | {label} | {change} | {means} | {difference} |\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments.low_memory", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/experiments"), help="(default: %(default)s)")
    add("--workers", type=int, default=2, help="runs at a time (default: %(default)s)")
    options = parser.parse_args(arguments)
    gpt, tune = (trials(kind, images.FASHION_MNIST)[0] for kind in ("gpt", "fine-tuning"))
    drop_in, tuned_in = (replace(each.script, optimizer="DropInBCOS") for each in (gpt, tune))
    with Ledger(options.out / "low-memory.csv", options.workers) as ledger:
        ours = [
            (gpt, "DropInBCOS", drop_in, gpt.rate),
            (gpt, "BCOS", ModeC(), gpt.rate / 2),
            (gpt, "BCOS, whitened", Whitened(), _WHITENED_RATE),
        ]
        cases = [(*each, "8-bit state") for each in ours]
        cases.append((tune, "DropInBCOS", tuned_in, best_rate(tune, ledger), "8-bit state"))
        for peer in ("torchao AdamW8bit", "pytorch-optimizer FlashAdamW"):
            cases.append((gpt, "AdamW", gpt.script, gpt.rate, peer))
        cases.append((*ours[0], "release: clip"))
        cases += [(*each, "release: clip, accumulate") for each in ours]
        table = _INTRODUCTION + "".join(at_once(partial(_row, ledger), cases))
    (options.out / "low-memory.md").write_text(table, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()
