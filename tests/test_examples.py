import re
import runpy
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["search.py", "ask_tell.py"])
@pytest.mark.slow
def test_a_search_example_balances_the_pole(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / name))
    assert float(capsys.readouterr().out.split("held-out return:")[1].split()[0]) > 490


@pytest.mark.slow
def test_the_oven_learns_to_follow_its_setpoint(cli):
    summary = cli("search", EXAMPLES / "oven.toml", "--model", "none", "--episodes", 1000, "--json").json
    # Heating up at full power costs about 14; the best constant power scores about -37.
    assert summary["heldout_return"] > -17


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_the_tutorial_goes_from_a_pid_to_c_that_keeps_the_limit(cli, tmp_path):
    shutil.copytree(EXAMPLES / "reactor", tmp_path, dirs_exist_ok=True)
    page = (EXAMPLES.parent / "docs/tutorial.md").read_text(encoding="utf-8").replace("\\\n", "")
    outcomes = defaultdict(list)
    for command in re.findall(r"(?m)^reflectrl (.*)", page):
        verb, *arguments = shlex.split(command)
        outcomes[verb].append(outcome := cli(verb, *arguments, *["--json"] * (verb in ("search", "compare"))))
        assert outcome.status == 0, outcome.stderr
    first, safe = (each.json for each in outcomes["search"])
    assert first["start"]["gain_ci"][0] > 1 and safe["heldout_violations"]["count"] <= 1
    assert "but not with any added delay" in " ".join(outcomes["eval"][0].stdout.split())
    assert first["stress"]["delay_margin"] >= 1 and safe["stress"]["delay_margin"] >= 1
    comparison = outcomes["compare"][0].json
    assert comparison["a"]["violation_rate"] <= 1 / 300 and comparison["b"]["violation_rate"] == 115 / 600
    assert comparison["worst_case"]["a"] > -13
    assert "policy_step" in Path("policy.c").read_text()
