"""Give each step of `AutoBCOS` its rate, and start the estimate when that is due."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stochapprox.optim import _settings
from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.spec import working_dtype
from stochapprox.optim._plan import trial
from stochapprox.optim._plan.checks import rules_and_backends
from stochapprox.optim._plan.launch import ReadyLaunch
from stochapprox.optim._plan.looks import Looks, PortableLooks, TritonLooks, home
from stochapprox.optim._plan.planner import Planner
from stochapprox.optim._rules import automatic_rate
from stochapprox.optim._rules.automatic_rate import SAMPLE, RateEstimate
from stochapprox.optim._rules.choice import is_hidden
from stochapprox.optim._rules.factored import Factored
from stochapprox.optim._settings import Group
from stochapprox.optim._state.tensors import State


class RateFinder:
    """It holds nothing that a checkpoint needs."""

    def __init__(self, planner: Planner) -> None:
        self.is_stepping = False  # between `begin` and `end`
        self._planner = planner
        self._looks: Looks = PortableLooks()
        self._decay: Any = 0.0
        self._rates: dict[Any, Any] = {}  # by a group's lr
        self._trainable = 0, 0  # tensors, and their elements

    def begin(
        self, estimate: RateEstimate, groups: list[Group], states: Mapping[Tensor, State]
    ) -> None:
        """Fix the rate of the coming step. That of a small part says little of the whole model."""
        params = _trainable(groups)
        self._choose_looks(groups, params[0].device if params else torch.device("cpu"))
        if len(params) != self._trainable[0]:
            self._trainable = len(params), sum(x.numel() for x in params if not is_lazy(x))
        if not estimate.rate_width or self._trainable[1] > 2 * estimate.rate_elements:
            estimate = _first_estimate(groups)._replace(rate_elements=self._trainable[1])
            for state in states.values():
                if SAMPLE in state:
                    state[SAMPLE].zero_()
        rate, self._decay = self._looks.begin(estimate)
        self._rates = {1.0: rate}
        self.is_stepping = True

    def scaled(self, launches: list[ReadyLaunch], groups: list[Group]) -> list[ReadyLaunch]:
        """The same launches at the step's rate, once their weights and gradients are sampled."""
        scaled = []
        for launch, batch, states, k in launches:
            if k.lr not in self._rates:
                self._rates[k.lr] = k.lr * self._rates[1.0]
            follows_rate = groups[launch.group]["weight_decay"] is None and is_hidden(launch.rule)
            decay = self._decay if follows_rate else k.decoupled_decay
            k = k._replace(lr=self._rates[k.lr], decoupled_decay=decay)
            scaled.append(ReadyLaunch(launch, batch, states, k))
        self._looks.look(scaled)
        return scaled

    def end(self, states: Mapping[Tensor, State]) -> RateEstimate:
        self.is_stepping = False
        return self._looks.end(states)

    def _choose_looks(self, groups: list[Group], device: torch.device) -> None:
        if self._planner.remembered(_suits_triton, groups):
            if getattr(self._looks, "device", None) != device:
                self._looks = TritonLooks(device)
        elif backends.capturing(device):
            raise RuntimeError(
                "a CUDA graph can capture AutoBCOS only if its parameters are whole tensors on one "
                "GPU, and on the Triton back end: call step() outside the graph"
            )
        elif not isinstance(self._looks, PortableLooks):
            self._looks = PortableLooks()


def _trainable(groups: list[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"] if param.requires_grad]


def _suits_triton(groups: list[Group]) -> bool:
    params = [
        x for group in groups for x in group["params"] if x.requires_grad or x.grad is not None
    ]
    if params[0].is_cpu and groups[0]["backend"] != "triton":
        return False
    if any(shards.is_sharded(x) or x.is_complex() or x.device != params[0].device for x in params):
        return False
    if {backend for _, backend in rules_and_backends(groups)} != {"triton"}:
        return False
    return not any(
        trial.rate_failure(params[0].device, dtype) for dtype in {x.dtype for x in params}
    )


@torch.no_grad()
def _first_estimate(groups: list[Group]) -> RateEstimate:
    """From the hidden matrices that train, or if there are none, from the other matrices.

    The width and the rows' length are geometric means over all elements.
    """
    rules = {
        param: rule
        for index, group in enumerate(groups)
        for param, rule in _settings.rules(group, _settings.read(group, index)[0]).items()
        if isinstance(rule, Factored) and param.requires_grad and param.numel()
        if not rule.problem(param)
    }
    hidden = {param: rule for param, rule in rules.items() if is_hidden(rule)}
    sizes = {param: rule.layout.sizes(param.shape) for param, rule in (hidden or rules).items()}
    total = max(sum(map(Tensor.numel, sizes)), 1)
    widths = automatic_rate.widths([(outputs, inputs) for _, outputs, inputs in sizes.values()])
    by_param = zip(sizes, widths, strict=True)
    width = math.exp(sum(x.numel() * math.log(own) for x, own in by_param) / total)
    device = home(param for group in groups for param in group["params"])
    logarithms, elements = torch.zeros(2, dtype=torch.float32, device=device)
    for param in hidden:
        count, outputs, _ = sizes[param]
        norm = shards.whole(torch.linalg.vector_norm(param, dtype=working_dtype(param.dtype)))
        logarithm = (norm.to(device) / math.sqrt(count * outputs)).log()
        weight = param.numel() * logarithm.isfinite()  # LoRA's second factor starts at zero
        logarithms = logarithms + weight * logarithm.nan_to_num(0, 0, 0)
        elements = elements + weight
    return automatic_rate.first_estimate(width, (logarithms / elements).exp().float())
