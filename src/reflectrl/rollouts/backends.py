"""Choosing the fastest back end that gives Gymnasium's answers for a task."""

from reflectrl.rollouts.episodes import Backend
from reflectrl.rollouts.stepping import InProcess
from reflectrl.tasks.task import Task


def open_backend(
    task: Task, *, workers: int | None = None, ray: str | None = None, episode_timeout: float = 600
) -> Backend:
    """The caller closes it."""
    return InProcess(task)
