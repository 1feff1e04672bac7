"""Formats that keep the momentum as codes. Every rule can step on a float32 copy of those."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM
from stochapprox.optim._distributed import shards
from stochapprox.optim._formats.floats import StateFormat
from stochapprox.optim._kernels.backends import Backend
from stochapprox.optim._kernels.batch import Batch, FloatMomenta
from stochapprox.optim._kernels.scratch import Scratch


class Codes(StateFormat):
    """A subclass codes each slice along the first axis alone, so that shards need no gathering.

    All zeros must stand for a momentum of zero.
    """

    # Of its state tensors. By these, and the first one's dtype, a checkpoint's format is known.
    TENSORS: ClassVar[tuple[str, ...]]
    CODE_DTYPE: ClassVar[torch.dtype]

    @property
    def squares_dtype(self) -> torch.dtype:
        return torch.bfloat16

    @abstractmethod
    def decode(self, stored: Sequence[Tensor], shape: torch.Size, backend: Backend) -> Tensor:
        """From contiguous `TENSORS`, a new and contiguous float32 tensor of that shape."""

    @abstractmethod
    def encode(
        self, values: Tensor, stored: Sequence[Tensor], step: Any, offset: int, backend: Backend
    ) -> None:
        """The inverse. The step count and a shard's offset may choose rounding noise."""

    def fits_kernels(self, stretches: Sequence[int]) -> bool:
        """Whether fused kernels can step on the codes, if they cut them into such lengths."""
        return False

    def plan_copies(self, batch: Batch, backend: Backend, scratch: Scratch) -> FloatMomenta:
        return _OneByOne(self, backend, list(map(shards.real_offset, batch.wholes)))

    def holds(self, state: Mapping[str, Any]) -> bool:
        has_all = all(name in state for name in self.TENSORS)
        return has_all and getattr(state[MOMENTUM], "dtype", None) == self.CODE_DTYPE

    def read(self, state: Mapping[str, Tensor], param: Tensor, backend: Backend) -> Tensor:
        """The momentum in float32, sharded as `param` is."""
        stored = [state[name] for name in self.TENSORS]
        if not all(map(shards.holds_whole_rows, (param, stored[0]))):
            whole = [shards.whole(tensor).contiguous() for tensor in stored]
            return shards.cut_like(self.decode(whole, param.shape, backend), param)
        own = [shards.local(tensor).contiguous() for tensor in stored]
        shape = torch.Size([len(own[0]), *param.shape[1:]]) if param.ndim > 1 else param.shape
        return shards.as_shard(self.decode(own, shape, backend), stored[0], param.shape)

    def write(
        self, values: Tensor, state: Mapping[str, Tensor], step: Any, offset: int, backend: Backend
    ) -> None:
        """`values` is float32, and sharded as the state is."""
        stored = [state[name] for name in self.TENSORS]
        by_shard = shards.holds_whole_rows(values)
        reach = shards.local if by_shard else shards.whole
        dense = [reach(tensor).contiguous() for tensor in stored]
        self.encode(reach(values).contiguous(), dense, step, offset if by_shard else 0, backend)
        for tensor, result in zip(stored, dense, strict=True):
            own = result if by_shard else shards.local(shards.cut_like(result, tensor))
            if own is not tensor:
                shards.local(tensor).copy_(own)


@dataclass
class _OneByOne(FloatMomenta):
    codes: Codes
    backend: Backend
    offsets: list[int]

    def read(self, batch: Batch) -> list[Tensor]:
        pairs = zip(self._stored(batch), batch.params, strict=True)
        return [self.codes.read(state, param, self.backend) for state, param in pairs]

    def write(self, batch: Batch, momenta: list[Tensor]) -> None:
        steps = [count - 1 for count in batch.steps] if self.backend.COUNTS_STEPS else batch.steps
        for place in zip(momenta, self._stored(batch), steps, self.offsets, strict=True):
            self.codes.write(*place, self.backend)

    def _stored(self, batch: Batch) -> list[dict[str, Tensor]]:
        names = self.codes.TENSORS
        rows = zip(*(batch.state[name] for name in names), strict=True)
        return [dict(zip(names, tensors, strict=True)) for tensors in rows]
