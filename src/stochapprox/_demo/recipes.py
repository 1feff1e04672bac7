"""From a run's settings to its models, optimizers and schedule."""

from typing import Literal

import torch
from torch import Tensor

from stochapprox._demo.model import GPT, Architecture, LanguageModel
from stochapprox._demo.options import ADAMW_RATE, ROTARY_MODELS, InputError, TrainingSettings
from stochapprox._demo.rotary_model import RotaryGPT
from stochapprox._demo.team import Team
from stochapprox._demo.trainer import LinearSchedule, Schedule, Trainer
from stochapprox.optim import BCOS, AutoBCOS, param_groups

_ROTARY_ADAMW_BETAS = (0.8, 0.95)  # from the same searches as the rates


def make_trainers(settings: TrainingSettings, tokens: Tensor, team: Team) -> dict[str, Trainer]:
    """By the optimizer's name. Each has a model of its own, with the same weights."""
    kind = LinearSchedule if settings.model in ROTARY_MODELS else Schedule
    schedule = kind(settings.steps, warm_up=settings.steps // 10)
    builders = {"BCOS": _bcos} | ({"AdamW": _adamw} if settings.baseline else {})
    trainers = {}
    for name, build in builders.items():
        model = _model(settings).to(team.device, getattr(torch, settings.dtype))
        optimizer = build(model, settings)
        trainers[name] = Trainer(model, optimizer, tokens, schedule, settings.seed, team=team)
    return trainers


def _model(settings: TrainingSettings) -> LanguageModel:
    if rotary := ROTARY_MODELS.get(settings.model):
        return RotaryGPT(Architecture(rotary.layers, rotary.width, rotary.heads), settings.seed)
    return GPT(Architecture(), settings.seed)


def _bcos(model: LanguageModel, settings: TrainingSettings) -> torch.optim.Optimizer:
    if settings.automatic:
        return AutoBCOS(
            [g | {"replicated": True} for g in param_groups(model, direction="whitened")]
        )
    direction: Literal["whitened"] | None = "whitened" if settings.whitened else None
    choices = {name: getattr(settings, name) for name in ("mode", "block", "signal_fraction")}
    try:
        groups = param_groups(model, direction=direction, spectral=settings.spectral)
        return BCOS(groups, settings.lr, replicated=settings.whitened, **choices)
    except ValueError as error:
        raise InputError(error) from None


def _adamw(model: LanguageModel, settings: TrainingSettings) -> torch.optim.Optimizer:
    rotary = ROTARY_MODELS.get(settings.model)
    lr = rotary.adamw_rate if rotary else ADAMW_RATE
    betas = _ROTARY_ADAMW_BETAS if rotary else (0.9, 0.99)
    return torch.optim.AdamW(param_groups(model), lr, betas, weight_decay=0.1, fused=True)
