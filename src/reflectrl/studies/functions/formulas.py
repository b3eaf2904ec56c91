"""The five test functions in their textbook forms, each with minimum 0 at the origin, and two update rules."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import cos, exp, pi, sin, sqrt

Function = Callable[[np.ndarray], Any]


def ackley(x: np.ndarray) -> Any:
    return 20 + np.e - 20 * exp(-0.2 * sqrt(np.mean(x**2))) - exp(np.mean(cos(2 * pi * x)))


def rastrigin(x: np.ndarray) -> Any:
    return np.sum(10 + x**2 - 10 * cos(2 * pi * x))


def levy(x: np.ndarray) -> Any:
    w = 1 + x / 4  # the textbook has x - 1, and so its minimum at 1
    inner = np.sum((w[:-1] - 1) ** 2 * (1 + 10 * sin(pi * w[:-1] + 1) ** 2))
    return sin(pi * w[0]) ** 2 + inner + (w[-1] - 1) ** 2 * (1 + sin(2 * pi * w[-1]) ** 2)


def weierstrass(x: np.ndarray) -> Any:
    k = np.arange(21.0)[:, None]
    return np.sum(0.5**k * (cos(2 * pi * 3**k * (x + 0.5)) - cos(pi * 3**k)))


def salomon(x: np.ndarray) -> Any:
    radius = sqrt(np.sum(x**2))
    return 1 - cos(2 * pi * radius) + 0.1 * radius


FUNCTIONS: dict[str, Function] = {one.__name__: one for one in (ackley, rastrigin, levy, weierstrass, salomon)}


def gradient(function: Function, x: np.ndarray) -> np.ndarray:
    """By a complex step, which is exact to rounding. Finite differences cannot follow Weierstrass's ripples."""
    step = 1e-30
    return np.array([function(x + 1j * step * unit).imag / step for unit in np.eye(len(x))])


def adam(slope: np.ndarray, moments: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Adam's direction at `step`, counted from 1, and its two new moments (Kingma and Ba, arXiv 1412.6980)."""
    decay = np.array([[0.9], [0.999]])
    moments = decay * moments + (1 - decay) * np.array([slope, slope**2])
    first, second = moments / (1 - decay**step)
    return first / (sqrt(second) + 1e-8), moments
