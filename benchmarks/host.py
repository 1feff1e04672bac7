"""Count and time the host's work in a GPU step, with no GPU, and print a Markdown table."""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import nn

from benchmarks import cases
from benchmarks.idle_gpu import counted, idle_gpu
from benchmarks.tables import header, row
from stochapprox.optim import BCOS, AutoBCOS, DropInBCOS, param_groups

Step = Callable[[], object]

# Times are taken where the CPU's arithmetic is small beside the host's work.
NARROW = {"width": 16, "vocabulary": 64, "context": 16}
_ADAMW = "AdamW, fused"


def _whitened(model: nn.Module, **settings: object) -> BCOS:
    return BCOS(param_groups(model, direction="whitened"), backend="triton", **settings)


def _query(model: nn.Module) -> Step:
    optimizer = BCOS(model.parameters(), backend="triton")
    optimizer.step()
    return lambda: optimizer._step_supports_amp_scaling


def _backward(model: nn.Module, releases: bool) -> Step:
    """Autograd only hands each parameter a gradient, at the same address in every step."""
    params = list(model.parameters())
    gradients = [param.grad for param in params]
    optimizer = BCOS(params, backend="triton")
    optimizer.zero_grad()
    if releases:
        optimizer.release_gradients()

    def step() -> None:
        _Source.apply(gradients, *params).backward()
        (optimizer.step if releases else optimizer.zero_grad)()

    return step


class _Source(torch.autograd.Function):
    @staticmethod
    def forward(context, gradients, *_):
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context, _):
        return None, *(gradient.detach() for gradient in context.gradients)


STEPS: dict[str, Callable[[nn.Module], Step]] = {
    _ADAMW: lambda model: torch.optim.AdamW(model.parameters(), fused=True).step,
    "BCOS": lambda model: BCOS(model.parameters(), backend="triton").step,
    "DropInBCOS": lambda model: DropInBCOS(model.parameters(), backend="triton").step,
    "whitened": lambda model: _whitened(model).step,
    "whitened, 8-bit state": lambda model: _whitened(model, state_dtype="int8").step,
    "AutoBCOS": lambda model: AutoBCOS(model, backend="triton").step,
    "AutoBCOS, 8-bit state": lambda x: AutoBCOS(x, backend="triton", state_dtype="int8").step,
    "GradScaler's query": _query,
    "backward pass alone": partial(_backward, releases=False),
    "backward pass with release": partial(_backward, releases=True),
}


def counts_of(name: str, **size: int) -> list[int]:
    """Launches, operations and uploads in the third step."""
    with counted() as counts:
        step = STEPS[name](cases.gpt2(**size))
        for _ in range(3):
            counts.clear()
            step()
    return [counts[kind] for kind in ("launches", "operations", "uploads")]


def seconds_of(rounds: int) -> dict[str, list[float]]:
    steps = {name: build(cases.gpt2(**NARROW)) for name, build in STEPS.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    order, shuffler = list(steps), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            steps[name]()
            start = time.perf_counter()
            steps[name]()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    with idle_gpu():
        seconds = seconds_of(rounds)
        columns = ["launches", "operations", "uploads", "both, at width 16", "ms", "÷ AdamW"]
        header("GPT-2's 148 tensors", columns)
        for name, own in seconds.items():
            counts = [""] * 4
            if name != _ADAMW:
                counts = [*counts_of(name), sum(counts_of(name, **NARROW)[:2])]
            ratio = median(a / b for a, b in zip(own, seconds[_ADAMW], strict=True))
            row(name, [*map(str, counts), f"{1e3 * median(own):.2f}", f"{ratio:.2f}"])


if __name__ == "__main__":
    main()
