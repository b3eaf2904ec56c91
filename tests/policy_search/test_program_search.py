"""`search --policy program` without a large model, from end to end."""

import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from toy_plants import Pipe, Store, play
from toy_tasks import Copycat

import reflectrl
from reflectrl import AskTell
from reflectrl.models.chat import Reply
from reflectrl.policy_search.candidate import Candidate, Outcome
from reflectrl.policy_search.designs.observer import HANDICAP
from reflectrl.policy_search.objective import Objective
from reflectrl.programs.constants import named_numbers
from reflectrl.runs.stored import StoredRun

PROPORTIONAL = "KP = 0.3\n\n\ndef act(obs, memory):\n    return 5 + KP * (obs[0] - obs[2])\n"


@pytest.fixture
def programs(search):
    return lambda task, **options: search(
        task, **{"policy": "program", "heldout_episodes": 30, "margins": "off"} | options
    )


def spent_by(folder):
    counts = {}
    for entry in StoredRun(folder).entries("evaluation"):
        for proposer, result in zip(entry["data"]["proposers"], entry["data"]["results"], strict=True):
            counts[proposer] = counts.get(proposer, 0) + len(result["returns"])
    return counts


@pytest.mark.slow
def test_a_short_program_beats_the_best_policy_without_memory(search, programs):
    found, plain = programs(Pipe(), episodes=400), search(Pipe(), episodes=400, heldout_episodes=30)
    assert found.heldout_return > 0.8 * plain.heldout_return
    short = found.summary.get("program_without_observer", found.summary["program"])
    assert "memory" in short.partition("memory):")[2]
    assert len(short.splitlines()) <= 25


class Swing(Pipe):
    """The heater drives a lightly damped oscillation, which a PID cannot damp through the dead time."""

    def advance(self, power):
        self.on_the_way.append(power)
        speed = self.speed if self.time else 0.0
        self.speed = 0.97 * speed + 0.3 * (320 + self.load + 2 * self.on_the_way.pop(0) - self.outlet)
        self.outlet += self.speed
        return -((self.outlet - self.setpoint) ** 2)


@pytest.mark.slow
def test_an_observer_that_wins_is_shown_beside_the_best_short_program(programs, tmp_path):
    found = programs(Swing(), episodes=100, heldout_episodes=10, out=tmp_path / "run").summary
    assert "Kalman" in found["program"] and "Kalman" not in found["program_without_observer"]
    assert found["heldout_return"] > 0.95 * found["without_observer"]["return"]
    assert "The best short program" in reflectrl.report(tmp_path / "run").read_text(encoding="utf-8")


def test_an_observer_ranks_above_a_short_program_only_if_it_costs_five_percent_less():
    short, near, far = (Candidate(None, outcomes={0: Outcome((value,))}) for value in (-100.0, -95.1, -94.9))
    objective = Objective(handicap=lambda each: HANDICAP * (each is not short))
    assert objective.ranked([near, short, far]) == [far, short, near]
    assert objective.lead(near, short, [0])[0] < 0 < objective.lead(far, short, [0])[0]


@pytest.mark.slow
def test_no_result_names_more_numbers_than_the_cap(programs, tmp_path):
    found = programs(Swing(), episodes=60, heldout_episodes=2, max_constants=5)
    assert 0 < len(named_numbers(found.summary["program"])) <= 5 and found.summary["proposed_by"] == "blocks"
    (tmp_path / "mine.py").write_text("SPARE = 1.0\n" + PROPORTIONAL)
    with pytest.raises(reflectrl.InputError, match="The start already has more"):
        programs(Pipe(), start=tmp_path / "mine.py", max_constants=1)


@pytest.mark.slow
def test_it_finds_a_schedule_and_one_seed_gives_one_result(programs):
    first, again = (programs(Store(), episodes=150) for _ in range(2))
    assert first.heldout_return > 12  # of about 16 that the prices allow
    assert first.summary["program"] == again.summary["program"]


@pytest.mark.slow
def test_it_balances_a_pole_without_velocities(programs):
    space = gym.spaces.Box(-5, 5, (2,))
    blind = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda seen: seen[[0, 2]], space)
    assert programs(blind, episodes=150, max_steps=100, heldout_episodes=10).heldout_return > 95


def test_a_finite_observation_gets_a_table_written_as_a_program(programs):
    found = programs(Copycat(), episodes=150, max_steps=5)
    assert found.heldout_return > 4.9
    assert found.summary["policy_class"] == "program"


@pytest.mark.parametrize("episodes", [3, 12, 50])
def test_the_smallest_budgets_give_a_program(programs, episodes):
    found = programs(Pipe(), episodes=episodes, heldout_episodes=2)
    assert found.episodes <= episodes
    assert found.summary["proposed_by"] == "blocks"


def test_a_start_gets_all_of_a_small_budget(programs, tmp_path):
    (tmp_path / "mine.py").write_text(PROPORTIONAL)
    programs(Pipe(), start=tmp_path / "mine.py", episodes=100, out=tmp_path / "run")
    assert not spent_by(tmp_path / "run").keys() & {"blocks", "probe"}


@pytest.mark.slow
def test_a_larger_budget_gives_a_start_the_memory_that_it_lacks(programs, tmp_path):
    (tmp_path / "mine.py").write_text(PROPORTIONAL)
    tuned, grown = (programs(Pipe(), start=tmp_path / "mine.py", episodes=episodes) for episodes in (100, 600))
    assert grown.heldout_return > 0.8 * tuned.heldout_return


@pytest.mark.slow
def test_returns_alone_are_enough(tmp_path):
    rig = Pipe()
    observation = gym.spaces.Box(np.array([320.0, -5, 320]), np.array([340.0, 5, 340]), dtype=np.float64)
    options = {"model": "none", "policy": "program", "episodes": 400, "heldout_episodes": 20, "out": tmp_path}
    with AskTell((observation, rig.action_space), **options) as session:
        for trial in session:
            session.tell([play(rig, trial.policy, seed).rewards.sum() for seed in trial.seeds])
    assert session.result.heldout_return > -75  # a constant command earns about -110


def test_the_embedded_model_picks_blocks_from_a_menu_that_its_schema_enforces(programs, tmp_path, monkeypatch):
    def complete(request):
        options = request.schema["properties"]["terms"]["items"]["enum"]
        assert all(f"- {each}\n" in request.messages[0]["content"] for each in options)
        return Reply(json.dumps({"terms": [each for each in options if "error" in each], "reason": "Track."}), 1, 1)

    model = SimpleNamespace(name="small", embedded=True, context_tokens=2048, sees_images=False, complete=complete)
    monkeypatch.setattr(reflectrl.models.adviser, "find_model", lambda *_: model)
    found = programs(Pipe(), model="local", episodes=60, out=tmp_path / "run")
    assert found.summary["contribution"]["episodes"] == spent_by(tmp_path / "run")["search"] > 0
