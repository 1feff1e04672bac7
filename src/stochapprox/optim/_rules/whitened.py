"""The whitened rule, for hidden matrices.

It orthogonalises Nesterov's momentum N, as Muon does. As in Shampoo, half of the factored second
moment's scaling aᵢ·bⱼ comes before and half after, where BCOS's step size for each output takes the
place of √aᵢ:

    M ← β·M + (1 − β)·G,    N = β·M + (1 − β)·G
    Wᵢⱼ = √(aᵢ·bⱼ)·Nᵢⱼ,    Dᵢⱼ = √bⱼ·orthogonalise(W)ᵢⱼ
    vᵢ ← β₂·vᵢ + (1 − β₂)·meanⱼ Dᵢⱼ²
    Xᵢⱼ ← (1 − αλ)·Xᵢⱼ − α·Dᵢⱼ / (√vᵢ + ε)

An output's first D that is not zero seeds its v. A matrix whose G is all zeros, such as an expert
that got no token, only decays: orthogonalising its stale momentum would move it at full speed for
hundreds of steps.

References
----------
V. Gupta, T. Koren and Y. Singer (2018), "Shampoo: Preconditioned Stochastic Tensor Optimization",
arXiv:1802.09568.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stochapprox.optim._distributed import owners, shards
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._rules import orthogonalise
from stochapprox.optim._rules.factored import Factored, by_output
from stochapprox.optim._rules.factored_moment import Matrices, Stack
from stochapprox.optim._rules.rule import Context

DIRECTION_MOMENT = "direction_moment"  # v


@dataclass(frozen=True, kw_only=True)
class Whitened(Factored):
    NAME = "whitened"
    STATE: ClassVar = Factored.STATE | {DIRECTION_MOMENT: by_output}
    MOMENTS = *Factored.MOMENTS, DIRECTION_MOMENT
    HAS_TEMPORARIES = True

    def plan(self, batch: Batch, context: Context) -> Step:
        example = batch.wholes[0]
        matrices = Matrices(self, batch, context, self._product_dtype(example))
        passes = matrices.passes
        orthogonalise_directions = _plan_orthogonalisation(matrices.stacks, example, context)

        def step(batch: Batch, k: Coefficients) -> None:
            passes.begin(batch, k)
            matrices.measure(passes.measure)
            passes.advance(takes_roots=True)  # r and c, and from them √a and √b
            passes.scale_momentum()  # M, and from it W
            orthogonalise_directions()
            matrices.measure(passes.measure_directions)
            passes.advance_outputs()  # v, and from it 1/(√v + ε) in place of √a
            passes.move()
            passes.end()

        return step

    def batch_key(self, param: Tensor) -> Hashable:
        return self._product_dtype(param)

    def takes_shards(self, param: Tensor) -> bool:
        """Rows travel to their matrix's owner within one process group."""
        return super().takes_shards(param) and len(shards.process_groups(param, "shards")) < 2

    def _product_dtype(self, param: Tensor) -> torch.dtype:
        outputs = max(map(len, self.layout.part_ranges(param.shape)))
        return orthogonalise.product_dtype(param, outputs, self.layout.sizes(param.shape)[2])


def _plan_orthogonalisation(
    stacks: list[Stack], example: Tensor, context: Context
) -> Callable[[], None]:
    backend, scratch, replicated = context
    if backend.plan_stacks and owners.process_count(example, replicated) == 1:
        directions = [stack.directions for stack in stacks]
        return backend.plan_stacks(directions, orthogonalise.MINIMAX, scratch)
    works = []
    for stack in stacks:
        work = backend.plan_orthogonalisation(orthogonalise.MINIMAX, scratch)
        works.append(owners.shared_out(work, example, stack.heights, replicated))

    def one_by_one() -> None:
        for (directions, _), orthogonalised in zip(stacks, works, strict=True):
            if (result := orthogonalised(directions)) is not directions:
                directions.copy_(result)

    return one_by_one
