"""Every rule's Triton programs, against the float64 formulas and in a CUDA graph."""

import argparse
import sys
import traceback
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from reference import MatrixReference, Reference

from benchmarks.gpu.jobs import DEVICE, DTYPES, STATE_DTYPES
from benchmarks.tables import header, row
from stochapprox._modes import MODES
from stochapprox.optim import BCOS, AutoBCOS

# Many whole tiles, which take wide loads, and ragged ones, which do not.
_SHAPES, _TOY_SHAPES = [(768, 1024), (515, 333)], [(8, 12)]
_STEPS = 3
_LR = 0.25  # so that a step is far longer than a 16-bit weight's rounding
# Of the distance moved. Orthogonalising in bfloat16 is 3 to 7% off on any back end.
_EXACT, _ROUNDED, _ORTHOGONALISED = 1e-4, 0.03, 0.12

RULES: dict[str, tuple[dict, Callable]] = {
    **{f"mode {mode}": ({"mode": mode}, partial(Reference, mode=mode)) for mode in MODES},
    "signal fraction": ({"signal_fraction": True}, partial(Reference, signal_fraction=True)),
    "factored": ({"factored": True}, partial(MatrixReference, gain=4.0)),
    "whitened": ({"direction": "whitened"}, MatrixReference),
}
_AUTOMATIC = "AutoBCOS"


class Check:
    def __init__(self, shapes: list[tuple[int, int]], dtype: torch.dtype, state: str) -> None:
        generator = torch.Generator().manual_seed(0)
        draws = [torch.randn(1 + _STEPS, *shape, generator=generator) for shape in shapes]
        # The gradients agree with one another, so that the automatic rate grows.
        self.starts = [(each[0] / 16).to(dtype) for each in draws]
        self.gradients = [(each[1:] + each[1]).to(dtype) for each in draws]
        self.state_dtype = None if state == "floats" else state
        self.is_rounded = dtype != torch.float32 or self.state_dtype is not None

    def build(self, rule: str, backend: str = "triton") -> BCOS:
        params = [start.to(DEVICE, copy=True).requires_grad_() for start in self.starts]
        for param in params:
            param.grad = torch.zeros_like(param)
        shared = {"state_dtype": self.state_dtype, "backend": backend}
        if rule == _AUTOMATIC:
            return AutoBCOS([{"params": params, "direction": "whitened"}], 4.0, **shared)
        return BCOS([{"params": params, **RULES[rule][0]}], _LR, **shared)

    def feed(self, optimizer: BCOS, step: int) -> BCOS:
        for param, own in zip(optimizer.param_groups[0]["params"], self.gradients, strict=True):
            param.grad.copy_(own[step])
        return optimizer

    def stepped(self, rule: str, backend: str = "triton") -> BCOS:
        optimizer = self.build(rule, backend)
        for step in range(_STEPS):
            self.feed(optimizer, step).step()
        return optimizer

    def error(self, rule: str) -> str:
        """The automatic rate's reference is the portable back end, which the tests check."""
        optimizer = self.stepped(rule)
        if rule == _AUTOMATIC:
            errors = [abs(optimizer.rate / self.stepped(rule, "portable").rate - 1)]
        else:
            errors = []
            for x, start, own in zip(_weights(optimizer), self.starts, self.gradients, strict=True):
                reference = RULES[rule][1](start.double(), lr=_LR)
                for gradient in own:
                    reference.step(gradient.double())
                moved = np.linalg.norm(reference.x - start.double().numpy())
                errors.append(np.linalg.norm(x.double().numpy() - reference.x) / moved)
        tolerance = _ROUNDED if self.is_rounded else _EXACT
        if rule in ("whitened", _AUTOMATIC):
            tolerance = _ORTHOGONALISED
        agrees = np.max(errors) <= tolerance  # NaN does not
        return f"{np.max(errors):.0e}" + ("" if agrees else " FAILED")

    def replay(self, rule: str) -> str:
        """A race would show here too, as the two runs must agree bit for bit."""
        if DEVICE.type != "cuda":
            return "needs a GPU"
        optimizer, graph = self.build(rule), torch.cuda.CUDAGraph()
        self.feed(optimizer, 0).step()
        with torch.cuda.graph(graph):
            optimizer.step()
        for step in range(1, _STEPS):
            self.feed(optimizer, step)
            graph.replay()
        is_same = all(map(torch.equal, _weights(optimizer), _weights(self.stepped(rule))))
        return "identical" if is_same else "FAILED"


def _weights(optimizer: BCOS) -> list[torch.Tensor]:
    return [param.detach().cpu() for param in optimizer.param_groups[0]["params"]]


def _attempt(check: Callable[[str], str], rule: str) -> str:
    try:
        return check(rule)
    except Exception as error:
        traceback.print_exc()
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("state", choices=STATE_DTYPES)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(2)
    check = Check(
        _TOY_SHAPES if options.toy else _SHAPES, getattr(torch, options.dtype), options.state
    )
    header(f"{options.dtype} weights, {options.state} as state", ["error ÷ distance", "CUDA graph"])
    cells = []
    rules = [_AUTOMATIC, *reversed(RULES)]  # those that matter most come first
    for rule in rules[:2] if options.toy else rules:
        cells += (own := [_attempt(each, rule) for each in (check.error, check.replay)])
        row(rule, own)
    sys.exit(any("FAILED" in cell for cell in cells))


if __name__ == "__main__":
    main()
