"""Exported C does what Python scored: in every branch, in float, and after a long time."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import reflectrl
from reflectrl import InputError, RunError
from reflectrl.exporting.c_files import CFiles
from reflectrl.exporting.vectors import record_vectors
from reflectrl.policies.program import program_policy
from reflectrl.tasks.spaces import Layout

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
SPACES = Layout.of(spaces.Box(0, 60, (2,)), "observation"), Layout.of(spaces.Box(-9, 9), "action")


def program(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return program_policy(f"import math\nDT = 0.001\ndef act(obs, memory):\n{body}", *SPACES)


def test_the_vectors_reach_every_branch():
    policy = program(
        "if math.isnan(obs[1]): return 1",
        "if 9000 < obs[0] * 1.8 + 32 < 9500 and obs[1] < -300: return 2",
        'memory["hot"] = memory.get("hot", 0) + 1 if obs[0] > 400 else 0',
        'if memory["hot"] > 40: return 3',
        "return 4 if obs[1] == 77 else 0",
    )
    vectors = record_vectors(policy, [], "float")
    assert set(vectors.actions.ravel()) == {0, 1, 2, 3, 4} and not vectors.missed_lines
    assert np.isposinf(vectors.observations).any() and np.isneginf(vectors.observations).any()


def test_a_branch_that_no_vector_reaches_is_named():
    assert record_vectors(program("if abs(obs[0]) < -1: return 1", "return 0"), [], "double").missed_lines == [4]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (['a = memory["a"] = memory.get("a", 0.0) + 0.5', "while a > 3: a -= 6", "return a"], "takes longer"),
        (['a = memory["a"] = memory.get("a", 0.0) + obs[0]', "while a > 3: a -= 6", "return a"], "takes longer"),
        (['n = memory["n"] = memory.get("n", 0) + 1', "return n * n * n % 7"], "64 bits"),
    ],
)
def test_what_would_stop_in_the_end_is_refused_with_its_line(lines, cause):
    with pytest.raises(InputError, match=f"line 5: .*{cause}"):
        CFiles(program(*lines), "policy", "policy", "double")


@pytest.mark.slow
@needs_gcc
@pytest.mark.parametrize(
    "lines",
    [
        ['t = memory["t"] = memory.get("t", 0.0) + DT', "return obs[0] * math.sin(2 * math.pi * t)"],
        ['n = memory["n"] = memory.get("n", 0) + 1', "return min(2.0, n * DT % 0.7) * obs[0]"],
        ['t = memory["t"] = memory.get("t", 0.0) + DT if obs[0] > 0 else 0.0', "return t > 299.9 and t < 300.1"],
        ['a = memory.get("a", 0.0) + DT * 7', "while a > 3: a -= 6", 'memory["a"] = a', "return a"],
        ['t = memory["t"] = memory.get("t", 0.0) + DT', "return 2 + 1 / (1 + math.exp(100 * obs[0])) + t / 100"],
        ['a = memory["a"] = memory.get("a", 0.0) + obs[0] / 8', "return math.cos(a + DT)"],
    ],
)
def test_a_clock_keeps_time_in_float(tmp_path, lines):
    policy, steps = program(*lines), 300_000
    files = CFiles(policy, "policy", "policy", "float")
    for name in ("policy.c", "policy.h"):
        (tmp_path / name).write_text(files.render(name))
    (tmp_path / "main.c").write_text(f"""#include <stdio.h>
        #include "policy.c"
        int main(void) {{
            policy_state state; float seen[] = {{1, 1}}, u;
            policy_reset(&state);
            for (long step = 0; step < {steps}; step++) policy_step(&state, seen, &u);
            return printf("%.9g", (double)u) < 0;
        }}""")
    strict = "-std=c99 -Wall -Wextra -Werror -pedantic -Wdouble-promotion -Wfloat-conversion"
    subprocess.run(["gcc", *strict.split(), "main.c", "-lm"], cwd=tmp_path, check=True)
    exec(policy.describe(), names := {})
    memory = {}
    for _ in range(steps):
        wanted = names["act"]([1.0, 1.0], memory)
    assert float(subprocess.check_output(tmp_path / "a.out")) == pytest.approx(float(wanted), abs=1e-6)


@needs_gcc
def test_float_that_breaks_a_limit_is_an_error_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plant.py").write_text("""import gymnasium as gym, numpy as np
class Plant(gym.Env):
    observation_space = action_space = gym.spaces.Box(0.0, 1.0, (1,), np.float64)
    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}
    def step(self, action):
        return np.zeros(1), float(action[0]), False, False, {}
""")
    Path("task.toml").write_text('env = "plant.py:Plant"\nmax_steps = 3\naction_names = ["u"]\nlimit = ["u <= 0.6"]\n')
    Path("mine.py").write_text("def act(obs, memory):\n    return 0.6\n")
    with pytest.raises(RunError, match=r"breaks u <= 0\.6 where Python keeps it"):
        reflectrl.export("mine.py", out="policy.c", task="task.toml", precision="float", episodes=2)
    assert not list(tmp_path.glob("policy*"))
