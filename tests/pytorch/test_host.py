"""The host's side of a GPU step: how much it does, and that a graph can replay it. No GPU runs."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import assert_identical, needs_triton, noise, params_of, snapshot
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from stochapprox.optim import BCOS, AutoBCOS, param_groups
from stochapprox.optim._formats.floats import Floats
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.matrices import Matrix, Workspace
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._plan import checks, trial
from stochapprox.optim._rules.factored import Factored
from stochapprox.optim._rules.rule import Numbers

pytestmark = [
    needs_triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py has the real thing"),
]
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _no_trials(monkeypatch):
    monkeypatch.setattr(trial, "_verdict", lambda *_: None)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("DropInBCOS", 7),
        ("whitened", 100),
        ("whitened, 8-bit state", 100),
        ("AutoBCOS", 100),
        ("AutoBCOS, 8-bit state", 100),
    ],
)
def test_a_steady_step_on_gpt2_makes_few_calls_and_uploads_nothing(name, most):
    from benchmarks.host import counts_of

    launches, operations, uploads = counts_of(name, width=64, vocabulary=64, context=16)
    assert 0 < launches + operations <= most
    assert uploads == 0


def test_released_vectors_step_together():
    from benchmarks.host import NARROW, counts_of

    launches, _, uploads = counts_of("backward pass with release", **NARROW)
    assert (launches, uploads) == (2 * (50 + 1), 0)


def test_the_scaler_s_query_checks_the_parameters_once_for_each_plan(monkeypatch):
    x = nn.Parameter(torch.ones(3))
    x.grad, optimizer = torch.ones(3), BCOS([x], backend="triton")
    optimizer.step()
    monkeypatch.setattr(checks, "rules_and_backends", mock.Mock(wraps=checks.rules_and_backends))
    for _ in range(3):
        assert optimizer._step_supports_amp_scaling
        optimizer.step()
    assert checks.rules_and_backends.call_count == 1


class Graph(TorchDispatchMode):
    """Like a CUDA graph: it notes launches and writes, without running them, for `replay`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "the host read a value"
        keywords = keywords or {}
        if operation._schema.is_mutable and "set_" not in operation.__name__:
            self.calls.append(lambda: operation(*arguments, **keywords))
            return keywords.get("out", arguments[0]) if operation._schema.returns else None
        result = operation(*arguments, **keywords)
        if isinstance(result, torch.Tensor) and not operation.is_view:
            makes_room = "empty" in operation.__name__ or "set_" in operation.__name__
            fill = lambda: result.copy_(operation(*arguments, **keywords))  # noqa: E731
            self.calls.append((lambda: result) if makes_room else fill)
        return result

    @contextmanager
    def capture(self):
        from stochapprox.optim._kernels.triton.launching import Launcher

        launch = Launcher.__call__

        def note(*arguments):
            self.calls.append(lambda: launch(*arguments))

        with (
            mock.patch.object(Launcher, "__call__", note),
            mock.patch.object(backends, "capturing", return_value=True),
            self,
        ):
            yield

    @torch.no_grad()
    def replay(self):
        for call in self.calls:
            call()


def tiny(kind, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 6), nn.Linear(6, 8), nn.Linear(8, 4, bias=False))
    model[2].requires_grad_(False)
    for param in model.parameters():
        param.grad = torch.zeros_like(param) if param.requires_grad else None
    return kind(param_groups(model, direction="whitened"), backend="triton", **settings)


def fed(optimizer, step):
    for param in params_of(optimizer):
        if param.grad is not None:
            param.grad.copy_(1 + noise(param.shape, step))
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "state_dtype"), [(BCOS, "int8"), (AutoBCOS, None)])
def test_a_replayed_step_is_an_ordinary_one(kind, state_dtype):
    graphed, plain = (tiny(kind, state_dtype=state_dtype) for _ in range(2))
    for step in range(4):
        fed(plain, step).step()
    fed(graphed, 0).step()
    before, graph = snapshot(graphed), Graph()
    with graph.capture():
        graphed.step()
    assert_identical(snapshot(graphed), before)
    for step in (1, 2):
        fed(graphed, step)
        graph.replay()
    fed(graphed, 3).step()
    assert_identical(snapshot(graphed), snapshot(plain))


def test_capture_is_refused_where_the_host_counts_the_automatic_steps(monkeypatch):
    optimizer = fed(tiny(AutoBCOS), 0)
    monkeypatch.setattr(trial, "rate_failure", lambda *_: "it disagrees")
    optimizer.step()
    with Graph().capture(), pytest.raises(RuntimeError, match="capture AutoBCOS only if"):
        optimizer.step()


def test_a_matrix_beyond_two_billion_elements_takes_the_step_of_any_other():
    """Its two rows lie that far apart, and only their pages are ever touched."""

    def stepped(stride):
        x, g, m = (torch.empty(stride + 8, dtype=torch.float16) for _ in range(3))
        rows = [each.as_strided((2, 8), (stride, 1)) for each in (x, g, m)]
        for seed, each in enumerate(rows):
            each.copy_(noise((2, 8), seed))
        state = {"momentum": [m], "r": [torch.zeros(2)], "c": [torch.zeros(8)]}
        batch = Batch([x], [g], state, [torch.tensor(0)], [x])
        matrix = Matrix(0, 0, 0, 2, 2, 8, stride, 2, 8, 0, 0, 0, 2, 0, 2)
        space = Workspace([matrix], ("r", "c"), False, *map(torch.zeros, (10, 10, 1, 0)))
        passes = backends.load("triton").plan_matrices(batch, space, Scratch())
        rule = Factored(storage=Floats(torch.float16))
        passes.begin(batch, rule.coefficients(Numbers(0.1, 0.9, None, 0.0, 0.0, 0.0, False)))
        passes.measure()
        passes.advance()
        passes.step_scaled()
        return rows[0].clone()

    near, far = stepped(8), stepped(2**31 + 8)
    assert (near - noise((2, 8), 0)).abs().mean() > 0.05
    torch.testing.assert_close(far, near, rtol=0, atol=2e-3)  # the rounding noise differs


@pytest.fixture
def bare_python(tmp_path):
    """This Python's packages without ours, and without the peers."""
    packages = Path(torch.__file__).parents[1]
    absent = re.compile(r"stochapprox|\.pth$|pytorch_optimizer|pandas|sklearn|matplotlib|pytest")
    (tmp_path / "packages").mkdir()
    for each in packages.iterdir():
        if not absent.search(each.name):
            (tmp_path / "packages" / each.name).symlink_to(each)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare" / "bin" / "python", {"PYTHONPATH": str(tmp_path / "packages")}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_make_gpu_writes_its_report_with_nothing_installed(bare_python, tmp_path):
    python, environment = bare_python
    report = tmp_path / "report.md"
    command = ["make", "gpu", f"PYTHON={python}", f"ARGS=--toy --out {report}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    sections = report.read_text().split("\n## ")[1:]
    for section, names in zip(
        sections, [["whitened"], ["DropInBCOS", "Muon"], ["AdamW", "Muon"]], strict=True
    ):
        assert all(f"\n| {name} | " in section for name in ["AutoBCOS", *names])


def test_the_report_keeps_what_a_job_printed_before_it_failed_or_hung(tmp_path, monkeypatch):
    from benchmarks.gpu.__main__ import Report

    scripts = iter(["print('a row'); 1 / 0", "print('a row'); import time; time.sleep(60)"])
    run = subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda _, **x: run([sys.executable, "-uc", next(scripts)], **x)
    )
    report = Report(tmp_path / "report.md", seconds=2, is_toy=True)
    assert re.search("a row.*FAILED.*ZeroDivisionError", report.output_of("x", [], 30), re.S)
    assert re.search("a row.*ran out of time", report.output_of("x", [], 1), re.S)
    assert report.failures == 2
