"""The automatic rate, and the weight decay that follows it.

In a convex problem, gradients that keep pointing along the path from the start x₀ show that a
solution is far away. Prodigy makes that a lower bound b on the distance, and takes b as the rate.
Here b comes from a sample of the coordinates, and if it is less than u, the usual rate for hidden
matrices of this width, the two meet halfway. With ρ the first length of their rows, and
ĝ = g/‖gain·g‖₁:

    u = min(1, 5ρ)² / (8·√width)
    rᵢ ← rᵢ + α·d·ĝᵢ·(x₀ − x)ᵢ,    sᵢ ← sᵢ + α·d·gain·ĝᵢ
    b = (Σrᵢ − its standard error) / ‖s‖₁
    d ← max(d, b, √(b·u)),    from d = u/128

After t steps, the rate α follows from the group's `lr`, and the hidden matrices have the decay λ:

    α = lr·d / (1 + t/100)^⅓,    λ = width·d·u/(d + u) / (1 + t/100)^⅓

- ĝ has one length, so that a wild batch counts as any other, and the loss's units do not matter.
- Without the standard error, the sample's noise lengthens the steps, which then adds to that noise.
- b alone grows too slowly where gradients are noisy, as in a fine-tune, and ends too low on a wide
  model. The geometric mean climbs at once, yet stays low if there is nothing to learn.
- Weights that start far smaller than usual may be in other units, as a SIREN's are.
- The best fixed rate falls with about the cube root of a run's length.
- Steps of length α and this decay balance at weights of a size 1/√width. A d beyond u means that
  the weights have far to go, so the decay stops growing there, and no other parameter has any.

References
----------
K. Mishchenko and A. Defazio (2024), "Prodigy: An Expeditiously Adaptive Parameter-Free Learner",
arXiv:2306.06101.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stochapprox.optim._kernels.spec import LEAST_LENGTH, LONGEST_GAP, LOOKS_PER_GAP, SHORT_RUN

SAMPLE = "rate_sample"  # in a parameter's state: x₀, s and r of its sampled coordinates, as rows
SAMPLE_ROWS = 3

_USUAL_SPECTRAL_STEP = 1 / 8  # a whitened step of length α has a spectral norm of about α·√width
_SHORTEST_USUAL_ROW = 0.2  # PyTorch's rows start at 0.58, and GPT-2's at 0.02·√inputs
_FIRST_SHARE = 1 / 128
_MOST_EXPANSION = 8  # of an MLP's block: Gemma's


class RateEstimate(NamedTuple):
    """By their keys in the first parameter group. `CHANGING` ones may be tensors on a device."""

    rate_steps: Any = 0  # t
    rate_looked_at: Any = 0  # the t of the latest look
    rate_elements: int = 0  # that were trainable at t = 0
    rate_width: float = 0.0  # 0 until the first step
    rate_usual: Any = 0.0  # u
    rate_distance: Any = 0.0  # d

    def as_numbers(self) -> "RateEstimate":
        """It waits for the device."""
        numbers: list[Any] = [each.item() if isinstance(each, Tensor) else each for each in self]
        return RateEstimate(*numbers)

    @property
    def rate(self) -> Any:
        """α, for an `lr` of 1."""
        return self.rate_distance * (1 + self.rate_steps / SHORT_RUN) ** (-1 / 3)

    @property
    def decay_per_rate(self) -> Any:
        return self.rate_width * self.rate_usual / (self.rate_distance + self.rate_usual)

    @property
    def steps_unseen(self) -> Any:
        """With the coming one."""
        return self.rate_steps + 1 - self.rate_looked_at

    @property
    def looks_now(self) -> Any:
        return self.steps_unseen >= min(1 + self.rate_looked_at // LOOKS_PER_GAP, LONGEST_GAP)


CHANGING: dict[str, Any] = {
    "rate_steps": torch.int64,
    "rate_looked_at": torch.int64,
    "rate_usual": torch.float32,
    "rate_distance": torch.float32,
}


class Look(NamedTuple):
    """One step's sample. Each field has an entry for each coordinate."""

    weights: Tensor  # x, before the step
    gradients: Tensor
    rates: Tensor  # α, with the sign of descent
    gains: Tensor
    stands_for: Tensor  # so many coordinates


def widths(shapes: list[tuple[int, int]]) -> list[int]:
    """Each matrix's shorter side, or for a factor of a low-rank product, its longer one.

    LoRA's two factors step a layer of the model's full width, however low their rank. A rank is
    a size that one matrix narrows to, and another widens from, by more than an MLP's blocks do.
    """
    ranks = {outputs for outputs, inputs in shapes if inputs > _MOST_EXPANSION * outputs}
    ranks &= {inputs for outputs, inputs in shapes if outputs > _MOST_EXPANSION * inputs}
    return [max(shape) if min(shape) in ranks else min(shape) for shape in shapes]


def first_estimate(width: float, row_length: Tensor) -> RateEstimate:
    """A length of NaN says that the weights have none to go by."""
    units = (row_length / _SHORTEST_USUAL_ROW).nan_to_num(1).clamp_max(1)
    usual = as_kept(units.square() * _USUAL_SPECTRAL_STEP / math.sqrt(width))
    return RateEstimate(rate_width=width, rate_usual=usual, rate_distance=_FIRST_SHARE * usual)


def as_kept(number: Tensor) -> Any:
    return number.item() if number.is_cpu else number


def next_distance(estimate: RateEstimate, look: Look, sample: Tensor) -> Tensor:
    """Add the look into `sample`, which is all zeros at first, and return the new d."""
    start, s, r = sample
    d = estimate.rate_distance
    g = look.gradients * look.stands_for
    g = (g / g.abs().dot(look.gains)).nan_to_num_(0, 0, 0)
    g *= look.rates * (estimate.steps_unseen / d)
    torch.where(s == 0, look.weights, start, out=start)  # until a coordinate has had a gradient
    r += (g * (start - look.weights)).nan_to_num_(0, 0, 0)  # a mask's weights may be infinite
    s.addcmul_(g, look.gains)
    error = r.square().dot(1 - 1 / look.stands_for).sqrt_()
    bound = (r.sum() - error) / (s.abs().sum() + LEAST_LENGTH)
    halfway: Tensor = (bound * estimate.rate_usual).clamp_min_(0).sqrt_()
    grown = halfway.maximum(bound).clamp_min_(d)
    sample[1:] *= (d / grown).square_()  # r and s are kept in units of d², to stay within float32
    return grown
