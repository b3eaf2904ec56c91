import gymnasium as gym
import numpy as np
import pytest

from reflectrl.rollouts.check import history_helps
from reflectrl.rollouts.episodes import Trajectory


def random_episodes(name, shown=slice(None), count=8):
    environment, episodes = gym.make(name, max_episode_steps=100), []
    environment.action_space.seed(0)
    for seed in range(count):
        observations, actions, ended = [environment.reset(seed=seed)[0]], [], False
        while not ended:
            actions.append(environment.action_space.sample())
            observation, _, terminated, truncated, _ = environment.step(actions[-1])
            observations.append(observation)
            ended = terminated or truncated
        actions = np.array(actions, float).reshape(len(actions), -1)
        episodes.append(Trajectory(np.array(observations, float)[:, shown], actions, np.zeros(len(actions)), False))
    return episodes


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_a_full_state_needs_no_history(name):
    assert not history_helps(random_episodes(name))


@pytest.mark.parametrize(("name", "shown"), [("CartPole-v1", [0, 2]), ("Pendulum-v1", [0, 1])])
def test_positions_without_velocities_do(name, shown):
    assert history_helps(random_episodes(name, shown))


def test_too_little_data_raises_no_alarm():
    assert not history_helps([])
    assert not history_helps(random_episodes("CartPole-v1", [0, 2], count=1))
