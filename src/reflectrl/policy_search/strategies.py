"""Two ways to adapt a Gaussian over steps from a centre. Neither knows what the parameters mean."""

import math

import numpy as np
from cmaes import CMA, SepCMA

MAX_FULL_COVARIANCE = 64  # parameters; beyond that a covariance takes more episodes to learn than it saves
SIZE_RATE, SHAPE_RATE = 0.1, 0.15
SCALE_MEMORY = 0.95


def cma(size: int, sigma: float, population: int | None, seed: int) -> CMA | SepCMA:
    """CMA-ES from the origin, in its diagonal form for many parameters."""
    kind = CMA if size <= MAX_FULL_COVARIANCE else SepCMA
    return kind(np.zeros(size), sigma, seed=seed, population_size=population)


def _population(size: int, per_root: float, least: int) -> int:
    return 4 * min(max(round(per_root * math.sqrt(size) / 4), least // 4), 16)


class RankStrategy:
    """CMA-ES with every sample on one seed. It climbs fast, but ranks cannot weigh a rare disaster."""

    name = "cma"

    def __init__(self, size: int, sigma: float, random: np.random.Generator) -> None:
        self.group = _population(size, 4.4, 12)  # samples that share a seed
        self.patience = int(12 + 1.2 * math.sqrt(min(size, 200)))  # generations over which progress is judged
        self._optimiser = cma(size, sigma, self.group, int(random.integers(2**31)))

    @property
    def converged(self) -> bool:
        return bool(self._optimiser.should_stop())

    def ask(self) -> np.ndarray:
        self._origin = self._optimiser.mean.copy()
        self._points = np.array([self._optimiser.ask() for _ in range(self.group)])
        return np.asarray(self._points - self._origin)

    def tell(self, scores: np.ndarray, tie_breaks: np.ndarray) -> np.ndarray:
        """The centre's move."""
        best_first = np.lexsort((tie_breaks, scores))[::-1]
        self._optimiser.tell([(self._points[place], rank) for rank, place in enumerate(best_first)])
        return np.asarray(self._optimiser.mean - self._origin)

    def spread(self) -> np.ndarray:
        """The square root of the present covariance, or of its diagonal, estimated from draws."""
        size = self._optimiser.dim
        full = size <= MAX_FULL_COVARIANCE
        steps = np.array([self._optimiser.ask() for _ in range(40 * size if full else 200)]) - self._optimiser.mean
        variances, axes = np.linalg.eigh(steps.T @ steps / len(steps)) if full else (steps.var(axis=0), 1.0)
        return np.asarray(axes * np.sqrt(np.maximum(variances, 0)))


class MeanStrategy:
    """A natural evolution strategy (Glasmachers et al., 2010) weighted by returns, so that it climbs their mean.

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
        self._noise = self._random.normal(size=(_population(self._size, 3, 16), self._size))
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
