"""The first estimates of a fit, from the user's rough values."""

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.fitting.derivatives import direct_inputs
from stochapprox.em._mixed_effects.fitting.scales import Resolutions, resolutions
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.structure import TO_LINK, Structure

OUT_OF_REACH = (
    "the predictions are nowhere near some responses: check the start and its units, and look for "
    "extreme values in the data"
)
_MAX_WIDENINGS = 30
_SHEAR_STEP = 0.1  # of a natural scale
# Of a parameter's effect, the part that others cannot mimic. Less is rounding: it is unidentified.
_NEARLY_COLLINEAR = (1e-12, 1e-2)


def first_effects(structure: Structure, start: dict[str, float]) -> Array:
    names = structure.names[: structure.effects]
    effects = np.array([start.get(name, 0.0) for name in names], float)
    for index, link in enumerate(structure.links.values()):
        effects[index] = TO_LINK[link](effects[index])
    return effects


def typical(population: Population, effects: Array, errors: Array | None = None) -> Array:
    """At each row of the study, with no random effects: its prediction, or with `errors` the log
    density of its response. A row that is not predicted has 0."""
    structure, result = population.structure, np.zeros(len(population.study.y))
    vector = structure.join(effects, 0.0 * structure.correlated, 0.0 * population.powers)
    for cohort in population.cohorts:
        prediction = cohort.predicted(effects, cohort.prior(vector)[0])
        result[cohort.rows] = (
            prediction.values if errors is None else prediction.log_densities(errors)
        )
    return result


def starting_point(
    population: Population, effects: Array, start: dict[str, float]
) -> tuple[Array, Resolutions]:
    """The first vector, and its resolutions. It also sets the population's shear.

    `start` may give variances and errors, by the names under which they are reported.
    """
    structure = population.structure
    population.shear = np.zeros_like(population.shear)
    errors = _first_errors(population, effects, start)
    vector = structure.join(
        effects, 0.0 * structure.correlated, _widened(population, effects, errors)
    )

    # A first deviation is the move that a single row can see. A log or a logit has no units: 1.
    has_units = np.array([link == "identity" for link in structure.links.values()])
    sizes = np.where(
        has_units & (effects[: len(has_units)] != 0), abs(effects[: len(has_units)]), 1
    )
    direct = direct_inputs(population.cohorts[0])
    guesses = structure.join(sizes[structure.owners], 0.0 * structure.correlated, errors)
    seen = Resolutions(sizes[structure.varied], guesses[direct])
    centres = [np.zeros((len(each.subjects), each.dimension, 1)) for each in population.cohorts]
    rows = population.rows / population.subjects
    seen = resolutions(population, vector, centres, seen, target=rows / 2)
    population.origin = effects[: len(sizes)]
    population.shear = _shear(population, effects, seen)
    if population.shear.any():
        seen = resolutions(population, vector, centres, seen, target=rows / 2)

    deviations = np.where(has_units[structure.varied], seen.latent, 1)
    _, variances, given_errors = structure.split(
        np.array([start.get(name, np.nan) for name in structure.names])
    )
    given = structure.join(effects, np.sqrt(variances), given_errors ** (1 / population.powers))
    first = structure.join(effects, np.diag(deviations), errors)
    return np.where(np.isnan(given), first, given), seen.times(rows**-0.5)


def _first_errors(population: Population, effects: Array, start: dict[str, float]) -> Array:
    study, prediction = population.study, typical(population, effects)
    where = study.table.where
    if (undefined := ~np.isfinite(prediction)).any():
        row = undefined.argmax()
        raise ValueError(f"the model returns {prediction[row]} for {where(row)}, at {start}")
    if study.model._reads_history:
        _check_dosed(population, prediction)

    def check_possible(errors: Array) -> Array:
        densities = typical(population, effects, errors)
        if (impossible := ~np.isfinite(densities)).any():
            row = impossible.argmax()
            raise ValueError(
                f"at the start, the prediction {prediction[row]:g} for {where(row)} makes its "
                f"response impossible. The outcome needs "
                f"{population.outcomes[study.outputs[row]]._needs}"
            )
        return densities

    firsts = [
        error
        for code, outcome in enumerate(population.outcomes)
        for error in outcome._first_errors(
            study.y[study.outputs == code], prediction[study.outputs == code]
        )
    ]
    if not np.all(firsts):
        raise ValueError("the start fits every row exactly, so there is no error to estimate")
    errors = np.nan_to_num(firsts, nan=1, posinf=1) ** (1 / population.powers)
    check_possible(errors)
    return errors


def _widened(population: Population, effects: Array, errors: Array) -> Array:
    """The errors, raised for as long as that makes the typical predictions more likely.

    A proportional error leaves a far start so unlikely that any move would count as large.
    """
    for _ in range(_MAX_WIDENINGS * bool(len(errors))):
        now, wider = (typical(population, effects, each * errors).sum() for each in (1, 4))
        if not wider > now:
            break
        errors = 4 * errors
    return errors


def _check_dosed(population: Population, prediction: Array) -> None:
    study = population.study
    measured = study.wanted & (study.y != 0) & np.isnan(study.intervals[0])
    predicted, measured = np.logical_or.reduceat([prediction != 0, measured], study.table.firsts, 1)
    if (undosed := measured & ~predicted).any():
        raise ValueError(
            f"subject {study.table.labels[undosed.argmax()]!r} has observations, but all are "
            "predicted as 0 at the start: it has no dose before them, or the start is far off. Add "
            "its doses, or drop its rows"
        )


def _shear(population: Population, effects: Array, seen: Resolutions) -> Array:
    """For each parameter without a random effect that others can nearly mimic, how to undo that.

    The slope on a date typed as 20240101 is one: it moves every prediction as the intercept does.
    No Hessian by finite differences can resolve the two, but a regression on predictions can.
    """
    structure, count = population.structure, len(population.structure.links)
    shear, scales = np.zeros((count, count)), np.zeros(len(structure.names))
    scales[direct_inputs(population.cohorts[0])] = seen.direct
    if not len(direct := np.flatnonzero(scales[:count])):
        return shear
    scales[structure.varied] = seen.latent
    moves = np.eye(len(effects))[:count] * (_SHEAR_STEP * scales[:count, None])
    changes = np.transpose(
        [
            typical(population, effects + move) - typical(population, effects - move)
            for move in moves
        ]
    )
    usable = structure.free[:count] & np.isfinite(changes).all(axis=0) & changes.any(axis=0)
    mimics = [index for index in np.unique(structure.varied) if usable[index]]
    least, most = _NEARLY_COLLINEAR
    for index in direct[usable[direct]]:
        own = changes[:, index]
        weights, *_ = np.linalg.lstsq(changes[:, mimics], own)
        unexplained = np.linalg.norm(own - changes[:, mimics] @ weights) / np.linalg.norm(own)
        if least < unexplained < most:
            shear[mimics, index] = -weights * scales[mimics] / scales[index]
        elif unexplained >= most:
            mimics.append(index)
    return shear
