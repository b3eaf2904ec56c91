"""Under margins, a search returns a controller that survives a plant which differs from its simulator."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from toy_plants import Plant, Thermostat

import reflectrl
from reflectrl import AskTell, Batch, InputError, Proposer
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate, Disturbed, Outcome
from reflectrl.policy_search.margins import (
    LOAD,
    disturbance_penalty,
    good_reward_of,
    ringing,
    schedule,
    standing_effect,
)
from reflectrl.policy_search.objective import Objective
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.margins import Margins
from reflectrl.tasks.spaces import Layout

DELAY = "a delay of 1 step"


class Drift(Plant):
    """A level that integrates its command and a random push. A gain of 1 is best, but swings with any delay."""

    STEPS = 30
    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(-20, 20, (1,), np.float64)

    def __init__(self, late=False, load=0.0):
        self.late, self.load = late, load

    def begin(self, uniform):
        self.level = self.waiting = 0.0

    def observe(self):
        return [self.level]

    def advance(self, command):
        command, self.waiting = (self.waiting if self.late else command), command
        self.level += command + self.load + self.np_random.normal()
        return -(self.level**2)


def proportional(gain):
    return f"KP = {gain}\n\n\ndef act(obs, memory):\n    return -KP * obs[0]\n"


@pytest.fixture
def tune(search, tmp_path):
    def run(source, plant=None, **options):
        (tmp_path / "mine.py").write_text(source)
        options = {"episodes": 300, "heldout_episodes": 0, "tune_only": True} | options
        return search(plant or Drift(), start=tmp_path / "mine.py", **options)

    return run


def earned(policy, plant):
    total = 0.0
    for seed in range(20):
        observation, _ = plant.reset(seed=seed)
        policy.reset()
        for _ in range(plant.STEPS):
            observation, reward, *_ = plant.step(policy.act(observation))
            total += reward / 20
    return total


def episode(rewards):
    return Trajectory(np.zeros((len(rewards) + 1, 1)), np.zeros((len(rewards), 1)), np.array(rewards, float), False)


def test_margins_are_the_default_and_prevent_a_collapse(tune):
    safe = tune(proportional(0.05))
    best = Policy(safe.policy.form, [1.0])  # on the undisturbed plant
    ratio, best_ratio = (earned(each, Drift(late=True)) / earned(each, Drift()) for each in (safe.policy, best))
    assert ratio < 2 and best_ratio > 8 and earned(safe.policy, Drift()) > 1.8 * earned(best, Drift())
    assert safe.margins["gain"] == 1.5 and safe.episodes <= 300
    assert safe.search_return == pytest.approx(earned(safe.policy, Drift()), rel=0.25)


def test_the_result_is_not_worse_than_a_fragile_start_and_the_summary_says_why(tune):
    result = tune(proportional(1.0), heldout_episodes=30)
    assert result.start["gain_ci"][1] >= 0 and result.margins["decided_by"] == "start"
    said = " ".join(result.warnings)
    assert "not ahead of the start on the undisturbed plant" in said and f"With {DELAY}, its cost" in said


def test_limits_count_in_disturbed_episodes(tune):
    options = {"margins": "gain=1,delay=0", "limit": "abs(obs[0]) < 7", "episodes": 60}
    broken = tune("def act(obs, memory):\n    return -0.5 * obs[0]\n", **options)
    assert broken.margins["cases"][LOAD]["violations"] and f"With {LOAD}, it broke a limit" in " ".join(broken.warnings)
    outcomes = [
        Outcome((9.0,), violation=0.1),
        Outcome((5.0,), violation=3.0, disturbed=(Disturbed(LOAD, 0, 5, 1, 0, 3.0),)),
    ]
    ranked = [Candidate(None, outcomes={0: each}) for each in (*outcomes, Outcome((1.0,)))]
    assert Objective().ranked(ranked) == ranked[::-1]


@pytest.fixture
def play(search):
    """Play each program as it asks to be disturbed, on the same seeds."""

    def run(*programs, seeds=2):
        found = SimpleNamespace(candidates=[], spent=[])

        class Player(Proposer):
            def ask(self):
                self.seeds, found.objective = self.context.seeds.fresh(seeds), self.context.objective
                return self.tell(None)

            def tell(self, batch):
                found.spent.append(self.context.state.episodes)
                for source, how in programs[len(found.candidates) :]:
                    found.candidates.append(candidate := self.context.program(source))
                    return Batch([candidate], self.seeds, lambda played: played.returns.tolist(), disturbed=how)

        search(Drift(), method=[Player], policy="program", iterations=1, episodes=90, heldout_episodes=0)
        return found

    return run


def test_a_batch_can_ask_for_the_undisturbed_plant_or_to_see_one_case(play):
    found = play(*((proportional(0.5), how) for how in (False, True, DELAY)))
    (plain, full, late), objective = found.candidates, found.objective
    assert found.spent == [0, 2, 10, 14] and plain.digest == full.digest == objective.undisturbed(late).tolist()
    assert objective.cases(plain) == {} and objective.value(full) < objective.mean(full) == objective.value(plain)
    assert objective.cases(late) == pytest.approx({"undisturbed": np.mean(plain.digest), DELAY: np.mean(late.digest)})


def test_an_integrator_that_only_a_load_needs_is_worth_keeping(play):
    source = """def act(obs, memory):
    memory["sum"] = memory.get("sum", 0.0) + obs[0]
    return -0.4 * obs[0] - 0.06 * memory["sum"]
"""
    found = play((source, LOAD), (proportional(0.5), LOAD), seeds=8)
    (integrating, plain), objective = found.candidates, found.objective
    assert objective.mean(integrating) < objective.mean(plain) and objective.best([plain, integrating]) is integrating


class Brittle(Drift):
    def advance(self, command):
        if abs(self.level) > 7:
            raise OverflowError("the level is out of range")
        return super().advance(command)


def test_a_simulator_that_fails_only_when_disturbed_still_gives_a_result(tune):
    result = tune(proportional(1.0), Brittle(), margins="delay=4", episodes=40)
    assert result.margins["cases"]["a delay of 4 steps"]["cost_ratio"] > 10


@pytest.mark.usefixtures("simulator_in_this_process")
def test_scenarios_resume_and_a_later_search_inherits_the_margins(plant, search):
    options = {"start": "slow.py", "tune_only": True, "heldout_episodes": 2, "episodes": 70}
    whole = search("tank.toml", margins="gain=2", scenario=["a={}", 'b={"leak": 0.1}'], **options)
    assert whole.episodes == sum(each["data"]["episodes"] for each in StoredRun(whole.folder).entries("evaluation"))
    cut = shutil.copytree(whole.folder, plant / "cut", ignore=shutil.ignore_patterns("summary.json"))
    journal = next(cut.glob("*.jsonl"))
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:9]))
    assert reflectrl.resume(cut).summary == whole.summary
    assert search("tank.toml", **options | {"start": whole.folder, "episodes": 20}).margins["gain"] == 2


def test_a_run_that_was_stored_without_margins_goes_on_without_them(tune):
    folder = tune(proportional(0.5), margins="off", episodes=8).folder
    record = json.loads((folder / "run.json").read_text())
    del record["settings"]["margins"]
    (folder / "run.json").write_text(json.dumps(record))
    assert reflectrl.resume(folder, episodes=16, task=Drift()).margins is None


def test_margins_are_off_or_refused_where_they_have_no_meaning(search, tmp_path):
    options = {"episodes": 8, "heldout_episodes": 0}
    (tmp_path / "mine.py").write_text(proportional(1.0))
    assert search(Drift(), **options).margins is None
    assert search("Pendulum-v1", start=tmp_path / "mine.py", max_steps=5, **options).margins is None
    with pytest.raises(InputError, match="continuous commands"):
        search(Thermostat(), margins="on", **options)
    with (
        pytest.raises(InputError, match="On a rig"),
        AskTell(Drift(), margins=True, model="none", out=tmp_path / "rig") as rig,
    ):
        rig.ask()


def test_every_seed_has_more_gain_and_delay_and_any_three_have_every_case():
    rows = schedule(Margins())
    plays = [{row[seed % len(row)].name for row in rows} for seed in range(7, 10)]
    assert set.intersection(*plays) == {"1.5 times the gain", DELAY} and len(set.union(*plays)) == 4
    assert [[case.name for case in row] for row in schedule(Margins(1, 0, 0.1))] == [[LOAD, LOAD]]


def test_cost_and_the_standing_effect_of_a_load():
    assert good_reward_of(episode([-1, -2, -3])) == 0 and good_reward_of(episode([1, 1, 0.5])) == 1
    assert Disturbed(LOAD, 0, 2.5, 3).cost(1) == 0.5 and Disturbed(LOAD, 0, -6, 3).cost(0) == 6
    assert standing_effect(episode([-1, -1, -1]), episode([-9, -3, -1])) == 0
    assert standing_effect(episode([-1, -1, -1]), episode([-1, -1, -0.5])) == pytest.approx(1.5)
    assert standing_effect(episode([-1, -1, -1]), episode([-1])) is None


@given(st.lists(st.floats(0, 1e4), min_size=4, max_size=4), st.floats(0.01, 100), st.booleans())
def test_no_policy_gains_by_a_higher_cost_in_any_episode(costs, more, has_load):
    def score(plain, *disturbed):
        episodes = [Disturbed("", -each, -plain, 1) for each in disturbed]
        episodes[-1] = episodes[-1]._replace(standing=disturbed[-1] if has_load else None)
        return -plain - disturbance_penalty(episodes, 0)

    assert all(score(*(costs + step)) <= score(*costs) + 1e-9 for step in more * np.eye(4))


def test_a_standing_offset_outweighs_a_gain_in_cost_however_small_the_undisturbed_cost():
    def score(plain, delayed, standing):
        episodes = [Disturbed(DELAY, -delayed, -plain, 1), Disturbed(LOAD, -plain - standing, -plain, 1, standing)]
        return -plain - disturbance_penalty(episodes, 0)

    assert score(0.01, 5.0, standing=0.0) > score(0.01, 4.0, standing=40.0)


def test_a_wider_margin_may_lose_more_in_proportion():
    margins = [Margins(), Margins(1.5**2, 3), Margins(1.2, 50)]
    severities = [[row[0].severity for row in schedule(each)] for each in margins]
    assert np.allclose(severities, [[1, 1, 1], [2, 3, 1], [1, 6, 1]])
    near, far = Disturbed(DELAY, -20, -10, 1), Disturbed(DELAY, -40, -10, 1, severity=3)
    assert disturbance_penalty([near], 0) == disturbance_penalty([far], 0) == pytest.approx(2.4)


def test_a_limit_cycle_counts_against_a_policy_and_a_transient_does_not():
    def ringing_of(commands):
        episodes = (
            Trajectory(np.zeros((41, 1)), each[:, None], np.zeros(40), False) for each in (np.zeros(40), commands)
        )
        return ringing(*episodes, Layout.of(Box(-5.0, 5.0), "action"))

    cycle, transient = ringing_of(np.resize([2.0, -2.0], 40)), ringing_of(5.0 * (np.arange(40) < 10))
    assert (cycle, transient) == (pytest.approx(0.2), 0)
    penalties = [disturbance_penalty([Disturbed("", -10, -10, 40, ringing=each)], 0) for each in (cycle, transient)]
    assert penalties == [pytest.approx(6.8), 0]
