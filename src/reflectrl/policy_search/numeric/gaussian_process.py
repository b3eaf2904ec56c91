"""Bayesian optimisation near the best point so far, with a Gaussian process over scores on common seeds."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

from reflectrl.policy_search.numeric.coordinates import ConstantSpace

# Variances are relative to that of a point's true value. The priors are normal, on logarithms.
SEED_VARIANCE, LEVEL_VARIANCE = 3.0, 3.0  # (varied)
PRIOR_LENGTH, PRIOR_VARIANCE = np.log(1.5), -3.0  # (varied)
LENGTH_SPREAD, VARIANCE_SPREAD = 1.0, 2.0  # (varied)
JITTER = 1e-4  # a limit of precision, which keeps the covariance positive definite
FIRST_STEPS, FIT_STEPS = 12, 3  # the gradient steps of the first fit, and of a later one, which continues it (varied)
LEAST_STRIDE, MOST_STRIDE, SPEED_UP, SLOW_DOWN = 0.05, 0.4, 0.3, 0.4  # Rprop's strides, and their changes (varied)


@dataclass(frozen=True)
class Measurements:
    """The scores of some points, with the seeds on which each was measured."""

    points: np.ndarray
    scores: np.ndarray  # the scores must not all be equal
    groups: np.ndarray  # points that were played on the same seeds have the same group
    counts: np.ndarray  # the number of seeds behind each score


def matern(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Matern 3/2 kernel, and -2 times its derivative by the squared distance. It suits kinked returns."""
    distances = np.sqrt(3) * cdist(first, second)
    decay = np.exp(-distances)
    return (1 + distances) * decay, 3 * decay


class Surrogate:
    """A Gaussian process that predicts a point's true value from noisy scores.

    A score is the sum of four parts: the point's true value, an effect of its seeds that all points share, an
    interaction between those seeds and the point, and noise. The last three shrink with the number of seeds.
    """

    def __init__(self, size: int) -> None:
        self._logs = np.array([PRIOR_LENGTH] * size + [PRIOR_VARIANCE] * 2)  # log length scales, then two log variances
        self._strides, self._signs = np.full(size + 2, MOST_STRIDE / 2), np.zeros(size + 2)
        self.is_fitted = False

    @property
    def lengths(self) -> np.ndarray:
        """The kernel's length scale for each coordinate."""
        return np.exp(self._logs[:-2])

    def fit(self, data: Measurements) -> None:
        """Condition on the data, after a few Rprop steps up the posterior of the hyperparameters."""
        for _ in range(FIT_STEPS if self.is_fitted else FIRST_STEPS):
            signs = np.sign(self._condition(data))
            factors = np.where(signs == self._signs, 1 + SPEED_UP, 1 - SLOW_DOWN)
            self._strides = (self._strides * factors).clip(LEAST_STRIDE, MOST_STRIDE)
            self._logs, self._signs = self._logs + signs * self._strides, signs
        self._condition(data)
        self.is_fitted = True

    def mean(self, points: np.ndarray) -> np.ndarray:
        """Return the posterior mean at each point, in standard deviations of the scores."""
        return np.asarray(matern(points / self.lengths, self._seen)[0] @ self._weights)

    def choose(self, points: np.ndarray, mean: np.ndarray, count: int, optimism: float) -> list[int]:
        """Return the indices of `count` points to play: the first, and those with the best upper confidence bound.

        Each is chosen as if the earlier ones had been measured already, which spreads the batch out.
        """
        scaled = points / self.lengths
        cross = matern(scaled, self._seen)[0]
        explained = cross @ self._inverse

        def covariance(place: int) -> np.ndarray:
            return np.asarray(matern(scaled, scaled[[place]])[0][:, 0] - explained @ cross[place])

        # Only differences from the first point matter: a level common to all cannot be told from the seeds' effect.
        with_first = covariance(0)
        variance = 1 - (explained * cross).sum(axis=1) + with_first[0] - 2 * with_first
        chosen, learnt = [0], np.empty((0, len(points)))
        while len(chosen) < min(count, len(points)):
            bounds = mean + optimism * np.sqrt(self._scale * variance.clip(0))
            bounds[chosen] = -np.inf
            chosen.append(place := int(bounds.argmax()))
            column = covariance(place) - with_first - with_first[place] + with_first[0] - learnt[:, place] @ learnt
            learnt = np.vstack([learnt, column / np.sqrt(max(column[place], 0) + self._noise)])
            variance = variance - learnt[-1] ** 2
        return chosen

    def _condition(self, data: Measurements) -> np.ndarray:
        """Condition on the data, and return the gradient of the hyperparameters' log posterior."""
        scores = (data.scores - data.scores.mean()) / data.scores.std()
        self._seen = data.points / self.lengths
        kernel, slope = matern(self._seen, self._seen)
        shared = np.equal.outer(data.groups, data.groups) / data.counts
        interaction, noise = np.exp(self._logs[-2]) * shared, np.exp(self._logs[-1]) / data.counts
        covariance = kernel * (1 + interaction) + SEED_VARIANCE * shared + LEVEL_VARIANCE + np.diag(noise + JITTER)
        self._inverse = cho_solve(cho_factor(covariance, check_finite=False), np.eye(len(scores)), check_finite=False)
        self._weights, self._noise = self._inverse @ scores, noise[-1] + JITTER
        self._scale = scores @ self._weights / len(scores)

        # Rasmussen and Williams, Gaussian Processes for Machine Learning, equation 5.9, with the scale profiled out.
        surprise = np.outer(self._weights, self._weights) / self._scale - self._inverse
        pulls = surprise * slope * (1 + interaction)
        by_length = pulls.sum(axis=1) @ self._seen**2 - (self._seen * (pulls @ self._seen)).sum(axis=0)
        by_variance = np.array([(surprise * kernel * interaction).sum(), np.diag(surprise) @ noise]) / 2
        # The prior keeps the length scales near their own mean, but that mean only loosely, so they can shrink
        # together.
        lengths = self._logs[:-2] - PRIOR_LENGTH
        by_length -= (lengths - lengths.mean() * (1 - 1 / len(lengths))) / LENGTH_SPREAD**2
        by_variance -= (self._logs[-2:] - PRIOR_VARIANCE) / VARIANCE_SPREAD**2
        return np.concatenate([by_length, by_variance])


GENERATION = 6  # the number of points that are played on the same seeds (varied)
DRAWS, CLIMB_DRAWS, CLIMBS = 150, 40, 2  # the points drawn for a choice and for a climb, and the climbs (varied)
LEAST_REACH, CLIMB_REACH, MAX_LENGTH = 0.03, 0.3, 2.0  # their distances in length scales, and the cap on one (varied)
FLAT_WIDENING, MAX_FLAT_STEP = 0.25, 3  # how fast and how far the steps grow while all scores tie (varied)
OPTIMISM = 1.3  # the bonus for uncertainty, in standard deviations: the normal distribution's 90% quantile
FAR = 2.5  # a point is far beyond this many steps from the start: a factor of 12 for a gain (varied)
DRIFT_PENALTY = 0.05  # for going beyond `FAR`; without it an irrelevant constant would drift without end (varied)
SCATTERED = 12  # a stalled search starts afresh from the best of this many scattered points (varied)
KNEE = 0.3  # the quantile of the shortfalls from the best score, beyond which they count by their logarithm (varied)


def compress(scores: np.ndarray) -> np.ndarray:
    """Return the scores on a logarithmic scale, so that an unstable controller does not hide small differences."""
    shortfalls = scores.max() - scores
    return np.asarray(-np.log(shortfalls + np.quantile(shortfalls[shortfalls > 0], KNEE)))


class LocalSearch:
    """Proposes constants near the best so far. The surrogate's length scales decide how far each may move."""

    def __init__(self, space: ConstantSpace, random: np.random.Generator) -> None:
        self._space, self._random, self._surrogate = space, random, Surrogate(space.size)
        self._flat_generations = 0

    def learn(self, values: np.ndarray, scores: np.ndarray, groups: np.ndarray, counts: np.ndarray) -> bool:
        """Fit the surrogate to rows of constants. Return False, with no fit, if all scores on common seeds tie."""
        if not np.subtract.outer(scores, scores)[np.equal.outer(groups, groups)].any():
            self._flat_generations += 1
            return False
        self._flat_generations = 0
        self._surrogate.fit(Measurements(self._space.points(values), compress(scores), groups, counts))
        return True

    def predict(self, values: np.ndarray) -> np.ndarray:
        """Return the surrogate's mean for each row of constants, less a penalty for being far from the start."""
        points = self._space.points(np.atleast_2d(values))
        beyond = (abs(points - self._space.points(self._space.start)) - FAR).clip(0)
        return np.asarray(self._surrogate.mean(points) - DRIFT_PENALTY * (beyond**2).sum(axis=1))

    def scatter(self) -> np.ndarray:
        """Return rows of constants whose gains form a Latin hypercube around the start."""
        space = self._space
        strata = self._random.random((SCATTERED, space.size)).argsort(axis=0)
        return space.moved(space.start, FAR * (2 * (strata + 0.5) / SCATTERED - 1) * space.is_gain)

    def propose(self, best: np.ndarray) -> np.ndarray:
        """Return the next rows of constants to play. The first is the surrogate's optimum near `best`."""
        space, surrogate = self._space, self._surrogate
        if self._flat_generations:
            size = min(1 + FLAT_WIDENING * self._flat_generations, MAX_FLAT_STEP)
            steps = self._random.normal(size=(GENERATION - 1, space.size)) * size
            return np.vstack([best, space.moved(best, steps)])
        for _ in range(CLIMBS):
            nearby = self._near(best, CLIMB_DRAWS, CLIMB_REACH)
            best = nearby[self.predict(nearby).argmax()]
        nearby = self._near(best, DRAWS, 1.0)
        return nearby[surrogate.choose(space.points(nearby), self.predict(nearby), GENERATION, OPTIMISM)]

    def sensitivities(self, best: np.ndarray) -> np.ndarray:
        """Return how much the predicted value changes when each constant alone moves by half a step."""
        space, steps = self._space, np.eye(self._space.size) / 2
        if not self._surrogate.is_fitted:
            return np.zeros(space.size)
        predict = [self.predict(space.moved(best, each)) for each in (0 * steps, steps, -steps)]
        return np.asarray(abs(predict[0] - predict[1]) + abs(predict[0] - predict[2])) / 2

    def _near(self, centre: np.ndarray, count: int, reach: float) -> np.ndarray:
        """Return the centre, followed by random points at many distances that each move some of the constants."""
        random, size = self._random, self._space.size
        moving = random.random((count, size)) < random.random((count, 1))
        moving[np.arange(count), random.integers(size, size=count)] = True
        radii = np.exp(random.uniform(np.log(LEAST_REACH), np.log(reach), (count, 1)))
        steps = random.normal(size=(count, size)) * moving * radii / np.sqrt(moving.sum(axis=1, keepdims=True) / 2)
        return np.vstack([centre, self._space.moved(centre, steps * np.minimum(self._surrogate.lengths, MAX_LENGTH))])
