"""The first parameters of a fit, from the user's rough values, and a natural scale for each."""

from collections.abc import Callable

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.structure import TO_LINK, Structure
from stochapprox.em._mixed_effects.study import EventModel

# A parameter's natural scale is the move that changes a row's log density by about ½, as a move of
# one standard deviation does for a normal. It follows the parameter's own units.
_TARGET_CHANGE = 0.5
_ACCEPTED_CHANGES = (0.45, 0.55)
_RESCALING_POWER = 0.6  # the change grows as the move (power 1) or as its square (power ½)
_RESCALING_LIMITS = (0.03, 30)  # in one attempt, since neither law holds far
_MAX_ATTEMPTS = 30

_SHEAR_STEP = 0.1  # of a natural scale
# Of a parameter's effect, the part that others cannot mimic. Less is rounding: it is unidentified.
_NEARLY_COLLINEAR = (1e-12, 1e-2)


def starting_point(population: Population, start: dict[str, float]) -> tuple[Array, Array]:
    """The first vector, as `Structure` lays it out, and a natural scale for each of its entries.

    `start` is by the names of the reported quantities, and has at least the parameters.
    """
    structure = population.structure
    given = np.array([start.get(name, np.nan) for name in structure.names])
    _, variances, errors = structure.split(given)
    effects = first_effects(structure, start)
    prediction = _checked_prediction(population, effects, start)
    rough_errors = _first_errors(population, effects, prediction)
    vector, scales = _with_scales(population, effects, rough_errors)
    return _replaced(vector, structure.join(effects, np.sqrt(variances), errors)), scales


def first_effects(structure: Structure, start: dict[str, float]) -> Array:
    effects = np.array(
        [start.get(name, 0.0) for name in structure.names[: structure.effects]], float
    )
    for index, link in enumerate(structure.links.values()):
        effects[index] = TO_LINK[link](effects[index])
    return effects


def second_start(population: Population, reached: Array) -> tuple[Array, Array]:
    """From the typical values of an unsheared vector, with scales that suit them."""
    structure = population.structure
    effects, _, _ = structure.split(reached)
    population.shear = np.zeros_like(population.shear)
    prediction = population.predict(effects, population.means(effects)[:, None])
    errors = _first_errors(population, effects, prediction)
    vector, scales = _with_scales(population, effects, errors)
    return np.where(structure.free, vector, reached), scales


def _replaced(vector: Array, given: Array) -> Array:
    return np.where(np.isnan(given), vector, given)


def _with_scales(population: Population, effects: Array, errors: Array) -> tuple[Array, Array]:
    structure = population.structure
    parameter_scales = _parameter_scales(population, effects, errors)
    population.shear = _shear(population, effects, parameter_scales)
    population.origin = effects[: len(structure.links)]
    if population.shear.any():
        parameter_scales = _parameter_scales(population, effects, errors)
    random_scales = parameter_scales[structure.random_indices]
    cholesky_scales = np.outer(random_scales, np.ones(len(random_scales)))
    vector = structure.join(effects, np.diag(random_scales), errors)
    scales = structure.join(parameter_scales[structure.owners], cholesky_scales, errors)
    return vector, scales


def _shear(population: Population, effects: Array, scales: Array) -> Array:
    """For each parameter without a random effect that others can nearly mimic, how to undo that.

    The slope on a date typed as 20240101 is one: it moves every prediction as the intercept does.
    No Hessian by finite differences can resolve the two, but a regression on predictions can.
    """
    structure = population.structure

    def predicted(moved: Array) -> Array:
        return population.predict(moved, population.means(moved)[:, None])[0]

    moves = np.eye(len(effects))[: len(scales)] * (_SHEAR_STEP * scales)[:, None]
    changes = np.transpose(
        [predicted(effects + move) - predicted(effects - move) for move in moves]
    )
    usable = structure.free[: len(scales)] & np.isfinite(changes).all(axis=0) & changes.any(axis=0)
    mimics = [index for index in structure.random_indices if usable[index]]
    shear = np.zeros((len(scales), len(scales)))
    least, most = _NEARLY_COLLINEAR
    for index in np.flatnonzero(usable & ~population.in_mean[: len(scales)]):
        own = changes[:, index]
        weights, *_ = np.linalg.lstsq(changes[:, mimics], own)
        unexplained = np.linalg.norm(own - changes[:, mimics] @ weights) / np.linalg.norm(own)
        if least < unexplained < most:
            shear[mimics, index] = -weights * scales[mimics] / scales[index]
        elif unexplained >= most:
            mimics.append(int(index))
    return shear


def _typical_log_densities(population: Population, effects: Array, errors: Array) -> Array:
    """Of each row, with no random effects."""
    return population.log_densities(effects, errors, population.means(effects)[:, None])[0]


def _checked_prediction(population: Population, effects: Array, start: dict[str, float]) -> Array:
    """With no random effects, shape (1, rows)."""
    table = population.table
    try:
        prediction = population.predict(effects, population.means(effects)[:, None])
    except TypeError as error:
        text_columns = [name for name, values in table.used.items() if values.dtype == object]
        if text_columns:
            raise ValueError(
                f"the model failed on the text in the columns {text_columns}: {error}"
            ) from error
        raise
    undefined = ~np.isfinite(prediction[0])
    if undefined.any():
        row = undefined.argmax()
        raise ValueError(
            f"the model returns {prediction[0, row]} for {table.where(row)}, at {start}"
        )
    if isinstance(population.study.model, EventModel):
        _check_dosed(population, prediction[0])
    return prediction


def _check_dosed(population: Population, prediction: Array) -> None:
    table, outcome = population.table, population.outcome
    measured = outcome.y != 0
    if outcome.censored:
        measured[outcome.censored.rows] = False
    predicted, measured = (
        np.logical_or.reduceat(each, table.firsts) for each in (prediction != 0, measured)
    )
    if (undosed := measured & ~predicted).any():
        raise ValueError(
            f"subject {table.labels[undosed.argmax()]!r} has observations, but all are predicted "
            "as 0 at the start: it has no dose before them, or the start is far off. Add its "
            "doses, or drop its rows"
        )


def _first_errors(population: Population, effects: Array, prediction: Array) -> Array:
    outcome = population.outcome
    errors = np.sqrt(outcome.error_variances(prediction, None))
    if not errors.all():
        raise ValueError("the start fits every row exactly, so there is no error to estimate")
    impossible = ~np.isfinite(_typical_log_densities(population, effects, errors))
    if impossible.any():
        row = impossible.argmax()
        raise ValueError(
            f"at the start, the prediction {prediction[0, row]:g} for {population.table.where(row)}"
            f" makes its response impossible. The outcome needs {outcome.needs}"
        )
    if population.structure.error_names == ["proportional"]:  # one EM step gives its maximum
        errors = np.sqrt(outcome.error_variances(prediction, errors))
    return errors


def _parameter_scales(population: Population, effects: Array, errors: Array) -> Array:
    """On each parameter's link scale. A log or a logit has no units, and gets at most 1."""
    at_start = _typical_log_densities(population, effects, errors)

    def change(move: Array) -> float:
        """In a row's log density: on the side where it is larger, or where it is defined."""
        sides = [
            np.mean(abs(_typical_log_densities(population, moved, errors) - at_start))
            for moved in (effects + move, effects - move)
        ]
        return float(np.fmax(*sides))

    axes = np.eye(len(effects))
    scales = []
    for index, link in enumerate(population.structure.links.values()):
        if link == "identity":
            scales.append(_natural_scale(change, axes[index], guess=abs(effects[index]) or 1.0))
        else:
            scales.append(min(_natural_scale(change, axes[index], guess=1.0), 1.0))
    return np.array(scales)


def _natural_scale(change: Callable[[Array], float], axis: Array, guess: float) -> float:
    least, most = _ACCEPTED_CHANGES
    scale = guess
    for _ in range(_MAX_ATTEMPTS):
        measured = change(scale * axis)
        if measured == 0 or least < measured < most:
            return scale
        factor = np.nan_to_num(_TARGET_CHANGE / measured) ** _RESCALING_POWER
        scale *= np.clip(factor, *_RESCALING_LIMITS)
    return min(scale, guess)  # the parameter's effect levels off
