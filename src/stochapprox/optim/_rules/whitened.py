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

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from stochapprox.optim._distributed import owners, shards
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.spec import Coefficients, negligible
from stochapprox.optim._private_apis import foreach
from stochapprox.optim._rules import orthogonalise
from stochapprox.optim._rules.factored import Factored, by_output
from stochapprox.optim._rules.factored_moment import Matrices
from stochapprox.optim._rules.rule import Context

DIRECTION_MOMENT = "direction_moment"  # v


@dataclass(frozen=True, kw_only=True)
class Whitened(Factored):
    NAME = "whitened"
    STATE: ClassVar = Factored.STATE | {DIRECTION_MOMENT: by_output}
    HAS_TEMPORARIES = True

    def plan(self, batch: Batch, context: Context) -> Step:
        example = batch.wholes[0]
        matrices = Matrices(self, batch, context, self._product_dtype(example))
        passes, scales = matrices.passes, matrices.scales
        work = partial(orthogonalise.orthogonalised, iteration=orthogonalise.MINIMAX)
        stacks = [
            (directions, owners.shared_out(work, example, heights, context.replicated))
            for directions, heights in matrices.stacks
        ]
        mean_squares = matrices.squares[: matrices.outputs]
        v = output_scales = scales[: matrices.outputs]  # one turns into the other
        forms = [moment.shape for moment in batch.state[DIRECTION_MOMENT]]
        v_by_param = list(map(Tensor.view, v.split([form.numel() for form in forms]), forms))
        least = negligible(v.dtype) ** 2

        def step(batch: Batch, k: Coefficients) -> None:
            passes.begin(batch, k)
            matrices.measure(passes.measure)
            passes.advance()
            scales.sqrt_()
            passes.scale_momentum()
            for directions, orthogonalised in stacks:
                directions.copy_(orthogonalised(directions))

            output_scales.fill_(1)
            matrices.measure(passes.measure_directions)
            foreach.copy_(v_by_param, batch.state[DIRECTION_MOMENT])
            averaged = (mean_squares - v).mul_(k.moment_new).add_(v)
            torch.where(v > least, averaged, mean_squares, out=v)
            v.clamp_min_(least)
            foreach.copy_(batch.state[DIRECTION_MOMENT], v_by_param)
            output_scales.sqrt_().add_(k.eps).reciprocal_()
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
