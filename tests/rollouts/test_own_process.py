"""A simulator behaves as it does under `python sim.py`, and leaves our process alone."""

import os
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import reflectrl
from reflectrl.base.errors import InputError
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.scoring import animation
from reflectrl.tasks.loading import load_task

SMALL = {"model": "none", "episodes": 60, "heldout_episodes": 5, "max_steps": 10, "workers": 1}
FLAGS = [text for key, value in SMALL.items() for text in (f"--{key.replace('_', '-')}", value)]
WITH_NEIGHBOUR = """
import sys
import gymnasium as gym
from {name} import STEPS

assert sys.argv in ([__file__], [""])
gym.register("Mine-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=STEPS)

def make():
    return gym.make("Mine-v0")

if __name__ == "__main__":
    raise SystemExit("the main block ran")
"""


def write_task(folder, name, steps):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(f"STEPS = {steps}")
    (folder / "sim.py").write_text(WITH_NEIGHBOUR.format(name=name))
    return f"{folder}/sim.py:make"


@pytest.mark.slow
def test_its_folder_prints_and_single_start_are_its_own_affair(awkward, cli):
    path, here = list(sys.path), Path.cwd()
    summary = cli("search", awkward("Intrusive"), *FLAGS, "--out", "run", "--json").json
    assert summary["heldout_return"] < 0 and Path("run/policy.json").exists()
    assert (sys.path, Path.cwd(), os.environ.get("ENGINE")) == (path, here, None)


@pytest.mark.slow
def test_what_it_prints_from_c_goes_to_stderr(awkward, capfd):
    reflectrl.check(awkward("Intrusive"), max_steps=2)
    printed = capfd.readouterr()
    assert not printed.out and "solver ready" in printed.err


@pytest.mark.slow
def test_multiprocessing_can_spawn_from_its_module(awkward):
    assert reflectrl.check(awkward("Spawning"), max_steps=2)["random_return"] < 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gains", "wave", "json"])
def test_each_task_sees_its_own_neighbours_whatever_their_names(tmp_path, name):
    tasks = [load_task(write_task(tmp_path / folder, name, steps)) for folder, steps in (("a", 7), ("b", 8))]
    assert [task.max_steps for task in tasks] == [7, 8]


def test_an_id_is_found_in_a_module_of_the_current_folder(tmp_path, monkeypatch):
    write_task(tmp_path, "gains", 7)
    monkeypatch.chdir(tmp_path)
    assert load_task("sim:Mine-v0").max_steps == 7


@pytest.mark.slow
def test_the_hash_follows_a_neighbours_content_but_not_its_folder(tmp_path):
    cases = (("a", 7), ("b", 7), ("c", 8))
    first, moved, edited = (load_task(write_task(tmp_path / name, "gains", steps)) for name, steps in cases)
    assert first.source_hash == moved.source_hash != edited.source_hash
    assert load_task("CartPole").source_hash is None


@pytest.mark.slow
def test_the_process_that_gave_the_spaces_is_reused_or_ends_with_the_task(awkward):
    before = psutil.Process().children()
    task = load_task(awkward("Seat"), max_steps=2)
    started = psutil.Process().children()
    with closing(open_backend(task)):
        assert psutil.Process().children() == started != before
    task = load_task(awkward("Seat"), max_steps=2)
    del task
    assert psutil.Process().children() == before and not Path("seat").exists()


@pytest.mark.slow
def test_a_single_seat_serves_two_back_ends_in_turn(awkward, open_task):
    slow, fast = (open_task(awkward("Seat"), kwargs={"gain": gain}, max_steps=3) for gain in (0.1, 0.3))
    returns = [each.backend.evaluate([each.policy([-1, 0])], [0])[0].returns[0] for each in (slow, fast, slow)]
    assert returns[0] == returns[2] < returns[1]


@pytest.mark.slow
def test_ctrl_c_lets_it_close_however_slowly(awkward, spawn):
    Path("hold").touch()
    search = spawn("search", awkward("Seat"), *FLAGS, "--out", "run")
    while not Path("held").exists():
        assert search.poll() is None
        time.sleep(0.02)
    search.send_signal(signal.SIGINT)
    _, errors = search.communicate(timeout=120)
    assert (search.returncode, Path("seat").exists(), "Traceback" in errors) == (130, False, False)


def test_a_crash_while_it_is_made_is_a_message(tmp_path):
    (tmp_path / "sim.py").write_text("import os\nos._exit(7)")
    with pytest.raises(InputError, match="exited with status 7"):
        load_task(f"{tmp_path}/sim.py:make")


@pytest.mark.slow
def test_max_seconds_ends_a_hang_in_the_opening_check(awkward, monkeypatch):
    monkeypatch.setattr("reflectrl.rollouts.check.MIN_LOADING_SECONDS", 0)
    with pytest.raises(InputError, match=r"hung.*--max-seconds"):
        reflectrl.search(awkward("Stuck"), **SMALL, max_seconds=0.2, out="run")


@pytest.mark.slow
def test_a_recording_holds_the_actions_as_they_were_given(awkward):
    reflectrl.search(awkward("Scaling"), **SMALL, out="run")
    reflectrl.record("run", out="logs", episodes=5, noise=0)
    assert 0 < abs(np.load("logs/data.npz")["actions"]).max() <= 1


def test_arguments_are_drawn_from_the_seed_and_info_is_kept(awkward, open_task):
    under_test = open_task(awkward("Cart"), max_steps=3)
    task = replace(under_test.task, ranges={"gain": (1, 2)}, info_keys=("gain",))
    with closing(open_backend(task)) as backend:
        [result] = backend.evaluate([under_test.policy([0, 0])], [0, 1, 0], record=True)
    first, second, again = (path.info["gain"].tolist() for path in result.trajectories)
    assert first == again == [first[0]] * 3 and first != second and 1 <= first[0] <= 2
    with closing(open_backend(replace(task, info_keys=("cost",), ranges={}))) as backend:
        [result] = backend.evaluate([under_test.policy([0, 0])], [0])
    assert "no number 'cost'; its numbers are: gain" in result.failures[0]


def test_an_animation_is_drawn_there_and_a_render_without_a_picture_is_named(tmp_path, open_task, caplog):
    (tmp_path / "sim.py").write_text(
        "from gymnasium.envs.classic_control import PendulumEnv as Drawn\n"
        "class Blind(Drawn):\n    def render(self): pass\n"
    )
    for name, start in (("Drawn", b"GIF"), ("Blind", b"")):
        under_test = open_task(f"{tmp_path}/sim.py:{name}", max_steps=2)
        assert (animation(under_test.task, under_test.policy([0] * 4), 0) or b"")[:3] == start
    assert "gives no picture" in caplog.text and "TypeError" not in caplog.text
