"""The kernel writes through addresses, so tensors of any layout, changed at any time, must work."""

import pytest
import torch
from reference import Reference
from support import (
    assert_follows,
    assert_identical,
    each_backend,
    each_pair,
    feed,
    noise,
    parameter,
)
from torch import nn

from stochapprox.optim import BCOS

SHAPE = (4, 3, 2, 5)
LAYOUTS = {
    "contiguous": torch.clone,
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "reversed axes": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "gaps": lambda t: torch.stack([t, t + 1], dim=-1)[..., 0],
    "offset": lambda t: torch.cat([t.new_ones(3), t.flatten()])[3:].view(t.shape),
}


@each_backend
@each_pair(block=["coordinate", "row", "tensor", 1, 7, 60], layout=list(LAYOUTS), mode=["m", "c"])
def test_any_layouts_of_parameter_and_gradient(backend, mode, block, layout):
    param, neighbour = nn.Parameter(LAYOUTS[layout](noise(SHAPE, 0))), parameter((5,))
    address, strides = param.data_ptr(), param.stride()
    optimizer = BCOS([param, neighbour], mode=mode, block=block, backend=backend)
    references = [Reference(p.detach(), mode=mode, block=block) for p in (param, neighbour)]
    for step, grad_layout in enumerate([layout] * 3 + list(LAYOUTS)):
        param.grad, neighbour.grad = LAYOUTS[grad_layout](noise(SHAPE, step + 1)), noise((5,), step)
        optimizer.step()
        for each, reference in zip((param, neighbour), references, strict=True):
            reference.step(each.grad)
            assert_follows(each, reference)
    assert (param.data_ptr(), param.stride()) == (address, strides)
    assert optimizer.backends_used == (backend,)


@each_backend
def test_memory_between_the_elements_is_untouched(backend):
    storage = noise((50, 2), 0)
    feed(BCOS([nn.Parameter(storage[:, 0])], backend=backend), range(3))
    assert_identical(storage[:, 1], noise((50, 2), 0)[:, 1])
    assert (storage[:, 0] != noise((50, 2), 0)[:, 0]).all()


@each_backend
@pytest.mark.parametrize(
    "make_gradient",
    [
        lambda: noise((1,), 5).expand(6),
        lambda: torch._neg_view(noise((6,), 5)),
        lambda: torch._efficientzerotensor(6, dtype=torch.float64),
        pytest.param(
            lambda: noise((6,), 5, torch.bfloat16),
            marks=[
                pytest.mark.slow,
                pytest.mark.skipif(
                    not hasattr(torch.Tensor, "grad_dtype"), reason="PyTorch refuses one"
                ),
            ],
        ),
    ],
    ids=["expanded", "negated view", "without memory", "other dtype"],
)
def test_unusual_gradients(backend, make_gradient):
    param = parameter((6,))
    param.grad_dtype = None
    optimizer, reference = BCOS([param], backend=backend), Reference(param.detach())
    for step in range(9):
        param.grad = make_gradient() if step in (3, 4, 5, 8) else noise((6,), step)
        optimizer.step()
        reference.step(torch.empty(6, dtype=torch.float64).copy_(param.grad))
        assert_follows(param, reference)


@pytest.mark.parametrize("mode", ["m", "adam"])  # between them, every kind of state
@pytest.mark.parametrize(
    "change", [*LAYOUTS.values(), torch.Tensor.float], ids=[*LAYOUTS, "float32"]
)
def test_parameter_may_be_replaced_between_steps(mode, change):
    param = parameter(SHAPE)
    optimizer, reference = BCOS([param], mode=mode), Reference(param.detach(), mode=mode)
    for step in range(7):
        if step == 3:
            abandoned, param.data = param.data, change(param.data)
            param.grad, expected = None, abandoned.clone()
        feed(optimizer, [step])
        reference.step(param.grad)
        assert_follows(param, reference)
    assert_identical(abandoned, expected)


def test_state_may_be_replaced_or_cleared_between_steps():
    param = parameter((6,))
    optimizer, reference = BCOS([param]), Reference(param.detach())
    for step in range(10):
        if step == 3:
            optimizer.state[param]["momentum"] = noise((6,), 99)
            reference.m = noise((6,), 99).numpy()
        if step == 6:
            optimizer.state.clear()
            reference.m = None
        feed(optimizer, [step])
        reference.step(param.grad)
        assert_follows(param, reference)


def test_parameters_that_share_memory_step_in_turn(set_threads):
    set_threads(4)
    storage = noise((40_000,), 0)
    params = [nn.Parameter(storage) for _ in range(6)]
    optimizer = BCOS(params, lr=0.1)
    references = [Reference(storage, lr=0.1) for _ in params]
    x = references[0].x
    for step in range(5):
        feed(optimizer, [step])
        for param, reference in zip(params, references, strict=True):
            reference.x = x
            x = reference.step(param.grad)
    assert_follows(params[0], references[-1])


def test_freed_storage_is_an_error_and_not_a_crash():
    param = parameter((6,))
    optimizer = BCOS([param])
    feed(optimizer, range(3))
    param.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        optimizer.step()
