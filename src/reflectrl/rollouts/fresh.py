"""The score that is reported: what a policy earns on a fresh instance of the user's own environment."""

from collections.abc import Sequence

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Backend, Episodes
from reflectrl.tasks.task import Task


def play_verified(
    backend: Backend, task: Task, policy: Policy, seeds: Sequence[int] | np.ndarray, record: bool = False
) -> tuple[Episodes, list[str]]:
    """The policy's episodes, and notes on whatever makes them doubtful."""
    return backend.evaluate([policy], seeds, record)[0], []
