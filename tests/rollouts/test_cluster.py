import json
import socket

import pytest
from loopback_ray import run_on_cluster

from reflectrl.base.errors import InputError
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.loading import load_task

PLANT = """
import os, pathlib, time
import gymnasium as gym
import numpy as np
from neighbour import LEAK

class Plant(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, notes):
        self.notes = pathlib.Path(notes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.notes / str(os.getpid())).touch()
        while (self.notes / "hold").exists():
            time.sleep(0.05)
        self.level = self.np_random.uniform(-1, 1, 1)
        return self.level, {}

    def step(self, action):
        if action[0] == 1:
            os._exit(3)
        self.level = LEAK * self.level + 0.1 * action + self.np_random.normal(0, 0.01)
        return self.level, -abs(self.level[0]), False, False, {}
"""

SCRIPT = """
import json, pathlib, shutil, threading, time
from contextlib import closing
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.simulator.stepping import Disturbance

notes = pathlib.Path("notes").resolve()
task = load_task("own/plant.py:Plant", kwargs={"notes": str(notes)}, max_steps=10)
form = choose_form(task.observation, task.action)
policies = [Policy(form, params) for params in ([-0.5, 0], [0, 5], [0.3, 0.1])]
report = {}

def outcome(backend):
    disturbances = [None, Disturbance(delay=1), None, Disturbance(noise=(0.1,)), Disturbance(gain=0.5), None]
    results = backend.evaluate(policies, [range(first, first + 6) for first in (9, 0, 20)], True, disturbances)
    return [one.failure or [one.returns.tolist(), one.trajectories[-1].actions.tolist()] for one in results]

def kill_node_once_it_is_stepping():
    while not any((notes / str(process.pid)).exists() for process in cluster.node_processes()):
        time.sleep(0.05)
    cluster.kill_node()
    report["killed"] = True
    (notes / "hold").unlink()

with closing(open_backend(task, workers=1)) as backend:
    report["local"] = outcome(backend)
with closing(open_backend(task, ray=cluster.address)) as backend:
    shutil.rmtree("own")  # as on a machine that never had the files
    (notes / "hold").touch()
    threading.Thread(target=kill_node_once_it_is_stepping).start()
    report[backend.name] = outcome(backend)
    pendulum = load_task("Pendulum-v1", kwargs={"g": 9.0}, max_steps=5)
    with closing(open_backend(pendulum, ray=cluster.address, workers=1)) as second:
        form = choose_form(pendulum.observation, pendulum.action)
        report["lengths"] = second.evaluate([Policy(form, [0] * 4)], [0, 1, 2])[0].lengths.tolist()
pathlib.Path("report.json").write_text(json.dumps(report))  # Ray prints its notice of the lost node when it likes
"""


@pytest.mark.slow
def test_a_cluster_gets_the_users_files_and_gives_the_same_result_though_a_node_is_killed(tmp_path):
    for folder in ("own", "notes"):
        (tmp_path / folder).mkdir()
    (tmp_path / "own/plant.py").write_text(PLANT)
    (tmp_path / "own/neighbour.py").write_text("LEAK = 0.9")
    run_on_cluster(SCRIPT, tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["killed"]
    assert report["ray"] == report["local"]
    assert report["ray"][1] == "the environment exited with status 3 (seed 0)"
    assert len(set(report["ray"][0][0])) == 6
    assert report["lengths"] == [5, 5, 5]


def test_a_wrong_address_is_named_at_once():
    pytest.importorskip("ray")
    task = load_task("CartPole")
    with pytest.raises(InputError, match="HOST:PORT"):
        open_backend(task, ray="127.0.0.1")
    with socket.socket() as deaf, pytest.raises(InputError, match="No Ray cluster answers"):
        deaf.bind(("127.0.0.1", 0))
        open_backend(task, ray=f"127.0.0.1:{deaf.getsockname()[1]}")
