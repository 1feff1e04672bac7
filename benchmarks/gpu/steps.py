"""Each rule's step on one size of GPT-2, beside fused AdamW's and Muon's."""

import gc
import sys
import time
import traceback
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import nn

from benchmarks import cases
from benchmarks.gpu.jobs import BACKEND, DEVICE, MODELS, clock
from benchmarks.gpu.peers import HAS_MUON, Muon, adamw
from benchmarks.tables import header, row
from stochapprox.optim import BCOS, AutoBCOS, DropInBCOS, param_groups

_ROUNDS, _QUEUED_STEPS = (7, 5) if DEVICE.type == "cuda" else (1, 1)
_TRITON = {"backend": BACKEND}
_EIGHT_BITS = _TRITON | {"state_dtype": "int8"}

OPTIMIZERS: dict[str, Callable[[nn.Module], Any]] = {
    "BCOS": lambda model: BCOS(model.parameters(), **_TRITON),
    "DropInBCOS": lambda model: DropInBCOS(model.parameters(), **_TRITON),
    "whitened": lambda model: BCOS(param_groups(model, direction="whitened"), **_TRITON),
    "AutoBCOS": lambda model: AutoBCOS(model, **_TRITON),
    **({"Muon": lambda model: Muon(model, 1e-3)} if HAS_MUON else {}),
    "BCOS, 8-bit state": lambda model: BCOS(model.parameters(), **_EIGHT_BITS),
    "DropInBCOS, 8-bit state": lambda model: DropInBCOS(model.parameters(), **_EIGHT_BITS),
    "AutoBCOS, 8-bit state": lambda model: AutoBCOS(model, **_EIGHT_BITS),
}


def _seconds(optimizer: Any) -> tuple[float, float]:
    """A step's, when several are queued as in training; and the host's, with the device idle."""
    start = clock()
    optimizer.step()
    host = time.perf_counter() - start
    for _ in range(_QUEUED_STEPS - 1):
        optimizer.step()
    return (clock() - start) / _QUEUED_STEPS, host


def _cells(optimizer: Any, peer: Any) -> list[str]:
    """The two take turns, and share weights and gradients."""
    _, *rounds = [(*_seconds(optimizer), *_seconds(peer)) for _ in range(1 + _ROUNDS)]
    ratio = median(step / peers for step, _, peers, _ in rounds)
    milliseconds = [f"{1e3 * median(each):.2f}" for each in zip(*rounds, strict=True)]
    return [f"{ratio:.2f}", *milliseconds]


def main(size: str) -> None:
    with DEVICE:
        model = cases.gpt2(**MODELS[size])
    peer = adamw(model, 1e-3)
    header(f"GPT-2 {size}", ["÷ fused AdamW", "ms", "the host's", "AdamW's ms", "its host's"])
    if not HAS_MUON:
        row("Muon", ["absent"])
    failed = False
    for name, build in OPTIMIZERS.items():
        try:
            row(name, _cells(build(model), peer))
        except torch.OutOfMemoryError:
            row(name, ["does not fit"])
        except Exception as error:
            traceback.print_exc()
            row(name, [f"FAILED: {type(error).__name__}"])
            failed = True
        gc.collect()
    sys.exit(failed)


if __name__ == "__main__":
    main(sys.argv[1])
