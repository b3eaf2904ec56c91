"""Plain numeric optimisers to compare with: random search, CMA-ES and augmented random search (ARS).

Each keeps its textbook form, and shares only the budget, the target and the final re-test with the other methods.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from reflectrl.models.budget import Budget
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.coordinates import Coordinates
from reflectrl.policy_search.judge import BudgetSpent, Candidate, Judge, mean_return
from reflectrl.policy_search.selection import confirms, keep_leaders, retest
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.policy_search.strategies import cma
from reflectrl.rollouts.episodes import Episodes

CENTRE_EPISODES, CENTRE_EVERY = 5, 5  # how the centre of a search is scored: episodes, and iterations between
RANDOM_BATCH = 16
CMA_SIGMA = 0.5
ARS_DIRECTIONS, ARS_BEST, ARS_NOISE, ARS_STEP = 8, 4, 0.03, 0.02  # within the ranges of Mania et al. (2018)


class RandomSearch:
    """The papers' warm-up, continued."""

    def __init__(self, coordinates: Coordinates, seed: int) -> None:
        self._coordinates, self._random = coordinates, np.random.default_rng(seed)
        table = coordinates.form.choices is not None
        # The other two search a table through one score for each state and action.
        self._size = coordinates.size * (len(coordinates.form.choices) if table else 1)

    def ask(self) -> list[Policy]:
        return [self._coordinates.draw(self._random) for _ in range(RANDOM_BATCH)]

    def tell(self, batch: list[Candidate]) -> Policy:
        """Learn from the batch, and return the current answer."""
        return max(batch, key=Candidate.rank).policy

    def digest(self, episodes: Episodes) -> Any:
        return None

    def _policy(self, vector: np.ndarray) -> Policy:
        form = self._coordinates.form
        if form.choices:
            return Policy(form, vector.reshape(form.size, -1).argmax(axis=1) + form.choices.start)
        return self._coordinates.policy(vector)


class CmaSearch(RandomSearch):
    """CMA-ES on the raw parameters (Hansen, arXiv 1604.00772), started again when it has converged."""

    def __init__(self, coordinates: Coordinates, seed: int) -> None:
        super().__init__(coordinates, seed)
        self._optimiser = cma(self._size, CMA_SIGMA, None, seed % 2**32)

    def ask(self) -> list[Policy]:
        if self._optimiser.should_stop():
            self._optimiser = cma(self._size, CMA_SIGMA, None, int(self._random.integers(2**32)))
        self._points = [self._optimiser.ask() for _ in range(self._optimiser.population_size)]
        return [self._policy(point) for point in self._points]

    def tell(self, batch: list[Candidate]) -> Policy:
        self._optimiser.tell(
            [(point, min(-each.rank(), 1e300)) for point, each in zip(self._points, batch, strict=True)]
        )
        return self._policy(self._optimiser.mean)


class ArsSearch(RandomSearch):
    """ARS V2-t (Mania et al., arXiv 1803.07055): the best antithetic directions, on standardised observations."""

    def __init__(self, coordinates: Coordinates, seed: int) -> None:
        super().__init__(coordinates, seed)
        self._centre = np.zeros(self._size)
        self._moments = np.zeros((3, coordinates.form.inputs))  # count, sum and sum of squares

    def ask(self) -> list[Policy]:
        self._directions = self._random.normal(size=(ARS_DIRECTIONS, self._size))
        return [
            self._standardised(self._centre + sign * ARS_NOISE * each) for each in self._directions for sign in (1, -1)
        ]

    def tell(self, batch: list[Candidate]) -> Policy:
        pairs = np.reshape([each.rank() for each in batch], (-1, 2))
        best = [place for place in np.argsort(-pairs.max(axis=1), kind="stable") if np.isfinite(pairs[place]).all()]
        best = best[:ARS_BEST]
        if best and (spread := pairs[best].std()):
            gains = pairs[best, 0] - pairs[best, 1]
            self._centre = self._centre + ARS_STEP / (len(best) * spread) * gains @ self._directions[best]
        self._moments += sum(np.array(each.digest) for each in batch if each.digest)
        return self._standardised(self._centre)

    def digest(self, episodes: Episodes) -> Any:
        form = self._coordinates.form
        if form.choices or not episodes.trajectories:
            return None
        features = form.features(episodes.trajectories[0].observations).clip(-1e100, 1e100)
        return [(features**power).sum(axis=0).tolist() for power in range(3)]

    def _standardised(self, vector: np.ndarray) -> Policy:
        policy = self._policy(vector)
        count, total, squares = self._moments
        if count.all():
            mean = total / count
            variance = squares / count - mean**2
            layers = policy.form.layers(policy.params)
            for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
                weights /= np.sqrt(np.where(variance > 1e-8, variance, np.inf))[:, None]
                bias -= mean @ weights
        return policy


def run_baseline(
    coordinates: Coordinates, judge: Judge, budget: Budget, settings: SearchSettings, target: float | None
) -> tuple[Candidate | None, str]:
    """The policy chosen, and the reason for stopping."""
    method = settings.method
    search = {"random": RandomSearch, "cma": CmaSearch, "ars": ArsSearch}[method](coordinates, settings.seed)
    leaders: list[Candidate] = []
    reason = None
    with suppress(BudgetSpent):
        while not (reason := judge.reason_to_stop(budget)):
            batch = [Candidate(policy, method) for policy in search.ask()]
            judge.evaluate(batch[: judge.remaining], judge.fresh_seeds(1), search.digest if method == "ars" else None)
            answer = Candidate(search.tell(batch), method)
            if method == "random" or judge.iteration % CENTRE_EVERY == 0:
                judge.evaluate([answer], judge.fresh_seeds(CENTRE_EPISODES))
                leaders = keep_leaders(leaders, answer)
            confirmed = confirms(judge, answer, target)
            leaders = [answer] if confirmed else leaders
            improved = bool(leaders) and leaders[0] is answer
            if improved:
                judge.enter(answer)
            judge.close_iteration(
                leaders[0] if leaders else None,
                proposer=method,
                reward=mean_return(batch),
                verdict="new best" if improved else "no gain",
            )
            if confirmed:
                return answer, "target"
    return retest(judge, leaders or judge.luckiest), reason or "episodes"
