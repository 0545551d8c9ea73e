import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmatune import InputError
from sigmatune.config.parameters import Parameter
from sigmatune.inference.parameter_space import ParameterSpace


def build_space(**tables):
    return ParameterSpace({name: Parameter.parse(table, name) for name, table in tables.items()})


MIXED = build_space(
    low={"start": 2, "lower": 1, "upper": "high"},
    high={"start": 2},
    boxed={"start": 0.5, "lower": 0, "upper": 1},
    rate={"start": 1e-6, "sd": 1e-6, "prior": "lognormal", "upper": 1e-3},
    above={"start": 3, "lower": "boxed", "upper": 4},
)


@given(st.lists(st.floats(-1e9, 1e9) | st.floats(-5, 5), min_size=5, max_size=5))
def test_to_constrained_respects_bounds_at_every_point(point):
    low, high, boxed, rate, above = MIXED.to_constrained(np.array(point))
    assert 1 <= low <= high
    assert 0 <= boxed <= 1
    assert 0 <= rate <= 1e-3
    assert boxed <= above <= 4


@given(st.lists(st.floats(0.01, 0.99), min_size=5, max_size=5))
def test_to_unconstrained_inverts_to_constrained(share):
    high = 1 + 50 * share[1]
    values = np.array(
        [1 + share[0] * (high - 1), high, share[2], 1e-3 * share[3], 1 + 3 * share[4]]
    )
    assert MIXED.to_constrained(MIXED.to_unconstrained(values)) == pytest.approx(values, rel=1e-7)


def test_start_on_a_bound_is_moved_just_inside():
    start = MIXED.to_constrained(MIXED.start)
    assert start == pytest.approx([2, 2, 0.5, 1e-6, 3], rel=0.01)
    assert MIXED.to_constrained(MIXED.start - [0.5, 0, 0, 0, 0])[0] < 1.7


def test_compute_prior_sd_is_in_physical_units():
    space = build_space(
        a={"start": 10, "sd": 1, "prior": "lognormal"},
        b={"start": 5, "sd": 2, "prior": "normal"},
        c={"start": 5, "lower": 0, "upper": 12},
    )
    assert space.compute_prior_sd() == pytest.approx([1, 2, 12**0.5], rel=0.01)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"lower": 1, "upper": 30}, False),
        ({"lower": 1, "upper": 31}, True),
        ({"lower": 0, "upper": 1000}, False),
        ({"lower": 1, "upper": 1000, "scale": "linear"}, False),
        ({"scale": "log"}, True),
        ({"sd": 1, "prior": "lognormal"}, True),
    ],
)
def test_is_log_scale_follows_the_range_unless_stated(table, expected):
    assert build_space(a={"start": 2, **table}).is_log_scale[0] == expected


def test_log_scale_leaves_the_prior_flat():
    space = build_space(a={"start": 2, "lower": 1, "upper": 1000, "scale": "log"})
    assert not space.compute_prior_cost(np.array([[2.0], [900.0]])).any()


def test_round_integers_stays_within_bounds():
    space = build_space(
        a={"start": 2, "lower": 0.4, "upper": 3.6, "type": "integer"}, b={"start": 1}
    )
    rounded = space.round_integers(np.array([[0.4, 0.3], [3.6, 0.7]]))
    assert rounded.tolist() == [[1, 0.3], [3, 0.7]]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"a": {"start": 0, "lower": 1}}, r"parameters.a: start \(0\) is outside"),
        ({"a": {"start": 3, "upper": "b"}, "b": {"start": 2}}, "outside its bounds"),
        ({"a": {"start": 1, "lower": 2, "upper": 1}}, "must be below upper"),
        ({"alpha": {"start": 1, "upper": "alpah"}}, "Did you mean 'alpha'"),
        ({"a": {"start": 1, "upper": "b"}, "b": {"start": 1, "upper": "a"}}, "cycle"),
        (
            {"a": {"start": 1, "lower": "b", "upper": "c"}, "b": {"start": 0}, "c": {"start": 2}},
            "cross",
        ),
        ({"a": {"start": 1, "prior": "normal"}}, "needs sd"),
        ({"a": {"start": float("nan")}}, "finite"),
        ({"a": {"start": 0, "scale": "log"}}, "needs a positive start"),
        ({"a": {"start": 1.5, "type": "integer"}}, "needs a whole start"),
        ({"a": {"start": True}}, "must be a number"),
    ],
)
def test_invalid_parameter_raises_with_its_name(tables, message):
    with pytest.raises(InputError, match=message):
        build_space(**tables)
