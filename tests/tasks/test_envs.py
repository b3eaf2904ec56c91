"""Our environments against traces recorded from those of the ProPS authors (Zhou et al., arXiv 2511.21928)."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from reflectrl.tasks.envs import navigation

REFERENCE = json.loads(Path(__file__).with_name("props_traces.json").read_text())
IDS = [f"reflectrl/{name}-v0" for name in ("Nim", "Pong", "Maze", "Navigation")]


def traces(name):
    required = [trace for trace in REFERENCE[name]["traces"] if not trace.get("optional")]
    return pytest.mark.parametrize("trace", required, ids=lambda trace: trace["name"])


def started(name, **kwargs):
    env = gym.make(f"reflectrl/{name}-v0", disable_env_checker=True, **kwargs)
    env.reset(seed=0)
    return env


def assert_follows(env, trace, tolerance=0.0):
    steps = [env.step(int(action))[:4] for action in trace["actions"]]
    if "checkpoints" in trace:
        assert sum(step[1] for step in steps) == pytest.approx(trace["total_reward"])
        keys = ("observation", "reward", "terminated", "truncated")
        expected = [[point[key] for key in keys] for point in trace["checkpoints"]]
        steps = [steps[point["step"] - 1] for point in trace["checkpoints"]]
    else:
        expected = zip(trace["observations"], trace["rewards"], trace["terminated"], trace["truncated"], strict=True)
    for (observation, *outcome), (wanted_observation, *wanted) in zip(steps, expected, strict=True):
        np.testing.assert_allclose(observation, wanted_observation, rtol=0, atol=tolerance)
        assert outcome == wanted


class Scripted:
    """A generator whose draws are given."""

    def __init__(self, draws):
        self.draws = iter(draws)

    def random(self):
        return next(self.draws)

    def normal(self, mean, deviation):
        assert (mean, deviation) == (0, 0.02)
        return next(self.draws)


@traces("nim")
def test_nim_follows_the_reference(trace):
    env = started("Nim")
    replies, piles = iter(trace["opponent_draws"]), [10, *trace["observations"]]
    faced = [pile - taken for pile, taken in zip(piles, trace["actions"], strict=False)]
    env.np_random = Scripted((next(replies) - 0.5) / min(3, pile) if pile in (1, 5, 9) else 0.5 for pile in faced)
    assert_follows(env, trace)


@traces("pong")
def test_pong_follows_the_reference(trace):
    env, start = started("Pong"), trace["start"]
    ball = [start[f"ball_{key}"] for key in ("x", "y", "vx", "vy")]
    env.unwrapped.state = [start["agent_top"] + 40, *ball, start["opponent_top"] + 40]
    env._elapsed_steps = start["steps_done"]
    assert_follows(env, trace, 1e-3)
    last_top = trace["checkpoints"][-1]["opponent_top"] if "checkpoints" in trace else trace["opponent_top"][-1]
    assert env.unwrapped.state[5] - 40 == last_top


@traces("maze")
def test_maze_follows_the_reference(trace):
    assert_follows(started("Maze", size=trace["size"]), trace)


@pytest.mark.parametrize("size", [3, 5])
def test_maze_has_the_reference_walls(size):
    table = started("Maze", size=size).unwrapped.P
    for cell, sides in enumerate(np.ravel(REFERENCE["maze"]["open_directions"][str(size)])):
        assert {side for action, side in enumerate("NSEW") if table[cell][action][0][1] != cell} == set(sides)


def test_maze_names_its_sizes():
    with pytest.raises(ValueError, match="size must be 3 or 5, not 4"):
        started("Maze", size=4)


@traces("navigation")
def test_navigation_follows_the_reference(trace):
    env = started("Navigation")
    state = env.unwrapped.state
    state[5:] = trace["start_pose"]
    navigation.scan(state, Scripted(trace["start_sensor_noise"] or [0] * 5))
    np.testing.assert_allclose(state[:5], trace["start_observation"], atol=1e-6)
    env.np_random = Scripted(np.ravel(trace["noise"] or [0] * 7 * len(trace["actions"])))
    assert_follows(env, trace, 1e-6)
    np.testing.assert_allclose(state[5:], trace["poses"][-1], atol=1e-6)


def test_navigation_starts_on_every_piece_of_the_centre_line():
    env, lines = started("Navigation"), set()
    for seed in range(100):
        env.reset(seed=seed)
        x, y, _ = env.unwrapped.state[5:]
        lines.add(("x", x) if x in (1.5, 10, 18.5) else ("y", y))
    assert lines == {(axis, place) for axis in "xy" for place in (1.5, 10, 18.5)}


def test_following_the_ball_scores_three_and_stays_in_bounds():
    env = started("Pong")
    for seed in range(5):
        (observation, _), total, done = env.reset(seed=seed), 0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(int(observation[2] > observation[0]))
            assert observation in env.observation_space
            total, done = total + reward, terminated or truncated
        assert total == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", IDS)
def test_gymnasiums_checker_passes(name):
    check_env(gym.make(name).unwrapped)


@pytest.mark.parametrize("name", IDS)
def test_frames_show_the_change(name):
    env = gym.make(name, render_mode="rgb_array")
    env.reset(seed=0)
    before = env.render()
    env.step(1)
    assert before.dtype == np.uint8 and before.shape[2] == 3
    assert (env.render() != before).any()
