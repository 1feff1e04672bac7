"""The tasks, and the one training loop that they share."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from experiments.image_models import VisionTransformer
from experiments.ledger import Score
from experiments.no_tuning import data, networks
from stochapprox._demo.trainer import LinearSchedule
from stochapprox._files import replacing

_CHECKPOINT_SECONDS = 120
_TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
_MINI_LM = "sentence-transformers/paraphrase-MiniLM-L3-v2"


@dataclass(frozen=True)
class Task:
    """The ledger knows it by its name, steps and batch size. Rename it when you change the rest."""

    name: str
    steps: int
    batch_size: int
    network: Callable[[], nn.Module] = field(repr=False)
    splits: Callable[[], list[data.Rows]] = field(repr=False)
    evaluation_rows: int = field(repr=False)
    adamw_rate: float = field(repr=False)  # where the searches start
    is_regression: bool = field(default=False, repr=False)
    trains_embeddings: bool = field(default=False, repr=False)
    kept_aside: bool = field(default=False, repr=False)
    is_long: bool = field(default=False, repr=False)  # over two minutes a run

    def loss(self, model: nn.Module, rows: data.Rows) -> Tensor:
        *inputs, target = (each.long() if each.dtype == torch.uint8 else each for each in rows)
        output = model(*inputs)
        if self.is_regression:
            return functional.mse_loss(output.view_as(target), target)
        return functional.cross_entropy(output.flatten(end_dim=-2), target.flatten())

    def run(self, contender: Any, lr: float, seed: int, checkpoint: Path) -> Score:
        training = Training(self, contender, lr, seed)
        if checkpoint.exists():
            training.load_state_dict(torch.load(checkpoint, weights_only=True))
        saved_at = time.monotonic()
        while training.steps_done < self.steps and math.isfinite(training.step()):
            if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                with replacing(checkpoint) as file:
                    torch.save(training.state_dict(), file)
                saved_at = time.monotonic()
        return training.score()


class Training:
    """The seed fixes the weights and the batches. No row recurs before all have been seen."""

    def __init__(self, task: Task, contender: Any, lr: float, seed: int) -> None:
        self.task = task
        self.rows, *self.held_out = task.splits()
        torch.manual_seed(seed)
        self.model = task.network()
        self.trainable = [param for param in self.model.parameters() if param.requires_grad]
        count = len(self.rows[0])
        epochs = math.ceil(task.steps * task.batch_size / count)
        self.batches = torch.cat([torch.randperm(count) for _ in range(epochs)]).split(
            task.batch_size
        )
        self.optimizer = contender.build(self.model, lr, task.steps)
        self.peaks = [group["lr"] for group in self.optimizer.param_groups]
        self.contender = contender
        self.steps_done = 0

    def step(self) -> float:
        factor = self._scheduled_factor()
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor
        self.optimizer.zero_grad()
        loss = self._loss_of_batch(self.steps_done)
        loss.backward()
        nn.utils.clip_grad_norm_(self.trainable, 1.0)
        self.optimizer.step()
        self.steps_done += 1
        return loss.item()

    @torch.no_grad()
    def score(self) -> Score:
        if hasattr(self.optimizer, "eval"):  # Schedule-Free's weights change, so batch norms must
            self.optimizer.eval()
            if any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules()):
                for step in range(50):
                    self._loss_of_batch(step)
        self.model.eval()
        return Score(*map(self._mean_loss, self.held_out))

    def state_dict(self) -> dict[str, Any]:
        parts = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return parts | {"steps_done": self.steps_done}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.steps_done = saved["steps_done"]

    def _scheduled_factor(self) -> float:
        steps = self.task.steps
        if self.contender.scheduled:
            return LinearSchedule(steps, warm_up=steps // 10).factor(self.steps_done)
        cools_down = getattr(self.contender, "cools_down", False)
        return min(6 * (1 - self.steps_done / steps), 1.0) if cools_down else 1.0

    def _loss_of_batch(self, step: int) -> Tensor:
        return self.task.loss(self.model, tuple(each[self.batches[step]] for each in self.rows))

    def _mean_loss(self, rows: data.Rows) -> float:
        count = min(len(rows[0]), self.task.evaluation_rows)
        spread = torch.arange(count) * len(rows[0]) // count
        total = sum(
            len(part) * self.task.loss(self.model, tuple(each[part] for each in rows)).item()
            for part in spread.split(self.task.batch_size)
        )
        return total / count


_ASIDE, _SQUARED, _TABLES = (
    {"kept_aside": True},
    {"is_regression": True},
    {"trains_embeddings": True},
)


def _language(name: str, width: int, source: str, steps: int, batch: int, **more: Any) -> Task:
    network, splits = partial(networks.transformer, width), partial(data.windows, source, 64)
    return Task(name, steps, batch, network, splits, 16 * batch, 0.3 / width, **_TABLES, **more)


_ALL = [
    _language("transformer 64", 64, "bible", 300, 16),
    Task("CNN", 400, 64, networks.convolutional, data.clothes, 4096, 0.016),
    Task(
        "MLP on a table",
        1000,
        256,
        partial(networks.perceptron, 26, 96, 96, 1),
        data.diamonds,
        5000,
        0.008,
        **_SQUARED,
    ),
    Task(
        "autoencoder",
        400,
        256,
        partial(networks.perceptron, 784, 128, 32, 128, 784),
        data.clothes_twice,
        2048,
        0.004,
        **_SQUARED,
    ),
    Task(
        "recommender",
        600,
        256,
        partial(networks.Recommender, 671, 9066, 16),
        data.ratings,
        10_000,
        0.004,
        **_TABLES,
        **_SQUARED,
    ),
    Task(
        "full fine-tune",
        100,
        32,
        partial(networks.Pretrained, _TINY_BERT),
        partial(data.verses, _TINY_BERT),
        1536,
        0.001,
        **_TABLES,
    ),
    Task(
        "LoRA",
        60,
        16,
        partial(networks.Pretrained, _MINI_LM, lora_rank=8),
        partial(data.verses, _MINI_LM),
        384,
        0.004,
    ),
    _language("transformer 128", 128, "source", 200, 16, **_ASIDE),
    Task("ViT", 300, 48, partial(VisionTransformer, 1, 28), data.clothes, 2048, 0.002, **_ASIDE),
    Task(
        "LSTM",
        400,
        16,
        partial(networks.Recurrent, 128),
        partial(data.windows, "bible", 32),
        1024,
        0.016,
        **_TABLES,
        **_ASIDE,
    ),
    Task(
        "neural field",
        500,
        512,
        partial(networks.NeuralField, 96),
        data.photograph,
        20_000,
        0.008,
        **_SQUARED,
        **_ASIDE,
    ),
    # 20 tokens for each of its 0.98M parameters.
    _language("transformer 192, long", 192, "dictionary", 4800, 64, **_ASIDE, is_long=True),
]
TASKS = {task.name: task for task in _ALL}
