"""The optimizers whose checkpoints release 0.2 wrote, and the rule of each of their parameters.

Each took steps 0 to 2 of `train`. In `stored/`, `checkpoints-2.pt.gz` holds their weights and
checkpoints, `optimizers-2.pickle.gz` their pickles, and `distributed-2.tar.xz` the folders that
torch.distributed.checkpoint wrote. `families-2.pt.gz` holds the weights and checkpoints of
`FAMILIES`, and `checkpoints-3.pt.gz` those of `RULES` in format 3.

The settings here say what those mean, so never change them.
"""

from itertools import product

import torch
from support import noise
from torch import nn

from stochapprox.optim import BCOS, DropInBCOS, param_groups

STEPS = 3
# No value is a default, so a setting that fails to load changes the next step.
SETTINGS = {"lr": 0.25, "beta": 0.7, "beta2": 0.8, "eps": 0.01, "weight_decay": 0.2}
SCHEDULED_MOMENTUM = 0.4
STORAGES = {"float64 weights": (torch.float64, None)} | {
    f"{weights} weights, {state} state": (getattr(torch, weights), state)
    for weights, state in product(
        ("float32", "bfloat16", "float16"), (None, "bfloat16", "float32", "int8")
    )
}


def whitened(layout="out in", *parts):
    return {"direction": "whitened", "layout": layout} | ({"parts": parts} if parts else {})


def factored(gain):
    return {"factored": True, "gain": gain}


# A parameter's shape and its group's settings. A row of 66 has two scales in 8 bits.
RULES = {
    "adam vector": ((5,), {"mode": "adam"}),
    "adam matrix": ((2, 66), {"mode": "adam"}),
    "adam filter": ((3, 2, 2, 2), {"mode": "adam"}),
    "c vector": ((5,), {}),
    "c matrix": ((3, 5), {}),
    "m matrix": ((3, 5), {"mode": "m"}),
    "out in": ((3, 5), whitened("out in")),
    "in out": ((3, 5), whitened("in out")),
    "stack out in": ((2, 3, 4), whitened("stack out in")),
    "stack in out": ((2, 3, 4), whitened("stack in out")),
    "out in, parts": ((5, 4), whitened("out in", 3, 2)),
    "in out, parts": ((4, 5), whitened("in out", 3, 2)),
    "stack out in, parts": ((2, 5, 3), whitened("stack out in", 3, 2)),
    "stack in out, parts": ((2, 3, 5), whitened("stack in out", 3, 2)),
    "whitened filter": ((3, 2, 2, 2), whitened()),
    "factored": ((5, 3), factored(3)),
}


def squashed(values):
    return values / (1 + abs(values))


def _with_every_block(families):
    rules = {}
    for family, block in product(families, ("coordinate", "row", "tensor", 4)):
        words = [str(getattr(value, "__name__", value)) for value in family.values()]
        refused = {"beta2": None} if family["mode"] in ("c-full", "ratio") else {}
        rules[f"{' '.join(words)}, {block}"] = (3, 5), family | refused | {"block": block}
    return rules


_OF_RELEASE_1 = [{"mode": mode} for mode in ("c", "c-full", "m", "g", "ratio")]
_OF_RELEASE_1 += [{"mode": mode, "signal_fraction": True} for mode in ("c", "c-full", "m")]
_OF_RELEASE_1 += [
    {"mode": mode, "direction": direction}
    for mode, direction in product(("m", "g", "ratio"), ("spectral", squashed))
]
_ADAM_RULES = {name: RULES[name] for name in ("adam vector", "adam matrix")}
# What 0.2 added, combined with what 0.1 had: the weights' dtype, the state's, and the rules.
FAMILIES = {
    "int8 state": (torch.float32, "int8", _with_every_block(_OF_RELEASE_1)),
    "complex64 weights": (torch.complex64, None, _ADAM_RULES),
    "complex128 weights": (torch.complex128, None, _ADAM_RULES),
}


def every_rule(dtype, rules=RULES):
    """A parameter for each of `rules`, with filters in channels-last order."""
    model = nn.Module()
    for seed, (name, (shape, _)) in enumerate(rules.items()):
        model.register_parameter(name, nn.Parameter(noise(shape, seed, dtype)))
    return model.to(memory_format=torch.channels_last)


def network(name=""):
    """For the optimizer of this name: 8-bit state refuses float64 weights."""
    dtype = torch.float32 if name.endswith("int8") else torch.float64
    layers = {
        "embed_tokens": nn.Embedding(6, 4),
        "qkv": nn.Linear(4, 12, bias=False),
        "down": nn.Linear(6, 4),
        "lm_head": nn.Linear(4, 6, bias=False),
    }
    model = nn.Sequential()
    for key, layer in layers.items():
        model.add_module(key, layer.to(dtype))
    for seed, param in enumerate(model.parameters()):
        param.data = noise(param.shape, seed, dtype)
    return model


def _network_rules(embedding, qkv, down, bias, head):
    names = "embed_tokens.weight", "qkv.weight", "down.weight", "down.bias", "lm_head.weight"
    return dict(zip(names, (embedding, qkv, down, bias, head), strict=True))


_UNDECAYED, _QKV = {"weight_decay": 0.0}, whitened("out in", 4, 4, 4)
_ADAM = _network_rules(*[{"mode": "adam"}] * 5)
_RECIPE = _network_rules(factored(16), _QKV, whitened(), _UNDECAYED, factored(4))
# By the name of an optimizer of `network()`.
NETWORK_RULES = {
    "BCOS": _network_rules({}, {}, {}, _UNDECAYED, {}),
    "drop-in": _ADAM,
    "drop-in in int8": _ADAM,
    "whitened": _RECIPE,
    "whitened in int8": _RECIPE,
    "whitened by names": _network_rules(factored(4), _QKV, whitened(), {}, factored(4)),
}


def optimizer_of(model, name, **settings):
    options = {"backend": "portable", "state_dtype": "int8" if name.endswith("int8") else None}
    if name.startswith("drop-in"):
        if "beta" in settings:
            settings["betas"] = settings.pop("beta"), settings.pop("beta2")
        return DropInBCOS(model.parameters(), **options, **settings)
    if name == "whitened by names":
        return BCOS(model.named_parameters(), direction="whitened", **options, **settings)
    direction = "whitened" if name.startswith("whitened") else None
    return BCOS(param_groups(model, direction=direction), **options, **settings)


def schedule_momentum(optimizer):
    """It writes "momentum", and keys of its own, into every group."""
    rate, momentum = SETTINGS["lr"], SCHEDULED_MOMENTUM
    return torch.optim.lr_scheduler.CyclicLR(
        optimizer, rate, 2 * rate, base_momentum=momentum / 2, max_momentum=momentum
    )


def gradients(weights, step):
    """Standard normal, and seeded by the step and the position in this dict of tensors."""
    return {
        name: noise(weight.shape, 1000 * (step + 1) + position, weight.dtype)
        for position, (name, weight) in enumerate(weights.items())
    }


def train(params, optimizer, steps):
    """By backward passes, which released gradients need."""
    for step in steps:
        optimizer.zero_grad()
        torch.autograd.backward(list(params.values()), list(gradients(params, step).values()))
        optimizer.step()
