"""A `Stepper`'s file: JSON that holds what it was given, and none of what it worked out.

Loading tells the same values at the same points again, so the format outlives changes of method.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stochapprox._arguments import Array, finite_array
from stochapprox._files import from_checked_json, replacing, to_checked_json, writable_target
from stochapprox._solver.schedules import (
    Constant,
    Listed,
    Polynomial,
    Schedule,
    WarmupCosine,
    as_schedule,
)

FORMAT = "stochapprox.Stepper"
VERSION = 1
_SCHEDULES: dict[str, Any] = {
    "constant": Constant,
    "polynomial": Polynomial,
    "warmup-cosine": WarmupCosine,
    "listed": Listed,
}


@dataclass(frozen=True, kw_only=True)
class StepperRecord:
    """All arrays but x0 are flat."""

    x0: Array
    bounds: tuple[Array, Array] | None
    schedule: Schedule | None
    points: list[Array]
    values: list[Array]
    next_point: Array


def write(record: StepperRecord, path: Path) -> None:
    steps = zip(record.points, record.values, strict=True)
    content = {
        "format": FORMAT,
        "version": VERSION,
        "x0": record.x0.tolist(),
        # JSON has no infinity, so a side without a bound is null.
        "bounds": record.bounds
        and [np.where(np.isinf(side), np.array(None), side).tolist() for side in record.bounds],
        "step_size": record.schedule and _described(record.schedule),
        "steps": [{"x": point.tolist(), "value": value.tolist()} for point, value in steps],
        "next": record.next_point.tolist(),
    }
    text = to_checked_json(content)
    if path.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder")
    from filelock import FileLock  # here, as it would add a tenth to `import stochapprox`

    target = writable_target(path)
    # Or two saves could both pass the check. Every user of a shared folder must be able to lock.
    with FileLock(target.with_name(f".{target.name}.lock"), mode=0o666):
        _refuse_to_lose(path, content["steps"])
        with replacing(path) as file:
            file.write(text + b"\n")


def _refuse_to_lose(path: Path, steps: Any) -> None:
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        saved = list(json.loads(path.read_bytes())["steps"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FileExistsError(
            f"{path} is damaged, or is not a Stepper's file, and saving would lose what it holds: "
            "move it, or save under another name"
        ) from None
    if saved != steps[: len(saved)]:
        raise FileExistsError(
            f"{path} holds measurements that this stepper lacks, and saving would lose them: load "
            "it and tell it the new values, or save under another name"
        )


def _described(schedule: Any) -> dict[str, Any]:
    kinds = {kind: name for name, kind in _SCHEDULES.items()}
    if type(schedule) not in kinds:
        raise TypeError(
            "a step_size that is a function of your own cannot be saved: give a number, a list, "
            "Polynomial or WarmupCosine"
        )
    return {"kind": kinds[type(schedule)], **asdict(schedule)}


@contextmanager
def reading(path: Path) -> Iterator[StepperRecord]:
    """Whatever is wrong with the record, here or in its use, is reported as the file's fault."""
    text = path.read_bytes()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        where = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(
            f"{path} is not a Stepper's file, or is damaged: it is not JSON{where}"
        ) from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a Stepper's file")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads {VERSION}: upgrade "
            "stochapprox"
        )
    if version != VERSION:
        raise ValueError(f"{path} is damaged: its version is {version!r}, not the number {VERSION}")
    try:
        yield _record(from_checked_json(text))
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _record(content: dict[str, Any]) -> StepperRecord:
    bounds = None
    if content["bounds"] is not None:
        lower, upper = content["bounds"]
        bounds = _side(lower, -np.inf), _side(upper, np.inf)
    return StepperRecord(
        x0=finite_array("x0", content["x0"]),
        bounds=bounds,
        schedule=content["step_size"] and _schedule(**content["step_size"]),
        points=[finite_array("a point", step["x"]) for step in content["steps"]],
        values=[finite_array("a value", step["value"]) for step in content["steps"]],
        next_point=finite_array("the next point", content["next"]),
    )


def _side(numbers: list[float | None], unbounded: float) -> Array:
    return np.array([unbounded if each is None else each for each in numbers], float)


def _schedule(kind: str, **fields: Any) -> Schedule:
    if kind == "listed":
        return as_schedule(fields["step_sizes"])
    return _SCHEDULES[kind](**fields)
