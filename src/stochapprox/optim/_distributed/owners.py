"""Sharing out the matrix products: each matrix is orthogonalised by one process, its owner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stochapprox.optim._distributed import shards

Work = Callable[[Tensor], Tensor]  # on a stack of shape (count, rows, columns), which it may change


def process_count(param: Any, replicated: bool) -> int:
    """How many processes share the work on parameters like this one."""
    if shards.is_sharded(param):
        return int(param.device_mesh.size())
    return shards.world_size() if replicated else 1


def shared_out(work: Work, param: Tensor, heights: tuple[int, ...], replicated: bool) -> Work:
    """The same work, with each matrix done once. Every process must call the result.

    If shards cut the matrices, `heights` has each one's number of rows.
    """
    if process_count(param, replicated) == 1:
        return work
    work = partial(_unless_empty, work)
    if not shards.is_sharded(param):
        return partial(_across_replicas, dist.group.WORLD, work)
    for group in shards.process_groups(param, "replicas"):
        work = partial(_across_replicas, group, work)
    if heights:
        (group,) = shards.process_groups(param, "shards")
        work = partial(_across_shards, group, work, heights)
    return partial(shards.on_mesh_device, work, param)


def _unless_empty(work: Work, matrices: Tensor) -> Tensor:
    return work(matrices) if len(matrices) else matrices


def _across_replicas(group: Any, work: Work, matrices: Tensor) -> Tensor:
    """Every process has them all. Each works on its own, and then they swap results."""
    if not len(matrices):
        return matrices
    by_owner = shards.rows_by_rank(len(matrices), group.size())
    own = by_owner[group.rank()]
    sent = torch.zeros_like(matrices[: len(by_owner[0])])  # all must send as many
    sent[: len(own)] = work(matrices[own.start : own.stop])
    received = sent.new_empty((group.size(), *sent.shape))
    dist.all_gather(list(received), sent, group)
    return received.flatten(0, 1)[: len(matrices)]


def _across_shards(group: Any, work: Work, heights: tuple[int, ...], rows: Tensor) -> Tensor:
    """Each process has `heights[rank]` rows of every matrix.

    The rows travel to the owner and back, so no process sees a matrix that it does not own.
    """
    total, height, width = rows.shape
    owned = list(map(len, shards.rows_by_rank(total, group.size())))
    own = owned[group.rank()]
    by_owner = [each * height * width for each in owned]
    by_holder = [own * each * width for each in heights]

    received = _exchange(group, rows.flatten(), by_owner, by_holder).split(by_holder)
    blocks = [flat.view(own, each, width) for flat, each in zip(received, heights, strict=True)]
    results = work(torch.cat(blocks, dim=1)).split(list(heights), dim=1)
    sent = torch.cat([block.flatten() for block in results])
    return _exchange(group, sent, by_holder, by_owner).view(rows.shape)


def _exchange(group: Any, sent: Tensor, sizes_sent: list[int], sizes_received: list[int]) -> Tensor:
    received = sent.new_empty(sum(sizes_received))
    dist.all_to_all_single(received, sent, sizes_received, sizes_sent, group)
    return received
