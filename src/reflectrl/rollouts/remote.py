"""Stepping an environment in its own process one step at a time, for rendering and for other libraries' learners."""

from typing import Any

import numpy as np

from reflectrl.base.errors import RunError
from reflectrl.tasks.simulator.stepping import SimulatorFault
from reflectrl.tasks.task import Task

STEP_SECONDS = 600


class RemoteEnvironment:
    """An environment whose observations and actions are flat vectors. A simulator's failure is a RunError."""

    def __init__(self, task: Task) -> None:
        self._name = task.name
        try:
            self._host = task.open(STEP_SECONDS, in_process=task.is_trusted)
        except SimulatorFault as fault:
            raise RunError(f"{self._name} failed: {fault}.") from None

    def reset(self, seed: int) -> np.ndarray:
        return np.asarray(self._call("reset", seed=seed))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        observation, reward, terminated, truncated = self._call("step", action=action)
        return observation, reward, terminated, truncated

    def render(self) -> tuple[np.ndarray | None, float | None]:
        """Return a frame, if the environment gives one, and its frames per second."""
        frame, rate = self._call("render")
        return frame, rate

    def close(self) -> None:
        self._host.close()

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            return self._host.call(method, **arguments)
        except SimulatorFault as fault:
            raise RunError(f"{self._name} failed: {fault}.") from None
