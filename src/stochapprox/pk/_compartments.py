"""Linear models of one to three compartments."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stochapprox._arguments import NON_NEGATIVE, POSITIVE, Array, whole_number
from stochapprox.pk import _closed_form
from stochapprox.pk._design import Parameters, Part
from stochapprox.pk._equations import TIME, argument_names
from stochapprox.pk._model import DosingModel, Outputs, named_outputs, on_arrays
from stochapprox.pk._records import MODELLED_DURATION, EventTable

CONCENTRATION = "concentration"
_DISPOSITION = ("CL", "V", "Q", "V2", "Q3", "V3")
_ABSORPTIONS = (None, "first-order", "zero-order")


class Compartments(DosingModel):
    """A linear mammillary model, which predicts the central concentration in closed form.

    With C = A/V, C₂ = A₂/V2 and C₃ = A₃/V3,

        dA/dt = input − CL·C − Q·(C − C₂) − Q3·(C − C₃)
        dA₂/dt = Q·(C − C₂),  dA₃/dt = Q3·(C − C₃)

    (Gibaldi and Perrier, Pharmacokinetics, 1982). Rates may coincide, as when ka = CL/V.

    Four optional parameters act on the doses in CMT 1: `lag` delays them, `F` scales them, and
    `rate` and `duration` serve those whose RATE is −1 and −2. `lag2`, `F2`, `rate2` and
    `duration2` do the same in CMT 2.

    Parameters
    ----------
    count
        1 has the parameters `CL` and `V`, 2 adds `Q` and `V2`, and 3 adds `Q3` and `V3`.
    absorption
        With None, CMT 1 is the central compartment. "first-order" adds `ka`: CMT 1 is then a depot
        whose input to CMT 2, the central compartment, is ka × its amount. With "zero-order",
        CMT 1 is central, and each dose without a RATE enters it evenly over `duration`.
    parameters
        For some of those parameters, a function that gives it from your own. Its arguments name
        them, and get NumPy arrays.
    output
        A function of `concentration`, the time `t` and parameters, to predict in place of the
        concentration. For several outputs, a mapping from each one's name to its function.

    Examples
    --------
    >>> from stochapprox import pk
    >>> model = pk.Compartments(1, absorption="first-order")
    >>> events = {"TIME": [0, 1, 4, 12], "AMT": [100, 0, 0, 0]}
    >>> pk.simulate(model, {"CL": 2, "V": 20, "ka": 1, "lag": 0.5}, events).round(3)
    array([0.   , 1.915, 3.747, 1.759])

    A half-life in place of the clearance, and an effect that follows the concentration:

    >>> model = pk.Compartments(
    ...     1,
    ...     parameters={"CL": lambda V, half_life: np.log(2) * V / half_life},
    ...     output=lambda concentration, EC50: concentration / (EC50 + concentration),
    ... )
    >>> pk.simulate(model, {"V": 20, "half_life": 4, "EC50": 2.5}, events).round(3)
    array([0.667, 0.627, 0.5  , 0.2  ])
    """

    def __init__(
        self,
        count: int,
        absorption: str | None = None,
        *,
        parameters: Mapping[str, Callable[..., Any]] | None = None,
        output: Outputs | None = None,
    ) -> None:
        self._count = whole_number("count", count)
        if self._count > 3:
            raise ValueError(f"count must be 1, 2 or 3, not {count!r}: use pk.ODE for more")
        if absorption not in _ABSORPTIONS:
            raise ValueError(f"absorption must be one of {_ABSORPTIONS}, not {absorption!r}")
        self._absorption, self._output = absorption, output
        names, functions = ((), []) if output is None else named_outputs(output)
        self._functions = [(each, argument_names("output", each)) for each in functions]
        of_outputs = [name for _, arguments in self._functions for name in arguments]
        depot = absorption == "first-order"
        super().__init__(
            ("depot", "central") if depot else ("central",),
            _DISPOSITION[: 2 * self._count] + (("ka",) if depot else ()),
            parameters,
            names,
            also_needed=[
                *(["duration"] if absorption == "zero-order" else []),
                *(name for name in of_outputs if name not in (CONCENTRATION, TIME)),
            ],
        )

    def __getstate__(self) -> dict[str, Any]:
        names = ("_count", "_absorption", "_derived", "_output")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {"parameters": state.get("_derived"), "output": state.get("_output")}
        Compartments.__init__(self, state["_count"], state["_absorption"], **options)

    @property
    def _description(self) -> str:
        absorption = f", absorption={self._absorption!r}" if self._absorption else ""
        return f"Compartments({self._count}{absorption})"

    def _adapt(self, events: EventTable) -> None:
        central, observed = len(self._compartments), events.observed_compartment
        if not self._outputs:  # otherwise CMT may tell them apart
            events.refuse(
                (observed != 0) & (observed != central),
                "CMT",
                f"an observation, but {self!r} predicts only its central compartment, CMT "
                f"{central}. Renumber CMT for this model, or drop it if all the doses go into the "
                "first",
            )
        if self._absorption == "zero-order":
            records = events.records
            boluses = (records["amount"] > 0) & (records["rate"] == 0) & (records["duration"] == 0)
            records["rate"][boluses] = MODELLED_DURATION

    def _solver(self, part: Part) -> Callable[[Parameters, Parameters], Array]:
        concentrations = part.solver(_closed_form.predict, self._count)
        if not self._functions:
            return concentrations
        columns = [np.flatnonzero(part.outputs == each) for each in range(len(self._functions))]

        def outputs(by_subject: Parameters, by_row: Parameters) -> Array:
            result = concentrations(by_subject, by_row)
            for (function, arguments), own in zip(self._functions, columns, strict=True):
                rows = part.rows[own]
                known = {CONCENTRATION: result[:, own], TIME: part.times[rows]}
                values = [
                    known[name] if name in known else part.at_rows(name, by_subject, by_row, rows)
                    for name in arguments
                ]
                # Impossible parameters leave no concentration, even if the output ignores it.
                result[:, own] = on_arrays("output", function, values) + 0 * known[CONCENTRATION]
            return result

        return outputs

    def _mirror_image(self, values: Mapping[str, float]) -> dict[str, float]:
        if (self._count, self._absorption) != (1, "first-order") or self._derived:
            return {}
        return {"ka": values["CL"] / values["V"], "V": values["CL"] / values["ka"]}

    def _side(self, values: Mapping[str, float]) -> bool:
        return values["ka"] * values["V"] > values["CL"]

    def _bounds(self, name: str) -> str:
        return POSITIVE if name.startswith("V") else NON_NEGATIVE
