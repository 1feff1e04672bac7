"""What AdamW's users rely on."""

import copy
import pickle

import pytest
import torch
from reference import Reference
from support import (
    assert_follows,
    assert_identical,
    each_backend,
    each_mode,
    feed,
    model_loss,
    noise,
    parameter,
    params_of,
    small_model,
    snapshot,
)
from torch import nn
from torch.optim import lr_scheduler as schedulers

from stochapprox.optim import BCOS, AutoBCOS, param_groups


@pytest.mark.parametrize(
    ("settings", "elements"),
    [
        ({"mode": "c"}, 600),
        ({"mode": "c-full"}, 600),
        ({"mode": "g"}, 600),
        ({"signal_fraction": True}, 600 + 3),
        ({"mode": "m"}, 1200),
        ({"mode": "c", "block": "row"}, 600),
        ({"mode": "g", "block": "tensor"}, 1),
        ({"mode": "ratio", "block": 7}, 600 + 86),
        ({"mode": "m", "block": "row", "direction": "spectral"}, 600 + 20),
    ],
)
def test_state_size(settings, elements):
    param = parameter((20, 30))
    optimizer = BCOS([param], **settings)
    feed(optimizer, range(3))
    values = optimizer.state[param].values()
    assert sum(value.numel() for value in values if torch.is_tensor(value)) == elements


@each_backend
def test_each_group_has_its_own_settings(backend):
    all_settings = [
        {"lr": 0.1, "mode": "g", "beta": 0.5},
        {"lr": 0.01, "eps": 0.1, "maximize": True},
        {"mode": "m", "beta2": 0.99, "decoupled_weight_decay": False, "block": 3},
    ]
    params = [parameter((7,), seed) for seed in range(3)]
    groups = [{"params": [p], **settings} for p, settings in zip(params, all_settings, strict=True)]
    references = [Reference(p.detach(), **s) for p, s in zip(params, all_settings, strict=True)]
    optimizer = BCOS(groups[:2], backend=backend)
    for step in range(8):
        if step == 3:
            optimizer.add_param_group(groups[2])
        if step == 6:
            groups[0]["beta"] = references[0].beta = 0.8
        feed(optimizer, [step])
        for param, reference in zip(params_of(optimizer), references, strict=False):
            reference.step(param.grad)
            assert_follows(param, reference)


def test_named_and_unnamed_groups_mix():
    optimizer = BCOS(param_groups(small_model()))
    extra = parameter((2,))
    optimizer.add_param_group({"params": extra})
    feed(optimizer, [0])
    assert optimizer.state[extra]["step"] == 1


def test_closure_and_hooks():
    param = parameter((3,))
    optimizer, events = BCOS([param], lr=0.1), []
    reference = Reference(param.detach(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert loss.item() == pytest.approx((reference.x**2).sum())
    reference.step(2 * reference.x)
    assert_follows(param, reference)
    assert events == ["before", "closure", "after"]


SCHEDULERS = {
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o)]),
    "ConstantLR": schedulers.ConstantLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 8),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=3),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.7),
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: step / 4),  # starts at lr=0
    "LinearLR": schedulers.LinearLR,
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.8),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=10),
    "PolynomialLR": schedulers.PolynomialLR,
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.5)], [3]
    ),
    "StepLR": lambda o: schedulers.StepLR(o, 3),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # PyTorch 2.8's SequentialLR warns itself
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_schedulers_steer_it_as_they_steer_adamw(name, tensor_lr):
    param = parameter((5,))
    optimizer = BCOS([param], lr=torch.tensor(0.1, dtype=torch.float64) if tensor_lr else 0.1)
    adamw = torch.optim.AdamW([parameter((1,))], lr=copy.deepcopy(optimizer.defaults["lr"]))
    pair = SCHEDULERS[name](optimizer), SCHEDULERS[name](adamw)
    reference = Reference(param.detach())
    for step in range(8):
        feed(optimizer, [step])
        adamw.step()
        reference.lr, reference.beta = (
            float(adamw.param_groups[0]["lr"]),
            adamw.param_groups[0]["betas"][0],
        )
        reference.step(param.grad)
        assert_follows(param, reference)
        for scheduler in pair:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: schedulers.LinearLR(o, end_factor=0.0, total_iters=100),
        lambda o: schedulers.OneCycleLR(o, 1e-2, total_steps=100, anneal_strategy="linear"),
    ],
)
def test_scheduler_that_ends_below_zero(schedule):
    optimizer = BCOS([parameter((2,))])
    scheduler = schedule(optimizer)
    for step in range(100):
        feed(optimizer, [step])
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 101


@each_backend
def test_grad_scaler_skips_leave_no_trace(backend):
    scaled, plain = small_model(), small_model()
    optimizer, twin = (BCOS(model.parameters(), backend=backend) for model in (scaled, plain))
    scaler = torch.amp.GradScaler("cpu")
    for step in range(6):
        overflow = step in (0, 3)
        optimizer.zero_grad()
        scaler.scale(model_loss(scaled, step) * (torch.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if not overflow:
            twin.zero_grad()
            model_loss(plain, step).backward()
            twin.step()
        assert_identical(snapshot(optimizer), snapshot(twin))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "backend"), [(BCOS, "cpu"), (BCOS, "portable"), (AutoBCOS, "auto")]
)
def test_torch_compile_changes_nothing_and_never_recompiles(kind, backend):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    def train(compile_step):
        model = small_model()
        optimizer = kind(param_groups(model), backend=backend)
        scheduler = schedulers.ExponentialLR(optimizer, 0.9)

        def step(inputs):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = compile_step(step)
        for index in range(12):
            step(noise((8, 5), index, torch.float32))
            scheduler.step()
        return snapshot(optimizer)

    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert_identical(train(torch.compile(backend=record)), train(lambda step: step))
    assert len(graphs) == 1


@pytest.mark.slow
def test_step_itself_can_be_compiled():
    plain, compiled = BCOS([parameter((9,))]), BCOS([parameter((9,))])
    compiled.step = torch.compile(compiled.step)
    for optimizer in (plain, compiled):
        feed(optimizer, range(3))
    assert_identical(snapshot(compiled), snapshot(plain))


@each_backend
def test_parameters_step_only_when_they_have_a_gradient(backend):
    params = [parameter((4,), seed) for seed in range(4)]
    references = [Reference(param.detach()) for param in params]
    optimizer = BCOS(params, backend=backend)
    for step, active in enumerate(
        [[], [0], [0], [0], [1], [1], [0, 1], [0, 1], [0, 2], [], [1, 2]]
    ):
        optimizer.zero_grad()
        for index in active:
            params[index].grad = noise((4,), 10 * step + index)
            references[index].step(params[index].grad)
        optimizer.step()
        for param, reference in zip(params, references, strict=True):
            assert_follows(param, reference)
    assert params[3] not in optimizer.state


@each_backend
def test_tied_weight_listed_twice_takes_one_step(backend):
    param = parameter((4,))
    reference = Reference(param.detach())
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = BCOS([("embedding", param), ("head", param)], backend=backend)
    feed(optimizer, [0])
    reference.step(param.grad)
    assert_follows(param, reference)
    assert optimizer.param_groups[0]["param_names"] == ["embedding"]


@each_mode
@each_backend
@pytest.mark.parametrize("block", ["coordinate", "row"])
def test_gradients_are_left_alone(mode, backend, block):
    param = parameter((4, 3))
    settings = {"maximize": True, "decoupled_weight_decay": False, "block": block}
    optimizer = BCOS([param], mode=mode, backend=backend, **settings)
    param.grad = grad = noise((4, 3), 1)
    version = grad._version
    for _ in range(3):
        optimizer.step()
    assert param.grad is grad
    assert grad._version == version
    assert_identical(grad, noise((4, 3), 1))


@each_backend
def test_autograd_notices_the_update(backend):
    param = parameter((4,))
    optimizer = BCOS([param], backend=backend)
    feed(optimizer, range(3))
    loss = param.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_mode
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_continue_independently(mode, clone):
    optimizer = BCOS(param_groups(small_model()), mode=mode)
    feed(optimizer, range(3))
    duplicate, before = clone(optimizer), snapshot(optimizer)
    feed(duplicate, range(3, 6))
    assert_identical(snapshot(optimizer), before)
    feed(optimizer, range(3, 6))
    assert_identical(snapshot(duplicate), snapshot(optimizer))
    duplicate.add_param_group({"params": [parameter((2,))]})
    assert duplicate.param_groups[-1]["mode"] == mode


def test_lazy_modules():
    layer = nn.LazyLinear(2)
    optimizer = BCOS(layer.parameters(), lr=0.1, weight_decay=0, eps=0)
    layer(torch.ones(1, 3)).sum().backward()
    before = layer.weight.detach().clone()
    optimizer.step()
    torch.testing.assert_close(layer.weight.data, before - 0.1)


@each_mode
@each_backend
def test_a_dry_step_does_not_use_up_the_seeding(mode, backend):
    """torch.distributed.checkpoint takes one, at lr=0 with zero gradients, to create the state."""
    param = parameter((4,))
    settings = {"mode": mode, "decoupled_weight_decay": False}
    optimizer = BCOS([param], lr=0.0, backend=backend, **settings)
    reference = Reference(param.detach(), lr=0.1, **settings)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert optimizer.state[param]
    optimizer.param_groups[0]["lr"] = 0.1
    for step in range(2):
        feed(optimizer, [step])
        reference.step(param.grad)
        assert_follows(param, reference)
