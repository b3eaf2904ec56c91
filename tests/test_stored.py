"""What a release stored opens in every later one. `stored/N` holds folders of format N, made with scripted models."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from pde import toy as lock
from prof import toy as point
from toy_tasks import guesser

import reflectrl
from reflectrl.runs.stored import FORMAT_VERSION, StoredRun

STORED = Path(__file__).with_name("stored")
# By format, the held-out return and the first parameter in `search`. Written out, so that a changed folder is noticed.
PINNED = {1: (429.2, -0.2573), 2: (429.2, -0.2573), 3: (500.0, -0.2036)}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(STORED / str(request.param), tmp_path / "stored")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        pytest.param("search", "Held-out return", marks=pytest.mark.slow),  # these two draw an animation
        pytest.param("unfinished", "scripted", marks=pytest.mark.slow),
        ("reward", "abs(next_obs[0])"),
        ("explore", "crack the lock"),
        ("train", "grpo"),
        ("study", "Nim"),
    ],
)
def test_every_folder_gives_a_report(stored, name, shown):
    assert shown in reflectrl.report(stored / name).read_text(encoding="utf-8")


def test_a_search_keeps_its_summary_and_its_policy(without_replays, stored):
    score, first_parameter = PINNED[StoredRun(stored / "search").record["format"]]
    result = reflectrl.resume(stored / "search")
    assert result.heldout_return == score and result.policy.params.tolist() == result.params
    assert result.params[0] == pytest.approx(first_parameter, abs=1e-4)
    assert f">{score:.4g}<" in reflectrl.report(result.folder).read_text(encoding="utf-8")
    assert reflectrl.evaluate(result.folder, episodes=5)["mean_return"] > 100


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("search", "The controller earns "),
        ("reward", "The reward's dominance score, from 0 to 1, is "),
        ("explore", 'Under "open the lock", the policy succeeds in '),
        ("train", "The model solves "),
    ],
)
def test_every_summary_prints_with_its_verdict_first(cli, stored, name, verdict):
    printed = cli("resume", stored / name).stdout
    assert printed.startswith(verdict) and printed.count("Spent: ") == 1


def test_an_unfinished_search_goes_on_without_repeating_a_call(stored):
    asked = []
    result = reflectrl.resume(stored / "unfinished", model=lambda messages: asked.append(1) or guesser(messages))
    assert (result.model_calls, len(asked)) == (6, 2)


@pytest.mark.slow
def test_the_other_jobs_results_load(stored, tmp_path):
    from transformers import AutoModelForCausalLM

    reward = runpy.run_path(stored / "reward/reward.py")["reward"]
    at_0, at_1, at_2 = (reward([0, 0], [0], [-distance, 0]) for distance in range(3))
    if StoredRun(stored / "reward").record["format"] < 3:
        assert at_2 == -2
    else:  # rescaled as it was for training
        assert at_0 - at_1 == pytest.approx(at_1 - at_2) and at_1 > at_2
    assert reflectrl.load_policy(stored / "reward").act([1.0, 0.0]).shape == (1,)
    assert lock.explore(tmp_path / "again", pool=stored / "explore").pool_size == 2
    assert AutoModelForCausalLM.from_pretrained(stored / "train/checkpoint").num_parameters() > 0


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_training_goes_on_from_a_checkpoint_whose_values_are_not_scaled(tmp_path):
    folder = shutil.copytree(STORED / "2/reward-unfinished", tmp_path / "reward")
    data = point.episodes(np.zeros(100), 0.8, np.random.default_rng(0))
    assert reflectrl.resume(folder, data=data, env=point.Point).heldout_return > -20


@pytest.mark.slow
def test_a_program_keeps_its_text_its_limits_and_its_earlier_result(tmp_path):
    folder = shutil.copytree(STORED / "2/program", tmp_path / "program")
    result = reflectrl.resume(folder)
    assert result.policy.describe() == result.program and result.constants == {"KP": 8.0, "KD": 50.0}
    assert reflectrl.load_policy(folder / "earlier/1").act([0.0, 0.0, 0.1, 0.0]) == 1
    score = reflectrl.evaluate(folder, episodes=3)
    assert (score["by_scenario"], score["violation_rate"]) == ({"plain": 40.0, "sparse": 0.0}, 0.0)
    assert "A PD loop on the angle." in reflectrl.report(folder).read_text(encoding="utf-8")


@pytest.mark.slow
def test_an_unfinished_search_for_a_program_goes_on_and_kept_replies_replay(tmp_path):
    folder = shutil.copytree(STORED / "2/program-unfinished", tmp_path / "program")
    resumed = reflectrl.resume(folder, model=lambda _: pytest.fail("The one call was paid for."))
    replies = f"replay:{STORED / '2/replies.json'}"
    replayed = reflectrl.search("CartPole-v1", policy="program", model=replies, episodes=20, out=tmp_path / "again")
    assert resumed.proposed_by == replayed.proposed_by == "search"


def test_a_run_opens_without_its_task_file_and_its_controllers_modules(tmp_path):
    folder = shutil.copytree(STORED / "3/own-files", tmp_path / "run")
    score = reflectrl.evaluate(folder, episodes=3)
    assert (score["by_scenario"], score["violation_rate"]) == ({"plain": 40.0, "sparse": 0.0}, 0.0)
    assert runpy.run_path(reflectrl.export(folder, out=tmp_path / "policy.py"))["act"]([0.0, 0.0, 0.1, 0.0]) == 1


def test_a_study_goes_on_from_the_runs_of_format_2(tmp_path):
    folder = shutil.copytree(STORED / "2/study", tmp_path / "study")
    (file := tmp_path / "s.toml").write_text('tasks = ["Nim"]\nmethods = ["random"]\nmodel = "none"')
    assert reflectrl.study(file, out=folder, episodes=20, heldout_episodes=5, dry_run=True).planned_episodes == 0
