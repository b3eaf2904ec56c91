import errno
import os
import shutil
import signal
import threading

import pytest
from mock_server import Hang, MockServer
from toy_tasks import Copycat, Setpoint, guesser

import reflectrl
from reflectrl import InputError, RunError


class Counted:
    __name__ = "guesser"
    calls = 0

    def __call__(self, messages):
        self.calls += 1
        return guesser(messages)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("CartPole", {"method": "r2po", "iterations": 4, "rollouts": 4}),
        (Setpoint(), {"episodes": 300}),
        (Copycat(), {"episodes": 150, "max_steps": 5}),
        ("CartPole", {"method": "ars", "episodes": 200}),
    ],
)
@pytest.mark.slow
def test_a_run_cut_anywhere_resumes_to_the_same_result_and_repeats_no_call(search, tmp_path, task, options):
    whole = search(task, model=Counted(), heldout_episodes=3, **options)
    journal = (whole.folder / "journal.jsonl").read_bytes()
    for length in range(0, len(journal), len(journal) // 7):
        folder = tmp_path / f"cut{length}"
        folder.mkdir()
        shutil.copy(whole.folder / "run.json", folder)
        (folder / "journal.jsonl").write_bytes(journal[:length])
        model = Counted()
        assert reflectrl.resume(folder, model=model, task=task).summary == whole.summary
        assert model.calls == whole.model_calls - journal[:length].rpartition(b"\n")[0].count(b'{"kind":"call"')


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_killed_process_resumes_and_holds_its_folder_until_then(spawn, cli, ending, status):
    waiting = threading.Event()

    def answer(body):
        return guesser(body["messages"])

    with MockServer([answer] * 3 + [lambda _: waiting.set() or Hang()], then=answer) as server:
        flags = ["CartPole", "--method", "r2po", "--iterations", 3, "--model", "openai:m", "--base-url", server.url]
        process = spawn("search", *flags, "--out", "run")
        assert waiting.wait(180)
        second = cli("resume", "run")
        assert second.status == 2 and "Another process" in second.stderr
        process.send_signal(ending)
        assert process.wait() == status
        resumed = cli("resume", "run", "--json").json
        assert len(server.requests) == 7  # six calls, and the one that was never answered
        assert resumed == cli("search", *flags, "--json").json


def test_a_full_disk_ends_the_run_resumably(search, tmp_path, monkeypatch):
    write, room = os.write, [9000]

    def write_until_full(descriptor, content):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = write(descriptor, content[: room[0]])
        room[0] -= written
        return written

    options = {"method": "r2po", "model": guesser, "iterations": 3}
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space.*reflectrl resume"):
        patch.setattr(os, "write", write_until_full)
        search("CartPole", out=tmp_path / "full", **options)
    assert reflectrl.resume(tmp_path / "full", model=guesser).summary == search("CartPole", **options).summary


def test_a_folder_that_holds_a_run_or_a_policy_is_left_alone(search, tmp_path):
    first = search("Nim", method="random", episodes=10, heldout_episodes=0)
    before = {path: path.read_bytes() for path in first.folder.iterdir()}
    with pytest.raises(InputError, match="already holds a run"):
        search("Maze", out=first.folder)
    assert {path: path.read_bytes() for path in first.folder.iterdir()} == before
    (tmp_path / "policy.json").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        search("Nim", out=tmp_path)


@pytest.mark.parametrize("options", [{"method": "r2po", "iterations": 3}, {"episodes": 300}])
def test_a_replay_needs_no_model(search, options):
    first = search(Setpoint(), model=guesser, critic_model=Counted(), **options)
    assert first.model_calls > 1
    assert search(Setpoint(), model=f"replay:{first.folder}", **options).summary == first.summary


def test_resume_asks_for_python_objects_again_and_refuses_other_changes(search, tmp_path):
    def interrupt(event):
        if event.kind == "iteration":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(Setpoint(), episodes=100, out=tmp_path, callback=interrupt)
    with pytest.raises(InputError, match=r"task=\.\.\."):
        reflectrl.resume(tmp_path)
    with pytest.raises(InputError, match="'seed' cannot change"):
        reflectrl.resume(tmp_path, task=Setpoint(), seed=1)
    events = []
    assert reflectrl.resume(tmp_path, task=Setpoint(), callback=events.append).episodes <= 100
    assert [event.replayed for event in events if event.kind == "iteration"][:2] == [True, False]


def test_a_task_file_may_move_or_change_while_a_run_is_stopped(search, cli, tmp_path):
    def interrupt(event):
        if event.kind == "iteration":
            raise KeyboardInterrupt

    text, options = 'env = "Pendulum-v1"\nmax_steps = 5\nkwargs = {g = 1.0}', {"episodes": 20, "heldout_episodes": 2}
    (first := tmp_path / "swing.toml").write_text(text)
    whole = search(first, **options)
    with pytest.raises(KeyboardInterrupt):
        search(first, out=tmp_path / "cut", callback=interrupt, **options)
    first.write_text(text.replace("5", "6").replace("1.0", "2.0"))
    edited = cli("resume", shutil.copytree(tmp_path / "cut", tmp_path / "copy"), "--json").json
    assert "swing.toml has changed" in edited["warnings"].pop() and edited == whole.summary
    (tmp_path / "moved").mkdir()
    first.rename(tmp_path / "moved/swing.toml").write_text(text)
    assert cli("resume", "cut", "--task", "moved/swing.toml", "--json").json == whole.summary
    assert cli("resume", whole.folder, "--json").json == whole.summary


def test_eval_keeps_the_runs_kwargs_unless_given_others(search, cli):
    folder = search("Pendulum-v1", env_kwargs={"g": 1.0}, max_steps=5, episodes=10, heldout_episodes=0).folder
    flags = ([], ["--task", "Pendulum-v1"], ["--env-kwargs", "{}"])
    own, named, other = (cli("eval", folder, "--episodes", 3, "--json", *more).json["mean_return"] for more in flags)
    assert own == named != other
