"""The built-in kernels: environments as a `reset` and a `step` that Numba can compile.

Those of Gymnasium's classic control tasks keep its default arguments and its order of arithmetic. For Pendulum and
Acrobot, the state is the observation followed by the angles that it shows only as cosines and sines. One more kernel
serves any environment that follows a transition table.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from reflectrl.rollouts.compiled.driver import Kernel
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.tasks.envs import navigation, pong
from reflectrl.tasks.task import Task

GRAVITY, POLE_MASS, TOTAL_MASS, HALF_POLE, PUSH, SECONDS = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02
MAX_LEAN, MAX_OFFSET = 12 * 2 * math.pi / 360, 2.4
LEFT_WALL, RIGHT_WALL, MAX_SPEED, SLOPE = -1.2, 0.6, 0.07, 0.0025


@inlined
def reset_cart_pole(state: np.ndarray, constants: Any, rng: Generator) -> None:
    for entry in range(4):
        state[entry] = rng.uniform(-0.05, 0.05)


@inlined
def step_cart_pole(state: np.ndarray, action: np.ndarray, constants: Any, rng: Generator) -> tuple[float, bool]:
    x, speed, angle, spin = state[0], state[1], state[2], state[3]
    cos, sin = math.cos(angle), math.sin(angle)
    drive = ((PUSH if action[0] == 1 else -PUSH) + POLE_MASS * HALF_POLE * (spin * spin) * sin) / TOTAL_MASS
    angular = (GRAVITY * sin - cos * drive) / (HALF_POLE * (4.0 / 3.0 - POLE_MASS * (cos * cos) / TOTAL_MASS))
    linear = drive - POLE_MASS * HALF_POLE * angular * cos / TOTAL_MASS
    state[0], state[1] = x + SECONDS * speed, speed + SECONDS * linear
    state[2], state[3] = angle + SECONDS * spin, spin + SECONDS * angular
    return 1.0, abs(state[0]) > MAX_OFFSET or abs(state[2]) > MAX_LEAN


@inlined
def reset_car(state: np.ndarray, constants: Any, rng: Generator) -> None:
    state[0] = rng.uniform(-0.6, -0.4)


@inlined
def step_car(state: np.ndarray, action: np.ndarray, constants: Any, rng: Generator) -> tuple[float, bool]:
    speed = state[1] + ((action[0] - 1) * 0.001 + math.cos(3 * state[0]) * -SLOPE)
    position, speed = _roll(state[0], speed, np.float64)
    state[0], state[1] = position, speed
    return -1.0, position >= 0.5 and speed >= 0


@inlined
def step_continuous_car(state: np.ndarray, action: np.ndarray, constants: Any, rng: Generator) -> tuple[float, bool]:
    push = np.float32(action[0]) * np.float32(0.0015)
    # Gymnasium's state is float64 after a reset and float32 from then on, which state[2] tells.
    if state[2]:
        pull = np.float32(SLOPE * math.cos(np.float64(np.float32(3) * np.float32(state[0]))))
        position, speed = _roll(np.float32(state[0]), np.float32(state[1]) + (push - pull), np.float32)
    else:
        position, speed = _roll(state[0], np.float64(push - np.float32(SLOPE * math.cos(3 * state[0]))), np.float64)
    state[0], state[1], state[2] = np.float32(position), np.float32(speed), 1.0
    arrived = position >= np.float32(0.45) and speed >= 0
    return (100.0 if arrived else 0.0) - action[0] ** 2 * 0.1, arrived


@inlined
def _roll(position: Any, speed: Any, real: Any) -> tuple[Any, Any]:
    """Return the mountain car's new position and speed, computed in the float type `real`."""
    speed = min(max(speed, real(-MAX_SPEED)), real(MAX_SPEED))
    position = min(max(position + speed, real(LEFT_WALL)), real(RIGHT_WALL))
    return position, real(0) if position == real(LEFT_WALL) and speed < 0 else speed


# NumPy squares a scalar with C's pow, which rounds one in a thousand unlike x * x, and Acrobot amplifies the last bit.
# The compiler would turn x ** 2 into x * x, so the exponent is the kernels' one constant, which it cannot see.
EXPONENT = np.array([2.0])
PENDULUM_SECONDS, PENDULUM_MAX_SPIN = 0.05, 8.0
ACROBOT_SECONDS, ACROBOT_MAX_SPINS, ACROBOT_GRAVITY = 0.2, (4 * math.pi, 9 * math.pi), 9.8

Joints = tuple[float, float, float, float]  # the shoulder's and the elbow's angle, then their spins


@inlined
def reset_pendulum(state: np.ndarray, constants: np.ndarray, rng: Generator) -> None:
    angle = rng.uniform(-math.pi, math.pi)
    _place_pendulum(state, angle, rng.uniform(-1.0, 1.0))


@inlined
def step_pendulum(state: np.ndarray, action: np.ndarray, constants: np.ndarray, rng: Generator) -> tuple[float, bool]:
    sin, spin, angle, torque, two = state[1], state[2], state[3], np.float32(action[0]), constants[0]
    lean = (angle + math.pi) % math.tau - math.pi
    cost = lean**two + 0.1 * spin**two + np.float32(0.001) * torque ** np.float32(two)
    spin = _clip(spin + (15.0 * sin + np.float32(3) * torque) * PENDULUM_SECONDS, PENDULUM_MAX_SPIN)
    _place_pendulum(state, angle + spin * PENDULUM_SECONDS, spin)
    return -cost, False


@inlined
def _place_pendulum(state: np.ndarray, angle: float, spin: float) -> None:
    state[0], state[1], state[2], state[3] = math.cos(angle), math.sin(angle), spin, angle


@inlined
def reset_acrobot(state: np.ndarray, constants: np.ndarray, rng: Generator) -> None:
    """Draw the start. NumPy's float32 sines are not always the nearest, so this observation's last bit may differ."""
    for entry in range(4):
        state[entry] = np.float32(rng.uniform(-0.1, 0.1))
    _place_acrobot(state, (state[0], state[1], state[2], state[3]))


@inlined
def step_acrobot(state: np.ndarray, action: np.ndarray, constants: np.ndarray, rng: Generator) -> tuple[float, bool]:
    """Take one step of fourth-order Runge-Kutta."""
    start, torque, two = (state[6], state[7], state[4], state[5]), action[0] - 1, constants[0]
    k1 = _rates(start, torque, two)
    k2 = _rates(_moved(start, ACROBOT_SECONDS / 2, k1), torque, two)
    k3 = _rates(_moved(start, ACROBOT_SECONDS / 2, k2), torque, two)
    k4 = _rates(_moved(start, ACROBOT_SECONDS, k3), torque, two)
    end = _moved(start, ACROBOT_SECONDS / 6, _moved(_moved(_moved(k1, 2.0, k2), 2.0, k3), 1.0, k4))
    shoulder, elbow = _wrap(end[0]), _wrap(end[1])
    _place_acrobot(state, (shoulder, elbow, _clip(end[2], ACROBOT_MAX_SPINS[0]), _clip(end[3], ACROBOT_MAX_SPINS[1])))
    arrived = -state[0] - math.cos(elbow + shoulder) > 1.0
    return 0.0 if arrived else -1.0, arrived


@inlined
def _rates(joints: Joints, torque: float, two: float) -> Joints:
    """Return the acrobot's derivatives, by Sutton and Barto's equations for links of unit length, mass and inertia."""
    shoulder, elbow, shoulder_spin, elbow_spin = joints
    cos, sin = math.cos(elbow), math.sin(elbow)
    d1 = 0.25 + (1.25 + cos) + 1.0 + 1.0
    d2 = 0.25 + 0.5 * cos + 1.0
    phi2 = 0.5 * ACROBOT_GRAVITY * math.cos(shoulder + elbow - math.pi / 2)
    weight = 1.5 * ACROBOT_GRAVITY * math.cos(shoulder - math.pi / 2)
    phi1 = -0.5 * elbow_spin**two * sin - elbow_spin * shoulder_spin * sin + weight + phi2
    elbow_rate = (torque + d2 / d1 * phi1 - 0.5 * shoulder_spin**two * sin - phi2) / (1.25 - d2**two / d1)
    return shoulder_spin, elbow_spin, -(d2 * elbow_rate + phi1) / d1, elbow_rate


@inlined
def _moved(start: Joints, by: float, rates: Joints) -> Joints:
    return start[0] + by * rates[0], start[1] + by * rates[1], start[2] + by * rates[2], start[3] + by * rates[3]


@inlined
def _place_acrobot(state: np.ndarray, joints: Joints) -> None:
    shoulder, elbow, state[4], state[5] = joints
    state[0], state[1], state[6] = math.cos(shoulder), math.sin(shoulder), shoulder
    state[2], state[3], state[7] = math.cos(elbow), math.sin(elbow), elbow


@inlined
def _wrap(angle: float) -> float:
    while abs(angle) > math.pi:
        angle -= math.copysign(math.tau, angle)
    return angle


@inlined
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


# The built-in kernels, by the entry point of the environment.

inlined(navigation.scan)
CLASSIC, OURS = "gymnasium.envs.classic_control", "reflectrl.tasks.envs"
KERNELS = {
    f"{CLASSIC}.cartpole:CartPoleEnv": Kernel(reset_cart_pole, step_cart_pole, 4),
    f"{CLASSIC}.mountain_car:MountainCarEnv": Kernel(reset_car, step_car, 3),
    f"{CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": Kernel(reset_car, step_continuous_car, 3),
    f"{CLASSIC}.pendulum:PendulumEnv": Kernel(reset_pendulum, step_pendulum, 4, EXPONENT),
    f"{CLASSIC}.acrobot:AcrobotEnv": Kernel(reset_acrobot, step_acrobot, 8, EXPONENT),
    f"{OURS}.pong:Pong": Kernel(inlined(pong.reset), inlined(pong.step), pong.STATE_SIZE),
    f"{OURS}.navigation:Navigation": Kernel(inlined(navigation.reset), inlined(navigation.step), navigation.STATE_SIZE),
}


class Table(NamedTuple):
    """A transition table as arrays. Its kernel draws one random number in each reset and step, as Gymnasium's do."""

    starts: np.ndarray  # cumulative probabilities of the states
    outcomes: np.ndarray  # by state, action and outcome: cumulative probability, next state, reward, terminated
    observations: np.ndarray  # the observation of each state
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
