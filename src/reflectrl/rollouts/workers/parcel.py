"""Sending a task to another process of ours, here or on a cluster. Parcels are never stored."""

import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from reflectrl.rollouts.registry import USER_KERNELS
from reflectrl.runs.user_code import describe_exception, is_factory_reference, load_factory
from reflectrl.tasks.task import Task

ALWAYS_IMPORTED = ("reflectrl", "gymnasium", "numpy")  # even from a clone

Parcel = list[bytes]  # ways to get the task, the most faithful first


class Undeliverable(Exception):
    """The environment cannot be made in another process."""


def pack(task: Task) -> Parcel:
    """The task with the ids and kernels registered here.

    The user's own code goes by value: a script cannot be imported without running it, and another machine lacks the
    files. A task file is imported afresh where the very same file is found. Importing by name is the last resort.
    """
    own = _own_modules()
    specs = {name: _with_creator(spec, own) for name, spec in gym.registry.items()}
    ways = [(task, specs, own), (task, gym.registry, {})]
    if isinstance(task.source, str) and is_factory_reference(task.source):
        ways.insert(1, (replace(task, source=load_factory(task.source)), specs, own))
    parcel, reason = [], ""
    for sent, registry, by_value in ways:
        try:
            with _pickled_by_value(by_value):
                parcel.append(cloudpickle.dumps((sent, _file_contents(sent), registry, USER_KERNELS)))
        except Exception as error:  # a user's object may raise anything
            reason = f"{type(error).__name__}: {error}"
    if not parcel:
        raise Undeliverable(reason)
    return parcel


def unpack(parcel: Parcel) -> tuple[Task, Any]:
    """The task, and an environment that proves it can be made here."""
    warnings.filterwarnings("ignore", ".*Overriding environment")  # imports register the same ids again
    reasons = []
    for way in parcel:
        try:
            task, contents, registry, kernels = cloudpickle.loads(way)
            if _file_contents(task) != contents:
                raise Undeliverable(f"{task.source} differs from the file that the run started with")
            gym.registry.update(registry)
            USER_KERNELS.update(kernels)
            return task, task.make()
        except Exception as error:
            reasons.append(describe_exception(error))
    raise Undeliverable("; then ".join(dict.fromkeys(reasons)))


def _file_contents(task: Task) -> bytes | None:
    if isinstance(task.source, str) and is_factory_reference(task.source):
        return Path(task.source.rpartition(":")[0]).read_bytes()
    return None


def _own_modules() -> dict[str, ModuleType]:
    """The loaded Python files that no installed package holds."""
    own, standard_library = {}, sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        file = str(vars(module).get("__file__")) if type(module) is ModuleType else ""
        installed = "-packages" in file or file.startswith(standard_library) or name.split(".")[0] in ALWAYS_IMPORTED
        if name == "__main__" or (file.endswith(".py") and not installed and module.__name__ == name):
            own[name] = module
    return own


def _with_creator(spec: EnvSpec, own: dict[str, ModuleType]) -> EnvSpec:
    if isinstance(spec.entry_point, str) and spec.entry_point.partition(":")[0] in own:
        with suppress(AttributeError):  # it is registered but not defined, which matters only to those who make it
            creator: Any = load_env_creator(spec.entry_point)
            return replace(spec, entry_point=creator)
    return spec


@contextmanager
def _pickled_by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    added = modules.keys() - cloudpickle.list_registry_pickle_by_value() - {"__main__"}  # which always is
    for name in added:
        cloudpickle.register_pickle_by_value(modules[name])
    try:
        yield
    finally:
        for name in added:
            cloudpickle.unregister_pickle_by_value(modules[name])
