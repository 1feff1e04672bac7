"""Saving and loading, of our own checkpoints and other implementations'."""

import copy

import numpy as np
import pytest
import torch
from reference import Reference
from support import (
    MODES,
    assert_follows,
    assert_identical,
    each_pair,
    feed,
    model_loss,
    noise,
    parameter,
    params_of,
    small_model,
    snapshot,
    through_disk,
)
from torch.distributed.checkpoint import state_dict as distributed

from stochapprox.optim import BCOS, param_groups

PUBLISHED = ["g", "m", "c", "c-full"]
STATES = [
    *({"mode": mode} for mode in MODES),
    {"mode": "m", "backend": "portable"},
    {"mode": "ratio", "block": 5, "decoupled_weight_decay": False},
    {"spectral": True},
    {"signal_fraction": True},
]


@pytest.mark.parametrize(
    ("settings", "dtype", "stop"),
    [
        *((settings, torch.float32, stop) for settings in STATES for stop in (0, 4)),
        *((settings, torch.float64, 1) for settings in STATES),
        *(
            pytest.param(settings, dtype, 4, marks=pytest.mark.slow)
            for settings in STATES
            for dtype in (torch.bfloat16, torch.float16)
            if settings.get("mode") not in ("g", "c", "c-full")  # "m" keeps all that they do
        ),
    ],
    ids=str,
)
def test_resumed_run_is_bit_identical(settings, dtype, stop):
    def build(spectral=False, **settings):
        model = small_model(dtype)
        optimizer = BCOS(param_groups(model, spectral=spectral), **settings)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 10)

    def train(model, optimizer, scheduler, steps):
        for step in steps:
            optimizer.zero_grad()
            model_loss(model, step).backward()
            optimizer.step()
            scheduler.step()

    unbroken, first, second = (build(**settings) for _ in range(3))
    train(*unbroken, range(8))
    train(*first, range(stop))
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(through_disk(source.state_dict()))
    train(*second, range(stop, 8))
    assert_identical(snapshot(second[1]), snapshot(unbroken[1]))


def test_settings_come_from_the_checkpoint_but_the_backend_does_not():
    saved = BCOS([parameter((3,))], lr=np.float64(0.5), mode="g", block=np.int64(2), backend="cpu")
    feed(saved, range(2))
    loaded = BCOS([parameter((3,))], backend="portable")
    loaded.load_state_dict(through_disk(saved.state_dict()))
    assert loaded.state_dict()["param_groups"] == [
        {
            "params": [0],
            "format_version": 3,
            "state_dtype": None,
            "lr": 0.5,
            "beta": 0.9,
            "beta2": None,
            "eps": 1e-6,
            "weight_decay": 0.1,
            "decoupled_weight_decay": True,
            "maximize": False,
            "mode": "g",
            "block": 2,
            "signal_fraction": False,
            "direction": None,
            "backend": "portable",
        }
    ]


def test_loaded_state_is_a_copy_in_the_parameters_dtype_and_layout():
    saved = BCOS([parameter((2, 3, 4, 5))], mode="m")
    feed(saved, range(2))
    before = snapshot(saved)
    param = parameter((2, 3, 4, 5), dtype=torch.float32)
    param.data = param.data.to(memory_format=torch.channels_last)
    for loaded in (BCOS([parameter((2, 3, 4, 5))]), BCOS([param])):
        loaded.load_state_dict(saved.state_dict())
        momentum = loaded.state_dict()["state"][0]["momentum"].clone()
        feed(loaded, [2])
    assert_identical(snapshot(saved), before)
    assert_identical(momentum, before[1]["state"][0]["momentum"].float())
    assert momentum.stride() == param.stride()


def test_users_hooks_see_the_whole_checkpoint():
    optimizer, seen = BCOS([parameter((3,))]), []
    feed(optimizer, [0])
    optimizer.register_state_dict_post_hook(lambda _, checkpoint: {"wrapped": checkpoint})
    optimizer.register_load_state_dict_pre_hook(lambda _, checkpoint: checkpoint["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [1]


@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint_helpers(flatten):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=flatten)
    models = [small_model(), small_model()]
    first, second = (BCOS(param_groups(model), mode="m") for model in models)
    feed(first, range(2))
    checkpoint = distributed.get_optimizer_state_dict(models[0], first, options=options)
    models[1].load_state_dict(models[0].state_dict())
    distributed.set_optimizer_state_dict(models[1], second, checkpoint, options=options)
    for optimizer in (first, second):
        feed(optimizer, range(2, 4))
    assert_identical(params_of(second), params_of(first))


def adamw_checkpoint(checkpoint):
    adamw = torch.optim.AdamW(param_groups(small_model()))
    feed(adamw, [0])
    checkpoint.update(adamw.state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c.pop("state"), "pass what optimizer.state_dict"),
        (lambda c: c["param_groups"].reverse(), "'0.weight' has another position"),
        (lambda c: c["param_groups"].pop(), "has 1 parameter groups and the optimizer 2"),
        (lambda c: c["param_groups"][1]["params"].pop(), "group 1 has 4 parameters"),
        (lambda c: c["param_groups"][1]["param_names"].reverse(), "'0.bias' has another position"),
        (lambda c: c["param_groups"][1].update(format_version=4), "version 4.*upgrade"),
        (lambda c: c["param_groups"][1].update(beta=2.0), "beta must be.*group 1"),
        (lambda c: c["param_groups"][1].pop("eps"), "group 1 lacks the setting 'eps'"),
        (lambda c: c["param_groups"][1].update(mode="m"), "'0.bias'.*mode 'm', keep"),
        (lambda c: c["state"][7].update(momentum=torch.zeros(1)), r"'4.bias'.*shape \(1,\)"),
        (lambda c: c["state"][7].update(momentum=[0.0] * 3), "'4.bias'.*not a dense tensor"),
        (lambda c: c["state"][7].update(momentum=torch.zeros(3) * 1j), "'4.bias'.*complex64"),
        (lambda c: c["state"][7].pop("step"), "'4.bias'.*step count"),
        (lambda c: c["state"].update({99: {}}), r"state for \[99\]"),
        (adamw_checkpoint, "not written by a BCOS optimizer"),
    ],
)
def test_misfit_is_named_and_changes_nothing(spoil, message):
    optimizer = BCOS(param_groups(small_model()))
    feed(optimizer, range(2))
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["param_groups"][0]["lr"] = 0.5
    feed(optimizer, [2])
    before = snapshot(optimizer)
    spoil(checkpoint)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.slow
@each_pair(mode=PUBLISHED, beta2=[None, 0.95], decoupled=[True, False], maximize=[False, True])
def test_continues_pytorch_optimizers_run(mode, beta2, decoupled, maximize):
    import pytorch_optimizer

    peer = pytorch_optimizer.BCOS(
        [parameter((9,))],
        lr=0.05,
        beta=0.8,
        beta2=beta2,
        weight_decay=0.3,
        weight_decouple=decoupled,
        eps=1e-3,
        mode=mode[0],
        simple_cond=mode == "c",
        maximize=maximize,
        foreach=False,
    )
    feed(peer, range(3))
    optimizer = BCOS(copy.deepcopy(params_of(peer)), mode=mode, maximize=maximize)
    optimizer.load_state_dict(through_disk(peer.state_dict()))
    (param,) = params_of(optimizer)
    reference = Reference(param.detach(), 0.05, 0.8, beta2, 1e-3, 0.3, decoupled, maximize, mode)
    for name, tensor in peer.state_dict()["state"][0].items():
        setattr(reference, name, tensor.clone().numpy())
    for step in range(3, 7):
        for each in (peer, optimizer):
            feed(each, [step])
        reference.step(param.grad)
        assert_follows(param, reference)
    if mode in ("g", "m"):  # its mode c departs from the formula; see test_formulas.py
        assert_follows(params_of(peer)[0], reference)
    assert optimizer.state_dict()["state"][0]["step"] == 7


def authors_checkpoint(mode, **extra):
    """Their groups and state, which hold neither the mode nor the kind of decay."""
    tensors = {"m": noise((9,), 1), "v": noise((9,), 2).square()}
    names = {"g": "v", "m": "mv"}.get(mode, "m")
    group = {"lr": 0.05, "beta": 0.8, "eps": 1e-3, "wd": 0.3, "params": [0], **extra}
    return {"state": {0: {name: tensors[name] for name in names}}, "param_groups": [group]}


@each_pair(
    mode=PUBLISHED,
    extra=[{}, {"beta2": None}, {"beta2": 0.95, "initial_lr": 0.1}],
    decoupled=[True, False],
)
def test_continues_the_authors_run(mode, extra, decoupled):
    param, checkpoint = parameter((9,)), authors_checkpoint(mode, **extra)
    unstored = {"mode": mode, "decoupled_weight_decay": decoupled}
    optimizer = BCOS([param], **unstored)
    optimizer.load_state_dict(checkpoint)
    reference = Reference(param.detach(), 0.05, 0.8, extra.get("beta2"), 1e-3, 0.3, **unstored)
    for name, tensor in checkpoint["state"][0].items():
        setattr(reference, name, tensor.numpy())
    for step in range(4):
        feed(optimizer, [step])
        reference.step(param.grad)
        assert_follows(param, reference)
    assert optimizer.param_groups[0].get("initial_lr") == extra.get("initial_lr")


@pytest.mark.parametrize(
    ("saved_mode", "settings", "remedy"),
    [
        ("g", {}, "mode='g'"),
        ("m", {}, "mode='m'"),
        ("c", {"mode": "m"}, "mode='c' or mode='c-full'"),
        ("c", {"signal_fraction": True}, "signal_fraction=False"),
        ("c", {"block": "row"}, "block='coordinate'"),
    ],
)
def test_foreign_checkpoint_of_another_mode(saved_mode, settings, remedy):
    with pytest.raises(ValueError, match=remedy):
        BCOS([parameter((9,))], **settings).load_state_dict(authors_checkpoint(saved_mode))
