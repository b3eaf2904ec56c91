"""The changes that can be tried on a structure: add a term, drop one, or move a design weight.

A model that is too small to write programs can choose among the terms: see `choose_moves`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product, zip_longest
from typing import TypeVar

import numpy as np

from reflectrl.identification.regression import RIDGE
from reflectrl.models.adviser import Adviser
from reflectrl.models.chat import BadReply, Request
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_json
from reflectrl.policy_search.designs.blocks import (
    Block,
    CommandAverage,
    Delayed,
    Integral,
    Override,
    PendingCommands,
    Proportional,
    Rate,
    Resonance,
    Schedule,
    Threshold,
    Wave,
)
from reflectrl.policy_search.designs.constants import FEW_ACTUATORS, SMALL
from reflectrl.policy_search.designs.evidence import Evidence, find_period, readings_in
from reflectrl.policy_search.designs.observer import DECADE, Weight
from reflectrl.policy_search.designs.signals import Actuator, Error, Reading, Signal
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.designs.writer import rounded
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.task import Task

RATE_BLEND = 0.6  # the first blend of a rate's filter, and of an average of commands (varied)
TAIL = 0.15  # the share of the steps that lie beyond a new threshold or override (varied)
SATURATED = 0.7  # a command that is at a bound for this share of the steps is mostly saturated (varied)

S = TypeVar("S", bound=Signal)


@dataclass(frozen=True)
class Move:
    """A term to add or to drop, or an observer's weight to change."""

    term: Term | Weight
    drops: bool = False
    step: float = 0.0  # the term's standard deviation over that of the command, or a weight's change in decades

    def describe(self, structure: Structure) -> str:
        if isinstance(self.term, Weight):
            return f"with a {'higher' if self.step > 0 else 'lower'} {self.term.name} in the design"
        return f"with{'out' * self.drops} {structure.describe_term(self.term)}"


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
        self._actuators, self.steps = evidence.actuators, max(len(each.rewards) for each in episodes)
        self._driven = readings_in(episodes, [each.index for each in evidence.driven])
        self._outside = readings_in(episodes, [each.index for each in evidence.outside])
        errors = dict.fromkeys([*evidence.goals, *evidence.stocks.values()])
        self._errors = [
            replace(e, target=structure.values.get(e, e.target)) if isinstance(e, Error) else e for e in errors
        ]

    def moves(self) -> list[Move]:
        """Return every move that would change the structure, with the kinds taking turns."""
        weights = [Move(key) for key in self.structure.values if isinstance(key, Weight)]
        drops = [Move(term, drops=True) for term in self.structure.gains]
        kinds = [self.overrides(), weights, self.linear(), self._nonlinear(), drops, self.waves()]
        moves = [move for each in zip_longest(*kinds) for move in each if move]
        if not self._evidence.is_measured:  # nothing else can be sized without recorded episodes, so gains come first
            moves.sort(key=lambda move: move.drops or type(move.term[1]) is not Proportional)
        return [move for move in moves if move.term not in self.structure.gains or move.drops]

    def sized(self, move: Move, step: float) -> list[Move]:
        """Return the move at this size, once for each sign."""
        return [move] if move.drops else [replace(move, step=each) for each in (step, -step)]

    def after(self, moves: Iterable[Move]) -> Structure:
        """Return the structure after these moves. A move whose block is constant in the episodes is skipped."""
        structure = self.structure
        for move in moves:
            if isinstance(move.term, Weight):
                weight = structure.values[move.term] * DECADE**move.step
                structure = replace(structure, values={**structure.values, move.term: weight})
                continue
            (actuator, block), values = move.term, self._series(move.term.block)
            size = math.hypot(values.std(), values.mean() if isinstance(block, Integral) else 0)
            if move.drops:
                structure = structure.plus({move.term: 0})
            elif size > RIDGE * abs(values).max():
                gain = move.step * (1 / 2 if isinstance(block, Schedule) else self.swing(actuator)) / size
                # The bias cancels the term's mean, so that the trial tests the term alone.
                has_mean = abs(values.mean()) > SMALL * size and not isinstance(block, Integral | Schedule)
                structure = structure.plus({move.term: gain}, {actuator: -gain * values.mean()} if has_mean else {})
        return structure

    def waves(self) -> Iterator[Move]:
        """Yield a cosine and a sine for the first two harmonics of the plant's cycle, if it has one."""
        if cycle := self._evidence.cycle(self._episodes):
            for harmonic, actuator in product((1, 2), self._actuators):
                for peak in (0.0, cycle.period / harmonic / 4):
                    yield Move(Term(actuator, Wave(cycle, harmonic, rounded(peak, cycle.period))))

    def overrides(self) -> Iterator[Move]:
        """Yield an override for each limited observation and each actuator."""
        for (index, limit), actuator in product(self._limited, self._actuators):
            reading = Reading(index)
            values, spread = self._series(Proportional(reading)), self._spread(reading)
            above = bool(np.median(values) < limit)
            # The override begins before the limit, and early enough that it would have acted in these episodes.
            nearest = min(limit, np.quantile(values, 1 - TAIL)) if above else max(limit, np.quantile(values, TAIL))
            level = rounded(nearest - (spread if above else -spread) / 2, spread)
            yield Move(Term(actuator, Override(reading, above, level, 2 * spread)))

    def linear(self) -> Iterator[Move]:
        """Yield feed-forward terms, and unless there is an observer, PID, dead-time and resonant terms too."""
        evidence, blend = self._evidence, self.structure.values.get(Rate, RATE_BLEND)
        references = {each.reference for each in self._errors if isinstance(each, Error)}
        aimed = {each.index for each in self._errors}
        loads = [each for each in self._outside if each.index not in references and each not in evidence.clocks]
        is_few = len(self._actuators) <= FEW_ACTUATORS and evidence.is_measured
        periods = {
            e: find_period([e.series(each.observations) for each in self._episodes]) for e in self._errors if is_few
        }
        options = []
        for actuator in self._actuators:
            errors, blocks = self._related(actuator, self._errors), list[Block]()
            lags = {lag for each in errors if (lag := evidence.lag(actuator, each)) > 1}
            if not self.structure.observer:
                own = {each.reference for each in errors if isinstance(each, Error)}
                driven = self._related(actuator, self._driven)
                blocks += [kind(each) for each in errors for kind in (Proportional, Integral)]
                blocks += [Rate(each, blend) for each in driven] + [CommandAverage(actuator, RATE_BLEND)]
                blocks += [Proportional(each) for each in self._outside if each.index in own or each in evidence.clocks]
                blocks += [Proportional(each) for each in driven if each.index not in aimed]
                blocks += [PendingCommands(actuator, lag) for lag in sorted(lags)]
                blocks += [
                    Resonance(e, period, shift)
                    for e in errors
                    if (period := periods.get(e))
                    for shift in (0.0, math.pi / 2)
                ]
            blocks += [block for each in loads for block in (Proportional(each), Rate(each, blend))]
            blocks += [Delayed(each, lag) for each in loads for lag in sorted(lags)]
            options.append([Move(Term(actuator, block)) for block in blocks])
        yield from (move for each in zip_longest(*options) for move in each if move)

    def _nonlinear(self) -> Iterator[Move]:
        """Yield gain schedules and thresholds."""
        signals = [*dict.fromkeys([*self._evidence.clocks, *self._errors, *self._outside, *self._driven])]
        for actuator, block in self._evidence.possible_schedules() if not self.structure.base else ():
            yield Move(Term(actuator, replace(block, pivot=self.structure.bias(actuator))))
        yield from (Move(Term(a, block)) for block, a in product(self.thresholds(signals), self._actuators))

    def thresholds(self, signals: Iterable[Signal]) -> Iterator[Threshold]:
        """Yield switches that are on while a signal is unusually high, or low."""
        for signal, (above, share) in product(signals, ((True, 1 - TAIL), (False, TAIL))):
            level, spread = np.quantile(self._series(Proportional(signal)), share), self._spread(signal)
            yield Threshold(signal, above, rounded(level, spread), spread)

    def _related(self, actuator: Actuator, signals: Sequence[S]) -> list[S]:
        """Return the signals that an actuator may use, those that it moves most first."""
        effects = {each: abs(self._evidence.effect(actuator, each)) for each in signals}
        ranked = sorted(signals, key=effects.__getitem__, reverse=True)
        return ranked if len(self._actuators) <= FEW_ACTUATORS else ranked[:2]

    def swing(self, actuator: Actuator) -> float:
        """Return how much the command varies. If it is mostly saturated, the spread of its largest term counts too."""
        commands = np.concatenate([each.actions[:, actuator.index] for each in self._episodes])
        swings = [commands.std(), SMALL * actuator.reach / 2]
        if np.isin(commands, (actuator.low, actuator.high)).mean() > SATURATED:
            gains = self.structure.gains.items()
            swings += [abs(gain) * self._series(t.block).std() / 2 for t, gain in gains if t.actuator == actuator]
        return float(max(swings))

    def _series(self, block: Block) -> np.ndarray:
        return np.concatenate([block.series(each) for each in self._episodes])

    def _spread(self, signal: Signal) -> float:
        return float(self._series(Proportional(signal)).std()) or self._evidence.spread(signal)


# Limits of size, since a small model is slow: terms, characters and tokens.
MAX_OPTIONS, MAX_CHOSEN = 12, 3
MAX_DESCRIPTION, MAX_PHRASE, MAX_TOKENS = 600, 120, 400


def choose_moves(adviser: Adviser, task: Task, structure: Structure, moves: Sequence[Move]) -> tuple[list[Move], str]:
    """Ask the model to choose terms from a menu of the first `moves`, which a schema enforces.

    Returns the chosen moves and the model's reason, both empty if there is no usable reply.
    """
    menu: dict[str, Move] = {}
    for move in moves:
        if isinstance(move.term, Term) and not move.drops:
            menu.setdefault(structure.describe_term(move.term)[:MAX_PHRASE], move)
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
        "properties": {"terms": terms, "reason": {"type": "string", "maxLength": MAX_PHRASE}},
        "required": ["terms", "reason"],
    }

    def parse(text: str) -> tuple[list[Move], str]:
        answer = read_json(text)
        named = answer.get("terms")
        chosen = [menu[each] for each in options if isinstance(named, list) and each in named]
        if not chosen:
            raise BadReply("`terms` must be a list of terms, each copied from the list.")
        return chosen[:MAX_CHOSEN], str(answer.get("reason", ""))[:MAX_PHRASE]

    request = Request([{"role": "user", "content": prompt}], schema=schema, max_tokens=MAX_TOKENS)
    return (adviser.ask("search", request, parse) if options else None) or ([], "")
