"""Both kinds of model, against closed forms and a literal event loop on SciPy."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.linalg import block_diag, expm
from scipy.special import lambertw

from stochapprox import _extras, pk
from stochapprox._tables.table import Table
from stochapprox.pk import _cyrk

ORAL = pk.Compartments(1, absorption="first-order")
ORAL_VALUES = {"CL": 2.0, "V": 20.0, "ka": 1.0}
TIMES = np.array([0, 0.25, 1, 2, 5, 11, 30, 70.0])
DISPOSITION = {"CL": 9.0, "V": 20.0, "Q": 7.0, "V2": 9.0, "Q3": 12.0, "V3": 25.0}


def one_dose(times=TIMES, **dose):
    rows = [{"TIME": 0.0, "AMT": 100.0, **dose}, *({"TIME": time} for time in times)]
    return pd.DataFrame(rows)


def rate_matrix(p, has_depot):
    """For the depot, and the central and two peripheral compartments."""
    ka = p["ka"] if has_depot else 0
    k10, k12, k13 = p["CL"] / p["V"], p.get("Q", 0) / p["V"], p.get("Q3", 0) / p["V"]
    k21, k31 = p.get("Q", 0) / p.get("V2", 1), p.get("Q3", 0) / p.get("V3", 1)
    full = [[-ka, 0, 0, 0], [ka, -k10 - k12 - k13, k21, k31], [0, k12, -k21, 0], [0, k13, 0, -k31]]
    return np.array(full) if has_depot else np.array(full)[1:, 1:]


def linear_flow(has_depot):
    def flow(p, amounts, rates, start, end):
        matrix = np.pad(rate_matrix(p, has_depot), (0, 1))
        matrix[:-1, -1] = rates
        # SciPy's shortcut for triangular matrices loses digits when two rates nearly coincide.
        not_triangular = block_diag(matrix * (end - start), [[0, 1], [1, 0]])
        return (expm(not_triangular)[:-2, :-2] @ np.r_[amounts, 1])[:-1]

    return flow


def doses_of(row, p, repeats):
    """(start, end, compartment, amount) of each. A bolus ends as it starts."""
    suffix = "" if row.CMT == 1 else "2"
    amount = row.AMT * p.get(f"F{suffix}", 1)
    if row.RATE == -2:
        duration = p[f"duration{suffix}"]
    else:
        duration = amount / (p[f"rate{suffix}"] if row.RATE == -1 else row.RATE or np.inf)
    starts = [row.TIME + p.get(f"lag{suffix}", 0) + repeat * row.II for repeat in repeats]
    return [(start, start + duration, int(row.CMT) - 1, amount) for start in starts]


def follow(flow, p, amounts, doses, start, end):
    """The amounts at `end`, and the doses that are not over by then."""
    edges = sorted({start, end} | {t for dose in doses for t in dose[:2] if start < t < end})
    for left, right in zip([start, *edges[:-1]], edges, strict=True):
        rates = np.zeros(len(amounts))
        for begins, ends, compartment, amount in doses:
            if begins <= left < ends:
                rates[compartment] += amount / (ends - begins)
        amounts = flow(p, amounts, rates, left, right) if right > left else amounts.copy()
        for begins, ends, compartment, amount in doses:
            if begins == ends == right:
                amounts[compartment] += amount
        doses = [dose for dose in doses if dose[1] > right]
    return amounts, doses


def literal(flow, initial, parameters, events, history=40):
    """The amounts at each record. A steady state is `history` earlier doses."""
    names = ["TIME", "AMT", "EVID", "CMT", "RATE", "II", "ADDL", "SS"]
    events = events.reindex(columns=names).fillna({"CMT": 1}).fillna(0)
    amounts, doses, now, path = initial, [], events.TIME.iloc[0], []
    for index, row in enumerate(events.itertuples()):
        p = {name: np.broadcast_to(value, len(events))[index] for name, value in parameters.items()}
        if row.EVID >= 3 or row.SS == 1:
            amounts, doses, now = initial, [], row.TIME
        amounts, doses = follow(flow, p, amounts, doses, now, row.TIME)
        now = row.TIME
        if row.SS:
            earlier = doses_of(row, p, range(-history, 0))
            steady, unfinished = follow(flow, p, initial, earlier, earlier[0][0], now)
            amounts, doses = amounts + steady - initial, doses + unfinished
        if row.AMT:
            doses = doses + doses_of(row, p, range(int(row.ADDL) + 1))
        amounts, doses = follow(flow, p, amounts, doses, now, now)
        path.append(amounts)
    return np.array(path)


@st.composite
def studies(draw, compartments):
    """One subject's events and dose parameters. Times are on a grid, so that many tie."""
    rows, time = [], 0.0
    for _ in range(draw(st.integers(1, 4))):
        event = draw(st.sampled_from([1, 1, 1, 3, 4]))
        time = 0.0 if event >= 3 and draw(st.booleans()) else time
        dose = {
            "AMT": draw(st.sampled_from([100, 48])),
            "CMT": draw(st.integers(1, compartments)),
            "RATE": draw(st.sampled_from([0, 0, 4, 25, -1, -2])),
            "II": draw(st.sampled_from([6, 12])),
            "ADDL": draw(st.sampled_from([0, 1, 3])),
            "SS": draw(st.sampled_from([0, 0, 1, 2])),
        }
        rows.append({"TIME": time, "EVID": event, **(dose if event != 3 else {"AMT": 0})})
        for step in draw(st.lists(st.sampled_from([0, 0.5, 2, 6, 7]), min_size=1, max_size=4)):
            time += step
            rows.append({"TIME": time, "EVID": 0})
    choices = {"lag": [0, 0.5, 6, 15], "F": [1, 0.5], "rate": [8, 50], "duration": [2, 6, 20]}
    suffixes = ["", "2"][:compartments]
    values = {
        name + suffix: draw(st.sampled_from(options))
        for name, options in choices.items()
        for suffix in suffixes
    }
    return pd.DataFrame(rows).reindex(columns=["TIME", "EVID", *dose]), values


def varied(draw, values, rows):
    """Some parameters change from record to record."""
    factors = st.lists(st.sampled_from([1.0, 1.0, 2.0]), min_size=rows, max_size=rows)
    changing = draw(st.sets(st.sampled_from(sorted(values)), max_size=3))
    return values | {name: values[name] * np.array(draw(factors)) for name in sorted(changing)}


@pytest.mark.parametrize("has_depot", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3])
@settings(max_examples=12)
@given(data=st.data())
def test_compartments_follow_a_literal_event_loop(count, has_depot, data):
    events, values = data.draw(studies(1 + has_depot))
    values |= dict(list(DISPOSITION.items())[: 2 * count]) | ({"ka": 0.8} if has_depot else {})
    values = varied(data.draw, values, len(events))
    model = pk.Compartments(count, "first-order" if has_depot else None)
    amounts = literal(linear_flow(has_depot), np.zeros(3 + has_depot), values, events, history=90)
    expected = amounts[:, int(has_depot)] / values["V"]
    assert_allclose(pk.simulate(model, values, events), expected, rtol=1e-10, atol=1e-12)


def test_an_oral_dose_follows_batemans_function():
    after = np.maximum(TIMES - 0.5, 0)
    expected = 0.7 * 100 / 20 / 0.9 * (np.exp(-0.1 * after) - np.exp(-after))
    result = pk.simulate(ORAL, ORAL_VALUES | {"lag": 0.5, "F": 0.7}, one_dose())
    assert_allclose(result[1:], expected, rtol=1e-13)


def test_zero_order_absorption_is_an_infusion_and_leaves_stated_rates_alone():
    model, values = pk.Compartments(1, "zero-order"), {"CL": 2, "V": 20, "duration": 4}
    for events, duration in [(one_dose(), 4), (one_dose(RATE=10), 10)]:
        within = np.minimum(TIMES, duration)
        expected = 100 / duration / 2 * -np.expm1(-0.1 * within) * np.exp(-0.1 * (TIMES - within))
        assert_allclose(pk.simulate(model, values, events)[1:], expected, rtol=1e-13)


@pytest.mark.parametrize("gap", [0, 1e-15, 1e-11, 1e-7, 1e-3])
@pytest.mark.parametrize("dose", [{}, {"RATE": 30}, {"SS": 1, "II": 60}])
def test_rates_may_coincide(gap, dose):
    # Both peripheral compartments, and so one eigenvalue, have the rate of absorption.
    three = {"CL": 10, "V": 20, "Q": 5, "V2": 10, "Q3": 15 * (1 + gap), "V3": 30, "ka": 0.5}
    uncoupled = {"CL": 10, "V": 20, "Q": 5e-13, "V2": 1e-12, "ka": 0.5 - gap}
    for count, values in [(1, {"CL": 10, "V": 20, "ka": 0.5 + gap}), (2, uncoupled), (3, three)]:
        events = one_dose(**dose)
        expected = literal(linear_flow(True), np.zeros(4), values, events, history=8)[:, 1] / 20
        result = pk.simulate(pk.Compartments(count, "first-order"), values, events)
        assert_allclose(result, expected, rtol=1e-10, atol=1e-22)


@pytest.mark.parametrize("flow", [0, 1e-6, 7, 1e9])
@pytest.mark.parametrize("compartment", [1, 2])
def test_a_constant_infusion_settles_at_rate_over_clearance(flow, compartment):
    values = DISPOSITION | {"Q": flow, "ka": 1}
    events = one_dose(AMT=0, RATE=18, SS=1, CMT=compartment)
    result = pk.simulate(pk.Compartments(3, "first-order"), values, events)
    assert result[0] == pytest.approx(2, rel=1e-12 if flow < 1e9 else 1e-6)
    assert result[-1] < 0.1


def test_an_infusion_leaves_nothing_behind_and_loses_nothing():
    events = pd.DataFrame({"TIME": [0, 1, 2000], "AMT": [1, 1, 0], "RATE": [0.1, 0.7, 0]})
    assert 0 < pk.simulate(pk.Compartments(1), {"CL": 2, "V": 20}, events)[-1] < 1e-80
    late = {"TIME": [1e4, 1e4 + 1], "AMT": [100, 0], "RATE": [-2, 0]}
    for duration in (0, 1e-300, 1e-13, 1e-6):
        result = pk.simulate(pk.Compartments(1), {"CL": 0, "V": 20, "duration": duration}, late)
        assert result[1] == pytest.approx(5, rel=1e-5)


def test_an_additional_dose_ties_with_a_record_despite_rounding():
    events = {"TIME": [0, 0.3], "AMT": [1, 0], "II": [0.1, 0], "ADDL": [10**9, 0]}
    assert pk.simulate(pk.Compartments(1), {"CL": 0, "V": 1}, events)[1] == 4


def turnover(depot, central, response, ka, V, VM, KM, kin, kout):
    concentration = central / V
    return (
        -ka * depot,
        ka * depot - (VM / (KM + concentration) + 8) * concentration,
        kin / (1 + concentration**1.5) - kout * response,
    )


TURNOVER_VALUES = {"ka": 0.8, "V": 20.0, "VM": 9.0, "KM": 2.0, "kin": 30.0, "kout": 0.6}


@pytest.fixture(scope="module")
def turnover_model():
    states = ["depot", "central", "response"]
    return pk.ODE(
        turnover, states, lambda response: response, {"response": lambda kin, kout: kin / kout}
    )


@pytest.fixture(scope="module")
def oral_equations():
    return pk.ODE(
        lambda depot, central, ka, CL, V: (-ka * depot, ka * depot - CL / V * central),
        ["depot", "central"],
        lambda central, V: central / V,
    )


@pytest.fixture(params=["closed form", pytest.param("equations", marks=pytest.mark.slow)])
def oral_model(request):
    return ORAL if request.param == "closed form" else request.getfixturevalue("oral_equations")


@pytest.mark.slow
@settings(max_examples=25)
@given(data=st.data())
def test_linear_equations_agree_with_the_closed_form(oral_equations, data):
    events, values = data.draw(studies(2))
    values = varied(data.draw, values | ORAL_VALUES, len(events))
    expected = pk.simulate(ORAL, values, events)
    assert_allclose(pk.simulate(oral_equations, values, events), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dose", [{"II": 12, "ADDL": 2}, {"II": 12, "SS": 1, "RATE": 5, "CMT": 2, "ADDL": 1}]
)
def test_a_turnover_response_follows_scipy(turnover_model, dose):
    def flow(p, amounts, rates, start, end):
        own = {name: p[name] for name in TURNOVER_VALUES}
        slopes = lambda _, y: turnover(*np.maximum(y, 0), **own) + rates  # noqa: E731
        return solve_ivp(slopes, (start, end), amounts, "DOP853", rtol=1e-11, atol=1e-13).y[:, -1]

    after_reset = pd.DataFrame({"TIME": [0, 3, 400], "EVID": [4, 0, 0], "AMT": [50, 0, 0]})
    events = pd.concat([one_dose(**dose), after_reset])
    values = TURNOVER_VALUES | {"lag": 0.75, "F2": 0.9, "VM": np.linspace(9, 4, len(events))}
    expected = literal(flow, np.array([0, 0, 50.0]), values, events, history=8)[:, 2]
    assert_allclose(pk.simulate(turnover_model, values, events), expected, rtol=2e-7)


@pytest.mark.slow
def test_saturable_elimination_follows_lamberts_function_smoothly():
    model = pk.ODE(
        lambda amount, VM, KM: -VM * amount / (KM + amount), ["amount"], lambda amount: amount
    )

    def exact(VM, times=TIMES[:-1]):
        return 30 * lambertw(100 / 30 * np.exp((100 - VM * times) / 30)).real

    def solved(VM):
        return pk.simulate(model, {"VM": VM, "KM": 30}, one_dose(TIMES[:-1]))[1:]

    assert_allclose(solved(8), exact(8), rtol=1e-7)
    slope = -TIMES[:-1] * exact(8) / (30 + exact(8))
    assert_allclose((solved(8 + 1e-5) - solved(8 - 1e-5)) / 2e-5, slope, rtol=1e-5)
    with pytest.raises(ValueError, match="no steady state"):
        pk.simulate(model, {"VM": 8, "KM": 30}, one_dose(SS=1, II=12))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "dose"),
    [
        ({"ka": 1e7}, {"II": 12, "ADDL": 2}),  # stiff
        ({}, {"AMT": 1e-12}),
        ({}, {"AMT": 1e12}),
        ({"CL": 0.02}, {"SS": 1, "II": 12}),  # a half-life of 58 intervals
        ({}, {"AMT": 0, "SS": 1, "RATE": 3}),
    ],
)
def test_equations_cope_with_any_scale(oral_equations, change, dose):
    arguments = (ORAL_VALUES | change, one_dose(**dose))
    assert_allclose(pk.simulate(oral_equations, *arguments), pk.simulate(ORAL, *arguments), 2e-6)


@pytest.mark.slow
def test_equations_may_read_the_time_and_raise(capfd):
    def clock(t, limit):
        if t > limit:
            raise ValueError("too late")
        return 2 * t

    model = pk.ODE(clock, ["area"], lambda area, t: area + t, initial={"area": 9})
    events = {"TIME": [3, 4, 5, 7], "AMT": [0, 0, 1, 0]}
    assert_allclose(pk.simulate(model, {"limit": 8}, events), [12, 20, 31, 57], rtol=1e-12)
    with pytest.raises(ValueError, match="no prediction for the subject in row 0"):
        pk.simulate(model, {"limit": 6}, events)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_description_follows_the_equations_and_survives_pickling():
    model = pk.ODE(decay, ["a"], decay, relative_tolerance=1e-3)
    copy = pickle.loads(pickle.dumps(model))
    assert copy._description == model._description
    arguments = ({"k": 0.3}, one_dose())
    assert_array_equal(pk.simulate(copy, *arguments), pk.simulate(model, *arguments))
    assert pk.ODE(lambda a, k: -k * a**2, ["a"], decay)._description != model._description
    assert ORAL._description == "Compartments(1, absorption='first-order')"


def decay(a, k):
    return -k * a


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": "a"}, "states must be a list"),
        ({"states": ["a", "A"]}, "states must differ"),
        ({"states": ["a", "b"]}, "derivatives must return 2"),
        ({"output": "a"}, "output must be a plain Python function"),
        ({"output": lambda a, V=1: a / V}, "no default"),
        ({"output": lambda a, F: F * a}, "'F' acts on the doses"),
        ({"derivatives": lambda a: [-a]}, "derivatives must return a number"),
        ({"derivatives": lambda a: decay(a, 1)}, "derivatives could not be compiled"),
        ({"initial": {"b": 1}}, "initial names 'b'"),
        ({"initial": {"a": lambda a: a}}, "not on states"),
        ({"relative_tolerance": 0}, "relative_tolerance must be"),
    ],
)
def test_faulty_equations_are_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.ODE(**{"derivatives": decay, "states": ["a"], "output": lambda a: a} | change)


def test_a_missing_solver_names_its_extra(monkeypatch):
    _cyrk.interface.cache_clear()
    monkeypatch.setattr(_extras, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install CyRK"):
        pk.ODE(decay, ["a"], lambda a: a)


@pytest.mark.slow
def test_equations_have_one_output(oral_equations):
    events = {"TIME": [0, 1, 2], "AMT": [1, 0, 0], "CMT": ["depot", "central", "depot"]}
    with pytest.raises(ValueError, match=r"CMT is 'depot' in row 2.*one output"):
        pk.simulate(oral_equations, ORAL_VALUES, events)


def three_subjects():
    tables = [one_dose(II=12, ADDL=2), one_dose(TIMES[::-2], RATE=20), one_dose(SS=1, II=24)]
    subjects = np.repeat([0, 1, 2], list(map(len, tables)))
    return pd.concat(tables, ignore_index=True).assign(ID=subjects), subjects


def predictor(model, events, rows):
    return model._design(Table(events, "ID")).predictor(np.arange(3), np.where(rows, 0, -1))


def test_a_predictor_gives_each_draw_and_subject_its_own_values(oral_model):
    events, subjects = three_subjects()
    rng = np.random.default_rng(0)
    rows = (rng.random(len(events)) < 0.5) & (subjects != 0)
    predict = predictor(oral_model, events, rows)
    clearance, lag = rng.uniform(1, 3, (2, 4, 3))
    volume = rng.uniform(10, 30, (4, len(events)))
    for by_subject, by_row in [({"V": np.array(20.0)}, {}), ({"lag": lag}, {"V": volume})]:
        result = predict({"CL": clearance, "ka": np.ones((1, 3)), **by_subject}, by_row)
        for draw in range(4):
            own = {"lag": lag[draw, subjects], "V": volume[draw]} if by_row else {"V": 20}
            values = {"CL": clearance[draw, subjects], "ka": 1, **own}
            assert_allclose(result[draw], pk.simulate(ORAL, values, events)[rows], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [("V", 0), ("CL", np.nan), ("ka", np.inf), ("CL", -1e4), ("lag", -1), ("F", np.nan)],
)
@pytest.mark.filterwarnings("error")
def test_impossible_parameters_spoil_only_their_own_subject(oral_model, name, value):
    events, subjects = three_subjects()
    predict = predictor(oral_model, events, np.ones(len(events), bool))
    values = {key: np.full((2, 3), each) for key, each in (ORAL_VALUES | {name: 1.0}).items()}
    expected = predict(values, {})
    values[name][0, 1], expected[0, subjects == 1] = value, np.nan
    assert_array_equal(predict(values, {}), expected)


@pytest.mark.slow
@pytest.mark.parametrize("draws", [2, 101])
def test_equations_give_the_same_on_several_threads(oral_equations, draws, monkeypatch):
    events = pd.concat([one_dose().assign(ID=each) for each in range(70)])
    values = ORAL_VALUES | {"CL": np.random.default_rng(0).uniform(1, 3, (draws, 70))}
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        design = oral_equations._design(Table(events, "ID"))
        results.append(design.predictor(np.arange(70), np.zeros(len(events), int))(values, {}))
    assert_array_equal(*results)


def test_threads_can_share_a_predictor(oral_model):
    events, _ = three_subjects()
    predict = predictor(oral_model, events, np.ones(len(events), bool))
    lags = np.random.default_rng(0).uniform(0, 3, (4, 50, 3))
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda lag: predict(ORAL_VALUES | {"lag": lag}, {}), lags))
    assert_array_equal(np.vstack(parts), predict(ORAL_VALUES | {"lag": np.vstack(lags)}, {}))


def test_a_record_at_the_time_of_an_additional_or_lagged_bolus_comes_after_it():
    """The values are those of rxode2 5.0.1."""
    events = {
        "TIME": [0, 12, 14, 24],
        "AMT": [100, 0, 0, 0],
        "II": [12, 0, 0, 0],
        "ADDL": [2, 0, 0, 0],
    }
    model, values = pk.Compartments(1), {"CL": 2, "V": 20}
    assert_allclose(pk.simulate(model, values, events)[[1, 3]], [6.505976, 6.959569], rtol=1e-5)
    assert_allclose(pk.simulate(model, values | {"lag": 2}, events)[2], 6.505974, rtol=1e-5)


@pytest.mark.slow
def test_steady_states_add_up_only_in_linear_equations(turnover_model, oral_equations):
    events = {"TIME": [0, 12, 24], "AMT": [150, 150, 0], "II": [24, 24, 0], "SS": [1, 2, 0]}
    every_twelve = {"TIME": [0, 12], "AMT": [150, 0], "II": [12, 0], "SS": [1, 0]}
    expected = pk.simulate(ORAL, ORAL_VALUES, every_twelve)[-1]
    assert pk.simulate(oral_equations, ORAL_VALUES, events)[-1] == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"SS is 2 in row 1.*not linear"):
        pk.simulate(turnover_model, TURNOVER_VALUES, events)


@pytest.mark.slow
def test_a_steady_state_counts_a_baseline_once(turnover_model):
    steady = {"TIME": [0, 6], "AMT": [150, 0], "II": [24, 0], "SS": [1, 0]}
    repeated = {"TIME": [0, 2406], "AMT": [150, 0], "II": [24, 0], "ADDL": [100, 0]}
    first, second = (pk.simulate(turnover_model, TURNOVER_VALUES, x) for x in (steady, repeated))
    assert first[-1] == pytest.approx(second[-1], rel=1e-4)


@pytest.mark.slow
def test_a_pulse_in_time_is_never_stepped_over():
    def pulsed(fast, start, length, k, t):
        return 1.0 * (start <= t < start + length), -k * (fast - np.cos(t))

    model = pk.ODE(pulsed, ["total", "fast"], lambda total: total)
    for times, length in ((np.arange(25.0), 1), ([0, 24], 0.25), ([*range(24), 2000], 0.02)):
        for start in np.linspace(1, 21, 17):
            for k in (0, 1e6)[: 1 + (times[-1] < 100)]:
                values = {"start": start, "length": length, "k": k}
                total = pk.simulate(model, values, {"TIME": times, "AMT": 0})[-1]
                assert total == pytest.approx(length, rel=1e-4)


@pytest.mark.parametrize("kind", ["closed form", pytest.param("equations", marks=pytest.mark.slow)])
def test_several_outputs_in_your_own_parameters(kind):
    derived = {"CL": lambda V, half_life: np.log(2) * V / half_life, "F": lambda fed: 1 - fed / 2}
    if kind == "equations":
        outputs = {"cp": lambda a, V: a / V, "effect": lambda a, V, E, t: E * a / V + t}
        model = pk.ODE(lambda a, CL, V: -CL / V * a, ["a"], outputs, parameters=derived)
    else:
        outputs = {
            "cp": lambda concentration: concentration,
            "effect": lambda concentration, E, t: E * concentration + t,
        }
        model = pk.Compartments(1, parameters=derived, output=outputs)
    events = one_dose().assign(E=np.arange(9), DVID=[None, *["cp", "effect"] * 4])
    values = {"V": 20, "half_life": 8, "E": "E", "fed": 1}
    concentrations = 2.5 * 0.5 ** (events.TIME / 8)
    expected = pd.DataFrame(
        {"cp": concentrations, "effect": events.E * concentrations + events.TIME}
    )
    pd.testing.assert_frame_equal(pk.simulate(model, values, events), expected, rtol=1e-6)
    by_row = expected.cp.where(events.DVID == "cp", expected.effect).where(events.DVID.notna())
    assert_allclose(pk.simulate(model, values, events, output="DVID"), by_row, rtol=1e-6)
    with pytest.raises(ValueError, match="has no parameter 'CL'"):
        pk.simulate(model, values | {"CL": 1}, events)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"parameters": {"Cl": lambda V: V}}, "parameters gives 'Cl'"),
        ({"parameters": lambda V: V}, "must map names to functions"),
        ({"parameters": {"CL": 2}}, "plain Python function"),
        ({"output": {}}, "from 1 to 100"),
        ({"output": lambda concentration: 1 if concentration > 2 else 0}, "np.where for `if`"),
    ],
)
def test_faulty_functions_of_a_closed_form_are_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        pk.simulate(pk.Compartments(1, **options), {"CL": 2, "V": 20}, one_dose())
