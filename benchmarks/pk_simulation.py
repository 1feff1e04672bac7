"""Predictions beside NONMEM's, their speed, and the choice of an ODE solver.

    python -m benchmarks.pk_simulation DATA_FOLDER   # agreement and speed
    python -m benchmarks.pk_simulation --solvers

The folder holds nmtest.csv, warfarin.csv and Bolus_1CPTMM.csv, from the R package nlmixr2data.
The solvers need `pip install scikit-sundae pydiffsol casadi heyoka diffrax`.
"""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pandas as pd
from numba.np.unsafe.ndarray import to_fixed_tuple
from scipy.integrate import odeint, solve_ivp

from benchmarks.tables import header, row, timed
from stochapprox import pk
from stochapprox._tables.table import Table

NONMEM_DIGITS = 5


def first_order(depot, central, CL, V, ka):
    return -ka * depot, ka * depot - CL / V * central


def saturable(central, V, VM, KM):
    return (-VM * central / (KM * V + central),)


def target_mediated(central, target, bound, V, CL, kon, koff):
    binding = kon * central * target / V - koff * bound
    return -CL / V * central - binding, 50 - 0.5 * target - binding, binding - 0.1 * bound


def concentration(central, V):
    return central / V


def best_seconds(function: Callable, *arguments, repeats: int = 7) -> float:
    return min(timed(function, *arguments)[1] for _ in range(repeats))


def agreement(folder: Path) -> None:
    events = pd.read_csv(folder / "nmtest.csv")
    dosing = {"lag2": "lagt", "F2": "bioav", "rate2": "rat2", "duration2": "dur2"}
    values = {"CL": 1.1, "V": 20, "ka": 1.5, **dosing}
    printed = events["cp"].to_numpy()
    last_digit = 10 ** (np.floor(np.log10(np.maximum(printed, 1e-30))) + 1 - NONMEM_DIGITS)
    header("model", ["rows equal to NONMEM's when rounded", "largest error, in last digits"])
    models = {
        "Compartments": pk.Compartments(1, absorption="first-order"),
        "ODE": pk.ODE(first_order, ["depot", "central"], concentration),
    }
    for name, model in models.items():
        errors = abs(1000 * pk.simulate(model, values, events) - printed) / last_digit
        row(name, [f"{(errors <= 0.5).sum()} of {len(errors)}", f"{errors.max():.4f}"])


def speed(folder: Path) -> None:
    """The call that a fit repeats: all subjects, for 100 draws of their parameters."""
    warfarin = pd.read_csv(folder / "warfarin.csv").query("dvid == 'cp'")
    one = {"CL": 0.13, "V": 8, "ka": 1.2, "lag": 0.8}
    two = one | {"Q": 1, "V2": 5}
    cases = {
        "warfarin, 1 compartment": (pk.Compartments(1, "first-order"), warfarin, one),
        "warfarin, 2": (pk.Compartments(2, "first-order"), warfarin, two),
        "warfarin, 3": (pk.Compartments(3, "first-order"), warfarin, two | {"Q3": 0.2, "V3": 20}),
        "warfarin, 1 as an ODE": (
            pk.ODE(first_order, ["depot", "central"], concentration),
            warfarin,
            one,
        ),
        "saturable elimination": (
            pk.ODE(saturable, ["central"], concentration),
            pd.read_csv(folder / "Bolus_1CPTMM.csv"),
            {"V": 70, "VM": 1000, "KM": 250},
        ),
    }
    header("study and model", ["rows a subject", "µs a subject"])
    rng = np.random.default_rng(0)
    for name, (model, events, typical) in cases.items():
        labels = events.iloc[:, 0].unique()
        shape = (100, len(labels))
        draws = {key: value * rng.lognormal(0, 0.3, shape) for key, value in typical.items()}
        seconds = best_seconds(predictor(model, events), draws, {})
        row(name, [f"{len(events) / len(labels):.0f}", f"{1e6 * seconds / np.prod(shape):.2g}"])


# Each solver takes a `Problem`, and returns a function from the subjects' parameters to their
# central amounts. A subject has 7 daily bolus doses, and 8 samples after each.
DOSES, SAMPLES = 7, np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24])
RTOL, ATOL = 1e-8, 1e-12


class Problem(NamedTuple):
    equations: Callable
    initial: list[float]
    typical: list[float]
    dose: float
    is_stiff: bool
    diffsl: str  # the same equations, in diffsol's language

    @property
    def names(self) -> list[str]:
        return list(inspect.signature(self.equations).parameters)


PROBLEMS = {
    "saturable": Problem(
        saturable, [0.0], [70, 1000, 250], 40_000, False, "-VM * central / (KM * V + central)"
    ),
    "stiff": Problem(
        target_mediated,
        [0.0, 100.0, 0.0],
        [3, 0.2, 100, 10],
        2000,
        True,
        "-CL / V * central - kon * central * target / V + koff * bound, "
        "50 - 0.5 * target - kon * central * target / V + koff * bound, "
        "kon * central * target / V - koff * bound - 0.1 * bound",
    ),
}


def dose_by_dose(problem: Problem, advance: Callable) -> Callable:
    """For solvers that only Python can call. `advance` gives the state at each sample."""

    def solve(subjects):
        amounts = np.empty((len(subjects), DOSES, len(SAMPLES)))
        for parameters, own in zip(subjects, amounts, strict=True):
            state = np.array(problem.initial)
            for day in own:
                state[0] += problem.dose
                path = advance(state, parameters)
                day[:], state = path[:, 0], path[-1].copy()
        return amounts

    return solve


def compiled_slopes(problem: Problem) -> Callable:
    equations, count = numba.njit(problem.equations), len(problem.names)
    return numba.njit(lambda t, y, p: np.array(equations(*to_fixed_tuple(np.append(y, p), count))))


def predictor(model, events: pd.DataFrame) -> Callable:
    """The call that a fit repeats."""
    table = Table(events, "ID")
    design = model._design(table)
    return design.predictor(np.arange(len(table.labels)), np.where(design.events.observed, 0, -1))


def with_cyrk(problem: Problem) -> Callable:
    states, names = problem.names[: len(problem.initial)], problem.names[len(problem.initial) :]
    initial = dict(zip(states, problem.initial, strict=True))
    model = pk.ODE(problem.equations, states, lambda central: central, initial)
    days = 24 * np.arange(DOSES)[:, None]
    amounts = np.tile([problem.dose, *0 * SAMPLES], DOSES)
    events = pd.DataFrame({"TIME": (days + np.r_[0, SAMPLES]).ravel(), "AMT": amounts})
    predict = predictor(model, events.assign(ID=0))
    return lambda subjects: predict(dict(zip(names, subjects.T[..., None], strict=True)), {})


def with_scipy(problem: Problem) -> Callable:
    slopes, times = compiled_slopes(problem), np.r_[0, SAMPLES]
    settings = {"rtol": RTOL, "atol": ATOL, "tfirst": True, "mxstep": 20_000}
    return dose_by_dose(problem, lambda y, p: odeint(slopes, y, times, (p,), **settings)[1:])


def with_sundae(problem: Problem) -> Callable:
    from sksundae.cvode import CVODE

    slopes, current = compiled_slopes(problem), np.empty(len(problem.typical))

    def fill(t, y, result):
        result[:] = slopes(t, y, current)

    method = "BDF" if problem.is_stiff else "Adams"
    solver = CVODE(fill, method=method, rtol=RTOL, atol=ATOL, max_num_steps=20_000)

    def advance(state, parameters):
        current[:] = parameters
        return solver.solve(np.r_[0, SAMPLES], state).y[1:]

    return dose_by_dose(problem, advance)


def with_diffsol(problem: Problem) -> Callable:
    import pydiffsol

    states, names = problem.names[: len(problem.initial)], problem.names[len(problem.initial) :]
    inputs = ", ".join(f"{name} = 1" for name in [*(f"{each}0" for each in states), *names])
    starts = ", ".join(f"{each} = {each}0" for each in states)
    methods = pydiffsol.OdeSolverType
    solver = pydiffsol.Ode(
        f"in_i {{ {inputs} }} u_i {{ {starts} }} F_i {{ {problem.diffsl} }}",
        ode_solver=methods.bdf if problem.is_stiff else methods.tsit45,
    )
    solver.rtol, solver.atol = RTOL, ATOL
    return dose_by_dose(problem, lambda y, p: solver.solve_dense(np.append(y, p), SAMPLES).ys.T)


def with_heyoka(problem: Problem) -> Callable:
    import heyoka

    states = [heyoka.expression(name) for name in problem.names[: len(problem.initial)]]
    slopes = problem.equations(*states, *(heyoka.par[i] for i in range(len(problem.typical))))
    solver = heyoka.taylor_adaptive(
        list(zip(states, slopes, strict=True)), problem.initial, tol=RTOL
    )
    times = np.r_[0, SAMPLES]

    def advance(state, parameters):
        solver.time, solver.state[:], solver.pars[:] = 0.0, state, parameters
        return solver.propagate_grid(times)[-1][1:]

    return dose_by_dose(problem, advance)


def with_casadi(problem: Problem) -> Callable:
    import casadi

    x, p = casadi.SX.sym("x", len(problem.initial)), casadi.SX.sym("p", len(problem.typical))
    slopes = casadi.vertcat(*problem.equations(*casadi.vertsplit(x), *casadi.vertsplit(p)))
    method = "bdf" if problem.is_stiff else "adams"
    settings = {"reltol": RTOL, "abstol": ATOL, "linear_multistep_method": method}
    day = casadi.integrator("day", "cvodes", {"x": x, "p": p, "ode": slopes}, 0, SAMPLES, settings)
    parameters, state, amounts = (
        casadi.MX.sym("p", p.numel()),
        casadi.MX(casadi.DM(problem.initial)),
        [],
    )
    for _ in range(DOSES):
        path = day(x0=state + problem.dose * np.eye(x.numel())[0], p=parameters)["xf"]
        state = path[:, -1]
        amounts.append(path[0, :].T)
    subject = casadi.Function("subject", [parameters], [casadi.vertcat(*amounts)])
    return lambda subjects: subject(subjects.T).full().T


def with_diffrax(problem: Problem) -> Callable:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    term = diffrax.ODETerm(lambda t, y, p: jax.numpy.stack(problem.equations(*y, *p)))
    method = diffrax.Kvaerno5() if problem.is_stiff else diffrax.Tsit5()
    gains = {"pcoeff": 0.4, "icoeff": 0.3} if problem.is_stiff else {}  # as its manual advises
    settings = {
        "saveat": diffrax.SaveAt(ts=SAMPLES),
        "stepsize_controller": diffrax.PIDController(RTOL, ATOL, **gains),
        "max_steps": 20_000,
    }

    def subject(parameters):
        def day(state, _):
            dosed = state.at[0].add(problem.dose)
            path = diffrax.diffeqsolve(term, method, 0, 24, None, dosed, parameters, **settings).ys
            return path[-1], path[:, 0]

        return jax.lax.scan(day, jax.numpy.array(problem.initial), length=DOSES)[1]

    solve = jax.jit(jax.vmap(subject))
    return lambda subjects: np.asarray(solve(subjects))


SOLVERS = {
    "CyRK, as `pk.ODE`": with_cyrk,
    "heyoka": with_heyoka,
    "Diffrax": with_diffrax,
    "diffsol": with_diffsol,
    "SciPy's `odeint`": with_scipy,
    "CasADi's CVODES": with_casadi,
    "scikit-sundae's CVODE": with_sundae,
}


def accurate_amounts(problem: Problem, subjects: np.ndarray) -> np.ndarray:
    slopes, settings = compiled_slopes(problem), {"rtol": 1e-11, "atol": 1e-14, "t_eval": SAMPLES}

    def advance(state, parameters):
        return solve_ivp(slopes, (0, 24), state, "Radau", args=(parameters,), **settings).y.T

    return dose_by_dose(problem, advance)(subjects)


def solvers() -> None:
    """120 subjects are timed, or 8 stiff ones. The first 3 are checked against Radau."""
    rng, cases = np.random.default_rng(0), []
    for problem in PROBLEMS.values():
        shape = (8 if problem.is_stiff else 120, len(problem.typical))
        subjects = problem.typical * rng.lognormal(0, 0.3, shape)
        cases.append((problem, subjects, accurate_amounts(problem, subjects[:3])))
    header("solver", [f"{name}: {cell}" for name in PROBLEMS for cell in ("µs", "error")])
    for name, prepare in SOLVERS.items():
        cells = []
        for problem, subjects, expected in cases:
            solve = prepare(problem)
            amounts = solve(subjects)
            seconds = best_seconds(solve, subjects, repeats=2 if problem.is_stiff else 7)
            error = abs(amounts[:3].reshape(expected.shape) / expected - 1).max()
            cells += [f"{1e6 * seconds / len(subjects):,.0f}", f"{error:.0e}"]
        row(name, cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("folder", nargs="?", type=Path)
    choice.add_argument("--solvers", action="store_true")
    arguments = parser.parse_args()
    if arguments.solvers:
        solvers()
    else:
        agreement(arguments.folder)
        speed(arguments.folder)
