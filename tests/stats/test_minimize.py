"""`minimize` against known minima, a literal SPSA, and SciPy's conventions."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from scipy.stats import binom

import stochapprox as sa
from benchmarks.battery import outcome_of
from benchmarks.minimize import best_spsa, excess, ours, verdicts
from benchmarks.objectives import Objective, exponential, problems, rosenbrock, zakharov

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
each_search = pytest.mark.parametrize("size", [2, 17])  # a model, and simultaneous perturbation


def bowl(x, rng):
    return np.square(x - 1).sum(axis=-1) + rng.normal(size=np.shape(x)[:-1])


def recording(objective, points):
    def recorded(x, rng):
        points.append(np.array(x))
        return objective(x, rng)

    return recorded


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sphere, 2, 200, 0.1",
        "rosenbrock, 2, 200, 0.1",
        "rosenbrock, 10, 2000, 0.1",
        "exponential, 10, 2000, 0.1",
        "rotated_ellipsoid, 30, 2000, 1.0",
        "exponential, 2, 2000, 1.0",
    ],
)
def test_the_excess_is_within_three_times_that_of_the_best_spsa(name, monkeypatch):
    monkeypatch.setattr("benchmarks.minimize.RUNS", 9)
    objective, evaluations = {each: rest for each, *rest in problems(held_aside=False)}[name]
    with np.errstate(all="ignore"):
        assert excess(objective, ours(objective, evaluations).average) <= 3 * best_spsa(
            objective, evaluations
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "best"),
    [(bowl, 1), (lambda x, rng: exponential(x) + 0.1 * rng.normal(size=len(x)), 0)],
)
def test_the_interval_allows_for_the_bias_of_the_probes(objective, best):
    run = sa.minimize(objective, [2, -1], 1500, replicates=100, seed=0)
    low, high = run.confidence_interval()
    assert run.converged.mean() >= 0.9
    assert ((low <= best) & (best <= high))[run.converged].mean() >= 0.92


@pytest.mark.slow
@pytest.mark.parametrize("mean", [np.zeros_like, np.positive, lambda x: np.exp(-x), np.arctan])
def test_a_function_without_a_minimum_does_not_converge(mean):
    run = sa.minimize(
        lambda x, rng: mean(x) + 0.1 * rng.normal(size=x.shape), 0, 4000, replicates=200, seed=0
    )
    assert run.converged.mean() <= 0.005


@pytest.mark.parametrize("plateau", [lambda x: -np.exp(-((x - 50) ** 2)), lambda x: 0.0])
def test_a_plateau_without_noise_is_no_minimum(plateau):
    assert not sa.minimize(lambda x, rng: plateau(x), 0, 600, seed=0).converged


def test_moves_that_lead_up_a_steep_wall_are_taken_back():
    objective = Objective(zakharov, np.array([1.7, -1.7, 1.3, 0.9, -0.6]), 0.1)
    run = sa.minimize(objective, objective.start, 600, replicates=9, seed=0)
    assert np.median(zakharov(run.average)) < zakharov(objective.start) / 10


def test_a_start_on_a_saddle_is_left():
    run = sa.minimize(lambda x, rng: x[0] ** 2 + np.cos(x[1]), [0, 0], 2000, seed=0)
    assert run.converged
    assert_allclose([run.average[0], np.cos(run.average[1])], [0, -1], atol=1e-8)


@pytest.mark.parametrize(
    ("units", "x0"), [([1e-6, 1e-6], [0, 0]), ([1e3, 1e3], [0, 0]), ([1e-3, 1e3], [3e-3, 3e3])]
)
def test_any_scale_is_found(units, x0):
    run = sa.minimize(lambda x, rng: bowl(x / units, rng), x0, 4000, seed=0)
    assert_allclose(run.average / units, 1, atol=0.1)


@settings(max_examples=25)
@given(st.integers(8, 150), st.integers(0, 9))
def test_the_budget_is_used_and_kept_and_so_are_the_bounds(evaluations, seed):
    points, lower, upper = [], [0, -1, 2], [0.5, np.inf, 2]
    run = sa.minimize(
        recording(bowl, points), [9, -1, 0], evaluations, bounds=(lower, upper), seed=seed
    )
    assert evaluations - 8 < len(points) == run.evaluations <= evaluations
    assert_array_equal(np.clip([*points, run.average], lower, upper), [*points, run.average])


@pytest.mark.parametrize("by_gradient", [False, True])
def test_a_minimum_on_a_bound_converges(by_gradient):
    def gradient(x, rng):
        return 2 * (x - 1) + rng.normal(size=2)

    run = sa.minimize(
        bowl,
        [-1, 0],
        8000,
        gradient=gradient if by_gradient else None,
        bounds=(None, [-1, 5]),
        seed=0,
    )
    assert run.converged
    assert run.average[0] == -1
    assert np.diff(run.confidence_interval(), axis=0).max() < 1
    assert run.average[1] == pytest.approx(1, abs=0.1)


def test_simultaneous_perturbation_converges_on_a_bound():
    objective = Objective(lambda x: np.square(x - 1).sum(axis=-1), np.full(17, 3), 0.1)
    bounds = [2] + [None] * 16, None
    run = sa.minimize(objective, objective.start, 8000, bounds=bounds, replicates=10, seed=0)
    assert run.converged.sum() >= 4
    assert_array_equal(run.average[:, 0], 2)
    assert_allclose(run.average[run.converged, 1:], 1, atol=0.02)


def test_simultaneous_perturbation_damps_steps_that_only_follow_the_noise():
    objective = Objective(lambda x: np.square(x - 1).sum(axis=-1), np.full(16, 2), 0.1)
    run = sa.minimize(objective, objective.start, 5000, replicates=5, seed=0)
    later = run.resume(7 * run.steps)
    assert np.square(later.x - 1).mean() < np.square(run.x - 1).mean() / 2


def test_with_a_gradient_it_is_solve():
    def gradient(x, rng):
        return x - 1 + rng.normal(size=2)

    run = sa.minimize(None, [0, 0], 500, gradient=gradient, seed=0)
    root = sa.solve(lambda x, rng: -gradient(x, rng), [0, 0], 500, seed=0)
    assert_array_equal(run.average, root.average)
    assert run.evaluations == 500


@each_search
def test_common_random_numbers_cancel_additive_noise(size):
    run = sa.minimize(bowl, np.zeros(size), 300 * size, common_random_numbers=True, seed=0)
    assert_allclose(run.average, 1, atol=1e-8)


def scattered(x, rng):
    return np.square(x - rng.normal(size=len(x))).sum()


@each_search
@pytest.mark.parametrize("common", [False, True])
def test_resuming_is_exact_even_from_a_pickle(common, size):
    start = partial(sa.minimize, scattered, np.ones(size), common_random_numbers=common, seed=0)
    whole, part = start(400), start(150)
    for each in (part, pickle.loads(pickle.dumps(part))):
        resumed = each.resume(whole.steps - part.steps)
        assert_array_equal(resumed.confidence_interval(), whole.confidence_interval())


@each_search
@pytest.mark.parametrize("evaluations", [8, 40, 400])
def test_steep_walls_never_leave_it_worse_than_its_start(size, evaluations):
    objective = Objective(lambda x: ((x - 100) ** 6).sum(axis=-1), np.full(size, 101.0), 1)
    run = sa.minimize(objective, objective.start, evaluations, replicates=20, seed=0)
    assert objective.mean(run.average).max() <= size + 4 * objective.noise


@pytest.mark.parametrize("size", [5, 20])
def test_common_random_numbers_help_where_the_noise_grows_with_x(size):
    def cost(x, rng):
        return (x * rng.exponential(size=x.shape) + 1 / x).sum(axis=-1)

    start = partial(sa.minimize, cost, np.full(size, 8), 400 * size, bounds=(0.01, None), seed=0)
    answers = [start(common_random_numbers=each, replicates=5).average for each in (True, False)]
    common, plain = (np.median((x + 1 / x).mean(axis=1)) for x in answers)
    assert common < min(plain, 2.06)  # the least is 2, and the start has 8.1


def test_a_curved_valley_is_followed_and_not_vouched_for():
    objective = Objective(rosenbrock, np.array([-1.2, 1]), 0.1)
    run = sa.minimize(objective, objective.start, 600, replicates=20, seed=0)
    assert excess(objective, run.average) < 0.1
    assert run.converged.mean() <= 0.05


def test_without_noise_a_curved_valley_is_followed_to_its_end():
    run = sa.minimize(lambda x, rng: rosenbrock(x), [-1.2, 1], 1000, seed=0)
    assert run.converged
    assert_allclose(run.average, 1, rtol=1e-9)


def test_a_start_on_a_bound_where_the_noise_vanishes_is_left():
    def loss(stock, rng):
        return stock - 4 * np.minimum(stock, rng.exponential(0.2, stock.shape))

    run = sa.minimize(loss, 0, 1000, bounds=(0, None), replicates=20, seed=0)
    assert np.median(run.average) == pytest.approx(0.2 * np.log(4), rel=0.2)
    assert (run.average > 0).all()


def test_a_replicate_that_fails_spoils_no_other():
    def objective(x, rng):
        return np.where([False, x[1, 0] > 0.5, False], np.nan, bowl(x, rng))

    run, sound = (sa.minimize(f, [0, 0], 400, replicates=3, seed=0) for f in (objective, bowl))
    assert run.status[1] == sa.Status.UNDEFINED
    assert_allclose(run.average[[0, 2]], sound.average[[0, 2]], rtol=1e-12)


@pytest.mark.parametrize(
    ("failure", "size", "common"), [(np.nan, 2, False), (np.inf, 17, False), (None, 2, True)]
)
def test_failed_evaluations_are_skipped_or_carry_the_run(failure, size, common):
    def fragile(x, rng):
        if rng.random() > 0.02:
            return bowl(x, rng)
        if failure is None:
            raise ValueError("the simulator crashed")
        return failure

    with pytest.raises(ValueError, match=f"returned {failure}|NaN|crashed") as caught:
        sa.minimize(fragile, np.zeros(size), common_random_numbers=common, seed=0)
    run = caught.value.run.resume(1000, skip_failures=True)
    assert run.skipped > (5 if common else 20)  # a shared seed fails for four evaluations at once
    assert_allclose(run.average, 1, atol=0.1)


@pytest.mark.parametrize("bounds", [[(None, 0.5), (0, None)], scipy.optimize.Bounds(-9, [0.5, 9])])
def test_it_is_a_method_of_scipy(bounds):
    rng, points, seen = np.random.default_rng(0), [], []
    result = scipy.optimize.minimize(
        recording(lambda x, centre: np.square(x - centre).sum() + 0.01 * rng.normal(), points),
        [0, 0],
        args=(2,),
        method=sa.minimize,
        bounds=bounds,
        callback=seen.append,
        options={"maxfev": 3000, "seed": 0},
    )
    assert result.success
    assert_allclose(result.x, [0.5, 2], atol=0.02)
    assert result.fun == pytest.approx(2.25, abs=0.01)
    assert len(points) == result.nfev <= 3000
    assert len(seen) == result.nit


def test_scipys_gradient_and_its_way_to_stop():
    def stop_at_500(intermediate_result):
        if intermediate_result.nit == 500:
            raise StopIteration

    result = scipy.optimize.minimize(
        lambda x: (np.square(x - 2).sum(), 2 * (x - 2)),
        [0, 1],
        jac=True,
        method=sa.minimize,
        callback=stop_at_500,
    )
    assert (result.nit, result.njev) == (500, 500)
    assert_allclose(result.x, 2, atol=0.01)
    assert scipy.optimize.minimize(sum, [0], method=sa.minimize, options={"maxiter": 7}).nit == 7
    with pytest.raises(TypeError, match="no option 'ftol'"):
        scipy.optimize.minimize(sum, [0], method=sa.minimize, options={"ftol": 1})
    with pytest.raises(ValueError, match="no constraints"):
        scipy.optimize.minimize(
            sum, [0], method=sa.minimize, constraints={"type": "eq", "fun": sum}
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": None}, "objective must be a function"),
        ({"objective": lambda x, rng: x}, r"returned shape \(2,\), and must return one number"),
        ({"objective": lambda x, rng: "1"}, "not a number"),
        ({"objective": lambda x, rng: 1.0, "replicates": 3}, "each of the 3 replicates"),
        ({"evaluations": 7}, "evaluations must be a whole number of at least 8"),
        ({"gradient": lambda x, rng: 1.0}, "the gradient returned shape"),
        ({"gradient": bowl, "common_random_numbers": True}, "not a gradient"),
        ({"bounds": (1, 0)}, "allows no point"),
        ({"bounds": [(-5, 5), (0, 10)]}, r"write bounds=\(\[-5.0, 0.0\], \[5.0, 10.0\]\)"),
        ({"x0": [5, 5], "bounds": ((0, 10), (1, None))}, r"\[10.0, np.inf\]"),
        ({"x0": [1, 1, 1], "bounds": [[0, 2]] * 3}, "not a pair for each unknown"),
        ({"bounds": (1, 1)}, "allows only the point"),
        ({"step_size": 1}, "unexpected keyword argument 'step_size'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sa.minimize(**{"objective": bowl, "x0": [0, 0], "evaluations": 50} | arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runs", "least_converged"),
    [
        ("the squared miss of a logistic response, 8000 evaluations", 400, 161),
        ("the same, 2000 evaluations", 200, 50),
        ("30 to 1", 400, 60),
    ],
)
def test_a_lopsided_minimum_is_covered_and_its_plateau_never_converges(name, runs, least_converged):
    result, largest_excess = verdicts(name, runs)
    assert result.converged >= least_converged
    assert result.coverage > 0.92
    assert largest_excess < 1  # the plateau's is 2.8


def kink(steep, bend, noise):
    """Its minimum is at 1, with slopes of −1 and `steep` beside it."""

    def mean(x):
        return (np.maximum(steep * (x - 1), 1 - x) + bend * (x - 1) ** 2).sum(axis=-1)

    return Objective(mean, None, noise)


def one_kink(x, rng):
    return kink(3, 0, 0.3)(x[:, :1], rng) + np.square(x[:, 1:] - 1).sum(axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "size", "evaluations", "runs"),
    [
        (kink(3, 0, 0.3), 1, 500, 60),
        (kink(3, 2, 0.3), 1, 500, 60),
        (kink(10, 0, 0.03), 1, 500, 60),
        (kink(3, 0, 0.1), 2, 500, 40),
        (kink(1.5, 2, 0.3), 17, 8000, 20),
        (one_kink, 17, 12_000, 20),
    ],
)
def test_a_lopsided_kink_is_covered(objective, size, evaluations, runs):
    run = sa.minimize(objective, np.full(size, 2), evaluations, replicates=runs, seed=0)
    low, high = np.array(run.confidence_interval())[:, run.converged, 0]
    assert len(low) >= runs / 2
    assert np.sum((low > 1) | (high < 1)) <= binom.isf(0.01, len(low), 0.08)
    assert np.median(high - low) < 1


@pytest.mark.slow
def test_a_side_that_is_made_of_rare_large_costs_is_covered():
    def cost(stock, rng):
        return stock + 1000 * (rng.exponential(size=stock.shape) > stock)

    run = sa.minimize(cost, [3], 3000, bounds=(0, None), replicates=300, seed=0)
    result = outcome_of(run, np.log([1000]))
    assert result.converged - result.covered <= binom.isf(0.01, max(result.converged, 1), 0.08)


def peak(x, rng):
    return -np.exp(-(((x - 310) / 4) ** 2)) + 0.05 * rng.normal(size=x.shape)


def absolute_miss(x, rng):
    return abs(x - 1000 - rng.exponential(10, x.shape))


@pytest.mark.parametrize("common", [False, True])
@pytest.mark.parametrize(
    ("objective", "x0", "best"),
    [(peak, [306], 310), (absolute_miss, [1005], 1000 + 10 * np.log(2))],
)
def test_a_basin_far_narrower_than_the_start_is_large_is_covered(objective, x0, best, common):
    run = sa.minimize(objective, x0, 2000, common_random_numbers=common, replicates=40, seed=0)
    result = outcome_of(run, np.array(best))
    assert result.converged >= 30
    assert result.converged - result.covered <= binom.isf(0.01, result.converged, 0.08)


def test_common_random_numbers_do_not_stall_on_a_yes_or_no_outcome():
    def failure(dose, rng):
        return rng.random(dose.shape) > expit((dose - 30) / 8) * expit((60 - dose) / 8)

    run = sa.minimize(failure, 20, 1000, common_random_numbers=True, replicates=20, seed=0)
    assert_allclose(run.average, 45, atol=10)


def test_noise_that_hides_every_gain_does_not_lead_it_uphill():
    demands = np.linspace(5, 50, 20)

    def cost(stock, rng):
        shortfall = rng.exponential(demands, stock.shape) - stock
        return np.maximum(-shortfall, 3 * shortfall).sum(axis=-1)

    x = sa.minimize(cost, 1.2 * demands, 8000, bounds=(0, None), replicates=9, seed=0).average
    means = (x - demands + 4 * demands * np.exp(-x / demands)).sum(axis=-1)
    assert means.max() < 773 + 263 / 3  # the start's mean, and a third of one value's noise


def test_scipys_result_can_be_pickled():
    result = scipy.optimize.minimize(rosenbrock, [0, 0], method=sa.minimize, options={"maxfev": 50})
    assert_array_equal(pickle.loads(pickle.dumps(result)).run.average, result.x)


@pytest.mark.parametrize("tilt", [0.3, -1.04, 0.75, 0.94])
def test_without_noise_the_rounding_of_the_values_does_not_hide_the_bowl(tilt):
    run = sa.minimize(lambda x, rng: (x - 3) ** 2 + tilt * x, 1, 2000, seed=0)
    assert run.converged
    assert run.average == pytest.approx(3 - tilt / 2, abs=1e-10)


@pytest.mark.parametrize(("lower", "is_on_it"), [(2, True), (-5, False)])
def test_the_message_says_if_the_answer_is_on_a_bound(lower, is_on_it):
    run = sa.minimize(lambda x, rng: x**2 + rng.normal(), 4, 1000, bounds=(lower, 9), seed=0)
    assert run.converged
    assert ("on a bound" in run.message) == is_on_it
