import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectrl.base.errors import InputError
from reflectrl.tasks.expressions import Expression

terms = st.recursive(
    st.sampled_from(["x", "y", "0", "1", "2", "-1"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner) | inner.map("abs({})".format),
    max_leaves=3,
)
operators = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
conditions = st.recursive(
    st.builds("{} {} {}".format, terms, operators, terms)
    | st.builds("{} {} {} {} {}".format, terms, operators, terms, operators, terms),
    lambda inner: (
        st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner) | inner.map("not ({})".format)
    ),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(conditions, st.sampled_from([None, "y"]))
def test_a_margin_is_negative_exactly_where_python_finds_the_condition_false(text, clock):
    x, y = np.mgrid[-2.0:3, -2.0:3].reshape(2, -1)  # whole numbers, so that sides often tie
    expected = [eval(text, {"x": a, "y": b}) for a, b in zip(x, y, strict=True)]
    expression = Expression(text, ["x", "y"], clock=clock)
    assert np.all((expression.margin({"x": x, "y": y}) >= 0) == expected)
    assert np.all(expression.value({"x": x, "y": y}) == expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-(x - 1) ** 2 - 10 * (x > 2)", -14),
        ("max(0, x, 2) + min(x, 1) + clip(x, 0, 2)", 6),
        ("sqrt(x * 3) if x > 0 else log(0)", 3),
        ("cos(pi) + x % 2 + x // 2", 1),
        ("9 ** 9 ** 9 ** 9", np.inf),
        ("x / 0", np.inf),
    ],
)
def test_arithmetic(text, expected):
    assert Expression(text, ["x"]).value({"x": 3.0}) == expected


@pytest.mark.parametrize(
    "name", ["cart position", "der(x)", "plant.T", "a.0", "x[1,2]", "écart", "坡度", "µ", "lambda", "T (°C)", "max"]
)
def test_a_name_may_hold_any_characters(name):
    for text in (f"abs({name}) ≤ 2", f'abs("{name}") <= 2'):
        assert Expression(text, [name, "x", "T"]).margin({name: -0.5}) == 1.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sped < 1", "Did you mean 'speed'"),
        ("speed = 1", "not a formula"),
        ("speed < 5 km", "not a formula"),
        ("", "not a formula"),
        ("speed ^ 2 < 1", r"Write \*\*"),
        ("speed in (1, 2)", "Use =="),
        ("abs(speed, 1)", "2 arguments"),
        ("open('log.txt')", "the functions abs"),
        ("speed.real < 1", "no 'speed.real'"),
        ("[speed for speed in speed]", "Use names"),
        ("speed < 1" + "0" * 400, "Use names"),
        ("-" * 500 + "speed", "nested"),
        ("speed + " * 1000 + "1", "characters"),
    ],
)
def test_what_is_not_a_formula_is_refused_with_a_remedy(text, message):
    with pytest.raises(InputError, match=message):
        Expression(text, ["speed"])
