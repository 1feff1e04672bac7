"""`Stepper`: the solver's loop, one step at a time, for an oracle that cannot be a function."""

from __future__ import annotations

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, finite_array
from stochapprox._solver.constraints import nearest_allowed
from stochapprox._solver.inference.verdict import find
from stochapprox._solver.loop import Loop
from stochapprox._solver.memory_limit import check_memory
from stochapprox._solver.oracles import Layout, OracleState, unmasked
from stochapprox._solver.reading import read_bounds, read_start
from stochapprox._solver.records.running_sums import LARGEST
from stochapprox._solver.rules import Plain
from stochapprox._solver.run import ConvergenceWarning, Run
from stochapprox._solver.schedules import Listed, Schedule, as_schedule
from stochapprox._solver.settings import RunSettings
from stochapprox._solver.stored import plain, release_2, stepper_file
from stochapprox._solver.stored.stepper_file import StepperRecord


class Stepper:
    """Find a root by ask and tell, for an experiment or a cluster job.

    It takes the steps that `solve` takes. **x moves along the value that it is told**, so tell it
    target − output if the output rises with x.

    Parameters
    ----------
    x0 : float or array_like
        The first point to ask for.
    bounds : (lower, upper), optional
        As in `solve`. No point outside is asked for.
    step_size : float, callable or sequence, optional
        As in `solve`. By default it finds its own. A function of your own cannot be saved.

    Attributes
    ----------
    steps : int
        How many values it has been told.

    Examples
    --------
    >>> import numpy as np, stochapprox as sa
    >>> rng = np.random.default_rng(0)
    >>> stepper = sa.Stepper(x0=10.0, bounds=(0, 100))
    >>> for _ in range(1000):
    ...     dose = stepper.ask()
    ...     stepper.tell(60 - rng.normal(100 * dose / (20 + dose), 3))
    >>> round(stepper.result().average)
    30
    """

    def __init__(
        self,
        x0: ArrayLike,
        *,
        bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
        step_size: float | Schedule | ArrayLike | None = None,
    ) -> None:
        start = read_start(x0, automatic=step_size is None)
        layout = Layout(start.shape, None)
        check_memory(layout, automatic=step_size is None)
        settings = RunSettings(
            layout=layout,
            rule=Plain(),
            schedule=None if step_size is None else as_schedule(step_size),
            bounds=None if bounds is None else read_bounds(bounds, start, layout),
            trace_every=1,
        )
        # The seed only chooses the result's `random_iterate`.
        self._loop = Loop(_Told(), start, settings, np.random.default_rng(0))
        self._points: list[Array] = []
        self._values: list[Array] = []

    @property
    def steps(self) -> int:
        return self._loop.step

    def ask(self) -> Any:
        """The point to evaluate next, of x0's shape. It stays the same until `tell`."""
        if self._loop.failures.count:
            raise RuntimeError(Run(self._loop, find(self._loop)).message)
        return self._loop.settings.layout.to_user(self._loop.x)

    def tell(self, value: ArrayLike, *, x: ArrayLike | None = None) -> None:
        """Give the value that was measured, and take a step. If it is refused, nothing changes.

        Parameters
        ----------
        value : float or array_like
            Of x0's shape. If a measurement fails, tell nothing, and `ask` again.
        x : float or array_like, optional
            Where it was measured, if that was not exactly the point asked for. The step starts
            there. While x stays the same, as when doses are rounded, the steps add up.
        """
        settings = self._loop.settings
        asked = self.ask()
        row = self._read("value", value)
        point = self._read("x", asked if x is None else x)
        if settings.bounds is not None and (point != np.clip(point, *settings.bounds)).any():
            raise ValueError(f"x = {x!r} is outside the bounds")
        schedule = settings.schedule
        if isinstance(schedule, Listed) and self.steps == len(schedule.step_sizes):
            raise ValueError(f"step_size lists {self.steps} sizes, and they have all been used")
        if schedule is not None:
            self._loop.step_size(self.steps + 1)  # which may raise, before anything has changed

        # Error feedback: or rounding to a coarse grid would undo every step that is finer than it.
        unmoved = point == (self._points[-1] if self._points else np.nan)
        undelivered = np.where(unmoved, self._loop.x - point, 0)
        self._loop.x = point
        self._loop.oracle.evaluations += 1
        with np.errstate(all="ignore"):  # an overflow ends as a flag
            self._loop.take_step(row)
        self._loop.x = nearest_allowed(self._loop.x + undelivered, settings)
        self._points.append(point[0])
        self._values.append(row[0])

    def _read(self, name: str, numbers: ArrayLike) -> Array:
        layout = self._loop.settings.layout
        array = finite_array(name, unmasked(numbers))
        if array.shape != layout.shape and not array.size == layout.rows[1] == 1:
            raise ValueError(f"{name} has shape {array.shape}, and x0 has shape {layout.shape}")
        if (abs(array) >= LARGEST).any():
            raise ValueError(f"{name} must be smaller than {LARGEST:g}")
        return array.reshape(layout.rows)

    def result(self) -> Run:
        """The run so far, with its `trace`. Later steps do not change it.

        Warns
        -----
        ConvergenceWarning
            If it has not converged. That takes some hundreds of values, though with one unknown
            `average` is a good estimate from a few dozen.
        """
        if not self.steps:
            raise ValueError("there is no result yet: ask for a point, and tell its value")
        run = Run(copy.deepcopy(self._loop), find(self._loop))
        if not run.converged:
            warnings.warn(run.message, ConvergenceWarning, stacklevel=2)
        return run

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, and every point and value, as JSON. A crash leaves the old file.

        Saves to one file take turns, by a hidden lock file beside it.

        Raises
        ------
        FileExistsError
            If the file holds a measurement that this stepper lacks, as when another one saved it.
        """
        settings = self._loop.settings
        record = StepperRecord(
            x0=self._loop.x0.reshape(settings.layout.shape),
            bounds=settings.bounds,
            schedule=settings.schedule,
            points=self._points,
            values=self._values,
            next_point=self._loop.x[0],
        )
        stepper_file.write(record, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Stepper:
        """The stepper that was saved. It asks for the same point, so `tell` may come first."""
        with stepper_file.reading(Path(path)) as record:
            shape = record.x0.shape
            bounds = record.bounds and tuple(each.reshape(shape) for each in record.bounds)
            stepper = cls(record.x0, bounds=bounds, step_size=record.schedule)  # type: ignore[arg-type]
            for point, value in zip(record.points, record.values, strict=True):
                stepper.tell(value.reshape(shape), x=point.reshape(shape))
            stepper._loop.x = stepper._read("the next point", record.next_point.reshape(shape))
        return stepper

    def __getstate__(self) -> dict[str, Any]:
        return plain.flatten(vars(self))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "version" in stored:
            vars(self).update(plain.rebuild(stored))
        else:
            vars(self).update(stored)
            release_2.upgrade_loop(self._loop)

    def __repr__(self) -> str:
        x = self._loop.settings.layout.to_user(self._loop.visible_x())
        return f"Stepper after {self.steps:,} steps, asking for {x}"


class _Told(OracleState):
    def draw(self, x: Array, rng: Generator) -> Array:
        raise TypeError("a Stepper's result has no oracle to resume with: go on with ask and tell")
