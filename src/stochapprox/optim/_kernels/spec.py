"""What the back ends agree on: a step's numbers, names of state, and the range of floats."""

from typing import NamedTuple

import torch
from torch import Tensor

MOMENTUM_SCALE = "momentum_scale"  # beside a momentum in 8 bits

# The state tensor of `signal_fraction`, and its entries: the number of steps in q so far, q (the
# slow average of mean(g²)), and the latest mean(m²).
SIGNAL = "signal"
SIGNAL_COUNT, GRAD_POWER, MOMENTUM_POWER, SIGNAL_LENGTH = range(4)
SIGNAL_MEMORY = 100  # q is the plain mean of this many steps, and then forgets at that rate


class Coefficients(NamedTuple):
    """The numbers of one step: x ← (1 − αλ)·x − gain·α·d, and each average ← old·it + new·term."""

    lr: float | Tensor  # a tensor only on an accelerator, where reading it would synchronise
    gain: float
    decoupled_decay: float | Tensor  # likewise
    coupled_decay: float
    sign: float  # of the gradient: −1 under `maximize`
    beta: float
    one_minus_beta: float
    beta2: float
    moment_old: float
    moment_new: float
    eps: float
    # From GradScaler, for Triton alone: what divides the gradients, and whether to skip.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    @property
    def adjusts_gradient(self) -> bool:
        return self.sign < 0 or self.coupled_decay != 0

    def seeding(self) -> "Coefficients":
        """With these, a step sets m = g and v = g², as the paper's first step does."""
        return self._replace(beta=0.0, one_minus_beta=1.0, moment_old=0.0, moment_new=1.0)


class Iteration(NamedTuple):
    """Of Newton and Schulz, as `_rules/orthogonalise.py` describes it."""

    steps: tuple[tuple[float, float, float], ...]  # a, b and c
    # Whether the bound is (Σσ⁸)^⅛, which costs no further product, or else (Σσ²)^½.
    has_tight_bound: bool


# For n ≤ m, a further step takes products worth (2m + n)·n² on X, and 4n³ on A alone.
OBLONG, LONGEST_RUN = 1.5, 3
# Of n²m. Up to this, PyTorch's calls take much of the time, and bfloat16's most of all.
SMALL_PRODUCT = 1 << 22

# Of the automatic rate, which `_rules/automatic_rate.py` describes.
SHORT_RUN = 100  # steps
# The gradient is looked at in every step at first, and then further and further apart.
LOOKS_PER_GAP, LONGEST_GAP = 24, 32
LEAST_LENGTH = 1e-30  # of s


def product_size(rows: int, columns: int) -> int:
    """n²m, where n fills at least a vector."""
    return max(min(rows, columns), 16) ** 2 * max(rows, columns)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic: never less than single precision."""
    return torch.promote_types(dtype, torch.float32)


def is_rounded(dtype: torch.dtype) -> bool:
    """Whether it is narrower than the arithmetic, and so is written by stochastic rounding."""
    return dtype.to_real().itemsize < 4


def negligible(dtype: torch.dtype) -> float:
    """The magnitude below which a value counts as zero, and the least denominator.

    Squares of smaller values are subnormal, which makes some processors many times slower.
    """
    return 1e-150 if dtype.to_real() == torch.float64 else 1e-18


def ceiling(dtype: torch.dtype) -> float:
    """What a larger gradient counts as, if it is finite, for a parameter of this dtype.

    The momentum and a sum of 10⁹ squares then stay finite too.
    """
    if dtype.to_real() == torch.float16:
        return torch.finfo(torch.float16).max
    return 2.0**490 if dtype.to_real() == torch.float64 else 2.0**49
