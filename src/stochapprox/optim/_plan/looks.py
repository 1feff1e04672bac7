"""Feed the automatic rate with samples of a step's weights and gradients, on any back end."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stochapprox.optim._distributed import sampling
from stochapprox.optim._distributed.sampling import Sampler
from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._plan.launch import Launch, ReadyLaunch
from stochapprox.optim._private_apis import foreach
from stochapprox.optim._rules import automatic_rate
from stochapprox.optim._rules.automatic_rate import SAMPLE, SAMPLE_ROWS, Look, RateEstimate
from stochapprox.optim._state.tensors import State


def new_sample(param: Tensor) -> Tensor:
    return torch.zeros(SAMPLE_ROWS, sampling.size(param), dtype=torch.float32, device=param.device)


class Looks(ABC):
    """A step calls each method in turn, and `look` once or more. No checkpoint needs its state."""

    @abstractmethod
    def begin(self, estimate: RateEstimate) -> tuple[Any, Any]:
        """The step's rate for an `lr` of 1, and the hidden matrices' decay."""

    @abstractmethod
    def look(self, launches: list[ReadyLaunch]) -> None:
        """Before they run, with the rates that they will use."""

    @abstractmethod
    def end(self, states: Mapping[Tensor, State]) -> RateEstimate:
        """Whether or not the step was looked at."""


class _Seen(NamedTuple):
    """The samples of one launch's parameters."""

    params: list[Tensor]
    weights: list[Tensor]
    gradients: list[Tensor]
    k: Coefficients


class PortableLooks(Looks):
    """In PyTorch's operations. The host counts the steps, and decides when to look."""

    def __init__(self) -> None:
        self._samplers: dict[Tensor, Sampler] = {}
        self._seen: dict[int, _Seen] = {}  # since the last step, by the id of a first parameter
        self._constants: tuple[object, Tensor] | None = None

    def begin(self, estimate: RateEstimate) -> tuple[Any, Any]:
        if isinstance(estimate.rate_steps, Tensor):  # the parameters have left the device
            estimate = estimate.as_numbers()
        self._estimate, rate = estimate, estimate.rate
        return rate, rate * estimate.decay_per_rate

    def look(self, launches: list[ReadyLaunch]) -> None:
        for _, batch, _, k in launches if self._estimate.looks_now else ():
            samplers = list(map(self._sampler, batch.params))
            grads = [grad.to_dense() if grad.is_sparse else grad for grad in batch.grads]
            x, g = (list(map(Sampler.read, samplers, each)) for each in (batch.params, grads))
            self._seen[id(batch.params[0])] = _Seen(batch.params, x, g, k)

    def end(self, states: Mapping[Tensor, State]) -> RateEstimate:
        estimate = self._estimate
        steps = estimate.rate_steps + 1
        seen, self._seen = list(self._seen.values()), {}
        if not seen:
            return estimate._replace(rate_steps=steps)
        params = [param for each in seen for param in each.params]
        device = home(params)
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


class TritonLooks(Looks):
    """For plain tensors on one device. That keeps the estimate, and advances it in place."""

    def __init__(self, device: torch.device) -> None:
        from stochapprox.optim._kernels.triton import rate

        self.device = device
        self._launches = rate.RateLaunches(device)
        self._plan_look = rate.BatchLook
        self._planned: WeakKeyDictionary[Launch, rate.BatchLook] = WeakKeyDictionary()
        self._seen: dict[int, tuple[rate.BatchLook, list[Tensor]]] = {}
        self._checked: list[int] = []  # the samples' addresses

    def begin(self, estimate: RateEstimate) -> tuple[Any, Any]:
        changing: dict[str, Any] = {
            name: self._on_device(getattr(estimate, name), dtype)
            for name, dtype in automatic_rate.CHANGING.items()
        }
        self._estimate, self._changing = estimate._replace(**changing), list(changing.values())
        self._launches.begin(self._changing, estimate.rate_width)
        return self._launches.rate, self._launches.decay

    def look(self, launches: list[ReadyLaunch]) -> None:
        for launch, batch, _, k in launches:
            params = batch.params
            grads = batch.grads if launch.has_plain_gradients else list(map(_plain, batch.grads))
            if (look := self._planned.get(launch)) is None:
                positions = list(map(sampling.positions, params))
                look = self._planned[launch] = self._plan_look(params, grads, positions)
            look(params, grads, k, self._launches.now)
            self._seen[id(params[0])] = look, params

    def end(self, states: Mapping[Tensor, State]) -> RateEstimate:
        seen, self._seen = list(self._seen.values()), {}
        params = [param for _, own in seen for param in own]
        addresses = [states[param].get(SAMPLE, param).data_ptr() for param in params]
        if addresses != self._checked:
            samples = (_sample_in(states[param], param, self.device) for param in params)
            self._checked = [*map(Tensor.data_ptr, samples)]
        self._launches.end(self._changing, [look for look, _ in seen], self._checked)
        return self._estimate

    def _on_device(self, number: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(number, Tensor):
            return number.to(self.device, dtype)
        return torch.full((), number, dtype=dtype, device=self.device)


def _plain(grad: Tensor) -> Tensor:
    if grad.is_sparse:
        return grad.to_dense()
    return torch.empty(grad.shape, dtype=grad.dtype, device=grad.device).copy_(grad)


def home(params: Iterable[Tensor]) -> torch.device:
    """Where the estimate is worked out. The CPU's kernel needs the rate on the host."""
    return min((param.device for param in params), key=lambda device: device.type != "cpu")


def _sample_in(state: State, param: Tensor, device: torch.device) -> Tensor:
    sample: Tensor = state[SAMPLE] if SAMPLE in state else new_sample(param)
    state[SAMPLE] = sample = sample.to(device, torch.float32).contiguous()
    return sample
