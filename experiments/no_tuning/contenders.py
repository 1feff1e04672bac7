"""The optimizers, behind one set of settings."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from experiments.recipes import Combined
from stochapprox.optim import BCOS, AutoBCOS, param_groups
from stochapprox.optim._rules.orthogonalise import multiplies_bfloat16


class Float32Products(Combined):
    """Both Muons always multiply in bfloat16. Where that is emulated, float32 is far faster."""

    def step(self) -> None:
        from pytorch_optimizer.optimizer.muon import base

        name = "zero_power_via_newton_schulz_5"
        with (
            mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float),  # torch.optim.Muon
            mock.patch.object(base, name, partial(getattr(base, name), dtype=torch.float32)),
        ):
            super().step()


@dataclass(frozen=True)
class Tuned:
    """AdamW, Muon or NorMuon, with all its settings but the learning rate."""

    optimizer: str
    beta: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.1
    embedding: float = 1  # the embeddings' rate, as a multiple of the rest

    scheduled = True

    @property
    def name(self) -> str:
        return f"{self.optimizer} {self.beta} {self.beta2} {self.weight_decay} {self.embedding}"

    def build(self, model: nn.Module, lr: float, steps: int) -> Any:
        common = {"lr": lr, "weight_decay": self.weight_decay}
        adamw = partial(torch.optim.AdamW, betas=(self.beta, self.beta2), fused=True, **common)
        has_muon = self.optimizer != "AdamW"
        hidden, tables, other_matrices, vectors = _by_role(model, has_muon)
        groups = [
            {"params": tables, "lr": lr * self.embedding},
            {"params": other_matrices},
            {"params": vectors, "weight_decay": 0.0},
        ]
        if not has_muon:
            return adamw(groups)
        # Both scale their step to the size of AdamW's, so that one rate serves both parts.
        if self.optimizer == "Muon":
            muon = _FlatMuon(hidden, momentum=self.beta, adjust_lr_fn="match_rms_adamw", **common)
        else:
            from pytorch_optimizer import NorMuon

            group = {"params": hidden, "use_muon": True}
            muon = NorMuon(
                [group], momentum=self.beta, beta2=self.beta2, update_scale="match_rms", **common
            )
        both = Combined if multiplies_bfloat16(hidden[0].device) else Float32Products
        return both([muon, adamw(groups)])


class _FlatMuon(torch.optim.Muon):
    """PyTorch's takes only matrices, so it is shown each filter as one, as Muon's authors do."""

    def __init__(self, params: list[nn.Parameter], **settings: Any) -> None:
        self._flat = {param: param.detach().flatten(1) for param in params}
        super().__init__(self._flat.values(), **settings)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for param, flat in self._flat.items():
            param.grad = flat.grad = None

    def step(self, closure: None = None) -> None:
        for param, flat in self._flat.items():
            flat.grad = param.grad.flatten(1)
        super().step()


def _by_role(model: nn.Module, has_muon: bool) -> list[list[nn.Parameter]]:
    """Trainable parameters: Muon's matrices, which are ours too, embeddings, and the others."""
    groups = param_groups(model, direction="whitened")
    ours = {param for group in groups if group["direction"] for param in group["params"]}
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    roles: list[list[nn.Parameter]] = [[], [], [], []]
    for param in model.parameters():
        if param.requires_grad:
            fits = [has_muon and param in ours, param in tables, param.ndim > 1, True]
            roles[fits.index(True)].append(param)
    return roles


@dataclass(frozen=True)
class Untuned:
    """An optimizer as it comes. Its `lr` is 1, or for Schedule-Free its own default."""

    name: str
    scheduled: bool = True
    cools_down: bool = field(default=False, repr=False)

    def build(self, model: nn.Module, lr: float, steps: int) -> Any:
        trainable = [param for param in model.parameters() if param.requires_grad]
        if self.name == "Prodigy":
            from prodigyopt import Prodigy

            return Prodigy(trainable, lr)
        if self.name == "Schedule-Free":
            from schedulefree import AdamWScheduleFree

            optimizer = AdamWScheduleFree(trainable, warmup_steps=steps // 10)
            optimizer.train()
            return optimizer
        return AutoBCOS(model, lr)


@dataclass(frozen=True)
class FixedRate:
    """The whitened recipe, with AutoBCOS's betas and a rate that is searched for."""

    name: str = "whitened"

    scheduled = True

    def build(self, model: nn.Module, lr: float, steps: int) -> Any:
        return BCOS(param_groups(model, direction="whitened"), lr, beta=0.85)


AUTO, FIXED = Untuned("AutoBCOS"), FixedRate()
UNTUNED = {
    each.name: each
    for each in (
        AUTO,
        Untuned("AutoBCOS, no schedule", scheduled=False),
        Untuned("AutoBCOS, cool-down", scheduled=False, cools_down=True),
        Untuned("Prodigy"),
        Untuned("Schedule-Free", scheduled=False),
    )
}
