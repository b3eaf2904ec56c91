"""Simplify the best program at the end of a search: remove what it does not need, and round its constants.

Each change is compared with the original program on common seeds, so that small losses cannot add up. Episodes say
nothing about code that they never reach, so protections and anti-windup stay whatever the scores.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from reflectrl.policies.policy import Memory, Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.designs.constants import FEW_SEEDS, MANY_SEEDS, PHASE
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer
from reflectrl.policy_search.protections import findings_of
from reflectrl.programs.constants import find_constants
from reflectrl.programs.cuts import cuts
from reflectrl.programs.subset import OutsideSubset

SIMPLIFIER = "simplifier"
LEAST_TO_CUT = 20  # with fewer episodes than this, constants are only rounded (varied)
TESTS = 16  # the simplifier's episodes are enough for this many tests of a change, if it can (varied)
FOR_CONFIRMING = 0.25  # the share of them that is kept for testing all changes together; cuts stop at twice it (varied)
OF_SPREAD, OF_RETURN = 0.05, 0.001  # a loss below this share of the returns' spread, or mean, is ignored (varied)
DIGITS = (3, 2)  # the significant digits to which constants are rounded, for the reader
# The test for windup holds the readings in random directions, at sizes that span those of usual sensors.
HELD_DIRECTIONS, HELD_SIZES, WOUND_UP = 3, (1.0, 30.0, 1000.0), 1e6
UNSLOWED = 0.99  # a value still grows if a step adds this share of what the step before added

Test = Generator[Batch, None, bool]


class Simplifier(GeneratorProposer):
    """The proposer that takes one turn, in the last `part` of the budget, to simplify the best program."""

    def __init__(self, context: Context, leaders: Callable[[], list[Candidate]], part: float = PHASE) -> None:
        """`leaders` returns the tuners' best candidates, the first of which may be newer than the incumbent."""
        self._objective, self._state, self._common = context.objective, context.state, context.seeds.common
        self._leaders, self._part, self._protections = leaders, part, context.protections
        self._versions: list[Candidate] = []  # the program as it was found, then each simpler one

    def turn(self) -> Iterator[Batch]:
        state, incumbent = self._state, self._state.incumbent
        if self._versions or not incumbent or state.remaining > self._part * state.limit:
            return
        self._began, self._allowance = state.spent, min(state.remaining, round(PHASE * state.limit))
        self._seeds = sorted(self._common, key=lambda seed: seed not in incumbent.outcomes)
        self._depth = min(max(self._allowance // TESTS, FEW_SEEDS), MANY_SEEDS)
        self._versions = [(yield from self._choose(incumbent))]
        form = self._versions[0].policy.form
        if isinstance(form, ProgramForm):
            if form.in_subset and self._allowance >= LEAST_TO_CUT and not self._protections.tune_only_reason:
                yield from self._cut()
            yield from self._round()
            yield from self._confirm()

    def finalists(self) -> list[Candidate]:
        return [each for each in self._versions if each.trusted]

    def _choose(self, incumbent: Candidate) -> Generator[Batch, None, Candidate]:
        """Return the program to simplify: the incumbent, or the tuners' leader."""
        leader, seeds = next(iter(self._leaders()), incumbent), self._seeds[: self._depth]
        if leader is incumbent or not (yield from self._play([leader, incumbent], seeds)):
            return leader if incumbent.failure else incumbent
        margin, error = self._objective.lead(leader, incumbent, seeds)
        # Newer constants for the same structure may be slightly behind, since the tuner has more evidence than these
        # few episodes. A different structure must be ahead.
        return leader if margin > (-error if leader.policy.form == incumbent.policy.form else error) else incumbent

    def _cut(self) -> Iterator[Batch]:
        """Try each cut once, except those that remove a constant which has already proved necessary."""
        found, tried, needed = self._versions[0].policy, set[str](), set[str]()
        options, are_applied_to = cuts(found.describe()), self._protections.are_applied_to
        while self._has_left(2 * FOR_CONFIRMING) and (cut := next(options, None)):
            source, reason, constant = cut
            if reason in tried or needed - {each.name for each in find_constants(source)}:
                continue
            tried.add(reason)
            with suppress(OutsideSubset):
                policy = ProgramForm(found.form.observation, found.form.action, source).as_written()
                # Skip a version that lost the start's protections: they would be added back, and make it longer.
                if not keeps_guards(found, policy) or are_applied_to(found) > are_applied_to(policy):
                    continue
                if (yield from self._try(policy, reason)):
                    options = cuts(source, tried)
                elif constant:
                    needed.add(constant)

    def _round(self) -> Iterator[Batch]:
        """Round the constants to three digits and then two. A group whose rounding loses is split and tried again."""
        form = self._versions[-1].policy.form
        assert isinstance(form, ProgramForm)
        for digits in DIGITS:
            groups = [np.arange(form.size)]
            while groups and self._has_left(FOR_CONFIRMING):
                before, places = self._versions[-1].policy.params, groups.pop(0)
                values = before.copy()
                for place in places:
                    constant, rounded = form.constants[place], float(f"{before[place]:.{digits}g}")
                    values[place] = rounded if constant.low <= rounded <= constant.high else before[place]
                changed = np.flatnonzero(values != before)
                if len(changed) and not (yield from self._try(Policy(form, values), "Rounded the constants.")):
                    groups += np.array_split(changed, 2) if len(changed) > 1 else []

    def _confirm(self) -> Iterator[Batch]:
        """Test the simplest version on more seeds, to find rare losses. Undo one change at a time until one passes."""
        while len(self._versions) > 1:
            left = self._began + self._allowance - self._state.spent
            if (
                yield from self._is_as_good(self._versions[-1], min(self._depth + max(left, 0) // 2, len(self._seeds)))
            ):
                self._versions[-1].trusted = True
                return
            self._put_losses_first(self._versions.pop())

    def _put_losses_first(self, loser: Candidate) -> None:
        """Reorder the seeds by what this version lost on each, since few episodes are left to test the next one."""
        found = self._versions[0]
        common = [] if loser.failure or found.failure else loser.outcomes.keys() & found.outcomes.keys()
        leads = {seed: self._objective.lead(loser, found, [seed])[0] for seed in common}
        self._seeds.sort(key=lambda seed: leads.get(seed, np.inf))

    def _try(self, policy: Policy, reason: str) -> Test:
        """Return whether this policy is as good as the original, and if so make it the latest version."""
        last = self._versions[-1]
        candidate = Candidate(policy, SIMPLIFIER, reason, last.parent if last.reason == reason else last)
        if is_as_good := (yield from self._is_as_good(candidate, self._depth)):
            self._versions.append(candidate)
        return is_as_good

    def _is_as_good(self, candidate: Candidate, depth: int) -> Test:
        """Return whether the candidate is as good as the original on `depth` seeds. A clear loser stops early."""
        objective, found = self._objective, self._versions[0]
        for count in sorted({1, FEW_SEEDS, depth}):
            seeds = self._seeds[:count]
            if not (yield from self._play([candidate, found], seeds)):
                return False
            margin, error = objective.lead(candidate, found, seeds)
            spread = objective.returns(found).std()
            slack = max(OF_SPREAD * spread, OF_RETURN * abs(objective.value(found)))
            if margin < -slack - (min(error, spread) if count < depth else 0):
                return False
        return True

    def _play(self, candidates: list[Candidate], seeds: list[int]) -> Test:
        """Play the seeds that each candidate lacks. Return false if one fails or the budget is too small."""
        for candidate in candidates:
            due = [seed for seed in seeds if seed not in candidate.outcomes]
            if len(due) > self._state.remaining:
                return False
            if due:
                yield Batch([candidate], due)
            if candidate.failure:
                return False
        return True

    def _has_left(self, share: float) -> bool:
        return self._state.spent - self._began < (1 - share) * self._allowance


def keeps_guards(program: Policy, shorter: Policy) -> bool:
    """Return whether the shorter program has the same trips, clamps and checks, and is as safe from windup."""
    before, after = ({each.text for each in findings_of(policy).protections} for policy in (program, shorter))
    return before <= after and (not (faults := _windup_faults(shorter)) or faults <= _windup_faults(program))


def _windup_faults(policy: Policy) -> set[tuple[int, str]]:
    """Return the trials in which the policy raises, or in which a huge value in its memory keeps growing.

    Each trial holds the readings constant, as when an actuator has failed.
    """
    directions = np.random.default_rng(0).normal(size=(HELD_DIRECTIONS, policy.form.observation.size))
    held = [0 * directions[0], *(sign * size * each for sign in (1, -1) for size in HELD_SIZES for each in directions)]
    found = set()
    for trial, (readings, wound_up) in enumerate(product(held, (WOUND_UP, -WOUND_UP))):
        try:
            policy.step(episode := Memory(), readings)
        except Exception:
            found.add((trial, "fails"))
            continue
        with suppress(Exception):  # a program may fail when a number in its memory is made very large
            places = [*_numbers_in(episode["memory"])]
            for holder, key in places:
                holder[key] = holder[key] * 0 + wound_up
            sizes = []
            for _ in range(3):
                policy.step(episode, readings)
                sizes.append([np.max(np.abs(holder[key])) for holder, key in places])
            early, late = np.diff(sizes, axis=0)
            found |= {(trial, str(places[at][1])) for at in np.flatnonzero((early > 0) & (late >= UNSLOWED * early))}
    return found


def _numbers_in(memory: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each float or array in the memory."""
    for key in memory if isinstance(memory, dict) else range(len(memory)):
        if isinstance(memory[key], float | np.ndarray):
            yield memory, key
        elif isinstance(memory[key], dict | list):
            yield from _numbers_in(memory[key])
