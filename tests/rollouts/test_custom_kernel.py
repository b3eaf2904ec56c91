from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from reflectrl.base.errors import InputError
from reflectrl.rollouts.registry import USER_KERNELS, register_kernel

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_kernel.py"


@pytest.fixture(autouse=True)
def forget_the_walks_kernel():
    yield
    USER_KERNELS.pop(Walk, None)


def reset(state, constants, rng):
    state[0] = rng.integers(-3, 4)


def step(state, action, constants, rng):
    state[0] += np.array([-1.0, 0.0, 1.0])[int(action[0]) + 1] + rng.standard_normal()
    return -abs(state[0]), abs(state[0]) > 9


class Walk(gym.Env):
    observation_space = gym.spaces.Box(-20, 20, (1,))
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, bonus=0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(1)
        reset(self.state, (), self.np_random)
        return self.state.astype(np.float32), {}

    def step(self, action):
        reward, terminated = step(self.state, [action], (), self.np_random)
        return self.state.astype(np.float32), reward + self.bonus, terminated, False, {}


@pytest.mark.slow
def test_the_example_is_compiled_and_honours_its_kwargs(open_task):
    under_test = open_task(f"{EXAMPLE}:Tank", kwargs={"leak": 0.2}, max_steps=200)
    assert under_test.backend.name == "compiled"
    under_test.assert_agrees(under_test.random_policies(), range(5), 1e-9)


@pytest.mark.slow
def test_a_kernel_serves_only_what_it_models(open_task, caplog):
    register_kernel(Walk, reset=reset, step=step, state_size=1)
    under_test = open_task(Walk, max_steps=50)
    assert under_test.backend.name == "compiled"
    under_test.assert_agrees(under_test.random_policies(), range(5), 1e-9)
    assert open_task(Walk, kwargs={"bonus": 1}, max_steps=50).backend.name == "workers"
    assert not caplog.text
    assert open_task(lambda: Walk(bonus=1), max_steps=50).backend.name == "workers"
    assert "is not used: at step 1 of seed 0, the reward is" in caplog.text


def test_a_kernel_that_does_not_compile_is_bad_input(open_task):
    register_kernel(Walk, reset=lambda state, constants, rng: Path("x"), step=step, state_size=1)
    with pytest.raises(InputError, match=r"(?s)kernel of .* does not run.*Path"):
        open_task(Walk, max_steps=50)
