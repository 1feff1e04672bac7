"""Stepping during the backward pass."""

import gc
import weakref

import numpy as np
import pytest
import torch
from reference import MatrixReference, Reference
from support import (
    SLOW_HALVES,
    all_three_backends,
    assert_identical,
    device_for,
    each_backend,
    model_loss,
    noise,
    parameter,
    small_model,
    snapshot,
    through_disk,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.checkpoint import checkpoint

from stochapprox.optim import BCOS, DropInBCOS, Monitor, param_groups


def train(model, optimizer, steps, scheduler=None, loss=model_loss):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_release_changes_nothing(run):
    assert_identical(run(lambda optimizer: optimizer.release_gradients()), run(lambda _: None))


@all_three_backends
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, SLOW_HALVES[0]])
@pytest.mark.parametrize("settings", [{"signal_fraction": True}, {"mode": "m"}], ids=str)
def test_same_result_as_ordinary_steps_under_a_scheduler(backend, dtype, settings):
    def run(begin):
        model = small_model(dtype).to(device_for(backend))
        optimizer = BCOS(param_groups(model), backend=backend, **settings)
        scheduler = OneCycleLR(optimizer, max_lr=0.05, total_steps=7)
        begin(optimizer)
        train(model, optimizer, range(6), scheduler)
        assert optimizer.backends_used == (backend,)
        return snapshot(optimizer)

    assert_release_changes_nothing(run)


def test_tied_weights_spectral_steps_and_recomputed_activations():
    def loss(model, step):
        inputs = noise((8, 6), step, torch.float32)
        return checkpoint(model, inputs, use_reentrant=False).square().mean()

    def run(begin):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2))
        model[2].weight = model[0].weight
        model.double()
        optimizer = BCOS(param_groups(model, spectral=True), lr=0.05)
        begin(optimizer)
        train(model, optimizer, range(4), loss=lambda m, s: loss(lambda x: m(x.double()), s))
        return snapshot(optimizer)[0]

    released, ordinary = run(lambda optimizer: optimizer.release_gradients()), run(lambda _: None)
    torch.testing.assert_close(released, ordinary, rtol=1e-12, atol=1e-12)


def test_late_and_thawed_parameters_join_and_a_checkpoint_resumes():
    def run(begin):
        model = small_model()
        model[1].requires_grad_(False)
        optimizer = BCOS(model[:3].parameters(), lr=0.05)
        begin(optimizer)
        train(model, optimizer, range(2))
        model.zero_grad()
        model[1].requires_grad_(True)
        optimizer.add_param_group({"params": model[4].parameters()})
        train(model, optimizer, range(2, 4))
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        optimizer.param_groups[1]["lr"] = 0.01
        train(model, optimizer, range(4, 6))
        return snapshot(optimizer)

    assert_release_changes_nothing(run)


def test_at_most_one_gradient_is_held():
    model, held = small_model(), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(p.grad is not None for p in model.parameters()))
        )
    optimizer = BCOS(model.parameters())
    optimizer.release_gradients()
    train(model, optimizer, range(2))
    assert held == [1] * 16


def test_removal_brings_gradients_back():
    model = small_model()
    optimizer = BCOS(model.parameters())
    with optimizer.release_gradients() as handle:
        assert optimizer.release_gradients() is handle
        train(model, optimizer, [0])
    before = snapshot(optimizer)
    model_loss(model, 1).backward()
    assert_identical(snapshot(optimizer), before)
    assert all(param.grad is not None for param in model.parameters())


def test_run_that_is_abandoned_between_micro_batches_is_freed():
    model = torch.nn.Linear(4, 4)
    optimizer = BCOS(model.parameters(), mode="m", backend="portable")
    optimizer.release_gradients(accumulate=True)
    model(torch.ones(4)).sum().backward()
    weights = weakref.ref(model.weight)
    del model, optimizer
    gc.collect()
    assert weights() is None


def test_released_parameters_can_be_swapped_as_sharded_ones_are_when_they_move():
    param = torch.nn.Parameter(torch.ones(4))
    optimizer = BCOS([param])
    optimizer.release_gradients().remove()
    torch.utils.swap_tensors(param, torch.nn.Parameter(torch.zeros(4)))
    assert not param.any()


def test_forgotten_optimizer_is_freed_and_steps_no_more():
    model = small_model()
    optimizer = BCOS(model.parameters())
    optimizer.release_gradients()
    train(model, optimizer, [0])
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None
    model_loss(model, 1).backward()
    assert all(param.grad is not None for param in model.parameters())


@pytest.fixture
def released():
    model = small_model()
    optimizer = BCOS(param_groups(model))
    optimizer.release_gradients()
    return model, optimizer


def test_accumulation_is_refused_before_a_second_step(released):
    model, optimizer = released
    model_loss(model, 0).backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"'4\.(bias|weight)' got a second gradient"):
        model_loss(model, 1).backward()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_is_refused(released, unscale_first):
    model, optimizer = released
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model_loss(model, 0)).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="GradScaler cannot work"):
        scaler.step(optimizer)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_is_refused(released):
    with pytest.raises(RuntimeError, match="create_graph"):
        model_loss(released[0], 0).backward(create_graph=True)


def test_rate_that_is_set_too_late_for_its_step_is_reported(released):
    model, optimizer = released
    model_loss(model, 0).backward()
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.warns(RuntimeWarning, match="set it before"):
        optimizer.step()


def test_monitor_is_refused(released):
    with Monitor(released[1]), pytest.raises(RuntimeError, match="has freed them"):
        train(*released, [0])


def test_goes_on_after_a_backward_pass_that_failed_halfway(released):
    model, optimizer = released
    failing = model[2].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model_loss(model, 0).backward()
    failing.remove()
    train(model, optimizer, [1])
    assert [optimizer.state[layer.weight]["step"] for layer in (model[0], model[4])] == [1, 2]


def test_pytorchs_functions_are_its_own_outside_a_step():
    def functions():
        return vars(torch.nn.utils).copy(), vars(torch.nn.utils.clip_grad).copy()

    before, models = functions(), [small_model() for _ in range(3)]
    optimizers = [BCOS(model.parameters()) for model in models]
    handles = [optimizer.release_gradients() for optimizer in optimizers]
    assert functions() == before
    for model in models:
        model_loss(model, 0).backward()
    optimizers[0].step()
    handles[1].remove()
    with pytest.raises(RuntimeError, match="would clip nothing"):
        torch.nn.utils.clip_grad_norm_(models[2].parameters(), 1.0)
    optimizers.clear()
    gc.collect()
    assert functions() == before


def test_global_clipping_is_refused_for_released_gradients_alone(released):
    model, _ = released
    other = small_model()
    for each in (model, other):
        model_loss(each, 0).backward()
    with pytest.raises(RuntimeError, match=r"would clip nothing.*clip=True"):
        clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="would clip nothing"):
        nn.utils.clip_grad_value_(model.parameters(), clip_value=1.0)
    with pytest.raises(RuntimeError, match="would clip nothing"):
        nn.utils.clip_grads_with_norm_(model[0].weight, 1.0, torch.tensor(2.0))
    assert clip_grad_norm_(model.parameters(), float("inf")) == 0
    clip_grad_norm_(other.parameters(), 0.01)
    assert clip_grad_norm_(other.parameters(), 1.0) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize(("accumulate", "message"), [(False, "second gradient"), (True, "discard")])
def test_a_whole_backward_pass_cannot_be_discarded(accumulate, message):
    """As a GAN's loop discards what the generator's loss gave the discriminator."""
    model = small_model()
    optimizer = BCOS(model.parameters())
    optimizer.release_gradients(accumulate=accumulate)
    model_loss(model, 0).backward()
    with pytest.raises(RuntimeError, match=message):
        train(model, optimizer, [1])


@each_backend
def test_graphs_outlive_a_micro_batch(backend):
    results = []
    for together in (True, False):
        model = small_model()
        optimizer = BCOS(model.parameters(), backend=backend)
        optimizer.release_gradients(accumulate=True)
        for _ in range(2):
            losses = (model_loss(model, batch) for batch in range(2))
            for loss in list(losses) if together else losses:
                loss.backward()
            optimizer.step()
        results.append(snapshot(optimizer))
    assert_identical(*results)
    model_loss(model, 0).backward()
    with pytest.warns(RuntimeWarning, match="between micro-batches"):
        optimizer.state_dict()


def give(param, gradient):
    (param * gradient.to(param)).sum().backward()


def test_clipping_follows_its_formula_and_resumes():
    sizes = [0, 1, 100, 2, *[1] * 60, 50, 0, 0.5, 3]
    param, twin = parameter((4, 3)), parameter((4, 3))
    optimizer, plain = DropInBCOS([param]), DropInBCOS([twin])
    optimizer.release_gradients(clip=True)
    count = usual = 0
    for step, size in enumerate(sizes):
        gradient = size * noise((4, 3), step)
        give(param, gradient)
        optimizer.step()
        if step % 20 == 0:
            optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        norm = gradient.norm().item()
        h = min(1, (4 if count < 50 else 1.05) * usual / norm) if count and norm else 1
        if norm:
            term = min(norm, 4 * usual) if count else norm
            count += 1
            usual += max(1 / count, 0.02) * (term - usual)
        twin.grad = h * gradient
        plain.step()
    torch.testing.assert_close(param, twin, rtol=1e-12, atol=1e-12)
    assert optimizer.state[param]["usual_norm"].tolist() == pytest.approx([50, usual])


def accumulate(optimizer, param, step, count=3):
    """Take a step on `count` micro-batches, and return their gradients."""
    gradients = [noise(param.shape, 100 * step + k + 1, param.dtype) / count for k in range(count)]
    before = param.detach().clone()
    for gradient in gradients:
        give(param, gradient)
        assert param.grad is None
    assert torch.equal(param, before)
    optimizer.step()
    return np.array([gradient.double().numpy() for gradient in gradients])


@all_three_backends
@pytest.mark.parametrize(
    "settings", [{}, {"maximize": True, "decoupled_weight_decay": False}], ids=str
)
def test_accumulation_is_exact_in_mode_m(backend, settings):
    param = parameter((5, 4), 0, torch.float32, device_for(backend))
    optimizer = BCOS([param], lr=0.05, mode="m", backend=backend, **settings)
    optimizer.release_gradients(accumulate=True)
    reference = Reference(param.detach().cpu(), lr=0.05, mode="m", **settings)
    for step, count in enumerate([3, 3, 1, 2]):
        reference.step(accumulate(optimizer, param, step, count).sum(axis=0))
        np.testing.assert_allclose(param.detach().cpu(), reference.x, atol=1e-5)
    assert optimizer.backends_used == (backend,)


@each_backend
@pytest.mark.parametrize(("mode", "shape"), [("c", (5, 4)), ("adam", (5, 4)), ("adam", (6,))])
def test_accumulation_follows_its_formula(backend, mode, shape):
    param = parameter(shape)
    optimizer = BCOS([param], lr=0.05, beta2=0.8, mode=mode, backend=backend)
    optimizer.release_gradients(accumulate=True)
    reference = Reference(param.detach(), lr=0.05, beta2=0.8, mode=mode)
    reference.step(accumulate(optimizer, param, 0).sum(axis=0))
    for step in range(1, 4):
        gradients = accumulate(optimizer, param, step)
        reference.m = 0.9 * reference.m + 0.1 * gradients.sum(axis=0)
        squares = 0.2 / 0.8 * (gradients**2).sum(axis=0)
        if mode == "adam" and len(shape) == 2:
            reference.r += squares.mean(axis=1, keepdims=True)
            reference.c += squares.mean(axis=0, keepdims=True)
        elif mode == "adam":
            reference.v += squares
        np.testing.assert_allclose(param.detach(), reference.step(reference.m), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("gain", [None, 2.0])
def test_accumulation_under_the_matrix_rules(gain):
    param = parameter((5, 4))
    rule = {"direction": "whitened"} if gain is None else {"factored": True, "gain": gain}
    optimizer = BCOS([{"params": [param], **rule}], lr=0.05)
    optimizer.release_gradients(accumulate=True)
    reference = MatrixReference(param.detach(), lr=0.05, gain=gain)
    reference.step(accumulate(optimizer, param, 0).sum(axis=0))
    for step in range(1, 4):
        gradients, averages = accumulate(optimizer, param, step), reference.averages
        averages["m"] = 0.9 * averages["m"] + 0.1 * gradients.sum(axis=0)
        squares = 0.05 / 0.95 * (gradients**2).sum(axis=0)
        averages["r"] += squares.mean(axis=1, keepdims=True)
        averages["c"] += squares.mean(axis=0, keepdims=True)
        np.testing.assert_allclose(param.detach(), reference.step(averages["m"]), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 64), (40, 50), (2000,)])
def test_accumulation_in_few_bits_stays_near_full_precision(shape):
    moves = []
    for dtype, state_dtype in ((torch.bfloat16, "int8"), (torch.float32, None)):
        param = nn.Parameter(torch.zeros(shape, dtype=dtype))
        optimizer = DropInBCOS([param], state_dtype=state_dtype)
        optimizer.release_gradients(accumulate=True, clip=True)
        for step in range(5):
            accumulate(optimizer, param, step)
        moves.append(param.detach().float())
    coarse, fine = moves
    # Twenty roundings each add a standard deviation of at most half a spacing of 1/16, and no bias.
    spread = 20**0.5 / 32
    assert (coarse - fine).norm() < spread * fine.norm()
    slope = (coarse * fine).sum() / fine.square().sum()
    assert abs(slope - 1) < 4 * spread / fine.numel() ** 0.5


@pytest.mark.parametrize("settings", [{"mode": "g"}, {"mode": "ratio"}, {"signal_fraction": True}])
def test_accumulation_is_refused_where_the_whole_gradient_is_needed(settings):
    with pytest.raises(ValueError, match="needs the whole batch's gradient"):
        BCOS([parameter((3,))], **settings).release_gradients(accumulate=True)


def test_a_second_release_with_other_options_is_refused(released):
    with pytest.raises(ValueError, match="other options"):
        released[1].release_gradients(clip=True)
