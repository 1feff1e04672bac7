"""The Triton kernel: on a GPU if there is one, and otherwise in Triton's interpreter."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch
from reference import Reference, minimax
from support import (
    MODES,
    TRITON_DEVICE,
    assert_follows,
    assert_identical,
    check_against_reference,
    each_mode,
    feed,
    model_loss,
    needs_triton,
    noise,
    parameter,
    params_of,
    small_model,
    snapshot,
    through_disk,
)
from torch import nn

from stochapprox.optim import BCOS, DropInBCOS
from stochapprox.optim._formats.floats import Floats
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import SIGNAL_COUNT
from stochapprox.optim._plan import trial
from stochapprox.optim._rules import orthogonalise
from stochapprox.optim._rules.orthogonalise import MINIMAX
from stochapprox.optim._rules.whitened import Whitened

pytestmark = needs_triton
SHAPES = [(3, 4), (), (0, 3), (4096,), (91, 100), (1,)]  # whole tiles, short ones and none


def on_triton(shapes=SHAPES, dtype=torch.float32, **settings):
    params = [parameter(shape, seed, dtype, TRITON_DEVICE) for seed, shape in enumerate(shapes)]
    return BCOS(params, **{"lr": 0.05, "backend": "triton"} | settings)


ADJUSTED = {"decoupled_weight_decay": False, "maximize": True, "beta": 0.5, "beta2": 0.7, "eps": 0}


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        *((mode, {}) for mode in MODES),
        *(pytest.param(mode, ADJUSTED, marks=pytest.mark.slow) for mode in ("g", "c", "adam")),
    ],
    ids=str,
)
def test_follows_the_formulas(mode, settings):
    check_against_reference(SHAPES, torch.float32, "triton", 4, lr=0.05, mode=mode, **settings)


@pytest.mark.slow
def test_signal_fraction_follows_the_formulas():
    """In mode "m". The test of views has mode "c"."""
    check_against_reference(
        SHAPES, torch.float32, "triton", lr=0.05, mode="m", signal_fraction=True
    )


def test_signal_fraction_starts_to_forget_after_a_hundred_steps():
    optimizer = on_triton([(6,)], signal_fraction=True)
    (param,) = params_of(optimizer)
    reference = Reference(param.detach().cpu(), lr=0.05, signal_fraction=True)
    for step in range(5):
        param.grad = 3**step * noise((6,), step, torch.float32).to(TRITON_DEVICE)
        optimizer.step()
        reference.step(param.grad.cpu())
        if step == 0:  # the interpreter is too slow to take them
            optimizer.state[param]["signal"][SIGNAL_COUNT] = reference.t = 99
    assert_follows(param, reference)


@pytest.mark.slow
def test_a_matrix_whose_moments_take_several_rounds():
    check_against_reference([(2, 4100)], torch.float32, "triton", 2, lr=0.05, mode="adam")


@each_mode
def test_zero_gradient_without_eps_moves_nothing(mode):
    optimizer = on_triton([(5,)], mode=mode, eps=0, weight_decay=0)
    (param,) = params_of(optimizer)
    before, param.grad = param.detach().clone(), torch.zeros_like(param)
    optimizer.step()
    assert_identical(param.detach(), before)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:8200], lambda x: x[::2], lambda x: x.view(100, 90).T],
    ids=["unaligned", "gaps", "transposed"],
)
def test_views_are_stepped_and_their_surroundings_kept(view):
    memory = noise((9000,), 0, torch.float32).to(TRITON_DEVICE)
    outside, before = torch.ones_like(memory, dtype=torch.bool), memory.clone()
    view(outside).fill_(False)
    param = nn.Parameter(view(memory))
    optimizer = BCOS([param], lr=0.05, backend="triton", signal_fraction=True)
    reference = Reference(param.detach().cpu(), lr=0.05, signal_fraction=True)
    for step in range(3):
        feed(optimizer, [step])
        reference.step(param.grad.cpu())
    assert_follows(param, reference)
    assert_identical(memory[outside], before[outside])
    assert optimizer.state[param]["step"] == 3


def test_parameters_are_seeded_by_their_own_first_gradients():
    optimizer = on_triton([(5,), (6,)])
    references = [Reference(param.detach().cpu(), lr=0.05) for param in params_of(optimizer)]
    for step, used in enumerate([[0], [0, 1], [1], [0, 1]]):
        optimizer.zero_grad()
        for index in used:
            param = params_of(optimizer)[index]
            param.data = param.data.clone()  # a new address
            param.grad = noise(param.shape, 10 + step, torch.float32).to(TRITON_DEVICE)
            references[index].step(param.grad.cpu())
        optimizer.step()
    for pair in zip(params_of(optimizer), references, strict=True):
        assert_follows(*pair)


@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 2), ({"mode": "adam"}, 5), ({"direction": "whitened"}, 9 + 2)],
    ids=str,
)
def test_a_group_takes_a_few_launches_however_many_tensors(settings, count, monkeypatch):
    from stochapprox.optim._kernels.triton import coordinate_programs

    optimizer = on_triton([(8, 6), (3, 5)] * 3, **settings)
    launches, kind = [], type(coordinate_programs.step_tiles)
    launch = kind.__getitem__
    monkeypatch.setattr(
        kind, "__getitem__", lambda f, grid: launches.append(grid) or launch(f, grid)
    )
    feed(optimizer, [0])
    assert len(launches) == count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_stacks_of_several_shapes_are_orthogonalised_together(dtype):
    """Tall and wide ones share a short side, and one A takes two tiles. Zeros stay zeros."""
    shapes = [(2, 48, 100), (3, 70, 48), (1, 5, 5), (1, 1, 9)]
    starts = [noise(shape, 0, dtype) * 10.0 ** (8 - 6 * x) for x, shape in enumerate(shapes)]
    starts[1][2] = 0
    stacks = [start.to(TRITON_DEVICE, copy=True) for start in starts]
    backends.load("triton").plan_stacks(stacks, MINIMAX, Scratch())()
    portable = backends.load("portable").plan_orthogonalisation(MINIMAX, Scratch())
    exact = [minimax(x.double().numpy()) if x.any() else x.double() for x in chain(*starts)]

    def error(results):
        pairs = zip(chain(*results), map(torch.as_tensor, exact), strict=True)
        return torch.cat([(x.cpu() - y).flatten() for x, y in pairs]).norm()

    assert not stacks[1][2].any()
    assert error(stacks) < (1e-3 if dtype == torch.float32 else error(map(portable, starts)))


@pytest.mark.slow
def test_a_sound_whitened_kernel_passes_its_trial_with_bfloat16_products(monkeypatch):
    monkeypatch.setattr(trial, "_failures", {})
    monkeypatch.setattr(orthogonalise, "product_dtype", lambda *_: torch.bfloat16)
    param = parameter((3, 4), 0, torch.float32, TRITON_DEVICE)
    assert trial.failure(param, Whitened(storage=Floats(torch.float32)), warn=False) is None


def test_checkpoint_moves_between_back_ends():
    optimizer = on_triton([(40,)], mode="m")
    (param,) = params_of(optimizer)
    reference = Reference(param.detach().cpu(), lr=0.05, mode="m")
    for step, backend in enumerate(["portable", "triton", "portable"]):
        feed(optimizer, [step])
        reference.step(param.grad.cpu())
        checkpoint = through_disk(optimizer.state_dict())
        assert type(checkpoint["state"][0]["step"]) is int
        optimizer = BCOS([param], backend=backend)
        optimizer.load_state_dict(checkpoint)
    assert_follows(param, reference)


@pytest.mark.parametrize("settings", [{"block": "row"}, {"mode": "m", "direction": "spectral"}])
def test_what_the_kernel_lacks_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=r"no (blocks|transformed directions): use backend='auto'"):
        on_triton([(3, 4)], **settings)


@pytest.mark.slow
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    "kind", [partial(BCOS, signal_fraction=True), partial(DropInBCOS, fused=True)]
)
def test_grad_scaler_skips_overflows_and_changes_nothing_else(kind, unscale_first):
    """The first overflow comes before the seeding. A scale of 2ⁿ divides out exactly."""
    models = [small_model().to(TRITON_DEVICE) for _ in range(2)]
    scaled, plain = (kind(model.parameters(), lr=0.05, backend="triton") for model in models)
    assert scaled._step_supports_amp_scaling
    scaler = torch.amp.GradScaler(TRITON_DEVICE, init_scale=1024.0)
    for step, overflows in enumerate([True, False, False, True, False]):
        scaled.zero_grad()
        scaler.scale(model_loss(models[0], step)).backward()
        if overflows:
            models[0][0].bias.grad[0] = torch.inf
        else:
            plain.zero_grad()
            model_loss(models[1], step).backward()
            plain.step()
        if unscale_first:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        if not overflows:  # fused AdamW leaves the gradients unscaled too
            assert_identical(*([p.grad for p in model.parameters()] for model in models))
    assert scaler.get_scale() == 256
    assert_identical(snapshot(scaled), snapshot(plain))


def test_the_scaler_does_the_unscaling_where_it_does_for_adamw():
    """Only then do FSDP1's ranks share an overflow, and does Lightning agree to clip."""
    optimizer = on_triton([(3,)])
    assert optimizer._step_supports_amp_scaling
    assert not DropInBCOS(params_of(optimizer), backend="triton")._step_supports_amp_scaling
    params_of(optimizer)[0]._fsdp_flattened = True
    assert not BCOS(params_of(optimizer), backend="triton")._step_supports_amp_scaling


@pytest.mark.parametrize("overflows", [False, True])
def test_a_change_of_back_end_that_the_scaler_has_not_seen_is_still_unscaled(overflows):
    scaled, plain = (on_triton([(3,)], eps=1.0) for _ in range(2))
    scaler = torch.amp.GradScaler(TRITON_DEVICE, init_scale=1024.0)
    for step in range(3):
        for optimizer in (scaled, plain):
            optimizer.param_groups[0]["backend"] = "triton" if step < 2 else "portable"
            optimizer.zero_grad()
        spoiled = overflows and step == 2
        scaler.scale(params_of(scaled)[0].square().sum() * (torch.inf if spoiled else 1)).backward()
        scaler.step(scaled)
        scaler.update()
        if not spoiled:
            params_of(plain)[0].square().sum().backward()
            plain.step()
    assert_identical(params_of(scaled), params_of(plain))


@pytest.mark.slow
def test_released_vectors_wait_for_the_end_of_the_backward_pass_and_take_the_same_steps():
    models = [nn.Sequential(*small_model()[:2]).to(TRITON_DEVICE) for _ in range(2)]
    released, plain = (BCOS(model.parameters(), backend="triton") for model in models)
    released.release_gradients()
    for step in range(2):
        for model in models:
            model(noise((2, 5), step, torch.float32).to(TRITON_DEVICE)).exp().sum().backward()
        assert all(param.grad is None for param in params_of(released))
        for optimizer in (released, plain):
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(snapshot(released), snapshot(plain))


def never_compiles(*_):
    raise RuntimeError("ptxas is missing")


def overshoots(batch, k, right):
    right(batch, k._replace(lr=1.01 * k.lr))


def writes_nan(batch, k, right):
    right(batch, k)
    batch.params[-1].view(-1)[-1] = torch.nan


@pytest.fixture
def break_kernel(monkeypatch):
    """Makes "auto" try Triton first on any device, and puts a fault in its kernel."""
    monkeypatch.setattr(trial, "_failures", {})
    monkeypatch.setattr(trial, "_warned", set())
    monkeypatch.setattr(backends, "fused_backend", lambda _: "triton")
    kernel = backends.load("triton").plan_coordinates
    right = kernel.__call__

    def install(fault):
        monkeypatch.setattr(
            kernel, "__call__", lambda self, batch, k: fault(batch, k, partial(right, self))
        )

    return install


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(never_compiles, "ptxas is missing"), (overshoots, "disagrees"), (writes_nan, "disagrees")],
)
def test_a_faulty_kernel_warns_once_and_never_touches_the_weights(break_kernel, fault, reason):
    break_kernel(fault)
    with pytest.warns(RuntimeWarning, match=f"portable back end.*{reason}") as caught:
        optimizers = [on_triton(backend="auto", mode=mode) for mode in ("m", "c")]
    assert len(caught) == 1
    portable = on_triton(backend="portable", mode="m")
    for optimizer in (portable, *optimizers):
        feed(optimizer, range(2))
        assert optimizer.backends_used == ("portable",)
    assert_identical(params_of(optimizers[0]), params_of(portable))
    with pytest.raises(ValueError, match=f"{reason}.*use backend='auto'"):
        on_triton()


def test_a_faulty_accumulation_is_refused_before_any_backward_pass(break_kernel):
    break_kernel(lambda batch, k, right: right(batch, k))
    optimizer = on_triton([(3,)], backend="auto")
    break_kernel(overshoots)
    with pytest.raises(RuntimeError, match=r"cannot accumulate.*disagrees"):
        optimizer.release_gradients(accumulate=True)


def test_a_sound_kernel_is_verified_once_and_draws_no_global_random_number(break_kernel):
    calls = []
    break_kernel(lambda batch, k, right: calls.append(right(batch, k)))
    before = torch.get_rng_state()
    for _ in range(2):
        optimizer = on_triton([(3,)], backend="auto")
        feed(optimizer, [0])
    assert optimizer.backends_used == ("triton",)
    assert len(calls) == 4 + 2  # the trial's steps, and the user's
    assert torch.equal(torch.get_rng_state(), before)


def test_capture_is_refused_where_a_replay_would_be_wrong(monkeypatch):
    fresh, portable, warm = on_triton(), on_triton(backend="portable"), on_triton()
    feed(portable, [0])
    feed(warm, [0])
    monkeypatch.setattr(backends, "capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="take one ordinary step"):
        feed(fresh, [0])
    with pytest.raises(RuntimeError, match="cannot capture"):
        feed(portable, [1])
    feed(warm, [1])
    assert [int(state["step"]) for state in warm.state.values()] == [2] * len(SHAPES)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="Triton's launcher needs a C compiler")
@pytest.mark.parametrize("capability", [75, 90])
def test_compiles_for_a_gpu_with_wide_loads_and_tries_each_binary_first(capability, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(script.parents[2])}
    command = [sys.executable, script, str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    programs = json.loads(done.stdout)
    steps = {"step_tiles", "pass_over_tiles"}
    others = {"add_tiles", "advance", "advance_outputs", "finish_first_factor"}
    if capability == 90:
        others |= {"mean_columns", "pass_over_groups", "begin_step", "look", "add_look", "end_step"}
    assert {program["name"] for program in programs} >= steps | others
    for program in programs:
        assert program["target"].startswith(f"sm_{capability}")
        assert program["cubin_bytes"] > 0
        assert program["wide_loads"] or program["name"] not in steps
        assert program["first_ran_in_a_trial"], program["name"]
