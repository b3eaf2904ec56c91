"""What a release stored opens in every later one. `stored/N` holds folders of format N, made with scripted models."""

import runpy
import shutil
from pathlib import Path

import pytest
from prompt_exploration import toy as lock
from toy_tasks import guesser
from transformers import AutoModelForCausalLM

import reflectrl
from reflectrl.runs.stored import FORMAT_VERSION

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(STORED / str(request.param), tmp_path / "stored")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("search", "429.2"),
        ("unfinished", "scripted"),
        ("reward", "abs(next_obs[0])"),
        ("explore", "crack the lock"),
        ("train", "grpo"),
        ("study", "Nim"),
    ],
)
def test_every_folder_gives_a_report(stored, name, shown):
    assert shown in reflectrl.report(stored / name).read_text(encoding="utf-8")


def test_a_search_keeps_its_summary_and_its_policy(stored):
    result = reflectrl.resume(stored / "search")
    assert result.heldout_return == 429.2 and result.policy.params.tolist() == result.params
    assert reflectrl.evaluate(result.folder, episodes=5)["mean_return"] > 100


def test_an_unfinished_search_goes_on_without_repeating_a_call(stored):
    asked = []
    result = reflectrl.resume(stored / "unfinished", model=lambda messages: asked.append(1) or guesser(messages))
    assert (result.model_calls, len(asked)) == (6, 2)


def test_the_other_jobs_results_load(stored, tmp_path):
    assert runpy.run_path(stored / "reward/reward.py")["reward"]([0, 0], [0], [-2, 0]) == -2
    assert reflectrl.load_policy(stored / "reward").act([1.0, 0.0]).shape == (1,)
    assert lock.explore(tmp_path / "again", pool=stored / "explore").pool_size == 2
    assert AutoModelForCausalLM.from_pretrained(stored / "train/checkpoint").num_parameters() > 0
