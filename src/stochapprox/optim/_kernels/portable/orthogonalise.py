"""The Newton–Schulz iteration of `_rules/orthogonalise.py`, in PyTorch's matrix products."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import LONGEST_RUN, OBLONG, Iteration, negligible

_BLOCK = 256  # rows of a symmetric product, which are computed only up to the diagonal


def plan_orthogonalisation(iteration: Iteration, scratch: Scratch) -> Callable[[Tensor], Tensor]:
    return partial(_orthogonalised, iteration)


def _orthogonalised(iteration: Iteration, x: Tensor) -> Tensor:
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return _orthogonalised(iteration, x)
    _, rows, columns = x.shape
    is_tall = rows > columns
    # Rounding leaves A with negative eigenvalues, which each step of a run multiplies by a². In
    # bfloat16 even a run of two would overshoot.
    is_oblong = max(rows, columns) > OBLONG * min(rows, columns)
    run = LONGEST_RUN if is_oblong and x.dtype != torch.bfloat16 else 1
    steps = iteration.steps
    for first in range(0, len(steps), run):
        gram = _symmetric(x.mH, x) if is_tall else _symmetric(x, x.mH)
        product = factor = _factor(gram, steps[first]) if first else _first_factor(gram, iteration)
        for quintic in steps[first + 1 : first + run]:
            gram = _symmetric(_symmetric(factor, gram), factor)
            factor = _factor(gram, quintic)
            product = _symmetric(factor, product)
        x = x.bmm(product) if is_tall else product.bmm(x)
    return x


def _symmetric(left: Tensor, right: Tensor, *, beta: float = 0, alpha: float = 1) -> Tensor:
    """α·left·right + β·left, if that is symmetric, as products of polynomials in A are."""

    def block(rows: Tensor, columns: Tensor) -> Tensor:
        if not beta:
            return rows.bmm(columns)
        return rows[..., : columns.shape[2]].baddbmm(rows, columns, beta=beta, alpha=alpha)

    count, size, _ = left.shape
    if not left.is_cpu or size < 2 * _BLOCK:  # a GPU would lose more by the extra launches
        return block(left, right)
    result = left.new_empty(count, size, size)
    for start in range(0, size, _BLOCK):
        stop = start + _BLOCK
        below = result[:, start:stop, :stop] = block(left[:, start:stop], right[..., :stop])
        result[:, :start, start:stop] = below[..., :start].mH
    return result


def _factor(gram: Tensor, quintic: tuple[float, float, float]) -> Tensor:
    a, b, c = quintic
    factor = _symmetric(gram, gram, beta=b, alpha=c)
    factor.diagonal(0, 1, 2).add_(a)
    return factor


def _first_factor(gram: Tensor, iteration: Iteration) -> Tensor:
    """F for X over its bound, and divided by that bound too.

    With U = A / trace(A), and λ ≥ U's eigenvalues, that is b·(λa/b + U + U²c/bλ) / √(λ³·trace(A)).
    The terms nearly cancel, so they are added up before anything else rounds them.
    """
    a, b, c = iteration.steps[0]
    trace = gram.diagonal(0, 1, 2).sum(1).real.view(-1, 1, 1)
    unit = gram / trace.clamp_min_(negligible(gram.dtype) ** 2)
    square = _symmetric(unit, unit)
    if iteration.has_tight_bound:
        largest = torch.linalg.vector_norm(square, dim=(1, 2), keepdim=True).sqrt_()
        largest.clamp_min_(1 / gram.shape[1])  # which it is already, unless X is zero
    else:
        largest = torch.ones_like(trace)
    factor = unit.addcdiv_(square, largest, value=c / b)
    factor.diagonal(0, 1, 2).add_(largest[:, 0], alpha=a / b)
    return factor.mul_(trace.rsqrt_().mul_(largest.pow_(-1.5)).mul_(b))
