"""The translation of an AdamW checkpoint for `DropInBCOS`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM, SECOND_MOMENT
from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels.spec import working_dtype
from stochapprox.optim._rules.drop_in import DropIn
from stochapprox.optim._rules.rule import UpdateRule
from stochapprox.optim._settings import Group
from stochapprox.optim._state.tensors import State

_STATE = {"step", "exp_avg", "exp_avg_sq"}


def is_adamw(saved: Group) -> bool:
    return "betas" in saved and "format_version" not in saved


def group(saved: Group, live: Group) -> Group:
    """What AdamW has no setting for stays as it is. Like AdamW, this decouples Adam's decay."""
    once = list(dict.fromkeys(saved["params"]))  # a tied weight may be listed twice
    return live | saved | {"params": once, "decoupled_weight_decay": True}


def mismatch(saved: Mapping[str, Any], param: Tensor) -> str | None:
    """Why this is not AdamW's state for `param`, or None if it is."""
    if not saved.keys() >= _STATE:
        return f"its state is {sorted(saved)}, where AdamW's is {sorted(_STATE)}"
    for name in ("exp_avg", "exp_avg_sq"):
        if not isinstance(saved[name], Tensor):
            return f"its {name} is {saved[name]!r}"
        if saved[name].shape != param.shape:
            shapes = tuple(saved[name].shape), tuple(param.shape)
            return f"its {name} has shape {shapes[0]}, where {shapes[1]} is needed"
    return None


@torch.no_grad()
def state(saved: Mapping[str, Any], param: Tensor, rule: UpdateRule) -> State:
    """r and c are the means of v: what they would be, had this optimizer seen those gradients."""
    own = {name: value for name, value in saved.items() if name not in _STATE}  # a subclass's
    own |= {"step": int(saved["step"]), MOMENTUM: saved["exp_avg"]}
    v = saved["exp_avg_sq"]
    if not isinstance(rule, DropIn):
        return own | {SECOND_MOMENT: v}
    forms = rule.state_forms(param)
    for name in rule.MOMENTS:
        axes = [axis for axis, size in enumerate(forms[name].shape) if size == 1]
        # A mean of uneven shards is not the mean of their means.
        sums = shards.whole(v.sum(axes, keepdim=True, dtype=working_dtype(v.dtype)))
        own[name] = sums * (sums.numel() / v.numel())
    return own
