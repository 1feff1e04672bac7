"""Clipping that needs no global norm: each gradient against its own tensor's usual norm γ.

    g ← min(1, 1.05·γ / ‖g‖)·g,    γ ← 0.98·γ + 0.02·min(‖g‖, 4γ)

The paper averages the clipped norm, and so takes 2300 steps to follow gradients that grow tenfold.
It finds the first γ while it clips globally. Here, for the first 50 gradients, γ is a plain mean,
and a gradient may be 4 times that. A gradient of zero leaves γ as it is.

References
----------
G. Wang and others (2025), "AdaGC: Improving Training Stability for Large Language Model
Pretraining", arXiv:2502.11034.
"""

from typing import Any

import torch
from torch import Tensor

from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels.spec import working_dtype

# The state tensor: the number of norms in γ, up to the memory; and γ.
USUAL_NORM = "usual_norm"
_MEMORY = 50
_LIMIT, _SPIKE = 1.05, 4.0  # as multiples of γ


def new_record(param: Tensor) -> Tensor:
    return torch.zeros(2, dtype=working_dtype(param.dtype).to_real(), device=param.device)


def fill_records(checkpoint: Any, groups: list[dict[str, Any]]) -> None:
    """torch.distributed.checkpoint loads only what a new optimizer's own checkpoint has."""
    states = checkpoint["state"]
    for saved, live in zip(checkpoint["param_groups"], groups, strict=True):
        for key, param in zip(saved["params"], live["params"], strict=True):
            if states.get(key):
                states[key] = {USUAL_NORM: new_record(param)} | states[key]


def clip(grad: Tensor, record: Tensor) -> Tensor:
    """Clip `grad` in place, and return the record after it. Nothing waits for the device."""
    count, usual = record.to(grad.device)
    values = grad.coalesce().values() if grad.is_sparse else grad
    norm = shards.whole(torch.linalg.vector_norm(values, dtype=working_dtype(grad.dtype)))
    limit = torch.where(count < _MEMORY, _SPIKE * usual, _LIMIT * usual)
    shards.local(grad).mul_(torch.where((count > 0) & (norm > limit), limit / norm, 1))
    term = torch.where(count > 0, norm.minimum(_SPIKE * usual), norm)
    counts = (norm > 0) & norm.isfinite()
    count = (count + counts).clamp_max(_MEMORY)
    return torch.stack([count, torch.where(counts, usual + (term - usual) / count, usual)])
