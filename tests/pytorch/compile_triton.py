"""Compile and launch the Triton programs for a compute capability, on a GPU that does nothing.

It runs in a process of its own, because the interpreter must be off.
"""

import json
import re
import sys

import torch
import triton

from benchmarks.idle_gpu import idle_gpu
from stochapprox.optim import BCOS, AutoBCOS
from stochapprox.optim._plan import trial
from stochapprox.optim._rules import orthogonalise

CASES = {
    75: [
        (torch.float16, {"mode": "g"}),
        (torch.float32, {"mode": "ratio", "state_dtype": torch.bfloat16}),
        (torch.float32, {"direction": "whitened"}),
    ],
    90: [
        (torch.float32, {}),
        (torch.bfloat16, {"signal_fraction": True, "state_dtype": "int8"}),
        (torch.bfloat16, {"mode": "adam", "state_dtype": "int8"}),
        (torch.bfloat16, None),
    ],
}
SHAPES = [(128, 256), (64, 64), (5, 100), (1, 1), (5000,)]


def stepped_twice(dtype, settings):
    """The second step goes straight to the binaries, with its rate at an unaligned address."""
    params = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in SHAPES]
    for param in params:
        param.grad = torch.ones_like(param)
    if settings is None:
        groups = [{"params": params[1:], "direction": "whitened"}]
        groups.append({"params": params[:1], "direction": None, "factored": True})
        optimizer = AutoBCOS(groups, backend="triton")
    else:
        optimizer = BCOS(params, backend="triton", **settings)
    optimizer.step()
    _, lr, grad_scale, found_inf = torch.tensor([0.0, 0.1, 2.0, 0.0])
    for ready in optimizer._planner.prepare(optimizer.param_groups, optimizer.state).launches:
        with optimizer._planner.scratch:
            k = ready.k._replace(lr=lr, grad_scale=grad_scale, found_inf=found_inf)
            ready._replace(k=k).run()


def main(capability):
    summaries, in_trial = {}, []
    run, verdict = triton.JITFunction.run, trial._verdict

    def noted(*arguments, **keywords):
        program = run(*arguments, **keywords)
        summary = {
            "name": program.name,
            "target": re.search(r"\.target (\w+)", program.asm["ptx"])[1],
            "cubin_bytes": len(program.asm["cubin"]),
            "wide_loads": len(re.findall(r"ld\.global\.v4\.b32", program.asm["ptx"])),
            "first_ran_in_a_trial": bool(in_trial),
        }
        summaries.setdefault(program.hash, summary)
        return program

    def marked(*arguments):
        in_trial.append(True)
        reason = verdict(*arguments)
        in_trial.pop()
        assert reason is None, reason

    triton.JITFunction.run, trial._verdict = noted, marked
    dtype = torch.bfloat16 if capability >= 80 else torch.float32
    orthogonalise.product_dtype = lambda *_: dtype
    with idle_gpu(capability):
        for case in CASES[capability]:
            stepped_twice(*case)
    print(json.dumps(list(summaries.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
