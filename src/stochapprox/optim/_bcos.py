"""The BCOS optimizer."""

from collections.abc import Callable
from typing import Any, Literal, Never, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from stochapprox._modes import lists_modes
from stochapprox.optim import _interrupts, _summary
from stochapprox.optim._kernels import backends
from stochapprox.optim._momentum_setting import MomentumSetting
from stochapprox.optim._plan.checks import (
    GroupChecker,
    check_shapes_are_visible,
    kernels_skip_overflows,
)
from stochapprox.optim._plan.planner import Planner, ReadyStep
from stochapprox.optim._private_apis import FusedUnscaling
from stochapprox.optim._release import release as releasing
from stochapprox.optim._release.release import GradientRelease, active_release
from stochapprox.optim._settings import (
    USE_DROP_IN,
    Group,
    check_initial_rate,
    describe_param,
    has_hidden_rule,
    read_numbers,
    read_structure,
)
from stochapprox.optim._state import checkpoint as checkpoints
from stochapprox.optim._state.tensors import State, unseeded
from stochapprox.optim._wrappers import unwrapped

Loss = TypeVar("Loss")

_ADAMW_KEYWORDS = ("betas", "amsgrad", "foreach", "capturable", "differentiable", "fused")
_PUBLISHED_EPS = 1e-6
_CUDA = torch.device("cuda")


@lists_modes
class BCOS(FusedUnscaling, Optimizer):
    """Stochastic approximation with block-coordinate optimal stepsizes.

    Each block of a parameter x moves by x ← (1 − αλ)·x − γ·d. The mode chooses a direction d, an
    estimate v of the mean of d² over the block, and from v the step size γ. With g the gradient, m
    the previous momentum and m′ = β·m + (1 − β)·g, the default mode "c" has

        d = m′,   v = β₂·m² + (1 − β₂)·g²,   γ = α / (√v + ε)

    and so stores m alone. A parameter's first gradient seeds m and v. Every argument but `params`
    can also be set per parameter group.

    Parameters
    ----------
    params : iterable
        Tensors, (name, tensor) pairs or parameter groups; see `param_groups`.
    lr : float or Tensor
        The learning rate α. At small batches, a quarter to a sixth of AdamW's.
    beta : float
        β, in [0, 1). A scheduler that cycles momentum writes the group's "momentum", which then
        takes its place.
    beta2 : float, optional
        β₂, in [0, 1). Each mode has its own default: that of "c" is β·(2 − β).
    eps : float, optional
        ε, in the gradient's units. By default 10⁻⁶, as published, but 0 if any group is whitened
        or factored: the recipe's run then does not depend on the scale of the loss.
    weight_decay : float
        λ.
    decoupled_weight_decay : bool
        If False, λ·x is added to the gradient in place of the factor 1 − αλ.
    maximize : bool
        Climb the objective.
    mode : str
        The manual's table of modes gives each one's formula, and the arguments that it refuses.
        So does ``help(BCOS)``.
    block : {"coordinate", "row", "tensor"} or int
        Which elements share one v. A row is a slice along the first axis. A length counts
        elements in row-major order, and the last block may be short.
    signal_fraction : bool
        Multiply each tensor's step by √min(1, mean(m²)/q) as of its previous step, where q is a
        slow average of mean(g²). Steps shrink where noise dominates, and AdamW's own learning
        rate then suits.
    direction : {"whitened", "spectral"} or callable, optional
        "whitened" is the recipe for training from scratch; see `param_groups`. Each hidden matrix
        steps along its Nesterov momentum, divided by the root of a factored second moment and then
        orthogonalised. Vectors keep `mode` and `block`. If parameters come with names, these tell
        embeddings, heads and fused weights apart; `summary` shows what was recognised.

        The others are a transform P, so that d = P(m′) in mode "m", and otherwise P(g) replaces g.
        "spectral" orthogonalises a matrix, as Muon does. A callable takes and returns a tensor of
        the parameter's shape.
    state_dtype : {None, "int8", "bfloat16", "float32"}, or that torch.dtype
        The dtype of m, and of a coordinate-wise v. By default the parameter's, but v is never
        float16. Arithmetic has at least 32 bits; what is stored in fewer is rounded stochastically.
        "int8" keeps m in 1.03 bytes an element, and a coordinate-wise v in bfloat16.
    backend : {"auto", "cpu", "triton", "portable"}
        "cpu" and "triton" are the fused kernels, for the CPU and for CUDA. "portable" runs
        anywhere. "auto" takes the first of these that applies to each parameter.
    replicated : bool
        Promise that every process steps these same parameters on the same gradients, as under
        DistributedDataParallel. Each whitened matrix is then orthogonalised by one of them.

    Attributes
    ----------
    backends_used : tuple of str
        The back ends that ran in the latest step.

    References
    ----------
    T. Jiang and L. Xiao (2025), "Stochastic Approximation with Block Coordinate Optimal
    Stepsizes", arXiv:2507.08963. `signal_fraction` restores a factor that their practical
    algorithms fold into α.

    I. Loshchilov and F. Hutter (2019), "Decoupled Weight Decay Regularization", arXiv:1711.05101.

    Examples
    --------
    >>> import torch
    >>> from stochapprox.optim import BCOS, param_groups
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = BCOS(param_groups(model), lr=1e-3)
    >>> model(torch.ones(8, 4)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.backends_used
    ('cpu',)
    """

    backends_used: tuple[str, ...] = ()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        beta: float = 0.9,
        *,
        beta2: float | None = None,
        eps: float | None = None,
        weight_decay: float = 0.1,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        mode: str = "c",
        block: Literal["coordinate", "row", "tensor"] | int = "coordinate",
        signal_fraction: bool = False,
        direction: str | Callable[[Tensor], Tensor] | None = None,
        state_dtype: torch.dtype | str | None = None,
        backend: Literal["auto", "cpu", "triton", "portable"] = "auto",
        replicated: bool = False,
        **refused: Never,
    ) -> None:
        if refused:
            name = next(iter(refused))
            hint = f", which is AdamW's. {USE_DROP_IN}" if name in _ADAMW_KEYWORDS else ""
            raise TypeError(f"BCOS got an unexpected keyword argument {name!r}{hint}")
        given: Any = params if isinstance(params, Tensor) else list(params)
        groups = [each for each in given if isinstance(each, dict)]
        if eps is None:
            asked = [{"direction": direction}, *groups]
            is_recipe = any(has_hidden_rule(each) or each.get("factored") for each in asked)
            eps = 0.0 if is_recipe else _PUBLISHED_EPS
        defaults = {
            "lr": lr,
            "beta": beta,
            "beta2": beta2,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "mode": mode,
            "block": block,
            "signal_fraction": signal_fraction,
            "direction": direction,
            "state_dtype": state_dtype,
            "backend": backend,
            "momentum": beta,  # schedulers cycle it only if they find it among the defaults
        }
        if replicated is not False:  # a distributed load asks old checkpoints for every key
            defaults["replicated"] = replicated
        self._set_up(given, defaults)

    def _set_up(self, params: ParamsT, defaults: Group) -> None:
        read_structure(defaults)
        read_numbers({name: value for name, value in defaults.items() if name != "momentum"})
        check_initial_rate(defaults["lr"])
        self._start_afresh()
        super().__init__(params, defaults | {"format_version": checkpoints.FORMAT_VERSION})
        check_shapes_are_visible(self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, with settings of its own. A refused group changes nothing."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        self._check_new_group(param_group)
        group = dict(param_group)
        index = len(self.param_groups)
        # PyTorch normalises the group; shown no others, it lets named and unnamed groups mix.
        existing = self.param_groups
        self.param_groups = []
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = existing
        if "momentum" not in param_group:
            group.pop("momentum", None)
        _drop_repeats(group)
        GroupChecker(group, index).rules_and_backends()
        check_initial_rate(group["lr"])
        taken = {param for other in existing for param in other["params"]}
        if repeated := [param for param in group["params"] if param in taken]:
            raise ValueError(
                f"{describe_param(group, index, repeated[0])} appears in more than one parameter "
                "group: list it once, even if it is tied"
            )
        param_group.update(group)
        self.param_groups.append(param_group)
        self._momentum_setting.update(self.param_groups)

    def _check_new_group(self, group: Group) -> None:
        """As the user gave it, before the defaults fill it in."""
        if has_hidden_rule(self.defaults) and "param_names" in group and "direction" not in group:
            direction = self.defaults["direction"]
            raise ValueError(
                f"these groups were made without the {direction} direction, and do not say which "
                f"matrices are hidden: pass direction={direction!r} to param_groups, not to BCOS"
            )

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Step every parameter that has a gradient, after calling `closure` if one is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all_groups()
        return loss

    def summary(self) -> str:
        """A table of each parameter's rule and weight decay, to print."""
        return _summary.of_groups(self.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in any optimizer. It cannot take back gradients that have been released."""
        super().zero_grad(set_to_none)
        if release := active_release(unwrapped(self)):
            release._on_zero_grad()

    def release_gradients(self, *, accumulate: bool = False, clip: bool = False) -> GradientRelease:
        """From now on, use each gradient as it arrives in the backward pass, and free it.

        The loop stays as it is: call `step()` after `backward()`, and a scheduler after that. The
        gradients never all exist at once, so whatever reads them all cannot work. Clipping by the
        global norm, GradScaler and DistributedDataParallel are refused.

        Parameters
        ----------
        accumulate : bool
            Allow several backward passes before each `step()`. Their gradients are added into the
            state, and the weights move in `step()`. The momentum is the whole batch's, and the
            second moment an estimate.
        clip : bool
            Shorten each gradient to at most 1.05 times its own tensor's usual norm (AdaGC).

        Returns
        -------
        handle
            Its `remove()` ends the release. It is also a context manager.

        Examples
        --------
        >>> import torch
        >>> x = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer = BCOS([x], lr=0.5, eps=0)
        >>> with optimizer.release_gradients():
        ...     x.sum().backward()
        ...     optimizer.step()
        >>> x.tolist(), x.grad
        ([-0.5, -0.5], None)
        """
        return release_gradients(self, accumulate=accumulate, clip=clip)

    def _unscales_in_kernel(self) -> bool:
        """The Triton kernel can. But step hooks would see scaled gradients and skipped steps."""
        if active_release(self):
            return True  # so that step() hears of the scaler, and refuses it
        can = self._planner.remembered(kernels_skip_overflows, self.param_groups)
        return can and not self._may_have_step_hooks()

    # Under torch.compile the step stays one fused call, which no change of setting recompiles.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_all_groups(self) -> None:
        grad_scale, found_inf = self._scaler_values()
        if found_inf is not None and active_release(self):
            raise RuntimeError(
                "GradScaler cannot work with release_gradients(): the backward pass has already "
                "stepped on scaled gradients. Start again in bfloat16, which needs no scaler"
            )
        self._momentum_setting.update(self.param_groups)
        planner = self._planner_for_now()
        with torch.set_grad_enabled(False):
            step = planner.prepare(self.param_groups, self.state)
            if found_inf is not None and self._unscales_in_kernel():
                step.unscale(grad_scale, found_inf)
            elif found_inf is not None:  # the plan has changed since the scaler asked
                if found_inf:
                    return
                _unscale(self.param_groups, grad_scale)
                step = planner.prepare(self.param_groups, self.state)
            with _interrupts.Deferred():
                self._run(planner, step)
                self._end_step()
        if step.new_states and all(map(unseeded, step.new_states.values())):  # a dry run
            self._momentum_setting.hide(self.param_groups)

    def _end_step(self) -> None:
        if release := active_release(self):
            release._end_step(self)
        self.backends_used = tuple(sorted(self._backends_so_far))
        self._backends_so_far.clear()

    def _check_can_accumulate(self) -> None:
        """Raise if the class itself, apart from its rules, needs each batch's whole gradient."""

    def _step_only(self, index: int, params: list[Tensor]) -> None:
        self._momentum_setting.update(self.param_groups)
        planner = self._planner_for_now()
        self._run(planner, planner.prepare_only(self.param_groups, index, params, self.state))

    def _planner_for_now(self) -> Planner:
        """A graph's tables are uploaded only when it is replayed, so it has a plan of its own."""
        return Planner() if backends.capturing(_CUDA) else self._planner

    def _run(self, planner: Planner, step: ReadyStep) -> None:
        with planner.scratch:
            for ready in step.launches:
                ready.run()
                self._backends_so_far.add(ready.launch.backend)
        self.state.update(step.new_states)

    def _start_afresh(self) -> None:
        """Copies and pickles carry only settings and state."""
        self._planner = Planner()
        self._backends_so_far: set[str] = set()  # released gradients step before step()
        self._momentum_setting = MomentumSetting()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch calls this to load a checkpoint too."""
        super().__setstate__(state)
        self._start_afresh()
        self._momentum_setting.update(self.param_groups)

    def state_dict(self) -> StateDict:
        """Return the state and settings, in a form that loads with `weights_only=True`."""
        self._momentum_setting.update(self.param_groups, may_show=False)
        hook: Any = type(self)._make_storable
        with self.register_state_dict_post_hook(hook, prepend=True):
            return super().state_dict()

    def _make_storable(self, checkpoint: StateDict) -> None:
        checkpoint["state"] = checkpoints.stored_states(checkpoint, self.param_groups)
        if release := active_release(self):
            release._on_checkpoint(checkpoint, self.param_groups)
        checkpoint["param_groups"] = list(map(checkpoints.storable, checkpoint["param_groups"]))

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a checkpoint of this class, the authors' BCOS or pytorch-optimizer's.

        `DropInBCOS` takes its own checkpoints, and AdamW's.

        Settings come from the checkpoint, except `backend` and a callable `direction`. Other
        implementations do not store the mode, so build the optimizer with the one they ran in.
        A checkpoint that does not fit raises ValueError, and changes nothing.
        """
        states: dict[Tensor, State] = {}
        live_groups = self.param_groups

        # PyTorch would cast the state to each parameter's dtype and share the checkpoint's
        # memory, so it is shown the groups alone. Hooks keep ours inside those of the user.
        def read(_: Optimizer, checkpoint: StateDict) -> dict[str, Any]:
            nonlocal live_groups
            live_groups = checkpoints.regrouped(checkpoint, live_groups)
            groups, fitted = checkpoints.read(checkpoint, live_groups)
            self.param_groups = live_groups
            states.update(fitted)
            return {"state": {}, "param_groups": groups}

        def install(_: Optimizer) -> None:
            self.state.update(states)
            if release := active_release(self):
                release._forget_step()
            for group, live in zip(self.param_groups, live_groups, strict=True):
                group.update(checkpoints.own_settings(live))

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)


def release_gradients(
    optimizer: Optimizer, *, accumulate: bool = False, clip: bool = False
) -> GradientRelease:
    """`BCOS.release_gradients`, for an optimizer that Accelerate or Lightning may have wrapped."""
    inner = unwrapped(optimizer)
    if not isinstance(inner, BCOS):
        raise TypeError(f"only BCOS can release gradients, not {type(inner).__name__}")
    if accumulate:
        inner._check_can_accumulate()
    return releasing.start(inner, inner._step_only, accumulate, clip)


def _unscale(groups: list[Group], grad_scale: Tensor | None) -> None:
    for param in (param for group in groups for param in group["params"]):
        if param.grad is not None and grad_scale is not None:
            param.grad.div_(grad_scale.to(param.device))


def _drop_repeats(group: Group) -> None:
    """Keep one entry for a tied weight that is listed twice, so that it takes one step."""
    params = group["params"]
    first: dict[Tensor, int] = {}
    for index, param in enumerate(params):
        first.setdefault(param, index)
    for key in ("params", "param_names"):
        if len(group.get(key, ())) == len(params) > len(first):
            group[key] = [group[key][index] for index in first.values()]
