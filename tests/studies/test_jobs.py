"""Studies of `train`, `reward` and `explore`, and replies that differ by task, method and seed."""

import numpy as np
import pytest
from prof.toy import GOAL, GOOD, Point, Script, episodes

from reflectrl.models.replay import keep_replies
from reflectrl.runs.stored import StoredRun
from reflectrl.studies.outcomes import Manifest, read_outcomes
from reflectrl.studies.report import report
from reflectrl.studies.study import study

pytestmark = pytest.mark.usefixtures("in_process")


def outcomes(out):
    return read_outcomes(out, Manifest.load(out))


def test_each_run_replays_its_own_replies_until_they_change(study_file, out, results, guesser, tmp_path):
    file = study_file(
        'tasks = [{task = "Nim", label = "sticks"}]\nmethods = [{method = "r2po", label = "ours"}, "random"]\n'
        "seeds = [3, 4]\nepisodes = 14\nrollouts = 2\nheldout_episodes = 5\n"
        'model = "replay:kept/{task}-{method}-{seed}.json"'
    )
    study(file, out=out, model=guesser)
    first = results()
    for row in first[:2]:
        keep_replies(out / row["folder"], tmp_path / f"kept/sticks-ours-{row['seed']}.json", f"writer {row['seed']}")
    assert study(file, out=out).finished == 4
    assert [row["model"] for row in results()] == ["writer 3", "writer 4", "none", "none"]
    assert [row["mean_reward"] for row in results()] == [row["mean_reward"] for row in first]

    assert study(file, out=out, dry_run=True).planned_episodes == 0
    (tmp_path / "kept/sticks-ours-4.json").write_text((tmp_path / "kept/sticks-ours-3.json").read_text())
    assert study(file, out=out, dry_run=True).planned_episodes == 14


@pytest.mark.slow
def test_a_study_of_explore(study_file, out, results, one_thread):
    from pde import toy

    file = study_file(
        'job = "explore"\nmethods = ["pde", "ppo"]\nentropy_bonus = 0\nthreshold = 0.1\ntarget_success = 0.5'
    )
    keys = toy.QUICK | {"tasks": [toy.make()], "model": toy.Supervisor(), "episodes": 700, "eval_every": 10}
    plan, done = study(file, out=out, dry_run=True, **keys), study(file, out=out, **keys)
    assert (plan.planned_episodes, plan.planned_calls, done.finished, done.model_calls) == (1400, 6, 2, 6)
    pde, ppo = outcomes(out)
    assert StoredRun(out / pde.listing.folder).settings["threshold"] == 0.1
    assert pde.curves["episodes"][0] == (0, 0) and pde.curves["episodes"][-1] == (700, pde.figures["heldout_after"])
    assert 20 < pde.figures["episodes_to_threshold"] <= 700 and ppo.figures["episodes_to_threshold"] is None
    assert [row["pool_size"] for row in results()] == ["2", "0"]
    assert "Held-out success of pde minus" in (out / "tables.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_study_of_reward(study_file, out, results, tmp_path, one_thread):
    generator = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", **episodes(generator.uniform(-0.3, 0.5, 20), 0.5, generator))
    np.savez(tmp_path / "expert.npz", **episodes([1.0], 0.0, generator))
    (tmp_path / "task.md").write_text(GOAL)
    file = study_file(
        'job = "reward"\ntasks = [{task = "data.npz", expert = "expert.npz", describe = "task.md"}]\ncopies = 20\n'
        'methods = ["prof", {method = "oracle", train = "bc"}]\n'
        "candidates = 1\nrounds = 0\nupdates = 5\nheldout_episodes = 2"
    )
    keys = {"model": Script(f"```python\n{GOOD}```"), "env": Point}
    assert study(file, out=out, **keys).finished == 2
    prof, oracle = results()
    assert (
        float(prof["spearman"]) == pytest.approx(1)
        and not prof["heldout_return"]
        and float(oracle["heldout_return"]) < 0
    )
    assert outcomes(out)[0].curves == {"programs scored": [(1, float(prof["score"]))]}
    result = (out / "tables.md").read_text(encoding="utf-8").partition("## Other")[0]
    assert "Held-out return: one seed" in result and "Rank correlation with the true return: one seed" in result

    assert study(file, out=out, dry_run=True, **keys).planned_calls == 0
    np.savez(tmp_path / "expert.npz", **episodes([0.9], 0.0, generator))
    assert study(file, out=out, dry_run=True, **keys).planned_calls == 1


@pytest.mark.slow
def test_a_study_of_train(study_file, out, results, tmp_path, one_thread):
    from r3l import toy

    toy.make_model().save_pretrained(tmp_path / "tiny")
    toy.make_tokenizer().save_pretrained(tmp_path / "tiny")
    file = study_file('job = "train"\nmethods = ["grpo", "raft"]\nmodel = "tiny"\nsteps = 2\neval_every = 1')
    keys = toy.QUICK | {"tasks": [f"{toy.__file__}:Letters"]}
    assert study(file, out=out, dry_run=True, **keys).planned_episodes == 128
    assert study(file, out=out, **keys).finished == 2
    for outcome, row in zip(outcomes(out), results(), strict=True):
        assert [episodes for episodes, _ in outcome.curves["episodes"]] == [0, 32, 64]
        assert outcome.curves["generated tokens"][-1] == (int(row["generated_tokens"]), float(row["heldout_after"]))

    assert "Held-out success of grpo minus" in report(out).read_text(encoding="utf-8")
    assert study(file, out=out, dry_run=True, **keys).planned_episodes == 0
    (tmp_path / "tiny/config.json").write_text("{}")
    assert study(file, out=out, dry_run=True, **keys).planned_episodes == 128
