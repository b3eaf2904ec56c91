"""CMA-ES as a strategy: it adapts a Gaussian over steps from a centre, and does not know what they mean."""

import math

import numpy as np
from cmaes import CMA, SepCMA

MAX_FULL_COVARIANCE = 64  # parameters; beyond that a covariance takes more episodes to learn than it saves


def cma_optimiser(size: int, sigma: float, population: int | None, seed: int) -> CMA | SepCMA:
    """CMA-ES from the origin, in its diagonal form for many parameters."""
    kind = CMA if size <= MAX_FULL_COVARIANCE else SepCMA
    return kind(np.zeros(size), sigma, seed=seed, population_size=population)


def population(size: int, per_root: float, least: int) -> int:
    return 4 * min(max(round(per_root * math.sqrt(size) / 4), least // 4), 16)


class Cma:
    """CMA-ES with every sample on one seed. It gains fast, but ranks cannot weigh a rare disaster."""

    name = "cma"

    def __init__(self, size: int, sigma: float, random: np.random.Generator) -> None:
        self.group = population(size, 4.4, 12)  # samples that share a seed
        self.patience = int(12 + 1.2 * math.sqrt(min(size, 200)))  # generations over which progress is judged
        self._optimiser = cma_optimiser(size, sigma, self.group, int(random.integers(2**31)))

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
