"""CyRK's C interface.

Its `nbsolve2_ivp` wraps the same functions, but takes Numba seconds to compile in each process and
cannot be cached. Passed as arguments, these pointers leave our loop cacheable.
"""

from functools import cache
from typing import Any

import numpy as np

from stochapprox._arguments import Array
from stochapprox._extras import require_extra
from stochapprox._jit import jit

_MAX_MEGABYTES = 2000


@cache
def interface() -> tuple[Any, ...]:
    """The last arguments of `solve`, and then the codes of the explicit and the stiff method."""
    require_extra("CyRK")
    from CyRK import find_ode_method_int
    from CyRK.nb import numba_solver as c

    methods = map(find_ode_method_int, ("DOP853", "LSODA"))
    return c.c_numba_cysolve_ivp, c.c_get_success, c.c_get_size, c.c_get_y_ptr, c.c_free, *methods


@jit
def solve(
    path: Array,
    state: Array,
    times: Array,
    context: Array,
    tolerances: Array,
    derivatives: int,
    method: int,
    max_steps: int,
    longest_step: float,
    library: Any,
) -> bool:
    """Integrate from `state` at 0, put the state at each of `times` in a row of `path`, and tell
    if that succeeded. `tolerances` holds the relative and the absolute one."""
    integrate, succeeded, length_of, states_of, free = library
    count, size = len(times), len(state)
    solution = integrate(
        derivatives,
        0.0,
        times[-1],
        state.ctypes.data,
        size,
        method,
        count + 1,  # the expected size
        0,  # extra outputs
        context.ctypes.data,
        context.nbytes,
        max_steps,
        _MAX_MEGABYTES,
        False,  # dense output
        times.ctypes.data,
        count,
        0,  # a function to call before the derivatives
        0,  # events
        0,  # their number
        tolerances.ctypes.data,
        1,
        tolerances.ctypes.data + tolerances.itemsize,
        1,
        longest_step,
        0.0,  # the first step, which the solver then chooses
        False,  # keep the solver
    )
    success: bool = succeeded(solution) and length_of(solution) == count
    if success:
        states = states_of(solution)
        for row in range(count):
            for column in range(size):
                path[row, column] = states[row * size + column]
                success &= np.isfinite(path[row, column])
    free(solution)
    return success
