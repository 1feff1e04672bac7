"""Run one C function on several threads at once."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from stochapprox.optim import _private_apis

_IMPORTING_PROCESS = os.getpid()


def run(worker: Any, job: int, threads: int) -> None:
    """Call the Numba `cfunc` `worker` with the address `job` on each thread, and wait for all."""
    if threads == 1:
        worker.ctypes(job)
        return
    # PyTorch's own threads are still spinning after the backward pass. Threads of ours would
    # compete with them for cores, so borrow them. They do not survive a fork.
    forked = os.getpid() != _IMPORTING_PROCESS
    parallel = None if forked else _private_apis.openmp_parallel()
    if parallel is not None:
        parallel(worker.address, job, threads, 0)
        return
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid(), threads - 1).submit(worker.ctypes, job))
        worker.ctypes(job)
    finally:
        wait(helpers)  # the job's memory must outlive every thread, even on Ctrl-C


@cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child inherits the object but not its threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="stochapprox")
