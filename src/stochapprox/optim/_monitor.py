"""Watch the signal, noise and update size of each parameter during training."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels.spec import working_dtype
from stochapprox.optim._release.release import active_release
from stochapprox.optim._settings import param_names
from stochapprox.optim._wrappers import unwrapped


@dataclass
class _Window:
    """Sums over one parameter's consecutive pairs of gradients. They stay on its device."""

    previous: Tensor
    signal: Tensor | float = 0.0
    power: Tensor | float = 0.0


class Monitor:
    """Report on every parameter of any PyTorch optimizer, once in `every` steps.

    Consecutive gradients g and g′ have independent noise, so the mean of ⟨g, g′⟩ since the last
    report estimates the signal S = ‖E g‖², and that of (‖g‖² + ‖g′‖²)/2 the power P = E‖g‖².

    - ``signal_fraction``: S / P, or 0 if steps overshoot so that consecutive gradients oppose
      each other. NaN if there was only one gradient, or all were zero.
    - ``signal_to_noise``: S / (P − S).
    - ``update_size``: the root mean square change of the parameter in the latest step.

    The monitor works through step hooks, so an optimizer without one pays nothing. While attached
    it holds one more tensor per parameter, and a second during a reported step.

    Parameters
    ----------
    optimizer : torch.optim.Optimizer
        Or Accelerate's or Lightning's wrapper of one.
        Names come from its groups' "param_names", which `param_groups` sets, or else from
        positions, as in "0.3" for group 0's parameter 3. A repeated name gets its position too.
    every : int
        Steps between reports, at least 2.
    log : callable, optional
        Called at each report as ``log({"update_size/head.weight": 0.001, ...}, step)``. Steps
        count from when the monitor was attached.

    Attributes
    ----------
    history : list of dict
        A row per report and parameter, with "step", "parameter" and the three measures. It suits
        `stochapprox.plot.monitor_history` and `pandas.DataFrame`.

    Examples
    --------
    >>> import torch
    >>> from stochapprox.optim import BCOS
    >>> x = torch.nn.Parameter(torch.zeros(3))
    >>> optimizer = BCOS([("x", x)], lr=0.25, eps=0, weight_decay=0)
    >>> with Monitor(optimizer, every=2) as monitor:
    ...     for _ in range(2):
    ...         x.grad = torch.ones(3)
    ...         optimizer.step()
    >>> monitor.history[0]["signal_fraction"], monitor.history[0]["update_size"]
    (1.0, 0.25)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        every: int = 20,
        log: Callable[[dict[str, float], int], object] | None = None,
    ) -> None:
        if not isinstance(every, int | np.integer) or every < 2:
            raise ValueError(
                f"every must be a whole number of at least 2, not {every!r}: it takes two "
                "gradients to tell signal from noise"
            )
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function of (metrics, step), not {log!r}")
        self.history: list[dict[str, Any]] = []
        self._every = int(every)
        self._log = log
        self._steps = 0
        self._windows: dict[Tensor, _Window] = {}
        self._before: dict[Tensor, Tensor] = {}
        optimizer = unwrapped(optimizer)
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def close(self) -> None:
        """Detach from the optimizer and free the tensors. `history` stays."""
        for hook in self._hooks:
            hook.remove()
        self._windows = {}
        self._before = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if active_release(optimizer):
            raise RuntimeError(
                "Monitor reads gradients in step(), and release_gradients() has freed them by "
                "then: close the monitor, or remove the release"
            )
        if (self._steps + 1) % self._every == 0:
            self._before = {param: param.detach().clone() for param in _named(optimizer).values()}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._steps += 1
        for param in _named(optimizer).values():
            if param.grad is not None:
                self._observe(param, param.grad.to_dense().to(working_dtype(param.dtype)))
        if self._steps % self._every:
            return
        reports = {
            name: self._measure(param)
            for name, param in _named(optimizer).items()
            if param in self._windows
        }
        self._windows = {}
        self._before = {}
        self.history += [
            {"step": self._steps, "parameter": name, **row} for name, row in reports.items()
        ]
        if self._log is not None:
            flat = {f"{key}/{name}": row[key] for name, row in reports.items() for key in row}
            self._log(flat, self._steps)

    def _observe(self, param: Tensor, grad: Tensor) -> None:
        window = self._windows.get(param)
        if window is None:
            self._windows[param] = _Window(grad.clone())
            return
        window.signal += _inner(grad, window.previous)
        window.power += (_inner(grad, grad) + _inner(window.previous, window.previous)) / 2
        window.previous.copy_(grad)

    def _measure(self, param: Tensor) -> dict[str, float]:
        window = self._windows[param]
        power = float(window.power)
        fraction = min(max(float(window.signal) / power, 0.0), 1.0) if power else math.nan
        change = param.to(window.previous.dtype) - self._before[param]
        return {
            "signal_fraction": fraction,
            "signal_to_noise": math.inf if fraction == 1 else fraction / (1 - fraction),
            "update_size": math.sqrt(_inner(change, change).item() / max(param.numel(), 1)),
        }


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return shards.whole((first.conj() * second).sum()).real


def _named(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for index, group in enumerate(optimizer.param_groups):
        positions = [f"{index}.{i}" for i in range(len(group["params"]))]
        names = param_names(group) or positions
        for name, position, param in zip(names, positions, group["params"], strict=True):
            if param.requires_grad or param.grad is not None:
                named[f"{name}.{position}" if name in named else name] = param
    return named
