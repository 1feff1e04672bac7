"""The whitened direction and the factored step, in one process."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import MINIMAX, MatrixReference, Reference, minimax
from support import (
    SLOW_HALVES,
    all_three_backends,
    assert_follows,
    assert_identical,
    device_for,
    each_backend,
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

from stochapprox.optim import BCOS, DropInBCOS, param_groups
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._plan import planner
from stochapprox.optim._rules import orthogonalise

WHITENED = {"direction": "whitened", "layout": "out in"}
FACTORED = {"factored": True, "gain": 3}
each_rule = pytest.mark.parametrize("rule", [WHITENED, FACTORED], ids=["whitened", "factored"])
SHAPES = [(6, 6), (4, 9), (6, 6), (20, 5), (4, 9), (5, 3, 2, 2), (7, 6), (1, 4)]


@pytest.fixture
def products(monkeypatch):
    """Choose the dtype of the matrix products, whatever the processor."""

    def choose(dtype):
        monkeypatch.setattr(orthogonalise, "SMALL_PRODUCT", 0)
        monkeypatch.setattr(orthogonalise, "multiplies_bfloat16", lambda _: dtype == torch.bfloat16)

    return choose


def uneven_noise(shape, seed, dtype):
    """Rows and columns of very different sizes, so that every scale in the formulas matters."""
    rows = noise((shape[0], *[1] * (len(shape) - 1)), 1).exp()
    return (noise(shape, seed) * rows * noise(shape[1:], 2).exp()).to(dtype)


def check_formulas(shapes, rule, backend, dtype=torch.float64, tolerance=1e-9, **options):
    params = [parameter(each, i, dtype, device_for(backend)) for i, each in enumerate(shapes)]
    optimizer = BCOS([{"params": params, **rule}], backend=backend, **options)
    matrices = [param.detach().cpu().flatten(1) for param in params]
    references = [MatrixReference(x, gain=rule.get("gain"), **options) for x in matrices]
    for step in range(4):
        for index, param in enumerate(params):
            param.grad = uneven_noise(param.shape, 10 * step + index + 3, dtype).to(param.device)
        optimizer.step()
        for param, reference in zip(params, references, strict=True):
            expected = reference.step(param.grad.cpu().flatten(1))
            actual = param.detach().cpu().flatten(1)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    assert optimizer.backends_used == (backend,)


OPTIONS = [
    {"lr": 0.05},
    {"lr": 0.05, "beta": 0.5, "beta2": 0.7, "eps": 0.3, "weight_decay": 2},
    {"lr": 0.05, "decoupled_weight_decay": False, "maximize": True, "eps": 0},
]


@each_backend
@each_rule
@pytest.mark.parametrize("options", OPTIONS)
def test_matches_the_formulas(backend, rule, options):
    check_formulas(SHAPES, rule, backend, **options)


@pytest.mark.slow
@all_three_backends
@each_rule
@pytest.mark.parametrize("options", OPTIONS[1:])
def test_matches_the_formulas_in_float32_across_tiles(backend, rule, options, products):
    products(torch.float32)
    shapes = [(70, 140), (5, 3), (5, 3)] + ([] if backend == "triton" else [(150, 2100)])
    check_formulas(shapes, rule, backend, torch.float32, tolerance=2e-4, **options)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=4))
def test_any_shapes_match_the_formulas(shapes):
    check_formulas(shapes + shapes, WHITENED, "cpu", lr=0.05)


def orthogonalised(matrix, backend="portable"):
    iteration = backends.load(backend).plan_orthogonalisation(orthogonalise.MINIMAX, Scratch())
    return iteration(matrix[None].clone())[0].double()


@given(st.integers(1, 70), st.integers(1, 70), st.integers(-12, 12))
def test_the_cpu_kernel_orthogonalises_any_shape_and_size(rows, columns, exponent):
    matrix = noise((rows, columns), rows) * 10.0**exponent
    np.testing.assert_allclose(orthogonalised(matrix.float(), "cpu"), minimax(matrix), atol=1e-4)


@pytest.mark.parametrize("shape", [(8, 768), (768, 8), (32, 256), (64, 64)])
@pytest.mark.parametrize("power", [1, 2, 4])
def test_bfloat16_keeps_the_bound_when_a_few_directions_dominate(shape, power):
    """Rounding gives the Gram matrix negative eigenvalues, which a long run of steps amplifies."""
    sigma = torch.arange(1, min(shape) + 1.0, dtype=torch.float64) ** -power
    for seed in range(40):
        u, _, vh = torch.linalg.svd(noise(shape, seed), full_matrices=False)
        # The polynomial's own bound, and one rounding of the result.
        bound = 1.52 * (1 + 2.0**-8)
        assert torch.linalg.matrix_norm(orthogonalised((u * sigma @ vh).bfloat16()), 2) <= bound


@pytest.mark.parametrize("shape", [(520, 530), (900, 530)])
def test_products_by_blocks_give_the_same_iteration(shape):
    matrix = noise(shape, 0)
    np.testing.assert_allclose(orthogonalised(matrix), minimax(matrix), atol=1e-10)


def test_three_steps_take_the_stated_range_near_one():
    sigma = np.geomspace(0.005, 1, 20_000)
    for a, b, c in MINIMAX:
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    assert np.abs(sigma - 1).max() < 0.53


@pytest.mark.parametrize("shape", [(64, 64), (48, 256), (256, 48)])
@pytest.mark.parametrize("decades", [0, 1, 2])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_bfloat16_products_stay_near_the_exact_iteration(shape, decades, size):
    u, _, vh = torch.linalg.svd(noise(shape, 0), full_matrices=False)
    matrix = size * u * torch.logspace(0, -decades, min(shape), dtype=torch.float64) @ vh
    result = orthogonalised(matrix.bfloat16())
    exact = torch.from_numpy(minimax(matrix.numpy()))
    assert torch.cosine_similarity(result.flatten(), exact.flatten(), 0) > 0.97
    assert torch.linalg.matrix_norm(result, 2) < 2


def stepped(groups, gradients, **options):
    optimizer = BCOS(groups, lr=0.05, **options)
    for step in gradients:
        for param, gradient in zip(params_of(optimizer), step, strict=True):
            param.grad = gradient.clone()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    "backend",
    ["cpu", "portable", pytest.param("triton", marks=[needs_triton, pytest.mark.slow])],
)
@pytest.mark.parametrize("layout", ["out in", "in out", "stack out in", "stack in out"])
def test_each_part_of_each_expert_is_a_matrix_of_its_own(backend, layout, products):
    products(torch.float32)
    dtype, tolerance = (torch.float32, 1e-4) if backend == "triton" else (torch.float64, 1e-9)
    shape, parts = (3 if "stack" in layout else 1, 11, 5), (6, 2, 3)

    def stored(tensor):
        tensor = tensor.mT if layout.endswith("out") else tensor
        return tensor.squeeze(0).contiguous().to(device_for(backend), dtype)

    starts = [noise(shape, seed) for seed in (0, 1)]
    gradients = [[noise(shape, 10 * step + seed) for seed in (2, 3)] for step in range(3)]
    params = [nn.Parameter(stored(start).clone()) for start in starts]
    group = {"params": params, "direction": "whitened", "layout": layout, "parts": parts}
    stepped([group], [map(stored, step) for step in gradients], backend=backend)

    for index, (param, expected) in enumerate(zip(params, starts, strict=True)):
        for expert in range(shape[0]):
            for part, matrix in enumerate(expected[expert].split(parts)):
                reference = MatrixReference(matrix, lr=0.05)
                for step in gradients:
                    reference.step(step[index][expert].split(parts)[part])
                matrix.copy_(torch.from_numpy(reference.x))
        torch.testing.assert_close(param.detach(), stored(expected), rtol=0, atol=tolerance)


def test_state_is_one_large_tensor_and_three_vectors():
    optimizer = BCOS([parameter((40, 30))], direction="whitened")
    feed(optimizer, [0])
    (state,) = optimizer.state.values()
    sizes = [value.numel() for value in state.values() if isinstance(value, torch.Tensor)]
    assert sorted(sizes) == [30, 40, 40, 1200]


@pytest.mark.parametrize("options", [{}, {"mode": "g"}, {"signal_fraction": True}], ids=str)
def test_vectors_keep_the_optimizers_mode(options):
    bias, matrix = parameter((5,)), parameter((4, 5), 1)
    optimizer = BCOS([bias, matrix], lr=0.05, **options, direction="whitened")
    references = (
        Reference(bias.detach(), lr=0.05, eps=0, **options),
        MatrixReference(matrix.detach(), 0.05),
    )
    for step in range(3):
        feed(optimizer, [step])
        for param, reference in zip((bias, matrix), references, strict=True):
            reference.step(param.grad)
    assert_follows(bias, references[0])
    np.testing.assert_allclose(matrix.detach(), references[1].x, atol=1e-9)


@each_backend
@each_rule
@pytest.mark.parametrize("eps", [0, 1e-6])
def test_idle_rows_columns_and_matrices_stay_where_they_are(backend, rule, eps):
    params = [parameter((6, 8), seed) for seed in range(2)]
    before = copy.deepcopy(params)
    gradient = noise((6, 8), 5)
    gradient[2] = gradient[:, 3] = 0
    gradients = [[gradient, torch.zeros_like(gradient)]] * 3
    stepped([{"params": params, **rule}], gradients, backend=backend, eps=eps, weight_decay=0)
    assert_identical(params[0] != before[0], gradient != 0)
    assert_identical(params[1], before[1])


@each_backend
def test_an_expert_that_gets_no_token_only_decays_and_then_carries_on(backend):
    experts = parameter((2, 6, 8), device=device_for(backend))
    groups = [{"params": [experts], **WHITENED, "layout": "stack out in"}]
    optimizer = BCOS(groups, lr=0.05, backend=backend)
    references = [MatrixReference(each.cpu(), lr=0.05) for each in experts.detach()]
    for step in range(4):
        before = experts.detach().clone()
        experts.grad = noise(experts.shape, step).to(experts)
        idle = step in (1, 2)
        if idle:
            experts.grad[1] = 0
        optimizer.step()
        assert torch.allclose(experts[1], (1 - 0.05 * 0.1) * before[1]) == idle
        expected = [each.step(g.cpu()) for each, g in zip(references, experts.grad, strict=True)]
        np.testing.assert_allclose(experts.detach().cpu(), expected, rtol=0, atol=1e-9)


def test_factored_step_is_bounded_where_a_row_and_a_column_are_both_nearly_idle():
    x = nn.Parameter(torch.zeros(3, 3, dtype=torch.float64))
    gradient = torch.tensor([1, 1, 1e-6], dtype=torch.float64).diag()
    stepped([{"params": [x], "factored": True, "gain": 1}], [[gradient]], eps=0)
    assert x[2, 2].item() == pytest.approx(-0.05 * (3 / 0.01) ** 0.5)


@each_backend
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_units_of_the_loss_do_not_matter(backend, scale):
    results = []
    for factor in (1, scale):
        gradients = [[factor * noise((6, 9), step)] for step in range(3)]
        groups = [{"params": [parameter((6, 9))], **WHITENED}]
        results.append(params_of(stepped(groups, gradients, backend=backend, eps=0)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("scale", [2.0**-14, 2.0**-27, 2.0**20])
@pytest.mark.parametrize("by_groups", [True, False])
def test_by_default_the_recipes_run_does_not_depend_on_the_scale_of_the_loss(scale, by_groups):
    results = []
    for factor in (1, scale):
        model = nn.Sequential(nn.Embedding(50, 5), *small_model(torch.float64))
        model[0].weight.data = noise((50, 5), 0)
        optimizer = (recipe if by_groups else by_names)(model)
        for step in range(10):
            optimizer.zero_grad()
            tokens = (torch.arange(8) + step) ** 2 % 50
            (factor * nn.functional.cross_entropy(model(tokens), tokens % 3)).backward()
            optimizer.step()
        results.append(params_of(optimizer))
    torch.testing.assert_close(*results, rtol=0, atol=1e-9)


def test_groups_and_an_optimizer_that_disagree_on_the_rule_are_refused():
    model = small_model()
    with pytest.raises(ValueError, match="pass direction='whitened' to param_groups"):
        BCOS(param_groups(model), direction="whitened")
    for direction in ("whitened", "spectral"):
        with pytest.raises(ValueError, match="DropInBCOS has only AdamW's rule"):
            DropInBCOS(param_groups(model, direction=direction))
    with pytest.raises(ValueError, match="factored=True, but DropInBCOS"):
        DropInBCOS([model[0].weight]).add_param_group({"params": model[2].weight, "factored": True})


def test_a_bad_gradient_spoils_no_other_matrix():
    def run(first):
        params = [parameter((4, 4), seed) for seed in range(2)]
        return params_of(stepped([{"params": params, **WHITENED}], [[first, noise((4, 4), 3)]]))

    spoiled, other = run(noise((4, 4), 2) * torch.nan)
    assert spoiled.isnan().all()
    assert_identical(other, run(noise((4, 4), 2))[1])


@each_backend
def test_memory_layout_does_not_matter(backend):
    gradients = [[noise((6, 5, 2, 2), step)] for step in range(1, 4)]
    plain = parameter((6, 5, 2, 2))
    channels_last = nn.Parameter(plain.detach().contiguous(memory_format=torch.channels_last))
    inside_a_buffer = nn.Parameter(torch.cat([plain.detach()] * 2)[6:])
    for param in (plain, channels_last, inside_a_buffer):
        stepped([param], gradients, direction="whitened", backend=backend)
    assert_identical([channels_last, inside_a_buffer], [plain, plain])


def test_threads_and_chunks_do_not_change_the_result(set_threads, monkeypatch):
    def run():
        optimizer = BCOS([parameter((700, 200), i) for i in range(3)], direction="whitened")
        feed(optimizer, range(2))
        return params_of(optimizer)

    expected = run()
    set_threads(2)
    monkeypatch.setattr(planner, "_CPU_CHUNK", 1)
    torch.testing.assert_close(run(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", SLOW_HALVES[:1])
@all_three_backends
@each_rule
def test_steps_far_below_a_16_bit_spacing_count_on_average(backend, rule, dtype, products):
    products(torch.bfloat16)
    gradient = noise((64, 128), 0, dtype).to(device_for(backend))
    moves = []
    for each in (torch.float32, dtype):
        x = nn.Parameter(torch.full_like(gradient, 1.5, dtype=each))
        used = backend if each == dtype else "portable"
        optimizer = BCOS([{"params": [x], **rule}], lr=5e-4, weight_decay=0, backend=used)
        for _ in range(8):
            x.grad = gradient.to(each)
            optimizer.step()
        moves.append(x.detach().float().flatten() - 1.5)
    exact, rounded = moves
    assert (exact @ rounded / (exact @ exact)).item() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_kernels_round_as_the_portable_one_does(backend, dtype, products):
    products(torch.bfloat16)
    results = []
    for used in (backend, "portable"):
        x = parameter((2, 40, 30), 0, dtype, device_for(backend))
        group = {"params": [x], "factored": True, "layout": "stack in out", "parts": (10, 20)}
        feed(BCOS([group], lr=0.01, backend=used), range(2))
        results.append(x)
    # The last bit of a float32 sum occasionally tips a rounding.
    assert (results[0] != results[1]).float().mean() < 0.01


def trained(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model_loss(model, step).backward()
        optimizer.step()
    return snapshot(optimizer)


def recipe(model):
    return BCOS(param_groups(model, direction="whitened"), lr=0.02)


def by_names(model):
    return BCOS(model.named_parameters(), lr=0.02, direction="whitened")


def by_shapes(model):
    return BCOS(model.parameters(), lr=0.02, direction="whitened")


each_way_to_build = pytest.mark.parametrize("build", [recipe, by_names, by_shapes])


@each_way_to_build
def test_checkpoints_copies_and_release_continue_exactly(build):
    model = small_model(torch.float64)
    optimizer = build(model)
    trained(model, optimizer, range(2))
    resumed = copy.deepcopy(model)
    loaded = build(resumed)
    loaded.load_state_dict(through_disk(optimizer.state_dict()))
    copied = pickle.loads(pickle.dumps((model, optimizer)))
    released = copy.deepcopy((model, optimizer))
    released[1].release_gradients()

    expected = trained(model, optimizer, range(2, 5))
    assert_identical(trained(resumed, loaded, range(2, 5)), expected)
    assert_identical(trained(*copied, range(2, 5)), expected)
    assert_identical(trained(*released, range(2, 5)), expected)


@pytest.mark.parametrize(("saved", "live"), [(True, False), (False, True)])
def test_a_checkpoint_does_not_say_whether_there_are_replicas(saved, live):
    first, second = (
        BCOS([parameter((4, 4))], direction="whitened", replicated=each) for each in (saved, live)
    )
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0].get("replicated", False) == live


def test_autocast_around_the_step_changes_nothing(products):
    products(torch.float32)
    results = []
    for enabled in (False, True):
        optimizer = BCOS([parameter((6, 9), 0, torch.float32)], direction="whitened")
        with torch.autocast("cpu", enabled=enabled):
            feed(optimizer, range(2))
        results.append(params_of(optimizer))
    assert_identical(*results)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"layout": "rows"}, "layout must be"),
        ({"layout": "stack out in"}, "lacks the axes"),
        ({"parts": (2, 3)}, "has 6 outputs"),
        ({"parts": (6, 0)}, "each of parts"),
        ({"parts": 3}, "parts must list"),
        ({"factored": True}, "give its group direction=None"),
        ({"factored": True, "direction": None, "gain": -1}, "gain"),
        ({"gain": 16}, "gain scales the factored rule"),
        ({"replicated": "yes"}, "replicated"),
    ],
)
def test_bad_settings_are_named(group, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BCOS([{"params": [parameter((6, 4))], **group}], direction="whitened")


def test_flat_parameters_are_refused():
    with pytest.raises(ValueError, match=r"every parameter is a vector.*fully_shard"):
        BCOS([parameter((24,))], direction="whitened")


def test_a_layout_that_changes_in_mid_run_is_refused_before_anything_moves():
    optimizer = BCOS([{"params": [parameter((6, 4))], **WHITENED}])
    feed(optimizer, [0])
    optimizer.param_groups[0]["parts"] = (3, 3)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="no longer fits its state"):
        feed(optimizer, [1])
    assert_identical(snapshot(optimizer), before)
