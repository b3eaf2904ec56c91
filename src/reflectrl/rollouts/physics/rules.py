"""Observation, reward and termination of Gymnasium's v5 MuJoCo tasks with their default arguments.

Each rule fills one simulation's observation and returns (reward, terminated). The arithmetic keeps Gymnasium's order
and precision, because these systems amplify the last bit.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reflectrl.rollouts.compiled.jit import inlined

REACHER_FINGERTIP, REACHER_TARGET = 3 * 3, 4 * 3  # where these bodies start in the flattened xpos
ANT_TORSO = 1 * 3


class StepState(NamedTuple):
    """The state of one simulation just after a step."""

    qpos: np.ndarray
    qvel: np.ndarray
    places: np.ndarray  # x, y and z of each body or site
    constraint_forces: np.ndarray
    contact_forces: np.ndarray  # six on each body, for the rules in NEED_CONTACT_FORCES
    action: np.ndarray
    seconds: float  # the duration of the step
    last_x: np.ndarray  # the x of the step before, which `_speed` updates


Rule = Callable[[StepState, np.ndarray], tuple[float, bool]]


@inlined
def inverted_pendulum(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 0, math.inf)
    fallen = abs(now.qpos[1]) > 0.2
    return 0.0 if fallen else 1.0, fallen


@inlined
def inverted_double_pendulum(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    observation[0] = now.qpos[0]
    for hinge in (1, 2):
        observation[hinge], observation[2 + hinge] = math.sin(now.qpos[hinge]), math.cos(now.qpos[hinge])
    for joint in range(3):
        observation[5 + joint] = _clip(now.qvel[joint], 10.0)
    observation[8] = _clip(now.constraint_forces[0], 10.0)
    x, height = now.places[0], now.places[2]
    fallen = height <= 1
    distance_cost = 0.01 * x**2 + (height - 2) ** 2
    speed_cost = 1e-3 * now.qvel[1] ** 2 + 5e-3 * now.qvel[2] ** 2
    return (0.0 if fallen else 10.0) - distance_cost - speed_cost, fallen


@inlined
def reacher(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    for joint in range(2):
        observation[joint], observation[2 + joint] = math.cos(now.qpos[joint]), math.sin(now.qpos[joint])
        observation[4 + joint], observation[6 + joint] = now.qpos[2 + joint], now.qvel[joint]
    squared_distance = 0.0
    for axis in range(3):
        gap = now.places[REACHER_FINGERTIP + axis] - now.places[REACHER_TARGET + axis]
        squared_distance += gap * gap
        if axis < 2:
            observation[8 + axis] = gap
    return -math.sqrt(squared_distance) - _control_cost(now, 1.0), False


@inlined
def swimmer(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 2, math.inf)
    return _speed(now, now.qpos[0]) - _control_cost(now, 1e-4), False


@inlined
def half_cheetah(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 1, math.inf)
    return _speed(now, now.qpos[0]) - _control_cost(now, 0.1), False


@inlined
def hopper(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    healthy = now.qpos[1] > 0.7 and abs(now.qpos[2]) < 0.2
    for joint in range(len(now.qvel)):
        healthy = healthy and abs(now.qvel[joint]) < 100 and (joint < 2 or abs(now.qpos[joint]) < 100)
    return _run(now, observation, healthy)


@inlined
def walker(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    return _run(now, observation, 0.8 < now.qpos[1] < 2.0 and abs(now.qpos[2]) < 1.0)


@inlined
def ant(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 2, math.inf)
    shown = len(now.qpos) - 2 + len(now.qvel)
    for entry in range(6, len(now.contact_forces)):  # the first body is the world
        observation[shown + entry - 6] = _clip(now.contact_forces[entry], 1.0)
    healthy = 0.2 <= now.qpos[2] <= 1.0
    costs = _control_cost(now, 0.5) + 5e-4 * _sum_of_squares(now.contact_forces, np.float64)
    return _speed(now, now.places[ANT_TORSO]) + (1.0 if healthy else 0.0) - costs, not healthy


@inlined
def _run(now: StepState, observation: np.ndarray, healthy: bool) -> tuple[float, bool]:
    """Apply the rule that Hopper and Walker2d share."""
    _observe_joints(now, observation, 1, 10.0)
    return _speed(now, now.qpos[0]) + (1.0 if healthy else 0.0) - _control_cost(now, 1e-3), not healthy


@inlined
def _observe_joints(now: StepState, observation: np.ndarray, skipped: int, top_speed: float) -> None:
    shown = len(now.qpos) - skipped
    for joint in range(shown):
        observation[joint] = now.qpos[skipped + joint]
    for joint in range(len(now.qvel)):
        observation[shown + joint] = _clip(now.qvel[joint], top_speed)


@inlined
def _speed(now: StepState, x: float) -> float:
    speed: float = (x - now.last_x[0]) / now.seconds
    now.last_x[0] = x
    return speed


@inlined
def _control_cost(now: StepState, weight: float) -> float:
    return float(np.float32(weight) * _sum_of_squares(now.action, np.float32))


@inlined
def _sum_of_squares(values: np.ndarray, real: Any) -> Any:
    """Sum the squares of values clipped to [-1, 1], in NumPy's order: eight running sums, then the remainder."""
    whole = len(values) // 8 * 8
    total = _four_sums(values[:whole], real) + _four_sums(values[4:whole], real)
    return _add_squares(total, values[whole:], real)


@inlined
def _four_sums(values: np.ndarray, real: Any) -> Any:
    first, second = _add_squares(real(0), values[0::8], real), _add_squares(real(0), values[1::8], real)
    third, fourth = _add_squares(real(0), values[2::8], real), _add_squares(real(0), values[3::8], real)
    return (first + second) + (third + fourth)


@inlined
def _add_squares(total: Any, values: np.ndarray, real: Any) -> Any:
    for value in values:
        clipped = real(_clip(value, 1.0))
        total += clipped * clipped
    return total


@inlined
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


# By the environment's entry point: the rule, and the field of MjData that `StepState.places` holds.
RULES: dict[str, tuple[Rule, str]] = {
    "gymnasium.envs.mujoco.inverted_pendulum_v5:InvertedPendulumEnv": (inverted_pendulum, "xpos"),
    "gymnasium.envs.mujoco.inverted_double_pendulum_v5:InvertedDoublePendulumEnv": (
        inverted_double_pendulum,
        "site_xpos",
    ),
    "gymnasium.envs.mujoco.reacher_v5:ReacherEnv": (reacher, "xpos"),
    "gymnasium.envs.mujoco.swimmer_v5:SwimmerEnv": (swimmer, "xpos"),
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": (half_cheetah, "xpos"),
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": (hopper, "xpos"),
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": (walker, "xpos"),
    "gymnasium.envs.mujoco.ant_v5:AntEnv": (ant, "xpos"),
}
NEED_CONTACT_FORCES = {ant}
