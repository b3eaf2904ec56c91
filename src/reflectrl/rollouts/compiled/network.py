"""`Policy.respond` for compiled code: a linear or MLP policy from a Box to a Box or to one discrete action."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reflectrl.policies.policy import LEAK, Policy
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.tasks.task import Task


class Spaces(NamedTuple):
    """What is fixed when compiling, so that the loops over it unroll."""

    inputs: int
    outputs: int
    discrete: bool
    float32_observation: bool
    float32_action: bool
    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, task: Task) -> "Spaces":
        observation, action = task.observation, task.action
        return cls(
            observation.size,
            action.combinations or action.size,
            action.combinations > 0,
            observation.parts[0].dtype == "float32",
            action.parts[0].dtype == "float32",
            tuple(action.low.tolist()),
            tuple(action.high.tolist()),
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
    inputs, outputs = spaces.inputs, spaces.outputs
    for unit in range(hidden):
        drive = _affine(observation, inputs, params, (inputs + 1) * outputs + unit, hidden)
        units[unit] = max(drive, LEAK * drive)
    best, choice = -np.inf, 0
    for output in range(outputs):
        score = _affine(observation, inputs, params, output, outputs)
        if hidden:
            score += _dot(units, hidden, params, (inputs + 1) * (outputs + hidden) + output, outputs)
        if not spaces.discrete:
            low, high = spaces.low[output], spaces.high[output]
            value = low if score < low else high if score > high else score
            action[output] = np.float32(value) if spaces.float32_action else value
        elif score > best:
            best, choice = score, output
    if spaces.discrete:
        action[0] = spaces.low[0] + choice


@inlined
def _affine(values: np.ndarray, count: int, params: np.ndarray, start: int, stride: int) -> float:
    return _dot(values, count, params, start, stride) + params[start + count * stride]


@inlined
def _dot(values: np.ndarray, count: int, params: np.ndarray, start: int, stride: int) -> float:
    total: float = values[0] * params[start]
    for place in range(1, count):
        total += values[place] * params[start + place * stride]
    return total
