# mypy: disable-error-code="untyped-decorator"
"""8-bit momentum in Triton. `_formats/eight_bit.py` defines the codes."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from stochapprox.optim._kernels.batch import Batch, FloatMomenta
from stochapprox.optim._kernels.portable import eight_bit, rounding
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import MOMENTUM_SCALE
from stochapprox.optim._kernels.triton import common as at
from stochapprox.optim._kernels.triton import launching
from stochapprox.optim._kernels.triton.common import pointer
from stochapprox.optim._kernels.triton.rounding import hashed, widened

# A program can read only those globals that are `constexpr`.
GROUP = tl.constexpr(eight_bit.GROUP)
_SPAN, _LEAST_SCALE = tl.constexpr(eight_bit.SPAN), tl.constexpr(eight_bit.LEAST_SCALE)
_DROPPED_BITS = tl.constexpr(eight_bit.DROPPED_BITS)
_BITS_OF_ONE = tl.constexpr(eight_bit.BITS_OF_ONE)
_NOISE_SHIFT, _NOISE_MASK = tl.constexpr(eight_bit.NOISE_SHIFT), tl.constexpr(eight_bit.NOISE_MASK)
_BFLOAT16_DROPS = tl.constexpr(rounding.BFLOAT16_DROPS)
_GROUPS_AT_A_TIME = tl.constexpr(16)


@triton.jit
def decoded(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """From codes of shape (groups, GROUP), and each group's stored scale."""
    signed = codes.to(tl.int32)
    u = ((tl.abs(signed) << _DROPPED_BITS) + _BITS_OF_ONE).to(tl.float32, bitcast=True)
    sizes = (u - 1) * (widened(scales) / _SPAN)[:, None]
    return tl.where(signed < 0, -sizes, sizes)


@triton.jit
def encoded(values: tl.tensor, starts: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverse, for groups whose first elements have these positions in their parameter."""
    sizes = tl.abs(values)
    # Floats that are not negative have the order of their bits, with NaN last. A GPU's own NaN has
    # every bit set, and must not be rounded further up.
    largest = tl.minimum(tl.max(sizes.to(tl.int32, bitcast=True), 1), 0x7FC00000)
    scales = ((largest + _BFLOAT16_DROPS) >> 16).to(tl.uint16)
    factors = tl.full((), _SPAN, tl.float32) / tl.maximum(widened(scales), _LEAST_SCALE)
    u = sizes * factors[:, None] + 1
    slopes = hashed(starts, step, 0).to(tl.int32)
    intercepts = hashed(starts + 1, step, 0).to(tl.int32)
    noise = (slopes[:, None] * tl.arange(0, GROUP)[None, :] + intercepts[:, None]) & _NOISE_MASK
    noisy = u.to(tl.int32, bitcast=True) + (noise << _NOISE_SHIFT)
    size_codes = (noisy - _BITS_OF_ONE) >> _DROPPED_BITS
    return tl.where(values < 0, -size_codes, size_codes).to(tl.int8), scales


@triton.jit
def pass_over_groups(
    table: tl.tensor, owners: tl.tensor, copies: tl.tensor, ENCODES: tl.constexpr
) -> None:
    """One program per tile of groups. `owners` holds each tile's tensor."""
    tile = tl.program_id(0).to(tl.int64)
    entry = table + tl.load(owners + tile) * at.ENTRY_LENGTH
    first = (tile - tl.load(entry + at.FIRST_TILE)) * _GROUPS_AT_A_TIME
    groups = first + tl.arange(0, _GROUPS_AT_A_TIME)
    present = groups < tl.load(entry + at.SIZE)
    row_length = tl.load(entry + at.ROW_LENGTH)
    in_a_row = (row_length + (GROUP - 1)) // GROUP
    columns = groups % in_a_row * GROUP
    starts = groups // in_a_row * row_length + columns
    lanes = tl.arange(0, GROUP)[None, :]
    places = starts[:, None] + lanes
    inside = present[:, None] & (columns[:, None] + lanes < row_length)
    codes = pointer(entry + at.MOMENTUM, tl.int8) + places
    scales = pointer(entry + at.MOMENTUM_SCALE, tl.uint16) + groups
    values = copies + tl.load(entry + at.COPY_AT) + places
    if ENCODES:
        step = tl.load(pointer(entry + at.STEP, tl.int64)) - 1  # the rule has advanced it
        momenta = tl.load(values, inside, other=0.0)
        new_codes, new_scales = encoded(momenta, tl.load(entry + at.OFFSET) + starts, step)
        tl.store(codes, new_codes, inside)
        tl.store(scales, new_scales, present)
    else:
        stored = tl.load(codes, inside, other=0)
        tl.store(values, decoded(stored, tl.load(scales, present, other=0)), inside)


class DecodedMomenta(FloatMomenta):
    """One launch decodes a whole batch, and one encodes it. Its codes must be contiguous."""

    def __init__(self, batch: Batch, offsets: list[int], scratch: Scratch) -> None:
        device, shapes = batch.params[0].device, [param.shape for param in batch.params]
        groups = [scales.numel() for scales in batch.state[MOMENTUM_SCALE]]
        tiles = launching.tile_counts(groups, _GROUPS_AT_A_TIME)
        # Each copy is aligned for wide loads.
        room = GROUP.value * launching.tile_counts([shape.numel() for shape in shapes], GROUP)
        starts = np.cumsum(room) - room
        lengths = list(map(eight_bit.row_length, shapes))
        constants = groups, offsets, np.cumsum(tiles) - tiles, lengths, starts
        self._table = launching.AddressTable((), constants)
        self._owners = launching.owners_of(tiles, device)
        self._memory = scratch.vector("momenta", int(room.sum()), torch.float32, device)
        self._copies = [
            self._memory.narrow(0, start, shape.numel()).view(shape)
            for start, shape in zip(starts.tolist(), shapes, strict=True)
        ]
        self._decode, self._encode = (
            launching.Launcher(pass_over_groups, len(self._owners), device, ENCODES=encodes)
            for encodes in (False, True)
        )

    def read(self, batch: Batch) -> list[Tensor]:
        self._decode(self._table.of(batch), self._owners, self._memory)
        return self._copies

    def write(self, batch: Batch, momenta: list[Tensor]) -> None:
        self._encode(self._table.of(batch), self._owners, self._memory)
