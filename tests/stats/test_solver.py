"""The loop against literal transcriptions: answers, replicates, constraints, stopping, resuming."""

import math
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import stochapprox as sa
from stochapprox._solver.inference.random_scaling import critical_value

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
ANSWERS = ("x", "average", "weighted_average", "random_iterate", "converged", "evaluations")


def noisy(x, rng):
    return 3 - x + rng.normal(size=np.shape(x))


def bare_loop(x0, sizes, seed):
    rng, path = np.random.default_rng(seed), [np.array(x0, float)]
    for size in sizes:
        path.append(path[-1] + size * noisy(path[-1], rng))
    return np.array(path)


@given(st.integers(2, 300), st.integers(0, 99), st.sampled_from([None, 0, 1]))
def test_answers_follow_their_definitions(steps, seed, burn_in):
    sizes = 0.8 / np.arange(1, steps + 1) ** 0.6
    path = bare_loop([0, 7], sizes, seed)
    run = sa.solve(noisy, [0, 7], steps, step_size=sa.Polynomial(0.8), seed=seed, burn_in=burn_in)
    assert run.burn_in == burn_in if burn_in is not None else run.burn_in <= steps / 4
    kept = path[run.burn_in + 1 :]
    assert_allclose(run.x, path[-1])
    assert_allclose(run.average, kept.mean(axis=0))
    assert_allclose(run.weighted_average, sizes @ path[:-1] / sizes.sum())
    assert np.isclose(path[:-1], run.random_iterate).all(axis=1).any()
    if len(kept) > 1:
        scaling = np.square(np.cumsum(kept - kept.mean(axis=0), axis=0)).sum(axis=0)
        low, high = run.confidence_interval(0.95)
        widening = (high - low) / 2 / (6.747 * np.sqrt(scaling / len(kept) ** 3))
        # The allowance for skew applies from 100 values on, to a coordinate that has settled.
        values = (np.diff(path, axis=0) / sizes[:, None])[run.burn_in :]
        skew = abs(np.sum(values**3, axis=0)) / np.sum(values**2, axis=0) ** 1.5 - 10 / len(kept)
        allowance = 1 + 10 * np.maximum(skew, 0) ** 2 * (len(kept) >= 100)
        assert (np.isclose(widening, 1, 1e-4) | np.isclose(widening, allowance, 1e-4)).all()


def test_critical_values_are_the_published_ones():
    assert [round(critical_value(level), 3) for level in (0.9, 0.95)] == [5.323, 6.747]


def test_interval_survives_a_large_offset():
    near = sa.solve(noisy, 0, 2000, step_size=sa.Polynomial(1), seed=0)
    far = sa.solve(
        lambda x, rng: noisy(x - 1e9, rng), 1e9, 2000, step_size=sa.Polynomial(1), seed=0
    )
    assert_allclose(np.subtract(far.confidence_interval(), 1e9), near.confidence_interval(), 1e-5)


def test_random_iterate_is_drawn_in_proportion_to_the_weights():
    run = sa.solve(
        lambda x, rng: np.ones_like(x), 0, 4, step_size=1, weights=float, replicates=40_000, seed=0
    )
    shares = np.bincount(run.random_iterate.astype(int)) / 40_000
    assert_allclose(shares, [0.1, 0.2, 0.3, 0.4], atol=0.01)
    assert_allclose(run.weighted_average, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x0", "replicates"),
    [
        (0, None),
        (0.0, 1),
        (np.float32(0), 3),
        ([0, 0], None),
        ((0, 0), 1),
        (np.zeros((2, 3), int), 3),
        (np.zeros((3, 2)).T, None),
        (np.zeros((3, 2)).T, 3),
    ],
)
def test_any_start_keeps_its_shape_and_is_never_changed(x0, replicates):
    def careless(x, rng):
        value = noisy(x, rng)
        x *= 0
        return value

    run = sa.solve(careless, x0, 3000, replicates=replicates, seed=0, trace=1000)
    shape = np.shape(x0) if replicates is None else (replicates, *np.shape(x0))
    assert np.shape(run.average) == np.shape(run.confidence_interval()[0]) == shape
    assert run.trace.x.shape == (4, *shape)
    assert_allclose(run.average, 3, atol=0.15)
    assert not np.any(x0)


def test_an_oracle_may_reuse_its_output():
    buffer = np.zeros(2)

    def reusing(x, rng):
        buffer[:] = noisy(x, rng)
        return buffer

    for rule in (sa.Plain(), sa.Momentum(), sa.BCOSRule()):
        runs = [sa.solve(each, [0, 1], 300, rule=rule, seed=0) for each in (noisy, reusing)]
        assert_array_equal(runs[0].x, runs[1].x)


SETTINGS = [
    {},
    {"step_size": sa.Polynomial(1)},
    {"rule": sa.Momentum(), "replicates": 3},
    {"rule": sa.BCOSRule("m")},
    {"bounds": (0, 2.9), "burn_in": 0},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("first", [1, 64, 101])
def test_resuming_is_exact_and_leaves_the_first_run_alone(settings, first):
    whole = sa.solve(noisy, [0, 1], 300, seed=5, trace=7, **settings)
    part = sa.solve(noisy, [0, 1], first, seed=5, trace=7, **settings)
    for resumed in (part.resume(300 - first), part.resume(300 - first)):
        for name in ANSWERS:
            assert_array_equal(getattr(resumed, name), getattr(whole, name))
        assert_array_equal(resumed.confidence_interval(), whole.confidence_interval())
        assert_array_equal(resumed.trace.x, whole.trace.x)
    assert part.steps == first


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    def peak(steps):
        tracemalloc.start()
        sa.solve(noisy, np.zeros(4), steps, replicates=50, seed=0)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(10)
    assert peak(10_000) < 1.2 * peak(1000)


@pytest.mark.parametrize("step_size", [None, 0.1])
@pytest.mark.parametrize("fault", ["nan", "repels"])
def test_a_failing_replicate_spoils_no_other(step_size, fault):
    def one_fails(x, rng):
        value = noisy(x, rng)
        value[1] = np.nan if fault == "nan" else 5 * (x[1] + 1)
        return value

    settings = {"steps": 3000, "step_size": step_size, "replicates": 4, "seed": 0}
    with pytest.warns(sa.ConvergenceWarning, match="1 of 4 replicates"):
        run = sa.solve(one_fails, [0, 0], **settings)
    sound = sa.solve(noisy, [0, 0], **settings)
    assert run.diverged.tolist() == [False, True, False, False]
    assert np.isnan(run.average[1]).all()
    assert_allclose(run.average[[0, 2, 3]], sound.average[[0, 2, 3]], rtol=1e-12)
    assert_allclose(run.confidence_interval()[0][0], sound.confidence_interval()[0][0])


@pytest.mark.slow
@pytest.mark.parametrize("step_size", [None, sa.Polynomial(0.5)])
def test_bounds_hold_and_give_the_constrained_point(step_size):
    def coupled(x, rng):
        assert x[0] <= 1
        return ([3, 3] - x) @ np.array([[2, 1], [1, 2]]) + rng.normal(size=2)

    run = sa.solve(coupled, [5, 0], step_size=step_size, bounds=(None, [1, 9]), seed=0)
    assert_allclose(run.average, [1, 4], atol=0.05)
    assert not run.converged
    assert "against the bounds" in run.message


@pytest.mark.slow
@pytest.mark.parametrize("step_size", [None, sa.Polynomial(0.5)])
def test_projection_gives_the_nearest_point_of_a_disc(step_size):
    def into_disc(x):
        return x / max(1, np.linalg.norm(x))

    def oracle(x, rng):
        return [3, 4] - x + rng.normal(size=2)

    run = sa.solve(oracle, [-9, 0], step_size=step_size, project=into_disc, seed=0, trace=True)
    assert np.linalg.norm(run.trace.x, axis=1).max() <= 1 + 1e-12
    assert_allclose(run.average, [0.6, 0.8], atol=0.02)


def test_callback_sees_every_step_and_stops_quietly():
    seen = []
    with warnings.catch_warnings(action="error"):
        run = sa.solve(noisy, 0, callback=lambda step, x: seen.append((step, x)) or step == 7)
    assert [step for step, _ in seen] == [*range(1, 8)]
    assert (run.steps, run.x) == seen[-1]


def test_tolerance_stops_early_or_says_that_it_was_missed():
    run = sa.solve(noisy, 0, 100_000, tolerance=0.1, seed=0)
    low, high = run.confidence_interval()
    assert run.converged
    assert high - low <= 0.2
    assert run.steps < 10_000
    with pytest.warns(sa.ConvergenceWarning, match="tolerance"):
        assert not sa.solve(noisy, 0, 2000, tolerance=1e-4, seed=0).converged


def test_a_tolerance_needs_no_realistic_limit_on_the_steps():
    run = sa.solve(lambda x, rng: 1 - x + rng.normal(), 0, 10**20, tolerance=0.1, seed=0)
    assert run.converged


def test_schedules_follow_their_formulas():
    def path(step_size):
        return sa.solve(lambda x, rng: 1.0, 0, 6, step_size=step_size, trace=True).trace.x

    cosine = [1, 2, *(0.5 + 0.75 * (1 + math.cos(math.pi * k / 3)) for k in (1, 2, 3, 3))]
    for step_size, sizes in [
        (sa.Constant(2), [2] * 6),
        (np.float32(2), [2] * 6),
        (sa.Polynomial(3, 1, 2), [3 / (k + 2) for k in range(1, 7)]),
        (sa.WarmupCosine(2, 5, 2, 0.5), cosine),
        (lambda k: k, range(1, 7)),
        ([6, 5, 4, 3, 2, 0], [6, 5, 4, 3, 2, 0]),
    ]:
        assert_allclose(np.diff(path(step_size)), sizes)


def test_runs_print_their_answer_to_its_precision(capsys):
    run = sa.solve(lambda x, rng: noisy(x - 1000, rng), [1000, 1000], seed=0)
    assert capsys.readouterr() == ("", "")
    lines = repr(run).splitlines()
    assert lines[0] == "The run converged."
    assert lines[-1].split()[:2] == ["x[1]", f"{run.average[1]:.3f}"]
    many = repr(sa.solve(noisy, np.zeros(30), 500, step_size=0.5, replicates=2, seed=0))
    assert "2 of 2 replicates converged" in many
    assert many.endswith("and 18 more coordinates")
    assert "diverged" in repr(sa.solve(noisy, 0, step_size=5))
