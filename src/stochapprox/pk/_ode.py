"""Models that the user writes as differential equations."""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np

from stochapprox._arguments import POSITIVE, Array, number
from stochapprox._tables.cells import optional_numbers
from stochapprox.pk import _cyrk, _integration
from stochapprox.pk._design import Parameters, ParameterSlots, Part
from stochapprox.pk._equations import TIME, CompiledEquations, argument_names
from stochapprox.pk._model import DosingModel, Outputs, named_outputs
from stochapprox.pk._records import EventTable


class ODE(DosingModel):
    """A system of differential equations, dy/dt = derivatives(y, parameters, t) + infusions.

    Each function names what it needs as its arguments: states, the time `t`, and parameters,
    which are all the other names. Numba compiles the functions, so they may use arithmetic, `if`,
    `math` and NumPy, and any global value that they read is frozen.

    CyRK solves the system by DOP853 (Hairer, Nørsett and Wanner, Solving Ordinary Differential
    Equations I, 1993), and by LSODA (Petzold, SIAM J. Sci. Stat. Comput. 4, 1983) for a subject
    whose equations prove stiff. It needs the extra `cyrk`.

    The optional parameters `lag`, `F`, `rate` and `duration` act on the doses in CMT 1, as for
    `Compartments`. `lag2`, `F2` and so on act on those in CMT 2, and likewise for each state.

    Parameters
    ----------
    derivatives
        Returns a tuple with the rate of change of each state, or a number if there is one state.
    states
        Their names, in the order of CMT.
    output
        Returns the prediction. For several outputs, a mapping from each one's name to its function.
    initial
        For some states a number, or a function of parameters: the value at a subject's first
        record and after each reset. The others start at 0.
    parameters
        Functions that give some parameters from your own, as for `Compartments`.
    relative_tolerance, absolute_tolerance
        Of each step. The absolute one is in the states' units, and shrinks in proportion for a
        subject whose largest AMT is below 1.

    Examples
    --------
    Saturable elimination after an oral dose:

    >>> from stochapprox import pk
    >>> def saturable(depot, central, ka, V, VM, KM):
    ...     concentration = central / V
    ...     return -ka * depot, ka * depot - VM * concentration / (KM + concentration)
    >>> model = pk.ODE(saturable, ["depot", "central"], output=lambda central, V: central / V)
    >>> events = {"TIME": [0, 1, 4, 12], "AMT": [100, 0, 0, 0]}
    >>> pk.simulate(model, {"ka": 1, "V": 20, "VM": 8, "KM": 2}, events).round(3)
    array([0.   , 2.986, 3.945, 2.124])
    """

    _cost = 16

    def __init__(
        self,
        derivatives: Callable[..., Any],
        states: Sequence[str],
        output: Outputs,
        initial: Mapping[str, Callable[..., Any] | float] | None = None,
        *,
        parameters: Mapping[str, Callable[..., Any]] | None = None,
        relative_tolerance: float = 1e-8,
        absolute_tolerance: float = 1e-12,
    ) -> None:
        _cyrk.interface()
        states = _state_names(states)
        initial = _initial_values(initial, states)
        self._tolerances = {
            "relative_tolerance": number("relative_tolerance", relative_tolerance, "[1e-13, 1)"),
            "absolute_tolerance": number("absolute_tolerance", absolute_tolerance, POSITIVE),
        }
        self._definition = (derivatives, states, output, initial)
        output_names, outputs = named_outputs(output)
        names = {*argument_names("derivatives", derivatives)}
        self._reads_time = TIME in names
        for function in outputs:
            names.update(argument_names("output", function))
        for value in filter(callable, initial.values()):
            names.update(inspect.signature(value).parameters)
        self._own = tuple(sorted(names - {*states, TIME}))
        reserved = sorted(ParameterSlots.of(len(states), ()).positions.keys() & {*self._own})
        if reserved:
            raise ValueError(
                f"the parameter {reserved[0]!r} acts on the doses themselves, so the equations "
                "would apply it twice: leave it out of them, or give it another name"
            )
        super().__init__(states, self._own, parameters, output_names)
        self._equations = CompiledEquations(states, self._own, derivatives, outputs, initial)

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code does not survive pickling, so the copy compiles its own."""
        options: dict[str, Any] = {"parameters": self._derived, **self._tolerances}
        return partial(ODE, **options), self._definition

    def __repr__(self) -> str:
        return f"ODE({self._definition[0].__name__}, states={list(self._compartments)})"

    @property
    def _description(self) -> str:
        # Values, unlike source or bytecode, survive a new comment or a new version of Python.
        digits = " ".join(f"{value + 0.0:.5e}" for value in self._equations.sample())
        digest = hashlib.sha256(digits.encode()).hexdigest()[:8]
        return f"ODE(states={list(self._compartments)}, parameters={list(self._own)}, {digest})"

    def _adapt(self, events: EventTable) -> None:
        if not self._outputs:  # otherwise CMT may tell them apart
            read = argument_names("output", named_outputs(self._definition[2])[1][0])
            others = [n for n, state in enumerate(self._compartments, 1) if state not in read]
            events.refuse(
                np.isin(events.observed_compartment, others),
                "CMT",
                "an observation, but the model's one output does not read that state. Give it the "
                "right output, or a mapping of several, or set CMT to 0 in the observations",
            )
        adds = optional_numbers(events.frame, "SS") == 2
        if adds.any() and not self._equations.superpose():
            events.refuse(
                adds,
                "SS",
                "which adds two steady states, but these equations are not linear. Give the "
                "regimen by ADDL and II, with enough doses to reach its steady state",
            )

    def _solver(self, part: Part) -> Callable[[Parameters, Parameters], Array]:
        relative, absolute = self._tolerances.values()
        largest_dose = np.maximum.reduceat(part.records["amount"], part.firsts)
        scale = np.where(largest_dose > 0, np.minimum(largest_dose, 1), 1)
        tolerances = np.column_stack([np.full(len(scale), relative), absolute * scale])
        equations = self._equations
        return part.solver(
            _integration.predict,
            tolerances,
            part.outputs,
            self._reads_time,
            equations.derivatives.address,
            equations.output.ctypes,
            equations.initial.ctypes,
            *_cyrk.interface(),
            threads=numba.config.NUMBA_NUM_THREADS,
        )

    def _bounds(self, name: str) -> str:
        return "(-inf, inf)"


def _state_names(states: Any) -> tuple[str, ...]:
    names = tuple(states) if isinstance(states, list | tuple) else ()
    if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise TypeError(f"states must be a list of names such as ['central'], not {states!r:.80}")
    if TIME in names or len({name.upper() for name in names}) < len(names):
        raise ValueError(
            f"states must differ from each other in any letter case and from t: {states}"
        )
    return names


def _initial_values(initial: Any, states: tuple[str, ...]) -> dict[str, Callable[..., Any] | float]:
    if not isinstance(initial, Mapping | None):
        raise TypeError(f"initial must map states to numbers or functions, not be {initial!r:.80}")
    checked = {}
    for state, value in (initial or {}).items():
        role = f"the initial value of {state}"
        if state not in states:
            raise ValueError(f"initial names {state!r}, which is not among the states {states}")
        if callable(value) and {*argument_names(role, value)} & {*states}:
            raise ValueError(f"{role} may depend on parameters, but not on states")
        checked[state] = value if callable(value) else number(role, value)
    return checked
