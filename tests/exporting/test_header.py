"""The header states the period and the units, whatever the source, and can follow any other header."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import reflectrl


def header(source, **options):
    return reflectrl.export(source, out="out/p.c", episodes=0, **options).with_suffix(".h").read_text()


def test_period_and_units_come_with_a_file_a_run_and_its_policy(plant, monkeypatch):
    with Path("tank.toml").open("a") as task:
        task.write('observation_units = ["m", "m */"]\naction_units = ["l/s"]\n')
    reflectrl.search("tank.toml", start="slow.py", model="none", episodes=20, heldout_episodes=2, out="run")
    monkeypatch.setenv("PATH", "")  # no compiler, for speed
    headers = [header("slow.py", task="tank.toml")]
    headers.append(header(shutil.copy("run/policy.json", "alone.json")))
    stored = json.loads(Path("run/policy.json").read_text())
    for role in ("observation", "action"):  # as earlier releases stored it
        del stored[role]["units"], stored[role]["step_seconds"]
    for path in ("run/policy.json", "bare.json"):
        Path(path).write_text(json.dumps(stored))
    headers.append(header("bare.json", task="tank.toml"))
    Path("tank.toml").unlink()
    Path("tank.py").unlink()
    for text in [*headers, header("run"), header("run/policy.json")]:
        assert "#define POLICY_PERIOD_SECONDS 60.0 " in text
        assert "level [m]" in text and "level_setpoint [m * /]" in text and "valve [l/s]" in text


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_no_member_of_the_state_is_a_macro_of_another_header(plant):
    keys = ["SP", "sp", "PORTB", "pdTRUE", "stdin", "complex", "errno"]
    lines = [f"    memory[{key!r}] = memory.get({key!r}, {place}.0) + obs[0]" for place, key in enumerate(keys)]
    total = " + ".join(f"memory[{key!r}]" for key in keys)
    Path("mine.py").write_text("\n".join(["def act(obs, memory):", *lines, f"    return {total}"]))
    header("mine.py", task="tank.toml")
    macros = "".join(f"#define {key} (*(int *)1)\n" for key in keys if key != "sp")
    Path("main.c").write_text(f'{macros}#include "out/p.h"\npolicy_state state;\n')
    subprocess.run(["gcc", "-fsyntax-only", "main.c"], check=True)
