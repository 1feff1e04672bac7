"""Predictions beside NONMEM's, and their speed.

The folder holds nmtest.csv, warfarin.csv and Bolus_1CPTMM.csv, from the R package nlmixr2data.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tables import header, row, timed
from stochapprox import pk
from stochapprox._tables.table import Table

NONMEM_DIGITS = 5


def first_order(depot, central, CL, V, ka):
    return -ka * depot, ka * depot - CL / V * central


def saturable(central, V, VM, KM):
    return (-VM * central / (KM * V + central),)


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


def predictor(model, events: pd.DataFrame) -> Callable:
    """The call that a fit repeats."""
    table = Table(events, "ID")
    design = model._design(table)
    return design.predictor(np.arange(len(table.labels)), np.where(design.events.observed, 0, -1))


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    agreement(folder)
    speed(folder)
