"""Represent a controller as a sum of terms for each actuator, and write it as a short program."""

import ast
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policy_search.designs.blocks import Block, Integral, Proportional, Resonance
from reflectrl.policy_search.designs.signals import Actuator, Bound, Error
from reflectrl.policy_search.designs.writer import Writer, number, rounded
from reflectrl.programs.constants import find_constants, with_values
from reflectrl.programs.subset import OutsideSubset
from reflectrl.tasks.spaces import Layout

MAX_LINES, LINE_LENGTH = 25, 110
LINES_EACH = 6  # the lines allowed for each actuator, if that comes to more than MAX_LINES
# The share of a command's excess over its bounds that is taken off its integral. Episodes that never saturate would
# not keep the tuner from turning it off, so the least is a time constant of 50 steps.
UNWIND_RANGE = (0.02, 1.0)


class Term(NamedTuple):
    """One block that drives one actuator."""

    actuator: Actuator
    block: Block


@dataclass(frozen=True, eq=False)
class Structure:
    """A controller made of blocks: for each actuator, a bias plus a gain times each block.

    `values` holds the constants other than gains: each bias under its actuator, and the rest under the blocks' keys. If
    `base` holds the source of another program, the terms are added to what that program returns.
    """

    observation: Layout
    action: Layout
    actuators: tuple[Actuator, ...]
    gains: Mapping[Term, float] = field(default_factory=dict)
    values: Mapping[Any, float] = field(default_factory=dict)
    bounds: tuple[Bound, ...] = ()
    base: str = ""
    base_gives_number: bool = False  # whether the base program returns a number, and not a sequence

    def bias(self, actuator: Actuator) -> float:
        return self.values.get(actuator, 0.0 if self.base else actuator.centre)

    def plus(self, gains: Mapping[Term, float], shifts: Mapping[Actuator, float] | None = None) -> "Structure":
        """Return a copy with these gains set and the biases moved by `shifts`. A gain of zero removes its term."""
        kept = {term: float(f"{gain:.3g}") for term, gain in gains.items()}
        biases = {each: rounded(self.bias(each) + shift, each.reach / 10) for each, shift in (shifts or {}).items()}
        merged = {term: gain for term, gain in {**self.gains, **kept}.items() if gain}
        return replace(self, gains=merged, values={**self.values, **biases})

    def around(self, policy: Policy, observation: np.ndarray) -> "Structure | None":
        """Return a copy whose base is this program. None if actions are discrete or the program cannot be extended."""
        if any(self.action.counts):
            return None
        for gives_number in (False, True):
            structure = replace(self, base=policy.form.text(policy.params), base_gives_number=gives_number)
            with suppress(OutsideSubset, InputError):
                structure.policy().act(self.observation.element(observation))
                return structure
        return None

    def tuned(self, policy: Policy) -> "Structure":
        """Return a copy with the constants of `policy`, which must be this structure's program after tuning."""
        by_name = dict(zip((each.name for each in find_constants(self.source)), policy.params.tolist(), strict=True))
        by_key = {key: by_name.pop(name) for name, key in self._program[1].items() if name in by_name}
        gains = {term: by_key.pop(term) for term in self.gains}
        base = self.base and with_values(self.base, list(by_name.values()))
        return replace(self, gains=gains, values={**self.values, **by_key}, base=base)

    @property
    def source(self) -> str:
        return self._program[0]

    @property
    def is_short(self) -> bool:
        return self._fits(self.source)

    def policy(self) -> Policy:
        return program_policy(self.source, self.observation, self.action)

    def describe(self) -> str:
        blocks = dict.fromkeys(term.block.describe(self.observation) for term in self.gains)
        return "; ".join([*(["the program it was given"] if self.base else []), *blocks]) or "a constant command"

    def describe_term(self, term: Term) -> str:
        owner = f", for {self.action.names[term.actuator.index]}" if len(self.actuators) > 1 else ""
        return term.block.describe(self.observation) + owner

    @cached_property
    def _program(self) -> tuple[str, dict[str, Hashable]]:
        """The source, and the key of each constant. The compact layout is used if the usual one is too long."""
        source, keys = self._write(is_compact=False)
        return (source, keys) if self._fits(source) else self._write(is_compact=True)

    def _fits(self, source: str) -> bool:
        return source.count("\n") - self.base.count("\n") <= max(MAX_LINES, LINES_EACH * len(self.actuators))

    def _write(self, is_compact: bool) -> tuple[str, dict[str, Hashable]]:
        writer = Writer(self.observation, self.action, self.values, _shared_names(self.base), is_compact)
        base = writer.variable("base", "base") if self.base else ""
        start = base and writer.variable("start", "start", f"@ = {base}(obs, memory)")
        commands = [line for each in self.actuators for line in self._command(each, start, writer)]
        returned = [_choice(each, writer.commands[each.index]) for each in self.actuators]
        prelude = re.sub(r"(?m)^def\s+act\b", f"def {base}", self.base).strip("\n")
        opening = [each.write(writer) for each in self.bounds]
        return writer.program(returned, commands, prelude, opening), writer.keys

    def _command(self, actuator: Actuator, start: str, writer: Writer) -> list[str]:
        """Return the lines that compute one actuator's command and update its integral."""
        command = writer.commands[actuator.index]
        owner = f"{command}_" if len(self.actuators) > 1 else ""
        gains = {term: gain for term, gain in self.gains.items() if term.actuator == actuator}
        parts = [start if self.base_gives_number else f"{start}[{actuator.index}]"] if start else []
        if self._tunes_bias(actuator, gains, writer.is_compact):
            parts.append(writer.position(actuator, f"{owner}bias", self.bias(actuator), actuator.reach))
        elif self.bias(actuator):
            parts.append(number(self.bias(actuator)))
        if writer.is_compact and gains:
            writer.constant_list(f"{owner}gains", gains)
        increments: list[str] = []
        for term, gain in gains.items():
            name = writer.constant(term, owner + term.block.gain_name(writer), gain)
            if isinstance(term.block, Integral):
                increments.append(f"{name} * {term.block.write(writer)}")
            elif isinstance(term.block, Resonance):
                parts.append(term.block.write_term(writer, name, actuator))
            else:
                parts.append(f"{name} * {term.block.write(writer)}")
        if not increments:
            *lines, last = _sum(command, parts or ["0.0"])
            if not lines:
                return [f"{command} = {_bounded(actuator, last.partition(' = ')[2])}"]
            return [*lines, last, f"{command} = {_bounded(actuator, command)}"]

        integral = writer.variable((actuator, "integral"), f"{owner}integral")
        parts.append(f'memory.setdefault("{integral}", 0.0)')
        if _bounded(actuator, command) == command:
            return [*_sum(command, parts), f'memory["{integral}"] += {" + ".join(increments)}']
        # Anti-windup by back-calculation: what the bounds cut off the command comes off the integral.
        wanted = writer.variable((actuator, "wanted"), f"{owner}wanted")
        unwind = writer.constant("unwind", "unwind", _back_calculation_gain(gains), UNWIND_RANGE)
        return [
            *_sum(wanted, parts),
            f"{command} = {_bounded(actuator, wanted)}",
            f'memory["{integral}"] += {" + ".join(increments)} + {unwind} * ({command} - {wanted})',
        ]

    def _tunes_bias(self, actuator: Actuator, gains: Mapping[Term, float], is_compact: bool) -> bool:
        """Return whether the actuator needs a tunable bias.

        Without an integral, a tuned target already acts as one. With an integral, the bias is dropped only to save a
        line.
        """
        if self.base:
            return bool(self.bias(actuator))
        blocks = [term.block for term in gains]
        aims = any(
            type(b) is Proportional and isinstance(b.signal, Error) and b.signal.reference is None for b in blocks
        )
        return not is_compact if any(isinstance(block, Integral) for block in blocks) else not aims


def _shared_names(source: str) -> list[str]:
    """Return the names and memory keys of a program that added code must not reuse: all but its local variables."""
    tree = ast.parse(source)
    texts = [str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)]  # the memory's keys
    outer = [node.name if isinstance(node, ast.FunctionDef) else ast.unparse(node) for node in tree.body]
    declared = [name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names]
    keywords = [node.arg or "" for node in ast.walk(tree) if isinstance(node, ast.keyword)]  # as in update(key=0)
    return re.findall(r"\w+", " ".join([*texts, *outer, *declared, *keywords]))


def _sum(name: str, parts: Sequence[str]) -> list[str]:
    """Return lines of a readable length that assign the sum of `parts` to `name`."""
    lines = [f"{name} = {parts[0]}"]
    for part in parts[1:]:
        fits = len(lines[-1]) + len(part) <= LINE_LENGTH
        lines[-1:] = [f"{lines[-1]} + {part}"] if fits else [lines[-1], f"{name} += {part}"]
    return lines


def _back_calculation_gain(gains: Mapping[Term, float]) -> float:
    """Return the first back-calculation gain: KI / KP of the fastest loop, kept within the allowed range."""
    speeds = [
        abs(gain / gains.get(Term(actuator, Proportional(block.signal)), math.inf))
        for (actuator, block), gain in gains.items()
        if isinstance(block, Integral)
    ]
    return float(f"{min(max(*speeds, UNWIND_RANGE[0]), 0.9):.2g}")


def _bounded(actuator: Actuator, command: str) -> str:
    """Return the command's expression, clipped to the actuator's range, and rounded if the actuator is discrete."""
    if math.isfinite(actuator.low):
        command = f"max({command}, {number(actuator.low)})"
    if math.isfinite(actuator.high):
        command = f"min({command}, {number(actuator.high)})"
    return f"round({command})" if actuator.choices else command


def _choice(actuator: Actuator, command: str) -> str:
    """Return the expression that turns a discrete actuator's rank into its action."""
    choices = actuator.choices
    if list(choices) != sorted(choices):
        return f"{list(choices)}[{command}]"
    return f"{command} + {choices[0]}" if choices and choices[0] else command
