"""Stochastic approximation: x ← x + step × noisy direction.

`solve` finds the root of a noisy equation, and `minimize` the minimum of a noisy function. The
PyTorch optimizer is in `stochapprox.optim`.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from stochapprox import _moved
from stochapprox._solver.bcos_rules import BCOSRule, ConceptualBCOSRule
from stochapprox._solver.finite_sums import MiniBatch, Spider
from stochapprox._solver.minimize import minimize
from stochapprox._solver.rules import Momentum, Plain, Polyak, Rule
from stochapprox._solver.run import ConvergenceWarning, Run, Trace
from stochapprox._solver.schedules import Constant, Polynomial, WarmupCosine
from stochapprox._solver.solve import solve
from stochapprox._solver.status import Status
from stochapprox._solver.stepper import Stepper

__all__ = [
    "BCOSRule",
    "ConceptualBCOSRule",
    "Constant",
    "ConvergenceWarning",
    "MiniBatch",
    "Momentum",
    "Plain",
    "Polyak",
    "Polynomial",
    "Rule",
    "Run",
    "Spider",
    "Status",
    "Stepper",
    "Trace",
    "WarmupCosine",
    "minimize",
    "solve",
]
__version__ = "0.3.0"
_moved.install()


def __getattr__(name: str) -> _ModuleType:
    """Submodules load on first use, because some import PyTorch or matplotlib."""
    if name in ("compression", "em", "optim", "pk", "plot", "td", "theory"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
