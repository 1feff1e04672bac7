"""From a list of gradients to packed messages and back: blocks, their rotation, and idle slices."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from stochapprox.optim._distributed.codecs import Codec, hadamard

# Each message takes the next stretch of one table of signs. Its length is prime, so that a stretch
# comes round again only after that many messages.
_SIGN_TABLE_LENGTH = 65_537
_SIGN_TABLE_SEED = 0  # every process must know every other's rotation
# Elements that are packed at once. Packing takes several temporary copies of them.
PIECE = 1 << 23
_STEP_BYTES = torch.int32.itemsize


class Packer:
    """A codec, with or without a rotation. Blocks have the shape (senders, count, block).

    `turns` numbers each sender's message within the whole run, and so chooses its rotation. The
    noise of different senders is then independent, even where their gradients are alike.
    """

    def __init__(self, codec: Codec, rotate: bool) -> None:
        self.codec = codec
        self.rotates = rotate
        generator = torch.Generator().manual_seed(_SIGN_TABLE_SEED)
        bits = torch.randint(2, (_SIGN_TABLE_LENGTH,), generator=generator, device="cpu")
        self._table = (2 * bits - 1).float()

    def pack(self, blocks: Tensor, turns: Tensor) -> Tensor:
        return self.codec.encode(self._rotated(blocks, turns), self.rotates).message

    def pack_with_residual(self, blocks: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        """The message, and what error feedback keeps of its error."""
        rotated = self._rotated(blocks, turns)
        message, decoded, feedback = self.codec.encode(rotated, self.rotates)
        return message, self._unrotated((rotated - decoded).mul_(feedback), turns)

    def unpack(self, messages: Tensor, turns: Tensor) -> Tensor:
        return self._unrotated(self.codec.decode(messages), turns)

    def blocks_of(self, vectors: Sequence[Tensor]) -> Tensor:
        """Along their last axes, in float32. Each starts a new block, as their sizes may differ."""
        block = self.codec.block
        padded = [functional.pad(each.float(), (0, -each.shape[-1] % block)) for each in vectors]
        return torch.unflatten(torch.cat(padded, dim=-1), -1, (-1, block))

    def vectors_of(self, blocks: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        parts = blocks.split([self.block_count(length) for length in lengths])
        return [part.flatten()[:length] for part, length in zip(parts, lengths, strict=True)]

    def block_count(self, length: int) -> int:
        return math.ceil(length / self.codec.block)

    def _rotated(self, blocks: Tensor, turns: Tensor) -> Tensor:
        if not self.rotates:
            return blocks.flatten(0, 1)
        return hadamard((blocks * self._signs(turns)).flatten(0, 1))

    def _unrotated(self, rows: Tensor, turns: Tensor) -> Tensor:
        blocks = (hadamard(rows) if self.rotates else rows).view(len(turns), -1, self.codec.block)
        return blocks.mul_(self._signs(turns)) if self.rotates else blocks

    def _signs(self, turns: Tensor) -> Tensor:
        self._table, block = self._table.to(turns.device), self.codec.block
        places = turns[:, None, None] * block + torch.arange(block, device=turns.device)
        return self._table.take(places % _SIGN_TABLE_LENGTH)


def proposal(step: Tensor, gradients: Sequence[Tensor], are_zero: Sequence[Tensor] = ()) -> Tensor:
    """Bytes for the workers to agree on, by taking the largest of each.

    The step's come first, so that all rotate alike, whatever state each has loaded. Then each place
    along each axis says whether that slice is not all zeros. A rotation would spread noise over an
    embedding's unused rows, say, and an adaptive optimizer would make full steps of it.

    It would also revive pruned weights. So given which weights `are_zero`, the same byte says
    whether the slice has a gradient at one of those.
    """
    flags = [step.to(gradients[0].device, torch.int32).view(1).view(torch.uint8)]
    for gradient, is_zero in zip_longest(gradients, are_zero):
        is_used = torch.atleast_1d(gradient != 0)
        uses = is_used.to(torch.uint8)
        if is_zero is not None:
            uses += is_used & is_zero
        for axis in range(uses.ndim):
            flags.append(_largest_by_slice(uses, axis))
    return torch.cat(flags)


def _largest_by_slice(values: Tensor, axis: int) -> Tensor:
    if not values.numel():
        return values.new_zeros(values.shape[axis])
    others = [other for other in range(values.ndim) if other != axis]
    return values.amax(others) if others else values


def agreed(
    flags: Tensor, shapes: Sequence[torch.Size], are_zero: Sequence[Tensor] = ()
) -> tuple[Tensor, list[Tensor]]:
    """The step, and a mask of each shape: the entries where some worker may have a gradient."""
    sizes = [size for shape in shapes for size in shape or (1,)]
    by_axis = iter(flags[_STEP_BYTES:].split(sizes))
    masks = []
    for shape, is_zero in zip_longest(shapes, are_zero):
        least = next(by_axis)
        for _ in shape[1:]:
            least = least[..., None].minimum(next(by_axis))
        masks.append(least.view(shape) > (0 if is_zero is None else is_zero))
    return flags[:_STEP_BYTES].view(torch.int32).long(), masks
