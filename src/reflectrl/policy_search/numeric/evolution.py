"""The two evolution strategies of `auto`, CMA-ES and NES, and the proposer that runs one of them on a policy.

A strategy knows only steps from a centre and their scores. `EvolutionRun` turns those steps into policies.
"""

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
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer


class Cma:
    """CMA-ES, with a whole generation on one seed. It learns fast, but its ranks cannot weigh a rare, large loss."""

    name = "cma"
    averaged_share = 0.15  # the share of the latest centres that `EvolutionRun.answer` averages

    def __init__(self, size: int, population: int, sigma: float, random: np.random.Generator) -> None:
        self.group, self._random = population, random  # `group` is the number of samples that share a seed
        self._optimiser = CmaEs(size, sigma, (int(random.integers(2**31)) for _ in itertools.count()), population)

    def ask(self, progress: float) -> np.ndarray:
        """Return a generation of steps from the centre. `progress`, the share of its budget spent, is only for NES."""
        self._steps: np.ndarray = self._optimiser.ask() - self._optimiser.mean
        return self._steps

    def tell(self, scores: np.ndarray) -> np.ndarray:
        """Learn from the score of each step, and return how far the centre moves."""
        best_first = np.lexsort((self._random.random(len(scores)), -scores))  # ties fall in random order
        self._optimiser.tell(best_first.argsort())
        # Hansen's weights (arXiv 1604.00772, equation 49), shared among ties so that chance does not move the centre.
        weights = np.maximum(np.log((len(scores) + 1) / 2 / np.arange(1, len(scores) + 1)), 0)
        ties = scores[:, None] == scores[best_first]
        return np.asarray(ties @ weights / ties.sum(axis=1) @ self._steps / weights.sum())


FINAL_STEP_FACTOR = 0.3  # the factor by which NES has shrunk its steps at the end of the budget
SCALE_MEMORY = 0.9  # the weight of the past in NES's running variance of the returns


class Nes:
    """A natural evolution strategy with mirrored steps (Salimans et al., arXiv 1703.03864), for noisy returns.

    It weights steps by return and not by rank, so it raises the mean and avoids rare, large losses. Each small group
    shares a seed and is compared with its own mean, which removes the seed's effect. The steps shrink on a schedule.
    """

    name = "nes"
    averaged_share = 0.3
    group = 4

    def __init__(self, size: int, population: int, sigma: float, random: np.random.Generator) -> None:
        self._shape, self._sigma, self._random = (population // 2, size), sigma, random
        self._variance = 0.0

    def ask(self, progress: float) -> np.ndarray:
        """Return a generation of steps in opposite pairs. They shrink as `progress` goes from 0 to 1."""
        noise = self._random.normal(0, self._sigma * FINAL_STEP_FACTOR**progress, self._shape)
        self._steps = np.stack([noise, -noise], axis=1).reshape(-1, self._shape[1])
        return self._steps

    def tell(self, scores: np.ndarray) -> np.ndarray:
        """Learn from the score of each step, and return how far the centre moves."""
        groups = scores.reshape(-1, self.group)
        gains = (groups - groups.mean(axis=1, keepdims=True)).ravel()
        # A running scale, unlike one for each generation, lets a rare large loss count in full.
        self._variance = SCALE_MEMORY * (self._variance or gains.var()) + (1 - SCALE_MEMORY) * gains.var()
        return np.asarray(gains @ self._steps / len(gains) / (math.sqrt(self._variance) or 1.0))


WATCHED = 4  # how many of a generation's best samples update the scales with their states
CENTRES_KEPT = 1000
# Population sizes: the smallest; the smallest under noise, if the budget leaves 100 generations; the largest.
POPULATIONS = (8, 20, 64)


def population(size: int, budget: int) -> int:
    """Return the size of a generation: four times the square root of `size`, within limits, as a multiple of four."""
    least, noisy, most = POPULATIONS
    return 4 * round(min(max(4 * math.sqrt(size), min(budget / 100, noisy), least), most) / 4)


class EvolutionRun(GeneratorProposer):
    """One run of an evolution strategy from one starting policy, with its steps in scaled coordinates."""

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
        """Prepare the run. `survival_bonus` is subtracted from each step's reward, for this run's updates only."""
        assert isinstance(start.policy.form, LinearForm)
        self._context, self._form, self.scales = context, start.policy.form, scales
        self._parent = start if start.outcomes else None  # a blank policy gets no credit for the result
        self._free, self._survival_bonus = scales.free(self._form), survival_bonus
        size = int(self._free.sum())
        self._strategy = strategy(size, population(size, context.state.limit), sigma, random)
        self._centres, self._available = deque([start.policy.params], CENTRES_KEPT), context.state.remaining

    def turn(self) -> Iterator[Batch]:
        """Play one generation, move the centre, and update the scales."""
        context, strategy, scales, centre = self._context, self._strategy, self.scales, self._centres[-1]
        objective, state = context.objective, context.state
        steps = strategy.ask(1 - state.remaining / max(self._available, state.remaining, 1))
        batch = [self._candidate(each) for each in centre + self._fold(steps)]
        rows = context.seeds.rows(len(batch), strategy.group)
        yield Batch(batch, rows, scales.digest, WATCHED)

        scores = objective.fitness(batch, step_cost=self._survival_bonus)
        self._centres.append(centre + self._fold(strategy.tell(scores)))
        # On a rig every candidate has a digest, since each is played alone. So the best are picked again here.
        best_first = sorted(batch, key=lambda each: (objective.violation(each), -objective.value(each)))
        self.scales = scales.updated([each.digest for each in best_first if each.digest][:WATCHED])

    def answer(self) -> Candidate:
        """Return the mean of the latest centres, which is less noisy than the last one."""
        count = 1 + int(self._strategy.averaged_share * len(self._centres))
        return self._candidate(np.mean([*self._centres][-count:], axis=0))

    def _fold(self, steps: np.ndarray) -> np.ndarray:
        """Convert steps over the free parameters to changes of all the plain parameters."""
        whole = np.zeros((*steps.shape[:-1], self._form.size))
        whole[..., self._free] = steps
        return self.scales.fold(self._form, whole)

    def _candidate(self, params: np.ndarray) -> Candidate:
        return Candidate(Policy(self._form, params), self._strategy.name, parent=self._parent)
