"""The plain Gymnasium episode loop, with its disturbances. The faster back ends must reproduce its results.

A disturbance acts between the controller and the plant, with no change to either. A recorded episode holds the commands
that the controller sent and the plant's true observations. Limits therefore judge the controller and the plant, and
never a value that was made up here.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, fields
from functools import lru_cache
from types import CodeType
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from reflectrl.base.errors import describe_exception
from reflectrl.tasks.spaces import Layout


class Fault(NamedTuple):
    """One entry of the observation or action that is wrong from step `start` until before step `stop`."""

    entry: int
    start: int
    stop: int
    value: float | None = None  # None freezes the entry at the value that it had at `start`


@dataclass(frozen=True)
class Disturbance:
    """What is done to the loop in one episode. Steps count from 0.

    The plant receives `usual + gain * (sent[t - delay] - usual) + offset`, clipped to the actuator's range. The delay
    line starts full of the first command, so that it adds no kick of its own. `gain`, `usual` and `offset` are one
    number or one for each entry of the action, and act only on continuous commands.
    """

    gain: float | tuple[float, ...] = 1.0
    usual: float | tuple[float, ...] = 0.0
    delay: int = 0
    offset: float | tuple[float, ...] = 0.0
    offset_from: int = 0
    offset_until: float = math.inf  # the first step that is without the offset again
    noise: tuple[float, ...] = ()  # the standard deviation that is added to each reading, drawn from the episode's seed
    sensor: Fault | None = None
    actuator: Fault | None = None

    @property
    def is_simple(self) -> bool:
        """Whether it has only gain, delay and offset, which the compiled loops can play."""
        return not (self.noise or self.sensor or self.actuator)

    def by_entry(self, action: Layout) -> np.ndarray:
        """Return three rows, with the gain, the usual value and the offset of each entry of the action."""
        acts = continuous_commands(action)
        return np.array([np.where(acts, self.gain, 1.0), np.where(acts, self.usual, 0.0), acts * np.array(self.offset)])

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are set."""
        values = ((each.name, getattr(self, each.name), each.default) for each in fields(self))
        return {name: list(now) if isinstance(now, tuple) else now for name, now, unset in values if now != unset}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Disturbance:
        values: dict[str, Any] = {key: tuple(each) if isinstance(each, list) else each for key, each in stored.items()}
        values.update({role: Fault(*values[role]) for role in ("sensor", "actuator") if role in values})
        return cls(**values)


def continuous_commands(action: Layout) -> np.ndarray:
    """Return, for each entry of the action, whether it can take any value in a range."""
    is_float = np.array([not part.is_whole for part in action.parts for _ in range(part.size)])
    is_listed = np.array([bool(each) for each in action.allowed_values] or [False] * action.size)
    return np.asarray(is_float & ~is_listed & (action.low < action.high))


def usual_commands(trajectories: Sequence[Any]) -> tuple[float, ...]:
    """Return the mean of each command over these trajectories. A gain about it leaves the mean command as it was."""
    return tuple(np.concatenate([path.actions for path in trajectories]).mean(axis=0).tolist())


class DisturbedLoop:
    """The state of a disturbance during one episode. Call `sensed` and then `applied`, once for each step."""

    def __init__(self, disturbance: Disturbance, action: Layout, seed: int) -> None:
        self._disturbance, self._low, self._high = disturbance, action.low, action.high
        self._gain, self._usual, self._offset = disturbance.by_entry(action)
        self._type = np.float32 if all(part.dtype == "float32" for part in action.parts) else np.float64
        self._line: deque[np.ndarray] = deque(maxlen=disturbance.delay + 1)
        self._random = np.random.default_rng([seed, 1])  # a stream apart from the plant's own
        self._frozen: dict[str, float] = {}

    def sensed(self, step: int, values: np.ndarray) -> np.ndarray:
        """Return what the controller reads, given the plant's observation."""
        if self._disturbance.noise:
            values = values + self._random.standard_normal(len(values)) * self._disturbance.noise
        return self._with_fault("sensor", step, values)

    def applied(self, step: int, sent: np.ndarray) -> np.ndarray:
        """Return what the plant receives, given the controller's command."""
        self._line.append(np.asarray(sent, self._type).astype(float))  # rounded first, as in the compiled loops
        late = self._line[0]
        scaled = np.where(self._gain == 1, late, self._usual + self._gain * (late - self._usual))
        has_offset = self._disturbance.offset_from <= step < self._disturbance.offset_until
        shifted = scaled + self._offset if has_offset else scaled
        return self._with_fault("actuator", step, np.minimum(np.maximum(shifted, self._low), self._high))

    def _with_fault(self, role: str, step: int, values: np.ndarray) -> np.ndarray:
        fault = getattr(self._disturbance, role)
        if fault and fault.start <= step < fault.stop:
            values = values.copy()
            values[fault.entry] = self._frozen.setdefault(
                role, values[fault.entry] if fault.value is None else fault.value
            )
        return values


RESET_SIGNATURE = "reset(self, *, seed=None, options=None) must return (observation, info)"
STEP_SIGNATURE = "step(self, action) must return (observation, reward, terminated, truncated, info)"
LARGEST = 1e100  # the largest reward or observation: squares of larger numbers would soon overflow
END_OF_RUNTIME = "\n# End of the runtime.\n"  # ends the text that all programs' runners share, which is compiled once


class SimulatorFault(Exception):
    """The simulator failed, or returned something that Gymnasium's interface does not allow."""


class PolicyFault(Exception):
    """The policy's own code raised an exception."""


class Outcome(NamedTuple):
    """The result of one episode, as plain data that can be sent between processes."""

    total: float = math.nan
    length: int = 0
    terminated: bool = False
    # If recorded: the observations, actions, rewards and asked-for entries of info, and then what `reset`'s info gave
    # for those entries and for each command (NaN where it gave nothing).
    recording: Any = None
    failure: str | None = None
    culprit: str = "simulator"  # "simulator" or "policy"; "crash" or "hang" if the process was lost


class Stepper:
    """Steps an environment with flat vectors, and checks everything that it returns."""

    def __init__(self, environment: Any, observation: Layout, action: Layout, info_keys: Sequence[str]) -> None:
        self._environment, self._observation, self._action = environment, observation, action
        self._info_keys, self._steps = info_keys, 0

    def reset(self, seed: int) -> np.ndarray:
        self._steps = 0
        try:
            outcome = self._environment.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise SimulatorFault(f"{RESET_SIGNATURE}, and {STEP_SIGNATURE}") from None
        if not (isinstance(outcome, (tuple, list)) and len(outcome) == 2 and isinstance(outcome[1], dict)):
            raise SimulatorFault(RESET_SIGNATURE)
        self._at_reset = [_number(outcome[1].get(key)) for key in (*self._info_keys, *self._action.names)]
        return self._values(outcome[0])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        self._steps += 1
        outcome = self._environment.step(self._action.element(action))  # a copy, which it may change
        if not isinstance(outcome, (tuple, list)) or len(outcome) != 5:
            raise SimulatorFault(STEP_SIGNATURE)
        observation, reward, terminated, truncated, info = outcome
        return self._values(observation), self._reward(reward), bool(terminated), bool(truncated), info

    def play(
        self,
        policy: Callable[..., np.ndarray],
        seed: int,
        max_steps: int,
        record: bool,
        disturbance: Disturbance | None = None,
    ) -> Outcome:
        """Play one episode, with `policy(memory, values)` giving each action.

        A failure is not raised: it is returned in the outcome, together with the steps before it.
        """
        observations: list[np.ndarray] = []
        actions: list[np.ndarray] = []
        rewards: list[float] = []
        infos: list[list[float]] = []
        memory: dict[Any, Any] = {}
        loop = DisturbedLoop(disturbance, self._action, seed) if disturbance else None
        total, length, terminated, truncated, failure, culprit = 0.0, 0, False, False, None, "simulator"
        try:
            values = self.reset(seed)
            observations.append(values)
            while length < max_steps and not (terminated or truncated):
                try:
                    action = policy(memory, loop.sensed(length, values) if loop else values)
                except Exception as error:
                    raise PolicyFault(error) from None
                values, reward, terminated, truncated, info = self.step(
                    loop.applied(length, action) if loop else action
                )
                asked = [self._entry(info, key) for key in self._info_keys]
                total, length = total + reward, length + 1
                if record:
                    observations.append(values)
                    actions.append(action)
                    rewards.append(reward)
                    infos.append(asked)
        except PolicyFault as fault:
            failure, culprit = str(fault), "policy"
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            failure = describe_failure(error)
        recording = self._tape(observations, actions, rewards, infos) if record else None
        if failure is None:
            return Outcome(total, length, terminated, recording)
        return Outcome(math.nan, length, False, recording, f"{failure} (seed {seed})", culprit)

    def _tape(self, observations: Any, actions: Any, rewards: Any, infos: Any) -> list[np.ndarray] | None:
        if not observations:
            return None
        taken = self._action.as_held(np.array(actions, float).reshape(len(rewards), self._action.size))
        asked = np.array(infos, float).reshape(len(rewards), len(self._info_keys))
        return [np.array(observations), taken, np.array(rewards, float), asked, np.array(self._at_reset, float)]

    def _values(self, observation: Any) -> np.ndarray:
        layout, step = self._observation, self._steps
        try:
            values = layout.fitted_values(observation)
        except (KeyError, IndexError, TypeError) as error:
            raise SimulatorFault(f"the observation at step {step} does not fit observation_space: {error!r}") from None
        except ValueError as error:
            raise SimulatorFault(f"the observation at step {step} does not fit observation_space: {error}") from None
        if layout.combinations or not np.vdot(values, values) < LARGEST:  # one quick call clears nearly every step
            valid = (values >= layout.low) & (values <= layout.high) if layout.combinations else abs(values) < LARGEST
            if not valid.all():
                entry = int(valid.argmin())
                raise SimulatorFault(f"the observation '{layout.names[entry]}' is {values[entry]:g} at step {step}")
        return values

    def _reward(self, reward: Any) -> float:
        number = _number(reward)
        if number is None:
            raise SimulatorFault(f"the reward at step {self._steps} is a {type(reward).__name__}, not one number")
        if not abs(number) < LARGEST:
            raise SimulatorFault(f"the reward is {number:g} at step {self._steps}")
        return number

    def _entry(self, info: Any, key: str) -> float:
        entries = info if isinstance(info, dict) else {}
        number = _number(entries.get(key))
        if number is None:
            numbers = [str(name) for name, value in entries.items() if _number(value) is not None]
            raise SimulatorFault(
                f"the info of step {self._steps} has no number '{key}'; its numbers are: {', '.join(numbers) or 'none'}"
            )
        return number


def describe_failure(error: BaseException) -> str:
    """Return the reason for a failed episode, as a clause for a message."""
    return str(error) if isinstance(error, SimulatorFault) else f"the environment raised {describe_exception(error)}"


@lru_cache(maxsize=256)
def builder(runner: str) -> Callable[[np.ndarray], Callable[..., np.ndarray]]:
    """Execute a runner's source, and return the `build(params) -> step(memory, values)` that it defines."""
    namespace: dict[str, Any] = {}
    for part in runner.split(END_OF_RUNTIME):
        exec(_compiled(part), namespace)
    return namespace["build"]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<runner>", "exec")  # it inherits this file's `annotations`, so type hints are not evaluated


def _number(value: Any) -> float | None:
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        return None
