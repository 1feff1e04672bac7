# mypy: disable-error-code="untyped-decorator"
"""The iteration of `_rules/orthogonalise.py` on a batch's stacks, in as few calls as can be.

The products are cuBLAS's. Stacks with the same short side keep their A and F together, so only the
products with X are called for each stack. Every view is made once, and nothing is allocated.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Iteration, negligible
from stochapprox.optim._kernels.triton import launching
from stochapprox.optim._kernels.triton.common import at_least
from stochapprox.optim._kernels.triton.rounding import to_nearest, widened
from stochapprox.optim._private_apis import foreach

_TILE = tl.constexpr(2048)


def plan_stacks(stacks: list[Tensor], iteration: Iteration, scratch: Scratch) -> Callable[[], None]:
    assert iteration.has_tight_bound
    by_short_side = defaultdict(list)
    for stack in stacks:
        by_short_side[min(stack.shape[1:])].append(stack)
    plans = [_Stacks(alike, side, iteration, scratch) for side, alike in by_short_side.items()]

    def orthogonalise() -> None:
        for plan in plans:
            plan.orthogonalise()

    return orthogonalise


class _Stacks:
    def __init__(
        self, stacks: list[Tensor], side: int, iteration: Iteration, scratch: Scratch
    ) -> None:
        dtype, device = stacks[0].dtype, stacks[0].device
        counts, sizes = [len(x) for x in stacks], [x.numel() for x in stacks]
        count = sum(counts)
        self._steps, self._side = iteration.steps, side
        self._gram, self._factor = (
            scratch.vector(use, count * side**2, dtype, device).view(count, side, side)
            for use in ("gram", "factor")
        )
        self._gram_diagonal = self._gram.diagonal(0, 1, 2).unsqueeze(2)
        self._factor_diagonal = self._factor.diagonal(0, 1, 2)
        self._traces, self._norms = (
            scratch.vector(use, count, torch.float32, device).view(count, 1, 1)
            for use in ("traces", "norms")
        )
        self._stored = launching.as_stored(self._gram), launching.as_stored(self._factor)
        tiles = count * triton.cdiv(side**2, _TILE.value)
        self._finish_first_factor = launching.Launcher(finish_first_factor, tiles, device)

        # X goes back and forth between a stack and its twin.
        flat = scratch.vector("twins", sum(sizes), dtype, device).split(sizes)
        self._stacks = stacks
        self._twins = [twin.view(x.shape) for twin, x in zip(flat, stacks, strict=True)]
        shares = self._gram.split(counts), self._factor.split(counts)
        self._products = [
            [_products(*each) for each in zip(sources, targets, *shares, strict=True)]
            for sources, targets in ((stacks, self._twins), (self._twins, stacks))
        ]

    def orthogonalise(self) -> None:
        gram, factor = self._gram, self._factor
        for number, (a, b, c) in enumerate(self._steps):
            products = self._products[number % 2]
            for (left, right, own_gram), _ in products:
                torch.bmm(left, right, out=own_gram)
            if number:
                torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=factor)
                self._factor_diagonal.add_(a)
            else:
                self._first_factor(a, b, c)
            for _, (left, right, next_x) in products:
                torch.bmm(left, right, out=next_x)
        if len(self._steps) % 2:
            foreach.copy_(self._stacks, self._twins)

    def _first_factor(self, a: float, b: float, c: float) -> None:
        traces, norms = self._traces, self._norms
        torch.sum(self._gram_diagonal, 1, keepdim=True, dtype=traces.dtype, out=traces)
        unit = self._gram.div_(traces.clamp_min_(negligible(traces.dtype) ** 2))
        square = torch.bmm(unit, unit, out=self._factor)
        torch.linalg.vector_norm(square, dim=(1, 2), keepdim=True, dtype=norms.dtype, out=norms)
        self._finish_first_factor(*self._stored, traces, norms, self._side, a, b, c)


Product = tuple[Tensor, Tensor, Tensor]  # left, right and result


def _products(x: Tensor, next_x: Tensor, gram: Tensor, factor: Tensor) -> tuple[Product, Product]:
    """Those that give A, and the next X."""
    if x.shape[1] > x.shape[2]:
        return (x.mT, x, gram), (x, factor, next_x)
    return (x, x.mT, gram), (factor, x, next_x)


@triton.jit(do_not_specialize=["side"])
def finish_first_factor(
    units: tl.tensor,
    squares: tl.tensor,
    traces: tl.tensor,
    norms: tl.tensor,
    side: tl.tensor,
    a: float,
    b: float,
    c: float,
) -> None:
    """Over U², write the first F, as in `portable/orthogonalise.py`. One program per tile."""
    size = side.to(tl.int64) * side
    tiles = (size + (_TILE - 1)) // _TILE
    matrix = tl.program_id(0) // tiles
    places = tl.program_id(0) % tiles * _TILE + tl.arange(0, _TILE)
    inside = places < size
    unit = widened(tl.load(units + matrix * size + places, inside, other=0))
    square = widened(tl.load(squares + matrix * size + places, inside, other=0))
    largest = at_least(tl.sqrt(tl.load(norms + matrix)), 1 / side)
    diagonal = tl.where(places % (side + 1) == 0, a * largest, 0.0)
    scale = 1 / (largest * tl.sqrt(largest) * tl.sqrt(tl.load(traces + matrix)))
    factor = (diagonal + b * unit + c / largest * square) * scale
    tl.store(squares + matrix * size + places, to_nearest(factor, squares), inside)
