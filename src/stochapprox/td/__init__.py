"""TD(0) with linear features, as oracles for `stochapprox.solve`.

The weights w make features·w approximate each state's discounted future reward. A transition
gives H = (reward + discount·next_features·w − features·w)·features, which is no gradient.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import sparse

from stochapprox._arguments import Array, finite_array, number, whole_number
from stochapprox._solver import oracles
from stochapprox._solver.finite_sums import Indices, MiniBatch
from stochapprox._solver.oracles import Layout, OracleState, StatefulOracle
from stochapprox._solver.records.summary import Summary
from stochapprox._solver.schedules import Polynomial, Schedule
from stochapprox.td._features import (
    MAX_SIDE,
    check_solution_size,
    mean_update,
    read_features,
    read_weights,
    undetermined_weights,
    unique_solution,
)
from stochapprox.td._stationary import stationary_distribution

__all__ = ["LoggedTransitions", "MarkovChain"]

_ROW_SUM_TOLERANCE = 1e-5  # accepts probabilities that were typed to six places, or held in float32
# One transition's noise grows with the error, which keeps a stable step too short for a long chain.
_AUTOMATIC_BATCH = 64
_STEADY_STEPS = 50_000  # before a step size of TD's own falls much


class MarkovChain(StatefulOracle):
    """TD(0) on independent transitions of a known chain, each from its stationary distribution.

    For the features φ and φ′ of the states before and after, the reward R and the discount λ::

        H = (R + λ·φ′ᵀw − φᵀw)·φ,    E H = b − A·w,    A = E φ(φ − λφ′)ᵀ,    b = E Rφ

    A step takes one transition, or under the automatic step size the mean over 64. States
    that the chain leaves for good are never drawn, so for episodes use `LoggedTransitions`.

    Parameters
    ----------
    transitions : array_like or sparse matrix, shape (states, states)
        Row i holds the probabilities of moving from state i. A sparse matrix is made dense, and
        may have at most 16,384 states.
    rewards : array_like, shape (states,) or (states, states)
        For leaving each state, or for each transition.
    features : array_like or sparse matrix, shape (states, size)
        The identity matrix gives one weight per state.
    discount : float
        In [0, 1).

    Attributes
    ----------
    transitions, rewards, features, discount
        As given, with a reward for each transition.
    stationary : ndarray, shape (states,)
    solution : ndarray, shape (size,)
        A⁻¹b, the weights that TD(0) converges to.

    References
    ----------
    R. S. Sutton, "Learning to Predict by the Methods of Temporal Differences", Machine Learning 3,
    9–44, 1988.

    Examples
    --------
    >>> import stochapprox as sa
    >>> chain = MarkovChain([[0.5, 0.5], [0.25, 0.75]], [1, 0], [1, 0.5], discount=0.9)
    >>> chain.solution.round(4)
    array([3.8095])
    >>> sa.solve(chain, [0], seed=0).average.round()
    array([4.])
    """

    _batch_size = 1

    def __init__(
        self, transitions: ArrayLike, rewards: ArrayLike, features: ArrayLike, discount: float
    ) -> None:
        self.discount = number("discount", discount, "[0, 1)")
        self.transitions = _read_transitions(transitions)
        self.features = read_features("features", features, len(self.transitions), "state")
        self.rewards = _read_rewards(rewards, len(self.transitions))
        self.stationary = stationary_distribution(sparse.csr_array(self.transitions))

        # The possible transitions as one list, to be sampled by inverting its distribution.
        probabilities = self.stationary[:, None] * self.transitions
        possible = probabilities > 0
        self._from, self._to = possible.nonzero()
        self._rewards = self.rewards[possible]
        self._cumulative = np.cumsum(probabilities[possible])[:-1]

    @property
    def solution(self) -> Array:
        return unique_solution(*self._projected_bellman_equation)

    @cached_property
    def _projected_bellman_equation(self) -> tuple[Array, Array]:
        """A and b."""
        check_solution_size(self.features)
        features = self.features.toarray() if sparse.issparse(self.features) else self.features
        weighted_features = features.T * self.stationary
        discounted_next = self.discount * self.transitions @ features
        mean_rewards = (self.transitions * self.rewards).sum(axis=1)
        matrix = weighted_features @ (features - discounted_next)
        return matrix, weighted_features @ mean_rewards

    def __call__(self, x: ArrayLike, rng: Generator) -> Array:
        weights = read_weights(x, self.features)
        batch_shape = (*weights.shape[:-1], self._batch_size)  # a batch for each replicate
        drawn = np.searchsorted(self._cumulative, rng.random(batch_shape))
        before, after = self._from[drawn], self._to[drawn]
        rewards = self._rewards[drawn]
        return mean_update(
            weights, rewards, self.features, before, self.features, after, self.discount
        )

    def _under_automatic_steps(self) -> Self:
        chain = copy.copy(self)
        chain._batch_size = _AUTOMATIC_BATCH
        return chain

    def _start(self, layout: Layout) -> OracleState:
        state = oracles.FunctionState.of(self.__call__, layout, self._batch_size)
        undetermined = undetermined_weights(self.features, self.stationary > 0)
        return _PartlySeen(state, undetermined) if undetermined.any() else state


class _PartlySeen(OracleState):
    """For a chain whose transient states, which are never drawn, have weights of their own."""

    def __init__(self, state: OracleState, undetermined: Array) -> None:
        self.state = state
        self.undetermined = undetermined

    def draw(self, x: Array, rng: Generator) -> Array:
        value = self.state.draw(x, rng)
        self.evaluations = self.state.evaluations
        return value

    def refine(self, summary: Summary) -> Summary:
        return replace(summary, first_value=np.where(self.undetermined, 0, summary.first_value))


class LoggedTransitions(StatefulOracle):
    """TD(0) on batches of recorded transitions, drawn at random, so their order does not matter.

    Its value is the batch's mean of (R + λ·φ′ᵀw − φᵀw)·φ, in the symbols of `MarkovChain`.
    A run's interval is about `solution`. It leaves out the log's own sampling error.

    Parameters
    ----------
    features, next_features : array_like or sparse matrix, shape (count, size)
        Of the states before and after each transition.
    rewards : array_like, shape (count,)
    discount : float
        In [0, 1]. 1 needs episodes that end.
    terminal : array_like of bool, shape (count,), optional
        Which transitions end an episode. Their next state is worth nothing.
    batch_size : int, optional
        By default 1, or under the automatic step size 64. With features of 0 and 1, a batch that
        is smaller than their number gets a slowly falling step size in place of the automatic one.

    Attributes
    ----------
    solution : ndarray, shape (size,)
        The weights that TD(0) converges to on this log, which are those of least-squares TD.

    References
    ----------
    R. S. Sutton, "Learning to Predict by the Methods of Temporal Differences", Machine Learning 3,
    9–44, 1988.

    Examples
    --------
    >>> log = LoggedTransitions([[1, 0], [0, 1]], [0, 1], [[0, 1], [0, 0]], discount=0.5)
    >>> log.solution
    array([0.5, 1. ])
    """

    _batch_is_given = True  # in a log that release 1 pickled

    def __init__(
        self,
        features: ArrayLike,
        rewards: ArrayLike,
        next_features: ArrayLike,
        discount: float,
        *,
        terminal: ArrayLike | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._rewards = finite_array("rewards", rewards)
        if self._rewards.ndim != 1 or not self._rewards.size:
            raise ValueError(f"rewards must have shape (count,), not {self._rewards.shape}")
        count = len(self._rewards)
        ends = _read_terminal(terminal, count)
        self._features = read_features("features", features, count, "transition")
        following = read_features("next_features", next_features, count, "transition")
        if following.shape != self._features.shape:
            raise ValueError(
                f"next_features has shape {following.shape}, and features {self._features.shape}"
            )
        discounts = np.where(ends, 0.0, number("discount", discount, "[0, 1]"))
        if sparse.issparse(self._features) or sparse.issparse(following):
            self._features = sparse.csr_array(self._features)
            self._following = (sparse.diags_array(discounts) @ sparse.csr_array(following)).tocsr()
        else:
            self._following = discounts[:, None] * following  # λ·φ′
        self._batch_is_given = batch_size is not None
        batch_size = whole_number("batch_size", 1 if batch_size is None else batch_size)
        self._batches = MiniBatch(self._field, count, batch_size)

    @property
    def solution(self) -> Array:
        check_solution_size(self._features)
        matrix = self._features.T @ (self._features - self._following)
        return unique_solution(matrix, self._rewards @ self._features)

    def _field(self, x: Any, rows: Indices) -> Array:
        weights = read_weights(x, self._features)
        return mean_update(
            weights, self._rewards[rows], self._features, rows, self._following, rows
        )

    def _default_step_size(self) -> Schedule | None:
        """For indicator features in batches smaller than their number.

        Most of the noise is then the error itself, which defeats the automatic step size. But a
        step that takes a state's value half way to its target is known to be stable.
        """
        count, size = self._features.shape
        batch_size = self._batches.batch_size
        if not self._batch_is_given or batch_size >= size:
            return None
        features = sparse.csr_array(self._features)
        if not features.nnz or not np.isin(features.data, (0, 1)).all():
            return None
        busiest = features.sum(axis=0).max() / count
        first = 0.5 / (features.sum(axis=1).max() * (1 / batch_size + busiest))
        return Polynomial(first * _STEADY_STEPS**0.6, offset=_STEADY_STEPS)

    def _under_automatic_steps(self) -> StatefulOracle:
        if self._batch_is_given:
            return self
        return MiniBatch(self._field, len(self._rewards), _AUTOMATIC_BATCH)

    def _start(self, layout: Layout) -> OracleState:
        return oracles.start(self._batches, layout)


def _dense(value: Any) -> Any:
    return value.toarray() if sparse.issparse(value) else value


def _read_rewards(value: ArrayLike, states: int) -> Array:
    """One for each transition, shape (states, states)."""
    rewards = finite_array("rewards", _dense(value))
    if rewards.shape not in ((states,), (states, states)):
        raise ValueError(f"rewards must have shape {(states,)} or {(states, states)}")
    return np.broadcast_to(rewards.reshape(states, -1), (states, states))


def _read_terminal(value: ArrayLike | None, count: int) -> Array:
    if value is None:
        return np.zeros(count, bool)
    terminal = finite_array("terminal", value)
    if terminal.shape != (count,) or not np.isin(terminal, (0, 1)).all():
        raise ValueError(f"terminal must be True or False for each of {count} transitions")
    return terminal.astype(bool)


def _read_transitions(value: Any) -> Array:
    if sparse.issparse(value) and max(value.shape) > MAX_SIDE:
        raise ValueError(
            f"transitions are held as a dense matrix, so a sparse one is limited to {MAX_SIDE:,} "
            f"states, and this has {max(value.shape):,}: draw transitions for LoggedTransitions"
        )
    matrix = finite_array("transitions", _dense(value))
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not matrix.size:
        raise ValueError(f"transitions must be a square matrix, not of shape {matrix.shape}")
    totals = matrix.sum(axis=1)
    invalid = (abs(totals - 1) > _ROW_SUM_TOLERANCE) | (matrix < 0).any(axis=1)
    if invalid.any():
        row = invalid.argmax()
        raise ValueError(
            f"row {row} of transitions must hold probabilities that add up to 1, but its sum is "
            f"{totals[row]:g} and its least entry {matrix[row].min():g}"
        )
    normalised: Array = matrix / totals[:, None]
    return normalised
