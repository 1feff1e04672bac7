"""Fits of format 3, with outputs and occasions, and what to ask of each.

`stored/fits-3.pickle` holds each one's pickle and its answers, and `stored/NAME-3.json` its file.
The pickles name the functions here, so never rename or change those.
"""

import numpy as np
import pandas as pd

from stochapprox import em, pk


def clearance(V, k):
    return k * V


def measured(concentration):
    return concentration


def logit_of_pain(concentration, a, b):
    return a - b * concentration


def both(p, d):
    concentration = 100 / p["V"] * np.exp(-p["k"] * d["TIME"])
    return {"cp": concentration, "pain": logit_of_pain(concentration, p["a"], p["b"])}


def study():
    """Two periods, each with a dose, four concentrations and four scores of pain."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(24):
        volume, rate = rng.lognormal(np.log([20, 0.2]), 0.3)
        for period in (1, 2):
            rows.append((subject, period, 0, 100, 1 if period == 1 else 4, None, None))
            own = {"V": volume, "k": rate * rng.lognormal(0, 0.2), "a": 3, "b": 0.8}
            for time in (1, 3, 6, 12):
                values = both(own, {"TIME": time})
                score = np.searchsorted([0, 1.5, 2.5], values["pain"] + rng.logistic())
                sample = values["cp"] * rng.lognormal(0, 0.1)
                rows += [
                    (subject, period, time, 0, 0, *each)
                    for each in [("cp", sample), ("pain", score)]
                ]
    return pd.DataFrame(rows, columns=["ID", "OCC", "TIME", "AMT", "EVID", "DVID", "DV"])


_SETTINGS = {
    "start": {"V": 10, "k": 0.1, "a": 1, "b": 0.5},
    "positive": ["V", "k"],
    "random": ["V", "k"],
    "outcome": {"cp": "lognormal", "pain": "ordinal"},
    "occasions": {"OCC": "k"},
}
_CLOSED_FORM = pk.Compartments(
    1, parameters={"CL": clearance}, output={"cp": measured, "pain": logit_of_pain}
)
MODELS = {
    "events": em.MixedEffects(_CLOSED_FORM, **_SETTINGS),
    "function": em.MixedEffects(both, **_SETTINGS),
}


def ANSWERS(fit):
    frame = study().head(40)
    residuals = fit.residuals(frame).drop(columns="output")
    return fit.estimates(), fit.predict(frame), residuals, fit.occasion_effects, fit.summary()
