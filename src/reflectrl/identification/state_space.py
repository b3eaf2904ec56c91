"""Fit a multivariable linear model to a plant's responses, in open or closed loop, stable or not.

Long ARX models are fitted by least squares, which works in closed loop too (Ljung, System Identification, 13.4).
Their impulse responses are reduced to state space (Juang and Pappa, 1985), and the smallest good model is kept.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy.linalg import schur, solve_discrete_are
from scipy.signal import lfilter
from scipy.special import fdtrc

from reflectrl.identification.regression import TINY, fit, lagged

# A response from rest: inputs [steps, m] and outputs [steps, p]. The outputs of a row do not yet show its inputs.
Record = tuple[np.ndarray, np.ndarray]

OUTPUT_LAGS = (2, 6)  # the past outputs in an ARX model (varied)
PREFILTERS = (0.0, 0.9)  # poles of a low-pass, since ARX alone favours high frequencies (Ljung, 14.4) (varied)
STEPS_PER_LAG = 3  # an ARX model looks back over at most one in this many steps of a record (varied)
ONSET = 0.1  # a dead time ends where an input's coefficients reach this share of their largest (varied)
TOLERANCE = 0.02  # the misfit that a smaller model may add (varied)
SIGNIFICANCE = 1e-4  # of the F-test: 5% shared among about 500 tests of readings, inputs and lags (Bonferroni)
# Limits of size: an ARX model's past inputs, and so its dead time; the columns of a matrix; the orders that are tried.
MAX_LAGS, MAX_COLUMNS, MAX_ORDERS = 48, 300, 16
HUGE = 1e30  # a limit of precision, which keeps an unstable response finite


@dataclass(frozen=True, eq=False)
class StateSpace:
    """The model `x' = a @ x + b @ u`, `y = c @ x`, in which input i acts after `delays[i]` more steps."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    delays: tuple[int, ...]
    misfit: float = 0.0  # the share of the fitted responses, in root mean square, that the model does not explain

    @cached_property
    def poles(self) -> np.ndarray:
        return np.asarray(np.linalg.eigvals(self.a))

    def unstable_poles(self, steps: int) -> int:
        """Return how many modes grow more than e-fold in this many steps. A fitted integrator does not."""
        return int((abs(self.poles) > 1 + 1 / steps).sum())

    def step_response(self, steps: int) -> np.ndarray:
        """Return the outputs [steps, p, m] after each step, when one input at a time rises by one of its own units."""
        state, response = np.zeros_like(self.b), []
        for step in range(steps):
            state = np.clip(self.a @ state + self.b * (step >= np.array(self.delays)), -HUGE, HUGE)
            response.append(self.c @ state)
        return np.array(response)

    def errors(self, records: Sequence[Record]) -> np.ndarray:
        """Return the outputs less the model's [steps, p, records], each over its output's root mean square.

        A stable model runs freely. An unstable one gets the weakest correction by the outputs that keeps it bounded.
        """
        steps, sizes = max(len(inputs) for inputs, _ in records), _sizes([outputs for _, outputs in records])
        drives, errors = np.zeros((steps, len(self.delays), len(records))), np.zeros((steps, len(sizes), len(records)))
        for place, (inputs, outputs) in enumerate(records):
            errors[: len(outputs), :, place] = outputs / sizes
            for index, delay in enumerate(self.delays):
                drives[delay : len(inputs), index, place] = inputs[: max(len(inputs) - delay, 0), index]
        c = self.c / sizes[:, None]
        correction = np.zeros_like(c.T)
        if self.unstable_poles(steps):
            correction = self.a @ kalman_gain(self.a, c, np.zeros_like(self.a), np.eye(len(c)))
        a, pushes = self.a - correction @ c, self.b @ drives + correction @ errors
        states = np.zeros_like(pushes)
        for step in range(1, steps):
            states[step] = a @ states[step - 1] + pushes[step - 1]
        is_recorded = np.arange(steps)[:, None, None] < [len(inputs) for inputs, _ in records]
        return np.asarray((errors - c @ states) * is_recorded)

    def input_effect(self, records: Sequence[Record], more: Sequence[np.ndarray]) -> np.ndarray:
        """Return what adding `more` to the records' inputs takes off their `errors`."""
        added = [(inputs + extra, outputs) for (inputs, outputs), extra in zip(records, more, strict=True)]
        return np.asarray(self.errors(records) - self.errors(added))

    def gain_factors(self, records: Sequence[Record]) -> np.ndarray:
        """Return for each record the factor on the model's gain that fits it best."""
        effects = self.input_effect(records, [inputs for inputs, _ in records])
        return np.asarray(1 + (effects * self.errors(records)).sum((0, 1)) / ((effects**2).sum((0, 1)) + TINY))


def kalman_gain(a: np.ndarray, c: np.ndarray, process: np.ndarray, sensors: np.ndarray) -> np.ndarray:
    """Return the steady gain L of the correction `x += L @ (y - c @ x)`, for these covariances of the noises."""
    covariance = solve_discrete_are(a.T, c.T, process, sensors)
    return np.asarray(np.linalg.solve(c @ covariance @ c.T + sensors, c @ covariance).T)


def responds(records: Sequence[Record], output: int) -> bool:
    """Return whether past inputs help to predict this output, by an F-test. The inputs must be random."""
    series = [outputs[:, [output]] for _, outputs in records]
    changes = np.concatenate([np.diff(each[:, 0]) for each in series])
    own = np.vstack([lagged(each[:-1], OUTPUT_LAGS[0], 0) for each in series])
    alone = (fit(own, changes)[1] ** 2).sum()
    for lags, index in product((*OUTPUT_LAGS, MAX_LAGS), range(records[0][0].shape[1])) if alone else ():
        past = np.vstack([lagged(inputs[:-1, [index]], lags, 0) for inputs, _ in records])
        left, freedom = (fit(np.hstack([own, past]), changes)[1] ** 2).sum(), len(changes) - lags - own.shape[1]
        if freedom > 0 and fdtrc(lags, freedom, (alone - left) / lags * freedom / (left + TINY)) < SIGNIFICANCE:
            return True
    return False


def fit_state_space(records: Sequence[Record]) -> StateSpace | None:
    """Return the smallest model that explains the records nearly as well as any, or None if none explains anything."""
    input_sizes, output_sizes = (_sizes(arrays) for arrays in zip(*records, strict=True))
    scaled = [(inputs / input_sizes, outputs / output_sizes) for inputs, outputs in records]
    steps, count = max(len(inputs) for inputs, _ in records), sum(outputs.size for _, outputs in records)
    losses: dict[StateSpace, float] = {}
    for output_lags, pole in product(OUTPUT_LAGS, PREFILTERS):
        for model in _reductions(*_arx(scaled, output_lags, pole), steps):
            with suppress(ValueError), np.errstate(all="ignore"):  # an unstable mode that no output shows
                if (misfit := float(np.sqrt((model.errors(scaled) ** 2).sum() / count))) < 1:
                    # The correction flatters an unstable model, so each unstable pole must halve the misfit.
                    losses[replace(model, misfit=misfit)] = misfit * 2 ** model.unstable_poles(steps)
    if not losses:
        return None
    good = [model for model, loss in losses.items() if loss <= min(losses.values()) + TOLERANCE]
    best = min(good, key=lambda model: (len(model.a), losses[model]))
    a, basis = schur(best.a)  # triangular, with the poles on its diagonal
    return replace(best, a=a, b=basis.T @ best.b / input_sizes, c=output_sizes[:, None] * best.c @ basis)


def _sizes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return each column's root mean square, or 1 if it is all zero."""
    sizes = np.sqrt((np.vstack(arrays) ** 2).mean(axis=0))
    return np.where(sizes, sizes, 1.0)


def _arx(records: Sequence[Record], output_lags: int, pole: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of the past outputs [p, lags * p] and of the past inputs [lags, p, m], newest first."""
    m, p = (each.shape[1] for each in records[0])
    lags = max(
        min(MAX_LAGS, MAX_COLUMNS // m, sum(len(each) for each, _ in records) // len(records) // STEPS_PER_LAG), 2
    )
    smooth = [[lfilter([1], [1, -pole], each, axis=0) for each in record] for record in records]
    past = np.vstack([np.hstack([lagged(y, output_lags, 0), lagged(u, lags, 0)])[:-1] for u, y in smooth])
    coefficients = fit(past, np.vstack([y[1:] for _, y in smooth]))[0]
    return coefficients[: output_lags * p].T, coefficients[output_lags * p :].reshape(lags, m, p).transpose(0, 2, 1)


def _reductions(by_output: np.ndarray, by_input: np.ndarray, steps: int) -> Iterator[StateSpace]:
    """Yield models of rising order that match the impulse response of an ARX model, with its dead times taken out."""
    lags, p, m = by_input.shape
    strengths = np.linalg.norm(by_input, axis=1)
    delays = (strengths >= ONSET * strengths.max(axis=0)).argmax(axis=0)
    rows = max(min(steps // 2, MAX_COLUMNS // 2 // max(p, m)), OUTPUT_LAGS[-1])
    companion = np.vstack([by_output, np.eye(by_output.shape[1])[:-p]])
    growth = max(abs(np.linalg.eigvals(companion)).max(), 1.0)  # divided out, or it would hide every other mode
    state, impulses = np.zeros((len(companion), m)), []
    for step in range(2 * rows + lags):
        state = companion @ state / growth
        state[:p] += by_input[step] / growth**step if step < lags else 0
        impulses.append(state[:p])
    shifted = np.array(impulses)[np.arange(2 * rows)[:, None] + delays, :, np.arange(m)] * growth ** delays[:, None]
    hankel = shifted[np.add.outer(np.arange(rows + 1), np.arange(rows))].transpose(0, 3, 1, 2).reshape(-1, rows * m)
    left, values, right = np.linalg.svd(hankel[:-p], full_matrices=False)
    most = min(OUTPUT_LAGS[-1] * (max(p, m) + 1), int((values > TOLERANCE**2 * values[0]).sum()))
    for order in np.unique(np.geomspace(1, most, MAX_ORDERS).round().astype(int)) if most else ():
        root, u, v = np.sqrt(values[:order]), left[:, :order], right[:order]
        a = growth * (u / root).T @ hankel[p:] @ (v.T / root)
        yield StateSpace(a, root[:, None] * v[:, :m], u[:p] * root, tuple(delays.tolist()))
