"""Muon's orthogonalisation: from a matrix UΣVᵀ to about UVᵀ, by the Newton–Schulz iteration.

X starts as the matrix over a bound on its largest singular value. Each step is X ← F·X, with
F = a + bA + cA² and A = XXᴴ, which applies aσ + bσ³ + cσ⁵ to every singular value.

References
----------
K. Jordan and others (2024), "Muon: An optimizer for hidden layers in neural networks",
https://kellerjordan.github.io/posts/muon/.

N. Amsel, D. Persson, C. Musco and R. M. Gower (2025), "The Polar Express: Optimal Matrix Sign
Methods and Their Application to the Muon Algorithm", arXiv:2505.16932.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from stochapprox.optim import _private_apis
from stochapprox.optim._kernels.spec import negligible, working_dtype

Quintic = tuple[float, float, float]  # a, b and c


class Iteration(NamedTuple):
    steps: tuple[Quintic, ...]
    # Whether the bound is (Σσ⁸)^⅛, which costs no further product, or else (Σσ²)^½.
    has_tight_bound: bool


# It lifts small singular values fast, and leaves all within about 0.3 of 1.
MUON = Iteration(((3.4445, -4.775, 2.0315),) * 5, has_tight_bound=False)
# As in Polar Express, each is the quintic nearest to 1, in the maximum norm, on the range that it
# receives, whose top is widened by 2% for rounding. They take [0.005, 1] into [0.48, 1.52].
MINIMAX = Iteration(
    ((8.1400, -23.0368, 16.3967), (3.8518, -2.7640, 0.5084), (3.1586, -2.2837, 0.4577)),
    has_tight_bound=True,
)

# For n ≤ m, a further step takes products worth (2m + n)·n² on X, and 4n³ on A alone.
_OBLONG = 1.5
# Of n²m. On a CPU, a smaller product saves less in bfloat16 than the call to it costs.
_LEAST_BFLOAT16_PRODUCT = 1 << 19
_AMPERE = (8, 0)  # the first compute capability with bfloat16 products


def orthogonalised(x: Tensor, iteration: Iteration) -> Tensor:
    """Of a stack of shape (count, rows, columns), in its own dtype."""
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return orthogonalised(x, iteration)
    _, rows, columns = x.shape
    is_tall = rows > columns
    # The next A is F·A·F, so a run of steps need touch the long side only once. But rounding leaves
    # A with negative eigenvalues, which each step multiplies by a²: bfloat16 bears that only once.
    run = 1
    if max(rows, columns) > _OBLONG * min(rows, columns):
        run = 2 if x.dtype == torch.bfloat16 else 3
    steps = iteration.steps
    for first in range(0, len(steps), run):
        gram = x.mH.bmm(x) if is_tall else x.bmm(x.mH)
        product = factor = _factor(gram, steps[first]) if first else _first_factor(gram, iteration)
        for quintic in steps[first + 1 : first + run]:
            gram = factor.bmm(gram).bmm(factor)
            factor = _factor(gram, quintic)
            product = factor.bmm(product)
        x = x.bmm(product.mH) if is_tall else product.bmm(x)
    return x


def _factor(gram: Tensor, quintic: Quintic) -> Tensor:
    a, b, c = quintic
    factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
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
    square = unit.bmm(unit)
    if iteration.has_tight_bound:
        largest = torch.linalg.vector_norm(square, dim=(1, 2), keepdim=True).sqrt_()
        largest.clamp_min_(1 / gram.shape[1])  # which it is already, unless X is zero
    else:
        largest = torch.ones_like(trace)
    factor = unit.addcdiv_(square, largest, value=c / b)
    factor.diagonal(0, 1, 2).add_(largest[:, 0], alpha=a / b)
    return factor.mul_(trace.rsqrt_().mul_(largest.pow_(-1.5)).mul_(b))


def product_dtype(like: Tensor, rows: int, columns: int) -> torch.dtype:
    """The fastest for matrices of this size. The iteration needs little precision."""
    dtype = working_dtype(like.dtype)
    is_small = like.is_cpu and rows * columns * min(rows, columns) < _LEAST_BFLOAT16_PRODUCT
    if dtype != torch.float32 or is_small or not multiplies_bfloat16(like.device):
        return dtype
    return torch.bfloat16


@cache
def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16 products; emulated ones are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _AMPERE
    return device.type == "cpu" and _private_apis.cpu_multiplies_bfloat16()
