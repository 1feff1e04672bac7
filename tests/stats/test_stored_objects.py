"""Each release's pickles and saved fits open whole, and give the answers that they gave then."""

import gzip
import importlib
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import stored_objects
import stored_objects_2
from sklearn import mixture as sklearn_mixture
from stored_objects import ANSWERS, STUDY_MODELS, assert_same_answers, plain

import stochapprox as sa

STORED = Path(__file__).parent.with_name("stored")
ENTRIES = pickle.loads(gzip.decompress((STORED / "objects-1.pickle.gz").read_bytes()))
UNFITTED = ("unfitted mixture", "GaussianMixture")
ENTRIES_2 = pickle.loads(gzip.decompress((STORED / "objects-2.pickle.gz").read_bytes()))
pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")


def case(kind, name):
    fits = kind in ("mixture", "model")
    return pytest.param(kind, name, marks=[pytest.mark.slow] if fits else [])


RUNS = [name for kind, name in ENTRIES if kind == "run"]
ORACLES = [name for kind, name in ENTRIES if kind == "oracle"]


def is_automatic(name):
    """The automatic step size has changed, so a run that uses it takes other steps from now on."""
    return pickle.loads(ENTRIES["run", name][0])._loop.tuner is not None


def assert_same_later_run(actual, expected, name):
    """Its numbers. The verdict on further steps is today's, which asks for more evidence."""
    assert np.all(np.less_equal(actual[0]["converged"], expected[0]["converged"]))
    verdict = {key: actual[0][key] for key in ("converged", "message")}
    assert_same_answers(actual[:2], [expected[0] | verdict, expected[1]], name)


@pytest.mark.parametrize("name", RUNS)
def test_a_pickled_run_opens_whole_and_goes_on(name):
    pickled, (answers, later_answers) = ENTRIES["run", name]
    opened = pickle.loads(pickled)
    stored_again = pickle.dumps(opened)
    assert b"stochapprox.solver" not in stored_again
    assert b"_solver.loop" not in stored_again
    assert np.array_equal(opened.status == sa.Status.CONVERGED, opened.converged)
    now, later = plain(ANSWERS["run"](opened))
    assert_same_answers(now, answers)
    assert_same_answers(plain(ANSWERS["run"](pickle.loads(stored_again))), [now, later])
    if is_automatic(name):
        counts = {key: later_answers[0][key] for key in ("steps", "burn_in", "evaluations")}
        assert_same_answers(later[0], counts)
    else:
        assert_same_later_run(later, later_answers, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "root"),
    [
        ("five steps", stored_objects.TARGET),
        ("a learned matrix", stored_objects.TARGET),
        ("Momentum, automatic", stored_objects.TARGET),
        ("replicates", stored_objects.TARGET),
        ("one unknown", 2),
        ("many unknowns", 2),
    ],
)
def test_a_pickled_automatic_run_keeps_its_slope_and_goes_on_to_the_root(name, root):
    opened = pickle.loads(ENTRIES["run", name][0])
    if opened.steps >= 2000:  # the field's slope is 1
        assert abs(np.log(np.diagonal(opened._loop.tuner.gain[0, 0]))).max() < np.log(2)
    later = opened.resume(8000)
    assert np.all(later.converged)
    assert abs(later.average - root).max() < 4 / np.sqrt(later.steps - later.burn_in)


@pytest.mark.parametrize("name", ORACLES)
def test_a_pickled_oracle_opens_and_is_the_one_that_was_built(name):
    pickled, (path_end, solution) = ENTRIES["oracle", name]
    opened = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    if is_automatic(name):
        path_end, _ = plain(ANSWERS["oracle"](stored_objects.oracles()[name]))
    assert_same_answers(plain(ANSWERS["oracle"](opened)), [path_end, solution])


@pytest.mark.parametrize(
    ("kind", "name"),
    [case(*key) for key in ENTRIES if key[0] not in ("run", "oracle") and key != UNFITTED],
)
def test_a_pickle_opens_and_goes_on_as_it_did(kind, name):
    pickled, answers = ENTRIES[kind, name]
    if b"StringDtype" in pickled and pd.__version__.startswith("2."):
        pytest.skip("pandas 2 cannot open the tables of pandas 3")
    opened = pickle.loads(pickled)
    stored_again = pickle.dumps(opened)
    assert_same_answers(plain(ANSWERS[kind](opened)), answers)
    assert b"stochapprox.solver" not in stored_again
    if kind != "model":  # which would repeat a whole fit
        assert_same_answers(plain(ANSWERS[kind](pickle.loads(stored_again))), answers)


@pytest.mark.slow
def test_an_unfitted_mixture_reaches_the_optimum_that_it_reached():
    """By another path. EM stopped at gains of about 1e-9 then, which is 1e-4 in a parameter."""
    pickled, answers = ENTRIES[UNFITTED]
    mixture = pickle.loads(pickled)
    assert mixture.get_params() == {name: answers[name] for name in mixture.get_params()}
    mixture.fit(stored_objects.clusters(400))
    assert vars(mixture).keys() >= answers.keys()
    assert mixture.converged_
    score = mixture.score(stored_objects.clusters(400))  # which was the lower bound, with no prior
    assert score == pytest.approx(answers["lower_bound_"], rel=1e-7)
    now, then = np.argsort(mixture.weights_), np.argsort(answers["weights_"])
    for name in ("weights_", "means_", "covariances_"):
        expected = np.array(answers[name])[then]
        np.testing.assert_allclose(getattr(mixture, name)[now], expected, atol=1e-4)


@pytest.mark.slow
def test_a_mixture_that_chose_its_size_opens_with_its_scores_and_its_spike():
    if pd.__version__.startswith("2."):
        pytest.skip("pandas 2 cannot open the tables of pandas 3")
    mixture, rows, answers = pickle.loads((STORED / "mixture-2.pickle").read_bytes())
    assert mixture.n_components_ == mixture.scores_["bic"].idxmin() == 3
    assert mixture.collapsed_.sum() == 1
    assert_same_answers(plain([mixture.score_samples(rows), mixture.bic(rows)]), answers)


def test_spikes_of_release_2_keep_their_criteria_until_they_are_fitted_again():
    rows, entries = pickle.loads((STORED / "mixture-spikes-2.pickle").read_bytes())
    for opened, answers in entries.values():
        for mixture in (opened, pickle.loads(pickle.dumps(opened))):
            now = [mixture.score_samples(rows), mixture.bic(rows), mixture.aic(rows)]
            assert_same_answers(plain(now), answers)
        mixture.partial_fit(rows)
        charge = mixture.aic(rows) + 2 * len(rows) * mixture.score(rows)
        assert charge == pytest.approx(2 * sklearn_mixture.GaussianMixture._n_parameters(mixture))


def test_a_mixture_of_format_3_opens_and_holds_only_plain_data():
    mixture, rows, answers = pickle.loads((STORED / "mixture-3.pickle").read_bytes())
    stored_again = pickle.dumps(mixture)
    now = [mixture.score_samples(rows), mixture.bic(rows), list(mixture.scores_["bic"])]
    assert_same_answers(plain([*now, mixture.partial_fit(rows).covariances_]), answers)
    assert stored_again.count(b"stochapprox") == 1
    assert b"pandas" not in stored_again
    with pytest.raises(ValueError, match="format 4"):
        mixture.__setstate__({"_version": 4})


@pytest.mark.slow
def test_the_same_calls_with_a_step_size_give_the_runs_that_they_gave():
    for name, run in stored_objects.runs():
        if not is_automatic(name):
            now, later = plain(ANSWERS["run"](run))
            assert_same_later_run(now, ENTRIES["run", name][1][0], name)
            assert_same_later_run(later, ENTRIES["run", name][1][1], name)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), ENTRIES_2)
def test_a_pickle_of_release_2_opens_and_answers_as_it_did(kind, name):
    pickled, answers = ENTRIES_2[kind, name]
    if b"StringDtype" in pickled and pd.__version__.startswith("2."):
        pytest.skip("pandas 2 cannot open the tables of pandas 3")
    assert_same_answers(plain(stored_objects_2.ANSWERS[kind](pickle.loads(pickled))), answers)


@pytest.mark.parametrize("name", STUDY_MODELS)
def test_a_fit_of_format_1_opens_and_is_saved_whole_in_the_current_one(name, tmp_path):
    path, again = STORED / f"{name.replace(' ', '-')}-1.json", tmp_path / "fit.json"
    fit = STUDY_MODELS[name].load(path)
    fit.save(again)
    for each in (fit, STUDY_MODELS[name].load(again)):
        assert_same_answers(plain(ANSWERS["fit"](each)), ENTRIES["fit", name][1])
    old, new = (json.loads(each.read_bytes()) for each in (path, again))
    assert_same_answers(new, old | {"version": 3})
    assert json.dumps(new["estimate"]) == json.dumps(old["estimate"] | {"occasion_effects": []})


def test_a_name_that_was_never_released_is_an_ordinary_error():
    with pytest.raises(AttributeError, match="Missing"):
        pickle.loads(b"cstochapprox.solver.run\nMissing\n.")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("stochapprox.solver.missing")
    assert "stochapprox.solver.missing" not in sys.modules
