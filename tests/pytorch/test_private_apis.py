"""Without PyTorch's private interfaces, steps are slower and no different.

The fallback for a shard's offset needs several processes, and is forced in test_distributed.py.
"""

import numpy as np
import pytest
import torch
from reference import Reference
from support import (
    MODES,
    TRITON_DEVICE,
    assert_follows,
    assert_identical,
    check_against_reference,
    each_pair,
    feed,
    needs_triton,
    noise,
    parameter,
    snapshot,
)

from stochapprox.optim import BCOS, _private_apis


@pytest.fixture
def public_only(monkeypatch):
    monkeypatch.setattr(_private_apis, "find", lambda module, name: None)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch", "_foreach_lerp_"),
        ("torch._C._dynamo.guards", "TensorGuards"),
        ("torch.distributed.tensor._utils", "compute_local_shape_and_global_offset"),
    ],
)
def test_the_pinned_versions_have_the_fast_forms(module, name):
    assert _private_apis.find(module, name) is not None
    assert _private_apis.find(module, f"{name}_removed") is None
    assert _private_apis.find(f"{module}_removed", name) is None


@each_pair(mode=list(MODES), backend=["cpu", "portable"], block=["coordinate", 4])
def test_every_mode_follows_its_formula(mode, backend, block, public_only):
    extra = {} if block == "coordinate" else {"maximize": True, "decoupled_weight_decay": False}
    settings = {"lr": 0.05, "mode": mode, "block": block, **extra}
    check_against_reference([(5, 7), (3,)], torch.float64, backend, **settings)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_large_run_on_several_threads_is_the_same(backend, request, set_threads):
    def run():
        params = [parameter(shape, dtype=torch.float32) for shape in [(300, 500), (7,)]]
        optimizer = BCOS(params, signal_fraction=True, backend=backend)
        feed(optimizer, range(3))
        return snapshot(optimizer)

    set_threads(2)
    expected = run()
    request.getfixturevalue("public_only")
    assert _private_apis.openmp_parallel() is None
    assert_identical(run(), expected)


@pytest.mark.parametrize(
    "changed",
    [
        lambda grad: grad.T.contiguous().T,
        lambda grad: torch._neg_view(-grad),
        lambda grad: torch._efficientzerotensor(grad.shape, dtype=grad.dtype),
    ],
    ids=["strides", "negated view", "no memory"],
)
def test_a_gradient_that_changes_its_form_is_noticed(changed, public_only):
    param = parameter((4, 6))
    optimizer, reference = BCOS([param], lr=0.05), Reference(param.detach(), lr=0.05)
    for step in range(5):
        grad = noise(param.shape, step)
        param.grad = changed(grad) if step == 3 else grad
        optimizer.step()
        reference.step(param.grad.tolist() if param.grad.data_ptr() else np.zeros(param.shape))
    assert_follows(param, reference)


def test_a_gradient_that_turns_sparse_is_refused(public_only):
    optimizer = BCOS([param := parameter((4, 6))])
    feed(optimizer, range(3))
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradient"):
        optimizer.step()


@needs_triton
def test_grad_scaler_does_its_own_unscaling_if_hooks_cannot_be_seen():
    optimizer = BCOS([parameter((3,), 0, torch.float32, TRITON_DEVICE)], backend="triton")
    assert optimizer._step_supports_amp_scaling
    del optimizer._optimizer_step_pre_hooks
    assert not optimizer._step_supports_amp_scaling
