"""Working memory that all of an optimizer's kernel calls share, as they run one after another."""

import torch
from torch import Tensor

# In bytes. More is given back between steps, when the activations need the room.
_MOST_KEPT = 1 << 22


class Scratch:
    """Its vectors have memory within a `with` block, and hold nothing from one to the next.

    That memory may move. Views stay valid, but addresses must be read anew at each step.
    """

    def __init__(self) -> None:
        self._memory: dict[tuple[str, torch.device], torch.UntypedStorage] = {}
        self._given_back: list[tuple[torch.UntypedStorage, int]] = []

    def vector(self, use: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """It shares memory with the other vectors for this `use`."""
        vector = torch.empty(0, dtype=dtype, device=device)
        memory = self._memory.setdefault((use, device), vector.untyped_storage())
        if memory.nbytes() < max(length, 1) * dtype.itemsize:
            memory.resize_(max(length, 1) * dtype.itemsize)
        return vector.set_(memory, 0, (length,), (1,))

    def __enter__(self) -> None:
        for memory, size in self._given_back:
            memory.resize_(size)
        self._given_back.clear()

    def __exit__(self, *_: object) -> None:
        for memory in self._memory.values():
            if (size := memory.nbytes()) > _MOST_KEPT:
                self._given_back.append((memory, size))
                memory.resize_(0)
