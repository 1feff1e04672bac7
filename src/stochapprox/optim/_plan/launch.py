"""One call of a rule on some parameters, and the quick test that it still fits them."""

from collections.abc import Sequence
from operator import attrgetter, countOf, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stochapprox.optim import _private_apis
from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import Batch, Step, has_plain_memory
from stochapprox.optim._kernels.spec import Coefficients, working_dtype
from stochapprox.optim._rules.rule import UpdateRule
from stochapprox.optim._rules.transformed import Transformed, spectral_directions
from stochapprox.optim._state import tensors
from stochapprox.optim._state.tensors import State

_gradient_of = attrgetter("grad")


class Launch:
    """It holds its parameters, and no gradient or state: users may replace or free those."""

    def __init__(
        self,
        group: int,
        rule: UpdateRule,
        backend: str,
        params: list[Tensor],
        states: list[State],
        step: Step,
    ) -> None:
        self.group = group  # its position
        self.rule = rule
        self.backend = backend
        self.params = params
        self.step = step
        self.counts_steps = backends.load(backend).COUNTS_STEPS
        self._names = tuple(rule.state_forms(params[0]))
        self._entries_of = itemgetter("step", *self._names)
        self._is_sharded = shards.is_sharded(params[0])
        batch = self._gather(states)
        self._is_sparse = batch.grads[0].is_sparse
        pairs = zip(params, batch.grads, strict=True)
        self._converts = any(readable(x, grad, rule) is not grad for x, grad in pairs)
        self.has_plain_gradients = all(map(has_plain_memory, map(shards.local, batch.grads)))
        guarded, self._details = self._describe(batch)
        self._guard = _private_apis.metadata_guard(guarded)

    def batch(self, states: list[State]) -> Batch:
        """Of states that have been checked."""
        return self._readable(self._gather(states))

    def confirmed_batch(self, states: list[Any]) -> Batch | None:
        """None unless every tensor looks as it did when it was checked."""
        try:
            batch = self._gather(states)
            guarded, details = self._describe(batch)
        except (KeyError, TypeError, AttributeError, RuntimeError):  # the checks will name it
            return None
        if details != self._details or not self._guard(*guarded):
            return None
        steps = batch.steps
        if not self.counts_steps and (
            countOf(map(type, steps), int) < len(steps) or min(steps) < 1
        ):
            return None
        return self._readable(batch)

    def _gather(self, states: list[State]) -> Batch:
        params = self.params
        steps, *columns = map(list, zip(*map(self._entries_of, states), strict=True))
        state = dict(zip(self._names, columns, strict=True))
        return Batch(params, [*map(_gradient_of, params)], state, steps, params)

    def _readable(self, batch: Batch) -> Batch:
        if self._converts:
            pairs = zip(batch.params, batch.grads, strict=True)
            batch.grads = [readable(param, grad, self.rule) for param, grad in pairs]
        return batch

    def _describe(self, batch: Batch) -> tuple[list[Tensor], list[object]]:
        """The tensors to guard, and what a guard cannot see."""
        guarded = in_memory = batch.tensors
        details: list[object] = []
        if self._is_sparse:
            details += [(x.layout, x.sparse_dim(), x.shape, x.dtype, x.device) for x in batch.grads]
            guarded = in_memory = batch.written
        elif self._is_sharded:
            details += map(shards.layout, guarded)
            in_memory = list(map(shards.local, guarded))
            guarded = guarded + in_memory
        addresses = [*map(Tensor.data_ptr, in_memory)]
        details.append(addresses.count(0))  # it grows if a tensor's storage is freed
        if not (self._is_sparse or self._is_sharded or self._converts):
            batch.known_addresses = addresses
        return guarded + batch.steps if self.counts_steps else guarded, details


def readable(param: Tensor, grad: Tensor, rule: UpdateRule) -> Tensor:
    """The gradient in a dtype and a layout that the adapters take. Usually that is itself."""
    if grad.dtype != param.dtype:
        grad = grad.to(working_dtype(param.dtype))
    # Its rows must be whole, and so must the groups of any codes.
    if grad.is_sparse and (
        rule.densifies_gradients or grad.sparse_dim() != 1 or (rule.codes and param.ndim == 1)
    ):
        grad = grad.to_dense()
    return shards.cut_like(grad.resolve_conj(), param)


class ReadyLaunch(NamedTuple):
    """A launch, with this step's tensors and numbers."""

    launch: Launch
    batch: Batch
    states: Sequence[State]
    k: Coefficients

    def sources(self) -> list[Tensor]:
        """What a transformed rule's P receives."""
        rule, backend = self.launch.rule, backends.load(self.launch.backend)
        assert isinstance(rule, Transformed)
        sources = []
        for param, grad, state in zip(
            self.batch.params, self.batch.grads, self.states, strict=True
        ):
            has_one = rule.keeps_momentum and not tensors.unseeded(state)
            momentum = tensors.momentum_of(state, param, rule, backend) if has_one else None
            sources.append(rule.source(param, grad, momentum, self.k))
        return sources

    def run(self) -> None:
        launch, batch, states, k = self
        if isinstance(launch.rule, Transformed):
            backend = backends.load(launch.backend)
            directions = batch.directions or spectral_directions(self.sources(), backend)
            batch.directions = list(map(shards.cut_like, directions, batch.params))
        launch.step(batch, k)
        batch.directions = []
        if not launch.counts_steps:
            for state in states:
                state["step"] += 1
        # Autograd cannot see a write through an address.
        torch.autograd.graph.increment_version(batch.params)
