"""Compare a Triton program with the portable back end, before it may touch a user's weights."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from stochapprox.optim._formats.floats import Floats
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import is_rounded, working_dtype
from stochapprox.optim._plan.adapters import Route, adapted
from stochapprox.optim._plan.launch import Launch, ReadyLaunch
from stochapprox.optim._plan.looks import Looks, PortableLooks, TritonLooks
from stochapprox.optim._rules.automatic_rate import SAMPLE, RateEstimate
from stochapprox.optim._rules.coordinate import Coordinate
from stochapprox.optim._rules.rule import Context, Numbers, UpdateRule
from stochapprox.optim._state import tensors

Dtypes = tuple[torch.dtype, torch.dtype]  # of a parameter, and of its gradient

# Whole tiles that are aligned for wide loads, and ragged ones that are not.
_SHAPES = ((136, 320), (19, 13))
_STEPS = 2  # the first, and an ordinary one
# Of a tensor's largest element. In 16 or 8 bits, the two may round a value to different neighbours.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 0.1
# In bfloat16 each back end's orthogonalisation is about 5% off, in a way of its own.
_ITERATION_TOLERANCE = 0.25
# At these, every term of the formula shows.
_NUMBERS = Numbers(
    lr=0.5, beta=0.6, beta2=None, eps=0.1, decoupled_decay=0.4, coupled_decay=0.3, maximize=True
)
_DISAGREES = "the Triton kernel disagrees with it on a small tensor"

_failures: dict[tuple[object, ...], str | None] = {}
_warned: set[tuple[torch.device, str]] = set()


class UnverifiedKernelWarning(RuntimeWarning):
    pass


def failure(param: Tensor, rule: UpdateRule, warn: bool, accumulates: bool = False) -> str | None:
    """Why the binaries for this parameter and this rule cannot be trusted, or None.

    They depend on dtypes and on the rule. The programs read every size from a table.
    """
    grad_dtype = param.dtype if param.grad is None else param.grad.dtype
    dtypes = param.dtype, param.dtype if grad_dtype == param.dtype else working_dtype(param.dtype)
    return _verdict(warn, _disagreement, param.device, dtypes, rule.simplest(), accumulates)


def rate_failure(device: torch.device, dtype: torch.dtype) -> str | None:
    """The same, for the programs of the automatic rate."""
    return _verdict(True, _rate_disagreement, device, dtype)


def _verdict(
    warn: bool, trial: Callable[..., bool], device: torch.device, *settings: object
) -> str | None:
    variant = trial, device, *settings
    if variant not in _failures:
        if backends.capturing(device):
            return "a CUDA graph is being captured before the kernel's first use"
        try:
            with torch.no_grad():
                disagrees = trial(device, *settings)
            _failures[variant] = _DISAGREES if disagrees else None
        except torch.OutOfMemoryError:  # which says nothing of the kernel
            raise
        except Exception as error:  # from Triton, its C compiler or the driver
            _failures[variant] = (
                f"the Triton kernel failed to run ({type(error).__name__}: {error})"
            )
    reason = _failures[variant]
    if reason and warn and (device, reason) not in _warned:
        _warned.add((device, reason))
        warnings.warn(
            f"BCOS takes its slower portable back end on {device}, because {reason}. "
            "Please report this, with the output of `stochapprox check`",
            UnverifiedKernelWarning,
            stacklevel=1,
        )
    return reason


def _disagreement(
    device: torch.device, dtypes: Dtypes, rule: UpdateRule, accumulates: bool
) -> bool:
    plan = rule.plan_accumulation if accumulates else rule.plan
    ours, portable = (
        _trial(backend, device, dtypes, rule, plan) for backend in ("triton", "portable")
    )
    if rule.HAS_TEMPORARIES:
        return _differ(ours, portable, _ITERATION_TOLERANCE)
    rounded = rule.codes or any(is_rounded(x.dtype) for x in ours)
    return _differ(ours, portable, _ROUNDED_TOLERANCE if rounded else _TOLERANCE)


def _differ(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    return not all(
        (one.float() - other.float()).abs().max() <= tolerance * other.float().abs().max()
        for one, other in zip(actual, expected, strict=True)
    )


def _drawn(device: torch.device, dtypes: Dtypes, shape: tuple[int, ...]) -> list[Tensor]:
    """A parameter, and its gradients."""
    generator = torch.Generator("cpu").manual_seed(0)
    x, *grads = torch.randn((1 + _STEPS, *shape), generator=generator, device="cpu")
    return [
        x.to(device, dtypes[0], copy=True),
        *(g.to(device, dtypes[1], copy=True) for g in grads),
    ]


def _trial(
    backend: str, device: torch.device, dtypes: Dtypes, rule: UpdateRule, plan: Callable[..., Step]
) -> list[Tensor]:
    """The parameters and state after a few steps."""
    context = Context(backends.load(backend), Scratch(), replicated=False)
    results = []
    for shape in _SHAPES:
        param, *grads = _drawn(device, dtypes, shape)
        state = tensors.new_state(param, rule)
        del state["step"]
        step = adapted(plan, rule, Route.of(rule, backend, param, param), context, param)
        for count, grad in enumerate(grads):
            steps = torch.tensor(count, device=device) if context.backend.COUNTS_STEPS else count
            columns = {name: [tensor] for name, tensor in state.items()}
            step(Batch([param], [grad], columns, [steps], [param]), rule.coefficients(_NUMBERS))
        if rule.codes:
            results.append(rule.codes.read(state, param, backends.load("portable")))
            state = {name: state[name] for name in state if name not in rule.codes.TENSORS}
        results += [param, *state.values()]
    return results


def _rate_disagreement(device: torch.device, dtype: torch.dtype) -> bool:
    ours, portable = (_rate_trial(x, device, dtype) for x in (TritonLooks(device), PortableLooks()))
    return _differ(ours, portable, _TOLERANCE)


def _rate_trial(looks: Looks, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The rates, the decays and the sample, on a path down a constant slope."""
    param, grad, _ = _drawn(device, (dtype, dtype), _SHAPES[0])
    param.grad = grad
    rule = Coordinate(storage=Floats(dtype), mode_name="g")
    states = {param: tensors.new_state(param, rule)}
    launch = Launch(0, rule, "portable", [param], [states[param]], lambda *_: None)
    estimate = RateEstimate(rate_width=8.0, rate_usual=0.5, rate_distance=0.01)
    results = []
    for _ in range(1 + _STEPS):
        rate, decay = looks.begin(estimate)
        results += [torch.as_tensor(each, device=device).clone() for each in (rate, decay)]
        k = rule.coefficients(_NUMBERS._replace(lr=rate))
        looks.look([ReadyLaunch(launch, launch.batch([states[param]]), [], k)])
        param += grad
        estimate = looks.end(states)
    return [*results, *states[param][SAMPLE]]
