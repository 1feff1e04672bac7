"""What a back end offers, which one can step a parameter, and loading it."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from stochapprox._modes import Mode
from stochapprox.optim._kernels import threads  # noqa: F401 (it must see any later fork)
from stochapprox.optim._kernels.batch import Batch, FloatMomenta, Step
from stochapprox.optim._kernels.matrices import MatrixPasses, Workspace
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Iteration

NAMES = ("auto", "cpu", "triton", "portable")


class Backend(Protocol):
    """The package of that name. The fused ones take real tensors that are dense in one order."""

    COUNTS_STEPS: bool  # whether it advances the step counts, which are then tensors on the device
    FUSED: bool  # whether it works through addresses, and can step on 8-bit codes as they are
    # Where each call costs the host more than its work, these do for a whole batch what `decode`,
    # `encode` and `plan_orthogonalisation` do for one tensor. The second overwrites its stacks.
    plan_decoding: Callable[[Batch, list[int], Scratch], FloatMomenta] | None
    plan_stacks: Callable[[list[Tensor], Iteration, Scratch], Callable[[], None]] | None

    def plan_coordinates(
        self, batch: Batch, mode: Mode, block_lengths: list[int], offsets: list[int]
    ) -> Step:
        """A mode's step, with the signal fraction if the batch has its state.

        Lengths count real numbers, and there are none if the step is coordinate-wise. An offset is
        where a shard begins in its whole parameter.
        """

    def plan_matrices(self, batch: Batch, space: Workspace, scratch: Scratch) -> MatrixPasses: ...

    def plan_orthogonalisation(
        self, iteration: Iteration, scratch: Scratch
    ) -> Callable[[Tensor], Tensor]:
        """Of contiguous stacks (count, rows, columns), in their dtype. It may overwrite them."""

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """From contiguous 8-bit codes, a new float32 tensor."""

    def encode(
        self, values: Tensor, codes: Tensor, scales: Tensor, step: int | Tensor, offset: int
    ) -> None:
        """The inverse. The step count and a shard's offset choose the rounding noise."""


@cache
def load(name: str) -> Backend:
    """Import a back end on first use, so that nobody waits for a compiler that they never run."""
    return cast(Backend, import_module(f"{__package__}.{name}"))


def fused_backend(param: Tensor) -> str:
    """The fused kernel that `backend="auto"` tries first."""
    return "triton" if param.is_cuda else "cpu"


def obstacle(backend: str, param: Tensor) -> str | None:
    """Why `backend` cannot step `param`, or None if it can."""
    if backend == "portable":
        return None
    if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(param).__name__} does not expose plain memory"
    if backend == "cpu":
        return _cpu_obstacle(param.dtype.to_real()) if param.is_cpu else f"it is on {param.device}"
    if param.dtype.to_real() == torch.float64:
        return f"its dtype is {param.dtype}"
    return _triton_obstacle(param.device)


@cache
def _cpu_obstacle(dtype: torch.dtype) -> str | None:
    import numba

    from stochapprox.optim._kernels.cpu.compiler import converts_float16

    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if dtype == torch.float16 and not converts_float16():
        return "this processor has no instructions for float16"
    return None


@cache
def _triton_obstacle(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if device.type != ("cpu" if triton.knobs.runtime.interpret else "cuda"):
        return f"it is on {device}"
    return None


def capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded in a CUDA graph, rather than run."""
    is_in_use = torch.cuda.is_initialized() and device.type == "cuda"
    return is_in_use and torch.cuda.is_current_stream_capturing()
