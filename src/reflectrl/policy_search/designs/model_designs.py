"""Design controllers on the plant's model, at no cost in episodes: paired PID loops, and an observer.

The probes are replayed on the model under each controller, and charged the fitted cost. Levenberg-Marquardt steps tune
a PID's gains, or an observer's design weights. Stepwise selection adds and drops linear terms, at a price for each.
"""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice, product
from typing import NamedTuple, cast

import numpy as np

from reflectrl.identification.loops import LoopMargins, Recordings, margins, replay
from reflectrl.identification.regression import RIDGE, TINY
from reflectrl.policy_search.designs.blocks import BLEND_RANGE, Integral, Proportional, Rate, Schedule
from reflectrl.policy_search.designs.constants import (
    FEW_ACTUATORS,
    ITERATIONS,
    MADE_UP_STEPS,
    PRICE,
    RATIO,
    SMALL,
    ladder,
)
from reflectrl.policy_search.designs.cost import Cost
from reflectrl.policy_search.designs.evidence import Evidence
from reflectrl.policy_search.designs.growth import RATE_BLEND, Growth
from reflectrl.policy_search.designs.observer import DECADE, Observer, Weight
from reflectrl.policy_search.designs.signals import Actuator, Error, Reading
from reflectrl.policy_search.designs.structure import UNWIND, UNWIND_RANGE, Structure, Term, own_constant
from reflectrl.policy_search.designs.writer import rounded
from reflectrl.programs.constants import fits
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.margins import Margins

MAX_REPLAYED = 40  # a limit of size: the episodes in a replay, times commands
# First gains (P, I times the horizon, D over it), each over the step response at a horizon. They are Skogestad's rules
# (2003) for a lag, an integrator and a double integrator, and an integral nearly alone for a resonance.
SHAPES = ((0.5, 0.5, 0.0), (0.5, 0.125, 0.0), (0.5, 0.0625, 0.625), (0.05, 0.2, 0.0))
HORIZONS = 8  # the horizons that are tried, from one step to half an episode (varied)
FIRST_WEIGHTS = 4  # the values of an observer's weights that are tried first, a decade apart (varied)
LOADS = 4  # the loads in a made-up episode, each of up to the inverse of this times the reach (varied)
MAX_OBSERVER = 24  # a limit of size, for its states and for its remembered commands; a larger observer cannot be read
MAX_WEIGHT = 1e4  # a limit of precision: with weights further apart, the Riccati equations are ill-conditioned
NUDGE = 1e-5  # a limit of precision: the finite difference
DAMPINGS, LENGTHS = (1e-4, 1e-2, 1.0), (0.3, 1.0, 2.5)  # the steps of Levenberg-Marquardt that are tried (varied)


@np.errstate(all="ignore")  # an unstable loop overflows, and then costs infinity
def model_designs(
    evidence: Evidence, required: Margins | None, cap: int | None, random: np.random.Generator
) -> list[tuple[Structure, str]]:
    """Return the designs, each with a sentence on its margins. If any has the `required` margins, all do.

    Each comes tuned for those margins and for half of them, or else for the default ones and for none. Real episodes
    then show how far to trust the model.
    """
    if not evidence.has_good_model or not evidence.pairings()[0]:
        return []
    asked = required or Margins(1, 0, 0)
    wider = required or replace(Margins(), offset=0)
    narrower = replace(asked, gain=math.sqrt(asked.gain), delay=asked.delay // 2)
    # A gain that varies scales the command's distance from some level, which the responses do not show.
    levels = [
        {
            Term(a, replace(cast(Schedule, block), pivot=a.levels[place % len(a.levels)])): gain
            for (a, block), gain in evidence.schedules.items()
        }
        for place in range(max((len(each.actuator.levels) for each in evidence.schedules), default=1))
    ]
    options = [Designer(evidence, wider, each, random) for each in levels]
    cautious = min(options, key=lambda each: each.costs([each.first_loops()])[0]) if options[1:] else options[0]
    tight = Designer(evidence, narrower, cautious.schedules, random)
    found: list[tuple[Structure, LoopMargins]] = []
    for structure in filter(None, (cautious.first_loops(), cautious.first_observer())):
        for designer in (cautious, tight):
            with suppress(ValueError):  # a singular matrix, where the model is poor
                structure = designer.selected(designer.tuned(structure), cap)
                design = _rounded(structure)
                if has := margins(tight.model, design.linear()):
                    found.append((design.plus(tight.schedules), has))
    kept = [
        (each, has)
        for each, has in found
        if min(has.high_gain, 1 / has.low_gain) >= asked.gain and has.delay >= asked.delay
    ]
    words = "On the model it is stable from {:.2g} to {:.2g} times the gain, or with a delay of {}."
    return [(each, words.format(*has)) for each, has in reversed(kept or found)]


class Knob(NamedTuple):
    """A number of a structure that is tuned. It moves by steps of `unit`, or by factors if it has `bounds`."""

    key: Hashable
    value: float
    unit: float = 1.0
    bounds: tuple[float, float] | None = None


class Designer:
    """Tunes linear structures on replays of the probes, half of which have a plant that is off by the margins."""

    def __init__(
        self, evidence: Evidence, asked: Margins, schedules: dict[Term, float], random: np.random.Generator
    ) -> None:
        """The designs are for commands before the `schedules`, which undo a gain that varies."""
        self.schedules = schedules
        assert evidence.model
        self._evidence, self._keeps_integrals = evidence, asked.offset > 0
        self._iterations = ITERATIONS if len(evidence.actuators) <= FEW_ACTUATORS else ITERATIONS // RATIO
        indices = [each.index for each in evidence.driven]
        self.model = replace(evidence.model, c=np.eye(evidence.observation.size)[:, indices] @ evidence.model.c)
        self._sizes = np.sqrt((np.vstack([outputs for _, outputs in evidence.responses]) ** 2).mean(axis=0))
        self._bounds = np.array([(each.low, each.high) for each in evidence.actuators]).T
        usable = [
            (mean, factor)
            for mean, factor, (commands, _) in zip(
                evidence.means, evidence.gain_factors, evidence.responses, strict=True
            )
            if len(commands) == evidence.steps and not mean.terminated
        ]
        if is_made_up := len(usable) < 2 or (evidence.is_open_loop and evidence.is_unstable):
            usable = [(self._loaded_at_rest(random), 1.0) for _ in range(ITERATIONS)]
        self._episodes, factors = zip(*usable[: max(MAX_REPLAYED // len(evidence.actuators), 1)], strict=True)
        cases = [case for off in ((asked.gain, 0), (1, asked.delay), (1 / asked.gain, 0)) for case in (off, (1, 0))]
        gains, delays = np.array([*islice(cycle(cases), len(factors))]).T
        pivots = np.zeros(len(evidence.actuators))
        for actuator, block in schedules:
            pivots[actuator.index] = cast(Schedule, block).pivot
        commands = [pivots + (e.actions - pivots) * evidence.plant_gains(e, schedules) for e in self._episodes]
        readings = np.stack([each.observations for each in self._episodes], axis=2)
        factors = np.clip(factors, 1 / Margins.gain**2, Margins.gain**2)
        self._recorded = Recordings(readings, np.stack(commands, axis=2), factors, gains, delays.astype(int))
        # Where the rewards show no cost or the plant fails, every reading matters, and the goals most.
        aimed = {each.index: each for each in evidence.goals}
        sizes = {
            aimed.get(each.index, each): size * (1 if each.index in aimed or not aimed else 1 / SMALL)
            for each, size in zip(evidence.driven, self._sizes, strict=True)
        }
        self._cost = (None if is_made_up else evidence.cost) or Cost.assumed(
            sizes, evidence.actuators, len(self.model.c)
        )

    def first_loops(self) -> Structure:
        """Return a PID loop for each actuator, each with the best of a grid of gains."""
        evidence, pairing = self._evidence, self._evidence.pairings()[0]
        options, blank = [], self._blank()
        for horizon, (p, i, d) in product(np.geomspace(1, max(evidence.steps / 2, 2), HORIZONS), SHAPES):
            gains = {}
            for actuator, (signal, _) in pairing.items():
                response = evidence.response(actuator, signal)[: self.model.delays[actuator.index] + round(horizon)]
                gain = -1 / (response[abs(response).argmax()] or math.inf)
                gains[Term(actuator, Proportional(signal))] = gain * p
                gains[Term(actuator, Integral(signal))] = gain * i / horizon
                rate = Term(actuator, Rate(Reading(signal.index), RATE_BLEND))
                gains[rate] = gain * d * horizon * (-1 if isinstance(signal, Error) else 1)
            options.append(
                replace(blank, gains=gains, values={**blank.values, UNWIND: max(1 / horizon, UNWIND_RANGE[0])})
            )
        costs = np.nan_to_num(self._cost.of(self._quantities(options)).sum(axis=(0, -1)), nan=np.inf)
        places = {signal.index: place for place, signal in enumerate(self._cost.goals)}
        moves, mixed = len(places), {}
        for term in options[0].gains:
            own = costs[[places[pairing[term.actuator][0].index], moves + term.actuator.index]].sum(axis=0)
            mixed[term] = options[own.argmin()].gains[term]
        best = options[costs.sum(axis=0).argmin()]
        return self._best([best, replace(best, gains=mixed)])

    def first_observer(self) -> Structure | None:
        """Return the observer with the best of a grid of weights, or None if it would be too large."""
        evidence, model = self._evidence, self._evidence.model
        assert model
        measured, reaches = (
            [each.index for each in evidence.driven],
            np.array([each.reach for each in evidence.actuators]),
        )
        goals = [each for each, weights in zip(self._cost.goals, self._cost.weights.T, strict=False) if weights.any()]
        size = max(len(model.a) + max(model.b.shape[1], len(measured)), (max(model.delays) + 1) * len(reaches) / 2)
        if size > MAX_OBSERVER or any(isinstance(each, Error) and each.reference in measured for each in goals):
            return None
        observer, blank = Observer(model, measured, goals, reaches, self._sizes), self._blank()
        weights = [observer.weights(*pair) for pair in product(ladder(RATIO, FIRST_WEIGHTS, DECADE), repeat=2)]
        return self._best([replace(blank, observer=observer, values={**blank.values, **each}) for each in weights])

    def tuned(self, structure: Structure) -> Structure:
        """Return the structure after Levenberg-Marquardt steps, until one gains too little."""
        for _ in range(self._iterations):
            knobs = self._knobs(structure)
            cost, slope, curvature = self._quadratic(structure, knobs)
            steps = [-np.linalg.solve(curvature + each * np.diag(np.diag(curvature)), slope) for each in DAMPINGS]
            options = [_moved(structure, knobs, length * step) for step, length in product(steps, LENGTHS)]
            costs = self.costs(options)
            structure = options[costs.argmin()] if costs.min() < cost else structure
            if not costs.min() < cost * (1 - PRICE / 2):
                break
        return structure

    def selected(self, structure: Structure, cap: int | None) -> Structure:
        """Return the structure after adding or dropping terms, one for each actuator at a time, while that pays.

        While it has more constants than `cap`, a term costs as much as the whole replay.
        """
        growth = Growth(self._evidence, structure, self._episodes)
        untried = {move.term: 0.0 for move in growth.linear() if isinstance(move.term, Term)} | dict(structure.gains)
        for _ in range(self._iterations):
            price = PRICE / len(structure.actuators) if cap is None or fits(structure.source, cap) else 1.0
            whole = replace(structure, gains=dict.fromkeys(untried, 0.0) | dict(structure.gains))
            knobs = self._knobs(whole)
            cost, slope, curvature = self._quadratic(whole, knobs)
            keys, used = [each.key for each in knobs], {each.key for each in self._knobs(structure)}
            is_used = np.array([key in used for key in keys])
            inverse = np.zeros_like(curvature)
            inverse[np.ix_(is_used, is_used)] = np.linalg.inv(curvature[np.ix_(is_used, is_used)])
            changes: dict[Actuator, tuple[float, Term, np.ndarray]] = {}
            for term in untried:
                at = keys.index(term)
                if term in used:  # the loss of dropping it once the others make up for it (Hassibi and Stork, 1993)
                    step = -inverse[at] / inverse[at, at] * knobs[at].value / knobs[at].unit
                    gain = price * cost - step @ curvature @ step / 4
                else:  # what it gains beyond the others; both estimates are doubled in its favour, and then tested
                    direction = np.eye(len(keys))[at] - inverse @ curvature[at]
                    gain = (direction @ slope) ** 2 / (direction @ curvature @ direction) - price * cost / 2
                    step = 0 * slope
                is_last = [each.block for each in structure.gains].count(term.block) == 1
                is_kept = self._keeps_integrals and isinstance(term.block, Integral) and term in used and is_last
                if gain > changes.get(term.actuator, (0.0,))[0] and not is_kept:
                    changes[term.actuator] = gain, term, step
            if not changes:
                break
            terms = {term for _, term, _ in changes.values()}
            moved = _moved(whole, knobs, np.asarray(sum(step for _, _, step in changes.values())))
            gains = {term: gain for term, gain in moved.gains.items() if (term in used) != (term in terms)}
            trial = self.tuned(replace(moved, gains=gains))
            added = len(gains) - len(structure.gains)
            if self.costs([trial])[0] < cost * (1 - price * added) and (
                cap is None or added < 0 or fits(trial.source, cap)
            ):
                structure = trial
            else:
                untried = {term: gain for term, gain in untried.items() if term not in terms}
        return structure

    def costs(self, structures: Sequence[Structure]) -> np.ndarray:
        """Return the cost of each structure's replays."""
        costs = self._cost.of(self._quantities(structures)).sum(axis=(0, 1, -1))
        return np.where(np.isfinite(costs), costs, np.inf)

    def _best(self, structures: Sequence[Structure]) -> Structure:
        return structures[int(self.costs(structures).argmin())]

    def _blank(self) -> Structure:
        blank = self._evidence.blank()
        return replace(blank, values=dict(zip(blank.actuators, self._recorded.commands.mean(axis=(0, 2)), strict=True)))

    def _quantities(self, structures: Sequence[Structure]) -> np.ndarray:
        """Return what the cost charges for [steps, quantities, structures, episodes]; NaN where a design fails."""
        matrices = {}
        for place, structure in enumerate(structures):
            with suppress(ValueError):  # a Riccati equation without a solution
                matrices[place] = structure.linear()
        quantities = np.full(
            (len(self._recorded.commands), self._cost.weights.shape[1], len(structures), len(self._episodes)), np.nan
        )
        if matrices:
            played = replay(self.model, self._recorded, [*matrices.values()], *self._bounds)
            quantities[:, :, [*matrices]] = self._cost.quantities(*(np.moveaxis(each, 0, 2) for each in played))
        return quantities

    def _quadratic(self, structure: Structure, knobs: Sequence[Knob]) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the cost, and its slope and Gauss-Newton curvature by the knobs."""
        nudged = [_moved(structure, knobs, each) for each in NUDGE * np.eye(len(knobs) + 1, len(knobs), -1)]
        quantities = np.nan_to_num(self._quantities(nudged))
        at, (square, above, below) = quantities[:, :, 0], self._cost.weights[:, :, None]
        jacobian = (np.moveaxis(quantities[:, :, 1:], 2, 0) - at).reshape(len(knobs), -1) / NUDGE
        cost, slopes = float(self._cost.of(at).sum()), 2 * square * at + np.where(at > 0, above, -below)
        # An absolute value has no curvature, so it gets that of a parabola which touches it there.
        curves = 2 * square + (above + below) / 2 / (abs(at) + abs(at).mean(axis=(0, 2), keepdims=True) / 2 + TINY)
        # A knob that hardly matters must not wander.
        ridge = np.diag([cost * PRICE * (SMALL if each.bounds else NUDGE) + TINY for each in knobs])
        curvature = (jacobian * curves.ravel()) @ jacobian.T
        return cost, jacobian @ slopes.ravel(), curvature + ridge + RIDGE * np.diag(np.diag(curvature))

    def _knobs(self, structure: Structure) -> list[Knob]:
        knobs = [Knob(each, structure.bias(each), each.reach) for each in structure.actuators]
        knobs += [
            Knob(key, value, bounds=(1 / MAX_WEIGHT, MAX_WEIGHT))
            for key, value in structure.values.items()
            if isinstance(key, Weight)
        ]
        for term, gain in structure.gains.items():
            knobs.append(
                Knob(
                    term,
                    gain,
                    abs(gain) or term.actuator.reach / (term.block.series(self._evidence.episodes[0]).std() or 1),
                )
            )
            key, name = own_constant(term.block)
            if name and gain:
                knobs.append(
                    Knob(
                        key,
                        getattr(structure.as_tuned(term.block), name),
                        bounds=BLEND_RANGE if name == "blend" else None,
                    )
                )
            if isinstance(term.block, Integral) and gain:
                knobs.append(Knob(UNWIND, structure.unwind, bounds=UNWIND_RANGE))
        return [*{each.key: each for each in knobs}.values()]

    def _loaded_at_rest(self, random: np.random.Generator) -> Trajectory:
        """Return a made-up episode at the probes' start, in which the commands cancel a load that changes in steps."""
        evidence, steps = self._evidence, min(self._evidence.max_steps, MADE_UP_STEPS)
        start = np.mean([each.observations[0] for each in evidence.episodes], axis=0)
        centres, reaches = np.array([(each.centre, each.reach) for each in evidence.actuators]).T
        loads = random.uniform(-1, 1, (LOADS, len(centres)))[np.arange(steps) * LOADS // steps] / LOADS
        return Trajectory(np.tile(start, (steps + 1, 1)), centres + reaches * loads, np.zeros(steps), False)


def _moved(structure: Structure, knobs: Sequence[Knob], steps: np.ndarray) -> Structure:
    """Return the structure with each knob moved by its step. A nudge may pass a bound, to find the slope."""
    gains, values = dict(structure.gains), dict(structure.values)
    for (key, value, unit, bounds), step in zip(knobs, steps.tolist(), strict=True):
        if not step and isinstance(key, Term):
            continue
        value = value * math.exp(min(max(step, -2), 2)) if bounds else value + unit * step
        value = min(max(value, bounds[0]), bounds[1]) if bounds and step != NUDGE else value
        if isinstance(key, Term):
            gains[key] = value
        else:
            values[key] = value
    return replace(structure, gains=gains, values=values)


def _rounded(structure: Structure) -> Structure:
    """Return the structure with five digits in each number, and in a bias five digits of the actuator's reach."""

    def short(key: Hashable, value: float) -> float:
        return rounded(value, key.reach / 1000) if isinstance(key, Actuator) else float(f"{value:.5g}")

    values = {key: short(key, value) for key, value in structure.values.items()}
    return replace(
        structure, values=values, gains={key: short(key, gain) for key, gain in structure.gains.items() if gain}
    )
