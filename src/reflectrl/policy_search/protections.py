"""Carries the protections of the user's controller over to every policy that a search plays or returns.

A protection is a line such as a trip, a clamp or a rate limit. The user's program is split into its control law and a
frame, which is all the rest, and each candidate's law is put inside that frame. If the two cannot be told apart, or the
file is outside the checked subset of Python, only the start's numbers may change.

Two checks run the programs on unusual readings. `find_breach` compares a policy's commands with what the start allows,
and `caps_of_law` finds the bounds on a command that the text does not show, as in `CAP * tanh(x)`.
"""

import ast
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product, takewhile
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Memory, Policy, PolicyForm
from reflectrl.policies.program import ProgramForm, program_policy
from reflectrl.policy_search.designs.transcription import as_program
from reflectrl.programs.constants import Constant, untuned_names, with_fixed
from reflectrl.programs.editing import renamed, without_dead_code, without_statements, without_unused_constants
from reflectrl.programs.frames import ADAPTERS, Frame
from reflectrl.programs.protections import Findings, Protection, find_protections
from reflectrl.programs.subset import OutsideSubset
from reflectrl.tasks.spaces import Layout

EXTREME_READINGS = (1e3, 1e6)  # readings far outside any normal range, with either sign
NEAR_LEVEL = 0.02  # a number in the program is tried as a reading this far to either side
MAX_TRIALS = 300
HELD = 2  # the steps played before, at and after an unusual reading, so that a latch or a held command shows

Trial = list[tuple[np.ndarray, np.ndarray]]  # for each step, the readings and the start's command


def find_breach(policy: Policy, command_filter: Policy, trials: list[Trial]) -> str | None:
    """Return how the policy breaks the protections in one of the trials, or None if it keeps them in all."""
    return next(filter(None, (_first_breach(policy, command_filter, trial) for trial in trials)), None)


def _first_breach(policy: Policy, command_filter: Policy, trial: Trial) -> str | None:
    """Return a description of the trial's first step at which the policy breaks the protections, or None.

    A command that keeps the protections passes through `command_filter` unchanged.
    """
    memory, filter_memory = Memory(), Memory()
    for readings, of_start in trial:
        command = command_for(policy, memory, readings)
        command = policy.form.action_range.idle if command is None else command  # a failed step idles, as on a device
        allowed = None
        with suppress(Exception):
            allowed = command_filter.step(filter_memory, np.append(readings, command))
        # A bad reading that the start does not handle gets the idle action, whatever its other lines say.
        is_as_start = not np.isfinite(readings).all() and np.array_equal(command, of_start)
        if not is_as_start and (allowed is None or (abs(command - allowed) > 1e-9 * abs(allowed)).any()):
            return f"on the readings {readings.tolist()} it commands {command.tolist()}, which they do not allow"
    return None


def trials_of(start: Policy) -> list[Trial]:
    """Return short sequences of readings.

    In each, one reading is not finite, far out, or near a number in the program.
    """
    values = [each.value for each in ast.walk(ast.parse(start.describe())) if isinstance(each, ast.Constant)]
    numbers = {each for each in values if isinstance(each, int | float)}
    near = [
        each * factor
        for each in sorted(numbers)
        if each < EXTREME_READINGS[-1]
        for factor in (1 - NEAR_LEVEL, 1 + NEAR_LEVEL)
    ]
    finite, middle = [*near, *EXTREME_READINGS], middle_reading(start.form.observation)
    random = np.random.default_rng(0)
    extremes = [
        *product(
            range(middle.size), [math.nan, math.inf, -math.inf, 0.0, *EXTREME_READINGS, *np.negative(EXTREME_READINGS)]
        )
    ]
    levels = [*product(range(middle.size), [*near, *np.negative(near)])]
    trials = []
    for index, value in [each for kind in (extremes, levels) for each in random.permutation(kind)[: MAX_TRIALS // 2]]:
        # The other readings vary too, so that the law asks for commands on both sides of a clamp.
        usual = np.where(random.random(middle.size) < 0.5, middle, random.choice(finite, middle.size))
        rows, memory = np.tile(usual, (3 * HELD, 1)), Memory()
        rows[:, int(index)] = np.repeat([middle[int(index)], value, middle[int(index)]], HELD)
        steps: Iterable[Any] = (
            (row, command_for(start, memory, row)) for row in rows[: None if math.isfinite(value) else 2 * HELD]
        )
        trials.append([*takewhile(lambda step: step[1] is not None, steps)])
    return trials


def command_for(policy: Policy, memory: Memory, readings: np.ndarray) -> np.ndarray | None:
    """Return the policy's command for these readings, or None if it fails on them."""
    try:
        return policy.respond(memory, readings)
    except InputError:
        return None


def middle_reading(layout: Layout) -> np.ndarray:
    """Return a reading near the middle of each entry's range."""
    middle = (
        layout.low.clip(-EXTREME_READINGS[0], EXTREME_READINGS[0])
        + layout.high.clip(-EXTREME_READINGS[0], EXTREME_READINGS[0])
    ) / 2
    return np.where(layout.counts, np.floor(middle), middle)


DIRECTIONS = 12  # the number of random directions, and their opposites, in which readings are made to grow


class Cap(NamedTuple):
    """A value that a command never passes."""

    entry: int  # the command's place in the action
    level: float
    set_by: list[Constant]  # the one constant that sets it, if there is one


def caps_of_law(start: Policy, protect: Callable[[Policy], Policy]) -> list[Cap]:
    """Return the start's caps, without those that its protections put on any law. `protect` adds the protections."""
    known = {cap[:2] for sign in (1, -1) for cap in _caps(protect(_steep(start.form, sign)))}
    return [cap for cap in _caps(start) if cap[:2] not in known]


def _caps(policy: Policy) -> list[Cap]:
    """Return each command's highest or lowest value that no reading can pass, if that is inside the action's bounds.

    A value that takes several constants to set is a property of the tuning, as in `KP * min(error, LIMIT)`, and is left
    out.
    """
    form, caps = policy.form, []
    assert isinstance(form, ProgramForm)
    directions = np.random.default_rng(0).normal(size=(DIRECTIONS, form.observation.size))
    directions = np.vstack([directions, -directions])

    def extremes(params: np.ndarray, size: float) -> np.ndarray:
        tuned = Policy(form, params)
        found = [each for row in directions if (each := command_for(tuned, Memory(), size * row)) is not None]
        return np.array([np.min(found, axis=0), np.max(found, axis=0)]) if found else np.array(form.action_range[:2])

    near, far = (
        extremes(policy.params, size) for size in (EXTREME_READINGS[1], EXTREME_READINGS[0] * EXTREME_READINGS[1])
    )
    is_cap = (near == far) & (far != form.action_range[:2]) & (far[0] < far[1]) & (far != 0)
    if is_cap.any():
        moved = [
            extremes(policy.params * (1 + NEAR_LEVEL * axis), EXTREME_READINGS[1]) != far for axis in np.eye(form.size)
        ]
        for side, index in np.argwhere(is_cap).tolist():
            moving = [constant for constant, each in zip(form.constants, moved, strict=True) if each[side, index]]
            caps += [Cap(index, float(far[side, index]), moving)] if len(moving) <= 1 else []
    return caps


def _steep(form: PolicyForm, sign: int) -> Policy:
    """Return a law whose commands pass every bound as the readings grow."""
    entries = ", ".join([f"{sign} * sum(obs)"] * form.action.size)
    return program_policy(f"def act(obs, memory):\n    return [{entries}]", form.observation, form.action)


UNPROTECTED = "it cannot take the start's protections"


@lru_cache(maxsize=256)
def _findings(form: ProgramForm, source: str) -> Findings:
    ranges = [*zip(form.action_range.low.tolist(), form.action_range.high.tolist(), strict=True)]
    modules = [text for *_, text in form.neighbours]
    return find_protections(source, form.observation.size, ranges, any(form.action.counts), modules)


def findings_of(policy: Policy) -> Findings:
    """Return the protections that are found in a policy's source. Only a program can have any."""
    form = policy.form
    return _findings(form, policy.describe()) if isinstance(form, ProgramForm) else Findings()


class Protections:
    """The protections of a search's start. With no start, or one that has none, policies are left as they are."""

    def __init__(self, start: Policy | None = None, tune_only: bool = False, written_by_user: bool = True) -> None:
        """`written_by_user` is False for a start that an earlier search wrote, whose lines are not protections."""
        found = findings_of(start) if start and written_by_user else Findings()
        self.found, self.frozen = found.protections, found.frozen
        self.start = start
        self._frame: Frame | None = None
        self.tune_only_reason = "--tune-only" if tune_only else ""  # empty if the structure may change
        self._forms: dict[ProgramForm, ProgramForm] = {}
        if start is None or not isinstance(form := start.form, ProgramForm):
            return
        self.start = replace(form, source=with_fixed(start.describe(), found.frozen)).as_written()
        if not tune_only and (self.found or found.obstacle) and not self._split_start():
            is_outside = self.found and not form.in_subset
            unclear = "its law and its protections cannot be told apart in `act`"
            self.tune_only_reason = "it is outside the subset" if is_outside else found.obstacle or unclear
        if written_by_user and form.in_subset and not any(form.action.counts):
            self._keep_unread_caps(self.start)

    def apply(self, policy: Policy) -> Policy:
        """Return the policy inside the protections, with the same parameters.

        Raises `OutsideSubset` if it does not fit.
        """
        if self._frame is None:
            return policy
        policy = policy if isinstance(policy.form, ProgramForm) else as_program(policy)
        form = policy.form
        assert isinstance(form, ProgramForm)
        if form not in self._forms:
            self._forms[form] = form if self.are_applied_to(policy) else _inside(self._frame, policy)
        return Policy(self._forms[form], policy.params)

    def playable(self, policy: Policy) -> Policy | None:
        """Return the policy inside the protections, or None if it does not fit or changes a fixed structure."""
        if not (self.start and self.tune_only_reason) or policy.form == self.start.form:
            with suppress(OutsideSubset):
                return self.apply(policy)
        return None

    def finished(self, policy: Policy) -> Policy:
        """Return the policy as the user gets it: inside the protections, and without constants that no line reads."""
        with suppress(OutsideSubset):
            policy, form = (applied := self.apply(policy)), applied.form
            if isinstance(form, ProgramForm) and form.in_subset and not (self.start and form == self.start.form):
                return replace(form, source=without_unused_constants(policy.describe())).as_written()
        return policy

    def are_applied_to(self, policy: Policy) -> bool:
        """Return whether the policy already has the start's protections around its law."""
        if self._frame is None or (self.start and policy.form == self.start.form):
            return True
        frame = _frame_of(policy)
        return bool(frame and frame.shape == self._frame.shape) or self._frame.is_around(policy.describe())

    def without_trips(self, policy: Policy) -> Policy:
        """Return the program without its protective branches, for a proposer to extend. `apply` adds them again."""
        source, form = policy.describe(), policy.form
        if self._frame is None or not isinstance(form, ProgramForm) or not self.are_applied_to(policy):
            return policy
        lines = {each.line for each in findings_of(policy).protections if each.kind != "marked"}
        act = next(each for each in ast.parse(source).body if getattr(each, "name", "") == "act")
        branches = [each for each in getattr(act, "body", ()) if isinstance(each, ast.If) and not each.orelse]
        source = without_dead_code(without_statements(source, [each for each in branches if each.lineno in lines]))
        with suppress(OutsideSubset):
            return replace(form, source=source).as_written()
        return policy

    def breach(self, policy: Policy) -> str | None:
        """Try the protected policy on extreme readings.

        Return how it breaks the protections, or None if it keeps them.
        """
        if not (protected := self.playable(policy)):
            return UNPROTECTED
        if self._frame is None:
            return None
        # Check against the candidate's own thresholds, since one that has a range may have been tuned.
        own = _frame_of(protected) if self.are_applied_to(protected) else None
        command_filter = _command_filter(own if own and own.shape == self._frame.shape else self._frame, protected)
        return find_breach(protected, command_filter, self._trials)

    def describe(self) -> list[str]:
        """Return lines that tell the user, before any episode, what will be tuned and what will be kept."""
        if self.start is None or not isinstance(form := self.start.form, ProgramForm):
            return []
        tuned = dict.fromkeys(each.name.partition("[")[0] for each in form.constants)
        lines = [f"Tuned: {', '.join(tuned)}." if tuned else "Nothing in the start is tuned."]
        if untuned := untuned_names(form.source):
            remedy = "To tune one, write its name in upper case and its value with a decimal point."
            lines.append(f"Not tuned: {', '.join(untuned)}. {remedy}")
        lines += [f"Kept in every result: {each}" for each in self.found]
        if self.frozen:
            lines.append(f"Kept as written: {', '.join(self.frozen)}. To tune one, give it a range: `# in [0, 1]`.")
        if self.tune_only_reason:
            reason = "" if self.tune_only_reason == "--tune-only" else f", since {self.tune_only_reason}"
            lines.append(f"Only the start's numbers will change{reason}.")
        return lines

    def _keep_unread_caps(self, start: Policy) -> None:
        """Keep the bounds on a command that only show when the start is run, as in `CAP * tanh(x)`."""
        form = start.form
        assert isinstance(form, ProgramForm)
        caps = caps_of_law(start, lambda law: _inside(self._frame, law).as_written() if self._frame else law)
        names = [each.name for cap in caps for each in cap.set_by if (each.low, each.high) == (-math.inf, math.inf)]
        if names or (caps and not self.tune_only_reason):
            texts = [f"{form.action.names[cap.entry]} stops at {cap.level:g}" for cap in caps]
            self.found = [*self.found, *(Protection("clamp", 0, text) for text in texts)]
            self.frozen = [*dict.fromkeys([*self.frozen, *names])]
            self.start = replace(form, source=with_fixed(start.describe(), names)).as_written()
            self.tune_only_reason, self._frame = self.tune_only_reason or "its law itself bounds a command", None

    def _split_start(self) -> bool:
        """Split the start into law and frame, and return whether that worked.

        The frame is accepted only if it holds every protection, and if three different laws inside it pass the test of
        `breach`: the start's own, and ones that always ask for the lowest and for the highest commands.
        """
        assert self.start
        if (frame := _frame_of(self.start)) is None:
            return False
        form = self.start.form
        try:
            command_filter = _command_filter(frame, self.start)
            extremes = [_inside(frame, _constant_law(form, bound)).as_written() for bound in form.action_range[:2]]
        except OutsideSubset:
            return False
        if {each.text for each in self.found} - {each.text for each in findings_of(extremes[0]).protections}:
            return False
        trials = trials_of(self.start)
        if any(find_breach(each, command_filter, trials) for each in (self.start, *extremes)):
            return False
        self._frame, self._trials = frame, trials
        return True


def _constant_law(form: PolicyForm, commands: np.ndarray) -> Policy:
    """Return a program that reads every observation and always asks for these commands."""
    entries = ", ".join(f"{each!r} + 0.0 * sum(obs)" for each in commands.tolist())
    return program_policy(f"def act(obs, memory):\n    return [{entries}]", form.observation, form.action)


def _frame_of(policy: Policy) -> Frame | None:
    """Return a program's lines around its control law, or None if they cannot be separated."""
    form = policy.form
    if not (isinstance(form, ProgramForm) and form.in_subset):
        return None
    with suppress(SyntaxError, StopIteration):  # a layout that the edits do not fit, such as `if a: b; c`
        return Frame.of(policy.describe(), findings_of(policy), form.observation.size)
    return None


def _inside(frame: Frame, law: Policy) -> ProgramForm:
    """Return the law inside the frame.

    Of the ways to hand the law's result to the frame, the one that fails least is used.
    """
    form, middle = law.form, middle_reading(law.form.observation)
    tried = {}
    for adapter in ADAPTERS:
        framed = ProgramForm(form.observation, form.action, frame.around(law.describe(), adapter))
        if framed.size != form.size:
            raise OutsideSubset("it defines a constant that the protections use")
        policy = framed.as_written()
        tried[framed] = sum(
            command_for(policy, {}, middle + shift) is None for shift in (0, EXTREME_READINGS[0], -EXTREME_READINGS[0])
        )
        if not tried[framed]:
            break
    return min(tried, key=tried.__getitem__)


def _command_filter(frame: Frame, like: Policy) -> Policy:
    """Return a program that takes readings followed by commands, and gives the commands as the frame leaves them."""
    observation, action = like.form.observation, like.form.action
    given = "_given[0]" if action.size == 1 else "list(_given)"
    law = ProgramForm(
        observation, action, f"_given = [0.0] * {action.size}\n\ndef act(obs, memory):\n    return {given}"
    )
    protected = renamed(_inside(frame, law.as_written()).source, {"act": "_protected"})
    source = f"""{protected}
def act(obs, memory):
    _given[:] = obs[{observation.size}:].tolist()
    return _protected(obs[:{observation.size}], memory)
"""
    both = Layout.of(Box(-np.inf, np.inf, (observation.size + action.size,), np.float64), "observation")
    return ProgramForm(both, action, source).as_written()
