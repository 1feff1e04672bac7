"""One fit, from the start to the estimate that is saved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._progress import progress_bar
from stochapprox.em._mixed_effects.approach import Approach, approach
from stochapprox.em._mixed_effects.finish import Newton
from stochapprox.em._mixed_effects.likelihood import reported_likelihood
from stochapprox.em._mixed_effects.modes import take_in_other_modes
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.structure import Structure
from stochapprox.em._mixed_effects.uncertainty import uncertainty

# The finish also ends after this many draws of each subject, for each iteration that it may take.
_DRAWS_PER_ITERATION = 10_000
_NOTABLE_SECOND_MODES = 0.1  # of a subject's probability
# In log-likelihood.
_MAX_ERROR = 0.25  # in the reported value, which then rests on a few draws that the fit never saw,
_MAX_ERROR_PER_SUBJECT = 0.02  # or in a large study this, added in quadrature
_MAX_SAMPLING_LOSS = 0.1  # all the estimates together may then be half a standard error off
_MAX_NOISE = 0.2  # for each subject: beyond this, the maximum found is partly that of the draws
_NEGLIGIBLE_LOSS = 1e-3  # from setting a variance to zero: less than Newton's method resolves
_HOPELESS_LOSS = 10  # from that, by the Hessian: too much to be worth a call of the model


@dataclass(frozen=True)
class Estimate:
    vector: Array  # as `Structure` lays it out
    standard_errors: Array  # of `Structure.reported`
    random_effects: Array  # posterior means, shape (random parameters, subjects)
    history: Array
    log_likelihood: float
    log_likelihood_error: float
    converged: bool
    unidentified: list[str]
    notes: list[str]


class _Finish(NamedTuple):
    run: Approach
    newton: Newton
    settled: bool  # whether it converged, and no subject then had a mode that was missed
    lesser_modes: Array  # each subject's probability in a second mode


def estimate(
    population: Population, start: dict[str, float], max_iterations: int, rng: Generator
) -> Estimate:
    structure = population.structure
    with progress_bar("iterations") as progress:
        progress.set_description("SAEM", refresh=False)
        runs = approach(population, start, progress.update, rng)

        progress.set_description("Newton's method", refresh=False)
        finish, *rivals = (_finish(run, max_iterations, progress.update) for run in runs)
        if rivals:
            finish = max(finish, *rivals, key=lambda each: each.run.merit(each.newton.vector))
        integral = finish.run.integral
        population = integral.population

        progress.set_description("standard errors", refresh=False)
        progress.update(0)
        vector, notes = _with_exact_zeros(finish.newton)
        log_likelihood, log_likelihood_error, means = reported_likelihood(integral, vector)
        at_zero = structure.reported(vector) == 0
        at_zero[: structure.effects] = False  # for a fixed effect, zero is a value like any other
        wanted = structure.free & ~at_zero
        standard_errors, undetermined, unreliable, at_saddle = uncertainty(finish.newton, wanted)

    standard_errors[undetermined | unreliable | ~wanted] = np.nan
    names = np.array(structure.names)
    tolerable_error = max(_MAX_ERROR, _MAX_ERROR_PER_SUBJECT * np.sqrt(population.subjects))
    precise = (
        integral.noise < _MAX_NOISE
        and finish.newton.sampling_loss < _MAX_SAMPLING_LOSS
        and log_likelihood_error < tolerable_error
    )
    reached_maximum = finish.settled and not at_saddle
    if not reached_maximum:
        notes.clear()  # an edge says nothing of the model, unless the maximum is there
    if finish.run.flipped:
        notes.insert(
            0, "Absorption and elimination have changed places since the start (flip-flop)."
        )
    if undetermined.any():
        listed = ", ".join(names[undetermined])
        notes.append(f"The data do not identify {listed}: other values fit as well.")
    if unreliable.any():
        listed = ", ".join(names[unreliable])
        notes.append(f"Standard errors are unreliable, and left out, for {listed}.")
    if not precise:
        notes.append("Some subjects' posteriors are too far from normal to integrate precisely.")
    if finish.lesser_modes.max() > _NOTABLE_SECOND_MODES:
        subject = population.table.labels[finish.lesser_modes.argmax()]
        notes.append(
            f"Two sets of parameters fit subject {subject!r} about as well. The estimates count "
            "both, and its random effects lie between them."
        )
    if not reached_maximum:
        remedy = "try another start, or fewer parameters"
        if finish.newton.finished:
            notes.append(f"No maximum was reached: {remedy}.")
        else:
            notes.append(f"No maximum was reached within {max_iterations=}: raise that, {remedy}.")

    _, cholesky, _ = structure.split(vector)
    return Estimate(
        vector=population.unsheared(vector),
        standard_errors=standard_errors,
        random_effects=cholesky @ means,
        history=np.array(finish.run.history),
        log_likelihood=log_likelihood,
        log_likelihood_error=log_likelihood_error,
        converged=bool(reached_maximum and precise and not undetermined.any()),
        unidentified=names[undetermined].tolist(),
        notes=notes,
    )


def _finish(run: Approach, max_iterations: int, tick: Callable[[], object]) -> _Finish:
    """Newton's method, again whenever a subject has another mode, all within one budget."""
    vector, integral = run.vector, run.integral
    budget, population = max_iterations, integral.population
    most_draws = population.draws_predicted + _DRAWS_PER_ITERATION * max_iterations
    while True:
        newton = Newton(integral, vector, run.scales)
        while budget and not newton.finished:
            newton.iterate()
            run.history.append(population.unsheared(newton.vector))
            tick()
            budget = budget - 1 if population.draws_predicted < most_draws else 0
            if newton.converged:
                newton.check_draws()
        vector = newton.vector
        changed, lesser_modes = take_in_other_modes(integral, vector)
        if not (changed and budget):
            return _Finish(run, newton, newton.converged and not changed, lesser_modes)


def _with_exact_zeros(newton: Newton) -> tuple[Array, list[str]]:
    """Set each variance to zero that fits as well there, with a note for each."""
    integral, vector, notes = newton.integral, newton.vector, []
    structure = integral.population.structure
    at_maximum = cache(partial(integral, vector))
    for indices, note in _possible_zeros(structure):
        trial = vector.copy()
        trial[indices] = 0
        if (
            structure.free[indices].all()
            and vector[indices].any()
            and newton.curvature.promised_cost((trial - vector)[structure.free]) < _HOPELESS_LOSS
            and integral(trial) > at_maximum() - _NEGLIGIBLE_LOSS
        ):
            vector = trial
            notes.append(note)
    return vector, notes


def _possible_zeros(structure: Structure) -> list[tuple[Array, str]]:
    """Each edge of the parameter space: the entries that are zero there, and what that means."""
    rows, columns = structure.entries
    in_cholesky = structure.effects + np.arange(len(rows))
    first_error = structure.effects + len(rows)
    edges = []
    for row, name in enumerate(structure.random):
        note = f"The variance of {name} is zero: drop its random effect."
        edges.append((in_cholesky[rows == row], note))
    for index, name in enumerate(structure.error_names, first_error):
        edges.append((np.array([index]), f"The {name} error is zero."))
    for row, name in enumerate(structure.random):
        if structure.correlated[row, :row].any():
            note = f"The random effect of {name} is perfectly correlated with the others."
            edges.append((in_cholesky[(rows == row) & (columns == row)], note))
    return edges
