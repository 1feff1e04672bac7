"""Read a fixed few of each parameter's coordinates. Every process gets the same, however it is cut.

Checkpoints hold state for these coordinates, so `size` and `positions` are part of their format.
"""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels.batch import real_view

_GOLDEN_RATIO = 0x9E3779B9  # its fractional part, in 32 bits


def population(param: Tensor) -> int:
    """How many real numbers it has."""
    return param.numel() * (2 if param.is_complex() else 1)


def size(param: Tensor) -> int:
    """A small tensor, such as a bias, has larger gradients, and so gets a larger share."""
    count = population(param)
    return min(round(count ** (2 / 3)) // 3 + 4, count)


def positions(param: Tensor) -> NDArray[np.int64]:
    """One in each of equal stretches, in row-major order. Even steps could stay in one column."""
    count = size(param)
    ends = np.arange(count + 1) * population(param) // max(count, 1)
    fractions = np.arange(count) * _GOLDEN_RATIO % (1 << 32)
    return ends[:-1] + (fractions * np.diff(ends) >> 32)


class Sampler:
    """For one parameter, and for tensors that are cut as it is."""

    def __init__(self, param: Tensor) -> None:
        self.form = _form(param)
        self.size = size(param)
        self.stands_for = population(param) / max(self.size, 1)  # coordinates, of each sampled one
        self._is_plain = not (shards.is_sharded(param) or param.is_complex())
        self.is_partial = shards.is_sharded(param) and shards.is_cut_by_rows(param)
        own = positions(param)
        self._padding = 0, 0
        if self.is_partial:
            own -= shards.real_offset(param)
            first, end = np.searchsorted(own, [0, population(shards.local(param))]).tolist()
            own, self._padding = own[first:end], (first, self.size - end)
        self._positions = torch.from_numpy(own).to(param.device)

    def fits(self, param: Tensor) -> bool:
        return self.form == _form(param)

    def read(self, tensor: Tensor) -> Tensor:
        """A partial sample has zeros for the other processes' coordinates: see `completed`."""
        if self._is_plain:
            return tensor.take(self._positions)
        memory = shards.local(tensor) if self.is_partial else shards.whole(tensor)
        return torch.nn.functional.pad(real_view(memory).take(self._positions), self._padding)


def completed(samples: list[Tensor], partial: dict[int, Tensor]) -> list[Tensor]:
    """`partial` gives the parameter of each sample that is. Every process must call this."""
    samples = list(samples)
    alike = defaultdict(list)
    for index, param in partial.items():
        alike[shards.layout(param), param.device].append(index)
    for indices in alike.values():
        joined = torch.cat([samples[index] for index in indices]).float()
        shards.add_up(joined, partial[indices[0]])
        parts = joined.split([len(samples[index]) for index in indices])
        for index, part in zip(indices, parts, strict=True):
            samples[index] = part
    return samples


def _form(param: Tensor) -> tuple[object, ...]:
    return param.shape, param.device, shards.layout(param)
