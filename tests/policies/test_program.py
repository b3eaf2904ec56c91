import ast
import copy
import json
import pickle
import sys
import textwrap

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from reflectrl import InputError, load_policy
from reflectrl.policies.kinds import choose_form, idle_policy
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policies.source import policy_source
from reflectrl.policies.storage import load_controller, save_policy
from reflectrl.tasks.spaces import Layout


def layouts(observation, action):
    return Layout.of(observation, "observation"), Layout.of(action, "action")


SPACES = layouts(spaces.Box(-9, 9, (2,), np.float64), spaces.Box(-50, 50, (1,), np.float64))
OBSERVATIONS = np.random.default_rng(0).normal(size=(40, 2))
PI = """KP = 3.0  # in [0, 10]
KI = -0.1

def act(obs, memory):
    level, setpoint = obs
    memory["total"] = memory.get("total", 0.0) + setpoint - level
    return KP * (setpoint - level) + KI * memory["total"]
"""
AS_MODELS_WRITE = '''"""A little of everything."""
from collections import deque
from itertools import product
from math import *
from typing import Callable, Dict

import numpy as np
import numpy.linalg as la

KP, KD = 1.5, -0.25
GAINS = np.array([0.5, 2.0])
DELAY: int = 3  # in [1, 8]


def clamp(x: float, *, low=-1.0, high=1.0) -> float:
    return max(low, min(high, x))


def act(obs: np.ndarray, memory: Dict[str, float]) -> list[float]:
    if not memory:
        memory.update(line=deque([0.0] * DELAY, maxlen=DELAY), state=np.zeros(2), mode="idle", log=[])
    error, *_ = obs if isinstance(obs, (list, np.ndarray)) else [obs]
    obs[1] *= 0.5
    memory["line"].append(error)
    memory["log"].extend(x**2 for x in obs)
    memory["state"][:1] += 0.1 * (GAINS @ obs)
    memory.setdefault("count", [0])[0] += 1
    squash: Callable[[float], float] = lambda x: tanh(x) * exp(-abs(x))
    while abs(error) > 0.5:
        error /= 2
    try:
        ratio = 1 / int(obs[0])
    except ZeroDivisionError as problem:
        ratio = len(f"{problem} at {error:.2f}")
    match memory["mode"]:
        case "idle" if (size := la.norm(obs)) > 1:
            memory["mode"] = "busy"
            ratio += size
        case _:
            memory["mode"] = "idle"
    best = min(product([-1, 0, 1], repeat=2), key=lambda pair: abs(sum(pair) - error))
    terms = {name: value for name, value in zip("ab", best)}
    total = KP * squash(memory["line"][0]) + KD * ratio + terms["a"] + np.mean(memory["log"][-4:])
    return [clamp(total, low=-9.0) + memory["state"].sum() + memory["count"][0] % 3]
'''
LEAKY = {
    "list": "SEEN = []\ndef act(obs, memory):\n    SEEN.append(1)\n    return len(SEEN)\n",
    "constant": "K = [0.5]\ndef act(obs, memory):\n    K[0] += 1\n    return K[0]\n",
    "alias": "Z = np.zeros(1)\ndef act(obs, memory):\n    z = memory.setdefault('z', Z)\n    z += 1\n    return z\n",
    "global": "n = 0\ndef act(obs, memory):\n    global n\n    n += 1\n    return n + len('''\\n''')\n",
    "default": "def count(s=[]):\n    s.append(1)\n    return len(s)\ndef act(obs, memory):\n    return count()",
    "generator": "G = (n for n in range(99))\ndef act(obs, memory):\n    return next(G)\n",
    "reset": "def reset(m):\n    m['n'] = 0\ndef act(obs, m):\n    m or reset(m)\n    m['n'] += 1\n    return m['n']",
}


def module(source):
    namespace = {}
    exec(source, namespace)
    return namespace


def episode(act, reset):
    reset()
    return [float(act(observation)[0]) for observation in OBSERVATIONS]


def assert_episodes_repeat_and_survive_storage_and_export(policy, folder):
    first = episode(policy.act, policy.reset)
    save_policy(policy, folder)
    stored = load_policy(folder)
    exported = module(policy_source(stored))
    (folder / "exported.py").write_text(policy_source(stored))
    again = load_controller(folder / "exported.py", *SPACES)
    assert again.identity == stored.identity == policy.identity
    assert episode(policy.act, policy.reset) == episode(stored.act, stored.reset) == first
    assert episode(exported["act"], exported["reset"]) == episode(exported["act"], exported["reset"]) == first
    return first


@pytest.mark.parametrize("source", [PI, AS_MODELS_WRITE, *LEAKY.values()], ids=["PI", "all", *LEAKY])
def test_each_episode_is_what_plain_python_gives_from_a_fresh_start(source, tmp_path):
    form = program_policy(source, *SPACES).form
    policy = Policy(form, form.as_written().params * 1.2345678912345)
    policy = program_policy(policy.describe(), *SPACES)
    plain, memory = module(policy.describe())["act"], {}
    wanted = [float(np.ravel(plain(observation.copy(), memory))[0]) for observation in OBSERVATIONS]
    assert policy.form == form
    assert assert_episodes_repeat_and_survive_storage_and_export(policy, tmp_path) == wanted


def test_parameters_are_the_constants_and_the_export_reads_like_the_program():
    policy = Policy(program_policy(PI, *SPACES).form, [2.0, 1 / 3])
    assert policy.act([0, 3]) == 2 * 3 + 1 / 3 * 3
    assert policy.describe() == PI.replace("3.0", "2.0").replace("-0.1", repr(1 / 3))
    assert policy.describe() in policy_source(policy) and module(policy_source(policy))["KI"] == 1 / 3


def test_a_runner_needs_only_numpy_and_old_python():
    runner = program_policy(PI, *SPACES).form.runner
    tree = ast.parse(runner, feature_version=(3, 8))
    imported = {getattr(n, "module", 0) or n.names[0].name for n in ast.walk(tree) if type(n).__name__[:6] == "Import"}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy"}


def failure(body, steps=1, top=""):
    source = f"import math, numpy as np{top}\ndef act(obs, memory):\n" + textwrap.indent(body, "    ")
    policy, memory = program_policy(source, *SPACES), {}
    with pytest.raises(Exception, match=r"^line \d") as caught:
        for _ in range(steps):
            policy.step(memory, np.ones(2))
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("while True:\n    pass", "every loop ends"),
        ("while True:\n    try:\n        while True: pass\n    except:\n        pass", "every loop ends"),
        ("return sum(1 for a in range(10**5) for b in range(10**5))", "every loop ends"),
        ("x = [1]\nfor each in x: x.append(1)", "every loop ends"),
        ("f = lambda n: n and f(n - 1) + f(n - 1)\nreturn f(99)", "every loop ends"),
        ("return act(obs, memory)", "RecursionError"),
        ("return 10**10**10", "bits"),
        ("return pow(10, 10**10)", "bits"),
        ("return 1 << 10**10", "bits"),
        ("return round(1, -10**9)", "bits"),
        ("x = 3\nwhile True: x *= x", "bits"),
        ("return math.factorial(10**8)", "entries"),
        ("return [0] * 10**9", "entries"),
        ("return np.array([[0] * 10**5] * 10**5)", "entries"),
        ("return 'a' * 10**10", "entries"),
        ("return sum(range(10**12))", "entries"),
        ("return np.zeros(10**10)", "entries"),
        ("return np.empty(shape=(10**5, 10**5))", "entries"),
        ("return np.arange(0, 1, 1e-12)", "entries"),
        ("return np.linspace(0, 1, 10**10)", "entries"),
        ("return np.eye(10**5)", "entries"),
        ("x = np.ones(10**5)\nreturn x[:, None] - x", "entries"),
        ("x = [0]\nwhile True: x += x", "entries"),
        ("x = [0]\nwhile True: x.extend(x)", "entries"),
        ("while True: obs = np.concatenate([obs, obs])", "entries"),
        ("try:\n    return [0] * 10**9\nexcept:\n    return 0", "entries"),
        ("return '%999999999d' % 1", "format"),
        ("x = 0\nreturn obs[2]", "line 4, `return obs[2]`: IndexError"),
        ("return memory['total']", "line 3, `return memory['total']`: KeyError: 'total'"),
        ("return obs", "line 3, `return obs`: act returns 2 numbers; return one number"),
        ("x = 1", "returns None"),
        ("return '1'", "returns '1'"),
        ("return (-8) ** 0.5", "j)"),
        ("return np.log(-obs[0])", "returns NaN"),
    ],
    ids=lambda text: text[:25],
)
def test_a_careless_program_fails_with_its_line(body, reason):
    assert reason in failure(body)
    assert program_policy(PI, *SPACES).act([0, 1]) == 2.9


def test_a_memory_that_grows_for_ever_is_stopped():
    assert "latest of `log`" in failure("memory.setdefault('log', []).append(np.ones(10**4))\nreturn 0", 500)
    assert "latest of `LOG`" in failure("LOG.extend([0] * 10**4)\nreturn 0", 500, top="\nLOG = []")


def test_an_endless_top_level_fails_too():
    assert "every loop ends" in failure("return 0", top="\nwhile True: pass")


def test_a_program_cannot_change_the_callers_observation():
    values = np.ones(2)
    program_policy("def act(obs, memory):\n    obs[0] = 7\n    return 0", *SPACES).step({}, values)
    assert values.tolist() == [1, 1]


MIXED = spaces.Dict(a=spaces.Box(2, 4), b=spaces.Discrete(3, start=-1), c=spaces.MultiBinary(1))


@pytest.mark.parametrize(
    ("space", "result", "wanted"),
    [
        (spaces.Discrete(3, start=1), "2", [2]),
        (spaces.Discrete(3), "obs[0] > 0", [1]),
        (spaces.Discrete(3), "1.6", [2]),
        (spaces.Discrete(3), "-7", [0]),
        (spaces.Box(-1, 1, (2,)), "(math.inf, np.float32(-0.5))", [1, -0.5]),
        (spaces.Box(1, 3, (2, 1)), "[math.nan, 9]", [2, 3]),
        (spaces.Box(0, np.inf, (1,), np.int64), "1e300", [2**53]),
        (MIXED, "[2.5, 0.7, True]", [2.5, 1, 1]),
    ],
)
def test_a_result_becomes_an_action_in_the_space(space, result, wanted):
    observation, action = layouts(spaces.Box(-1, 1), space)
    policy = program_policy(f"def act(obs, memory):\n    return {result}", observation, action)
    assert action.values(policy.act([1])).tolist() == wanted and space.contains(policy.act([1]))
    assert data_equivalence(policy.act([1]), module(policy_source(policy))["act"]([1]), exact=True)


@pytest.mark.parametrize("kind", ["linear", "mlp", "table", "program"])
def test_an_observation_that_is_not_finite_gets_the_idle_action(kind):
    action = spaces.Discrete(3, start=4) if kind == "table" else MIXED
    both = layouts(spaces.MultiDiscrete([2, 2]), action)
    form = choose_form(*both, kind)
    policy = Policy(form, form.random_params(np.random.default_rng(0)))
    for act in (policy.act, module(policy_source(policy))["act"], idle_policy(*both).act):
        for bad in (np.nan, np.inf):
            assert both[1].values(act([0, bad])).tolist() == ([4] if kind == "table" else [3, -1, 0])


def test_an_observation_that_is_not_finite_is_not_remembered():
    policy = program_policy(PI, *SPACES)
    for act in (policy.act, module(policy_source(policy))["act"]):
        assert [act(each)[0] for each in ([0, 1], [np.nan, 1], [0, 1])] == [2.9, 0, 2.8]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["linear", "mlp"])
@pytest.mark.parametrize("space", [MIXED, spaces.Box(0, np.inf, (2,), np.int64), spaces.Box(-np.inf, np.inf, (2,))])
def test_outputs_that_overflow_still_give_an_action_in_the_space(kind, space):
    form, random = choose_form(*layouts(spaces.Box(-9, 9, (2,)), space), kind), np.random.default_rng(0)
    for scale in (1e25, 1e307, 1e307, 1e307):
        policy = Policy(form, form.random_params(random, scale))
        action = policy.act([1e9, 1e9])
        assert space.contains(action) and np.isfinite(form.action.values(action)).all()
        assert data_equivalence(action, module(policy_source(policy))["act"]([1e9, 1e9]), exact=True)


def test_the_printed_formula_gives_the_action_to_the_last_digit():
    form = choose_form(*SPACES)
    policy = Policy(form, form.random_params(np.random.default_rng(0)))
    formula = policy.describe().splitlines()[0].partition(" = ")[2]
    assert all(eval(formula, {"obs": observation}) == policy.act(observation)[0] for observation in OBSERVATIONS)


@pytest.mark.parametrize("source", [PI, LEAKY["list"]], ids=["memory", "global"])
def test_predict_carries_a_memory_for_each_environment(source):
    policy = program_policy(source, *SPACES)
    wanted = episode(lambda _: policy.act([0, 1]), policy.reset)
    state, seen = None, []
    for starts in ([True, True], [False, False], [False, True], None):
        actions, state = policy.predict(np.array([[0, 1], [0, 1]]), state, starts and np.array(starts))
        seen.append(actions[:, 0].tolist())
    assert seen == [[wanted[a], wanted[b]] for a, b in [(0, 0), (1, 1), (2, 0), (3, 1)]]
    assert policy.predict([0, 1])[0] == policy.predict([0, 1])[0] == wanted[0]
    with pytest.raises(InputError, match="for 1 environments"):
        policy.predict([0, 1], state)


def test_a_state_or_a_policy_can_be_copied_in_an_episode():
    policy = program_policy(PI, *SPACES)
    _, state = policy.predict([0, 1])
    assert policy.predict([0, 1], state)[0] == policy.predict([0, 1], state)[0] == 2.8
    policy.act([0, 1])
    assert copy.deepcopy(policy).act([0, 1]) == pickle.loads(pickle.dumps(policy)).act([0, 1]) == 2.8


def test_a_stored_program_is_checked_again(tmp_path):
    save_policy(program_policy(PI, *SPACES), tmp_path)
    stored = json.loads((tmp_path / "policy.json").read_text())
    (tmp_path / "policy.json").write_text(json.dumps(stored | {"source": "import os\n" + PI}))
    with pytest.raises(InputError, match="line 1: cannot import os"):
        load_policy(tmp_path)


OWN = """from __future__ import annotations
from dataclasses import dataclass
from pathlib import Path

import helpers

GAIN: float = -2.0
OFFSET = float((Path(__file__).parent / "offset.txt").read_text())

@dataclass
class State:
    total: float = 0.0

def reset():
    global state
    state = State()

def act(obs, scale=0.5):
    state.total += scale * obs[0]
    return GAIN * state.total + OFFSET + helpers.count()

if __name__ == "__main__":
    raise SystemExit("a demonstration")
"""


def own_controller(folder, step):
    folder.mkdir()
    (folder / "helpers.py").write_text(f"n = 0\ndef count():\n    global n\n    n += {step}\n    return n\n")
    (folder / "offset.txt").write_text("0.25")
    (folder / "mine.py").write_bytes(OWN.replace("\n", "\r\n").encode("utf-8-sig"))
    return load_controller(folder / "mine.py", *SPACES)


def test_a_users_file_may_be_any_python_and_sees_its_own_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    first, second = own_controller(tmp_path / "a", 1), own_controller(tmp_path / "b", 5)
    assert not first.form.in_subset and first.params.tolist() == [-2.0]
    assert (first.act([1, 0]), second.act([1, 0]), first.act([1, 0])) == (0.25, 4.25, 0.25)
    (tmp_path / "a/mine.py").unlink()
    tuned = assert_episodes_repeat_and_survive_storage_and_export(Policy(first.form, [3.0]), tmp_path)
    assert tuned[0] == 3.0 * (0.5 * OBSERVATIONS[0, 0]) + 0.25 + 1


def test_reading_a_users_file_runs_none_of_it_and_a_crash_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "mine.py").write_text("import sys\nsys.exit('no licence')\n" + PI)
    policy = load_controller(tmp_path / "mine.py", *SPACES)
    with pytest.raises(InputError, match=r"line 2, .*no licence"):
        policy.act([0, 1])


def test_a_users_file_in_the_subset_is_checked_like_any_program(tmp_path):
    (tmp_path / "mine.py").write_text(PI + "\nif __name__ == '__main__':\n    print(act([0, 1], {}))")
    assert load_controller(tmp_path / "mine.py", *SPACES).identity == program_policy(PI, *SPACES).identity


def test_an_exported_network_is_a_controller_whose_weights_are_its_constants(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    both = layouts(MIXED, MIXED)
    form = choose_form(*both, "mlp", 2)
    policy = Policy(form, form.random_params(np.random.default_rng(0)))
    (tmp_path / "policy.py").write_text(policy_source(policy))
    loaded = load_controller(tmp_path / "policy.py", *both)
    assert loaded.params.tolist() == policy.params.tolist()
    MIXED.seed(0)
    assert all(data_equivalence(loaded.act(x), policy.act(x), exact=True) for x in (MIXED.sample() for _ in range(9)))


def test_an_export_whose_docstrings_were_worded_otherwise_loads_as_its_program(tmp_path):
    policy = program_policy(LEAKY["list"], *SPACES)
    (tmp_path / "policy.py").write_text(policy_source(policy).replace('    """', '    """Other words. ', 1))
    assert load_controller(tmp_path / "policy.py", *SPACES).identity == policy.identity


def test_an_edit_below_an_exported_program_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    edited = policy_source(program_policy(PI, *SPACES)).replace("x.copy(), memory)", "x.copy(), memory) + 1")
    (tmp_path / "policy.py").write_text(edited)
    assert load_controller(tmp_path / "policy.py", *SPACES).act([0, 1]) == 3.9


@pytest.mark.parametrize(
    ("text", "message"),
    [("def control(obs): return 0", "no function `act`"), ("", "no function"), ("x = 1\ndef act(:", "line 2")],
)
def test_a_file_that_is_no_controller_says_why(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(InputError, match=message):
        load_controller(tmp_path / "mine.py", *SPACES)
