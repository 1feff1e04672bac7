"""One fit, from the start to the estimate that is saved."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._progress import progress_bar
from stochapprox.em._mixed_effects.fitting.newton import Newton
from stochapprox.em._mixed_effects.fitting.saem import Saem
from stochapprox.em._mixed_effects.fitting.start import first_effects, starting_point
from stochapprox.em._mixed_effects.fitting.uncertainty import Uncertainty, uncertainty
from stochapprox.em._mixed_effects.population import Population
from stochapprox.em._mixed_effects.random_effects import by_level, stored_occasions
from stochapprox.em._mixed_effects.sampling import search
from stochapprox.em._mixed_effects.sampling.likelihood import likelihood
from stochapprox.em._mixed_effects.sampling.sampler import PosteriorSampler
from stochapprox.em._mixed_effects.structure import TO_LINK, Structure

_NOTABLE_SECOND_MODES = 0.1  # of a subject's probability
# In log-likelihood.
_DECISIVE = 5  # for a mirror image to win against the start's side
_FAR = 0.1  # for each subject. After such a rise, the posteriors are searched for peaks again
_MAX_ERROR = 0.25  # in the reported value, which then rests on a few draws that the fit never saw,
_MAX_ERROR_PER_SUBJECT = 0.02  # or in a large study this, added in quadrature
_MAX_SAMPLING_LOSS = 0.1  # all the estimates together may then be half a standard error off
_NEGLIGIBLE_LOSS = 1e-3  # from setting a variance to zero: less than Newton's method resolves
_HOPELESS_LOSS = 2  # from that, by the Hessian: too much to be worth a call of the model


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
    occasion_effects: Sequence[dict[str, Any]] = ()  # see `random_effects`


class _Attempt(NamedTuple):
    newton: Newton
    history: list[Array]
    log_likelihood: float  # as SAEM left it
    flipped: bool  # whether it is the mirror image of the start's side
    second_peaks: Array | None = None  # each subject's probability in one


def estimate(
    population: Population, start: dict[str, float], max_iterations: int, rng: Generator
) -> Estimate:
    structure = population.structure
    with progress_bar("iterations") as progress:
        progress.set_description("SAEM", refresh=False)
        runs = _approaches(population, start, progress.update, rng)

        progress.set_description("Newton's method", refresh=False)
        runs = [_finished(each, max_iterations, progress.update) for each in runs]
        runs = [each._replace(flipped=_is_flipped(each.newton.sampler, start)) for each in runs]
        run = max(
            runs, key=lambda each: each.newton.latest.log_likelihood - _DECISIVE * each.flipped
        )
        newton, sampler, population = run.newton, run.newton.sampler, run.newton.population

        progress.set_description("standard errors", refresh=False)
        progress.update(0)
        vector, edges = _with_exact_zeros(newton)
        at_zero = structure.reported(vector) == 0
        at_zero[: structure.effects] = False  # for a fixed effect, zero is a value like any other
        wanted = structure.free & ~at_zero
        checks = uncertainty(newton, wanted)
        sampler.move(newton.transports(), vector)
        sampled = likelihood(sampler, newton.latest.variances)

    tolerable_error = max(_MAX_ERROR, _MAX_ERROR_PER_SUBJECT * np.sqrt(population.subjects))
    precise = newton.latest.losses.sum() < _MAX_SAMPLING_LOSS and sampled.error < tolerable_error
    reached_maximum = newton.converged and not checks.at_saddle
    # An edge says nothing of the model, unless the maximum is there.
    notes = [*(edges if reached_maximum else []), *_doubts(run, checks, precise)]
    if not reached_maximum:
        remedy = "try another start, or fewer parameters"
        if newton.converged or newton.stuck:
            notes.append(f"No maximum was reached: {remedy}.")
        else:
            notes.append(f"No maximum was reached within {max_iterations=}: raise that, {remedy}.")

    between_subjects, *between_occasions = by_level(population, vector, sampled.means)
    left_out = checks.undetermined | checks.unreliable | ~wanted
    return Estimate(
        vector=population.stored(vector),
        standard_errors=np.where(left_out, np.nan, checks.standard_errors),
        random_effects=between_subjects,
        history=np.array(run.history),
        log_likelihood=sampled.value,
        log_likelihood_error=sampled.error,
        converged=bool(reached_maximum and precise and not checks.undetermined.any()),
        unidentified=np.array(structure.names)[checks.undetermined].tolist(),
        notes=notes,
        occasion_effects=stored_occasions(population.study, between_occasions),
    )


def _approaches(
    population: Population, start: dict[str, float], tick: Callable[[], object], rng: Generator
) -> list[_Attempt]:
    """The runs of SAEM that are worth finishing.

    If another set of parameters gives the same typical curve, SAEM also starts from that.
    """
    structure, model = population.structure, population.study.model

    def run_from(effects: Array) -> tuple[_Attempt, dict[str, float]]:
        own, history = copy(population), []
        vars(own).pop("cohorts", None)  # each run has its own shear

        def note_iteration(vector: Array) -> None:
            history.append(own.stored(vector))
            tick()

        vector, seen = starting_point(own, effects, start)
        saem = Saem(PosteriorSampler(own, vector, rng), seen, note_iteration)
        saem.run(rng)
        values, flipped = _typical_values(saem.sampler), _is_flipped(saem.sampler, start)
        merit = float(np.mean(saem.log_likelihoods[-3:]))
        return _Attempt(Newton(saem.sampler, saem.seen), history, merit, flipped), values

    first, values = run_from(first_effects(structure, start))
    mirror = model._mirror_image(values)
    if not mirror or any(name in structure.held for name in mirror):
        return [first]
    effects, _, _ = structure.split(first.history[-1].copy())
    for index, (name, link) in enumerate(structure.links.items()):
        if name in mirror:
            effects[index] += TO_LINK[link](mirror[name]) - TO_LINK[link](values[name])
    runs = first, run_from(effects)[0]
    worse, better = sorted(runs, key=lambda run: run.log_likelihood - _DECISIVE * run.flipped)
    # One subject at a false peak can cost more than the margin, and only the finish frees it.
    return [worse, better] if better.flipped and not worse.flipped else [better]


def _typical_values(sampler: PosteriorSampler) -> dict[str, float]:
    structure = sampler.population.structure
    reached = structure.natural(structure.reported(sampler.population.stored(sampler.vector)))
    return dict(zip(structure.links, reached, strict=False))


def _is_flipped(sampler: PosteriorSampler, start: dict[str, float]) -> bool:
    model, values = sampler.population.study.model, _typical_values(sampler)
    return bool(model._mirror_image(values)) and model._side(values) != model._side(start)


def _finished(run: _Attempt, max_iterations: int, tick: Callable[[], object]) -> _Attempt:
    """Newton's method, which goes on whenever a subject turns out to have another peak."""
    newton, sampler = run.newton, run.newton.sampler
    shares = search.locate(sampler)
    searched_at = None
    while newton.iterations < max_iterations and not (newton.converged or newton.stuck):
        newton.iterate()
        run.history.append(newton.population.stored(sampler.vector))
        tick()
        reached = newton.latest.log_likelihood
        searched_at = reached if searched_at is None else searched_at
        if newton.converged and reached - searched_at > _FAR * newton.population.subjects:
            changed, shares = search.take_in_other_peaks(sampler)
            newton.converged, searched_at = not changed, reached
    return run._replace(second_peaks=shares)


def _doubts(run: _Attempt, checks: Uncertainty, precise: bool) -> list[str]:
    population, shares = run.newton.population, run.second_peaks
    names, notes = np.array(population.structure.names), []
    if run.flipped:
        notes.append("Absorption and elimination have changed places since the start (flip-flop).")
    if checks.undetermined.any():
        listed = ", ".join(names[checks.undetermined])
        notes.append(f"The data do not identify {listed}: other values fit as well.")
    if checks.unreliable.any():
        listed = ", ".join(names[checks.unreliable])
        notes.append(f"Standard errors are unreliable, and left out, for {listed}.")
    if not precise:
        notes.append("Some subjects' posteriors are too far from normal to integrate precisely.")
    if shares is not None and shares.max() > _NOTABLE_SECOND_MODES:
        subject = population.study.table.labels[shares.argmax()]
        notes.append(
            f"Two sets of parameters fit subject {subject!r} about as well. The estimates count "
            "both, and its random effects lie between them."
        )
    return notes


def _with_exact_zeros(newton: Newton) -> tuple[Array, list[str]]:
    """Set each variance to zero that fits as well there, with a note for each."""
    latest, vector, notes = newton.latest, newton.sampler.vector, []
    structure, information = newton.population.structure, latest.informations.mean(axis=0)
    for indices, note in _possible_zeros(structure):
        trial = vector.copy()
        trial[indices] = 0
        move = (trial - vector)[structure.free]
        if (
            structure.free[indices].all()
            and vector[indices].any()
            and move @ information @ move / 2 < _HOPELESS_LOSS
            and latest.gain(trial) > latest.gain(vector) - _NEGLIGIBLE_LOSS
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
    for row, name in enumerate(structure.variates):
        note = f"The variance of {name} is zero: drop its random effect."
        edges.append((in_cholesky[rows == row], note))
    for index, name in enumerate(structure.error_names, first_error):
        edges.append((np.array([index]), f"The {name} error is zero."))
    for row, name in enumerate(structure.variates):
        if structure.correlated[row, :row].any():
            note = f"The random effect of {name} is perfectly correlated with the others."
            edges.append((in_cholesky[(rows == row) & (columns == row)], note))
    return edges
