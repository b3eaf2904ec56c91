import functools
import tracemalloc

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reflectrl.rollouts.compiled.driver import open_generator, reseed
from reflectrl.rollouts.inspection import read_table
from reflectrl.tasks.loading import load_task

SEEDS = st.integers(0, 2**63 - 1)
TOLERANCES = {
    **dict.fromkeys(["FrozenLake", "CliffWalking", "Maze", "Nim", "Taxi-v4", "Pong"], 0.0),
    **dict.fromkeys(["CartPole", "MountainCar", "MountainCarContinuous", "Navigation", "Pendulum-v1"], 1e-9),
    "Acrobot-v1": 1e-7,  # the last float32 bit of the first observation
}
BALANCING = [0, 0.1, 0, 0.5, 0, 5, 0, 1, 0, 0]


@numba.njit
def compiled_reseed(memory, seed):
    reseed(memory, seed)


@given(SEEDS)
@example(2**32)
def test_reseeding_gives_gymnasiums_generator(seed):
    rng, memory = open_generator()
    rng.integers(9, dtype=np.uint32)  # leaves half a draw over
    compiled_reseed(memory, np.uint64(seed))
    wanted, _ = gym.utils.seeding.np_random(seed)
    assert rng.bit_generator.state["state"] == wanted.bit_generator.state["state"]
    assert rng.integers(2**32, dtype=np.uint32) == wanted.integers(2**32, dtype=np.uint32)


@pytest.mark.slow
@pytest.mark.parametrize("name", TOLERANCES)
def test_random_policies_get_gymnasiums_episodes(open_task, name):
    under_test = open_task(name)
    assert under_test.backend.name == "compiled"

    @settings(max_examples=4)
    @given(SEEDS, st.sampled_from([0.01, 1, 30]), st.lists(SEEDS, min_size=1, max_size=2))
    def agrees(policy_seed, scale, seeds):
        under_test.assert_agrees(under_test.random_policies(policy_seed, scale), seeds, TOLERANCES[name])

    agrees()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "params", "least_return"),
    [
        ("CartPole", BALANCING, 500),
        ("MountainCar", [0, 0, 0, -1, 0, 1, 0, 0, 0], -199),
        ("MountainCarContinuous", [0, 500, 0], 80),
        ("Acrobot-v1", [0] * 15 + [-1, 0, 1, 0, 0, 0], -200),
        ("Pong", [1, -1, 0, 0, 0, 0, -1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], 3),
        ("Maze", [1, 0, 0, 1, 0, 0, 2, 2, 0], 0.96),
        ("Nim", [1, 1, 1, 2, 3, 1, 1, 2, 3, 1, 1], 1),
    ],
)
def test_good_policies_agree_too(open_task, name, params, least_return):
    under_test = open_task(name)
    [episodes] = under_test.assert_agrees([under_test.policy(params)], range(4), TOLERANCES[name])
    assert episodes.returns.min() >= least_return


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Pendulum-v1", "Acrobot-v1"])
def test_swinging_keeps_every_bit_of_a_long_episode(open_task, name):
    under_test = open_task(name, max_steps=2000)
    policies = under_test.random_policies(scale=0.5)
    ours, theirs = (each.evaluate(policies, [1, 2], record=True) for each in (under_test.backend, under_test.plain))
    for got, wanted in zip(ours, theirs, strict=True):
        for trajectory, real in zip(got.trajectories, wanted.trajectories, strict=True):
            assert np.array_equal(trajectory.observations[1:], real.observations[1:])
            assert np.array_equal(trajectory.rewards, real.rewards)


def test_a_table_entry_out_of_range_is_read_as_in_the_plain_loop(open_task):
    under_test = open_task("Nim")
    under_test.assert_agrees([under_test.policy([10**12] * 11), under_test.policy([-7] * 11)], range(3))


@pytest.mark.slow
def test_ties_go_to_the_first_action(open_task):
    under_test = open_task("MountainCar")
    [episodes] = under_test.assert_agrees([under_test.policy([0] * 9)], [0], 1e-9)
    assert not episodes.trajectories[0].actions.any()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "max_steps", "length"), [("MountainCar", 1, 1), ("Maze", 300, 200)])
def test_episodes_end_at_the_first_limit(open_task, name, max_steps, length):
    under_test = open_task(name, max_steps=max_steps)
    [episodes] = under_test.assert_agrees([under_test.policy([0] * 9)], [0], TOLERANCES[name])
    assert episodes.lengths == [length]


@pytest.mark.slow
def test_an_episode_may_be_longer_than_the_tape(open_task):
    under_test = open_task("MountainCar", max_steps=17_000)
    [episodes] = under_test.assert_agrees([under_test.policy([0] * 9)], [0], 1e-9)
    assert episodes.lengths == [17_000]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CartPole", "Navigation", "CliffWalking"])
def test_threads_and_batching_change_nothing(open_task, name):
    one, many = open_task(name), open_task(name, workers=4)
    policies, seeds = one.random_policies(), np.arange(600)
    alone = [one.backend.evaluate([policy], seeds, record=True)[0] for policy in policies]
    one.assert_same(many.backend.evaluate(policies, seeds, record=True), alone)


@pytest.mark.slow
def test_a_policy_that_is_not_finite_is_passed_on_alone(open_task):
    under_test = open_task("MountainCarContinuous")
    bad, good = under_test.backend.evaluate([under_test.policy([np.nan, 0, 0]), under_test.policy([0, 0, 0])], [5])
    assert bad.returns == good.returns == [0]  # the plain loop gives it the idle action


@pytest.mark.slow
def test_memory_holds_only_the_results(open_task):
    under_test, seeds = open_task("CartPole", workers=2), np.arange(100_000)
    policies = [under_test.policy([0] * 10)]
    under_test.backend.evaluate(policies, [0])
    tracemalloc.start()
    under_test.backend.evaluate(policies, seeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * len(seeds)  # a return and a length are 16 bytes


class OwnLake(FrozenLakeEnv):
    pass


class LakeWithBonus(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward + (state == 14), *rest


class LateLake(FrozenLakeEnv):
    """Follows its table for longer than any probe would look."""

    steps = 0

    def step(self, action):
        self.steps += 1
        state, reward, *rest = super().step(action)
        return state, reward + (self.steps > 10**9), *rest


def lake_with_another_step():
    env = FrozenLakeEnv()
    env.step = lambda action: (1, 2.0, True, False, {})
    return env


def heavy_cart_pole():
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = 30
    return env


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "kwargs", "backend"),
    [
        ("FrozenLake-v1", {"map_name": "8x8", "is_slippery": False}, "compiled"),
        ("reflectrl/Maze-v0", {"size": 5}, "compiled"),
        (OwnLake, {}, "compiled"),
        (LakeWithBonus, {}, "workers"),
        (LateLake, {}, "workers"),
        (lake_with_another_step, {}, "workers"),
        (lambda: gym.wrappers.TransformReward(OwnLake(), lambda reward: reward - 1), {}, "workers"),
        (lambda: gym.wrappers.TimeLimit(OwnLake(), 3), {}, "workers"),
        ("Taxi-v4", {"fickle_passenger": True}, "gymnasium"),
        ("CartPole-v1", {"sutton_barto_reward": True}, "gymnasium"),
        (heavy_cart_pole, {}, "workers"),
    ],
)
def test_what_a_kernel_does_not_model_takes_the_general_path(open_task, reference, kwargs, backend):
    under_test = open_task(reference, kwargs=kwargs, max_steps=30)
    assert under_test.backend.name == backend
    under_test.assert_agrees(under_test.random_policies(), range(5))


def test_a_patched_class_is_not_taken_to_follow_its_table(monkeypatch):
    task, step = load_task("FrozenLake"), FrozenLakeEnv.step
    assert read_table(FrozenLakeEnv(), task.observation, task.action, 100)
    monkeypatch.setattr(FrozenLakeEnv, "step", functools.wraps(step)(lambda self, action: step(self, 0)))
    assert not read_table(FrozenLakeEnv(), task.observation, task.action, 100)
