"""The compiled back end, which shares the episodes of a kernel among threads.

A user's kernel is used only after `checked_kernel` has compared it with the environment that it replaces.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from logging import getLogger
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError

from reflectrl.base.errors import InputError
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.table import TableForm
from reflectrl.rollouts.compiled.driver import LANE_WORDS, LANES, Kernel, compile_driver, open_generator
from reflectrl.rollouts.compiled.policies import CompiledPrograms, Spaces, disturbance_table, is_compilable, stack
from reflectrl.rollouts.episodes import Backend, Disturbances, EpisodeGrid, Episodes, Seeds, Trajectory
from reflectrl.rollouts.registry import UserKernel
from reflectrl.tasks.limits import Info, Signal
from reflectrl.tasks.task import Task

SOLO_STEPS = 16_000  # waking the other threads costs about as much as this many steps
STRETCH_STEPS = 1_000_000  # the steps between returns to Python, which is when Ctrl-C is noticed
SHARES_PER_THREAD = 16


class Compiled:
    """Plays episodes of a kernel. A call starts on one thread, and uses the others only if it turns out long."""

    name = "compiled"
    plays_faults = False

    def __init__(self, task: Task, kernel: Kernel, threads: int) -> None:
        self._kernel, self._threads, self._action = kernel, threads, task.action
        self._runners: SimpleQueue[ThreadRunner] = SimpleQueue()
        for _ in range(threads):
            self._runners.put(ThreadRunner(task, kernel))
        self._pool = ThreadPoolExecutor(threads)

    def accepts(self, policy: Policy) -> bool:
        return is_compilable(policy)

    def evaluate(
        self, policies: Sequence[Policy], seeds: Seeds, record: bool = False, disturbances: Disturbances = None
    ) -> list[Episodes | None]:
        if self._kernel.tabular:
            policies = [policy if policy.form.has_memory else _as_table(policy) for policy in policies]
        rows = np.require(np.atleast_2d(seeds), np.int64, ["C", "W"])  # one type of array, or Numba compiles again
        grid, codes = EpisodeGrid(policies, seeds, record), CompiledPrograms(policies)
        table, line_words = disturbance_table(policies, seeds, disturbances, self._action)
        inputs = (*stack(policies), codes.addresses, rows, table)

        def run(numbers: range, budget: float = np.inf) -> int:
            runner = self._runners.get()
            try:
                return runner.run(grid, inputs, (codes.memory_words, line_words), numbers, budget)
            finally:
                self._runners.put(runner)

        done = run(range(grid.size), SOLO_STEPS if self._threads > 1 else np.inf)
        if rest := range(done, grid.size):
            # The first `done` episodes took SOLO_STEPS, which gives an estimate of the others' length.
            share = min(max(done, len(rest) // (SHARES_PER_THREAD * self._threads)), done * STRETCH_STEPS // SOLO_STEPS)
            list(self._pool.map(run, (rest[start : start + share] for start in range(0, len(rest), share))))
        return grid.episodes()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class ThreadRunner:
    """One thread's compiled loop, random generator and scratch arrays."""

    def __init__(self, task: Task, kernel: Kernel) -> None:
        spaces = Spaces.of(task)
        self._drive = compile_driver(kernel.reset, kernel.step, spaces[:-2], kernel.tabular)
        self._task, self._bounds, self._shown = task, spaces[-2:], np.array(kernel.info_places, np.int64)
        self._constants, self._max_steps = kernel.constants, int(min(task.max_steps, kernel.horizon))
        self._size = task.observation.size
        self._rng, self._generator = open_generator()
        states, lanes = _padded_zeros(LANES, kernel.state_size), _padded_zeros(LANES, LANE_WORDS).view(np.int64)
        self._scratch = (
            states,
            lanes,
            _padded_zeros(LANES),
            _padded_zeros(self._size),
            _padded_zeros(task.action.size),
        )
        self._tape = np.empty((SOLO_STEPS, self._size + task.action.size + len(self._shown) + 1))

    def run(
        self, grid: EpisodeGrid, inputs: tuple[np.ndarray, ...], words: tuple[int, int], numbers: range, budget: float
    ) -> int:
        """Run these episodes, or as many as begin within `budget` steps. Return the number of the next episode.

        `words` are the sizes of an episode's memory and of its delay line.
        """
        first, units = numbers.start, _padded_zeros(inputs[0].shape[1])
        memories, lines = (_padded_zeros(LANES, each) for each in words)
        while first < numbers.stop:
            # Half the tape is kept for the episode that crosses the budget.
            steps = min(budget, len(self._tape) // 2 if grid.record else STRETCH_STEPS)
            reached = self._drive(
                first, numbers.stop, int(steps), grid.record, self._max_steps, *self._bounds, self._constants, *inputs,
                grid.returns, grid.lengths, grid.terminated,
                self._rng, self._generator, *self._scratch, units, memories, lines, self._shown, self._tape,
            )  # fmt: skip
            if reached == first:
                self._tape = np.empty((4 * len(self._tape), self._tape.shape[1]))
                continue
            if grid.record:
                self._read_tape(grid, first, reached)
            first = reached
            if budget < np.inf:
                break
        return first

    def _read_tape(self, grid: EpisodeGrid, first: int, stop: int) -> None:
        row, columns = 0, [*range(self._size + self._task.action.size), -1]
        for number, length in enumerate(grid.lengths[first:stop].tolist(), first):
            rows, info = self._tape[row : row + length + 1], None
            if len(self._shown):
                rows, info = rows[:, columns], self._info(rows[:, -1 - len(self._shown) : -1].T.copy())
            grid.keep(number, rows, self._size, info)
            row += length + 1

    def _info(self, shown: np.ndarray) -> Info:
        """Return an episode's `info`, from a row for each of the kernel's `info_places` that begins at the reset."""
        keys = self._task.info_keys
        info = Info(zip(keys, shown[:, 1:], strict=False))
        signals: list[Signal] = [("info", key) for key in keys]
        signals += [("action", place) for place in range(self._task.action.size)]
        info.at_reset = dict(zip(signals, shown[:, 0].tolist(), strict=True))
        return info


def _as_table(policy: Policy) -> Policy:
    """Return a policy without memory as a table of its action in every state."""
    observation, action = policy.form.observation, policy.form.action
    if choices := policy.form.choices:  # wrapped as `Policy.step` does, since compiled code checks no bounds
        return Policy(policy.form, (policy.params - choices.start) % len(choices) + choices.start)
    actions = [policy.step({}, observation.values_at(state))[0] for state in range(observation.combinations)]
    return Policy(TableForm(observation, action), actions)


def _padded_zeros(*shape: int) -> np.ndarray:
    """Return zeros with padding on both sides, so that two threads never write to one cache line."""
    return np.zeros(math.prod(shape) + 32)[16:-16].reshape(shape)


TRIAL_SCALES = (0.1, 1.0, 10.0)  # the scales of the random linear policies that test a kernel
TRIAL_SEEDS = (0, 1)
COMPARED_STEPS = 100  # only these first steps are compared, since an unstable system later amplifies rounding
TOLERANCE = 1e-6


def checked_kernel(registered: UserKernel, constants: np.ndarray, task: Task, reference: Backend) -> Kernel | None:
    """Compile a user's kernel and return it, or warn and return None if its episodes differ from `reference`'s."""
    observed, acted = task.observation.parts, task.action.parts
    one_action = len(acted) == 1 and (not acted[0].is_whole or task.action.kinds == ("discrete",))
    if len(observed) > 1 or observed[0].kind != "box" or not one_action:
        raise InputError("A kernel needs a Box observation, and a Discrete or float Box action. Remove the kernel.")
    if registered.state_size < task.observation.size:
        raise InputError(
            f"A kernel's state begins with the observation. Make state_size {task.observation.size} or more."
        )
    kernel = Kernel(_jit(registered.reset), _jit(registered.step), registered.state_size, constants)
    form, random = choose_form(task.observation, task.action), np.random.default_rng(0)
    policies = [Policy(form, random.normal(0, scale, form.size)) for scale in TRIAL_SCALES]
    try:
        with closing(Compiled(task, kernel, 1)) as backend:
            results = backend.evaluate(policies, TRIAL_SEEDS, record=True)
    except (NumbaError, IndexError) as error:
        raise InputError(f"The kernel of {task.name} does not run. Fix it or remove it.\n{error}") from None
    for got, wanted in zip(results, reference.evaluate(policies, TRIAL_SEEDS, record=True), strict=True):
        if difference := _difference(got, wanted, task.max_steps):
            getLogger(__name__).warning(f"The kernel of {task.name} is not used: {difference}.")
            return None
    return kernel


@cache
def _jit(function: Any) -> Any:
    # Unlike our driver, whose options it would inherit, a user's code may allocate.
    return numba.njit(getattr(function, "py_func", function), boundscheck=True, error_model="numpy", _nrt=True)


def _difference(got: Episodes | None, wanted: Episodes, max_steps: int) -> str | None:
    """Describe the first difference between the kernel's episodes and the environment's, or return None."""
    if got is None or wanted.failure:
        return wanted.failure or "it gave a number that is not finite"
    for seed, ours, theirs in zip(TRIAL_SEEDS, got.trajectories, wanted.trajectories, strict=True):
        if not theirs.terminated and len(theirs.rewards) < max_steps:
            return f"the environment truncates itself at step {len(theirs.rewards)}; make that --max-steps"
        for step, (our_step, their_step) in enumerate(zip(_steps(ours), _steps(theirs), strict=False)):
            for name, value in their_step.items():
                if not np.allclose(our_step[name], value, rtol=TOLERANCE, atol=TOLERANCE):
                    return f"at step {step} of seed {seed}, {name} is {our_step[name]} but should be {value}"
    return None


def _steps(trajectory: Trajectory) -> list[dict[str, Any]]:
    rewards, last = [0.0, *trajectory.rewards], len(trajectory.rewards)
    return [
        {
            "the observation": observation,
            "the reward": rewards[step],
            "terminated": trajectory.terminated and step == last,
        }
        for step, observation in enumerate(trajectory.observations[: COMPARED_STEPS + 1])
    ]
