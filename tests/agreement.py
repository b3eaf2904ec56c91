"""Play programs in Python, as machine code and as C, and compare their actions."""

import subprocess
import textwrap

import numba
import numpy as np
from gymnasium import spaces

from reflectrl.compiler.c import HELPERS, CText
from reflectrl.exporting.lowering import lowered
from reflectrl.policies.program import program_policy
from reflectrl.rollouts.compiled.policies import Spaces, code_of, run_program, stack
from reflectrl.tasks.spaces import Layout

BOUND, STEPS = 1e6, 12
OBSERVATION = Layout.of(spaces.Box(-9, 9, (4,), np.float64), "observation")
ACTION = Layout.of(spaces.Box(-BOUND, BOUND, (2,), np.float64), "action")
SPACES = Spaces((0, 1, 2, 3), (0, 1), False, False, False, (-BOUND,) * 2, (BOUND,) * 2)
STRICT = "-std=c99 -Wall -Wextra -Werror -pedantic -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover"
OBSERVATIONS = np.random.default_rng(0).normal(0, 1.5, (STEPS, 4))
OBSERVATIONS[-3:] = [[0.5, 1.5, 2.5, -0.5], [0.15, 1.0, -0.25, 2.675], [0, 0, 1, -1]]  # ties and zeros


def in_python(policy):
    """The actions until it fails."""
    memory, actions = {}, []
    with np.errstate(all="ignore"):
        for values in OBSERVATIONS:
            try:
                actions.append(policy.step(memory, values))
            except Exception:
                break
    return np.reshape(actions, (-1, 2))


@numba.njit
def play(address, params, observations, memory, actions):
    for step in range(STEPS):
        if not run_program(SPACES, address, params, observations[step], memory, actions[step]):
            return step
    return STEPS


def in_numba(policy):
    code, actions = code_of(policy), np.empty((STEPS, 2))
    return actions[: play(code.address, stack([policy])[0][0], OBSERVATIONS, np.zeros(code.memory_words), actions)]


def in_c(policies, folder):
    """All in one file, which is much quicker to compile."""
    rows = ", ".join("{" + ", ".join(map(repr, row)) + "}" for row in OBSERVATIONS.tolist())
    text = [
        f"#include <math.h>\n#include <stdio.h>\nstatic const double SEEN[][4] = {{{rows}}};",
        *(helper.format(real="double").replace("static", "static inline") for helper in HELPERS.values()),
    ]
    for number, policy in enumerate(policies):
        code = CText(lowered(policy), "double")
        text += [f"struct state{number} {{ int unused;", *code.members, "};"]
        text += [f"static int act{number}(void *memory, const double *obs, double *action) {{"]
        text += [f"struct state{number} *state = memory;", *code.tunable, *code.fixed, *code.body, "}"]
        text += [f"static struct state{number} memory{number};"]
    plays = "".join(f"play(act{number}, &memory{number});\n" for number in range(len(policies)))
    text.append(f"""
        static void play(int (*act)(void *, const double *, double *), void *memory) {{
            double u[2];
            for (int step = 0; step < {STEPS} && !act(memory, SEEN[step], u) && !isnan(u[0]) && !isnan(u[1]); step++) {{
                printf("%.17g %.17g ", u[0], u[1]);
            }}
            puts("");
        }}
        int main(void) {{ {plays} return 0; }}
    """)
    (folder / "all.c").write_text("\n".join(text))
    for command in (["gcc", *STRICT.split(), "all.c", "-lm"], ["./a.out"]):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
    return [np.array(line.split(), float).reshape(-1, 2).clip(-BOUND, BOUND) for line in done.stdout.splitlines()]


def assert_agree(sources, folder):
    """Returns how many steps each program ran."""
    policies, lengths = [program_policy(source, OBSERVATION, ACTION) for source in sources], []
    for source, policy, from_c in zip(sources, policies, in_c(policies, folder), strict=True):
        wanted, from_numba = in_python(policy), in_numba(policy)
        np.testing.assert_allclose(from_c, from_numba, 1e-12, 1e-12, err_msg=source)
        assert len(from_c) == len(wanted), source
        np.testing.assert_allclose(from_c, wanted, 1e-9, 1e-9, err_msg=source)
        lengths.append(len(from_c))
    return np.array(lengths)


def controller(body, top=""):
    return f"{top}\ndef act(obs, memory):\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
