"""Child processes and open files on Windows."""

import os
import signal
import subprocess
import sys
import threading
import time
import venv
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from prof.toy import GOOD, episodes

from reflectrl.base.errors import InputError
from reflectrl.base.files import write_outputs
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.prof.data.formats import load_dataset
from reflectrl.prof.ranking import split_samples
from reflectrl.prof.reward_code import Rejection
from reflectrl.prof.sandbox import Sandbox
from reflectrl.prof.settings import RewardSettings
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.loading import load_task

PLANT = f"{Path(__file__).with_name('fragile.py')}:Fragile"
PID, CRASH, HANG, SLEEP = range(4)  # its actions
PARENT = """
import sys
import numpy as np
from reflectrl.tasks.loading import load_task

host = load_task(sys.argv[1], max_steps=1).open(600)
host.call("reset", seed=1)
host.call("step", action=np.array([int(sys.argv[2])]))
"""


def choosing(task, *actions):
    return [Policy(choose_form(task.observation, task.action), [0] * 4 + list(np.eye(4)[each])) for each in actions]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outcome


def noted_pids():
    return [int(pid) for note in Path().glob("pids *") for pid in note.name.split()[1:]]


def all_have_ended(pids):
    return pids and not set(pids) & set(psutil.pids())


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_workers_of_another_python_outlive_a_crash_and_a_hang():
    venv.create("other", system_site_packages=True)
    Path("task.toml").write_text(f"env = '{PLANT}'\nmax_steps = 1\npython = 'other\\Scripts\\python.exe'")
    task, pids = load_task("task.toml"), set()
    with closing(open_backend(task, workers=2, episode_timeout=2)) as backend:
        eventually(lambda: pids.update(backend.evaluate(choosing(task, PID), range(200))[0].returns) or len(pids) == 2)
        crashed, hung = backend.evaluate(choosing(task, CRASH, HANG), range(3))
    assert os.getpid() not in pids and list(Path().glob("closed *"))
    assert crashed.failures == {1: "the environment crashed (Access violation) (seed 1)"}
    assert hung.failures == {1: "the environment hung for over 2 s, the limit set by --episode-timeout (seed 1)"}
    eventually(lambda: all_have_ended(noted_pids()))


def test_ctrl_c_stops_a_step_and_closes_the_simulator():
    task = load_task(PLANT, max_steps=1)
    backend = open_backend(task, workers=1)
    threading.Thread(target=lambda: eventually(noted_pids) and signal.raise_signal(signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        backend.evaluate(choosing(task, SLEEP), [1])
    assert Path(f"closed {noted_pids()[0]}").exists()
    eventually(lambda: all_have_ended(noted_pids()))


@pytest.mark.parametrize(("fault", "closes"), [(SLEEP, True), (HANG, False)])
def test_nothing_outlives_a_killed_parent(fault, closes):
    with subprocess.Popen([sys.executable, "-c", PARENT, PLANT, str(fault)]) as parent:
        try:
            pids = eventually(noted_pids)
        finally:
            parent.kill()
    eventually(lambda: all_have_ended(pids))
    assert Path(f"closed {pids[0]}").exists() == closes


def test_reward_code_is_stopped_at_its_time_limit():
    random = np.random.default_rng(0)
    data, experts = (load_dataset(episodes(gains, 0.1, random)).transitions for gains in ([0.1, 0.2, 0.3, 0.4], [1.0]))
    settings = RewardSettings.parse(data={}, expert={}, model="none", copies=400)
    slow = "def reward(obs, action, next_obs):\n    return obs[0] + sum(1 for _ in range(50_000))\n"
    with closing(Sandbox(split_samples(data, experts, settings), seconds=1)) as sandbox:
        with pytest.raises(Rejection, match="limit of 1 seconds"):
            sandbox.returns(slow, "fitted", verify=True)
        assert len(sandbox.returns(GOOD, "fitted").copies) == 400


def test_an_open_file_is_replaced_once_it_is_closed_and_is_otherwise_named():
    path = Path("table.csv")
    write_outputs({path: "first"})
    threading.Timer(0.1, path.open().close).start()
    write_outputs({path: "second"})
    with path.open(), pytest.raises(InputError, match="Close any program that has it open"):
        write_outputs({path: "third"})
    assert [(each.name, each.read_text()) for each in Path().iterdir()] == [("table.csv", "second")]
