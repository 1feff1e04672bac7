"""The whitened direction on several processes: one process's result, and one owner a matrix."""

from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from processes import in_processes
from support import assert_identical, noise
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from stochapprox.optim import BCOS, AutoBCOS, param_groups
from stochapprox.optim._distributed import owners

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 0, "atol": 1e-8}  # float64, with sums in another order
STEPS = 4
RATES = {BCOS: 0.02, AutoBCOS: 1.0}
MATRICES = 5 * 3 + 2 + 2 * 2 + 2  # that are whitened in a step


class Conv1D(nn.Module):
    """Inputs first, as Hugging Face's class of this name."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(5, 10))


class Model(nn.Module):
    """Every layout, in sizes that split unevenly and leave shards empty."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.embedding = nn.Embedding(7, 5)
        self.qkv = nn.ParameterList(torch.empty(9, 5) for _ in range(5))
        self.c_attn = Conv1D()
        self.experts = nn.ParameterDict({"gate_up_proj": torch.empty(2, 8, 5)})
        self.narrow, self.wide = nn.Linear(5, 2), nn.Linear(2, 5)
        self.head = nn.Linear(5, 7)
        for seed, param in enumerate(self.to(dtype).parameters()):
            param.data = noise(param.shape, seed, dtype) / 2

    def forward(self, tokens):
        x = self.embedding(tokens)
        weights = [*self.qkv, self.c_attn.weight.T, *self.experts["gate_up_proj"]]
        for weight in weights:
            x = x + (x @ weight.T).tanh() @ weight / 8
        return self.head(x + self.wide(self.narrow(x).tanh()))


def groups_of(model):
    return param_groups(model, direction="whitened", include="qkv")


ORTHOGONALISED = []  # the size of each stack


def counted_and_shared_out(work, *arguments, shared_out=owners.shared_out):
    return shared_out(lambda stack: ORTHOGONALISED.append(len(stack)) or work(stack), *arguments)


def train(model, optimizer, steps=range(STEPS)):
    """The weights, and how many matrices this process orthogonalised."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    ORTHOGONALISED.clear()
    with mock.patch.object(owners, "shared_out", counted_and_shared_out):
        for step in steps:
            optimizer.zero_grad()
            tokens = ((torch.arange(12) + step) ** 2 // 3 % 7)[rank::size]
            nn.functional.cross_entropy(model(tokens), (tokens * step) % 7).backward()
            optimizer.step()
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return [p.detach() for p in weights], sum(ORTHOGONALISED)


def with_recipe(model, release=False, **settings):
    optimizer = BCOS(groups_of(model), 0.02, **settings)
    if release:
        optimizer.release_gradients()
    return train(model, optimizer)


def automatically(model, release=False, **settings):
    """The weights, and the rate."""
    optimizer = AutoBCOS(groups_of(model), **settings)
    if release:
        optimizer.release_gradients()
    return train(model, optimizer)[0], optimizer.rate


@cache
def alone():
    weights, count = with_recipe(Model())
    assert count == STEPS * MATRICES
    return weights


def sharded(shape, dtype=torch.float64, **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    return fully_shard(Model(dtype), mesh=mesh, **options)


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def refusal(build):
    with pytest.raises(ValueError, match="fully_shard") as caught:
        build()
    return str(caught.value)


def on_three(folder):
    results = {
        "DDP": with_recipe(DistributedDataParallel(Model())),
        "FSDP2": with_recipe(sharded((3,))),
        "FSDP2, portable": with_recipe(sharded((3,)), backend="portable"),
        "FSDP2, release": with_recipe(sharded((3,)), release=True),
        "DDP, bfloat16": with_recipe(DistributedDataParallel(Model(torch.bfloat16))),
        "FSDP2, bfloat16": with_recipe(sharded((3,), torch.bfloat16)),
    }
    model = DistributedDataParallel(Model())
    results["DDP, promised"] = train(model, BCOS(groups_of(model.module), 0.02, replicated=True))
    model = DistributedDataParallel(Model())
    results["ZeRO"] = train(model, ZeroRedundancyOptimizer(groups_of(model), BCOS, lr=0.02))

    results["automatic, DDP"] = automatically(DistributedDataParallel(Model()))
    results["automatic, FSDP2"] = automatically(sharded((3,)))
    results["automatic, FSDP2, release"] = automatically(sharded((3,)), release=True)
    with pytest.raises(ValueError, match="a rate of its own"):
        ZeroRedundancyOptimizer(groups_of(DistributedDataParallel(Model())), AutoBCOS)

    for kind in RATES:
        model = sharded((3,))
        optimizer = kind(groups_of(model), RATES[kind])
        train(model, optimizer, range(2))
        dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder / kind.__name__)

    for keeps in (False, True):
        flat = FullyShardedDataParallel(Model(), device_id="cpu", use_orig_params=keeps)
        results["FSDP1", keeps] = [
            refusal(lambda flat=flat: groups_of(flat)),
            refusal(lambda flat=flat: BCOS(flat.parameters(), direction="whitened")),
        ]
    return results


def resumed(model, folder, kind=BCOS):
    optimizer = kind(groups_of(model), RATES[kind])
    saved = checkpoint_of(model, optimizer)
    dcp.load(saved, checkpoint_id=folder / kind.__name__)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    return train(model, optimizer, range(2, STEPS))[0], getattr(optimizer, "rate", None)


def by_columns(param):
    return Shard(1) if param.ndim == 2 and param.shape[1] % 2 == 0 else None


def on_four(folder):
    return {
        "HSDP": with_recipe(sharded((2, 2))),
        "by columns": with_recipe(sharded((2, 2), shard_placement_fn=by_columns)),
        "resumed": resumed(sharded((4,)), folder),
        "automatic, HSDP": automatically(sharded((2, 2))),
        "automatic, by columns": automatically(sharded((2, 2), shard_placement_fn=by_columns)),
        "automatic, resumed": resumed(sharded((4,)), folder, AutoBCOS),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoint")


@pytest.fixture(scope="module")
def ranks(folder):
    """By the name of a run, what each process returned."""
    teams = in_processes(3, on_three, folder), in_processes(4, on_four, folder)
    return {name: [member[name] for member in team] for team in teams for name in team[0]}


ONE_OWNER = ["DDP", "DDP, promised", "ZeRO", "FSDP2", "FSDP2, portable", "FSDP2, release", "HSDP"]


@pytest.mark.parametrize("name", [*ONE_OWNER, "by columns", "resumed"])
def test_gives_one_process_s_result(ranks, name):
    for weights, _ in ranks[name]:
        torch.testing.assert_close(weights, alone(), **CLOSE)


@pytest.mark.parametrize(
    "name", ["DDP", "FSDP2", "FSDP2, release", "HSDP", "by columns", "resumed"]
)
def test_every_process_finds_one_process_s_rate(ranks, name):
    """The estimate is worked out in float32."""
    expected, rate = automatically(Model())
    assert rate > 2 / (1024 * 5**0.5)  # twice its start
    (found,) = {found for _, found in ranks[f"automatic, {name}"]}
    assert found == pytest.approx(rate, rel=1e-5)
    for weights, _ in ranks[f"automatic, {name}"]:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ONE_OWNER)
def test_each_matrix_is_orthogonalised_once(ranks, name):
    assert sum(count for _, count in ranks[name]) == STEPS * MATRICES


@pytest.mark.parametrize("name", ["DDP", "FSDP2", "HSDP"])
def test_every_process_shares_the_work(ranks, name):
    assert min(count for _, count in ranks[name]) > 0


@pytest.mark.parametrize("name", ["DDP, bfloat16", "FSDP2, bfloat16"])
def test_bfloat16_processes_agree_and_follow_float64(ranks, name):
    (first, _), (second, _), _ = ranks[name]
    assert_identical(first, second)
    start, exact, rounded = (
        nn.utils.parameters_to_vector(each).double()
        for each in (Model(torch.bfloat16).parameters(), alone(), first)
    )
    assert torch.cosine_similarity(exact - start, rounded - start, 0) > 0.9


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_resumes_in_one_process(ranks, folder):
    torch.testing.assert_close(resumed(Model(), folder)[0], alone(), **CLOSE)


@pytest.mark.parametrize("keeps", [False, True])
def test_flat_parameters_are_refused_by_every_process(ranks, keeps):
    assert all("flatten" in message for messages in ranks["FSDP1", keeps] for message in messages)
