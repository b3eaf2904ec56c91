"""NES as a strategy, for noisy returns: it adapts a Gaussian over steps from a centre."""

import math

import numpy as np

from reflectrl.policy_search.proposers.cma import MAX_FULL_COVARIANCE, population

SIZE_RATE, SHAPE_RATE = 0.1, 0.15
SCALE_MEMORY = 0.95


class Nes:
    """A natural evolution strategy (Glasmachers et al., 2010) weighted by returns, so that it raises their mean.

    Each small group shares a seed and is measured against its own mean, which takes out the luck of the seed.
    """

    name = "nes"
    group = 4
    patience = 32
    converged = False

    def __init__(self, size: int, spread: float | np.ndarray, random: np.random.Generator) -> None:
        self._size, self._random = size, random
        self.shape_rate = SHAPE_RATE
        self._full = size <= MAX_FULL_COVARIANCE
        self.spread = spread if isinstance(spread, np.ndarray) else spread * (np.eye if self._full else np.ones)(size)
        self._variance = 0.0

    def ask(self) -> np.ndarray:
        self._noise = self._random.normal(size=(population(self._size, 3, 16), self._size))
        return self._steps(self._noise)

    def tell(self, scores: np.ndarray, tie_breaks: np.ndarray) -> np.ndarray:
        """The centre's move."""
        groups = scores.reshape(-1, self.group)
        gains = (groups - groups.mean(axis=1, keepdims=True)).ravel()
        if not gains.var():
            return np.zeros(self._size)
        # A running scale, unlike one for each generation, lets a rare large loss count in full.
        self._variance = SCALE_MEMORY * (self._variance or gains.var()) + (1 - SCALE_MEMORY) * gains.var()
        weights = gains / math.sqrt(self._variance) / len(gains)
        move = self._steps(weights @ self._noise)
        if self._full:
            growth, axes = np.linalg.eigh((self._noise.T * weights) @ self._noise)
            self.spread = self.spread @ (axes * self._stretch(growth)) @ axes.T
        else:
            self.spread = self.spread * self._stretch(weights @ self._noise**2)
        return move

    def _stretch(self, growth: np.ndarray) -> np.ndarray:
        shape_rate = self.shape_rate * min(1, 4 / math.sqrt(self._size))
        return np.asarray(np.exp((SIZE_RATE * growth.mean() + shape_rate * (growth - growth.mean())) / 2))

    def _steps(self, noise: np.ndarray) -> np.ndarray:
        return np.asarray(noise @ self.spread.T if self._full else noise * self.spread)
