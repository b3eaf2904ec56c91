"""CMA-ES as a strategy: it adapts a Gaussian over steps from a centre, and does not know what they mean."""

import numpy as np
from cmaes import CMA, SepCMA

MAX_FULL_COVARIANCE = 256  # parameters; beyond that a covariance takes more episodes to learn than it saves


class Cma:
    """CMA-ES with every sample on one seed. It gains fast, but ranks cannot weigh a rare disaster."""

    name = "cma"
    averaged = 0.15  # the share of its latest centres whose mean is its answer

    def __init__(self, size: int, population: int, sigma: float, random: np.random.Generator) -> None:
        self.group, self._random = population, random  # samples that share a seed
        kind = CMA if size <= MAX_FULL_COVARIANCE else SepCMA
        self._begin = lambda: kind(np.zeros(size), sigma, seed=int(random.integers(2**31)), population_size=population)
        self._optimiser = self._begin()

    def ask(self, progress: float) -> np.ndarray:
        """Steps from the centre, when the run has had this share of the budget that was left for it."""
        if self._optimiser.should_stop():  # its arithmetic is about to break down
            self._optimiser = self._begin()
        self._points = np.array([self._optimiser.ask() for _ in range(self.group)])
        return np.asarray(self._points - self._optimiser.mean)

    def tell(self, scores: np.ndarray) -> np.ndarray:
        """The centre's move."""
        steps, best_first = self._points - self._optimiser.mean, np.lexsort((self._random.random(len(scores)), -scores))
        self._optimiser.tell([(self._points[place], rank) for rank, place in enumerate(best_first)])
        # Hansen's weights (arXiv 1604.00772, equation 49), shared among ties so that chance does not move the centre.
        weights = np.maximum(np.log((len(scores) + 1) / 2 / np.arange(1, len(scores) + 1)), 0)
        ties = scores[:, None] == scores[best_first]
        return np.asarray(ties @ weights / ties.sum(axis=1) @ steps / weights.sum())
