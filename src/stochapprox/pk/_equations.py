"""The user's functions, compiled into the C callbacks that the solver calls.

Each callback is `(result, elapsed, state, context)`. The context holds the time at which the
solver started, the solver's noise, the infusion rate into each state, and the parameters.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError

from stochapprox._arguments import Array
from stochapprox._jit import jit

TIME = "t"
MAX_OUTPUTS = 100
ORIGIN, NOISE, FIRST_RATE = range(3)  # positions in the context

_POINTER = types.CPointer(types.float64)
_CALLBACK = types.void(_POINTER, types.float64, _POINTER, _POINTER)
_CALLED_BY_NUMBA = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALAR = (types.Float, types.Integer, types.Boolean)


def argument_names(role: str, function: Any) -> tuple[str, ...]:
    if not inspect.isfunction(function):
        raise TypeError(f"{role} must be a plain Python function, not {function!r:.80}")
    arguments = inspect.signature(function).parameters
    for each in arguments.values():
        if each.kind != each.POSITIONAL_OR_KEYWORD or each.default is not each.empty:
            raise TypeError(
                f"each argument of {role} must be the plain name of a state, a parameter or t, "
                f"with no default, but {each} is not"
            )
    return tuple(arguments)


@jit
def _denoised(value: float, noise: float) -> float:
    """A state that has decayed may dip below 0 by the solver's error, and C**γ would be NaN."""
    return 0.0 if -noise < value < 0 else value


class CompiledEquations:
    def __init__(
        self,
        states: tuple[str, ...],
        parameters: tuple[str, ...],
        derivatives: Callable[..., Any],
        outputs: Sequence[Callable[..., Any]],
        initial: Mapping[str, Callable[..., Any] | float],
    ) -> None:
        self._size, first_parameter = len(states), FIRST_RATE + len(states)
        self._context_size = first_parameter + len(parameters)
        self._expressions = {
            TIME: f"context[{ORIGIN}] + elapsed",
            **{name: f"denoised(state[{i}], context[{NOISE}])" for i, name in enumerate(states)},
            **{name: f"context[{first_parameter + i}]" for i, name in enumerate(parameters)},
        }
        self._namespace: dict[str, Any] = {"denoised": _denoised, "nan": np.nan}

        slopes = self._call("derivatives", derivatives, self._size)
        infused = [f"result[{i}] += context[{FIRST_RATE + i}]" for i in range(self._size)]
        self.derivatives = self._callback(
            self._size, [f"{_results(self._size)} = {slopes}", *infused]
        )
        values = [self._call("output", each, 1) for each in outputs]
        self.output = self._callback(
            len(values), [f"result[{i}], = {value}" for i, value in enumerate(values)]
        )
        self._width = max(self._size, len(values))
        starts = [self._start(name, initial.get(name, 0.0)) for name in states]
        self.initial = self._callback(
            self._size, [f"result[{i}], = {start}" for i, start in enumerate(starts)]
        )

    def sample(self) -> Array:
        """The functions' values at a few fixed points, which tell one model from another."""
        state = np.sqrt(np.arange(2.0, 2 + self._size))
        return np.ravel(
            [
                self._value(callback, scale, scale * state)
                for scale in (0.01, 1.0, 100.0)
                for callback in (self.derivatives, self.output, self.initial)
            ]
        )

    def superpose(self) -> bool:
        """Whether the slopes are linear in the states, at every scale that is tried."""
        rng = np.random.default_rng(0)
        for scale in np.logspace(-6, 9, 16):
            first, second = scale * rng.uniform(1, 9, (2, self._size))
            states = first + second, 0 * first, first, second
            slopes = np.array([self._value(self.derivatives, 1.0, each) for each in states])
            if not (abs([1, 1, -1, -1] @ slopes) <= 1e-9 * abs(slopes).sum(axis=0)).all():
                return False
        return True

    def _value(self, callback: Any, elapsed: float, state: Array) -> Array:
        """With fixed parameters."""
        result, context = np.zeros(self._width), np.log(np.arange(2.0, 2 + self._context_size))
        pointer = callback.ctypes.argtypes[0]
        arrays = [each.ctypes.data_as(pointer) for each in (result, state, context)]
        callback.ctypes(arrays[0], elapsed, *arrays[1:])
        return result

    def _start(self, state: str, value: Callable[..., Any] | float) -> str:
        if callable(value):
            return self._call(f"the initial value of {state}", value, 1)
        return f"({value!r},)"

    def _call(self, role: str, function: Callable[..., Any], count: int) -> str:
        """Compile `function`, and return an expression for the sequence of its values."""
        names = argument_names(role, function)
        try:
            compiled = numba.njit((types.float64,) * len(names), **_CALLED_BY_NUMBA)(function)
        except NumbaError as error:
            raise TypeError(
                f"{role} could not be compiled. It may use arithmetic, `if`, `math`, NumPy, and "
                f"functions decorated with numba.njit. Numba says: {error}"
            ) from None
        label = f"function_{len(self._namespace)}"
        self._namespace[label] = compiled
        call = f"{label}({', '.join(self._expressions[name] for name in names)})"

        returned = compiled.nopython_signatures[0].return_type
        if isinstance(returned, _SCALAR):
            returned, call = types.UniTuple(returned, 1), f"({call},)"
        is_tuple = isinstance(returned, types.BaseTuple)
        if not (is_tuple and all(isinstance(each, _SCALAR) for each in returned)):
            wanted = "a number" if count == 1 else "a tuple of numbers, as in `return a, b`"
            raise TypeError(f"{role} must return {wanted}, not {returned}")
        if len(returned) != count:
            raise ValueError(f"{role} must return {count} value(s), not {len(returned)}")
        return call

    def _callback(self, count: int, statements: list[str]) -> Any:
        # Numba cannot match arguments by name, so the call is written out. The text holds only
        # numbers and our own names. An exception cannot cross C, so it becomes NaN.
        source = [
            "def callback(result, elapsed, state, context):",
            "    try:",
            *(f"        {statement}" for statement in statements),
            "    except Exception:",
            *(f"        result[{index}] = nan" for index in range(count)),
        ]
        exec("\n".join(source), self._namespace)
        return numba.cfunc(_CALLBACK, error_model="numpy")(self._namespace.pop("callback"))


def _results(count: int) -> str:
    return "".join(f"result[{index}], " for index in range(count))
