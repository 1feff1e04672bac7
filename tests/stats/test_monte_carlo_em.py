"""Monte Carlo E-steps, on z ~ N(θ, 1) and y ~ N(z, 1). The posterior is N((θ + y)/2, ½)."""

import numpy as np
import pytest

import stochapprox as sa
from stochapprox.em import ImportanceEM, MarkovChainEM, MonteCarloEM

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
Y = 1.0


def exact(draws):
    return MonteCarloEM(lambda t, n, rng: rng.normal((t + Y) / 2, 0.5**0.5, n), float, draws)


def chain(draws):
    def transition(z, t, rng):
        return (centre := (t + Y) / 2) + 0.6 * (z - centre) + rng.normal(0, 0.8 * 0.5**0.5)

    return MarkovChainEM(transition, float, float, start=10.0, draws=draws)


def importance(draws):
    def propose(t, n, rng):
        z = rng.normal(t, 1, n)
        return z, -((Y - z) ** 2) / 2

    return ImportanceEM(propose, float, draws)


def error_of_one_e_step(oracle, replicates):
    x = sa.solve(oracle, -1.0, steps=1, step_size=1, replicates=replicates, seed=0).x
    return x.mean() - (Y - 1) / 2, x.var()


@pytest.mark.parametrize("draws", [1, 3, 256])
def test_exact_draws_have_no_bias_and_a_variance_of_one_over_the_draws(draws):
    bias, variance = error_of_one_e_step(exact(draws), 4000)
    assert abs(bias) < 4 * (variance / 4000) ** 0.5
    assert variance == pytest.approx(0.5 / draws, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("draws", [32, 128])
def test_a_chains_bias_and_variance_are_those_of_an_autoregression(draws):
    bias, variance = error_of_one_e_step(chain(draws), 3000)
    assert bias == pytest.approx(10 * 0.6 / 0.4 / draws, rel=0.1)
    assert variance == pytest.approx(0.5 * 1.6 / 0.4 / draws, rel=0.15)


@pytest.mark.slow
def test_importance_samplings_bias_and_variance_fall_as_one_over_the_draws():
    z = np.linspace(-9, 9, 4001)
    prior, weight = np.exp(-((z + 1) ** 2) / 2), np.exp(-((Y - z) ** 2) / 2)
    prior /= prior.sum()
    squares = prior * (weight / (prior @ weight)) ** 2  # the delta method's first terms
    for draws in (20, 80):
        bias, variance = error_of_one_e_step(importance(draws), 30_000)
        assert bias == pytest.approx(-squares @ z / draws, rel=0.25)
        assert variance == pytest.approx(squares @ z**2 / draws, rel=0.15)
    run = sa.solve(importance(5000), -1.0, steps=5, step_size=1e-9, seed=0)
    assert run.diagnostics["effective_sample_size"] == pytest.approx(5000 / squares.sum(), rel=0.03)


@pytest.mark.parametrize("oracle", [exact(5), chain(5), importance(200)])
def test_each_finds_the_maximum_likelihood_and_resumes_exactly(oracle):
    run = sa.solve(oracle, -3, steps=3000, seed=0)
    assert run.average == pytest.approx(Y, abs=0.1)
    assert run.evaluations == 3000 * oracle.draws
    assert sa.solve(oracle, -3, steps=1000, seed=0).resume(2000).x == run.x


def test_independent_units_are_weighted_alone():
    y = np.linspace(-1, 5, 200)

    def propose(t, n, rng):
        z = rng.normal(t, 2, (n, len(y)))
        return z, -((y - z) ** 2) / 2 - (z - t) ** 2 * (1 / 2 - 1 / 8)

    run = sa.solve(ImportanceEM(propose, float, 100), 0, steps=200, seed=0)
    assert run.x == pytest.approx(2, abs=0.02)
    assert run.diagnostics["effective_sample_size"] > 30


@pytest.mark.parametrize(
    ("oracle", "cause"),
    [
        (MonteCarloEM(lambda t, n, rng: 0.0, float, 3), "one row for each draw"),
        (ImportanceEM(lambda t, n, rng: (np.ones(n), np.full(n, -np.inf)), float), "weights of 0"),
    ],
)
def test_a_faulty_e_step_is_named(oracle, cause):
    with pytest.raises(ValueError, match=f"step 1.*{cause}"):
        sa.solve(oracle, 0, steps=5)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (MonteCarloEM, (1, float), r"sample .* \(parameters, draws, rng\)"),
        (MonteCarloEM, (float, 1), "m_step .* the statistics"),
        (MarkovChainEM, (1, float, float, 0), r"transition .* \(latent, parameters, rng\)"),
        (MarkovChainEM, (float, 1, float, 0), "statistics .* the latent state"),
        (ImportanceEM, (1, float), r"propose .* \(parameters, draws, rng\)"),
    ],
)
def test_what_should_be_a_function_is_named_with_its_arguments(kind, arguments, message):
    with pytest.raises(TypeError, match=message):
        kind(*arguments)
