"""A reported score is what the policy earns on a fresh instance of the user's own environment."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import reflectrl
from reflectrl.rollouts.backends import RoutedBackend
from reflectrl.rollouts.check import preflight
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


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("normalised_observations", "wrapper NormalizeObservation"),
        ("normalised_rewards", "wrapper NormalizeReward"),
        ("centred", "wrapper RunningMean"),
        ("Worn", "change as they are used"),
    ],
)
def test_state_that_outlives_an_episode_is_named_and_kept_out_of_the_score(awkward, bench, name, cause):
    under_test = bench(awkward(name), max_steps=10)
    policy = under_test.policy([-1, 0])
    warnings = preflight(under_test.backend, under_test.task, policy.form)
    assert name == "Worn" or (cause in warnings[0] and "Remove the wrapper" in warnings[0])
    under_test.backend.evaluate([under_test.policy([0, 1])], range(20))
    episodes, [note] = play_verified(under_test.backend, under_test.task, policy, SEEDS)
    assert cause in note and episodes.returns.tolist() == pytest.approx(plain_returns(awkward(name), policy))


@pytest.mark.parametrize("name", ["Unique", "shifting_lake"])
def test_check_says_that_two_instances_differ(awkward, name):
    Path("lakes").write_text("1")
    assert "Two instances" in reflectrl.check(awkward(name), max_steps=10)["warnings"][0]


def test_a_sound_simulator_gets_no_note_though_it_has_one_seat(awkward, bench):
    under_test = bench(awkward("Seat"), max_steps=10)
    policy = under_test.policy([-1, 0])
    assert preflight(under_test.backend, under_test.task, policy.form) == []
    episodes, notes = play_verified(under_test.backend, under_test.task, policy, SEEDS, record=True)
    assert notes == [] and episodes.returns.tolist() == plain_returns(awkward("Cart"), policy)


def test_a_fast_back_end_that_parts_from_the_environment_is_not_believed(bench):
    windy, calm = bench("CartPole", max_steps=30), bench("CartPole", max_steps=30, kwargs={"sutton_barto_reward": True})
    policy = calm.policy(np.zeros(10))
    episodes, [note] = play_verified(RoutedBackend(calm.backend.general, windy.backend.fast), calm.task, policy, SEEDS)
    assert episodes.returns.tolist() == [-1] * 8 and "compiled back end" in note


def test_check_suggests_memory_only_where_the_observation_hides_a_state(awkward):
    lagging, plain = (reflectrl.check(awkward(name), max_steps=40)["warnings"][0] for name in ("Lagging", "Cart"))
    assert "--policy program" in lagging and "no description" in plain


def test_instances_that_differ_share_the_scored_episodes(awkward, bench):
    under_test = bench(awkward("Unique"), max_steps=10)
    episodes, [note] = play_verified(under_test.backend, under_test.task, under_test.policy([-1, 0]), [0, 0, 0])
    assert "Two instances" in note and "3 fresh instances" in note and len(set(episodes.returns)) == 3
