"""Compressed gradients beside PyTorch's hooks, on real processes that talk over loopback."""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.tables import header, paired, print_chosen, row
from experiments.language import PROSE, splits
from experiments.no_tuning import networks
from experiments.recipes import ADAMW
from stochapprox._demo import text
from stochapprox._demo.model import GPT
from stochapprox._demo.team import Team
from stochapprox._demo.trainer import LinearSchedule, Trainer
from stochapprox.optim import AutoBCOS, compress_gradients

_SEEDS = 3
_LOSSES = Path("docs/training/results/compression.json")  # finished runs, which are not repeated
_ADAMW_RATE = 0.016  # its best without compression


def _power_sgd(model: DistributedDataParallel, rank: int) -> None:
    """From its earliest step, so that it sends as little as it can."""
    state = powerSGD_hook.PowerSGDState(
        None, rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True
    )
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


HOOKS: dict[str, Callable[[Any], Any]] = {
    "uncompressed": lambda model: None,
    "fp16": lambda model: model.register_comm_hook(None, default_hooks.fp16_compress_hook),
    "PowerSGD": partial(_power_sgd, rank=1),
    "sign": compress_gradients,
    "quantize": partial(compress_gradients, method="quantize"),
}
# The whole batch is the same on any number of workers, and so is what PyTorch's hooks make of it.
# A number after @ multiplies the learning rate.
_RUNS = {
    "AdamW": [
        ("uncompressed", 2),
        *(("sign", workers) for workers in (2, 4, 8)),
        ("fp16", 2),
        ("PowerSGD @ 0.4", 2),
    ],
    "AutoBCOS": [
        ("uncompressed", 2),
        *(("sign", workers) for workers in (2, 4)),
        ("quantize", 2),
        ("sign, FSDP2", 2),
        ("PowerSGD", 2),
    ],
}


def _in_processes(workers: int, function: Callable, *arguments: Any) -> Any:
    """What the first one returns."""
    mp.get_context("forkserver").set_forkserver_preload(["torch._dynamo", "stochapprox.optim"])
    with tempfile.TemporaryDirectory() as folder:
        work = workers, Path(folder), function, arguments
        mp.start_processes(_member, work, workers, start_method="forkserver")
        return json.loads(Path(folder, "0.json").read_bytes())


def _member(rank: int, workers: int, folder: Path, function: Callable, arguments: tuple) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'meeting'}", rank=rank, world_size=workers)
    (folder / f"{rank}.json").write_text(json.dumps(function(*arguments)), encoding="utf-8")
    dist.barrier()
    dist.destroy_process_group()


class _Quiet(Team):
    def total(self, value: float) -> float:
        """No collective for the logged loss."""
        return value


def _train(optimizer: str, hook: str, seed: int) -> tuple[float, float | None]:
    """The test loss, and the saving that our own hook counts.

    AdamW's run is limited by its text. AutoBCOS's is short, and so needs all that gradients hold.
    """
    hook, _, multiple = hook.partition(" @ ")
    torch.manual_seed(seed)
    if optimizer == "AdamW":
        model, source, schedule = GPT(PROSE.architecture, seed), PROSE.source, PROSE.schedule
        build = partial(ADAMW.build, lr=_ADAMW_RATE * float(multiple or 1))
    else:
        model, source, schedule = networks.transformer(64), "bible", LinearSchedule(300, 30)
        build = AutoBCOS
    replica = (fully_shard if hook.endswith("FSDP2") else DistributedDataParallel)(model)
    tokens, _, test = splits(source)
    trainer = Trainer(model, build(model), tokens, schedule, seed)
    trainer.replica = replica
    trainer.team = _Quiet(trainer.device, dist.get_rank(), dist.get_world_size())
    compression = HOOKS[hook.removesuffix(", FSDP2")](replica)
    for _ in range(schedule.steps):
        trainer.step()
    trainer.team = Team(trainer.device, dist.get_rank(), dist.get_world_size())
    saving = compression and compression.bytes_uncompressed / compression.bytes_sent
    return trainer.evaluate(text.even_windows(test, 1024, model.context)), saving


def losses() -> None:
    known = json.loads(_LOSSES.read_bytes()) if _LOSSES.exists() else {}

    def results(optimizer: str, hook: str, workers: int) -> list:
        own = known.setdefault(f"{optimizer}, {hook}, {workers} workers", [])
        for seed in range(len(own), _SEEDS):
            own.append(_in_processes(workers, _train, optimizer, hook, seed))
            lines = (f"  {json.dumps(key)}: {json.dumps(runs)}" for key, runs in known.items())
            _LOSSES.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        return own

    for optimizer, runs in _RUNS.items():
        base = np.array([loss for loss, _ in results(optimizer, *runs[0])])
        title = f"{optimizer}, uncompressed: {base.mean():.3f}, deviation {base.std(ddof=1):.3f}"
        header(title, ["workers", "times fewer bytes", "loss − uncompressed"])
        for hook, workers in runs[1:]:
            own, (saving, *_) = zip(*results(optimizer, hook, workers), strict=True)
            row(hook, [str(workers), f"{saving:.1f}" if saving else "", paired(own - base)])


def _loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text(encoding="utf-8").splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def _costs(width: int, rounds: int) -> dict[str, list[float]]:
    """By hook and for each parameter, a worker's bytes and CPU seconds in one backward pass."""
    # One bucket: with several, PowerSGD starts its collectives in no fixed order, and gloo aborts.
    wrap = partial(DistributedDataParallel, bucket_cap_mb=1000)
    models = {hook: wrap(networks.transformer(width)) for hook in HOOKS}
    size = sum(param.numel() for param in models["sign"].parameters())
    tokens = torch.randint(256, (1, 8))
    costs: dict[str, list] = {hook: [] for hook in HOOKS}
    for hook, model in models.items():
        HOOKS[hook](model)
    for _ in range(3 + rounds):
        for hook, model in models.items():
            loss = model(tokens).square().mean()
            dist.barrier()
            before = _loopback_bytes(), time.process_time()
            dist.barrier()
            loss.backward()
            seconds = time.process_time() - before[1]
            dist.barrier()
            costs[hook].append([(_loopback_bytes() - before[0]) / dist.get_world_size(), seconds])
    return {hook: (np.median(each[3:], axis=0) / size).tolist() for hook, each in costs.items()}


def traffic() -> None:
    """Bytes are the kernel's count, with every header. Nothing else may use loopback meanwhile."""
    costs = {workers: _in_processes(workers, _costs, 384, 5) for workers in (2, 4, 8)}
    plain, *hooks = HOOKS

    def added(hook: str, workers: int) -> float:
        return costs[workers][hook][1] - costs[workers][plain][1]

    header("workers", [f"{x}, {n}" for x in ("times fewer bytes", "ns added") for n in costs])
    for hook in hooks:
        savings = [f"{each[plain][0] / each[hook][0]:.1f}" for each in costs.values()]
        row(hook, savings + [f"{1e9 * added(hook, workers):.1f}" for workers in costs])

    header("pays on links slower than, Gbit/s", [f"{n} workers" for n in (8, 64, 512)])
    for hook in hooks:
        saved = costs[8][plain][0] - costs[8][hook][0]  # all of these grow as (n − 1)/n
        speeds = [8e-9 * saved * (1 - 1 / n) / (1 - 1 / 8) / added(hook, 8) for n in (8, 64, 512)]
        row(hook, [f"{speed:.2g}" if speed > 0 else "any" for speed in speeds])


if __name__ == "__main__":
    print_chosen(__doc__, losses, traffic)
