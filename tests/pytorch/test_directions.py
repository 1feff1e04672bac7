"""The spectral direction and users' callables."""

import pytest
import torch
from reference import Reference, newton_schulz
from support import (
    SLOW_HALVES,
    assert_follows,
    assert_identical,
    each_backend,
    each_pair,
    feed,
    modes_with,
    needs_muon,
    noise,
    parameter,
    snapshot,
    through_disk,
)

from stochapprox.optim import BCOS
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._rules import orthogonalise

SPECTRAL = {"mode": "m", "block": "row", "direction": "spectral"}
MATRICES = [(6, 6), (4, 9), (6, 6), (20, 5), (4, 9), (5, 3, 2, 2), (1, 4), (7, 5)]


@each_backend
@each_pair(
    mode=modes_with("direction"),
    block=["coordinate", "row", "tensor"],
    direction={"spectral": "spectral", "cubic": lambda d: d**3 + 2 * d},
    extra={"plain": {}, "adjusted": {"decoupled_weight_decay": False, "maximize": True}},
)
def test_matches_the_formulas(backend, mode, block, direction, extra):
    settings = {"lr": 0.05, "mode": mode, "block": block, "direction": direction, **extra}
    params = [parameter(shape, seed) for seed, shape in enumerate(MATRICES)]
    optimizer = BCOS(params, backend=backend, **settings)
    references = [Reference(param.detach(), **settings) for param in params]
    for step in range(4):
        feed(optimizer, [step])
        for param, reference in zip(params, references, strict=True):
            reference.step(param.grad)
            assert_follows(param, reference)


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32)])
@pytest.mark.parametrize("bfloat16", [False, True])
@each_backend
def test_orthogonalisation_is_near_the_polar_factor(shape, bfloat16, backend):
    u, _, vh = torch.linalg.svd(noise(shape, 0), full_matrices=False)
    matrix = u * torch.logspace(0, -1.5, 32, dtype=torch.float64) @ vh
    stack = matrix.to(torch.bfloat16 if bfloat16 else torch.float32)[None]
    result = (
        backends.load(backend)
        .plan_orthogonalisation(orthogonalise.MUON, Scratch())(stack)[0]
        .double()
    )
    # Five steps leave the singular values in a band around one, and the vectors as they were.
    assert torch.linalg.matrix_norm(result - u @ vh, 2) < 0.35
    exact = torch.from_numpy(newton_schulz(matrix.numpy()))
    assert (result - exact).norm() / exact.norm() < (0.05 if bfloat16 else 1e-5)


@needs_muon
def test_spectral_direction_is_muons():
    ours, theirs = (torch.nn.Parameter(torch.zeros(24, 64)) for _ in range(2))
    feed(BCOS([ours], mode="m", block="tensor", direction="spectral"), [0])
    feed(torch.optim.Muon([theirs], nesterov=False), [0])
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.999


def test_complex_matrices_use_the_conjugate_transpose():
    param = torch.nn.Parameter(torch.zeros(4, 9, dtype=torch.complex128))
    feed(BCOS([param], lr=1, eps=0, mode="m", block="tensor", direction="spectral"), [0])
    expected = torch.from_numpy(newton_schulz(param.grad.numpy()))
    torch.testing.assert_close(-param.data, expected / (expected.abs().square().mean() / 2).sqrt())


@pytest.mark.parametrize("dtype", [torch.float32, *SLOW_HALVES])
def test_each_row_first_moves_by_lr(dtype):
    param = torch.nn.Parameter(torch.zeros(8, 3, 3, 3, dtype=dtype))
    param.data = param.data.to(memory_format=torch.channels_last)
    feed(BCOS([param], lr=0.25, **SPECTRAL), [0])
    sizes = param.float().square().mean(dim=(1, 2, 3)).sqrt()
    assert sizes.tolist() == pytest.approx([0.25] * 8, rel=max(torch.finfo(dtype).eps, 2e-5))


def test_zero_and_empty_matrices_stay_put():
    params = [parameter((3, 4)), parameter((0, 4)), parameter((4, 0))]
    for param in params:
        param.grad = torch.zeros_like(param)
    BCOS(params, weight_decay=0, eps=0, **SPECTRAL).step()
    assert_identical(params[0].data, noise((3, 4), 0))


def test_autocast_does_not_reach_the_step(monkeypatch):
    monkeypatch.setattr(orthogonalise, "multiplies_bfloat16", lambda device: False)
    plain, inside = (parameter((6, 8), dtype=torch.float32) for _ in range(2))
    feed(BCOS([plain], **SPECTRAL), range(2))
    with torch.autocast("cpu"):
        feed(BCOS([inside], **SPECTRAL), range(2))
    assert_identical(inside, plain)


@pytest.mark.parametrize("mode", modes_with("direction"))
def test_callable_may_work_in_place(mode):
    params = [parameter((5,)), parameter((5,))]
    for param, direction in zip(params, (torch.Tensor.tanh_, torch.tanh), strict=True):
        feed(BCOS([param], mode=mode, direction=direction), range(3))
    assert_identical(params[0], params[1])
    assert_identical(params[0].grad, params[1].grad)


@pytest.mark.parametrize(
    ("broken", "error", "message"),
    [
        (lambda d: 1 / 0, ZeroDivisionError, "division"),
        (lambda d: None, ValueError, "'second' got NoneType.*shape \\(3,\\)"),
        (lambda d: d[:1], ValueError, "'second' got shape \\(1,\\)"),
        (lambda d: d.to_sparse(), ValueError, "'second' got a sparse tensor"),
    ],
)
def test_failing_callable_changes_nothing(broken, error, message):
    named = [("first", parameter((2,))), ("second", parameter((3,)))]
    optimizer = BCOS(named, mode="m", direction=torch.tanh)
    feed(optimizer, range(3))
    before = snapshot(optimizer)
    optimizer.param_groups[0]["direction"] = lambda d: broken(d) if len(d) == 3 else d
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_checkpoint_holds_no_callable():
    def build(direction):
        return BCOS([parameter((5,))], mode="m", direction=direction)

    def squash(direction):
        return direction.tanh()

    first, second = build(squash), build(squash)
    feed(first, range(2))
    checkpoint = through_disk(first.state_dict())
    second.load_state_dict(checkpoint)
    assert first.param_groups[0]["direction"] is second.param_groups[0]["direction"] is squash
    with pytest.raises(ValueError, match="saved with a callable direction"):
        build(None).load_state_dict(checkpoint)
    with pytest.raises(ValueError, match="saved without a callable direction"):
        second.load_state_dict(build(None).state_dict())


def test_callable_may_reuse_its_output_buffer():
    buffer = torch.empty(5, dtype=torch.float64)
    runs = [[parameter((5,), seed) for seed in range(2)] for _ in range(2)]
    feed(BCOS(runs[0], mode="m", direction=lambda m: torch.tanh(m, out=buffer)), range(3))
    feed(BCOS(runs[1], mode="m", direction=torch.tanh), range(3))
    assert_identical(*runs)
