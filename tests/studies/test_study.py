import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from loopback_ray import run_on_cluster
from mock_server import Hang, MockServer, Status

from reflectrl.models.settings import ModelSettings
from reflectrl.studies.dispatch import SharedBudget
from reflectrl.studies.grid import StudySettings
from reflectrl.studies.report import report
from reflectrl.studies.study import study

SMALL = 'tasks = ["Nim"]\nseeds = [0, 1]\nepisodes = 30\nrollouts = 4\nheldout_episodes = 10\n'
# With an argument, CartPole has no kernel, whose compiling would be most of a new worker's time.
POLE = '{ task = "CartPole", env_kwargs = { sutton_barto_reward = false }, max_steps = 40, warmup = 0 }'
R2PO = SMALL.replace('"Nim"', POLE) + 'methods = ["r2po"]\n'  # three iterations, so six calls a run
WITH_LIMITS = """
tasks = ["tank.toml"]
methods = [{ method = "auto", start = "slow.py", robust = ["mean", "worst"] }, "ppo"]
model = "none"
episodes = 20
heldout_episodes = 4
workers = 1
limit = ["level <= 9", "level >= 8"]
scenario = { tight = {}, leaky = { leak = 0.2 } }
"""
FAULTY = """
import os
from gymnasium.envs.classic_control import CartPoleEnv

class Raising(CartPoleEnv):
    def step(self, action):
        return 1 / 0

class Crashing(CartPoleEnv):
    def step(self, action):
        os._exit(9)
"""


def test_a_study_writes_its_tables_and_resumes_without_a_call(study_file, out, results, guesser):
    file, events = study_file(SMALL + 'methods = ["r2po", {method = "random", label = "=1+1"}]'), []
    first = study(file, out=out, model=guesser, callback=events.append)
    assert (first.finished, first.model_calls) == (4, 12)
    assert (events[0].kind, events[0].data["calls"], events[0].data["episodes"]) == ("plan", 12, 120)
    rows = results()
    assert [(row["task"], row["method"], row["seed"]) for row in rows] == [
        ("Nim", method, seed) for method in ("r2po", "random") for seed in "01"
    ]
    assert all(-1 <= float(row["heldout_return"]) <= 1 and int(row["episodes"]) <= 30 for row in rows)
    assert rows[2]["label"] == "'=1+1"
    for name in ("tables.md", "tables.tex", "report.html"):
        assert "Model: python:guess" in (out / name).read_text(encoding="utf-8")

    page = (out / "report.html").read_bytes()
    assert study(file, out=out, model=guesser, callback=events.append).model_calls == 12
    assert [event.data["calls"] for event in events if event.kind == "plan"] == [12, 0]
    assert results() == rows
    assert report(out).read_bytes() == page


def test_an_edited_study_reuses_only_the_runs_that_still_match(study_file, out, results, guesser, caplog):
    study(study_file(R2PO), out=out, model=guesser, seeds=[0])
    assert study(study_file(R2PO), out=out, model=guesser).model_calls == 12
    assert len(list((out / "runs").iterdir())) == 2
    study(study_file(R2PO), out=out, model=guesser, episodes=20)
    assert all(int(row["episodes"]) <= 20 for row in results())
    assert "2 runs in" in caplog.text


@pytest.mark.parametrize("cap", [{"max_tokens": 1}, {"max_cost": 1e-9, "prompt_price": 1, "completion_price": 1}])
def test_a_cap_stops_only_the_runs_that_call_a_model(study_file, out, guesser, cap):
    result = study(study_file(SMALL + 'methods = ["r2po", "random"]'), out=out, model=guesser, **cap)
    assert (result.model_calls, result.finished, result.unfinished, result.failed) == (1, 2, 2, 0)


@pytest.mark.slow
def test_processes_share_one_cap_and_go_on_when_it_is_raised(cli, study_file, out, results, guesser, tmp_path):
    with MockServer(then=lambda body: guesser(body["messages"])) as server:
        flags = "--out", out, "--model", "openai:mock", "--base-url", server.url
        stopped = cli("study", study_file(R2PO + "max_calls = 7"), *flags, "--workers", 2)
        assert (stopped.status, len(server.requests)) == (1, 7)
        assert "max_calls = 7. Raise it" in stopped.stderr
        assert cli("study", study_file(R2PO + "max_calls = 12"), *flags, "--workers", 1, "--json").json["finished"] == 2
        assert len(server.requests) == 12
    in_processes = [(row["heldout_return"], row["mean_reward"]) for row in results()]
    assert in_processes[0] != in_processes[1]
    out.rename(tmp_path / "first")
    study(study_file(R2PO), out=out, model=guesser)
    assert [(row["heldout_return"], row["mean_reward"]) for row in results()] == in_processes


def test_the_rate_limit_gives_each_call_its_turn(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    budget = SharedBudget(StudySettings.parse(tasks="a", methods="b", calls_per_minute=30))
    assert [budget.admit(run) for run in "abc"] == [0, 2, 4]


def test_near_a_cap_the_calls_take_turns_so_that_only_one_passes_it():
    budget = SharedBudget(StudySettings.parse(tasks="a", methods="b", max_cost=10.5))
    overlaps = []

    def work(run):
        while budget.admit(run) is not None:
            time.sleep(0.01)
            overlaps.append(budget.calls - budget.cost)
            budget.charge({"prompt_tokens": 1, "completion_tokens": 1, "cost": 1.0}, ModelSettings())
            budget.release(run)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    assert budget.cost == 11 and max(overlaps) > 1


def test_a_failed_run_is_reported_and_tried_again(study_file, out, results, guesser):
    replies = []

    def flaky(messages):
        replies.append(guesser(messages))
        if len(replies) == 3:
            raise ConnectionError("the line dropped")
        return replies[-1]

    assert study(study_file(R2PO), out=out, model=flaky).failed == 1
    assert [(row["status"], row["heldout_return"] == "") for row in results()] == [
        ("failed", True),
        ("finished", False),
    ]
    assert "the line dropped" in (out / "report.html").read_text(encoding="utf-8")
    assert "(1/2)" in (out / "tables.md").read_text(encoding="utf-8")
    assert study(study_file(R2PO), out=out, model=flaky).finished == 2
    assert len(replies) == 13


@pytest.mark.slow
def test_a_study_carries_on_past_broken_simulators(cli, study_file, out, results, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    text = f'tasks = ["faulty.py:Raising", "faulty.py:Crashing", {POLE}]'
    outcome = cli("study", study_file(text + '\nmethods = ["random"]\nepisodes = 30'), "--out", out, "--workers", 1)
    assert outcome.status == 1
    raising, crashing, sound = results()
    assert "ZeroDivisionError" in raising["error"]
    assert (crashing["status"], sound["status"]) == ("failed", "finished")


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced(study_file, out, results, guesser):
    def kill_the_worker(body):
        [worker] = [child for child in psutil.Process().children() if "serve_parent" in str(child.cmdline())]
        worker.kill()
        return Status(500)

    with MockServer([kill_the_worker], then=lambda body: guesser(body["messages"])) as server:
        study(study_file(R2PO), out=out, model="openai:mock", base_url=server.url, workers=1)
    assert [row["status"] for row in results()] == ["failed", "finished"]
    assert "process died" in results()[0]["error"]


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_stopped_study_leaves_no_process_behind(spawn, study_file, out, stop, status):
    workers = []

    def stop_the_study(body):
        workers.extend(psutil.Process(process.pid).children(recursive=True))
        process.send_signal(stop)
        return Hang()

    with MockServer([stop_the_study]) as server:
        flags = "--out", out, "--model", "openai:mock", "--base-url", server.url, "--workers", 1
        process = spawn("study", study_file(R2PO), *flags)
        _, errors = process.communicate(timeout=300)  # returns once the workers have let go of the pipes too
    assert (process.returncode, bool(workers), "Traceback" in errors) == (status, True, False)
    assert "2 of 2 runs failed or are unfinished" in report(out).read_text(encoding="utf-8")


@pytest.mark.slow
def test_an_id_that_the_caller_registered_is_found(study_file, out, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", lambda: gym.make("Pendulum-v1").unwrapped)
    )
    text = 'tasks = ["Mine-v0"]\nmethods = ["random"]\nepisodes = 20\nmax_steps = 3'
    assert study(study_file(text), out=out).finished == 1


@pytest.mark.slow
def test_ray_workers_share_the_cap_and_give_the_same_results(study_file, out, results, guesser, tmp_path):
    file = study_file(R2PO)
    script = """
    from mock_server import MockServer
    from reflectrl.studies.study import study
    from studies.conftest import guess

    with MockServer(then=lambda body: guess(body["messages"])) as server:
        keys = {"model": "openai:mock", "base_url": server.url, "ray": cluster.address, "seeds": [0, 1, 2]}
        # Which runs meet the cap depends on timing, so results are compared once it is raised.
        for cap in (15, 18):
            summary = study("trial.toml", out="out", max_calls=cap, **keys)
            print(len(server.requests), summary.finished == 3)
    """
    prelude = f"    import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    assert run_on_cluster(prelude + script, tmp_path).splitlines() == ["15 False", "18 True"]
    on_ray = [(row["heldout_return"], row["mean_reward"]) for row in results()]
    out.rename(tmp_path / "first")
    study(file, out=out, model=guesser, seeds=[0, 1, 2])
    assert [(row["heldout_return"], row["mean_reward"]) for row in results()] == on_ray


@pytest.mark.slow
def test_an_edited_task_file_gets_new_runs(in_process, study_file, out, tmp_path):
    file = study_file('tasks = ["swing.toml"]\nmethods = ["random"]\nepisodes = 5\nheldout_episodes = 2')
    for steps in (2, 2, 3):
        (tmp_path / "swing.toml").write_text(f'env = "Pendulum-v1"\nkwargs = {{g = 9}}\nmax_steps = {steps}')
        study(file, out=out, workers=1)
    assert len(list((out / "runs").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_limits_scenarios_and_programs_belong_to_the_task(in_process, plant, study_file, out, results, monkeypatch):
    monkeypatch.chdir(plant.parent)
    assert study(study_file(WITH_LIMITS), out=out).finished == 2
    for row in results():
        assert float(row["heldout_violation_rate"]) == 1
        assert float(row["heldout_worst"]) == min(float(row[f"heldout_return:{name}"]) for name in ("tight", "leaky"))
    assert "broke a limit" in (out / "tables.md").read_text(encoding="utf-8")
    assert "ppo is left out on tank.toml: it needs a task without `limit`" in (out / "report.html").read_text("utf-8")
