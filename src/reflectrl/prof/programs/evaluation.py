"""A checked reward, run on batches where that gives what Python gives, and otherwise one transition at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from reflectrl.prof.programs.functions import Rejection, Unsupported
from reflectrl.prof.programs.interpreter import run_program
from reflectrl.prof.programs.subset import check_program, entries_read
from reflectrl.programs.runtime.guards import METER, OverLimit
from reflectrl.programs.runtime.instrument import compile_guarded, describe_failure, guarded_namespace
from reflectrl.programs.state import remembers_globally

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # obs, action and next_obs, each (entries, transitions)
CROSS_CHECKS = 100


class Reward:
    """Every method raises `Rejection` for a program that cannot be used."""

    def __init__(self, source: str) -> None:
        self._source, self._tree = source, check_program(source)
        self._code = compile_guarded(source)
        self.entries_read = entries_read(self._tree)
        self.is_batched = True  # until a batch shows otherwise

    def __call__(self, batch: Batch) -> np.ndarray:
        if self.is_batched:
            with suppress(Unsupported):
                return run_program(self._tree, *batch)
            self.is_batched = False
        return self._one_by_one(batch)

    def verify(self, batch: Batch, rewards: np.ndarray) -> bool:
        """Whether a fresh Python gives these rewards too: reward.py will be run so. If not, batches are given up."""
        rows = [rewards.argmin(), rewards.argmax(), *np.linspace(0, len(rewards) - 1, CROSS_CHECKS, dtype=int)]
        obs, action, next_obs = (part[:, rows] for part in batch)
        plain = self._one_by_one((obs, action, next_obs))
        if remembers_globally(self._tree):
            afresh = [
                self._one_by_one((obs[:, [row]], action[:, [row]], next_obs[:, [row]])) for row in range(len(rows))
            ]
            if not np.array_equal(plain, np.concatenate(afresh), equal_nan=True):
                raise Rejection("the reward remembers earlier calls; make it depend on its three inputs alone")
        agrees = np.allclose(plain, rewards[rows], rtol=1e-3, atol=1e-4 * rewards.std())
        self.is_batched &= agrees
        return agrees

    def _one_by_one(self, batch: Batch) -> np.ndarray:
        inputs = [np.array(part.T, float, order="C") for part in batch]
        for part in inputs:
            part.flags.writeable = False
        names = guarded_namespace()
        try:
            with np.errstate(all="ignore"):
                METER.run(exec, self._code, names)
                return np.array([_one_number(names["reward"], transition) for transition in zip(*inputs, strict=True)])
        except Rejection:
            raise
        except (Exception, OverLimit) as error:
            raise Rejection(describe_failure(error, self._source)) from None


def _one_number(reward: Callable[..., Any], transition: tuple[np.ndarray, ...]) -> float:
    result = METER.run(reward, *transition)
    if not isinstance(result, float | int | np.floating | np.integer | np.bool_):
        if not isinstance(result, np.ndarray):
            raise Rejection(f"reward returns {result!r:.60}; return a number on every path")
        if result.shape:
            raise Rejection(f"reward returns an array of shape {result.shape}; return one number")
    return float(result)
