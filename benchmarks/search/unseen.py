"""Five tasks from other people's packages, none of which was run before `auto`'s defaults were frozen."""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit


def flappy_bird() -> gym.Env:
    return gym.make("flappy_bird_gymnasium:FlappyBird-v0", use_lidar=False, max_episode_steps=300)


def reservoir() -> gym.Env:
    """The sum of its two objectives: no flood, and water for irrigation."""
    import mo_gymnasium

    return mo_gymnasium.wrappers.LinearReward(
        mo_gymnasium.make("water-reservoir-v0", max_episode_steps=100), np.ones(2)
    )


def point_maze() -> gym.Env:
    return gym.make("gymnasium_robotics:PointMaze_UMazeDense-v3", max_episode_steps=100)


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    return TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 300)


def stocks() -> gym.Env:
    return gym.make("gym_anytrading:stocks-v0", window_size=5, frame_bound=(5, 205), max_episode_steps=200)
