"""Choosing the fastest back end that gives Gymnasium's answers for a task."""

from reflectrl.rollouts.episodes import Backend
from reflectrl.rollouts.stepping import InProcess
from reflectrl.tasks.task import Task


def open_backend(
    task: Task, *, workers: int | None = None, ray: str | None = None, episode_timeout: float = 600
) -> Backend:
    """The caller closes it."""
    if isinstance(task.source, str) and task.source.endswith("-v5") and not task.facts.kwargs:
        from reflectrl.rollouts.physics.rules import RULES

        if task.source in RULES:
            from reflectrl.rollouts.physics.backend import MujocoBatch

            return MujocoBatch(task, workers or 0)
    return InProcess(task)
