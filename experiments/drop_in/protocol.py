"""What is run. Only AdamW is tuned, on seed 0; both then run on three fresh seeds."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from experiments import images, tuning
from experiments.language import RotaryTask
from experiments.ledger import Ledger, at_once
from experiments.pretrained import FineTuningTask
from experiments.recommender import RecommenderTask
from stochapprox._demo.model import Architecture
from stochapprox._demo.trainer import LinearSchedule
from stochapprox.optim import DropInBCOS, param_groups

_TUNING_SEED = 0
FRESH_SEEDS = (1, 2, 3)
_AROUND_THE_BEST = (1 / 3, 1, 3)
_CLASSES = {"AdamW": torch.optim.AdamW, "DropInBCOS": DropInBCOS}
_WIDTHS = {"0.13M": 64, "1M": 192}
_TEXTS = {"prose": "bible", "code": "source"}
_EMBEDDING = "tokens.weight"


def groups_with_embedding(model: nn.Module, embedding_lr: float) -> list[dict[str, Any]]:
    """With the token embedding in a group of its own."""
    groups = param_groups(model)
    for group in list(groups):
        if _EMBEDDING in group["param_names"]:
            place = group["param_names"].index(_EMBEDDING)
            moved = {key: [group[key].pop(place)] for key in ("params", "param_names")}
            groups.append(group | moved | {"lr": embedding_lr})
    return [group for group in groups if group["params"]]


@dataclass(frozen=True)
class Script:
    """A training script's optimizer, but for its rate. These defaults are AdamW's."""

    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.01
    embedding: float = 1  # the token embedding's rate, as a multiple of the rest
    optimizer: str = "AdamW"

    @property
    def name(self) -> str:
        return f"{self.optimizer} {self.betas[0]} {self.betas[1]} {self.weight_decay}"

    def build(self, model: nn.Module, lr: float) -> torch.optim.Optimizer:
        groups = groups_with_embedding(model, lr * self.embedding)
        return _CLASSES[self.optimizer](
            groups, lr, self.betas, weight_decay=self.weight_decay, fused=True
        )


@dataclass(frozen=True)
class Trial:
    name: str
    task: Any
    script: Script
    rate: float  # AdamW's best if `tuned`, and otherwise where its search starts
    tuned: bool = field(default=False, kw_only=True)
    multiples: tuple[float, ...] = field(default=(1,), kw_only=True)  # of the best rate


@dataclass(frozen=True)
class Comparison:
    trial: Trial
    multiple: float
    lr: float
    adamw: list[float]  # test scores, by seed
    drop_in: list[float]


def trials(kind: str, image_folder: Path) -> list[Trial]:
    """Those that are `tuned` have the settings that `tuning.coordinate_search` found."""
    for_text, for_images = Script((0.8, 0.95), 0.1, embedding=4), Script((0.9, 0.95), 0.1)

    def gpt(size: str, text: str, script: Script, rate: float, **options: Any) -> Trial:
        architecture = Architecture(layers=2, width=_WIDTHS[size], heads=_WIDTHS[size] // 32)
        task = RotaryTask(f"{size} {text} 400", _TEXTS[text], architecture, LinearSchedule(400, 40))
        return Trial(f"GPT {size}, {text}", task, script, rate, **options)

    def picture(name: str, task: str, rate: float) -> Trial:
        made = replace(images.make_task(task, image_folder, None), bfloat16=False)
        return Trial(name, made, for_images, rate, tuned=True)

    if kind == "gpt":
        return [
            gpt("0.13M", "prose", for_text, 0.00451, tuned=True, multiples=_AROUND_THE_BEST),
            gpt("0.13M", "code", for_text, 0.00488, tuned=True, multiples=_AROUND_THE_BEST),
            gpt("0.13M", "prose", Script(), 0.004, multiples=_AROUND_THE_BEST),
            gpt("1M", "prose", for_text, 0.00158, tuned=True),
        ]
    if kind == "fine-tuning":
        return [
            Trial("DistilGPT2, in full", FineTuningTask("full", "bible"), Script(), 2e-4),
            Trial("DistilGPT2, LoRA", FineTuningTask("LoRA", "bible", lora_rank=8), Script(), 4e-3),
        ]
    if kind == "images":
        return [
            picture("ResNet-20", "resnet-cosine", 0.004),
            picture("vision transformer", "vit", 0.002),
        ]
    return [Trial("MovieLens", RecommenderTask(), Script(), 1e-3)]


def best_rate(trial: Trial, ledger: Ledger) -> float:
    """AdamW's."""
    if trial.tuned:
        return trial.rate
    losses = tuning.check_rate(
        lambda lr: ledger.score(trial.task, trial.script, lr, _TUNING_SEED).validation, trial.rate
    )
    return tuning.vertex(losses)


def compare(trial: Trial, ledger: Ledger) -> list[Comparison]:
    best = best_rate(trial, ledger)

    def at(multiple: float) -> Comparison:
        lr = tuning.rounded(best * multiple)

        def tests(optimizer: str) -> list[float]:
            script = replace(trial.script, optimizer=optimizer)
            scores = ledger.scores(trial.task, script, [(lr, seed) for seed in FRESH_SEEDS])
            return [score.test for score in scores]

        return Comparison(trial, multiple, lr, *at_once(tests, _CLASSES))

    return at_once(at, trial.multiples)
