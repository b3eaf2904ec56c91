import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.models.chat import estimate_tokens
from reflectrl.policy_search.llm.evidence import (
    count_successes,
    derive_tau,
    describe_episodes,
    median_index,
    shown_steps,
)
from reflectrl.rollouts.episodes import Episodes, Trajectory
from reflectrl.tasks.loading import load_task

CARTPOLE = load_task("CartPole")


@pytest.mark.parametrize(
    ("returns", "index"), [([10, 500, 480, 500, 20], 2), ([1, 2, 3, 4], 1), ([0, 1, 0, 1], 0), ([0.1, 0.7], 0)]
)
def test_the_median_episode(returns, index):
    assert median_index(returns) == index


def test_successes_allow_a_thousandth():
    assert count_successes([500, 499.5, 499.4], 500) == 2
    assert count_successes([-120.1, -120.2, -90], -120) == 2


def test_tau_lies_just_under_the_top_and_needs_a_spread():
    assert derive_tau(-100, -200, -150) == -105
    assert derive_tau(None, 0, 200) == 190
    assert derive_tau(None, -200, -200) is None


@given(st.integers(1, 2000), st.integers(1, 100))
def test_shown_steps_fill_the_room_and_include_the_last(length, room):
    steps = shown_steps(length, room)
    assert steps == sorted(set(steps)) and steps[0] >= 0 and steps[-1] == length - 1
    assert len(steps) == min(length, room)


@given(st.integers(1, 500), st.integers(600, 3000), st.sampled_from(["median", "mean", "three"]), st.booleans())
def test_evidence_fits_its_budget_and_shows_the_end(length, tokens, mode, full):
    observations = np.random.default_rng(length).normal(size=(length + 1, 4))
    observations[-1] = 1, 2, 3, 4
    path = Trajectory(observations, np.ones((length, 1)), np.ones(length), terminated=True)
    text = describe_episodes(Episodes(np.array([length]), np.array([length]), [path]), CARTPOLE, mode, tokens, full)
    assert estimate_tokens(text) <= tokens + 5
    assert f"\n{length - 1}: " in text and text.endswith("terminated it, at: 1, 2, 3, 4")
