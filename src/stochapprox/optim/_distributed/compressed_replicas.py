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
from stochapprox.optim._distributed.packing import PIECE, Packer, agreed, proposal
from stochapprox.optim._kernels.batch import chunks

# DDP insists on this very annotation, which a PyTorch without torch.distributed lacks.
_GradBucket = getattr(dist, "GradBucket", None)
# Of √n times the gradient, which is about its usual length. Only a spike leaves a longer residual.
_LONGEST_RESIDUAL = 8


class CompressedReplicas(GradientCompression):
    """A piece of a bucket moves on by one collective whenever another piece arrives.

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
        everyone = sorted(model.module.parameters(), key=lambda param: not param.requires_grad)
        counts = [packer.block_count(param.numel()) for param in everyone]
        self._first_blocks = dict(zip(everyone, accumulate([0, *counts]), strict=False))
        self._routes: dict[tuple[int, ...], tuple[Tensor, int]] = {}
        # The step in progress: its exchanges, its new residuals, and each bucket's finiteness.
        self._exchanges: list[Iterator[Any]] = []
        self._proposed: dict[Tensor, Tensor] = {}
        self._finite: list[Tensor] = []
        model.register_comm_hook(self, _compressed_average)

    def _average(self, bucket: Any) -> Future[Tensor]:
        buffer, params = bucket.buffer(), bucket.parameters()
        future: Future[Tensor] = Future(devices=None if buffer.is_cpu else [buffer.device])
        gradients = [
            _view_like(x.view(-1), y) for x, y in zip(bucket.gradients(), params, strict=True)
        ]
        self.bytes_uncompressed += buffer.nbytes

        def last(exchange: Iterator[Any]) -> Iterator[Any]:
            yield from exchange
            self._finite.append(buffer.isfinite().all())
            future.set_result(buffer)

        # DDP's first step has one bucket for the whole model.
        for run in chunks([param.numel() for param in params], PIECE):
            exchange = self._exchange(params[run.start : run.stop], gradients[run.start : run.stop])
            self._exchanges.append(last(exchange) if run.stop == len(params) else exchange)
            self._advance()
        if bucket.is_last() or self._may_lack_last_bucket:
            while self._exchanges:
                self._advance()
            self._settle()
        return future

    def _advance(self) -> None:
        self._exchanges = [each for each in self._exchanges if next(each, None) is not None]

    def _exchange(self, params: list[Tensor], gradients: list[Tensor]) -> Iterator[Any]:
        """Replace the gradients by their mean. It yields each collective that it has started."""
        group, packer, device = self._group, self._packer, gradients[0].device
        rank, workers = group.rank(), group.size()
        are_zero = [param == 0 for param in params]  # alike in every replica
        flags = proposal(self._step, gradients, are_zero)
        yield (work := dist.all_reduce(flags, dist.ReduceOp.MAX, group, async_op=True))
        work.wait()

        step, masks = agreed(flags, [param.shape for param in params], are_zero)
        loss_scale = self._scaler.scale(torch.ones((), device=device)) if self._scaler else None
        corrected = [
            self._corrected(
                param, g.float() if loss_scale is None else g.float() / loss_scale, mask
            )
            for param, g, mask in zip(params, gradients, masks, strict=True)
        ]
        places, each_owns = self._route(params)
        blocks = packer.blocks_of([each.flatten() for each in corrected])
        by_owner = blocks.new_zeros(workers * each_owns, blocks.shape[1]).index_copy_(
            0, places, blocks
        )
        turns = 2 * workers * step + torch.arange(2 * workers, device=device)
        to_owners, from_owners = turns.chunk(2)
        sent, errors = packer.pack_with_residual(by_owner[None], to_owners[rank, None])
        own = by_owner.chunk(workers)[rank].clone()
        del are_zero, corrected, blocks, by_owner
        received = torch.empty_like(sent)
        self.bytes_sent += flags.nbytes + sent.nbytes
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

    def _corrected(self, param: Tensor, gradient: Tensor, mask: Tensor) -> Tensor:
        """p. A rotated residual only cancels noise, so it can be cut short without a bias."""
        if param not in self._residuals:  # it was frozen after DDP had taken it on
            self._residuals[param] = torch.zeros_like(gradient)
        residual = self._residuals[param] * mask
        if self._packer.rotates:
            longest = _LONGEST_RESIDUAL * self._group.size() ** 0.5 * gradient.norm()
            residual *= (longest / residual.norm()).nan_to_num_(1).clamp_max_(1)
        return residual.add_(gradient)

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
            spare = each_owns - counts
            spare_before = spare.cumsum(0) - spare
            places = (torch.arange(len(owners), device="cpu") + spare_before[owners])[
                order.argsort()
            ]
            self._routes[key] = places.to(params[0].device), each_owns
        return self._routes[key]

    def _settle(self) -> None:
        """Keep the new residuals if every bucket was finite. If not, the step is skipped."""
        proposed, flags = self._proposed, self._finite
        self._proposed, self._finite = {}, []
        # The choice is made on the device, and in place, so that the host need not see it.
        finite = torch.stack([flag.to(flags[0].device) for flag in flags]).all()
        self._step += finite.to(self._step.device)
        for param, new in proposed.items():
            kept = self._residuals[param]
            torch.where(finite.to(new.device), new, kept, out=kept)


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
