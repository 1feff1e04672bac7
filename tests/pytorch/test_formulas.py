"""Every back end against the formulas, worked examples and proven bounds."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference
from support import (
    MODES,
    assert_follows,
    assert_identical,
    check_against_reference,
    each_backend,
    each_mode,
    each_pair,
    feed,
    modes_with,
    noise,
    parameter,
    updates,
)

from stochapprox import BCOSRule, solve
from stochapprox.optim import BCOS

DECAYS = {
    "none": {"weight_decay": 0.0},
    "decoupled": {"weight_decay": 0.3},
    "coupled": {"decoupled_weight_decay": False},
}
SHAPES = [(), (1,), (37,), (5, 7), (3, 2, 4, 3), (0, 3)]


@each_backend
@each_pair(
    mode=list(MODES),
    block=["coordinate", "row", "tensor", 8],
    decay=DECAYS,
    dtype=[torch.float32, torch.float64],
    maximize=[False, True],
)
def test_matches_the_formulas(mode, decay, backend, dtype, block, maximize):
    settings = {"lr": 0.05, "mode": mode, "maximize": maximize, "block": block}
    check_against_reference(SHAPES, dtype, backend, **settings, **decay)


@pytest.mark.slow
@each_backend
@pytest.mark.parametrize(
    ("mode", "block"),
    [
        *((mode, "coordinate") for mode in ("c", "m", "adam")),
        *(("ratio", block) for block in ("row", "tensor", 1, 1000, 40_000)),
        ("c", "row"),
    ],
)
def test_tensors_that_span_many_tiles(mode, backend, block):
    """Of the modes, "ratio" uses the most: a stored v, and two sums over each block."""
    shapes = [(301, 333), (3,), (2, 70_001), (1 << 15,)]
    check_against_reference(shapes, torch.float32, backend, 3, lr=0.05, mode=mode, block=block)


@pytest.mark.parametrize(
    "settings", [{"mode": "m"}, {"mode": "m", "block": "row"}, {"mode": "adam"}]
)
def test_every_length_of_a_last_partial_vector(settings):
    shapes = [shape for length in range(1, 34) for shape in [(length,), (2, length)]]
    check_against_reference(shapes, torch.float32, "cpu", 2, lr=0.05, **settings)


@each_backend
def test_block_longer_than_any_tensor(backend):
    gradients = noise((3, 5), 0)
    assert_identical(*(updates(gradients, block=b, backend=backend) for b in (10**30, "tensor")))


@each_backend
@each_pair(
    mode=list(MODES),
    block=["coordinate", "row", 4],
    decay=DECAYS,
    dtype=[torch.complex64, torch.complex128],
)
def test_complex_numbers_are_pairs_of_reals(mode, decay, backend, dtype, block):
    real_block = block if isinstance(block, str) else 2 * block
    param = parameter((3, 5), dtype=dtype)
    settings = {"lr": 0.05, "mode": mode, **decay}
    optimizer = BCOS([param], backend=backend, block=block, **settings)
    parts = torch.view_as_real(param.detach())
    reference = Reference(parts, block=real_block, real_parts=True, **settings)
    for step in range(4):
        param.grad = noise((3, 5), step + 1, dtype).conj()  # autograd leaves such lazy views
        optimizer.step()
        reference.step(torch.view_as_real(param.grad.resolve_conj()))
        assert_follows(param, reference)


@given(
    shape=st.lists(st.integers(1, 6), max_size=3),
    mode=st.sampled_from(list(MODES)),
    backend=st.sampled_from(["cpu", "portable"]),
    block=st.sampled_from(["coordinate", "row", "tensor"]) | st.integers(1, 40),
    beta=st.floats(0, 0.999),
    beta2=st.none() | st.floats(0, 0.999),
    eps=st.sampled_from([0.0, 1e-6, 0.5]),
    lr=st.floats(0, 0.1),
    decoupled_weight_decay=st.booleans(),
)
def test_any_settings_match_the_formulas(shape, backend, beta2, **settings):
    beta2 = beta2 if settings["mode"] in modes_with("beta2") else None
    if settings["mode"] not in modes_with("block"):
        del settings["block"]
    check_against_reference([shape], torch.float64, backend, beta2=beta2, **settings)


@each_backend
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("g", [0.933088, 0.896459]),
        ("m", [0.794895, 0.705353]),
        ("c", [0.795779, 0.694453]),
        ("c-full", [0.794595, 0.692676]),
        ("ratio", [0.927046, 0.894229]),
    ],
)
def test_three_steps_worked_by_hand(backend, mode, expected):
    x = torch.nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
    optimizer = BCOS([x], lr=0.1, weight_decay=0.1, eps=0, mode=mode, backend=backend)
    path = []
    for gradient in (2, -1, 0.5):
        x.grad = torch.full_like(x, gradient)
        optimizer.step()
        path.append(x.item())
    assert path == pytest.approx([0.89, *expected], abs=5e-7)


@each_backend
def test_block_worked_by_hand(backend):
    step = updates(torch.tensor([[3.0, 4.0], [1.0, -2.0]]), block="tensor", backend=backend)[1]
    # The example sums over the block, where the optimizer averages.
    assert (step / math.sqrt(2)).tolist() == pytest.approx([0.562254, 0.682736], abs=1e-6)


SUPREMA = {"g": 3.162278, "m": 3.162278, "c": 1.348400, "c-full": 1.296407, "ratio": 2.081139}


@pytest.mark.parametrize("mode", SUPREMA)
@each_backend
@given(st.lists(st.floats(-(2.0**60), 2.0**60, width=32), min_size=1, max_size=12))
def test_no_gradient_moves_a_weight_past_the_supremum(mode, backend, gradients):
    steps = updates(torch.tensor(gradients), mode=mode, backend=backend)
    assert steps.abs().max() <= SUPREMA[mode] * (1 + 1e-6)


@each_backend
@pytest.mark.parametrize("mode", ["c", "c-full"])
def test_conditional_supremum_is_reached(backend, mode):
    steps = updates(torch.tensor([1.0, 11.0]), mode=mode, backend=backend)
    assert steps[1].item() == pytest.approx(SUPREMA[mode], abs=1e-6)


@each_mode
@each_backend
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_without_eps_the_gradient_scale_is_irrelevant(mode, backend, scale):
    gradients = noise((6, 50), 0, torch.float32)
    settings = {"mode": mode, "backend": backend}
    assert_identical(updates(gradients * scale, **settings), updates(gradients, **settings))


@each_mode
@each_backend
@pytest.mark.parametrize("block", ["coordinate", "tensor"])
def test_zero_over_zero_is_zero(mode, backend, block):
    assert not updates(torch.zeros(3, 4), mode=mode, backend=backend, block=block).any()


@each_backend
def test_sign_sgd_and_sign_momentum(backend):
    gradients = noise((6, 40), 0)
    gradients[:, 0] = 0
    momenta = gradients.clone()
    for t in range(1, 6):
        momenta[t] = 0.9 * momenta[t - 1] + 0.1 * gradients[t]
    sign_sgd = updates(gradients, mode="g", beta=0, backend=backend)
    sign_momentum = updates(gradients, mode="m", beta2=0, backend=backend)
    torch.testing.assert_close(sign_sgd, gradients.sign(), rtol=1e-15, atol=0)
    torch.testing.assert_close(sign_momentum, momenta.sign(), rtol=1e-15, atol=0)


@each_mode
@each_backend
def test_idle_state_reaches_zero_without_turning_subnormal(mode, backend):
    param = parameter((4,), dtype=torch.float32)
    beta2 = 0.5 if mode in modes_with("beta2") else None
    optimizer = BCOS([param], beta=0.5, beta2=beta2, mode=mode, backend=backend)
    feed(optimizer, [0])
    param.grad.zero_()
    for _ in range(160):
        optimizer.step()
        tensors = [value for value in optimizer.state[param].values() if torch.is_tensor(value)]
        sizes = torch.cat(tensors).abs()
        assert ((sizes == 0) | (sizes >= np.finfo(np.float32).tiny)).all()
    assert not sizes.any()


@each_mode
@each_backend
def test_nan_gradient_shows_and_an_infinite_mask_survives(mode, backend):
    param = torch.nn.Parameter(torch.tensor([1.0, -math.inf, 1.0]))
    param.grad = torch.tensor([math.nan, 0.0, 1.0])
    BCOS([param], lr=0.5, weight_decay=0, eps=0, mode=mode, backend=backend).step()
    torch.testing.assert_close(param.data, torch.tensor([math.nan, -math.inf, 0.5]), equal_nan=True)


@pytest.mark.slow
@each_backend
@pytest.mark.parametrize("mode", ["g", "m"])
def test_agrees_with_pytorch_optimizer(backend, mode):
    """Not in its mode c, which builds v from the new momentum where the formula has the old."""
    import pytorch_optimizer

    ours, theirs = parameter((30,)), parameter((30,))
    feed(BCOS([ours], lr=0.05, mode=mode, backend=backend), range(20))
    feed(pytorch_optimizer.BCOS([theirs], lr=0.05, mode=mode), range(20))
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("settings", [{}, {"mode": "m", "block": "row", "signal_fraction": True}])
def test_tensor_large_enough_for_long_tiles(settings):
    check_against_reference([(1100, 1001), (5,)], torch.float32, "cpu", 3, lr=0.05, **settings)


@each_mode
@pytest.mark.parametrize("block", ["coordinate", "row", "tensor", 5])
@pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
def test_the_solvers_rule_takes_the_same_steps(mode, block):
    x0, *gradients = noise((7, 3, 4), 0)
    settings = {"mode": mode, "block": block, "weight_decay": 0.1, "beta": 0.8, "eps": 0.01}
    param = x0.clone().requires_grad_()
    optimizer = BCOS([param], 0.1, **settings)
    for gradient in gradients:
        param.grad = gradient
        optimizer.step()
    values = iter(gradients)
    run = solve(
        lambda x, rng: -next(values).numpy(),
        x0.numpy(),
        6,
        step_size=0.1,
        rule=BCOSRule(**settings),
    )
    np.testing.assert_allclose(run.x, param.detach(), rtol=1e-12)
