"""A program's own handling of a bad reading wins; any other bad reading gets the idle action and is forgotten."""

import shutil
import textwrap

import numpy as np
import pytest
from gymnasium import spaces

from reflectrl.exporting.c_files import CFiles
from reflectrl.exporting.library import LibraryForm, build_library, with_state_size
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policies.source import policy_source
from reflectrl.policies.storage import load_controller
from reflectrl.tasks.spaces import Layout

NAN, INF = np.nan, np.inf
SPACES = (
    Layout.of(spaces.Box(-1e4, 1e4, (2,), float), "observation"),
    Layout.of(spaces.Box(0, 1, (1,), float), "action"),
)
CONTROL = """import math
import numpy as np
TRIP = 90.0
def control(obs, memory):
    error = obs[1] - obs[0]
    total = memory["total"] = max(0.0, min(1.0, memory.get("total", 0.0) + 0.01 * error))
    u = total + 0.01 * error
    if 0 < u < 1:
        memory["free"] = memory.get("free", 0) + 1
    return max(0.0, min(1.0, u))
def act(obs, memory):
    T, sp = obs
"""
GOOD, FIRST, SECOND = [40.0, 50.0], 0.2, 0.3  # a reading, and the actions on the first two steps with it
BAD = [[NAN, 50], [INF, 50], [-INF, 50], [40, NAN], [NAN, NAN], [95, NAN]]
GUARDS = {  # the answers to BAD
    "pass": [0, 0, 0, 0, 0, 0],
    "if math.isnan(T): return 1.0": [1, 0, 0, 0, 1, 0],
    "if obs[0] != obs[0]: return 0.7": [0.7, 0, 0, 0, 0.7, 0],
    "if not np.isfinite(obs).all(): return 1.0": [1, 1, 1, 1, 1, 1],
    "if not all(map(math.isfinite, obs[:1])): return 1.0": [1, 1, 1, 0, 1, 0],
    "if not (0 < T < TRIP): return 1.0": [1, 1, 1, 0, 1, 1],
    "ok = T > 0 and T < TRIP\nif not ok: return 0.7": [0.7, 0.7, 0.7, 0, 0.7, 0.7],
    "if not np.all((obs > 0) & (obs < TRIP)): return 1.0": [1, 1, 1, 1, 1, 1],
    "if abs(sp - T) < 1: return 0.5": [0, 0, 0, 0, 0, 0],
    "if T > TRIP: return 1.0": [0, 1, 0, 0, 0, 1],
    "if not T < TRIP: return 0.7": [0.7, 0.7, 0, 0, 0.7, 0.7],
    "kelvin = math.sqrt(T * T) + 273\nif math.isnan(kelvin): return 0.7": [0.7, 0, 0, 0, 0.7, 0],
    'memory["raw"] = T\nif math.isnan(T): return 0.7': [0.7, 0, 0, 0, 0.7, 0],
}


def wrapped(guard):
    return CONTROL + textwrap.indent(f"{guard}\nreturn control(obs, memory)", "    ") + "\n"


def deployed(policy, folder, in_c=True):
    """`act` and `reset` of the policy, of its Python export, and of its C."""
    exec(policy_source(policy), exported := {})
    pairs = [(policy.act, policy.reset), (exported["act"], exported["reset"])]
    if in_c and shutil.which("gcc"):
        files = CFiles(policy, "policy", "policy", "double")
        texts = {name: files.render(name) for name in ("policy.c", "policy.h")} | with_state_size("policy", "policy")
        library = build_library(["gcc", "-Wall", "-Wextra", "-Werror"], texts, folder)
        compiled = Policy(LibraryForm(*SPACES, str(library), "policy", "double"), [])
        memory = {}
        pairs.append((lambda seen: compiled.step(memory, np.array(seen, float)), memory.clear))
    return pairs


def played(act, reset, readings):
    reset()
    return [round(float(act(each)[0]), 9) for each in readings]


@pytest.mark.parametrize(("guard", "answers"), GUARDS.items())
def test_a_guard_wins_and_the_memory_is_unharmed(tmp_path, guard, answers):
    for act, reset in deployed(program_policy(wrapped(guard), *SPACES), tmp_path):
        assert played(act, reset, [GOOD, *BAD, GOOD]) == [FIRST, *answers, SECOND]


@pytest.mark.parametrize(
    ("guard", "readings", "actions"),
    [
        ("obs = np.nan_to_num(obs, nan=45.0)", [[NAN, 50], GOOD], [0.1, 0.25]),
        ('if T > TRIP: memory["latch"] = True\nif memory.get("latch"): return 1.0', [[INF, 50], GOOD], [1, 1]),
        (
            'if not 0 < T < TRIP:\n    memory["n"] = memory.get("n", 0) + 1\n    return memory["n"] / 10',
            [[NAN, 50]] * 2,
            [0.1, 0.2],
        ),
        ("return 0.0 if T > sp else 1.0", BAD, [0] * 6),
        ("if T < TRIP: return control(obs, memory)\nreturn 0.7", BAD[:4], [0.7, 0.7, 0, 0]),
    ],
)
def test_substitutes_latches_and_counters_are_remembered(tmp_path, guard, readings, actions):
    for act, reset in deployed(program_policy(wrapped(guard), *SPACES), tmp_path):
        assert played(act, reset, readings) == actions


def test_predict_gives_each_environment_its_own_answer():
    policy = program_policy(wrapped("if math.isnan(T): return 1.0"), *SPACES)
    actions, _ = policy.predict(np.array([GOOD, [NAN, 50], [40, NAN]]))
    assert actions.ravel().round(9).tolist() == [FIRST, 1, 0]


def test_a_class_outside_the_subset_keeps_its_state(tmp_path):
    (tmp_path / "mine.py").write_text("""from math import isnan
class Loop:
    total = 0.0
    def step(self, level, target):
        if isnan(level):
            return 1.0
        self.total += 0.01 * (target - level)
        return min(1.0, self.total)
loop = Loop()
def act(observation):
    return [loop.step(observation[0], observation[1])]
""")
    for act, reset in deployed(load_controller(tmp_path / "mine.py", *SPACES), tmp_path, in_c=False):
        assert played(act, reset, [GOOD, [NAN, 50], [40, NAN], GOOD]) == [0.1, 1, 0, 0.2]
