"""How `minimize` calls the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, real_array
from stochapprox._solver.oracles import BadReturnError, Configuration, Layout, OracleState, unmasked

_LARGEST = 1e140  # whose squares can still be summed


@dataclass(frozen=True)
class Objective(Configuration):
    function: Callable[[Any, Generator], ArrayLike]
    layout: Layout

    def __call__(self, x: Array, rng: Generator) -> Array:
        """Its value at each row of x, with shape (replicates, 1)."""
        returned = self.function(self.layout.to_user(x), rng)
        try:
            values = real_array("it", unmasked(returned))
        except TypeError:
            raise BadReturnError(f"the objective returned {returned!r:.80}, not a number") from None
        if values.size != len(x):
            each = f" for each of the {len(x)} replicates" if self.layout.leading else ""
            raise BadReturnError(
                f"the objective returned shape {values.shape}, and must return one number{each}"
            )
        return values.reshape(-1, 1)


class ValuesState(OracleState):
    """A search that works from the objective's values."""

    failure: str | None = None
    seed: int | None = None  # which the evaluations share, under common random numbers

    def __init__(
        self, objective: Objective, bounds: tuple[Array, Array], common_numbers: bool
    ) -> None:
        self.objective = objective
        self.lower, self.upper = bounds
        self.common_numbers = common_numbers

    def new_seed(self, rng: Generator) -> None:
        if self.common_numbers:
            self.seed = int(rng.integers(2**63))

    def evaluate(self, points: Array, rng: Generator) -> Array:
        """A difference of infinite values says nothing, so they are returned as NaN."""
        self.evaluations += 1
        inside = np.minimum(np.maximum(points, self.lower), self.upper)  # against rounding
        values = self.objective(
            inside, rng if self.seed is None else np.random.default_rng(self.seed)
        )
        finite = np.isfinite(values)
        if len(values) == 1 and not finite[0, 0]:
            value = "NaN" if np.isnan(values[0, 0]) else values[0, 0]
            point = self.objective.layout.to_user(inside)
            self.failure = f"the objective returned {value} at the probe x = {point}"
        return np.where(finite, np.minimum(np.maximum(values, -_LARGEST), _LARGEST), np.nan)

    def latest_failure(self) -> str | None:
        return self.failure


@dataclass(frozen=True)
class Downhill:
    """Minus a gradient, as an oracle."""

    gradient: Callable[[Any, Generator], ArrayLike]
    layout: Layout

    def __call__(self, x: Any, rng: Generator) -> Array:
        rows = self.layout.from_user(self.gradient(x, rng), "the gradient")
        return -rows.reshape(self.layout.shape)
