"""Feed the automatic rate with samples of a step's weights and gradients."""

import math
from collections.abc import Iterable, MutableMapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stochapprox.optim import _settings
from stochapprox.optim._distributed import sampling, shards
from stochapprox.optim._distributed.sampling import Sampler
from stochapprox.optim._kernels.spec import Coefficients, working_dtype
from stochapprox.optim._plan.launch import ReadyLaunch
from stochapprox.optim._private_apis import foreach
from stochapprox.optim._rules import automatic_rate
from stochapprox.optim._rules.automatic_rate import SAMPLE, SAMPLE_ROWS, Look, RateEstimate
from stochapprox.optim._rules.choice import is_hidden
from stochapprox.optim._rules.factored import Factored
from stochapprox.optim._rules.rule import Numbers, UpdateRule
from stochapprox.optim._settings import Group
from stochapprox.optim._state.tensors import State


class _Seen(NamedTuple):
    """The samples of one launch's parameters."""

    params: list[Tensor]
    weights: list[Tensor]
    gradients: list[Tensor]
    k: Coefficients


def new_sample(param: Tensor) -> Tensor:
    return torch.zeros(SAMPLE_ROWS, sampling.size(param), dtype=torch.float32, device=param.device)


class RateFinder:
    """It holds nothing that a checkpoint needs."""

    def __init__(self) -> None:
        self.is_stepping = False  # whether some parameter has moved since `begin`
        self._estimate = RateEstimate()
        self._rate = self._decay = 0.0  # for an lr of 1
        self._trainable = 0, 0  # tensors, and their elements
        self._samplers: dict[Tensor, Sampler] = {}
        self._seen: dict[int, _Seen] = {}  # since the last step, by the id of a first parameter
        self._constants: tuple[object, Tensor] | None = None

    def begin(self, estimate: RateEstimate, groups: list[Group]) -> None:
        """Fix the rate of the coming step. That of a small part says little of the whole model."""
        params = [param for group in groups for param in group["params"] if param.requires_grad]
        if len(params) != self._trainable[0]:
            self._trainable = len(params), sum(x.numel() for x in params if not is_lazy(x))
        if not estimate.rate_width or self._trainable[1] > 2 * estimate.rate_elements:
            estimate = _first_estimate(groups)._replace(rate_elements=self._trainable[1])
        self._estimate = estimate
        self._rate = self._estimate.rate
        self._decay = self._rate * self._estimate.decay_per_rate

    def scaled(self, group: Group, rule: UpdateRule, stated: Numbers) -> Numbers:
        follows_rate = group["weight_decay"] is None and is_hidden(rule)
        decay = self._decay if follows_rate else stated.decoupled_decay
        return stated._replace(lr=stated.lr * self._rate, decoupled_decay=decay)

    def look(self, launches: list[ReadyLaunch]) -> None:
        """Before they run."""
        self.is_stepping |= bool(launches)
        for _, batch, _, k in launches if self._estimate.looks_now else ():
            samplers = list(map(self._sampler, batch.params))
            grads = [grad.to_dense() if grad.is_sparse else grad for grad in batch.grads]
            x, g = (list(map(Sampler.read, samplers, each)) for each in (batch.params, grads))
            self._seen[id(batch.params[0])] = _Seen(batch.params, x, g, k)

    def end(self, states: MutableMapping[Tensor, State]) -> RateEstimate:
        """After a step, whether or not it was looked at."""
        self.is_stepping = False
        estimate = self._estimate
        steps = estimate.rate_steps + 1
        seen, self._seen = list(self._seen.values()), {}
        if not seen:
            return estimate._replace(rate_steps=steps)
        for state in states.values() if steps == 1 else ():
            if SAMPLE in state:
                state[SAMPLE].zero_()  # it may be from an earlier estimate
        params = [param for each in seen for param in each.params]
        device = _home(params)
        own = [_sample_in(states[param], param, device) for param in params]
        sample = torch.cat(own, dim=1)
        look = self._as_look(seen, params, device)
        distance = automatic_rate.as_kept(automatic_rate.next_distance(estimate, look, sample))
        foreach.copy_(own, sample.split([each.shape[1] for each in own], dim=1))
        return estimate._replace(rate_steps=steps, rate_looked_at=steps, rate_distance=distance)

    def _as_look(self, seen: list[_Seen], params: list[Tensor], device: torch.device) -> Look:
        weights = [sample for each in seen for sample in each.weights]
        gradients = [sample for each in seen for sample in each.gradients]
        partial = {at: x for at, x in enumerate(2 * params) if self._samplers[x].is_partial}
        whole = sampling.completed(weights + gradients, partial)
        both = torch.cat([each.to(device) for each in whole]).float().chunk(2)
        gains = [each.k.gain for each in seen for _ in each.params]
        key = [self._samplers[param] for param in params], gains, device
        if self._constants is None or self._constants[0] != key:
            columns = gains, [sampler.stands_for for sampler in key[0]]
            self._constants = key, torch.stack([self._spread(params, x, device) for x in columns])
        rates = torch.empty_like(both[0])
        lengths = [sum(map(Tensor.numel, each.weights)) for each in seen]
        for each, part in zip(seen, rates.split(lengths), strict=True):
            part.fill_(each.k.sign * each.k.lr)
        gain, stands_for = self._constants[1]
        return Look(both[0], both[1], rates, gain, stands_for)

    def _sampler(self, param: Tensor) -> Sampler:
        sampler = self._samplers.get(param)
        if sampler is None or not sampler.fits(param):
            sampler = self._samplers[param] = Sampler(param)
        return sampler

    def _spread(self, params: list[Tensor], values: list[float], device: torch.device) -> Tensor:
        """Each parameter's value, for each of its sampled coordinates."""
        sizes = torch.tensor([self._samplers[param].size for param in params], device="cpu")
        by_param = torch.tensor(values, dtype=torch.float32, device="cpu")
        return by_param.repeat_interleave(sizes).to(device)


@torch.no_grad()
def _first_estimate(groups: list[Group]) -> RateEstimate:
    """From the hidden matrices that train, or if there are none, from the other matrices.

    The width is their shorter side. It and the rows' length are geometric means over all elements.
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
    width = math.exp(sum(x.numel() * math.log(min(sizes[x][1:])) for x in sizes) / total)
    device = _home(param for group in groups for param in group["params"])
    logarithms, elements = torch.zeros(2, dtype=torch.float32, device=device)
    for param in hidden:
        count, outputs, _ = sizes[param]
        norm = shards.whole(torch.linalg.vector_norm(param, dtype=working_dtype(param.dtype)))
        logarithm = (norm.to(device) / math.sqrt(count * outputs)).log()
        weight = param.numel() * logarithm.isfinite()  # LoRA's second factor starts at zero
        logarithms = logarithms + weight * logarithm.nan_to_num(0, 0, 0)
        elements = elements + weight
    return automatic_rate.first_estimate(width, (logarithms / elements).exp().float())


def _home(params: Iterable[Tensor]) -> torch.device:
    """Where the estimate is worked out. The CPU's kernel needs the rate on the host."""
    return min((param.device for param in params), key=lambda device: device.type != "cpu")


def _sample_in(state: State, param: Tensor, device: torch.device) -> Tensor:
    sample: Tensor = state[SAMPLE] if SAMPLE in state else new_sample(param)
    state[SAMPLE] = sample = sample.to(device)
    return sample
