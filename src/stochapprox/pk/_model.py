"""What `Compartments` and `ODE` share. It meets the protocol of `MixedEffects` for a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables.labels import Label, label
from stochapprox._tables.table import Table
from stochapprox.pk._design import DosingDesign, Parameters, ParameterSlots, Part
from stochapprox.pk._equations import MAX_OUTPUTS, argument_names
from stochapprox.pk._records import EventTable, observation_records

Outputs = Callable[..., Any] | Mapping[Any, Callable[..., Any]]


def named_outputs(output: Outputs) -> tuple[tuple[Label, ...], list[Callable[..., Any]]]:
    """Their names and their functions. A lone function has no name."""
    if not isinstance(output, Mapping):
        return (), [output]
    if not 0 < len(output) <= MAX_OUTPUTS:
        raise ValueError(f"output must name from 1 to {MAX_OUTPUTS} functions, not {len(output)}")
    return tuple(map(label, output)), list(output.values())


def on_arrays(role: str, function: Callable[..., Any], arguments: list[Array]) -> Any:
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{role} gets NumPy arrays, so write np.exp for math.exp, and np.where for `if`. It "
            f"failed with: {error}"
        ) from error


class DosingModel(ABC):
    _reads_history = True
    _cost = 1

    def __init__(
        self,
        compartments: tuple[str, ...],
        own: tuple[str, ...],
        derived: Mapping[str, Callable[..., Any]] | None,
        outputs: tuple[Label, ...],
        also_needed: Sequence[str] = (),
    ) -> None:
        """`compartments` names those that take doses, in the order of CMT. The kernel takes the
        parameters `own`, and `derived` gives some parameters from the user's."""
        if not isinstance(derived, Mapping | None):
            raise TypeError(f"parameters must map names to functions, not be {derived!r:.80}")
        self._compartments, self._outputs = compartments, outputs
        self._slots = ParameterSlots.of(len(compartments), own)
        self._derived = dict(derived or {})
        self._arguments = {
            name: argument_names(f"parameters[{name!r}]", function)
            for name, function in self._derived.items()
        }
        # In order, so that a function may use the results of those before it.
        needed, known = [], set()
        for name, arguments in self._arguments.items():
            needed += [each for each in arguments if each not in known]
            known.add(name)
        needed += [name for name in (*own, *also_needed) if name not in known]
        self._required = tuple(dict.fromkeys(needed))
        consumed = {*self._slots.positions, *also_needed}.union(*self._arguments.values())
        if unused := [name for name in self._derived if name not in consumed]:
            raise ValueError(f"parameters gives {_listed(unused)}, but {self!r} has {_listed(own)}")

    @property
    @abstractmethod
    def _description(self) -> str:
        """A stable text, which a saved fit keeps in order to refuse another model."""

    @abstractmethod
    def _adapt(self, events: EventTable) -> None:
        """Refuse the records that this model cannot follow, and fill in what it implies."""

    @abstractmethod
    def _solver(self, part: Part) -> Callable[[Parameters, Parameters], Array]:
        """The predictions for that part, from parameters that include the derived ones."""

    @abstractmethod
    def _bounds(self, name: str) -> str:
        """The interval in which one of the kernel's own parameters must lie."""

    def __repr__(self) -> str:
        return self._description

    def _check_parameters(self, names: Sequence[str], allow_others: bool = False) -> list[str]:
        """Returns the names that the model does not take."""
        taken = [*self._required]
        taken += [name for name in self._slots.positions if name not in (*taken, *self._derived)]
        missing = [name for name in self._required if name not in names]
        others = [name for name in names if name not in taken]
        faults = []
        if missing:
            faults.append(f"needs a value for {_listed(missing)}")
        if others and (missing or not allow_others):
            faults.append(f"has no parameter {_listed(others)}")
        if faults:
            raise ValueError(
                f"{self!r} {', and '.join(faults)}. It takes {_listed(self._required)}, and "
                f"optionally {_listed(taken[len(self._required) :])}. The model's "
                "parameters= writes it in others. Its functions see no columns, but covariates= "
                "makes a parameter follow one"
            )
        return others

    def _with_derived(
        self, by_subject: Parameters, by_row: Parameters, part: Part
    ) -> tuple[Parameters, Parameters]:
        by_subject, by_row = dict(by_subject), dict(by_row)
        for name, arguments in self._arguments.items():
            varies = any(each in by_row for each in arguments)
            values = [
                part.at_rows(each, by_subject, by_row) if varies else by_subject[each]
                for each in arguments
            ]
            result = on_arrays(f"parameters[{name!r}]", self._derived[name], values)
            by_subject.pop(name, None)
            (by_row if varies else by_subject)[name] = result
        return by_subject, by_row

    def _mirror_image(self, values: Mapping[str, float]) -> dict[str, float]:
        return {}

    def _side(self, values: Mapping[str, float]) -> bool:
        return True

    def _observation_records(self, frame: pd.DataFrame) -> Array:
        return observation_records(frame)

    def _design(self, table: Table, occasions: Sequence[str] = ()) -> DosingDesign:
        events = EventTable(table, self._compartments, occasions)
        self._adapt(events)

        def solver(part: Part) -> Callable[[Parameters, Parameters], Array]:
            if not self._outputs:  # a fit may give its one prediction several outcomes
                part.outputs[:] = 0
            solve = self._solver(part)
            return lambda by_subject, by_row: solve(*self._with_derived(by_subject, by_row, part))

        return DosingDesign(events, self._slots, solver)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
