"""Whole models' steps on one thread: the whitened recipe over its floor, and the drop-in rule."""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from benchmarks import step
from benchmarks.tables import header, row
from stochapprox.optim import BCOS, AutoBCOS, DropInBCOS, param_groups
from stochapprox.optim._rules.orthogonalise import multiplies_bfloat16

_ADAMW, _PRODUCTS = "AdamW, fused", "nine products"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 96), nn.Linear(96, 96), nn.Linear(96, 1))


def _cnn() -> nn.Module:
    layers = [(nn.Conv2d(i, o, 3), nn.BatchNorm2d(o)) for i, o in ((1, 16), (16, 32), (32, 64))]
    return nn.Sequential(*sum(layers, ()), nn.Linear(576, 64), nn.Linear(64, 10))


def _transformer(layers: int, width: int, vocabulary: int, context: int, bias: bool) -> nn.Module:
    def block() -> nn.Module:
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        maps = {name: nn.Linear(i * width, o * width, bias) for name, (i, o) in sizes.items()}
        return nn.ModuleDict(maps | {f"norm{i}": nn.LayerNorm(width, bias=bias) for i in (1, 2)})

    model = nn.Module()
    model.tokens, model.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
    model.blocks = nn.ModuleList(block() for _ in range(layers))
    model.norm = nn.LayerNorm(width, bias=bias)
    model.head = nn.Linear(width, vocabulary, bias=False)
    model.head.weight = model.tokens.weight
    return model


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP of width 96": _mlp,
    "small CNN": _cnn,
    "transformer of width 64": lambda: _transformer(2, 64, 256, 64, bias=False),
    "GPT-2 124M": lambda: _transformer(12, 768, 50257, 1024, bias=True),
}


class BareProducts:
    """Three rounds of XXᵀ, A² and AX for each hidden matrix, into memory that is ready."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.operands = []
        for group in param_groups(model, direction="whitened"):
            for param in group["params"] if group["direction"] else ():
                for rows in group["parts"] or (len(param),):
                    short, long = sorted((rows, param[0].numel()))
                    x = torch.randn(short, long, dtype=dtype)
                    squares = (x.new_empty(short, short) for _ in range(2))
                    self.operands.append((x, x.T, *squares, torch.empty_like(x)))

    def step(self) -> None:
        for x, transposed, gram, square, result in self.operands:
            for _ in range(3):
                torch.mm(x, transposed, out=gram)
                torch.mm(gram, gram, out=square)
                torch.mm(square, x, out=result)


def _column(name: str, seconds: float, rounds: int) -> dict[str, str]:
    torch.manual_seed(0)
    model = MODELS[name]()
    for param in model.parameters():
        param.grad = torch.randn_like(param) / 100
    factories = {
        _ADAMW: lambda params: torch.optim.AdamW(params, fused=True),
        "whitened": lambda _: BCOS(param_groups(model, direction="whitened")),
        "AutoBCOS": lambda _: AutoBCOS(model),
        "DropInBCOS": DropInBCOS,
    }
    # Emulated bfloat16 products would take minutes.
    has_bfloat16 = multiplies_bfloat16(torch.device("cpu"))
    dtypes = list(_DTYPES)[: 1 + has_bfloat16]
    factories |= {each: lambda _, each=each: BareProducts(model, _DTYPES[each]) for each in dtypes}
    times = step.time_case(name, list(model.parameters()), factories, seconds, rounds)
    dtype = min(dtypes, key=lambda each: np.median(times[each]))
    floor = times[dtype] + times[_ADAMW]
    return {
        f"{_ADAMW} (ms)": f"{1e3 * np.median(times[_ADAMW]):.3g}",
        f"{_PRODUCTS}, in the faster dtype (ms)": f"{1e3 * np.median(times[dtype]):.3g} ({dtype})",
        "whitened ÷ their sum": f"{np.median(times['whitened'] / floor):.2f}",
        # The estimate is made in only some steps, which a median would miss.
        "AutoBCOS ÷ whitened, in total": f"{sum(times['AutoBCOS']) / sum(times['whitened']):.2f}",
        f"DropInBCOS ÷ {_ADAMW}": f"{np.median(times['DropInBCOS'] / times[_ADAMW]):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="least time spent on a model")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    columns = [_column(name, options.seconds, rounds=7) for name in options.models]
    header("one thread", options.models)
    for label in columns[0]:
        row(label, [column[label] for column in columns])


if __name__ == "__main__":
    main()
