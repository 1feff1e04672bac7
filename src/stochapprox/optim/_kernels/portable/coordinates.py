"""The modes' steps, on lists of tensors."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM, SECOND_MOMENT, KernelCode, Mode
from stochapprox.optim._kernels.batch import Batch, Step, chunks, real_view
from stochapprox.optim._kernels.portable import rounding
from stochapprox.optim._kernels.spec import (
    GRAD_POWER,
    MOMENTUM_POWER,
    SIGNAL,
    SIGNAL_COUNT,
    SIGNAL_MEMORY,
    Coefficients,
    ceiling,
    is_rounded,
    negligible,
    working_dtype,
)
from stochapprox.optim._private_apis import foreach

Tensors = list[Tensor]

# Temporaries are the size of a chunk. A CPU wants them in cache; a GPU wants few launches.
_CPU_CHUNK = 1 << 18
_ACCELERATOR_CHUNK = 1 << 25


def plan_coordinates(
    batch: Batch, mode: Mode, block_lengths: list[int], offsets: list[int]
) -> Step:
    def step(batch: Batch, k: Coefficients) -> None:
        for chunk in _chunks(batch, k, block_lengths, offsets, seeds=not mode.corrects_bias):
            chunk.move(*_ARITHMETIC[mode.code](chunk))

    return step


def advance_momentum(batch: Batch, k: Coefficients, offsets: list[int]) -> None:
    """m ← βm + (1 − β)g, and nothing else."""
    for chunk in _chunks(batch, k, [], offsets, seeds=True):
        chunk.advance_momentum()


def _chunks(
    batch: Batch, k: Coefficients, block_lengths: list[int], offsets: list[int], seeds: bool
) -> Iterator["_Chunk"]:
    budget = _CPU_CHUNK if batch.params[0].is_cpu else _ACCELERATOR_CHUNK
    for run in chunks(list(map(Tensor.numel, batch.params)), budget):
        for seeding in (True, False):
            if own := [i for i in run if (seeds and batch.steps[i] == 0) == seeding]:
                lengths = [block_lengths[i] for i in own] if block_lengths else []
                numbers = k.seeding() if seeding else k
                yield _Chunk(batch.take(own), numbers, lengths, [offsets[i] for i in own])


# Each mode advances its state, and returns d and a new α/γ for each block.


def _mode_c(chunk: "_Chunk") -> tuple[Tensors, Tensors]:
    divisors = chunk.conditional_divisors(chunk.grads)
    return chunk.advance_momentum(), divisors


def _mode_c_full(chunk: "_Chunk") -> tuple[Tensors, Tensors]:
    g_plus_beta_m = foreach.add(chunk.grads, chunk.momenta, alpha=chunk.k.beta)
    divisors = chunk.conditional_divisors(g_plus_beta_m)
    return chunk.advance_momentum(), divisors


def _mode_m(chunk: "_Chunk") -> tuple[Tensors, Tensors]:
    momenta = chunk.advance_momentum()
    return momenta, chunk.root_divisors(chunk.advance_second_moment(momenta))


def _mode_g(chunk: "_Chunk") -> tuple[Tensors, Tensors]:
    return chunk.grads, chunk.root_divisors(chunk.advance_second_moment(chunk.grads))


def _mode_ratio(chunk: "_Chunk") -> tuple[Tensors, Tensors]:
    momentum_rms = foreach.sqrt(chunk.mean_squares(chunk.advance_momentum()))
    divisors = foreach.add(chunk.advance_second_moment(chunk.grads), chunk.k.eps**2)
    foreach.clamp_min_(divisors, chunk.floor**2)
    foreach.div_(divisors, momentum_rms)  # a zero momentum makes it infinite, and the step zero
    return chunk.grads, divisors


def _mode_adam(chunk: "_Chunk") -> tuple[Tensors, Tensors]:
    counts = [step + 1 for step in chunk.batch.steps]
    moments = chunk.advance_second_moment(chunk.grads)
    divisors = chunk.root_divisors(foreach.div(moments, [1 - chunk.k.beta2**t for t in counts]))
    foreach.mul_(divisors, [1 - chunk.k.beta**t for t in counts])
    return chunk.advance_momentum(), divisors


_ARITHMETIC: dict[KernelCode, Callable[["_Chunk"], tuple[Tensors, Tensors]]] = {
    KernelCode.C: _mode_c,
    KernelCode.C_FULL: _mode_c_full,
    KernelCode.M: _mode_m,
    KernelCode.G: _mode_g,
    KernelCode.RATIO: _mode_ratio,
    KernelCode.ADAM: _mode_adam,
}


class _Chunk:
    """A few parameters at working precision, and the parts that a mode's step is made of."""

    def __init__(
        self, batch: Batch, k: Coefficients, block_lengths: list[int], offsets: list[int]
    ) -> None:
        self.batch = batch
        self.k = k
        self.block_lengths = block_lengths
        self.params = widen(batch.params)
        self.grads = effective_gradients(batch.params, batch.grads, k)
        self.momenta = widen(batch.state.get(MOMENTUM, []))
        self.floor = negligible(self.params[0].dtype)
        self.noise: Tensors = []
        if any(is_rounded(tensor.dtype) for tensor in batch.take([0]).written):
            self.noise = list(map(rounding.noise, batch.params, batch.steps, offsets))

    def advance_momentum(self) -> Tensors:
        """m ← βm + (1 − β)g. Until this is called, `momenta` are the previous ones."""
        foreach.mul_(self.momenta, self.k.beta)
        foreach.add_(self.momenta, self.grads, alpha=self.k.one_minus_beta)
        flush(self.momenta, self.floor)
        self._store(self.batch.state[MOMENTUM], self.momenta)
        return self.momenta

    def advance_second_moment(self, directions: Tensors) -> Tensors:
        """v ← β₂v + (1 − β₂)·mean(d²), for each block."""
        stored = self.batch.state[SECOND_MOMENT]
        moments = widen(stored)
        foreach.mul_(moments, self.k.moment_old)
        foreach.add_(moments, self.mean_squares(directions), alpha=self.k.moment_new)
        flush(moments, self.floor**2)
        self._store(stored, moments)
        return moments

    def conditional_divisors(self, new_terms: Tensors) -> Tensors:
        """√v + ε, where v is each block's weighted sum of mean(new_terms²) and mean(m²)."""
        squares = foreach.mul(new_terms, new_terms)
        foreach.mul_(squares, self.k.moment_new)
        foreach.addcmul_(squares, self.momenta, self.momenta, value=self.k.moment_old)
        moments = self._block_means(squares)
        foreach.sqrt_(moments)  # in place, as the gradients are already a copy
        return self._padded(moments)

    def mean_squares(self, tensors: Tensors) -> Tensors:
        return self._block_means(foreach.mul(tensors, tensors))

    def root_divisors(self, moments: Tensors) -> Tensors:
        """√v + ε."""
        return self._padded(foreach.sqrt(moments))

    def _padded(self, roots: Tensors) -> Tensors:
        foreach.add_(roots, self.k.eps)
        foreach.clamp_min_(roots, self.floor)
        return roots

    def move(self, directions: Tensors, divisors: Tensors) -> None:
        """x ← (1 − αλ)·x − α·d / divisor."""
        k = self.k
        if SIGNAL in self.batch.state:
            foreach.div_(divisors, self._advance_signals())
        if self.block_lengths:
            divisors = list(map(_spread, divisors, self.block_lengths, self.params))
        if isinstance(k.decoupled_decay, Tensor) or k.decoupled_decay:
            foreach.mul_(self.params, 1 - k.lr * k.decoupled_decay)
        if isinstance(k.lr, Tensor):
            foreach.div_(divisors, k.lr)
            foreach.addcdiv_(self.params, directions, divisors, value=-1)
        else:
            foreach.addcdiv_(self.params, directions, divisors, value=-k.lr)
        self._store(self.batch.params, self.params)

    def _advance_signals(self) -> tuple[Tensor, ...]:
        """Return this step's factors s, and store the means that the next step's will come from."""
        records = self.batch.state[SIGNAL]
        old = torch.stack(records)
        count = old[:, SIGNAL_COUNT]
        grad_power = old[:, GRAD_POWER]
        fraction = (old[:, MOMENTUM_POWER] / grad_power.clamp_min(self.floor**2)).clamp_max_(1)
        factors = torch.where(count > 0, fraction, 1).sqrt_()
        new = torch.empty_like(old)
        new[:, SIGNAL_COUNT] = count = (count + 1).clamp_max_(SIGNAL_MEMORY)
        new[:, GRAD_POWER] = grad_power + (_powers(self.grads) - grad_power) / count
        new[:, MOMENTUM_POWER] = _powers(self.momenta)
        foreach.copy_(records, new.unbind())
        return factors.unbind()

    def _block_means(self, tensors: Tensors) -> Tensors:
        if not self.block_lengths:
            return tensors
        return list(map(_block_mean, tensors, self.block_lengths))

    def _store(self, stored: Tensors, wide: Tensors) -> None:
        """Undo `widen`."""
        if wide is not stored:
            for target, value, bits in zip(stored, wide, self.noise, strict=True):
                rounding.store(target, value, bits)


def widen(tensors: Tensors) -> Tensors:
    """Single-precision copies of half-precision tensors; wider ones as they are."""
    if all(tensor.dtype == working_dtype(tensor.dtype) for tensor in tensors):
        return tensors
    return [tensor.to(working_dtype(tensor.dtype)) for tensor in tensors]


def effective_gradients(params: Tensors, grads: Tensors, k: Coefficients) -> Tensors:
    """New tensors: real gradients after the ceiling, `maximize` and coupled decay."""
    wide = widen(grads)
    largest = ceiling(params[0].dtype)
    grads = foreach.clamp_min(wide, -largest)
    foreach.clamp_max_(grads, largest)
    foreach.add_(grads, wide, alpha=0)  # 0 × an infinite gradient is NaN, and so does not hide it
    if k.sign < 0:
        foreach.neg_(grads)
    if k.coupled_decay:
        foreach.add_(grads, params, alpha=k.coupled_decay)
    return grads


def _powers(tensors: Tensors) -> Tensor:
    """Each tensor's mean square."""
    roots = [math.sqrt(max(tensor.numel(), 1)) for tensor in tensors]
    return torch.stack(foreach.div(foreach.norm(tensors), roots)).square_()


def _block_mean(tensor: Tensor, length: int) -> Tensor:
    flat = tensor.reshape(-1)
    whole = len(flat) // length
    means = flat[: whole * length].view(whole, length).mean(dim=1)
    if whole * length < len(flat):
        means = torch.cat([means, flat[whole * length :].mean(dim=0, keepdim=True)])
    return means


def _spread(per_block: Tensor, length: int, like: Tensor) -> Tensor:
    return per_block.repeat_interleave(length)[: like.numel()].view(like.shape)


def flush(tensors: Tensors, threshold: float) -> None:
    """Zero what is about to turn subnormal. Accelerators handle subnormals at full speed."""
    for tensor in tensors:
        if tensor.is_cpu and type(tensor) is Tensor:
            real = real_view(tensor)
            torch.hardshrink(real, threshold, out=real)
