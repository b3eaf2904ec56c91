from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_tasks import GOOD_CARTPOLE, Setpoint, guesser, reply

from reflectrl import AskTell, InputError
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate, Outcome
from reflectrl.policy_search.objective import LimitPenalty, Objective
from reflectrl.policy_search.proposer import Batch, Proposer
from reflectrl.policy_search.selection import Selection
from reflectrl.runs.stored import StoredRun


class Doubler(Proposer):
    """Recommends and names its own candidates, as the built-in proposers do."""

    def __init__(self, context):
        self.context, self.waiting = context, []

    def adopt(self, incumbent):
        policy = Policy(incumbent.policy.form, 2 * incumbent.policy.params)
        self.waiting = [Candidate(policy, "doubler", parent=incumbent)]

    def ask(self):
        self.tried, self.waiting = self.waiting, []
        return Batch(self.tried, self.context.seeds.fresh(2), decisive=True) if self.tried else None

    def recommend(self):
        return self.tried


def test_a_proposer_that_recommends_for_itself_joins_the_race(search):
    result = search(Setpoint(), method=[Doubler, "auto"], model=lambda _: reply([-0.25, 0]), max_calls=1, episodes=60)
    assert result.params == [-2, 0]  # which settles in one step
    assert (result.proposed_by, result.refined_by, result.found_by) == ("search", ["doubler"], "doubler")


def test_a_proposal_that_nothing_improves_keeps_its_credit(search):
    result = search(Setpoint(), model=lambda _: reply([-2, 0]), episodes=280)
    assert (result.params, result.found_by, result.proposed_by, result.refined_by) == ([-2, 0], "search", "search", [])
    assert result.contribution["new_bests"] == 1


def test_a_critic_that_changes_nothing_has_found_nothing(search):
    result = search("CartPole", method="r2po", model=lambda _: reply(GOOD_CARTPOLE), iterations=1, warmup=0)
    assert (result.found_by, result.refined_by) == ("search", [])


@pytest.mark.parametrize("options", [{}, {"method": "ars"}, {"method": "props", "model": guesser, "rollouts": 2}])
@pytest.mark.slow
def test_a_budget_of_steps_is_kept_and_used(search, options):
    result = search("MountainCar", max_env_steps=30_000, heldout_episodes=0, **options)
    assert 24_000 < result.steps <= 30_000 and result.stop_reason == "max_env_steps"


def test_a_budget_of_steps_too_small_for_an_episode_is_refused(search):
    with pytest.raises(InputError, match="--max-env-steps"):
        search("MountainCar", max_env_steps=100)


def test_a_rig_that_reports_only_returns_survives_many_failures(tmp_path):
    rig, failures = Setpoint(), 0
    spaces = rig.observation_space, rig.action_space
    with AskTell(spaces, method="random", episodes=800, heldout_episodes=0, out=tmp_path) as session:
        for trial in session:
            gain = trial.policy.params[0]
            failures += gain > 0
            session.tell(None if gain > 0 else [-abs(gain + 2)] * len(trial.seeds))
    assert failures > 200 and session.result.params[0] == pytest.approx(-2, abs=0.3)


def test_a_rig_is_asked_for_each_scenario_and_for_what_the_limits_need(tmp_path):
    rig, asked = Setpoint(), set()
    options = {"limit": "info.load <= 0.5", "scenario": {"a": {}, "b": {}}, "episodes": 200, "heldout_episodes": 4}
    with AskTell((rig.observation_space, rig.action_space), model="none", out=tmp_path, **options) as session:
        with pytest.raises(InputError, match="whole episodes"):
            session.tell([0.0] * len(session.ask().seeds))
        for trial in session:
            asked.add(trial.scenario)
            push = trial.policy.act([0.0])
            episode = {"observations": [[0.0], [0.0]], "actions": [push], "rewards": push, "info": [{"load": push[0]}]}
            session.tell([episode] * len(trial.seeds))
    assert asked == {"a", "b"} and 0.3 < session.result.heldout_return <= 0.5


def test_a_seed_on_which_the_simulator_always_fails_costs_only_its_episodes(search):
    class Flaky(Setpoint):
        def reset(self, *, seed=None, options=None):
            if seed % 10 == 7:
                raise ArithmeticError("no convergence")
            return super().reset(seed=seed)

    result = search(Flaky(), episodes=600, policy="linear")
    assert result.heldout_return > -0.4
    assert any(
        None in one["returns"]
        for each in StoredRun(result.folder).entries("evaluation")
        for one in each["data"]["results"]
    )


def candidate_with(rows):
    return Candidate(None, "test", outcomes={seed: Outcome(row) for seed, row in enumerate(rows)})


def test_the_worst_scenario_is_the_one_with_the_lowest_mean():
    candidate = candidate_with([(0.0, 3.0), (6.0, 1.0)])
    assert (Objective().value(candidate), Objective(worst=True).value(candidate)) == (2.5, 2.0)


@pytest.mark.parametrize("penalised", [False, True])
def test_whoever_fails_more_ranks_lower_whatever_it_earns(penalised):
    objective, seeds = Objective(penalised=penalised), range(50)
    rash, careful = candidate_with([(9.0,)] * 50), candidate_with([(1.0,)] * 50)
    rash.outcomes[7], rash.fault = Outcome((1.0,), failed=1), "diverged"
    careful.outcomes[3] = Outcome((1.0,), violation=5.0)
    assert objective.ranked([rash, careful]) == [careful, rash] and not objective.reaches(rash, 0)
    assert objective.lead(rash, careful, seeds)[0] == -np.inf and objective.fitness([rash, careful]).argmax() == 1
    objective.failing_seeds.add(7)
    assert objective.best([careful, rash]) is rash


@pytest.mark.parametrize("others", [0, 1])
def test_the_best_finalist_is_not_crowded_out_by_the_start_and_a_trusted_one(others):
    best, trusted, start, *rest = (candidate_with([(value,)]) for value in [9.0, 2.0, 1.0, 5.0][: 3 + others])
    trusted.trusted, start.proposer = True, "start"
    selection = SimpleNamespace(_objective=Objective())
    assert Selection._better_half(selection, [trusted, start, best, *rest], [0]) == [best, trusted]


@pytest.mark.parametrize(("rival_worst", "wins"), [(1.0, True), (0.9, False)])
def test_a_trusted_finalist_with_rare_bad_episodes_loses_to_one_that_is_never_behind(rival_worst, wins):
    trusted = candidate_with([(value,) for value in [1.0] * 28 + [0.2] * 2])
    rival = candidate_with([(value,) for value in [rival_worst] + [1.0] * 29])
    trusted.trusted = True
    selection = SimpleNamespace(_objective=Objective())
    assert Selection._leads_clearly(selection, rival, trusted, list(range(30))) == wins


class Restless(Setpoint):
    """Any push costs."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -float(np.abs(action).sum()), *rest


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"method": "random", "episodes": 6}, "linear"),
        ({"method": "random", "episodes": 60, "policy": "mlp", "limit": "obs[0] < 99"}, "mlp"),
        ({"method": "props", "model": lambda _: reply([1, 1]), "iterations": 1, "rollouts": 2, "warmup": 0}, "linear"),
        ({"start": "busy.py", "episodes": 24}, "program"),
    ],
)
def test_no_result_is_worse_than_doing_nothing(search, tmp_path, monkeypatch, options, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "busy.py").write_text("def act(obs, memory):\n    return 1\n")
    result = search(Restless(), heldout_episodes=2, **options)
    assert (result.heldout_return, result.policy_class) == (0, kind) and result.episodes <= options.get("episodes", 6)


@given(st.lists(st.tuples(st.integers(-9, 9), st.sampled_from([0, 0, 1, 2, None])), min_size=1, max_size=8))
def test_results_rank_by_violation_and_fitness_follows_the_penalised_return(rows):
    objective, penalised = Objective(penalty=LimitPenalty(1)), Objective(penalised=True, penalty=LimitPenalty(1))
    batch = [
        Candidate(None, "test", failure="broke")
        if violation is None
        else Candidate(None, "test", outcomes={0: Outcome((value,), violation=violation, margins=(-violation or 1,))})
        for value, violation in rows
    ]
    fitness = dict(zip(batch, objective.fitness(batch), strict=True))
    ranked = [*penalised.ranked(batch), *(each for each in batch if each.failure)]
    assert np.isfinite([*fitness.values()]).all() and (np.diff([fitness[each] for each in ranked]) <= 0).all()
    assert [each.outcomes[0].violation for each in objective.ranked(batch)] == sorted(
        v for _, v in rows if v is not None
    )
