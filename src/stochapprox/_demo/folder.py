"""The folder of a run, which one run at a time may use, and only for files of its own."""

import os
import re
from pathlib import Path

from filelock import FileLock, Timeout

from stochapprox._demo import checkpoint, report
from stochapprox._demo.checkpoint import Checkpoint
from stochapprox._demo.options import InputError
from stochapprox._demo.team import Team

# Taking a lock empties its file, so the name must be one that no user has chosen.
LOCK_NAME = ".stochapprox.lock"
_FIRST_DEFAULT = Path("runs/train")
_LATER_DEFAULT = re.compile(rf"{_FIRST_DEFAULT.name}-([1-9][0-9]*)")
_RESULTS = (checkpoint.NAME, *report.CURVE_FILES)


def default_path(resume: bool) -> Path:
    """The latest of runs/train, runs/train-2, ... If that holds anything, a new run's is next."""
    names = [path.name for path in _FIRST_DEFAULT.parent.glob("*")]
    matches = filter(None, map(_LATER_DEFAULT.fullmatch, names))
    number = max((int(match[1]) for match in matches), default=1)
    latest = _numbered(number)
    # A run that has not saved yet shows by its lock.
    taken = any(latest.iterdir()) if latest.is_dir() else os.path.lexists(latest)
    return _numbered(number + 1) if taken and not resume else latest


def _numbered(number: int) -> Path:
    return _FIRST_DEFAULT if number == 1 else Path(f"{_FIRST_DEFAULT}-{number}")


def _unfinished_run(path: Path) -> Checkpoint | None:
    try:
        saved = Checkpoint.load(path)
    except (InputError, OSError):  # there is none, or the file is not a run's
        return None
    return saved if saved.steps_done < saved.settings.steps else None


class RunFolder:
    """The operating system holds the lock, so a run that is killed leaves its folder free."""

    def __init__(self, path: Path, team: Team) -> None:
        self.path = path
        self.team = team
        self._lock: FileLock | None = None

    def claim(self) -> None:
        """Create the folder and lock it. Every process of the team must call this."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise InputError(f"{self.path}: cannot be written to; choose another --out")
        taken = False
        if self.team.leads and self._lock is None:
            self._lock = FileLock(self.path / LOCK_NAME)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                taken = True
        if self.team.total(taken):
            raise InputError(
                f"{self.path}: another run is using it; wait for that one, or choose another --out"
            )

    def check_is_free(self) -> None:
        """Refuse a folder in which a new run would overwrite something."""
        if earlier := _unfinished_run(self.path):
            raise InputError(
                f"{self.path} holds a run that stopped at step {earlier.steps_done} of "
                f"{earlier.settings.steps}: add --resume, choose another --out, or remove it"
            )
        if names := [name for name in _RESULTS if os.path.lexists(self.path / name)]:
            raise InputError(
                f"{self.path} already holds {', '.join(names)}, which a new run would overwrite: "
                "choose another --out, or move what is there"
            )

    def close(self) -> None:
        if self._lock:
            self._lock.release()
