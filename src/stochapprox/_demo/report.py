"""What `stochapprox train` prints and writes."""

import csv
import io
import math
import os
import sys
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from torch import Tensor

from stochapprox import plot
from stochapprox._demo.options import InputError
from stochapprox._demo.trainer import Trainer
from stochapprox._files import replacing
from stochapprox.optim import AutoBCOS

_TABLE, _PICTURE = CURVE_FILES = "loss.csv", "loss.png"
_SAMPLE_BYTES = 300
_GUESSING_LOSS = math.log(256)


def print_start(files: list[Path], size: int, trainer: Trainer, recipe: str) -> None:
    source = files[0].name if len(files) == 1 else f"{len(files)} files"
    count = sum(param.numel() for param in trainer.model.parameters())
    resumed = f", from step {trainer.steps_done}" if trainer.steps_done else ""
    if trainer.steps_done == trainer.schedule.steps:
        _say(f"This run has already finished its {trainer.steps_done} steps.")
        return
    shared = f", on {trainer.team.size} processes" if trainer.team.size > 1 else ""
    _say(
        f"Training {count:,} parameters on {source if files else 'the Python language reference'} "
        f"({size:,} bytes) to step {trainer.schedule.steps}{resumed}{shared}, with {recipe}."
    )


def print_results(trainers: dict[str, Trainer], prompt: Tensor, folder: Path) -> None:
    columns = [_summary(trainer) for trainer in trainers.values()]
    _say("\n" + " " * 28 + "".join(f"{name:>12}" for name in trainers))
    for label in columns[0]:
        _say(f"{label:<28}" + "".join(f"{column[label]:>12}" for column in columns))
    for name, trainer in trainers.items():
        if warning := _warning(trainer):
            _say(f"\n{name} {warning}.")
    bcos = trainers["BCOS"]
    sample = bytes(bcos.model.generate(prompt, _SAMPLE_BYTES, bcos.seed).tolist())
    _say(f"\nA sample from the model that BCOS trained:\n\n{sample.decode(errors='replace')}\n")
    _say(f"loss.png, loss.csv and checkpoint.pt are in {folder}")


def check_curves(trainers: dict[str, Trainer], folder: Path, finished: bool) -> None:
    """Refuse files under the curves' names that are not this run's. It has none until it ends."""
    others = [name for name in CURVE_FILES if os.path.lexists(folder / name)]
    if finished:
        # The picture's bytes vary with Matplotlib's version, so only the table can be recognised.
        table = folder / _TABLE
        is_own = table.is_file() and table.read_bytes() == _table(trainers)
        others = [name for name in others if name == _TABLE and not is_own]
    if others:
        raise InputError(
            f"the run in {folder} did not write {' or '.join(others)}, and will overwrite nothing: "
            "move what is there, and then run with --resume"
        )


def write_curves(trainers: dict[str, Trainer], folder: Path) -> None:
    """Those that are missing."""
    for name, content in {_TABLE: _table, _PICTURE: _picture}.items():
        if not os.path.lexists(folder / name):
            with replacing(folder / name) as file:
                file.write(content(trainers))


def _table(trainers: dict[str, Trainer]) -> bytes:
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["optimizer", "step", "training_loss", "validation_loss"])
    for name, trainer in trainers.items():
        for step, loss in enumerate(trainer.losses, 1):
            writer.writerow([name, step, loss, trainer.validation.get(step)])
    return table.getvalue().encode()


def _picture(trainers: dict[str, Trainer]) -> bytes:
    figure = Figure(figsize=(7, 4), layout="constrained")
    plot.loss_curves(
        {name: trainer.losses for name, trainer in trainers.items()},
        {name: trainer.validation for name, trainer in trainers.items()},
        ax=figure.subplots(),
    ).set_ylabel("loss, nats per byte")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _summary(trainer: Trainer) -> dict[str, str]:
    values = [value for state in trainer.optimizer.state.values() for value in state.values()]
    state_bytes = sum(value.nbytes for value in values if isinstance(value, Tensor))
    peak = trainer.optimizer.param_groups[0]["initial_lr"]
    return {
        "validation loss, nats/byte": f"{trainer.validation[trainer.steps_done]:.3f}",
        "peak learning rate": "automatic"
        if isinstance(trainer.optimizer, AutoBCOS)
        else f"{peak:g}",
        "training step, ms": f"{1e3 * median(trainer.step_seconds):.1f}",
        "optimizer step, ms": f"{1e3 * median(trainer.optimizer_seconds):.2f}",
        "optimizer state, kB": f"{state_bytes / 1e3:.0f}",
        "back end": trainer.backend,
    }


def _warning(trainer: Trainer) -> str | None:
    final = trainer.validation[trainer.steps_done]
    best_step = min(trainer.validation, key=trainer.validation.__getitem__)
    best = trainer.validation[best_step]
    if final > best + 0.1 and trainer.losses[-1] < best:
        return (
            f"overfitted: its validation loss was lowest, {best:.3f}, at step {best_step}. "
            "Give it more text or fewer --steps"
        )
    if final >= _GUESSING_LOSS:
        return "did not converge: it does no better than guessing. Try a lower --lr or more --steps"
    return None


def _say(message: str) -> None:
    """Print what may hold the user's text, without letting it steer or break the terminal."""
    shown = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in message)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), flush=True)
