import json
from pathlib import Path

import numpy as np
import pytest
from toy_tank import STEPS, Tank, by_hand, proportional

import reflectrl
from reflectrl.evaluation.heldout import summarise
from reflectrl.evaluation.scorer import Played, Scorecard

pytestmark = pytest.mark.usefixtures("plant")
SMALL = {"model": "none", "episodes": 60, "heldout_episodes": 8}
FLAGS = ["--model", "none", "--episodes", 60, "--heldout-episodes", 8, "--out", "run"]


def seeds_of(result):
    return range(result.heldout_first_seed, result.heldout_first_seed + result.heldout_episodes)


def test_the_result_stands_beside_the_start_and_doing_nothing():
    scenario = {"tight": {}, "leaky": {"leak": 0.2, "heldout_only": True}}
    result = reflectrl.search("tank.toml", start="slow.py", scenario=scenario, **SMALL)

    def earned(act, reset=lambda: None):
        return [[reset() or by_hand(act, seed, leak=leak)[0] for seed in seeds_of(result)] for leak in (0, 0.2)]

    policy = result.policy
    ours, theirs = earned(policy.act, policy.reset), earned(proportional(0.5))
    assert list(result.heldout_by_scenario.values()) == pytest.approx(np.mean(ours, axis=1))
    assert result.start["gain"] == pytest.approx(np.mean(ours) - np.mean(theirs))
    assert result.doing_nothing["return"] == pytest.approx(np.mean(earned(proportional(0))))
    assert (result.heldout_length, result.heldout_terminated_rate, result.warnings) == (STEPS, 0, [])
    assert result.program == policy.describe() and list(result.constants.values()) == result.params


def test_the_first_line_says_that_the_limits_were_not_kept_and_the_parameters_are_exact(cli):
    printed = cli("search", "tank.toml", *FLAGS, "--limit", "level > 5").stdout
    assert printed.startswith('The limits were not kept: 8 of 8 episodes broke "level > 5".')
    assert reflectrl.load_policy("run").describe() in printed
    assert cli("eval", "run", "--episodes", 2, "--json").json["violation_rate"] == 1
    assert cli("eval", "run", "--episodes", 2, "--limit", "level < 99", "--json").json["violation_rate"] == 0


@pytest.mark.parametrize(("kwargs", "warning"), [({"jams": True}, "no better than doing"), ({"trips": True}, "early")])
def test_a_hollow_result_is_named(kwargs, warning):
    result = reflectrl.search(Tank(**kwargs), max_steps=STEPS, **SMALL)
    assert len(result.warnings) == 1 and warning in result.warnings[0]


def test_the_advice_on_the_start_puts_failed_episodes_before_the_return():
    def card(returns):
        return Scorecard(range(30), {"": Played(returns, [STEPS] * 30, terminated=[False] * 30)})

    careful, rash = card([-50.0 - each for each in range(30)]), card([None] * 10 + [-1.0] * 20)
    summary = summarise({"result": careful, "start": rash}, "mean")
    assert summary["start"]["failures"]["count"] == 10 and summary["start"]["gain_ci"][1] < 0
    assert [each[:38] for each in summary["warnings"]] == ["The start failed in 10 of 30 episodes,"]
    assert "fails more often. Keep the start" in summarise({"result": rash, "start": careful}, "mean")["warnings"][-1]


def test_a_slip_in_a_held_out_scenario_is_found_before_the_search():
    with pytest.raises(reflectrl.InputError, match=r"'far'.*lake"):
        reflectrl.search("tank.toml", scenario={"far": {"lake": 1, "heldout_only": True}}, out="run", **SMALL)
    assert not Path("run").exists()


def test_no_held_out_score_is_status_1(cli, plant):
    source = (plant / "tank.py").read_text().replace("self.doomed and self.level", "self.doomed")
    (plant / "tank.py").write_text(source.replace("self.doomed = ", "self.doomed = seed >= 10**9 or "))
    outcome = cli("search", "tank.toml", *FLAGS)
    assert outcome.status == 1 and outcome.stdout.startswith("There is no held-out score")


@pytest.mark.slow
def test_eval_says_when_the_simulator_has_changed(plant):
    run = reflectrl.search("tank.toml", **SMALL).folder
    assert reflectrl.evaluate(run, episodes=1)["warnings"] == []
    (plant / "tank.py").write_text((plant / "tank.py").read_text().replace("uniform(1, 3)", "uniform(1, 4)"))
    assert "source has changed" in reflectrl.evaluate(run, episodes=1)["warnings"][0]


def test_a_run_that_stopped_after_the_first_releases_held_out_entry_resumes_on_it():
    result = reflectrl.search("tank.toml", method="random", **SMALL)
    journal = result.folder / "journal.jsonl"
    entries = [json.loads(line) for line in journal.read_text().splitlines()]
    *kept, heldout = entries[: [entry["kind"] for entry in entries].index("heldout") + 1]
    old = {"proposers": ["random"], "results": [{"returns": [-0.5] * 8, "lengths": [STEPS] * 8, "failure": None}]}
    journal.write_text("".join(json.dumps(entry) + "\n" for entry in [*kept, heldout | {"data": old}]))
    (result.folder / "summary.json").unlink()
    assert reflectrl.resume(result.folder).heldout_return == -0.5
    assert "No steps were stored" in reflectrl.report(result.folder).read_text()
