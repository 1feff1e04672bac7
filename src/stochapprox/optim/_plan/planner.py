"""A step is worked out in full before it changes anything, so that an error leaves no half step.

A group's plan is made at its first step. Later steps only confirm it, until a setting that shapes
it changes, or a tensor's dtype, shape or strides, or which parameters have gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from dataclasses import dataclass, field
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stochapprox.optim import _settings
from stochapprox.optim._distributed import owners, shards
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import chunks
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._plan.adapters import Route, adapted
from stochapprox.optim._plan.checks import GroupChecker, check_shapes_are_visible
from stochapprox.optim._plan.launch import Launch, ReadyLaunch, readable
from stochapprox.optim._rules.rule import Context, Numbers, UpdateRule
from stochapprox.optim._rules.transformed import Transformed
from stochapprox.optim._settings import STRUCTURAL_SETTINGS, Group
from stochapprox.optim._state import tensors
from stochapprox.optim._state.tensors import State

# The elements of a launch that has temporaries, for each process that shares its work. A CPU gains
# only on small tensors; a GPU needs many at once.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 20, 1 << 26

Question = Callable[[list[Group]], bool]


@dataclass(slots=True)
class ReadyStep:
    launches: list[ReadyLaunch] = field(default_factory=list)
    new_states: dict[Tensor, State] = field(default_factory=dict)

    def unscale(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Have the kernels do GradScaler's work."""
        self.launches = [
            each._replace(k=each.k._replace(grad_scale=grad_scale, found_inf=found_inf))
            for each in self.launches
        ]


class _GroupPlan(NamedTuple):
    settings: list[Any]  # the structural ones
    params: list[Tensor]
    idle: list[Tensor]  # those that had no gradient
    launches: list[Launch]

    def holds(self, group: Group, only: list[Tensor] | None) -> bool:
        params = only or group["params"]
        return (
            [*map(group.get, STRUCTURAL_SETTINGS)] == self.settings
            and len(params) == len(self.params)
            and all(map(is_, params, self.params))
            and not (self.idle and any(param.grad is not None for param in self.idle))
        )


class Planner:
    """With `accumulates`, it plans each rule's accumulation in place of its step."""

    def __init__(self, accumulates: bool = False) -> None:
        self.scratch = Scratch()
        self._accumulates = accumulates
        self._plans: dict[Hashable, _GroupPlan] = {}
        self._answers: dict[Question, bool] = {}

    def remembered(self, question: Question, groups: list[Group]) -> bool:
        """A slow question about all the parameters is asked again only after a new plan."""
        if question not in self._answers:
            self._answers[question] = question(groups)
        return self._answers[question]

    def prepare(self, groups: list[Group], states: Mapping[Tensor, State]) -> ReadyStep:
        step = ReadyStep()
        for index in range(len(groups)):
            self._add(step, groups, index, states, None)
        return step

    def prepare_only(
        self, groups: list[Group], index: int, params: list[Tensor], states: Mapping[Tensor, State]
    ) -> ReadyStep:
        """Of these members of one group."""
        step = ReadyStep()
        self._add(step, groups, index, states, params)
        return step

    def _add(
        self,
        step: ReadyStep,
        groups: list[Group],
        index: int,
        states: Mapping[Tensor, State],
        only: list[Tensor] | None,
    ) -> None:
        group, key = groups[index], (index, id(only[0]) if only else None)
        plan = self._plans.get(key)
        ready = _confirmed(plan, group, states) if plan and plan.holds(group, only) else None
        if ready is None:
            self._plans.pop(key, None)
            self._answers.clear()
            plan, ready = self._plan(step.new_states, groups, index, states, only)
            self._plans[key] = plan
        if callable(group["direction"]) and not self._accumulates:
            # Before anything moves, as the user's function may fail, or read the weights.
            checker = GroupChecker(group, index)
            for each in ready:
                directions = map(checker.user_direction, each.batch.params, each.sources())
                each.batch.directions = list(directions)
        step.launches += ready

    def _plan(
        self,
        new_states: dict[Tensor, State],
        groups: list[Group],
        index: int,
        states: Mapping[Tensor, State],
        only: list[Tensor] | None,
    ) -> tuple[_GroupPlan, list[ReadyLaunch]]:
        group = groups[index]
        checker = GroupChecker(group, index)
        structure, numbers = _settings.read(group, index)
        check_shapes_are_visible(groups)
        params = only or group["params"]
        rule_of = _settings.rules(group, structure, only)
        state_of = {}
        members = defaultdict(list)
        for param in params:
            if param.grad is None:
                continue
            rule = rule_of[param]
            backend = checker.backend(param, rule)
            checker.check_gradient(param, param.grad, rule)
            grad = readable(param, param.grad, rule)
            state = checker.state(param, states.get(param), rule, backend)
            if self._accumulates or not (tensors.unseeded(state) and _is_dry_run(grad, numbers)):
                if backends.load(backend).COUNTS_STEPS:
                    state = tensors.counted_on(param.device, state)
                alike = type(param), param.dtype, param.device, shards.layout(param)
                alike_too = grad.dtype, param.grad.layout, rule.batch_key(param)
                route = Route.of(rule, backend, param, grad)
                members[rule, backend, route, alike, alike_too].append(param)
            state_of[param] = state
            if state is not states.get(param):
                new_states[param] = state
            checker.check_capture(param, backend, makes_state=param in new_states)

        replicated = group.get("replicated", False) and not any(map(is_partitioned, groups))
        ready = []
        for (rule, backend, route, *_), alike_params in members.items():
            example = alike_params[0]
            shares = replicated and not shards.is_sharded(example)
            context = Context(backends.load(backend), self.scratch, shares)
            plan_rule = rule.plan_accumulation if self._accumulates else rule.plan
            for batch in _batches(alike_params, rule, backend, route, shares):
                own = [state_of[param] for param in batch]
                step = adapted(plan_rule, rule, route, context, example)
                launch = Launch(index, rule, backend, batch, own, step)
                k = rule.coefficients(numbers)
                ready.append(ReadyLaunch(launch, launch.batch(own), own, k))
        launched = {param for each in members.values() for param in each}
        plan = _GroupPlan(
            settings=[_snapshot(group.get(name)) for name in STRUCTURAL_SETTINGS],
            params=list(params),
            idle=[param for param in params if param not in launched],
            launches=[each.launch for each in ready],
        )
        return plan, ready


def _confirmed(
    plan: _GroupPlan, group: Group, states: Mapping[Tensor, State]
) -> list[ReadyLaunch] | None:
    try:
        numbers = _settings.read_numbers(group)
    except (KeyError, TypeError, ValueError):  # the checks will name it, and its group
        return None
    ready = []
    for launch in plan.launches:
        own: list[Any] = [*map(states.get, launch.params)]
        batch = launch.confirmed_batch(own)
        if batch is None:
            return None
        k = launch.rule.coefficients(numbers)
        ready.append(ReadyLaunch(launch, batch, own, k))
    return ready


def _snapshot(setting: Any) -> Any:
    return copy(setting) if isinstance(setting, list) else setting


def _batches(
    params: list[Tensor], rule: UpdateRule, backend: str, route: Route, shares: bool
) -> list[list[Tensor]]:
    """Short enough for any temporaries. Equal shapes come together, to share matrix products."""
    if not (rule.HAS_TEMPORARIES or any(route)):
        return [params]
    params = sorted(params, key=attrgetter("shape"))
    budget = _CPU_CHUNK if params[0].is_cpu and backend != "triton" else _ACCELERATOR_CHUNK
    needs_wholes = route.is_gathered or isinstance(rule, Transformed)
    processes = 1 if needs_wholes else owners.process_count(params[0], shares)
    runs = chunks([param.numel() for param in params], budget, processes)
    return [params[run.start : run.stop] for run in runs]


def is_partitioned(group: Group) -> bool:
    """ZeroRedundancyOptimizer gives a process some of a group's parameters, but all its names."""
    return bool(group.get("param_names")) and not _settings.param_names(group)


def _is_dry_run(grad: Tensor, numbers: Numbers) -> bool:
    """torch.distributed.checkpoint makes state by stepping at lr=0 with zero gradients."""
    at_rest = not isinstance(numbers.lr, Tensor) and numbers.lr == 0
    return at_rest and not grad.is_sparse and not torch.any(shards.whole(grad))
