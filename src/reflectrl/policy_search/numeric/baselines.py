"""The textbook optimisers: random search, CMA-ES and augmented random search (ARS).

They are the methods `random`, `cma` and `ars`. Each keeps its textbook form, and shares only the budget, the target and
the final re-test with the other methods.
"""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import numpy as np

from reflectrl.base.cma import CmaEs
from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.proposer import Batch, Context, Digest, GeneratorProposer
from reflectrl.rollouts.episodes import Episodes

CENTRE_EPISODES = 5  # the episodes on which the centre of a search is scored
CENTRE_EVERY = 5  # the iterations between two such scores
RANDOM_BATCH = 16
CMA_SIGMA = 0.5  # the first step size
CMA_MAX_FULL = 64  # the most parameters for which a full covariance is kept
ARS_DIRECTIONS, ARS_BEST, ARS_NOISE, ARS_STEP = 8, 4, 0.03, 0.02  # within the ranges of Mania et al. (2018)


class PlainSearch(GeneratorProposer):
    """Base class of the textbook optimisers.

    A turn plays a batch of samples on one fresh seed and updates the optimiser. Every `centre_every` turns, the
    optimiser's current policy is scored as well.
    """

    name: str
    centre_every = CENTRE_EVERY
    digest: Digest | None = None

    def __init__(self, context: Context, coordinates: Coordinates) -> None:
        self._context, self._coordinates, self._random = context, coordinates, np.random.default_rng(context.seed)
        self._origin: Candidate | None = None  # the start from which it takes its steps
        # A table is searched through one score for each state and action.
        self._size = coordinates.size * len(coordinates.form.choices or [0])
        self._turns = 0

    def turn(self) -> Iterator[Batch]:
        context = self._context
        batch = [Candidate(policy, self.name, parent=self._origin) for policy in self._sample()]
        yield Batch(batch[: context.state.remaining], context.seeds.fresh(1), self.digest)
        self._answer = Candidate(self._learn(batch), self.name, parent=self._origin)
        if self._turns % self.centre_every == 0:
            yield Batch([self._answer], context.seeds.fresh(CENTRE_EPISODES))
        self._turns += 1

    def recommend(self) -> list[Candidate]:
        return [self._answer] if self._answer.has_score else []

    def adopt(self, incumbent: Candidate) -> None:
        """Search around the incumbent, if it is known before the first turn."""
        if not self._turns and incumbent.policy.form == self._coordinates.form:
            self._origin = incumbent

    @abstractmethod
    def _sample(self) -> list[Policy]:
        """Return the policies of the next batch."""

    @abstractmethod
    def _learn(self, batch: list[Candidate]) -> Policy:
        """Update the optimiser from a batch that has been played, and return its current policy."""

    def _policy(self, vector: np.ndarray) -> Policy:
        """Return the policy for a point of the search space, which is an offset from the start if there is one."""
        form, origin = self._coordinates.form, self._origin
        if form.choices is None:
            return Policy(form, self._step(vector).params + (origin.policy.params if origin else 0))
        scores = vector.reshape(form.size, -1) + (origin.policy.params[:, None] == form.choices if origin else 0)
        return Policy(form, scores.argmax(axis=1) + form.choices.start)

    def _step(self, vector: np.ndarray) -> Policy:
        return self._coordinates.policy(vector)


class RandomSearch(PlainSearch):
    """Draws independent policies from the distribution of the papers' warm-up, and keeps the best."""

    name, centre_every = "random", 1

    def adopt(self, incumbent: Candidate) -> None:
        """Ignore the start, since each draw is independent of it."""

    def _sample(self) -> list[Policy]:
        return [self._coordinates.draw(self._random) for _ in range(RANDOM_BATCH)]

    def _learn(self, batch: list[Candidate]) -> Policy:
        return self._context.objective.best(batch).policy


class CmaSearch(PlainSearch):
    """CMA-ES on the raw parameters (Hansen, arXiv 1604.00772), started again when it has converged."""

    name = "cma"

    def __init__(self, context: Context, coordinates: Coordinates) -> None:
        super().__init__(context, coordinates)
        seeds = chain([context.seed % 2**32], (int(self._random.integers(2**32)) for _ in count()))
        self._optimiser = CmaEs(self._size, CMA_SIGMA, seeds, max_full=CMA_MAX_FULL)

    def _sample(self) -> list[Policy]:
        return [self._policy(point) for point in self._optimiser.ask()]

    def _learn(self, batch: list[Candidate]) -> Policy:
        self._optimiser.tell(-self._context.objective.fitness(batch))
        return self._policy(self._optimiser.mean)


class ArsSearch(PlainSearch):
    """ARS V2-t (Mania et al., arXiv 1803.07055): the best antithetic directions, on standardised observations."""

    name = "ars"

    def __init__(self, context: Context, coordinates: Coordinates) -> None:
        super().__init__(context, coordinates)
        self._centre = np.zeros(self._size)
        self._moments: Any = 0  # the count, the sum and the sum of squares of each input
        self.digest = self._moments_of

    def _sample(self) -> list[Policy]:
        self._directions = self._random.normal(size=(ARS_DIRECTIONS, self._size))
        return [self._policy(self._centre + sign * ARS_NOISE * each) for each in self._directions for sign in (1, -1)]

    def _learn(self, batch: list[Candidate]) -> Policy:
        pairs = self._context.objective.fitness(batch).reshape(-1, 2)
        worked = [plus.has_score and minus.has_score for plus, minus in zip(batch[::2], batch[1::2], strict=True)]
        best = [place for place in np.argsort(-pairs.max(axis=1), kind="stable") if worked[place]][:ARS_BEST]
        if best and (spread := pairs[best].std()):
            gains = pairs[best, 0] - pairs[best, 1]
            self._centre = self._centre + ARS_STEP / (len(best) * spread) * gains @ self._directions[best]
        self._moments += sum(np.array(each.digest) for each in batch if each.digest)
        return self._policy(self._centre)

    def _moments_of(self, episodes: Episodes) -> Any:
        """Return the count, sum and sum of squares of each input in the first episode."""
        form = self._coordinates.form
        if not isinstance(form, LinearForm) or not episodes.trajectories:
            return None
        features = form.features(episodes.trajectories[0].observations).clip(-1e100, 1e100)
        return [(features**power).sum(axis=0).tolist() for power in range(3)]

    def _step(self, vector: np.ndarray) -> Policy:
        """Return the policy with the standardisation of its inputs built into its weights."""
        policy = super()._step(vector)
        if isinstance(policy.form, LinearForm) and np.any(self._moments):
            steps, total, squares = self._moments
            mean = total / steps
            variance = squares / steps - mean**2
            layers = policy.form.layers(policy.params)
            for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
                weights /= np.sqrt(np.where(variance > 1e-8, variance, np.inf))[:, None]
                bias -= mean @ weights
        return policy
