"""`Policy.step` for compiled code: a linear or MLP policy from a Box to a Box or to one discrete action."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reflectrl.policies.actions import ActionRange
from reflectrl.policies.mlp import LEAK
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.tasks.task import Task


class Spaces(NamedTuple):
    """What is fixed when compiling. Sizes are lengths of tuples, which are part of the type, so that loops unroll."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    discrete: bool
    float32_observation: bool
    float32_action: bool
    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, task: Task) -> "Spaces":
        observation, action, (low, high, _) = task.observation, task.action, ActionRange.of(task.action)
        return cls(
            tuple(range(observation.size)),
            tuple(range(action.combinations or action.size)),
            action.combinations > 0,
            observation.parts[0].dtype == "float32",
            action.parts[0].dtype == "float32",
            tuple(low.tolist()),
            tuple(high.tolist()),
        )


def stack(policies: Sequence[Policy]) -> tuple[np.ndarray, np.ndarray]:
    """A row of parameters for each policy, padded to the longest, and each one's number of hidden units."""
    params = np.zeros((len(policies), max((policy.form.size for policy in policies), default=0)))
    for row, policy in enumerate(policies):
        params[row, : policy.form.size] = policy.params
    return params, np.array([policy.form.hidden for policy in policies], np.int64)


@inlined
def respond(
    spaces: Spaces, params: np.ndarray, hidden: int, observation: np.ndarray, units: np.ndarray, action: np.ndarray
) -> None:
    """Fill `action`. `units` is room for the hidden layer."""
    inputs, outputs = len(spaces.inputs), len(spaces.outputs)
    for unit in range(hidden):
        drive = _affine(spaces, observation, params, (inputs + 1) * outputs + unit, hidden)
        units[unit] = max(drive, LEAK * drive)
    best, choice = -np.inf, 0
    for output in range(outputs):
        score = _affine(spaces, observation, params, output, outputs)
        if hidden:
            score += _from_units(units, hidden, params, (inputs + 1) * (outputs + hidden) + output, outputs)
        if not spaces.discrete:
            action[output] = clipped(spaces, output, score)
        elif score > best:
            best, choice = score, output
    if spaces.discrete:
        action[0] = spaces.low[0] + choice


@inlined
def clipped(spaces: Spaces, entry: int, value: float) -> Any:
    low, high = spaces.low[entry], spaces.high[entry]
    value = low if value < low else high if value > high else value
    return np.float32(value) if spaces.float32_action else value


@inlined
def _affine(spaces: Spaces, observation: np.ndarray, params: np.ndarray, start: int, stride: int) -> float:
    total: float = observation[0] * params[np.uint64(start)]  # an unsigned index is not tested for being negative
    for entry in range(1, len(spaces.inputs)):
        total += observation[entry] * params[np.uint64(start + entry * stride)]
    return total + params[np.uint64(start + len(spaces.inputs) * stride)]


@inlined
def _from_units(units: np.ndarray, hidden: int, params: np.ndarray, start: int, stride: int) -> float:
    total = 0.0
    for unit in range(hidden):
        total += units[unit] * params[np.uint64(start + unit * stride)]
    return total
