"""Momentum in 8 bits: its codes, steps on every back end, and checkpoints."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import MatrixReference, Reference
from support import (
    all_three_backends,
    assert_identical,
    device_for,
    each_backend,
    feed,
    needs_triton,
    noise,
    parameter,
    params_of,
    snapshot,
    through_disk,
)
from torch import nn

from stochapprox.optim import BCOS, DropInBCOS
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.scratch import Scratch

pytestmark = pytest.mark.slow

# What codes 0 to 127 stand for, as a share of the scale: eight segments of 16 equal steps.
LEVELS = np.array(
    [(2**segment * (1 + k / 16) - 1) / 247 for segment in range(8) for k in range(16)]
)
# Whole groups that span tiles, a ragged row, and filters.
SHAPES = [(140, 320), (5, 100), (6, 4, 4, 4)]


def scale_of_each(codes, scales):
    length = codes.numel() // max(len(scales), 1)
    return (
        scales.cpu().double().repeat_interleave(64, dim=1)[:, :length].reshape(codes.shape).numpy()
    )


def values_of(codes, scales):
    signed = codes.cpu().numpy().astype(int)
    return np.sign(signed) * LEVELS[np.abs(signed)] * scale_of_each(codes, scales)


def assert_brackets(codes, scales, exact):
    """Each code is one of the two around the exact value, up to float32's own rounding."""
    shares = np.asarray(exact, float) / np.maximum(scale_of_each(codes, scales), 1e-300)
    assert np.abs(shares).max() <= 1 + 1e-5
    position = np.sign(shares) * np.interp(np.abs(shares), LEVELS, np.arange(128))
    assert np.abs(codes.cpu().numpy() - position).max() < 1.01


def encoded(values, backend, step=0):
    values = values.to(device_for(backend))
    codes = torch.empty_like(values, dtype=torch.int8)
    scales = values.new_empty((len(values), -(-values.shape[1] // 64)), dtype=torch.bfloat16)
    backends.load(backend).encode(values, codes, scales, step, 0)
    return codes, scales


@each_backend
@given(st.integers(1, 200), st.integers(-25, 25), st.integers(0, 1000))
def test_codes_bracket_values_of_any_size(backend, length, exponent, seed):
    values = (noise((3, length), seed) ** 3 * 10.0**exponent).float()
    codes, scales = encoded(values, backend, step=seed)
    assert_brackets(codes, scales, values)
    assert (codes.abs().amax(dim=1) >= 126).all()  # the scale is no larger than it must be
    decoded = backends.load(backend).decode(codes, scales)
    np.testing.assert_allclose(decoded, values_of(codes, scales), rtol=1e-5)


@needs_triton
def test_triton_codes_a_whole_batch_as_the_portable_back_end_does():
    """With a scale of 247 the arithmetic is exact."""
    values = [(noise(shape, 0) * 2000).round().float() / 64 for shape in ((70, 150), (3, 5))]
    for each in values:
        each[:, ::64] = 247
    expected = [encoded(each, "portable", step=7) for each in values]
    device = device_for("triton")
    codes, scales = (
        [torch.zeros_like(x, device=device) for x in xs] for xs in zip(*expected, strict=True)
    )
    steps = [torch.tensor(8, device=device)] * 2
    batch = Batch(codes, codes, {"momentum": codes, "momentum_scale": scales}, steps, codes)
    copies = backends.load("triton").plan_decoding(batch, [0, 0], Scratch())
    momenta = [copy.copy_(each) for copy, each in zip(copies.read(batch), values, strict=True)]
    copies.write(batch, momenta)
    for *stored, decoded, right in zip(codes, scales, copies.read(batch), expected, strict=True):
        assert_identical([each.cpu() for each in stored], right)
        np.testing.assert_allclose(decoded.cpu(), values_of(*stored), rtol=1e-5)


@each_backend
def test_back_ends_draw_the_same_noise(backend):
    """With a scale of 247 the arithmetic is exact, so any difference would come from the noise."""
    values = (noise((70, 150), 0) * 2000).round().float() / 64
    values[:, ::64] = 247
    codes, scales = encoded(values, backend, step=7)
    assert_identical((codes.cpu(), scales.cpu()), encoded(values, "portable", step=7))
    decoded = backends.load(backend).decode(codes, scales)
    np.testing.assert_allclose(decoded.cpu(), values_of(codes, scales), rtol=1e-5)


def test_rounding_is_unbiased_and_uncorrelated():
    values = torch.full((200, 64), 247 * float(0.7 * LEVELS[40] + 0.3 * LEVELS[41]))
    values[:, 0] = 247
    ups = torch.stack([encoded(values, "cpu", step)[0][:, 1:] - 40 for step in range(200)]).double()
    assert set(ups.unique().tolist()) == {0, 1}
    limit = 4 / 200  # four standard errors, if each group of each step counted only once
    assert abs(ups.mean() - 0.3) < limit * 0.21**0.5
    for axis in range(3):  # between steps, groups, and neighbours in a group
        for lag in (1, 2, 8):
            pairs = torch.stack([ups.flatten(), ups.roll(lag, axis).flatten()])
            assert abs(torch.corrcoef(pairs)[0, 1]) < limit


@all_three_backends
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.float32, {"mode": "adam", "maximize": True}),
        (torch.bfloat16, {"mode": "adam"}),
    ],
    ids=str,
)
def test_a_step_is_exact_but_for_its_rounding(backend, dtype, settings):
    # Triton's tiles have fewer rows than the CPU's, and its interpreter is slow.
    shapes = [(66, 320), *SHAPES[1:]] if backend == "triton" else SHAPES
    params = [parameter(shape, 0, dtype, device_for(backend)) for shape in shapes]
    optimizer = BCOS(params, lr=0.05, backend=backend, state_dtype="int8", **settings)
    references = [Reference(p.detach().cpu().double(), lr=0.05, **settings) for p in params]
    for step in range(3):
        feed(optimizer, [step])
        for param, reference in zip(params, references, strict=True):
            expected = reference.step(param.grad.cpu().double())
            actual = param.detach().cpu().double().numpy()
            np.testing.assert_allclose(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
            stored = [optimizer.state[param][name] for name in ("momentum", "momentum_scale")]
            assert_brackets(*stored, reference.m)
            reference.x, reference.m = actual, values_of(*stored)
    assert optimizer.backends_used == (backend,)


def test_the_spectral_step_is_too(monkeypatch):
    monkeypatch.setattr(
        "stochapprox.optim._rules.orthogonalise.multiplies_bfloat16", lambda _: False
    )
    settings = {"lr": 0.05, "mode": "m", "block": "row", "direction": "spectral"}
    param = parameter((24, 70), 0, torch.float32)
    optimizer = BCOS([param], state_dtype="int8", **settings)
    reference = Reference(param.detach(), **settings)
    for step in range(3):
        feed(optimizer, [step])
        np.testing.assert_allclose(param.detach(), reference.step(param.grad), atol=1e-4)
        stored = [optimizer.state[param][name] for name in ("momentum", "momentum_scale")]
        assert_brackets(*stored, reference.m)
        reference.m = values_of(*stored)


@all_three_backends
def test_the_whitened_step_is_too(backend, monkeypatch):
    monkeypatch.setattr(
        "stochapprox.optim._rules.orthogonalise.multiplies_bfloat16", lambda _: False
    )
    param = parameter((24, 70), 0, torch.float32, device_for(backend))
    optimizer = BCOS([param], lr=0.05, direction="whitened", backend=backend, state_dtype="int8")
    reference = MatrixReference(param.detach().cpu(), lr=0.05)
    for step in range(3):
        feed(optimizer, [step])
        np.testing.assert_allclose(
            param.detach().cpu(), reference.step(param.grad.cpu()), atol=1e-4
        )
        stored = [optimizer.state[param][name] for name in ("momentum", "momentum_scale")]
        assert_brackets(*stored, reference.averages["m"])
        reference.averages["m"] = values_of(*stored)


@pytest.mark.parametrize(
    "settings",
    [
        {"block": "row"},
        {"signal_fraction": True},
        {"mode": "m"},
        {"mode": "g"},
        {"mode": "m", "direction": lambda m: m.flip(0)},
    ],
    ids=lambda settings: str(list(settings)),
)
def test_every_other_setting_stays_near_full_precision(settings):
    moves = []
    for state_dtype in ("int8", None):
        params = [parameter(shape, 0, torch.float32) for shape in SHAPES]
        params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
        starts = [param.detach().clone() for param in params]
        feed(BCOS(params, state_dtype=state_dtype, **settings), range(6))
        moves.append([param.detach() - start for param, start in zip(params, starts, strict=True)])
    for coarse, fine in zip(*moves, strict=True):
        assert 0 < (coarse - fine).norm() < 0.05 * fine.norm()  # codes are at most 6% apart


@each_backend
def test_idle_momentum_decays_at_its_rate(backend):
    """Rounded to nearest, the scale and the codes would stick."""
    param = nn.Parameter(torch.zeros(64, 64))
    optimizer = BCOS([param], beta=0.999, backend=backend, state_dtype="int8")
    first = noise((64, 64), 0, torch.float32).abs()
    for gradient in [first] + [torch.zeros(64, 64)] * 100:
        param.grad = gradient
        optimizer.step()
    state = optimizer.state[param]
    errors = values_of(state["momentum"], state["momentum_scale"]) - 0.999**100 * first.numpy()
    assert abs(errors.mean()) < 4 * errors.std() / 64


@all_three_backends
def test_zeros_stay_zero_and_nan_shows(backend):
    param = nn.Parameter(torch.ones(2, 64, device=device_for(backend)))
    optimizer = BCOS([param], weight_decay=0, backend=backend, state_dtype="int8")
    for value in (torch.nan, 0.0):
        param.grad = torch.zeros_like(param)
        param.grad[1, 3] = value
        optimizer.step()
    assert (param[0] == 1).all()
    assert param[1].isnan().all()


@pytest.mark.parametrize("kind", [BCOS, DropInBCOS])
def test_state_takes_under_1_07_bytes_a_parameter(kind):
    shapes = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,)]
    optimizer = kind([parameter(shape, 0, torch.float32) for shape in shapes], state_dtype="int8")
    feed(optimizer, [0])
    tensors = [
        v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)
    ]
    assert sum(t.nbytes for t in tensors) / sum(p.numel() for p in params_of(optimizer)) < 1.07


def test_only_a_long_vector_is_coded():
    optimizer = BCOS(
        [parameter((n,), 0, torch.float32) for n in (4096, 70_001)], state_dtype="int8"
    )
    feed(optimizer, range(2))
    assert [optimizer.state[p]["momentum"].dtype for p in params_of(optimizer)] == [
        torch.float32,
        torch.int8,
    ]


def built(kind=DropInBCOS, weights=None, **settings):
    weights = weights or [parameter(shape, 0, torch.float32) for shape in [*SHAPES, (5,)]]
    return kind([weight.detach().clone().requires_grad_() for weight in weights], **settings)


@pytest.mark.parametrize("kind", [BCOS, DropInBCOS])
def test_resume_is_exact_on_any_number_of_threads(kind, set_threads):
    unbroken = built(kind, state_dtype="int8")
    feed(unbroken, range(2))
    resumed = built(kind, params_of(unbroken), state_dtype=torch.int8)
    resumed.load_state_dict(through_disk(unbroken.state_dict()))
    for threads, optimizer in ((1, unbroken), (3, resumed)):
        set_threads(threads)
        feed(optimizer, range(2, 4))
    assert_identical(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("writer", [DropInBCOS, torch.optim.AdamW])
def test_a_checkpoint_converts_to_8_bits_and_back(writer):
    full, coded, back = built(writer), built(state_dtype="int8"), built()
    feed(full, range(3))
    coded.load_state_dict(through_disk(full.state_dict()))
    back.load_state_dict(through_disk(coded.state_dict()))
    for index in range(len(SHAPES)):
        first, second, third = (each.state_dict()["state"][index] for each in (full, coded, back))
        stored = second["momentum"], second["momentum_scale"]
        assert_brackets(*stored, first.get("momentum", first.get("exp_avg")))
        np.testing.assert_allclose(third["momentum"], values_of(*stored), rtol=1e-5)
        assert "momentum_scale" not in third
    for optimizer in (coded, back):
        feed(optimizer, [3])
    torch.testing.assert_close(params_of(coded), params_of(back))


def test_state_dtype_can_change_during_training():
    optimizer = built(BCOS)
    for step, (name, dtype) in enumerate([("int8", torch.int8), (None, torch.float32)] * 2):
        optimizer.param_groups[0]["state_dtype"] = name
        feed(optimizer, [step])
        state = optimizer.state[params_of(optimizer)[0]]
        assert (state["step"], state["momentum"].dtype) == (step + 1, dtype)


def test_codes_without_their_scales_are_refused():
    optimizer = built(state_dtype="int8")
    feed(optimizer, [0])
    damaged = through_disk(optimizer.state_dict())
    del damaged["state"][0]["momentum_scale"]
    with pytest.raises(ValueError, match="go with a momentum_scale"):
        optimizer.load_state_dict(damaged)


@pytest.mark.parametrize("width", [64, 10])
def test_sparse_rows_stay_near_full_precision(width):
    start = noise((50, width), 0, torch.float32)
    moves = []
    for state_dtype in ("int8", None):
        table = nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True)
        optimizer = DropInBCOS(table.parameters(), state_dtype=state_dtype)
        for step, rows in enumerate([[1, 7], [7, 49], [1, 1, 49]]):
            optimizer.zero_grad()
            (
                table(torch.tensor(rows)) * noise((len(rows), width), step + 1).float()
            ).sum().backward()
            optimizer.step()
        moves.append(table.weight.detach() - start)
    assert 0 < (moves[0] - moves[1]).norm() < 0.05 * moves[1].norm()
