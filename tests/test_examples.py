import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["search.py", "ask_tell.py"])
def test_a_search_example_balances_the_pole(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / name))
    assert float(capsys.readouterr().out.split("held-out return:")[1].split()[0]) > 490


def test_the_oven_learns_to_follow_its_setpoint(cli):
    summary = cli("search", EXAMPLES / "oven.toml", "--model", "none", "--episodes", 1000, "--json").json
    # Heating up at full power costs about 14; the best constant power scores about -37.
    assert summary["heldout_return"] > -17
