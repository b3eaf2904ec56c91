"""NES as a strategy, for noisy returns: steps from a centre that shrink by a schedule, and not with the noise."""

import math

import numpy as np

SETTLING = 0.3  # what the steps shrink to by the end of the budget
SCALE_MEMORY = 0.9


class Nes:
    """A natural evolution strategy with mirrored steps (Salimans et al., arXiv 1703.03864).

    It weighs returns, not ranks, so that it raises their mean and keeps away from rare disasters. Each small group
    shares a seed and is measured against its own mean, which takes out the luck of the seed.
    """

    name = "nes"
    averaged = 0.3
    group = 4

    def __init__(self, size: int, population: int, sigma: float, random: np.random.Generator) -> None:
        self._shape, self._sigma, self._random = (population // 2, size), sigma, random
        self._variance = 0.0

    def ask(self, progress: float) -> np.ndarray:
        noise = self._random.normal(0, self._sigma * SETTLING**progress, self._shape)
        self._steps = np.stack([noise, -noise], axis=1).reshape(-1, self._shape[1])
        return self._steps

    def tell(self, scores: np.ndarray) -> np.ndarray:
        """The centre's move."""
        groups = scores.reshape(-1, self.group)
        gains = (groups - groups.mean(axis=1, keepdims=True)).ravel()
        # A running scale, unlike one for each generation, lets a rare large loss count in full.
        self._variance = SCALE_MEMORY * (self._variance or gains.var()) + (1 - SCALE_MEMORY) * gains.var()
        return np.asarray(gains @ self._steps / len(gains) / (math.sqrt(self._variance) or 1.0))
