"""How a run calls its oracle. Inside the solver, every iterate has shape (replicates, size)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, function, real_array
from stochapprox._solver.records.summary import Summary

_FLOAT = np.dtype(np.float64)


class Configuration:
    """Configuration, which a resumed run shares with the original, data and functions included."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


class BadReturnError(ValueError):
    """A user's function returned something unusable. The loop adds the step to the message."""


def unmasked(value: Any) -> Any:
    """NaN where it is masked. NumPy alone would read whatever lies under the mask."""
    return np.where(value.mask, np.nan, value.data) if np.ma.is_masked(value) else value


class Layout(Configuration):
    """Translates between the solver's rows and the shape that the user knows."""

    def __init__(self, point: tuple[int, ...], replicates: int | None) -> None:
        self.point = point  # the shape of x0
        self.leading = () if replicates is None else (replicates,)
        self.shape = self.leading + point  # of x, as the user's functions get it
        self.rows = replicates or 1, math.prod(point)  # of x, inside the solver

    @property
    def replicates(self) -> int | None:
        return self.leading[0] if self.leading else None

    def to_user(self, rows: Array) -> Any:
        """A copy, so that nothing the user does to it can reach the run."""
        return rows.reshape(self.shape).copy() if self.shape else rows[0, 0]

    def from_user(self, value: Any, source: str) -> Array:
        """May share memory with `value`, which its source may reuse: copy it to keep it."""
        if type(value) is not np.ndarray or value.dtype is not _FLOAT:
            try:
                value = real_array("it", unmasked(value))
            except TypeError:
                raise BadReturnError(f"{source} returned {value!r:.80}, not real numbers") from None
        if value.shape != self.shape and not self._is_one_number_each(value.shape):
            hint = f"; the first axis is the {self.rows[0]} replicates" if self.leading else ""
            raise BadReturnError(
                f"{source} returned shape {value.shape}, where x has shape {self.shape}{hint}"
            )
        rows: Array = value.reshape(self.rows)
        return rows

    def each_coordinate(self, name: str, value: ArrayLike) -> Array:
        """An argument that broadcasts to x0, flattened as a row is."""
        array = real_array(name, value)
        if np.isnan(array).any():
            raise ValueError(f"{name} has NaN")
        try:
            return np.broadcast_to(array, self.point).ravel()
        except ValueError:
            problem = f"{name} has shape {array.shape}, and x0 has shape {self.point}"
            raise ValueError(problem) from None

    def _is_one_number_each(self, shape: tuple[int, ...]) -> bool:
        return self.rows[1] == 1 and shape in (self.leading, (*self.leading, 1))


class OracleState(ABC):
    """One run's use of an oracle, with whatever it remembers between steps."""

    # For each replicate.
    evaluations = 0
    bits = 0
    skips_failures = False  # set by the loop

    def redrawn(self, value: Array) -> bool:
        """Whether no step will be taken from this value, because it is not finite."""
        if self.skips_failures:
            return not np.isfinite(value).all()
        return len(value) == 1 and math.isnan(value[0].dot(value[0]))

    @abstractmethod
    def draw(self, x: Array, rng: Generator) -> Array: ...

    def forget_draw(self) -> None:  # noqa: B027 (most states have nothing to undo)
        """The latest draw failed, and must leave no trace in later ones."""

    def latest_failure(self) -> str | None:
        """What was not finite in the latest draw, if that was not simply the value at x."""
        return None

    def adjust(self, x: Array, proposed: Array, rng: Generator) -> Array:
        """The next iterate, given the one that the step from x proposes."""
        return proposed

    def unbiased_value(self, value: Array) -> Array:
        """What convergence is judged by: the latest draw, before anything that biased it."""
        return value

    def refine(self, summary: Summary) -> Summary:
        """The run's estimate, corrected by what only the oracle knows."""
        return summary

    def diagnostics(self) -> dict[str, float]:
        return {}


class StatefulOracle(Configuration, ABC):
    """An oracle that counts its own evaluations, or remembers. Each run starts its own state."""

    def _default_step_size(self) -> Callable[[int], float] | None:
        """For an oracle with a natural scale, or a domain that tuning might leave."""
        return None

    def _under_automatic_steps(self) -> "StatefulOracle":
        """The oracle to use if the run finds its own step size."""
        return self

    @abstractmethod
    def _start(self, layout: Layout) -> OracleState: ...


Oracle = Callable[[Any, Generator], ArrayLike] | StatefulOracle


def start(oracle: Oracle, layout: Layout) -> OracleState:
    if isinstance(oracle, StatefulOracle):
        return oracle._start(layout)
    function("oracle", oracle, "(x, rng)")
    return FunctionState.of(oracle, layout)


@dataclass(frozen=True)
class _Held(Configuration):
    """Keeps a resumed run from copying a callable object, and the data that it holds."""

    function: Callable[[Any, Generator], ArrayLike]


@dataclass
class FunctionState(OracleState):
    held: _Held
    layout: Layout
    cost: int = 1  # in evaluations, of one call

    @staticmethod
    def of(
        function: Callable[[Any, Generator], ArrayLike], layout: Layout, cost: int = 1
    ) -> "FunctionState":
        return FunctionState(_Held(function), layout, cost)

    def draw(self, x: Array, rng: Generator) -> Array:
        self.evaluations += self.cost
        return self.layout.from_user(self.held.function(self.layout.to_user(x), rng), "the oracle")
