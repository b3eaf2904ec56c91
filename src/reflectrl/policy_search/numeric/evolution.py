"""Evolution strategies, run from one starting policy in scaled coordinates."""

import itertools
import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from reflectrl.base.cma import CmaEs
from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.numeric.coordinates import Scales
from reflectrl.policy_search.proposer import Batch, Context, Script

# CMA-ES as a strategy: it adapts a Gaussian over steps from a centre, and does not know what they mean.


class Cma:
    """CMA-ES with every sample on one seed. It gains fast, but ranks cannot weigh a rare disaster."""

    name = "cma"
    averaged = 0.15  # the share of its latest centres whose mean is its answer

    def __init__(self, size: int, population: int, sigma: float, random: np.random.Generator) -> None:
        self.group, self._random = population, random  # samples that share a seed
        self._optimiser = CmaEs(size, sigma, (int(random.integers(2**31)) for _ in itertools.count()), population)

    def ask(self, progress: float) -> np.ndarray:
        """Steps from the centre, when the run has had this share of the budget that was left for it."""
        self._steps: np.ndarray = self._optimiser.ask() - self._optimiser.mean
        return self._steps

    def tell(self, scores: np.ndarray) -> np.ndarray:
        """The centre's move."""
        best_first = np.lexsort((self._random.random(len(scores)), -scores))  # ties fall in random order
        self._optimiser.tell(best_first.argsort())
        # Hansen's weights (arXiv 1604.00772, equation 49), shared among ties so that chance does not move the centre.
        weights = np.maximum(np.log((len(scores) + 1) / 2 / np.arange(1, len(scores) + 1)), 0)
        ties = scores[:, None] == scores[best_first]
        return np.asarray(ties @ weights / ties.sum(axis=1) @ self._steps / weights.sum())


# NES as a strategy, for noisy returns: steps from a centre that shrink by a schedule, and not with the noise.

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


# One run of an evolution strategy from one starting policy, with steps in scaled coordinates.

WATCHED = 4  # the best samples of a generation, whose states update the scales
CENTRES_KEPT = 1000
STAIR_STEP = 0.5  # the least step of CMA-ES on a policy that only chooses, relative to its strength
POPULATIONS = (8, 20, 64)  # the least; the least under noise, if the budget leaves 100 generations; the most


def population(size: int, budget: int) -> int:
    """Four times the root of the size, as a multiple of four."""
    least, noisy, most = POPULATIONS
    return 4 * round(min(max(4 * math.sqrt(size), min(budget / 100, noisy), least), most) / 4)


class EsRun(Script):
    def __init__(
        self,
        context: Context,
        start: Candidate,
        strategy: type[Cma | Nes],
        sigma: float,
        scales: Scales,
        random: np.random.Generator,
        survival_bonus: float = 0.0,
    ) -> None:
        """The `survival_bonus` is taken off the return for each step, within this run only."""
        assert isinstance(start.policy.form, LinearForm)
        self._context, self._form, self.scales = context, start.policy.form, scales
        self._parent = start if start.outcomes else None  # a blank start is nobody's find
        self._free, self._survival_bonus = scales.free(self._form), survival_bonus
        size = int(self._free.sum())
        self._strategy = strategy(size, population(size, context.standing.limit), sigma, random)
        self._centres, self._available = deque([start.policy.params], CENTRES_KEPT), context.standing.remaining

    def turn(self) -> Iterator[Batch]:
        """One generation."""
        context, strategy, scales, centre = self._context, self._strategy, self.scales, self._centres[-1]
        objective, standing = context.objective, context.standing
        steps = strategy.ask(1 - standing.remaining / max(self._available, standing.remaining, 1))
        batch = [self._candidate(each) for each in centre + self._fold(steps)]
        rows = context.seeds.rows(len(batch), strategy.group)
        yield Batch(batch, rows, scales.digest, WATCHED)

        scores = objective.fitness(batch, step_cost=self._survival_bonus)
        self._centres.append(centre + self._fold(strategy.tell(scores)))
        # A rig plays one policy at a time, and so watches them all.
        best_first = sorted(batch, key=lambda each: (objective.violation(each), -objective.value(each)))
        self.scales = scales.updated([each.digest for each in best_first if each.digest][:WATCHED])
        if all(self._form.action.counts) and isinstance(strategy, Cma):
            self._keep_steps_wide(float(np.sqrt(np.mean(steps**2))))

    def answer(self) -> Candidate:
        """The mean of the latest centres, which has less noise than the last."""
        count = 1 + int(self._strategy.averaged * len(self._centres))
        return self._candidate(np.mean([*self._centres][-count:], axis=0))

    def _keep_steps_wide(self, step: float) -> None:
        """Choices make the return a staircase, which takes wide steps to smooth. Scaling a policy changes none."""
        centre = self._centres[-1]
        excess = STAIR_STEP * self.scales.strength(Policy(self._form, centre)) / step
        layers = self._form.layers(centre)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs /= max(excess, 1.0)

    def _fold(self, steps: np.ndarray) -> np.ndarray:
        whole = np.zeros((*steps.shape[:-1], self._form.size))
        whole[..., self._free] = steps
        return self.scales.fold(self._form, whole)

    def _candidate(self, params: np.ndarray) -> Candidate:
        return Candidate(Policy(self._form, params), self._strategy.name, parent=self._parent)
