import json
import runpy
import shutil
import tomllib
from collections import UserDict
from contextlib import closing
from fractions import Fraction
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from r3l.toy import Letters, report

import reflectrl
from reflectrl import InputError, RunError
from reflectrl.models.prompts import Prompts
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.tasks import countdown, demo, demo_model
from reflectrl.r3l.tasks.loading import load_task
from reflectrl.r3l.tasks.problems import Problems, is_correct, read_problems
from reflectrl.studies.grid import read_grid

pytestmark = pytest.mark.usefixtures("one_thread")
EXAMPLES = Path(__file__).parents[2] / "examples"


def opened(task, **options):
    return closing(load_task(TrainSettings.parse(task=task, **options)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["demo", "countdown", EXAMPLES / "train_sums.csv", f"{EXAMPLES}/train_guess.py:Guess"])
def test_a_task_replays_and_holds_its_test_problems_out(name):
    with opened(name, max_turns=3) as task:
        task.try_out(replays=True)
        train, heldout = map(set, task._problems)
        assert train and heldout and not train & heldout


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("(2 + 3) * 4", 1),
        ("4 \N{MULTIPLICATION SIGN} (3+2) = 20", 1),
        ("2 + 3 + 4", 0),
        ("5 * 4", 0),
        ("20", 0),
        ("(2 + 3) * 4 * 2 / 2", 0),
        ("2 ** 3 ** 4", 0),
        ("4 / (2 - 2)", 0),
        ("__import__('os')", 0),
        ("(" * 150, 0),
    ],
)
def test_countdown_needs_each_number_exactly_once(answer, reward):
    assert countdown.Countdown.step(None, ((2, 3, 4), 20), f"<answer>{answer}</answer>")[1] == reward


@given(st.text("0123456789+-*/() ", max_size=30))
def test_countdown_reads_any_text(text):
    result = countdown.evaluate(text)
    assert result is None or (isinstance(result[0], Fraction) and result[1])


@pytest.mark.parametrize(
    ("reply", "answer", "correct"),
    [
        ("<answer>0.5</answer>", r"\frac{1}{2}", True),
        (r"So it is $\boxed{1000}$.", "1,000", True),
        ("3 + 4 = 7, so the answer is 7.", "7", True),
        ("<think>7</think><answer>8</answer>", "7", False),
        ("<answer>paris</answer>", "Paris", True),
        ("<answer>god</answer>", "dog", False),
        ("", "0", False),
        ("<answer>on</answer>", "no", False),
        ("<answer>HO2</answer>", "H2O", False),
        ("<answer>nane-marie</answer>", "Anne-Marie", False),
        ("<answer>2024-02-01</answer>", "2024-01-02", False),
        ("<answer>2024-01-02</answer>", "2024-01-02", True),
        ("<answer>2/4/2024</answer>", "1/2/2024", False),
        ("<answer>3:30</answer>", "1:10", False),
        ("<answer>3 2 1</answer>", "1 2 3", False),
        (r"Not \boxed{Lyon} but \boxed{\text{Paris}}.", "Paris", True),
        (r"Not \boxed{Paris} but \boxed{Lyon}.", "Paris", False),
        ("<answer>-y + x</answer>", "x - y", True),
        ("<answer>0.5</answer>", "1/2", True),
        ("<answer>4</answer>", r"We add them and get $\boxed{4}$.", True),
        ("<answer>0.001</answer>", "1e-03", True),
        ("<answer>1000</answer>", "1\u202f000", True),
    ],
)
def test_answers_are_compared_as_mathematics(reply, answer, correct):
    assert is_correct(reply, answer) == correct


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("5", ["5 dollars", "5 dollars.", "$5", r"\$5.00", "€5", "**5**", r"\boxed{5 dollars}"], ["6 dollars", "-$5"]),
        ("5", ["5 km/h", "5 m^2", "5 A", "5 °C", "5 miles per hour", "5 apples a day"], ["5x", "5 x", "5 xy", "5 pi"]),
        ("5", ["5 times", "5 percent", "5 cm squared"], ["5 million", r"5 \text{ million}", "5 squared", "5 thirds"]),
        ("5", [], ["5 or 6", "$6 or $5", "5 or more", "5 to six", "5 and a half", "5 dollars 20 cents", "not 5"]),
        ("5 dollars", ["5", "$5", "5 USD", "10/2"], ["5 cents", "€5", "6"]),
        ("5 m/s", ["5 metres per second"], ["5 km/h", "5 m", "5 m/s^2"]),
        ("1200000", ["1,200,000 people", "$1.2 million", "1 200 000 pens"], ["1.2 people"]),
        (r"-\frac{1}{2}", ["-1/2 cup", "-$0.50"], ["1/2 cup"]),
        ("12 March", ["12 march"], ["12", "12 May"]),
        ("5 x", ["5x"], ["5"]),
    ],
)
def test_a_unit_does_not_spoil_a_right_number_nor_save_a_wrong_one(answer, right, wrong):
    assert [given for given in right + wrong if is_correct(f"<answer>{given}</answer>", answer)] == right


def test_answers_are_checked_on_windows_where_math_verify_cannot_start_its_timer(monkeypatch):
    for module in ("math_verify.utils", "reflectrl.r3l.tasks.problems"):
        monkeypatch.setattr(f"{module}.os", SimpleNamespace(name="nt"))
    monkeypatch.setattr("multiprocessing.Process", None)
    assert is_correct("<answer>0.125</answer>", "1/8")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'problem,answer\n"1, doubled",2\nHalf,0.50\n'),
        ("a.CSV", "\ufeffMy sums;\r\n\r\nQuestion;Answer\r\n1, doubled;2\r\n;\r\nHalf;0,50\r\n"),
        ("a.jsonl", '{"Problem": "1, doubled", "answer": 2}\r\n\r\n{"question": "Half", "answer": "So #### 0.50"}'),
    ],
)
def test_files_as_users_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_problems(tmp_path / name) == [("1, doubled", "2"), ("Half", "0.50")]


def test_truth_values_and_grouped_decimals_are_answers(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"problem": "Is it?", "answer": false}')
    (tmp_path / "a.csv").write_text("problem;answer\nHow much?;1.234,5")
    assert read_problems(tmp_path / "a.jsonl") == [("Is it?", "false")]
    assert read_problems(tmp_path / "a.csv") == [("How much?", "1234.5")]


def chat(*texts, system="Be brief."):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


def test_chat_style_rows_and_several_heldout_files(tmp_path):
    files = {
        "train": [
            {"prompt": chat("1+1"), "reward_model": {"ground_truth": 2}},
            {"messages": chat("1+2", "3", "Doubled?", "So <answer>6</answer>")},
            {"messages": chat("2+2", "A guess"), "answer": 4},
        ],
        "a": [{"prompt": chat("3+3", system="In French."), "answer": "six"}],
        "b": [{"problem": "4+4", "answer": 8}, {"prompt": [{"role": "User ", "content": "5+5"}], "answer": 10}],
        "bad": [{"messages": [{"role": "tool", "content": "?"}]}],
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = Problems(tmp_path / "train.jsonl", [tmp_path / "a.jsonl", tmp_path / "b.jsonl"])
    assert task.rules == "Be brief."
    assert task.train_problems == [("1+1", "2"), ("User: 1+2\n\nAssistant: 3\n\nUser: Doubled?", "6"), ("2+2", "4")]
    assert task.heldout_problems == {"a": [("In French.\n3+3", "six")], "b": [("4+4", "8"), ("5+5", "10")]}
    with pytest.raises(InputError, match=r"Line 1 .* has a message that cannot be read"):
        read_problems(tmp_path / "bad.jsonl")


def test_the_split_ignores_order_and_repeats(tmp_path):
    lines = [json.dumps({"problem": f"{n} + 0", "answer": n}) for n in range(20)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "b.jsonl").write_text("\n".join(2 * lines[::-1]))
    first, second = Problems(tmp_path / "a.jsonl"), Problems(tmp_path / "b.jsonl")
    assert first.heldout_problems == second.heldout_problems and len(first.heldout_problems) == 4
    assert set(first.train_problems) == set(second.train_problems)


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["dmeo"], "", "Did you mean 'demo'"),
        (["gone.csv"], "", "Cannot read"),
        (["a.jsonl"], "", "holds no problems"),
        (["a.jsonl"], '{"problem": "1", "answer": 1}\n[', "Line 2"),
        (["a.jsonl"], '{"problem": "1"}', "has no answer"),
        (["a.jsonl"], '{"problem": "1", "answer": "#####"}', "no answer after its ####"),
        (["a.jsonl"], '{"problem": "1", "answer": 1}', "none is left"),
        (["countdown", "--task-kwargs", '{"size": 3}'], "", "it takes: numbers, largest"),
        (["demo", "--method", "grpo", "--no-pivot"], "", "belongs to --method r3l"),
        (["demo", "--model", "openai:gpt"], "", "--reflector"),
        (["demo", "--max-calls", "3"], "", "applies to --reflector"),
        (["demo", "--reflector", "olama:x"], "", "Did you mean 'ollama'"),
        (["demo", "--model", "."], "", "Cannot load"),
        (["demo", "--seed", str(2**64)], "", "Bad value for 'seed'"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(cli, tmp_path, arguments, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    outcome = cli("train", *arguments, "--out", "out")
    assert outcome.status == 2 and message in outcome.stderr and not (tmp_path / "out").exists()


def test_a_task_that_does_not_replay_is_named_before_training(train):
    class Dice(Letters):
        rolls = count()

        def step(self, state, reply):
            return f"rolled {next(self.rolls)}", 0.0, False

    with pytest.raises(
        InputError, match=r"Dice does not replay identically: at turn 1 .*'rolled 0' and then 'rolled 1'"
    ):
        train(Dice)
    assert train(Dice, pivot=False, steps=1, reflector=lambda _: report(pivot=1)).steps == 1


def test_a_replay_that_differs_only_later_is_named_too(train):
    class Drifting(Letters):
        resets = count()

        def reset(self, problem):
            return [], f"day {next(self.resets) if problem else 0}"

    with pytest.raises(InputError, match="Drifting does not replay identically: at turn 0"):
        train(Drifting, reflector=lambda _: report(pivot=1))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self, problem: "text"}, r"return \(state, observation text\)"),
        ({"step": lambda self, state, reply: ("", 0, False, False, {})}, "reward, done"),
        ({"step": lambda self, state, reply: ("", float("nan"), True)}, "reward nan"),
        ({"step": lambda self, state, reply: 1 / 0}, "ZeroDivisionError"),
        ({"step": lambda self, state, reply: ("", np.ones(2), True)}, "reward, done"),
        ({"train_problems": []}, "0 training problems"),
        ({"train_problems": UserDict({"a": 1})}, "lists or ranges"),
        ({"train_problems": property(lambda self: 1 / 0)}, "ZeroDivisionError"),
        ({"parallel": 0}, "`parallel` a whole number"),
        ({"rules": "x" * 3000}, "the context holds 2,048"),
        ({"grammar": "start: ("}, "grammar"),
    ],
)
def test_a_faulty_task_is_refused_with_its_fault(train, members, message):
    with pytest.raises(InputError, match=message):
        train(type("Faulty", (Letters,), members))


@pytest.mark.parametrize(("method", "template"), [("r3l", "guidance"), ("pde", "propose")])
def test_a_faulty_template_is_refused_before_any_call(train, tmp_path, method, template):
    (tmp_path / f"{template}.jinja").write_text("{{ typo }}")
    calls = []
    with pytest.raises(InputError, match="'typo' is undefined"):
        train(method=method, prompts=tmp_path, reflector=lambda _: calls.append(1) or report(), out=tmp_path / "out")
    assert not calls and not (tmp_path / "out").exists()


def test_a_template_that_mixes_types_is_named(train, tmp_path):
    (tmp_path / "guidance.jinja").write_text("{{ 1 + report }}")
    with pytest.raises(InputError, match=r"guidance\.jinja failed"):
        train(prompts=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"reflection_tokens": 2048}, "no room for a reflection"), ({"reflector": "local:."}, "Cannot load")],
)
def test_a_reflector_that_cannot_work_leaves_no_folder(train, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(steps=1, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_problems_that_do_not_fit_the_context_are_reported(train, caplog):
    class Wordy(Letters):
        def reset(self, problem):
            return [], "x" * (100 if problem else 1)

    train(Wordy, method="grpo", steps=1, context_tokens=64)
    assert "held-out episodes outgrew" in caplog.text and "training episodes outgrew" in caplog.text


@pytest.mark.slow
def test_r3l_tells_rewards_above_one_apart(train, caplog):
    class Points(Letters):
        max_turns = 1

        def step(self, state, reply):
            return "", 100 if reply.isascii() and reply.isalpha() else 10, True

    result = train(Points, method="r3l", retry=False, steps=8)
    assert result.heldout_reward_before < 50 < result.heldout_reward_after and "more than 1" in caplog.text


@pytest.mark.parametrize(
    ("problem", "reply", "answer", "right"),
    [
        ("Sort 3, 1, 2.", "<answer>3, 1, 2</answer>", "1, 2, 3", False),
        ("Sort 3, 1, 2.", "<answer>1,2,3.0</answer>", "1, 2, 3", True),
        ("The next two terms?", r"So \boxed{\frac{1}{8}, \frac{1}{4}}", r"\frac{1}{4}, \frac{1}{8}", False),
        ("The next two terms?", r"So \boxed{0.25, \frac{1}{8}}", r"\frac{1}{4}, \frac{1}{8}", True),
        ("Give the roots in increasing order.", "<answer>2, -2</answer>", "-2, 2", False),
        ("Find all roots.", "<answer>2, -2</answer>", "-2, 2", True),
        ("Which?", r"<answer>\{2, 1\}</answer>", r"\{1, 2\}", True),
    ],
)
def test_a_list_keeps_its_order_unless_a_set_is_asked_for(problem, reply, answer, right):
    assert is_correct(reply, answer, problem) == right


@pytest.mark.parametrize(
    ("columns", "shown"),
    [
        ({"context": "Al is 4.", "id": 7, "explanation": "It is B."}, "Context: Al is 4.\nAge?"),
        ({"choices": ["3", "4"]}, "Age?\nA. 3\nB. 4"),
        ({"choices": ["three", "four"], "answer": 0}, "Age?\n0. three\n1. four"),
        ({"choices": {"text": ["3", "4"], "label": ["A", "B"]}}, "Age?\nA. 3\nB. 4"),
        ({"A": 3, "B": 4}, "Age?\nA: 3\nB: 4"),
    ],
)
def test_a_problem_is_shown_with_its_context_and_choices(tmp_path, columns, shown):
    (file := tmp_path / "problems.jsonl").write_text(json.dumps({"question": "Age?", "answer": "B"} | columns))
    assert [read_problems(file, context)[0][0] for context in (None, [])] == [shown, "Age?"]


@pytest.mark.parametrize(
    ("task", "name", "resolved"), [("a.csv", "heldout", True), ("searcher", "env", True), ("a.py:f", "heldout", False)]
)
def test_our_tasks_second_files_are_found_from_any_directory(tmp_path, monkeypatch, task, name, resolved):
    monkeypatch.chdir(tmp_path)
    Path("b.csv").touch()
    recorded = TrainSettings.parse(task=task, task_kwargs={name: "b.csv"}).task_kwargs[name]
    assert recorded == (str(Path("b.csv").resolve()) if resolved else "b.csv")


def test_an_untidy_task_still_finishes(train, caplog):
    class Untidy(Letters):
        max_turns, parallel = np.int64(2), None

        def reset(self, problem):
            return [], "caf\udce9"

        def close(self):
            raise ConnectionError("already gone")

    assert train(Untidy, method="grpo", steps=1).steps == 1 and "already gone" in caplog.text


@pytest.mark.slow
def test_a_task_that_fails_in_training_leaves_a_resumable_run(train, tmp_path):
    class Flaky(Letters):
        resets = count()

        def reset(self, problem):
            assert next(self.resets) != 120, "lost the connection"
            return super().reset(problem)

    with pytest.raises(RunError, match="lost the connection"):
        train(Flaky, method="grpo", steps=3, save_every=1, out=tmp_path / "flaky")
    with pytest.raises(InputError, match="task, data"):
        reflectrl.resume(tmp_path / "flaky", task=type("Other", (Letters,), {"train_problems": range(7)}))
    assert reflectrl.resume(tmp_path / "flaky", task=Flaky).steps == 3


def test_the_demos_lessons_never_say_which_colour_is_right():
    lessons = list(islice(demo_model.lessons(Prompts("reflectrl.r3l")), 600))
    smiles = {True: [], False: []}  # by whether the colour follows the hidden rule
    for base, _, _ in lessons:
        for reply, observation in zip(base.replies, base.observations[1:], strict=True):
            animal, colour = reply.removesuffix("</action>").split()[2:]
            smiles[demo.HIDDEN_RULE[animal] == colour].append("smiles" in observation)
    assert fmean(smiles[True]) == pytest.approx(fmean(smiles[False]), abs=0.05)
    for base, reflection, retry in lessons:
        named = [colour for colour in demo.COLOURS if f" {colour}" in reflection]
        assert named == [] if retry is None else f"frowns at {''.join(named)}." in base.observations[retry.start + 1]


@pytest.mark.slow
def test_the_demo_makes_its_model_once(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(demo_model, "MAX_STEPS", 3)
    arguments = "train", "demo", "--steps", 1, "--problems", 1, "--heldout-problems", 2, "--json"
    first, second = cli(*arguments, "--probe-episodes", 2), cli(*arguments, "--probe-episodes", 0)
    assert first.json["probe"]["first_tries"] == 2
    assert first.json["reflection_tokens"] == second.json["reflection_tokens"] > 0
    assert "making the demo's model" in first.stderr and "making" not in second.stderr


@pytest.mark.slow
def test_a_trained_searcher_works_as_the_model_of_a_search(train, tmp_path):
    options = {"steps": 1, "problems": 1, "group_size": 4, "reply_tokens": 64, "heldout_problems": 2}
    trained = train("searcher", lora_rank=2, **options)
    assert trained.method == "grpo" and trained.flat_groups == 0
    found = reflectrl.search(
        "MountainCarContinuous", method="props", model=f"local:{trained.checkpoint}", warmup=1, iterations=1,
        out=tmp_path / "search",
    )  # fmt: skip
    assert found.model_calls == 1


@pytest.mark.slow
def test_the_searcher_is_rewarded_for_a_policy_that_climbs():
    with opened("searcher") as task:
        state, prompt = task.reset(0)
        rewards = [task.step(state, json.dumps({"params": p}))[1] for p in ([0, 0, 6], [0, 0, 0], [0, 500, 0])]
        assert prompt.count("] -> ") == 1 and rewards[0] < rewards[1] < rewards[2] and task.finish(state, rewards[2])


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("java") and find_spec("scienceworld")), reason="needs Java and scienceworld")
def test_scienceworld_replays_and_pays_its_cumulative_score():
    from reflectrl.r3l.tasks.scienceworld import ScienceWorld

    with closing(ScienceWorld(["lifespan-longest-lived"], simulators=1)) as task:
        problem, simulator = task.train_problems[0], task._started[0]
        simulator.load(*problem, "easy", generateGoldPath=True)
        actions = simulator.get_gold_action_sequence()

        def play():
            state, observation = task.reset(problem)
            steps = [task.step(state, f"<action>{action}</action>") for action in actions]
            task.release(state)
            return observation, steps

        first = play()
        assert first == play()
        assert sum(reward for _, reward, _ in first[1]) == pytest.approx(1) and first[1][-1][2]


@pytest.mark.parametrize("task", ["scienceworld", "countdown"])
def test_the_papers_settings_are_valid(task):
    settings = runpy.run_path(EXAMPLES / "train_paper.py")["settings"](task)
    assert TrainSettings.parse(task=task, **settings).problems * settings["group_size"] == 768


@pytest.mark.parametrize(("name", "columns"), [("r3l", 8), ("r3l-ablations", 9)])
def test_the_papers_study_files_have_each_method_on_both_tasks(name, columns):
    cells = read_grid(tomllib.loads((EXAMPLES / "studies" / f"{name}.toml").read_text()))[1]
    assert len({(cell.task, cell.label) for cell in cells}) == 2 * columns
