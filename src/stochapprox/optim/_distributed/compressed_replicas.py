"""The compressed all-reduce, for DistributedDataParallel.

Each block has an owner. It receives every worker's packed block, averages them, and packs the mean
for all. A worker so sends 2(n − 1)/n messages where a ring sends as many whole gradients.

An owner adds its own gradient unpacked. So for its own blocks it has no first error to remember,
and its residual holds the second, times n. The residuals' mean is what has yet to be applied.

References
----------
H. Tang, X. Lian, C. Yu, T. Zhang and J. Liu (2019), "DoubleSqueeze: Parallel Stochastic Gradient
Descent with Double-Pass Error-Compensated Compression", arXiv:1905.05957.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from stochapprox.optim._distributed.compression_state import GradientCompression
from stochapprox.optim._distributed.packing import Packer, used_entries, used_slices

# DDP insists on this very annotation, which a PyTorch without torch.distributed lacks.
_GradBucket = getattr(dist, "GradBucket", None)


class CompressedReplicas(GradientCompression):
    """A bucket's exchange moves on by one collective whenever another bucket arrives.

    So it overlaps the backward pass, and every process starts its collectives in one order, on one
    thread and one stream.
    """

    def __init__(
        self, model: DistributedDataParallel, packer: Packer, scaler: torch.amp.GradScaler | None
    ) -> None:
        params = {name: x for name, x in model.module.named_parameters() if x.requires_grad}
        super().__init__(model.process_group, params, next(iter(params.values())).device)
        self._packer = packer
        self._scaler = scaler
        self._may_lack_last_bucket = getattr(model, "skip_all_reduce_unused_params", False)
        # Owners go by a block's number in the model, so that the buckets' layout cannot matter.
        counts = [packer.block_count(param.numel()) for param in params.values()]
        self._first_blocks = dict(zip(params.values(), accumulate([0, *counts]), strict=False))
        self._routes: dict[tuple[int, ...], tuple[Tensor, int]] = {}
        # The step in progress: its exchanges, its new residuals, and each bucket's finiteness.
        self._exchanges: list[Iterator[Any]] = []
        self._proposed: dict[Tensor, Tensor] = {}
        self._finite: list[Tensor] = []
        self._arrived: set[int] = set()
        model.register_comm_hook(self, _compressed_average)

    def _average(self, bucket: Any) -> Future[Tensor]:
        if bucket.index() in self._arrived:  # the last step ended without its last bucket
            self._settle()
        self._arrived.add(bucket.index())
        buffer = bucket.buffer()
        future: Future[Tensor] = Future(devices=None if buffer.is_cpu else [buffer.device])
        flat = [gradient.view(-1) for gradient in bucket.gradients()]
        self._exchanges.append(self._exchange(bucket.parameters(), flat, buffer, future))
        self._advance()
        while self._exchanges and (bucket.is_last() or self._may_lack_last_bucket):
            self._advance()
        if bucket.is_last():
            self._settle()
        return future

    def _advance(self) -> None:
        self._exchanges = [each for each in self._exchanges if next(each, None) is not None]

    def _exchange(
        self, params: list[Tensor], flat: list[Tensor], buffer: Tensor, future: Future[Tensor]
    ) -> Iterator[Any]:
        """Replace the gradients by their mean. It yields each collective that it has started."""
        group, packer, device = self._group, self._packer, buffer.device
        rank, workers = group.rank(), group.size()
        gradients = list(map(_view_like, flat, params))
        flags = used_slices(gradients)
        yield (work := dist.all_reduce(flags, dist.ReduceOp.MAX, group, async_op=True))
        work.wait()

        masks = used_entries(flags, [param.shape for param in params])
        loss_scale = self._scaler.scale(torch.ones((), device=device)) if self._scaler else None
        corrected = [
            (self._residuals[param] + (g if loss_scale is None else g.float() / loss_scale)) * mask
            for param, g, mask in zip(params, gradients, masks, strict=True)
        ]
        places, each_owns = self._route(params)
        blocks = packer.blocks_of([each.flatten() for each in corrected])
        by_owner = blocks.new_zeros(workers * each_owns, blocks.shape[1]).index_copy_(
            0, places, blocks
        )
        turns = 2 * workers * self._step.to(device) + torch.arange(2 * workers, device=device)
        to_owners, from_owners = turns.chunk(2)
        sent, errors = packer.pack_with_residual(by_owner[None], to_owners[rank, None])
        own = by_owner.chunk(workers)[rank].clone()
        del corrected, blocks, by_owner
        received = torch.empty_like(sent)
        self.bytes_sent += flags.nbytes + sent.nbytes
        self.bytes_uncompressed += buffer.nbytes
        yield (work := dist.all_to_all_single(received, sent, group=group, async_op=True))
        work.wait()

        shares = packer.unpack(received, to_owners)
        shares[rank] = own
        mean, error = packer.pack_with_residual(_mean(shares)[None], from_owners[rank, None])
        errors[0].chunk(workers)[rank].copy_(workers * error[0])
        del shares, own
        yield (work := dist.all_gather(list(received.chunk(workers)), mean, group, async_op=True))
        work.wait()

        means = packer.unpack(received, from_owners).flatten(0, 1)[places]
        lengths = [param.numel() for param in params]
        results = packer.vectors_of(means if loss_scale is None else means * loss_scale, lengths)
        residuals = packer.vectors_of(errors[0][places], lengths)
        for param, g, mask, result, e in zip(
            params, gradients, masks, results, residuals, strict=True
        ):
            g.copy_(result.view(g.shape).where(mask, 0))
            self._proposed[param] = e.view(g.shape).where(mask, self._residuals[param])
        self._finite.append(buffer.isfinite().all())
        future.set_result(buffer)

    def _route(self, params: list[Tensor]) -> tuple[Tensor, int]:
        """Each block's place when all are sorted by owner, and how many places an owner has."""
        key = tuple(map(id, params))
        if key not in self._routes:
            workers = self._group.size()
            numbers = [
                self._first_blocks[x]
                + torch.arange(self._packer.block_count(x.numel()), device="cpu")
                for x in params
            ]
            owners, order = (torch.cat(numbers) % workers).sort(stable=True)
            counts = owners.bincount(minlength=workers)
            each_owns = max(int(counts.max()), 1)
            gaps = (each_owns - counts).cumsum(0) - (each_owns - counts)
            places = order.argsort() + gaps[owners][order.argsort()]
            self._routes[key] = places.to(params[0].device), each_owns
        return self._routes[key]

    def _settle(self) -> None:
        """Keep the new residuals if every bucket was finite. If not, the step is skipped."""
        proposed, flags = self._proposed, self._finite
        self._exchanges, self._proposed, self._finite, self._arrived = [], {}, [], set()
        if not flags:
            return
        # The choice is made on the device, so that the host does not wait for it.
        finite = torch.stack([flag.to(flags[0].device) for flag in flags]).all()
        self._step = self._step + finite.to(self._step.device)
        for param, new in proposed.items():
            self._residuals[param] = new.where(finite.to(new.device), self._residuals[param])


def _compressed_average(
    state: CompressedReplicas,
    bucket: _GradBucket,  # type: ignore[valid-type]
) -> Future[Tensor]:
    return state._average(bucket)


def _mean(shares: Tensor) -> Tensor:
    """Added in order: the rounding of `Tensor.mean` could depend on a block's place."""
    total = shares[0]
    for share in shares[1:]:
        total += share
    return total.div_(len(shares))


def _view_like(flat: Tensor, param: Tensor) -> Tensor:
    """A bucket holds a gradient in its parameter's memory order."""
    return flat.as_strided(param.shape, torch.empty_like(param, device="meta").stride())
