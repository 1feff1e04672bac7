"""The tensors that one call of a kernel moves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from stochapprox.optim._kernels.spec import Coefficients

Item = TypeVar("Item")


@dataclass(slots=True)
class Batch:
    """Parameters of one device. Each list has one dtype, and an entry for each parameter.

    A batch lasts for one step. No plan keeps one, so users can replace or free any tensor.
    """

    params: list[Tensor]
    grads: list[Tensor]
    state: dict[str, list[Tensor]]
    # Steps taken so far: ints, or for Triton tensors, which it advances itself.
    steps: list[Any]
    # What `params` are shards, copies or real views of, or else `params` themselves.
    wholes: list[Tensor]
    directions: list[Tensor] = field(default_factory=list)  # of a transformed rule
    known_addresses: list[int] | None = field(default=None, init=False)  # copies do not keep these

    @property
    def written(self) -> list[Tensor]:
        return list(chain(self.params, *self.state.values()))

    @property
    def tensors(self) -> list[Tensor]:
        """Every x, then every g, and then each state's."""
        return [*self.params, *self.grads, *chain(*self.state.values())]

    def addresses(self) -> list[int]:
        """Of `tensors`."""
        return self.known_addresses or [*map(Tensor.data_ptr, self.tensors)]

    def columns(self, names: Sequence[str]) -> list[int]:
        """Where x, g and these states are in `tensors`, in whole lists. One not kept is at x's."""
        held = list(self.state)
        return [0, 1, *(2 + held.index(name) if name in held else 0 for name in names)]

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self.state[name][0].dtype if name in self.state else None

    def take(self, indices: Sequence[int]) -> "Batch":
        def pick(items: list[Item]) -> list[Item]:
            return [items[index] for index in indices] if items else []

        state = {name: pick(tensors) for name, tensors in self.state.items()}
        others = map(pick, (self.steps, self.wholes, self.directions))
        return Batch(pick(self.params), pick(self.grads), state, *others)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        def apply(tensors: list[Tensor]) -> list[Tensor]:
            return list(map(function, tensors))

        params, grads, directions = apply(self.params), apply(self.grads), apply(self.directions)
        state = {name: apply(tensors) for name, tensors in self.state.items()}
        return Batch(params, grads, state, self.steps, self.wholes, directions)


# It updates a batch in place. It was planned on a batch of the same dtypes, shapes and strides.
Step = Callable[[Batch, Coefficients], None]


class FloatMomenta(ABC):
    """Float32 copies of a batch's coded momenta, for the length of one step."""

    @abstractmethod
    def read(self, batch: Batch) -> list[Tensor]: ...

    @abstractmethod
    def write(self, batch: Batch, momenta: list[Tensor]) -> None:
        """Code what `read` returned, after the rule has stepped on it."""


def has_plain_memory(tensor: Tensor) -> bool:
    """Autograd's all-zero gradients have no memory, and negated views hold the other sign."""
    if tensor.layout != torch.strided:
        return False
    return not tensor.numel() or (tensor.data_ptr() != 0 and not tensor.is_neg())


def real_view(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the one with the longest stride."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def chunks(sizes: Sequence[int], budget: int, processes: int = 1) -> list[range]:
    """Runs of positions that give each process about `budget`, or one larger size."""
    runs = []
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > processes * max(budget, size):
            runs.append(range(start, index))
            start = index
            total = 0
        total += size
    return [*runs, range(start, len(sizes))]
