"""`stochapprox check`: whether the kernels are right on this machine, and how fast they are."""

import platform
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from statistics import median

import torch
from torch import Tensor

from stochapprox._progress import progress_bar
from stochapprox.optim._bcos import BCOS
from stochapprox.optim._drop_in import DropInBCOS
from stochapprox.optim._plan.trial import UnverifiedKernelWarning

Formula = Callable[[Tensor, list[Tensor]], Tensor]  # x after a step on each of these gradients

_PACKAGES = ("stochapprox", "torch", "triton", "numba", "llvmlite", "numpy")
_LR, _DECAY, _EPS = 0.1, 0.1, 1e-3
_CHECKED_SHAPES = ((600, 264), (19, 13), (5000,))
_CHECKED_STEPS = 4
# Of the largest weight. Each step rounds the weights and the state once more.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.04, torch.float16: 0.005}
# One layer of GPT-2 124M. A CPU steps four of them, which are more than its caches hold.
_LAYER = ((2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6)
_CPU_LAYERS, _ACCELERATOR_LAYERS = 4, 12
_ROUNDS = 15
_QUEUED_STEPS = 10  # in training, the host runs ahead of an accelerator


def _mode_c(x: Tensor, grads: list[Tensor]) -> Tensor:
    m = grads[0]
    for g in grads:
        v = 0.99 * m**2 + 0.01 * g**2
        m = 0.9 * m + 0.1 * g
        x = (1 - _LR * _DECAY) * x - _LR * m / (v.sqrt() + _EPS)
    return x


def _mode_adam(x: Tensor, grads: list[Tensor]) -> Tensor:
    m = v = torch.zeros_like(x)
    for t, g in enumerate(grads, start=1):
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g**2
        divisor = (v / (1 - 0.999**t)).sqrt() + _EPS
        if x.ndim == 1:
            step = m / (1 - 0.9**t) / divisor
        else:
            step = ((0.9 * m + 0.1 * g) / (1 - 0.9 ** (t + 1)) / divisor).clamp(-2, 2)
            v = v.mean(dim=1, keepdim=True) * v.mean(dim=0) / v.mean()
        x = (1 - _LR * _DECAY) * x - _LR * step
    return x


_FORMULAS: dict[type[BCOS], Formula] = {BCOS: _mode_c, DropInBCOS: _mode_adam}


def check(dtype_name: str) -> bool:
    """Print the report, and return whether every kernel agreed with its formula."""
    dtype = getattr(torch, dtype_name)
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    installed = {each.name: each.version for each in metadata.distributions()}
    print(", ".join(f"{name} {installed.get(name, 'absent')}" for name in _PACKAGES))
    verdicts = [_check_device(device, dtype) for device in _devices()]
    print(
        "\nAll agree." if all(verdicts) else "\nFAILED. Please report this, with the lines above."
    )
    return all(verdicts)


def _devices() -> Iterator[torch.device]:
    """Of several accelerators that are alike, the first."""
    yield torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        indices = range(torch.accelerator.device_count())
        devices = [torch.device(accelerator.type, index) for index in reversed(indices)]
        yield from {_name(device): device for device in devices}.values()


def _name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _check_device(device: torch.device, dtype: torch.dtype) -> bool:
    print(f"\n{device} ({_name(device)}), {str(dtype).removeprefix('torch.')}", flush=True)
    passed = True
    for kind, formula in _FORMULAS.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnverifiedKernelWarning)
            with progress_bar("stages", total=2) as bar:
                backends, error = _error(kind, formula, device, dtype)
                bar.update()
                seconds, ratio = _step_time(kind, device, dtype)
        agrees = error <= _TOLERANCES[dtype]  # NaN does not
        print(
            f"  {kind.__name__:<10}  back end: {', '.join(backends)}"
            f"  {'agrees' if agrees else 'DISAGREES'} with the formula (error {error:.0e})"
            f"  step: {1e3 * seconds:.1f} ms, {ratio:.2f} of fused AdamW's",
            flush=True,
        )
        refusals = [each for each in caught if each.category is UnverifiedKernelWarning]
        for refusal in refusals:
            print(f"  {refusal.message}")
        passed = passed and agrees and not refusals
    return passed


def _error(
    kind: type[BCOS], formula: Formula, device: torch.device, dtype: torch.dtype
) -> tuple[tuple[str, ...], float]:
    """The back ends that ran, and their worst error as a share of the largest weight."""
    generator = torch.Generator().manual_seed(0)
    draws = [
        torch.randn(1 + _CHECKED_STEPS, *shape, generator=generator).to(dtype)
        for shape in _CHECKED_SHAPES
    ]
    params = [each[0].to(device, copy=True).requires_grad_() for each in draws]
    optimizer = kind(params, lr=_LR, eps=_EPS, weight_decay=_DECAY)
    for step in range(1, 1 + _CHECKED_STEPS):
        for param, drawn in zip(params, draws, strict=True):
            param.grad = drawn[step].to(device, copy=True)
        optimizer.step()
    errors = []
    for param, drawn in zip(params, draws, strict=True):
        start, *grads = drawn.double()
        expected = formula(start, grads)
        errors.append((param.detach().cpu() - expected).abs().max() / expected.abs().max())
    return optimizer.backends_used, torch.stack(errors).max().item()


def _step_time(kind: type[BCOS], device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The median seconds, and the median ratio to fused AdamW's in the same round."""
    layers = _CPU_LAYERS if device.type == "cpu" else _ACCELERATOR_LAYERS
    params = [torch.ones(shape, dtype=dtype, device=device) for shape in _LAYER * layers]
    for param in params:
        param.grad = torch.full_like(param, 0.1)
    optimizers = kind(params), torch.optim.AdamW(params, fused=True)
    rounds = [[_seconds(each, device) for each in optimizers] for _ in range(_ROUNDS)]
    return median(ours for ours, _ in rounds), median(ours / adamw for ours, adamw in rounds)


def _seconds(optimizer: torch.optim.Optimizer, device: torch.device) -> float:
    steps = 1 if device.type == "cpu" else _QUEUED_STEPS
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / steps
