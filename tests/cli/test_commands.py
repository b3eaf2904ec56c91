import json
import runpy
import subprocess
import sys

import gymnasium as gym
import pytest
from PIL import Image

SUMMARY_KEYS = {
    "task", "method", "model", "seed", "episodes", "steps", "model_calls", "prompt_tokens", "completion_tokens",
    "params", "search_return", "heldout_return", "heldout_ci", "found_by", "stop_reason",
}  # fmt: skip


@pytest.mark.slow
def test_search_eval_and_export_agree_with_gymnasium(cli):
    summary = cli("search", "MountainCar-v0", "--model", "none", "--episodes", 300, "--out", "run", "--json").json
    assert summary.keys() >= SUMMARY_KEYS
    assert cli("resume", "run", "--json").json == summary
    score = cli("eval", "run", "--episodes", 3, "--seed", 7, "--video", "car.gif", "--json").json
    assert Image.open("car.gif").n_frames > 20
    assert cli("export", "run", "--out", "policy.py").status == 0

    act, environment, steps = runpy.run_path("policy.py")["act"], gym.make("MountainCar-v0"), 0
    for seed in (7, 8, 9):
        (observation, _), over = environment.reset(seed=seed), False
        while not over:
            observation, _, terminated, truncated, _ = environment.step(act(observation))
            over, steps = terminated or truncated, steps + 1
    assert (score["mean_return"], score["episodes"], score["steps"]) == (-steps / 3, 3, steps)


@pytest.mark.slow
def test_a_chatty_environment_does_not_spoil_the_json(spawn, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium as gym\nprint('hello')\n"
        "def make(g):\n    print('made')\n    return gym.make('Pendulum-v1', g=g)\n"
    )
    small = "--model", "none", "--episodes", 20, "--max-steps", 5, "--heldout-episodes", 2
    process = spawn("search", "mine.py:make", "--env-kwargs", '{"g": 1}', *small, "--json")
    stdout, stderr = process.communicate()
    assert json.loads(stdout)["task"] == "mine.py:make" and "hello" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "CartPol", "--model", "none"], "Did you mean 'CartPole'"),
        (["search", "CartPole", "--method", "r2po", "--model", "none"], "needs a model"),
        (["search", "CartPole", "--method", "ppo"], "'method'"),
        (["search", "CartPole", "--episodes", "0"], "'episodes'"),
        (["search", "CartPole", "--model", "none", "--policy", "table"], "needs discrete"),
        (["search", "CartPole", "--env-kwargs", "g=1"], "JSON object"),
        (["search", "CartPole", "--model", "openai:m", "--base-url", "http://me:secret@127.0.0.1/v1"], "no key"),
        (["resume", "nowhere"], "holds no run"),
        (["eval", "nowhere"], "holds no run"),
        (["export", "nowhere"], "Check the path"),
        (["check", "nowhere.py:make"], "There is no file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, tmp_path, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr and "secret" not in outcome.stderr
    assert not list(tmp_path.rglob("*.json"))


def test_tasks_lists_the_catalogue(cli):
    assert len(cli("tasks", "--json").json) == 15
    assert "ready for search" in cli("check", "Nim").stdout


def test_help_loads_nothing_heavy():
    program = "import sys, reflectrl.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "scipy", "gymnasium", "numba", "torch", "openai", "transformers"} & set(loaded)


@pytest.mark.parametrize("method", ["r2po", "auto"])
@pytest.mark.slow
def test_a_short_demo_with_the_real_embedded_model(cli, method):
    model = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    options = ("--max-calls", 2, "--warmup", 2, "--json")
    summary = cli("search", "CartPole", "--method", method, "--model", model, *options).json
    assert summary["model_calls"] == summary["contribution"]["proposals"] == 2
    assert summary["completion_tokens"] > 20 and summary["heldout_return"] >= (490 if method == "auto" else 8)


def test_the_help_of_search_groups_every_flag_and_begins_with_the_few(cli):
    from reflectrl.policy_search.settings import SearchSettings

    text = cli("search", "--help").stdout
    assert all(f"--{name.replace('_', '-')}" in text for name in SearchSettings.model_fields if name != "task")
    assert "Other:" not in text, "Give the new flag a heading in SEARCH_HELP."
    assert text.index("To begin with") < text.index("--start") < text.index("R2PO and ProPS:") < text.index("--tau-c")
