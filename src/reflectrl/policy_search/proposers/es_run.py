"""One run of an evolution strategy from one starting policy, with steps in scaled coordinates."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.proposers.cma import Cma
from reflectrl.policy_search.proposers.nes import Nes
from reflectrl.policy_search.spaces.scaled import Scales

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
