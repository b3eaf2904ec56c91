import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import reflectrl
from reflectrl import InputError, RunError
from reflectrl.cli.main import main
from reflectrl.compiler.c import RESERVED, Names, comment_lines
from reflectrl.exporting import c_files
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policies.storage import save_policy
from reflectrl.tasks.spaces import Layout

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

STRICT = "-std=c99 -O2 -Wall -Wextra -Werror -pedantic -fsanitize=address,undefined -fno-sanitize-recover"
PI = """KP = 0.5
KI = 0.1

def act(obs, memory):
    level, setpoint = obs
    memory["total"] = memory.get("total", 0.0) + setpoint - level
    return KP * (setpoint - level) + KI * memory["total"]
"""
PAIR, VALVE = Layout.of(spaces.Box(-9, 9, (2,)), "observation"), Layout.of(spaces.Box(0.5, 1.5), "action")
MIXED = spaces.Tuple(
    [spaces.Discrete(3, start=-1), spaces.Box(-1, 2, (2,)), spaces.MultiBinary(1), spaces.Box(0, 9, (1,), int)]
)
FINITE = spaces.MultiDiscrete([3, 2], start=[-1, 4])


def exported(policy, folder, name="policy.c", **options):
    save_policy(policy, folder)
    return reflectrl.export(folder, out=folder / name, **options)


def run_c(folder, *arguments):
    for command in (["gcc", *STRICT.split(), *arguments, "-lm"], ["./a.out"]):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "observation", "action", "precision"),
    [
        ("linear", spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-np.inf, np.inf, (1,)), "double"),
        ("linear", MIXED, MIXED, "float"),
        ("mlp", spaces.Box(-1, 1, (9,)), spaces.Discrete(7, start=2), "double"),
        ("table", FINITE, FINITE, "float"),
        ("table", spaces.Discrete(9), spaces.Discrete(3, start=1), "double"),
    ],
)
def test_every_kind_passes_its_self_check_in_a_strict_build(tmp_path, kind, observation, action, precision):
    form = choose_form(Layout.of(observation, "observation"), Layout.of(action, "action"), kind)
    policy = Policy(form, form.random_params(np.random.default_rng(0)))
    assert exported(policy, tmp_path, precision=precision) == tmp_path / "policy.c"
    run_c(tmp_path, "-DPOLICY_CHECK_MAIN", "-Wdouble-promotion", "policy.c", "policy_check.c")


def test_the_interface_with_bad_readings_failures_and_two_policies_in_one_build(tmp_path):
    exported(program_policy(PI, PAIR, VALVE), tmp_path)
    fragile = (
        'def act(obs, memory):\n    memory["n"] = memory.get("n", 0) + 1\n    return memory["n"] + 0 / int(obs[0])\n'
    )
    exported(program_policy(fragile, PAIR, VALVE), tmp_path, "second one.c", prefix="other")
    (tmp_path / "main.c").write_text("""
        #include <math.h>
        #include <stdio.h>
        #include "policy.h"
        #include "second one.h"
        int main(void) {
            const double seen[][2] = {{1, 2}, {NAN, 2}, {1, 2}, {0, 9}, {1, 1}};
            double u, v;
            policy_state first;
            other_state second;
            policy_reset(&first);
            other_reset(&second);
            for (int step = 0; step < 5; step++) {
                policy_step(&first, seen[step], &u);
                other_step(&second, seen[step], &v);
                printf("%g %g %d,", u, v, second.failed_line);
            }
            return 0;
        }
    """)
    steps = run_c(tmp_path, "main.c", "policy.c", "second one.c").split(",")
    assert steps == ["0.6 1 0", "1 1 0", "0.7 1.5 0", "1.5 1 3", "1.1 1 3", ""]
    source = (tmp_path / "policy.c").read_text()
    assert ".kp = 0.5," in source and "KP * (setpoint - level) + KI * state->total" in source
    assert re.findall("#include (.*)", source) == ["<math.h>", '"policy.h"']


def test_names_stay_text(tmp_path):
    observation = PAIR.named(["*/ #error out /*\n#error out ??/", "\u5761\u5ea6\\"], "")
    source = """NAN = 1.0  # */ #error out \\
M_PI = 2.0
LOW = 3.0
POLICY_H = 4.0
def act(obs, memory):
    double, y0, sin, state, \u00e9cart, action, smaller = *obs, NAN, M_PI, LOW, POLICY_H, min(obs)
    memory["*/ int"] = memory.get("*/ int", 0) + 1
    memory["int"], memory["failed_line"] = memory.get("int", 1.0) / 2, memory.get("failed_line", 0) + 1
    memory["mode"] = "};" if double > 0 else "1"
    extra = math.sin(sin) + memory["*/ int"] + memory["int"] + memory["failed_line"] + (memory["mode"] == "1")
    return 1 + math.tanh((double + y0 + state + \u00e9cart + action + smaller + extra) / 50) / 2
"""
    exported(program_policy(source, observation, VALVE.named(["size"], "")), tmp_path)
    run_c(tmp_path, "-std=gnu99", "-DPOLICY_CHECK_MAIN", "policy.c", "policy_check.c")


@given(st.lists(st.text("*/?\\\n\r_ 1aé") | st.sampled_from(sorted(RESERVED)), max_size=6))
def test_any_words_give_distinct_identifiers_and_closed_comments(texts):
    names = Names()
    given_out = [names.new(text) for text in texts]
    assert len(set(given_out) - RESERVED) == len(texts)
    assert all(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) for name in given_out)
    assert not any(re.search(r"\*/|/\*|\?\?|\\$|[\r\n]", line) for text in texts for line in comment_lines(text))


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_the_c_drives_the_simulator_on_the_held_out_seeds(plant, capsys):
    Path("pi.py").write_text(PI)
    summary = reflectrl.search(
        "tank.toml", start="pi.py", model="none", episodes=30, heldout_episodes=5, out="run"
    ).summary
    with pytest.raises(SystemExit, match="0"):
        main(["export", "run", "--out", "c/ctl.c"])
    score, printed = f"{summary['heldout_return']:.6g}", capsys.readouterr().out
    assert f"over 5 episodes of the simulator: C {score}, Python {score}." in printed
    assert "held-out episodes" in Path("c/ctl_check.c").read_text()
    assert "POLICY_OBS_LEVEL_SETPOINT = 1" in Path("c/ctl.h").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_c_that_acts_differently_is_an_error(plant, monkeypatch):
    lowered = c_files.lowered
    monkeypatch.setattr(c_files, "changeable_gains", lambda policy: {})
    monkeypatch.setattr(c_files, "lowered", lambda policy: lowered(Policy(policy.form, policy.params / 2)))
    with pytest.raises(RunError, match=r"differs from Python on \d+ of .* return differs"):
        reflectrl.export("slow.py", out="policy.c", task="tank.toml", episodes=5)


def test_without_a_compiler_or_a_simulator_the_c_is_written_and_said_to_be_untested(tmp_path, monkeypatch, capsys):
    save_policy(program_policy(PI, PAIR, VALVE), tmp_path)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path), "--out", str(tmp_path / "a.c")])
    printed = capsys.readouterr().out
    assert "untested" in printed and "simulator was not run" in printed and (tmp_path / "a.h").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os\n\ndef act(obs, memory):\n    return 0\n", "line 1: cannot import os"),
        ("import numpy as np\ndef act(obs, memory):\n    return np.linalg.eigvals(np.diag(obs))\n", "line 3: .*eig"),
    ],
)
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_program_that_cannot_become_c_is_refused_with_its_line(plant, source, cause):
    Path("mine.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        reflectrl.export("mine.py", out="out/policy.c", task="tank.toml")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("policy.cpp", {}, "suffix"),
        ("policy", {}, "suffix"),
        ('a"b.c', {}, "plainer name"),
        ("policy.c", {"prefix": "a;b"}, "prefix"),
        ("policy.c", {"precision": "half"}, "double or float"),
        ("policy.py", {"precision": "float"}, "are for C"),
    ],
)
def test_bad_options_are_refused(tmp_path, name, options, cause):
    with pytest.raises(InputError, match=cause):
        exported(program_policy(PI, PAIR, VALVE), tmp_path, name, **options)


@pytest.mark.parametrize(("out", "mine"), [("a.c", "a.c"), ("a.c", "a.h"), ("a.c", "a_check.c"), ("a.fmu", "a.fmu")])
def test_only_our_own_files_are_replaced(tmp_path, monkeypatch, out, mine):
    monkeypatch.setenv("PATH", "")  # no compiler, for speed
    policy = program_policy(PI, PAIR, VALVE)
    (tmp_path / mine).write_text("precious")
    with pytest.raises(InputError, match="exists"):
        exported(policy, tmp_path, out)
    assert [path.read_text() for path in tmp_path.glob("a*")] == ["precious"]
    (tmp_path / mine).unlink()
    assert exported(policy, tmp_path, out).read_bytes() == exported(policy, tmp_path, out).read_bytes()


def header(source, **options):
    return reflectrl.export(source, out="out/p.c", episodes=0, **options).with_suffix(".h").read_text()


@pytest.mark.slow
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


@pytest.mark.usefixtures("simulator_in_this_process")
def test_no_member_of_the_state_is_a_macro_of_another_header(plant):
    keys = ["SP", "sp", "PORTB", "pdTRUE", "stdin", "complex", "errno"]
    lines = [f"    memory[{key!r}] = memory.get({key!r}, {place}.0) + obs[0]" for place, key in enumerate(keys)]
    total = " + ".join(f"memory[{key!r}]" for key in keys)
    Path("mine.py").write_text("\n".join(["def act(obs, memory):", *lines, f"    return {total}"]))
    header("mine.py", task="tank.toml")
    macros = "".join(f"#define {key} (*(int *)1)\n" for key in keys if key != "sp")
    Path("main.c").write_text(f'{macros}#include "out/p.h"\npolicy_state state;\n')
    subprocess.run(["gcc", "-fsyntax-only", "main.c"], check=True)
