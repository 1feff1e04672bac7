"""The compressed reduce-scatter, for FSDP2.

A shard's owner receives every worker's packed share of it, so there is only one rounding. There is
no error feedback: a residual would be as large as the whole model, in every process.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stochapprox.optim import _private_apis
from stochapprox.optim._distributed.compression_state import GradientCompression
from stochapprox.optim._distributed.packing import PIECE, Packer, agreed, proposal
from stochapprox.optim._kernels.batch import chunks


class CompressedShards(GradientCompression):
    def __init__(self, units: list[Any], packer: Packer) -> None:
        super().__init__(dist.group.WORLD, {}, torch.device("cpu"))
        self._packer = packer
        for unit in units:
            unit.set_custom_reduce_scatter(_ReduceScatter(self, unit))
            unit.set_force_sum_reduction_for_comms(True)  # FSDP2 then does any division itself

    def _add_up(self, own: Tensor, whole: Tensor, group: Any, shapes: list[torch.Size]) -> None:
        """`whole` has a row for each worker, with its shards of the gradients, of these shapes."""
        lengths, rows = [shape.numel() for shape in shapes], whole.view(group.size(), -1)
        self.bytes_uncompressed += whole.nbytes
        if sum(lengths) != len(own):  # some parameter has no gradient, and FSDP2 does not say which
            self.bytes_sent += whole.nbytes
            dist.reduce_scatter(own, list(rows), group=group)
            return
        self._step = self._step.to(own.device)
        results, by_param = own.split(lengths), rows.split(lengths, dim=1)
        for run in chunks(lengths, PIECE // group.size()):
            piece = slice(run.start, run.stop)
            totals = self._totals(by_param[piece], shapes[piece], group)
            _private_apis.foreach.copy_(results[piece], totals)

    def _totals(
        self, by_param: Sequence[Tensor], shapes: list[torch.Size], group: Any
    ) -> list[Tensor]:
        rank, workers, packer = group.rank(), group.size(), self._packer
        stacked = [torch.Size([workers * shape[0], *shape[1:]]) for shape in shapes]
        flags = proposal(self._step, list(map(Tensor.reshape, by_param, stacked)))
        dist.all_reduce(flags, dist.ReduceOp.MAX, group)
        step, masks = agreed(flags, stacked)

        blocks = packer.blocks_of(by_param)
        turns = workers * step + torch.arange(workers, device=step.device)
        self._step += 1
        sent = packer.pack(blocks.flatten(0, 1)[None], turns[rank, None])
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        self.bytes_sent += 2 * flags.nbytes + sent.nbytes  # an all-reduce goes round twice

        shares = packer.unpack(received, turns)
        shares[rank] = blocks[rank]
        totals = packer.vectors_of(shares.sum(0), [shape.numel() for shape in shapes])
        own_masks = (mask.view(workers, -1)[rank] for mask in masks)
        return [total.where(mask, 0) for total, mask in zip(totals, own_masks, strict=True)]


@dataclass
class _ReduceScatter:
    """What `FSDPModule.set_custom_reduce_scatter` takes."""

    compression: CompressedShards
    unit: Any

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        shapes = _private_apis.trained_shard_shapes(self.unit)
        self.compression._add_up(output_tensor, input_tensor, group, shapes)
