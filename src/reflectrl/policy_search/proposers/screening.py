"""Random policies of every strength, and what they reveal about a task."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.proposers.es_run import novelty
from reflectrl.policy_search.spaces.whitened import Whitening

BATCH, SCREENED = 8, 32
FINALISTS, FINALIST_EPISODES = 4, 3
STRENGTHS = (0.03, 5.0)  # in halves of an action's range


class Screening(Script):
    def __init__(self, context: Context, whitening: Whitening, random: np.random.Generator) -> None:
        self._context, self._objective, self._random = context, context.objective, random
        self.whitening = whitening
        self.ranked: list[Candidate] = []  # those that worked, best first
        self.is_over = False
        self.winner: Candidate | None = None  # the best after more episodes
        self.won_by_luck = False  # whether its lead is within the luck of a seed

    @property
    def typical(self) -> float:
        """What chance earns."""
        return float(np.median(self._first_returns()))

    def turn(self) -> Iterator[Batch]:
        context, whitening, form = self._context, self.whitening, self.whitening.form
        if len(self.ranked) >= SCREENED:
            yield from self._final()
            return
        steps = self._random.normal(size=(BATCH // 2, form.size))
        # Half have no bias: they do nothing in the typical state, as a stabiliser must.
        form.layers(steps).bias[::2] = 0
        weakest, strongest = np.log(STRENGTHS)
        steps *= np.exp(self._random.uniform(weakest, strongest, (len(steps), 1)))
        samples = whitening.idle(form) + whitening.fold(form, np.concatenate([steps, -steps]))
        batch = [Candidate(Policy(form, params), "random") for params in samples[: context.standing.remaining]]
        yield Batch(batch, context.seeds.fresh(1), whitening.digest, decisive=True)
        self._latest, self.ranked = batch, self._best_first(self.ranked + batch)
        whitening = whitening.updated([each.digest for each in batch])
        self.whitening = replace(whitening, failures_run_on=not self._lasting_decides())

    def recommend(self) -> list[Candidate]:
        if self.is_over:
            return [self.winner] if self.winner else []
        best, context = self._objective.best(self._latest), self._context
        return (
            [best] if self._objective.reaches(best, context.task.facts.target) or not context.standing.leaders else []
        )

    def stands_out(self) -> bool:
        """Whether the best is a needle in a haystack. Otherwise its numbers are mostly clutter."""
        gaps = self._first_returns() - self.typical
        return bool(gaps.max() >= 6 * np.median(np.abs(gaps)))

    def survival_bonus(self) -> float:
        """What a step pays before anything has been done, if lengths vary and some steps earn much more.

        Such pay for merely lasting makes standing still a trap, as Mania et al. (2018) found.
        """
        watched = [each for each in self.ranked if each.digest]
        if len({each.steps / len(each.outcomes) for each in watched}) < 2:
            return 0.0
        bonus = float(np.median([each.digest["first_reward"] for each in watched]))
        return bonus if 0 < 1.25 * bonus < max(each.digest["top_reward"] for each in watched) else 0.0

    def _final(self) -> Iterator[Batch]:
        seeds = self._context.seeds.fresh(FINALIST_EPISODES)
        yield Batch(self.ranked[:FINALISTS], seeds, decisive=True)
        self.is_over = True
        if finalists := self._best_first(self.ranked[:FINALISTS]):
            again = np.array([self._objective.returns(each, seeds) for each in finalists])
            luck = np.sqrt(again.var(axis=1, ddof=1).mean())
            self.winner, self.won_by_luck = finalists[0], bool(luck > 0.7 * abs(again.mean() - self.typical))

    def _first_returns(self) -> np.ndarray:
        return np.array([self._objective.returns(each)[0] for each in self.ranked])

    def _lasting_decides(self) -> bool:
        """Whether the best episodes are simply the longest, as where a failure ends one at once."""
        lengths, returns = [each.steps for each in self.ranked], self._objective.fitness(self.ranked)
        return min(len(set(lengths)), len(set(returns))) > 1 and np.corrcoef(lengths, returns)[0, 1] > 0.5

    def _best_first(self, candidates: list[Candidate]) -> list[Candidate]:
        return self._objective.ranked(sorted(candidates, key=lambda each: -novelty(each, self._context)))
