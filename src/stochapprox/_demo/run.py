"""`stochapprox train`: set up or resume a run, and take it to its end."""

import hashlib
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from stochapprox._demo import report, text
from stochapprox._demo.checkpoint import Checkpoint
from stochapprox._demo.folder import RunFolder, default_path
from stochapprox._demo.model import Architecture
from stochapprox._demo.options import InputError, Options
from stochapprox._demo.recipes import make_trainers
from stochapprox._demo.team import Team, joined
from stochapprox._demo.trainer import BATCH_SIZE, Trainer

_EVALUATIONS = 20
_EVALUATION_WINDOWS = 640
_CHECKPOINT_SECONDS = 15


def train(options: Options) -> bool:
    """Train, then report. Returns False if a signal stopped the run, which is then saved."""
    with joined(options.device) as team:
        path = options.out or team.leaders_choice(lambda: default_path(options.resume))
        with closing(RunFolder(path, team)) as folder:
            return _train(options, team, folder)


def _train(options: Options, team: Team, folder: RunFolder) -> bool:
    if team.size > BATCH_SIZE:
        raise InputError(f"{team.size} processes cannot share a batch of {BATCH_SIZE}: start fewer")
    if team.total(folder.path.is_dir()):  # a new one is made only once the input has proved good
        folder.claim()
    saved = _saved_run(options, folder)
    settings = saved.settings if saved else options.new_settings()
    files = options.files or [Path(name) for name in (saved.files if saved else [])]
    content = text.read_files(files) if files else text.python_documentation()
    digest = hashlib.sha256(content).hexdigest()
    if saved and saved.text_digest != digest:
        raise InputError(
            f"the run in {folder.path} was started on other text: give the same files, unchanged, "
            "or start anew in another --out"
        )

    training, validation = text.hold_out(text.as_tokens(content))
    trainers = make_trainers(settings, training, team)
    for name, state in saved.trainers.items() if saved else ():
        trainers[name].load_state_dict(state)
    folder.claim()
    had_finished = saved is not None and saved.steps_done == settings.steps
    if saved:
        report.check_curves(trainers, folder.path, had_finished)
    else:
        folder.check_is_free()  # again, because a folder that did not exist could not be locked

    def save() -> None:
        if team.leads:
            states = {name: trainer.state_dict() for name, trainer in trainers.items()}
            names = [str(file.resolve()) for file in files]
            Checkpoint(settings, names, digest, states).save(folder.path)

    if team.leads:
        report.print_start(files, len(content), trainers["BCOS"], settings.recipe)
    windows = text.even_windows(validation, _EVALUATION_WINDOWS, Architecture.context)
    finished = _run_steps(trainers, windows, save)
    if team.leads and finished:
        report.check_curves(trainers, folder.path, had_finished)  # for files that came meanwhile
        report.write_curves(trainers, folder.path)
        report.print_results(trainers, windows[0], folder.path)
    elif team.leads:
        done = trainers["BCOS"].steps_done
        stopped = f"Stopped and saved at step {done}, in {folder.path}."
        print(stopped, "Add --resume to continue.", file=sys.stderr)
    return finished


def _saved_run(options: Options, folder: RunFolder) -> Checkpoint | None:
    if not options.resume:
        folder.check_is_free()
        return None
    saved = Checkpoint.load(folder.path)
    options.check_resumes(saved.settings, folder.path)
    return saved


def _run_steps(trainers: dict[str, Trainer], windows: Tensor, save: Callable[[], None]) -> bool:
    """Step the trainers in turn, so that their timings share the machine's conditions."""
    first = trainers["BCOS"]
    steps = first.schedule.steps
    interval = math.ceil(steps / _EVALUATIONS)
    saved_at = time.monotonic()
    hidden = None if first.team.leads else True  # None hides the bar where there is no terminal
    with (
        _deferred_signals() as received,
        tqdm(
            total=steps, initial=first.steps_done, unit="step", leave=False, disable=hidden
        ) as bar,
    ):
        while first.steps_done < steps and not first.team.total(len(received)):
            losses = {
                name: _advance(name, each, windows, interval) for name, each in trainers.items()
            }
            bar.set_postfix({name: f"{loss:.3f}" for name, loss in losses.items()}, refresh=False)
            bar.update()
            if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                save()
                saved_at = time.monotonic()
        save()
    return first.steps_done == steps


def _advance(name: str, trainer: Trainer, windows: Tensor, interval: int) -> float:
    latest = loss = trainer.step()
    done = trainer.steps_done
    if done % interval == 0 or done == trainer.schedule.steps:
        latest = trainer.validation[done] = trainer.evaluate(windows)
    if not math.isfinite(loss + latest):
        raise InputError(f"{name} diverged at step {done}: try a lower --lr, in another --out")
    return loss


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and termination instead of acting on them, so that no step is left half done."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a hang-up is ignored and the run goes on.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
