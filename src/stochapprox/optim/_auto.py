"""The whitened recipe, finding its own rate."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal, Never

import torch
from torch import Tensor, nn
from torch.optim.optimizer import StateDict

from stochapprox.optim import _groups, _settings
from stochapprox.optim._bcos import BCOS
from stochapprox.optim._kernels import backends
from stochapprox.optim._plan.looks import home, new_sample
from stochapprox.optim._plan.planner import Planner, ReadyStep, is_partitioned
from stochapprox.optim._plan.rate_finder import RateFinder
from stochapprox.optim._release.release import active_release
from stochapprox.optim._rules.automatic_rate import SAMPLE, RateEstimate
from stochapprox.optim._settings import AUTOMATIC, Group

# Rates reach about 0.01, and nobody wants so small a share of a rate that has been found for them.
_LEAST_PEAK = 0.02
_LEAST_SHARE = 0.002  # but one group may be meant to crawl, or an epoch of warm-up
_PEAK = "rate_peak_lr"  # beside the estimate: the largest `lr` so far, until that is enough
_NOT_A_RATE = (
    "looks like a learning rate, but AutoBCOS finds the rate itself, and multiplies it by lr: "
    "let lr peak at 1.0. To set the rate, use BCOS(param_groups(model, direction='whitened'), lr)"
)


class AutoBCOS(BCOS):
    """Trains a network with no learning rate to choose, and about one copy of its weights as state.

    This is `BCOS` with the whitened recipe. It finds the rate from how far the gradients keep
    pointing along the path that the weights have taken. Vectors take AdamW's step.

    Parameters
    ----------
    model : torch.nn.Module, or what `param_groups` returns
        Use `param_groups` to say which layers are embeddings or heads, and what gets no decay.
    lr : float
        Multiplies the rate that is found, so that schedulers work as usual. Let it peak at 1.
    beta, beta2 : float
        The weights of the past in the momentum, and in the second moments.
    weight_decay : float, optional
        λ, as in AdamW. By default only hidden matrices decay, by about the rate times their width.
    maximize, state_dtype, backend
        As in `BCOS`.

    References
    ----------
    K. Mishchenko and A. Defazio (2024), "Prodigy: An Expeditiously Adaptive Parameter-Free
    Learner", arXiv:2306.06101.

    Examples
    --------
    >>> import torch
    >>> from stochapprox.optim import AutoBCOS
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> optimizer = AutoBCOS(model)
    >>> model(torch.ones(8, 4)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.rate > 0
    True
    """

    def __init__(
        self,
        model: nn.Module | Iterable[Group],
        lr: float | Tensor = 1.0,
        beta: float = 0.85,
        *,
        beta2: float = 0.95,
        weight_decay: float | None = None,
        maximize: bool = False,
        state_dtype: torch.dtype | str | None = None,
        backend: Literal["auto", "cpu", "triton", "portable"] = "auto",
        **refused: Never,
    ) -> None:
        if refused:
            raise TypeError(
                f"AutoBCOS got an unexpected keyword argument {next(iter(refused))!r}. It needs "
                "none: AutoBCOS(model) is the whole call, and beta= sets the momentum"
            )
        defaults = {
            "lr": lr,
            "beta": beta,
            "beta2": beta2,
            "eps": 0.0,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": True,
            "maximize": maximize,
            "mode": "adam",
            "block": "coordinate",
            "signal_fraction": False,
            "direction": "whitened",
            "state_dtype": state_dtype,
            "backend": backend,
            "momentum": beta,
            AUTOMATIC: True,
        }
        self._set_up(_groups.for_recipe(model), defaults)
        self.param_groups[0].update(RateEstimate()._asdict() | {_PEAK: 0.0})

    @property
    def rate(self) -> float:
        """The learning rate of the next step: what has been found, times the first group's `lr`.

        It is 0 before the first step. On a GPU, reading it waits for the device.
        """
        return float(self._estimate.rate * self.param_groups[0]["lr"])

    @property
    def _estimate(self) -> RateEstimate:
        return RateEstimate._make(map(self.param_groups[0].__getitem__, RateEstimate._fields))

    def _check_new_group(self, group: Group) -> None:
        super()._check_new_group(group)
        lr = group.get("lr", self.defaults["lr"])
        _settings.check_initial_rate(lr)
        _check_multiplier("lr", self.defaults["lr"], _LEAST_PEAK)
        _check_multiplier("a group's lr", lr, _LEAST_SHARE)
        if is_partitioned(group):
            raise ValueError(
                "under ZeroRedundancyOptimizer each process would find a rate of its own: shard "
                "the model with fully_shard, or use plain DistributedDataParallel"
            )

    def _check_can_accumulate(self) -> None:
        raise ValueError(
            "AutoBCOS finds its rate from whole gradients, which accumulate=True never forms: "
            "release them without it, or accumulate them without release"
        )

    def _unscales_in_kernel(self) -> bool:
        """The estimate must see the gradients unscaled, and skip the steps that overflow."""
        return active_release(self) is not None  # so that step() hears of the scaler, and refuses

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._finder = RateFinder(self._planner)

    def _run(self, planner: Planner, step: ReadyStep) -> None:
        if step.launches:
            if not self._finder.is_stepping:  # released gradients make one step in many calls
                self._check_schedule()
                self._finder.begin(self._estimate, self.param_groups, self.state)
            step.launches = self._finder.scaled(step.launches, self.param_groups)
        super()._run(planner, step)
        for param, state in step.new_states.items():
            if SAMPLE not in state:  # a distributed load fills only what is there
                state[SAMPLE] = new_sample(param)

    def _end_step(self) -> None:
        super()._end_step()
        if self._finder.is_stepping:
            self._note_peak()
            estimate = self._finder.end(self.state)
            self.param_groups[0].update(zip(RateEstimate._fields, estimate, strict=True))
        elif not any(param.requires_grad for param in self._params()):
            warnings.warn(
                "every parameter of this AutoBCOS is frozen, so its steps do nothing. If you add "
                "adapters, as get_peft_model does, build the optimizer afterwards",
                stacklevel=2,
            )

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _note_peak(self) -> None:
        """Not in the first step, which a loop that sets `lr` afterwards takes at the default."""
        first = self.param_groups[0]
        counts = first[_PEAK] < _LEAST_PEAK and self._estimate.rate_width
        if counts and not backends.capturing(home(self._params())):
            first[_PEAK] = max(first[_PEAK], float(self._largest("lr")))

    def _largest(self, key: str) -> float:
        """Over the groups. A value on an accelerator is never read, and is taken on trust."""
        values = [group[key] for group in self.param_groups if key in group]
        return max((1.0 if isinstance(each, Tensor) else each for each in values), default=0.0)

    def _check_schedule(self) -> None:
        """Small values of `lr` are a warm-up until they fall, or stay as low as a rate."""
        peak = self.param_groups[0][_PEAK]
        if peak >= _LEAST_PEAK:
            return
        declared = self._largest("max_lr") or self._largest("initial_lr")  # by a scheduler
        _check_multiplier("the scheduler's peak", declared, _LEAST_PEAK)
        if self._largest("lr") < peak:
            _check_multiplier("the schedule's peak", peak, _LEAST_PEAK)
        elif self._largest("lr") == peak and not declared:
            _check_multiplier("lr", peak, _LEAST_SHARE)

    def _make_storable(self, checkpoint: StateDict) -> None:
        super()._make_storable(checkpoint)
        checkpoint["param_groups"][0].update(self._estimate.as_numbers()._asdict())
        params = self._params()
        for key, state in checkpoint["state"].items():
            if state and SAMPLE not in state:  # it has had no gradient yet
                checkpoint["state"][key] = state | {SAMPLE: new_sample(params[key])}


def _check_multiplier(name: str, value: Any, least: float) -> None:
    if (not isinstance(value, Tensor) or value.is_cpu) and 0 < value < least:
        raise ValueError(f"{name}, {float(value):g}, {_NOT_A_RATE}")
