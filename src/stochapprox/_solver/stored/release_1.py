"""Runs that release 0.1 pickled. `stochapprox._moved` points their old class names here.

Each class takes the attributes as they were stored, and turns into that of release 0.2.
"""

from typing import Any

import numpy as np

from stochapprox._solver.bcos_rules import BCOSRule, BCOSState, ConceptualBCOSRule
from stochapprox._solver.failures import Failures
from stochapprox._solver.history import History
from stochapprox._solver.loop import Loop
from stochapprox._solver.rules import Momentum, Polyak, Rule
from stochapprox._solver.search.tuning import Tuner
from stochapprox._solver.settings import RunSettings


class StoredRuleState:
    """Only holds its attributes, until the loop reads them."""


class StoredSearchPart:
    """The same, for a part of the search that has been replaced."""


class StoredSettings:
    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored["keeps_sums"] = stored.pop("tallies")
        _become(self, RunSettings, stored)


class StoredLoop:
    def __setstate__(self, stored: dict[str, Any]) -> None:
        history = History(
            running_sums=stored["tally"],
            random_stop=stored["random_stop"],
            total_weight=stored["total_weight"],
            previous_x=stored["previous"],
            latest_value=stored["value"],
            early_sizes=stored["early_sizes"],
            constrained_at=stored["constrained_at"],
            trace=stored["trace"],
        )
        causes = stored["failures"]
        attributes = {name: stored[name] for name in ("settings", "rng", "step", "x")}
        attributes |= {
            "oracle": stored["feed"],
            "x0": stored["start"],
            "rule_state": _rule_state(stored["settings"].rule, stored["stepper"]),
            "failures": Failures(causes, stored["failed_at"], int(np.count_nonzero(causes))),
            "history": history,
            "skipped": np.zeros(len(causes), np.int64),
            "tuner": stored["tuner"] and _tuner(stored),
        }
        if history.running_sums is not None:
            first_values = np.max(history.early_sizes, axis=0)
            history.sums.adopt(stored["step"], stored["x"], first_values)
        _become(self, Loop, attributes)


def _tuner(loop: dict[str, Any]) -> Tuner:
    """Today's, with the slope and the trust region that the stored one had found."""
    stored = loop["tuner"]
    replicates, size = loop["x"].shape
    tuner = Tuner(loop["start"], loop["settings"])
    slopes = stored.slope[:, :, None, None]
    if hasattr(stored, "inverse"):
        gain = stored.inverse[:, None] / slopes
    else:
        gain = np.ones((replicates, size, 1, 1)) / slopes
    tuner.adopt(loop["step"], gain, stored.reach)
    return tuner


def _rule_state(rule: Rule, stored: Any) -> Any:
    if isinstance(rule, Momentum):
        return stored.momentum
    if isinstance(rule, Polyak):
        return stored.layout
    if isinstance(rule, BCOSRule):
        return BCOSState(stored.blocks, stored.momentum, stored.moment, stored.scale)
    if isinstance(rule, ConceptualBCOSRule):
        return stored.blocks, stored.layout
    return None


def _become(instance: object, kind: type, attributes: dict[str, Any]) -> None:
    """In place, because the rest of the pickle already refers to this instance."""
    vars(instance).update(attributes)
    instance.__class__ = kind
