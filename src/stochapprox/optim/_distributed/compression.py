"""A DistributedDataParallel hook that sends compressed gradients, with error feedback."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from stochapprox._arguments import number, one_of
from stochapprox.optim._distributed.codecs import (
    MIN_FRACTION,
    Codec,
    SignCodec,
    TopKCodec,
    UniformCodec,
    hadamard,
)
from stochapprox.optim._private_apis import foreach

_FORMAT_VERSION = 1
_DEFAULT_FRACTION = 0.09  # a twentieth of the bytes of float32 gradients
_DEFAULT_BITS = 4  # about an eighth of them
# Each step reads the next stretch of one table of signs. Its length is prime, so that a stretch
# comes round again only after that many steps.
_SIGN_TABLE_LENGTH = 65_537
_SIGN_TABLE_SEED = 0  # every process must rotate alike
# DDP insists on this very annotation, which a PyTorch without torch.distributed lacks.
_GradBucket = getattr(dist, "GradBucket", None)


def compress_gradients(
    model: DistributedDataParallel,
    method: Literal["top-k", "sign", "quantize"] = "top-k",
    *,
    fraction: float | None = None,
    bits: int | None = None,
    rotate: bool = True,
    scaler: torch.amp.GradScaler | None = None,
) -> "GradientCompression":
    """Make `model` send compressed gradients. Call it in every process, before any backward pass.

    What compression leaves out is added to the next step's gradient, which is error feedback
    (EF14). With its gradient g and its residual e, each process computes::

        p = e + g,    q = Rᵀ·C(R·p),    e ← δ·(p − q)

    and all of them get the mean of q. With `rotate`, R is a randomised Hadamard rotation: random
    signs, then the Walsh–Hadamard transform. Without it R = I and δ = 1. The residual takes one
    float32 number of memory for each parameter, and during the backward pass two.

    Parameters
    ----------
    model : DistributedDataParallel
    method : {"top-k", "sign", "quantize"}
        The largest entries of each block, their signs, or a few bits of each.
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

    A. T. Suresh, F. X. Yu, S. Kumar and H. B. McMahan, "Distributed Mean Estimation with Limited
    Communication", ICML 2017.

    S. Vargaftik, R. Ben-Basat, A. Portnoy, G. Mendelson, Y. Ben-Itzhak and M. Mitzenmacher, "DRIVE:
    One-bit Distributed Mean Estimation", NeurIPS 2021.

    Examples
    --------
    >>> compression = compress_gradients(DistributedDataParallel(model))  # doctest: +SKIP
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"wrap the model in DistributedDataParallel first: it is a {type(model)}")
    codec = _choose_codec(method, fraction, bits)
    compression = GradientCompression(model, codec, bool(rotate), scaler)
    model.register_comm_hook(compression, _compressed_average)
    return compression


def _choose_codec(method: str, fraction: float | None, bits: int | None) -> Codec:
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


class GradientCompression:
    """What `compress_gradients` returns.

    Attributes
    ----------
    bytes_sent, bytes_uncompressed : int
        The size of the tensors that this process has handed to collectives since it was
        registered, and of those that plain DistributedDataParallel would have.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        codec: Codec,
        rotate: bool,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._params = _trained_parameters(model.module)
        self._codec = codec
        self._scaler = scaler
        self._group = model.process_group
        self._may_skip = model.find_unused_parameters or model.static_graph
        self.bytes_sent = 0
        self.bytes_uncompressed = 0
        device = next(iter(self._params.values())).device
        self._signs = _sign_table().to(device) if rotate else None
        self._step = torch.zeros((), dtype=torch.int64, device=device)  # of those that were finite
        # By parameter, so that the buckets' layout cannot matter.
        self._residuals = {param: _zero_residual(param) for param in self._params.values()}

        # The step in progress: its new residuals, and each bucket's future and finiteness.
        self._proposed: dict[Tensor, Tensor] = {}
        self._futures: list[Future[Tensor]] = []
        self._finite: list[Tensor] = []
        # On a GPU a callback only queues its work, on a stream of its own. If what it reads were
        # freed with it, the backward pass could take that memory before the work has run.
        self._in_flight: list[object] = []

    def _average(self, bucket: Any) -> Future[Tensor]:
        """Start the exchange of one bucket. The future gives its mean over the processes."""
        buffer: Tensor = bucket.buffer()
        params = bucket.parameters()
        if params[0] in self._proposed:  # the last step ended without its last bucket
            self._settle()
        gradients = [gradient.view(-1) for gradient in bucket.gradients()]
        loss_scale = self._loss_scale(buffer.device)
        lengths = [len(gradient) for gradient in gradients]
        basis = _BucketBasis(lengths, self._codec.block, self._current_signs(buffer.device))

        residuals = [self._residuals[param] for param in params]
        corrected, withheld = self._correct(gradients, residuals, loss_scale)
        blocks = basis.to_blocks(corrected)
        encoded = self._codec.encode(blocks, unbiased=self._signs is not None)
        messages = [torch.empty_like(encoded.message) for _ in range(self._group.size())]
        work = dist.all_gather(messages, encoded.message, self._group, async_op=True)
        self.bytes_sent += encoded.message.nbytes
        self.bytes_uncompressed += buffer.nbytes

        residuals = basis.from_blocks(blocks.sub_(encoded.decoded).mul_(encoded.feedback))
        if withheld is not None:
            residuals = [new + old for new, old in zip(residuals, withheld, strict=True)]
        self._proposed.update(zip(params, residuals, strict=True))

        def write_mean(gathered: Future[Any]) -> Tensor:
            gathered.value()  # raises if a process was lost
            total = self._codec.decode(messages[0])
            for other in messages[1:]:  # in the same order everywhere, so replicas stay identical
                total += self._codec.decode(other)
            total *= (1 if loss_scale is None else loss_scale) / len(messages)
            foreach.copy_(gradients, basis.from_blocks(total))
            self._finite.append(buffer.isfinite().all())
            return buffer

        future: Future[Tensor] = work.get_future().then(write_mean)
        self._futures.append(future)
        self._in_flight.append((encoded.message, messages, loss_scale, basis))
        if bucket.is_last():
            self._settle()
        return future

    def _loss_scale(self, device: torch.device) -> Tensor | None:
        if not self._scaler:
            return None
        return self._scaler.scale(torch.ones((), device=device))

    def _current_signs(self, device: torch.device) -> Tensor | None:
        """This step's stretch of the table, shape (block,)."""
        if self._signs is None:
            return None
        block = self._codec.block
        indices = torch.arange(block, device=self._signs.device) + self._step * block
        return self._signs.take(indices % _SIGN_TABLE_LENGTH).to(device)

    def _correct(
        self, gradients: list[Tensor], residuals: list[Tensor], loss_scale: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor] | None]:
        """The vectors p = e + g to send, and any part of the residuals that must wait.

        DDP would discard what is sent for a parameter that nobody used, so where it allows those,
        a residual waits while its gradient is all zero.
        """
        withheld = None
        if self._may_skip:
            released = [e.where(g.any(), 0) for e, g in zip(residuals, gradients, strict=True)]
            withheld = [e - part for e, part in zip(residuals, released, strict=True)]
            residuals = released
        corrected = [
            residual + (gradient if loss_scale is None else gradient / loss_scale)
            for residual, gradient in zip(residuals, gradients, strict=True)
        ]
        return corrected, withheld

    def _settle(self) -> None:
        """Keep the new residuals if every bucket was finite. If not, the step is skipped."""
        proposed, self._proposed = self._proposed, {}
        futures, self._futures = self._futures, []
        for future in futures:
            future.wait()  # from here on, this stream follows the callback's
        self._in_flight = []
        flags, self._finite = self._finite, []
        if not flags:
            return
        # The choice is made on the device, so that the host does not wait for it.
        finite = torch.stack([flag.to(flags[0].device) for flag in flags]).all()
        self._step = self._step + finite.to(self._step.device)
        for param, new in proposed.items():
            self._residuals[param] = new.where(finite.to(new.device), self._residuals[param])

    def state_dict(self) -> dict[str, Any]:
        """This process's residuals, under "remainders". Each process saves and loads its own."""
        self._settle()
        residuals = {
            name: _view_like(self._residuals[param], param) for name, param in self._params.items()
        }
        return {
            "format_version": _FORMAT_VERSION,
            "rank": self._group.rank(),
            "world_size": self._group.size(),
            "step": int(self._step),
            "remainders": residuals,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the residuals that the process of the same rank saved, under any method."""
        _check_state(state_dict, self.state_dict())
        residuals = {param: _zero_residual(param) for param in self._residuals}
        for name, param in self._params.items():
            _view_like(residuals[param], param).copy_(state_dict["remainders"][name])
        self._step = self._step.new_tensor(state_dict["step"])
        self._residuals = residuals


class _BucketBasis:
    """The map R from a bucket's flat gradients to the blocks that a codec sees, and its inverse.

    Each gradient starts a new block, so its message does not depend on the rest of its bucket.
    With `signs`, each block is multiplied by them and then by the Hadamard matrix.
    """

    def __init__(self, lengths: list[int], block: int, signs: Tensor | None) -> None:
        self.lengths = lengths
        self.block = block
        self.signs = signs
        self.padded_lengths = [math.ceil(length / block) * block for length in lengths]

    def to_blocks(self, vectors: list[Tensor]) -> Tensor:
        padded = [
            functional.pad(vector, (0, padded_length - len(vector)))
            for vector, padded_length in zip(vectors, self.padded_lengths, strict=True)
        ]
        blocks = torch.cat(padded).view(-1, self.block)
        return blocks if self.signs is None else hadamard(blocks * self.signs)

    def from_blocks(self, blocks: Tensor) -> list[Tensor]:
        if self.signs is not None:
            blocks = hadamard(blocks).mul_(self.signs)
        padded = blocks.view(-1).split(self.padded_lengths)
        return [vector[:length] for vector, length in zip(padded, self.lengths, strict=True)]


def _compressed_average(
    state: GradientCompression,
    bucket: _GradBucket,  # type: ignore[valid-type]
) -> Future[Tensor]:
    return state._average(bucket)


def _trained_parameters(model: torch.nn.Module) -> dict[str, Tensor]:
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True:
            raise ValueError(f"{name} has sparse gradients: build it with sparse=False")
    params: dict[str, Tensor] = {
        name: param for name, param in model.named_parameters() if param.requires_grad
    }
    for name, param in params.items():
        if param.is_complex():
            raise ValueError(f"{name} is complex, and only real gradients can be compressed")
    return params


def _check_state(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    missing = [key for key in own if key not in saved]
    if missing:
        raise ValueError(f"this is not a state of GradientCompression: it lacks {missing}")
    version = saved["format_version"]
    if version != _FORMAT_VERSION:
        raise ValueError(f"the state has format version {version}: upgrade stochapprox")
    saver = f"rank {saved['rank']} of {saved['world_size']}"
    loader = f"rank {own['rank']} of {own['world_size']}"
    if saver != loader:
        raise ValueError(
            f"{saver} saved this state, and this is {loader}. Save one for each process, or "
            "load none, which loses only the unsent remainder"
        )
    saved_shapes = {name: tuple(value.shape) for name, value in saved["remainders"].items()}
    own_shapes = {name: tuple(value.shape) for name, value in own["remainders"].items()}
    for name in saved_shapes | own_shapes:
        there, here = saved_shapes.get(name), own_shapes.get(name)
        if there != here:
            raise ValueError(f"{name} has shape {there} in the state, and {here} here")


def _sign_table() -> Tensor:
    generator = torch.Generator().manual_seed(_SIGN_TABLE_SEED)
    return 2.0 * torch.randint(2, (_SIGN_TABLE_LENGTH,), generator=generator) - 1


def _zero_residual(param: Tensor) -> Tensor:
    return param.new_zeros(param.numel(), dtype=torch.promote_types(param.dtype, torch.float32))


def _view_like(flat: Tensor, param: Tensor) -> Tensor:
    """A bucket holds a gradient in its parameter's memory order."""
    return flat.as_strided(param.shape, torch.empty_like(param, device="meta").stride())
