"""What must hold of every rule in every state format. A new one is tested by being listed."""

import copy

import numpy as np
import pytest
import torch
from reference import MatrixReference, Reference
from support import (
    all_three_backends,
    assert_identical,
    device_for,
    each_backend,
    each_pair,
    feed,
    noise,
    parameter,
    params_of,
    snapshot,
    through_disk,
)

from stochapprox._modes import MODES
from stochapprox.optim import BCOS
from stochapprox.optim._formats import FORMATS
from stochapprox.optim._plan import planner
from stochapprox.optim._rules.choice import HIDDEN_RULES, RULES

MATRIX_SETTINGS = {
    "drop-in": {"mode": "adam"},
    "factored": {"factored": True},
    **{name: {"direction": name} for name in HIDDEN_RULES},
}
SETTINGS = {
    "coordinate": {},
    "transformed": {"mode": "m", "block": "row", "direction": "spectral"},
    **MATRIX_SETTINGS,
}
each_rule = pytest.mark.parametrize("rule", SETTINGS)
each_matrix_rule = pytest.mark.parametrize("rule", MATRIX_SETTINGS)
each_format = pytest.mark.parametrize("state_dtype", FORMATS)


def built(settings, shapes=((6, 64), (9, 5)), dtype=torch.float32, **options):
    device = device_for(options.get("backend"))
    params = [parameter(shape, seed, dtype, device) for seed, shape in enumerate(shapes)]
    return BCOS([{"params": params, **settings}], **{"lr": 0.01} | options)


def test_the_settings_here_reach_every_rule():
    reached = set()
    for settings in SETTINGS.values():
        optimizer = built(settings, backend="portable")
        feed(optimizer, [0])
        ready = optimizer._planner.prepare(optimizer.param_groups, optimizer.state).launches
        reached |= {type(each.launch.rule) for each in ready}
    assert reached == set(RULES)


@pytest.mark.slow
@each_rule
@each_format
def test_a_format_keeps_the_run_near_float32s_and_resumes_exactly(rule, state_dtype):
    exact, optimizer = (built(SETTINGS[rule], state_dtype=each) for each in (None, state_dtype))
    start = copy.deepcopy(params_of(exact))
    for each in (exact, optimizer):
        feed(each, range(4))
    for x, expected, before in zip(params_of(optimizer), params_of(exact), start, strict=True):
        assert (x - expected).norm() < 0.2 * (expected - before).norm()

    checkpoint = through_disk(optimizer.state_dict())
    assert checkpoint["param_groups"][0]["state_dtype"] == state_dtype
    resumed = BCOS(copy.deepcopy(params_of(optimizer)), state_dtype=state_dtype)
    resumed.load_state_dict(checkpoint)
    for each in (optimizer, resumed):
        feed(each, [4, 5])
    assert_identical(snapshot(resumed), snapshot(optimizer))


@each_rule
@each_format
def test_a_step_is_planned_again_only_when_something_shapes_it(rule, state_dtype, monkeypatch):
    plans, plan = [], planner.Planner._plan
    monkeypatch.setattr(planner.Planner, "_plan", lambda *args: plans.append(0) or plan(*args))
    optimizer = built(SETTINGS[rule], state_dtype=state_dtype, backend="portable")
    (group,) = optimizer.param_groups
    first, second = group["params"]
    for step in range(3):
        group.update(lr=0.1 / (step + 1), beta=0.5 + step / 10, weight_decay=step)
        first.data = first.data.clone()
        feed(optimizer, [step])
    assert len(plans) == 1
    for count, change in enumerate(
        [
            lambda: setattr(second, "grad", None),
            lambda: setattr(first, "grad", first.grad.T.contiguous().T),
            lambda: group.update(state_dtype="int8" if state_dtype == "float32" else None),
            lambda: optimizer.state.pop(first),
        ],
        start=2,
    ):
        change()
        for _ in range(2):
            optimizer.step()
        assert len(plans) == count


@each_rule
@pytest.mark.parametrize("fault", ["lr", "shape", "state", "freed"])
def test_a_fault_in_a_later_group_of_a_planned_step_changes_nothing(rule, fault):
    optimizer = built(SETTINGS[rule], backend="portable")
    optimizer.add_param_group({"params": [last := parameter((3, 4))], **SETTINGS[rule]})
    feed(optimizer, range(2))
    if fault == "lr":
        optimizer.param_groups[1]["lr"] = float("inf")
    elif fault == "shape":
        last.data = last.data.T
    elif fault == "state":
        optimizer.state[last]["momentum"] = torch.zeros(12)
    else:
        last.grad.untyped_storage().resize_(0)
    first = optimizer.param_groups[0]["params"]
    before = copy.deepcopy([first, [optimizer.state[param] for param in first]])
    with pytest.raises((ValueError, RuntimeError), match="group 1"):
        optimizer.step()
    assert_identical([first, [optimizer.state[param] for param in first]], before)


EXTREME = SETTINGS | {f"mode {mode}": {"mode": mode} for mode in MODES if mode not in ("c", "adam")}
EXTREME["signal fraction"] = {"signal_fraction": True}


@pytest.mark.slow
@each_backend
@pytest.mark.parametrize("rule", EXTREME)
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_no_finite_gradient_gives_a_weight_that_is_not_finite(backend, rule, state_dtype):
    largest = torch.finfo(torch.float32).max
    for size in (1e20, largest, 1e-30, 1e-44):
        for where in [(2, 3), 2, (slice(None), 3), ...]:
            optimizer = built(EXTREME[rule], [(6, 64)], state_dtype=state_dtype, backend=backend)
            (param,) = params_of(optimizer)
            for step in range(4):
                param.grad = noise(param.shape, step, torch.float32)
                if step in (0, 2):
                    param.grad[where] = size * param.grad[where].sign()
                optimizer.step()
            assert param.isfinite().all(), (size, where)
            assert all(torch.as_tensor(x).isfinite().all() for x in optimizer.state[param].values())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="gradients have one dtype")
@all_three_backends
@pytest.mark.parametrize("rule", ["coordinate", "drop-in"])
def test_a_float32_gradient_cannot_overflow_a_float16_momentum(backend, rule):
    optimizer = built(SETTINGS[rule], [(2, 8)], torch.float16, backend=backend)
    (param,) = params_of(optimizer)
    param.grad_dtype = torch.float32
    param.grad = torch.full_like(param, 1e20, dtype=torch.float32)
    for _ in range(2):
        optimizer.step()
    assert param.isfinite().all()
    assert optimizer.state[param]["momentum"].isfinite().all()


def steps_of_the_others(settings, spike, when, backend):
    """After the spike, the root mean square step of the rows and columns that it was not in."""
    optimizer = built(settings, [(32, 32)], lr=1.0, weight_decay=0, backend=backend)
    (param,) = params_of(optimizer)
    sizes = []
    for step in range(when + 12):
        param.data.zero_()
        param.grad = noise(param.shape, step, torch.float32).to(param.device)
        if step == when and spike:
            param.grad[0, 0] = spike
        optimizer.step()
        sizes.append(param.detach()[1:, 1:].square().mean().sqrt().item())
    return torch.tensor(sizes[when:])


@each_backend
@each_pair(rule=list(MATRIX_SETTINGS), spike=[1e3, 1e6, 1e20], when=[0, 100])
def test_a_spike_in_one_entry_does_not_lengthen_the_others_steps(backend, rule, spike, when):
    """It counts as under three whole gradients in mean(c), whose root lengthens those steps."""
    usual, after = (steps_of_the_others(SETTINGS[rule], x, when, backend) for x in (0, spike))
    weight = 0.05 if when else 1  # of one gradient, at the shortest default memory
    assert (after / usual).max() < (1 + 3 * weight) ** 0.5


def disturbed_gradients():
    """On a matrix that is not square, and has idle rows and columns, which no median counts."""
    gradients = noise((6, 10, 24), 0, torch.float32)
    gradients[:, 6:] = gradients[:, :, 18:] = 0
    gradients[0, 0, 0] = 1e4  # with no past, the medians set the limit
    gradients[2, 1, 2] = -1e20
    gradients[3, :, :4] *= 300  # the median row surges, but not the median column
    gradients[4] *= 1e4
    return gradients


@pytest.mark.slow
@all_three_backends
@each_matrix_rule
def test_spikes_and_surges_are_limited_as_the_formulas_say(backend, rule):
    numbers = {"lr": 0.01, "beta2": 0.9, "eps": 1e-3}
    optimizer = built(SETTINGS[rule], [(10, 24)], backend=backend, **numbers)
    (param,) = params_of(optimizer)
    start = param.detach().cpu()
    if rule == "drop-in":
        reference = Reference(start, mode="adam", **numbers)
        names, averages = ("momentum", "row_moment", "column_moment"), vars(reference)
    else:
        reference = MatrixReference(start, gain=4.0 if rule == "factored" else None, **numbers)
        names, averages = ("momentum", "output_moment", "input_moment"), reference.averages
    for gradient in disturbed_gradients():
        param.grad = gradient.to(param.device)
        optimizer.step()
        reference.step(gradient.clamp_min(-(2.0**49)))  # float32's ceiling
        for name, key in zip(names, "mrc", strict=True):
            stored, expected = optimizer.state[param][name].cpu().flatten(), averages[key].ravel()
            np.testing.assert_allclose(stored, expected, rtol=1e-4, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(param.detach().cpu(), reference.x, rtol=0, atol=1e-4)


@each_matrix_rule
def test_a_whole_gradient_that_grows_for_good_is_caught_up_with(rule):
    optimizer = built(SETTINGS[rule], [(32, 32)], torch.float64, beta2=0.5, backend="portable")
    (param,) = params_of(optimizer)
    feed(optimizer, range(3))
    param.grad *= 1e9
    for _ in range(1 if rule == "drop-in" else 40):
        optimizer.step()
    state = optimizer.state[param]
    r = state["row_moment"] * 2 if rule == "drop-in" else state["output_moment"]
    torch.testing.assert_close(r.flatten(), param.grad.square().mean(dim=1))


@each_backend
def test_a_micro_batch_is_no_surge_beside_a_moment_that_is_still_filling(backend):
    optimizer = built(SETTINGS["drop-in"], [(9, 16)], backend=backend)
    (param,) = params_of(optimizer)
    gradient = noise(param.shape, 0, torch.float32)
    with optimizer.release_gradients(accumulate=True):
        for _ in range(2):
            (param * gradient).sum().backward()
            optimizer.step()
    torch.testing.assert_close(optimizer.state[param]["momentum"], (1 - 0.9**2) * gradient)


@pytest.mark.slow
@all_three_backends
@pytest.mark.parametrize("gain", [None, 4.0])
def test_a_wild_batch_is_clipped_as_the_formula_says(backend, gain):
    rule = {"factored": True} if gain else {"direction": "whitened"}
    optimizer = built(rule, [(9, 16)], backend=backend)
    (param,) = params_of(optimizer)
    reference = MatrixReference(param.detach().cpu(), lr=0.01, gain=gain)
    for step, scale in enumerate([1, 1, 1e6, 1]):
        param.grad = scale * noise(param.shape, step, torch.float32).to(param.device)
        optimizer.step()
        reference.step(param.grad.cpu())
    assert optimizer.state[param]["momentum"].abs().max() < 5
    torch.testing.assert_close(param.cpu().double(), torch.tensor(reference.x), rtol=0, atol=1e-4)
