"""Language-modelling tasks."""

import math
import shutil
import subprocess
import sysconfig
import time
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from experiments.ledger import Score
from experiments.recipes import Recipe
from stochapprox._demo import text
from stochapprox._demo.model import GPT, Architecture, LanguageModel
from stochapprox._demo.rotary_model import RotaryGPT
from stochapprox._demo.trainer import Schedule, Trainer
from stochapprox._files import replacing
from stochapprox.optim._rules.orthogonalise import multiplies_bfloat16

_CHECKPOINT_SECONDS = 600


def _python_source() -> bytes:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "\n".join(path.read_text("utf-8") for path in files).encode("ascii", "ignore")


def bible() -> bytes:
    if not shutil.which("bible"):
        raise SystemExit("the prose is the King James Bible: install Debian's bible-kjv")
    return subprocess.check_output(["bible", "-l1000", "gen1:1-rev22:21"])


@cache
def splits(source: str) -> tuple[Tensor, Tensor, Tensor]:
    """Training, validation and test tokens."""
    readers = {
        "documentation": text.python_documentation,
        "source": _python_source,
        "bible": bible,
    }
    if source not in readers:
        tokens = torch.from_numpy(np.memmap(source, np.uint16, mode="c"))
        held = min(len(tokens) // 10, 1 << 22)
        return tokens[: -2 * held], tokens[-2 * held : -held], tokens[-held:]
    rest, test = text.hold_out(text.as_tokens(readers[source]()))
    return *text.hold_out(rest), test


@dataclass(frozen=True)
class LanguageTask:
    name: str = field(repr=False)
    source: str
    architecture: Architecture
    schedule: Schedule
    adamw_rate: float = field(default=math.nan, repr=False)
    batch_size: int = 32
    accumulate: int = 1
    grid: tuple[int, ...] = field(default=(-1, 0, 1), repr=False)
    device: str = field(default="cpu", repr=False)
    evaluation_windows: int = field(default=2048, repr=False)

    metric = "loss"

    def trainer(self, recipe: Recipe, lr: float, seed: int) -> Trainer:
        model = self._model(seed).to(self.device)
        return Trainer(
            model,
            recipe.build(model, lr),
            splits(self.source)[0],
            self.schedule,
            seed,
            self.batch_size,
            self.accumulate,
            autocast=self._autocasts(),
        )

    def run(self, recipe: Recipe, lr: float, seed: int, checkpoint: Path) -> Score:
        trainer = self.trainer(recipe, lr, seed)
        if checkpoint.exists():
            trainer.load_state_dict(torch.load(checkpoint, "cpu", weights_only=True))
        saved_at = time.monotonic()
        while trainer.steps_done < self.schedule.steps and math.isfinite(trainer.step()):
            if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                with replacing(checkpoint) as file:
                    torch.save(trainer.state_dict(), file)
                saved_at = time.monotonic()
        windows = (
            text.even_windows(tokens, self.evaluation_windows, self.architecture.context)
            for tokens in splits(self.source)[1:]
        )
        with torch.compiler.set_stance("force_eager"):  # too short to be worth compiling
            return Score(*map(trainer.evaluate, windows))

    def _model(self, seed: int) -> LanguageModel:
        return GPT(self.architecture, seed)

    def _autocasts(self) -> bool:
        return self.device.startswith("cuda")


@dataclass(frozen=True)
class RotaryTask(LanguageTask):
    """Compiled, and in bfloat16 where that is faster."""

    evaluation_windows: int = field(default=1024, repr=False)

    def _model(self, seed: int) -> LanguageModel:
        model = RotaryGPT(self.architecture, seed)
        model.compile(dynamic=False)
        return model

    def _autocasts(self) -> bool:
        return multiplies_bfloat16(torch.device(self.device))


PROSE = LanguageTask("prose", "documentation", Architecture(), Schedule(1000, 100), 0.01)
CODE = LanguageTask(
    "code",
    "source",
    Architecture(layers=3, width=48, heads=3, context=32, vocabulary=128, tied_head=True),
    Schedule(1000, 100),
    adamw_rate=0.01,
)
# The authors' setting. Its rate is fixed, so nothing is tuned.
GPT2 = LanguageTask(
    "gpt2",
    "",
    Architecture(layers=12, width=768, heads=12, context=1024, vocabulary=50257, tied_head=True),
    Schedule(100_000, 2000),
    adamw_rate=0.002,
    batch_size=512,
    accumulate=32,
    grid=(),
)


TASKS = {task.name: task for task in (PROSE, CODE, GPT2)}


def make_task(name: str, tokens: Path | None, steps: int | None) -> LanguageTask:
    task = TASKS[name]
    if task is GPT2:
        if not (tokens and tokens.is_file()):
            raise SystemExit("the gpt2 task needs --tokens FILE, a flat file of uint16 token ids")
        task = replace(task, source=str(tokens))
    if steps:
        warm_up = task.schedule.warm_up * steps // task.schedule.steps
        task = replace(task, schedule=Schedule(steps, warm_up))
    return task
