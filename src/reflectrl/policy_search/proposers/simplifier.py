"""At the end of a search: drop what the best program does not need, and round its constants.

Each change is compared with the program as it was found, on common seeds, so small losses cannot add up.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.proposers.simplifying.cuts import cuts
from reflectrl.programs.subset import OutsideSubset

SIMPLIFIER = "simplifier"
LAST_PART = 0.08  # of the budget
MOST_SEEDS = 48  # of the last check; a single change gets a sixth of that, once it has survived the first two
LEAST_SEEDS_TO_CUT = 4
FOR_CUTS, FOR_ROUNDING = 0.55, 0.75  # how much of its episodes may be gone when each ends
OF_SPREAD, OF_RETURN = 0.05, 0.001  # a loss is none if it is within either share

Test = Generator[Batch, None, bool]


class Simplifier(Script):
    def __init__(self, context: Context, leaders: Callable[[], list[Candidate]], part: float = LAST_PART) -> None:
        """One turn, in the last `part` of the budget. The first of `leaders` may be newer than the incumbent."""
        self._objective, self._standing, self._panel = context.objective, context.standing, context.seeds.panel
        self._leaders, self._part = leaders, part
        self._versions: list[Candidate] = []  # the program as it was found, then each simpler one

    def turn(self) -> Iterator[Batch]:
        standing, incumbent = self._standing, self._standing.incumbent
        if self._versions or not incumbent or standing.remaining > self._part * standing.limit:
            return
        self._began, self._allowance = standing.spent, min(standing.remaining, round(LAST_PART * standing.limit))
        self._seeds = sorted(self._panel, key=lambda seed: seed not in incumbent.outcomes)
        self._depth = min(max(self._allowance // 16, 2), MOST_SEEDS // 6)
        self._versions = [(yield from self._choose(incumbent))]
        form = self._versions[0].policy.form
        if isinstance(form, ProgramForm):
            if form.in_subset and self._depth >= LEAST_SEEDS_TO_CUT:
                yield from self._cut()
            yield from self._round()
            yield from self._confirm()

    def finalists(self) -> list[Candidate]:
        return [each for each in self._versions if each.trusted]

    def _choose(self, incumbent: Candidate) -> Generator[Batch, None, Candidate]:
        leader, seeds = next(iter(self._leaders()), incumbent), self._seeds[: self._depth]
        if leader is incumbent or not (yield from self._play([leader, incumbent], seeds)):
            return leader if incumbent.failure else incumbent
        margin, error = self._objective.lead(leader, incumbent, seeds)
        # A tuner's newer constants rest on more episodes than these few. Another structure must prove itself.
        return leader if margin > (-error if leader.policy.form == incumbent.policy.form else error) else incumbent

    def _cut(self) -> Iterator[Batch]:
        tried, options = set[str](), cuts(self._versions[-1].policy.describe())
        while options and self._has_left(FOR_CUTS):
            (source, reason), form = options.pop(0), self._versions[-1].policy.form
            if reason not in tried:
                tried.add(reason)
                with suppress(OutsideSubset):
                    if (yield from self._try(ProgramForm(form.observation, form.action, source).as_written(), reason)):
                        options = cuts(source)

    def _round(self) -> Iterator[Batch]:
        """All constants at once, and by halves where that loses."""
        form = self._versions[-1].policy.form
        assert isinstance(form, ProgramForm)
        for digits in (3, 2):
            groups = [np.arange(form.size)]
            while groups and self._has_left(FOR_ROUNDING):
                before, places = self._versions[-1].policy.params, groups.pop(0)
                values = before.copy()
                for place in places:
                    constant, rounded = form.constants[place], float(f"{before[place]:.{digits}g}")
                    values[place] = rounded if constant.low <= rounded <= constant.high else before[place]
                changed = np.flatnonzero(values != before)
                if len(changed) and not (yield from self._try(Policy(form, values), "Rounded the constants.")):
                    groups += np.array_split(changed, 2) if len(changed) > 1 else []

    def _confirm(self) -> Iterator[Batch]:
        """A rare loss takes more seeds to show. Go back by one change for as long as one does."""
        while len(self._versions) > 1:
            left = self._began + self._allowance - self._standing.spent
            if (yield from self._holds(self._versions[-1], min(self._depth + left // 2, MOST_SEEDS))):
                self._versions[-1].trusted = True
                return
            self._versions.pop()

    def _try(self, policy: Policy, reason: str) -> Test:
        last = self._versions[-1]
        candidate = Candidate(policy, SIMPLIFIER, reason, last.parent if last.reason == reason else last)
        if holds := (yield from self._holds(candidate, self._depth)):
            self._versions.append(candidate)
        return holds

    def _holds(self, candidate: Candidate, depth: int) -> Test:
        """Whether it is as good as the program that was found. One that is clearly not gets few episodes."""
        objective, found = self._objective, self._versions[0]
        for count in sorted({2, min(4, depth), depth}):
            seeds = self._seeds[:count]
            if not (yield from self._play([candidate, found], seeds)):
                return False
            margin, error = objective.lead(candidate, found, seeds)
            slack = max(OF_SPREAD * objective.returns(found).std(), OF_RETURN * abs(objective.value(found)))
            if margin < -slack - (error if count < depth else 0):
                return False
        return True

    def _play(self, candidates: list[Candidate], seeds: list[int]) -> Test:
        """Whether all of them came through these seeds, within the budget."""
        for candidate in candidates:
            due = [seed for seed in seeds if seed not in candidate.outcomes]
            if len(due) > self._standing.remaining:
                return False
            if due:
                yield Batch([candidate], due)
            if candidate.failure:
                return False
        return True

    def _has_left(self, share: float) -> bool:
        return self._standing.spent - self._began < share * self._allowance
