"""One model's training: schedule, steps, evaluation and resumable state."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from stochapprox._demo.model import LanguageModel
from stochapprox._demo.team import Team
from stochapprox._demo.text import random_windows

BATCH_SIZE = 32
_RECORDS = ("losses", "validation", "step_seconds", "optimizer_seconds", "backend")


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then cosine decay to `final` times the peak rate."""

    steps: int
    warm_up: int
    final: float = 0.01

    def factor(self, step: int) -> float:
        if step < self.warm_up:
            return (step + 1) / self.warm_up
        progress = (step - self.warm_up) / max(self.steps - self.warm_up, 1)
        return self.final + (1 - self.final) * self._decay(progress)

    def _decay(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class LinearSchedule(Schedule):
    """The decay is a straight line."""

    def _decay(self, progress: float) -> float:
        return 1 - progress


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


class Trainer:
    """Trains on batches that depend on the seed and step alone, so runs can be compared.

    The processes of a team share out each batch.
    """

    def __init__(
        self,
        model: LanguageModel,
        optimizer: torch.optim.Optimizer,
        tokens: Tensor,
        schedule: Schedule,
        seed: int,
        batch_size: int = BATCH_SIZE,
        accumulate: int = 1,
        team: Team | None = None,
        autocast: bool = False,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.tokens = tokens
        self.schedule = schedule
        self.seed = seed
        self.batch_size = batch_size
        self.accumulate = accumulate
        self.autocast = autocast  # the forward pass, to bfloat16
        self.device = model.head.weight.device
        self.team = team or Team(self.device)
        self.replica = DistributedDataParallel(model) if self.team.size > 1 else model
        for group in optimizer.param_groups:
            group["initial_lr"] = float(group["lr"])
        self.losses: list[float] = []
        self.step_seconds: list[float] = []
        self.optimizer_seconds: list[float] = []
        self.validation: dict[int, float] = {}  # by the number of steps taken
        self.backend = ""  # kept here, so that a run resumed at its end can still name it

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def step(self) -> float:
        """Take one step, and return the loss of its batch."""
        start = self._clock()
        for group in self.optimizer.param_groups:
            rate = group["initial_lr"] * self.schedule.factor(self.steps_done)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        key = (self.seed, self.steps_done)
        windows = random_windows(self.tokens, self.batch_size, self.model.context, key)
        self.optimizer.zero_grad()
        total = 0.0
        for part in windows[self.team.rank :: self.team.size].chunk(self.accumulate):
            loss = self._loss(self.replica, part) * (len(part) / len(windows))
            (loss * self.team.size).backward()  # the replicas' gradients are averaged
            total += loss.item()
        total = self.team.total(total)
        kept = [param for param in self.model.parameters() if param.grad is not None]
        torch.nn.utils.clip_grad_norm_(kept, 1.0)  # none, if the optimizer releases its gradients
        before_update = self._clock()
        self.optimizer.step()
        end = self._clock()
        self.backend = ", ".join(getattr(self.optimizer, "backends_used", ["fused"]))
        self.losses.append(total)
        self.step_seconds.append(end - start)
        self.optimizer_seconds.append(end - before_update)
        return total

    @torch.no_grad()
    def evaluate(self, windows: Tensor) -> float:
        """Mean loss in nats per token."""
        parts = windows.split(self.batch_size // self.accumulate)
        return sum(self._loss(self.model, part).item() * len(part) for part in parts) / len(windows)

    def state_dict(self) -> dict[str, Any]:
        records = {name: getattr(self, name) for name in _RECORDS}
        return records | {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        for name in _RECORDS:
            setattr(self, name, saved[name])

    def _loss(self, model: torch.nn.Module, windows: Tensor) -> Tensor:
        windows = windows.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            logits = model(windows[:, :-1])
        return cross_entropy(logits, windows[:, 1:])

    def _clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()
