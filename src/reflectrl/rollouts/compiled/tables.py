"""The kernel of any environment that publishes its rules as Gymnasium's toy-text ones do.

`P[state][action]` lists (probability, next state, reward, terminated), `initial_state_distrib` gives the start, and
`s` is the current state. Reset and step each draw one number.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv
from numpy.random import Generator

from reflectrl.rollouts.compiled.driver import Kernel
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.tasks.envs.maze import Maze
from reflectrl.tasks.envs.nim import Nim
from reflectrl.tasks.task import Task

KNOWN_TO_FOLLOW_THEIR_TABLES = (FrozenLakeEnv, CliffWalkingEnv, Nim, Maze)
MAX_CHECKED_OUTCOMES = 50_000
CHECKS_PER_OUTCOME = 4
CHECKED_WALKS = 10


class Table(NamedTuple):
    starts: np.ndarray  # cumulative probabilities of the states
    outcomes: np.ndarray  # by state, action and outcome: cumulative probability, next state, reward, terminated
    observations: np.ndarray  # by state
    first_action: int
    horizon: float  # the step on which the environment truncates itself


@inlined
def reset(state: np.ndarray, table: Table, rng: Generator) -> None:
    _enter(state, table, _draw(table.starts, rng))
    state[-2] = 0  # the state is the observation, the steps taken and the state's number


@inlined
def step(state: np.ndarray, action: Any, table: Table, rng: Generator) -> tuple[float, bool]:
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


def table_kernel(environment: Any, task: Task) -> Kernel | None:
    """None unless the unwrapped `environment` does what its table says."""
    try:
        table = _read(environment, task)
        trusted = type(environment) in KNOWN_TO_FOLLOW_THEIR_TABLES or _follows(environment, table, task)
    except Exception:  # these names may mean something else, and real faults are the general path's to report
        return None
    kernel = Kernel(reset, step, task.observation.size + 2, table, tabular=True, horizon=table.horizon)
    return kernel if trusted else None


def _read(environment: Any, task: Task) -> Table:
    states, first_action = range(task.observation.combinations), int(task.action.low[0])
    actions = range(first_action, first_action + task.action.combinations)
    listed = {(state, action): environment.P[state][action] for state in states for action in actions}
    outcomes = np.zeros((len(states), len(actions), max(map(len, listed.values())), 4))
    for (state, action), each in listed.items():
        outcomes[state, action - first_action, : len(each)] = each
    outcomes[..., 0] = outcomes[..., 0].cumsum(axis=-1)
    starts = np.cumsum(environment.initial_state_distrib, dtype=np.float64)
    if len(starts) != len(states) or not np.isin(outcomes[..., 1], states).all():
        raise ValueError("the table leads outside the observation space")  # compiled code checks no bounds
    observations = np.array([task.observation.values_at(state) for state in states])
    horizon = float(Maze.horizon) if type(environment) is Maze else math.inf
    return Table(starts, outcomes, observations, first_action, horizon)


def _follows(environment: Any, table: Table, task: Task) -> bool:
    """Step the environment beside the kernel: a few random walks, then every action in every state."""
    states, actions, width, _ = table.outcomes.shape
    if states * actions * width > MAX_CHECKED_OUTCOMES:
        return False
    walk = np.random.default_rng(0).integers(actions, size=CHECKED_WALKS * min(task.max_steps, 1000))
    moves: list[Any] = [(None, action) for action in walk]
    moves += [pair for pair in np.ndindex(states, actions) for _ in range(CHECKS_PER_OUTCOME * width)]
    state, size, ended = np.zeros(task.observation.size + 2), task.observation.size, True
    for seed, (origin, choice) in enumerate(moves):
        if ended:
            rng = np.random.default_rng(seed)
            reset(state, table, rng)
            if (task.observation.values(environment.reset(seed=seed)[0]) != state[:size]).any():
                return False
        if origin is not None:
            environment.s = state[-1] = origin
        action = int(choice) + table.first_action
        observation, reward, terminated, truncated, _ = environment.step(action)
        expected = step(state, (action,), table, rng)
        if (
            truncated
            or (reward, terminated) != expected
            or (task.observation.values(observation) != state[:size]).any()
        ):
            return False
        ended = terminated or state[-2] == task.max_steps
    return True
