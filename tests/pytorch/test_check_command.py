"""`stochapprox check`, and the optimizer on a PyTorch that lacks torch.distributed."""

import subprocess
import sys
import warnings

import pytest
import torch

from stochapprox import _cli
from stochapprox.optim import _installation_check
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.cpu.jobs import Inputs
from stochapprox.optim._plan.trial import UnverifiedKernelWarning

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_layers(monkeypatch):
    monkeypatch.setattr(_installation_check, "_LAYER", ((30, 20), (20,)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_reports_versions_back_ends_agreement_and_time(dtype, capsys):
    assert _cli.main(["check", "--dtype", dtype]) == 0
    report = capsys.readouterr().out
    assert f"torch {torch.__version__.partition('+')[0]}" in report
    for name in ("BCOS ", "DropInBCOS"):
        line = next(line for line in report.splitlines() if line.strip().startswith(name))
        assert "back end: cpu  agrees" in line
        assert line.endswith("of fused AdamW's")


@pytest.mark.parametrize("fault", [{"lr": 0.1001}, {"eps": float("nan")}], ids=str)
def test_fails_on_a_disagreement(fault, capsys, monkeypatch):
    give = Inputs.set
    monkeypatch.setattr(
        Inputs,
        "set",
        lambda self, batch, k, buffers: give(self, batch, k._replace(**fault), buffers),
    )
    assert _cli.main(["check"]) == 1
    assert capsys.readouterr().out.count("DISAGREES") >= 2


def test_fails_if_a_kernel_was_set_aside(capsys, monkeypatch):
    def sets_aside(_):
        warnings.warn("the kernel disagrees", UnverifiedKernelWarning, stacklevel=1)
        return "portable"

    monkeypatch.setattr(backends, "fused_backend", sets_aside)
    assert _cli.main(["check"]) == 1
    assert "the kernel disagrees" in capsys.readouterr().out


def test_a_pytorch_without_distributed_imports_and_steps():
    """PyTorch tells that it was built so by the lack of these functions."""
    code = """
import sys
from importlib.machinery import SourceFileLoader

run = SourceFileLoader.exec_module
def without_c10d(loader, module):
    if module.__name__ == "torch.distributed":
        for name in ("_c10d_init", "_rpc_init", "_dist_autograd_init"):
            delattr(sys.modules["torch._C"], name)
    run(loader, module)
SourceFileLoader.exec_module = without_c10d

import torch
assert not torch.distributed.is_available() and not hasattr(torch.distributed, "GradBucket")
from stochapprox.optim import BCOS, DropInBCOS, param_groups

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
whitened = BCOS(param_groups(model, direction="whitened"), replicated=True)
for optimizer in (DropInBCOS(model.parameters()), whitened):
    with optimizer.release_gradients():
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(optimizer.state) == 6
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
