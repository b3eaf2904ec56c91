"""Programs, with their memory, on the compiled and MuJoCo back ends."""

import numpy as np
import pytest

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy

BALANCING = """
K = [0.03, 3.0, 12.0]
DELAY = 1  # in [1, 4]

def act(obs, memory):
    line = memory.setdefault("line", [[obs[0], obs[2]]] * DELAY)
    line.append([obs[0], obs[2]])
    position, angle = line.pop(0)
    return obs[2] + K[0] * obs[0] + K[1] * (obs[0] - position) + K[2] * (obs[2] - angle) > 0
"""
COUNTING = """
def act(obs, memory):
    memory["steps"] = memory.get("steps", 0) + 1
    return (memory["steps"] + obs[0]) % 5 - 0.5
"""
INTEGRATING = """
KI = 0.3

def act(obs, memory):
    memory["sum"] = memory.get("sum", np.zeros(2)) + obs[8:10]
    return KI * memory["sum"] - 0.1 * obs[6:8]
"""


def program(under_test, source):
    return program_policy(source, under_test.task.observation, under_test.task.action)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source"),
    [("CartPole", BALANCING), ("FrozenLake", COUNTING), ("MountainCarContinuous", COUNTING), ("Reacher", INTEGRATING)],
    ids=lambda text: text.split()[0],
)
def test_programs_get_the_plain_loops_episodes_beside_other_policies(open_task, name, source):
    if name == "Reacher":
        pytest.importorskip("mujoco")
    under_test = open_task(name, max_steps=60)
    written = program(under_test, source)
    policies = [written, *under_test.random_policies()[:1], Policy(written.form, 2 * written.params)]
    assert None not in under_test.backend.fast.evaluate(policies, [0])
    for episodes in under_test.assert_agrees(policies, range(6), 1e-9):
        assert episodes.terminated.tolist() == [path.terminated for path in episodes.trajectories]


@pytest.mark.slow
def test_threads_do_not_share_memory(open_task):
    one, many, seeds = open_task("CartPole"), open_task("CartPole", workers=2), np.arange(300)
    policies = [program(one, BALANCING)]
    [alone], [together] = one.backend.evaluate(policies, seeds), many.backend.evaluate(policies, seeds)
    assert np.array_equal(alone.returns, together.returns) and alone.returns.mean() > 400


@pytest.mark.slow
def test_python_says_why_a_compiled_program_failed(open_task):
    under_test = open_task("CartPole")
    failing = program(under_test, COUNTING.replace("% 5 - 0.5", '> 1 / (memory["steps"] - 3)'))
    assert under_test.backend.fast.accepts(failing)
    bad, good = under_test.backend.evaluate([failing, program(under_test, BALANCING)], range(4))
    assert "line 4" in bad.failure and "ZeroDivisionError" in bad.failure and bad.by_policy
    assert good.failure is None


def test_a_program_that_does_not_compile_is_declined_and_never_tabulated(open_task):
    under_test = open_task("FrozenLake")
    source = 'def act(obs, memory):\n    memory.setdefault("all", []).append(1)\n    return len(memory["all"]) % 4\n'
    growing = program(under_test, source)
    assert not under_test.backend.fast.accepts(growing)
    [episodes] = under_test.assert_agrees([growing], [0])
    assert episodes.trajectories[0].actions[:2, 0].tolist() == [1, 2]
