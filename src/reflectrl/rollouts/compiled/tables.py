"""The kernel of an environment that follows a transition table. Reset and step each draw one number."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from reflectrl.rollouts.compiled.driver import Kernel
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.tasks.task import Task


class Table(NamedTuple):
    """A transition table as arrays. Its kernel draws one random number in each reset and step, as Gymnasium's do."""

    starts: np.ndarray  # cumulative probabilities of the states
    outcomes: np.ndarray  # by state, action and outcome: cumulative probability, next state, reward, terminated
    observations: np.ndarray  # by state
    first_action: int
    horizon: float  # the step on which the environment truncates itself


@inlined
def reset_table(state: np.ndarray, table: Table, rng: Generator) -> None:
    _enter(state, table, _draw(table.starts, rng))
    state[-2] = 0  # the state is the observation, the steps taken and the state's number


@inlined
def step_table(state: np.ndarray, action: Any, table: Table, rng: Generator) -> tuple[float, bool]:
    outcomes = table.outcomes[int(state[-1]), int(action[0]) - table.first_action]
    outcome = outcomes[_draw(outcomes[:, 0], rng)]
    _enter(state, table, int(outcome[1]))
    state[-2] += 1
    return outcome[2], outcome[3] != 0 and state[-2] < table.horizon


@inlined
def _draw(cumulative: np.ndarray, rng: Generator) -> int:
    drawn, passed = rng.random(), 0
    for bound in cumulative:
        passed += bound <= drawn
    return passed if passed < len(cumulative) else 0


@inlined
def _enter(state: np.ndarray, table: Table, number: int) -> None:
    for entry in range(table.observations.shape[1]):
        state[entry] = table.observations[number, entry]
    state[-1] = number


def table_kernel(plain: dict[str, Any], task: Task) -> Kernel:
    """Return the kernel for a table that `inspection.read_table` has read."""
    observations = np.array([task.observation.values_at(state) for state in range(task.observation.combinations)])
    starts, outcomes = (np.array(plain[name], np.float64) for name in ("starts", "outcomes"))
    table = Table(starts, outcomes, observations, int(task.action.low[0]), float(plain["horizon"]))
    return Kernel(reset_table, step_table, task.observation.size + 2, table, tabular=True, horizon=table.horizon)
