"""One line that makes DistributedDataParallel or FSDP2 send compressed gradients."""

from typing import Literal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stochapprox._arguments import number, one_of
from stochapprox.optim._distributed.codecs import (
    MIN_FRACTION,
    Codec,
    SignCodec,
    TopKCodec,
    UniformCodec,
)
from stochapprox.optim._distributed.compressed_replicas import CompressedReplicas
from stochapprox.optim._distributed.compressed_shards import CompressedShards
from stochapprox.optim._distributed.compression_state import GradientCompression
from stochapprox.optim._distributed.packing import Packer

_DEFAULT_FRACTION = 0.09  # a twentieth of the bytes of float32 gradients
_DEFAULT_BITS = 4  # about an eighth of them


def compress_gradients(
    model: nn.Module,
    method: Literal["sign", "top-k", "quantize"] | None = None,
    *,
    fraction: float | None = None,
    bits: int | None = None,
    rotate: bool = True,
    scaler: torch.amp.GradScaler | None = None,
) -> GradientCompression:
    """Make `model` send compressed gradients. Call it in every process, before any backward pass.

    What compression leaves out is added to the next step's gradient, which is error feedback
    (EF14). With its gradient g and its residual e, each process computes::

        p = e + g,    q = Rᵀ·C(R·p),    e ← δ·(p − q)

    With `rotate`, R is a randomised Hadamard rotation: random signs, then the Walsh–Hadamard
    transform. Without it R = I and δ = 1. One process averages each block of q, and sends the mean
    to all in the same way. A row or column that is zero in every process stays exactly zero, and
    under DistributedDataParallel so does the masked gradient of pruned weights.

    The residual takes one float32 number of memory for each parameter, and during the backward pass
    two. Under FSDP2 the mean stays with its shard, and there is no residual.

    Parameters
    ----------
    model : DistributedDataParallel, or a module after `fully_shard`
    method : {"sign", "top-k", "quantize"}, optional
        The signs of each block's entries, its largest entries, or a few bits of each. By default
        "sign", unless `fraction` or `bits` asks for another.
    fraction : float, optional
        For "top-k", the fraction of entries that is sent: by default 0.09, and at least 1/4096.
    bits : {2, 4, 8}, optional
        For "quantize", by default 4.
    rotate : bool
        Compress each block in a random basis, and rescale the result so that it is nearly unbiased.
        δ is then the fraction of the block's energy that was sent. False is textbook error
        feedback, which loses nothing but delivers it late: adaptive optimizers at their usual rates
        can fail on that.
    scaler : GradScaler, optional
        If one scales the loss, pass it, so that the residual follows its changes of scale.

    References
    ----------
    F. Seide, H. Fu, J. Droppo, G. Li and D. Yu, "1-Bit Stochastic Gradient Descent and its
    Application to Data-Parallel Distributed Training of Speech DNNs", Interspeech 2014.

    H. Tang, X. Lian, C. Yu, T. Zhang and J. Liu, "DoubleSqueeze: Parallel Stochastic Gradient
    Descent with Double-Pass Error-Compensated Compression", ICML 2019.

    A. T. Suresh, F. X. Yu, S. Kumar and H. B. McMahan, "Distributed Mean Estimation with Limited
    Communication", ICML 2017.

    S. Vargaftik, R. Ben-Basat, A. Portnoy, G. Mendelson, Y. Ben-Itzhak and M. Mitzenmacher, "DRIVE:
    One-bit Distributed Mean Estimation", NeurIPS 2021.

    Examples
    --------
    >>> compression = compress_gradients(DistributedDataParallel(model))  # doctest: +SKIP
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    replicas = [each for each in modules if isinstance(each, DistributedDataParallel)]
    units = [each for each in modules if hasattr(each, "reshard")]
    if not (units or replicas):
        raise TypeError(
            "wrap the model in DistributedDataParallel first, or shard it with fully_shard: it is "
            f"a {type(model)}"
        )
    if not (scaler is None or hasattr(scaler, "scale")):
        raise TypeError(f"scaler must be the GradScaler itself, not {scaler!r}")
    if rotate not in (True, False):
        raise ValueError(f"rotate must be True or False, not {rotate!r}")
    packer = Packer(_choose_codec(method, fraction, bits), bool(rotate))
    _check_gradients_are_real_and_dense(model)
    if replicas:  # torch.compile may have wrapped it
        return CompressedReplicas(replicas[0], packer, scaler)
    if not rotate:
        raise ValueError("rotate=False needs a residual, and a sharded model has no room for one")
    if not hasattr(units[0], "set_custom_reduce_scatter"):
        raise RuntimeError("this PyTorch's FSDP2 has no set_custom_reduce_scatter: upgrade PyTorch")
    return CompressedShards(units, packer)


def _choose_codec(method: str | None, fraction: float | None, bits: int | None) -> Codec:
    if method is None:
        method = "top-k" if fraction is not None else "sign" if bits is None else "quantize"
    one_of("method", method, ("top-k", "sign", "quantize"))
    if fraction is not None and method != "top-k":
        raise ValueError(f"fraction is a setting of method='top-k', not of {method!r}")
    if bits is not None and method != "quantize":
        raise ValueError(f"bits is a setting of method='quantize', not of {method!r}")
    if method == "sign":
        return SignCodec()
    if method == "quantize":
        bits = _DEFAULT_BITS if bits is None else bits
        if bits not in (2, 4, 8):
            raise ValueError(f"bits must be 2, 4 or 8, not {bits!r}. For 1 bit use method='sign'")
        return UniformCodec(int(bits))
    fraction = _DEFAULT_FRACTION if fraction is None else fraction
    return TopKCodec(number("fraction", fraction, f"[{MIN_FRACTION}, 1]"))


def _check_gradients_are_real_and_dense(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True:
            raise ValueError(f"{name} has sparse gradients: build it with sparse=False")
    for name, param in model.named_parameters():
        if param.requires_grad and param.is_complex():
            raise ValueError(f"{name} is complex, and only real gradients can be compressed")
