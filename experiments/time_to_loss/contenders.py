"""The four optimizers, behind one set of tunable settings."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from experiments.recipes import Combined
from stochapprox.optim import BCOS, param_groups
from stochapprox.optim._rules.orthogonalise import multiplies_bfloat16

Group = dict[str, Any]

_EMBEDDING = "tokens.weight"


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
class Contender:
    """An optimizer and all its settings but the learning rate."""

    optimizer: str
    first_rate: float = field(repr=False)  # where the search starts
    beta: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.1
    embedding: float = 1  # the token embedding's rate, as a multiple of the rest

    @property
    def name(self) -> str:
        return f"{self.optimizer} {self.beta} {self.beta2} {self.weight_decay} {self.embedding}"

    def build(self, model: nn.Module, lr: float) -> Any:
        common = {"lr": lr, "weight_decay": self.weight_decay}
        betas = self.beta, self.beta2
        if self.optimizer == "BCOS":
            groups = self._groups(model, lr, "whitened")
            for group in groups:
                if group["direction"] or group.get("factored"):  # vectors have their own β₂
                    group["beta2"] = self.beta2
            return BCOS(groups, beta=self.beta, **common)
        if self.optimizer == "AdamW":
            return torch.optim.AdamW(self._groups(model, lr), betas=betas, fused=True, **common)

        hidden, *others = self._groups(model, lr, "spectral")
        # Both scale their step to the size of AdamW's, so that one rate serves both parts.
        if self.optimizer == "Muon":
            muon = torch.optim.Muon(
                hidden["params"], momentum=self.beta, adjust_lr_fn="match_rms_adamw", **common
            )
        else:
            from pytorch_optimizer import NorMuon

            group = {"params": hidden["params"], "use_muon": True}
            muon = NorMuon(
                [group], momentum=self.beta, beta2=self.beta2, update_scale="match_rms", **common
            )
        both = Combined if multiplies_bfloat16(hidden["params"][0].device) else Float32Products
        return both([muon, torch.optim.AdamW(others, betas=betas, fused=True, **common)])

    def _groups(self, model: nn.Module, lr: float, direction: Any = None) -> list[Group]:
        return groups_with_embedding(model, lr * self.embedding, direction)


def groups_with_embedding(
    model: nn.Module, embedding_lr: float, direction: Any = None
) -> list[Group]:
    """With the token embedding in a group of its own."""
    groups = param_groups(model, direction=direction)
    for group in list(groups):
        if _EMBEDDING in group["param_names"]:
            place = group["param_names"].index(_EMBEDDING)
            moved = {key: [group[key].pop(place)] for key in ("params", "param_names")}
            groups.append(group | moved | {"lr": embedding_lr})
    return [group for group in groups if group["params"]]


# Each starts where a few trial runs suggested. The whitened recipe's embedding has a gain built in.
ADAMW = Contender("AdamW", 0.008, beta=0.8, embedding=4)
MUON = Contender("Muon", 0.016, embedding=4)
NORMUON = Contender("NorMuon", 0.016, embedding=4)
WHITENED = Contender("BCOS", 0.004)
CONTENDERS = ADAMW, MUON, NORMUON, WHITENED
