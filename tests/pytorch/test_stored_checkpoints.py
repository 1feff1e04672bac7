"""What was stored in formats 2 and 3 opens whole, and steps on as the formulas say."""

import copy
import gzip
import io
import pickle
import sys
import tarfile
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reference import MatrixReference, Reference
from stored_checkpoints import (
    FAMILIES,
    NETWORK_RULES,
    RULES,
    SCHEDULED_MOMENTUM,
    SETTINGS,
    STEPS,
    STORAGES,
    every_rule,
    gradients,
    network,
    optimizer_of,
    schedule_momentum,
    train,
)
from support import assert_identical, params_of
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

from stochapprox.optim import BCOS, param_groups, quantize_weights

STORED = Path(__file__).parent.with_name("stored")
VARIANTS = [*NETWORK_RULES, "BCOS, scheduled", "BCOS, clipped"]
FOLDERS = [f"{name}, {form}" for name in VARIANTS for form in ("nested", "flat")]
FOLDERS += [f"{name}, FSDP2" for name in NETWORK_RULES if name != "whitened by names"]


@cache
def checkpoints(name="checkpoints", version=2):
    content = gzip.decompress((STORED / f"{name}-{version}.pt.gz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=True)


@cache
def pickles():
    return pickle.loads(gzip.decompress((STORED / "optimizers-2.pickle.gz").read_bytes()))


def array(tensor):
    """A complex one gains a last axis for its parts."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.detach().double().numpy().copy()


def momentum_in(state):
    """By the manual's formula, if it is in 8 bits."""
    stored = array(state["momentum"])
    if "momentum_scale" not in state:
        return stored
    codes = stored.reshape(len(stored), -1)
    scales = array(state["momentum_scale"]).repeat(64, axis=1)[:, : codes.shape[1]]
    e, f = np.divmod(abs(codes), 16)
    return (np.sign(codes) * scales * (2**e * (1 + f / 16) - 1) / 247).reshape(stored.shape)


def coordinate_step(x, state, gradient, settings):
    reference = Reference(x, **settings)
    reference.t = state["step"]
    if "momentum" in state:
        reference.m = momentum_in(state)
    if "second_moment" in state:
        reference.v = array(state["second_moment"]).ravel()[reference.block_of].reshape(x.shape)
    if "signal" in state:
        reference.t, reference.q, mean_square = array(state["signal"])
        reference.s = np.sqrt(min(1, mean_square / reference.q))
    if "row_moment" in state:
        reference.r = array(state["row_moment"]).reshape(-1, 1)
        reference.c = array(state["column_moment"]).reshape(1, -1)
    return reference.step(gradient)


def matrix_step(x, state, gradient, settings):
    layout, parts = settings.pop("layout", "out in"), settings.pop("parts", None)

    def matrices(values):
        """A view with the axes (stack, outputs, inputs)."""
        stack = values if layout.startswith("stack") else values.reshape(1, len(values), -1)
        return stack.swapaxes(1, 2) if layout.endswith("out") else stack

    result = x.copy()
    xs, ms, gs = map(matrices, (result, momentum_in(state), gradient))
    for index in range(len(xs)):
        for part, ends in enumerate(pairwise(accumulate(parts or [xs.shape[1]], initial=0))):
            rows = index, slice(*ends)
            reference = MatrixReference(xs[rows], **settings)
            reference.averages = {
                "m": ms[rows],
                "r": array(state["output_moment"])[rows][:, None],
                "c": array(state["input_moment"])[index, part][None],
            }
            if "direction_moment" in state:
                reference.averages["v"] = array(state["direction_moment"])[rows][:, None]
            xs[rows] = reference.step(gs[rows])
    return result


def assert_steps_on(params, optimizer, weights, states, rules, **changed):
    """The next step is the reference's, from the stored weights and state."""
    train(params, optimizer, [STEPS])
    for name, gradient in gradients(weights, STEPS).items():
        settings = SETTINGS | rules[name] | changed
        is_whitened = settings.get("direction") == "whitened"
        is_orthogonalised = is_whitened or settings.get("direction") == "spectral"
        if is_whitened:
            del settings["direction"]
        if gradient.is_complex():
            settings["real_parts"] = True
        step = matrix_step if settings.pop("factored", is_whitened) else coordinate_step
        before, actual = array(weights[name]), array(params[name])
        expected = step(before, states[name], array(gradient), settings)
        dtype = gradient.dtype.to_real()
        if is_orthogonalised and dtype != torch.float64:
            # Its products may be in bfloat16, which on matrices this small cost a fifth of a step.
            miss = np.linalg.norm(actual - expected) / np.linalg.norm(expected - before)
            assert miss < 0.3, name
        elif dtype.itemsize == 2:  # rounded at random, to either neighbour
            spacing = torch.finfo(dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=spacing, atol=1e-5, err_msg=name)
        else:
            tolerance = 1e-5 if dtype == torch.float32 else 1e-9
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def assert_holds(optimizer, params, states):
    checkpoint = optimizer.state_dict()
    assert_identical(states_by_name(checkpoint, optimizer, params), states)


def states_by_name(checkpoint, optimizer, params):
    keys = [key for group in checkpoint["param_groups"] for key in group["params"]]
    key_of = dict(zip(params_of(optimizer), keys, strict=True))
    return {name: checkpoint["state"][key_of[param]] for name, param in params.items()}


def assert_resumes(model, optimizer, stored, rules, **changed):
    params = dict(model.named_parameters())
    model.load_state_dict(stored["weights"])
    optimizer.load_state_dict(stored["optimizer"])
    states = states_by_name(stored["optimizer"], optimizer, params)
    assert_holds(optimizer, params, states)
    assert_steps_on(params, optimizer, stored["weights"], states, rules, **changed)


def fresh(case):
    """A network, an optimizer at its default settings, the rules, and any change of β."""
    name, *options = case.split(", ")
    model = network(name)
    optimizer = optimizer_of(model, name)
    if "scheduled" in options:
        schedule_momentum(optimizer)
    if "clipped" in options:
        optimizer.release_gradients(clip=True)
    changed = {"beta": SCHEDULED_MOMENTUM} if {"scheduled", "edited"} & set(options) else {}
    return model, optimizer, NETWORK_RULES[name], changed


EVERY_RULE = {2: checkpoints()["rules"], 3: checkpoints(version=3)}


@pytest.mark.parametrize(
    ("version", "storage"),
    [(version, each) for version in EVERY_RULE for each in EVERY_RULE[version]],
)
def test_a_checkpoint_of_every_rule_resumes(version, storage):
    dtype, state_dtype = STORAGES[storage]
    model = every_rule(dtype)
    groups = [{"params": [param]} for param in model.parameters()]
    optimizer = BCOS(groups, state_dtype=state_dtype, backend="portable")
    rules = {name: rule for name, (_, rule) in RULES.items()}
    assert_resumes(model, optimizer, EVERY_RULE[version][storage], rules)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_that_combines_new_and_old_settings_resumes(family):
    dtype, state_dtype, shapes_and_rules = FAMILIES[family]
    model = every_rule(dtype, shapes_and_rules)
    rules = {name: rule for name, (_, rule) in shapes_and_rules.items()}
    groups = [{"params": [param]} for param in model.parameters()]
    for group, rule in zip(groups, rules.values(), strict=True):
        if callable(rule.get("direction")):  # a checkpoint holds no functions
            group |= {"mode": "m", "direction": rule["direction"]}
    optimizer = BCOS(groups, state_dtype=state_dtype, backend="portable")
    assert_resumes(model, optimizer, checkpoints("families")[family], rules)


@pytest.mark.parametrize(
    "case", [*VARIANTS, "whitened, scheduled", "whitened, clipped", "whitened, replicated"]
)
def test_a_checkpoint_of_a_network_resumes(case):
    model, optimizer, rules, changed = fresh(case)
    assert_resumes(model, optimizer, checkpoints()["network"][case], rules, **changed)


def test_the_usual_norm_goes_on_averaging():
    model, optimizer, _, _ = fresh("whitened, clipped")
    params = dict(model.named_parameters())
    optimizer.load_state_dict(checkpoints()["network"]["whitened, clipped"]["optimizer"])
    train(params, optimizer, [STEPS])
    for name, state in states_by_name(optimizer.state_dict(), optimizer, params).items():
        norms = [gradients(params, step)[name].norm().item() for step in range(STEPS + 1)]
        assert state["usual_norm"].tolist() == pytest.approx([len(norms), np.mean(norms)])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    path = tmp_path_factory.mktemp("distributed")
    with tarfile.open(STORED / "distributed-2.tar.xz") as archive:
        archive.extractall(path, filter="data")
    return path


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("case", FOLDERS)
def test_a_distributed_checkpoint_loads_into_a_new_optimizer(case, folders):
    """That loader asks the folder for each key of the new optimizer, so none may be added."""
    model, optimizer, rules, changed = fresh(case)
    options = StateDictOptions(flatten_optimizer_state_dict=case.endswith("flat"))
    weights, state = get_state_dict(model, optimizer, options=options)
    loaded = {"model": weights, "optimizer": state}
    dcp.load(loaded, checkpoint_id=folders / case)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=options,
    )
    params, stored = dict(model.named_parameters()), checkpoints()["folders"][case]
    assert_holds(optimizer, params, stored["state"])
    assert_steps_on(params, optimizer, stored["weights"], stored["state"], rules, **changed)


@pytest.mark.parametrize(
    "case",
    [
        "drop-in in int8",
        "whitened in int8",
        "BCOS, Lightning",
        "whitened, Lightning",
        "BCOS, Lightning, scheduled",
        "BCOS, Lightning, edited",  # "beta" was set after the last step, so "momentum" lags it
    ],
)
def test_a_pickled_optimizer_steps_on(case):
    """With Lightning imported, the release showed β under "momentum" too."""
    stored, (_, _, rules, changed) = pickles()[case], fresh(case)
    params, optimizer = pickle.loads(stored["pickle"])
    assert_holds(optimizer, params, stored["state"])
    assert_steps_on(params, optimizer, stored["weights"], stored["state"], rules, **changed)


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("group_of_one")
def test_a_zero_redundancy_checkpoint_resumes():
    """Two processes wrote it, with Lightning imported."""
    stored = torch.load(STORED / "zero-redundancy-2.pt", weights_only=True)
    model = network()
    params = dict(model.named_parameters())
    optimizer = ZeroRedundancyOptimizer(param_groups(model), BCOS, backend="portable")
    states = copy.deepcopy(states_by_name(stored["optimizer"], optimizer, params))
    model.load_state_dict(stored["weights"])
    optimizer.load_state_dict(stored["optimizer"])  # which may share the checkpoint's memory
    assert_holds(optimizer.optim, params, states)
    assert_steps_on(params, optimizer, stored["weights"], states, NETWORK_RULES["BCOS"])


@pytest.mark.parametrize("writer", ["pickle", "torch.save"])
@pytest.mark.parametrize(("direction", "name"), [(None, "BCOS"), ("whitened", "whitened")])
def test_stored_groups_build_the_optimizer_that_they_built(direction, name, writer):
    content = pickles()[f"groups, {direction}"][writer]
    if writer == "pickle":
        groups = pickle.loads(content)
    else:
        groups = torch.load(io.BytesIO(content), weights_only=True)
    named = {n: p for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)}
    params = {each: named[each] for each in NETWORK_RULES[name]}
    assert_identical(params, dict(network().named_parameters()))
    assert ["down.bias", "4"] in [line.split()[:2] for line in str(groups).splitlines()]

    optimizer = BCOS(groups, backend="portable", **SETTINGS)
    train(params, optimizer, range(STEPS))
    stored = checkpoints()["network"][name]
    states = states_by_name(stored["optimizer"], optimizer, params)
    assert_steps_on(params, optimizer, stored["weights"], states, NETWORK_RULES[name])


def test_the_state_of_a_quantized_model_loads():
    """PyTorch refuses to pickle such a model, so this is its only stored form."""
    model, exact = quantize_weights(network(), bits=3), network().qkv.weight.detach()
    for param in model.parameters():
        param.detach().zero_()
    model.load_state_dict(checkpoints()["quantized"])
    pitch = exact.abs().amax(dim=1, keepdim=True) / 3
    torch.testing.assert_close(model.qkv.weight, (exact / pitch).round() * pitch)
