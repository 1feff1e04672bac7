"""Clipping after the backward pass finds no released gradient. This turns that into an error.

No hook tells of such a call. So from a step's first released gradient until its end, when the
mistake can be made, the clipping functions are wrapped. They are then put back.
"""

import inspect
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from stochapprox.optim import _private_apis

_watched: dict[int, set[int]] = {}  # for each release in mid-step, the ids of what it has released
_originals = ExitStack()


def watch(released: set[int]) -> None:
    """Refuse to clip the parameters whose ids are in this set, until `unwatch`."""
    if not _watched:
        utils = torch.nn.utils
        places = [(utils, "clip_grads_with_norm_"), (utils, "clip_grad_value_")]
        places += _private_apis.helper_of_clip_grad_norm()
        if "accelerate" in sys.modules:  # which drops parameters that have no gradient, unseen
            places.append((sys.modules["accelerate"].Accelerator, "clip_grad_norm_"))
        for owner, name in places:
            clip = getattr(owner, name)
            _originals.callback(setattr, owner, name, clip)
            setattr(owner, name, _refusing(clip))
    _watched[id(released)] = released


def unwatch(released: set[int]) -> None:
    _watched.pop(id(released), None)
    if not _watched:
        _originals.close()


def _refusing(clip: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(clip)
    def refusing(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(clip).bind(*arguments, **keywords)
        given = call.arguments["parameters"]
        params = call.arguments["parameters"] = [given] if isinstance(given, Tensor) else [*given]
        is_released = any(id(param) in ids for ids in _watched.values() for param in params)
        # Trainers that do not clip pass an infinite limit, to log the norm.
        if is_released and call.arguments.get("max_norm") != math.inf:
            raise RuntimeError(
                "this would clip nothing, because release_gradients() has already used and freed "
                "the gradients. Remove the clipping (in Hugging Face's Trainer, set "
                "max_grad_norm=0), and call release_gradients(clip=True), which clips each tensor "
                "as it arrives"
            )
        return clip(*call.args, **call.kwargs)

    return refusing
