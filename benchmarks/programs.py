"""The speed of programs, the size of their C on a Cortex-M4, and whether all three back ends agree.

Speeds are in processor time on one thread. `cortex` needs Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

import reflectrl
from benchmarks.harness import ROOT, measured, print_table
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policies.storage import save_policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.loading import load_task

ROUNDS = 9
BALANCING = """K = [0.03, 3.0, 12.0]

def act(obs, memory):
    position, angle = obs[0], obs[2]
    speed, spin = position - memory.get("position", position), angle - memory.get("angle", angle)
    memory["position"], memory["angle"] = position, angle
    return 1 if angle + K[0] * position + K[1] * speed + K[2] * spin > 0 else 0
"""
DELAY_LINE = """    memory["line"] = memory.get("line", [0.0] * {})[1:] + [spin]
    spin = memory["line"][0]
"""
PI = """KP = 3.0
KI = 0.1

def act(obs, memory):
    error = obs[1] - obs[0]
    memory["total"] = min(max(memory.get("total", 0.0) + KI * error, -2.0), 2.0)
    return KP * error + memory["total"]
"""
CORTEX_M4 = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -Os -std=c99 -Wall -Wextra -Werror -pedantic"


def rate(work):
    """Return the steps a second of `work()`, which returns its steps."""
    start = time.process_time()
    return work() / (time.process_time() - start)


def medians(**contenders):
    for work in contenders.values():
        work()
    rates = np.median([[rate(work) for work in contenders.values()] for _ in range(ROUNDS)], axis=0)
    return dict(zip(contenders, rates, strict=True))


def steps_of(backend, policy, episodes):
    return lambda: backend.evaluate([policy], np.arange(episodes))[0].lengths.sum()


def plain_loop(task, source, episodes, as_action):
    """Return work that runs the program as ordinary Python, with no guard and no check."""
    environment, names = task.make(), {}
    exec(source, names)

    def work():
        steps = 0
        for seed in range(episodes):
            (observation, _), memory, done = environment.reset(seed=seed), {}, False
            while not done:
                observation, _, terminated, truncated, _ = environment.step(
                    as_action(names["act"](observation, memory))
                )
                steps, done = steps + 1, terminated or truncated
        return steps

    return work


def compiled():
    task = load_task("CartPole")
    policy = program_policy(BALANCING, task.observation, task.action)
    with closing(open_backend(task, workers=1)) as backend:
        rates = medians(ours=steps_of(backend, policy, 4000), plain=plain_loop(task, BALANCING, 20, int))
    return f"{rates['ours']:,.0f} steps a second, {rates['ours'] / rates['plain']:.0f} times a plain loop"


def structures():
    """Time the way from a program's text to its first episode. The first also loads the episode loop."""
    task, seconds = load_task("CartPole"), []
    with closing(open_backend(task, workers=1)) as backend:
        for delay in range(1, 22):
            source = BALANCING.replace("    return", DELAY_LINE.format(delay) + "    return")
            start = time.process_time()
            [episodes] = backend.fast.evaluate([program_policy(source, task.observation, task.action)], [0])
            seconds.append(time.process_time() - start)
            assert episodes is not None
    first, *later = (1000 * each for each in seconds)
    return f"median {np.median(later):.0f} ms, most {max(later):.0f} ms, the first {first:,.0f} ms"


def overhead():
    """Time a step on Gymnasium's own Pendulum, which its argument keeps off the compiled back end."""
    task = load_task("Pendulum-v1", kwargs={"g": 9.0})
    program = program_policy(PI, task.observation, task.action)
    linear = Policy(choose_form(task.observation, task.action), [-3, 3, 0, 0])
    plain = plain_loop(task, PI, 15, lambda result: np.array([min(max(result, -2), 2)], np.float32))
    with closing(open_backend(task, workers=1)) as backend:
        rates = medians(ours=steps_of(backend, program, 15), linear=steps_of(backend, linear, 15), plain=plain)
    beyond = {name: f"{rates[name] / rates['ours'] - 1:+.0%}" for name in ("linear", "plain")}
    return (
        f"{1e6 / rates['ours']:.1f} microseconds a step: {beyond['linear']} against a linear policy, "
        f"{beyond['plain']} against a plain loop ({1e6 / rates['plain']:.1f})"
    )


def built_size(source, binary, flags):
    """Return the bytes of code, constants and any globals."""
    subprocess.run(["arm-none-eabi-gcc", *CORTEX_M4.split(), source, *flags, "-o", binary], check=True)
    table = subprocess.run(["arm-none-eabi-size", binary], check=True, capture_output=True, text=True).stdout
    return sum(map(int, table.split()[6:9]))


def cortex():
    """Measure a PI program alone, and linked with what it needs from the compiler's libraries."""
    task, sizes = load_task("Pendulum-v1"), []
    with tempfile.TemporaryDirectory() as folder:
        save_policy(program_policy(PI, task.observation, task.action), Path(folder))
        for precision in ("float", "double"):
            source, binary = reflectrl.export(folder, out=f"{folder}/pi.c", precision=precision), f"{folder}/pi.elf"
            linking = ["-nostartfiles", "-Wl,--gc-sections,--entry=policy_step,--undefined=policy_reset", "-lm"]
            own, linked = (built_size(source, binary, flags) for flags in (["-c"], linking))
            sizes.append(f"{precision}: {own:,} bytes, {linked:,} linked")
    return "; ".join(sizes)


def agreement(count=500):
    test = "tests/compiler/test_agreement.py::test_generated_programs_agree"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test],
        cwd=ROOT,
        env=os.environ | {"GENERATED_PROGRAMS": str(count)},
        check=True,
    )
    return f"Python, the compiled back end and C agree on {count} generated programs"


CASES = {case.__name__: case for case in (structures, compiled, overhead, cortex, agreement)}


def main(out: Path, cases: Sequence[str] = tuple(CASES)) -> None:
    print_table(["case", "result"], ([name, measured(out / f"{name}.json", CASES[name])] for name in cases))
