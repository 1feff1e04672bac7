"""Compare a Triton program with the portable back end, before it may touch a user's weights."""

import warnings

import torch
from torch import Tensor

from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import is_rounded
from stochapprox.optim._plan.adapters import Route, adapted
from stochapprox.optim._rules.rule import Context, Numbers, UpdateRule
from stochapprox.optim._state import tensors

# Whole tiles that are aligned for wide loads, and ragged ones that are not.
_SHAPES = ((136, 320), (19, 13))
_STEPS = 2  # the first, and an ordinary one
# Of a tensor's largest element. In 16 or 8 bits, the two may round a value to different neighbours.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 0.1
# At these, every term of the formula shows.
_NUMBERS = Numbers(
    lr=0.5, beta=0.6, beta2=None, eps=0.1, decoupled_decay=0.4, coupled_decay=0.3, maximize=True
)

_failures: dict[tuple[object, ...], str | None] = {}
_warned: set[tuple[torch.device, str]] = set()


class UnverifiedKernelWarning(RuntimeWarning):
    pass


def failure(param: Tensor, rule: UpdateRule, warn: bool) -> str | None:
    """Why the variant for this parameter and this rule cannot be trusted, or None."""
    variant = param.device, param.dtype, rule.simplest()
    if variant not in _failures:
        if backends.capturing(param.device):
            return "a CUDA graph is being captured before the kernel's first use"
        try:
            _failures[variant] = _disagreement(*variant)
        except torch.OutOfMemoryError:  # which says nothing of the kernel
            raise
        except Exception as error:  # from Triton, its C compiler or the driver
            _failures[variant] = (
                f"the Triton kernel failed to run ({type(error).__name__}: {error})"
            )
    reason = _failures[variant]
    if reason and warn and (param.device, reason) not in _warned:
        _warned.add((param.device, reason))
        warnings.warn(
            f"BCOS takes its slower portable back end on {param.device}, because {reason}. "
            "Please report this, with the output of `stochapprox check`",
            UnverifiedKernelWarning,
            stacklevel=1,
        )
    return reason


def _disagreement(device: torch.device, dtype: torch.dtype, rule: UpdateRule) -> str | None:
    results = [_trial(backend, device, dtype, rule) for backend in ("triton", "portable")]
    # Temporaries may be in bfloat16.
    rounded = rule.HAS_TEMPORARIES or rule.codes or any(is_rounded(x.dtype) for x in results[0])
    tolerance = _ROUNDED_TOLERANCE if rounded else _TOLERANCE
    for actual, expected in zip(*results, strict=True):
        error = (actual.float() - expected.float()).abs().max()
        if not error <= tolerance * expected.float().abs().max():
            return "the Triton kernel disagrees with it on a small tensor"
    return None


@torch.no_grad()
def _trial(
    backend: str, device: torch.device, dtype: torch.dtype, rule: UpdateRule
) -> list[Tensor]:
    """The parameters and state after a few steps."""
    generator = torch.Generator("cpu").manual_seed(0)
    context = Context(backends.load(backend), Scratch(), replicated=False)
    results = []
    for shape in _SHAPES:
        drawn = torch.randn((1 + _STEPS, *shape), generator=generator, device="cpu")
        param, *grads = (each.to(device, dtype, copy=True) for each in drawn)
        state = tensors.new_state(param, rule)
        del state["step"]
        step = adapted(rule.plan, rule, Route.of(rule, backend, param, param), context, param)
        for count, grad in enumerate(grads):
            steps = torch.tensor(count, device=device) if context.backend.COUNTS_STEPS else count
            columns = {name: [tensor] for name, tensor in state.items()}
            step(Batch([param], [grad], columns, [steps], [param]), rule.coefficients(_NUMBERS))
        if rule.codes:
            results.append(rule.codes.read(state, param, backends.load("portable")))
            state = {name: state[name] for name in state if name not in rule.codes.TENSORS}
        results += [param, *state.values()]
    return results
