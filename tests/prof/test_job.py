import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from prof.toy import GOAL, GOOD, POOR, Script, episodes

from reflectrl import InputError, RunError, design_reward, resume
from reflectrl.models.chat import Reply
from reflectrl.runs.stored import StoredRun

pytestmark = pytest.mark.usefixtures("no_child")

INVENTED = "def reward(obs, action, next_obs):\n    return velocity\n"
REFINING = (POOR, "def reward(obs, action, next_obs):\n    return obs[1]", "THE LOSS", "THE GRADIENT", GOOD)


def entries(folder, kind):
    return [entry["data"] for entry in StoredRun(folder).entries(kind)]


def test_refinement_follows_loss_gradient_and_update(logs, tmp_path):
    model = Script(*REFINING)
    result = design_reward(**logs, model=model, out=tmp_path / "run")
    assert [call["role"] for call in entries(result.folder, "call")] == [
        *["generate"] * 2,
        "loss",
        "gradient",
        *["update"] * 2,
    ]
    assert GOAL in model.prompts[0] and POOR in model.prompts[2] and "return obs[1]" in model.prompts[2]
    assert "THE LOSS" in model.prompts[3] and "THE GRADIENT" in model.prompts[4]
    assert (result.found_by, result.candidates, result.gaming) == ("model", 3, False)
    assert result.score > 0.95 and result.spearman == pytest.approx(1)

    reward = runpy.run_path(result.folder / "reward.py")["reward"]
    with np.load(result.folder / "relabelled.npz") as data:
        paid = np.array(list(map(reward, data["observations"], data["actions"], data["next_observations"])))
        np.testing.assert_allclose(data["rewards"], paid, atol=1e-6)


@pytest.mark.parametrize(("termination", "span"), [("failure", [0, 2]), ("success", [-2, 0])])
def test_reward_py_is_the_reward_that_was_ranked_and_labels_the_data(logs, tmp_path, termination, span):
    def falls_after(lengths):
        tilts = np.concatenate([np.linspace(0, 1, length + 1)[1:] for length in lengths])[:, None]
        ends = np.isin(np.arange(len(tilts)) + 1, np.cumsum(lengths))
        steps = {"observations": tilts - 0.01, "actions": tilts / 3, "next_observations": tilts}
        return steps | {"terminals": ends, "rewards": np.ones(len(tilts))}

    # As written, it pays for falling at once. Its names are those that the scaling would like to use.
    program = "scale = unscaled_reward = 3.0\ndef reward(obs, action, next_obs):\n    return -scale * next_obs[0] ** 2"
    logs |= {"data": falls_after(range(5, 25)), "expert": falls_after([40]), "termination": termination}
    result = design_reward(**logs, model=Script(program), rounds=0, out=tmp_path / "run")
    reward = runpy.run_path(result.folder / "reward.py")["reward"]
    with np.load(result.folder / "relabelled.npz") as data:
        paid = np.array(list(map(reward, data["observations"], data["actions"], data["next_observations"])))
        np.testing.assert_allclose(data["rewards"], paid, atol=1e-6)
    assert [paid.min(), paid.max()] == pytest.approx(span, abs=1e-6)
    assert (result.data_score, result.spearman) == pytest.approx((1, 1) if termination == "failure" else (0, -1))


def test_the_best_survives_a_bad_round(logs, tmp_path):
    result = design_reward(**logs, model=Script(GOOD, POOR, "why", "how", INVENTED), out=tmp_path / "run")
    assert (result.best_candidate, result.rejected) == (1, 6)


def test_a_rejection_goes_back_to_the_model_and_has_no_score(logs, tmp_path):
    notes = tmp_path / "notes.txt"
    model = Script(f"def reward(obs, action, next_obs):\n    open({str(notes)!r}, 'w')", INVENTED, GOOD)
    result = design_reward(**logs, model=model, rounds=0, out=tmp_path / "run")
    assert "`open` is not allowed" in model.prompts[1] and "`velocity` is not defined" in model.prompts[2]
    assert ["fitted" in entry for entry in entries(result.folder, "candidate")] == [False, False, True]
    assert not notes.exists()


def test_with_no_valid_program_the_run_stops_and_a_resumed_one_asks_again(logs, tmp_path):
    with pytest.raises(RunError, match=r"No reward program was valid.*velocity"):
        design_reward(**logs, model=Script(INVENTED), out=tmp_path / "run")
    assert not (tmp_path / "run/reward.py").exists()
    assert resume(tmp_path / "run", model=Script(GOOD)).rejected == 6


def test_true_rewards_change_nothing_but_the_verdict(logs, tmp_path):
    with np.load(logs["data"]) as stored:
        flipped = dict(stored) | {"rewards": -7 * stored["rewards"]}
    models = Script(*REFINING), Script(*REFINING)
    first = design_reward(**logs | {"tuning": 20}, model=models[0], out=tmp_path / "a")
    second = design_reward(**logs | {"tuning": 20, "data": flipped}, model=models[1], out=tmp_path / "b")
    assert models[0].prompts == models[1].prompts
    assert entries(first.folder, "candidate") == entries(second.folder, "candidate")
    assert first.spearman == pytest.approx(-second.spearman)


def test_an_interrupted_run_and_a_replay_end_like_the_first(logs, tmp_path):
    logs["tuning"] = 20
    whole = design_reward(**logs, model=Script(*REFINING), out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        design_reward(**logs, model=Script(*REFINING[:3], KeyboardInterrupt()), out=tmp_path / "cut")
    rest = Script(*REFINING[3:])
    (tmp_path / "cut/reward.py").write_text("# edited")
    resumed = resume(tmp_path / "cut", model=rest)
    assert (tmp_path / "cut/reward.kept-1.py").read_text() == "# edited"
    replayed = design_reward(**logs, model=f"replay:{whole.folder}", out=tmp_path / "replay")
    assert len(rest.prompts) == 3 and whole.summary == resumed.summary == replayed.summary
    assert len({(each.folder / "reward.py").read_text() for each in (whole, resumed, replayed)}) == 1


def test_changed_data_is_noticed_on_resuming(logs, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        design_reward(**logs, model=Script(GOOD, KeyboardInterrupt()), out=tmp_path / "run")
    np.savez(logs["expert"], **episodes([0.8], 0.0, np.random.default_rng(1)))
    with pytest.raises(InputError, match="have changed"):
        resume(tmp_path / "run", model=Script(GOOD))


def test_the_budget_stops_the_run_and_keeps_the_best(logs, tmp_path):
    result = design_reward(**logs, model=Script(POOR, GOOD), max_calls=3, out=tmp_path / "run")
    assert (result.stop_reason, result.model_calls, result.best_candidate) == ("max_calls", 2, 2)


def test_by_default_only_a_weak_author_s_constants_are_tuned(logs, tmp_path, monkeypatch):
    monkeypatch.setattr("reflectrl.prof.job.TUNING_TRIALS", 10)
    for name, model in ("capable", Script(GOOD)), ("random", "none"):
        run = design_reward(**logs | {"tuning": None}, model=model, rounds=0, out=tmp_path / name)
        assert ('"kind":"tuning"' in (run.folder / "journal.jsonl").read_text()) == (name == "random")


def test_tuning_repairs_a_wrong_weight(logs, tmp_path):
    model = Script("def reward(obs, action, next_obs):\n    return 2.0 * obs[1] - 0.2 * abs(next_obs[0])")
    result = design_reward(**logs | {"tuning": 100}, model=model, rounds=0, out=tmp_path / "run")
    written, tuned = (entry["fitted"] for entry in entries(result.folder, "candidate"))
    assert tuned["noise"] > written["noise"] and result.found_by == "model and tuning" and result.spearman > 0.95


def test_a_reward_that_memorises_an_expert_episode_is_caught(logs, tmp_path):
    experts = episodes([1.0, 1.0], 0.0, np.random.default_rng(1))
    np.savez(logs["expert"], **experts)
    spike = "def reward(obs, action, next_obs):\n    return 99 * (obs[1] == {!r}) + 1e-6 * abs(obs[0])".format
    model = Script(*(spike(float(experts["observations"][row, 1])) for row in (3, 23)), GOOD)
    result = design_reward(**logs | {"candidates": 3}, model=model, rounds=0, out=tmp_path / "run")
    (gamer,) = [entry for entry in entries(result.folder, "candidate") if entry["gaming"]]
    assert gamer["fitted"]["data"] == gamer["fitted"]["noise"] == 1 and result.best_candidate == 3


@pytest.mark.slow
def test_the_command_needs_no_model_and_no_extra(logs, tmp_path):
    arguments = [
        "reward",
        logs["data"],
        "--expert",
        logs["expert"],
        "--copies=50",
        "--tuning=20",
        "--out=run",
        "--json",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "reflectrl", *arguments, "--model=none"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "h5py", "minari", "ot", "safetensors"}
    summary = json.loads(done.stdout)
    assert summary["found_by"].startswith("random") and summary["model_calls"] == 0 and summary["spearman"] > 0.8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert": None}, "Give --expert"),
        ({"describe": None}, "Give --describe"),
        ({"describe": "missing.md"}, "Cannot read"),
        ({"data": "missing.npz"}, "There is no file"),
        ({"data": episodes([1.0], 0.0, np.random.default_rng(0))}, "one episode"),
        ({"env": "Pendulum-v1"}, "Add --train"),
        ({"env": "Pendulum-v1", "train": "iql"}, "observation has 3 entries, but the data's has 2"),
    ],
)
def test_bad_input_is_refused_before_any_call(logs, tmp_path, changes, message):
    model = Script(GOOD)
    with pytest.raises(InputError, match=message):
        design_reward(**logs | changes, model=model, out=tmp_path / "run")
    assert not model.prompts and not (tmp_path / "run").exists()


def test_the_report_shows_an_unfinished_and_a_finished_run(logs, tmp_path, cli):
    markup = GOOD + "# <script>alert(1)</script>\n"
    with pytest.raises(KeyboardInterrupt):
        design_reward(**logs, model=Script(INVENTED, POOR, KeyboardInterrupt()), out=tmp_path / "run")
    assert cli("report", "run").status == 0
    assert "The best so far" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    resume(tmp_path / "run", model=Script(POOR, "THE LOSS", "THE GRADIENT", markup))
    assert cli("report", "run").status == 0
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    for shown in (
        "is not defined",
        "Noisy copies",
        "held-out noise",
        "THE GRADIENT",
        "It takes the lead",
        "+# &lt;scr",
    ):
        assert shown in page
    assert "<script>alert" not in page


def test_an_embedded_model_gets_a_grammar_and_its_line_becomes_a_function(logs, tmp_path, monkeypatch):
    requests = []

    class Embedded:
        name, context_tokens, embedded, sees_images = "scripted", 8192, True, False

        def complete(self, request):
            requests.append(request)
            return Reply("return 0.0 - 1.0 * obs_0 ** 2 + 1.0 * obs_0" if request.grammar else "Advice.", 1, 1)

    monkeypatch.setattr("reflectrl.models.adviser.find_model", lambda *_: Embedded())
    result = design_reward(**logs, model=Script(), out=tmp_path / "run")
    assert [bool(request.grammar) for request in requests] == [True, True, False, False, True, True]
    assert "Reward: return 0.0 - 1.0 * obs_0 ** 2\nAdvice: Advice." in requests[-1].messages[-1]["content"]
    assert runpy.run_path(result.folder / "reward.py")["unscaled_reward"](None, None, [3.0, 0.0]) == -9


def test_columns_in_another_order_than_the_environments_are_refused(tmp_path):
    (tmp_path / "task.toml").write_text('env = "MountainCarContinuous-v0"\nobservation_names = ["place", "speed"]')
    (tmp_path / "log.csv").write_text("episode,Speed,Place,action\n" + "0,0,1,0.5\n0,1,2,0.1\n0,2,2,0.3\n")
    with pytest.raises(InputError, match="environment's is place, speed"):
        design_reward(tmp_path / "log.csv", method="bc", env=tmp_path / "task.toml", out=tmp_path / "run")


def test_the_model_sees_the_columns_names_in_any_script(logs, tmp_path):
    rows = "".join(f"{place // 5},{place * 7 % 20},{place % 3},1,{place % 2},{place / 20}\n" for place in range(20))
    (tmp_path / "log.csv").write_text(f"episode,écart_vitesse,坡度,P,p,action\n{rows}", encoding="utf-16")
    model, files = Script(GOOD), {"data": tmp_path / "log.csv", "expert": tmp_path / "log.csv"}
    design_reward(**logs | files, encoding="utf-16", model=model, rounds=0, out=tmp_path / "run")
    for place, name in enumerate(["écart_vitesse", "坡度", "P", "p"]):
        assert f"obs[{place}] | {name} |" in model.prompts[0]
        assert f"# obs[{place}]: {name}\n" in (tmp_path / "run/reward.py").read_text(encoding="utf-8")
