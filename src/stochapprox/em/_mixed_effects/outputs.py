"""A model's outputs, each with its outcome. A fit of one unnamed output has no names."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from stochapprox._tables import cells
from stochapprox._tables.labels import Label, coded, label
from stochapprox._tables.table import Table
from stochapprox.em._mixed_effects.outcomes import Choice, Outcome, as_outcome
from stochapprox.em._mixed_effects.protocol import Model
from stochapprox.em._mixed_effects.study import Study

Choices = Choice | Mapping[Any, Choice]


class Outputs:
    """Attributes
    ----------
    declared
        Their names, if the model or the outcomes give any.
    numbered
        Whether those are in one order, by which a table may number them.
    """

    def __init__(self, model: Model, choices: Choices) -> None:
        self._model, self._choices = model, choices
        self.declared, self.numbered = list(model._outputs), True
        if isinstance(choices, Mapping):
            self._choices = {label(name): choice for name, choice in choices.items()}
            own = list(self._choices)
            if not own or {*own} != {*(self.declared or own)}:
                raise ValueError(
                    f"outcome names {own}, but the model's outputs are {self.declared}"
                )
            self.declared = self.declared or own
            self.numbered = own == self.declared

    def names_in(self, table: Table, y: Hashable, column: Hashable | None) -> list[Label]:
        """Those that are declared, or else those that the column has."""
        if column is None and len(self.declared) > 1:
            raise ValueError(
                f"there are the outputs {self.declared}, so pass output=, the column that says "
                "which of them each row is"
            )
        if column is None or self.declared:
            return self.declared
        stated = table.column(column).iloc[Study.responses_in(self._model, table, y)]
        codes, names = coded(stated)
        cells.refuse(codes < 0, stated, "but each observation needs an output")
        if len(names) > 1 and self._model._reads_history:
            raise ValueError(
                f"{column} has the outputs {names!r:.200}, but the model has one. Give the model "
                "output={name: function, ...}. If they measure the same thing, give each its own "
                "outcome in a mapping"
            )
        return names

    def outcomes(
        self, names: Sequence[Label], levels: Sequence[Sequence[float]] = ()
    ) -> list[Outcome]:
        """`levels` has, for each ordinal output, the values that its responses take."""
        choices: list[Any] = [self._choices] * max(len(names), 1)
        if isinstance(self._choices, Mapping):
            choices = [self._choices[name] for name in names]
        levels = levels or [()] * len(choices)
        return [as_outcome(*pair) for pair in zip(choices, levels, strict=True)]


def error_names(outcomes: Sequence[Outcome], names: Sequence[Label]) -> list[str]:
    """With several outputs, "additive" becomes "cp additive", and "width(2)" "width(pain 2)"."""
    prefixes = [f"{name} " for name in names] if len(names) > 1 else [""]
    return [
        error.replace("(", f"({prefix}", 1) if "(" in error else prefix + error
        for outcome, prefix in zip(outcomes, prefixes, strict=True)
        for error in outcome._errors
    ]
