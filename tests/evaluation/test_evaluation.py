import csv
import html

import numpy as np
import pytest
from scipy import stats
from toy_tank import STEPS, Tank, by_hand, proportional

import reflectrl
from reflectrl.evaluation import scorer

pytestmark = pytest.mark.usefixtures("plant")
TASK = ("--task", "tank.toml")


def test_a_file_is_scored_in_each_scenario_under_a_limit(cli):
    flags = ["--limit", "level <= 2.5", "--scenario", "tight={}", "--scenario", 'leaky={"leak": 0.3}']
    outcome = cli("eval", "slow.py", *TASK, *flags, "--episodes", 20, "--seed", 5, "--json")
    tight, leaky = ([by_hand(proportional(0.5), seed, leak=leak) for seed in range(5, 25)] for leak in (0, 0.3))
    broken = [seed for seed, (_, levels) in enumerate(tight, 5) if max(levels) > 2.5]
    score = outcome.json
    assert score["returns"] == pytest.approx([total for total, _ in tight + leaky])
    assert score["by_scenario"]["leaky"] == pytest.approx(np.mean([total for total, _ in leaky]))
    assert score["violations"]["seeds"] == broken != []
    assert score["violations"]["by_scenario"] == {"tight": len(broken), "leaky": 0}
    assert score["violations"]["margins"] == {"level <= 2.5": pytest.approx(2.5 - max(max(path) for _, path in tight))}
    assert score["violation_rate"] == len(broken) / 40 < score["violations"]["upper_bound"]
    assert f"The limits were not kept: {len(broken)} of 40 episodes" in outcome.stderr


@pytest.mark.slow
def test_a_trace_has_every_step_and_its_text_stays_text(cli):
    flags = ["--limit", "info.flow < 1", "--scenario", "+leak={}", "--episodes", 2, "--trace", "out/steps.csv"]
    score = cli("eval", "slow.py", *TASK, *flags, "--json").json
    with open("out/steps.csv", newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    assert [(row["seed"], row["t"]) for row in rows] == [(seed, str(t + 1)) for seed in "01" for t in range(STEPS)]
    assert sum(float(row["reward"]) for row in rows) == pytest.approx(sum(score["returns"]))
    assert [float(row["next_level"]) for row in rows[:STEPS]] == by_hand(proportional(0.5), 0)[1]
    assert (rows[0]["scenario"], rows[0]["level"], rows[0]["info.flow"]) == ("'+leak", "0.0", rows[0]["valve"])


def test_failed_episodes_are_counted_and_earn_what_the_user_says():
    options = {"task": "tank.toml", "env_kwargs": {"fails_every": 10}, "episodes": 20}
    finished = [by_hand(proportional(0.5), seed)[0] for seed in range(20) if seed % 10 != 9]
    score = reflectrl.evaluate("slow.py", **options)
    assert (score["failures"]["count"], score["failures"]["seeds"], score["returns"][9]) == (2, [9, 19], None)
    assert score["mean_return"] == pytest.approx(np.mean([*finished, min(finished), min(finished)]))
    assert "2 of 20 episodes" in score["warnings"][0] and "solver diverged" in score["warnings"][0]
    priced = reflectrl.evaluate("slow.py", **options, failure_return=-50)
    assert priced["mean_return"] == pytest.approx(np.mean([*finished, -50, -50]))


class Brittle(Tank):
    """Its solver diverges when the valve opens fully."""

    def step(self, action):
        if action[0] >= 1:
            raise ArithmeticError("the solver diverged")
        return super().step(action)


@pytest.mark.parametrize("seed", [0, 4])  # from 4, the first three episodes fail
def test_a_failed_episode_has_not_kept_the_limits_and_loses_whatever_it_is_said_to_earn(plant, seed):
    (plant / "timid.py").write_text("def act(obs, memory):\n    return 0.01\n")
    options = {"task": Brittle(), "max_steps": STEPS, "episodes": 30, "seed": seed, "limit": "obs[0] < 99"}
    result = reflectrl.compare("slow.py", "timid.py", **options, failure_return=0)
    failed = sum(Tank().reset(seed=each)[0][1] >= 2 for each in range(seed, seed + 30))
    assert result["a"]["violations"]["count"] == result["a"]["failures"]["count"] == result["losses"] == failed
    assert result["a"]["violations"]["upper_bound"] > failed / 30 and result["difference"] > 0
    assert result["verdict"].startswith("timid.py is better: it fails less often")


@pytest.mark.parametrize(("period", "bound"), [(1, 0.95), (5, 0.4507)])
def test_identical_episodes_count_once(period, bound):
    class Repeating(Tank):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed % period)

    options = {"task": Repeating(), "max_steps": STEPS, "episodes": 40}
    score = reflectrl.evaluate("slow.py", **options, limit="obs[0] < 99")
    assert score["violations"]["upper_bound"] == score["sample"]["may_miss"] == pytest.approx(bound, abs=1e-4)
    assert "Identical episodes count once" in score["warnings"][0]
    many, few = (reflectrl.compare("fast.py", "slow.py", **options | {"episodes": count}) for count in (40, period))
    assert many["ci"] == pytest.approx(few["ci"]) and many["a"]["ci"] == pytest.approx(few["a"]["ci"])
    assert period > 1 or many["verdict"].startswith("fast.py is better")


def test_the_summary_says_what_may_have_been_missed_and_which_limit_never_applied(cli):
    printed = cli("eval", "slow.py", *TASK, "--limit", "t <= 500 or level < 0").stdout
    assert printed.startswith('The limit "t <= 500 or level < 0" never applied') and "at most" not in printed
    assert "100 seeds; an event that comes in under 2.95% of episodes may have been missed" in printed


def test_recording_in_batches_changes_nothing(monkeypatch):
    options = {"task": Tank(), "episodes": 50, "limit": "obs[0] < 2.5", "max_steps": STEPS}
    whole = reflectrl.compare("slow.py", "fast.py", **options)
    monkeypatch.setattr(scorer, "RECORDED_VALUES", 1)
    assert reflectrl.compare("slow.py", "fast.py", **options) == whole


def test_pairing_shows_a_win_that_separate_intervals_hide(cli):
    result = cli("compare", "fast.py", "slow.py", *TASK, "--episodes", 15, "--json").json
    fast, slow = ([by_hand(proportional(gain), seed)[0] for seed in range(15)] for gain in (0.6, 0.5))
    assert result["difference"] == pytest.approx(np.mean(fast) - np.mean(slow))
    assert result["ci"] == pytest.approx(stats.ttest_rel(fast, slow).confidence_interval())
    assert result["a"]["ci"][0] < result["b"]["ci"][1]
    assert (result["episodes"], result["wins"], result["losses"]) == (15, 15, 0)
    assert result["verdict"].startswith("fast.py is better")


def test_the_verdict_puts_limits_before_returns(cli):
    flags = ["--limit", "t > 1 or valve <= 0.5 * level_setpoint", "--scenario", "a={}", "--scenario", "b={}"]
    printed = cli("compare", "fast.py", "slow.py", *TASK, *flags, "--episodes", 15).stdout
    assert printed.startswith("slow.py is better: it keeps the limits, which fast.py breaks")
    assert "worst of each" in printed


def test_a_policy_ties_with_itself():
    result = reflectrl.compare("slow.py", "slow.py", task=Tank(), episodes=3, max_steps=STEPS)
    assert (result["difference"], result["ties"]) == (0, 3) and "no clear difference" in result["verdict"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "slow.py"], "--task"),
        (["eval", "slow.py", *TASK, "--limit", "levl < 1"], "Did you mean 'level'"),
        (["eval", "slow.py", *TASK, "--limit", "info.flux < 1"], "flow"),
        (["eval", "slow.py", *TASK, "--scenario", 'wet={"lake": 1}'], "lake"),
        (["eval", "slow.py", *TASK, "--trace", "tank.py"], "ends in .csv"),
        (["compare", "slow.py", "nowhere", *TASK], "holds no run"),
        (["report", "slow.py", "fast.py", "slow.py", *TASK], "in pairs"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr


@pytest.mark.slow
def test_a_report_plays_from_the_seed_that_it_is_given():
    options = {"task": "tank.toml", "episodes": 2, "seed": 5}
    assert "from the seeds 5 to 6" in reflectrl.report("slow.py", **options).read_text(encoding="utf-8")
    verdict = reflectrl.compare("slow.py", "fast.py", **options)["verdict"]
    assert verdict in html.unescape(reflectrl.report("slow.py", "fast.py", **options).read_text(encoding="utf-8"))
