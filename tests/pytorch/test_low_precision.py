"""Weights and state in 16 bits, on every back end."""

import math
from itertools import cycle

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from reference import Reference
from support import (
    MODES,
    all_three_backends,
    assert_identical,
    device_for,
    each_mode,
    feed,
    modes_with,
    noise,
    parameter,
    snapshot,
    through_disk,
)
from torch import nn

from stochapprox.optim import BCOS
from stochapprox.optim._kernels.portable import rounding

pytestmark = pytest.mark.slow

HALVES = [torch.bfloat16, torch.float16]
each_half = pytest.mark.parametrize("dtype", HALVES)


def wide(tensor):
    return tensor.detach().cpu().double()


def assert_is_a_neighbour(stored, exact):
    """Less than one spacing from the exact value, allowing for float32's own rounding."""
    info, exact = torch.finfo(stored.dtype), torch.as_tensor(exact)
    spacing = info.eps * torch.exp2(exact.abs().clamp_min(info.tiny).log2().floor())
    assert ((wide(stored) - exact).abs() <= spacing + 1e-6).all()


def constant(value, dtype, backend, size=20_000):
    return nn.Parameter(torch.full((size,), value, dtype=dtype, device=device_for(backend)))


def follow_reference(param, backend, state_dtype=None, **settings):
    optimizer = BCOS([param], backend=backend, state_dtype=state_dtype, **settings)
    reference = Reference(wide(param), **settings)
    for step in range(4):
        feed(optimizer, [step])
        assert_is_a_neighbour(param, reference.step(wide(param.grad)))
        reference.x, state = wide(param).numpy(), optimizer.state[param]
        if "momentum" in state:
            assert_is_a_neighbour(state["momentum"], reference.m)
            reference.m = wide(state["momentum"]).numpy()
        if "second_moment" in state and "block" not in settings:
            assert_is_a_neighbour(state["second_moment"], reference.v)
            reference.v = wide(state["second_moment"]).numpy()
    assert optimizer.backends_used == (backend,)


@pytest.mark.parametrize(("mode", "dtype"), list(zip(MODES, cycle(HALVES))))
@all_three_backends
def test_step_is_rounded_only_once(mode, dtype, backend):
    """Each pair compiles a kernel, and a format's rounding is the same code in every mode."""
    param = parameter((70, 61), 0, dtype, device_for(backend))
    follow_reference(param, backend, lr=0.05, mode=mode)


@pytest.mark.parametrize(("mode", "dtype"), [("c", torch.float16), ("adam", torch.bfloat16)])
@all_three_backends
def test_adjusted_gradient_is_not_rounded(mode, dtype, backend):
    """One mode for each loop: the adjustment comes before a mode's own arithmetic."""
    param = parameter((70, 61), 0, dtype, device_for(backend))
    adjusted = {"decoupled_weight_decay": False, "maximize": True}
    follow_reference(param, backend, lr=0.05, mode=mode, **adjusted)


@pytest.mark.parametrize(("mode", "dtype"), list(zip(modes_with("block"), cycle(HALVES))))
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_blocks_are_rounded_only_once(mode, dtype, backend):
    follow_reference(parameter((20, 30), 0, dtype), backend, lr=0.05, mode=mode, block="row")


@pytest.mark.parametrize("mode", ["c", "m", "adam"])
@all_three_backends
def test_float32_weights_with_bfloat16_state(mode, backend):
    param = parameter((70, 61), 0, torch.float32, device_for(backend))
    follow_reference(param, backend, torch.bfloat16, lr=0.05, mode=mode)


@all_three_backends
@pytest.mark.parametrize(
    ("dtype", "start", "share"),
    [(dtype, *case) for dtype in HALVES for case in [(1.5, 0.02), (1.5, 0.5), (-3.0, 0.9)]]
    + [(torch.float16, 2.0**-17, 0.3), (torch.float16, 0.0, 0.25)],  # subnormal
)
def test_rounding_is_unbiased(dtype, backend, start, share):
    """A step of `share` of a spacing moves that share of the weights by one spacing."""
    info = torch.finfo(dtype)
    spacing = info.eps * 2.0 ** math.floor(math.log2(max(abs(start), info.tiny)))
    param = constant(start, dtype, backend)
    param.grad = torch.ones_like(param)
    BCOS([param], lr=share * spacing, weight_decay=0, eps=0, backend=backend).step()
    moves = (start - wide(param)) / spacing
    assert set(moves.tolist()) == {0, 1}
    assert abs(moves.mean() - share) < 4 * math.sqrt(share * (1 - share) / len(moves))


@each_half
@all_three_backends
def test_small_updates_add_up_independently(dtype, backend):
    """Each step is a 32nd of a spacing, which rounding to nearest would lose."""
    steps, share, spacing = 64, 1 / 32, torch.finfo(dtype).eps
    param = constant(1.0, dtype, backend, size=4096)
    optimizer = BCOS([param], lr=share * spacing, weight_decay=0, eps=0, backend=backend)
    param.grad = -torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    moves, variance = (wide(param) - 1) / spacing, steps * share * (1 - share)
    assert abs(moves.mean() - steps * share) < 4 * math.sqrt(variance / len(moves))
    assert moves.var() == pytest.approx(variance, rel=0.1)  # binomial, so steps are independent
    assert abs(torch.corrcoef(torch.stack([moves[1:], moves[:-1]]))[0, 1]) < 4 / 64


@all_three_backends
@pytest.mark.parametrize(("dtype", "beta"), [(torch.float16, 0.9), (torch.bfloat16, 0.999)])
def test_idle_momentum_decays_at_its_rate(backend, dtype, beta):
    """Rounded to nearest, it would stick: 0.999 × a bfloat16 is that bfloat16."""
    param = constant(0.0, dtype, backend, size=4096)
    optimizer = BCOS([param], beta=beta, backend=backend)
    for gradient in [2.0**-12] + [0.0] * 80:
        param.grad = torch.full_like(param, gradient)
        optimizer.step()
    momentum = wide(optimizer.state[param]["momentum"])
    assert abs(momentum.mean() - 2.0**-12 * beta**80) < 4 * momentum.std() / 64


@all_three_backends
def test_idle_second_moment_decays_at_its_rate(backend):
    param = constant(0.0, torch.bfloat16, backend, size=4096)
    optimizer = BCOS([param], mode="g", beta2=0.999, backend=backend)
    for gradient in [1.0] + [0.0] * 10:
        param.grad = torch.full_like(param, gradient)
        optimizer.step()
    moment = wide(optimizer.state[param]["second_moment"])
    assert abs(moment.mean() - 0.999**10) < 4 * moment.std() / 64


@each_mode
@all_three_backends
def test_small_float16_gradient_takes_a_step_of_lr(mode, backend):
    param = constant(0.0, torch.float16, backend, size=3)
    optimizer = BCOS([param], lr=1e-3, eps=1e-8, mode=mode, backend=backend)
    for _ in range(2):
        param.grad = torch.full_like(param, 1e-4)
        optimizer.step()
    assert param.tolist() == pytest.approx([-2e-3] * 3, rel=0.011)


@each_half
@all_three_backends
def test_every_representable_weight_survives_a_step_of_zero(dtype, backend):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[~((values != 0) & (values.abs() < 2.0**-126))]  # a GPU may flush these
    param = nn.Parameter(values.to(device_for(backend), copy=True))
    param.grad = torch.ones_like(param)
    BCOS([param], lr=0.0, backend=backend).step()
    torch.testing.assert_close(param.detach().cpu(), values, rtol=0, atol=0, equal_nan=True)


@each_half
@all_three_backends
def test_nan_gradient_shows_in_its_own_weight_alone(dtype, backend):
    param = constant(1.0, dtype, backend, size=3)
    param.grad = torch.tensor([math.nan, 1.0, math.inf]).to(param)
    BCOS([param], backend=backend).step()
    assert param.isnan().tolist() == [True, False, True]


@each_half
@given(st.floats(-6e4, 6e4, width=32))
@example(2.0**-25 + 7 * 2.0**-40)  # subnormal in float16, and between two values of the noise
def test_all_noises_average_to_the_value(dtype, value):
    bits = torch.arange(2**16, dtype=torch.int32)
    stored = torch.empty(len(bits), dtype=dtype)
    rounding.store(stored, torch.full((len(bits),), value), bits)
    assert len(stored.unique()) <= 2
    # Below float16's normal range, the lift to 2⁻¹⁴ is itself rounded to float32.
    lifted = dtype == torch.float16 and abs(value) < 2.0**-14
    assert abs(stored.double().mean().item() - value) <= (2.0**-38 if lifted else 0)


@each_half
@all_three_backends
def test_back_ends_draw_the_same_noise(dtype, backend):
    """Here the arithmetic is exact, so any difference would come from the noise."""
    results = []
    for each in (backend, "portable" if backend == "cpu" else "cpu"):
        param = constant(1.0, dtype, each, size=40_000)
        optimizer = BCOS([param], lr=2.0**-13, beta=0.5, weight_decay=0, eps=0, backend=each)
        param.grad = torch.ones_like(param)
        for _ in range(3):
            optimizer.step()
        results.append(param.detach().cpu())
    assert len(results[0].unique()) > 2
    assert_identical(*results)


@each_half
def test_tensors_of_one_shape_are_rounded_independently(dtype):
    spacing = torch.finfo(dtype).eps
    starts = [(1.25 + noise((10_000,), seed).abs() / 8).to(dtype) for seed in (0, 1)]
    params = [nn.Parameter(start.clone()) for start in starts]
    for param in params:
        param.grad = torch.ones_like(param)
    BCOS(params, lr=spacing / 2, weight_decay=0, eps=0).step()
    moved = torch.stack([(p != start).double() for p, start in zip(params, starts, strict=True)])
    assert abs(torch.corrcoef(moved)[0, 1]) < 0.08  # about 3% start equal, and so move alike


@pytest.mark.parametrize("share", [0.5, 1 / 32])
def test_the_noise_is_uncorrelated_between_neighbours_and_between_steps(share):
    """With equal weights, which add nothing to the hash. `share` of the elements round up."""
    weights = torch.ones(8192, dtype=torch.bfloat16)
    noises = torch.stack([rounding.noise(weights, step, 0) for step in range(256)])
    ups = ((noises >= (1 - share) * 2**16).double() - share) / math.sqrt(share * (1 - share))
    assert abs(ups.mean()) < 4 / math.sqrt(ups.numel())
    correlations = torch.fft.irfft2(torch.fft.rfft2(ups).abs() ** 2) / ups.numel()
    assert correlations[0, 1:1025].abs().max() < 0.02
    assert correlations[1:65, 0].abs().max() < 0.02


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_nan_with_every_bit_set_shows_too(backend):
    param = constant(1.0, torch.bfloat16, backend, size=64)
    param.grad = torch.ones_like(param)
    every_bit = torch.full((64,), -1, dtype=torch.int32).view(torch.float32)
    BCOS([param], mode="g", direction=lambda _: every_bit, backend=backend).step()
    assert param.isnan().all()


@pytest.mark.parametrize("name", ["bfloat16", "torch.bfloat16"])
def test_state_dtype_can_be_named(name):
    named, typed = (
        optimizer_of("cpu", torch.float32, state_dtype=d) for d in (name, torch.bfloat16)
    )
    feed(named, [0])
    feed(typed, [0])
    assert_identical(snapshot(named), snapshot(typed))


def optimizer_of(backend, dtype, **settings):
    params = [parameter(shape, 0, dtype, device_for(backend)) for shape in [(70, 61), (5,)]]
    return BCOS(params, lr=1e-3, backend=backend, **settings)


@all_three_backends
@pytest.mark.parametrize(
    ("settings", "dtype", "state_dtype"),
    [
        ({"signal_fraction": True}, torch.bfloat16, None),
        ({"mode": "m"}, torch.float16, None),
        ({"mode": "m"}, torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_resume_repeats_the_rounding_whatever_the_generator(backend, settings, dtype, state_dtype):
    unbroken = optimizer_of(backend, dtype, state_dtype=state_dtype, **settings)
    feed(unbroken, range(2))
    weights, checkpoint = through_disk(snapshot(unbroken))
    generator = torch.get_rng_state()
    feed(unbroken, range(2, 5))
    assert torch.equal(torch.get_rng_state(), generator)

    torch.rand(3)
    resumed = BCOS(weights, backend=backend)
    resumed.load_state_dict(checkpoint)
    feed(resumed, range(2, 5))
    assert_identical(snapshot(resumed), snapshot(unbroken))
    assert resumed.state[weights[0]]["momentum"].dtype == (state_dtype or dtype)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "momentum", "moment"),
    [
        (torch.bfloat16, None, torch.bfloat16, torch.bfloat16),
        (torch.float16, None, torch.float16, torch.float32),
        (torch.float32, torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float32, torch.float32),
    ],
)
def test_dtypes_of_the_state(dtype, state_dtype, momentum, moment):
    optimizer = optimizer_of("portable", dtype, state_dtype=state_dtype, mode="m")
    feed(optimizer, [0])
    for state in optimizer.state.values():
        assert (state["momentum"].dtype, state["second_moment"].dtype) == (momentum, moment)


def test_state_dtype_can_change_during_training():
    optimizer = optimizer_of("cpu", torch.float32)
    feed(optimizer, range(2))
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16
    feed(optimizer, [2])
    for state in optimizer.state.values():
        assert (state["step"], state["momentum"].dtype) == (3, torch.bfloat16)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, torch.float16), (torch.float32, "int4"), (torch.float64, torch.bfloat16)],
)
def test_unsuitable_state_dtype_is_refused(dtype, state_dtype):
    with pytest.raises(ValueError, match="state_dtype"):
        optimizer_of("cpu", dtype, state_dtype=state_dtype)
