"""Ask and tell takes the steps of `solve`, and its file keeps them."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import stochapprox as sa

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
STORED = Path(__file__).parent.with_name("stored") / "stepper-1.json"
STEP_SIZES = [None, 0.3, sa.Polynomial(0.5), sa.WarmupCosine(0.5, 99, 5), [0.1] * 99]


def noisy(x, rng):
    return 3 - x + rng.normal(size=np.shape(x))


def told(stepper, steps, rng):
    for _ in range(steps):
        stepper.tell(noisy(stepper.ask(), rng))
    return stepper


@settings(max_examples=25)
@given(
    st.sampled_from([0, [1, 2], [[1], [2]]]),
    st.sampled_from(STEP_SIZES),
    st.sampled_from([None, (None, 2.9), (0, 9)]),
    st.integers(0, 50),
)
def test_it_takes_the_steps_of_solve_across_a_save(tmp_path_factory, x0, step_size, bounds, first):
    path, rng = tmp_path_factory.mktemp("saved") / "stepper.json", np.random.default_rng(0)
    told(sa.Stepper(x0, bounds=bounds, step_size=step_size), first, rng).save(path)
    result = told(sa.Stepper.load(str(path)), 50 - first, rng).result()
    run = sa.solve(noisy, x0, 50, bounds=bounds, step_size=step_size, trace=True, seed=0)
    assert_array_equal(result.trace.x, run.trace.x)
    assert_array_equal(result.confidence_interval(), run.confidence_interval())
    assert (result.evaluations, result.message) == (50, run.message)


def test_a_step_starts_where_the_value_was_measured():
    stepper = sa.Stepper(1.0, step_size=0.5)
    stepper.tell(2, x=10)
    assert stepper.ask() == 11


def test_steps_add_up_while_the_measured_point_stays_the_same():
    stepper = sa.Stepper([10, 10], step_size=0.5)
    stepper.tell([0.2, 4], x=[10, 10])
    stepper.tell([0.4, 1], x=[10, 13])
    assert stepper.ask() == pytest.approx([10.3, 13.5])


@pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
@pytest.mark.parametrize(("x0", "grid"), [(10, 1), (0, 1), (10, 5), (50, 10)])
def test_points_that_are_rounded_coarsely_still_give_the_root(x0, grid):
    stepper, rng = sa.Stepper(x0, bounds=(0, 100)), np.random.default_rng(0)
    for _ in range(1000):
        dose = grid * round(stepper.ask() / grid)
        stepper.tell(30.4 - dose + rng.normal(), x=dose)
    assert stepper.result().average == pytest.approx(30.4, abs=0.12)


def test_a_result_warns_until_it_converges_and_never_changes():
    rng = np.random.default_rng(0)
    stepper = told(sa.Stepper(0), 30, rng)
    with pytest.warns(sa.ConvergenceWarning):
        early = stepper.result()
    interval = early.confidence_interval()
    assert told(stepper, 2000, rng).result().converged
    assert (early.steps, early.confidence_interval()) == (30, interval)
    with pytest.raises(TypeError, match="go on with ask and tell"):
        early.resume(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": [1, np.nan]}, "value must be finite"),
        ({"value": 1}, r"value has shape \(\), and x0 has shape \(2,\)"),
        ({"value": None}, "value must be real numbers"),
        ({"value": [1, 1e200]}, "value must be smaller"),
        ({"value": [1, 1], "x": [0, 99]}, "outside the bounds"),
    ],
)
def test_a_refused_value_changes_nothing(arguments, message):
    steppers = [told(sa.Stepper([0, 0], bounds=(0, 9)), 5, np.random.default_rng(0)) for _ in "ab"]
    with pytest.raises((TypeError, ValueError), match=message):
        steppers[0].tell(**arguments)
    assert_array_equal(*(told(each, 20, np.random.default_rng(1)).ask() for each in steppers))


def test_a_save_never_loses_another_steppers_measurement(tmp_path):
    path, rng = tmp_path / "shared.json", np.random.default_rng(0)
    told(sa.Stepper(0), 3, rng).save(path)
    first, second = (told(sa.Stepper.load(path), 1, rng) for _ in "ab")
    first.save(path)
    for other in (second, sa.Stepper(0)):
        with pytest.raises(FileExistsError, match="measurements that this stepper lacks"):
            other.save(path)
    assert sa.Stepper.load(path).ask() == first.ask()
    told(first, 1, rng).save(path)
    assert sa.Stepper.load(path).steps == 5
    path.write_text(path.read_text()[:-9])
    with pytest.raises(FileExistsError, match="is damaged"):
        sa.Stepper(0).save(path)


def test_jobs_that_save_at_the_same_instant_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: time.sleep(0.02))  # between check and write
    path = tmp_path / "shared.json"
    sa.Stepper(0).save(path)

    def job(value):
        while True:
            stepper = sa.Stepper.load(path)
            stepper.tell(value)
            try:
                return stepper.save(path)
            except FileExistsError:
                continue

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(8)))
    assert sorted(step["value"][0] for step in json.loads(path.read_text())["steps"]) == [*range(8)]


def test_what_cannot_be_done_is_named(tmp_path):
    with pytest.raises(ValueError, match="no result yet"):
        sa.Stepper(0).result()
    with pytest.raises(ValueError, match="not a pair for each unknown"):
        sa.Stepper([5, 50], bounds=[(0, 10), (20, 100)])
    with pytest.raises(ValueError, match="lists 2 sizes"):
        told(sa.Stepper(0, step_size=[1, 1]), 3, np.random.default_rng(0))
    with pytest.raises(RuntimeError, match="diverged"):
        told(sa.Stepper(0, step_size=1e9), 30, np.random.default_rng(0))
    with pytest.raises(TypeError, match="cannot be saved"):
        sa.Stepper(0, step_size=lambda step: 1 / step).save(tmp_path / "own.json")
    assert not list(tmp_path.iterdir())


def test_the_stored_file_opens_whole_and_is_written_back_unchanged(tmp_path):
    stored, stepper = json.loads(STORED.read_text()), sa.Stepper.load(STORED)
    assert stepper.steps == len(stored["steps"]) == 40
    assert stepper.ask() == stored["next"][0]
    assert_allclose(stepper.result().average, 30, atol=3)
    stepper.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == STORED.read_bytes()


def edited(text, old, new):
    """As by hand, which must remove the checksum."""
    return re.sub(r', "crc32": \d+', "", text).replace(old, new, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], r"is not JSON .*line 1 column \d+"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "damaged: its version"),
        (lambda text: "[1]", "is not a Stepper's file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*upgrade"),
        (lambda text: text.replace('"x": [1', '"x": [2', 1), "damaged.*checksum.*remove"),
        (lambda text: edited(text, '"next"', '"last"'), "damaged: it lacks 'next'"),
        (lambda text: edited(text, '"value": [', '"value": [1, '), "damaged: cannot reshape"),
        (lambda text: edited(text, '"x": [', '"x": [-'), "damaged.*outside the bounds"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    (tmp_path / "damaged.json").write_text(damage(STORED.read_text()))
    with pytest.raises(ValueError, match=message):
        sa.Stepper.load(tmp_path / "damaged.json")
