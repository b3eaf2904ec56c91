"""Choosing a back end: the fastest on this machine that reproduces Gymnasium's results, or a Ray cluster.

Each back end is imported only once it is chosen, because Numba, MuJoCo and Ray are slow to import.
"""

import os
import pickle
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import gymnasium as gym

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Disturbances, Episodes, Seeds, disturbance_rows, seed_rows
from reflectrl.rollouts.registry import USER_KERNELS, full_name
from reflectrl.rollouts.workers import Workers
from reflectrl.tasks.hosts import by_value
from reflectrl.tasks.linear import LINEAR
from reflectrl.tasks.task import Task

INSPECTION = "reflectrl.rollouts.inspection"


class RoutedBackend:
    """Sends each policy to the fast back end, if there is one that accepts it, and otherwise to the general one."""

    def __init__(self, general: Workers, fast: Any = None) -> None:
        self.general, self.fast, self.name = general, fast, (fast or general).name

    def evaluate(
        self, policies: Sequence[Policy], seeds: Seeds, record: bool = False, disturbances: Disturbances = None
    ) -> list[Episodes]:
        if self.fast is None:
            return self.general.evaluate(policies, seeds, record, disturbances)
        results: list[Any] = [None] * len(policies)
        places = [place for place, policy in enumerate(policies) if self.fast.accepts(policy)]
        if disturbances is not None and not self.fast.plays_faults:
            wanted = disturbance_rows(policies, seeds, disturbances)
            places = [place for place in places if all(each.is_simple for each in wanted[place] if each)]
        for backend in (self.fast, self.general):  # the fast one returns None for a policy that it cannot play
            if places:
                rows = seeds if len(places) == len(policies) else seed_rows(policies, seeds)[places]
                disturbed = None if disturbances is None else disturbance_rows(policies, seeds, disturbances)[places]
                played = backend.evaluate([policies[place] for place in places], rows, record, disturbed)
                for place, episodes in zip(places, played, strict=True):
                    results[place] = episodes
            places = [place for place, episodes in enumerate(results) if episodes is None]
        return results

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.general.close)
            if self.fast:
                self.fast.close()


def open_locally(task: Task, workers: int | None, timeout: float, sharing: Workers | None = None) -> RoutedBackend:
    """Open the general back end on this machine, together with a fast one if the task has one."""
    general = open_general(task, workers, timeout, sharing)
    with ExitStack() as unless_opened:
        unless_opened.callback(general.close)
        fast = _fast(task, general, min(workers or cores(), cores()))
        unless_opened.pop_all()
    return RoutedBackend(general, fast)


def open_general(
    task: Task, workers: int | None = None, timeout: float = 600, sharing: Workers | None = None
) -> Workers:
    """Open the back end that steps the task's own environment, and so can play any task and policy."""
    limit = (workers or cores()) if task.payload else 1
    in_process = task.payload is None or (task.is_trusted and (workers or 1) == 1)
    return Workers(task, limit, timeout, eager=workers is not None, in_process=in_process, sharing=sharing)


def cores() -> int:
    """Return the number of processor cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fast(task: Task, general: Workers, threads: int) -> Any:
    """Return a compiled or MuJoCo back end that reproduces the task, or None."""
    if task.ranges or task.facts.python or task.is_live or (task.info_keys and task.source != LINEAR):
        return None
    spec = gym.registry.get(str(task.source)) if task.is_trusted else None
    is_plain = spec and not (task.facts.kwargs or spec.kwargs or spec.additional_wrappers)
    if spec and is_plain and (built_in := _built_in(task, str(spec.entry_point), threads)):
        return built_in
    kernel = _linear_kernel(task) or _table_kernel(task, general) or _registered_kernel(task, general)
    if not kernel:
        return None
    from reflectrl.rollouts.compiled.backend import Compiled

    return Compiled(task, kernel, threads)


def _built_in(task: Task, entry_point: str, threads: int) -> Any:
    """Return the back end for one of the environments that we have a kernel or MuJoCo rule for, or None."""
    if entry_point.startswith("gymnasium.envs.mujoco."):
        from reflectrl.rollouts.physics import RULES, MujocoBatch

        return MujocoBatch(task, *RULES[entry_point], threads) if entry_point in RULES else None
    from reflectrl.rollouts.compiled.backend import Compiled
    from reflectrl.rollouts.compiled.kernels import KERNELS

    return Compiled(task, KERNELS[entry_point], threads) if entry_point in KERNELS else None


def _linear_kernel(task: Task) -> Any:
    """Return the kernel of a plant from transfer functions or a log, or None."""
    if task.source != LINEAR:
        return None
    from reflectrl.rollouts.compiled.linear import linear_kernel

    return linear_kernel(task)


def _table_kernel(task: Task, general: Workers) -> Any:
    """Return a kernel made from the environment's transition table, or None."""
    if not (task.observation.combinations and task.action.kinds == ("discrete",)):
        return None
    if (table := general.ask(f"{INSPECTION}:table_of", max_steps=task.max_steps)) is None:
        return None
    from reflectrl.rollouts.compiled.kernels import table_kernel

    return table_kernel(table, task)


def _registered_kernel(task: Task, general: Workers) -> Any:
    """Return the kernel that the user registered, in this process or the environment's, or None."""
    if task.is_trusted and not USER_KERNELS:
        return None
    callers = {full_name(owner): kernel for owner, kernel in USER_KERNELS.items()}
    found = None
    with suppress(InputError):  # a kernel that cannot be copied
        arguments = {"max_steps": task.max_steps, "callers": by_value(callers), "has_kwargs": bool(task.facts.kwargs)}
        found = general.ask(f"{INSPECTION}:kernel_of", **arguments)
    if found is None:
        return None
    from reflectrl.rollouts.compiled.backend import checked_kernel

    return checked_kernel(_unpickled(found[0]), found[1], task, general)


_unpickled = cache(pickle.loads)  # returns the same functions each time, so that they are compiled once


def open_backend(
    task: Task,
    *,
    workers: int | None = None,
    ray: str | None = None,
    episode_timeout: float = 600,
    sharing: RoutedBackend | None = None,
) -> RoutedBackend:
    """Open the back end for a task, on this machine or on the cluster at `ray`. The caller closes it.

    `workers` counts threads, processes or Ray tasks. With None, more are used when that saves time. `sharing` is
    the back end of another scenario of the task, with which this one takes turns with the same processes.
    """
    if task.is_live and (ray or (workers or 1) > 1):
        raise InputError("An environment that already exists cannot be shared among workers. Pass its factory.")
    other = sharing.general if sharing and task.payload else None
    if not ray:
        return open_locally(task, workers, episode_timeout, other)
    from reflectrl.rollouts.cluster import Cluster

    general = open_general(task, 1, episode_timeout, other)
    return RoutedBackend(general, Cluster(general, ray, workers, episode_timeout))
