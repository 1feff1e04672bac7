"""Each compressor is held to what it states of itself."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, note
from hypothesis import strategies as st

from stochapprox import compression as c

ALL = [
    c.Uncompressed(),
    c.TopK(1),
    c.TopK(3),
    c.RandomK(1),
    c.RandomK(3),
    c.ScaledSign(),
    c.Quantize(1),
    c.Quantize(3),
    c.StochasticRounding(0.5),
    c.NearestRounding(0.5),
]
entries = st.sampled_from([0.0, 1.0, -1.0, 0.25]) | st.floats(-100, 100).map(lambda v: round(v, 6))
vectors = st.lists(entries, min_size=1, max_size=9)
DRAWS = 4000


@given(x=vectors)
@example(x=[0.0, 0.0, 0.0])
@example(x=[1.0, -1.0, 1.0, -1.0, 1.0])
@example(x=[0.25])
def test_the_stated_error_and_bias_hold(x):
    for compressor in ALL:
        note(compressor)
        check_error_and_bias(compressor, x)


def check_error_and_bias(compressor, x):
    x, size = np.array(x), len(x)
    sent = compressor(np.tile(x, (DRAWS, 1)), rng=0)
    errors = np.square(sent - x).sum(axis=1)
    stated = compressor.absolute_error(size) + compressor.relative_error(size) * x @ x
    assert errors.mean() <= stated * (1 + 1e-12) + 5 * errors.std() / DRAWS**0.5 + 1e-20
    if compressor.unbiased:
        assert np.square(sent.mean(axis=0) - x).sum() <= 25 * stated / DRAWS + 1e-18
    if compressor.shrinks:
        assert np.square(sent).sum(axis=1).max() <= x @ x * (1 + 1e-12)


@pytest.mark.parametrize(
    ("compressor", "worst"),
    [
        (c.TopK(2), [1, -1, 1, 1, 1]),
        (c.RandomK(2), [3, -1, 0, 2, 5]),
        (c.ScaledSign(), [0, 0, 7, 0, 0]),
        (c.StochasticRounding(2), [1, -3, 5]),
        (c.NearestRounding(2), [1, -3, 5]),
    ],
    ids=repr,
)
def test_the_constants_are_reached(compressor, worst):
    x, size = np.array(worst), len(worst)
    errors = np.square(compressor(np.tile(x, (40_000, 1)), rng=0) - x).sum(axis=1)
    stated = compressor.absolute_error(size) + compressor.relative_error(size) * x @ x
    assert errors.mean() == pytest.approx(stated, rel=0.01)


@pytest.mark.parametrize("compressor", [each for each in ALL if not each.unbiased], ids=repr)
def test_those_that_state_a_bias_have_one(compressor):
    x = [0.1, 0.2, 0.3, 0.9]
    assert abs(compressor(np.tile(x, (1000, 1)), rng=0).mean(axis=0) - x).max() > 0.09


@given(x=vectors, k=st.integers(1, 10))
def test_top_k_keeps_exactly_the_largest(x, k):
    sent = c.TopK(k)(x)
    assert all(kept in (0, value) for kept, value in zip(sent, x, strict=True))
    assert sorted(abs(sent)) == [0] * (len(x) - k) + sorted(map(abs, x))[-k:]


@given(x=vectors)
def test_a_message_fits_its_stated_bits(x):
    for compressor in ALL:
        note(compressor)
        check_bits(compressor, x)


def check_bits(compressor, x):
    """Counts the fields of a plain encoding: a float is 64 bits, and one of n choices log2 n."""
    sent, size = compressor(x, rng=0), len(x)
    if isinstance(compressor, c.TopK | c.RandomK):
        needed = min(np.count_nonzero(sent) * (64 + math.log2(size)), 64 * size)
    elif isinstance(compressor, c.ScaledSign):
        assert len(set(abs(sent))) == 1
        needed = 64 + size
    elif isinstance(compressor, c.Uncompressed):
        needed = sent.nbytes * 8
    else:
        scaled = isinstance(compressor, c.Quantize)
        codes = sent / (max(map(abs, x)) / compressor.levels or 1) if scaled else sent / 0.5
        assert codes == pytest.approx(codes.round())
        needed = 64 * scaled + size * math.log2(2 * abs(codes.round()).max() + 1)
    assert needed <= compressor.bits(size, abs(sent).max())


def test_sizes_in_bits():
    sizes = [each.bits(1024, 3.5) for each in (c.TopK(5), c.ScaledSign(), c.Quantize(3), ALL[-1])]
    assert sizes == [5 * 74, 64 + 1024, 64 + 3 * 1024, 8 + 4 * 1024]


@pytest.mark.parametrize(("compressor", "dtype"), list(zip(ALL, itertools.cycle(["i4", "f4"]))))
def test_rows_are_separate_and_the_input_is_unchanged(compressor, dtype):
    x = np.array([[1, -2, 3, 0], [1000, 4000, 0, 2000]], dtype)
    before, other = x.copy(), np.array([x[0], -x[1] * 7], float)
    assert np.array_equal(compressor(x, rng=0)[0], compressor(other, rng=0)[0])
    assert np.array_equal(x, before)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: c.TopK(0), "k must"),
        (lambda: c.RandomK(0.1), "k must"),
        (lambda: c.Quantize(0), "levels"),
        (lambda: c.NearestRounding(0), "pitch"),
        (lambda: c.NearestRounding(1).bits(3), "largest="),
        (lambda: c.TopK(1)([1, np.nan]), "NaN"),
        (lambda: c.TopK(1)([]), "empty"),
        (lambda: c.compress_oracle(abs, c.TopK), "instance"),
        (lambda: c.compress_oracle(3, c.TopK(1)), "oracle must"),
        (lambda: c.compress_oracle(abs, c.TopK(1), error_feedback="yes"), "error_feedback"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
