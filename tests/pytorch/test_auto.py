"""AutoBCOS: its estimate against the formula, what it withstands, and what it refuses."""

import copy
import gc
import math
import pickle
import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import MatrixReference
from support import (
    assert_identical,
    device_for,
    model_loss,
    needs_triton,
    noise,
    small_model,
    snapshot,
    through_disk,
)
from torch import nn
from torch.optim import lr_scheduler

from stochapprox.optim import BCOS, AutoBCOS, param_groups
from stochapprox.optim._distributed import sampling
from stochapprox.optim._formats.floats import Floats
from stochapprox.optim._plan import trial
from stochapprox.optim._plan.launch import Launch, ReadyLaunch
from stochapprox.optim._plan.looks import PortableLooks, TritonLooks
from stochapprox.optim._rules.automatic_rate import RateEstimate
from stochapprox.optim._rules.coordinate import Coordinate
from stochapprox.optim._rules.rule import Numbers
from stochapprox.optim._state.tensors import new_state


def train(model, optimizer, steps, scale=1.0, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        (scale * model_loss(model, step)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def teacher_and_student(steps=150, disturb=None, dtype=torch.float32, build=AutoBCOS):
    """The share of the targets' variance that is left, and the optimizer."""
    torch.manual_seed(0)
    teacher, model = (
        nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 4))
        for _ in range(2)
    )
    inputs = 3 * torch.randn(steps + 8, 64, 8)
    targets = teacher(inputs).detach()
    inputs, targets = inputs.to(dtype), (targets / targets.std()).to(dtype)
    optimizer = build(model.to(dtype))
    scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[step]), targets[step]).backward()
        for param in model.parameters() if disturb else ():
            disturb(step, param.grad)
        optimizer.step()
        scheduler.step()
    return nn.functional.mse_loss(model(inputs[steps:]), targets[steps:]).item(), optimizer


def found(optimizer):
    return optimizer.param_groups[0]["rate_distance"]


@pytest.mark.parametrize("maximize", [False, True])
def test_follows_the_manual_s_formulas(maximize):
    """A whitened matrix and a factored one, under a schedule, for long enough to skip looks."""
    gains, sign = (None, 4.0), -1 if maximize else 1
    xs = [nn.Parameter(noise(shape, 0) / 30) for shape in ((24, 16), (40, 8))]
    groups = [
        {"params": xs[:1], "direction": "whitened"},
        {"params": xs[1:], "direction": None, "factored": True},
    ]
    optimizer = AutoBCOS(groups, maximize=maximize, backend="portable")
    references = [
        MatrixReference(x.detach(), beta=0.85, gain=gain) for x, gain in zip(xs, gains, strict=True)
    ]
    places = [sampling.positions(x) for x in xs]

    def sampled(arrays):
        return np.concatenate([np.ravel(a)[at] for a, at in zip(arrays, places, strict=True)])

    share = sampled(
        [np.full(x.shape, x.numel() / len(at)) for x, at in zip(xs, places, strict=True)]
    )
    gain = sampled([np.full(x.shape, each or 1) for x, each in zip(xs, gains, strict=True)])
    start, r, s = sampled([each.x for each in references]), 0, 0
    row_length = np.linalg.norm(references[0].x) / math.sqrt(24)
    usual = (5 * row_length) ** 2 / (8 * math.sqrt(16))
    d, looked_at = usual / 128, 0
    for t in range(40):
        lr = min((t + 1) / 5, 1)
        gradients = [each.x - 1 + noise(each.x.shape, t).numpy() for each in references]
        for group, x, gradient in zip(optimizer.param_groups, xs, gradients, strict=True):
            group["lr"], x.grad = lr, sign * torch.tensor(gradient)
        optimizer.step()

        rate = d / (1 + t / 100) ** (1 / 3)
        references[0].decay, references[1].decay = 16 * rate * usual / (d + usual), 0
        if (gap := t + 1 - looked_at) > looked_at // 24:
            g = share * sampled(gradients)
            g *= gap * lr * rate * d / np.abs(gain * g).sum()
            r, s = r + g * (start - sampled([each.x for each in references])), s + gain * g
            bound = (r.sum() - np.sqrt(np.sum((1 - 1 / share) * r**2))) / np.abs(s).sum()
            d, looked_at = max(d, bound, math.sqrt(max(bound, 0) * usual)), t + 1
        for x, reference, gradient in zip(xs, references, gradients, strict=True):
            reference.lr = lr * rate
            np.testing.assert_allclose(x.detach(), reference.step(gradient), atol=1e-5)
    assert d > 10 * usual / 128
    assert optimizer.rate == pytest.approx(d / 1.4 ** (1 / 3), rel=1e-4)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=3))
@settings(derandomize=True, deadline=None, max_examples=50)
def test_a_sample_has_distinct_coordinates_of_its_tensor(shape):
    param = torch.empty(shape, device="meta")
    places = sampling.positions(param)
    assert len(places) == sampling.size(param)
    assert np.all(np.diff(places, prepend=-1, append=param.numel()) > 0)


def test_a_sample_reaches_every_part_of_the_columns():
    columns = sampling.positions(torch.empty(4096, 64, device="meta")) % 64
    assert np.bincount(columns, minlength=64).min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("start", [None, 0.001])
def test_beats_adamw_at_each_of_its_rates(start):
    """From PyTorch's weights, and from some that are far too small."""

    def loss(build):
        def started(model):
            for param in model.parameters() if start else ():
                nn.init.normal_(param, std=start)
            return build(model)

        return teacher_and_student(300, build=started)[0]

    rates = 0.003, 0.01, 0.03, 0.1
    adamw = [loss(lambda m, lr=lr: torch.optim.AdamW(m.parameters(), lr)) for lr in rates]
    assert loss(AutoBCOS) < min(adamw)


@pytest.mark.slow
def test_reaches_weights_that_are_far_from_their_start():
    torch.manual_seed(0)
    inputs, weights, model = torch.randn(64, 10), 100 * torch.randn(10), nn.Linear(10, 1)
    optimizer = AutoBCOS(model)
    scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 600)
    for _ in range(600):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs)[:, 0], inputs @ weights).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.weight[0], weights, rtol=0, atol=0.5)


@pytest.mark.slow
def test_trains_weights_that_are_in_small_units():
    """As a SIREN's are: each layer's output is multiplied by 30."""

    def in_small_units(model):
        for layer in model[::2]:
            layer.register_forward_hook(lambda *hooked: 30 * hooked[-1])
            layer.weight.data, layer.bias.data = layer.weight.data / 30, layer.bias.data / 30
        return AutoBCOS(model)

    assert teacher_and_student(build=in_small_units)[0] < 2 * teacher_and_student()[0]


@pytest.mark.parametrize(
    ("sizes", "width"),
    [
        ([256, 4, 256], 256),  # LoRA's factors, at any rank
        ([256, 16, 256], 256),
        ([256, 32, 256], 32),  # an MLP's blocks
        ([256, 4, 4], 4),  # a network that only narrows, or only widens
        ([4, 4, 256], 4),
    ],
)
def test_a_low_rank_adapter_has_the_rate_of_its_layer_s_width(sizes, width):
    xs = [nn.Parameter(torch.ones(outputs, inputs)) for inputs, outputs in pairwise(sizes)]
    optimizer = AutoBCOS([{"params": xs, "direction": "whitened", "layout": "out in"}])
    for x in xs:
        x.grad = torch.zeros_like(x)
    optimizer.step()
    assert found(optimizer) == pytest.approx(1 / (8 * math.sqrt(width) * 128))


DISTURBANCES = {
    "a wild batch in the climb": lambda step, grad: grad.mul_(1e9 if step == 3 else 1),
    "a wild batch later": lambda step, grad: grad.normal_(std=1e9) if step == 30 else None,
    "zeros at first": lambda step, grad: grad.mul_(step >= 20),
    "zeros in the climb": lambda step, grad: grad.mul_(not 3 <= step < 23),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTURBANCES)
def test_a_disturbance_ruins_neither_the_rate_nor_the_run(name):
    (usual, calm), (loss, optimizer) = (
        teacher_and_student(300, x) for x in (None, DISTURBANCES[name])
    )
    assert 1 / 3 < found(optimizer) / found(calm) < 3
    assert loss < 3 * usual


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "state"), [(torch.bfloat16, None), (torch.float32, "int8")])
def test_fewer_bits_find_about_the_same_rate(dtype, state):
    usual, exact = teacher_and_student()
    loss, rounded = teacher_and_student(dtype=dtype, build=lambda m: AutoBCOS(m, state_dtype=state))
    assert found(rounded) == pytest.approx(found(exact), rel=0.3)
    assert loss < 2 * usual


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**30])
def test_the_loss_s_units_change_nothing(scale):
    models = small_model(), small_model()
    for model, each in zip(models, (1, scale), strict=True):
        train(model, AutoBCOS(model), range(10), each)
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_the_rate_stays_at_its_start_where_there_is_nothing_to_learn():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    optimizer = AutoBCOS(model)
    starts = copy.deepcopy(list(model.parameters()))
    for step in range(100):
        for index, (x, start) in enumerate(zip(model.parameters(), starts, strict=True)):
            x.grad = (x - start).detach() * 1e3 + noise(x.shape, 3 * step + index, x.dtype)
        optimizer.step()
    assert found(optimizer) == pytest.approx(1 / (8 * 8 * 128))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("stop", [0, 3, 27])
def test_resumes_exactly_from_plain_data_and_from_a_pickle(state_dtype, stop):
    model, other = small_model(), small_model()
    optimizer, loaded = (AutoBCOS(each, state_dtype=state_dtype) for each in (model, other))
    train(model, optimizer, range(stop))
    other.load_state_dict(model.state_dict())
    loaded.load_state_dict(through_disk(optimizer.state_dict()))
    runs = [(model, optimizer), (other, loaded), pickle.loads(pickle.dumps((model, optimizer)))]
    for run in runs:
        train(*run, range(stop, stop + 4))
    for _, each in runs[1:]:
        assert_identical(snapshot(each), snapshot(optimizer))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("flat", [False, True])
def test_resumes_exactly_from_a_distributed_checkpoint(flat, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as sharded

    options = sharded.StateDictOptions(flatten_optimizer_state_dict=flat)
    runs = [(model, AutoBCOS(model)) for model in (small_model(), small_model())]
    train(*runs[0], range(3))
    saved, loaded = (
        dict(zip("mo", sharded.get_state_dict(*run, options=options), strict=True)) for run in runs
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    sharded.set_state_dict(
        *runs[1], model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    for run in runs:
        train(*run, range(3, 8))
    assert_identical(*(model.state_dict() for model, _ in runs))


def test_state_is_at_most_a_tenth_over_the_weights():
    model = nn.TransformerEncoderLayer(64, 2, 256)
    optimizer = AutoBCOS(model)
    model(noise((3, 64), 0, torch.float32)).sum().backward()
    optimizer.step()
    held = [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)]
    assert sum(x.nbytes for x in held) <= 1.1 * sum(x.nbytes for x in model.parameters())


def test_the_host_reads_nothing_from_a_device():
    """Tensors on the meta device have no values, so any read would raise."""
    model = small_model().to("meta")
    optimizer = AutoBCOS(model)
    train(model, optimizer, range(3))
    assert found(optimizer).is_meta


@needs_triton
@pytest.mark.slow
def test_triton_takes_the_same_steps_and_hands_its_estimate_back(monkeypatch):
    monkeypatch.setattr(
        trial, "failure", lambda *_, **__: None
    )  # the rules have tests of their own
    expected, model = small_model(), small_model().to(device_for("triton"))
    on_cpu, optimizer = AutoBCOS(expected), AutoBCOS(model, backend="triton")
    train(expected, on_cpu, range(4))
    train(model, optimizer, range(3))
    assert isinstance(found(optimizer), torch.Tensor)
    first = through_disk(optimizer.state_dict())["param_groups"][0]
    assert (first["rate_steps"], type(first["rate_distance"])) == (3, float)
    for group in optimizer.param_groups:
        group["backend"] = "portable"
    train(model, optimizer, [3])
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=0, atol=2e-6)
    assert optimizer.rate == pytest.approx(on_cpu.rate, rel=1e-4)


@needs_triton
@pytest.mark.slow
def test_triton_s_estimate_follows_the_portable_one_through_skipped_looks_and_bad_batches():
    """On a path of its own. One sample fills several tiles, and one parameter is transposed."""
    rule, device = Coordinate(storage=Floats(torch.float32), mode_name="g"), device_for("triton")

    def estimates(looks):
        params = [torch.zeros(600, 400), torch.zeros(9, 7).T, torch.zeros(5), torch.zeros(0)]
        params = [param.to(device) for param in params]
        states = {param: new_state(param, rule) for param in params}
        estimate = RateEstimate(22, 22, rate_width=8.0, rate_usual=0.05, rate_distance=0.001)
        for step, size in enumerate([1, 1, 0, 1, 1, 1, 1, torch.inf, 1, 1e12, 1, 1]):
            rate, _ = looks.begin(estimate)
            for gain, own in [(1.0, params[:1]), (4.0, params[1:])][: 1 if step == 3 else 2]:
                for x in own:
                    slope = noise(x.shape, 0, torch.float32) + noise(x.shape, step, torch.float32)
                    x.grad = size * slope.to(device)
                launch = Launch(0, rule, "portable", own, [states[x] for x in own], None)
                k = rule.coefficients(Numbers(rate, 0.9, None, 0, 0, 0, False))._replace(gain=gain)
                looks.look([ReadyLaunch(launch, launch.batch([states[x] for x in own]), [], k)])
                for x in own:
                    x -= 0.01 * x.grad.sign()
            estimate = looks.end(states)
        return estimate.as_numbers(), [states[x]["rate_sample"] for x in params]

    (ours, samples), (expected, expected_samples) = (
        estimates(looks)
        for looks in (TritonLooks(torch.empty(0, device=device).device), PortableLooks())
    )
    assert ours[:2] == expected[:2] == (34, 34)
    assert expected.rate_distance > 0.01
    assert ours.rate_distance == pytest.approx(expected.rate_distance, rel=1e-4)
    torch.testing.assert_close(samples, expected_samples, rtol=1e-3, atol=1e-9)


def test_released_gradients_take_the_same_steps_but_cannot_accumulate():
    expected, model = small_model(), small_model()
    train(expected, AutoBCOS(expected), range(6))
    optimizer = AutoBCOS(model)
    with pytest.raises(ValueError, match="whole gradients"):
        optimizer.release_gradients(accumulate=True)
    with optimizer.release_gradients():
        train(model, optimizer, range(6))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_takes_groups_with_or_without_a_direction_and_keeps_their_settings():
    models = [small_model() for _ in range(3)]
    givens = models[0], param_groups(models[1]), param_groups(models[2], direction="whitened")
    for model, each in zip(models, givens, strict=True):
        train(model, AutoBCOS(each), range(4))
        torch.testing.assert_close(model.state_dict(), models[0].state_dict())
    groups = param_groups(models[0])
    groups[0]["lr"] = 0.5
    assert [group["lr"] for group in AutoBCOS(groups).param_groups] == [0.5, 0.5, 1]


def test_a_stated_weight_decay_is_adamw_s():
    x = nn.Parameter(torch.ones(4, 4, dtype=torch.float64))
    optimizer = AutoBCOS([{"params": [x], "direction": "whitened"}], weight_decay=3.0)
    x.grad = torch.zeros_like(x)
    optimizer.step()
    torch.testing.assert_close(x, torch.full_like(x, 1 - 3 / (8 * 2 * 128)))


def test_a_layer_that_is_thawed_later_trains():
    model = small_model()
    before = model[0].weight.requires_grad_(False).clone()
    optimizer = AutoBCOS(model)
    train(model, optimizer, range(30))
    model[0].weight.requires_grad_(True)
    train(model, optimizer, range(30, 34))
    assert (model[0].weight - before).abs().mean() > optimizer.rate


@pytest.mark.parametrize(
    "schedule",
    [
        lambda each: lr_scheduler.LambdaLR(each, lambda step: step / 1000),
        lambda each: lr_scheduler.OneCycleLR(each, 1.0, 20, div_factor=100),
        lambda each: lr_scheduler.ConstantLR(each, 0.001, 10),
    ],
)
def test_a_scheduler_s_small_values_are_not_taken_for_rates(schedule):
    model = small_model()
    optimizer = AutoBCOS(model)
    train(model, optimizer, range(5), scheduler=schedule(optimizer))
    assert optimizer.rate > 0


def test_says_so_if_its_whole_model_was_frozen_for_adapters_that_it_lacks():
    model = small_model()
    optimizer = AutoBCOS(model)
    model.requires_grad_(False)
    with pytest.warns(UserWarning, match="build the optimizer afterwards"):
        optimizer.step()


def test_adamw_s_checkpoint_is_refused_for_its_class_and_not_for_its_groups():
    model = small_model()
    with pytest.raises(ValueError, match="use the class that wrote it"):
        AutoBCOS(model).load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())


def test_a_rate_is_refused_if_the_loop_sets_it_after_each_step():
    model = small_model()
    optimizer = AutoBCOS(model)
    for lr in (3e-3, 2e-3):
        train(model, optimizer, [0])
        for group in optimizer.param_groups:
            group["lr"] = lr
    with pytest.raises(ValueError, match=r"the schedule's peak, 0\.003"):
        train(model, optimizer, [0])


def test_a_rate_is_refused_wherever_it_is_given():
    model = small_model()
    with pytest.raises(ValueError, match="5e-05, looks like a learning rate"):
        AutoBCOS(model, lr=5e-5)
    with pytest.raises(ValueError, match="looks like a learning rate"):
        AutoBCOS(model).add_param_group({"params": [nn.Parameter(torch.ones(2))], "lr": 1e-3})
    optimizer = AutoBCOS(model)
    with pytest.raises(ValueError, match="the scheduler's peak"):
        train(model, optimizer, [0], scheduler=lr_scheduler.OneCycleLR(optimizer, 1e-3, 20))

    optimizer = AutoBCOS(model)
    for lr in (1e-4, 2e-4, 3e-4):  # as a warm-up, these are fine
        for group in optimizer.param_groups:
            group["lr"] = lr
        train(model, optimizer, [0])
    for lr, message in ((3e-4, r"lr, 0\.0003"), (2e-4, r"the schedule's peak, 0\.0003")):
        for group in optimizer.param_groups:
            group["lr"] = lr
        before = snapshot(optimizer)
        with pytest.raises(ValueError, match=message):
            optimizer.step()
        assert_identical(snapshot(optimizer), before)


def test_one_group_may_crawl():
    model = small_model()
    groups = param_groups(model, direction="whitened")
    groups[0]["lr"] = 0.01
    optimizer = AutoBCOS(groups)
    train(model, optimizer, range(3))
    assert optimizer.rate == pytest.approx(0.01 * found(optimizer), rel=0.02)


def test_a_vector_that_is_added_later_does_not_decay():
    model, x = small_model(), nn.Parameter(torch.ones(8))
    optimizer = AutoBCOS(model)
    optimizer.add_param_group({"params": [x]})
    x.grad = torch.zeros(8)
    optimizer.step()
    assert x.tolist() == [1] * 8


def test_a_sparse_gradient_is_the_dense_one():
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 8, sparse=sparse), nn.Linear(8, 8), nn.Linear(8, 2))
        optimizer = AutoBCOS(model)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.arange(step, step + 3)).square().sum().backward()
            optimizer.step()
        results.append(model.state_dict())
    assert_identical(*results)


def test_the_rate_starts_afresh_when_most_of_a_model_is_thawed():
    model = small_model()
    model[:-1].requires_grad_(False)
    optimizer = AutoBCOS(model)
    train(model, optimizer, range(20))
    other = copy.deepcopy(model.requires_grad_(True))
    fresh = AutoBCOS(other)
    for run in ((model, optimizer), (other, fresh)):
        train(*run, [20])
    assert optimizer.rate == fresh.rate


def test_other_mistakes_are_refused():
    model = small_model()
    with pytest.raises(TypeError, match="pass it the model itself"):
        AutoBCOS(model.parameters())
    with pytest.raises(TypeError, match="'betas'"):
        AutoBCOS(model, betas=(0.9, 0.99))
    auto, fixed = AutoBCOS(model), BCOS(param_groups(model, direction="whitened"))
    for reader, writer in ((auto, fixed), (fixed, auto)):
        with pytest.raises(ValueError, match="neither loads the other's"):
            reader.load_state_dict(writer.state_dict())


def test_its_state_is_freed_with_it():
    model = small_model()
    optimizer = AutoBCOS(model)
    train(model, optimizer, [0])
    gc.collect()  # PyTorch's first optimizer is held by the frames of an import
    momentum = weakref.ref(optimizer.state[model[0].weight]["momentum"])
    del optimizer
    assert momentum() is None
