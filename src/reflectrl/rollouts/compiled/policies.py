"""Policies as machine code, for the compiled and MuJoCo back ends.

Linear and MLP policies are evaluated by `respond`. Each program structure is compiled on its own and called through its
address, so the episode loops are compiled only once, and a new structure costs only a few milliseconds.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from reflectrl.compiler.ir import Assumptions, Home, If, Kind, Load, Program, Return, Type, Variable, all_hold
from reflectrl.compiler.llvm import STEP, MachineCode, machine_code
from reflectrl.compiler.lowering.program import NotCompilable, lower
from reflectrl.compiler.lowering.scalars import compare, literal
from reflectrl.compiler.lowering.top_level import Computed, computed_values
from reflectrl.policies.fail_safe import FailSafe
from reflectrl.policies.linear import LEAK
from reflectrl.policies.policy import ActionRange, Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.rollouts.episodes import Disturbances, Seeds, disturbance_rows
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import Task


class Spaces(NamedTuple):
    """A task's spaces as compile-time constants.

    Sizes are tuple lengths, which are part of the type, so loops unroll.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    discrete: bool
    float32_observation: bool
    float32_action: bool
    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, task: Task) -> "Spaces":
        observation, action, (low, high, _) = task.observation, task.action, ActionRange.of(task.action)
        return cls(
            tuple(range(observation.size)),
            tuple(range(action.combinations or action.size)),
            action.combinations > 0,
            observation.parts[0].dtype == "float32",
            action.parts[0].dtype == "float32",
            tuple(low.tolist()),
            tuple(high.tolist()),
        )


def stack(policies: Sequence[Policy]) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of parameters for each policy, padded to the longest, and each one's number of hidden units.

    A program's row goes on with the numbers that its top level computes.
    """
    rows = [
        np.append(each.params, _top_level(each).numbers) if each.form.has_memory else each.params for each in policies
    ]
    params = np.zeros((len(policies), max(map(len, rows), default=0)))
    for place, row in enumerate(rows):
        params[place, : len(row)] = row
    return params, np.array([policy.form.hidden for policy in policies], np.int64)


@inlined
def respond(
    spaces: Spaces, params: np.ndarray, hidden: int, observation: np.ndarray, units: np.ndarray, action: np.ndarray
) -> None:
    """Write a linear or MLP policy's action into `action`, as `Policy.step` would. `units` is scratch space."""
    inputs, outputs = len(spaces.inputs), len(spaces.outputs)
    for unit in range(hidden):
        drive = _affine(spaces, observation, params, (inputs + 1) * outputs + unit, hidden)
        units[unit] = max(drive, LEAK * drive)
    best, choice = -np.inf, 0
    for output in range(outputs):
        score = _affine(spaces, observation, params, output, outputs)
        if hidden:
            score += _from_units(units, hidden, params, (inputs + 1) * (outputs + hidden) + output, outputs)
        if not spaces.discrete:
            action[output] = clipped(spaces, output, score)
        elif score > best:
            best, choice = score, output
    if spaces.discrete:
        action[0] = spaces.low[0] + choice


@inlined
def clipped(spaces: Spaces, entry: int, value: float) -> Any:
    """Return a value clipped to an action entry's bounds, and rounded to float32 if the action is."""
    low, high = spaces.low[entry], spaces.high[entry]
    value = low if value < low else high if value > high else value
    return np.float32(value) if spaces.float32_action else value


@inlined
def _affine(spaces: Spaces, observation: np.ndarray, params: np.ndarray, start: int, stride: int) -> float:
    total: float = observation[0] * params[np.uint64(start)]  # an unsigned index is not tested for being negative
    for entry in range(1, len(spaces.inputs)):
        total += observation[entry] * params[np.uint64(start + entry * stride)]
    return total + params[np.uint64(start + len(spaces.inputs) * stride)]


@inlined
def _from_units(units: np.ndarray, hidden: int, params: np.ndarray, start: int, stride: int) -> float:
    total = 0.0
    for unit in range(hidden):
        total += units[unit] * params[np.uint64(start + unit * stride)]
    return total


DELAY, OFFSET_FROM, OFFSET_UNTIL, BY_ENTRY = range(4)  # the columns of `disturbance_table`


def disturbance_table(
    policies: Sequence[Policy], seeds: Seeds, disturbances: Disturbances, action: Layout
) -> tuple[np.ndarray, int]:
    """Return a row for each episode, or no rows if none is disturbed, and the words that a delay line needs.

    From `BY_ENTRY` on, a row has the gain, the usual value and the offset of each entry in turn.
    """
    listed = [] if disturbances is None else disturbance_rows(policies, seeds, disturbances).ravel().tolist()
    if not any(listed):
        return np.empty((0, BY_ENTRY)), 0
    rows = {
        each: [each.delay, each.offset_from, each.offset_until, *each.by_entry(action).T.flat]
        for each in set(listed)
        if each
    }
    table = np.array([rows[each] if each else [0, 0, 0, *(1, 0, 0) * action.size] for each in listed], float)
    return table, int(table[:, DELAY].max() + 1) * action.size


@inlined
def disturb(spaces: Spaces, row: np.ndarray, step: int, line: np.ndarray, action: np.ndarray) -> None:
    """Replace the action that was sent by the one that the plant receives, as `DisturbedLoop.applied` does."""
    size, delay = len(spaces.low), int(row[DELAY])
    newest, oldest = step % (delay + 1), max(step - delay, 0) % (delay + 1)
    for entry in range(size):
        line[newest * size + entry] = action[entry]
        value, gain, usual = line[oldest * size + entry], row[BY_ENTRY + 3 * entry], row[BY_ENTRY + 3 * entry + 1]
        if gain != 1:
            value = usual + gain * (value - usual)
        if row[OFFSET_FROM] <= step < row[OFFSET_UNTIL]:
            value += row[BY_ENTRY + 3 * entry + 2]
        action[entry] = clipped(spaces, entry, value)


MAX_WORDS = 32_768  # the most words that a step may hold, since its locals lie on a thread's stack


def is_compilable(policy: Policy) -> bool:
    """Return whether compiled code can run this policy."""
    return code_of(policy) is not None if policy.form.has_memory else not _ranges(policy)


class CompiledPrograms:
    """The machine code of those policies that are programs. Its addresses are valid while this object lives."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self._codes = [code_of(policy) if policy.form.has_memory else None for policy in policies]
        self.addresses = np.array([code.address if code else 0 for code in self._codes], np.int64)  # 0: not a program
        self.memory_words = max((code.memory_words for code in self._codes if code), default=0)


def code_of(policy: Policy) -> MachineCode | None:
    """Return a program's machine code, or None if the policy is not a program that compiles."""
    form = policy.form
    if not isinstance(form, ProgramForm) or not form.in_subset or (computed := _top_level(policy)).failure:
        return None
    constants, variants = form.values(policy.params), _variants(form, computed.text, _ranges(policy))
    for assumptions, code in variants:
        if all_hold(assumptions, [*constants, *computed.numbers]):
            return code
    variants.append(_compiled(form, constants, _ranges(policy)))
    return variants[-1][1]


def _top_level(policy: Policy) -> Computed:
    form = policy.form
    if isinstance(form, ProgramForm) and form.in_subset:
        return computed_values(form.template, form.values(policy.params))
    return Computed()


@lru_cache(maxsize=1024)
def _variants(
    form: ProgramForm, top_level: str, ranges: FailSafe | None
) -> list[tuple[Assumptions, MachineCode | None]]:
    """Return the mutable list of one structure's compiled variants: one for each size that its constants have given."""
    return []


def _compiled(
    form: ProgramForm, constants: list[float], ranges: FailSafe | None
) -> tuple[Assumptions, MachineCode | None]:
    try:
        program = lower(form.template, form.observation.size, form.action.size, constants, reusable=True)
    except NotCompilable as refusal:
        return refusal.assumptions, None
    fits = sum(each.size or 1 for each in program.variables) <= MAX_WORDS
    return program.assumptions, machine_code(_failing_outside(program, ranges) if ranges else program) if fits else None


def _ranges(policy: Policy) -> FailSafe | None:
    """Return the policy's fail-safe if a simulator's reading could set it off."""
    return chosen if (chosen := policy.chosen_fail_safe) and chosen.has_ranges else None


def _failing_outside(program: Program, ranges: FailSafe) -> Program:
    """Return the program with a step that fails if a reading may be bad, so that Python plays it with the fail-safe."""
    fresh = Variable("obs", Home.OBSERVATION, len(ranges.lowest), Kind.REAL)
    observation = next(iter(program.at(Home.OBSERVATION)), fresh)
    tests = [
        If(compare(relation, Load(observation, literal(entry), Type(Kind.REAL)), literal(bound)), [Return(1)], [])
        for entry in range(len(ranges.lowest))
        for relation, bound in zip(("lt", "gt"), ranges.surely_sound(entry), strict=True)
        if math.isfinite(bound)
    ]
    return replace(program, body=[*tests, *program.body], variables=[*dict.fromkeys([observation, *program.variables])])


@inlined
def run_program(
    spaces: Spaces, address: int, params: np.ndarray, observation: np.ndarray, memory: np.ndarray, action: np.ndarray
) -> bool:
    """Write a program's action into `action`. Return False if it failed; its memory must then not be used again."""
    if _call(address, params, observation, memory, action):
        return False
    for entry in range(len(spaces.low)):
        if math.isnan(action[entry]):
            return False
        value = clipped(spaces, entry, action[entry])
        action[entry] = np.rint(value) if spaces.discrete else value
    return True


@intrinsic
def _call(typing: Any, address: Any, params: Any, observation: Any, memory: Any, action: Any) -> Any:
    """Call the machine code at `address` with pointers to the four arrays, and return its status."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = zip(signature.args[1:], arguments[1:], strict=True)
        pointers = [context.make_array(kind)(context, builder, value).data for kind, value in arrays]
        return builder.call(builder.inttoptr(arguments[0], STEP.as_pointer()), pointers)

    return types.int64(address, params, observation, memory, action), generate
