"""What compressed gradients count, and keep from one step to the next."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_FORMAT_VERSION = 1


class GradientCompression:
    """What `compress_gradients` returns.

    Attributes
    ----------
    bytes_sent, bytes_uncompressed : int
        The size of this process's packed gradients since it was registered, and of the whole ones.
        Their ratio is the saving in traffic, on any number of workers.
    """

    def __init__(self, group: Any, params: dict[str, Tensor], device: torch.device) -> None:
        self.bytes_sent = 0
        self.bytes_uncompressed = 0
        self._group = group
        self._params = params  # those that have a residual
        self._step = torch.zeros((), dtype=torch.int64, device=device)  # it chooses the rotations
        self._residuals = {param: _zero_residual(param) for param in params.values()}

    def state_dict(self) -> dict[str, Any]:
        """This process's residuals, under "remainders". Each process saves and loads its own."""
        return {
            "format_version": _FORMAT_VERSION,
            "rank": self._group.rank(),
            "world_size": self._group.size(),
            "step": int(self._step),
            "remainders": {name: self._residuals[x].clone() for name, x in self._params.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the residuals that the process of the same rank saved, under any method."""
        _check_state(state_dict, self.state_dict())
        residuals = {
            param: _zero_residual(param).copy_(state_dict["remainders"][name])
            for name, param in self._params.items()
        }
        self._step = self._step.new_tensor(state_dict["step"])
        self._residuals = residuals


def _check_state(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    missing = [key for key in own if key not in saved]
    if missing:
        raise ValueError(f"this is not a state of GradientCompression: it lacks {missing}")
    version = saved["format_version"]
    if version != _FORMAT_VERSION:
        raise ValueError(f"the state has format version {version}: upgrade stochapprox")
    saver = f"rank {saved['rank']} of {saved['world_size']}"
    loader = f"rank {own['rank']} of {own['world_size']}"
    if saver != loader:
        raise ValueError(
            f"{saver} saved this state, and this is {loader}. Save one for each process, or "
            "load none, which loses only the unsent remainder"
        )
    saved_shapes = {name: tuple(value.shape) for name, value in saved["remainders"].items()}
    own_shapes = {name: tuple(value.shape) for name, value in own["remainders"].items()}
    for name in saved_shapes | own_shapes:
        there, here = saved_shapes.get(name), own_shapes.get(name)
        if there != here:
            raise ValueError(f"{name} has shape {there} in the state, and {here} here")


def _zero_residual(param: Tensor) -> Tensor:
    return param.new_zeros(param.shape, dtype=torch.float32)
