"""Kernels of Gymnasium's classic control tasks, with its default arguments and its order of arithmetic."""

import math
from typing import Any

import numpy as np
from numpy.random import Generator

from reflectrl.rollouts.compiled.jit import inlined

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
    speed = min(max(speed, real(-MAX_SPEED)), real(MAX_SPEED))
    position = min(max(position + speed, real(LEFT_WALL)), real(RIGHT_WALL))
    return position, real(0) if position == real(LEFT_WALL) and speed < 0 else speed
