"""What the host does for any Triton launch: its table of addresses, its scalars, and the call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from stochapprox._modes import MOMENTUM
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.spec import MOMENTUM_SCALE, Coefficients
from stochapprox.optim._kernels.triton import common

# bfloat16 travels as bits, which gives Triton's interpreter and the GPU the same conversions.
_STORED_AS = {
    None: None,
    torch.int8: tl.int8,
    torch.bfloat16: tl.uint16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
}


def storage_type(dtype: torch.dtype | None) -> Any:
    """None stands for state that is not kept."""
    return _STORED_AS[dtype]


def as_stored(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor


def storage_types(batch: Batch) -> dict[str, Any]:
    return {
        "X_TYPE": storage_type(batch.params[0].dtype),
        "G_TYPE": storage_type(batch.grads[0].dtype),
        "M_TYPE": storage_type(batch.dtype_of(MOMENTUM)),
    }


def uploaded(array: NDArray[Any], device: torch.device) -> Tensor:
    """Only a copy from pinned memory is asynchronous, and can be captured in a graph.

    PyTorch does not reuse that memory before the copy is done, or while the graph lives.
    """
    host = torch.from_numpy(array)
    if device.type == "cpu":  # the interpreter
        return host
    return host.pin_memory().to(device, non_blocking=True)


def tile_counts(lengths: ArrayLike, tile: Any) -> NDArray[np.int64]:
    counts: NDArray[np.int64] = -(-np.asarray(lengths, np.int64) // tile.value)
    return counts


def owners_of(tiles: NDArray[np.int64], device: torch.device) -> Tensor:
    """For each tile, the position of what it belongs to."""
    return uploaded(np.arange(len(tiles), dtype=np.int32).repeat(tiles), device)


class AddressTable:
    """On the device, an entry for each tensor. It is uploaded again only if an address changes."""

    def __init__(self, own_names: Sequence[str], constants: Sequence[ArrayLike] = ()) -> None:
        self._names = MOMENTUM, MOMENTUM_SCALE, *own_names
        self._constants = constants
        self._addresses: list[int] = []

    def of(self, batch: Batch) -> Tensor:
        addresses = [*map(Tensor.data_ptr, batch.steps), *batch.addresses()]
        if addresses != self._addresses:
            steps, *others = np.reshape(addresses, (-1, len(batch.params)))
            known = [steps, *(others[column] for column in batch.columns(self._names))]
            entries = np.zeros((common.ENTRY_LENGTH.value, len(steps)), np.int64)
            entries[: len(known)] = known
            for row, values in enumerate(self._constants, start=common.SIZE.value):
                entries[row] = values
            self._table = uploaded(entries.T.copy(), batch.params[0].device)
            self._addresses = addresses
        return self._table


class Launcher:
    """A program with its grid and constants, on one device.

    Triton looks at every argument of every launch to choose a binary, which takes longer than the
    launch. Here the first launch's binary is kept. So later arguments must have the same types,
    and the program must not specialise on any integer, or on an address that may be unaligned.
    """

    def __init__(
        self, program: Any, count: int, device: torch.device, warps: int = 4, **constants: Any
    ) -> None:
        self._grid = count, 1, 1
        self._program = program
        self._warps = warps
        self._constants = [constants[name] for name in program.arg_names if name in constants]
        self._on_device = torch.cuda.device(device.index if device.type == "cuda" else -1)
        self._binary: Any = None

    def __call__(self, *arguments: Any) -> None:
        """The constants must be the program's last parameters."""
        if not self._grid[0]:
            return
        with self._on_device:
            if self._binary:
                self._binary(*arguments, *self._constants)
                return
            launch = self._program[self._grid]
            if compiled := launch(*arguments, *self._constants, num_warps=self._warps):
                self._binary = compiled[self._grid]  # the interpreter has none


class Scalars(NamedTuple):
    """In the order in which the programs take them."""

    given: int  # which of the next four hold a value: their bits in `common`, in this order
    device_lr: Tensor
    device_decay: Tensor
    grad_scale: Tensor
    found_inf: Tensor
    lr: float
    sign: float
    decoupled_decay: float
    coupled_decay: float
    beta: float
    one_minus_beta: float
    moment_old: float
    moment_new: float
    log_beta: float
    log_beta2: float
    eps: float


def scalars(k: Coefficients, unused: Tensor) -> Scalars:
    """`unused` is a float32 on the device."""
    given, on_device, on_host = (
        0,
        [unused] * 4,
        [k.lr, k.decoupled_decay, k.grad_scale, k.found_inf],
    )
    for position, value in enumerate(on_host):
        if value is not None and type(value) is not float:
            given |= 1 << position
            on_device[position], on_host[position] = as_float32(value, unused.device), 0.0
    lr, decay, _, _ = on_host
    weights = k.beta, k.one_minus_beta, k.moment_old, k.moment_new
    logarithms = _log(k.beta), _log(k.beta2)
    return Scalars._make(
        (given, *on_device, lr, k.sign, decay, k.coupled_decay, *weights, *logarithms, k.eps)
    )


def as_float32(number: Any, device: torch.device) -> Tensor:
    converted: Tensor = number.to(device, torch.float32, non_blocking=True)
    return converted


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf
