"""BCOS as step rules: the practical modes in NumPy, and the conceptual method behind them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stochapprox._arguments import Array, function, number
from stochapprox._blocks import Block, Blocks
from stochapprox._modes import (
    MAX_FACTORED_MOMENTUM,
    MAX_FACTORED_STEP,
    MODES,
    SPIKE_ENTRIES,
    SPIKE_TOTALS,
    KernelCode,
    lists_modes,
    mode_named,
    row_axes,
)
from stochapprox._solver.oracles import BadReturnError, Layout
from stochapprox._solver.rules import Rule, correlation_time_of_average, moving_average, quotient


@dataclass
class BCOSState:
    blocks: Blocks
    momentum: Array | None = None
    second_moment: Array | None = None
    scale: Array | None = None  # γ/α of the latest step
    # For mode "adam" alone.
    steps: int = 0
    rows: int = 1  # of x as a matrix


@lists_modes
@dataclass(frozen=True, eq=False)
class BCOSRule(Rule):
    """The step of `stochapprox.optim.BCOS`, with H as minus the gradient and `step_size` as α.

    x moves by α·λ·x towards zero, and by γ along the mode's direction d. With m the previous
    momentum and m′ = β·m + (1 − β)·H, the default mode has d = m′ and
    γ = α / (√(β₂·m² + (1 − β₂)·H²) + ε).

    Its length follows the step size, not the oracle's scale. Under skewed noise it settles beside
    the root, and `weight_decay` moves its target on purpose.

    Parameters
    ----------
    mode, beta, beta2, eps
        As in the optimizer.
    weight_decay : float
        λ, decoupled. Unlike the optimizer's, it is 0 by default.
    block : {"coordinate", "row", "tensor"}, int or array
        As in the optimizer, or any partition: an array of labels with the shape of x0.

    References
    ----------
    T. Jiang and L. Xiao (2025), "Stochastic Approximation with Block Coordinate Optimal
    Stepsizes", arXiv:2507.08963.

    Examples
    --------
    >>> import stochapprox as sa
    >>> rule = sa.BCOSRule("m", block=["near", "near", "far"])
    >>> oracle = lambda x, rng: [1, 2, 30] - x + rng.normal(size=3)
    >>> sa.solve(oracle, [0, 0, 0], 5000, step_size=0.05, rule=rule, seed=0).average.round()
    array([ 1.,  2., 30.])
    """

    mode: str = "c"
    _: KW_ONLY
    beta: float = 0.9
    beta2: float | None = None
    eps: float = 1e-6
    weight_decay: float = 0.0
    block: Block = "coordinate"

    def __post_init__(self) -> None:
        mode = mode_named(self.mode)
        number("beta", self.beta, "[0, 1)")
        number("eps", self.eps, "[0, inf)")
        number("weight_decay", self.weight_decay, "[0, inf)")
        if self.beta2 is not None:
            number("beta2", self.beta2, "[0, 1)")
        mode.resolve_beta2(self.beta, self.beta2)
        if "block" in mode.refuses and not np.array_equal(self.block, "coordinate"):
            raise ValueError(mode.refusal("block"))

    def start(self, x0: Array, shape: tuple[int, ...], replicates: int | None) -> BCOSState:
        return BCOSState(Blocks(self.block, shape), rows=math.prod(shape[: row_axes(shape)]))

    def direction(self, x: Array, value: Array, state: BCOSState) -> tuple[Array, BCOSState]:
        mode = MODES[self.mode]
        beta2 = mode.resolve_beta2(self.beta, self.beta2)
        if mode.code == KernelCode.ADAM:
            return self._adam_direction(x, value, state, beta2)
        weights = mode.moment_weights(self.beta, beta2)
        mean = state.blocks.mean
        previous = value if state.momentum is None else state.momentum
        momentum = moving_average(previous, value, self.beta)

        if mode.code == KernelCode.C:
            direction = momentum
            moment = mean(weights.old * previous**2 + weights.new * value**2)
        elif mode.code == KernelCode.C_FULL:
            direction = momentum
            new_term = (1 - self.beta) * (value + self.beta * previous)
            moment = mean(new_term**2 + weights.old * previous**2)
        elif mode.code == KernelCode.M:
            direction = momentum
            moment = moving_average(state.second_moment, mean(momentum**2), weights.old)
        elif mode.code in (KernelCode.G, KernelCode.RATIO):
            direction = value
            moment = moving_average(state.second_moment, mean(value**2), weights.old)
        else:
            raise NotImplementedError(f"BCOSRule lacks the arithmetic of mode {self.mode!r}")

        if mode.code == KernelCode.RATIO:
            scale = quotient(np.sqrt(mean(momentum**2)), moment + self.eps**2)
        else:
            scale = quotient(1.0, np.sqrt(moment) + self.eps)
        decayed = scale * direction - self.weight_decay * x
        return decayed, BCOSState(state.blocks, momentum, moment, scale)

    def _adam_direction(
        self, x: Array, value: Array, state: BCOSState, beta2: float
    ) -> tuple[Array, BCOSState]:
        steps = state.steps + 1
        zeros = np.zeros_like(value)
        momentum = moving_average(state.momentum if state.steps else zeros, value, self.beta)
        previous = zeros if state.second_moment is None else state.second_moment
        moment = moving_average(previous, value**2, beta2)
        direction = momentum / (1 - self.beta**steps)
        divisor = np.sqrt(moment / (1 - beta2**steps)) + self.eps
        if state.rows > 1:
            weight = 1 - self.beta ** (steps + 1)
            direction = moving_average(momentum, value, self.beta) / weight
            longest = MAX_FACTORED_MOMENTUM * weight * divisor
            momentum = np.clip(momentum, -longest, longest)
            divisor = np.maximum(divisor, np.abs(direction) / MAX_FACTORED_STEP)
            moment = _next_factored(previous, value**2, state, beta2)
        scale = quotient(1.0, divisor)
        new = replace(state, momentum=momentum, second_moment=moment, scale=scale, steps=steps)
        return scale * direction - self.weight_decay * x, new

    @property
    def seeks_root(self) -> bool:
        return not self.weight_decay

    @property
    def correlation_time(self) -> float:
        follows_momentum = MODES[self.mode].follows_momentum
        return correlation_time_of_average(self.beta) if follows_momentum else 1.0

    def _without_momentum(self, x: Array, value: Array, direction: Array, state: Any) -> Array:
        return state.scale * value - self.weight_decay * x


def _next_factored(moment: Array, squares: Array, state: BCOSState, beta2: float) -> Array:
    """rᵢ·cⱼ / mean(c), flattened, after these squares. r and c are its row and column means."""
    old, new = (each.reshape(*each.shape[:-1], state.rows, -1) for each in (moment, squares))
    limit = _spike_limit(old / (1 - beta2 ** max(state.steps, 1)), new)
    r, c = (
        moving_average(
            old.mean(axis, keepdims=True),
            np.minimum(new.sum(axis, keepdims=True), limit) / new.shape[axis],
            beta2,
        )
        for axis in (-1, -2)
    )
    return (r * c * quotient(1.0, c.mean(axis=-1, keepdims=True))).reshape(moment.shape)


def _spike_limit(usual: Array, squares: Array) -> Array:
    """What a row's or a column's sum counts as, at most, if both a row and a column exceed it."""
    typical, peak = usual.mean(axis=(-2, -1)), np.inf
    for axis in (-1, -2):
        descending = np.sort(squares.mean(axis))[..., ::-1]
        middle = np.count_nonzero(descending, axis=-1, keepdims=True) // 2
        typical = np.maximum(typical, np.take_along_axis(descending, middle, -1)[..., 0])
        peak = np.minimum(peak, descending[..., 0] * squares.shape[axis])
    size = math.prod(squares.shape[-2:])
    limit = SPIKE_TOTALS * size * typical + SPIKE_ENTRIES * usual.max(axis=(-2, -1))
    return np.where(peak > limit, limit, np.inf)[..., None, None]


@dataclass(frozen=True, eq=False)
class ConceptualBCOSRule(Rule):
    """Conceptual BCOS, with the true moments in place of estimates: d = H / √E H², block by block.

    Parameters
    ----------
    second_moment : callable
        ``second_moment(x)`` returns E H² for each coordinate, with the shape of x.
    mean : callable, optional
        ``mean(x)`` returns E H. With it, d = H·rms(E H) / E H², which mode "ratio" estimates.
    weight_decay, block
        As in `BCOSRule`.

    References
    ----------
    T. Jiang and L. Xiao (2025), "Stochastic Approximation with Block Coordinate Optimal
    Stepsizes", arXiv:2507.08963.

    Examples
    --------
    >>> import stochapprox as sa
    >>> rule = sa.ConceptualBCOSRule(lambda x: (4 - x) ** 2 + 1)
    >>> oracle = lambda x, rng: 4 - x + rng.normal()
    >>> round(sa.solve(oracle, 0, 2000, step_size=0.1, rule=rule, seed=0).average)
    4
    """

    second_moment: Callable[[Any], ArrayLike]
    _: KW_ONLY
    mean: Callable[[Any], ArrayLike] | None = None
    weight_decay: float = 0.0
    block: Block = "coordinate"

    def __post_init__(self) -> None:
        function("second_moment", self.second_moment, "x")
        if self.mean is not None:
            function("mean", self.mean, "x")
        number("weight_decay", self.weight_decay, "[0, inf)")

    def start(
        self, x0: Array, shape: tuple[int, ...], replicates: int | None
    ) -> tuple[Blocks, Layout]:
        return Blocks(self.block, shape), Layout(shape, replicates)

    def direction(self, x: Array, value: Array, state: tuple[Blocks, Layout]) -> tuple[Array, Any]:
        blocks, layout = state
        moment = layout.from_user(self.second_moment(layout.to_user(x)), "second_moment").copy()
        if not (moment >= 0).all():
            raise BadReturnError("second_moment returned a negative number or NaN")
        if self.mean is None:
            scale = quotient(1.0, np.sqrt(blocks.mean(moment)))
        else:
            signal = layout.from_user(self.mean(layout.to_user(x)), "mean")
            scale = quotient(np.sqrt(blocks.mean(signal**2)), blocks.mean(moment))
        return scale * value - self.weight_decay * x, state

    @property
    def seeks_root(self) -> bool:
        return not self.weight_decay
