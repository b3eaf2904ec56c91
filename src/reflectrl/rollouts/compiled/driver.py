"""The one episode loop that every kernel runs in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from reflectrl.rollouts.compiled.jit import compile_closure, inlined
from reflectrl.rollouts.compiled.network import Spaces, respond
from reflectrl.rollouts.compiled.programs import run_program
from reflectrl.rollouts.compiled.seeding import GENERATOR_WORDS, reseed, restore, save

# Each step of an episode waits for the one before. Taking turns among a few episodes lets the processor overlap them.
LANES = 4
EPISODE, POLICY, LENGTH, GENERATOR = range(4)  # what a lane holds
LANE_WORDS = GENERATOR + GENERATOR_WORDS
IDLE = -1

Reset = Callable[[Any, Any, np.random.Generator], None]  # (state, constants, rng)
Step = Callable[[Any, Any, Any, np.random.Generator], tuple[float, bool]]  # (state, action, constants, rng)


@dataclass(frozen=True)
class Kernel:
    """An environment as two functions that change a state vector, whose first entries are the observation."""

    reset: Reset
    step: Step  # returns (reward, terminated)
    state_size: int
    constants: Any = field(default_factory=lambda: np.empty(0))
    tabular: bool = False  # the last entry of the state is its number, and a policy without memory is a table
    horizon: float = math.inf  # the environment's own limit on steps


@cache
def compile_driver(reset: Reset, step: Step, spaces: Spaces, tabular: bool) -> Any:
    def drive(  # type: ignore[no-untyped-def]
        first, stop, budget, record, max_steps, constants, params, hidden, addresses, seeds,
        returns, lengths, ended,
        rng, generator, states, lanes, totals, observation, action, units, memories, tape,
    ):  # fmt: skip
        """Run episodes `first` to `stop`, or until `budget` steps are spent or the tape is full. Returns the next one.

        A row of the tape is an observation, an action and a reward.
        """
        upcoming, row, busy, (owner, place) = first, 0, 0, divmod(first, seeds.shape[1])
        lanes[:, EPISODE] = IDLE
        while busy or (upcoming < stop and row < budget):
            for index in range(1 if record else LANES):
                lane, state, terminated = lanes[index], states[index], False
                if lane[EPISODE] != IDLE:
                    if addresses[lane[POLICY]]:
                        observe(spaces, state, observation)
                        owned = params[lane[POLICY]]
                        if not run_program(
                            spaces, addresses[lane[POLICY]], owned, observation, memories[index], action
                        ):
                            totals[index], terminated = math.nan, True
                    elif tabular:
                        action[0] = params[lane[POLICY], int(state[-1])]
                    else:
                        observe(spaces, state, observation)
                        respond(spaces, params[lane[POLICY]], hidden[lane[POLICY]], observation, units, action)
                    restore(generator, lane[GENERATOR:])
                    reward, terminated = (0.0, True) if terminated else step(state, action, constants, rng)
                    totals[index] += reward
                    lane[LENGTH] += 1
                    if record:
                        for entry in range(len(spaces.low)):
                            tape[row - 1, len(spaces.inputs) + entry] = action[entry]
                        tape[row - 1, -1] = reward
                elif upcoming < stop and row < budget:
                    lane[EPISODE], lane[POLICY], lane[LENGTH], totals[index] = upcoming, owner, 0, 0.0
                    reseed(generator, np.uint64(seeds[owner if len(seeds) > 1 else 0, place]))
                    state[:] = 0.0
                    memories[index, :] = 0.0
                    reset(state, constants, rng)
                    upcoming, busy = upcoming + 1, busy + 1
                    owner, place = (owner, place + 1) if place + 1 < seeds.shape[1] else (owner + 1, 0)
                else:
                    continue
                save(generator, lane[GENERATOR:])
                if record:
                    if row == len(tape):
                        return lane[EPISODE]
                    observe(spaces, state, tape[row])
                row += 1
                if terminated or lane[LENGTH] == max_steps:
                    for entry in range(len(spaces.inputs)):
                        totals[index] = totals[index] if math.isfinite(state[entry]) else math.nan
                    returns[lane[EPISODE]], lengths[lane[EPISODE]] = totals[index], lane[LENGTH]
                    ended[lane[EPISODE]] = terminated
                    lane[EPISODE], busy = IDLE, busy - 1
        return upcoming

    # A user's kernel is compiled afresh, since Numba freezes the globals it reads and we cannot see them change.
    ours = step.__module__.startswith("reflectrl.")
    return compile_closure(drive, f"{step.__module__} {step.__name__} {spaces}" if ours else None)


@inlined
def observe(spaces: Spaces, state: np.ndarray, observation: np.ndarray) -> None:
    for entry in range(len(spaces.inputs)):
        observation[entry] = np.float32(state[entry]) if spaces.float32_observation else state[entry]
