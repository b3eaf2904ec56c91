import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy_tasks import Setpoint

from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate, Outcome
from reflectrl.policy_search.numeric.coordinates import Scales
from reflectrl.policy_search.numeric.evolution import Cma
from reflectrl.policy_search.numeric.portfolio import Comparer, Member
from reflectrl.policy_search.numeric.screening import relevant_inputs
from reflectrl.policy_search.objective import Objective
from reflectrl.policy_search.scheduler import Rival, next_due
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.spaces import Layout

COMPARER = Comparer(Objective(), range(4))
LUCK = np.array([30.0, -30, 10, -10])  # of each seed, for every policy alike


def answer(score, noise=0.0):
    returns = score + LUCK + noise * np.array([1, -1, -1, 1])
    return Candidate(None, "cma", outcomes={seed: Outcome((value,)) for seed, value in enumerate(returns)})


def member(*scores, noise=0.0):
    """With an answer after each doubling of its episodes."""
    return Member(None, [(0.01 * 2**at, answer(score, noise * (-1) ** at)) for at, score in enumerate(scores)])


def test_a_member_that_gains_fast_outranks_one_that_has_stalled_a_little_higher():
    stalled, rising, far_behind = member(0, 10, 10), member(0, 4, 8), member(0, 1, 4)
    assert COMPARER.ranked([far_behind, stalled, rising]) == [rising, stalled, far_behind]


def test_a_lead_within_the_noise_changes_no_rank():
    first, lucky = member(10, 10), member(11, 12, noise=5)
    assert COMPARER.ranked([first, lucky]) == [first, lucky]


def test_a_lead_is_clear_only_if_it_exceeds_the_noise_that_the_seeds_do_not_share():
    assert COMPARER.lead(answer(12), answer(10))[0] > 0 > COMPARER.lead(answer(12, noise=5), answer(10))[0]


def test_each_rank_gets_a_quarter_of_the_episodes_of_the_one_above():
    rivals, turns = [Rival() for _ in range(3)], [0, 0, 0]
    for _ in range(2100):
        rank = rivals.index(next_due(rivals))
        rivals[rank].charge(1.0, rank)
        turns[rank] += 1
    assert turns == pytest.approx([1600, 400, 100], abs=2)


def test_doing_nothing_plays_first_and_both_optimisers_share_the_end(search):
    run = StoredRun(search(Setpoint(), episodes=600, policy="linear").folder)
    played = [entry["data"]["proposers"] for entry in run.entries("evaluation")]
    samples = [name for batch in played if len(batch) >= 8 for name in batch]
    late = samples[samples.index("nes") :]
    assert played[0] == ["idle"] and set(late) == {"cma", "nes"}


@pytest.mark.slow
def test_a_target_that_is_out_of_reach_changes_nothing(search):
    plain, aiming = (search(Setpoint(), episodes=400, policy="linear", target=target) for target in (None, 5))
    assert plain.params == aiming.params


@pytest.mark.parametrize("bound", [1e6, np.inf])
def test_the_scale_of_the_actions_is_learnt(search, bound):
    task = Setpoint()
    task.action_space = spaces.Box(-bound, bound, (1,), np.float64)
    result = search(task, episodes=400, policy="linear")
    assert result.heldout_return > -0.3  # idle: -4


class SpareSensors(gym.Env):
    """The first reading must follow the last. The rest are noise."""

    observation_space, action_space = spaces.Box(-9, 9, (60,), np.float64), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.readings, self.time = self.np_random.uniform(-1, 1, 60), 0
        return self.readings, {}

    def step(self, action):
        level, *_, wanted = self.readings
        self.readings = np.r_[level + 0.5 * action, self.np_random.uniform(-1, 1, 58), wanted]
        self.time += 1
        return self.readings, -((self.readings[0] - wanted) ** 2), False, self.time >= 8, {}


@pytest.mark.slow
def test_inputs_that_do_not_matter_get_no_weight(search):
    result = search(SpareSensors(), episodes=600, policy="linear")
    assert result.heldout_return > -0.5 and np.flatnonzero(result.params[:60]).tolist() == [0, 59]  # idle: -5.3


@pytest.mark.parametrize("seed", range(3))
def test_every_input_stays_where_the_reward_is_unexplained(seed):
    random = np.random.default_rng(seed)
    states, actions = random.normal(size=(400, 30)), random.normal(size=(400, 1))
    steps = {"states": states, "changes": np.c_[actions, random.normal(size=(400, 29))], "actions": actions}
    assert np.flatnonzero(relevant_inputs([steps | {"rewards": -(states[:, 0] ** 2)}])).tolist() == [0]
    assert relevant_inputs([steps | {"rewards": random.random(400) < 0.05}]).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_folded_step_acts_on_standardised_inputs_and_halves_of_the_range(seed):
    random = np.random.default_rng(seed)
    form = choose_form(Layout.of(spaces.Box(-1e4, 1e4, (3,)), "observation"), Layout.of(spaces.Box(10, 20), "action"))
    mean, deviation, step, inputs = random.normal(size=3), random.uniform(0.1, 9, 3), *random.normal(0, 0.3, (2, 4))
    scales = Scales.of(form).updated([{"mean": mean, "variance": deviation**2}])
    action = Policy(form, scales.middle(form) + scales.fold(form, step)).step({}, mean + deviation * inputs[:3])
    assert action == pytest.approx(15 + 5 * (step[:3] @ inputs[:3] + step[3]) / 2)


@pytest.mark.slow
def test_cma_goes_on_long_after_it_has_converged():
    strategy, centre, nearest = Cma(2, 12, 1.0, np.random.default_rng(0)), np.ones(2), np.inf
    for _ in range(1500):
        centre = centre + strategy.tell(-np.square(centre + strategy.ask(0.0)).sum(axis=1))
        nearest = min(nearest, np.abs(centre).max())
    assert nearest < 1e-6 and np.isfinite(centre).all()
