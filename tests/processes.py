"""Run a function in several real processes that talk over gloo on loopback."""

import gc
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# The server imports these once, for every process that it forks.
_SLOW_TO_IMPORT = [
    "hypothesis",
    "numba",
    "pytest",
    "scipy.linalg",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
]


def in_processes(count, function, *arguments):
    """What `function(*arguments)` returned in each rank."""
    mp.get_context("forkserver").set_forkserver_preload(_SLOW_TO_IMPORT)
    with tempfile.TemporaryDirectory() as folder:
        work = (count, Path(folder), function, arguments)
        mp.start_processes(_member, work, count, start_method="forkserver")
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(count)]


def _member(rank, count, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    gc.freeze()  # or each collection would copy the server's pages
    torch.set_num_threads(1)
    address = f"file://{folder / 'meeting'}"
    dist.init_process_group("gloo", address, timedelta(seconds=120), count, rank)
    torch.save(function(*arguments), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
