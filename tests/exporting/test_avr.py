"""Exported C on an ATmega328P, as in an Arduino Uno: it builds, fits, and passes its self-check in a simulator."""

import math
import shutil
import subprocess

import numpy as np
import pytest
from gymnasium import spaces

import reflectrl
from reflectrl.compiler.c import real_text
from reflectrl.compiler.ir import MATH
from reflectrl.exporting.avr import for_avr
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policies.storage import save_policy
from reflectrl.tasks.spaces import Layout

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("avr-gcc"), reason="needs avr-gcc (Debian: gcc-avr and avr-libc)"),
]

FLASH_BYTES, RAM_BYTES = 32_768, 2_048
MAIN = """#include <avr/io.h>
#include <avr/sleep.h>
#include <stdio.h>
%s
static int put(char letter, FILE *file) { (void)file; while (!(UCSR0A & 1 << UDRE0)) {} UDR0 = letter; return 0; }
static FILE serial = FDEV_SETUP_STREAM(put, NULL, _FDEV_SETUP_WRITE);
int main(void) { UCSR0B = 1 << TXEN0; stdout = &serial; printf("wrong: %%d;\\n", %s); sleep_mode(); }
"""
PROGRAM = """import math
import numpy as np

def act(obs, memory):
    square = memory["SP"] = 0.8 * memory.get("SP", 0.0) + math.log1p(abs(obs[0]))
    return [square + round(obs[1]) + np.round(obs[0], 1) + math.erfc(obs[0]) + math.asinh(obs[1]), 3 * obs[0]]
"""


def run_on_avr(folder, declarations, wrong, *arguments):
    (folder / "main.c").write_text(MAIN % (declarations, wrong))
    flags = ["-mmcu=atmega328p", "-Os", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["avr-gcc", *flags, *arguments, "main.c", "-lm"], cwd=folder, check=True)
    text, data, bss = map(int, subprocess.check_output(["avr-size", "a.out"], cwd=folder).split()[6:9])
    assert text + data <= FLASH_BYTES and data + bss <= RAM_BYTES / 4
    if not shutil.which("simavr"):
        pytest.skip("it builds and fits; running it needs simavr")
    command = ["simavr", "-m", "atmega328p", "-f", "16000000", "a.out"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert "wrong: 0;" in done.stdout + done.stderr


def pass_self_check(policy, folder, precision, standard):
    save_policy(policy, folder)
    reflectrl.export(folder, out=folder / "policy.c", precision=precision)
    run_on_avr(folder, '#include "policy.h"', "policy_self_check()", f"-std={standard}", "policy.c", "policy_check.c")


@pytest.mark.parametrize("precision", ["double", "float"])
def test_a_program_passes_its_self_check(tmp_path, precision):
    action = spaces.Tuple([spaces.Box(-np.inf, np.inf), spaces.Box(-9, 9, (1,), int)])
    policy = program_policy(PROGRAM, Layout.of(spaces.Box(-9, 9, (2,)), "observation"), Layout.of(action, "action"))
    pass_self_check(policy, tmp_path, precision, "c99")


def test_a_networks_weights_stay_out_of_ram(tmp_path):
    layouts = Layout.of(spaces.Box(-1, 1, (20,)), "observation"), Layout.of(spaces.Box(-1, 1, (3,)), "action")
    form = choose_form(*layouts, "mlp")
    pass_self_check(Policy(form, form.random_params(np.random.default_rng(0))), tmp_path, "float", "gnu11")


def test_every_function_links_and_is_as_accurate_as_float_allows(tmp_path):
    points = np.float32([-30, -2.5, -1.5, -0.9, -1e-5, 0, 1e-9, 0.3, 0.5, 0.999, 1.001, 1.5, 3.5, 8, 75, 2e4]).tolist()
    tables, checks = [], []
    for name in sorted(MATH):
        second = [2.0] * (name in ("atan2", "copysign", "fmod", "hypot", "pow", "remainder"))
        cases = []
        for x in points:
            try:
                expected = getattr(math, name, round)(x, *second)
            except (ValueError, OverflowError):
                continue
            if abs(expected) < 1e38 and not (name in ("sin", "cos", "tan") and abs(x) > 9):  # avr-libc's own limit
                cases.append(f"{{{real_text(x, 'float')}, {real_text(expected * (abs(expected) > 1e-37), 'float')}}}")
        tables.append(f"static const double {name}_cases[][2] = {{{', '.join(cases)}}};")
        call = f"{name}f({name}_cases[i][0]{', 2' * len(second)})"
        checks.append(
            f'for (int i = 0; i < {len(cases)}; i++) wrong += differs({call}, {name}_cases[i][1], "{name}", i);'
        )
    source = f"""
#include <math.h>
{"".join(tables).replace("const", "const __flash")}
static int differs(double x, double y, const char *name, int i)
{{ return !(fabs(x - y) <= 2e-5 * fabs(y) + 1e-37) && printf("%s %d\\n", name, i); }}
static int count(void) {{ int wrong = 0; {" ".join(checks)} return wrong; }}
"""
    run_on_avr(tmp_path, for_avr(source), "count()", "-std=gnu11")
