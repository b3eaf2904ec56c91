"""Bayesian optimisation near the best point so far. The surrogate's length scales say what near is."""

import numpy as np

from reflectrl.policy_search.proposers.tuning.surrogate import Measurements, Surrogate
from reflectrl.policy_search.spaces.constants import ConstantSpace

GENERATION = 6  # points that share their seeds
DRAWS, CLIMB_DRAWS, CLIMBS = 150, 40, 2
LONGEST = 2.0  # the most that a length scale counts for, in drawing
OPTIMISM = 1.3  # standard deviations
FAR = 2.5  # steps from the start: a factor of 12 for a gain
PULL = 0.05  # back from beyond that, or a constant that has ceased to matter would drift without end
SCATTERED = 12  # points, from the best of which a stalled search starts afresh
KNEE = 0.3  # the quantile of the shortfalls from the best score, beyond which they count by their logarithm


def compress(scores: np.ndarray) -> np.ndarray:
    """Scores in the same order, in which an unstable controller's does not drown the differences among the good."""
    shortfalls = scores.max() - scores
    return np.asarray(-np.log(shortfalls + np.quantile(shortfalls[shortfalls > 0], KNEE)))


class LocalSearch:
    def __init__(self, space: ConstantSpace, random: np.random.Generator) -> None:
        self._space, self._random, self._surrogate = space, random, Surrogate(space.size)
        self._flat_generations = 0

    def learn(self, values: np.ndarray, scores: np.ndarray, groups: np.ndarray, counts: np.ndarray) -> bool:
        """Fit the surrogate to rows of constants, unless no seed has told two of them apart."""
        if not np.subtract.outer(scores, scores)[np.equal.outer(groups, groups)].any():
            self._flat_generations += 1
            return False
        self._flat_generations = 0
        self._surrogate.fit(Measurements(self._space.points(values), compress(scores), groups, counts))
        return True

    def worth(self, values: np.ndarray) -> np.ndarray:
        """The surrogate's mean for each row of constants, less a little for those far from the start."""
        points = self._space.points(np.atleast_2d(values))
        beyond = (abs(points - self._space.points(self._space.start)) - FAR).clip(0)
        return np.asarray(self._surrogate.mean(points) - PULL * (beyond**2).sum(axis=1))

    def scatter(self) -> np.ndarray:
        """A Latin hypercube of gains, all around the start."""
        space = self._space
        strata = self._random.random((SCATTERED, space.size)).argsort(axis=0)
        return space.moved(space.start, FAR * (2 * (strata + 0.5) / SCATTERED - 1) * space.is_gain)

    def propose(self, best: np.ndarray) -> np.ndarray:
        """A generation of constants. The first is where the surrogate peaks."""
        space, surrogate = self._space, self._surrogate
        if self._flat_generations:
            steps = self._random.normal(size=(GENERATION - 1, space.size)) * min(1 + self._flat_generations / 4, 3)
            return np.vstack([best, space.moved(best, steps)])
        for _ in range(CLIMBS):
            nearby = self._near(best, CLIMB_DRAWS, 0.3)
            best = nearby[self.worth(nearby).argmax()]
        nearby = self._near(best, DRAWS, 1.0)
        return nearby[surrogate.choose(space.points(nearby), self.worth(nearby), GENERATION, OPTIMISM)]

    def losses(self, best: np.ndarray) -> np.ndarray:
        """What the surrogate expects to lose when each constant alone is off by half a step, either way."""
        space, steps = self._space, np.eye(self._space.size) / 2
        if not self._surrogate.is_fitted:
            return np.zeros(space.size)
        worth = [self.worth(space.moved(best, each)) for each in (0 * steps, steps, -steps)]
        return np.asarray(abs(worth[0] - worth[1]) + abs(worth[0] - worth[2])) / 2

    def _near(self, centre: np.ndarray, count: int, reach: float) -> np.ndarray:
        """The centre, then draws at many distances, each of which moves some of the constants."""
        random, size = self._random, self._space.size
        moving = random.random((count, size)) < random.random((count, 1))
        moving[np.arange(count), random.integers(size, size=count)] = True
        radii = np.exp(random.uniform(np.log(0.03), np.log(reach), (count, 1)))
        steps = random.normal(size=(count, size)) * moving * radii / np.sqrt(moving.sum(axis=1, keepdims=True) / 2)
        return np.vstack([centre, self._space.moved(centre, steps * np.minimum(self._surrogate.lengths, LONGEST))])
