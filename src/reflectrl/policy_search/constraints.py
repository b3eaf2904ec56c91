"""The end of a search with limits: finding the hardest seeds, and moving the result until it just clears them.

An optimiser leaves its answer near a limit, on either side. Many fresh episodes show how near, and on which seeds.
A line search on those few seeds then corrects it, for a few episodes more. The result also keeps enough room that an
export in single precision stays within the limits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.evaluator import BudgetSpent, Evaluator
from reflectrl.policy_search.numeric.coordinates import ConstantSpace
from reflectrl.policy_search.objective import backoff
from reflectrl.policy_search.proposer import Batch, Context
from reflectrl.policy_search.state import Stream
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.limits import FAR, FLOAT_ROOM

CLEARANCE, REASON = "clearance", "Moved until it just clears the limits on the hardest seeds."
SURVEY_SHARE, MAX_SURVEY = 0.5, 1000  # of the reserve, and in seeds
HARD_SHARE, MIN_HARD, MAX_HARD = 1 / 25, 2, 12  # of the survey, and in seeds
PROBE = 0.15  # of a constant's fair change
MAX_LINES, MAX_MOVES = 2, 5
LONGEST_MOVE = 4.0  # at a time, in probes
CLIP_DIGITS = 4  # a clip at 0.6 becomes one at 0.5999

Clips = Mapping[int, tuple[float, float]]  # a range for each of some commands
# A candidate with these clips or, given none, versions of it that may keep the limits more cheaply.
Guards = Callable[[Candidate, Clips], list[Candidate]]
Line = Callable[[float], np.ndarray]  # the parameters at a distance, of which 1 is a probe


class Clearance:
    def __init__(self, context: Context, evaluator: Evaluator, favourite: Candidate) -> None:
        self._context, self._evaluator, self._objective = context, evaluator, context.objective
        self._favourite = favourite
        self._hard: list[int] = []
        self._seen: dict[str, Any] = {}  # the survey's digest
        self._needed = np.zeros(len(context.limits))  # the margins that clear the hard seeds

    def finalists(self, others: Sequence[Candidate], guards: Guards | None) -> list[Candidate]:
        """Those that clear the hardest seeds or, if none does, the one that comes nearest."""
        field = [self._favourite, *others]
        with suppress(BudgetSpent):
            self._survey()
            self._evaluator.top_up(others, self._hard)
            if guards and self._hard and (clips := self._clips_inside()):
                self._clip(guards(self._favourite, clips))
                field = list(dict.fromkeys([self._favourite, *field]))
            self._ask_for_float_room()
            if guards and self._hard and self._slack(self._favourite) < 0:
                self._guard(guards(self._favourite, {}))
                field = list(dict.fromkeys([self._favourite, *field]))
            for moved in self._moved() if self._hard else ():
                field.insert(0, moved)
        met = [each for each in field if each.has_score and each.outcomes.keys() >= set(self._hard)]
        if not (self._hard and met):
            return field
        fewest = min(self._objective.failures(each, self._hard) for each in met)
        met = [each for each in met if self._objective.failures(each, self._hard) == fewest]
        nearest = min(met, key=lambda each: (self._objective.violation(each, self._hard), -self._slack(each)))
        return [each for each in met if self._slack(each) >= 0] or [nearest]

    def _survey(self) -> None:
        context, favourite = self._context, self._favourite
        count = min(int(SURVEY_SHARE * context.standing.remaining), MAX_SURVEY)
        favourite.digest = None
        self._evaluator.play(Batch([favourite], context.seeds.fresh(count, Stream.CONFIRM), self._digest))
        if favourite.has_score:
            self._seen = favourite.digest or {}
            margins = self._objective.margins(favourite)
            self._needed = np.array([backoff(column) for column in margins.T])
            # Each limit's hardest seed first, then each one's second hardest.
            seeds = np.array(list(favourite.outcomes))[margins.argsort(axis=0, kind="stable").ravel()]
            count = max(min(int(HARD_SHARE * len(margins)), MAX_HARD), MIN_HARD, len(self._needed))
            failed = [seed for seed, outcome in favourite.outcomes.items() if outcome.failed][:MIN_HARD]
            hard = dict.fromkeys([*list(dict.fromkeys(seeds.tolist()))[:count], *failed])
            self._hard = [seed for seed in hard if seed not in self._objective.impassable]

    def _digest(self, episodes: Episodes) -> dict[str, list[float]]:
        paths = episodes.trajectories
        rooms = [self._context.limits.float_room(path.observations, path.actions, path.info) for path in paths]
        commands = np.vstack([path.actions for path in paths])
        figures = {"room": np.max(rooms, axis=0), "least": commands.min(axis=0), "most": commands.max(axis=0)}
        return {name: each.tolist() for name, each in figures.items()}

    def _clips_inside(self) -> Clips:
        """For the commands that go right up to a limit which single precision would round, such as 0.1."""
        levels = defaultdict(list)
        for (role, index), level in self._context.limits.thresholds():
            if role == "action" and level and self._seen:
                levels[int(index)].append(level)
        clips = {}
        for index, own in levels.items():
            least, most = self._seen["least"][index], self._seen["most"][index]
            rounded = [end for end in (least, most) if float(np.float32(end)) != end]
            if any(math.isclose(end, level, rel_tol=FLOAT_ROOM) for end in rounded for level in own):
                floors = [level + _inset(level) for level in own if level - _inset(level) < least]
                ceilings = [level - _inset(level) for level in own if level + _inset(level) > most]
                if (low := max(floors, default=-math.inf)) < (high := min(ceilings, default=math.inf)):
                    clips[index] = low, high
        return clips

    def _clip(self, options: list[Candidate]) -> None:
        """Go on from the clipped version, if there is one that works."""
        self._evaluator.play(Batch(options, self._hard))
        self._favourite = next((each for each in options if each.has_score), self._favourite)

    def _ask_for_float_room(self) -> None:
        """Except where the plant itself stops a signal exactly on its limit, so that no trial has passed it."""
        if self._seen and self._favourite.has_score:
            trials = [self._objective.margins(each) for each, _ in self._evaluator.recent if each.has_score]
            is_on_limit = self._objective.margins(self._favourite).min(axis=0) == 0
            is_stopped = is_on_limit & (np.vstack(trials).min(axis=0) == 0)
            self._needed = np.maximum(self._needed, np.where(is_stopped, 0.0, self._seen["room"]))

    def _guard(self, options: list[Candidate]) -> None:
        """Go on from the one that comes nearest to clearing the hardest seeds."""
        seeds = self._hard[:MIN_HARD]
        self._evaluator.play(Batch(options, seeds))
        best = max([self._favourite, *options], key=lambda each: self._slack(each, seeds))
        self._evaluator.top_up([best], self._hard)
        self._favourite = best if best.has_score else self._favourite

    def _slack(self, candidate: Candidate, seeds: Sequence[int] | None = None) -> float:
        """By how much it clears the tightest limit."""
        if not candidate.has_score:
            return -np.inf
        return float((self._objective.margins(candidate, seeds).min(axis=0) - self._needed).min())

    def _moved(self) -> Iterator[Candidate]:
        """The favourite, moved along the lines that trade return for margin best."""
        origin, seeds, slack = self._favourite, self._hard[:MIN_HARD], self._slack(self._favourite)
        lines = self._lines()[: self._context.standing.remaining // (3 * len(seeds))]
        probes = [self._candidate(line(1.0)) for line in lines]
        self._evaluator.play(Batch(probes, seeds))
        ways = []
        for line, probe in zip(lines, probes, strict=True):
            rise = self._slack(probe, seeds) - self._slack(origin, seeds)
            if 0 < abs(rise) < FAR / 2:
                cost = (self._objective.value(origin, seeds) - self._objective.value(probe, seeds)) / rise
                reach = min(abs(rise) * LONGEST_MOVE * 2, abs(slack))
                if slack < 0:  # the cheapest, of those that reach
                    ways.append(((-reach, cost), line, rise))
                elif cost * reach > 0:  # whichever pays most for the room given up
                    ways.append(((-cost * reach, 0.0), line, rise))
        for _, line, rise in sorted(ways, key=lambda way: way[0])[:MAX_LINES]:
            yield self._secant(line, rise)

    def _secant(self, line: Line, slope: float) -> Candidate:
        """The policy on the line that clears the limits by least or, failing that, comes nearest."""
        slack, distance, tried = self._slack(self._favourite), 0.0, []
        aim = 0.1 * (self._needed.min() + abs(slack))
        for _ in range(MAX_MOVES):
            step = float(np.clip((aim - slack) / slope, -LONGEST_MOVE, LONGEST_MOVE))
            distance += step
            tried.append(moved := self._candidate(line(distance)))
            self._evaluator.play(Batch([moved], self._hard))
            before, slack = slack, self._slack(moved)
            went_as_expected = 0 < (slack - before) * step * slope < np.inf
            if 0 <= slack <= 3 * aim or not went_as_expected or self._context.standing.remaining < len(self._hard):
                break
            slope = (slack - before) / step
        return min(tried, key=lambda each: (self._slack(each) < 0, abs(self._slack(each))))

    def _lines(self) -> list[Line]:
        """Each constant of a program by itself; for weights, the way in which the latest trials' margins rose."""
        form, params = self._favourite.policy.form, self._favourite.policy.params
        if isinstance(form, ProgramForm):
            space = ConstantSpace(form.constants, params, [form.action, form.observation])

            def along(axis: np.ndarray, distance: float) -> np.ndarray:
                return space.moved(params, distance * PROBE * axis)

            return [partial(along, axis) for axis in np.eye(form.size)]
        ascent = self._ascent() if form.choices is None else np.zeros(0)
        return [lambda distance: params + distance * ascent] if ascent.any() else []

    def _ascent(self) -> np.ndarray:
        """The gradient as an evolution strategy sees it: trials that shared their seeds, weighed by their ranks."""
        by_seeds = defaultdict(list)
        for trial, seeds in self._evaluator.recent:
            if trial.policy.form == self._favourite.policy.form:
                by_seeds[tuple(seeds)].append((self._slack(trial, seeds), trial.policy.params))
        steps = []
        for trials in by_seeds.values():
            if len({slack for slack, _ in trials}) > 1:
                ordered = [params for _, params in sorted(trials, key=lambda trial: trial[0])]
                steps += list(np.linspace(-1, 1, len(trials))[:, None] * ordered)
        return np.asarray(np.mean(steps or [0.0], axis=0))

    def _candidate(self, params: np.ndarray) -> Candidate:
        return Candidate(Policy(self._favourite.policy.form, params), CLEARANCE, REASON, self._favourite)


def _inset(level: float) -> float:
    return float(10.0 ** (math.floor(math.log10(abs(level))) + 1 - CLIP_DIGITS))
