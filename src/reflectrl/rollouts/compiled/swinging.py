"""Kernels of Gymnasium's Pendulum and Acrobot, with its default arguments and its order of arithmetic.

The state is the observation, followed by the angles that it shows only as cosines and sines.
"""

import math

import numpy as np
from numpy.random import Generator

from reflectrl.rollouts.compiled.jit import inlined

# NumPy squares a scalar with C's pow, which rounds one in a thousand unlike x * x, and Acrobot amplifies the last bit.
# The compiler would turn x ** 2 into x * x, so the exponent is the kernels' one constant, which it cannot see.
EXPONENT = np.array([2.0])
PENDULUM_SECONDS, PENDULUM_MAX_SPIN = 0.05, 8.0
ACROBOT_SECONDS, ACROBOT_MAX_SPINS, GRAVITY = 0.2, (4 * math.pi, 9 * math.pi), 9.8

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
    """NumPy's float32 sines are not always the nearest, so the last bit of this one observation may differ."""
    for entry in range(4):
        state[entry] = np.float32(rng.uniform(-0.1, 0.1))
    _place_acrobot(state, (state[0], state[1], state[2], state[3]))


@inlined
def step_acrobot(state: np.ndarray, action: np.ndarray, constants: np.ndarray, rng: Generator) -> tuple[float, bool]:
    """One step of fourth-order Runge-Kutta."""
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
    """Sutton and Barto's equations, in their names, for links of unit length, mass and inertia."""
    shoulder, elbow, shoulder_spin, elbow_spin = joints
    cos, sin = math.cos(elbow), math.sin(elbow)
    d1 = 0.25 + (1.25 + cos) + 1.0 + 1.0
    d2 = 0.25 + 0.5 * cos + 1.0
    phi2 = 0.5 * GRAVITY * math.cos(shoulder + elbow - math.pi / 2)
    weight = 1.5 * GRAVITY * math.cos(shoulder - math.pi / 2)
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
