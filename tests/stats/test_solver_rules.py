"""Step rules against their formulas; finite sums; fitted rates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import Reference

import stochapprox as sa
from benchmarks import convergence_rates
from stochapprox._modes import MODES

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
each_mode = pytest.mark.parametrize("mode", MODES)


def path(values, x0, rule, step_size, **settings):
    feed = iter(values)
    return sa.solve(
        lambda x, rng: next(feed),
        x0,
        len(values),
        step_size=step_size,
        rule=rule,
        trace=True,
        **settings,
    ).trace.x[1:]


@each_mode
@pytest.mark.parametrize("block", ["coordinate", "row", "tensor", 5])
def test_bcos_agrees_with_the_reference(mode, block):
    check_against_the_reference(mode, block, (3, 4))


@each_mode
def test_bcos_agrees_with_the_reference_on_a_vector(mode):
    check_against_the_reference(mode, "coordinate", (5,))


def check_against_the_reference(mode, block, shape):
    x0, *gradients = np.random.default_rng(0).normal(size=(7, *shape))
    settings = {"mode": mode, "block": block, "weight_decay": 0.1, "beta": 0.8, "eps": 0.01}
    reference = Reference(x0, 0.1, **settings)
    for x, gradient in zip(
        path(-np.array(gradients), x0, sa.BCOSRule(**settings), 0.1), gradients, strict=True
    ):
        assert_allclose(x, reference.step(gradient), rtol=1e-12)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("g", [0.933088, 0.896459]),
        ("m", [0.794895, 0.705353]),
        ("c", [0.795779, 0.694453]),
        ("c-full", [0.794595, 0.692676]),
        ("ratio", [0.927046, 0.894229]),
    ],
)
def test_bcos_worked_example(mode, expected):
    rule = sa.BCOSRule(mode, eps=0, weight_decay=0.1)
    assert_allclose(path([-2, 1, -0.5], 1, rule, 0.1), [0.89, *expected], atol=1e-6)


@pytest.mark.parametrize("mode", [name for name in MODES if "block" not in MODES[name].refuses])
def test_any_partition_is_its_blocks_run_apart_for_each_replicate(mode):
    labels, values = np.array(list("abaca")), np.random.default_rng(0).normal(size=(6, 2, 5))
    together = path(values, np.ones(5), sa.BCOSRule(mode, block=labels), 0.1, replicates=2)
    for label in "abc":
        for replicate in range(2):
            own = values[:, replicate, labels == label]
            apart = path(own, np.ones(own.shape[1]), sa.BCOSRule(mode, block="tensor"), 0.1)
            assert_allclose(together[:, replicate, labels == label], apart)


def test_conceptual_bcos_settles_at_its_known_target():
    centre, noise = np.array([4.2, -5.6]), np.array([4, 3])
    rule = sa.ConceptualBCOSRule(lambda x: (centre - x) ** 2 + noise**2, weight_decay=0.5)
    run = sa.solve(
        lambda x, rng: centre - x + noise * rng.normal(size=x.shape),
        [0, 0],
        3000,
        step_size=sa.Polynomial(1),
        rule=rule,
        replicates=200,
        seed=0,
    )
    assert_allclose(run.average.mean(axis=0), [1.2, -1.6], atol=0.01)


def test_conceptual_bcos_with_a_mean_takes_the_simplified_step():
    rule = sa.ConceptualBCOSRule(lambda x: [8, 2], mean=lambda x: [1, 7], block="tensor")
    assert_allclose(path([[3, 4]], [0, 0], rule, 0.5), [[1.5, 2]])  # rms 5, mean square 5


def test_momentum_follows_its_formula():
    assert_allclose(path([4, 0, 8], 0, sa.Momentum(0.75), 0.5), [2, 3.5, 5.625])


def test_polyak_halves_the_distance_on_a_round_quadratic():
    rule = sa.Polyak(lambda x: 5 + 7 * np.square(x).sum(axis=-1), minimum=5)
    run = sa.solve(lambda x, rng: -14 * x, [8, -16], 3, rule=rule, replicates=2)
    assert_allclose(run.x, [[1, -2]] * 2)


class AdaGrad(sa.Rule):
    """Careless on purpose: it keeps the value that it is given, and overwrites x."""

    def direction(self, x, value, state):
        seen = [*(state or []), value]
        x[:] = np.nan
        return value / np.linalg.norm(seen, axis=0), seen


def test_a_users_rule_follows_its_formula_and_cannot_harm_the_run():
    buffer, values = np.empty(1), iter([3, -4, 12])

    def reusing_its_output(x, rng):
        buffer[0] = next(values)
        return buffer

    run = sa.solve(reusing_its_output, [0], 3, step_size=1, rule=AdaGrad(), trace=True)
    assert_allclose(run.trace.x[1:, 0], np.cumsum([3 / 3, -4 / 5, 12 / 13]))


@pytest.mark.parametrize("step_size", [0.5, None])
def test_a_users_rule_resumes_twice_as_if_unbroken(step_size):
    def solve(steps):
        settings = {"step_size": step_size, "rule": AdaGrad(), "replicates": 2, "seed": 0}
        return sa.solve(lambda x, rng: 1 - x + rng.normal(size=x.shape), [0, 0], steps, **settings)

    first, unbroken = solve(20), solve(50)
    assert first.resume(30).x.tolist() == first.resume(30).x.tolist() == unbroken.x.tolist()


def test_a_users_heavy_ball_is_judged_as_the_librarys_is():
    class HeavyBall(sa.Rule):
        correlation_time = (1 + 0.99) / (1 - 0.99)

        def start(self, x0, shape, replicates):
            assert (x0.shape, shape, replicates) == ((50, 2), (2, 1), 50)

        def direction(self, x, value, state):
            momentum = 0.99 * (value if state is None else state) + (1 - 0.99) * value
            return momentum, momentum

    def converged(rule):
        settings = {"step_size": 0.01, "rule": rule, "replicates": 50, "seed": 0}
        return sa.solve(lambda x, rng: rng.normal(-x), [[1], [1]], 4000, **settings).converged

    expected = converged(sa.Momentum(0.99))
    assert expected.any()
    assert converged(HeavyBall()).tolist() == expected.tolist()


def test_a_users_rule_that_misses_the_root_is_not_called_converged():
    class Sign(sa.Rule):
        weight_decay = 1.0  # the user's own names mean nothing to the solver

        def direction(self, x, value, state):
            return np.sign(value), state

    run = sa.solve(lambda x, rng: rng.exponential() - x, 0, 5000, rule=Sign(), seed=0)
    assert run.average == pytest.approx(np.log(2), abs=0.05)  # the median, where the mean is 1
    assert "mean is not zero" in run.message


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros((1, 2)), r"at step 1, the rule returned .* not a tuple \(direction, state\)"),
        ((np.zeros(2), None), r"at step 1, .* shape \(2,\), for x of shape \(1, 2\)"),
        ((np.full((1, 2), np.nan), None), r"the rule returned NaN for the value \[-1. -1.\]"),
        ((None, None), "the rule's direction must be real numbers"),
    ],
)
def test_a_users_rule_that_returns_the_wrong_thing_is_named(result, message):
    class Broken(sa.Rule):
        def direction(self, x, value, state):
            return result

    with pytest.raises((TypeError, ValueError), match=message):
        sa.solve(lambda x, rng: -x, [1, 1], 5, rule=Broken())


def test_spider_worked_example():
    def field(w, indices):
        return np.mean([[1 - w, -1 - 3 * w][index] for index in indices])

    oracle = sa.Spider(field, 2, batch_size=1, refresh_every=3)
    paths = {
        tuple(sa.solve(oracle, 1, 3, step_size=0.1, seed=seed, trace=True).trace.x.round(9))
        for seed in range(30)
    }
    assert len(paths) == 4  # one for each pair of batches
    assert (1, 0.8, 0.62, 0.494) in paths


def test_spiders_vanishing_noise_leaves_a_narrow_interval():
    data = np.random.default_rng(0).lognormal(size=2000)
    oracle = sa.Spider(lambda x, rows: np.tanh(data[rows] - x[:, None]).mean(axis=-1), len(data))
    run = sa.solve(oracle, 0, 300, replicates=50, seed=0)
    assert run.converged.any()
    assert np.diff(run.confidence_interval(), axis=0)[0, run.converged].max() < 0.1


@pytest.mark.parametrize("replicates", [None, 3000])
def test_finite_sums_count_what_they_evaluate(replicates):
    data, seen = np.arange(50.0), []

    def field(x, indices):
        seen.append(indices.shape[-1])
        return data[indices].mean(axis=-1) - x

    spider = sa.solve(sa.Spider(field, 50, 4, 6), 0, 12, step_size=1, replicates=replicates)
    assert spider.evaluations == sum(seen) == 2 * (50 + 2 * 4 * 5)
    assert_allclose(spider.x, 24.5)
    assert sa.solve(sa.MiniBatch(field, 50, 4), 0, 12, replicates=replicates).evaluations == 48


@pytest.mark.slow
@pytest.mark.parametrize("name", convergence_rates.RATES)
def test_fitted_rates_are_those_of_theory(name):
    fit, expected = convergence_rates.RATES[name]
    assert fit() == pytest.approx(expected, abs=0.1)
