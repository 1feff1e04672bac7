import math

import pytest
import torch
from reference import Reference
from support import (
    assert_follows,
    check_against_reference,
    each_backend,
    each_pair,
    feed,
    modes_with,
    noise,
    parameter,
    updates,
)

from stochapprox.optim import BCOS


@each_backend
@each_pair(
    mode=modes_with("signal_fraction"),
    block=["coordinate", "row", "tensor"],
    dtype=[torch.float32, torch.float64],
    extra={"plain": {}, "adjusted": {"decoupled_weight_decay": False, "maximize": True}},
)
def test_matches_the_formulas(backend, mode, dtype, block, extra):
    shapes = [(), (3,), (0, 2), (5, 7), (201, 333), (9,)]
    settings = {"lr": 0.05, "mode": mode, "block": block, "signal_fraction": True}
    check_against_reference(shapes, dtype, backend, **settings, **extra)


@each_backend
def test_average_starts_to_forget_after_a_hundred_steps(backend):
    check_against_reference([(6,)], torch.float64, backend, steps=130, signal_fraction=True)


@each_backend
def test_steady_gradient_is_undamped_and_pure_noise_is_damped_as_derived(backend):
    def damping(gradients):
        damped, plain = (
            updates(gradients, backend=backend, signal_fraction=s) for s in (True, False)
        )
        return (damped[-1].norm() / plain[-1].norm()).item()

    assert damping(noise((1, 50), 0).expand(20, 50)) == pytest.approx(1)
    # An average of noise has (1 − β)/(1 + β) of its variance. The standard error here is 0.7%.
    assert damping(noise((80, 10_000), 0)) == pytest.approx(math.sqrt(0.1 / 1.9), rel=0.03)


@each_backend
def test_recovers_from_zero_gradients(backend):
    gradients = torch.tensor([[0.0], [0.0], [1.0], [1.0]])
    steps = updates(gradients, backend=backend, signal_fraction=True).flatten()
    assert steps[:3].tolist() == [0, 0, 0]
    assert steps[3].item() == pytest.approx(math.sqrt(0.01 * 3) * 0.19 / math.sqrt(0.0199))


@each_backend
def test_complex_strided_and_late_parameters(backend):
    params = [
        parameter((4, 3), dtype=torch.complex128),
        torch.nn.Parameter(noise((3, 2), 1)[:, 0]),
        torch.nn.Parameter(noise((3, 5), 2).T),
        parameter((6,)),
    ]

    def real(tensor):
        return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()

    optimizer = BCOS(params, lr=0.0, signal_fraction=True, backend=backend)
    references = [Reference(real(param), lr=0.1, signal_fraction=True) for param in params]
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()  # a dry step, which must not count
    optimizer.param_groups[0]["lr"] = 0.1
    for step in range(7):
        optimizer.zero_grad()
        for param, reference in list(zip(params, references, strict=True))[: 3 + (step > 2)]:
            param.grad = torch.empty_like(param).copy_(noise(param.shape, step + 5, param.dtype))
            reference.step(real(param.grad))
        optimizer.step()
        for param, reference in zip(params, references, strict=True):
            assert_follows(param, reference)


@pytest.mark.slow
def test_half_precision_keeps_its_sums_in_float32():
    param = parameter((50,), dtype=torch.float16)
    optimizer = BCOS([param], signal_fraction=True)
    param.grad = torch.full_like(param, 2.0**-14)
    optimizer.step()
    # One step is counted, and both mean squares are g², which underflows in float16.
    assert optimizer.state[param]["signal"].tolist() == pytest.approx(
        [1, 2.0**-28, 2.0**-28], rel=1e-5, abs=0
    )


def test_another_device_is_stepped_without_reading_a_value():
    param = torch.nn.Parameter(torch.empty(4, 3, device="meta"))
    optimizer = BCOS([param], signal_fraction=True)
    param.grad = torch.empty_like(param)
    for _ in range(3):
        optimizer.step()
    assert optimizer.state[param]["signal"].is_meta


def test_switching_it_on_in_mid_run_is_refused():
    optimizer = BCOS([parameter((3,))])
    feed(optimizer, range(3))
    optimizer.param_groups[0]["signal_fraction"] = True
    with pytest.raises(ValueError, match=r"keep \['momentum', 'signal'\]"):
        optimizer.step()
