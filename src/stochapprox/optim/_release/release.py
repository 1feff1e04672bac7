"""Gradient release: step each parameter during the backward pass, and free its gradient."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stochapprox.optim import _interrupts, _private_apis
from stochapprox.optim._distributed import shards
from stochapprox.optim._plan.checks import GroupChecker, rules_and_backends
from stochapprox.optim._release import clipping, global_clipping
from stochapprox.optim._release.accumulation import Accumulator, check_can_accumulate
from stochapprox.optim._release.clipping import USUAL_NORM
from stochapprox.optim._settings import Group, describe_param, flag

StepOnly = Callable[[int, list[Tensor]], None]  # some members of the group at this position

# On a GPU a vector's step costs the host as much as a matrix's, and its gradient takes little room.
# So those up to this length wait for the end of the backward pass, and step together.
_LONGEST_WAITING = 1 << 16
# Each parameter has one hook, so that a rebuilt optimizer takes over from a forgotten one.
# The key is its id: PyTorch cannot move or convert a sharded tensor that has a weak reference.
_hooks: weakref.WeakValueDictionary[int, RemovableHandle] = weakref.WeakValueDictionary()
_active: weakref.WeakKeyDictionary[Optimizer, "GradientRelease"] = weakref.WeakKeyDictionary()


def active_release(optimizer: Optimizer) -> "GradientRelease | None":
    return _active.get(optimizer)


def start(
    optimizer: Optimizer, step_only: StepOnly, accumulate: bool, clip: bool
) -> "GradientRelease":
    """Or return the release that is running with these options."""
    if not isinstance(clip, bool):
        raise TypeError(f"clip must be True or False, not {clip!r}: it has no threshold")
    accumulate = flag("accumulate", accumulate)
    if release := active_release(optimizer):
        if (release._accumulator is not None, release._clips) != (accumulate, clip):
            raise ValueError(
                "gradients are already released with other options: remove() that first"
            )
        return release
    # An error in the backward pass would leave half a step.
    used = rules_and_backends(optimizer.param_groups)
    if accumulate:
        for rule, _ in used:
            check_can_accumulate(rule)
        for index, group in enumerate(optimizer.param_groups):
            GroupChecker(group, index).check_accumulating_kernels()
    return GradientRelease(optimizer, step_only, accumulate, clip)


class GradientRelease:
    """What `BCOS.release_gradients` returns. `remove()`, or leaving a `with` block, ends it."""

    def __init__(
        self,
        optimizer: Optimizer,
        step_only: StepOnly,
        accumulate: bool,
        clip: bool,
    ) -> None:
        # Weak, because the parameters hold the hooks, and must not keep the optimizer alive.
        self._optimizer = weakref.ref(optimizer)
        self._step_only = weakref.WeakMethod(step_only)
        self._accumulator = Accumulator() if accumulate else None
        self._clips = clip
        self._new_records: dict[Tensor, Tensor] = {}  # for clipping, until their step is taken
        self._handles: dict[int, RemovableHandle] = {}  # by the parameter's id
        self._arrived: set[int] = set()  # since the last step
        self._waiting: dict[int, list[Tensor]] = {}  # by group
        self._rates_used: dict[int, Any] = {}  # by group, since the last step
        self._backward_ended = False
        self._attach(optimizer)
        _active[optimizer] = self
        # A step in progress refers to its parameters, in a cycle that Python cannot collect.
        self._finalizer = weakref.finalize(optimizer, self.remove)

    def remove(self) -> None:
        """Go back to stepping in `optimizer.step()`."""
        self._finalizer.detach()
        optimizer = self._optimizer()
        if optimizer is not None and _active.get(optimizer) is self:
            del _active[optimizer]
        for handle in self._handles.values():
            handle.remove()
        self._forget_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _step_accumulated(self, optimizer: Optimizer) -> None:
        for index, param, grad in self._accumulator.take_gradients() if self._accumulator else ():
            param.grad = grad
            self._step(optimizer, index, [param])

    def _step(self, optimizer: Optimizer, index: int, params: list[Tensor]) -> None:
        step_only = self._step_only()
        assert step_only is not None  # it lives as long as the optimizer
        step_only(index, params)
        self._rates_used[index] = optimizer.param_groups[index]["lr"]
        for param in params:
            param.grad = None
            if self._new_records and param in self._new_records and optimizer.state.get(param):
                optimizer.state[param][USUAL_NORM] = self._new_records.pop(param)

    def _end_step(self, optimizer: Optimizer) -> None:
        """Parameters that were added or thawed have just had an ordinary step: release them too."""
        self._step_accumulated(optimizer)
        self._forget_arrivals()
        optimizer.zero_grad()
        for param, state in optimizer.state.items() if self._clips else ():
            if state and USUAL_NORM not in state:  # a distributed load fills only what is there
                state[USUAL_NORM] = clipping.new_record(param)
        self._attach(optimizer)
        self._warn_of_late_rates(optimizer)

    def _warn_of_late_rates(self, optimizer: Optimizer) -> None:
        used, self._rates_used = self._rates_used, {}
        for index, rate in used.items():
            # To read a tensor would wait for its device.
            if not isinstance(rate, Tensor) and rate != optimizer.param_groups[index]["lr"]:
                warnings.warn(
                    "lr changed between backward() and step(), but released gradients take their "
                    "step in backward(): set it before that",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _on_zero_grad(self) -> None:
        """Another batch may follow a backward pass that failed. A whole one cannot be discarded."""
        if not self._backward_ended:
            self._forget_arrivals()
        elif self._arrived and self._accumulator:
            raise RuntimeError(
                "zero_grad() cannot discard gradients that release_gradients(accumulate=True) has "
                "added into the state: call step() first, or decide before backward()"
            )

    def _on_checkpoint(self, checkpoint: Any, groups: list[Group]) -> None:
        if self._arrived and self._accumulator:
            warnings.warn(
                "this checkpoint is taken between micro-batches, and a run resumed from it loses "
                "the step in progress: save after step()",
                RuntimeWarning,
                stacklevel=1,
            )
        if self._clips:
            clipping.fill_records(checkpoint, groups)

    def _on_end_of_backward(self) -> None:
        self._backward_ended = True
        if self._waiting and (optimizer := self._optimizer()):
            self._step_waiting(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_waiting(self, optimizer: Optimizer) -> None:
        waiting, self._waiting = self._waiting, {}
        with _interrupts.Deferred(), torch.no_grad():
            for index, params in waiting.items():
                self._step(optimizer, index, params)

    def _forget_arrivals(self) -> None:
        self._arrived.clear()
        self._waiting.clear()
        global_clipping.unwatch(self._arrived)

    def _forget_step(self) -> None:
        self._forget_arrivals()
        self._rates_used.clear()
        self._new_records.clear()
        if self._accumulator:
            self._accumulator.forget()

    def _clip(self, optimizer: Optimizer, param: Tensor, grad: Tensor) -> None:
        record = self._new_records.get(param, optimizer.state.get(param, {}).get(USUAL_NORM))
        record = clipping.new_record(param) if record is None else record
        self._new_records[param] = clipping.clip(grad, record)

    def _attach(self, optimizer: Optimizer) -> None:
        new = [
            (index, param)
            for index, group in enumerate(optimizer.param_groups)
            for param in group["params"]
            if param.requires_grad and id(param) not in self._handles
        ]
        for index, param in new:
            _check_not_replicated(optimizer, index, param)
        for index, param in new:
            if earlier := _hooks.get(id(param)):
                earlier.remove()
            handle = param.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            _hooks[id(param)] = self._handles[id(param)] = handle

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, index: int, param: Tensor) -> None:
        optimizer = self._optimizer()
        # FSDP2 calls the hooks of a whole unit, whether or not each parameter was used.
        if optimizer is None or param.grad is None:
            return
        _check_not_replicated(optimizer, index, param)
        if id(param) in self._arrived and self._accumulator is None:
            raise RuntimeError(
                f"{_name(optimizer, index, param)} got a second gradient before optimizer.step(). "
                "For micro-batches, use release_gradients(accumulate=True), or with AutoBCOS do "
                "without the release. Otherwise call step() "
                "after every backward(): a batch cannot be skipped, as its step is already taken. "
                "Call optimizer.zero_grad() after a backward() that raised, checkpoint activations "
                "with use_reentrant=False, and remove() an earlier optimizer's release"
            )
        if param.grad.requires_grad:
            raise RuntimeError(
                "released gradients cannot be differentiated: drop create_graph=True"
            )
        self._backward_ended = False
        will_end = _private_apis.after_backward(self._on_end_of_backward)
        self._arrived.add(id(param))
        global_clipping.watch(self._arrived)
        shards.wait_for_offload(param)
        if self._clips:
            with torch.no_grad():
                self._clip(optimizer, param, param.grad)
        if will_end and not self._accumulator and _can_wait(optimizer.param_groups[index], param):
            self._waiting.setdefault(index, []).append(param)
            return
        with _interrupts.Deferred(), torch.set_grad_enabled(False):
            if self._accumulator is None:
                self._step(optimizer, index, [param])
            else:
                self._accumulator.add(optimizer.param_groups, index, param, optimizer.state)
                param.grad = None


def _can_wait(group: Group, param: Tensor) -> bool:
    """A shard's gradient would keep its whole unit's alive."""
    if param.ndim > 1 or (param.is_cpu and group["backend"] != "triton"):
        return False
    return param.numel() <= _LONGEST_WAITING and not shards.is_sharded(param)


def _check_not_replicated(optimizer: Optimizer, index: int, param: Tensor) -> None:
    if shards.world_size() > 1 and not shards.is_sharded(param):
        raise RuntimeError(
            f"{_name(optimizer, index, param)} is a plain tensor in a job of several processes. "
            "A released gradient would be used before DistributedDataParallel averages it: "
            "shard the model with fully_shard, or do without release_gradients()"
        )


def _name(optimizer: Optimizer, index: int, param: Tensor) -> str:
    return describe_param(optimizer.param_groups[index], index, param)
