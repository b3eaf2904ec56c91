"""Choosing the fastest back end that gives Gymnasium's answers for a task. Each is imported only once it is chosen."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from logging import getLogger
from typing import Any

import gymnasium as gym
import numpy as np

from reflectrl.errors import InputError
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Backend, Episodes, seed_rows
from reflectrl.rollouts.registry import USER_KERNELS
from reflectrl.rollouts.stepping import InProcess
from reflectrl.rollouts.workers.parcel import Undeliverable
from reflectrl.rollouts.workers.pool import Workers
from reflectrl.tasks.task import Task, is_live

STOCK = ("gymnasium.envs.", "reflectrl.tasks.envs.")  # environments that we trust not to crash or hang
IDLE_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


class Routed:
    """A fast back end for the policies that it accepts, and the general one for the rest."""

    def __init__(self, fast: Any, general: Callable[[], Backend]) -> None:
        self.name, self._fast, self._open_general = fast.name, fast, general
        self._general: Backend | None = None

    def evaluate(
        self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool = False
    ) -> list[Episodes]:
        accepts = getattr(self._fast, "accepts", lambda policy: policy.form.kind != "program")
        accepted = np.array([accepts(policy) for policy in policies], bool)
        if accepted.all():
            return self._fast.evaluate(policies, seeds, record)
        self._general = self._general or self._open_general()
        rows, results = seed_rows(policies, seeds), dict[int, Episodes]()
        for backend, places in ((self._fast, np.flatnonzero(accepted)), (self._general, np.flatnonzero(~accepted))):
            if len(places):
                played = backend.evaluate([policies[place] for place in places], rows[places], record)
                results.update(zip(places.tolist(), played, strict=True))
        return [results[place] for place in range(len(policies))]

    def close(self) -> None:
        self._fast.close()
        if self._general:
            self._general.close()


def open_backend(
    task: Task, *, workers: int | None = None, ray: str | None = None, episode_timeout: float = 600
) -> Backend:
    """The caller closes it. `workers` counts threads, processes or Ray tasks; None means as many as pay."""
    if is_live(task.source):
        if ray or (workers or 1) > 1:
            raise InputError("An environment that already exists cannot be shared among workers. Pass its factory.")
        return InProcess(task)
    if ray:
        from reflectrl.rollouts.cluster import Cluster

        return Cluster(task, ray, workers, episode_timeout)
    spec = gym.registry.get(task.source) if isinstance(task.source, str) else None
    stock = spec is not None and str(spec.entry_point).startswith(STOCK)
    threads = min(workers or _cores(), _cores())
    if task.info_keys or task.ranges:
        return _general(task, workers, episode_timeout, stock)
    plain = spec and stock and not (task.facts.kwargs or spec.kwargs or spec.additional_wrappers)
    if spec and plain and (built_in := _built_in(task, str(spec.entry_point), threads)):
        return Routed(built_in, lambda: _general(task, workers, episode_timeout, stock))
    general = _general(task, workers, episode_timeout, stock)
    with ExitStack() as unless_kept:
        unless_kept.callback(general.close)
        if compiled := _compiled(task, general, threads):
            return Routed(compiled, lambda: _general(task, workers, episode_timeout, stock))
        unless_kept.pop_all()
    return general


def _built_in(task: Task, entry_point: str, threads: int) -> Backend | None:
    if entry_point.startswith("gymnasium.envs.mujoco."):
        from reflectrl.rollouts.physics.backend import MujocoBatch
        from reflectrl.rollouts.physics.rules import RULES

        return MujocoBatch(task, *RULES[entry_point], threads) if entry_point in RULES else None
    from reflectrl.rollouts.compiled.backend import Compiled
    from reflectrl.rollouts.compiled.kernels import KERNELS

    return Compiled(task, KERNELS[entry_point], threads) if entry_point in KERNELS else None


def _general(task: Task, workers: int | None, timeout: float, stock: bool) -> InProcess | Workers:
    limit = workers or _cores()
    if (stock and limit == 1) or os.name != "posix":
        return InProcess(task)
    try:
        return Workers(task, limit, timeout, eager=workers is not None, trusted=stock)
    except Undeliverable as error:
        getLogger(__name__).warning(
            f"{task.name} runs in this process, where a crash or a hang ends the run, because it cannot be made in "
            f"another: {error}. A file.py:factory that needs nothing from this process avoids that."
        )
        return InProcess(task)


def _compiled(task: Task, general: InProcess | Workers, threads: int) -> Backend | None:
    """The kernel of the environment's transition table, or the one that its author registered."""
    kernel = None
    if task.observation.combinations and task.action.kinds == ("discrete",):
        kernel = general.inspect(_table_kernel)
    if not kernel and USER_KERNELS and (found := general.inspect(_registered_class)):
        from reflectrl.rollouts.compiled.custom import checked_kernel

        name, constants = found
        registered = [kernel for owner, kernel in USER_KERNELS.items() if _full_name(owner) == name][-1]
        kernel = checked_kernel(registered, constants, task, general)
    if not kernel:
        return None
    from reflectrl.rollouts.compiled.backend import Compiled

    return Compiled(task, kernel, threads)


def _table_kernel(environment: Any, task: Task) -> Any:
    bare = _bare(environment, task)
    if not (hasattr(bare, "P") and hasattr(bare, "initial_state_distrib")):
        return None
    from reflectrl.rollouts.compiled.rules import read_table
    from reflectrl.rollouts.compiled.tables import table_kernel

    plain = read_table(bare, task.observation, task.action, task.max_steps)
    return plain and table_kernel(plain, task)


def _registered_class(environment: Any, task: Task) -> tuple[str, np.ndarray] | None:
    bare = _bare(environment, task)
    registered = USER_KERNELS.get(type(bare))
    if registered is None or (task.facts.kwargs and not registered.constants):
        return None
    return _full_name(type(bare)), np.array(registered.constants(bare) if registered.constants else (), np.float64)


def _bare(environment: Any, task: Task) -> Any:
    """The environment inside its wrappers, or None if a wrapper or a replaced method could change an episode."""
    if {"reset", "step"} & getattr(environment, "__dict__", {}).keys():
        return None
    if not isinstance(environment, gym.Wrapper):
        return environment
    idle_limit = type(environment) is gym.wrappers.TimeLimit and environment._max_episode_steps >= task.max_steps
    return _bare(environment.env, task) if idle_limit or type(environment) in IDLE_WRAPPERS else None


def _full_name(owner: type) -> str:
    return f"{owner.__module__}.{owner.__name__}"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
