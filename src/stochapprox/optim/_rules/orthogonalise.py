"""Muon's orthogonalisation: from a matrix UΣVᵀ to about UVᵀ, by the Newton–Schulz iteration.

X starts as the matrix over a bound on its largest singular value. Each step is X ← F·X, with
F = a + bA + cA² and A = XXᴴ, which applies aσ + bσ³ + cσ⁵ to every singular value. The next A
is F·A·F, so a run of steps on an oblong matrix need touch its long side only once.

References
----------
K. Jordan and others (2024), "Muon: An optimizer for hidden layers in neural networks",
https://kellerjordan.github.io/posts/muon/.

N. Amsel, D. Persson, C. Musco and R. M. Gower (2025), "The Polar Express: Optimal Matrix Sign
Methods and Their Application to the Muon Algorithm", arXiv:2505.16932.
"""

from functools import cache

import torch
from torch import Tensor

from stochapprox.optim import _private_apis
from stochapprox.optim._kernels.spec import SMALL_PRODUCT, Iteration, product_size, working_dtype

# It lifts small singular values fast, and leaves all within about 0.3 of 1.
MUON = Iteration(((3.4445, -4.775, 2.0315),) * 5, has_tight_bound=False)
# As in Polar Express, each is the quintic nearest to 1, in the maximum norm, on the range that it
# receives, whose top is widened by 2% for rounding. They take [0.005, 1] into [0.48, 1.52].
MINIMAX = Iteration(
    ((8.1400, -23.0368, 16.3967), (3.8518, -2.7640, 0.5084), (3.1586, -2.2837, 0.4577)),
    has_tight_bound=True,
)

_AMPERE = (8, 0)  # the first compute capability with bfloat16 products


def product_dtype(like: Tensor, rows: int, columns: int) -> torch.dtype:
    """The fastest for matrices of this size. The iteration needs little precision."""
    dtype = working_dtype(like.dtype)
    is_small = like.is_cpu and product_size(rows, columns) <= SMALL_PRODUCT
    if dtype != torch.float32 or is_small or not multiplies_bfloat16(like.device):
        return dtype
    return torch.bfloat16


@cache
def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16 products; emulated ones are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _AMPERE
    return device.type == "cpu" and _private_apis.cpu_multiplies_bfloat16()
