import builtins
import importlib
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.programs.runtime.library import BUILTINS, MODULES
from reflectrl.programs.state import remembers_globally
from reflectrl.programs.subset import OutsideSubset, check, tidy


def controller(body, top="import numpy as np"):
    return f"{top}\ndef act(obs, memory):\n" + textwrap.indent(body, "    ")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return len(open('notes.txt').read())", "not among the listed"),
        ("open('notes.txt')", "`open` is not allowed"),
        ("if len(obs) > 99: eval('1')", "`eval` is not allowed"),
        ("return getattr(obs, 'size')", "`getattr` is not allowed"),
        ("print(obs)", "`print` is not allowed"),
        ("import os", "cannot import os"),
        ("from scipy import signal", "cannot import signal from scipy"),
        ("from . import pi", "cannot import pi"),
        ("from numpy import load", "cannot import load"),
        ("return np.load('notes.npy')", "`np.load` is not among"),
        ("m = np; return m.load('notes.npy')", "`m.load` is not among"),
        ("obs.tofile('notes.bin')", "`obs.tofile` is not among"),
        ("return '{0.real}'.format(obs)", "not among"),
        ("return np.random.normal()", "random numbers"),
        ("return np.ndarray(3)", "make arrays with np.array"),
        ("isinstance = min", "cannot be redefined"),
        ("return obs.__class__", "two underscores"),
        ("return __import__('math')", "two underscores"),
        ("return lambda __tick: 0", "two underscores"),
        ("x: print('hello') = 1", "plain type hints"),
        ("act.total = 0", "attributes cannot be changed"),
        ("class Pid: pass", "classes are not allowed"),
        ("async def wait(): pass", "is not allowed"),
        ("yield 1", "`yield` is not allowed"),
        ("return f'{obs[0]:999999999}'", "format must be short"),
        ("return velocity", "`velocity` is not defined"),
        ("return 1 +", "invalid syntax"),
        ("x = 1 # \r", "control character"),
    ],
    ids=lambda text: text[:25],
)
def test_a_program_outside_the_subset_is_refused_with_its_line(body, reason):
    with pytest.raises(OutsideSubset, match=f"^line 3: .*{reason}") as caught:
        check(controller(body))
    assert caught.value.line == 3


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def control(obs, memory): pass", "there is no `def act"),
        ("def act(obs): pass", "with these 2 parameters"),
        ("def act(obs, dt=0.1): pass", "with these 2 parameters"),
        ("def act(obs, memory, dt): pass", "with these 2 parameters"),
        (controller("return 1", "x = print('hello')\nprint = 1"), "`print` is not allowed"),
        (controller("return 1", "from numpy import *"), r"cannot import \*"),
        (controller("return 1", "# coding: latin-1"), "encoding"),
        (controller("return " + "-" * 5000 + "1"), "nested too deeply"),
        (controller("return 1" + " + 1" * 500), "nested too deeply"),
        (controller("x = 1\n" * 5000), "characters long"),
    ],
    ids=lambda text: text[:25],
)
def test_a_program_of_the_wrong_shape_is_refused(source, reason):
    with pytest.raises(OutsideSubset, match=reason):
        check(source)


@given(st.text(max_size=60))
def test_any_text_is_accepted_or_refused_but_never_a_crash(text):
    try:
        assert check(tidy(controller(f"return {text}"))).body
    except OutsideSubset as refusal:
        assert str(refusal)


def test_every_name_of_the_library_exists():
    assert all(hasattr(builtins, name) for name in BUILTINS)
    assert all(hasattr(importlib.import_module(module), name) for module, names in MODULES.items() for name in names)


def test_tidying_adds_only_the_imports_that_were_forgotten():
    body = controller("return np.sign(math.pi)  # not deque(1)\n", "import math")
    assert tidy(body + "\nif __name__ == '__main__':\n    print(1)\n") == "import numpy as np\n\n\n" + body
    assert tidy(tidy(body)) == tidy(body)


@pytest.mark.parametrize(
    ("top", "body", "remembers"),
    [
        ("K = 2.0\nW = 2 * np.pi * K", "memory['x'] = W", False),
        ("K = [1.0, 2.0]", "a, b = K\nreturn K[0] + sum(k for k in K) + np.dot(K, obs)", False),
        ("A = 0.5 * np.eye(2)", "return A @ obs", False),
        ("K = [1.0, 2.0]", "memory['k'] = K", True),
        ("K = np.array([1.0, 2.0])", "K[:1].fill(0)", True),
        ("A = np.eye(2)", "row = A[0]\nrow += 1", True),
        ("PAIR = [], []", "PAIR[0].append(1)", True),
    ],
)
def test_state_outside_the_memory_is_noticed(top, body, remembers):
    assert remembers_globally(check(controller(body, "import numpy as np\n" + top))) is remembers
