"""Each method learns, and `auto` uses a model well. benchmarks/auto_checks.py has the averages over many seeds."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy_tasks import GOOD_CARTPOLE, Copycat, Setpoint, guesser, prompt_of, reply

from reflectrl.runs.stored import StoredRun


@pytest.mark.parametrize(
    ("task", "episodes", "good"),
    [
        ("CartPole", 600, 490),
        ("FrozenLake", 1000, 0.68),
        ("Nim", 300, 1),
        ("Maze", 300, 0.96),
    ],
)
@pytest.mark.slow
def test_auto_learns_and_one_seed_gives_one_result(search, task, episodes, good):
    result = search(task, episodes=episodes, heldout_episodes=1000)
    assert result.heldout_return >= good and result.episodes <= episodes
    first, second = (search(task, episodes=200, heldout_episodes=10) for _ in range(2))
    assert first.summary == second.summary


@pytest.mark.parametrize("method", ["random", "cma", "ars"])
@pytest.mark.parametrize(("task", "episodes", "good"), [("CartPole", 2000, 400), (Copycat(), 800, 4.9)])
@pytest.mark.slow
def test_each_baseline_learns_and_one_seed_gives_one_result(search, method, task, episodes, good):
    result = search(task, method=method, episodes=episodes)  # chance: 22 and 1.7; `random` needs this many
    assert result.heldout_return > good and result.found_by == method
    first, second = (search(task, method=method, episodes=100, heldout_episodes=10) for _ in range(2))
    assert first.summary == second.summary


@pytest.mark.parametrize("units", [{}, {"unit": 1e-6, "force": 1e4}, {"unit": 1e3, "centre": 1e6, "force": 1e-3}])
@pytest.mark.slow
def test_the_units_of_a_task_do_not_matter(search, units):
    assert search(Setpoint(**units), episodes=600, policy="linear").heldout_return > -0.3  # idle: -4; perfect: -0.125


class Mixer(Setpoint):
    """Each kind of action must follow the sign of a level, which a category flips for none of them."""

    def __init__(self):
        self.observation_space = spaces.Dict(level=spaces.Box(-1e3, 1e3), shift=spaces.Discrete(2, start=3))
        self.action_space = spaces.Tuple([spaces.Discrete(2, start=-1), spaces.MultiBinary(1), spaces.Box(10, 20)])

    def observe(self):
        return {"shift": 3 + self.time % 2, "level": np.float32([self.error / 100])}

    def step(self, action):
        high = self.error > 0
        reward = (action[0] == high - 1) + float(action[1][0] == high) - abs(action[2][0] - 12) / 5
        self.error, self.time = self.np_random.uniform(-1, 1), self.time + 1
        return self.observe(), reward, False, self.time >= 4, {}


@pytest.mark.slow
def test_nested_spaces_are_learnt(search):
    assert search(Mixer(), episodes=1200, policy="linear").heldout_return > 7  # of 8


@pytest.mark.slow
def test_the_planner_learns_from_trajectories_when_the_table_is_out_of_reach(search):
    class Sealed(gym.Env):
        def __init__(self):
            lake = gym.make("FrozenLake-v1", map_name="8x8", is_slippery=False)
            self.observation_space, self.action_space = lake.observation_space, lake.action_space
            self.reset, self.step = lake.reset, lake.step

    result = search(Sealed(), target=1, max_steps=100)
    assert (result.heldout_return, result.found_by, result.stop_reason) == (1, "planner", "target")


@pytest.mark.parametrize("episodes", [1, 5, 9, 40])
@pytest.mark.parametrize("method", ["auto", "cma", "ars", "random"])
@pytest.mark.slow
def test_a_tiny_budget_is_kept_and_still_gives_a_policy(search, method, episodes):
    for task in ("CartPole", "Nim"):
        result = search(task, method=method, model=guesser, episodes=episodes, heldout_episodes=2)
        assert result.episodes <= episodes and result.heldout_return is not None


def test_a_small_table_is_learnt(search):
    assert search(Copycat(), episodes=300, heldout_episodes=10).heldout_return > 4.9  # chance: 1.7


def test_the_model_moves_first_and_the_critic_is_skipped_at_the_target(search):
    result = search("CartPole", model=lambda _: reply(GOOD_CARTPOLE))
    assert (result.found_by, result.stop_reason, result.model_calls) == ("search", "target", 1)
    assert result.contribution == {"proposals": 1, "episodes": result.episodes, "new_bests": 1, "all_new_bests": 1}


def test_a_poor_opening_move_earns_the_model_no_credit(search):
    assert search("CartPole", model=lambda _: reply([0] * 10), policy="linear").contribution["new_bests"] == 0


def test_a_nearly_right_proposal_is_refined_at_once(search):
    result = search(Setpoint(), model=lambda _: reply([-1.8, 0]), max_calls=1, episodes=300, policy="linear")
    played = [name for each in StoredRun(result.folder).entries("evaluation") for name in each["data"]["proposers"]]
    assert played.index("nes") < 100  # without a proposal, the refiner begins after 180 episodes
    assert result.heldout_return > -0.3


@pytest.mark.slow
def test_a_fruitless_model_is_asked_less_and_less_and_gets_a_tenth_of_the_episodes_at_most(search):
    result = search("MountainCar", model=guesser, policy="linear", heldout_episodes=0)
    assert 0 < result.contribution["episodes"] <= 0.1 * result.episodes
    run = StoredRun(result.folder)
    asked_at = [each["data"]["episodes"] for each in run.entries("iteration") if each["data"]["proposer"] == "search"]
    waits = np.diff(asked_at)  # a new incumbent starts a wait again, so each can be longer than its due
    assert result.model_calls <= 20 and len(waits) >= 2 and all(waits >= 150 * 2 ** np.arange(len(waits)))
    assert result.found_by not in ("search", "critic")
    last = {each["data"]["role"]: prompt_of(each["data"]["messages"]) for each in run.entries("call")}
    assert "standard deviation: position" in last["search"] and "Median episode" in last["critic"]


@pytest.mark.slow
def test_policies_that_break_the_simulation_are_avoided(search):
    class Fragile(Setpoint):
        def step(self, action):
            if action[0] > 0.8:
                raise FloatingPointError("diverged")
            return super().step(action)

    assert search(Fragile(), episodes=600, heldout_episodes=10).search_return > -1.5
