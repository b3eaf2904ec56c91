"""Episodes in lockstep on `mujoco.batch`. One compiled call between steps scores them all and chooses their actions."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mujoco
import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.compiled.jit import compile_closure
from reflectrl.rollouts.compiled.network import Spaces, respond, stack
from reflectrl.rollouts.compiled.programs import Codes, can_hold, run_program
from reflectrl.rollouts.episodes import Episodes
from reflectrl.rollouts.grid import Grid
from reflectrl.rollouts.physics.rules import NEED_CONTACT_FORCES, Moment, Rule
from reflectrl.rollouts.physics.simulations import Simulations, without_timers
from reflectrl.tasks.task import Task

WAVE = 256  # episodes that start together
FIRST_TAPE_STEPS = 1024


class MujocoBatch:
    name = "mujoco"

    def __init__(self, task: Task, rule: Rule, places: str, threads: int) -> None:
        self._task = task
        environment: Any = task.make().unwrapped
        self._environment = environment  # gives the start states
        self._simulations = Simulations(environment, WAVE, threads, rule in NEED_CONTACT_FORCES)
        self._batch = self._simulations.batch
        self._advance = _compile(rule, Spaces.of(task))
        names = ("qpos", "qvel", places, "qfrc_constraint", "ctrl")
        bound = [self._batch.bind(name).reshape(WAVE, -1) for name in names]
        self._fields = (*bound, self._simulations.contact_forces, self._batch.status)
        # Rows as `Grid.keep` reads them. Untouched pages cost nothing.
        self._tape = np.empty((WAVE, FIRST_TAPE_STEPS, task.observation.size + task.action.size + 1))

    def accepts(self, policy: Policy) -> bool:
        return can_hold(policy)

    def evaluate(
        self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool = False
    ) -> list[Episodes | None]:
        grid, (params, hidden), codes = Grid(policies, seeds, record), stack(policies), Codes(policies)
        with without_timers():
            for first in range(0, grid.size, WAVE):
                # Seed by seed, so that one reset serves many policies.
                places, owners = np.divmod(np.arange(first, min(first + WAVE, grid.size)), grid.policies)
                self._run_wave(grid, owners, places, params, hidden, codes)
        return grid.episodes()

    def _run_wave(
        self, grid: Grid, owners: np.ndarray, places: np.ndarray, params: np.ndarray, hidden: np.ndarray, codes: Codes
    ) -> None:
        numbers = owners * grid.width + places
        self._start(grid.seeds[owners, places])
        returns, lengths = np.empty(len(numbers)), np.empty(len(numbers), np.int64)
        terminated, last_x, units = np.zeros(len(numbers), bool), np.empty(len(numbers)), np.empty(hidden.max())
        stacked = owners, params, hidden, units, codes.addresses, np.zeros((len(numbers), codes.memory_words))
        wave = (*self._fields, *stacked, last_x, returns, lengths, terminated)
        running, count = np.arange(len(numbers), dtype=np.int32), len(numbers)
        max_steps, seconds = self._task.max_steps, self._environment.dt
        for step in range(max_steps + 1):
            if grid.record and step == self._tape.shape[1]:
                self._lengthen_tape(len(numbers))
            row = step if grid.record else 0
            count = self._advance(running, count, step, step == max_steps, seconds, self._tape, row, *wave)
            if not count:
                break
            self._simulations.step(running[:count])
        grid.returns[numbers], grid.lengths[numbers], grid.terminated[numbers] = returns, lengths, terminated
        if grid.record:
            for sim, number in enumerate(numbers.tolist()):
                rows = self._tape[sim, : lengths[sim] + 1]
                grid.keep(number, rows, self._task.observation.size)

    def _start(self, seeds: np.ndarray) -> None:
        environment, (distinct, copies) = self._environment, np.unique(seeds, return_inverse=True)
        observations = np.empty((len(distinct), self._task.observation.size))
        states = np.empty((len(distinct), self._batch.nstate))
        for place, seed in enumerate(distinct.tolist()):
            observations[place] = environment.reset(seed=seed)[0]
            mujoco.mj_getState(environment.model, environment.data, states[place], mujoco.mjtState.mjSTATE_INTEGRATION)
        self._batch.state[: len(seeds)] = states[copies]
        self._tape[: len(seeds), 0, : observations.shape[1]] = observations[copies]

    def _lengthen_tape(self, used: int) -> None:
        tape, (_, steps, width) = self._tape, self._tape.shape
        self._tape = np.empty((WAVE, 2 * steps, width))
        self._tape[:used, :steps] = tape[:used]

    def close(self) -> None:
        self._environment.close()


@cache
def _compile(rule: Rule, spaces: Spaces) -> Any:
    def advance(  # type: ignore[no-untyped-def]
        running, count, step, last, seconds, tape, row,
        qpos, qvel, places, forces, ctrl, contacts, status, owners, params, hidden, units, addresses, memories,
        last_x, returns, lengths, terminated,
    ):  # fmt: skip
        """Score the step just taken and set the next controls. Keeps in `running` those that go on, and counts them."""
        kept = 0
        for place in range(count):
            sim = running[place]
            observation = tape[sim, row]
            if step == 0:
                returns[sim], last_x[sim] = 0.0, qpos[sim, 0]
            else:
                now = Moment(
                    qpos[sim], qvel[sim], places[sim], forces[sim], contacts[sim], ctrl[sim], seconds, last_x[sim:]
                )
                reward, terminated[sim] = rule(now, observation)
                tape[sim, max(row - 1, 0), -1] = reward
                returns[sim] += np.nan if status[sim] else reward
            lengths[sim] = step
            if not (last or terminated[sim] or np.isnan(returns[sim])):
                action, owner = tape[sim, row, len(spaces.inputs) :], owners[sim]
                if not addresses[owner]:
                    respond(spaces, params[owner], hidden[owner], observation, units, action)
                elif not run_program(spaces, addresses[owner], params[owner], observation, memories[sim], action):
                    returns[sim] = np.nan
                for entry in range(len(spaces.outputs)):
                    ctrl[sim, entry] = action[entry]
                    if np.isnan(action[entry]):  # MuJoCo would warn, and carry on without it
                        returns[sim] = np.nan
                running[kept] = sim
                kept += not np.isnan(returns[sim])
        return kept

    return compile_closure(advance, f"{rule.__name__} {spaces}")
