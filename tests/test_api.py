"""The public functions show their settings to editors, and the examples in their docstrings run."""

import doctest
import inspect
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import reflectrl
from reflectrl import jobs

ROOT = Path(__file__).parents[1]
JOBS = {"search": "search", "design_reward": "reward", "explore": "explore", "train": "train"}
USERS_FILE = """
from pathlib import Path
import reflectrl

def model(messages: list[dict[str, str]]) -> str:
    return ""

result = reflectrl.search(Path("a.toml"), model=model, limit="x < 1", start=Path("p.py"), scenario={"a": {"m": 2}})
reflectrl.search("CartPole", model="none", limit=["x < 1", "x > 0"], start="p.py", method="cma")
reflectrl.design_reward("logs.csv", expert={"observations": []}, describe="task.md", action_columns=["u"])
reflectrl.train("demo", model=Path("weights"), reflector=model)
reflectrl.compare("a", "b.py", limit="x < 1", workers=2)
reflectrl.search("CartPole", episods=5)  # call-arg
reflectrl.search("CartPole", episodes="many")  # arg-type
reflectrl.explore("demo", method="ppo2")  # arg-type
reflectrl.train("demo", step=1)  # call-arg
reflectrl.design_reward("logs.csv", describe=1)  # arg-type
reflectrl.resume("run", worker=1)  # call-arg
reflectrl.serch("CartPole")  # attr-defined
len(result.episodes)  # arg-type
"""


@pytest.mark.parametrize("name", JOBS)
def test_every_setting_is_in_the_signature_and_the_docstring(name):
    function, job = getattr(reflectrl, name), jobs.JOBS[JOBS[name]]
    parameters, text = inspect.signature(function).parameters, " ".join(function.__doc__.split())
    fields = job.load("settings", job.settings_class).model_fields
    assert parameters.keys() == {*fields, "out", "callback"}
    for setting, field in fields.items():
        assert "Any" not in parameters[setting].annotation.split(" | "), f"Give {setting} an `Accepts`."
        if not field.is_required():
            assert parameters[setting].default == field.get_default(call_default_factory=True)
            assert f" {setting}: {field.description}" in text


def test_a_setting_that_is_not_given_is_not_passed_on(monkeypatch):
    monkeypatch.setattr(jobs, "start", lambda job, values, out, callback: values)
    assert reflectrl.explore("demo", rounds=10) == {"task": "demo", "rounds": 10}


def test_the_stubs_are_not_stale():
    script = runpy.run_path(ROOT / "scripts/write_stubs.py")
    for module in script["MODULES"]:
        stub = (script["PACKAGE"] / f"{module}.pyi").read_text(encoding="utf-8")
        assert stub == script["stub_text"](module), "Run: python scripts/write_stubs.py"


@pytest.mark.slow
def test_a_type_checker_finds_exactly_the_slips_in_a_users_file(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_FILE)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages", "--output=json"]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    checked = subprocess.run([*command, "mine.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    found = [json.loads(line) for line in checked.stdout.splitlines()]
    marked = [(number, line.partition("  # ")[2]) for number, line in enumerate(USERS_FILE.splitlines(), 1)]
    errors = [(each["line"], each["code"]) for each in found if each["severity"] == "error"]
    assert errors == [(number, code) for number, code in marked if code], checked.stdout + checked.stderr


def scripted_model(messages):
    if any("def reward(" in message["content"] for message in messages):
        return "```python\ndef reward(obs, action, next_obs):\n    return -abs(next_obs[2])\n```"
    return json.dumps({"prompts": ["walk to the right"]})


@pytest.fixture(scope="module")
def pole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples") / "pole"
    return reflectrl.search("CartPole-v1", model="none", episodes=100, heldout_episodes=10, out=folder).folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "train")) for name in reflectrl.__all__]
)
def test_the_example_in_a_docstring_runs(name, pole, tmp_path, monkeypatch):
    """An example may use `reflectrl`, the search in runs/pole, `my_model`, and the weights in my-model."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pole, "runs/pole")
    if name == "train":
        from r3l.toy import make_model, make_tokenizer

        make_model().save_pretrained("my-model")
        make_tokenizer().save_pretrained("my-model")
    names = {"reflectrl": reflectrl, "my_model": scripted_model, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(reflectrl, name)), names, name, None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert outcome.attempted and not outcome.failed
