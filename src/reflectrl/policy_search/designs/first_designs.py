"""Propose complete controllers for plants that no linear model explains, or on which no probe could be recorded."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product, zip_longest

import numpy as np

from reflectrl.policy_search.designs.blocks import RESET, Integral, Latch, Proportional, Rate, Threshold
from reflectrl.policy_search.designs.constants import RATIO, ladder
from reflectrl.policy_search.designs.evidence import Evidence
from reflectrl.policy_search.designs.growth import RATE_BLEND, Growth
from reflectrl.policy_search.designs.signals import Actuator, Error, Reading
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.designs.writer import rounded

RUNGS = 5  # the sizes at which each design is tried (varied)
STRENGTH = 2.0  # the likeliest command, in probe amplitudes, for one standard deviation of error (varied)
BAND = 0.15  # the likeliest hysteresis of a relay, in standard deviations of error (varied)
RANDOM_TERMS = 4  # the readings that random feedback uses, shared among the actuators (varied)
MAX_LEAD = 30  # the longest derivative time of random feedback, in steps (varied)
LEAD = RESET / 4  # the derivative time is a quarter of the integral time (Ziegler and Nichols, 1942)
LOOP_TIMES = ((RESET, 0), (math.inf, LEAD), (RESET, LEAD))


def plain_designs(evidence: Evidence, random: np.random.Generator) -> Iterator[Structure]:
    """Yield one design of each family in turn, and random feedback without end once the families have run out."""
    for each in zip_longest(_loops(evidence), _base_stocks(evidence), _timetables(evidence), _relays(evidence)):
        yield from filter(None, each)
    while True:
        yield _random_feedback(evidence, random)


def _loops(evidence: Evidence) -> Iterator[Structure]:
    """Yield PI, PD and PID loops, one for each actuator. They take only the pairing and the signs from the model."""
    readings = {each.index: each for each in evidence.driven}
    for strength, pairing in product(ladder(STRENGTH, RUNGS), evidence.pairings()):
        for reset, lead in LOOP_TIMES if evidence.goals else [(math.inf, LEAD)]:
            gains = {}
            for actuator, (signal, sign) in pairing.items():
                gain = sign * strength * actuator.reach / evidence.spread(signal)
                damping = lead and gain * max(lead * evidence.steps, 1) * (-1 if isinstance(signal, Error) else 1)
                gains[Term(actuator, Proportional(signal))] = gain
                gains[Term(actuator, Integral(signal))] = gain / max(reset * evidence.steps, 2)
                gains[Term(actuator, Rate(readings[signal.index], RATE_BLEND))] = damping
            yield evidence.blank().plus(gains)


def _base_stocks(evidence: Evidence) -> Iterator[Structure]:
    """Yield base-stock policies, in which each actuator orders what its inventory position lacks of a target.

    They are optimal for a serial supply chain (Clark and Scarf, 1960). If a clock is observed, each is also tried with
    an end to its orders, as the optimum has when the horizon is finite.
    """
    for factor in ladder(1, RUNGS, math.sqrt(2)) if evidence.stocks else ():
        stocks, shifts = dict[Actuator, Error](), {each: -each.centre for each in evidence.stocks}
        for actuator, stock in evidence.stocks.items():
            target = rounded(factor * stock.target, stock.leeway)
            stocks[actuator] = replace(stock, target=target, leeway=abs(target) or stock.leeway)
        yield evidence.blank().plus({Term(a, Proportional(stock)): 1.0 for a, stock in stocks.items()}, shifts)
        for clock in evidence.clocks[:1]:
            yield evidence.blank().plus(
                {Term(a, _until_too_late(evidence, clock, s)): 1.0 for a, s in stocks.items()}, shifts
            )


def _until_too_late(evidence: Evidence, clock: Reading, stock: Error) -> Threshold:
    """Return what a stock lacks, and zero once an order could not pass its stages before the episode ends."""
    times = max((each.observations[:, clock.index] for each in evidence.episodes), key=len)
    last, spread = times[-len(stock.added) :][0], evidence.spread(clock)
    return Threshold(Reading(clock.index), bool(times[-1] < times[0]), rounded(last, spread), spread, stock)


def _relays(evidence: Evidence) -> Iterator[Structure]:
    """Yield on-off controllers with hysteresis, like a thermostat."""
    for band, pairing in product(ladder(BAND, RUNGS - 2), evidence.pairings()[:2] if evidence.goals else ()):
        gains, shifts = {}, {}
        for actuator, (signal, sign) in pairing.items():
            gains[Term(actuator, Latch(signal, 0.0, band * evidence.spread(signal)))] = 2 * sign * actuator.reach
            shifts[actuator] = -sign * actuator.reach
        yield evidence.blank().plus(gains, shifts)


def _timetables(evidence: Evidence) -> Iterator[Structure]:
    """Yield commands that follow a cycle, or that switch on whether an outside signal is high or low."""
    growth = Growth(evidence, evidence.blank(), evidence.episodes)
    for move in growth.waves():
        yield from (growth.after([each]) for each in growth.sized(move, STRENGTH))
    references = {signal.reference for signal in evidence.goals if isinstance(signal, Error)}
    signals = [each for each in evidence.outside if each.index not in references and each not in evidence.clocks]
    for signal, actuator, sign in product(signals, evidence.actuators, (-1, 1)):
        high, low = (Term(actuator, each) for each in growth.thresholds([signal]))
        yield evidence.blank().plus({high: sign * actuator.reach, low: -sign * actuator.reach})


def _random_feedback(evidence: Evidence, random: np.random.Generator) -> Structure:
    """Return feedback with random gains from a few of the readings, and half of the time from their rates too."""
    gains, has_rates = {}, random.integers(2)
    strength, lead = STRENGTH * RATIO ** random.uniform(-1, 1), MAX_LEAD ** random.random()
    for actuator in evidence.actuators:
        places = random.permutation(len(evidence.driven))[: max(RANDOM_TERMS // len(evidence.actuators), 1)]
        for reading in (evidence.driven[place] for place in sorted(places)):
            gain = strength * actuator.reach / evidence.spread(reading) * random.normal()
            gains[Term(actuator, Proportional(reading))] = gain
            gains[Term(actuator, Rate(reading, RATE_BLEND))] = gain * lead * has_rates
    return evidence.blank().plus(gains, {each: random.normal(0, each.reach / RATIO) for each in evidence.actuators})
