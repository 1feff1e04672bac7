"""Gradients as packed bytes. Each block of numbers has its own bfloat16 scale, and its own row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_SCALE_BYTES = 2  # a bfloat16, which has float32's range
_BYTE_BITS = 8

_DENSE_BLOCK = 64  # short enough to follow local magnitudes, at a quarter of a bit for the scale
_SHORT_SPARSE_BLOCK = 256  # the longest whose positions fit one byte
_LONG_SPARSE_BLOCK = 4096  # its positions take two
_MIN_SHORT_FRACTION = 1 / 64  # four entries of a short block. Below it, counts are too coarse
MIN_FRACTION = 1 / _LONG_SPARSE_BLOCK  # one entry of each block


class EncodedBlocks(NamedTuple):
    message: Tensor  # bytes, with a row for each block: its scale, then its payload
    decoded: Tensor  # what every receiver will read from the message
    feedback: Tensor  # the fraction of each block's error that error feedback should keep


class Codec(ABC):
    """A block x is sent as a scale s and a payload, which decodes to q with x ≈ s·q.

    NaN or infinity in a block reaches its scale, and so every receiver. The length of a block is a
    power of two, which `hadamard` needs.
    """

    block = _DENSE_BLOCK

    def encode(self, blocks: Tensor, unbiased: bool) -> EncodedBlocks:
        """`blocks` has the shape (count, block).

        If `unbiased`, the scale is ‖x‖²/⟨x, q⟩, so that the result's component along x is x itself.
        After a uniformly random rotation that makes it unbiased, as in DRIVE (Vargaftik et al.,
        NeurIPS 2021). Its error can then be longer than x, so feeding it all back could let it
        grow: the fraction to keep is the squared cosine between x and q.
        """
        scales, payload = self._encode(blocks)
        unscaled = self._decode(payload)
        if unbiased:
            normalised = blocks / scales  # so that no square overflows
            inner_products = (unscaled * normalised).sum(dim=1, keepdim=True)
            gains = normalised.square().sum(dim=1, keepdim=True) / inner_products
            # Neither ratio is finite where a block is zero, or too small for its scale.
            gains.nan_to_num_(nan=1, posinf=1, neginf=1)
            feedback = inner_products / (gains * unscaled.square().sum(dim=1, keepdim=True))
            feedback.nan_to_num_(nan=0, posinf=0, neginf=0)
            scales = (scales * gains).bfloat16()
        else:
            feedback = blocks.new_ones(())
        message = torch.cat([scales.view(torch.uint8), payload], dim=1)
        return EncodedBlocks(message, unscaled.mul_(scales), feedback)

    def decode(self, message: Tensor) -> Tensor:
        scales = _reinterpret(message[:, :_SCALE_BYTES], torch.bfloat16)
        return self._decode(message[:, _SCALE_BYTES:]).mul_(scales)

    @abstractmethod
    def _encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The bfloat16 scales, shape (count, 1), and the payload's bytes."""

    @abstractmethod
    def _decode(self, payload: Tensor) -> Tensor:
        """q, in float32."""


class SignCodec(Codec):
    """Scaled sign: q = sign(x), and s is the mean magnitude. Zero counts as positive."""

    def _encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scales = blocks.abs().mean(dim=1, keepdim=True)
        codes = (blocks >= 0).to(torch.uint8)
        return scales.bfloat16(), _pack(codes, bits=1)

    def _decode(self, payload: Tensor) -> Tensor:
        return _unpack(payload, bits=1).mul_(2).sub_(1)


@dataclass
class UniformCodec(Codec):
    """Symmetric uniform quantisation: s = max|x|, and q = round(levels·x/s)/levels.

    Zero is one of the 2^bits − 1 values, so an idle weight stays idle.
    """

    bits: int

    @property
    def levels(self) -> int:
        """On each side of zero."""
        return (1 << (self.bits - 1)) - 1

    def _encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scales = blocks.abs().amax(dim=1, keepdim=True).bfloat16()
        # A scale can be zero, or have been rounded down.
        normalised = (blocks / scales).nan_to_num_().clamp_(-1, 1)
        codes = normalised.mul_(self.levels).round_().add_(self.levels)
        return scales, _pack(codes.to(torch.uint8), self.bits)

    def _decode(self, payload: Tensor) -> Tensor:
        return _unpack(payload, self.bits).sub_(self.levels).div_(self.levels)


class TopKCodec(Codec):
    """Top-k sparsification: each block's k largest magnitudes, as 8-bit values and positions."""

    def __init__(self, fraction: float) -> None:
        if fraction >= _MIN_SHORT_FRACTION:
            self.block = _SHORT_SPARSE_BLOCK
            self.position_dtype = torch.uint8
        else:
            self.block = _LONG_SPARSE_BLOCK
            self.position_dtype = torch.int16
        self.k = max(round(fraction * self.block), 1)
        self.value_codec = UniformCodec(_BYTE_BITS)

    def _encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        positions = blocks.abs().topk(self.k, dim=1, sorted=False).indices
        scales, value_bytes = self.value_codec._encode(blocks.gather(1, positions))
        position_bytes = positions.to(self.position_dtype).view(torch.uint8)
        return scales, torch.cat([value_bytes, position_bytes], dim=1)

    def _decode(self, payload: Tensor) -> Tensor:
        values = self.value_codec._decode(payload[:, : self.k])
        positions = _reinterpret(payload[:, self.k :], self.position_dtype).long()
        return values.new_zeros(len(values), self.block).scatter_(1, positions, values)


def hadamard(blocks: Tensor) -> Tensor:
    """The fast Walsh–Hadamard transform of each row, scaled to be orthogonal and its own inverse.

    Each stage maps pairs (a, b) to (a + b, a − b). Unlike a matrix product, that rounds the same
    way on any number of threads.
    """
    size = blocks.shape[1]
    columns = blocks.T.clone(memory_format=torch.contiguous_format).mul_(size**-0.5)
    for stage in range(size.bit_length() - 1):
        first, second = columns.view(1 << stage, 2, -1).unbind(1)
        first += second
        torch.sub(first, second, alpha=2, out=second)  # (a + b) − 2b, in place
    return columns.T.contiguous()


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Cuts each row into 8/bits parts. Byte j holds entry j of each, the first part's lowest."""
    packed, *others = codes.chunk(_BYTE_BITS // bits, dim=1)
    for index, part in enumerate(others, 1):
        packed = packed | (part << (index * bits))
    return packed


def _unpack(payload: Tensor, bits: int) -> Tensor:
    parts = [payload >> shift for shift in range(0, _BYTE_BITS, bits)]
    mask = (1 << bits) - 1
    return torch.cat(parts, dim=1).bitwise_and_(mask).float()


def _reinterpret(columns: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as `dtype`. It copies, because columns of a message may start at an odd address."""
    return columns.flatten().clone().view(dtype).view(len(columns), -1)
