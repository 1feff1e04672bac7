"""The experiments: which optimizers meet on which tasks."""

from dataclasses import dataclass, replace

import torch

from experiments.recipes import ADAMW, BCOS_C, MUON, SIGNAL, SPECTRAL, Recipe, adamw


@dataclass(frozen=True)
class Experiment:
    title: str
    tasks: tuple[str, ...]
    recipes: tuple[Recipe, ...]
    seeds: int = 3
    wide_grid: bool = False  # start from five rates, not three


def _bcos(name: str, relative_rate: float, **settings) -> Recipe:
    return Recipe(f"BCOS {name}", "bcos", settings, relative_rate)


def _coupled(recipe: Recipe, decay: float, relative_rate: float) -> Recipe:
    settings = recipe.settings | {"decoupled_weight_decay": False, "weight_decay": decay}
    name = f"{recipe.name.replace('AdamW', 'Adam')}, coupled {decay:g}"
    return replace(recipe, name=name, settings=settings, relative_rate=relative_rate)


def _stronger_decay(recipe: Recipe, relative_rate: float) -> Recipe:
    settings = recipe.settings | {"weight_decay": 0.4}
    name = f"{recipe.name}, decay 0.4"
    return replace(recipe, name=name, settings=settings, relative_rate=relative_rate)


def _in_bfloat16(recipe: Recipe, what: str, setting: str) -> Recipe:
    settings = recipe.settings | {setting: torch.bfloat16}
    name = f"{recipe.name}, bfloat16 {what}"
    return replace(recipe, name=name, settings=settings, tuned_as=recipe)


_RATIO = _bcos("ratio", 1.6, mode="ratio")

EXPERIMENTS = {
    "betas": Experiment(
        "AdamW across (β1, β2), and BCOS c across β",
        ("code",),
        (
            ADAMW,
            adamw(0.8, 0.99),
            adamw(0.9, 0.9),
            adamw(0.95, 0.999),
            _bcos("c, β = 0.8", 0.25, beta=0.8),
            BCOS_C,
            _bcos("c, β = 0.95", 0.16, beta=0.95),
            _bcos("c, β = 0.98", 0.1, beta=0.98),
        ),
    ),
    "modes": Experiment(
        "Modes and blocks",
        ("code",),
        (
            ADAMW,
            BCOS_C,
            _bcos("c-full", 0.25, mode="c-full"),
            _bcos("m", 0.25, mode="m"),
            _bcos("g", 0.4, mode="g"),
            _RATIO,
            _bcos("c, row blocks", 0.25, block="row"),
        ),
    ),
    "learning-rate": Experiment(
        "Final loss against the learning rate",
        ("prose", "code"),
        (ADAMW, BCOS_C, SIGNAL, _RATIO, SPECTRAL, MUON),
        wide_grid=True,
    ),
    "decay": Experiment(
        "Coupled against decoupled weight decay",
        ("code",),
        (ADAMW, _coupled(ADAMW, 0.1, 0.25), BCOS_C, _coupled(BCOS_C, 0.1, 0.1)),
    ),
    "images": Experiment(
        "Image classification",
        ("resnet-cosine", "resnet-step", "vit"),
        (ADAMW, BCOS_C, SPECTRAL),
    ),
    "stronger-decay": Experiment(
        "Four times the weight decay, to make up for a quarter of the learning rate",
        ("prose",),
        (
            ADAMW,
            _stronger_decay(ADAMW, 1.0),
            _stronger_decay(BCOS_C, 0.25),
            _stronger_decay(SPECTRAL, 0.4),
        ),
    ),
    "precision": Experiment(
        "bfloat16 against float32, at float32's best rate",
        ("prose", "code"),
        (
            BCOS_C,
            _in_bfloat16(BCOS_C, "weights", "weights"),
            _in_bfloat16(BCOS_C, "state", "state_dtype"),
        ),
    ),
}
