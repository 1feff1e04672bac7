"""Runs, steppers and fits that were stored since release 0.2 open whole, and go on."""

import gzip
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import stored_runs_3
from numpy.testing import assert_allclose
from stored_objects import assert_same_answers, clusters, plain
from stored_runs import LINES, STEP_SIZES, ode_model, shown

import stochapprox as sa

STORED = Path(__file__).parent.with_name("stored")
ENTRIES = pickle.loads(gzip.decompress((STORED / "runs-2.pickle.gz").read_bytes()))
FORMAT_3 = pickle.loads(gzip.decompress((STORED / "runs-3.pickle.gz").read_bytes()))
pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")


@pytest.mark.parametrize("name", ENTRIES["with a step size"])
def test_a_run_with_a_step_size_takes_the_steps_that_it_took(name):
    pickled, then, later = ENTRIES["with a step size"][name]
    run = pickle.loads(pickled)
    assert_same_answers(plain(shown(run)), then)
    assert_same_answers(plain(run.resume(10).x), later)


@pytest.mark.parametrize("name", ENTRIES["automatic"])
def test_an_automatic_run_goes_on_to_the_true_solution(name):
    pickled, then, solution = ENTRIES["automatic"][name]
    run = pickle.loads(pickled)
    assert_same_answers(plain(shown(run)), then)
    later = run.resume(1000)
    # The noise and the slope are at most 1, so this is four standard errors.
    assert abs(later.average - solution).max() < 4 / np.sqrt(later.steps - later.burn_in)


@pytest.mark.parametrize("name", FORMAT_3["runs"])
def test_a_run_of_format_3_opens_whole_and_goes_on(name):
    pickled, then, later, has_a_step_size = FORMAT_3["runs"][name]
    run = pickle.loads(pickled)
    assert_same_answers(plain(stored_runs_3.answers(run)), then)
    if has_a_step_size:
        assert_same_answers(plain(run.resume(10).x), later)
    else:
        assert_allclose(run.resume(1000).average - later, 0, atol=0.15)


def test_a_stepper_of_format_3_asks_for_what_it_asked():
    pickled, asked = FORMAT_3["stepper"]
    assert pickle.loads(pickled).ask().tolist() == asked


def test_a_pickled_run_names_no_private_class_and_a_later_format_is_refused():
    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("stochapprox"):
                public = (sa, sa.compression, sa.em, sa.td)
                assert any(name in each.__all__ for each in public), name
            return super().find_class(module, name)

    for _, run, _ in stored_runs_3.runs():
        assert Strict(io.BytesIO(pickle.dumps(run))).load().steps == run.steps
    with pytest.raises(ValueError, match=r"format version 4.*upgrade"):
        run.__setstate__(run.__getstate__() | {"version": 4})


@pytest.mark.parametrize("name", STEP_SIZES)
def test_a_stepper_goes_on_with_its_schedule(name, tmp_path):
    stored, path = ENTRIES["stepper"][name], tmp_path / "stepper.json"
    path.write_bytes(stored["file"])
    asked = json.loads(stored["file"])["next"]
    assert pickle.loads(stored["result"]).x.tolist() == asked
    for stepper in (sa.Stepper.load(path), pickle.loads(stored["pickle"])):
        assert stepper.ask().tolist() == asked
        stepper.tell([1, 1, 1])
        assert_allclose(stepper.ask() - asked, STEP_SIZES[name][1])


@pytest.mark.parametrize("name", [*LINES, pytest.param("ODE", marks=pytest.mark.slow)])
def test_a_saved_fit_opens_whole(name, tmp_path):
    content, summary = ENTRIES["fit"][name]
    (tmp_path / "fit.json").write_bytes(content)
    fit = (LINES.get(name) or ode_model()).load(tmp_path / "fit.json")
    assert fit.summary() == summary
    stored = json.loads(content)["estimate"]
    assert fit.random_effects.T.to_numpy().tolist() == stored["random_effects"]


def test_a_pickled_likelihood_ratio_test_opens():
    test = pickle.loads(ENTRIES["test"])
    smaller, larger = (json.loads(ENTRIES["fit"][name][0])["estimate"] for name in LINES)
    gain = larger["log_likelihood"] - smaller["log_likelihood"]
    assert (test.statistic, test.degrees_of_freedom) == (pytest.approx(2 * gain), 2)


@pytest.mark.slow
def test_a_mixture_that_was_streaming_goes_on_to_the_true_means():
    mixture = pickle.loads(ENTRIES["mixture"]).partial_fit(clusters(600).to_numpy())
    assert mixture.n_samples_seen_ == 1000
    assert_allclose(np.sort(mixture.means_, axis=0), [[0, 0], [5, 5]], atol=0.2)
