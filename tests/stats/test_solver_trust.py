"""A run that says it converged is right, and one whose oracle fails is not lost."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import eigh

import stochapprox as sa
from benchmarks.battery import outcome, outcome_of
from benchmarks.battery_problems import CASES, HELD_ASIDE, collinear_least_squares, redundant
from benchmarks.small_budgets import RESPONSES, error_ratio
from stochapprox._solver.records.thinned_path import ThinnedPath
from stochapprox._solver.search.moments import Moments

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")


def noisy(x, rng):
    return 3 - x + rng.normal(size=np.shape(x))


def test_the_battery_is_large_and_a_third_is_held_aside():
    assert len(CASES) >= 60
    assert len(HELD_ASIDE) == len(CASES) // 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x of 1e9, from 0", "up an exponential", "on a bound"])
def test_hard_problems_converge_and_are_covered(name):
    case = CASES[name]
    run = sa.solve(case.make_oracle(), case.start, replicates=600, seed=0, **case.settings)
    result = outcome_of(run, case.root)
    low, high = run.confidence_interval()
    assert result.converged >= 0.9 * result.runs
    assert (abs(run.average - case.root) <= 5 * (high - low) / 2)[run.converged].all()
    assert 0.92 <= result.coverage <= 0.98


@pytest.mark.slow
def test_problems_without_a_root_do_not_converge():
    names = [
        "exp(−x)",
        "two parallel equations",
        "beyond a bound",
    ]
    results = [outcome(CASES[name], 70) for name in names]
    assert sum(each.converged for each in results) <= 0.005 * 70 * len(names)


@pytest.mark.parametrize("x0", [22, 44, 100])
def test_a_start_far_up_an_exponential_is_no_evidence(x0):
    for noise in (0, 1):
        run = sa.solve(
            lambda x, rng, noise=noise: 5 - np.exp(x) + noise * rng.normal(),
            x0,
            2000,
            step_size=sa.Polynomial(0.1),
            seed=0,
        )
        assert not run.converged


@hypothesis_settings(max_examples=15)
@given(st.integers(-12, -5), st.integers(-9, 9))
def test_a_coordinate_that_barely_moves_is_noticed_in_any_units(slowness, unit):
    slopes, root = np.array([1, 10.0**slowness]), np.array([3, 3 * 10.0**unit])
    run = sa.solve(lambda x, rng: slopes * (root - x), [0, 0], 1000, step_size=sa.Polynomial(1))
    assert not run.converged


@pytest.mark.parametrize(("size", "step_size"), [(30, None), (10, sa.Polynomial(1))])
def test_a_direction_that_hides_behind_the_others_is_noticed(size, step_size):
    """Each coordinate settles, a tenth or more from its root, with an interval of hundredths."""
    case = redundant(size, 1e6)
    run = sa.solve(case.make_oracle(), case.start, 8000, step_size=step_size, replicates=20, seed=0)
    assert run.converged.mean() <= 0.1
    assert "along some combination of the unknowns" in run.message


@pytest.mark.parametrize("apart", [0, 1e-7])
def test_features_that_stand_in_for_each_other_never_converge(apart):
    case = collinear_least_squares(2, apart)
    run = sa.solve(case.make_oracle(), case.start, 3000, replicates=100, seed=0)
    assert not run.converged.any()


@pytest.mark.slow
def test_features_that_nearly_do_get_an_interval_that_is_wide_enough():
    result = outcome(CASES["two features 0.001 apart"], 500)
    assert result.converged >= 50
    assert result.coverage >= 0.92 - 2 * np.sqrt(0.92 * 0.08 / result.converged)


def test_a_flat_direction_among_many_is_seen_or_admitted_to_be_unseen():
    case = CASES["101 unknowns, one direction 1000 times as flat"]
    assert sa.solve(case.make_oracle(), case.start, seed=0).status == sa.Status.FLAT
    beyond = sa.solve(noisy, np.zeros(1001), 2000, step_size=0.3, seed=0)
    assert beyond.status == sa.Status.TOO_MANY_UNKNOWNS
    assert_allclose(beyond.average, 3, atol=0.15)
    assert sa.solve(noisy, np.zeros(150), 4000, step_size=0.3, seed=0).converged


@pytest.mark.parametrize("step_size", [None, sa.Polynomial(1)])
def test_a_direction_without_noise_of_its_own_is_not_taken_for_a_slow_one(step_size):
    run = sa.solve(lambda x, rng: 3 - x + rng.normal(), [0, 1], 5000, step_size=step_size, seed=0)
    assert run.converged


@hypothesis_settings(max_examples=15)
@given(st.integers(2, 6), st.integers(300, 1500), st.integers(-9, 9))
def test_the_slowest_direction_is_a_generalised_eigenvalue_in_any_units(size, steps, decades):
    rng = np.random.default_rng(steps)
    iterates = rng.normal(size=(steps + 1, size)).cumsum(axis=0)
    path = ThinnedPath(iterates[:1] * np.logspace(0, decades, size))
    for step in range(1, steps + 1):
        if step % path.spacing == 0:
            path.add(iterates[step, None] * np.logspace(0, decades, size), None)
    kept = iterates[64 :: path.spacing]
    moves = np.diff(kept, axis=0)
    values, mixes = eigh(moves.T @ moves, 2 * np.cov(kept[1:].T, bias=True))
    squares = np.square(moves @ mixes[:, 0])
    least = values[0] / max(squares[-len(moves) // 4 :].mean() / squares.mean(), 1)
    actual = path.fewest_relaxations(64, np.ones((1, size), bool))
    assert_allclose(actual, least / (1 - size / len(moves)), rtol=1e-6)


@pytest.mark.parametrize("step_size", [None, 0.1])
def test_a_spell_of_zeros_between_rare_events_is_no_evidence(step_size):
    def rare(x, rng):
        return (rng.random(x.shape) < 0.003) * (3 - x + rng.normal(size=x.shape))

    run = sa.solve(rare, 0, 3000, step_size=step_size, replicates=200, seed=0)
    low, high = run.confidence_interval()
    assert np.mean(run.converged & (abs(run.average - 3) > 5 * (high - low) / 2)) <= 0.005


def test_a_flat_zero_is_told_from_a_root_at_the_start():
    assert not sa.solve(lambda x, rng: 0.0, 2, 1000).converged
    assert sa.solve(lambda x, rng: 2 - x, 2, 1000).converged


def test_the_first_moves_stay_where_a_positive_unknown_is_defined():
    def oracle(x, rng):
        return np.log(0.05 / x) + 0.1 * rng.normal(size=x.shape)

    assert_allclose(sa.solve(oracle, 1, 1000, replicates=100, seed=0).average, 0.05, rtol=0.02)


def test_a_constant_step_on_a_curve_names_the_curve():
    run = sa.solve(lambda x, rng: 1 - np.exp(x) + 2 * rng.normal(), 0, 5000, step_size=0.2, seed=0)
    assert run.average < -0.1  # the root is 0
    assert "curved" in run.message


@pytest.mark.slow
@pytest.mark.parametrize(("hill", "steps"), [(1, 3000), (2, 1000)])
def test_a_90_percent_effective_dose_is_covered(hill, steps):
    def shortfall(dose, rng):
        return 0.9 - (rng.random(dose.shape) < dose**hill / (20**hill + dose**hill))

    run = sa.solve(shortfall, [10], steps, bounds=(0, None), replicates=1000, seed=0)
    result = outcome_of(run, np.array([20 * 9 ** (1 / hill)]))
    assert result.converged >= 700
    assert 0.92 - 2 * np.sqrt(0.92 * 0.08 / result.converged) <= result.coverage <= 0.98


def wide_log_normal(x, rng):
    return rng.lognormal(0, 2, np.shape(x)) - x


@pytest.mark.slow
def test_the_mean_of_a_wide_log_normal_is_covered():
    run = sa.solve(wide_log_normal, 1, 3000, replicates=1000, seed=0)
    low, high = run.confidence_interval()
    assert run.converged.mean() > 0.5
    assert 0.92 <= ((low < np.e**2) & (np.e**2 < high))[run.converged].mean() <= 0.98


@pytest.mark.slow
def test_a_tolerance_does_not_select_the_intervals_that_lack_the_large_values():
    runs = [sa.solve(wide_log_normal, 1, 2000, tolerance=4, seed=seed) for seed in range(20)]
    assert not any(run.converged for run in runs)
    assert any("too skewed" in run.message for run in runs)


@pytest.mark.parametrize("constraint", [{"bounds": (-1, 1)}, {"project": lambda x: x.clip(-1, 1)}])
def test_constraints_that_turn_the_iterates_back_are_no_evidence(constraint):
    run = sa.solve(
        lambda x, rng: rng.normal(size=x.shape), 0, 3000, replicates=200, seed=0, **constraint
    )
    assert run.converged.mean() <= 0.005


def test_the_interval_widens_for_skew_by_its_formula():
    values = []

    def skewed(x, rng):
        values.append(rng.lognormal(0, 1.5) - x)
        return values[-1]

    run = sa.solve(skewed, 3, 2000, step_size=0.1, trace=True, seed=0)
    kept, drawn = run.trace.x[run.burn_in + 1 :], np.array(values[run.burn_in :])
    plain = 6.747 * np.sqrt(np.sum(np.cumsum(kept - kept.mean()) ** 2) / len(kept) ** 3)
    lopsidedness = abs(np.sum(drawn**3)) / np.sum(drawn**2) ** 1.5 - 10 / len(kept)
    assert lopsidedness > 0.1
    assert_allclose(
        np.diff(run.confidence_interval()) / 2, plain * (1 + 10 * lopsidedness**2), 1e-4
    )


def test_the_curvature_score_is_that_of_least_squares():
    points, values = [], []

    def curved(x, rng):
        points.append(x)
        values.append(1 - np.exp(x) + rng.normal())
        return values[-1]

    run = sa.solve(curved, 0, 6000, step_size=0.1, seed=0)
    x, value = np.array(points[run.burn_in :]), np.array(values[run.burn_in :])
    fit, covariance = np.polyfit(x, value, 2, cov="unscaled")
    score = fit[0] / np.sqrt(covariance[0, 0] * np.mean(value**2))
    # The sums of powers of x are one step ahead of those of their products with the values.
    with np.errstate(all="ignore"):
        summary = run._loop.history.sums.summary(run.steps)
    assert summary.curvature_score.item() == pytest.approx(score, abs=0.05)


@given(st.integers(1, 3), st.integers(2, 9), st.integers(1, 9), st.floats(0, 1))
def test_pooled_moments_are_the_weighted_ones(size, first, second, discount):
    samples = 1e6 + np.random.default_rng(0).normal(size=(first + second, 2, size))
    pool, window = Moments.empty(1, 1, size), Moments.empty(1, 1, size)
    pool.add_samples(samples[:1])
    pool.add_samples(samples[1:first])
    window.add_samples(samples[first:])
    pool.absorb(window, np.array([discount]))
    weights = np.repeat([discount, 1], [first, second])
    rows = samples.reshape(len(samples), -1)
    assert_allclose(pool.mean[0, 0], np.average(rows, axis=0, weights=weights), rtol=1e-14)
    expected = np.cov(rows.T, aweights=weights, bias=True)
    assert_allclose(pool.scatter[0, 0] / pool.weight, expected, atol=1e-8)


@pytest.mark.parametrize("name", ["a line, from 0", "saturating, in bounds", "yes or no, median"])
@pytest.mark.parametrize("budget", [30, 200])
def test_a_small_budget_comes_within_twice_the_best_gain(name, budget):
    ratio, _ = error_ratio(RESPONSES[name], budget, 200)
    assert ratio <= 2


def failing(calls, failure):
    """`noisy`, but for those calls, which take no random numbers."""
    count = iter(range(1, 10**9))

    def oracle(x, rng):
        if next(count) not in calls:
            return noisy(x, rng)
        if isinstance(failure, type):
            raise failure("the simulator crashed")
        return np.full_like(x, failure)

    return oracle


WRAPPERS = {
    "plain": lambda oracle: oracle,
    "error feedback": lambda oracle: sa.compression.compress_oracle(
        oracle, sa.compression.TopK(1), error_feedback="ef21"
    ),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("settings", [{}, {"rule": sa.Momentum(), "step_size": 0.1}])
@pytest.mark.parametrize("failure", [np.nan, OSError, KeyboardInterrupt])
def test_a_failure_carries_the_run_so_far_and_it_resumes_exactly(failure, settings, wrap):
    raised = failure if isinstance(failure, type) else ValueError
    with pytest.raises(raised) as caught:
        sa.solve(wrap(failing({120}, failure)), [0, 1], 300, seed=0, **settings)
    assert caught.value.run.steps == 119
    whole = sa.solve(wrap(noisy), [0, 1], 300, seed=0, **settings)
    assert_array_equal(caught.value.run.resume(181).average, whole.average)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("failure", [np.nan, -np.inf, OSError])
def test_skipped_draws_are_counted_and_change_nothing_else(failure, wrap):
    run = sa.solve(wrap(failing({1, 50, 51}, failure)), [0, 1], 300, seed=0, skip_failures=True)
    assert (run.skipped, run.evaluations) == (3, 303)
    assert "3 failed draws were skipped" in run.message
    assert_array_equal(run.average, sa.solve(wrap(noisy), [0, 1], 300, seed=0).average)


def crashes_near_the_root(x, rng):
    if x > 2.9:
        raise OSError("the simulator crashed")
    return noisy(x, rng)


def test_a_failure_can_leave_a_worker_process_whatever_its_oracle():
    def sent(oracle):
        with pytest.raises(OSError, match="crashed") as caught:
            sa.solve(oracle, 0, step_size=0.1, seed=0)
        return caught.value, pickle.loads(pickle.dumps(caught.value))

    error, received = sent(crashes_near_the_root)
    assert type(received.run) is sa.Run
    assert (received.run.steps, received.run.x) == (error.run.steps, error.run.x)
    error, received = sent(lambda x, rng: crashes_near_the_root(x, rng))
    assert (type(received), received.args, received.run) == (OSError, error.args, None)


def test_each_replicate_skips_its_own_failures():
    def oracle(x, rng):
        return np.where(rng.random(3) < [0, 0.2, 1], np.nan, noisy(x, rng))

    run = sa.solve(oracle, 0, 2000, replicates=3, seed=0, skip_failures=True)
    assert run.converged.tolist() == [True, True, False]
    assert run.skipped.tolist() == [0, pytest.approx(500, abs=100), 30]


def test_spider_starts_afresh_after_a_failed_batch():
    data, calls = np.arange(100.0), iter(range(10**6))

    def field(x, rows):
        return np.nan if next(calls) == 7 else data[rows].mean() - x

    run = sa.solve(sa.Spider(field, 100), 0, 100, step_size=0.5, seed=0, skip_failures=True)
    assert (run.skipped, round(run.x, 9)) == (1, 49.5)


@pytest.mark.parametrize(("failure", "raised"), [(np.nan, ValueError), (OSError, OSError)])
def test_an_oracle_that_always_fails_is_not_skipped_for_ever(failure, raised):
    with pytest.raises(raised, match="30 times in a row") as caught:
        sa.solve(failing(range(11, 10**9), failure), 0, skip_failures=True)
    assert caught.value.run.steps == 10


def test_a_mistake_is_not_skipped_and_a_first_failure_has_no_run():
    with pytest.raises(ValueError, match="returned shape") as caught:
        sa.solve(lambda x, rng: [1, 2, 3], [0, 0], skip_failures=True)
    assert caught.value.run is None


@pytest.mark.parametrize(
    "start",
    [
        partial(sa.solve, noisy),
        partial(sa.solve, noisy, step_size=0.1),
        partial(sa.minimize, noisy),
        partial(sa.minimize, None, gradient=noisy),
    ],
)
def test_too_many_replicates_are_refused_with_the_most_that_fit(start):
    with pytest.raises(ValueError, match=r"the limit is 8 GiB: run at most [\d,]+ at a time"):
        start(np.zeros(20), replicates=400_000)


@pytest.mark.parametrize(
    "start", [partial(sa.solve, noisy), partial(sa.minimize, noisy), sa.Stepper]
)
def test_too_many_unknowns_are_refused_with_the_most_that_fit(start):
    with pytest.raises(ValueError, match=r"the limit is 8 GiB: use at most [57],[\d,]{7},"):
        start(np.zeros(8_000_000))
