"""Random policies of every strength, and what they reveal about a task."""

import numpy as np

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.climb import novelty
from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.whitening import Whitening

BATCH = 8
FINALISTS, FINALIST_EPISODES = 4, 3
STRENGTHS = (0.03, 5.0)  # in halves of an action's range


class Screening:
    def __init__(self, form: PolicyForm, judge: Judge, whitening: Whitening, random: np.random.Generator) -> None:
        self._form, self._judge, self._whitening, self._random = form, judge, whitening, random
        self.ranked: list[Candidate] = []  # those that worked, best first

    @property
    def typical(self) -> float:
        """What chance earns."""
        return float(np.median([each.returns[0] for each in self.ranked]))

    def draw(self) -> list[Candidate]:
        form, judge, whitening = self._form, self._judge, self._whitening
        steps = self._random.normal(size=(BATCH // 2, form.size))
        # Half have no bias: they do nothing in the typical state, as a stabiliser must.
        form.layers(steps).bias[::2] = 0
        weakest, strongest = np.log(STRENGTHS)
        steps *= np.exp(self._random.uniform(weakest, strongest, (len(steps), 1)))
        samples = whitening.idle(form) + whitening.fold(form, np.concatenate([steps, -steps]))
        batch = [Candidate(Policy(form, params), "random") for params in samples[: judge.remaining]]
        judge.evaluate(batch, judge.fresh_seeds(1), whitening.digest)
        whitening.update([each.digest for each in batch])
        self.ranked = self._best_first(self.ranked + batch)
        whitening.failures_run_on = not self._lasting_decides()
        return batch

    def stands_out(self) -> bool:
        """Whether the best is a needle in a haystack. Otherwise its numbers are mostly clutter."""
        gaps = np.array([each.returns[0] for each in self.ranked]) - self.typical
        return bool(gaps.max() >= 6 * np.median(np.abs(gaps)))

    def final(self) -> tuple[Candidate | None, bool]:
        """The best after more episodes, and whether its lead is within the luck of a seed."""
        seeds = self._judge.fresh_seeds(FINALIST_EPISODES)
        self._judge.evaluate(self.ranked[:FINALISTS], seeds)
        finalists = self._best_first(self.ranked[:FINALISTS])
        if not finalists:
            return None, False
        again = np.array([[each.scores[seed] for seed in seeds] for each in finalists])
        return finalists[0], bool(np.sqrt(again.var(axis=1, ddof=1).mean()) > 0.7 * abs(again.mean() - self.typical))

    def wage(self) -> float:
        """What a step pays before anything has been done, if lengths vary and some steps earn much more.

        Such pay for merely lasting makes standing still a trap, as Mania et al. (2018) found.
        """
        watched = [each for each in self.ranked if each.digest]
        if len({each.steps / len(each.scores) for each in watched}) < 2:
            return 0.0
        wage = float(np.median([each.digest["first_reward"] for each in watched]))
        return wage if 0 < 1.25 * wage < max(each.digest["top_reward"] for each in watched) else 0.0

    def _lasting_decides(self) -> bool:
        """Whether the best episodes are simply the longest, as where a failure ends one at once."""
        lengths, returns = [each.steps for each in self.ranked], [each.rank() for each in self.ranked]
        return min(len(set(lengths)), len(set(returns))) > 1 and np.corrcoef(lengths, returns)[0, 1] > 0.5

    def _best_first(self, candidates: list[Candidate]) -> list[Candidate]:
        working = (each for each in candidates if not each.failure)
        return sorted(working, key=lambda each: (each.rank(), novelty(each, self._judge)), reverse=True)
