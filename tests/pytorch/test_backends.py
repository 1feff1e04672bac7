"""Choosing a back end, and the CPU kernel's threads and memory."""

import os
import platform
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import Reference
from support import assert_follows, assert_identical, each_mode, feed, noise, parameter, snapshot
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from stochapprox import _modes
from stochapprox.optim import BCOS, _private_apis
from stochapprox.optim._kernels import portable, threads
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._rules.rule import Numbers, coefficients_in


@pytest.mark.slow
def test_auto_chooses_for_each_parameter():
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float32]
    params = [parameter((5,), seed, dtype) for seed, dtype in enumerate(dtypes)]
    optimizer = BCOS([*params, nn.Parameter(torch.empty(5, device="meta"))], lr=0.1)
    references = {index: Reference(params[index].detach(), lr=0.1) for index in (0, 2, 3)}
    assert optimizer.backends_used == ()
    for step in range(4):
        feed(optimizer, [step])
        assert optimizer.backends_used == ("cpu", "portable")
        for index, reference in references.items():
            reference.step(params[index].grad)
            assert_follows(params[index], reference)


def test_backend_can_change_between_steps():
    optimizer = BCOS([parameter((5,))])
    feed(optimizer, range(3))
    optimizer.param_groups[0]["backend"] = "portable"
    optimizer.step()
    assert optimizer.backends_used == ("portable",)


@each_mode
@pytest.mark.parametrize("block", ["coordinate", "row"])
def test_another_device_is_stepped_without_reading_a_value(mode, block):
    """Tensors on the meta device have no values, so any read by the host would raise."""
    param = nn.Parameter(torch.empty(4, 3, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = BCOS([param], mode=mode, block=block)
    for _ in range(2):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = torch.empty(1, device="meta")
    optimizer.step()
    assert optimizer.backends_used == ("portable",)
    assert optimizer.state[param]["step"] == 3


@each_mode
@pytest.mark.parametrize("lr", [0.0, 0.05])
def test_portable_kernel_takes_the_rate_as_a_tensor(mode, lr):
    """As it does on an accelerator."""
    x, g, m, v = noise((4, 9), 0)
    v = v.square()
    reference = Reference(x, lr=lr, mode=mode)
    reference.t = 1
    reference.m, reference.v = m.clone().numpy(), v.clone().numpy()
    rate = torch.tensor(lr, dtype=torch.float64)
    mode = _modes.MODES[mode]
    state = {"momentum": [m], "second_moment": [v]}
    batch = Batch([x], [g], {name: state[name] for name in mode.state}, [1], [x])
    k = coefficients_in(mode, Numbers(rate, 0.9, None, 1e-6, 0.1, 0.0, False))
    portable.plan_coordinates(batch, mode, [], [0])(batch, k)
    reference.step(g)
    assert_follows(x, reference)


def test_tensor_subclass_goes_through_its_own_operations():
    param = nn.Parameter(TwoTensor(noise((5,), 0), noise((5,), 1)))
    optimizer, reference = BCOS([param]), Reference(noise((5,), 1))
    for step in range(4):
        param.grad = TwoTensor(noise((5,), 10 + step), noise((5,), 20 + step))
        optimizer.step()
        reference.step(param.grad.b)
    assert_follows(param.b, reference)
    assert optimizer.backends_used == ("portable",)


def large_run(**settings):
    shapes = [(300, 500), (7,), (90_000,), *[(256,)] * 20]
    optimizer = BCOS([parameter(shape, dtype=torch.float32) for shape in shapes], **settings)
    feed(optimizer, range(3))
    return snapshot(optimizer)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("settings", [{}, {"mode": "m", "block": "row"}, {"signal_fraction": True}])
def test_result_does_not_depend_on_the_threads(openmp, settings, set_threads, monkeypatch):
    if not openmp:
        monkeypatch.setattr(_private_apis, "openmp_parallel", lambda: None)
    asked, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *args: (asked.append(args[-1]), run(*args)))
    set_threads(1)
    expected = large_run(**settings)
    for count in (2, 5):
        set_threads(count)
        assert_identical(large_run(**settings), expected)
        assert max(asked) == torch.get_num_threads() == count


def test_optimizers_in_several_threads():
    expected = large_run()
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: large_run(), range(3)):
            assert_identical(result, expected)


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("block", ["coordinate", "row"])
def test_cpu_step_makes_no_temporaries(mode, block):
    param = parameter((400, 40, 8, 8), dtype=torch.float32)
    param.data = param.data.to(memory_format=torch.channels_last)
    param.grad = torch.ones_like(param)
    optimizer = BCOS([param], mode=mode, block=block, maximize=True, decoupled_weight_decay=False)
    for _ in range(2):  # the first makes the state, and the second the kernel's own memory
        optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        for _ in range(2):
            optimizer.step()
        python_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert max(event.cpu_memory_usage for event in profile.events()) == 0
    assert python_peak < param.nbytes / 50


STEP = """
import torch
from stochapprox.optim import BCOS
torch.set_num_threads(2)
x = torch.nn.Parameter(torch.zeros(200_000))
x.grad = torch.ones_like(x)
optimizer = BCOS([x], lr=0.5, weight_decay=0, eps=0)
optimizer.step()
"""


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.slow
def test_compiled_code_is_cached_for_each_variant(tmp_path):
    code = """
from stochapprox.optim._kernels import threads
hits, run = [], threads.run
threads.run = lambda worker, *job: (hits.append(worker.cache_hits), run(worker, *job))
"""
    code += STEP + "BCOS([x], lr=0.5, weight_decay=0, eps=0, maximize=True).step()\n"
    code += "print(hits, x.max().item())"
    outputs = [run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert outputs == ["[0, 0] 0.0", "[1, 1] 0.0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "dtype"),
    [
        ({"NUMBA_DISABLE_JIT": "1"}, "float32"),
        pytest.param(
            {"NUMBA_CPU_NAME": "generic"},
            "float16",
            marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="others have float16"),
        ),
    ],
    ids=str,
)
def test_what_numba_cannot_compile_takes_the_portable_back_end(environment, dtype, tmp_path):
    code = f"""
import torch
from stochapprox.optim import BCOS
x = torch.zeros(4, 64, dtype=torch.{dtype}, requires_grad=True)
x.grad = torch.ones_like(x)
optimizer = BCOS([x], lr=0.5, eps=0, state_dtype="int8")
optimizer.step()
print(*optimizer.backends_used, x.max().item())
"""
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path), **environment) == "portable -0.5"


@pytest.mark.slow
def test_the_kernels_compile_for_aarch64(tmp_path):
    """Numba compiles only for its host, so LLVM takes its output on to the other processor."""
    code = """
import re, torch
from llvmlite import binding as llvm
from numba.core.codegen import CPUCodeLibrary
from stochapprox.optim import BCOS
from stochapprox.optim._kernels import threads
from stochapprox.optim._kernels.cpu import compiler
compiler.is_x86 = lambda _: False
workers = {}
threads.run = lambda worker, *_: workers.setdefault(worker)
modules, generate_code = {}, CPUCodeLibrary._finalize_final_module

def keep_portable_copy(library):  # the host's code generator rewrites a module in place
    library._finalized = True
    modules[library] = str(library._get_module_for_linking())
    library._finalized = False
    generate_code(library)

CPUCodeLibrary._finalize_final_module = keep_portable_copy
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
triple = "aarch64-unknown-linux-gnu"
machine = llvm.Target.from_triple(triple).create_target_machine()
for dtype, settings in (
    (torch.float16, {"signal_fraction": True}),
    (torch.bfloat16, {"mode": "adam", "state_dtype": "int8"}),
    (torch.float32, {"direction": "whitened"}),
):
    x = torch.zeros(4, 64, dtype=dtype, requires_grad=True)
    x.grad = torch.ones_like(x)
    BCOS([x], **settings).step()
for worker in workers:
    module = llvm.parse_assembly(modules[worker._library])
    module.triple, module.data_layout = triple, str(machine.target_data)
    assembly = machine.emit_assembly(module)
    print(bool(re.search(r"f(mul|add)\\s+v\\d+\\.4s", assembly)), "hfsf2" in assembly)
"""
    # All but the one that adds up a tensor's signal are on vectors.
    assert (
        sorted(run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).splitlines())
        == ["False False"] + ["True False"] * 12
    )


def test_the_callers_threads_still_have_subnormals():
    large_run()
    assert (torch.full((1 << 17,), 1e-40) * 2).all()


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_every_group_unless_pressed_twice(presses, monkeypatch):
    optimizer = BCOS([{"params": [parameter((3,), seed)]} for seed in range(3)])
    feed(optimizer, [0])
    run, left = threads.run, [signal.SIGINT] * presses

    def interrupted(*arguments):
        run(*arguments)
        while left:
            signal.raise_signal(left.pop())

    monkeypatch.setattr(threads, "run", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            feed(optimizer, [1])
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert [state["step"] for state in optimizer.state.values()] == [2 if presses == 1 else 1] * 3


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_can_step():
    code = """
import os, signal
if os.fork() == 0:
    signal.alarm(60)
    optimizer.step()
    print(x.detach().numpy().max(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(STEP + code) == "-1.0"


def test_importing_the_package_loads_nothing_heavy():
    code = """
import sys, stochapprox, stochapprox._cli
print([name for name in ("torch", "numba", "matplotlib") if name in sys.modules])
"""
    assert run_python(code) == "[]"


def test_missing_torch_names_the_install_command():
    code = """
import sys
sys.modules["torch"] = None
sys.stderr = sys.stdout
from stochapprox._cli import main
assert main(["train"]) == 1
try:
    import stochapprox.optim
except ModuleNotFoundError as error:
    print(error)
"""
    lines = run_python(code).splitlines()
    assert len(lines) == 2
    assert all("pip install torch" in line for line in lines)
