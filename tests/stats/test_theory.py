"""Bounds and plans against worked examples, and against their own definitions."""

import copy
import dataclasses
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

import stochapprox as sa
from stochapprox import compression as c
from stochapprox import theory
from stochapprox.theory import Assumptions

BIASED = Assumptions(c0=0, c1=4, tau0=0.01, tau1=0.04, var0=1, var1=0.5, smoothness=2, rho=1, c_v=1)
PLAIN = Assumptions(c0=0, c1=1, tau0=0, tau1=0, var0=1, var1=0, smoothness=1, rho=1, c_v=1)


def test_the_worked_example_with_bias():
    descent = BIASED._descent()
    assert (descent.b0, descent.r, descent.eta0, descent.eta1) == approx((0.05, 0.75, 1.21, 5.54))
    assert (BIASED.max_step_size, BIASED.bias_floor) == approx((0.135379, 0.133333), abs=1e-6)
    bound = BIASED.bound([0.05] * 100, gap=3)
    assert bound == approx(1.502114, abs=1e-6)
    assert (bound.start, bound.noise, bound.bias) == approx(np.array([6, 0.605, 0.5]) / 4.73)
    best = BIASED.best_step_size(100, gap=3)
    assert (best, BIASED.bound(best, 3, steps=100)) == approx((0.056367, 1.485928), abs=1e-6)
    assert BIASED.plan(0.1 / 0.75 + 0.01, gap=3).steps == approx(10.161365**2 * 1e4, abs=1)
    assert BIASED.plan(0.1 / 0.75 + 1, gap=3).steps == math.ceil(236.373333)


def test_the_worked_example_without_bias():
    assert PLAIN.max_step_size == 2
    assert dataclasses.astuple(PLAIN.plan(0.125, 2))[:4] == (1024, 0.0625, 0.125, "high precision")
    assert dataclasses.astuple(PLAIN.plan(4, 2))[:4] == (2, 1, 4, "low precision")
    bound = copy.deepcopy(PLAIN.bound([1, 0.5, 0.25], gap=2))
    assert (bound, *bound.weights) == approx((2.428571, 0.457143, 0.342857, 0.2), abs=1e-6)
    assert PLAIN.bound(lambda k: 2.0 ** (1 - k), 2, steps=3) == bound


sizes = st.floats(0.1, 5)
assumptions = st.builds(
    Assumptions,
    **dict.fromkeys(["c1", "smoothness", "rho", "c_v", "balance"], sizes),
    **dict.fromkeys(["c0", "var0", "var1"], st.just(0) | sizes),
    **dict.fromkeys(["tau0", "tau1"], st.just(0) | st.floats(1e-6, 1e-3)),
)


def descends(a):
    return a.rho > a.c_v**0.5 * (a.tau0**0.5 / (2 * a.balance) + a.tau1**0.5)


@given(a=assumptions, excess=st.floats(0.5, 50), gap=sizes)
def test_a_plan_meets_its_precision(a, excess, gap):
    assume(descends(a))
    plan = a.plan(a.bias_floor + excess, gap)
    assume(plan.steps < 1e6)
    assert a.bound(plan.step_size, gap, plan.steps) <= plan.precision * (1 + 1e-12)
    eta0, eta1 = a._eta()
    assert (plan.regime == "high precision") == (excess <= 2 * eta0 / eta1)


@given(a=assumptions, steps=st.integers(1, 1000), gap=sizes)
def test_the_best_step_and_the_best_balance_are_minima(a, steps, gap):
    assume(descends(a))
    best, balanced = a.best_step_size(steps, gap), a.balanced()
    for factor in (0.99, 1.01):
        assert a.bound(best, gap, steps) < a.bound(best * factor, gap, steps)
        other = dataclasses.replace(balanced, balance=balanced.balance * factor)
        assert balanced.bias_floor <= other.bias_floor


def test_the_floor_that_an_error_names_is_reachable():
    with pytest.raises(ValueError, match=r"above 0\.133333 are reachable.*above 0\.03125"):
        BIASED.plan(0.1, gap=1)
    assert BIASED.balanced().plan(0.0313, gap=1).regime == "high precision"


def test_constants_after_compression_are_the_stated_ones():
    a, grid = dataclasses.replace(PLAIN, var1=0.5), c.StochasticRounding(0.2)  # η = (1, 1.5)

    def constants(a):
        return a.tau0, a.tau1, a.var0, a.var1

    assert constants(a.mini_batch(4)) == (0, 0, 0.25, 0.125)
    assert constants(a.compress_oracle(c.RandomK(1), 4)) == (0, 0, 4, 5)
    assert constants(a.compress_oracle(grid, 4)) == approx((0, 0, 1.04, 0.5))
    assert constants(a.compress_oracle(c.TopK(4), 4)) == constants(a)
    top = a.compress_oracle(c.TopK(3), 4)
    assert (top.tau0, top.tau1, *top._eta()) == (0.25, 0.375, 1, 1.5)
    assert constants(BIASED.compress_oracle(c.TopK(3), 4))[:2] == approx((0.625, 2.85))
    slopes = {"lipschitz": 3, "error_lipschitz": 2}
    assert constants(a.compress_input(grid, 4, **slopes)) == approx((0.36, 0, 1.52, 1))
    assert a.compress_input(grid, 4, **slopes, affine=True).tau0 == 0
    assert a.compress_input(c.NearestRounding(0.2), 4, **slopes, affine=True).tau0 == approx(0.36)
    assert constants(a.compress_iterate(grid, 4, step_size=0.1)) == approx((0, 0, 5, 3.5))


def test_the_constants_of_the_worked_markov_chain():
    a = theory.td(sa.td.MarkovChain([[0.5, 0.5], [0.25, 0.75]], [1, 0], [1, 0.5], discount=0.9))
    w = 80 / 21
    updates = np.array([1 - 0.1 * w, 1 - 0.55 * w, 0.2 * w, -0.025 * w])
    assert a.var0 == approx(2 * np.array([1, 1, 1, 3]) / 6 @ updates**2)
    assert (a.rho, a.c1, a.var1, a.c_v, a.kappa) == approx((0.1, 3.61, 7.22, 2, 1))


ROUNDED = PLAIN.compress_iterate(c.StochasticRounding(0.01), 1, step_size=0.1)
SLOPES = {"lipschitz": 1, "error_lipschitz": 1}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dataclasses.replace(PLAIN, var0=-1), "var0 must"),
        (lambda: dataclasses.replace(BIASED, c_v=None), "needs c_v"),
        (lambda: dataclasses.replace(PLAIN, tau1=1).max_step_size, r"below rho²/c_v = 1"),
        (lambda: dataclasses.replace(PLAIN, tau0=9).plan(99, 1), "balanced.*above 18 "),
        (lambda: PLAIN.bound([1, 2], 1), "step 2 has size 2"),
        (lambda: PLAIN.bound(0.1, 1), "needs steps="),
        (lambda: PLAIN.bound([], 1), "not all zero"),
        (lambda: PLAIN.bound(0.1, 1, steps=1e12), "past the limit"),
        (lambda: PLAIN.fast_bound(10, 1), "needs kappa"),
        (lambda: PLAIN.compress_oracle(c.TopK(1), 4, error_feedback=True), "does not cover"),
        (lambda: PLAIN.compress_input(c.TopK(1), 4, **SLOPES), "grows with"),
        (lambda: BIASED.compress_input(c.NearestRounding(1), 4, **SLOPES), "unbiased"),
        (lambda: PLAIN.compress_iterate(c.NearestRounding(1), 4, step_size=1), "freezes"),
        (lambda: PLAIN.compress_iterate(c.RandomK(1), 4, step_size=1), "Only Stochastic"),
        (lambda: ROUNDED.bound([0.05], 1), "min_step_size"),
        (lambda: ROUNDED.plan(0.1, 1), r"above 0\.22 are reachable"),
        (lambda: ROUNDED.mini_batch(2), "first"),
        (lambda: BIASED.plan_spider(1, 1, terms=4, lipschitz=1), "no bias"),
        (lambda: theory.linear([[-1]], 1), "check its sign"),
        (lambda: theory.td(sa.td.MarkovChain([[1]], [1], [2], 0.5)), "divide them by 2"),
        (lambda: theory.td(sa.td.LoggedTransitions([1], [1], [1], 0.5)), "does not cover a log"),
        (lambda: sa.solve(max, 0, PLAIN.plan(1, 1), rule=sa.Momentum()), "plain rule"),
        (lambda: theory.estimate(lambda x, rng: x, 0, 1), "towards the root"),
        (lambda: theory.estimate(lambda x, rng: 1 - x, 0, 1), "not a root"),
        (lambda: theory.estimate(lambda x, rng: np.nan, 0, 1), "NaN"),
    ],
)
def test_what_is_not_covered_is_refused_with_the_reason(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


def test_sampled_constants_are_cautious_close_and_labelled():
    matrix = np.array([[1, 2], [-2, 3]])
    known = theory.linear(matrix, variance=0.5, relative_variance=0.1)

    def oracle(x, rng):
        return matrix @ (1 - x) + rng.normal(0, 0.5, 2) + 0.1**0.5 * rng.normal() * (x - 1)

    found = theory.estimate(oracle, [1, 1], radius=5, seed=0)
    assert 0.9 < found.rho / known.rho < 1.05
    assert 0.95 < found.c1 / known.c1 < 1.1
    assert 1 < (found.var0 + 25 * found.var1) / 3 < 1.4
    assert "estimate" in repr(found.bound([0.01], 1))
    assert found.mini_batch(2).plan(1, 1).estimated
    assert not known.plan(1, 1).estimated
    biased = theory.estimate(lambda x, rng: 0.3 - x, 0, 5, field=lambda x: -x, draws=10)
    assert (biased.tau0, biased.bias_floor) == approx((0.09, 0.18))
