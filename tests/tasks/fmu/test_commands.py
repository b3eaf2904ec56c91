"""From an FMU to a controller, with the commands that docs/fmu.md gives."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import reflectrl

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_check_lists_the_variables_and_prints_a_task_file_that_works(cli, tank):
    printed = cli("check", tank.name)
    assert printed.status == 0 and "reward is a guess" in printed.stderr
    assert re.search(r"# heater +kW +0 +30 +0 +Power of the heater", printed.stdout)
    assert tomllib.loads(printed.stdout)["drive"] == {"heater": [0, 30], "flow": [0, 0.3]}
    Path("start.toml").write_text(printed.stdout)
    bare, written = cli("check", tank.name, "--json").json, cli("check", "start.toml", "--json").json
    assert bare["random_return"] == written["random_return"] and printed.stdout.endswith(bare["task_file"])
    mass = {"name": "mass", "unit": "kg", "min": 1, "max": None, "start": 20, "description": "Water in the tank"}
    assert mass in bare["fmu"]["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_reference_fmu_is_searched_with_no_task_file(reference, tmp_path, version):
    options = {"model": "none", "episodes": 20, "heldout_episodes": 2, "max_steps": 5, "workers": 1}
    result = reflectrl.search(reference("Feedthrough", version), **options, out=tmp_path / "run")
    assert -5 <= result.heldout_return <= 0 and result.policy.form.action.names[-1] == "Enumeration_input"


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_the_model_is_told_what_the_fmu_knows(tank, tmp_path):
    prompts = []

    def model(messages):
        prompts.append(str(messages))
        return '{"params": [0, 0, 1]}'

    options = {"method": "r2po", "max_calls": 2, "heldout_episodes": 2, "max_steps": 3, "workers": 1}
    reflectrl.search(tank.with_name("tank.toml"), model=model, **options, out=tmp_path / "run")
    for words in ("outlet [degC]: Temperature at the outlet", "heater [kW]", "A step is 5 s"):
        assert words in "".join(prompts)


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_scenarios_set_parameters_limits_read_any_variable_and_failures_are_counted(cli, tank):
    Path("full.py").write_text("def act(obs, memory):\n    return 25.0\n")
    cold, warm = 'cold={"inlet": 0, "flow": 0.15}', 'warm={"flow": 0.15, "ranges": {"inlet": [30, 40]}}'
    common = ("eval", "full.py", "--task", "tank.toml", "--episodes", 10, "--workers", 1, "--json")
    scored = cli(*common, "--scenario", cold, "--scenario", warm).json
    assert scored["violation_rate"] == 0.5 and scored["by_scenario"]["cold"] > scored["by_scenario"]["warm"]
    boiling = cli(*common, "--scenario", 'low={"inlet": 15, "flow": {"range": [0.04, 0.15]}}').json
    assert 0 < len(boiling["failures"]["seeds"]) < 10 and "fmi2DoStep" in boiling["failures"]["cause"]


def test_a_crash_of_the_binary_ends_only_its_process(cli, repacked):
    boiling, crash = b"if self.water >= 100:", b"if current_time >= 10 and not __import__('os').abort():"
    refused = cli("check", repacked(lambda name, content: content.replace(boiling, crash)))
    assert refused.status == 2 and "the FMU crashed (Abort" in refused.stderr


@pytest.mark.slow
def test_no_unpacked_fmu_is_left_behind(tank, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    (temporary / f"reflectrl-fmu-{'0' * 32}/binaries").mkdir(parents=True)  # as a crash leaves it
    command = [sys.executable, "-m", "reflectrl", "check", tank]
    subprocess.run(command, env=os.environ | {"TMPDIR": str(temporary)}, check=True, capture_output=True)
    assert list(temporary.iterdir()) == []


@pytest.mark.slow
def test_the_tutorial(cli, tank):
    page = (ROOT / "docs/fmu.md").read_text(encoding="utf-8")
    assert (ROOT / "examples/fmu/tank.toml").read_text() in page
    outcomes = {}
    as_json = ["--json", "--workers", 1]
    more = {"search": [*as_json, "--heldout-episodes", 20], "eval": as_json, "export": ["--episodes", 2]}
    for command in re.findall(r"^reflectrl (.*)", page, re.MULTILINE):
        verb, *arguments = shlex.split(command)
        outcomes[verb] = cli(verb, *arguments, *more.get(verb, []))
        assert outcomes[verb].status == 0, outcomes[verb].stderr
    found = outcomes["search"].json
    assert found["heldout_violation_rate"] == 0 and found["heldout_return"] > -730  # a fifth of the cost of not heating
    assert "policy_step" in Path("tank.c").read_text()
