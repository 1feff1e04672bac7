"""A GPU that does nothing, so that the host's work can be counted and timed without one.

Triton's own compiler and launcher run, against a stand-in for NVIDIA's driver. Tensors stay on the
CPU, and no kernel touches them. It needs a C compiler, as Triton does on a GPU.
"""

import ctypes
import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stochapprox.optim._kernels import backends
from stochapprox.optim._plan import trial

_DRIVER = """
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 1 << 16; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuModuleLoadData(void **module) { *module = (void *)1; return 0; }
int cuModuleGetFunction(void **function) { *function = (void *)1; return 0; }
"""
_SUCCEEDING = (
    "CtxGetDevice CtxGetLimit CtxSetCurrent CtxSetLimit DeviceGet DevicePrimaryCtxRetain "
    "DriverGetVersion FuncSetAttribute FuncSetCacheConfig GetErrorString LaunchKernelEx "
    "ModuleUnload PointerGetAttribute"
)


@contextmanager
def idle_gpu(capability: int = 90) -> Iterator[None]:
    """Once in a process, with Triton's interpreter off. Ask for `backend="triton"` within it."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        source = _DRIVER + "".join(f"int cu{x}() {{ return 0; }}\n" for x in _SUCCEEDING.split())
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-o", library, "-"]
        subprocess.run(["cc", *flags], input=source, text=True, check=True)
        Path(folder, "libcuda.so").symlink_to(library)  # the name that Triton 3.4 links to
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        os.environ["TRITON_LIBCUDA_PATH"] = folder

        import triton
        from triton.backends.nvidia.driver import CudaDriver

        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda _: 0
        driver.get_device_capability = lambda _: divmod(capability, 10)
        triton.runtime.driver.set_active(driver)
        with (
            mock.patch.object(backends, "_triton_obstacle", return_value=None),
            mock.patch.object(
                trial, "_differ", return_value=False
            ),  # it still compiles and launches
        ):
            yield


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        if operation.namespace == "aten":  # and not the profiler's marks
            self.counts["operations"] += 1
        if operation in (torch.ops.aten.bmm.out, torch.ops.aten.baddbmm.out):
            return keywords["out"]  # at full size, a CPU would take minutes
        return operation(*arguments, **keywords or {})


@contextmanager
def counted() -> Iterator[Counter[str]]:
    """Triton's launches, PyTorch's operations, and uploads. Launches and products are left out."""
    from stochapprox.optim._kernels.triton import launching

    counts: Counter[str] = Counter()
    upload = launching.uploaded

    def launch(launcher, *_):
        counts["launches"] += 1

    def counted_upload(array, device):
        counts["uploads"] += 1
        return upload(array, device)

    with (
        mock.patch.object(launching.Launcher, "__call__", launch),
        mock.patch.object(launching, "uploaded", counted_upload),
        _Operations(counts),
    ):
        yield counts
