"""The changes that can be tried on a structure: one more term, a reshaped term, or a bound that helps to keep a limit.

A model that is too small to write programs can choose among the terms: see `choose_moves`. Under a limit, a bound on a
set point (the simplest reference governor) or on a command often costs least, since the loop keeps its gains.
"""

import ast
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, islice, pairwise, product

import numpy as np

from reflectrl.models.adviser import Adviser
from reflectrl.models.chat import BadReply, Request
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_json
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policy_search.constraints import Clips
from reflectrl.policy_search.designs.blocks import (
    Block,
    CommandAverage,
    Delayed,
    Deviation,
    Integral,
    Latch,
    Limited,
    Override,
    PendingCommands,
    Product,
    Proportional,
    Rate,
    Resonance,
    Threshold,
    Wave,
    Window,
)
from reflectrl.policy_search.designs.evidence import Evidence, find_period, readings_in
from reflectrl.policy_search.designs.signals import Actuator, Bound, Error, Reading, Signal
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.designs.writer import Writer, rounded
from reflectrl.programs.constants import find_constants
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.task import Task

SLOW_BLEND = 0.06
MAX_ACTUATORS = 6  # the most actuators that get new terms; a short program has no room for more


@dataclass(frozen=True)
class Move:
    """A term to add. If `replaces` is set, the term takes that one's place and gain."""

    term: Term
    rarity: float = 0.0  # how unusual the term is: 0 if most controllers have it; rarer moves wait for later rounds
    replaces: Term | None = None
    step: float = 0.0  # the term's standard deviation, relative to that of the command


class Growth:
    """Lists the moves for one structure, and sizes their gains from episodes that this structure played."""

    def __init__(
        self,
        evidence: Evidence,
        structure: Structure,
        episodes: Sequence[Trajectory],
        limited: Sequence[tuple[int, float]] = (),
    ) -> None:
        """`limited` holds the observations that a limit compares with a number, each with that number."""
        self._evidence, self.structure, self._episodes, self._limited = evidence, structure, episodes, limited
        self._actuators = evidence.actuators[:MAX_ACTUATORS]
        self._driven = readings_in(episodes, [each.index for each in evidence.driven])
        self._outside = readings_in(episodes, [each.index for each in evidence.outside])
        errors = dict.fromkeys([*evidence.goals, *evidence.stocks.values()])
        self._errors = [
            replace(e, target=structure.values.get(e, e.target)) if isinstance(e, Error) else e for e in errors
        ]
        self._cycles = evidence.cycles(episodes)

    def moves(self) -> list[Move]:
        """Return every move whose term the structure does not have yet."""
        everything = [*self.overrides(), *self._linear(), *self.waves(), *self._switching(), *self._reshaping()]
        return [move for move in everything if move.term not in self.structure.gains]

    def sized(self, move: Move, step: float) -> list[Move]:
        """Return the move at this size, once for each sign that is worth trying."""
        actuator, block = move.term
        if move.replaces:
            return [move]
        # An integral must push against its error, where the probes have shown which way that is.
        is_single_loop = len(self._actuators) == len(self._errors) == 1
        effect = self._evidence.effect(actuator, block.signal) if isinstance(block, Integral) and is_single_loop else 0
        return [replace(move, step=each) for each in ([-math.copysign(step, effect)] if effect else [step, -step])]

    def after(self, moves: Iterable[Move]) -> Structure:
        """Return the structure after these moves. A move whose block is constant in the episodes is skipped."""
        structure = self.structure
        for move in moves:
            (actuator, block), values = move.term, self._series(move.term.block)
            size = math.hypot(values.std(), values.mean() if isinstance(block, Integral) else 0)
            if move.replaces:
                structure = structure.plus({move.replaces: 0, move.term: self.structure.gains[move.replaces]})
            elif size > 1e-9 * abs(values).max():
                gain = move.step * self._swing(actuator) / size
                # The bias cancels the term's mean, so that the trial tests the term alone.
                mean = 0 if isinstance(block, Integral) or abs(values.mean()) < 0.1 * size else values.mean()
                structure = structure.plus({move.term: gain}, {actuator: -gain * mean})
        return structure

    def waves(self) -> Iterator[Move]:
        """Yield a cosine and a sine for the first three harmonics of each cycle."""
        for harmonic, actuator, cycle in product((1, 2, 3), self._actuators, self._cycles):
            for peak in (0.0, cycle.period / harmonic / 4):
                yield Move(Term(actuator, Wave(cycle, harmonic, rounded(peak, cycle.period))), (harmonic - 1) / 2)

    def overrides(self) -> Iterator[Move]:
        """Yield an override for each limited observation and each actuator."""
        for (index, limit), actuator in product(self._limited, self._actuators):
            reading = Reading(index)
            values, spread = self._series(Proportional(reading)), self._spread(reading)
            above = bool(np.median(values) < limit)
            # The override begins before the limit, and early enough that it would have acted in these episodes.
            nearest = min(limit, np.quantile(values, 0.9)) if above else max(limit, np.quantile(values, 0.1))
            level = rounded(nearest - (spread if above else -spread) / 2, spread)
            yield Move(Term(actuator, Override(reading, above, level, 2 * spread)))

    def _linear(self) -> Iterator[Move]:
        """Yield proportional, integral, derivative, feed-forward, dead-time and resonant terms."""
        evidence = self._evidence
        aimed = {each.index for each in self._errors if isinstance(each, Error) and each.reference is None}
        blend = self.structure.values.get(Rate, 0.6)
        for actuator in self._actuators:
            blocks: list[tuple[Block, float]] = [
                (CommandAverage(actuator, 0.9), 0),
                (CommandAverage(actuator, 0.25), 0.5),
            ]
            for error in self._errors:
                lag = evidence.lag(actuator, error)
                # Among several loops, each actuator tries its own error first.
                rarity = 0 if not self.structure.gains or self._uses(actuator, error) else 0.7
                blocks += [(Proportional(error), rarity), (Integral(error), 1.5 * rarity)]
                blocks += [(PendingCommands(actuator, lag), rarity)] if lag > 1 else []
                blocks += [(Delayed(each, lag), 1.5) for each in self._outside if lag > 1]
                if period := evidence.is_measured and find_period(
                    [error.series(e.observations) for e in self._episodes]
                ):
                    blocks += [(Resonance(error, period, shift), 0.3) for shift in (0.0, 1.57)]
                    blocks += [(Delayed(e, round(period / 4)), 1) for e in self._driven if e.index == error.index]
            for reading in self._driven:
                rarity = 0 if self._uses(actuator, reading) or len(self._actuators) == 1 else 0.7
                blocks += [(Rate(reading, blend), rarity)]
                blocks += [(Proportional(reading), rarity + 0.2)] if reading.index not in aimed else []
                blocks += [(Integral(reading), 1)] if not self._errors else []
            for reading in self._outside:
                changes = [(Rate(reading, blend), 0.8), (Deviation(reading, SLOW_BLEND), 0.6)]
                blocks += [(Proportional(reading), 0.1), *(() if reading in evidence.clocks else changes)]
            yield from (Move(Term(actuator, block), rarity) for block, rarity in blocks)

    def _switching(self) -> Iterator[Move]:
        """Yield windows, thresholds, relays and products."""
        clocks = [each for each in self._outside if each in self._evidence.clocks]
        signals = [*dict.fromkeys([*self._errors, *self._outside, *self._driven])]
        for actuator in self._actuators:
            for cycle, part in product(self._cycles, range(6)):
                start, length = (rounded(cycle.period * share, cycle.period) for share in (part / 6, 1 / 5))
                yield Move(Term(actuator, Window(cycle, start, length)), 1.2)
            for signal, above in product(signals, (True, False)):
                threshold = self._threshold(signal, above, 0.8 if above else 0.2)
                yield Move(Term(actuator, threshold), 1.0 if signal in clocks else 1.5)
            for error in self._errors:
                yield Move(Term(actuator, Latch(error, 0.0, self._spread(error))), 1.5)
            for one, other in combinations_with_replacement(signals[:6], 2):
                yield Move(Term(actuator, Product(one, other)), 2)

    def _reshaping(self) -> Iterator[Move]:
        """Yield replacements for present terms: a clipped or gated signal, or a slightly different delay."""
        for term in self.structure.gains:
            actuator, block = term
            if type(block) is Proportional:
                signal = next((each for each in self._errors if each == block.signal), block.signal)
                limit = float(f"{np.quantile(abs(self._series(Proportional(signal))), 0.85):.2g}")
                others: list[Block] = [Limited(signal, limit)] if limit else []
                if signal in self._errors:  # a dead band on one side, like a reorder point
                    others += [self._threshold(signal, True, 0.6, signal), self._threshold(signal, False, 0.4, signal)]
                others += [self._threshold(c, False, 0.85, signal) for c in self._outside if c in self._evidence.clocks]
                yield from (Move(Term(actuator, other), 0.9, replaces=term) for other in others)
            if isinstance(block, PendingCommands | Delayed):
                change = max(block.steps // 5, 1)
                for steps in {max(block.steps - change, 1), block.steps + change}:
                    yield Move(Term(actuator, replace(block, steps=steps)), 0.5, replaces=term)

    def _threshold(self, signal: Signal, above: bool, quantile: float, passed: Signal | None = None) -> Threshold:
        spread = self._spread(signal)
        return Threshold(
            signal, above, rounded(np.quantile(self._series(Proportional(signal)), quantile), spread), spread, passed
        )

    def _swing(self, actuator: Actuator) -> float:
        """Return how much the command varies. If it is mostly saturated, the spread of its largest term counts too."""
        commands = np.concatenate([each.actions[:, actuator.index] for each in self._episodes])
        swings = [commands.std(), actuator.reach / 20]
        if np.isin(commands, (actuator.low, actuator.high)).mean() > 0.7:
            gains = self.structure.gains.items()
            swings += [abs(gain) * self._series(t.block).std() / 2 for t, gain in gains if t.actuator == actuator]
        return float(max(swings))

    def _uses(self, actuator: Actuator, signal: Signal) -> bool:
        blocks = [term.block for term in self.structure.gains if term.actuator == actuator]
        return any(isinstance(block, Proportional) and block.signal.index == signal.index for block in blocks)

    def _series(self, block: Block) -> np.ndarray:
        return np.concatenate([block.series(each) for each in self._episodes])

    def _spread(self, signal: Signal) -> float:
        return float(self._series(Proportional(signal)).std()) or self._evidence.spread(signal)


MAX_OPTIONS, MAX_CHOSEN = 12, 3
MAX_DESCRIPTION, MAX_OPTION, MAX_REASON = 600, 100, 120  # lengths in characters; a small model is slow


def choose_moves(adviser: Adviser, task: Task, structure: Structure, moves: Sequence[Move]) -> tuple[list[Move], str]:
    """Ask the model to choose terms from a menu of the first `moves`, which a schema enforces.

    Returns the chosen moves and the model's reason, both empty if there is no usable reply.
    """
    menu: dict[str, Move] = {}
    for move in moves:
        menu.setdefault(structure.describe_term(move.term)[:MAX_OPTION], move)
    options = list(islice(menu, MAX_OPTIONS))
    prompt = Prompts("reflectrl.policy_search").render(
        "choose_blocks",
        description=task.facts.description[:MAX_DESCRIPTION],
        present=structure.describe(),
        options=options,
        most=MAX_CHOSEN,
    )
    terms = {"type": "array", "items": {"enum": options}, "minItems": 1, "maxItems": MAX_CHOSEN}
    schema = {
        "type": "object",
        "properties": {"terms": terms, "reason": {"type": "string", "maxLength": MAX_REASON}},
        "required": ["terms", "reason"],
    }

    def parse(text: str) -> tuple[list[Move], str]:
        answer = read_json(text)
        named = answer.get("terms")
        chosen = [menu[each] for each in options if isinstance(named, list) and each in named]
        if not chosen:
            raise BadReply("`terms` must be a list of terms, each copied from the list.")
        return chosen[:MAX_CHOSEN], str(answer.get("reason", ""))[:MAX_REASON]

    request = Request([{"role": "user", "content": prompt}], schema=schema, max_tokens=400)
    return (adviser.ask("search", request, parse) if options else None) or ([], "")


CUT_OFF = 0.25  # the share of a set point's values that a bound first cuts off


def bounds(evidence: Evidence) -> Iterator[Bound]:
    """Yield a ceiling and a floor for each set point that varies."""
    seen = np.vstack([each.observations for each in evidence.episodes])
    for index in dict.fromkeys(goal.reference for goal in evidence.goals if isinstance(goal, Error)):
        if index is not None and (spread := np.ptp(seen[:, index])):
            for word, quantile in ("ceiling", 1 - CUT_OFF), ("floor", CUT_OFF):
                yield Bound(index, word, rounded(np.quantile(seen[:, index], quantile), spread), spread / 2)


def clamped(policy: Policy, bound: Bound) -> Policy:
    """Return any program with this bound added as its first line. Raises `OutsideSubset` if it is not in the subset."""
    form, source = policy.form, policy.describe()
    statement = bound.write(writer := Writer(form.observation, form.action, {}), "@")
    is_there = np.array([each.name in writer.keys for each in find_constants(source)], bool)
    if is_there.any():  # the bound exists already, but tuning may have moved it out of reach, so reset it
        return Policy(form, np.where(is_there, bound.level, policy.params))
    return program_policy(_with_opening(source, writer.constants[0], statement), form.observation, form.action)


def narrowed(structure: Structure, index: int, levels: list[float]) -> Iterator[Structure]:
    """Yield the structure with one command restricted to each of the ranges into which `levels` cut its range."""
    actuator = structure.actuators[index]
    cuts = sorted({level for level in levels if actuator.low < level < actuator.high})
    if cuts and not actuator.choices:
        for low, high in pairwise([actuator.low, *cuts, actuator.high]):
            bounded = replace(actuator, low=low, high=high)
            yield replace(
                structure, actuators=tuple(bounded if one == actuator else one for one in structure.actuators)
            )


def clipped(structure: Structure, clips: Clips) -> Structure:
    """Return the structure with these commands restricted to these ranges, as well as to their own."""
    actuators = list(structure.actuators)
    for index, (low, high) in clips.items():
        own = actuators[index]
        actuators[index] = replace(own, low=max(own.low, low), high=min(own.high, high))
    return replace(structure, actuators=tuple(actuators))


def _with_opening(source: str, constant: str, statement: str) -> str:
    """Return the source with one more constant, and a first statement of `act`, where `@` is the observation."""
    body, lines = ast.parse(source).body, source.split("\n")
    for place, act in enumerate(body):
        if isinstance(act, ast.FunctionDef) and act.name == "act" and act.args.args:
            first = act.body[1 if ast.get_docstring(act) and act.body[1:] else 0]
            line, opening = lines[first.lineno - 1], statement.replace("@", act.args.args[0].arg)
            before, rest = line[: first.col_offset], line[first.col_offset :]
            lines[first.lineno - 1] = before + opening + (f"\n{before}" if before.isspace() else "; ") + rest
            above = [each for each in body[:place] if not isinstance(each, ast.FunctionDef)]
            lines.insert((above[-1].end_lineno or 0) if above else 0, constant)
            break
    return "\n".join(lines)
