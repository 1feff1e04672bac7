"""Compressed gradients in real processes over gloo, and straight-through weights."""

import copy
import io
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import scipy.linalg
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from processes import in_processes
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from stochapprox.optim import BCOS, AutoBCOS, compress_gradients, param_groups, quantize_weights
from stochapprox.optim._distributed import compressed_replicas, compressed_shards
from stochapprox.optim._distributed.codecs import SignCodec, TopKCodec, UniformCodec, hadamard

METHODS = [
    {"method": "top-k"},
    {"fraction": 0.002},
    {},
    {"method": "quantize", "bits": 2},
    {"method": "quantize"},
]
TRAINED = [METHODS[0], *METHODS[2:4], {"fraction": 0.01, "rotate": False}]
SHARDS_COMPRESS = hasattr(FSDPModule, "set_custom_reduce_scatter")


@given(seed=st.integers(0, 99), scale=st.sampled_from([0, 1e-20, 1e-3, 1e20]))
def test_codecs_decode_to_their_formulas(seed, scale):
    x = torch.randn(3, 4096, generator=torch.Generator().manual_seed(seed)) * scale

    def through(codec):
        blocks = x.view(-1, codec.block)
        return blocks, codec.decode(codec.encode(blocks, unbiased=False).message)

    blocks, sent = through(SignCodec())
    torch.testing.assert_close(sent, blocks.sign() * blocks.abs().mean(1, True), rtol=2**-8, atol=0)
    for bits in (2, 4, 8):
        blocks, sent = through(UniformCodec(bits))
        largest = blocks.abs().amax(1, True)
        assert ((sent - blocks).abs() <= largest * (1 / (2**bits - 2) + 2**-8)).all()
        assert len(sent[0].unique()) < 2**bits
    for fraction, kept in [(0.1, 26), (0.001, 4)]:
        blocks, sent = through(TopKCodec(fraction))
        sizes = blocks.abs().sort(descending=True).values
        expected = blocks * (blocks.abs() >= sizes[:, kept - 1, None])
        assert ((sent - expected).abs() <= sizes[:, :1] / 250).all()


@pytest.mark.parametrize(
    "codec", [SignCodec(), UniformCodec(2), UniformCodec(8), TopKCodec(0.09)], ids=type
)
def test_the_residual_of_an_idle_block_fades_to_nothing(codec):
    blocks = torch.randn(200, codec.block, generator=torch.Generator().manual_seed(0))
    blocks *= torch.logspace(-45, -30, 200)[:, None]
    _, sent, feedback = codec.encode(blocks, unbiased=True)
    before, after = (each.double().norm(dim=1) for each in (blocks, (blocks - sent) * feedback))
    assert (after <= before).all()


@pytest.fixture
def one_process(monkeypatch):
    """A group of this process alone, for what needs no second worker."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 8, 3), nn.Flatten(), nn.Linear(32, 300), nn.Tanh(), nn.Linear(300, 1)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def loss_of(model, step):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    x = torch.randn(16, 2, 4, 4, generator=generator).to(next(model.parameters()).dtype)
    return (model(x)[:, 0] - x[:, 0, 1, 1]).square().mean()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _train(settings, steps, *, poisoned=None, resume_at=None, **wrapping):
    """A step is skipped if its gradients are not finite."""

    def build():
        model = DistributedDataParallel(network(), **wrapping)
        return model, BCOS(param_groups(model), lr=1e-3), compress_gradients(model, **settings)

    parts, losses = build(), []
    for step in steps:
        if step == resume_at:
            torch.save([part.state_dict() for part in parts], file := io.BytesIO())
            parts = build()
            for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
                part.load_state_dict(state)
        model, optimizer, compression = parts
        optimizer.zero_grad()
        spoiled = model.module[0].bias  # one entry of one bucket, in one process
        poison = poisoned[1] if poisoned and (step, dist.get_rank()) == (poisoned[0], 1) else 0
        (loss := loss_of(model, step) + spoiled[0] * poison).backward()
        if flat(param.grad for param in model.parameters()).isfinite().all():
            optimizer.step()
            losses.append(loss.item())
    remainders = flat(compression.state_dict()["remainders"].values())
    return flat(model.parameters()), remainders, losses


def in_pieces(function, *arguments):
    with patch.object(compressed_replicas, "PIECE", 100):
        return function(*arguments)


def _variants():
    small, steps = {"bucket_cap_mb": 0.001}, range(8)
    return [
        {
            "plain": _train(settings, steps),
            "rebuilt buckets": _train(settings, steps, **small, gradient_as_bucket_view=True),
            "in pieces": in_pieces(_train, settings, steps),
            "resumed": _train(settings, steps, resume_at=4, **small),
            "nan": _train(settings, [0, 1, 2, 99, *steps[3:]], poisoned=(99, torch.nan), **small),
            "inf": _train(settings, [0, 1, 2, 99, *steps[3:]], poisoned=(99, torch.inf), **small),
            "long": _train(settings, range(120)),
        }
        for settings in TRAINED
    ]


def _uneven_inputs():
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    compress_gradients(model)
    with model.join():
        for step in range(3 + 2 * dist.get_rank()):
            optimizer.zero_grad()
            with model.no_sync():
                loss_of(model, step).backward()
            loss_of(model, step + 10).backward()
            optimizer.step()
    return flat(model.parameters())


def _idle_slices():
    """How far each row and column of a table moves. Each process looks up rows of its own."""
    moves = []
    for wrap in (DistributedDataParallel, fully_shard)[: 1 + SHARDS_COMPRESS]:
        torch.manual_seed(0)
        table = nn.Embedding(16, 32, padding_idx=0)
        start, model = table.weight.detach().clone(), wrap(table)
        compress_gradients(model)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
        for _ in range(20):
            optimizer.zero_grad()
            rows = torch.tensor([range(9), [0, *range(10, 16), 3, 3]][dist.get_rank()])
            model(rows)[:, :31].square().sum().backward()
            optimizer.step()
        moves.append(whole(table.weight) - start)
    return moves


def _pruned():
    """Which weights are kept, and which end as not zero. Each process revives one of the others."""
    torch.manual_seed(0)
    layer = nn.Conv1d(8, 16, 3)
    kept = torch.rand(layer.weight.shape) < 0.5
    kept[0, 0, 0] = kept[0, 0, 1] = False
    layer.weight.data *= kept
    kept[0, 0, dist.get_rank()] = True
    layer.weight.register_hook(lambda gradient: gradient * kept)
    model = DistributedDataParallel(layer)
    compress_gradients(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(4, 8, 5)).square().sum().backward()
        optimizer.step()
    return kept, layer.weight != 0


def _upsets():
    """The cosine between a compressed gradient and the exact one, soon after each upset."""

    def cosine(model):
        alone = _wide()
        for each in (model, alone):
            each.zero_grad()
            _wide_loss(each, 0).backward()
        pairs = [
            (x.grad, y.grad) for x, y in zip(model.parameters(), alone.parameters(), strict=True)
        ]
        dist.all_reduce(exact := flat(y for x, y in pairs if x is not None))
        return float(
            torch.cosine_similarity(exact, flat(whole(x) for x, _ in pairs if x is not None), 0)
        )

    model = DistributedDataParallel(_wide(), find_unused_parameters=True)
    model.module[0].bias.requires_grad_(False)
    compression = compress_gradients(torch.compile(model, backend="eager"))
    cosines = {"frozen late": cosine(model)}
    (1e6 * _wide_loss(model, 1)).backward()
    cosines["spike"] = [cosine(model) for _ in range(6)][-1]
    if dist.get_rank() == 0:
        compression.load_state_dict(compression.state_dict() | {"step": 1000})
    cosines["one process loaded"] = cosine(model)
    if SHARDS_COMPRESS:
        model = _wide()
        model.register_parameter("unused", nn.Parameter(torch.ones(4)))
        compress_gradients(fully_shard(model))
        _wide_loss(model, 0).backward()
        _wide_loss(alone := _wide(), 0).backward()
        dist.all_reduce(exact := alone[0].weight.grad / 2)
        torch.testing.assert_close(whole(model[0].weight.grad), exact)
    return cosines


@pytest.mark.slow
@pytest.mark.parametrize("upset", ["frozen late", "spike", "one process loaded"])
def test_gradients_stay_true_after_an_upset(two_ranks, upset):
    """Two packings of signs leave a cosine of about 0.7, and noise alone one of 0."""
    assert two_ranks[0]["upsets"][upset] == two_ranks[1]["upsets"][upset] > 0.5


def whole(tensor):
    return getattr(tensor, "full_tensor", tensor.detach)().detach()


def _work_of_two():
    return {
        "variants": _variants(),
        "uneven inputs": _uneven_inputs(),
        "idle": _idle_slices(),
        "pruned": _pruned(),
        "upsets": _upsets(),
    }


@pytest.fixture(scope="module")
def two_ranks():
    return in_processes(2, _work_of_two)


@pytest.fixture
def variants(two_ranks):
    return [rank["variants"] for rank in two_ranks]


@pytest.mark.parametrize("method", range(len(TRAINED)))
@pytest.mark.parametrize("name", ["rebuilt buckets", "in pieces", "resumed", "nan", "inf"])
@pytest.mark.slow
def test_weights_and_memory_are_those_of_an_undisturbed_run(variants, method, name):
    for rank in variants:
        for disturbed, plain in zip(rank[method][name][:2], rank[method]["plain"], strict=False):
            assert plain.any()
            assert torch.equal(disturbed, plain)


@pytest.mark.parametrize("method", range(len(TRAINED)))
@pytest.mark.slow
def test_replicas_learn_and_stay_identical(variants, method):
    (first, _, losses), (second, _, _) = (rank[method]["long"] for rank in variants)
    assert torch.equal(first, second)
    assert sum(losses[-10:]) < 0.5 * sum(losses[:10])


@pytest.mark.slow
def test_rows_and_columns_without_a_gradient_stay_as_they_are(two_ranks):
    for moves in two_ranks[0]["idle"]:
        assert moves.any(dim=1).tolist() == [row not in (0, 9) for row in range(16)]
        assert moves.any(dim=0).tolist() == [True] * 31 + [False]


@pytest.mark.slow
def test_pruned_weights_stay_zero_unless_some_process_has_a_gradient_for_them(two_ranks):
    (first, alive), (second, alive_there) = (rank["pruned"] for rank in two_ranks)
    assert torch.equal(alive, first | second)
    assert torch.equal(alive, alive_there)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.sometimes = network(), nn.Linear(1, 100)

    def forward(self, x):
        return self.sometimes(self.trunk(x)) if self.training else self.trunk(x)


@contextmanager
def traffic():
    """What each collective brings to a process, as a multiple of (n − 1)/n bytes."""
    received = []

    def counted(collective, size):
        return lambda *x, **y: received.append(size(x[0])) or collective(*x, **y)

    with patch.multiple(
        dist,
        all_reduce=counted(dist.all_reduce, lambda tensor: 2 * tensor.nbytes),
        all_to_all_single=counted(dist.all_to_all_single, lambda tensor: tensor.nbytes),
        all_gather=counted(dist.all_gather, lambda parts: sum(each.nbytes for each in parts)),
    ):
        yield received


def _wide(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(100, 250), nn.Tanh(), nn.Linear(250, 200), nn.Linear(200, 1))


def _wide_loss(model, step):
    x = torch.randn(16, 100, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
    return (model(x)[:, 0] - x[:, 0]).square().mean()


def _on_wide_layers(wrap):
    """One batch's exact gradient, the mean of its compressed ones, their traffic, and a run."""
    model, alone = _wide(), _wide()
    if wrap is fully_shard:
        fully_shard(model[2])
    model = wrap(model)
    compression = compress_gradients(model)
    _wide_loss(alone, 0).backward()
    dist.all_reduce(exact := flat(param.grad for param in alone.parameters()))
    mean = torch.zeros_like(exact)
    for _ in range(30):
        model.zero_grad()
        with traffic() as received:
            _wide_loss(model, 0).backward()
        mean += flat(whole(param.grad) for param in model.parameters()) / 30
    saving = compression.bytes_uncompressed / compression.bytes_sent
    optimizer, losses = AutoBCOS(model, backend="portable"), []
    for step in range(120):  # the noise delays the rate's climb
        optimizer.zero_grad()
        (loss := _wide_loss(model, step)).backward()
        optimizer.step()
        losses.append(loss.item())
    weights = flat(map(whole, model.parameters()))
    return exact / dist.get_world_size(), mean, sum(received), saving, losses, weights


def _accounts(dtype):
    """All that was applied, all that was owed, and the bytes. The loss scale keeps changing."""
    results = []
    for settings in METHODS:
        alone, scaler = Branching().to(dtype), torch.amp.GradScaler("cpu", 4.0)
        model = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=True)
        compression = compress_gradients(model, **settings, rotate=False, scaler=scaler)
        applied = torch.zeros(len(flat(alone.parameters())), dtype=torch.float64)
        owed = applied.clone()
        with traffic() as received:
            for step in range(6):
                for each, total in [(model, applied), (alone, owed)]:
                    each.train(step % 2 == 0).zero_grad()
                    scaler.scale(loss_of(each, step)).backward()
                    grads = (0 * p if p.grad is None else p.grad for p in each.parameters())
                    total += flat(grads) / scaler.get_scale()
                scaler.update(2.0**step)
        owed -= flat(compression.state_dict()["remainders"].values())
        handed = sum(received)
        results.append(
            (applied, owed, handed, compression.bytes_sent, compression.bytes_uncompressed)
        )
    return results


def _work_of_three():
    results = {str(dtype): _accounts(dtype) for dtype in (torch.float32, torch.bfloat16)}
    results["replicas"] = _on_wide_layers(DistributedDataParallel)
    if SHARDS_COMPRESS:
        with patch.object(compressed_shards, "PIECE", 40_000):  # the larger unit takes two
            results["shards"] = _on_wide_layers(fully_shard)
    return results


@pytest.fixture(scope="module")
def three_ranks():
    return in_processes(3, _work_of_three)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.slow
def test_nothing_is_lost_and_the_bytes_are_counted(three_ranks, dtype, tolerance):
    ranks = [rank[str(dtype)] for rank in three_ranks]
    for index in range(len(METHODS)):
        applied, _, handed, sent, uncompressed = ranks[0][index]
        owed = sum(rank[index][1] for rank in ranks) / 3
        assert (applied - owed).norm() < tolerance * owed.norm()
        assert all(torch.equal(rank[index][0], applied) for rank in ranks)
        assert uncompressed == 6 * len(applied) * dtype.itemsize
        assert handed == 2 * sent


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "trips"), [("replicas", 2), ("shards", 1)][: 1 + SHARDS_COMPRESS])
def test_traffic_falls_16_times_without_bias_and_autobcos_learns(three_ranks, kind, trips):
    exact, mean, received, saving, losses, weights = three_ranks[0][kind]
    assert trips * exact.nbytes / received == pytest.approx(saving, rel=0.02)
    assert saving > 16
    assert (mean - exact).norm() < 0.2 * exact.norm()
    assert float(mean @ exact / (exact @ exact)) == pytest.approx(1, abs=0.02)
    assert sum(losses[-10:]) < 0.6 * sum(losses[:10])
    assert all(torch.equal(rank[kind][-1], weights) for rank in three_ranks)


@pytest.mark.parametrize("settings", TRAINED[:3], ids=repr)
@pytest.mark.usefixtures("one_process")
def test_rotated_messages_arrive_at_once_and_feedback_cancels_part_of_their_noise(settings):
    """The gradient has heavy tails, and is the same at every step."""
    gradient = torch.randn(1000, generator=torch.Generator().manual_seed(0)) ** 3
    model = DistributedDataParallel(nn.Linear(1000, 1, bias=False))
    compress_gradients(model, **settings)
    steps = []
    for _ in range(200):
        model.zero_grad()
        model(gradient).backward()
        steps.append(model.module.weight.grad[0])
    applied = torch.stack(steps) / gradient.norm()
    direction = gradient / gradient.norm()
    noise = applied - direction
    assert applied[0] @ direction == pytest.approx(1, abs=0.02)
    # One Hadamard rotation is not quite uniform, so heavy tails keep a small bias.
    assert noise.mean(dim=0).square().sum() < 0.01 * noise.square().sum(dim=1).mean()
    assert (noise[1:] * noise[:-1]).sum() < -0.2 * noise.square().sum()


@pytest.mark.parametrize("size", [64, 256])
def test_the_rotation_is_hadamards(size):
    expected = torch.tensor(scipy.linalg.hadamard(size) / size**0.5).float()
    torch.testing.assert_close(hadamard(torch.eye(size)), expected)


@pytest.mark.slow
def test_accumulation_and_uneven_inputs(two_ranks):
    first, second = (rank["uneven inputs"] for rank in two_ranks)
    assert torch.equal(first, second)
    assert 0 < (first - flat(network().parameters())).norm() < 1


@pytest.mark.usefixtures("one_process")
def test_bad_settings_and_states_are_refused_and_change_nothing():
    model = DistributedDataParallel(network())
    for settings, cause in [
        ({"method": "topk"}, "method must"),
        ({"fraction": 5}, "fraction must"),
        ({"rotate": "no"}, "rotate must"),
        ({"method": "sign", "bits": 2}, "not of 'sign'"),
        ({"method": "quantize", "bits": 3}, "2, 4 or 8"),
    ]:
        with pytest.raises(ValueError, match=cause):
            compress_gradients(model, **settings)
    with pytest.raises(ValueError, match="sparse"):
        compress_gradients(DistributedDataParallel(nn.Embedding(3, 3, sparse=True)))
    compression = compress_gradients(model)
    loss_of(model, 0).backward()
    good = copy.deepcopy(compression.state_dict())
    short = {name: 0 * value for name, value in good["remainders"].items()} | {
        "4.bias": torch.ones(2)
    }
    for change, cause in [
        ({"rank": 1}, "one for each process"),
        ({"format_version": 2}, "upgrade"),
        ({"remainders": short}, r"4.bias has shape \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            compression.load_state_dict(good | change)
    after = compression.state_dict()
    assert torch.equal(flat(after["remainders"].values()), flat(good["remainders"].values()))
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        compress_gradients(network())


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_model_computes_with_rounded_weights_and_gradients_pass_straight_through(bits):
    model, rounded, x = network(), network(), torch.randn(5, 2, 4, 4)
    model[2].weight.data[0] = rounded[2].weight.data[0] = 0
    with torch.no_grad():
        for weight in (rounded[index].weight for index in (0, 2, 4)):
            for row in weight:
                pitch = row.abs().max() / (2 ** (bits - 1) - 1)
                row.copy_((row / pitch).round().nan_to_num() * pitch)
    before = dict(model.named_parameters())
    assert torch.equal(quantize_weights(model, bits)(x), rounded(x))
    model(x).sum().backward()
    rounded(x).sum().backward()
    for name, param in rounded.named_parameters():
        assert torch.equal(before[name].grad, param.grad)
    parametrize.remove_parametrizations(model[2], "weight")
    assert torch.equal(model[2].weight, rounded[2].weight)


def test_ties_groups_and_checkpoints_survive_quantisation():
    def build():
        model = nn.Sequential(
            nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, 0), nn.Linear(8, 9)
        )
        model[2].weight = model[0].weight
        return model

    model, tokens = build(), torch.arange(9)
    before = [set(group["params"]) for group in param_groups(model, spectral=True)]
    quantize_weights(model)
    assert [set(group["params"]) for group in param_groups(model, spectral=True)] == before
    assert len(model[1].self_attn.in_proj_weight[0].unique()) <= 15
    other = quantize_weights(build())
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(tokens), model(tokens))
    for arguments, cause in [
        ((model,), "already"),
        ((build(), 9), "2 to 8"),
        ((nn.Tanh(),), "no real"),
    ]:
        with pytest.raises(ValueError, match=cause):
            quantize_weights(*arguments)


@pytest.mark.slow
def test_straight_through_training_beats_rounding_afterwards():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(256, 8, generator=generator)
    y = (x @ torch.randn(8, 1, generator=generator)).tanh()

    def final_loss(early):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        optimizer = BCOS(model.parameters(), lr=0.01, weight_decay=0)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
        if early:
            quantize_weights(model, 3)
        for _ in range(300):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
            schedule.step()
        return ((model if early else quantize_weights(model, 3))(x) - y).square().mean()

    assert final_loss(early=True) < final_loss(early=False) / 2
