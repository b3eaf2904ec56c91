"""A failing simulator is not a failing policy."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import reflectrl
from reflectrl.base.errors import InputError, RunError
from reflectrl.policies.program import program_policy
from reflectrl.rollouts import workers as pool
from reflectrl.tasks.simulator.stepping import Outcome

SMALL = {"model": "none", "episodes": 60, "heldout_episodes": 10, "max_steps": 10, "workers": 1}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(pool, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(pool, "ATTEMPTS", 2)


def go_down(after, steps):
    Path("after").write_text(str(after))
    Path("down").write_text(str(steps))


@pytest.mark.slow
def test_an_outage_stops_the_run_and_resuming_gives_the_unbroken_result(awkward):
    unbroken = reflectrl.search(awkward("Licensed"), **SMALL, out="unbroken")
    for folder, after in (("in-search", 300), ("in-heldout", 650)):
        go_down(after, 10**6)
        with pytest.raises(RunError, match=r"has stopped working.*licence server"):
            reflectrl.search(awkward("Licensed"), **SMALL, out=folder)
        Path("down").rename("refuse")
        with pytest.raises(RunError, match="no licence"):
            reflectrl.resume(folder)
        Path("refuse").unlink()
        assert reflectrl.resume(folder).summary == unbroken.summary


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "killed"), [(1, False), (2, False), (1, True)])
def test_an_outage_that_ends_first_or_a_killed_worker_leaves_no_trace(awkward, open_task, steps, killed):
    under_test = open_task(awkward("Licensed"), max_steps=10)
    policies = [under_test.policy([-1, 0]), under_test.policy([0, 1])]
    unbroken = under_test.backend.evaluate(policies, range(6), record=True)
    go_down(35, steps)
    if killed:
        Path("kill").touch()
    under_test.assert_same(under_test.backend.evaluate(policies, range(6), record=True), unbroken)
    assert Path("down").read_text() == "0"


@pytest.mark.slow
def test_a_study_tries_again_what_an_outage_stopped(awkward):
    Path("trial.toml").write_text(
        f'tasks = ["{awkward("Licensed")}"]\nmethods = ["random"]\nepisodes = 30\nseeds = [0]'
    )
    go_down(200, 10**6)
    assert reflectrl.study("trial.toml", out="out", max_steps=10).failed == 1
    Path("down").unlink()
    assert reflectrl.study("trial.toml", out="out", max_steps=10).finished == 1


def test_an_instance_that_a_failure_has_broken_plays_no_more(awkward, open_task):
    under_test, sound = open_task(awkward("Poisoned"), max_steps=10), open_task(awkward("Cart"), max_steps=10)
    [got], [wanted] = (each.backend.evaluate([each.policy([-1, 0])], range(4), True) for each in (under_test, sound))
    assert list(got.failures) == [1] and len(got.trajectories[1].rewards) == 0
    assert got.returns[[0, 2, 3]].tolist() == wanted.returns[[0, 2, 3]].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_policy_fails_as_a_whole_by_its_own_code_or_its_first_three_episodes(awkward, open_task, workers):
    under_test = open_task(awkward("Extreme"), max_steps=10, workers=workers)
    source = "def act(obs, memory):\n    return obs[5]"
    policies = [under_test.policy([0, 0])] * 2 + [
        program_policy(source, under_test.task.observation, under_test.task.action)
    ]
    some, hopeless, broken = under_test.backend.evaluate(policies, [[0, 1, 2, 3, 4], [1, 2, 3, 4, 8], [0, 4, 8, 1, 2]])
    assert np.isnan(some.returns).tolist() == [False, True, True, True, False] and not some.failure
    assert (hopeless.failure, hopeless.by_policy) == ("the reward is -1e+308 at step 1 (seed 1)", False)
    assert "line 2" in broken.failure and broken.by_policy


def test_a_huge_output_stays_in_an_unbounded_space_of_whole_numbers(awkward, open_task):
    under_test = open_task(awkward("Orders"), max_steps=3)
    [result] = under_test.backend.evaluate([under_test.policy([0, 1e300])], [0])
    assert not result.failures


@pytest.mark.slow
@pytest.mark.parametrize(("name", "message"), [("Turned", r"shape \(3, 2\)"), ("Swapped", r"\['a'\] has 1 entries")])
def test_check_names_an_observation_whose_entries_are_misplaced(awkward, name, message):
    with pytest.raises(InputError, match=message):
        reflectrl.check(awkward(name), max_steps=3)


def test_a_real_failure_whose_replay_meets_an_outage_keeps_its_own_cause():
    good, diverged, down = Outcome(total=1.0), Outcome(failure="diverged"), Outcome(failure="no licence")
    outcomes = iter([good, down, good, diverged, good])
    worker = SimpleNamespace(is_open=True, play=lambda *_: next(outcomes))
    judge = pool.FailureChecker("plant")
    judge.note(None, 10, good)
    assert judge.confirm(worker, None, 10, False, diverged) == diverged and not list(outcomes)
