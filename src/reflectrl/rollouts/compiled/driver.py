"""The one episode loop that every kernel runs in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from reflectrl.rollouts.compiled.jit import compile_closure
from reflectrl.rollouts.compiled.network import Spaces, respond
from reflectrl.rollouts.compiled.seeding import reseed

Reset = Callable[[Any, Any, np.random.Generator], None]  # (state, constants, rng)
Step = Callable[[Any, Any, Any, np.random.Generator], tuple[float, bool]]  # (state, action, constants, rng)


@dataclass(frozen=True)
class Kernel:
    """An environment as two functions that change a state vector, whose first entries are the observation."""

    reset: Reset
    step: Step  # returns (reward, terminated)
    state_size: int
    constants: Any = field(default_factory=lambda: np.empty(0))
    tabular: bool = False  # the last entry of the state is its number, and every policy is a table
    horizon: float = math.inf  # the environment's own limit on steps


@cache
def compile_driver(reset: Reset, step: Step, spaces: Spaces, tabular: bool) -> Any:
    def drive(  # type: ignore[no-untyped-def]
        first, stop, budget, record, max_steps, constants, params, hidden, seeds, returns, lengths,
        rng, memory, state, observation, units, action, tape,
    ):  # fmt: skip
        """Run episodes `first` to `stop`, or until `budget` steps are spent or the tape is full. Returns the next one.

        A row of the tape is an observation, an action and a reward. An episode's last row has `terminated` there.
        """
        row, (owner, place) = 0, divmod(first, len(seeds))
        for number in range(first, stop):
            weights, width = params[owner], hidden[owner]
            reseed(memory, np.uint64(seeds[place]))
            state[:] = 0.0
            reset(state, constants, rng)
            total, length, terminated = 0.0, 0, False
            while True:
                for entry in range(spaces.inputs):
                    observation[entry] = np.float32(state[entry]) if spaces.float32_observation else state[entry]
                if record:
                    if row == len(tape):
                        return number
                    for entry in range(spaces.inputs):
                        tape[row, entry] = observation[entry]
                    tape[row, -1] = terminated
                row += 1
                if terminated or length == max_steps:
                    break
                if tabular:
                    action[0] = weights[int(state[-1])]
                else:
                    respond(spaces, weights, width, observation, units, action)
                reward, terminated = step(state, action, constants, rng)
                total += reward
                length += 1
                if record:
                    for entry in range(len(spaces.low)):
                        tape[row - 1, spaces.inputs + entry] = action[entry]
                    tape[row - 1, -1] = reward
            for entry in range(spaces.inputs):
                total = total if math.isfinite(observation[entry]) else math.nan
            returns[number], lengths[number] = total, length
            if row >= budget:
                return number + 1
            owner, place = (owner, place + 1) if place + 1 < len(seeds) else (owner + 1, 0)
        return stop

    # A user's kernel is compiled afresh, since Numba freezes the globals it reads and we cannot see them change.
    ours = step.__module__.startswith("reflectrl.")
    return compile_closure(drive, f"{step.__module__} {step.__name__} {spaces}" if ours else None)
