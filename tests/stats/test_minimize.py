"""`minimize` against known minima, a literal SPSA, and SciPy's conventions."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import stochapprox as sa
from benchmarks.minimize import best_spsa, ours, verdicts
from benchmarks.objectives import Objective, exponential, problems, zakharov

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")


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
        "rotated_ellipsoid, 30, 2000, 1.0",
        "rosenbrock, 10, 2000, 0.1",
        "exponential, 10, 2000, 0.1",
    ],
)
def test_the_excess_is_within_three_times_that_of_the_best_spsa(name):
    objective, evaluations = {each: rest for each, *rest in problems(held_aside=False)}[name]
    with np.errstate(all="ignore"):
        assert ours(objective, evaluations) <= 3 * best_spsa(objective, evaluations)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "best"),
    [(bowl, 1), (lambda x, rng: exponential(x) + 0.1 * rng.normal(size=len(x)), 0)],
)
def test_the_interval_allows_for_the_bias_of_the_probes(objective, best):
    run = sa.minimize(objective, [2, -1], 4000, replicates=200, seed=0)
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
    run = sa.minimize(objective, objective.start, 4000, replicates=30, seed=0)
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


def test_with_a_gradient_it_is_solve():
    def gradient(x, rng):
        return x - 1 + rng.normal(size=2)

    run = sa.minimize(None, [0, 0], 500, gradient=gradient, seed=0)
    root = sa.solve(lambda x, rng: -gradient(x, rng), [0, 0], 500, seed=0)
    assert_array_equal(run.average, root.average)
    assert run.evaluations == 500


def test_common_random_numbers_cancel_additive_noise():
    run = sa.minimize(bowl, [0, 0], 1000, common_random_numbers=True, seed=0)
    assert_allclose(run.average, 1, atol=1e-8)


@pytest.mark.parametrize("common", [False, True])
def test_resuming_is_exact(common):
    def objective(x, rng):
        return np.square(x - rng.normal(size=2)).sum()

    whole = sa.minimize(objective, [2, 1], 400, common_random_numbers=common, seed=0)
    part = sa.minimize(objective, [2, 1], 150, common_random_numbers=common, seed=0)
    assert_array_equal(part.resume(whole.steps - part.steps).average, whole.average)


@pytest.mark.parametrize("failure", [np.nan, np.inf, None])
def test_failed_evaluations_are_skipped_or_carry_the_run(failure):
    def fragile(x, rng):
        if rng.random() > 0.02:
            return bowl(x, rng)
        if failure is None:
            raise ValueError("the simulator crashed")
        return failure

    with pytest.raises(ValueError, match=f"returned {failure}|NaN|crashed") as caught:
        sa.minimize(fragile, [0, 0], seed=0)
    run = caught.value.run.resume(1000, skip_failures=True)
    assert run.skipped > 20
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
def test_a_lopsided_minimum_is_covered_and_its_plateau_never_converges():
    name = "the squared miss of a logistic response, 8000 evaluations"
    converged, coverage, largest_excess = verdicts(name, 400)
    assert converged > 0.4
    assert coverage > 0.92
    assert largest_excess < 1  # the plateau's is 2.8
