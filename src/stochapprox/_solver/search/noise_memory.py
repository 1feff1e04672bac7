"""How much the noise remembers, as when the oracle is a Markov chain.

The iterates follow the noise, so a regression on them divides the true slope by the noise's
correlation time: its long-run variance over its variance. That time is 1 for independent draws.
"""

import math

import numpy as np

from stochapprox._arguments import Array

# Rows of `sums`, for the Newton steps u: Σu and Σu² over the window, and Σu over the open block.
TOTAL, SQUARES, BLOCK = range(3)
_BLOCK_RELAXATIONS = 0.3  # over so short a time, the field's own pull takes 3% off the estimate
_SHORTEST_TIME = 1 / 8  # of antithetic noise. Steps that overshoot look like still shorter ones
_CHANCE = 2  # standard errors


class NoiseMemory:
    """Batch means, with differences between neighbouring blocks so that a drift cancels."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        size = math.prod(shape)
        self.sums = np.zeros((3, size))
        self.block_length = 1
        self.block_end = 0  # the step that closes the open block
        self.previous_block: Array | None = None
        self.differences = np.zeros(size)  # squared, and summed over the window
        self.blocks = 0  # how many such differences
        self.ratios = np.zeros(size)  # each window's estimate times its blocks, summed
        self.weight = 0.0

    def close_block(self, step: int) -> None:
        block = self.sums[BLOCK].copy()
        if self.previous_block is not None:
            self.differences += np.square(block - self.previous_block)
            self.blocks += 1
        self.previous_block = block
        self.sums[BLOCK] = 0
        self.block_end = step + self.block_length

    def close_window(self, step: int, count: int, rate: float) -> None:
        """The window had `count` steps."""
        variance = self.sums[SQUARES] / count - np.square(self.sums[TOTAL] / count)
        ratios = self.differences / (2 * self.block_length * variance)
        discount = 1 - count / step
        self.ratios = discount * self.ratios + np.where(np.isfinite(ratios), ratios, self.blocks)
        self.weight = discount * self.weight + self.blocks
        self.sums[:] = 0
        self.differences[:] = 0
        self.blocks = 0
        self.previous_block = None
        self.block_length = max(round(_BLOCK_RELAXATIONS / rate), 2)
        self.block_end = step + self.block_length

    def correlation_time(self) -> Array:
        """For each coordinate. An estimate within chance of 1 is 1."""
        if not self.weight:
            return np.ones(self.shape)
        logarithm = np.log(np.maximum(self.ratios / self.weight, _SHORTEST_TIME))
        chance = _CHANCE**2 * 3 / self.weight  # a difference shares its blocks with two others
        beyond_chance = np.sqrt(np.maximum(logarithm**2 - chance, 0))
        return np.exp(np.sign(logarithm) * beyond_chance).reshape(self.shape)
