"""The plain Gymnasium loop, which defines the answers that the faster back ends must give."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

import numpy as np

from reflectrl.errors import RunError
from reflectrl.policies.policy import Memory, Policy
from reflectrl.rollouts.episodes import Episodes, Trajectory, seed_rows
from reflectrl.runs.user_code import describe_exception
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import Task, is_live

RESET_SIGNATURE = "reset(self, *, seed=None, options=None) must return (observation, info)"
STEP_SIGNATURE = "step(self, action) must return (observation, reward, terminated, truncated, info)"


class EnvironmentFault(Exception):
    """The environment broke its contract."""


class PolicyFault(Exception):
    """The policy's own code raised."""


class InProcess:
    """One environment, stepped in this process. What it prints goes to stderr."""

    name = "gymnasium"

    def __init__(self, task: Task, environment: Any = None, on_episode: Callable[[], Any] = lambda: None) -> None:
        self._task, self._environment, self._on_episode = task, environment, on_episode

    def evaluate(
        self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool = False
    ) -> list[Episodes]:
        with redirect_stdout(sys.stderr):
            return [self._run(*pair, record) for pair in zip(policies, seed_rows(policies, seeds), strict=True)]

    def inspect(self, question: Callable[[Any, Task], Any]) -> Any:
        with redirect_stdout(sys.stderr):
            return question(self._made(), self._task)

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if not is_live(self._task.source) and hasattr(environment, "close"):
            with redirect_stdout(sys.stderr), suppress(Exception):  # its episodes stand, whatever happens now
                environment.close()

    def _made(self) -> Any:
        if self._environment is None:
            try:
                self._environment = self._task.make()
            except Exception as error:
                raise RunError(f"Making {self._task.name} failed with {describe_exception(error)}. Fix that.") from None
        return self._environment

    def _run(self, policy: Policy, seeds: np.ndarray, record: bool) -> Episodes:
        environment, max_steps = self._made(), self._task.max_steps
        returns, lengths, trajectories = np.empty(len(seeds)), np.empty(len(seeds), np.int64), []
        ended = np.zeros(len(seeds), bool)
        for place, seed in enumerate(seeds):
            self._on_episode()
            try:
                returns[place], lengths[place], ended[place], trajectory = _run_episode(
                    environment, policy, int(seed), max_steps, record, self._task.info_keys
                )
            except PolicyFault as fault:
                return Episodes.failed(f"{fault} (seed {seed})", by_policy=True)
            except EnvironmentFault as fault:
                return self._fail(f"{fault} (seed {seed})")
            except (Exception, SystemExit) as error:  # the user's code may raise anything
                return self._fail(f"the environment raised {describe_exception(error)} (seed {seed})")
            if trajectory:
                trajectories.append(trajectory)
        return Episodes(returns, lengths, trajectories, terminated=ended)

    def _fail(self, reason: str) -> Episodes:
        self.close()  # it may be broken for good, so the next policy gets a new one
        return Episodes.failed(reason)


def _run_episode(
    environment: Any, policy: Policy, seed: int, max_steps: int, record: bool, info_keys: Sequence[str]
) -> tuple[float, int, bool, Trajectory | None]:
    observation_layout, action_layout = policy.form.observation, policy.form.action
    values = _checked_values(observation_layout, _reset(environment, seed), 0)
    observations, actions, rewards, total = [values], [], [], 0.0
    memory: Memory = {}
    asked: dict[str, list[float]] = {key: [] for key in info_keys}
    for step in range(1, max_steps + 1):
        try:
            action = action_layout.element(policy.step(memory, values))
        except Exception as error:
            raise PolicyFault(str(error)) from None
        outcome = environment.step(action)
        if not isinstance(outcome, tuple | list) or len(outcome) != 5:
            raise EnvironmentFault(STEP_SIGNATURE)
        observation, reward, terminated, truncated, info = outcome
        values = _checked_values(observation_layout, observation, step)
        reward = _checked_reward(reward, step)
        total += reward
        if record:
            observations.append(values)
            actions.append(action_layout.values(action))
            rewards.append(reward)
            for key, column in asked.items():
                column.append(float(info[key]))
        if terminated or truncated:
            break
    if not record:
        return total, step, bool(terminated), None
    columns = {key: np.array(column) for key, column in asked.items()}
    path = Trajectory(np.array(observations), np.array(actions), np.array(rewards), bool(terminated), columns)
    return total, step, path.terminated, path


def _reset(environment: Any, seed: int) -> Any:
    try:
        outcome = environment.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise EnvironmentFault(f"{RESET_SIGNATURE}, and {STEP_SIGNATURE}") from None
    if not (isinstance(outcome, tuple | list) and len(outcome) == 2 and isinstance(outcome[1], dict)):
        raise EnvironmentFault(RESET_SIGNATURE)
    return outcome[0]


def _checked_values(layout: Layout, observation: Any, step: int) -> np.ndarray:
    try:
        values = layout.values(observation)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise EnvironmentFault(f"the observation at step {step} does not fit observation_space: {error!r}") from None
    if len(values) != layout.size:
        raise EnvironmentFault(
            f"the observation at step {step} has {len(values)} entries, but observation_space has {layout.size}"
        )
    valid = (values >= layout.low) & (values <= layout.high) if layout.combinations else np.isfinite(values)
    if not valid.all():
        entry = int(valid.argmin())
        raise EnvironmentFault(f"the observation '{layout.names[entry]}' is {values[entry]:g} at step {step}")
    return values


def _checked_reward(reward: Any, step: int) -> float:
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise EnvironmentFault(f"the reward at step {step} is a {type(reward).__name__}, not one number") from None
    if not math.isfinite(number):
        raise EnvironmentFault(f"the reward is {number} at step {step}")
    return number
