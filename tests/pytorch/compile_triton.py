"""Compile the Triton programs for a compute capability, with the arguments that real steps pass.

It needs no GPU, and runs in a process of its own because the interpreter must be off.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from stochapprox.optim import BCOS
from stochapprox.optim._kernels import backends
from stochapprox.optim._plan import trial
from stochapprox.optim._rules import orthogonalise

CASES = [
    (torch.float32, {}, False),
    (torch.bfloat16, {"signal_fraction": True}, False),
    (torch.float16, {"mode": "m"}, True),
    (torch.float32, {"mode": "ratio", "state_dtype": torch.bfloat16}, True),
    (torch.bfloat16, {"mode": "g"}, False),
    (torch.float32, {"mode": "adam"}, True),
]


def main(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    backends._triton_obstacle = lambda _: None
    trial.failure = lambda *_, **__: None  # nothing runs here
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **keywords: compiled.append(
        run(*args, **keywords | {"warmup": True})
    )
    for dtype, settings, scaled in CASES:
        param = torch.nn.Parameter(torch.ones(5000, dtype=dtype))
        param.grad = torch.ones_like(param)
        optimizer = BCOS([param], backend="triton", **settings)
        if scaled:  # as on a GPU, under GradScaler and with the rate in a tensor
            (ready,) = optimizer._planner.prepare(optimizer.param_groups, {}).launches
            lr, grad_scale, found_inf = torch.tensor([0.1, 2.0, 0.0])
            k = ready.k._replace(lr=lr, grad_scale=grad_scale.clone(), found_inf=found_inf.clone())
            ready._replace(k=k).run()
        else:
            optimizer.step()
    matrices = [torch.nn.Parameter(torch.ones(128, 256, dtype=torch.bfloat16)) for _ in range(2)]
    for param in matrices:
        param.grad = torch.ones_like(param)
    groups = [{"params": matrices[:1], "direction": "whitened"}]
    groups.append({"params": matrices[1:], "factored": True})
    BCOS(matrices, mode="adam", backend="triton").step()
    for settings in ({"mode": "c"}, {"mode": "adam"}):
        BCOS(matrices, state_dtype="int8", backend="triton", **settings).step()
    BCOS(matrices, state_dtype="int8", backend="triton", direction="whitened").step()
    ragged = torch.nn.Parameter(torch.ones(5, 100))
    ragged.grad = torch.ones_like(ragged)
    BCOS([ragged], state_dtype="int8", backend="triton").step()
    orthogonalise.multiplies_bfloat16 = lambda _: True
    BCOS(groups, backend="triton").step()
    summaries = [
        {
            "name": program.name,
            "target": re.search(r"\.target (\w+)", program.asm["ptx"])[1],
            "cubin_bytes": len(program.asm["cubin"]),
            "wide_loads": len(re.findall(r"ld\.global\.v4\.b32", program.asm["ptx"])),
        }
        for program in compiled
    ]
    print(json.dumps(summaries))


if __name__ == "__main__":
    main(int(sys.argv[1]))
