"""EM for a model of the user's own."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import stochapprox as sa
from stochapprox._solver.finite_sums import TERMS_AT_A_TIME
from stochapprox.em import ExactEM, MiniBatchEM, SpiderEM

pytestmark = pytest.mark.filterwarnings("ignore::stochapprox.ConvergenceWarning")
COUNTS = np.random.default_rng(0).poisson(np.repeat([2, 9], [300, 700]))
START = [[0.5, 0.5], [1.0, 2.0]]


def e_step(parameters, counts):
    (weights, rates), counts = parameters, np.asarray(counts, float).reshape(-1, 1)
    responsibilities = weights * rates**counts * np.exp(-rates)
    responsibilities /= responsibilities.sum(axis=1, keepdims=True)
    return responsibilities.mean(axis=0), (responsibilities * counts).mean(axis=0)


def m_step(statistics):
    assert (statistics > 0).all()
    return statistics[0], statistics[1] / statistics[0]


def positive(statistics):
    return statistics > 0


def plain_em(steps):
    statistics = np.array(START)
    for _ in range(steps):
        statistics = np.array(e_step(m_step(statistics), COUNTS))
    return statistics


def test_worked_example():
    def expected(means, y):
        responsibilities = np.exp(-((y[:, None] - means) ** 2) / 2)
        responsibilities /= responsibilities.sum(axis=1, keepdims=True)
        return np.r_[responsibilities.mean(axis=0), y @ responsibilities / len(y)]

    oracle = ExactEM(expected, lambda s: s[2:] / s[:2], [-1, 0, 2])
    s = sa.solve(oracle, [0.5, 0.5, -0.5, 0.5], 1, step_size=0.5).x
    assert_allclose(s, [0.483131, 0.516869, -0.390804, 0.557471], atol=1e-6)
    assert_allclose(s[2:] / s[:2], [-0.808900, 1.078552], atol=1e-6)


@pytest.mark.parametrize(
    "data", [COUNTS, COUNTS.tolist(), pd.DataFrame({"n": COUNTS}, index=np.arange(1000)[::-1])]
)
def test_the_exact_oracle_is_em(data):
    run = sa.solve(ExactEM(e_step, m_step, data), START, 5)
    assert_allclose(run.x, plain_em(5))
    assert run.evaluations == 5000


def test_the_exact_oracle_weights_a_short_last_slice_by_its_rows():
    rows = np.arange(TERMS_AT_A_TIME + 10.0)
    oracle = ExactEM(lambda _, batch: batch.mean(), float, rows)
    assert sa.solve(oracle, 0, 1).x == pytest.approx(rows.mean())


def recorded(kind, steps, **settings):
    """The run's end, and the batch of each call of the E-step."""
    batches = []
    oracle = kind(
        lambda p, rows: batches.append(rows) or e_step(p, rows), m_step, COUNTS, **settings
    )
    return sa.solve(oracle, START, steps, seed=0).x, batches


def field(statistics, batch):
    return np.array(e_step(m_step(statistics), batch)) - statistics


def test_mini_batches_follow_their_formula():
    x, batches = recorded(MiniBatchEM, 5)
    assert [len(batch) for batch in batches] == [32] * 5
    s = np.array(START)
    for k, batch in enumerate(batches, 1):
        s = s + (k + 1) ** -0.6 * field(s, batch)
    assert_allclose(x, s, rtol=1e-12)


def test_spider_follows_its_formula():
    x, batches = recorded(SpiderEM, 5, batch_size=40, refresh_every=3, valid=positive)
    assert [len(batch) for batch in batches] == [1000, 40, 40, 40, 40, 1000, 40, 40]
    s = previous = np.array(START)
    for batch in (None, batches[1], batches[3], None, batches[6]):
        if batch is None:
            estimate = field(s, COUNTS)
        else:
            estimate = estimate + field(s, batch) - field(previous, batch)
        previous, s = s, s + 0.3 * estimate
    assert_allclose(x, s, rtol=1e-12)


def test_spider_drops_an_invalid_step_and_halves_the_one_after_its_full_pass():
    """h(s) = 8 − s. From 4, the step to 6 is dropped, and then halved to 5."""
    oracle = SpiderEM(lambda *_: 8.0, float, np.zeros(100), 1, 50, valid=lambda s: s < 5.5)
    runs = [sa.solve(oracle, 0, steps, step_size=0.5, seed=0) for steps in (1, 2, 3)]
    assert [(run.x, run.evaluations) for run in runs] == [(4, 100), (4, 102), (5, 202)]


def test_each_oracle_reaches_ems_answer():
    assert sa.solve(ExactEM(e_step, m_step, COUNTS), START, 200).converged
    batches = sa.solve(MiniBatchEM(e_step, m_step, COUNTS), START, 3000, replicates=2, seed=0)
    assert_allclose(batches.average, [plain_em(200)] * 2, rtol=0.02)
    spider = sa.solve(SpiderEM(e_step, m_step, COUNTS, valid=positive), START, 600, seed=0)
    assert_allclose(spider.x, plain_em(200), rtol=1e-8)
    assert spider.converged


@pytest.mark.parametrize("replicates", [None, 3])
def test_spider_never_hands_the_m_step_an_invalid_point(replicates):
    settings = {"x0": START, "steps": 300, "step_size": 1.5, "seed": 0, "replicates": replicates}
    with pytest.raises(AssertionError):
        sa.solve(SpiderEM(e_step, m_step, COUNTS, 1, 50, valid=lambda s: True), **settings)
    run = sa.solve(SpiderEM(e_step, m_step, COUNTS, 1, 50, valid=positive), **settings)
    assert (run.x > 0).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ExactEM(e_step, m_step, []), "at least one row"),
        (lambda: ExactEM(lambda p, rows: rows, m_step, COUNTS), "e_step, which must average"),
        (lambda: SpiderEM(e_step, m_step, COUNTS, valid=lambda s: False), "x0 is not valid"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        sa.solve(build(), START, 5)


def test_bad_settings_are_refused_when_the_oracle_is_built():
    with pytest.raises(ValueError, match="batch_size"):
        MiniBatchEM(e_step, m_step, COUNTS, batch_size=-3)
    for name in ("batch_size", "refresh_every"):
        with pytest.raises(ValueError, match=name):
            SpiderEM(e_step, m_step, COUNTS, valid=positive, **{name: 0})
    with pytest.raises(TypeError, match="valid must be a function"):
        SpiderEM(e_step, m_step, COUNTS, valid=True)
