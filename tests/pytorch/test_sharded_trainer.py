"""A sharded save and resume through Lightning's ModelParallelStrategy, on two real processes."""

import os
from functools import partial
from itertools import cycle, product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import in_processes
from support import assert_identical, noise
from torch import nn

from stochapprox.optim import BCOS, AutoBCOS, DropInBCOS, param_groups
from stochapprox.optim._formats import FORMATS

pytestmark = pytest.mark.slow

RULES = {
    "coordinate": lambda model, **x: BCOS(param_groups(model), signal_fraction=True, **x),
    "drop-in": lambda model, **x: DropInBCOS(model.parameters(), **x),
    "spectral": lambda model, **x: BCOS(param_groups(model, spectral=True), **x),
    "whitened": lambda model, **x: BCOS(param_groups(model, direction="whitened"), **x),
    "automatic": AutoBCOS,
}
# Every rule in 8 bits, which have the most tensors to save, and in one of the other formats.
CASES = [*product(RULES, ["int8"]), *zip(RULES, cycle(sorted(FORMATS.keys() - {"int8"})))]


def _fit(build, steps, resume=None, save=None):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 65), nn.Linear(65, 9))

        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return build(self.net)

        def training_step(self, _):
            targets = noise((9, 9), 2 * self.global_step + self.global_rank, torch.float32)
            return (self.net(torch.arange(9)) - targets).square().mean()

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        max_epochs=steps,
        barebones=True,
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader([0, 1]), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return [param.full_tensor() for param in module.parameters()]


def _stopped_and_unbroken(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE="2")
    results = {}
    for rule, state_dtype in CASES:
        build = partial(RULES[rule], state_dtype=state_dtype, backend="portable")
        path = Path(folder, f"{rule}-{state_dtype}")
        stopped = _fit(build, 2, save=path)
        results[rule, state_dtype] = stopped, _fit(build, 4, resume=path), _fit(build, 4)
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return folder, in_processes(2, _stopped_and_unbroken, folder)[0]


@pytest.mark.parametrize(("rule", "state_dtype"), CASES)
def test_resumes_exactly(runs, rule, state_dtype):
    folder, results = runs
    stopped, resumed, unbroken = results[rule, state_dtype]
    assert len(list(Path(folder, f"{rule}-{state_dtype}").glob("*.distcp"))) == 2
    assert not any(map(torch.equal, stopped, unbroken))
    assert_identical(resumed, unbroken)
