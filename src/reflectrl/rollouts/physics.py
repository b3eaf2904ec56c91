"""The MuJoCo back end, which plays many episodes of Gymnasium's v5 MuJoCo tasks in lockstep on `mujoco.batch`.

Between two steps, one compiled call scores all the episodes and chooses their actions. A task's rule, for its default
arguments, fills one simulation's observation and returns (reward, terminated). The arithmetic keeps Gymnasium's order
and precision, because these systems amplify the last bit.
"""

import copy
import ctypes
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.compiled.jit import compile_closure, inlined
from reflectrl.rollouts.compiled.policies import (
    CompiledPrograms,
    Spaces,
    disturb,
    disturbance_table,
    is_compilable,
    respond,
    run_program,
    stack,
)
from reflectrl.rollouts.episodes import Disturbances, EpisodeGrid, Episodes, Seeds
from reflectrl.tasks.task import Task

REACHER_FINGERTIP, REACHER_TARGET = 3 * 3, 4 * 3  # where these bodies start in the flattened xpos
ANT_TORSO = 1 * 3


class StepState(NamedTuple):
    """The state of one simulation just after a step."""

    qpos: np.ndarray
    qvel: np.ndarray
    places: np.ndarray  # x, y and z of each body or site
    constraint_forces: np.ndarray
    contact_forces: np.ndarray  # six on each body, for the rules in NEED_CONTACT_FORCES
    action: np.ndarray
    seconds: float  # the duration of the step
    last_x: np.ndarray  # the x of the step before, which `_speed` updates


Rule = Callable[[StepState, np.ndarray], tuple[float, bool]]


@inlined
def inverted_pendulum(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 0, math.inf)
    fallen = abs(now.qpos[1]) > 0.2
    return 0.0 if fallen else 1.0, fallen


@inlined
def inverted_double_pendulum(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    observation[0] = now.qpos[0]
    for hinge in (1, 2):
        observation[hinge], observation[2 + hinge] = math.sin(now.qpos[hinge]), math.cos(now.qpos[hinge])
    for joint in range(3):
        observation[5 + joint] = _clip(now.qvel[joint], 10.0)
    observation[8] = _clip(now.constraint_forces[0], 10.0)
    x, height = now.places[0], now.places[2]
    fallen = height <= 1
    distance_cost = 0.01 * x**2 + (height - 2) ** 2
    speed_cost = 1e-3 * now.qvel[1] ** 2 + 5e-3 * now.qvel[2] ** 2
    return (0.0 if fallen else 10.0) - distance_cost - speed_cost, fallen


@inlined
def reacher(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    for joint in range(2):
        observation[joint], observation[2 + joint] = math.cos(now.qpos[joint]), math.sin(now.qpos[joint])
        observation[4 + joint], observation[6 + joint] = now.qpos[2 + joint], now.qvel[joint]
    squared_distance = 0.0
    for axis in range(3):
        gap = now.places[REACHER_FINGERTIP + axis] - now.places[REACHER_TARGET + axis]
        squared_distance += gap * gap
        if axis < 2:
            observation[8 + axis] = gap
    return -math.sqrt(squared_distance) - _control_cost(now, 1.0), False


@inlined
def swimmer(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 2, math.inf)
    return _speed(now, now.qpos[0]) - _control_cost(now, 1e-4), False


@inlined
def half_cheetah(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 1, math.inf)
    return _speed(now, now.qpos[0]) - _control_cost(now, 0.1), False


@inlined
def hopper(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    healthy = now.qpos[1] > 0.7 and abs(now.qpos[2]) < 0.2
    for joint in range(len(now.qvel)):
        healthy = healthy and abs(now.qvel[joint]) < 100 and (joint < 2 or abs(now.qpos[joint]) < 100)
    return _run(now, observation, healthy)


@inlined
def walker(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    return _run(now, observation, 0.8 < now.qpos[1] < 2.0 and abs(now.qpos[2]) < 1.0)


@inlined
def ant(now: StepState, observation: np.ndarray) -> tuple[float, bool]:
    _observe_joints(now, observation, 2, math.inf)
    shown = len(now.qpos) - 2 + len(now.qvel)
    for entry in range(6, len(now.contact_forces)):  # the first body is the world
        observation[shown + entry - 6] = _clip(now.contact_forces[entry], 1.0)
    healthy = 0.2 <= now.qpos[2] <= 1.0
    costs = _control_cost(now, 0.5) + 5e-4 * _sum_of_squares(now.contact_forces, np.float64)
    return _speed(now, now.places[ANT_TORSO]) + (1.0 if healthy else 0.0) - costs, not healthy


@inlined
def _run(now: StepState, observation: np.ndarray, healthy: bool) -> tuple[float, bool]:
    """Apply the rule that Hopper and Walker2d share."""
    _observe_joints(now, observation, 1, 10.0)
    return _speed(now, now.qpos[0]) + (1.0 if healthy else 0.0) - _control_cost(now, 1e-3), not healthy


@inlined
def _observe_joints(now: StepState, observation: np.ndarray, skipped: int, top_speed: float) -> None:
    shown = len(now.qpos) - skipped
    for joint in range(shown):
        observation[joint] = now.qpos[skipped + joint]
    for joint in range(len(now.qvel)):
        observation[shown + joint] = _clip(now.qvel[joint], top_speed)


@inlined
def _speed(now: StepState, x: float) -> float:
    speed: float = (x - now.last_x[0]) / now.seconds
    now.last_x[0] = x
    return speed


@inlined
def _control_cost(now: StepState, weight: float) -> float:
    return float(np.float32(weight) * _sum_of_squares(now.action, np.float32))


@inlined
def _sum_of_squares(values: np.ndarray, real: Any) -> Any:
    """Sum the squares of values clipped to [-1, 1], in NumPy's order: eight running sums, then the remainder."""
    whole = len(values) // 8 * 8
    total = _four_sums(values[:whole], real) + _four_sums(values[4:whole], real)
    return _add_squares(total, values[whole:], real)


@inlined
def _four_sums(values: np.ndarray, real: Any) -> Any:
    first, second = _add_squares(real(0), values[0::8], real), _add_squares(real(0), values[1::8], real)
    third, fourth = _add_squares(real(0), values[2::8], real), _add_squares(real(0), values[3::8], real)
    return (first + second) + (third + fourth)


@inlined
def _add_squares(total: Any, values: np.ndarray, real: Any) -> Any:
    for value in values:
        clipped = real(_clip(value, 1.0))
        total += clipped * clipped
    return total


@inlined
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


# By the environment's entry point: the rule, and the field of MjData that `StepState.places` holds.
RULES: dict[str, tuple[Rule, str]] = {
    "gymnasium.envs.mujoco.inverted_pendulum_v5:InvertedPendulumEnv": (inverted_pendulum, "xpos"),
    "gymnasium.envs.mujoco.inverted_double_pendulum_v5:InvertedDoublePendulumEnv": (
        inverted_double_pendulum,
        "site_xpos",
    ),
    "gymnasium.envs.mujoco.reacher_v5:ReacherEnv": (reacher, "xpos"),
    "gymnasium.envs.mujoco.swimmer_v5:SwimmerEnv": (swimmer, "xpos"),
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": (half_cheetah, "xpos"),
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": (hopper, "xpos"),
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": (walker, "xpos"),
    "gymnasium.envs.mujoco.ant_v5:AntEnv": (ant, "xpos"),
}
NEED_CONTACT_FORCES = {ant}


# `mujoco.set_mjcb_time(None)` only puts the default timer back, so we go to the C library's variable.
TIMER = ctypes.c_void_p.in_dll(ctypes.CDLL(str(next(Path(mujoco.__file__).parent.glob("*mujoco.*")))), "mjcb_time")


class Simulations:
    """Many copies of an environment's physics, without the work that cannot change any bit of the result."""

    def __init__(self, environment: Any, count: int, threads: int, with_contact_forces: bool) -> None:
        model = _without_search_for_contacts(environment)
        self.batch = Batch(model, count, threads, persistent=with_contact_forces)
        self.contact_forces = np.zeros((count, 6 * model.nbody))  # MjData.cfrc_ext
        self._substeps, self._data = environment.frame_skip, mujoco.MjData(model)

    def step(self, sims: np.ndarray) -> None:
        """Advance these simulations by one environment step. A failure is left in the batch's status."""
        with suppress(SimulationError):
            self.batch.step(sims, self._substeps)
        if self.batch.persistent:
            # The batch cannot compute these, and a force sensor would read them at another stage of the integrator.
            forces = self._data.cfrc_ext.ravel()
            for sim in sims[self.batch.status[sims] == 0].tolist():
                mujoco.mj_rnePostConstraint(self.batch.model, self.batch.get_data(sim, self._data))
                self.contact_forces[sim] = forces


def _without_search_for_contacts(environment: Any) -> mujoco.MjModel:
    """Return the model without its search for contacts, if no geoms can touch, or only the floor."""
    model = copy.copy(environment.model)
    can_touch = (model.geom_contype[:, None] & model.geom_conaffinity) > 0
    if not can_touch.any():
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    elif can_touch[1:, 0].all() and not can_touch[:, 1:].any():
        return _with_floor_pairs(environment.fullpath)
    return model


def _with_floor_pairs(path: str) -> mujoco.MjModel:
    """Return the model with each geom paired with the floor, by MuJoCo's rules for mixing contact parameters."""
    spec = mujoco.MjSpec.from_file(path)
    spec.nstack, spec.memory = -1, 2**20  # ample for two contacts a geom; the default is 14 MB for each simulation
    for number, geom in enumerate(spec.geoms):
        geom.name = str(number)
    floor, *others = spec.geoms
    for geom in others:
        spec.add_pair(
            geomname1=floor.name,
            geomname2=geom.name,
            condim=max(floor.condim, geom.condim),
            margin=floor.margin + geom.margin,
            friction=np.maximum(floor.friction, geom.friction)[[0, 0, 1, 2, 2]],
            solref=(floor.solref + geom.solref) / 2,
            solimp=(floor.solimp + geom.solimp) / 2,
        )
    with warnings.catch_warnings(action="ignore"):  # Gymnasium has shown those of this file
        model = spec.compile()
    for mask in (model.geom_contype, model.geom_conaffinity, model.body_contype, model.body_conaffinity):
        mask[:] = 0
    return model


@contextmanager
def without_timers() -> Iterator[None]:
    """Turn off MuJoCo's profiler, which the Python bindings keep on, and which takes a quarter of a small step."""
    timer, TIMER.value = TIMER.value, None
    try:
        yield
    finally:
        TIMER.value = timer


WAVE = 256  # the number of episodes that start together
FIRST_TAPE_STEPS = 1024


class MujocoBatch:
    """Plays up to `WAVE` episodes at a time. `places` names the field of MjData whose positions the rule reads."""

    name = "mujoco"
    plays_faults = False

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
        # Rows as `EpisodeGrid.keep` reads them. Untouched pages cost nothing.
        self._tape = np.empty((WAVE, FIRST_TAPE_STEPS, task.observation.size + task.action.size + 1))

    def accepts(self, policy: Policy) -> bool:
        return is_compilable(policy)

    def evaluate(
        self, policies: Sequence[Policy], seeds: Seeds, record: bool = False, disturbances: Disturbances = None
    ) -> list[Episodes | None]:
        grid, (params, hidden), codes = (
            EpisodeGrid(policies, seeds, record),
            stack(policies),
            CompiledPrograms(policies),
        )
        disturbed = disturbance_table(policies, seeds, disturbances, self._task.action)
        with without_timers():
            for first in range(0, grid.size, WAVE):
                # Seed by seed, so that one reset serves many policies.
                places, owners = np.divmod(np.arange(first, min(first + WAVE, grid.size)), grid.policies)
                self._run_wave(grid, owners, places, params, hidden, codes, *disturbed)
        return grid.episodes()

    def _run_wave(
        self,
        grid: EpisodeGrid,
        owners: np.ndarray,
        places: np.ndarray,
        params: np.ndarray,
        hidden: np.ndarray,
        codes: CompiledPrograms,
        table: np.ndarray,
        line_words: int,
    ) -> None:
        """Play one batch of episodes to their ends, and write the results into `grid`."""
        numbers = owners * grid.width + places
        self._start(grid.seeds[owners, places])
        returns, lengths = np.empty(len(numbers)), np.empty(len(numbers), np.int64)
        terminated, last_x, units = np.zeros(len(numbers), bool), np.empty(len(numbers)), np.empty(hidden.max())
        stacked = owners, params, hidden, units, codes.addresses, np.zeros((len(numbers), codes.memory_words))
        disturbed = table[numbers] if len(table) else table, np.zeros((len(numbers), line_words))
        wave = (*self._fields, *stacked, *disturbed, last_x, returns, lengths, terminated)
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
        """Give each simulation the state that the environment's `reset` gives for its seed."""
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
    """Return the compiled function that runs between two physics steps, for one task."""

    def advance(  # type: ignore[no-untyped-def]
        running, count, step, last, seconds, tape, row,
        qpos, qvel, places, forces, ctrl, contacts, status, owners, params, hidden, units, addresses, memories,
        disturbances, lines, last_x, returns, lengths, terminated,
    ):  # fmt: skip
        """Score the last step and set the next controls. Keep unfinished episodes in `running`; return their count."""
        kept = 0
        for place in range(count):
            sim = running[place]
            observation = tape[sim, row]
            if step == 0:
                returns[sim], last_x[sim] = 0.0, qpos[sim, 0]
            else:
                now = StepState(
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
                if len(disturbances):
                    disturb(spaces, disturbances[sim], step, lines[sim], ctrl[sim])
                running[kept] = sim
                kept += not np.isnan(returns[sim])
        return kept

    return compile_closure(advance, f"{rule.__name__} {spaces}")
