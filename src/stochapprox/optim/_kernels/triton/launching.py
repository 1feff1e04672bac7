"""What the host does for any Triton launch: the table of addresses, and a step's scalars."""

import math
from collections.abc import Sequence
from typing import Any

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


def scalars(k: Coefficients, unused: Tensor) -> dict[str, Any]:
    """By the programs' names for them. `unused` is a float32 on the device."""
    named: dict[str, Any] = {
        "given": 0,
        "lr": 0.0 if isinstance(k.lr, Tensor) else k.lr,
        "sign": k.sign,
        "decoupled_decay": 0.0 if isinstance(k.decoupled_decay, Tensor) else k.decoupled_decay,
        "coupled_decay": k.coupled_decay,
        "beta": k.beta,
        "one_minus_beta": k.one_minus_beta,
        "moment_old": k.moment_old,
        "moment_new": k.moment_new,
        "log_beta": _log(k.beta),
        "log_beta2": _log(k.beta2),
        "eps": k.eps,
    }
    for name, value, bit in (
        ("device_lr", k.lr, common.LR_GIVEN),
        ("device_decay", k.decoupled_decay, common.DECAY_GIVEN),
        ("grad_scale", k.grad_scale, common.GRAD_SCALE_GIVEN),
        ("found_inf", k.found_inf, common.FOUND_INF_GIVEN),
    ):
        named[name] = unused
        if isinstance(value, Tensor):
            named[name] = value.to(unused.device, torch.float32, non_blocking=True)
            named["given"] |= bit.value
    return named


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf
