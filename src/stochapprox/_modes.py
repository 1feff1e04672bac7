"""The table of BCOS's modes. All that is true of a mode, but for its arithmetic, is stated here.

A step is x ← (1 − αλ)·x − γ·d. With g the gradient, m the previous momentum and
m′ = β·m + (1 − β)·g the new one, a mode chooses the direction d, an estimate v of the mean of d²,
and the step size γ that follows from v.

References
----------
T. Jiang and L. Xiao (2025), "Stochastic Approximation with Block Coordinate Optimal Stepsizes",
arXiv:2507.08963.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple, TypeVar

from stochapprox._arguments import one_of

# The names of the state tensors in a checkpoint.
MOMENTUM, SECOND_MOMENT = "momentum", "second_moment"
# The longest step of an element whose v is factored, in units of α. Where row and column understate
# an element's gradients, its step would otherwise have no bound.
MAX_FACTORED_STEP = 2.0
# What keeps one wild entry out of its momentum, as a multiple of √v, and out of the other rows' and
# columns' v. `optim/_rules/drop_in.py` and `factored_moment.py` have the formulas.
MAX_FACTORED_MOMENTUM = 10.0
SPIKE_TOTALS, SPIKE_ENTRIES = 2.0, 100.0


class KernelCode(IntEnum):
    """How compiled code tells the modes apart. No checkpoint stores these numbers."""

    G = 0
    M = auto()
    C = auto()
    C_FULL = auto()
    RATIO = auto()
    ADAM = auto()


class MomentWeights(NamedTuple):
    """The weights in v of the new term and of the old one."""

    new: float
    old: float


def _weights_from_beta2(beta: float, beta2: float) -> MomentWeights:
    return MomentWeights(new=1 - beta2, old=beta2)


@dataclass(frozen=True, kw_only=True)
class Mode:
    name: str  # what users type, and checkpoints store
    known_as: str  # in the literature
    code: KernelCode
    state: tuple[str, ...]  # the tensors that it keeps between steps
    follows_momentum: bool  # whether d averages past gradients
    # The formula, for the manual.
    direction: str
    second_moment: str
    step_size: str = "α / (√v + ε)"
    # β₂ as a function of β, if the user gives none.
    default_beta2: Callable[[float], float] = lambda beta: beta
    # From β and β₂. A first step passes 0 for both, and must then get (1, 0).
    moment_weights: Callable[[float, float], MomentWeights] = _weights_from_beta2
    # Whether m and v start at zero, and are divided by 1 − βᵗ. If not, a gradient seeds them.
    corrects_bias: bool = False
    # Whether a matrix keeps only the means of v over each row and each column. It then steps along
    # Nesterov's momentum, which wins back what the coarser v loses at high rates.
    factors_matrices: bool = False
    # Those of "beta2", "block", "signal_fraction" and "direction" that it refuses, with the reason.
    refuses: Mapping[str, str] = field(default_factory=dict)
    # A `direction` P replaces g by P(g). If this names a mode, P(m′) is that mode's g instead.
    after_transforming_momentum: str | None = None
    # Whether the authors' implementation has it, so that their checkpoints may be in this mode.
    published: bool = False

    def resolve_beta2(self, beta: float, beta2: float | None) -> float:
        """The user's β₂, if this mode takes one, or else its default."""
        if beta2 is None:
            return self.default_beta2(beta)
        if "beta2" in self.refuses:
            raise ValueError(self.refusal("beta2"))
        return beta2

    def refusal(self, option: str) -> str:
        """The error for an option that this mode refuses."""
        others = [mode for mode in MODES.values() if option not in mode.refuses]
        others.sort(
            key=lambda mode: mode.follows_momentum != self.follows_momentum
        )  # the most alike first
        return (
            f"{option} has no meaning in mode {self.name!r}, because {self.name!r} "
            f"{self.refuses[option]}: use {either(others)}, or leave {option} out"
        )


_ONLY_BETA = "takes all its weights from beta"
_PLAIN_MOMENTUM = (
    "estimates the second moment of the plain momentum, and so cannot follow another direction"
)

_TABLE = [
    Mode(
        name="g",
        known_as="BCOS-g, RMSprop",
        code=KernelCode.G,
        state=(SECOND_MOMENT,),
        follows_momentum=False,
        direction="g",
        second_moment="β₂v + (1 − β₂)g²",
        refuses={"signal_fraction": "has no momentum to show the signal"},
        published=True,
    ),
    Mode(
        name="m",
        known_as="BCOS-m",
        code=KernelCode.M,
        state=(MOMENTUM, SECOND_MOMENT),
        follows_momentum=True,
        direction="m′",
        second_moment="β₂v + (1 − β₂)m′²",
        after_transforming_momentum="g",
        published=True,
    ),
    Mode(
        name="c",
        known_as="BCOS-c, the simple conditional estimator",
        code=KernelCode.C,
        state=(MOMENTUM,),
        follows_momentum=True,
        direction="m′",
        second_moment="β₂m² + (1 − β₂)g²",
        default_beta2=lambda beta: beta * (2 - beta),
        refuses={"direction": _PLAIN_MOMENTUM},
        published=True,
    ),
    Mode(
        name="c-full",
        known_as="BCOS-c, the full conditional estimator",
        code=KernelCode.C_FULL,
        state=(MOMENTUM,),
        follows_momentum=True,
        direction="m′",
        # The paper's β²m² + 2β(1 − β)m·m′ + (1 − β)²g², in a form that cannot round below zero.
        second_moment="(1 − β)²(g + βm)² + β²(2 − β²)m²",
        moment_weights=lambda beta, _: MomentWeights((1 - beta) ** 2, beta**2 * (2 - beta**2)),
        refuses={"beta2": _ONLY_BETA, "direction": _PLAIN_MOMENTUM},
        published=True,
    ),
    Mode(
        name="ratio",
        known_as="BCOS with two moving averages",
        code=KernelCode.RATIO,
        state=(MOMENTUM, SECOND_MOMENT),
        follows_momentum=False,
        direction="g",
        second_moment="βv + (1 − β)g²",
        step_size="α·rms(m′) / (v + ε²)",
        refuses={"beta2": _ONLY_BETA, "signal_fraction": "already scales its step by the signal"},
    ),
    Mode(
        name="adam",
        known_as="AdamW with a factored v; `DropInBCOS`",
        code=KernelCode.ADAM,
        state=(MOMENTUM, SECOND_MOMENT),
        follows_momentum=True,
        direction="m′ / (1 − βᵗ), or for a matrix (βm′ + (1 − β)g) / (1 − βᵗ⁺¹)",
        second_moment="β₂v + (1 − β₂)g², where a matrix's old v is rᵢcⱼ / mean(c)",
        step_size="α / (√(v / (1 − β₂ᵗ)) + ε), and for a matrix at most 2α / abs(d)",
        default_beta2=lambda _: 0.999,
        corrects_bias=True,
        factors_matrices=True,
        refuses=dict.fromkeys(
            ("block", "signal_fraction", "direction"), "keeps AdamW's step sizes"
        ),
    ),
]
MODES = {mode.name: mode for mode in _TABLE}


def mode_named(name: object) -> Mode:
    one_of("mode", name, tuple(MODES))
    return MODES[str(name)]


@cache
def row_axes(shape: tuple[int, ...]) -> int:
    """How many leading axes number the rows of a factored v, or 0 if the shape is a vector's.

    The cut leaves the fewest rows and columns: a stack of experts has a row for each output.
    """

    def sizes(cut: int) -> tuple[int, int]:
        return math.prod(shape[:cut]), math.prod(shape[cut:])

    cuts = [cut for cut in range(1, len(shape)) if min(sizes(cut)) > 1]
    return min(cuts, key=lambda cut: sum(sizes(cut)), default=0)


def either(modes: list[Mode]) -> str:
    """For a message that offers these modes."""
    return " or ".join(f"mode={mode.name!r}" for mode in modes)


def markdown_table() -> str:
    """For the manual, and for `help`."""
    rows = [["mode", "known as", "d", "v", "γ", "β₂ at β = 0.9", "state", "refuses"], ["---"] * 8]
    for mode in MODES.values():
        formula = [mode.direction, mode.second_moment, mode.step_size]
        beta2 = "" if "beta2" in mode.refuses else f"{mode.default_beta2(0.9):.4g}"
        options = [beta2, _listed(mode.state), _listed(mode.refuses)]
        rows.append([f"`{mode.name}`", mode.known_as, *formula, *options])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


Documented = TypeVar("Documented", bound=type)


def lists_modes(kind: Documented) -> Documented:
    """Add the table to a class's docstring, which must define its symbols."""
    lines = ["Notes", "-----", *markdown_table().splitlines()]
    kind.__doc__ = (kind.__doc__ or "") + "".join(f"\n    {line}" for line in lines)
    return kind
