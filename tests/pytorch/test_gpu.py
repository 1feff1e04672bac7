"""What only a real GPU can show: races, 64-bit addresses, streams, graphs, and NCCL."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import (
    assert_identical,
    feed,
    model_loss,
    noise,
    parameter,
    params_of,
    small_model,
    snapshot,
    through_disk,
)
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from stochapprox.optim import BCOS, AutoBCOS, DropInBCOS, Monitor, compress_gradients, param_groups

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# Many tiles, so that many programs run at once; ragged edges; and two matrices that share a launch.
SHAPES = [(1536, 1024), (515, 333), (515, 333), (100_003,), (7,)]
RULES = {
    "c": BCOS,
    "signal fraction": partial(BCOS, mode="m", signal_fraction=True),
    "drop-in": DropInBCOS,
    "whitened": partial(BCOS, direction="whitened"),
    "automatic": lambda params, **x: AutoBCOS([{"params": params, "direction": "whitened"}], **x),
}
each_rule = pytest.mark.parametrize("rule", RULES)
each_state = pytest.mark.parametrize("state_dtype", [None, "int8"])


def build(rule, dtype=torch.float32, device="cuda", shapes=SHAPES, **settings):
    params = [parameter(shape, seed, dtype, device) for seed, shape in enumerate(shapes)]
    return RULES[rule](params, **{"lr": 0.25} | settings)


def assert_moved_alike(optimizer, peer, tolerance):
    """Each parameter's distance from its peer, as a share of the distance that it has moved."""
    for seed, pair in enumerate(zip(params_of(optimizer), params_of(peer), strict=True)):
        ours, theirs = (param.detach().cpu() for param in pair)
        start = noise(ours.shape, seed, ours.dtype)
        assert (ours - theirs).norm() <= tolerance * (theirs - start).norm()


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_rule
@each_state
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_large_tensors_repeat_exactly_and_follow_the_portable_back_end(rule, dtype, state_dtype):
    first, second, portable = (
        build(rule, dtype, backend=backend, state_dtype=state_dtype)
        for backend in ("auto", "auto", "portable")
    )
    for optimizer in (first, second, portable):
        feed(optimizer, range(3))
    assert first.backends_used == ("triton",)
    assert_identical(snapshot(first), snapshot(second))
    tolerance = 0.02 if dtype != torch.float32 or state_dtype else 1e-5
    # The two round the orthogonalisation's bfloat16 differently, and each is about 5% off.
    assert_moved_alike(first, portable, 0.12 if rule in ("whitened", "automatic") else tolerance)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float64, {}),
        (torch.complex64, {}),
        (torch.float32, {"mode": "m", "block": "row"}),
        (torch.float32, {"block": 100, "signal_fraction": True}),
        pytest.param(torch.float32, {"mode": "m", "direction": torch.sign}, id="callable"),
        (torch.float64, {"mode": "m", "block": "row", "direction": "spectral"}),
        (torch.float64, {"direction": "whitened"}),
    ],
    ids=str,
)
def test_other_settings_give_the_cpu_s_result(dtype, settings):
    on_gpu, on_cpu = (
        build("c", dtype, device, [(33, 20), (8, 50)], **settings) for device in ("cuda", "cpu")
    )
    feed(on_gpu, range(4))
    feed(on_cpu, range(4))
    assert_moved_alike(on_gpu, on_cpu, 1e-5)


@pytest.mark.parametrize("settings", [{}, {"mode": "adam"}, {"factored": True}], ids=str)
@each_state
def test_a_tensor_of_more_than_two_billion_elements(settings, state_dtype):
    """It repeats a small one, so each repeat must take that one's step."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    tile = noise((128, 1 << 13), 0, torch.bfloat16).to("cuda")
    moves = []
    for repeats in (1, 2049):
        grad = tile.repeat(repeats, 1)
        x = torch.nn.Parameter(torch.zeros_like(grad))
        x.grad = grad
        optimizer = BCOS([{"params": [x]} | settings], state_dtype=state_dtype)
        optimizer.step()
        optimizer.step()
        moves += [x[:128].detach().float(), x[-128:].detach().float()]
    del x, grad, optimizer
    torch.cuda.empty_cache()
    assert moves[0].norm() > 0
    assert all((each - moves[0]).norm() < 0.03 * moves[0].norm() for each in moves)


@each_rule
@each_state
def test_a_step_never_waits_for_the_gpu(rule, state_dtype):
    optimizer = build(rule, state_dtype=state_dtype)
    feed(optimizer, [0])
    optimizer.param_groups[0]["lr"] = torch.tensor(0.01, device="cuda")
    for param in params_of(optimizer):
        param.grad = param.grad.clone()
    before = snapshot(optimizer)[0]
    with never_waiting():
        optimizer.step()
    assert not any(map(torch.equal, params_of(optimizer), before))


@each_rule
def test_steps_run_on_the_current_stream(rule):
    """The gradients arrive late on that stream, so a kernel on another would read zeros."""
    plain, streamed = build(rule), build(rule)
    feed(plain, [0])
    feed(streamed, [0])
    feed(plain, [1])
    for param in params_of(streamed):
        param.grad.zero_()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        for param, twin in zip(params_of(streamed), params_of(plain), strict=True):
            param.grad.copy_(twin.grad)
        streamed.step()
    stream.synchronize()
    assert_identical(snapshot(streamed), snapshot(plain))


@each_rule
@each_state
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_replayed_graph_matches_ordinary_steps(rule, dtype, state_dtype):
    rate = torch.tensor(0.05, device="cuda")
    graphed, plain = (build(rule, dtype, lr=rate, state_dtype=state_dtype) for _ in range(2))
    feed(graphed, [0])
    feed(plain, [0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    for step in range(1, 4):
        rate.mul_(0.5)
        feed(plain, [step])
        for param, twin in zip(params_of(graphed), params_of(plain), strict=True):
            param.grad.copy_(twin.grad)
        # Any pinned memory that the capture let go of is now overwritten.
        taken = [torch.zeros(1 << power, dtype=torch.uint8).pin_memory() for power in range(16)]
        graph.replay()
        del taken
    assert_identical(snapshot(graphed), snapshot(plain))


@each_rule
@each_state
def test_checkpoint_moves_to_the_cpu_and_back_whole(rule, state_dtype):
    steady, on_cpu, resumed = (
        build(rule, device=device, state_dtype=state_dtype) for device in ("cuda", "cpu", "cuda")
    )
    feed(steady, range(2))
    feed(resumed, range(2))
    on_cpu.load_state_dict(through_disk(steady.state_dict()))
    resumed.state.clear()
    resumed.load_state_dict(through_disk(on_cpu.state_dict()))
    feed(steady, [2])
    feed(resumed, [2])
    assert_identical(snapshot(resumed), snapshot(steady))


def test_a_nan_spreads_as_it_does_on_the_portable_back_end():
    spoiled = []
    for backend in ("triton", "portable"):
        optimizer = build("drop-in", shapes=[(8, 8)], backend=backend)
        (param,) = params_of(optimizer)
        feed(optimizer, [0])
        param.grad[2, 3] = torch.nan
        optimizer.step()
        feed(optimizer, [1, 2])
        spoiled.append(param.isnan())
    assert torch.equal(*spoiled)


def test_sparse_rows_take_the_cpu_s_step():
    results = []
    for device in ("cuda", "cpu"):
        table = parameter((50, 8), 0, torch.float32, device)
        optimizer = DropInBCOS([table], lr=0.1)
        for rows in ([1, 7, 7], [7, 30], [2]):
            optimizer.zero_grad()
            found = torch.nn.functional.embedding(
                torch.tensor(rows, device=device), table, sparse=True
            )
            found.square().sum().backward()
            optimizer.step()
        results.append(table.detach().cpu())
    torch.testing.assert_close(*results)


def trained(model, optimizer, micro_batches=1, device=None):
    for step in range(4):
        for part in range(micro_batches):
            model_loss(model, 10 * step + part, device).backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = (getattr(param, "to_local", param.detach)() for param in model.parameters())
    return [param.detach().cpu() for param in whole]


@pytest.mark.parametrize("kind", [BCOS, DropInBCOS])
@pytest.mark.parametrize("accumulate", [False, True])
def test_released_gradients_take_the_cpu_s_steps(kind, accumulate):
    """A GPU's backward pass, and so the hooks, run on a thread of their own."""
    results = []
    for device in ("cuda", "cpu"):
        model = small_model().to(device)
        optimizer = kind(model.parameters(), lr=0.01)
        with optimizer.release_gradients(accumulate=accumulate, clip=True):
            results.append(trained(model, optimizer, 1 + accumulate))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", [BCOS, DropInBCOS])
def test_accumulating_in_16_bits_never_waits_for_the_gpu(kind):
    x = parameter((100,), 0, torch.bfloat16, "cuda")
    optimizer = kind([x])
    optimizer.release_gradients(accumulate=True, clip=True)

    def step():
        for _ in range(2):
            x.square().sum().backward()
        optimizer.step()

    step()
    step()
    with never_waiting():
        step()
    assert optimizer.state[x]["step"] == 3


def test_monitor_reports_what_it_does_on_the_cpu():
    histories = []
    for device in ("cuda", "cpu"):
        optimizer = build("c", device=device, shapes=[(30, 20)])
        with Monitor(optimizer, every=3) as monitor:
            feed(optimizer, [0, 0, 1])
        histories.append([monitor.history[0][name] for name in ("signal_fraction", "update_size")])
    assert histories[0] == pytest.approx(histories[1], rel=1e-4)


@pytest.fixture
def nccl(monkeypatch):
    """A group of this process alone: NCCL takes one process for each GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@each_rule
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2_over_nccl_gives_the_unsharded_result(nccl, rule, offload):
    plain, sharded = small_model().to("cuda"), small_model()
    fully_shard(sharded, offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy())
    results = [
        trained(model, RULES[rule](list(model.named_parameters()), lr=0.02), device="cuda")
        for model in (plain, sharded)
    ]
    # The whitened direction's products are in bfloat16, and a step is about lr.
    torch.testing.assert_close(
        *results, rtol=0, atol=2e-3 if rule in ("whitened", "automatic") else 1e-5
    )


@pytest.mark.parametrize("method", ["top-k", "sign", "quantize"])
def test_compressed_gradients_over_nccl_add_up_to_the_true_ones(nccl, method):
    """Error feedback sends later what it leaves out now."""
    layer = torch.nn.Linear(256, 256, bias=False, device="cuda")
    model = DistributedDataParallel(layer)
    compress_gradients(model, method, **{"fraction": 0.25} if method == "top-k" else {})
    inputs, weights = (noise((256, 256), seed, torch.float32).to("cuda") for seed in range(2))
    sent = []
    for _ in range(100):
        model.zero_grad()
        (model(inputs) * weights).sum().backward()
        sent.append(layer.weight.grad.clone())
    true = weights.T @ inputs
    first, mean = ((each - true).norm() / true.norm() for each in (sent[0], sum(sent) / len(sent)))
    assert mean < first / 5


def test_float16_autocast_with_a_scaler_trains_the_whitened_recipe():
    model = small_model().to("cuda")
    optimizer = BCOS(param_groups(model, direction="whitened"), lr=0.02)
    scaler, losses = torch.amp.GradScaler("cuda", init_scale=2.0**20), []
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            losses.append(model_loss(model, 0))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**20
    assert losses[-1] < losses[0] / 10
