"""What another process needs to make a task's environment. A payload is never stored."""

import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from reflectrl.errors import InputError
from reflectrl.runs.user_code import is_factory_reference, split_reference
from reflectrl.tasks.simulator.imports import own_modules

STOCK = ("gymnasium.envs.", "reflectrl.tasks.envs.")  # environments that we trust not to crash or hang
PROTOCOL = 4  # of pickles, which every supported Python reads


@dataclass(frozen=True)
class Payload:
    # Pickles of the source and of the ids registered here, the most faithful first. With `file`, the source is the
    # name of its factory. They are plain data unless the caller gave or registered Python objects.
    objects: list[bytes]
    file: str | None
    folder: str  # the working folder
    python: str | None
    sources: dict[str, Any] = field(default_factory=dict)  # the user's modules, as the first process read them

    def message(self, name: str, kwargs: dict[str, Any], max_steps: int | None) -> dict[str, Any]:
        return vars(self) | {"name": name, "kwargs": by_value(kwargs), "max_steps": max_steps}


def pack(source: Any, python: str | None) -> Payload:
    file = None
    if isinstance(source, str) and is_factory_reference(source):
        path, source = split_reference(source)
        file = str(path)
    if python:
        if not isinstance(source, str):
            raise InputError("Another interpreter cannot be given a Python object. Give a file.py:factory or an id.")
        return Payload([pickle.dumps((source, {}), PROTOCOL)], file, str(Path.cwd()), _interpreter(python))
    # The caller's own code goes by value: a script cannot be imported without running it, and another machine lacks
    # the files. Importing by name comes next, and doing without the caller's ids last.
    own = own_modules()
    specs = {name: _with_creator(spec, own) for name, spec in gym.registry.items()}
    objects = []
    for registry, modules in ((specs, own), (gym.registry, {}), ({}, own)):
        with suppress(InputError):
            objects.append(by_value((source, registry), modules))
    return Payload(objects or [by_value((source, {}))], file, str(Path.cwd()), None)


def by_value(thing: Any, modules: dict[str, ModuleType] | None = None) -> bytes:
    """A pickle that needs none of these modules: by default, none of the user's own."""
    try:
        with _pickled_by_value(own_modules() if modules is None else modules):
            pickled: bytes = cloudpickle.dumps(thing, PROTOCOL)
    except Exception as error:  # a user's object may raise anything
        raise InputError(f"It cannot be copied ({type(error).__name__}: {error}). Give a file.py:factory.") from None
    return pickled


def is_stock(source: Any) -> bool:
    """Whether `source` is an id that can name none of the user's code."""
    if not isinstance(source, str) or ":" in source or is_factory_reference(source):
        return False
    named = [spec for name, spec in gym.registry.items() if source in (name, name.rpartition("-v")[0])]
    return all(str(spec.entry_point).startswith(STOCK) for spec in named)


def _interpreter(python: str) -> str:
    found = shutil.which(Path(python).expanduser())
    if found is None:
        raise InputError(f"There is no interpreter {python}. Give --python a path such as .venv/bin/python.")
    return os.path.abspath(found)  # noqa: PTH100 (a virtual environment's is a link, which must not be followed)


def _with_creator(spec: EnvSpec, own: dict[str, ModuleType]) -> EnvSpec:
    if isinstance(spec.entry_point, str) and spec.entry_point.partition(":")[0] in ("__main__", *own):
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
