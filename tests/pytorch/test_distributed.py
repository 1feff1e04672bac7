"""DistributedDataParallel, ZeroRedundancyOptimizer, FSDP2 and distributed checkpoints."""

from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from processes import in_processes
from support import assert_identical, noise
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from stochapprox.optim import BCOS, DropInBCOS, Monitor, _private_apis, param_groups
from stochapprox.optim._distributed.shards import add_up

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def reversed_rows(tensor):
    return tensor.flip(0)


SETTINGS = {
    "c": {},
    "m": {"mode": "m"},
    "ratio, coupled": {"mode": "ratio", "decoupled_weight_decay": False},
    "signal fraction": {"signal_fraction": True},
    "rows": {"mode": "m", "block": "row", "signal_fraction": True},
    "tensors": {"mode": "g", "block": "tensor"},
    "blocks across shards": {"mode": "m", "block": 4, "signal_fraction": True},
    "blocks within rows": {"block": 2},
    "spectral": {"spectral": True},
    "callable": {"mode": "m", "direction": reversed_rows},
    "adam": {"mode": "adam", "beta2": 0.9},
    "adam, portable": {"mode": "adam", "backend": "portable"},
    "portable": {"backend": "portable", "signal_fraction": True},
}
each_setting = pytest.mark.parametrize("name", SETTINGS)
# A checkpoint after three steps, which is before one layer's first gradient, or before any step.
STOPS = [*((name, 3) for name in SETTINGS), *((name, 0) for name in ("rows", "spectral", "adam"))]
FULL_STATE_DICTS = [(torch.int8, False), (torch.bfloat16, True)]
CLOSE = {"rtol": 1e-9, "atol": 1e-11}  # float64, with the batch added up in another order


class Model(nn.Module):
    """Seven and five rows split unevenly, and one row leaves shards empty."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        layers = [nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1)]
        self.layers, self.late = nn.Sequential(*layers), nn.Linear(6, 1)
        for seed, param in enumerate(self.to(dtype).parameters()):
            param.data = noise(param.shape, seed, dtype) / 2

    def forward(self, inputs, step):
        return self.layers(inputs) + (self.late(inputs) if step >= 4 else 0)


def make_optimizer(model, name):
    settings = dict(SETTINGS[name])
    return BCOS(param_groups(model, spectral=settings.pop("spectral", False)), 0.05, **settings)


def train(model, optimizer, steps):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    dtype = next(model.parameters()).dtype
    for step in steps:
        optimizer.zero_grad()
        inputs = noise((12, 6), 100 + step, dtype)[rank::size]
        (model(inputs, step) - inputs[:, :1]).square().mean().backward()
        optimizer.step()


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


@cache
def alone(name, steps=6):
    model = Model()
    train(model, make_optimizer(model, name), range(steps))
    return weights(model)


def sharded(mesh_shape=None, dtype=torch.float64):
    model = Model(dtype)
    shape = mesh_shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    for layer in model.layers[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def replicated(dtype=torch.float64):
    return DistributedDataParallel(Model(dtype), find_unused_parameters=True)


def replicated_runs():
    results = {}
    for name in SETTINGS:
        model = replicated()
        train(model, make_optimizer(model, name), range(6))
        results[name] = weights(model)
    for dtype in (torch.bfloat16, torch.float16):
        torch.manual_seed(dist.get_rank())
        model = replicated(dtype)
        train(model, make_optimizer(model, "signal fraction"), range(20))
        results[str(dtype)] = weights(model)
    with pytest.raises(RuntimeError, match="before DistributedDataParallel averages it"):
        make_optimizer(replicated(), "c").release_gradients()

    for name in ("c", "rows"):
        model = replicated()
        groups = [{"params": g["params"], **SETTINGS[name]} for g in param_groups(model)]
        groups[1]["weight_decay"] = 0.0
        optimizer = ZeroRedundancyOptimizer(groups, BCOS, lr=0.05)
        train(model, optimizer, range(3))
        optimizer.consolidate_state_dict()
        saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        optimizer = ZeroRedundancyOptimizer(groups, BCOS, lr=1.0)
        optimizer.load_state_dict(saved[0])
        train(model, optimizer, range(3, 6))
        results["zero", name] = weights(model), len(optimizer.optim.state)
    return results


@pytest.fixture(scope="module")
def replicas():
    return in_processes(2, replicated_runs)


@each_setting
def test_replicas_match_one_process(replicas, name):
    assert_identical(replicas[0][name], replicas[1][name])
    torch.testing.assert_close(replicas[0][name], alone(name), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_replicas_round_alike(replicas, dtype):
    assert_identical(replicas[0][str(dtype)], replicas[1][str(dtype)])


@pytest.mark.parametrize("name", ["c", "rows"])
def test_zero_redundancy_splits_the_state_and_resumes(replicas, name):
    results, counts = zip(*(replica["zero", name] for replica in replicas), strict=True)
    assert min(counts) > 0
    assert sum(counts) == 8
    for result in results:
        torch.testing.assert_close(result, alone(name), **CLOSE)


def given_gradients(model, optimizer):
    """No forward pass, so that bfloat16 shards see exactly the gradients of one process."""
    for step in range(5):
        for index, param in enumerate(model.parameters()):
            grad = noise(param.shape, 10 * step + index, param.dtype)
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = grad
        optimizer.step()
    return weights(model)


def monitored(model):
    optimizer = make_optimizer(model, "c")
    with Monitor(optimizer, every=3) as monitor:
        train(model, optimizer, range(3))
    return [[row["signal_fraction"], row["update_size"]] for row in monitor.history]


def after_adamw(model):
    adamw, optimizer = torch.optim.AdamW(model.parameters(), 0.05), DropInBCOS(model.parameters())
    train(model, adamw, range(3))
    optimizer.load_state_dict(adamw.state_dict())
    train(model, optimizer, range(3, 6))
    return weights(model)


def cut_by_columns(mesh=None):
    """As tensor parallelism cuts every second layer."""
    weight = noise((5, 7), 0)
    if mesh:
        weight = distribute_tensor(weight, mesh, [Shard(1)] * mesh.ndim)
    model = nn.ParameterList([weight])
    return model, DropInBCOS(model.parameters(), 0.05)


def in_8_bits(mesh=None):
    """Whole groups, a ragged row, and a vector whose shards would cut its groups."""
    weights = [noise(shape, 0, torch.float32) for shape in [(7, 128), (2, 70), (70_001,), (5,)]]
    if mesh:
        placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
        weights = [distribute_tensor(weight, mesh, placements) for weight in weights]
    model = nn.ParameterList(weights)
    return model, BCOS(model.parameters(), 0.05, state_dtype="int8")


def accumulated(model, name):
    optimizer = make_optimizer(model, name)
    optimizer.release_gradients(accumulate=True, clip=True)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for batch in range(8):
        inputs = noise((12, 6), batch)[rank::size] * (30 if batch == 5 else 1)
        (model(inputs, 0) - inputs[:, :1]).square().mean().backward()
        if batch % 2:
            optimizer.step()
    return weights(model)


def through_a_full_state_dict(mesh, state_dtype, cpu_offload):
    """As sharded trainers save: gathered, and if offloaded then on the first process alone."""

    def built():
        model, _ = in_8_bits(mesh)
        return model, BCOS(model.parameters(), 0.05, direction="whitened", state_dtype=state_dtype)

    saved, resumed = built(), built()
    given_gradients(*saved)
    options = StateDictOptions(full_state_dict=True, cpu_offload=cpu_offload)
    state = get_optimizer_state_dict(*saved, options=options)
    resumed[0].load_state_dict(saved[0].state_dict())
    options.broadcast_from_rank0 = cpu_offload
    set_optimizer_state_dict(*resumed, state, options=options)
    return given_gradients(*resumed), given_gradients(*saved)


def cut_twice(mesh=None):
    """As FSDP2 cuts the rows that tensor parallelism has cut."""
    model = nn.Sequential(nn.Linear(6, 8, dtype=torch.float64), nn.Embedding(8, 5).double())
    for seed, param in enumerate(model.parameters()):
        param.data = noise(param.shape, seed)
    if mesh:
        for layer in model:
            layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh["shards"], [Shard(0)]))
        model[0].bias = nn.Parameter(distribute_tensor(model[0].bias, mesh["shards"], [Shard(0)]))
        fully_shard(model, mesh=mesh["copies"])
    groups = [{"params": model[0].parameters()}, {"params": model[1].weight, "factored": True}]
    return model, BCOS(groups, 0.05, mode="adam")


def sharded_runs(mesh_shape):
    results = {}
    for index, name in enumerate(SETTINGS):
        model = sharded(mesh_shape)
        optimizer = make_optimizer(model, name)
        if (index + len(mesh_shape)) % 2:  # each setting releases on one of the two meshes
            optimizer.release_gradients()
        train(model, optimizer, range(6))
        results[name] = weights(model), optimizer.backends_used
    model = sharded(mesh_shape, torch.bfloat16)
    optimizer = make_optimizer(model, "m")
    results["bfloat16"] = given_gradients(model, optimizer)
    results["rows held"] = [len(s["momentum"].to_local()) for s in optimizer.state.values()]
    results["monitor"] = monitored(sharded(mesh_shape))
    results["8 bits"] = given_gradients(*in_8_bits(model.late.weight.device_mesh))
    results["accumulated"] = accumulated(sharded(mesh_shape), "adam")
    results["from AdamW"] = after_adamw(sharded(mesh_shape))
    results["columns cut"] = given_gradients(*cut_by_columns(model.late.weight.device_mesh))
    mesh = model.late.weight.device_mesh
    for options in FULL_STATE_DICTS:
        results[options] = through_a_full_state_dict(mesh, *options)
    results["cut twice"] = given_gradients(*cut_twice(mesh if mesh.ndim == 2 else None))
    with mock.patch.object(_private_apis, "find", return_value=None):
        model = sharded(mesh_shape, torch.bfloat16)
        results["bfloat16, public APIs"] = given_gradients(model, make_optimizer(model, "m"))
    return results


@pytest.fixture(scope="module", params=[(3,), (2, 2)], ids=["3 shards", "2 copies of 2 shards"])
def shards(request):
    return in_processes(torch.Size(request.param).numel(), sharded_runs, request.param)


@each_setting
def test_shards_match_one_process_on_the_fused_kernel(shards, name):
    expected = alone(name)
    for result, backends in (shard[name] for shard in shards):
        torch.testing.assert_close(result, expected, **CLOSE)
        assert backends == (SETTINGS[name].get("backend", "cpu"),)


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16, public APIs"])
def test_shards_round_as_one_process_does(shards, name):
    model = Model(torch.bfloat16)
    assert_identical(shards[0][name], given_gradients(model, make_optimizer(model, "m")))


def test_shards_go_on_from_adamws_checkpoint(shards):
    torch.testing.assert_close(shards[0]["from AdamW"], after_adamw(Model()), **CLOSE)


def test_shards_in_8_bits_round_as_one_process_does(shards):
    assert_identical(shards[0]["8 bits"], given_gradients(*in_8_bits()))


def test_shards_accumulate_and_clip_as_one_process_does(shards):
    torch.testing.assert_close(shards[0]["accumulated"], accumulated(Model(), "adam"), **CLOSE)


def test_shards_of_columns_match_one_process(shards):
    expected = given_gradients(*cut_by_columns())
    torch.testing.assert_close(shards[0]["columns cut"], expected, **CLOSE)


def test_shards_of_shards_match_one_process(shards):
    torch.testing.assert_close(shards[-1]["cut twice"], given_gradients(*cut_twice()), **CLOSE)


@pytest.mark.parametrize("options", FULL_STATE_DICTS, ids=str)
def test_a_full_state_dict_saves_and_resumes_exactly(shards, options):
    for shard in shards:
        assert_identical(*shard[options])


def test_offloaded_shards_meet_on_the_device_of_their_mesh(monkeypatch):
    """NCCL takes no CPU tensor."""
    moves = []

    class Offloaded(torch.Tensor):
        def to(self, device):
            moves.append(str(device))
            return self.clone()

        def copy_(self, source):
            moves.append("back")

    mesh = SimpleNamespace(device_type="cuda", get_group=lambda _: None)
    param = SimpleNamespace(device_mesh=mesh, placements=[Shard(0)])
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: moves.append("all_reduce"))
    add_up(torch.ones(3).as_subclass(Offloaded), param)
    assert moves == ["cuda", "all_reduce", "back"]


def test_state_is_sharded_down_to_nothing(shards):
    assert max(shards[0]["rows held"]) < 7
    assert 0 in shards[-1]["rows held"]


def test_monitor_reports_on_whole_parameters(shards):
    for shard in shards:
        torch.testing.assert_close(shard["monitor"], monitored(Model()), **CLOSE)


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_all(folder):
    model, optimizer = in_8_bits(init_device_mesh("cpu", (dist.get_world_size(),)))
    given_gradients(model, optimizer)
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder / "8 bits")
    for name, stop in STOPS:
        model = sharded()
        optimizer = make_optimizer(model, name)
        train(model, optimizer, range(stop))
        dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder / f"{name}{stop}")


def restore(model, optimizer, path):
    saved = checkpoint_of(model, optimizer)
    dcp.load(saved, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


def resume_all(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None
    model, optimizer = in_8_bits(mesh)
    restore(model, optimizer, folder / "8 bits")
    results = {"8 bits": given_gradients(model, optimizer)}
    for name, stop in STOPS:
        model = sharded() if dist.is_initialized() else Model()
        optimizer = make_optimizer(model, name)
        restore(model, optimizer, folder / f"{name}{stop}")
        train(model, optimizer, range(stop, 6))
        results[name, stop] = weights(model)
    return results


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    in_processes(2, save_all, folder)
    return {1: resume_all(folder), 3: in_processes(3, resume_all, folder)[0]}


@pytest.mark.parametrize(("name", "stop"), STOPS)
@pytest.mark.parametrize("count", [1, 3])
def test_checkpoint_of_two_processes_resumes_on_another_number(resumed, name, stop, count):
    torch.testing.assert_close(resumed[count][name, stop], alone(name), **CLOSE)


@pytest.mark.parametrize("count", [1, 3])
def test_8_bit_state_resumes_exactly_on_another_number(resumed, count):
    unbroken = in_8_bits()
    given_gradients(*unbroken)
    assert_identical(resumed[count]["8 bits"], given_gradients(*unbroken))
