"""Bad input is named, with a remedy, before anything changes."""

import math

import numpy as np
import pytest
import torch
from support import assert_identical, feed, parameter, snapshot
from torch import nn

from stochapprox.optim import BCOS

BAD_SETTINGS = [
    ({"lr": math.nan}, ValueError, "lr must be"),
    ({"lr": math.inf}, ValueError, "lr must be finite"),
    ({"lr": "1e-3"}, TypeError, "lr must be a single number, not '1e-3'"),
    ({"lr": torch.ones(2)}, ValueError, "lr must be a single number"),
    ({"beta": 1}, ValueError, "beta must be at least 0 and below 1"),
    ({"beta": (0.9, 0.999)}, TypeError, "beta and beta2"),
    ({"beta2": 1.5, "mode": "m"}, ValueError, "beta2 must be"),
    ({"beta2": 0.9, "mode": "c-full"}, ValueError, "no meaning in mode 'c-full'"),
    ({"beta2": 0.9, "mode": "ratio"}, ValueError, "no meaning in mode 'ratio'"),
    ({"eps": -1e-8}, ValueError, "eps must be"),
    ({"weight_decay": None}, TypeError, "weight_decay must be"),
    ({"maximize": "false"}, TypeError, "maximize must be True or False"),
    ({"decoupled_weight_decay": None}, TypeError, "decoupled_weight_decay must be"),
    ({"mode": "C"}, ValueError, "mode must be one of 'g', 'm', 'c', 'c-full'"),
    ({"backend": "cuda"}, ValueError, "backend must be one of 'auto', 'cpu', 'triton', 'portable'"),
    ({"block": 0}, ValueError, "block must be"),
    ({"block": True}, ValueError, "block must be"),
    ({"block": 2.5}, ValueError, "block must be"),
    ({"block": "column"}, ValueError, "block must be"),
    ({"signal_fraction": 0.5}, TypeError, "signal_fraction must be True or False"),
    ({"signal_fraction": True, "mode": "g"}, ValueError, "'g' has no momentum"),
    ({"signal_fraction": True, "mode": "ratio"}, ValueError, "already scales its step"),
    ({"signal_fraction": True, "mode": "m", "direction": abs}, ValueError, "transformed direction"),
    ({"direction": "muon"}, ValueError, "direction must be"),
    ({"direction": "spectral"}, ValueError, "cannot follow another direction: use mode='m'"),
    ({"direction": torch.sign, "mode": "c-full"}, ValueError, "cannot follow another direction"),
]
BAD_ONLY_IN_GROUPS = [
    ({"betas": (0.9, 0.95)}, ValueError, "BCOS takes 'beta' and 'beta2', and DropInBCOS"),
    ({"amsgrad": True}, ValueError, "no setting 'amsgrad'"),
    ({"wd": 0.0}, ValueError, "no setting 'wd': set 'weight_decay'"),
    ({"momentum": 1.0}, ValueError, "momentum must be"),
    ({"direction": "spectral", "mode": "m"}, ValueError, "0 of group \\d.*needs a matrix"),
]


def trained_pair():
    optimizer = BCOS([{"params": [parameter((3,), seed)]} for seed in range(2)])
    feed(optimizer, range(3))
    return optimizer


@pytest.mark.parametrize(("settings", "error", "message"), BAD_SETTINGS)
def test_constructor_refuses(settings, error, message):
    with pytest.raises(error, match=message):
        BCOS([parameter((3,))], **settings)


@pytest.mark.parametrize(
    ("settings", "error", "message"), [*BAD_SETTINGS[::5], *BAD_ONLY_IN_GROUPS]
)
def test_refused_group_is_not_added(settings, error, message):
    """The constructor adds its groups in the same way, so a few of its faults are enough."""
    optimizer = trained_pair()
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": [parameter((3,))], **settings})
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("settings", "error", "message"), BAD_SETTINGS + BAD_ONLY_IN_GROUPS)
def test_setting_spoilt_later_stops_the_whole_step(settings, error, message):
    optimizer = trained_pair()
    before = snapshot(optimizer)
    optimizer.param_groups[1] = (original := optimizer.param_groups[1]) | settings
    with pytest.raises(error, match=message) as raised:
        optimizer.step()
    assert "group 1" in str(raised.value)
    optimizer.param_groups[1] = original
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("lr", [-1, -1e-9, torch.tensor(-1.0)])
def test_negative_rate_is_refused_at_the_start(lr):
    with pytest.raises(ValueError, match="lr must be at least 0"):
        BCOS([parameter((3,))], lr)
    with pytest.raises(ValueError, match="lr must be at least 0"):
        trained_pair().add_param_group({"params": [parameter((3,))], "lr": lr})


def test_numbers_of_other_types_give_the_same_result():
    clean = BCOS([parameter((9,))], lr=0.25, beta=0.5, weight_decay=1.0, block=4, maximize=True)
    mixed = BCOS(
        [parameter((9,))],
        lr=torch.tensor([0.25]),
        beta=np.float32(0.5),
        weight_decay=1,
        block=np.int64(4),
        maximize=np.True_,
    )
    for optimizer in (clean, mixed):
        feed(optimizer, range(3))
    assert_identical(snapshot(mixed)[0], snapshot(clean)[0])


@pytest.mark.parametrize("steps_before", [0, 3])
def test_sparse_gradient(steps_before):
    model = nn.ModuleDict({"dense": nn.Linear(2, 2), "words": nn.Embedding(5, 2, sparse=True)})
    optimizer = BCOS(model.named_parameters())
    feed(optimizer, range(steps_before))
    optimizer.zero_grad()
    model["dense"](model["words"](torch.tensor([1]))).sum().backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"'words.weight' has a sparse gradient.*sparse=False"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("tensor", "backend", "message"),
    [
        (torch.zeros(2, device="meta"), "cpu", "it is on meta: use backend='auto'"),
        (torch.zeros(2, dtype=torch.float8_e4m3fn), "auto", "float8"),
        (torch.zeros(1).expand(3), "auto", "is expanded"),
        (torch.eye(2).to_sparse(), "auto", "is sparse"),
        (torch.zeros(2, dtype=torch.complex64).conj(), "auto", "conjugate"),
    ],
)
def test_parameter_that_cannot_be_stepped(tensor, backend, message):
    with pytest.raises(ValueError, match=f"parameter 'odd' .*{message}"):
        BCOS([("odd", nn.Parameter(tensor))], backend=backend)


def test_parameter_in_two_groups():
    param = parameter((2,))
    with pytest.raises(ValueError, match="'head' appears in more than one parameter group"):
        BCOS([{"params": [("embedding", param)]}, {"params": [("head", param)]}])


@pytest.mark.parametrize("new_gradient", [False, True])
def test_resized_parameter(new_gradient):
    optimizer = trained_pair()
    (param,) = optimizer.param_groups[1]["params"]
    param.data = torch.zeros(50, dtype=torch.float64)
    if new_gradient:
        param.grad = torch.ones_like(param)
    before = optimizer.param_groups[0]["params"][0].clone()
    with pytest.raises(ValueError, match=r"parameter 0 of group 1 .*shape \(3,\)"):
        optimizer.step()
    assert_identical(optimizer.param_groups[0]["params"][0], before)


def test_mode_changed_to_one_with_other_state():
    optimizer = trained_pair()
    optimizer.param_groups[1]["mode"] = "m"
    with pytest.raises(ValueError, match=r"mode 'm', keep.*del optimizer.state"):
        optimizer.step()
