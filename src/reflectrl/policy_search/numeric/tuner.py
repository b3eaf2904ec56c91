"""Tunes one program's constants on few episodes: a coordinate sweep with long steps, then Bayesian optimisation."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policy_search.candidate import START, Candidate
from reflectrl.policy_search.numeric.coordinates import ConstantSpace
from reflectrl.policy_search.numeric.gaussian_process import GENERATION, LocalSearch
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer

STEP = 1.5  # the size of a sweep's step: a factor of 4.5 for a gain (varied)
MAX_STRIDES = 3  # the most further steps in a direction that improved the score (varied)
MAX_ZOOMS, ZOOM = 3, 4  # how often the step shrinks around a peak, and by what factor (varied)
TIE_TOLERANCE = 0.03  # scores within this share of the best are tied, so that a plateau moves nothing (varied)

Probes = Generator[np.ndarray, np.ndarray, None]  # yields rows of constants, and is sent each row's gain over the best


class Sweep:
    """A coordinate search that takes long steps along one constant at a time, all on the same seeds.

    It corrects gains that are off by a factor or a sign, and detects offsets, for which such a step is far too long.
    The caller plays `probes` and reports their scores to `tell`, until `is_over`.
    """

    def __init__(self, space: ConstantSpace, starts: np.ndarray) -> None:
        """Begin from the best row of `starts`. Steps shrink around a peak only if there is a single row."""
        self._space, self.best, self._script = space, starts[0], self._run(starts[1:])
        self._zooms = len(starts) == 1
        self.is_over = not space.size
        self.probes = next(self._script, np.empty((0, 0)))  # the rows of constants to try next

    def tell(self, best_score: float, scores: np.ndarray) -> None:
        """Take the scores of `best` and of `probes`, keep the best of them, and prepare the next probes."""
        leads = scores - best_score
        leads[abs(leads) <= TIE_TOLERANCE * abs(best_score)] = 0
        if leads.max() > 0:
            self.best = self.probes[leads.argmax()]
        try:
            self.probes = self._script.send(leads)
        except StopIteration:
            self.is_over = True

    def _run(self, others: np.ndarray) -> Probes:
        space = self._space
        if len(others):
            yield others
        # A loop with several gains too high stays unstable until all of them come down.
        loop_gain = STEP * np.sign(self.best) * space.is_gain
        if np.count_nonzero(loop_gain) > 1:
            yield space.moved(self.best, np.array([-loop_gain, loop_gain]))
        for axis in range(space.size):
            before = self.best
            if (yield from self._bracket(axis)):
                yield from self._stride(axis, before)

    def _bracket(self, axis: int) -> Generator[np.ndarray, np.ndarray, bool]:
        """Probe one constant in both directions, and return whether a long step improved the score.

        The step doubles if the score does not change, and shrinks while both directions lose.
        """
        space, before = self._space, self.best
        both_ways = np.outer([STEP, -STEP], np.arange(space.size) == axis)
        leads = yield space.moved(before, both_ways)
        if is_flat := not leads.any():
            yield space.moved(before, 2 * both_ways)
        if is_flat or self.best is not before or not self._zooms:
            return self.best is not before
        for zooms in range(1, MAX_ZOOMS + 1):
            wider_loss, probes = -leads.mean(), space.moved(before, both_ways / ZOOM**zooms)
            leads = yield probes
            if self.best is not before or -leads.mean() < wider_loss / 2:
                break
        # Repeated zooms mean a peak far narrower than a gain usually has, so this constant gets a finer unit.
        if zooms > 1 and (unit := np.ptp(probes[:, axis])):
            space.narrow(axis, self.best[axis], unit)
        return False

    def _stride(self, axis: int, before: np.ndarray) -> Probes:
        """Keep stepping in the direction that improved. A gain that shrinks is also tried with the opposite sign."""
        space, along = self._space, np.arange(self._space.size) == axis
        step = STEP * np.sign(self.best - before) * along
        is_shrinking = space.is_gain[axis] and abs(self.best[axis]) < abs(before[axis])
        flipped = [space.values(space.points(np.where(along, -before, before)))] if is_shrinking else []
        for _ in range(MAX_STRIDES):
            leads = yield np.array([space.moved(self.best, step), *flipped])
            if leads[0] <= 0 or leads.argmax():
                return
            flipped = []


TUNER = "tuner"
WINDOW = 100  # the surrogate sees this many of the latest trials, so that it narrows as the search does (varied)
SEEDS_GROW_EVERY = 20  # a trial gets one more seed each time this many episodes per constant have been spent (varied)
PROGRESS = 0.2  # the least gain that counts as progress, in standard deviations of the scores: a small effect (Cohen)
SMALL_BUDGET = 300  # with fewer seeds no restart would happen, so a user's start is scattered at once (varied)
PATIENCE = 12  # a search ends after this many generations without progress, plus two for each constant (varied)
RESTARTS = 3  # the sweeps that begin in that time: from elsewhere, from the best, and from elsewhere again
CHECK_SHARE, LEAST_BETWEEN_CHECKS = 1 / 32, 10  # the plays between two checks of the choice against the start (varied)
PLAYS_PER_CHECKED_SEED, LEAST_CHECKED, MOST_CHECKED = 100, 2, 8  # the common seeds of such a check (varied)


class Trial(NamedTuple):
    """A candidate and the seeds on which the tuner played it."""

    candidate: Candidate
    seeds: list[int]

    def as_played(self) -> Candidate:
        """Return the candidate with only those seeds' outcomes, and none that races have added since."""
        outcomes = self.candidate.outcomes
        return replace(self.candidate, outcomes={seed: outcomes[seed] for seed in self.seeds if seed in outcomes})


class Tuner(GeneratorProposer):
    """Proposes better constants for the program of `start`. `best` is its current choice.

    A few seeds can mislead it. So unless `start` is the user's, which the search's own races defend, a choice becomes
    `best` only once it has done at least as well as `start` on common seeds.
    """

    def __init__(self, context: Context, start: Candidate) -> None:
        form = start.policy.form
        assert isinstance(form, ProgramForm)
        self._context, self._form, self.start = context, form, start
        self.best = self._choice = start
        self._is_checked, self._checked_at = start.proposer != START, 0
        self._space = ConstantSpace(form.constants, start.policy.params, [form.action, form.observation])
        self._search = LocalSearch(self._space, context.random(f"{TUNER} {form.text(start.policy.params)}"))
        scatters_first = start.proposer == START and context.state.limit < SMALL_BUDGET and self._space.is_gain.any()
        openings = np.vstack([start.policy.params, *(self._search.scatter() if scatters_first else ())])
        self._sweep, self._sweep_seeds = Sweep(self._space, openings), context.seeds.fresh(1)
        self._known = {start.policy.params.tobytes(): start}
        self._trials: list[Trial] = []
        self._checked: set[Candidate] = set()
        self._best_at_last_progress, self._stalled = start, 0  # the best at the last progress, and generations since
        self._patience = PATIENCE + 2 * form.size
        self.spent = 0

    @property
    def converged(self) -> bool:
        """Whether there is nothing to tune, or many generations have passed without progress."""
        return not self._space.size or self._stalled > self._patience

    def sensitivity(self) -> dict[str, float]:
        """Return how much each constant matters near the best: 1 for the most important, 0 if nothing is known."""
        if not self._sweep.is_over:
            self._fit()
        losses = self._search.sensitivities(self.best.policy.params)
        shares = losses / (losses.max(initial=0) or 1)
        return {each.name: float(share) for each, share in zip(self._form.constants, shares, strict=True)}

    def turn(self) -> Iterator[Batch]:
        """Play one step of the sweep, or one generation once it is over. Steps that need no episode are not counted."""
        before = self.spent
        while self.spent == before and self._context.state.remaining and not self.converged:
            yield from self._generation() if self._sweep.is_over else self._sweep_step()
        if not self._is_checked:
            self.best = self._choice
        elif self.converged or self.spent - self._checked_at >= self._plays_between_checks:
            yield from self._check()

    def recommend(self) -> list[Candidate]:
        return [self.best]

    def finalists(self) -> list[Candidate]:
        return [self.best]

    @property
    def _plays_between_checks(self) -> float:
        return max(CHECK_SHARE * self._context.state.limit, LEAST_BETWEEN_CHECKS)

    def _check(self) -> Iterator[Batch]:
        """Make the choice the `best`, unless it is behind the start or clearly behind the best so far."""
        objective, state, choice = self._context.objective, self._context.state, self._choice
        count = min(max(state.limit // PLAYS_PER_CHECKED_SEED, LEAST_CHECKED), MOST_CHECKED)
        seeds, self._checked_at = self._context.seeds.common[:count], self.spent
        rivals = [*dict.fromkeys([self.start, self.best, choice])]
        missing = {each: [seed for seed in seeds if seed not in each.outcomes] for each in rivals if not each.failure}
        if choice is self.best or choice.failure or sum(map(len, missing.values())) > state.remaining:
            return
        yield from (Batch([each], lacking) for each, lacking in missing.items() if lacking)
        self._trials = [*self._trials, *(Trial(each, seeds) for each in rivals if each not in self._checked)][-WINDOW:]
        self._checked.update(rivals)
        if choice.failure or (not self.start.failure and objective.lead(choice, self.start, seeds)[0] < 0):
            self._choice = self.best
            if not self._stalled:  # the first sweep has gone astray, and goes on from the best
                self._sweep.best = self.best.policy.params
        elif self.best.failure or sum(objective.lead(choice, self.best, seeds)) >= 0:
            self.best = choice

    def _sweep_step(self) -> Iterator[Batch]:
        sweep, seeds = self._sweep, self._sweep_seeds
        candidates = yield from self._play(np.vstack([sweep.best, sweep.probes]), seeds)
        scores = self._context.objective.fitness([Trial(each, seeds).as_played() for each in candidates])
        sweep.tell(scores[0], scores[1:])
        if not self._stalled:  # a later sweep may be far from the best, so the surrogate must judge what it finds
            self._choice = self._candidate(sweep.best)
        if sweep.is_over:
            yield from self._play(self._choice.policy.params[None], seeds)
            self._learn()

    def _generation(self) -> Iterator[Batch]:
        """Play one batch of Bayesian optimisation, and start a new sweep if progress has stalled."""
        count = 1 + self.spent // (SEEDS_GROW_EVERY * (self._space.size + 2))
        seeds = self._context.seeds.fresh(min(count, max(self._context.state.remaining // GENERATION, 1)))
        yield from self._play(self._search.propose(self._choice.policy.params), seeds)
        self._learn()
        # This may be a plateau or a lesser peak: sweep from somewhere else, and next time from here.
        sweeps, rest = divmod(self._stalled, self._patience // RESTARTS)
        if sweeps and not rest:
            self._sweep = Sweep(self._space, self._search.scatter() if sweeps % 2 else self._choice.policy.params[None])
            self._sweep_seeds = self._context.seeds.fresh(min(len(seeds), 2))

    def _play(self, rows: np.ndarray, seeds: list[int]) -> Generator[Batch, None, list[Candidate]]:
        """Return a candidate for each row. Play each on the seeds that it lacks, as far as the budget allows."""
        candidates = [self._candidate(row) for row in rows]
        due = [each for each in dict.fromkeys(candidates) if not each.failure and seeds[0] not in each.outcomes]
        if due := due[: self._context.state.remaining // len(seeds)]:
            self.spent += len(due) * len(seeds)
            yield Batch(due, seeds)
            self._trials = [*self._trials, *(Trial(each, seeds) for each in due)][-WINDOW:]
        return candidates

    def _candidate(self, values: np.ndarray) -> Candidate:
        fresh = Candidate(Policy(self._form, values), TUNER, "Tuned the constants.", self.start)
        return self._known.setdefault(values.tobytes(), fresh)

    def _learn(self) -> None:
        """Refit the surrogate, choose the best candidate by it, and count generations without progress."""
        self._stalled += 1
        if working := {each: value for each, value in self._fit() if not each.failure}:
            self._choice = max(working, key=working.__getitem__)
            if working[self._choice] > self._search.predict(self._best_at_last_progress.policy.params) + PROGRESS:
                self._best_at_last_progress, self._stalled = self._choice, 0

    def _fit(self) -> list[tuple[Candidate, float]]:
        """Fit the surrogate, and return each trial's candidate with its predicted value. Empty if all scores tie."""
        candidates = [trial.candidate for trial in self._trials]
        values = np.array([each.policy.params for each in candidates])
        scores = self._context.objective.fitness([trial.as_played() for trial in self._trials])
        groups, counts = [each.seeds[0] for each in self._trials], [len(each.seeds) for each in self._trials]
        if not self._search.learn(values, scores, np.array(groups), np.array(counts)):
            return []
        return list(zip(candidates, self._search.predict(values), strict=True))
