"""Every use of an interface that PyTorch or Python does not promise to keep.

Each has a slower fallback on public interfaces for when it is gone, which
tests/pytorch/test_private_apis.py forces.
"""

import ctypes
import signal
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor


@cache
def find(module: str, name: str) -> Any:
    """That attribute of that module, or None."""
    try:
        return getattr(import_module(module), name, None)
    except ImportError:
        return None


class _Foreach:
    """`foreach.add_(a, b)` is `torch._foreach_add_(a, b)`, which takes many tensors a launch."""

    def __getattr__(self, name: str) -> Callable[..., list[Tensor]]:
        operation: Callable[..., list[Tensor]] | None = find("torch", f"_foreach_{name}")
        return operation or partial(_tensor_by_tensor, name)


def _tensor_by_tensor(
    method: str, tensors: Sequence[Tensor], *operands: Any, **keywords: Any
) -> list[Tensor]:
    results = []
    for index, tensor in enumerate(tensors):
        own = [each[index] if isinstance(each, list | tuple) else each for each in operands]
        results.append(getattr(tensor, method)(*own, **keywords))
    return results


foreach = _Foreach()


def metadata_guard(tensors: list[Tensor]) -> Callable[..., object]:
    """A test of whether as many other tensors have these types, devices, dtypes and strides.

    In Python that is most of a small model's step. Neither form holds a tensor or an address.
    """
    guards = find("torch._C._dynamo.guards", "TensorGuards")
    if guards is not None:
        compiled = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., object] = compiled.check
        return check
    expected = list(map(_metadata, tensors))
    return lambda *others: list(map(_metadata, others)) == expected


def _metadata(tensor: Tensor) -> tuple[object, ...]:
    if tensor.layout != torch.strided:
        return (tensor.layout,)
    # Autograd's all-zero gradients look like any other, but have no memory.
    has_memory = type(tensor) is Tensor and tensor.data_ptr() != 0
    views = tensor.is_conj(), tensor.is_neg()
    form = tensor.shape, tensor.stride()
    return type(tensor), tensor.device, tensor.dtype, form, views, has_memory


def shard_offset(param: Any) -> int:
    """The row-major position, in the whole of a DTensor, of this process's first element."""
    mesh, placements = param.device_mesh, param.placements
    locate = find("torch.distributed.tensor._utils", "compute_local_shape_and_global_offset")
    if locate is not None:
        _, corner = locate(param.shape, mesh, placements)
        strides = torch.empty(param.shape, device="meta").stride()
        return int(sum(start * stride for start, stride in zip(corner, strides, strict=True)))
    from torch.distributed.tensor import distribute_tensor

    positions = torch.arange(param.numel()).view(param.shape)
    own = distribute_tensor(positions, mesh, placements, src_data_rank=None).to_local()
    return int(own.min()) if own.numel() else 0


def trained_shard_shapes(unit: Any) -> list[torch.Size]:
    """Of an FSDP2 unit, padded, in the order of its reduce-scatter. With none, it goes unpacked."""
    try:
        params = unit._get_fsdp_state()._fsdp_param_group.fsdp_params
        return [x.padded_sharded_param_size for x in params if x.sharded_param.requires_grad]
    except AttributeError:
        return []


def flattened_by_fsdp(param: Tensor) -> bool:
    """Whether FSDP1 has marked it. Without the mark, only a wholly flat model is noticed."""
    return getattr(param, "_fsdp_flattened", False) is True


def cpu_multiplies_bfloat16() -> bool:
    """Older versions of PyTorch have only a private test. With neither, float32 is used."""
    if (capabilities := find("torch.cpu", "get_capabilities")) is not None:
        return any(capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    supported = find("torch.cpu", "_is_avx512_bf16_supported")
    return supported is not None and bool(supported())


def openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """`GOMP_parallel(function, argument, threads, flags)` in the OpenMP library that PyTorch links.

    Without it, the CPU kernel starts threads of its own.
    """
    library = find("torch._C", "__file__")
    return _gomp_parallel(library) if library else None


@cache
def _gomp_parallel(library: str) -> Any:
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


def plain_signals() -> Any:
    """`signal`, without the wrappers that raise and catch an exception for every handler."""
    return find("signal", "_signal") or signal


def helper_of_clip_grad_norm() -> list[tuple[Any, str]]:
    """The module and name of what `clip_grad_norm_` looks up, however it was imported; or none."""
    module, name = "torch.nn.utils.clip_grad", "_clip_grads_with_norm_"
    return [] if find(module, name) is None else [(import_module(module), name)]


def after_backward(callback: Callable[[], None]) -> bool:
    """From a hook: call this if the backward pass reaches its end. False means that it cannot."""
    engine = getattr(find("torch.autograd", "Variable"), "_execution_engine", None)
    if engine is not None:
        engine.queue_callback(callback)
    return engine is not None


class FusedUnscaling:
    """For an optimizer that can unscale gradients and skip overflows in its kernel.

    GradScaler then sets `grad_scale` and `found_inf` on it, and calls `step` without waiting for
    the device. A GradScaler that does not ask does that work itself.
    """

    def _unscales_in_kernel(self) -> bool:
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._unscales_in_kernel()

    def _scaler_values(self) -> tuple[Tensor | None, Tensor | None]:
        """What divides the gradients, and whether they overflowed."""
        return getattr(self, "grad_scale", None), getattr(self, "found_inf", None)

    def _may_have_step_hooks(self) -> bool:
        registries = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
        return any(getattr(self, name, True) for name in registries)
