"""The optimizers that the experiments compare."""

from dataclasses import dataclass, field

import torch
from torch import nn

from stochapprox.optim import BCOS, param_groups

WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class Recipe:
    """An optimizer and all its settings but the learning rate."""

    name: str = field(repr=False)
    family: str
    settings: dict = field(default_factory=dict)
    # Where the search starts, as a multiple of the task's guess for AdamW.
    relative_rate: float = field(default=1.0, repr=False)
    tuned_as: "Recipe | None" = field(default=None, repr=False)  # take this one's best rate

    def build(self, model: nn.Module, lr: float):
        settings = {"lr": lr, "weight_decay": WEIGHT_DECAY} | self.settings
        model.to(settings.pop("weights", torch.float32))
        groups = param_groups(model, spectral=self.family in ("spectral", "muon"))
        if self.family == "muon":
            return _muon_with_adamw(groups, **settings)
        if self.family == "adamw":
            settings = {"decoupled_weight_decay": True, "fused": True} | settings
            return torch.optim.Adam(groups, **settings)
        return BCOS(groups, **settings)


def _muon_with_adamw(groups: list[dict], **settings) -> "Combined":
    """PyTorch's Muon on the hidden matrices and AdamW elsewhere, scaled to share one rate."""
    hidden, *others = groups
    muon = torch.optim.Muon(hidden["params"], adjust_lr_fn="match_rms_adamw", **settings)
    return Combined([muon, torch.optim.AdamW(others, betas=(0.9, 0.99), fused=True, **settings)])


@dataclass
class Combined:
    """Several optimizers as one."""

    parts: list[torch.optim.Optimizer]

    @property
    def param_groups(self) -> list[dict]:
        return [group for part in self.parts for group in part.param_groups]

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def state_dict(self) -> list[dict]:
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, saved: list[dict]) -> None:
        for part, state in zip(self.parts, saved, strict=True):
            part.load_state_dict(state)


def adamw(beta1: float, beta2: float) -> Recipe:
    return Recipe(f"AdamW ({beta1}, {beta2})", "adamw", {"betas": (beta1, beta2)})


ADAMW = adamw(0.9, 0.99)
BCOS_C = Recipe("BCOS c", "bcos", relative_rate=0.25)
SIGNAL = Recipe("BCOS c, signal fraction", "bcos", {"signal_fraction": True}, 1.6)
SPECTRAL = Recipe("BCOS spectral", "spectral", relative_rate=0.63)
MUON = Recipe("Muon", "muon", relative_rate=2.5)
