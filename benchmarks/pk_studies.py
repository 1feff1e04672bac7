"""Public studies in a data folder, each with its model, and a simulated one with censoring."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from stochapprox import pk
from stochapprox.em import Covariate, MixedEffects, MixedEffectsFit

ORAL = pk.Compartments(1, absorption="first-order")


@dataclass(frozen=True)
class Study:
    frame: pd.DataFrame
    settings: dict[str, Any]
    y: str = "DV"
    group: str = "ID"
    output: str | None = None

    def fit(self, seed: int = 0, **changes: Any) -> MixedEffectsFit:
        model = MixedEffects(**self.settings | changes)
        return model.fit(self.frame, self.y, self.group, output=self.output, seed=seed)


def log_normal(model: Any, start: dict[str, float], **settings: Any) -> dict[str, Any]:
    return {"model": model, "start": start, "positive": list(start), **settings}


def phenobarbital(folder: Path) -> Study:
    frame = pd.read_csv(folder / "pheno_sd.csv").eval("LOW = 1 * (APGR < 5)")
    per_kilogram = Covariate("WT", 1, form="power", coefficient=1)
    covariates = {"CL": per_kilogram, "V": [per_kilogram, "LOW"]}
    start = {"CL": 0.005, "V": 1}
    settings = log_normal(pk.Compartments(1), start, covariates=covariates, outcome="proportional")
    return Study(frame, settings)


def warfarin(folder: Path) -> Study:
    frame = pd.read_csv(folder / "warfarin.csv").rename(columns=str.upper)
    start = {"ka": 1, "V": 8, "CL": 0.1, "lag": 0.5}
    frame = frame[frame["DVID"] == "cp"].drop(columns="DVID")
    return Study(frame, log_normal(ORAL, start, outcome="combined"))


def saturable(folder: Path) -> Study:
    frame = pd.read_csv(folder / "Bolus_1CPTMM.csv")[["ID", "TIME", "DV", "AMT", "EVID"]]
    model = pk.ODE(
        lambda central, V, Vmax, Km: -Vmax * (central / V) / (Km + central / V),
        ["central"],
        output=lambda central, V: central / V,
    )
    start = {"V": 50, "Vmax": 700, "Km": 400}
    return Study(frame, log_normal(model, start, outcome="proportional"))


def toenail(folder: Path) -> Study:
    frame = pd.read_csv(folder / "toenail.csv")
    frame["severe"] = frame["outcome"] == "moderate or severe"
    frame["treated_time"] = frame["time"] * (frame["treatment"] == "terbinafine")
    settings = {
        "model": lambda p, d: expit(p["logit"]),
        "start": {"logit": 0},
        "covariates": {"logit": ["treatment", "time", "treated_time"]},
        "outcome": "binomial",
    }
    return Study(frame, settings, "severe", "patientID")


def censored_study(subjects: int, seed: int) -> tuple[Study, pd.Series]:
    """Three oral doses, with the lowest fifth of the samples censored; and the true values."""
    rng = np.random.default_rng(seed)
    typical, deviations = {"ka": 1.5, "V": 30, "CL": 4}, {"ka": 0.5, "V": 0.2, "CL": 0.3}
    one = pd.DataFrame({"TIME": [0, 0.5, 1, 2, 6, 11.9, 26, 36, 42, 48], "AMT": [100] + [0] * 9})
    one = one.assign(II=12 * (one.AMT > 0), ADDL=2 * (one.AMT > 0))
    frame = pd.concat([one] * subjects, ignore_index=True)
    frame["ID"] = np.arange(subjects).repeat(len(one))
    own = {
        name: typical[name] * rng.lognormal(0, deviation, subjects).repeat(len(one))
        for name, deviation in deviations.items()
    }
    concentrations = pk.simulate(ORAL, own, frame)
    measured = rng.normal(concentrations, np.hypot(0.1, 0.1 * concentrations))
    limit = 0.5
    frame["DV"] = np.where(frame.AMT > 0, np.nan, np.maximum(measured, limit))
    frame["CENS"] = 1 * ((measured < limit) & (frame.AMT == 0))
    truth = typical | {f"var({name})": each**2 for name, each in deviations.items()}
    truth |= {"sd(additive error)": 0.1, "sd(proportional error)": 0.1}
    settings = log_normal(ORAL, {"ka": 1, "V": 20, "CL": 2}, outcome="combined")
    return Study(frame, settings), pd.Series(truth)
