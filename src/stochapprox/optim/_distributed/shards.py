"""Parameters that are DTensors, as under FSDP2. Plain tensors pass through unchanged.

`torch.distributed.tensor` is imported only where a DTensor is at hand: some builds lack it.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from stochapprox.optim import _private_apis


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def layout(tensor: Any) -> tuple[Any, Any] | None:
    """The mesh and placements."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def local(tensor: Any) -> Tensor:
    """The memory that this process holds."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """Gather all the shards. Every process must call this."""
    if is_sharded(tensor):
        tensor = _on_mesh(tensor).full_tensor().to(tensor.device)
    gathered: Tensor = tensor
    return gathered


def _on_mesh(tensor: Any, like: Any = None) -> Any:
    """FSDP2 can offload shards to the CPU, where a group that has only NCCL cannot reach them."""
    device_type = (tensor if like is None else like).device_mesh.device_type
    return tensor if tensor.device.type == device_type else tensor.to(device_type)


def wait_for_offload(param: Any) -> None:
    """Some versions of FSDP2 call a gradient's hooks while it is still on its way to the CPU."""
    if is_sharded(param) and param.device.type != param.device_mesh.device_type:
        torch.accelerator.current_stream().synchronize()


def on_mesh_device(function: Callable[[Tensor], Tensor], param: Any, tensor: Tensor) -> Tensor:
    """Apply a function that has collectives, where those of a sharded `param`'s mesh can run."""
    return function(_on_mesh(tensor, param)).to(tensor.device)


def add_up(sums: Tensor, param: Any) -> None:
    """Replace each shard's `sums` by their total. Every process must call this."""
    reachable = _on_mesh(sums, param)
    for group in process_groups(param, "shards"):
        torch.distributed.all_reduce(reachable, group=group)
    if reachable is not sums:
        sums.copy_(reachable)


def as_shard(part: Tensor, like: Any, shape: torch.Size) -> Tensor:
    """The tensor of that shape of which each process has a `part`, cut as `like` is."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    sharded = DTensor.from_local(
        part, like.device_mesh, like.placements, shape=shape, stride=stride
    )
    return sharded.to(part.device)


def cut_like(tensor: Any, like: Any, placements: Any = None) -> Tensor:
    """Place `tensor` as `like` is placed. A plain one must be the same in every process."""
    if is_sharded(like):
        from torch.distributed.tensor import distribute_tensor

        mesh = like.device_mesh
        placements = placements or like.placements
        if not is_sharded(tensor):
            tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=None).to(like.device)
        elif tensor.placements != placements:
            tensor = _on_mesh(tensor).redistribute(mesh, placements).to(like.device)
    placed: Tensor = tensor
    return placed


def short_zeros(shape: tuple[int, ...], dtype: torch.dtype, param: Any, by_rows: bool) -> Tensor:
    """A vector of state: cut as the parameter's rows are, or else replicated."""
    if not is_sharded(param):
        plain: Tensor = param.new_zeros(shape, dtype=dtype)
        return plain
    from torch.distributed.tensor import Replicate

    zeros = torch.zeros(shape, dtype=dtype, device=param.device)
    replicated = None if by_rows else (Replicate(),) * param.device_mesh.ndim
    return cut_like(zeros, param, replicated)


def is_cut_by_rows(param: Any) -> bool:
    """Whether this process holds one stretch of the first axis, or all of it.

    FSDP2 gives it such a stretch, also of a stretch that tensor parallelism has cut.
    """
    if not is_sharded(param):
        return True
    from torch.distributed.tensor import Shard

    cuts = [each for each in param.placements if not each.is_replicate()]
    along_rows = all(getattr(each, "dim", None) == 0 for each in cuts)
    return not cuts or (along_rows and type(cuts[-1]) is Shard)


def holds_whole_rows(param: Tensor) -> bool:
    """Here a vector is one row."""
    return not is_sharded(param) or (param.ndim > 1 and is_cut_by_rows(param))


def own_rows(param: Tensor) -> range:
    """The stretch that this process holds, of a parameter that `is_cut_by_rows`."""
    first = real_offset(param) // param.shape[1:].numel()
    return range(first, first + len(local(param)))


def rows_by_rank(rows: int, processes: int) -> list[range]:
    """As `torch.chunk` cuts them: the last ranks may get fewer, or none."""
    each = math.ceil(rows / processes)
    return [range(rows)[rank * each : (rank + 1) * each] for rank in range(processes)]


def process_groups(param: Any, of: Literal["shards", "replicas"]) -> list[Any]:
    """Those of the mesh's axes along which the parameter is cut, or else repeated."""
    if not is_sharded(param):
        return []
    return [
        param.device_mesh.get_group(axis)
        for axis, placement in enumerate(param.placements)
        if placement.is_replicate() == (of == "replicas")
    ]


def world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1


def real_offset(param: Tensor) -> int:
    """Where this process's shard begins in the whole parameter, in real numbers."""
    if not is_sharded(param):
        return 0
    parts = 2 if param.is_complex() else 1
    return parts * _private_apis.shard_offset(param)
