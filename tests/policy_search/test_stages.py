"""A run goes on: with more budget, under another revision of its method, or as the start of another."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from toy_tasks import Copycat, Setpoint, guesser

import reflectrl
from reflectrl import AskTell, InputError
from reflectrl.policy_search.methods import auto
from reflectrl.runs.stored import StoredRun

RELEASE = Path(__file__).parents[1] / "stored/1"
REACTOR = Path(__file__).parents[2] / "examples/reactor"


def entries(folder, kind):
    return [each["data"] for each in StoredRun(folder).entries(kind)]


def play(rig, trial):
    returns = []
    for seed in trial.seeds:
        observation, total, over = rig.reset(seed=seed)[0], 0.0, False
        while not over:
            observation, reward, _, over, _ = rig.step(trial.policy.act(observation))
            total += reward
        returns.append(total)
    return returns


def stop_after(kind, count):
    seen = []

    def callback(event):
        seen.extend([event] * (event.kind == kind and not event.replayed))
        if len(seen) == count:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize(("name", "budget", "good"), [("auto-linear", 900, -125), ("auto-table", 600, 0.5)])
@pytest.mark.slow
def test_a_run_of_the_first_release_goes_on_and_counts_what_it_spent(tmp_path, caplog, name, budget, good):
    folder, asked = shutil.copytree(RELEASE / name, tmp_path / name), []
    journal, paid = (folder / "journal.jsonl").read_bytes(), len(entries(folder, "call"))
    result = reflectrl.resume(folder, model=lambda messages: asked.append(1) or guesser(messages))
    assert "revision 1" in caplog.text and (folder / "journal.jsonl").read_bytes().startswith(journal)
    played = sum(len(one["returns"]) for each in entries(folder, "evaluation") for one in each["results"])
    assert result.episodes == played <= budget and result.model_calls == paid + len(asked)
    assert result.heldout_return > good
    proposed = [each["policy"]["params"] for each in entries(folder, "candidate")]
    assert all(json.loads(call["text"])["params"] in proposed for call in entries(folder, "call"))


def test_a_rig_of_the_first_release_goes_on_and_stores_what_it_is_asked(tmp_path):
    folder, rig, trials = shutil.copytree(RELEASE / "auto-rig", tmp_path / "rig"), Setpoint(), []
    before = entries(folder, "evaluation")
    with AskTell((rig.observation_space, rig.action_space), model=guesser, out=folder, resume=True) as session:
        for trial in session:
            trials.append(trial)
            session.tell(play(rig, trial))
    spent = sum(len(each["results"][0]["returns"]) for each in before)
    assert spent + sum(len(each.seeds) for each in trials[:-1]) == session.result.episodes <= 200
    assert session.result.heldout_return > -1
    stored = [
        (each["policies"][0]["params"], each["seeds"][0]) for each in entries(folder, "evaluation")[len(before) :]
    ]
    assert stored == [(each.policy.params.tolist(), list(each.seeds)) for each in trials[:-1]]


def test_a_run_that_changed_revision_resumes_exactly_from_then_on(search, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        search(Setpoint(), model=guesser, episodes=250, out=tmp_path / "a", callback=stop_after("iteration", 8))
    monkeypatch.setattr(auto, "revision", auto.revision + 1)
    cut, objects = shutil.copytree(tmp_path / "a", tmp_path / "b"), {"task": Setpoint(), "model": guesser}
    with pytest.raises(KeyboardInterrupt):
        reflectrl.resume(cut, callback=stop_after("evaluation", 6), **objects)
    assert reflectrl.resume(cut, **objects).summary == reflectrl.resume(tmp_path / "a", **objects).summary


@pytest.mark.parametrize("options", [{}, {"method": "cma"}, {"method": "r2po", "model": guesser, "rollouts": 4}])
def test_more_budget_keeps_the_earlier_result_and_scores_on_fresh_seeds(search, options):
    first = search(Setpoint(), episodes=60, **options)
    objects = {"task": Setpoint(), **({"model": guesser} if "model" in options else {})}
    with pytest.raises(InputError, match="has spent"):
        reflectrl.resume(first.folder, episodes=20, **objects)
    later = reflectrl.resume(first.folder, episodes=280, **objects)
    assert 200 < later.episodes <= 280 and later.heldout_return > first.heldout_ci[0]
    assert json.loads((first.folder / "earlier/1/summary.json").read_text()) == first.summary
    assert reflectrl.load_policy(first.folder / "earlier/1").params.tolist() == first.params
    old, new = (set(each["seeds"]) for each in entries(first.folder, "heldout"))
    assert not old & new and reflectrl.resume(first.folder, episodes=280).summary == later.summary


@pytest.mark.slow
def test_the_command_takes_more_budget_and_a_start(cli):
    first = cli("search", "MountainCar", "--model", "none", "--episodes", 250, "--out", "a", "--json").json
    started = cli("search", "MountainCar", "--model", "none", "--episodes", 20, "--start", "a", "--json").json
    assert started["proposed_by"] == "start" and started["heldout_return"] > first["heldout_ci"][0]
    assert 250 < cli("resume", "a", "--episodes", 290, "--json").json["episodes"] <= 290
    refused = cli("search", "CartPole", "--model", "none", "--start", "a")
    assert refused.status == 2 and "other spaces" in refused.stderr


@pytest.mark.slow
def test_resume_says_when_the_simulator_has_changed(tmp_path, search, caplog):
    (source := tmp_path / "sim.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')\n")
    first = search(f"{source}:make", episodes=10, heldout_episodes=2)
    reflectrl.resume(first.folder, episodes=15)
    assert "has changed" not in caplog.text
    source.write_text(source.read_text().replace("v1'", "v1', sutton_barto_reward=False"))
    reflectrl.resume(first.folder, episodes=20)
    assert "source has changed" in caplog.text


def test_a_lost_policy_is_written_again_and_a_damaged_line_is_named(search):
    result = search(Setpoint(), episodes=40)
    (result.folder / "policy.json").unlink()
    assert reflectrl.resume(result.folder).policy.params.tolist() == result.params
    (result.folder / "summary.json").unlink()
    journal = result.folder / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"returns"', '"retruns"', 1))
    with pytest.raises(InputError, match=r"Line 2 .* damaged"):
        reflectrl.resume(result.folder, task=Setpoint())


# If one of these changes, the method decides otherwise: raise its revision, then put the new pair here.
GOLDEN = [
    ("Nim", {}, 5, "361763a3caad"),
    (Setpoint(), {"model": guesser, "episodes": 100}, 5, "d17cb970d955"),
    (Setpoint(), {"episodes": 200}, 5, "18663da696f3"),
    (
        REACTOR / "reactor.toml",
        {"start": REACTOR / "pid.py", "episodes": 24, "heldout_episodes": 2, "margins": "off"},
        6,
        "2ed2eb28c77e",
    ),
    (Copycat(), {"method": "ars", "episodes": 100}, 2, "1be1a838b57c"),
    ("CartPole", {"method": "r2po", "model": guesser, "iterations": 3}, 2, "664e3d68a4fc"),
    ("Nim", {"method": "props+", "model": guesser, "iterations": 2}, 2, "ad2eb4936a5a"),
]


@pytest.mark.parametrize(("task", "options", "revision", "digest"), GOLDEN)
def test_a_revision_asks_for_the_same_things_in_the_same_order(search, task, options, revision, digest):
    run = StoredRun(search(task, **options).folder)
    keys = " ".join(each["key"] for each in run.entries("evaluation", "call", "heldout"))
    assert (run.record["revision"], hashlib.sha256(keys.encode()).hexdigest()[:12]) == (revision, digest)
