"""BCOS along a transformed direction: d = P(m′) in mode "m", and otherwise P(g) replaces g.

P is Muon's orthogonalisation, or the user's own function. It sees whole parameters, so it runs
before any adapter, and its results travel with the batch.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stochapprox._modes import MODES
from stochapprox.optim._distributed import shards
from stochapprox.optim._kernels.backends import Backend
from stochapprox.optim._kernels.batch import Batch, Step, real_view
from stochapprox.optim._kernels.portable.coordinates import advance_momentum, effective_gradients
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._rules import orthogonalise
from stochapprox.optim._rules.coordinate import Coordinate
from stochapprox.optim._rules.rule import Context

SPECTRAL = "spectral"
CALLABLE = "callable"  # stands for a user's own direction, in a rule and in a checkpoint


@dataclass(frozen=True, kw_only=True)
class Transformed(Coordinate):
    direction: str

    HAS_TEMPORARIES = True

    def source(
        self, param: Tensor, grad: Tensor, momentum: Tensor | None, k: Coefficients
    ) -> Tensor:
        """What P receives: a new and whole tensor at working precision. Changes nothing.

        There is no `momentum` before the first step.
        """
        x, g = (real_view(shards.local(each)) for each in (param, grad))
        (source,) = effective_gradients([x], [g], k)
        if self.mode.after_transforming_momentum and momentum is not None:
            source.lerp_(real_view(shards.local(momentum)).to(source.dtype), k.beta)
        if param.is_complex():
            source = torch.view_as_complex(source)
        return shards.whole(shards.as_shard(source, param, param.shape))

    def plan(self, batch: Batch, context: Context) -> Step:
        """The directions take the gradients' place in the kernel."""
        mode = MODES[self.mode.after_transforming_momentum or self.mode_name]
        offsets = list(map(shards.real_offset, batch.wholes))

        def redirected(batch: Batch) -> Batch:
            state = {name: batch.state[name] for name in mode.state}
            return replace(batch, grads=batch.directions, state=state)

        kernel = self._plan_kernel(mode, redirected(batch), context)

        def step(batch: Batch, k: Coefficients) -> None:
            if self.mode.after_transforming_momentum:
                advance_momentum(batch, k, offsets)
            kernel(redirected(batch), k._replace(sign=1.0, coupled_decay=0.0))

        return step

    def describe(self) -> tuple[str, str]:
        return "own direction" if self.direction == CALLABLE else self.direction, ""

    def problem(self, param: Tensor) -> str | None:
        if self.direction != SPECTRAL or param.ndim > 1:
            return None
        return (
            f"has shape {tuple(param.shape)}, and the spectral direction needs a matrix: give it "
            "a group with direction=None, as param_groups(model, spectral=True) does"
        )

    def triton_obstacle(self) -> str | None:
        return "that kernel has no transformed directions"

    def stretches(self, param: Tensor) -> list[int]:
        return [1]  # the momentum advances outside the kernel


def spectral_directions(sources: list[Tensor], backend: Backend) -> list[Tensor]:
    """Equal shapes share their matrix products."""
    orthogonalised = backend.plan_orthogonalisation(orthogonalise.MUON, Scratch())
    by_shape = defaultdict(list)
    for source in sources:
        if source.numel():
            by_shape[source.shape].append(source)
    for shape, alike in by_shape.items():
        stack = torch.stack(alike).flatten(start_dim=2)
        dtype = orthogonalise.product_dtype(stack, len(stack[0]), shape[1:].numel())
        results = orthogonalised(stack.to(dtype).contiguous())
        for source, result in zip(alike, results, strict=True):
            source.copy_(result.view(shape))
    return sources
