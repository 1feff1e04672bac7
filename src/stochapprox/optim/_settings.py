"""Check a parameter group's settings: those that choose its rules, and those that are numbers."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from stochapprox._arguments import one_of, whole_number
from stochapprox._modes import MODES, Mode, mode_named
from stochapprox.optim._formats import format_named
from stochapprox.optim._kernels import backends
from stochapprox.optim._roles.layout import AXES, MatrixLayout
from stochapprox.optim._rules.choice import FACTORED_GAIN, HIDDEN_RULES, RuleSettings, rule_for
from stochapprox.optim._rules.rule import Numbers, UpdateRule
from stochapprox.optim._rules.transformed import CALLABLE, SPECTRAL

Group = dict[str, Any]

# Other optimizers' settings, which would otherwise sit in a group and do nothing.
_FOREIGN_SETTINGS = {
    "wd": "set 'weight_decay' instead",
    "weight_decouple": "set 'decoupled_weight_decay' instead",
}
_ABSENT_FEATURES = {
    "amsgrad": "its running maximum of v needs a second tensor of the parameter's size",
    "differentiable": "the step writes in place, out of autograd's sight",
}
AUTOMATIC = "automatic_rate"  # marks the groups of `AutoBCOS`
USE_DROP_IN = "To keep AdamW's settings, use stochapprox.optim.DropInBCOS"
# A change to any of these needs a new plan. `param_groups` sets the last five, and they have no
# defaults.
STRUCTURAL_SETTINGS = (
    *_FOREIGN_SETTINGS, *_ABSENT_FEATURES,
    "mode", "block", "signal_fraction", "direction", "state_dtype", "backend", "replicated",
    "factored", "gain", "layout", "parts", "param_names",
)  # fmt: skip


def read(group: Group, index: int) -> tuple[RuleSettings, Numbers]:
    """The group as it stands now; schedulers and users edit groups between steps."""
    try:
        return read_structure(group), read_numbers(group)
    except KeyError as missing:
        raise ValueError(f"parameter group {index} lacks the setting {missing}: set it") from None
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} (parameter group {index})") from None


def rules(
    group: Group, structure: RuleSettings, only: list[Tensor] | None = None
) -> dict[Tensor, UpdateRule]:
    """Of each parameter that has a shape yet, or of `only` these."""
    params = group["params"]
    names = param_names(group) or [""] * len(params)
    wanted = set(only or params)
    return {
        param: rule_for(structure, name, param.shape, param.dtype)
        for name, param in zip(names, params, strict=True)
        if param in wanted and not is_lazy(param)
    }


def param_names(group: Group) -> list[str]:
    """The group's names, or none if they do not line up, as in a group that has been sharded."""
    names = list(group.get("param_names", ()))
    return names if len(names) == len(group["params"]) else []


def describe_param(group: Group, group_index: int, param: Tensor) -> str:
    """How an error message names a parameter."""
    position = next(i for i, other in enumerate(group["params"]) if other is param)
    if names := param_names(group):
        return f"parameter {names[position]!r}"
    return f"parameter {position} of group {group_index}"


def has_hidden_rule(group: Group) -> bool:
    direction = group.get("direction")
    return isinstance(direction, str) and direction in HIDDEN_RULES


def read_structure(group: Group) -> RuleSettings:
    for name, remedy in _FOREIGN_SETTINGS.items():
        if name in group:
            raise ValueError(f"BCOS has no setting {name!r}: {remedy}")
    for name, reason in _ABSENT_FEATURES.items():
        if group.get(name):
            raise ValueError(f"BCOS has no setting {name!r}, because {reason}: remove it")
    mode = mode_named(group["mode"])
    one_of("backend", group["backend"], backends.NAMES)
    flag("replicated", group.get("replicated", False))
    direction = _direction(group["direction"], mode)
    gain = _gain(group)
    has_matrices = gain is not None or direction in HIDDEN_RULES
    return RuleSettings(
        mode=mode.name,
        block=_block(group["block"], mode),
        signal_fraction=_signal_fraction(group["signal_fraction"], mode, direction),
        direction=direction,
        gain=gain,
        layout=_layout(group) if has_matrices and {"layout", "parts"} & group.keys() else None,
        storage=format_named(group["state_dtype"]),
    )


def read_numbers(group: Group) -> Numbers:
    """Of a group whose structure has been read."""
    beta, beta2 = _betas(group)
    if beta2 is not None:
        MODES[group["mode"]].resolve_beta2(beta, beta2)  # some modes refuse one
    follows_rate = group["weight_decay"] is None and AUTOMATIC in group
    decay = 0.0 if follows_rate else _number("weight_decay", group["weight_decay"])
    decoupled = flag("decoupled_weight_decay", group["decoupled_weight_decay"])
    return Numbers(
        _learning_rate(group["lr"]),
        beta,
        beta2,
        _number("eps", group["eps"]),
        decay if decoupled else 0.0,
        0.0 if decoupled else decay,
        flag("maximize", group["maximize"]),
    )


def _betas(group: Group) -> tuple[float, float | None]:
    """`DropInBCOS` has AdamW's key for them, and `BCOS` its own."""
    if "betas" not in group:
        name = "momentum" if "momentum" in group else "beta"
        beta2 = None if group["beta2"] is None else _number("beta2", group["beta2"], below=1)
        return _number(name, group[name], below=1), beta2
    if "beta" in group:
        raise ValueError(
            "a group has 'betas' as well as BCOS's own 'beta': BCOS takes 'beta' and 'beta2', and "
            "DropInBCOS takes AdamW's 'betas'"
        )
    try:
        first, second = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas must be a pair of numbers, not {group['betas']!r}") from None
    return _number("betas[0]", first, below=1), _number("betas[1]", second, below=1)


def _gain(group: Group) -> float | None:
    if flag("factored", group.get("factored", False)):
        if group["direction"] is not None:
            raise ValueError("factored=True is a rule of its own: give its group direction=None")
        return _number("gain", group.get("gain", FACTORED_GAIN))
    if has_hidden_rule(group) and "gain" in group:
        raise ValueError("gain scales the factored rule: give its group factored=True, or set lr")
    return None


def _layout(group: Group) -> MatrixLayout:
    axes = group.get("layout", AXES[0])
    one_of("layout", axes, AXES)
    parts = group.get("parts", ())
    if not isinstance(parts, list | tuple):
        raise TypeError(f"parts must list each part's number of outputs, not {parts!r}")
    return MatrixLayout(axes, tuple(whole_number("each of parts", size) for size in parts))


def check_initial_rate(lr: Any) -> None:
    if not isinstance(lr, Tensor) or lr.is_cpu:
        _number("lr", lr)


def _learning_rate(lr: Any) -> float | Tensor:
    if isinstance(lr, Tensor) and lr.numel() == 1 and not lr.is_cpu:
        return lr.reshape(())
    # Stock schedulers that decay to zero can end just below it, so only a new lr must not.
    return _number("lr", lr, least=-math.inf)


def _block(block: Any, mode: Mode) -> str | int:
    if "block" in mode.refuses and block != "coordinate":
        raise ValueError(mode.refusal("block"))
    if isinstance(block, str) and block in ("coordinate", "row", "tensor"):
        return block
    if isinstance(block, Integral) and not isinstance(block, bool) and int(block) > 0:
        return int(block)
    raise ValueError(
        f"block must be 'coordinate', 'row', 'tensor' or a positive whole length, not {block!r}"
    )


def _signal_fraction(value: Any, mode: Mode, direction: str | None) -> bool:
    if not flag("signal_fraction", value):
        return False
    if "signal_fraction" in mode.refuses:
        raise ValueError(mode.refusal("signal_fraction"))
    if direction not in (None, *HIDDEN_RULES):  # which leave it to the vectors
        raise ValueError(
            "signal_fraction=True has no meaning here, because it measures the plain momentum, "
            "not a transformed direction: turn one of them off"
        )
    return True


def _direction(direction: Any, mode: Mode) -> str | None:
    names = SPECTRAL, *HIDDEN_RULES
    if direction is None:
        return None
    if not (callable(direction) or (isinstance(direction, str) and direction in names)):
        listed = ", ".join(map(repr, names))
        raise ValueError(f"direction must be None, {listed} or a callable, not {direction!r}")
    # A hidden rule has a step of its own, and leaves the mode to the vectors.
    if "direction" in mode.refuses and direction not in names[1:]:
        raise ValueError(
            f"{mode.refusal('direction')}. param_groups(model, spectral=True) sets both for you"
        )
    return CALLABLE if callable(direction) else str(direction)


def _number(name: str, value: Any, least: float = 0, below: float = math.inf) -> float:
    if type(value) is float and 0 <= value < below:
        return value
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real) or isinstance(value, bool):
        hint = f"; AdamW's betas are beta and beta2 here. {USE_DROP_IN}" if name == "beta" else ""
        kind = ValueError if isinstance(value, Tensor) else TypeError  # as in AdamW
        raise kind(f"{name} must be a single number, not {value!r}{hint}")
    number = float(value)
    if not (math.isfinite(number) and least <= number < below):
        lower = f"at least {least} and " if math.isfinite(least) else ""
        upper = f"below {below}" if math.isfinite(below) else "finite"
        raise ValueError(f"{name} must be {lower}{upper}, not {value!r}")
    return number


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)
