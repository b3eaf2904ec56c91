"""An observer-based controller with integral action (LQG), designed from the plant's model and a few weights.

A Kalman filter estimates the plant's state and the loads on it. The feedback drives the state to where the goals are
met under those loads, which leaves no offset (Muske and Badgwell, 2002). Everything is measured from the
episode's first readings, as if the plant began at rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_discrete_are

from reflectrl.identification.loops import Controller
from reflectrl.identification.state_space import MAX_LAGS, StateSpace, kalman_gain
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.designs.signals import Error, Signal
from reflectrl.policy_search.designs.writer import Writer, number

MODEL_COMMENT = "the observer's model: the plant's modes, then the loads"  # it marks a program that has an observer
LEAST_SAVING = 0.05  # an observer is hard to read, so the search promises that it costs 5% less than a short program
HANDICAP = LEAST_SAVING / (1 - LEAST_SAVING)
DECADE = 10  # weights are tried and moved in powers of ten
EXACT = 1e6  # a limit of precision: the weight of the model's equations beside the goals, in solving for a steady state


class Weight(NamedTuple):
    """The key of a design weight. It is relative to the sizes of the probes' commands and responses."""

    name: str
    place: int = 0  # which command, goal or reading


# What each weight is the square root of: a cost in the regulator, or a variance in the filter.
GOAL, EFFORT, MOVES = "cost of an error", "cost of a command", "cost of a move"
LOAD, JITTER, DRIFT, NOISE = "change of a load", "noise on a command", "drift of a reading", "noise on a reading"


def has_observer(policy: Policy) -> bool:
    """Return whether this is a program with an observer that was designed here."""
    return MODEL_COMMENT in getattr(policy.form, "source", "")


@dataclass(frozen=True, eq=False)
class Observer:
    """The model from the commands to the `measured` observations, and the goals that the controller meets."""

    model: StateSpace
    measured: Sequence[int]
    goals: Sequence[Signal]
    reaches: np.ndarray  # the size of each command
    sizes: np.ndarray  # the size of each measured response

    def weights(self, regulator: float = 1.0, load: float = 1.0) -> dict[Weight, float]:
        """Return a first value of every weight. The first goal and the first reading set the scale, and have none."""
        commands, per_command = range(len(self.reaches)), {MOVES: regulator, EFFORT: regulator / 2}
        return {
            **{Weight(GOAL, index): 1.0 for index in range(1, len(self.goals))},
            **{Weight(name, index): value for name, value in per_command.items() for index in commands},
            **{Weight(LOAD, index): load for index in range(self._loads.shape[1])},
            **{Weight(NOISE, index): 1.0 for index in range(1, len(self.measured))},
            **{Weight(JITTER): load, Weight(DRIFT): load / DECADE},
        }

    def linear(self, controller: Controller, values: Mapping[Any, float], applied: np.ndarray) -> np.ndarray:
        """Return the feedback's signals. `applied` are the signals of that feedback after clipping."""
        a, b, c, gain, by_aim, by_state, by_sent = self._design(values)
        (estimate, next_estimate), (sent, next_sent) = controller.states(len(a)), controller.states(by_sent.shape[1])
        change = (controller.readings - controller.first)[self.measured]
        estimate = estimate + gain @ (change - c @ estimate)
        errors = [each.linear(controller) * (1 if isinstance(each, Error) else -1) for each in self.goals]
        next_sent[:] = np.vstack([applied, sent])[: len(sent)]
        next_estimate[:] = a @ estimate + b @ next_sent[self._arriving]
        return np.asarray(by_aim @ (errors + change[self._aimed]) - by_state @ estimate - by_sent @ sent)

    def write(self, writer: Writer, values: Mapping[Any, float]) -> str:
        """Write the matrices and the lines around the commands, and return the name of the feedback's array."""
        comments = {
            "A": MODEL_COMMENT,
            "B": "how the commands move them",
            "C": "how they show in the readings",
            "L": "the Kalman gain",
            "K_AIM": "feed-forward from the set points",
            "K_STATE": "feedback from the estimate",
            "K_SENT": "feedback from the latest commands",
        }
        matrices, count = self._design(values), len(self.reaches)
        a, b, c, gain, by_aim, by_state, by_sent = (
            writer.fixed(name, _array(matrix), words)
            for (name, words), matrix in zip(comments.items(), matrices, strict=True)
        )
        readings = writer.variable(
            "readings", "readings", f"@ = np.array([{', '.join(map(writer.reading, self.measured))}])"
        )
        first = writer.variable("first", "first", f'@ = memory.setdefault("@", {readings})')
        aims = [each.write_aim(writer) if isinstance(each, Error) else number(each.centre) for each in self.goals]
        aims = [f"{aim} - {first}[{place}]" for aim, place in zip(aims, self._aimed, strict=True)]
        sent = writer.variable("sent", "sent", f'@ = memory.get("@", np.zeros({matrices[-1].shape[1]}))')
        estimate = writer.variable(
            "estimate",
            "estimate",
            f'@ = memory.get("@", np.zeros({len(matrices[0])}))',
        )
        writer.lines.append(f"{estimate} = {estimate} + {gain} @ ({readings} - {first} - {c} @ {estimate})")
        feedback = writer.variable("feedback", "feedback")
        writer.lines.append(
            f"{feedback} = {by_aim} @ np.array([{', '.join(aims)}]) - {by_state} @ {estimate} - {by_sent} @ {sent}"
        )
        kept = f"np.concatenate([{feedback}, {sent}[:-{count}]])" if max(self.model.delays) else feedback
        arriving = f"np.array([{', '.join(f'{sent}[{place}]' for place in self._arriving)}])"
        writer.updates += [
            f'{sent} = memory["{sent}"] = {kept}',
            f'memory["{estimate}"] = {a} @ {estimate} + {b} @ {arriving}',
        ]
        return feedback

    @property
    def _aimed(self) -> list[int]:
        """The place of each goal's reading among the measured ones."""
        return [self.measured.index(each.index) for each in self.goals]

    @property
    def _arriving(self) -> list[int]:
        """The place of each command that now reaches the plant, among those sent, which are kept newest first."""
        return [delay * len(self.reaches) + index for index, delay in enumerate(self.model.delays)]

    def _design(self, values: Mapping[Any, float]) -> tuple[np.ndarray, ...]:
        """Return the results of `_estimator` and `_regulator` for these weights."""

        def weights(name: str, count: int = 1) -> tuple[float, ...]:
            return tuple(values.get(Weight(name, index), 1.0) for index in range(count))

        m, p = len(self.reaches), len(self.measured)
        estimator = _estimator(self, weights(LOAD, min(m, p)), weights(NOISE, p), *weights(JITTER), *weights(DRIFT))
        return *estimator, *_regulator(self, weights(GOAL, len(self.goals)), weights(MOVES, m), weights(EFFORT, m))

    @cached_property
    def _loads(self) -> np.ndarray:
        """How each load acts, as commands. There is one on each command, or as many as the readings can tell apart."""
        (p, _), reaches = self.model.c.shape, np.diag(self.reaches)
        if len(reaches) <= p:
            return reaches
        response = self.model.step_response(MAX_LAGS)[-1] @ reaches / self.sizes[:, None]
        return np.asarray(reaches @ np.linalg.svd(response)[2][:p].T)

    def _offsets(self) -> np.ndarray:
        """Return how offsets show in the readings. No offset needs a load for each reading, so some may need these."""
        order = sorted(range(len(self.measured)), key=lambda place: place not in self._aimed)
        return np.diag(self.sizes)[:, order[len(self.reaches) :]]


@lru_cache
def _estimator(observer: Observer, loads: Any, noises: Any, jitter: float, drift: float) -> tuple[np.ndarray, ...]:
    """Return the model with its loads and any offsets as further states, and its Kalman gain."""
    model, offsets, sizes = observer.model, observer._offsets(), observer.sizes
    (n, m), pushes, count = model.b.shape, model.b * observer.reaches, len(loads)
    a = block_diag(model.a, np.eye(count + offsets.shape[1]))
    a[:n, n : n + count] = model.b @ observer._loads
    b, c = np.vstack([model.b, np.zeros((len(a) - n, m))]), np.hstack([model.c, np.zeros((len(sizes), count)), offsets])
    shakes = np.hstack([jitter * pushes, drift * np.linalg.pinv(model.c / sizes[:, None])])
    process = block_diag(shakes, np.diag(loads), drift * np.eye(offsets.shape[1]))
    scaled = c / (sizes * noises)[:, None]
    return a, b, c, kalman_gain(a, scaled, process @ process.T, np.eye(len(c))) / (sizes * noises)


@lru_cache
def _regulator(observer: Observer, goals: Any, moves: Any, efforts: Any) -> tuple[np.ndarray, ...]:
    """Return the gains of the linear-quadratic regulator on the aims, the estimate and the commands sent."""
    model, reaches, aimed = observer.model, observer.reaches, observer._aimed
    (n, m), stages, pushes = model.b.shape, max(model.delays) + 1, model.b * reaches
    state, sent, command = np.split(np.eye(n + stages * m + m), [n, n + stages * m])
    later, scale = np.vstack([command, sent[:-m]]), np.diag(goals / observer.sizes[aimed])
    a, b = np.split(np.vstack([model.a @ state + pushes @ later[observer._arriving], later]), [-m], axis=1)
    costs = np.vstack(
        [scale @ model.c[aimed] @ state, np.diag(efforts) @ command, np.diag(moves) @ (command - sent[:m])]
    )
    q, s, r = costs[:, :-m].T @ costs[:, :-m], costs[:, :-m].T @ costs[:, -m:], costs[:, -m:].T @ costs[:, -m:]
    to_go = solve_discrete_are(a, b, q, r, s=s)
    gain = np.linalg.solve(r + b.T @ to_go @ b, b.T @ to_go @ a + s.T)

    # The steady state and command, and from them the feed-forward, for a push on the states and for each aim.
    equations = np.block(
        [[EXACT * (np.eye(n) - model.a), -EXACT * pushes], [scale @ model.c[aimed], np.zeros((len(aimed), m))]]
    )
    freedom = np.r_[np.ones(n), min(efforts) / np.array(efforts)]  # among spare commands, the cheap ones do the work
    steady = freedom[:, None] * np.linalg.pinv(equations * freedom) @ block_diag(EXACT * np.eye(n), scale)
    forward = steady[n:] + gain @ np.vstack([steady[:n], *[steady[n:]] * stages])
    by_state = np.hstack(
        [gain[:, :n], -forward[:, :n] @ model.b @ observer._loads, forward[:, n:] @ observer._offsets()[aimed]]
    )
    return tuple(reaches[:, None] * each for each in (forward[:, n:], by_state, gain[:, n:] / np.tile(reaches, stages)))


def _array(matrix: np.ndarray) -> str:
    """Return a matrix as program text, with a line for each row, and rounding errors written as zero."""
    kept = np.where(abs(matrix) > EXACT**-2 * abs(matrix).max(axis=1, keepdims=True), matrix, 0.0)
    rows = [f"[{', '.join(map(number, row))}]" for row in kept]
    return f"np.array([{rows[0]}])" if len(rows) == 1 else "np.array([\n    " + ",\n    ".join(rows) + ",\n])"
