"""Test vectors for exported C: observations, and the actions that the Python policy takes on them.

The observations come from ordinary episodes, from bad readings, and from a search for short sequences that take each
condition in a program both ways. Some are played again after a bumpless start, and with other gains.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Memory, Policy, whole_entries
from reflectrl.programs.runtime.guards import METER, OverLimit
from reflectrl.programs.runtime.instrument import compile_guarded, guarded_namespace

MAX_SEARCH_STEPS = 6000  # the most steps of the program that one search for test vectors runs
HOLDS = 1, 12  # the numbers of steps for which a new reading is held
MAX_WAIT = 500  # the most steps for which readings stay unchanged, to trigger a test that counts or filters
PAST = 0.02  # how far a reading is put beyond a level, as a share of the way there, so that rounding cannot matter

Side = tuple[int, bool]  # a test's number, and how it came out


class Trace(NamedTuple):
    """What one sequence of observations did to a program's conditions."""

    sides: set[Side]
    gaps: dict[int, float]  # for each comparison, its left minus its right when it was last made


class BranchSearch:
    """Searches for sequences of observations that make each condition in a program both true and false."""

    def __init__(self, source: str) -> None:
        marker = _TestInstrumenter()
        self._code = compile_guarded(ast.unparse(ast.fix_missing_locations(marker.visit(ast.parse(source)))))
        self._lines, self._steps, self._reached = marker.lines, 0, set[Side]()

    @property
    def missed_lines(self) -> list[int]:
        """The lines of the conditions that have not yet come out both ways."""
        return sorted({self._lines[test] for test, _ in self._missing(range(len(self._lines)))})

    def runs(self, usual: Sequence[np.ndarray], rounded: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """Return sequences that reach a branch which the `usual` ones do not.

        Each extends a sequence found earlier. `rounded` rounds observations to the precision of the C.
        """
        found: list[np.ndarray] = []
        for run in usual:
            self._reached |= self._trace(run).sides
        starts = [each[:length] for each in usual for length in (2, 1)]
        for hold in HOLDS:
            waiting = starts + found
            while waiting and self.missed_lines and self._steps < MAX_SEARCH_STEPS:
                for run in map(rounded, self._variations(waiting.pop(0), hold)):
                    if new := self._trace(run).sides - self._reached:
                        self._reached |= new
                        found.append(run)
                        waiting.insert(0, run)
                    if not self.missed_lines or self._steps >= MAX_SEARCH_STEPS:
                        break
        return found

    def _missing(self, tests: Any) -> list[Side]:
        return [(test, side) for test in tests for side in (False, True) if (test, side) not in self._reached]

    def _variations(self, run: np.ndarray, hold: int) -> Iterator[np.ndarray]:
        """Yield extensions of a sequence, with a new reading held for `hold` steps, that may flip a condition.

        They wait for a counter to reach its level, move one reading past a level by linear extrapolation, or try
        extreme values.
        """

        def with_reading(entry: int, value: float, before: np.ndarray = run) -> np.ndarray:
            row = run[-1].copy()
            row[entry] = value
            return np.vstack([before, *[row] * hold])

        yield with_reading(0, run[-1, 0])
        gaps = self._trace(with_reading(0, run[-1, 0])).gaps
        later = self._trace(np.vstack([with_reading(0, run[-1, 0]), run[-1]])).gaps
        for test in {test for test, _ in self._missing(gaps.keys() & later.keys())}:
            if (change := later[test] - gaps[test]) and (wait := -gaps[test] / change + hold + 2) > hold + 1:
                yield from (np.vstack([run, *[run[-1]] * int(n)]) for n in (wait, 4 * wait) if n <= MAX_WAIT)
        for entry, value in enumerate(run[-1].tolist()):
            nudge = 0.01 * (abs(value) or 1)
            moved = self._trace(with_reading(entry, value + nudge)).gaps if math.isfinite(value) else {}
            for test in {test for test, _ in self._missing(gaps.keys() & moved.keys())}:
                if (slope := (moved[test] - gaps[test]) / nudge) and math.isfinite(way := -gaps[test] / slope):
                    for share in (1 + PAST, 1 + PAST / 100, 2):
                        yield with_reading(entry, value + (way or nudge) * share)
                    yield with_reading(entry, round(value + way, 4))  # the level itself, for a test with ==
        for far in (0, 10, -10, 1000, -1000, 1e6, -1e6, math.nan, math.inf, -math.inf):
            for entry in range(run.shape[1]):
                yield with_reading(entry, far)
                if hold == 1 and len(run) == 1:
                    yield with_reading(entry, far, run[:0])

    def _trace(self, run: np.ndarray) -> Trace:
        """Run the program on a sequence from an empty memory, and record how its conditions came out."""
        trace, memory = Trace(set(), {}), dict[Any, Any]()

        def test(number: int, outcome: Any) -> Any:
            trace.sides.update(
                (number, bool(each))
                for each in (outcome if isinstance(outcome, np.ndarray) else np.array(bool(outcome))).flat
            )
            return outcome

        def compare(number: int, name: str, left: Any, right: Any) -> Any:
            with suppress(TypeError, ValueError, OverflowError):
                trace.gaps[number] = float(np.max(left - right) if isinstance(left, np.ndarray) else left - right)
            return test(number, getattr(operator, name)(left, right))

        names = {**guarded_namespace(), "__test": test, "__compare": compare}
        self._steps += len(run)
        try:
            with np.errstate(all="ignore"):
                METER.run(exec, self._code, names)
                for row in run:
                    METER.run(names["act"], row.copy(), memory)
                    self._steps += METER.ticks // 20
        except OverLimit:
            self._steps += MAX_SEARCH_STEPS // 20
            return Trace(set(), {})
        except Exception:  # the C must fail there too
            pass
        return trace


class _TestInstrumenter(ast.NodeTransformer):
    """Rewrites a program so that each condition passes through `__test` or `__compare`, which record it."""

    RELATIONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}  # noqa: RUF012

    def __init__(self) -> None:
        self.lines: list[int] = []

    def _marked(self, name: str, node: ast.expr, *arguments: ast.expr) -> ast.expr:
        self.lines.append(node.lineno)
        call = ast.Call(ast.Name(name, ast.Load()), [ast.Constant(len(self.lines) - 1), *arguments], [])
        return ast.copy_location(call, node)

    def _test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            node.values = [*map(self._test, node.values)]
            return node
        is_marked = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "__compare"
        return node if is_marked or isinstance(node, ast.Constant) else self._marked("__test", node, node)

    def _visit_branch(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        node.test = self._test(node.test)
        return node

    visit_If = visit_IfExp = visit_While = _visit_branch

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        sides = [node.left, *node.comparators]
        has_call = any(isinstance(each, ast.Call | ast.NamedExpr) for side in sides[1:-1] for each in ast.walk(side))
        # A middle operand would be evaluated twice.
        if has_call or not all(type(op) in self.RELATIONS for op in node.ops):
            return node
        links = [
            self._marked("__compare", node, ast.Constant(self.RELATIONS[type(op)]), *sides[place : place + 2])
            for place, op in enumerate(node.ops)
        ]
        return links[0] if len(links) == 1 else ast.copy_location(ast.BoolOp(ast.And(), links), node)


EPISODES = 3
MAX_STEPS = 100  # the most steps that are taken from each episode
# The most numbers from the episodes, and again from the branches, since they go into the target's flash.
MAX_NUMBERS = 4000
BAD_VALUES = np.nan, np.inf, -np.inf
MAX_BAD_ENTRIES = 8  # the most entries that are given each bad value in turn
FADE_STEPS = 8  # the length of the bumpless start
GAIN_STEPS = 20  # the steps that are played with other gains
RESET, BUMPLESS, OTHER_GAINS = 1, 2, 3  # how an episode starts
STATUSES = "ok", "handled", "holding", "fail-safe", "failed"  # in the order of the C's enumeration

Row = tuple[int, np.ndarray, np.ndarray, int]  # how the episode starts or 0, the observation, the action, the status


@dataclass(frozen=True)
class Vectors:
    """The steps of the C's self-check, with one row of `observations` and `actions` for each."""

    firsts: list[int]  # how an episode starts, at its first step, and otherwise 0
    observations: np.ndarray
    actions: np.ndarray
    statuses: list[int]
    present: np.ndarray  # the actuators' values at the bumpless start
    other_params: np.ndarray
    origin: str  # where the observations came from, in words
    usual_sizes: np.ndarray  # each action entry's largest magnitude in the episodes
    missed_lines: list[int]  # the lines whose tests no vector takes both ways


def record_vectors(policy: Policy, episodes: Sequence[np.ndarray], real: str, gains: Collection[int] = ()) -> Vectors:
    """Return the test vectors of a policy, from these episodes or, if there are none, from random ones.

    For a program, sequences that reach its other branches are added. `gains` are the places of the parameters that the
    C can change at run time.
    """
    form, origin = policy.form, "held-out episodes of the simulator" if episodes else "random observations"
    most = MAX_NUMBERS // (form.observation.size + form.action.size)
    steps = int(np.clip(most // EPISODES, 1, MAX_STEPS))

    def rounded(run: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return run.astype(np.float32 if real == "float" else float).astype(float)

    usual = [rounded(each[:steps]) for each in episodes[:EPISODES] or _random_episodes(policy, steps)]
    # One bad reading in the middle checks that the memory survives it.
    rows = [row for run in usual for row in _python_actions(policy, np.insert(run, len(run) // 2, np.nan, axis=0))]
    usual_rows, missed = len(rows), []
    if form.kind == "program":
        branches = BranchSearch(policy.describe())
        runs, missed = branches.runs(usual, rounded), branches.missed_lines
        # The step after a branch shows what the branch left in the memory.
        for run in (np.vstack([run, usual[0][:1]]) for run in sorted(runs, key=len)):
            if len(rows) - usual_rows + len(run) <= most or len(run) <= MAX_STEPS:
                rows += _python_actions(policy, run)
    entries = MAX_BAD_ENTRIES if form.kind == "program" else 1
    rows += _python_actions(policy, rounded(_bad_readings(policy, usual[0][0], entries)))
    sizes = np.abs([row[2] for row in rows[:usual_rows]]).max(axis=0)
    present = rounded(np.where(rows[0][2] > np.mean([row[2] for row in rows], axis=0), -0.3, 0.3) * sizes + rows[0][2])
    rows += _python_actions(policy, usual[0][: FADE_STEPS + 1], BUMPLESS, present)
    other = policy.params.copy()
    for place in gains:  # each by its own factor, so that two which are mixed up show
        other[place] = other[place] * (1 - (1 + place % 7) / 64) or 1e-3
    if gains:
        rows += _python_actions(Policy(form, other, policy.fail_safe), usual[0][:GAIN_STEPS], OTHER_GAINS)
    firsts, observations, actions, statuses = zip(*rows, strict=True)
    taken = form.action.nearest_allowed(np.array(actions, float))
    taken[:, whole_entries(form.action)] = np.rint(taken[:, whole_entries(form.action)])
    return Vectors([*firsts], np.array(observations), taken, [*statuses], present, other, origin, sizes, missed)


def _python_actions(policy: Policy, run: np.ndarray, start: int = RESET, present: Any = None) -> Iterator[Row]:
    """Play the Python policy on a sequence of observations, and yield its steps."""
    memory: Memory = {}
    if start == BUMPLESS:
        policy.supervisor.start_from(memory, present, FADE_STEPS)
    for step, values in enumerate(run):
        try:
            yield start * (step == 0), values, policy.respond(memory, values), STATUSES.index(memory["status"])
        except InputError:  # the program failed, as the C will
            yield start * (step == 0), values, np.array(policy.fail_safe.values), STATUSES.index("failed")
            break


def _bad_readings(policy: Policy, usual: np.ndarray, entries: int) -> np.ndarray:
    """Return a sequence in which the first entries are in turn NaN, infinite and wild, and one outlasts the hold."""
    fail_safe, places, rows = policy.fail_safe, np.arange(len(usual)), [usual]
    for entry in places[:entries]:
        ends = (fail_safe.lowest[entry], -10), (fail_safe.highest[entry], 10)
        wild = [end + way * (abs(end) + 1) for end, way in ends if math.isfinite(end)]
        wild += fail_safe.codes_of(entry)[:3:2]  # as a rule, one of each sign
        rows += [*(np.where(places == entry, value, usual) for value in (*BAD_VALUES, *wild)), usual]
    return np.array([*rows, *[rows[1]] * (fail_safe.hold + 1), usual])


def _random_episodes(policy: Policy, steps: int) -> list[np.ndarray]:
    """Draw observations uniformly within the observation's bounds, or from a small range where it has none."""
    layout, random = policy.form.observation, np.random.default_rng(0)
    low = np.where(np.isfinite(layout.low), layout.low, np.minimum(layout.high, 1) - 2)
    high = np.where(np.isfinite(layout.high), layout.high, np.maximum(low, -1) + 2)
    drawn = random.uniform(low, high, (EPISODES, steps, layout.size))
    return list(np.where(layout.counts, np.rint(drawn), drawn))
