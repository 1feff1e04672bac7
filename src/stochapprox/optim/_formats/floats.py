"""What every state format says of itself, and the plainest: floating-point numbers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM


class Extent(Enum):
    """What each number of a state tensor belongs to. Its layout and its sharding follow."""

    ELEMENT = auto()
    ROW = auto()  # a slice along the first axis, which stays with the process that holds it
    TENSOR = auto()  # every process holds all of it
    COLUMN = auto()  # so too, and its axes lie in memory in the parameter's order


class StateForm(NamedTuple):
    """Creating, checking, converting, sharding and saving a state tensor all follow from this."""

    extent: Extent
    shape: tuple[int, ...]
    dtype: torch.dtype


class StateFormat(ABC):
    """Of the momentum, and of a v that has a number for each element. Other state is small."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What users type, and checkpoints store."""

    @property
    @abstractmethod
    def squares_dtype(self) -> torch.dtype: ...

    @abstractmethod
    def momentum_forms(self, param: Tensor) -> dict[str, StateForm]:
        """By their names in a checkpoint, the tensors that hold m."""

    def applies_to(self, shape: torch.Size) -> bool:
        """If not, the state has the parameter's own dtype."""
        return True


@dataclass(frozen=True)
class Floats(StateFormat):
    """The kernels read these as they are, and round 16-bit ones stochastically."""

    dtype: torch.dtype

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def squares_dtype(self) -> torch.dtype:
        if self.dtype.to_real() == torch.float16:  # in which the square of 1e-4 is zero
            return torch.promote_types(self.dtype, torch.float32)
        return self.dtype

    def momentum_forms(self, param: Tensor) -> dict[str, StateForm]:
        return {MOMENTUM: StateForm(Extent.ELEMENT, param.shape, self.dtype)}
