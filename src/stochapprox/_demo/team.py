"""The processes that share one run: those that `torchrun` started, or this one alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stochapprox._demo.options import InputError

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process prints and writes."""
        return self.rank == 0

    def total(self, value: float) -> float:
        """The sum over the processes, all of which must call this."""
        if self.size == 1:
            return value
        values = torch.tensor(float(value), device=self.device)
        dist.all_reduce(values)
        return values.item()

    def leaders_choice(self, choose: Callable[[], Choice]) -> Choice:
        """What `choose` returns in the leading process. Every process must call this."""
        if self.size == 1:
            return choose()
        choices: list[Any] = [choose() if self.leads else None]
        dist.broadcast_object_list(choices)
        choice: Choice = choices[0]
        return choice


@contextmanager
def joined(device_name: str) -> Iterator[Team]:
    launched = dist.is_available() and dist.is_torchelastic_launched()
    device = _device(device_name, int(os.environ["LOCAL_RANK"]) if launched else None)
    if not launched:
        yield Team(device)
        return
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


def _device(name: str, index: int | None) -> torch.device:
    try:
        device = torch.device(name)
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, index)
        torch.zeros(1, device=device).item()
    except Exception as error:  # PyTorch's error differs with each kind of device
        raise InputError(
            f"this PyTorch cannot use the device {name!r}: try --device cpu"
        ) from error
    return device
