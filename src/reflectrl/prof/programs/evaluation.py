"""Running a checked reward program on a batch of transitions: as machine code if it compiles, or else in Python."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from reflectrl.compiler.llvm import BatchCode
from reflectrl.compiler.lowering.program import NotCompilable
from reflectrl.compiler.lowering.reward import lower_reward
from reflectrl.prof.programs.subset import Rejection, check_program, entries_read
from reflectrl.prof.programs.tuning import tunable_constants
from reflectrl.programs.constants import replace_nodes
from reflectrl.programs.runtime.guards import METER, OverLimit
from reflectrl.programs.runtime.instrument import compile_guarded, describe_failure, guarded_namespace
from reflectrl.programs.state import remembers_globally
from reflectrl.programs.subset import OutsideSubset

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # obs, action and next_obs, each (entries, transitions)
CROSS_CHECKS = 100  # the number of transitions on which Python must agree with the machine code
MAX_WORDS = 32_768  # the most numbers that the machine code may keep on the stack


class Reward:
    """A reward program, ready to run. Every method raises `Rejection` if the program cannot be used."""

    def __init__(self, source: str) -> None:
        self._source, self._tree = source, check_program(source)
        self._code = compile_guarded(source)
        self.entries_read = entries_read(self._tree)
        self.is_compiled = True  # until the compiler refuses it, or its machine code fails or differs from Python
        # With its constants as parameters, a program is compiled once for all the trials that tune it.
        constants = tunable_constants(source)
        self._template = replace_nodes(source, [(node, f"__values__[{i}]") for i, node in enumerate(constants)])
        self._constants: list[Any] = [node.value for node in constants]

    def __call__(self, batch: Batch) -> np.ndarray:
        """Return the reward of each transition."""
        if self.is_compiled:
            code = _compile(self._template, tuple(map(len, batch)), len(self._constants))
            rewards = code(self._constants, [entry for part in batch for entry in part]) if code else None
            if rewards is not None:
                return rewards
            self.is_compiled = False
        return self._run_in_python(batch)

    def verify(self, batch: Batch, rewards: np.ndarray) -> bool:
        """Return whether plain Python gives these rewards too, on some of the transitions.

        The user will run reward.py in Python, so after a mismatch only Python is used. A program whose result depends
        on its earlier calls is rejected.
        """
        rows = [rewards.argmin(), rewards.argmax(), *np.linspace(0, len(rewards) - 1, CROSS_CHECKS, dtype=int)]
        obs, action, next_obs = (part[:, rows] for part in batch)
        plain = self._run_in_python((obs, action, next_obs))
        if remembers_globally(self._tree):
            afresh = [
                self._run_in_python((obs[:, [row]], action[:, [row]], next_obs[:, [row]])) for row in range(len(rows))
            ]
            if not np.array_equal(plain, np.concatenate(afresh), equal_nan=True):
                raise Rejection("the reward remembers earlier calls; make it depend on its three inputs alone")
        agrees = np.allclose(plain, rewards[rows], rtol=1e-3, atol=1e-4 * rewards.std())
        self.is_compiled &= agrees
        return agrees

    def _run_in_python(self, batch: Batch) -> np.ndarray:
        """Call the program on one transition at a time, within the limits of the guarded runtime."""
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


@lru_cache(maxsize=16)
def _compile(template: str, sizes: tuple[int, ...], constant_count: int) -> BatchCode | None:
    """Return the machine code of a reward, or None if only Python can run it."""
    try:
        program = lower_reward(template, sizes, constant_count)
    except NotCompilable:
        return None
    except OutsideSubset as error:
        raise Rejection(str(error)) from None
    fits = sum(each.size or 1 for each in program.variables) <= MAX_WORDS
    return BatchCode(program, sum(sizes)) if fits else None


def _one_number(reward: Callable[..., Any], transition: tuple[np.ndarray, ...]) -> float:
    result = METER.run(reward, *transition)
    if not isinstance(result, float | int | np.floating | np.integer | np.bool_):
        if not isinstance(result, np.ndarray):
            raise Rejection(f"reward returns {result!r:.60}; return a number on every path")
        if result.shape:
            raise Rejection(f"reward returns an array of shape {result.shape}; return one number")
    return float(result)
