"""Verdicts on and near bounds, where the oracle falls silent, and errors that name their cause."""

import inspect
from functools import partial

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import stochapprox as sa
from benchmarks.battery import outcome
from benchmarks.battery_problems import CASES, FAMILIES
from benchmarks.minimize import verdicts

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")


def noisy(x, rng):
    return 3 - x + rng.normal(size=np.shape(x))


def bowl(x, rng=None):
    return np.square(x - 1).sum()


@pytest.mark.parametrize(
    ("name", "least_converged"),
    [
        ("100/x + x in 1 to 10⁴", 80),
        ("the same, 300 evaluations", 70),
        ("a parabola 0.3 inside 0 to 100", 80),
        ("one of two on a bound", 70),
    ],
)
def test_a_minimum_near_a_bound_is_told_from_one_on_it(name, least_converged):
    result, largest_excess = verdicts(name, 100)
    assert result.converged >= least_converged
    assert result.coverage >= 0.92
    assert largest_excess < 0.2


@pytest.mark.parametrize("x0", [1, [1, 2], np.ones(20)])
@pytest.mark.parametrize("start", [partial(sa.solve, noisy), partial(sa.minimize, bowl)])
def test_a_wide_bound_changes_nothing(start, x0):
    for wide, none in [((-1e10, 1e20), None), ((0, 1e6), (0, None))]:
        runs = [start(np.add(x0, 3), 300, bounds=each, seed=0) for each in (wide, none)]
        assert_array_equal(runs[0].confidence_interval(), runs[1].confidence_interval())


def test_without_noise_a_bound_far_uphill_is_left():
    run = sa.minimize(lambda x, rng: 100 / x + x, 500, 3000, bounds=(1, 1e4), seed=0)
    assert run.average == pytest.approx(10, rel=0.02)


def test_without_noise_a_minimum_on_a_bound_is_exact():
    bounds, options = [(2, 5), (0, None)], {"maxfev": 2000, "seed": 0}
    result = scipy.optimize.minimize(
        bowl, [3, 3], method=sa.minimize, bounds=bounds, options=options
    )
    assert result.success
    assert_allclose(result.x, [2, 1], rtol=1e-9)


def test_resuming_is_exact_on_a_bound():
    start = partial(sa.minimize, lambda x, rng: bowl(x) + rng.normal(), [3, 3], bounds=(2, 5))
    whole, part = start(600, seed=0), start(300, seed=0)
    resumed = part.resume(whole.steps - part.steps)
    assert_array_equal(resumed.confidence_interval(), whole.confidence_interval())


@pytest.mark.parametrize("name", FAMILIES["out of reach"])
def test_a_target_out_of_reach_does_not_converge(name):
    assert outcome(CASES[name], 300).converged <= 3


def test_a_response_that_saturates_is_named():
    case = CASES["yes or no, with a target of 100%"]
    assert "saturate" in sa.solve(case.make_oracle(), 1, seed=13, **case.settings).message


@pytest.mark.parametrize("step_size", [1, sa.Polynomial(1)])
def test_a_step_that_lands_on_the_root_converges(step_size):
    assert sa.solve(lambda x, rng: 2 - x, 0, 100, step_size=step_size).converged


@pytest.mark.parametrize(
    ("upper", "status", "words"),
    [(25, "at_a_bound", "against the bounds"), (100, "too_short", "too short")],
)
def test_a_short_experiment_says_whether_it_is_stuck(upper, status, words):
    rng, stepper = np.random.default_rng(17), sa.Stepper(10.0, bounds=(0, upper))
    for _ in range(40):
        dose = round(stepper.ask(), 1)
        stepper.tell(60 - rng.normal(100 * dose / (20 + dose), 3), x=dose)
    assert stepper.result().status == status
    assert words in stepper.result().message


@pytest.mark.parametrize(
    ("oracle", "x0"),
    [
        (sa.td.MarkovChain([[0.5, 0.5], [0, 1]], [1, 0], np.eye(2), 0.9), [0, 0]),
        (sa.td.MarkovChain([[0.5, 0.5], [0, 1]], [1, 0], [[1, 0], [1, 1]], 0.9), [1, 1]),
        (sa.td.LoggedTransitions([[1, 0], [1, 0]], [0, 1], [[1, 0], [0, 0]], 0.5), [0, 5]),
    ],
)
def test_a_state_that_is_never_visited_is_named(oracle, x0):
    with pytest.warns(sa.ConvergenceWarning, match="never visited"):
        assert not sa.solve(oracle, x0, 500, seed=0).converged


def test_a_transient_state_without_a_weight_of_its_own_does_no_harm():
    chain = sa.td.MarkovChain([[0.5, 0.5], [0, 1]], [1, 1], [1, 1], 0.9)
    assert sa.solve(chain, [0], 2000, seed=0).converged


def test_a_wild_start_leaves_no_absurd_interval():
    def wait(rate, rng):
        return rng.exponential(1 / (rate - 1)) - 2

    run = sa.solve(wait, 1 + 1e-6, 2000, bounds=(1 + 1e-9, 100), replicates=50, seed=0)
    assert run.converged.sum() >= 25
    low, high = np.array(run.confidence_interval())[:, run.converged]
    assert (high - low < 10).all()
    assert np.mean((low < 1.5) & (high > 1.5)) >= 0.9


@pytest.mark.parametrize(
    "start",
    [partial(sa.solve, noisy, steps=8), partial(sa.minimize, bowl, evaluations=8), sa.Stepper],
)
def test_bounds_that_could_be_scipys_are_refused(start):
    for bounds in [
        ((0, 5), (2, 10)),
        [(0, 5), (2, 10)],
        [[0, 5], [2, 10]],
        np.array([[0, 5], [2, 10]]),
    ]:
        with pytest.raises(ValueError, match=r"write bounds=\(\[0.0, 2.0\], \[5.0, 10.0\]\)"):
            start([1.0, 5], bounds=bounds)
    start([1.0, 5], bounds=([0.0, 2.0], [5.0, 10.0]))


def test_none_in_a_list_is_no_bound():
    def solve(bounds):
        return sa.solve(lambda x, rng: [-9, 9, 9] - x, [1, 1, 1], 1, step_size=1, bounds=bounds)

    assert solve(([None, 0, 0], [5, 5, None])).x.tolist() == [-9, 5, 9]
    with pytest.raises(ValueError, match="not a pair for each unknown"):
        sa.Stepper([0, 0], bounds=([0, None], [0, None]))


def test_an_overflow_is_reported_as_it_was_and_where():
    with pytest.raises(ValueError, match=r"returned inf at the probe x = -\d"):
        sa.minimize(lambda x, rng: np.inf if x < 0 else x, 1, seed=0)


@pytest.mark.parametrize("start", [partial(sa.solve, noisy), partial(sa.minimize, bowl)])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x0": 1e308}, "x0 must be smaller than"),
        ({"x0": np.broadcast_to(0.0, 10**10)}, "the limit is 8 GiB"),
        ({"x0": 0, "seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_are_named(start, arguments, message):
    with pytest.raises(ValueError, match=message):
        start(**arguments)


def test_a_masked_value_is_missing():
    with pytest.raises(ValueError, match="NaN"):
        sa.solve(lambda x, rng: np.ma.masked_all(2), [0, 0])
    with pytest.raises(ValueError, match="NaN"):
        sa.minimize(lambda x, rng: np.ma.masked, 0)
    with pytest.raises(ValueError, match="must be finite"):
        sa.Stepper(0).tell(np.ma.masked)


def test_scipy_counts_every_call_and_hears_of_a_stop():
    calls = []

    def both(x):
        calls.append(x)
        return bowl(x), 2 * (x - 1)

    def stop(x):
        raise StopIteration

    run = partial(scipy.optimize.minimize, both, [3, 3], jac=True, method=sa.minimize)
    assert run(bounds=[(2, 5)], options={"maxfev": 200}).nfev == len(calls) == 200
    stopped = run(callback=stop)
    assert (stopped.status, stopped.message) == (99, "`callback` raised `StopIteration`.")


@pytest.mark.parametrize("public", [sa.solve, sa.minimize, sa.Stepper, sa.td.LoggedTransitions])
def test_signatures_are_short_enough_to_read(public):
    assert len(str(inspect.signature(public))) < 800
