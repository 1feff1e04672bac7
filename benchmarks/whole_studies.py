"""Five studies of NONMEM's tutorial with its results, and warfarin's two outputs, from their files.

The tutorial is R. J. Bauer, "NONMEM Tutorial Part II", CPT: Pharmacometrics & Systems Pharmacology
8 (2019). Its files come with the R package `nonmem2rx`. Every start is a rough one.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.pk_studies import Study, log_normal
from stochapprox import pk
from stochapprox.em import Covariate


class Published(NamedTuple):
    """Estimates with their standard errors. Those of positive parameters are of logarithms."""

    typical: dict[str, tuple[float, float]]
    errors: dict[str, float]  # standard deviations
    objective: float | None = None  # −2 log-likelihood, without log 2π for each normal observation


def covariates(folder: Path) -> Study:
    terms = [Covariate("WT", 70, form="power"), Covariate("AGE", 50, form="power"), "SEX"]
    settings = log_normal(
        pk.Compartments(1),
        {"CL": 1, "V": 10},
        covariates={"CL": terms, "V": terms},
        covariance="full",
        outcome="proportional",
    )
    return Study(pk.read_events(folder / "501.csv"), settings)


def censored(folder: Path) -> Study:
    events, limit = pk.read_events(folder / "ad3tr4.csv"), np.exp(-3.5)
    below = (events["EVID"] == 0) & (events["CONC"] < limit)
    events = events.assign(DV=events["CONC"].clip(lower=limit), CENS=below.astype(int))
    start = {"CL": 2, "V": 10, "Q": 1, "V2": 20}
    return Study(
        events, log_normal(pk.Compartments(2), start, covariance="full", outcome="lognormal")
    )


def binary(folder: Path) -> Study:
    outputs = {
        0: lambda concentration: 1000 * concentration,
        1: lambda concentration, a, b: expit(a + b * 1000 * concentration),
    }
    kinetics = {"ka": 1, "V": 10, "CL": 5}
    settings = {
        "model": pk.Compartments(1, "first-order", output=outputs),
        "start": kinetics | {"a": 0, "b": 0.01},
        "positive": list(kinetics),
        "random": list(kinetics),
        "covariance": "full",
        "outcome": {0: "proportional", 1: "binomial"},
    }
    events = pk.read_events(folder / "wexample10.csv", roles={"AMT": "DOSE", "DV": "Y"})
    return Study(events, settings, output="TYPE")


def _binding(drug, tissue, target, V, k10, k12, k21, Vm, Km, k03, k30):
    bound = drug * target / (drug + Km * V)
    return (
        -(k10 + k12) * drug + k21 * tissue - Vm * bound,
        k12 * drug - k21 * tissue,
        k03 - k30 * target - (Vm - k30) * bound,
    )


def binding(folder: Path) -> Study:
    model = pk.ODE(
        _binding,
        ["drug", "tissue", "target"],
        output={1: lambda drug, V: drug / V, 3: lambda target, V: target / V},
        initial={"target": lambda k03, k30: k03 / k30},
    )
    start = {"V": 30, "k10": 0.2, "k12": 1, "k21": 1, "Vm": 5, "Km": 1, "k03": 20, "k30": 1}
    settings = log_normal(model, start, covariance="full", outcome="proportional")
    return Study(pk.read_events(folder / "r2comp.csv"), settings, output="CMT")


def occasions(folder: Path) -> Study:
    """NONMEM's sites are random. Here they are a factor."""
    events = pk.read_events(folder / "superid30.csv").astype({"SID": "category"})
    settings = log_normal(
        pk.Compartments(1),
        {"CL": 1, "V": 10},
        covariates={"CL": "SID", "V": "SID"},
        occasions={"OCC": ["CL", "V"]},
        covariance="full",
        outcome="proportional",
    )
    return Study(events, settings)


def _turnover(depot, central, activity, ka, CL, V, baseline, kout, IC50):
    concentration = central / V
    return (
        -ka * depot,
        ka * depot - CL * concentration,
        kout * (baseline * IC50 / (IC50 + concentration) - activity),
    )


def response(folder: Path) -> Study:
    """Warfarin's concentration, and the activity of the prothrombin complex that it inhibits."""
    model = pk.ODE(
        _turnover,
        ["depot", "central", "activity"],
        output={"cp": lambda central, V: central / V, "pca": lambda activity: activity},
        initial={"activity": lambda baseline: baseline},
    )
    start = {"ka": 1, "CL": 0.1, "V": 10, "baseline": 100, "kout": 0.1, "IC50": 2}
    settings = log_normal(model, start, outcome={"cp": "combined1", "pca": "additive"})
    return Study(pk.read_events(folder / "warfarin.csv"), settings, output="dvid")


STUDIES = {
    "501.csv": covariates,
    "ad3tr4.csv": censored,
    "wexample10.csv": binary,
    "r2comp.csv": binding,
    "superid30.csv": occasions,
    "warfarin.csv": response,
}
NONMEM = {
    "501.csv": Published(
        {"CL": (1.071, 0.039), "V": (3.467, 0.050)}, {"proportional": 0.0499**0.5}, 1051.79
    ),
    "ad3tr4.csv": Published(
        {"CL": (1.675, 0.044), "V": (1.608, 0.054), "Q": (0.738, 0.072), "V2": (2.373, 0.071)},
        {"lognormal": 0.274},
    ),
    "wexample10.csv": Published(
        {
            "ka": (1.123, 0.022),
            "V": (3.389, 0.017),
            "CL": (2.436, 0.018),
            "a": (-0.648, 0.095),
            "b": (0.0808, 0.0062),
        },
        {"0 proportional": 0.0228**0.5},
        10022.2,
    ),
    "r2comp.csv": Published(
        {
            "V": (3.889, 0.071),
            "k10": (-2.225, 0.072),
            "k12": (0.588, 0.051),
            "k21": (-0.168, 0.072),
            "Vm": (2.310, 0.059),
            "Km": (0.271, 0.070),
            "k03": (3.661, 0.067),
            "k30": (-0.725, 0.062),
        },
        {"1 proportional": 0.00951**0.5, "3 proportional": 0.02256**0.5},
        -4706.2,
    ),
    "superid30.csv": Published(
        {
            "var(CL)": (0.0288, 0.003),
            "var(V)": (0.0289, 0.003),
            "var(CL|OCC)": (0.01057, 0.0009),
            "var(V|OCC)": (0.01077, 0.0009),
        },
        {"proportional": 0.00991**0.5},
    ),
}


def for_nlmixr2(study: Study) -> pd.DataFrame:
    """The same rows, with the columns that `nlmixr2_fits.R` takes."""
    frame = study.frame.rename(columns=str.upper)
    frame["ID"] = frame["ID"].factorize()[0] + 1
    if "EVID" not in frame:
        frame["EVID"] = (frame["AMT"] > 0).astype(int)
    if study.output == "TYPE":  # its SAEM has no binary outcome, so it gets the rest alone
        frame = frame[frame.pop("TYPE") == 0]
    elif study.output is not None:
        outputs = frame.pop(study.output.upper()).where(frame["EVID"] == 0)
        frame["DVID"] = outputs.factorize(sort=True)[0] + 1
    if "AGE" in frame:
        frame = frame.assign(LOGWT=np.log(frame["WT"] / 70), LOGAGE=np.log(frame["AGE"] / 50))
    return frame.filter(regex="^(ID|TIME|DV|AMT|RATE|EVID|CENS|DVID|OCC|LOGWT|LOGAGE|SEX)$")
