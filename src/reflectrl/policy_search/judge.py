"""The one place where a search spends episodes: it counts them, journals them and keeps the history."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.models.budget import Budget
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import policy_to_json
from reflectrl.policy_search.plan import Plan
from reflectrl.rollouts.episodes import Backend, Episodes
from reflectrl.rollouts.scoring import SEARCH_SEEDS
from reflectrl.runs.run import Run, derive_seed

MODEL_PROPOSERS = ("search", "critic")
FAILURES_BEFORE_GIVING_UP = 200
LUCKIEST_KEPT = 8
SEEDS_PER_STREAM = 10**8

# Boils one policy's trajectories down to the JSON that the search needs. Only that is journalled.
Digest = Callable[[Episodes], Any]


class Stream(IntEnum):
    """Seeds come in streams, so that what one purpose gets does not depend on the others."""

    SEARCH = 0
    RETEST = 1
    PANEL = 2
    CONFIRM = 3
    EVIDENCE = 4
    SURVEY = 5


@dataclass(eq=False)
class Candidate:
    """A policy and what is known about it. A failed one has a reason and no mean."""

    policy: Policy
    proposer: str
    reason: str = ""
    scores: dict[int, float] = field(default_factory=dict)  # return by seed
    steps: int = 0
    failure: str | None = None
    digest: Any = None  # of its latest evaluation
    id: int | None = None  # set once it is in the journal

    @property
    def is_from_model(self) -> bool:
        return self.proposer in MODEL_PROPOSERS

    @property
    def returns(self) -> np.ndarray:
        return np.fromiter(self.scores.values(), float)

    @property
    def mean(self) -> float | None:
        return None if self.failure or not self.scores else sum(self.scores.values()) / len(self.scores)

    def rank(self, seeds: Sequence[int] | None = None) -> float:
        """A sort key: the mean on `seeds` (by default, on all), and below any return for a failure."""
        if self.failure or not self.scores:
            return -np.inf
        seeds = list(self.scores) if seeds is None else seeds
        return sum(self.scores[seed] for seed in seeds) / len(seeds)


def mean_return(batch: Sequence[Candidate]) -> float | None:
    means = [each.mean for each in batch if each.mean is not None]
    return sum(means) / len(means) if means else None


class BudgetSpent(Exception):
    """The episodes asked for would pass the cap."""


class Judge:
    def __init__(self, backend: Backend, run: Run, plan: Plan, seed: int, singly: bool = False) -> None:
        """With `singly`, each policy's episodes are journalled as soon as they are in: a real rig's are precious."""
        self._backend, self.run, self.plan, self._singly = backend, run, plan, singly
        self._first_seed = SEARCH_SEEDS[derive_seed("search", seed) % SEEDS_PER_STREAM]
        self._drawn: Counter[int] = Counter()
        self._entered = self._failures = 0
        self.limit = plan.episodes - plan.retest
        self.episodes = self.steps = self.iteration = 0
        self.episodes_by_proposer: Counter[str] = Counter()
        self.proposals: Counter[str] = Counter()
        self.wins: Counter[str] = Counter()  # how often each proposer gave a new best
        self.luckiest: list[Candidate] = []  # the latest holders of the best single return, newest first
        self.worst_return, self.best_return = np.inf, -np.inf

    @property
    def remaining(self) -> int:
        return self.limit - self.episodes

    @property
    def is_flat(self) -> bool:
        """Whether every episode so far had the same return."""
        return bool(self.best_return == self.worst_return)

    def reason_to_stop(self, budget: Budget) -> str | None:
        """For the methods that can go on without a model. The first iteration always runs."""
        if self.iteration == self.plan.iterations:
            return "iterations"
        if self.remaining <= 0:
            return "episodes"
        return budget.exhausted(calls=0) if self.iteration else None

    def fresh_seeds(self, count: int, stream: Stream = Stream.SEARCH) -> list[int]:
        start = self._first_seed + stream * SEEDS_PER_STREAM + self._drawn[stream]
        self._drawn[stream] += count
        return list(range(start, start + count))

    def evaluate(self, candidates: Sequence[Candidate], seeds: Sequence[int], digest: Digest | None = None) -> None:
        """Run each candidate that has not failed on all the seeds, and add the returns to its scores."""
        candidates = [candidate for candidate in candidates if not candidate.failure]
        if candidates and seeds:
            self._spend(candidates, [list(seeds)] * len(candidates), digest, len(candidates))

    def evaluate_in_groups(
        self, candidates: Sequence[Candidate], group: int, digest: Digest, watched: int, stream: Stream = Stream.SEARCH
    ) -> None:
        """One episode each, with a fresh seed for every `group` candidates. The first `watched` get a digest."""
        seeds = self.fresh_seeds(math.ceil(len(candidates) / group), stream)
        self._spend(candidates, [[seeds[place // group]] for place in range(len(candidates))], digest, watched)

    def _spend(
        self, candidates: Sequence[Candidate], rows: list[list[int]], digest: Digest | None, watched: int
    ) -> None:
        if sum(map(len, rows)) > self.remaining:
            raise BudgetSpent
        size = 1 if self._singly else len(candidates)
        for start in range(0, len(candidates), size):
            batch, seeds = candidates[start : start + size], rows[start : start + size]
            results = self.roll_out("evaluation", batch, seeds, digest, watched - start)
            for candidate, row, result in zip(batch, seeds, results, strict=True):
                self._charge(candidate, row, result)

    def roll_out(
        self,
        kind: str,
        candidates: Sequence[Candidate],
        seeds: list[list[int]],
        digest: Digest | None = None,
        watched: int = 0,
    ) -> list[dict[str, Any]]:
        """Journalled episodes, outside the budget. `seeds` has a row for each candidate."""

        def compute() -> dict[str, Any]:
            outcomes = self._backend.evaluate([each.policy for each in candidates], np.array(seeds), digest is not None)
            results = []
            for place, outcome in enumerate(outcomes):
                result = {
                    "returns": outcome.returns.tolist(),
                    "lengths": outcome.lengths.tolist(),
                    "failure": outcome.failure,
                }
                results.append(
                    result | {"digest": digest(outcome)}
                    if digest and place < watched and not outcome.failure
                    else result
                )
            return {"proposers": [candidate.proposer for candidate in candidates], "results": results}

        # Single precision forgives the last bits in which two machines' linear algebra differs.
        checksums = [zlib.crc32(each.policy.params.astype(np.float32).tobytes()) for each in candidates]
        results: list[dict[str, Any]] = self.run.recall(kind, [checksums, seeds], compute)["results"]
        return results

    def enter(self, candidate: Candidate) -> None:
        """Give a candidate an id and a place in the journal."""
        if candidate.id is None:
            candidate.id, self._entered = self._entered, self._entered + 1
            self.run.record(
                "candidate",
                id=candidate.id,
                proposer=candidate.proposer,
                policy=policy_to_json(candidate.policy),
                mean=candidate.mean,
                count=len(candidate.scores),
                episodes=self.episodes,
                reason=candidate.reason,
            )

    def close_iteration(self, best: Candidate | None, **story: Any) -> None:
        self.iteration += 1
        best_mean = best.mean if best else None
        self.run.record("iteration", iteration=self.iteration, episodes=self.episodes, best=best_mean, **story)
        self.run.progress("episodes", self.episodes, self.plan.episodes, iteration=self.iteration, best=best_mean)

    def _charge(self, candidate: Candidate, seeds: Sequence[int], result: dict[str, Any]) -> None:
        self.episodes += len(seeds)
        self.episodes_by_proposer[candidate.proposer] += len(seeds)
        self.proposals[candidate.proposer] += not candidate.scores
        self.steps += sum(result["lengths"])
        candidate.failure = result["failure"]
        if candidate.failure:
            self._note_failure(candidate.failure)
            return
        candidate.scores.update(zip(seeds, result["returns"], strict=True))
        candidate.steps += sum(result["lengths"])
        candidate.digest = result.get("digest", candidate.digest)
        self.worst_return = min(self.worst_return, *result["returns"])
        if max(result["returns"]) > self.best_return:
            self.best_return, self.luckiest = max(result["returns"]), [candidate, *self.luckiest][:LUCKIEST_KEPT]

    def _note_failure(self, reason: str) -> None:
        self._failures += 1
        if self._failures == 1:
            getLogger(__name__).warning(f"A policy failed, and the search goes on without it: {reason}.")
        if self._failures >= FAILURES_BEFORE_GIVING_UP and not self.steps:
            raise InputError(f"Every policy failed: {reason}. Fix the environment, then start a new run.")
