"""Roles in models that users write themselves, the ways to state them, and the printed table."""

import pytest
import torch
from torch import nn

from stochapprox.optim import BCOS, AutoBCOS, param_groups


def roles(model, **options):
    """Of each matrix: "hidden", or its gain."""
    return {
        name.removesuffix(".weight"): "hidden" if group["direction"] else group["gain"]
        for group in param_groups(model, direction="whitened", **options)
        for name in group["param_names"]
        if group["direction"] or group.get("factored")
    }


def module(**parts):
    model = nn.Module()
    for name, part in parts.items():
        setattr(model, name, nn.Parameter(torch.ones(part)) if isinstance(part, tuple) else part)
    return model


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


BODY = {"body.0": "hidden", "body.1": "hidden"}
MODELS = {
    "bare embedding and head": (
        lambda: module(W_E=(50, 8), body=mlp(8, 32, 8), w_out=(8, 50)),
        BODY | {"W_E": 16, "w_out": 4},
    ),
    "all bare": (
        lambda: module(w1=(5, 16), w2=(16, 16), w3=(16, 3)),
        {"w1": "hidden", "w2": "hidden", "w3": 4},
    ),
    "head registered first": (
        lambda: module(out=nn.Linear(8, 3), body=mlp(5, 32, 8)),
        BODY | {"out": 4},
    ),
    "head tied in forward": (
        lambda: module(words=nn.Embedding(50, 8), body=mlp(8, 32, 8)),
        BODY | {"words": 4},
    ),
    "actor and critic": (
        lambda: module(actor=mlp(5, 16, 3), critic=mlp(5, 16, 2)),
        {"actor.0": "hidden", "actor.1": 4, "critic.0": "hidden", "critic.1": 4},
    ),
    "autoencoder": (lambda: mlp(20, 8, 20), {"0": "hidden", "1": 4}),
    "branches that are joined": (
        lambda: module(left=nn.Linear(5, 8), right=nn.Linear(6, 4), out=nn.Linear(12, 3)),
        {"left": "hidden", "right": "hidden", "out": 4},
    ),
    "generator": (
        lambda: module(seed=nn.Linear(10, 8 * 49), out=nn.Conv2d(8, 3, 3)),
        {"seed": "hidden", "out": 4},
    ),
    "recurrent": (
        lambda: module(first=nn.Linear(5, 6), cell=nn.RNN(6, 8), out=nn.Linear(8, 3)),
        dict.fromkeys(["first", "cell.weight_ih_l0", "cell.weight_hh_l0"], "hidden") | {"out": 4},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_roles_are_found(name):
    build, expected = MODELS[name]
    assert roles(build()) == expected


def test_roles_can_be_stated_by_pattern_module_or_parameter():
    model = mlp(8, 8, 8, 8, 8)
    stated = roles(model, embedding=model[0].weight, head=[model[1], "2"])
    assert stated == {"0": 16, "1": 4, "2": 4, "3": "hidden"}
    groups = param_groups(model, direction="whitened", no_decay="1.weight")
    exempt = {name for g in groups if g.get("weight_decay") == 0 for name in g["param_names"]}
    assert exempt == {"1.weight", "0.bias", "1.bias", "2.bias", "3.bias"}


def test_mamba_s_decay_rates_get_no_weight_decay():
    *_, exempt = param_groups(module(A_log=(16, 4), out=nn.Linear(16, 2, bias=False)))
    assert (exempt["param_names"], exempt["weight_decay"]) == (["A_log"], 0)


def test_a_large_model_s_table_fits_on_a_screen_and_leaves_out_what_is_frozen():
    with torch.device("meta"):
        blocks = [module(up=nn.Linear(64, 256), down=nn.Linear(256, 64)) for _ in range(32)]
        model = module(words=nn.Embedding(1000, 64), layers=nn.ModuleList(blocks))
    model.words.requires_grad_(False)
    _, up, *others, _, totals = AutoBCOS(model).summary().splitlines()
    assert up.split("  ")[0] == "layers.*.up.weight (32)"
    assert len(others) == 3
    assert totals.startswith(f"whitened: {32 * 2 * 64 * 256:,} (99.0%)")
    assert totals.endswith("frozen, and not counted: 64,000")


def test_a_run_that_was_stored_with_other_roles_goes_on_with_them():
    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            x = torch.linspace(-1, 1, 20).view(4, 5)
            (model.actor(x).square().sum() + model.critic(x).sum()).backward()
            optimizer.step()

    torch.manual_seed(0)
    old, new = (MODELS["actor and critic"][0]() for _ in range(2))
    unbroken = BCOS(param_groups(old, direction="whitened", head=old.critic[1]))  # as in 0.2.0
    train(old, unbroken)
    checkpoint = unbroken.state_dict()
    new.load_state_dict(old.state_dict())
    for _ in range(2):  # the second time, from its own checkpoint
        resumed = BCOS(param_groups(new, direction="whitened"))
        resumed.load_state_dict(checkpoint)
        train(old, unbroken)
        train(new, resumed)
        checkpoint = resumed.state_dict()
    assert all(map(torch.equal, old.parameters(), new.parameters()))
