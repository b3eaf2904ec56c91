"""The last step of a search with limits, which moves the result until it only just keeps them.

An optimiser leaves its answer near a limit, on either side. A survey of many fresh episodes shows how near, and which
seeds are hardest. A line search on those few seeds then corrects the answer cheaply. It also leaves enough margin that
an export in single precision stays within the limits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policy_search.candidate import START, Candidate
from reflectrl.policy_search.evaluator import BudgetSpent, Evaluator
from reflectrl.policy_search.margins import schedule
from reflectrl.policy_search.numeric.coordinates import ConstantSpace
from reflectrl.policy_search.objective import backoff
from reflectrl.policy_search.proposer import Batch, Context
from reflectrl.policy_search.state import Stream
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.limits import FAR, FLOAT32_MARGIN

CLEARANCE, REASON = "clearance", "Moved until it just clears the limits on the hardest seeds."
SURVEY_SHARE = 0.35  # the share of the re-test's episodes that the survey may use
MAX_SURVEY = 1000  # the most seeds in the survey
CHECK_SHARE = 0.3  # the share of what is then left that checks a correction on further seeds
HARD_SHARE = 1 / 25  # the share of the surveyed seeds that are kept as the hardest
MIN_HARD, MAX_HARD = 2, 12  # the fewest and the most seeds that are kept as the hardest
PROBE = 0.15  # the size of a trial step, as a share of a constant's typical change
MAX_LINES, MAX_MOVES = 2, 5
LONGEST_MOVE = 4.0  # the longest step of the line search, in multiples of `PROBE`
CLIP_DIGITS = 4  # a clip at 0.6 becomes one at 0.5999

Clips = Mapping[int, tuple[float, float]]  # the allowed range of each clipped command, by its index
# Returns the candidate with these clips added or, given no clips, versions of it that may keep the limits more cheaply.
Guards = Callable[[Candidate, Clips], list[Candidate]]
Line = Callable[[float], np.ndarray]  # maps a distance along a direction to parameters; 1 is a trial step


class LimitCorrection:
    """Corrects the leading candidate, so that it keeps the limits on its hardest seeds."""

    def __init__(self, context: Context, evaluator: Evaluator, ranked: Sequence[Candidate]) -> None:
        """The first of `ranked` leads, unless another is both safer and better."""
        self._context, self._evaluator, self._objective = context, evaluator, context.objective
        self._ranked = sorted(ranked, key=lambda each: not self._is_safer_and_better(each, ranked[0]))
        self._leader = self._ranked[0]
        self._hard_seeds: list[int] = []  # the seeds on which the leader came nearest to a limit
        self._survey_digest: dict[str, Any] = {}
        self._needed = np.zeros(len(context.limits))  # the margin to each limit that a result needs on the hard seeds

    def finalists(self, safest: Sequence[Candidate], guards: Guards | None) -> list[Candidate]:
        """Return the candidates that keep the needed margins on the hardest seeds or, if none does, the nearest.

        They are chosen from the leader, its corrected versions, the next two, the user's start and the `safest`.
        """
        starts = [each for each in self._ranked if each.proposer == START]
        others = [each for each in dict.fromkeys([*self._ranked[1:3], *starts, *safest]) if each is not self._leader]
        contenders = [self._leader, *others]
        with suppress(BudgetSpent):
            self._survey()
            self._evaluator.play_missing(others, self._hard_seeds)
            if guards and self._hard_seeds and (clips := self._clips_inside()):
                self._clip(guards(self._leader, clips))
                contenders = list(dict.fromkeys([self._leader, *contenders]))
            self._require_float32_margin()
            if guards and self._hard_seeds and self._slack(self._leader) < 0:
                self._guard(guards(self._leader, {}))
            if self._leader not in contenders:  # a guard changes how the margins spread, and so how much is needed
                contenders.insert(0, self._leader)
                self._survey()
                self._require_float32_margin()
                self._evaluator.play_missing(others, self._hard_seeds)
            while self._hard_seeds:
                for moved in self._moved():
                    contenders.insert(0, moved)
                self._leader = self._clearing(contenders)[0]
                if not self._finds_harder_seeds():
                    break
                self._evaluator.play_missing(safest, self._hard_seeds)
        return self._clearing(contenders)

    def _clearing(self, contenders: list[Candidate]) -> list[Candidate]:
        """Return those that keep the needed margins on the hardest seeds, or else the nearest."""
        tested = [each for each in contenders if each.has_score and each.outcomes.keys() >= set(self._hard_seeds)]
        if not (self._hard_seeds and tested):
            return contenders
        fewest = min(self._objective.failures(each, self._hard_seeds) for each in tested)
        tested = [each for each in tested if self._objective.failures(each, self._hard_seeds) == fewest]
        nearest = min(tested, key=lambda each: (self._objective.violation(each, self._hard_seeds), -self._slack(each)))
        return [each for each in tested if self._slack(each) >= 0] or [nearest]

    def _finds_harder_seeds(self) -> bool:
        """Play a corrected leader on fresh seeds, and return whether it breaks a limit on some, which become hardest.

        A correction is fitted to a few seeds, and may break the limit on others. These episodes are undisturbed, since
        that is where the limits matter most, and more seeds fit the budget.
        """
        context, trial = self._context, replace(self._leader, outcomes={})
        if trial.proposer != CLEARANCE:
            return False
        count = int(CHECK_SHARE * context.state.remaining) * (1 + len(schedule(context.margins)))
        self._evaluator.play(
            Batch([trial], context.seeds.fresh(min(count, MAX_SURVEY), Stream.CONFIRM), disturbed=False)
        )
        broken = [seed for seed, outcome in trial.outcomes.items() if outcome.violation]
        harder = sorted(broken, key=lambda seed: self._slack(trial, [seed]))[:MIN_HARD]
        self._evaluator.play(Batch([self._leader], harder))
        self._hard_seeds[:0] = harder
        return bool(harder) and self._leader.has_score

    def _is_safer_and_better(self, candidate: Candidate, rival: Candidate) -> bool:
        """Return whether only the rival has broken a limit, and it also earns less on their common seeds."""
        objective, seeds = self._objective, [seed for seed in candidate.outcomes if seed in rival.outcomes]
        if len(seeds) < 2 or objective.violation(candidate) or not objective.violation(rival):
            return False
        return bool(objective.returns(candidate, seeds).mean() > objective.returns(rival, seeds).mean())

    def _survey(self) -> None:
        """Play the leader on many fresh seeds, to find the hardest ones and the margin that each limit needs."""
        context, leader = self._context, self._leader
        count = min(int(SURVEY_SHARE * context.state.remaining), MAX_SURVEY)
        leader.digest = None
        self._evaluator.play(Batch([leader], context.seeds.fresh(count, Stream.CONFIRM), self._digest))
        if leader.has_score:
            self._survey_digest = leader.digest or {}
            margins = self._objective.margins(leader)
            self._needed = np.array([backoff(column) for column in margins.T])
            # Each limit's hardest seed first, then each one's second hardest.
            seeds = np.array(list(leader.outcomes))[margins.argsort(axis=0, kind="stable").ravel()]
            count = max(min(int(HARD_SHARE * len(margins)), MAX_HARD), MIN_HARD, len(self._needed))
            failed = [seed for seed, outcome in leader.outcomes.items() if outcome.failed][:MIN_HARD]
            hard = dict.fromkeys([*list(dict.fromkeys(seeds.tolist()))[:count], *failed])
            self._hard_seeds = [seed for seed in hard if seed not in self._objective.failing_seeds]

    def _digest(self, episodes: Episodes) -> dict[str, list[float]]:
        """Return the margin that single precision needs for each limit, and the range of each command."""
        paths = episodes.trajectories
        needed = [self._context.limits.float32_margins(path.observations, path.actions, path.info) for path in paths]
        commands = np.vstack([path.actions for path in paths])
        figures = {"room": np.max(needed, axis=0), "least": commands.min(axis=0), "most": commands.max(axis=0)}
        return {name: each.tolist() for name, each in figures.items()}

    def _clips_inside(self) -> Clips:
        """Return a slightly narrower range for each command that reaches a limit which single precision would round.

        An example is a limit of 0.1, which becomes a little more than 0.1 in single precision.
        """
        levels = defaultdict(list)
        for (role, index), level in self._context.limits.thresholds():
            if role == "action" and level and self._survey_digest:
                levels[int(index)].append(level)
        clips = {}
        for index, own in levels.items():
            least, most = self._survey_digest["least"][index], self._survey_digest["most"][index]
            rounded = [end for end in (least, most) if float(np.float32(end)) != end]
            if any(math.isclose(end, level, rel_tol=FLOAT32_MARGIN) for end in rounded for level in own):
                floors = [level + _inset(level) for level in own if level - _inset(level) < least]
                ceilings = [level - _inset(level) for level in own if level + _inset(level) > most]
                if (low := max(floors, default=-math.inf)) < (high := min(ceilings, default=math.inf)):
                    clips[index] = low, high
        return clips

    def _clip(self, options: list[Candidate]) -> None:
        """Make the first clipped version that works the leader."""
        self._evaluator.play(Batch(options, self._hard_seeds))
        self._leader = next((each for each in options if each.has_score), self._leader)

    def _require_float32_margin(self) -> None:
        """Raise the needed margins to what single precision needs.

        A limit is exempt if the plant itself stops the signal there, as an end stop does. We assume so when the leader
        reaches the limit exactly and no recent trial has gone beyond it.
        """
        if self._survey_digest and self._leader.has_score:
            trials = [self._objective.margins(each) for each, _ in self._evaluator.recent if each.has_score]
            is_on_limit = self._objective.margins(self._leader).min(axis=0) == 0
            is_stopped = is_on_limit & (np.vstack(trials).min(axis=0) == 0)
            self._needed = np.maximum(self._needed, np.where(is_stopped, 0.0, self._survey_digest["room"]))

    def _guard(self, options: list[Candidate]) -> None:
        """Make whichever has the most slack on the hardest seeds the leader: one of `options`, or itself."""
        seeds = self._hard_seeds[:MIN_HARD]
        self._evaluator.play(Batch(options, seeds))
        best = max([self._leader, *options], key=lambda each: self._slack(each, seeds))
        self._evaluator.play_missing([best], self._hard_seeds)
        self._leader = best if best.has_score else self._leader

    def _slack(self, candidate: Candidate, seeds: Sequence[int] | None = None) -> float:
        """Return the margin to spare at the tightest limit, which is negative if there is less than is needed."""
        if not candidate.has_score:
            return -np.inf
        return float((self._objective.margins(candidate, seeds).min(axis=0) - self._needed).min())

    def _moved(self) -> Iterator[Candidate]:
        """Yield versions of the leader, moved in the directions that trade return for margin best."""
        origin, seeds, slack = self._leader, self._hard_seeds[:MIN_HARD], self._slack(self._leader)
        lines = self._lines()[: self._context.state.remaining // (3 * len(seeds))]
        probes = [self._candidate(line(1.0)) for line in lines]
        self._evaluator.play(Batch(probes, seeds))
        directions = []
        for line, probe in zip(lines, probes, strict=True):
            rise = self._slack(probe, seeds) - self._slack(origin, seeds)
            if 0 < abs(rise) < FAR / 2:
                cost = (self._objective.value(origin, seeds) - self._objective.value(probe, seeds)) / rise
                reach = min(abs(rise) * LONGEST_MOVE * 2, abs(slack))
                if slack < 0:  # too little margin: prefer the direction that can gain most of it, then the cheapest
                    directions.append(((-reach, cost), line, rise))
                elif cost * reach > 0:  # margin to spare: prefer the direction that turns it into the most return
                    directions.append(((-cost * reach, 0.0), line, rise))
        for _, line, rise in sorted(directions, key=lambda direction: direction[0])[:MAX_LINES]:
            yield self._secant(line, rise)

    def _secant(self, line: Line, slope: float) -> Candidate:
        """Search a line by the secant method for the policy with the least slack of 0 or more, or else the nearest."""
        slack, distance, tried = self._slack(self._leader), 0.0, []
        aim = 0.1 * (self._needed.min() + abs(slack))
        for _ in range(MAX_MOVES):
            step = float(np.clip((aim - slack) / slope, -LONGEST_MOVE, LONGEST_MOVE))
            distance += step
            tried.append(moved := self._candidate(line(distance)))
            self._evaluator.play(Batch([moved], self._hard_seeds))
            before, slack = slack, self._slack(moved)
            went_as_expected = 0 < (slack - before) * step * slope < np.inf
            if 0 <= slack <= 3 * aim or not went_as_expected or self._context.state.remaining < len(self._hard_seeds):
                break
            slope = (slack - before) / step
        return min(tried, key=lambda each: (self._slack(each) < 0, abs(self._slack(each))))

    def _lines(self) -> list[Line]:
        """Return the directions to try: each constant of a program, or for weights the gradient of the slack."""
        form, params = self._leader.policy.form, self._leader.policy.params
        if isinstance(form, ProgramForm):
            space = ConstantSpace(form.constants, params, [form.action, form.observation])

            def along(axis: np.ndarray, distance: float) -> np.ndarray:
                return space.moved(params, distance * PROBE * axis)

            return [partial(along, axis) for axis in np.eye(form.size)]
        ascent = self._ascent() if form.choices is None else np.zeros(0)
        return [lambda distance: params + distance * ascent] if ascent.any() else []

    def _ascent(self) -> np.ndarray:
        """Estimate the slack's gradient as an evolution strategy does, from recent trials on shared seeds weighed by
        rank.
        """
        by_seeds = defaultdict(list)
        for trial, seeds in self._evaluator.recent:
            if trial.policy.form == self._leader.policy.form:
                by_seeds[tuple(seeds)].append((self._slack(trial, seeds), trial.policy.params))
        steps = []
        for trials in by_seeds.values():
            if len({slack for slack, _ in trials}) > 1:
                ordered = [params for _, params in sorted(trials, key=lambda trial: trial[0])]
                steps += list(np.linspace(-1, 1, len(trials))[:, None] * ordered)
        return np.asarray(np.mean(steps or [0.0], axis=0))

    def _candidate(self, params: np.ndarray) -> Candidate:
        return Candidate(Policy(self._leader.policy.form, params), CLEARANCE, REASON, self._leader)


def _inset(level: float) -> float:
    """Return one unit in the last of `CLIP_DIGITS` significant digits of `level`."""
    return float(10.0 ** (math.floor(math.log10(abs(level))) + 1 - CLIP_DIGITS))
