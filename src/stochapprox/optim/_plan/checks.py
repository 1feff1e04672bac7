"""Check one group's parameters, gradients and state, with errors that name the parameter."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stochapprox.optim import _private_apis, _settings
from stochapprox.optim._distributed import shards
from stochapprox.optim._formats.floats import Floats
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.spec import working_dtype
from stochapprox.optim._plan import trial
from stochapprox.optim._roles.layout import USE_FSDP2
from stochapprox.optim._rules.rule import UpdateRule
from stochapprox.optim._settings import Group, describe_param, has_hidden_rule
from stochapprox.optim._state import tensors
from stochapprox.optim._state.tensors import State

_TRAINABLE = torch.bfloat16, torch.float16, torch.float32, torch.float64
# Before this version, the pinned memory that a graph uploads from could be reused under it.
_KEEPS_PINNED_MEMORY = "2.11"


def check_shapes_are_visible(groups: list[Group]) -> None:
    """A wrapper that flattens the parameters would silently turn a recipe off."""
    asking = [group for group in groups if has_hidden_rule(group) and group["params"]]
    shaped = (is_lazy(x) or x.ndim > 1 for group in asking for x in group["params"])
    if asking and not any(shaped):
        raise ValueError(
            f"direction={asking[0]['direction']!r} needs matrices, and every parameter is a "
            f"vector. If a wrapper has flattened them, {USE_FSDP2}; otherwise leave out direction"
        )


def rules_and_backends(groups: list[Group]) -> set[tuple[UpdateRule, str]]:
    checkers = map(GroupChecker, groups, range(len(groups)))
    return {pair for checker in checkers for pair in checker.rules_and_backends()}


def kernels_skip_overflows(groups: list[Group]) -> bool:
    """Whether they can do all of GradScaler's work. Shards share an overflow only through it."""
    params = [param for group in groups for param in group["params"]]
    if any(shards.is_sharded(x) or _private_apis.flattened_by_fsdp(x) for x in params):
        return False
    if any(x.grad is not None and x.grad.is_sparse for x in params):
        return False
    used = rules_and_backends(groups)
    return bool(used) and all(
        backend == "triton" and rule.skips_overflows and not rule.codes for rule, backend in used
    )


class GroupChecker(NamedTuple):
    """Each method returns what a kernel can use, or raises. None changes its arguments."""

    group: Group
    position: int  # among the groups

    def rules_and_backends(self) -> set[tuple[UpdateRule, str]]:
        """Check the settings, and the parameters that may take a step."""
        structure, _ = _settings.read(self.group, self.position)
        return {
            (rule, self.backend(param, rule))
            for param, rule in _settings.rules(self.group, structure).items()
            if param.requires_grad or param.grad is not None
        }

    def backend(self, param: Tensor, rule: UpdateRule) -> str:
        """The back end that will step `param`."""
        self._check_param(param, rule)
        requested: str = self.group["backend"]
        backend = backends.fused_backend(param) if requested == "auto" else requested
        obstacle = backends.obstacle(backend, shards.local(param))
        if backend == "triton":
            obstacle = rule.triton_obstacle() or obstacle
            obstacle = obstacle or trial.failure(param, rule, warn=requested == "auto")
        if obstacle and requested != "auto":
            raise self._error(
                param,
                f"cannot run on backend={requested!r}, because {obstacle}: use backend='auto'",
            )
        return "portable" if obstacle else backend

    def check_accumulating_kernels(self) -> None:
        """They are other binaries than the step's, and so need a trial of their own."""
        structure, _ = _settings.read(self.group, self.position)
        for param, rule in _settings.rules(self.group, structure).items():
            is_on_triton = param.requires_grad and self.backend(param, rule) == "triton"
            if is_on_triton and (reason := trial.failure(param, rule, False, accumulates=True)):
                problem = f"cannot accumulate, because {reason}: use backend='portable'"
                raise self._error(param, problem, RuntimeError)

    def check_capture(self, param: Tensor, backend: str, makes_state: bool) -> None:
        """A graph replays what the device did, so the host must have had nothing to decide."""
        if not backends.capturing(param.device):
            return
        if not backends.load(backend).COUNTS_STEPS:
            problem = "runs on the portable back end, which a CUDA graph cannot capture"
            raise self._error(param, f"{problem}: call step() outside the graph", RuntimeError)
        if makes_state:
            raise RuntimeError(
                "a CUDA graph would reset BCOS's new state at every replay: take one ordinary "
                "step() after building or loading the optimizer, and then capture"
            )
        if param.is_cuda and torch.__version__ < _KEEPS_PINNED_MEMORY:
            raise RuntimeError(
                f"a CUDA graph can capture BCOS's step only from PyTorch {_KEEPS_PINNED_MEMORY}: "
                "upgrade, or call step() outside the graph"
            )

    def check_gradient(self, param: Tensor, grad: Tensor, rule: UpdateRule) -> None:
        if grad.layout != torch.strided:
            self._check_sparse(param, grad, rule)
        if grad.shape != param.shape or grad.device != param.device:
            raise self._error(
                param,
                f"has shape {tuple(param.shape)} on {param.device}, but its gradient has shape "
                f"{tuple(grad.shape)} on {grad.device}: call zero_grad() after changing it",
            )
        self._check_memory(param, [param] if grad.is_sparse else [param, grad])

    def state(self, param: Tensor, state: State | None, rule: UpdateRule, backend: str) -> State:
        if state and not backends.load(backend).COUNTS_STEPS:
            state = tensors.counted_on_host(state)
        if not state or tensors.unseeded(state):
            return tensors.new_state(param, rule)
        if reason := tensors.mismatch(state, param, rule):
            raise self._error(
                param,
                f"no longer fits its state: {reason}. Undo the change, or start it afresh with "
                "`del optimizer.state[parameter]`",
            )
        self._check_memory(param, [each for each in state.values() if isinstance(each, Tensor)])
        if tensors.matches_layout(state, param, rule):
            return state
        return tensors.refitted(state, param, rule)

    def user_direction(self, param: Tensor, source: Tensor) -> Tensor:
        direction = self.group["direction"](source)
        if not isinstance(direction, Tensor):
            found = type(direction).__name__
        elif direction.layout != torch.strided:
            found = "a sparse tensor"
        elif direction.shape != param.shape:
            found = f"shape {tuple(direction.shape)}"
        else:
            # A copy, because the callable may reuse one buffer for every parameter. Its layout must
            # not differ from one step to the next.
            return torch.empty_like(source).copy_(direction)
        raise self._error(
            param,
            f"got {found} from the direction callable: return a dense tensor of shape "
            f"{tuple(param.shape)}",
        )

    def _check_sparse(self, param: Tensor, grad: Tensor, rule: UpdateRule) -> None:
        is_taken = rule.takes_sparse_gradients or rule.densifies_gradients
        if not (is_taken and grad.is_sparse) or shards.is_sharded(param):
            raise self._error(
                param,
                "has a sparse gradient, which only mode='adam' and the matrix rules take, in COO "
                "layout and unsharded: use DropInBCOS, or build the layer with sparse=False",
                RuntimeError,
            )
        if backends.capturing(param.device):
            raise self._error(
                param, "has a sparse gradient, which a CUDA graph cannot capture", RuntimeError
            )

    def _check_memory(self, param: Tensor, needed: list[Tensor]) -> None:
        if any(x.numel() and not x.untyped_storage().nbytes() for x in map(shards.local, needed)):
            problem = "has a tensor whose storage has been freed: restore it before step()"
            raise self._error(param, problem, RuntimeError)

    def _check_param(self, param: Tensor, rule: UpdateRule) -> None:
        if param.layout != torch.strided:
            raise self._error(param, "is sparse: store it as a dense tensor")
        if param.dtype.to_real() not in _TRAINABLE:
            raise self._error(param, f"is {param.dtype}: train it in 16 or more floating bits")
        if rule.storage != Floats(param.dtype) and working_dtype(param.dtype) != torch.float32:
            raise self._error(
                param,
                f"is {param.dtype}, and state_dtype is for real weights of 16 or 32 bits: give it "
                "a group with state_dtype=None",
            )
        if param.is_conj() or param.is_neg():
            raise self._error(param, "is a conjugate or negated view: clone() it")
        if _is_expanded(param):
            raise self._error(param, "is expanded, so its elements share memory: clone() it")
        if has_hidden_rule(self.group) and _private_apis.flattened_by_fsdp(param):
            raise self._error(
                param, f"has no shape to whiten. If a wrapper has flattened it, {USE_FSDP2}"
            )
        if problem := rule.problem(param):
            raise self._error(param, problem)

    def _error(self, param: Tensor, problem: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"{describe_param(self.group, self.position, param)} {problem}")


def _is_expanded(param: Tensor) -> bool:
    axes = zip(param.shape, param.stride(), strict=True)
    return not param.is_contiguous() and any(size > 1 and not stride for size, stride in axes)
