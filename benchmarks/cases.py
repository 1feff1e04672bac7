"""The parameter sets and optimizers that the benchmarks compare."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from benchmarks.bare_pass import BarePass
from benchmarks.float32_muon import Float32Muon
from stochapprox._modes import MODES
from stochapprox.optim import BCOS, DropInBCOS

Shapes = list[tuple[int, ...]]


def transformer(layers: int, width: int, vocabulary: int, context: int) -> Shapes:
    """The parameter shapes of GPT-2, whose head is tied to its embedding."""
    w = width
    norm = [(w,), (w,)]
    block = [
        *norm,
        (3 * w, w),
        (3 * w,),
        (w, w),
        (w,),
        *norm,
        (4 * w, w),
        (4 * w,),
        (w, 4 * w),
        (w,),
    ]
    return [(vocabulary, w), (context, w), *block * layers, *norm]


def gpt2(layers=12, width=768, vocabulary=50257, context=1024, dtype=torch.float32) -> nn.Module:
    """The same as layers, for the optimizers that go by roles. It has gradients and no forward."""

    def block() -> nn.Module:
        return nn.ModuleDict(
            {
                "attention_norm": nn.LayerNorm(width),
                "qkv": nn.Linear(width, 3 * width),
                "attention_out": nn.Linear(width, width),
                "mlp_norm": nn.LayerNorm(width),
                "mlp_in": nn.Linear(width, 4 * width),
                "mlp_out": nn.Linear(4 * width, width),
            }
        )

    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(vocabulary, width),
            "positions": nn.Embedding(context, width),
            "blocks": nn.ModuleList(block() for _ in range(layers)),
            "norm": nn.LayerNorm(width),
            "head": nn.Linear(width, vocabulary, bias=False),
        }
    )
    model.head.weight = model.tokens.weight
    for param in model.to(dtype).parameters():
        param.grad = torch.empty_like(param).normal_(0, 0.01)
    return model


def hidden_matrices(layers: int, width: int) -> Shapes:
    return [shape for shape in transformer(layers, width, 1, 1)[2:] if len(shape) == 2]


IDLE_EMBEDDING = "idle embedding"
CASES: dict[str, Shapes] = {
    "GPT-2 124M": transformer(12, 768, 50257, 1024),
    "3M transformer": transformer(4, 256, 256, 256),
    "1000 × 256": [(256,)] * 1000,
    IDLE_EMBEDDING: [(50000, 768)],
}
MATRIX_CASES: dict[str, Shapes] = {
    "2 layers of width 64": hidden_matrices(2, 64),
    "4 layers of width 256": hidden_matrices(4, 256),
    "2 layers of GPT-2 124M": hidden_matrices(2, 768),
}

Factory = Callable[[list[torch.Tensor]], Any]
OPTIMIZERS: dict[str, Factory] = {
    "AdamW, fused": partial(torch.optim.AdamW, fused=True),
    "AdamW, foreach": partial(torch.optim.AdamW, foreach=True),
    "AdamW, default": torch.optim.AdamW,
    "pytorch-optimizer BCOS": lambda params: import_module("pytorch_optimizer").BCOS(
        params, simple_cond=True
    ),
    **{f"BCOS {mode}": partial(BCOS, mode=mode) for mode in MODES if mode != "adam"},
    "DropInBCOS": DropInBCOS,
    "BCOS c, signal fraction": partial(BCOS, signal_fraction=True),
    "BCOS c, row blocks": partial(BCOS, block="row"),
    "BCOS c, tensor blocks": partial(BCOS, block="tensor"),
    "BCOS c, bfloat16 state": partial(BCOS, state_dtype=torch.bfloat16),
    "BCOS c, 8-bit state": partial(BCOS, state_dtype="int8"),
    "BCOS c, portable": partial(BCOS, backend="portable"),
    "bare pass": BarePass,
}
IN_16_BITS = ("BCOS c", "DropInBCOS", "BCOS c, 8-bit state")


def _whitened(params: list[torch.Tensor]) -> BCOS:
    """With names, so that the fused query, key and value are cut apart, as in real use."""
    fused = [len(param) == 3 * param.shape[1] for param in params]
    names = [f"{i}.{'qkv' if is_fused else 'layer'}.weight" for i, is_fused in enumerate(fused)]
    return BCOS(zip(names, params, strict=True), direction="whitened")


MATRIX_OPTIMIZERS: dict[str, Factory] = {
    "Muon": lambda params: torch.optim.Muon(params),  # older versions of PyTorch lack it
    "float32 Muon": Float32Muon,
    "BCOS spectral": partial(BCOS, mode="m", block="row", direction="spectral"),
    "BCOS whitened": _whitened,
}


def make_params(shapes: Shapes, dtype=torch.float32) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    params = []
    for shape in shapes:
        param = torch.nn.Parameter(torch.empty(shape, dtype=dtype))
        param.data.normal_(0, 0.02, generator=generator)
        param.grad = torch.empty_like(param).normal_(0, 0.01, generator=generator)
        params.append(param)
    return params
