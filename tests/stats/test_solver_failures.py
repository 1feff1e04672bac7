"""Bad input is named, and no failure is reported as success."""

import numpy as np
import pytest

import stochapprox as sa

STEP_SIZES = [None, 0.05, sa.Polynomial(1)]
each_step_size = pytest.mark.parametrize("step_size", STEP_SIZES)


def noisy(x, rng):
    return 3 - x + rng.normal(size=np.shape(x))


def failed(oracle, x0, **settings):
    with pytest.warns(sa.ConvergenceWarning):
        run = sa.solve(oracle, x0, 5000, seed=0, **settings)
    assert not np.any(run.converged)
    return run


WRONG_SIGNS = [
    lambda x, rng: -noisy(x, rng),
    lambda x, rng: (rng.normal(size=np.shape(x)) <= x) - 0.9,
    lambda x, rng: x - 3,
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", range(3))
@pytest.mark.parametrize("start", range(3))
def test_the_wrong_sign_says_to_flip_it(kind, start):
    """Each pair of an oracle, a start and a step size meets once."""
    oracle, x0 = WRONG_SIGNS[kind], [0, [0, 1], np.zeros(25)][start]
    step_size = STEP_SIZES[(kind + start) % 3]
    assert "flip" in failed(oracle, x0, step_size=step_size).message


@pytest.mark.slow
@each_step_size
@pytest.mark.parametrize(
    "field",
    [
        lambda x: 0.2 + 0 * x,
        lambda x: 1 + x**2,
        lambda x: 1.2 - np.tanh(x),
        lambda x: 1.5 + np.sin(x),
    ],
)
def test_no_root_is_never_success(field, step_size):
    def oracle(x, rng):
        return field(x) + rng.normal(size=x.shape)

    failed(oracle, 0, step_size=step_size, replicates=50)


@each_step_size
def test_pure_noise_is_rarely_success(step_size):
    with pytest.warns(sa.ConvergenceWarning):
        run = sa.solve(
            lambda x, rng: rng.normal(size=x.shape),
            0,
            5000,
            step_size=step_size,
            replicates=400,
            seed=0,
        )
    assert run.converged.mean() <= 0.005


@pytest.mark.parametrize("steps", [20, 100, 5000])
def test_steps_that_overshoot_diverge(steps):
    with pytest.warns(sa.ConvergenceWarning, match="lower step_size"):
        run = sa.solve(noisy, 0, steps, step_size=3.0, seed=0)
    assert run.diverged
    assert np.isnan([run.x, run.average, *run.confidence_interval()]).all()


def test_steps_too_small_to_arrive_are_no_success():
    assert "larger" in failed(noisy, 0, step_size=1e-6).message
    failed(noisy, 1e10, step_size=1e-20)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_an_oracle_without_noise_converges(scale):
    run = sa.solve(lambda x, rng: scale * ([2, 8] - x**3), [1, 1], 3000)
    assert run.converged
    np.testing.assert_allclose(run.x, [2 ** (1 / 3), 2])
    assert np.diff(run.confidence_interval(), axis=0).max() < 1e-9
    assert sa.solve(lambda x, rng: 2 - x, 2, 100).converged


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([np.nan, 0], "at step 5, the oracle returned NaN for x = "),
        ([1, 2, 3], r"at step 5, the oracle returned shape \(3,\), where x has shape \(2,\)"),
        (1.0, r"at step 5, the oracle returned shape \(\)"),
        (None, "at step 5, the oracle returned None, not real numbers"),
        (["1", "2"], "at step 5, .* not real numbers"),
        ([1j, 0], "at step 5, .* not real numbers"),
    ],
)
def test_a_bad_value_names_its_step_and_cause(bad, message):
    values = iter([[1, 1]] * 4 + [bad])
    with pytest.raises(ValueError, match=message):
        sa.solve(lambda x, rng: next(values), [0, 0])


def test_an_oracle_that_ignores_replicates_is_refused():
    with pytest.raises(ValueError, match="the first axis is the 7 replicates"):
        sa.solve(lambda x, rng: rng.normal(size=2), [0, 0], replicates=7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"oracle": 3}, "oracle must be a function"),
        ({"oracle": lambda x, rng: x * np.inf}, "at x0 itself"),
        ({"x0": []}, "x0 is empty"),
        ({"x0": [0, np.nan]}, r"x0 must be finite.*\[1\]"),
        ({"x0": "1"}, "x0 must be real numbers"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"step_size": -1}, "step_size must be a number in"),
        ({"step_size": [0.1] * 3}, "lists 3 sizes"),
        ({"step_size": lambda k: 3 - k}, "the step size at step 4"),
        ({"rule": "momentum"}, "rule must be a step rule"),
        ({"rule": sa.Momentum}, "rule must be a step rule"),
        ({"replicates": 0}, "replicates must be"),
        ({"bounds": (2, 1)}, "allows no point"),
        ({"bounds": ([0, 0, 0], None)}, "the lower bound has shape"),
        ({"bounds": (0, 1), "project": abs}, "not both"),
        ({"project": lambda x: x[0]}, "project returned shape"),
        ({"tolerance": 0}, "tolerance must be positive"),
        ({"burn_in": 10}, "leaves none"),
        ({"callback": 1}, "callback must be a function"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sa.solve(**{"oracle": noisy, "x0": [0, 0], "steps": 10} | settings)
