"""Helpers that the optimizer's tests share."""

import copy
import io
from importlib.util import find_spec
from itertools import combinations, product

import pytest
import torch
from reference import Reference
from torch import nn

from stochapprox._modes import MODES
from stochapprox.optim import BCOS

each_mode = pytest.mark.parametrize("mode", MODES)
each_backend = pytest.mark.parametrize("backend", ["cpu", "portable"])

# The CPU kernel is compiled anew for each, which `make test-fast` has no time for.
SLOW_HALVES = [
    pytest.param(each, marks=pytest.mark.slow) for each in (torch.bfloat16, torch.float16)
]

# Without a GPU, conftest.py has Triton interpret its kernels on CPU tensors.
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has no Muon")
all_three_backends = pytest.mark.parametrize(
    "backend", ["cpu", "portable", pytest.param("triton", marks=needs_triton)]
)


def modes_with(option):
    return [mode.name for mode in MODES.values() if option not in mode.refuses]


def each_pair(**options):
    """Parametrise by a few cases, among which every two values of different options meet.

    An option is a list of values, or a dict from ids to values. Give the back end a decorator of
    its own: back ends share no code, so each needs all the pairs.
    """
    named = {
        name: values if isinstance(values, dict) else {str(value): value for value in values}
        for name, values in options.items()
    }
    unmet = {}  # for each possible case, its pairs that no chosen case has
    for ids in product(*named.values()):
        case = dict(zip(named, ids, strict=True))
        has_blocks = case.get("block", "coordinate") != "coordinate"
        if not (has_blocks and case.get("mode", "c") not in modes_with("block")):
            unmet[ids] = set(combinations(case.items(), 2))
    chosen = []
    while met := unmet[ids := max(unmet, key=lambda ids: len(unmet[ids]))]:
        values = (by_id[key] for by_id, key in zip(named.values(), ids, strict=True))
        chosen.append(pytest.param(*values, id="-".join(ids)))
        unmet = {ids: pairs - met for ids, pairs in unmet.items()}
    return pytest.mark.parametrize(tuple(named), chosen)


def device_for(backend):
    return TRITON_DEVICE if backend == "triton" else "cpu"


def noise(shape, seed, dtype=torch.float64):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=wide).to(dtype)


def parameter(shape, seed=0, dtype=torch.float64, device="cpu"):
    return nn.Parameter(noise(shape, seed, dtype).to(device))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def feed(optimizer, steps):
    """Step with gradients that depend on the step number and the parameter's position alone."""
    for step in steps:
        for index, param in enumerate(params_of(optimizer)):
            gradient = noise(param.shape, 1000 * (step + 1) + index, param.dtype)
            param.grad = gradient.to(param.device)
        optimizer.step()


def small_model(dtype=torch.float32):
    model = nn.Sequential(
        nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 3)
    ).to(dtype)
    for seed, param in enumerate(model.parameters()):
        param.data = noise(param.shape, seed, dtype) / 2
    return model


def model_loss(model, step, device=None):
    like = next(model.parameters())
    inputs, targets = (
        noise(shape, seed, like.dtype).to(device or like.device)
        for shape, seed in (((8, 5), step), ((8, 3), 0))
    )
    return (model(inputs) - targets).square().mean()


def through_disk(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    return copy.deepcopy((params_of(optimizer), optimizer.state_dict()))


def assert_identical(actual, expected):
    """Bit for bit, through any nesting of lists, tuples and dicts."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert actual == expected


def assert_follows(param, reference):
    """Equal to the float64 reference, up to the rounding of a few steps."""
    tolerance = 1e-12 if param.dtype in (torch.float64, torch.complex128) else 1e-5
    actual = torch.view_as_real(param.detach()) if param.is_complex() else param.detach()
    expected = torch.as_tensor(reference.x)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def check_against_reference(shapes, dtype, backend, steps=5, **settings):
    device = device_for(backend)
    params = [parameter(shape, seed, dtype, device) for seed, shape in enumerate(shapes)]
    optimizer = BCOS(params, backend=backend, **settings)
    references = [Reference(param.detach().cpu(), **settings) for param in params]
    for step in range(steps):
        feed(optimizer, [step])
        for param, reference in zip(params, references, strict=True):
            reference.step(param.grad.cpu())
            assert_follows(param, reference)
    assert optimizer.backends_used == (backend,)


def updates(gradients, **settings):
    """The step taken for each gradient, in units of lr."""
    x = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = BCOS([x], lr=1.0, weight_decay=0, eps=0, **settings)
    taken = []
    for gradient in gradients:
        x.data.zero_()
        x.grad = gradient.clone()
        optimizer.step()
        taken.append(-x.detach())
    return torch.stack(taken)
