"""The checks of an environment, and that a reported score is what the policy earns on a fresh instance."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import reflectrl
from reflectrl.rollouts.backends import RoutedBackend
from reflectrl.rollouts.check import history_helps, preflight
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.rollouts.scoring import play_verified

SEEDS = range(8)


def plain_returns(reference, policy):
    file, _, name = reference.rpartition(":")
    environment, returns = runpy.run_path(file)[name](), []
    for seed in SEEDS:
        observation, _ = environment.reset(seed=seed)
        returns.append(0.0)
        for _ in range(10):
            observation, reward, *_ = environment.step(policy.act(observation))
            returns[-1] += reward
    return returns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("normalised_observations", "wrapper NormalizeObservation"),
        ("normalised_rewards", "wrapper NormalizeReward"),
        ("centred", "wrapper RunningMean"),
        ("Worn", "change as they are used"),
    ],
)
def test_state_that_outlives_an_episode_is_named_and_kept_out_of_the_score(awkward, open_task, name, cause):
    under_test = open_task(awkward(name), max_steps=10)
    policy = under_test.policy([-1, 0])
    warnings = preflight(under_test.backend, under_test.task, policy.form)
    assert name == "Worn" or (cause in warnings[0] and "Remove the wrapper" in warnings[0])
    under_test.backend.evaluate([under_test.policy([0, 1])], range(20))
    episodes, [note] = play_verified(under_test.backend, under_test.task, policy, SEEDS)
    assert cause in note and episodes.returns.tolist() == pytest.approx(plain_returns(awkward(name), policy))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Unique", "shifting_lake"])
def test_check_says_that_two_instances_differ(awkward, name):
    Path("lakes").write_text("1")
    assert "Two instances" in reflectrl.check(awkward(name), max_steps=10)["warnings"][0]


def test_a_sound_simulator_gets_no_note_though_it_has_one_seat(awkward, open_task):
    under_test = open_task(awkward("Seat"), max_steps=10)
    policy = under_test.policy([-1, 0])
    assert preflight(under_test.backend, under_test.task, policy.form) == []
    episodes, notes = play_verified(under_test.backend, under_test.task, policy, SEEDS, record=True)
    assert notes == [] and episodes.returns.tolist() == plain_returns(awkward("Cart"), policy)


@pytest.mark.slow
def test_a_fast_back_end_that_parts_from_the_environment_is_not_believed(open_task):
    windy, calm = (
        open_task("CartPole", max_steps=30),
        open_task("CartPole", max_steps=30, kwargs={"sutton_barto_reward": True}),
    )
    policy = calm.policy(np.zeros(10))
    episodes, [note] = play_verified(RoutedBackend(calm.backend.general, windy.backend.fast), calm.task, policy, SEEDS)
    assert episodes.returns.tolist() == [-1] * 8 and "compiled back end" in note


@pytest.mark.slow
def test_check_suggests_memory_only_where_the_observation_hides_a_state(awkward):
    lagging, plain = (reflectrl.check(awkward(name), max_steps=40)["warnings"][0] for name in ("Lagging", "Cart"))
    assert "--policy program" in lagging and "no description" in plain


@pytest.mark.slow
def test_instances_that_differ_share_the_scored_episodes(awkward, open_task):
    under_test = open_task(awkward("Unique"), max_steps=10)
    episodes, [note] = play_verified(under_test.backend, under_test.task, under_test.policy([-1, 0]), [0, 0, 0])
    assert "Two instances" in note and "3 fresh instances" in note and len(set(episodes.returns)) == 3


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
