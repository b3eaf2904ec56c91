"""Propose complete controllers of several families, each at several strengths, with gains sized from the evidence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product, zip_longest

import numpy as np
from scipy.optimize import linear_sum_assignment

from reflectrl.policy_search.designs.blocks import (
    Block,
    CommandAverage,
    Deviation,
    Integral,
    Latch,
    PendingCommands,
    Proportional,
    Rate,
    Resonance,
    Threshold,
)
from reflectrl.policy_search.designs.evidence import Evidence, find_period, readings_in
from reflectrl.policy_search.designs.growth import SLOW_BLEND, Growth, Move
from reflectrl.policy_search.designs.plant_model import fit, select
from reflectrl.policy_search.designs.signals import Actuator, Error, Signal
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.designs.writer import rounded
from reflectrl.rollouts.episodes import Trajectory

# In each list the likeliest value comes first, since a small budget tries only the first few designs.
EFFORTS = (0.1, 1.0, 0.01, 10.0, 0.001)  # the LQR's weight on commands, relative to that on the goals
STRENGTHS = (2.0, 0.6, 6.0, 0.2, 20.0)  # the command, in probe amplitudes, for one standard deviation of error
RESETS = (0.15, 0.04)  # integral times, as shares of an episode's length
LEAD = 0.03  # the derivative time, as a share of an episode's length
LOOP_TIMES = ((RESETS[0], 0), (math.inf, LEAD), (RESETS[1], 0), (RESETS[0], LEAD))
BLENDS = (1.0, 0.5, 0.2)
MAX_TERMS = 12  # the most terms in a design, for all actuators together


def designs(evidence: Evidence, random: np.random.Generator) -> Iterator[Structure]:
    """Yield one design of each family in turn, and random feedback without end once the families have run out."""
    families = [
        _regulators(evidence, random),
        _loops(evidence),
        _base_stocks(evidence),
        _schedules(evidence),
        _relays(evidence),
        _resonant_loops(evidence),
    ]
    for each in zip_longest(*families):
        yield from filter(None, each)
    while True:
        yield _random_feedback(evidence, random)


def _regulators(evidence: Evidence, random: np.random.Generator) -> Iterator[Structure]:
    """Yield the few blocks that best imitate an LQR of the fitted model. These find damping and decoupling."""
    if not evidence.dynamics:
        return
    weights: dict[Signal, float] = dict(evidence.goals)
    if not weights or any(each.terminated for each in evidence.episodes):
        aimed = {signal.index for signal in weights}
        weights |= {each: 0.1 if weights else 1.0 for each in evidence.driven if each.index not in aimed}
    costs = {signal: weight / evidence.spread(signal) ** 2 for signal, weight in weights.items()}
    # A signal that drifted far under the probes has too small a cost, so the main goals are also tried nearly alone.
    main = sorted(weights, key=weights.__getitem__)[-len(evidence.actuators) :]
    focused = {signal: cost * (1 if signal in main else 0.02) for signal, cost in costs.items()}
    for effort, each_costs in product(EFFORTS, [costs] if focused == costs else [costs, focused]):
        if not (regulated := evidence.dynamics.regulate(each_costs, effort, random)):
            continue
        replays, wanted = regulated
        readings = readings_in(replays, [each.index for each in evidence.driven + evidence.outside])
        readings = [each for each in readings if each not in evidence.goals and each not in evidence.clocks]
        levels: list[Block] = [Proportional(signal) for signal in [*evidence.goals, *readings]]
        options = [levels + _dynamic_blocks(evidence, blend) for blend in BLENDS]
        _, full = min((_imitate(evidence, blocks, replays, wanted) for blocks in options), key=lambda pair: pair[0])
        yield from _with_integrals(full, evidence)
        yield _imitate(evidence, levels, replays, wanted)[1]


def _dynamic_blocks(evidence: Evidence, blend: float) -> list[Block]:
    """Return the blocks with memory that an imitation of the regulator may use."""
    blocks: list[Block] = [Rate(each, blend) for each in evidence.driven]
    for actuator in evidence.actuators:
        lags = {evidence.lag(actuator, signal) for signal in evidence.goals}
        blocks += [PendingCommands(actuator, lag) for lag in sorted(lags) if lag > 1]
        blocks += [CommandAverage(actuator, each) for each in (0.9, 0.4, 0.15)]
    return blocks


def _imitate(
    evidence: Evidence, blocks: Sequence[Block], replays: Sequence[Trajectory], wanted: np.ndarray
) -> tuple[float, Structure]:
    """Regress the `wanted` commands on a few of the blocks. Return the loss, penalised per term, and the structure."""
    columns = np.column_stack([np.concatenate([block.series(each) for each in replays]) for block in blocks])
    favour = np.array([1.3 if isinstance(b, Proportional) and b.signal in evidence.goals else 1.0 for b in blocks])
    structure, loss = evidence.blank(), 0.0
    for actuator in evidence.actuators:
        # Leave out the steps at which the wanted command is far beyond the bounds, since it is clipped anyway.
        excess = abs(wanted[:, actuator.index] - actuator.centre)
        rows = excess <= max(3 * actuator.reach, np.median(excess))
        target, nothing = wanted[rows, actuator.index], np.empty((rows.sum(), 0))
        most = min(max(MAX_TERMS // len(evidence.actuators), 2), 8)
        chosen = sorted(select(columns[rows], target, nothing, blocks, most=most, favour=favour, enough=0.02))
        (*gains, bias), left = fit(np.column_stack([columns[rows][:, chosen], np.ones(len(target))]), target)
        terms = {Term(actuator, blocks[place]): gain for place, gain in zip(chosen, gains, strict=True)}
        structure = structure.plus(terms, {actuator: bias - actuator.centre})
        loss += np.log(left.var() / (target.var() + 1e-300) + 0.02) + 0.1 * len(chosen)
    return loss, structure


def _with_integrals(structure: Structure, evidence: Evidence) -> Iterator[Structure]:
    """Yield the structure with a slow integral in each loop, then with a fast one, then unchanged."""
    loops = [
        pair for pair in _pairings(evidence)[0].items() if Term(pair[0], Proportional(pair[1][0])) in structure.gains
    ]
    for reset in RESETS if loops and evidence.goals else ():
        steps = max(reset * evidence.steps, 2)
        yield structure.plus(
            {
                Term(actuator, Integral(signal)): sign
                * abs(structure.gains[Term(actuator, Proportional(signal))])
                / steps
                for actuator, (signal, sign) in loops
            }
        )
    yield structure


def _pairings(evidence: Evidence) -> list[dict[Actuator, tuple[Signal, float]]]:
    """Return which signal each actuator should control, with its gain's sign. Without a model, return a few guesses."""
    signals: list[Signal] = [*evidence.goals] or [*evidence.driven]
    actuators = evidence.actuators
    if not signals:
        return [{}]
    if not evidence.dynamics:
        return [
            {each: (signals[(each.index + shift) % len(signals)], signs[each.index % 2]) for each in actuators}
            for shift in range(min(len(signals), 3))
            for signs in product((1.0, -1.0), repeat=min(len(actuators), 2))
        ]
    effects = np.array([[evidence.effect(each, signal) for signal in signals] for each in actuators])
    # The largest product of effects: for two loops, this is the pairing by relative gain.
    merits = np.log(abs(effects) + 1e-9) + np.log([evidence.goals.get(signal, 1.0) for signal in signals])
    places = merits.argmax(axis=1)
    rows, columns = linear_sum_assignment(merits, maximize=True)
    places[rows] = columns
    return [{a: (signals[p], -np.copysign(1, effects[a.index, p])) for a, p in zip(actuators, places, strict=True)}]


def _loops(evidence: Evidence) -> Iterator[Structure]:
    """Yield PI, PD and PID loops, one for each actuator. They take only the pairing and the signs from the model."""
    readings = {each.index: each for each in evidence.driven}
    for strength, pairing in product(STRENGTHS, _pairings(evidence)):
        for reset, lead in LOOP_TIMES if evidence.goals else [(math.inf, LEAD)]:
            gains = {}
            for actuator, (signal, sign) in pairing.items():
                gain = sign * strength * actuator.reach / evidence.spread(signal)
                damping = lead and gain * max(lead * evidence.steps, 1) * (-1 if isinstance(signal, Error) else 1)
                gains[Term(actuator, Proportional(signal))] = gain
                gains[Term(actuator, Integral(signal))] = gain / max(reset * evidence.steps, 2)
                gains[Term(actuator, Rate(readings[signal.index], 0.6))] = damping
            yield evidence.blank().plus(gains)


def _base_stocks(evidence: Evidence) -> Iterator[Structure]:
    """Yield base-stock policies, in which each actuator orders what its inventory position lacks of a target."""
    for factor in (1.1, 1.5, 0.8, 2.2, 0.5) if evidence.stocks else ():
        gains = {}
        for actuator, stock in evidence.stocks.items():
            target = rounded(factor * stock.target, stock.leeway)
            gains[
                Term(actuator, Proportional(replace(stock, target=target, leeway=abs(target) / 2 or stock.leeway)))
            ] = 1.0
        yield evidence.blank().plus(gains, {each: -each.centre for each in evidence.stocks})


def _relays(evidence: Evidence) -> Iterator[Structure]:
    """Yield on-off controllers with hysteresis, like a thermostat."""
    for band, pairing in product((0.15, 0.4, 0.05), _pairings(evidence)[:2] if evidence.goals else ()):
        gains, shifts = {}, {}
        for actuator, (signal, sign) in pairing.items():
            gains[Term(actuator, Latch(signal, 0.0, band * evidence.spread(signal)))] = 2 * sign * actuator.reach
            shifts[actuator] = -sign * actuator.reach
        yield evidence.blank().plus(gains, shifts)


def _resonant_loops(evidence: Evidence) -> Iterator[Structure]:
    """Yield proportional-resonant loops against a periodic disturbance, at each of a few phases."""
    pairing = _pairings(evidence)[0] if evidence.goals and evidence.dynamics else {}
    periods = {
        each: find_period([each.series(e.observations) for e in evidence.episodes]) for each, _ in pairing.values()
    }
    for shift in (0.8, 1.6, 2.4, 0.0, 3.1, 4.7) if any(periods.values()) else ():
        gains = {}
        for actuator, (signal, sign) in pairing.items():
            gain = gains[Term(actuator, Proportional(signal))] = sign * 0.2 * actuator.reach / evidence.spread(signal)
            if period := periods[signal]:
                gains[Term(actuator, Resonance(signal, period, shift))] = 4 * gain / period
        yield evidence.blank().plus(gains)


def _schedules(evidence: Evidence) -> Iterator[Structure]:
    """Yield commands that follow a cycle, or that switch on whether an outside signal is high or low."""
    growth = Growth(evidence, evidence.blank(), evidence.episodes)
    for move in growth.waves():
        yield from (growth.after([each]) for each in growth.sized(move, 1.5))
    references = {signal.reference for signal in evidence.goals if isinstance(signal, Error)}
    signals = [each for each in evidence.outside if each.index not in references and each not in evidence.clocks]
    for signal, actuator, sign in product(signals[:4], evidence.actuators, (-1, 1)):
        values = np.concatenate([signal.series(each.observations) for each in evidence.episodes])
        spread = evidence.spread(signal)
        low, high = (rounded(level, spread) for level in np.quantile(values, (0.3, 0.7)))
        gains = {
            Term(actuator, Threshold(signal, True, high, spread)): sign * actuator.reach,
            Term(actuator, Threshold(signal, False, low, spread)): -sign * actuator.reach,
        }
        yield evidence.blank().plus(gains)
        yield growth.after([Move(Term(actuator, Deviation(signal, SLOW_BLEND)), step=sign)])


def _random_feedback(evidence: Evidence, random: np.random.Generator) -> Structure:
    """Return feedback with random gains from a few of the readings, and half of the time from their rates too."""
    gains, has_rates = {}, random.random() < 0.5
    strength, lead = random.choice(STRENGTHS[:3]), 10 ** random.uniform(0, 1.5)
    for actuator in evidence.actuators:
        for place in sorted(random.permutation(len(evidence.driven))[: max(4 // len(evidence.actuators), 1)]):
            reading = evidence.driven[place]
            gain = strength * actuator.reach / evidence.spread(reading) * random.normal()
            gains[Term(actuator, Proportional(reading))] = gain
            gains[Term(actuator, Rate(reading, 0.8))] = gain * lead * has_rates
    return evidence.blank().plus(gains, {each: random.normal(0, each.reach / 4) for each in evidence.actuators})
