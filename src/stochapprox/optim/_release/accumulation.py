"""Accumulation over micro-batches that keeps no gradient: each is added into the state.

The first micro-batch decays m, and each adds (1 − β)·g to it, so the new momentum m′ is exact. A
second moment of g gains (1 − β₂)·g² from each, which adds up to the whole batch's noise. The step
then takes m′ for the gradient: that leaves m′ as it is, and gives v the signal that it lacked.

References
----------
Y. Zhang and others (2023), "Adam Accumulation to Reduce Memory Footprints of both Activations and
Gradients for Large-scale DNN Training", arXiv:2305.19982.
"""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, replace

from torch import Tensor

from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._plan.launch import Launch
from stochapprox.optim._plan.planner import Planner
from stochapprox.optim._rules.rule import UpdateRule
from stochapprox.optim._settings import Group
from stochapprox.optim._state import tensors
from stochapprox.optim._state.tensors import State

# Each micro-batch adds this to the step count that chooses its rounding noise.
_NOISE_STRIDE = 1_000_003


def check_can_accumulate(rule: UpdateRule) -> None:
    if setting := rule.accumulation_problem():
        raise ValueError(
            f"{setting} needs the whole batch's gradient, which accumulate=True never holds: use "
            "another, or do without accumulation"
        )


@dataclass
class _Pending:
    group: int
    launch: Launch
    k: Coefficients
    state: State
    is_first_step: bool  # then `state` is not the optimizer's yet, and its m is the plain sum of g
    micro_batches: int = 0

    def weights(self) -> Coefficients:
        """For the latest micro-batch. ε only keeps the step, which α = 0 cancels, finite."""
        k = self.k._replace(lr=0.0, eps=1.0, moment_old=1.0, moment_new=0.0)
        if self.is_first_step:
            return k._replace(beta=1.0, one_minus_beta=1.0, sign=1.0, coupled_decay=0.0)
        if k.beta2:  # the step will multiply the sum by β₂
            k = k._replace(moment_new=(1 - k.beta2) / k.beta2)
        return k if self.micro_batches == 1 else k._replace(beta=1.0, coupled_decay=0.0)


class Accumulator:
    """What has been added since the last step."""

    def __init__(self) -> None:
        self._pending: dict[Tensor, _Pending] = {}
        self._planner = Planner(accumulates=True)

    def add(
        self, groups: list[Group], index: int, param: Tensor, states: MutableMapping[Tensor, State]
    ) -> None:
        """Add `param.grad` into its state."""
        assert param.grad is not None
        if param.grad.is_sparse:
            param.grad = param.grad.to_dense()
        pending = self._pending.get(param)
        held = {param: pending.state} if pending else states
        ((launch, batch, (state,), k),) = self._planner.prepare_only(
            groups, index, [param], held
        ).launches
        check_can_accumulate(launch.rule)
        if pending is None:
            is_first_step = not states.get(param) or tensors.unseeded(states[param])
            if is_first_step:
                state["step"] += 1  # or the next micro-batch would start it afresh
            else:
                states[param] = state
            pending = self._pending[param] = _Pending(index, launch, k, state, is_first_step)
        pending.micro_batches += 1
        noise_step = state["step"] + pending.micro_batches * _NOISE_STRIDE
        # x stays as it is. Through `data`, autograd knows that, and other graphs stay valid.
        batch = replace(batch, params=[param.data], steps=[noise_step])
        with self._planner.scratch:
            launch.step(batch, pending.weights())

    def take_gradients(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each parameter's group, the parameter, and the gradient for its step, one at a time."""
        while self._pending:
            param, pending = self._pending.popitem()
            launch, k = pending.launch, pending.k
            backend = backends.load(launch.backend)
            grad = tensors.momentum_of(pending.state, param, launch.rule, backend).clone()
            if not pending.is_first_step:  # undo what the step will do to a gradient
                if k.coupled_decay:
                    grad.sub_(param, alpha=k.coupled_decay)
                if k.sign < 0:
                    grad.neg_()
            yield pending.group, param, grad.to(param.dtype)

    def forget(self) -> None:
        self._pending.clear()
