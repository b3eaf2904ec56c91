"""The one way to a back end, on this machine or on a cluster."""

from reflectrl.errors import InputError
from reflectrl.rollouts.routing import Routed, open_general, open_locally
from reflectrl.tasks.task import Task


def open_backend(
    task: Task, *, workers: int | None = None, ray: str | None = None, episode_timeout: float = 600
) -> Routed:
    """The caller closes it. `workers` counts threads, processes or Ray tasks; None means as many as pay."""
    if task.is_live and (ray or (workers or 1) > 1):
        raise InputError("An environment that already exists cannot be shared among workers. Pass its factory.")
    if not ray:
        return open_locally(task, workers, episode_timeout)
    from reflectrl.rollouts.cluster import Cluster

    general = open_general(task, 1, episode_timeout)
    return Routed(general, Cluster(general, ray, workers, episode_timeout))
