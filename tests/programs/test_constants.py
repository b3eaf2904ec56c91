from math import inf

from hypothesis import given
from hypothesis import strategies as st

from reflectrl.programs.constants import Constant, find_constants, template, with_values

SOURCE = """import numpy as np
NOTE = "é # fixed"; KP = 3.0  # in [0, 10]
KI: float = -1e-3  # gain for the fixed point
DT = 0.1  # seconds, fixed
STEPS = 20
DELAY = 3  # steps, in [1, 8]
LEAK = 1  # in [1e-3, 1e2]
WIDE = 5.0  # in [1, 0]
A, B = 1.0, +2.0
K = np.array([  # in [-4, 4]
    [0.5, 1.5],  # fixed
    [2.5, -3.5],
])
GAINS = {"p": 0.25, "order": 2}
ON, HALF, small, HUGE = True, KP / 2.0, 1.0, 1e999
TWICE = 1.0
TWICE = 2.0

def act(obs, memory):
    LOCAL = 1.0
"""


def test_constants_and_their_marks():
    assert find_constants(SOURCE) == [
        Constant("KP", 3.0, 0, 10),
        Constant("KI", -0.001, -inf, inf),
        Constant("DELAY", 3, 1, 8, integer=True),
        Constant("LEAK", 1.0, 0.001, 100),
        Constant("WIDE", 5.0, 0, 5),
        Constant("A", 1.0),
        Constant("B", 2.0),
        Constant("K[1][0]", 2.5, -4, 4),
        Constant("K[1][1]", -3.5, -4, 4),
        Constant("GAINS['p']", 0.25),
    ]


def test_values_that_do_not_change_keep_their_spelling():
    assert with_values(SOURCE, [constant.value for constant in find_constants(SOURCE)]) == SOURCE


@given(st.lists(st.floats(-1e200, 1e200), min_size=10, max_size=10))
def test_other_values_read_back_exactly_from_the_same_structure(values):
    text = with_values(SOURCE, values)
    values[2] = round(values[2])
    assert [constant.value for constant in find_constants(text)] == values
    assert template(text) == template(SOURCE)
