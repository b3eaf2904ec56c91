import ctypes
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from reflectrl.base.errors import InputError, RunError
from reflectrl.rollouts import workers as pool

FINE, SEGFAULT, EXIT, HANG, RAISE, NAN, PID = range(7)
BAD_SEEDS = (2, 5)


class Fragile(gym.Env):
    """The action chooses what goes wrong on BAD_SEEDS."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(7)

    def __init__(self, notes=None):
        self.notes, self.broken = notes, False
        if notes and Path(notes, "refuse").exists():
            raise OSError("no licence")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        print("chatter")
        os.write(1, b"low-level chatter\n")
        return np.zeros(1), {}

    def step(self, action):
        fault = action if self.np_random_seed in BAD_SEEDS else FINE
        if fault == SEGFAULT:
            ctypes.string_at(0)
        if fault == EXIT:
            os._exit(0)
        if fault == HANG:
            child = subprocess.Popen(["sleep", "600"])
            Path(self.notes, f"{os.getpid()} {child.pid}").touch()
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
        if fault == RAISE or self.broken:
            self.broken = True
            raise ValueError("jammed")
        reward = os.getpid() if action == PID else np.nan if fault == NAN else self.np_random.random()
        return np.zeros(1), reward, True, False, {}

    def close(self):
        if self.notes:
            Path(self.notes, f"closed-{os.getpid()}").touch()


def choosing(under_test, *actions):
    return [under_test.policy([0] * 7 + list(np.eye(7)[action])) for action in actions]


def pids(under_test, episodes=8):
    return set(under_test.backend.evaluate(choosing(under_test, PID), range(episodes))[0].returns)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return outcome


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def hung_pids(notes):
    return [pid for note in notes.glob("* *") for pid in note.name.split()]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_fault_fails_only_its_episode(open_task, tmp_path, capfd, workers):
    children = psutil.Process().children()
    under_test = open_task(Fragile, kwargs={"notes": str(tmp_path)}, max_steps=1, workers=workers, episode_timeout=2)
    results = under_test.backend.evaluate(choosing(under_test, FINE, SEGFAULT, EXIT, HANG, RAISE, NAN), range(4))
    under_test.backend.close()
    assert [list(result.failures) for result in results] == [[], [2], [2], [2], [2], [2]]
    crashed, exited, hung, raised, not_a_number = (result.failures[2] for result in results[1:])
    assert crashed == "the environment crashed (Segmentation fault) (seed 2)"
    assert exited == "the environment exited with status 0 (seed 2)"
    assert hung == "the environment hung for over 2 s, the limit set by --episode-timeout (seed 2)"
    assert "ValueError: jammed" in raised and not_a_number == "the reward is nan at step 1 (seed 2)"
    wanted = [np.nan if seed == 2 else np.random.default_rng(seed).random() for seed in range(4)]
    for result in results[1:]:
        np.testing.assert_array_equal(result.returns, wanted)
    assert hung_pids(tmp_path) and eventually(lambda: all(map(is_gone, hung_pids(tmp_path))))
    assert psutil.Process().children() == children
    printed = capfd.readouterr()
    assert not printed.out and "low-level chatter" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kwargs"), [("Pendulum-v1", {"g": 9.0}), ("Blackjack-v1", {})])
def test_results_do_not_depend_on_the_workers(open_task, name, kwargs):
    under_test = open_task(name, kwargs=kwargs, max_steps=10, workers=2)
    assert under_test.backend.name == "workers"
    under_test.assert_agrees(under_test.random_policies(), range(30))


@pytest.mark.slow
def test_workers_persist_multiply_only_once_they_pay_and_close_their_environments(open_task, tmp_path, monkeypatch):
    monkeypatch.setattr("reflectrl.rollouts.backends.cores", lambda: 2)
    monkeypatch.setattr(pool, "SECONDS_BEFORE_MORE_WORKERS", np.inf)
    under_test = open_task(Fragile, kwargs={"notes": str(tmp_path)}, max_steps=1, workers=None)
    seen = pids(under_test) | pids(under_test)
    assert len(seen) == 1 and os.getpid() not in seen
    monkeypatch.setattr(pool, "SECONDS_BEFORE_MORE_WORKERS", 0)
    eventually(lambda: seen.update(pids(under_test, 500)) or len(seen) == 2)
    under_test.backend.close()
    assert all((tmp_path / f"closed-{pid:.0f}").exists() for pid in seen)


@pytest.mark.slow
def test_gymnasiums_own_environments_stay_in_process_until_workers_pay(open_task, monkeypatch):
    monkeypatch.setattr("reflectrl.rollouts.backends.cores", lambda: 2)
    monkeypatch.setattr(pool, "SECONDS_BEFORE_MORE_WORKERS", np.inf)
    children = psutil.Process().children()
    under_test = open_task("Pendulum-v1", kwargs={"g": 9.0}, max_steps=5, workers=None)
    under_test.assert_agrees(under_test.random_policies(), range(20))
    assert psutil.Process().children() == children
    monkeypatch.setattr(pool, "SECONDS_BEFORE_MORE_WORKERS", 0)
    under_test.assert_agrees(under_test.random_policies(), range(20))
    assert psutil.Process().children() != children


def test_an_environment_that_can_no_longer_be_made_ends_the_run_resumably(open_task, tmp_path):
    under_test = open_task(Fragile, kwargs={"notes": str(tmp_path)}, max_steps=1)
    (tmp_path / "refuse").touch()
    for fault in (RAISE, EXIT):
        with pytest.raises(RunError, match="no licence"):
            under_test.backend.evaluate(choosing(under_test, fault, FINE), BAD_SEEDS)


@pytest.mark.slow
def test_a_task_file_edited_during_a_run_does_not_change_it(open_task, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(Path(__file__).read_text().partition("def choosing")[0].replace("import pytest", ""))
    under_test = open_task(f"{file}:Fragile", max_steps=1)
    file.write_text(file.read_text().replace("self.np_random.random()", "-1"))
    crashed, fine = under_test.backend.evaluate(choosing(under_test, EXIT, FINE), BAD_SEEDS)
    assert crashed.failures and fine.returns.min() > 0


def test_what_cannot_be_sent_stays_in_process(open_task, caplog, capsys):
    live, lock = Fragile(), threading.Lock()
    assert pids(open_task(live, max_steps=1)) == {os.getpid()}
    assert not caplog.text and not capsys.readouterr().out
    assert pids(open_task(lambda: lock and Fragile(), max_steps=1)) == {os.getpid()}
    assert "runs in this process" in caplog.text
    with pytest.raises(InputError, match="Pass its factory"):
        open_task(live, max_steps=1, workers=2)


UNGUARDED_SCRIPT = """
import gymnasium as gym
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.loading import load_task

print("script ran", flush=True)
gym.register("Fragile-v0", "__main__:Fragile", max_episode_steps=1, kwargs={"notes": "."})
task = load_task("Fragile-v0")
form = choose_form(task.observation, task.action)
open_backend(task).evaluate([Policy(form, [0] * 7 + list(np.eye(7)[HANG]))], BAD_SEEDS)
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_and_no_worker_survives_its_kill(tmp_path):
    definitions = Path(__file__).read_text().partition("def choosing")[0].replace("import pytest", "")
    (tmp_path / "script.py").write_text(definitions + UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as script:
        try:
            hung = eventually(lambda: hung_pids(tmp_path))
            family = [child.pid for child in psutil.Process(script.pid).children(recursive=True)]
        finally:
            script.kill()
        assert script.stdout.read() == "script ran\n"
    assert set(map(int, hung)) <= set(family)
    eventually(lambda: all(map(is_gone, family)))
