"""Represent a controller as a sum of terms for each actuator, and write it as a short program."""

import ast
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.identification.loops import Controller
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policy_search.designs.blocks import (
    Backlash,
    Block,
    CommandFilter,
    Integral,
    Proportional,
    Rate,
    Resonance,
    Schedule,
)
from reflectrl.policy_search.designs.constants import SMALL
from reflectrl.policy_search.designs.observer import Observer
from reflectrl.policy_search.designs.signals import Actuator, Bound, Error
from reflectrl.policy_search.designs.writer import Writer, minus, number, rounded
from reflectrl.programs.constants import find_constants, with_values
from reflectrl.programs.subset import OutsideSubset
from reflectrl.tasks.spaces import Layout

LINE_LENGTH = 110  # of a program, in characters
# The share of a command's excess over its bounds that is taken off its integral. Episodes that never saturate would
# not keep the tuner from turning it off, so the least is a time constant of 50 steps.
UNWIND = "unwind"
UNWIND_RANGE = (0.02, 1.0)  # (varied)
LEAST_RESET = 0.5  # the integral time, in steps, at which a discrete PI's zero, 1 - 1 / TI, leaves the unit circle


class Term(NamedTuple):
    """One block that drives one actuator."""

    actuator: Actuator
    block: Block


@dataclass(frozen=True, eq=False)
class Structure:
    """A controller made of blocks: for each actuator, a bias plus a gain times each block.

    `values` holds the constants other than gains: each bias under its actuator, and the rest under the blocks' keys. If
    `base` holds the source of another program, the terms are added to what that program returns. An `observer`
    adds its feedback to the terms, and its design weights are among the `values`.
    """

    observation: Layout
    action: Layout
    actuators: tuple[Actuator, ...]
    gains: Mapping[Term, float] = field(default_factory=dict)
    values: Mapping[Any, float] = field(default_factory=dict)
    bounds: tuple[Bound, ...] = ()
    base: str = ""
    base_gives_number: bool = False  # whether the base program returns a number, and not a sequence
    observer: Observer | None = None
    step_seconds: float | None = None

    def bias(self, actuator: Actuator) -> float:
        return self.values.get(actuator, 0.0 if self.base else actuator.centre)

    def plus(self, gains: Mapping[Term, float], shifts: Mapping[Actuator, float] | None = None) -> "Structure":
        """Return a copy with these gains set and the biases moved by `shifts`. A gain of zero removes its term."""
        kept = {term: float(f"{gain:.3g}") for term, gain in gains.items()}
        biases = {each: rounded(self.bias(each) + shift, SMALL * each.reach) for each, shift in (shifts or {}).items()}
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
        for term, (partner, sign) in self._times.items():
            steps = gains[term] / (self.step_seconds or 1.0)
            gains[term] = sign * gains[partner] * (1 / steps if isinstance(term.block, Integral) else steps)
        base = self.base and with_values(self.base, list(by_name.values()))
        return replace(self, gains=gains, values={**self.values, **by_key}, base=base)

    @property
    def source(self) -> str:
        return self._program[0]

    def policy(self) -> Policy:
        return program_policy(self.source, self.observation, self.action)

    def linear(self) -> np.ndarray:
        """Return the matrix of the same controller, for a structure whose blocks are all linear. See `Controller`."""
        controller = Controller(self.observation.size, len(self.actuators))
        wanted, increments = controller.wanted, dict[Actuator, np.ndarray]()
        wanted += np.outer([self.bias(each) for each in self.actuators], controller.one)
        for (actuator, block), gain in filter(lambda item: item[1], self.gains.items()):
            signal = gain * self.as_tuned(block).linear(controller)
            if isinstance(block, Integral):
                increments[actuator] = increments.get(actuator, 0) + signal
            else:
                wanted[actuator.index] += signal
        for actuator, increment in increments.items():
            [integral], [update] = controller.states(1)
            wanted[actuator.index] += integral
            update += integral + increment + self.unwind * (controller.commands - wanted)[actuator.index]
        if self.observer:
            wanted += self.observer.linear(controller, self.values, controller.commands - wanted)
        return controller.matrix()

    def as_tuned(self, block: Any) -> Any:
        """Return the block with the value that this structure has for its own constant, if it has one."""
        key, name = own_constant(block)
        return replace(block, **{name: self.values[key]}) if name and key in self.values else block

    @property
    def unwind(self) -> float:
        """The back-calculation gain. Until it is tuned, it is 1 / TI of the fastest loop."""
        if UNWIND in self.values:
            return self.values[UNWIND]
        loops = [(term, partner) for term, (partner, _) in self._times.items() if isinstance(term.block, Integral)]
        speed = max((self.gains[term] / self.gains[partner] for term, partner in loops), default=0.0)
        return float(f"{np.clip(speed, *UNWIND_RANGE):.2g}")

    def describe(self) -> str:
        blocks = dict.fromkeys(term.block.describe(self.observation) for term in self.gains)
        whole = ["the program it was given"] if self.base else ["an observer"] if self.observer else []
        return "; ".join([*whole, *blocks]) or "a constant command"

    def describe_term(self, term: Term) -> str:
        owner = f", for {self.action.names[term.actuator.index]}" if len(self.actuators) > 1 else ""
        return term.block.describe(self.observation) + owner

    @cached_property
    def _times(self) -> dict[Term, tuple[Term, int]]:
        """The integrals and rates that are written as a PID's times, each with its proportional term and their sign."""
        times: dict[Term, tuple[Term, int]] = {}
        for (term, gain), (partner, its_gain) in product(self.gains.items(), repeat=2):
            if type(partner.block) is Proportional and term.actuator == partner.actuator:
                signal = partner.block.signal
                is_rate = isinstance(term.block, Rate) and term.block.signal.index == signal.index
                sign = -1 if is_rate and isinstance(signal, Error) else 1  # an error falls as its reading rises
                if (is_rate or term.block == Integral(signal)) and sign * gain * its_gain > 0:
                    times.setdefault(term, (partner, sign))
        return times

    @cached_property
    def _program(self) -> tuple[str, dict[str, Hashable]]:
        """The source, and the key of each constant."""
        writer = Writer(self.observation, self.action, self.values, _shared_names(self.base), self.step_seconds)
        base = writer.variable("base", "base") if self.base else ""
        start = base and writer.variable("start", "start", f"@ = {base}(obs, memory)")
        feedback = self.observer.write(writer, self.values) if self.observer else ""
        commands = [line for each in self.actuators for line in self._command(each, start, feedback, writer)]
        returned = [_choice(each, writer.commands[each.index]) for each in self.actuators]
        prelude = re.sub(r"(?m)^def\s+act\b", f"def {base}", self.base).strip("\n")
        opening = [each.write(writer) for each in self.bounds]
        return writer.program(returned, commands, prelude, opening), writer.keys

    def _command(self, actuator: Actuator, start: str, feedback: str, writer: Writer) -> list[str]:
        """Return the lines that compute one actuator's command, and update its integral."""
        command = writer.commands[actuator.index]
        owner = f"{command}_" if len(self.actuators) > 1 else ""
        blocks = [term.block for term in self.gains if term.actuator == actuator]
        parts = [start if self.base_gives_number else f"{start}[{actuator.index}]"] if start else []
        if self._tunes_bias(actuator, blocks):
            parts.append(writer.position(actuator, f"{owner}bias", self.bias(actuator), actuator.reach))
        elif self.bias(actuator):
            parts.append(number(self.bias(actuator)))
        kinds: dict[type, list[str]] = {Integral: [], Schedule: [], Backlash: []}
        # Blocks that read past commands are designed for the sum, before a schedule or backlash reshapes it.
        is_reshaped = any(isinstance(each, Schedule | Backlash) for each in blocks)
        if is_reshaped and any(isinstance(each, CommandFilter) for each in blocks):
            writer.applied[actuator.index] = writer.variable((actuator, "applied"), f"{owner}applied")
        for block in blocks:
            kinds.get(type(block), parts).append(self._term(Term(actuator, block), owner, writer))
        increments, exponents, kicks = kinds.values()
        integral = increments and writer.variable((actuator, "integral"), f"{owner}integral")
        parts += [f'memory.setdefault("{integral}", 0.0)'] if integral else []
        parts += [f"{feedback}[{actuator.index}]"] if feedback else []
        wanted = writer.variable((actuator, "wanted"), f"{owner}wanted")
        lines, excess = _sum(wanted, parts or ["0.0"]), f"({command} - {wanted})"
        if (applied := writer.applied[actuator.index]) != command:
            lines.append(f"{applied} = {wanted}")
        if exponents:
            factor = writer.variable((actuator, "factor"), f"{owner}factor", f"@ = math.exp({' + '.join(exponents)})")
            pivot = next(each.pivot for each in blocks if isinstance(each, Schedule))
            lines.append(f"{wanted} = {f'{number(pivot)} + ' if pivot else ''}{factor} * {minus(wanted, pivot)}")
            excess += f" / {factor}"
        for kick in kicks:
            last = writer.variable((actuator, "last"), f"{owner}last_wanted")
            lines += [f'{last}, memory["{last}"] = memory.get("{last}", {wanted}), {wanted}']
            lines += [f"{wanted} += " + kick.replace("@", f"(1.0 if {wanted} > {last} else -1.0)")]
        if len(lines) == 1 and not (integral or feedback):
            return [f"{command} = {_bounded(actuator, lines[0].partition(' = ')[2])}"]
        lines.append(f"{command} = {_bounded(actuator, wanted)}")
        lines += [f"{applied} += {excess}"] if applied != command else []
        if feedback:  # the observer must see its feedback as it was applied, or it would wind up
            lines.append(f"{feedback}[{actuator.index}] += {excess}")
        if integral and _bounded(actuator, command) != command:  # anti-windup by back-calculation
            increments.append(f"{writer.constant(UNWIND, UNWIND, self.unwind, UNWIND_RANGE)} * {excess}")
        return [*lines, f'memory["{integral}"] += {" + ".join(increments)}'] if integral else lines

    def _term(self, term: Term, owner: str, writer: Writer) -> str:
        """Return the expression for a gain times its block."""
        block, (partner, sign) = term.block, self._times.get(term, (term, 1))
        gain = writer.constant(partner, owner + partner.block.gain_name(writer), self.gains[partner])
        if isinstance(block, Resonance):
            return block.write_term(writer, gain, term.actuator)
        if partner != term:
            ratio, name = abs(self.gains[term] / self.gains[partner]), f"{owner}t{block.gain_name(writer)[1:]}"
            if isinstance(block, Integral):
                gain += f" / {writer.time(term, name, 1 / ratio, least=LEAST_RESET)}"
            else:
                gain = f"{'-' * (sign < 0)}{gain} * {writer.time(term, name, ratio, least=0)}"
        return f"{gain} * {block.write(writer)}"

    def _tunes_bias(self, actuator: Actuator, blocks: Sequence[Block]) -> bool:
        """Return whether the actuator needs a tunable bias. Without an integral, a tuned target already acts as one."""
        if self.base:
            return bool(self.bias(actuator))
        errors = [each.signal for each in blocks if type(each) is Proportional and isinstance(each.signal, Error)]
        return any(isinstance(each, Integral) for each in blocks) or all(each.reference is not None for each in errors)


def own_constant(block: Block) -> tuple[Hashable, str]:
    """Return the key in `Structure.values` of a linear block's constant other than its gain, and its field or ""."""
    return Rate if isinstance(block, Rate) else block, next((n for n in ("blend", "shift") if hasattr(block, n)), "")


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
    return [line.replace(" + -", " - ") for line in lines]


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
