"""PyTorch's own optimizers, set up as their users do."""

import torch
from torch import nn

from stochapprox.optim import param_groups

HAS_MUON = hasattr(torch.optim, "Muon")


def adamw(model: nn.Module, lr: float, without: frozenset = frozenset()) -> torch.optim.AdamW:
    params = [param for param in model.parameters() if param not in without]
    groups = [
        {"params": [param for param in params if param.ndim > 1]},
        {"params": [param for param in params if param.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


class Muon:
    """On the hidden matrices, with its step scaled to AdamW's, which takes the rest."""

    def __init__(self, model: nn.Module, lr: float) -> None:
        groups = param_groups(model, direction="whitened")
        hidden = [param for group in groups if group["direction"] for param in group["params"]]
        muon = torch.optim.Muon(hidden, lr, adjust_lr_fn="match_rms_adamw")
        self._parts = muon, adamw(model, lr, without=frozenset(hidden))
        self.param_groups = [group for part in self._parts for group in part.param_groups]

    def step(self) -> None:
        for part in self._parts:
            part.step()
