"""Fits of event tables against references, simulated truth and nlmixr2. `peer` needs it in R."""

import argparse
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logit, logsumexp
from tqdm import trange

from benchmarks import pk_studies, whole_studies
from benchmarks.pk_studies import Study
from benchmarks.tables import header, interleaved, row, timed
from stochapprox.em import Covariate

_SEEDS = 5
_COMPARED = ("phenobarbital", "warfarin", "saturable", "warfarin.csv")  # with nlmixr2's estimates
_SLOW = ("r2comp.csv",)  # beside such a fit, compiling takes no time
_PATIENCE = 4
_STARTING_R = 30  # seconds, which is ample to load nlmixr2 and build a model
# By FOCE with interaction. The effect of a low Apgar score is published as a factor 1.1589.
_NONMEM = {
    "CL": 0.004696,
    "V": 0.9843,
    "V:LOW": np.log(1.1589),
    "var(CL)": 0.02935,
    "var(V)": 0.02791,
    "sd(proportional error)": 0.1151,
}


def references(folder: Path) -> None:
    study = pk_studies.phenobarbital(folder)
    fit = study.fit()
    table = fit.estimates().loc[list(_NONMEM)]
    header("phenobarbital", [*_NONMEM, "log-likelihood"])
    at_theirs = _log_likelihood_at(study, _NONMEM)
    row("NONMEM", [f"{value:.4g}" for value in _NONMEM.values()] + [f"{at_theirs:.2f}"])
    row("ours", [f"{value:.4g}" for value in table.estimate] + [f"{fit.log_likelihood:.2f}"])
    gaps = (table.estimate - [*_NONMEM.values()]) / table.standard_error
    row("gap, in standard errors", [f"{gap:+.2f}" for gap in gaps] + [""])

    header(f"worst of {_SEEDS} seeds", ["standard error", "log-likelihood", "in its stated errors"])
    study = pk_studies.warfarin(folder)
    fits = [study.fit(seed) for seed in range(_SEEDS)]
    log_likelihood = _warfarin_by_brute_force(study.frame, fits[0])
    ratios, misses = [], []
    for fit in fits:
        table = fit.estimates()
        ratios.append(table.standard_error / _standard_errors(log_likelihood, table.estimate))
        misses.append(fit.log_likelihood - log_likelihood(table.estimate.to_numpy()))
    row("warfarin", [f"{abs(np.subtract(ratios, 1)).max():.1%}", *_worst(misses, fits)])
    fits = [pk_studies.toenail(folder).fit(seed) for seed in range(_SEEDS)]
    row("toenail", ["", *_worst([fit.log_likelihood + 625.398 for fit in fits], fits)])


def _worst(misses: list[float], fits: list) -> list[str]:
    in_errors = np.divide(misses, [fit.log_likelihood_error for fit in fits])
    return [f"{np.abs(misses).max():.3f}", f"{abs(in_errors).max():.1f}"]


def _warfarin_by_brute_force(frame: pd.DataFrame, fit, draws: int = 1 << 21):
    """The log-likelihood by wide quasi-random draws. The fit only says where V and CL are."""
    widths = np.array([0.55, 0.045, 0.05, 0.4])[:, None]  # of log ka, V, CL and lag
    centres = np.log(fit.fixed) + fit.random_effects * [0, 1, 1, 0]
    estimates, subjects = fit.estimates().estimate.to_numpy(), []

    def log_weights(p, logs, curves, y, log_density):
        prior = stats.norm.logpdf(logs.T, np.log(p[:4]), np.sqrt(p[4:8])).sum(axis=1)
        variances = p[8] ** 2 + (p[9] * curves) ** 2
        own = -((y - curves) ** 2 / variances + np.log(2 * np.pi * variances)).sum(axis=1) / 2
        return prior + own - log_density - np.log(draws)

    for seed, (subject, rows) in enumerate(frame.groupby("ID")):
        uniform = stats.qmc.Sobol(4, seed=seed).random(draws).T.clip(1e-12)
        logs = centres.loc[subject].to_numpy()[:, None] + widths * logit(uniform)
        log_density = np.log(uniform * (1 - uniform) / widths).sum(axis=0)
        ka, volume, clearance, lag = np.exp(logs)[..., None]
        samples, k = rows[rows.EVID == 0], clearance / volume
        t, y = np.maximum(samples.TIME.to_numpy() - lag, 0), samples.DV.to_numpy()
        curves = rows.AMT.max() * ka / (volume * (ka - k)) * (np.exp(-k * t) - np.exp(-ka * t))
        # Thinned without bias: a draw of small weight is kept by chance, and then counts for more.
        weights = np.nan_to_num(log_weights(estimates, logs, curves, y, log_density), nan=-np.inf)
        chances = np.minimum(2e4 * np.exp(weights - logsumexp(weights)), 1)
        kept = np.diff(np.floor(chances.cumsum()), prepend=0) > 0
        subjects.append((logs[:, kept], curves[kept], y, log_density[kept] + np.log(chances[kept])))
    return lambda p: sum(logsumexp(log_weights(p, *each)) for each in subjects)


def _standard_errors(log_likelihood, estimates: pd.Series) -> np.ndarray:
    point = estimates.to_numpy()
    moves, centre = np.diag(1e-3 * point), log_likelihood(point)

    def curvature(move):
        return 2 * centre - log_likelihood(point + move) - log_likelihood(point - move)

    along = list(map(curvature, moves))
    information = np.diag(along)
    for i, j in zip(*np.tril_indices(len(point), -1), strict=True):
        mixed = (curvature(moves[i] + moves[j]) - along[i] - along[j]) / 2
        information[i, j] = information[j, i] = mixed
    return np.sqrt(np.linalg.inv(information).diagonal()) * moves.diagonal()


def _log_likelihood_at(study: Study, values: dict[str, float]) -> float:
    """With every estimate held."""
    values, settings = dict(values), {"random": list(study.settings["start"])}
    if "V:LOW" in values:
        covariates = study.settings["covariates"]
        low = Covariate("LOW", coefficient=values.pop("V:LOW"))
        settings["covariates"] = covariates | {"V": [covariates["CL"], low]}
    return study.fit(start=values, fix=list(values), **settings).log_likelihood


def tutorial(folder: Path, names: list[str], seeds: int) -> None:
    columns = ["converged", "estimate, in its standard errors", "standard error", "residual error"]
    header(f"worst of {seeds} seeds, beside NONMEM", [*columns, "our objective", "its objective"])
    for name in names or whole_studies.NONMEM:
        study, published = whole_studies.STUDIES[name](folder), whole_studies.NONMEM[name]
        fits = [study.fit(seed) for seed in range(seeds)]
        misses = np.max([_misses(fit, study, published) for fit in fits], axis=0)
        cells = "{:.2f} {:.0%} {:.1%} {:.1f}".format(*misses).split()
        row(name, [str(sum(fit.converged for fit in fits)), *cells, f"{published.objective or ''}"])


def _misses(fit, study: Study, published: whole_studies.Published) -> list[float]:
    table = fit.estimates().loc[list(published.typical)]
    is_log = table.index.isin(study.settings["positive"])
    found = np.where(is_log, np.log(abs(table.estimate)), table.estimate)
    spreads = table.standard_error / np.where(is_log, table.estimate, 1)
    values, standard_errors = np.transpose([*published.typical.values()])
    errors = fit.error[list(published.errors)] / [*published.errors.values()]
    outcome = study.settings["outcome"]
    binary = [
        name for name in fit.outputs if outcome != "proportional" and outcome[name] == "binomial"
    ]
    normal_rows = fit.observations - sum(fit.outputs[name] for name in binary)
    return [
        abs((found - values) / standard_errors).max(),
        abs(spreads.to_numpy() / standard_errors - 1).max(),
        abs(errors - 1).max(),
        -2 * fit.log_likelihood - normal_rows * np.log(2 * np.pi),
    ]


def peer(folder: Path, names: list[str], seeds: int) -> None:
    """nlmixr2 is stopped after `_PATIENCE` times our time, unless its estimates are wanted."""
    columns = ["ours, s", "nlmixr2, s", "its SAEM alone, s", "that ÷ ours"]
    header(
        f"median of {seeds} seeds", [*columns, "log-likelihood: ours minus that at its estimates"]
    )
    studies = {name: getattr(pk_studies, name) for name in _COMPARED[:3]} | whole_studies.STUDIES
    for name in names or studies:
        study, results = studies[name](folder), []
        if name not in _SLOW:
            study.fit()  # which compiles
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
            frame = whole_studies.for_nlmixr2(study) if name.endswith(".csv") else study.frame
            frame.to_csv(file.name, index=False)
            for seed in range(1, seeds + 1):
                fit, ours = timed(study.fit, seed)
                limit = None if name in _COMPARED else _PATIENCE * ours + _STARTING_R
                theirs = _nlmixr2_fit(studies[name].__name__, file.name, seed, limit)
                seconds, saem, estimates = theirs or (np.nan, _PATIENCE * ours, {})
                gain = np.nan
                if name in _COMPARED:
                    gain = fit.log_likelihood - _log_likelihood_at(study, estimates)
                results.append([ours, seconds, saem, saem / ours, gain])
        *times, gain = np.median(results, axis=0)
        cells = [f"{value:.1f}" for value in times]
        if np.isnan(times[1]):
            cells[1:] = ["stopped", f"> {cells[2]}", f"> {_PATIENCE}"]
        row(name, [*cells, "" if np.isnan(gain) else f"{gain:+.2f}"])


def _nlmixr2_fit(
    model: str, file: str, seed: int, limit: float | None
) -> tuple[float, float, dict[str, float]] | None:
    command = ["Rscript", Path(__file__).with_name("nlmixr2_fits.R"), model, file, str(seed)]
    try:
        printed = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=True)
    except subprocess.TimeoutExpired:
        return None
    pairs = (pair.split("=") for pair in printed.stdout.partition("RESULT")[2].split())
    values = {name: float(value) for name, value in pairs}
    seconds, saem, estimates = values.pop("seconds"), values.pop("saem"), {}
    for name, value in values.items():
        kind, _, of = name.partition("_")
        if kind == "log":
            estimates[of] = np.exp(value)
        else:
            error = f"sd({of} {kind} error)" if of else f"sd({kind} error)"
            estimates[{"var": f"var({of})", "V": f"V:{of}"}.get(kind, error)] = value
    return seconds, saem, estimates


def coverage() -> None:
    covered, converged = [], 0
    for seed in trange(200, disable=None):
        study, truth = pk_studies.censored_study(40, seed)
        fit = study.fit(seed)
        table, converged = fit.estimates(), converged + fit.converged
        covered.append((table.low <= truth) & (truth <= table.high))
    header(f"{converged} of 200 converged", truth.index)
    row("coverage, %", [f"{share:.1f}" for share in 100 * np.mean(covered, axis=0)])


def scaling() -> None:
    studies = {size: pk_studies.censored_study(size, seed=0)[0] for size in (40, 400, 4000)}
    times = interleaved({size: study.fit for size, study in studies.items()}, rounds=1)
    header("subjects", list(map(str, times)))
    row("seconds", [f"{np.median(seconds):.1f}" for seconds in times.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(required=True)
    for table in (references, tutorial, peer, coverage, scaling):
        command = tables.add_parser(table.__name__)
        command.set_defaults(table=table)
        if table in (references, tutorial, peer):
            command.add_argument("folder", type=Path, help="of the public studies' CSV files")
        if table in (tutorial, peer):
            command.add_argument("names", nargs="*", help="of the rows, by default all")
            command.add_argument("--seeds", type=int, default=3)
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore")
    options.pop("table")(**options)


if __name__ == "__main__":
    main()
