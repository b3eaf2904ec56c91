"""A simulator under another interpreter, which has NumPy and Gym but neither reflectrl nor Gymnasium."""

import ast
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

import reflectrl
from reflectrl.base.errors import InputError

# As much of Gym 0.17 as a simulator and we rely on.
GYM = """
import numpy as np

class Env:
    pass

class Box:
    def __init__(self, low, high, shape):
        self.low, self.high, self.shape, self.dtype = np.full(shape, low), np.full(shape, high), shape, np.dtype("f4")

class Wrapper(Env):
    def __init__(self, env):
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space

    def seed(self, seed):
        self.env.seed(seed)

class TimeLimit(Wrapper):
    _max_episode_steps = 6

    def reset(self, **kwargs):
        self.steps = 0
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        self.steps += 1
        if self.steps >= self._max_episode_steps:
            done, info = True, {"TimeLimit.truncated": not done}
        return observation, reward, done, info

registry = {}

def make(name, **kwargs):
    return TimeLimit(registry[name](**kwargs))
"""
SIMULATOR = """
import importlib.util
import gym
import numpy as np

assert importlib.util.find_spec("pydantic") is None

class Cart(gym.Env):
    observation_space, action_space = gym.Box(-9.0, 9.0, (1,)), gym.Box(-1.0, 1.0, (1,))

    def seed(self, seed):
        self.random = np.random.RandomState(seed)

    def reset(self):
        self.x = self.random.uniform(-2, 2, 1)
        return self.x

    def step(self, action):
        self.x = self.x + 0.5 * action
        return self.x, -abs(self.x[0]), abs(self.x[0]) > 3, {}

gym.registry["Cart-v0"] = Cart
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("other", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": "other"}))
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    (packages / "gym.py").write_text(GYM)
    Path("sim.py").write_text(SIMULATOR)
    return "other/bin/python"


def test_old_gym_is_seeded_and_tells_a_time_limit_from_an_end(python, open_task):
    under_test = open_task("sim:Cart-v0", python=python)
    idle, wild = under_test.backend.evaluate([under_test.policy([0, 0]), under_test.policy([9, 0])], [3, 4])
    starts = [np.random.RandomState(seed).uniform(-2, 2) for seed in (3, 4)]
    assert idle.returns.tolist() == pytest.approx([-6 * abs(start) for start in starts])
    assert (idle.terminated.tolist(), wild.terminated.tolist()) == ([False] * 2, [True] * 2)


@pytest.mark.slow
def test_check_search_and_eval_take_it_from_a_flag_or_the_task_file(python, cli, tmp_path):
    assert cli("check", "sim.py:Cart", "--python", python, "--max-steps", 6, "--json").json["backend"] == "workers"
    Path("cart.toml").write_text(f'env = "sim.py:Cart"\npython = "{python}"\nmax_steps = 6')
    found = cli("search", "cart.toml", "--model", "none", "--episodes", 200, "--out", "run", "--json").json
    assert found["heldout_return"] > -2  # doing nothing earns -6
    assert cli("eval", "run", "--json").json["mean_return"] > -2


@pytest.mark.slow
def test_an_unfit_interpreter_is_named(python):
    venv.create("bare", symlinks=True)
    for path, message in [("nowhere/python", "no interpreter"), ("bare/bin/python", "with NumPy")]:
        with pytest.raises(InputError, match=message):
            reflectrl.check("sim.py:Cart", python=path)


def test_the_simulators_side_is_python_3_8_with_numpy_alone():
    script = (
        "import sys, reflectrl.tasks.simulator.service\n"
        "for module in sys.modules.values(): print(getattr(module, '__file__', ''))"
    )
    files = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not any(f"/{name}/" in files for name in ("gymnasium", "pydantic", "cloudpickle", "scipy"))
    for file in files.splitlines():
        if file.startswith(str(Path(reflectrl.__file__).parent)):
            ast.parse(Path(file).read_text(), feature_version=(3, 8))
