"""Which rule a group's settings give each of its parameters."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from stochapprox._modes import MODES, row_axes
from stochapprox.optim._formats.floats import Floats, StateFormat
from stochapprox.optim._roles import classify
from stochapprox.optim._roles.classify import Kind
from stochapprox.optim._roles.layout import MatrixLayout
from stochapprox.optim._rules.coordinate import Coordinate
from stochapprox.optim._rules.drop_in import DropIn
from stochapprox.optim._rules.factored import Factored
from stochapprox.optim._rules.rule import UpdateRule
from stochapprox.optim._rules.transformed import Transformed
from stochapprox.optim._rules.whitened import Whitened

# By `direction`, the rules for hidden matrices. Each makes a recipe: other matrices get the
# factored rule, and vectors the optimizer's mode.
HIDDEN_RULES: dict[str, type[Factored]] = {rule.NAME: rule for rule in (Whitened,)}
RULES: tuple[type[UpdateRule], ...] = (
    Coordinate,
    Transformed,
    DropIn,
    Factored,
    *HIDDEN_RULES.values(),
)


def is_hidden(rule: UpdateRule) -> bool:
    return type(rule) in HIDDEN_RULES.values()


# On pure noise the factored step is about a quarter of lr, where every other step is about lr.
FACTORED_GAIN = 4.0
# An embedding's step changes each activation once, where a head's adds up over its inputs.
EMBEDDING_GAIN = 16.0


@dataclass(frozen=True, kw_only=True)
class RuleSettings:
    """The settings of a group that choose its rules, after their checks."""

    mode: str
    block: str | int
    signal_fraction: bool
    direction: str | None  # a built-in one's name, or "callable"
    gain: float | None  # if the group is factored
    layout: MatrixLayout | None  # if the group states one
    storage: StateFormat | None  # if not each parameter's dtype


@lru_cache(maxsize=1 << 14)  # a step is planned anew whenever some gradients are absent
def rule_for(
    structure: RuleSettings, name: str, shape: torch.Size, dtype: torch.dtype
) -> UpdateRule:
    """The parameter's name may be empty."""
    storage = structure.storage
    if storage is None or not storage.applies_to(shape):
        storage = Floats(dtype)
    if structure.gain is not None:
        layout = structure.layout or MatrixLayout()
        return Factored(storage=storage, layout=layout, gain=structure.gain)
    if hidden_rule := HIDDEN_RULES.get(structure.direction or ""):
        if structure.layout:
            return hidden_rule(storage=storage, layout=structure.layout)
        place = classify.Place(name, shape)
        kind = classify.kind_of(place)
        if kind > Kind.GAIN and classify.is_matrix(shape) and not dtype.is_complex:
            if kind == Kind.HIDDEN:
                return hidden_rule(storage=storage, layout=classify.layout_of(place))
            return Factored(storage=storage, gain=FACTORED_GAIN)
    elif structure.direction:
        return Transformed(
            storage=storage,
            mode_name=structure.mode,
            block=structure.block,
            direction=structure.direction,
        )
    if MODES[structure.mode].factors_matrices and row_axes(shape) and not dtype.is_complex:
        return DropIn(storage=storage)
    return Coordinate(
        storage=storage,
        mode_name=structure.mode,
        block=structure.block,
        signal_fraction=structure.signal_fraction,
    )
