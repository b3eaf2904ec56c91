import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from reflectrl.jobs import start
from reflectrl.studies.functions import FUNCTIONS, adam, gradient
from reflectrl.studies.report import report
from reflectrl.studies.study import study

points = st.lists(st.floats(-6, 6), min_size=1, max_size=16).map(np.array)


@pytest.mark.parametrize(
    ("name", "point", "value"),
    [
        ("ackley", [1, 1], 20 - 20 * np.exp(-0.2)),
        ("rastrigin", [1, 0.5], 21.25),
        ("levy", [4, 4], 2 + 10 * np.sin(1) ** 2),
        ("weierstrass", [0.5, 0], 4 - 2**-19),
        ("salomon", [3, 4], 0.5),
    ],
)
def test_values_worked_out_by_hand(name, point, value):
    assert FUNCTIONS[name](np.array(point, float)) == pytest.approx(value)


@given(points)
def test_each_minimum_is_zero_at_the_origin(x):
    for function in FUNCTIONS.values():
        assert function(0 * x) == pytest.approx(0, abs=1e-9)
        assert function(x) > -1e-9


@pytest.mark.parametrize("name", ["ackley", "rastrigin", "levy", "salomon"])
def test_the_gradient_agrees_with_finite_differences(name):
    x = np.array([0.3, -1.2, 2.1])
    assert gradient(FUNCTIONS[name], x) == pytest.approx(approx_fprime(x, FUNCTIONS[name]), abs=1e-4)


def test_adam_on_fixed_numbers():
    direction, moments = adam(np.array([2.0, -0.5]), np.zeros((2, 2)), 1)
    assert direction == pytest.approx([1, -1])
    assert adam(np.array([-2.0, -0.5]), moments, 2)[0] == pytest.approx([-1 / 19, -1])


@pytest.mark.parametrize("method", ["gradient-descent", "adam", "random"])
def test_each_optimiser_improves_and_one_seed_gives_one_result(tmp_path, method):
    values = {"task": "levy", "method": method, "learning_rate": 0.01}
    first, second = (start("function", values, tmp_path / name, None) for name in "ab")
    assert first.summary == second.summary
    assert first.best_value < start("function", values | {"iterations": 1}, tmp_path / "c", None).best_value


def test_a_model_reads_its_history_and_a_budget_ends_the_run(out):
    def halve(messages):
        latest = [line for line in messages[0]["content"].splitlines() if "->" in line][-1]
        return json.dumps({"params": [x / 2 for x in json.loads(latest.partition("->")[0])]})

    result = start("function", {"task": "rastrigin", "method": "props", "model": halve, "max_calls": 5}, out, None)
    assert (result.model_calls, result.stop_reason) == (5, "max_calls")
    assert "Lower is better" in report(out).read_text(encoding="utf-8")


def test_in_a_study_of_functions_lower_is_better(study_file, out, results, guesser):
    text = 'tasks = ["Levy"]\ndimensions = [2, 4]\nmethods = ["random", "props", "adam"]\nlearning_rate = 1e-6'
    study(study_file(text), out=out, model=guesser, seeds=range(6), iterations=10)
    assert {(row["task"], row["dimensions"]) for row in results()} == {(f"Levy dimensions={n}", n) for n in "24"}
    tables = (out / "tables.md").read_text(encoding="utf-8")
    scaled = {
        line.split()[1]: line.split()[3] for line in tables.partition("Across tasks")[2].splitlines() if "|" in line
    }
    assert float(scaled["random"]) > float(scaled["adam"])  # which hardly moves at this rate
