"""Makes an environment from an id, a factory or the user's file, whether it was written for Gymnasium or for Gym.

The user's code is imported as `python sim.py` would do it, and every process of a run gets the same code.
"""

from __future__ import annotations

import importlib
import inspect
import os
import random
import re
import sys
import sysconfig
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Callable

import numpy as np

import reflectrl
from reflectrl.base.errors import InputError, describe_exception, nearest
from reflectrl.runs.credentials import with_keys
from reflectrl.tasks.spaces import is_gym


class OldGym:
    """Adapts an environment written for any version of Gym to Gymnasium's interface."""

    def __init__(self, env: Any, innermost: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset_takes_seed = "seed" in inspect.signature(innermost.reset).parameters

    def reset(self, seed: int) -> Any:
        # Many simulators written for the old Gym draw from the global generators.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if self._reset_takes_seed:
            outcome = self.env.reset(seed=seed)
        else:
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            outcome = self.env.reset()
        has_info = isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict)
        return outcome if has_info else (outcome, {})

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if len(outcome) != 4:
            return outcome
        observation, reward, done, info = outcome
        truncated = isinstance(info, dict) and info.get("TimeLimit.truncated", False)
        return observation, reward, done and not truncated, truncated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


REQUIRED = ("observation_space", "action_space", "reset", "step")


class UnknownId(InputError):
    """No environment is registered under the id."""


class EnvironmentCreationError(InputError):
    """The user's code raised while making the environment. The cause may be temporary, such as a server being down."""


def make(source: Any, kwargs: dict[str, Any], max_steps: int | None, name: str, adapt_any: bool = False) -> Any:
    """Make the environment of an id or a factory, and adapt it if it was written for Gym.

    With `adapt_any`, every environment that does not derive from a Gymnasium class is adapted.
    """
    kwargs = with_keys(kwargs)
    try:
        environment = _from_id(source, kwargs, max_steps) if isinstance(source, str) else source(**kwargs)
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        if is_gym(error, "DeprecatedEnv"):
            raise InputError(str(error)) from None
        if is_gym(error, "UnregisteredEnv") and isinstance(source, str):
            raise UnknownId(f"There is no task '{source}'. {error}") from None
        raise EnvironmentCreationError(
            f"Making {name} failed with {describe_exception(error)}. Check it and its kwargs."
        ) from error
    for attribute in REQUIRED:
        if getattr(environment, attribute, None) is None:
            raise InputError(
                f"{name} gave a {type(environment).__name__} without `{attribute}`. Return a gymnasium.Env that has it."
            )
    libraries = {base.__module__.split(".")[0] for base in type(environment).__mro__}
    has_old_spaces = type(environment.action_space).__module__.startswith("gym.")
    is_old = "gymnasium" not in libraries and (adapt_any or has_old_spaces or "gym" in libraries)
    return OldGym(environment, layers(environment)[-1]) if is_old else environment


def layers(environment: Any) -> list[Any]:
    """Return the wrappers from the outside in, followed by the environment itself."""
    found = [environment]
    while is_gym(found[-1], "Wrapper") or isinstance(found[-1], OldGym):
        found.append(found[-1].env)
    return found


def step_limit(environment: Any) -> int | None:
    """Return the step limit of the outermost TimeLimit wrapper, if there is one."""
    limits = [layer._max_episode_steps for layer in layers(environment) if is_gym(layer, "TimeLimit")]
    return int(limits[0]) if limits and limits[0] else None


def _from_id(reference: str, kwargs: dict[str, Any], max_steps: int | None) -> Any:
    module, _, name = reference.rpartition(":")
    if module:
        importlib.import_module(module)
    if find_spec("gymnasium"):
        import gymnasium

        if name.startswith("reflectrl/"):
            importlib.import_module("reflectrl.tasks.envs")  # registers our environments
        if name == "reflectrl/Fmu-v0" and max_steps:  # an FMU is told its stop time
            kwargs = {**kwargs, "fmu_steps": max_steps}
        if name in gymnasium.registry or "gym" not in sys.modules:
            return gymnasium.make(name, max_episode_steps=max_steps, disable_env_checker=True, **kwargs)
    environment = importlib.import_module("gym").make(name, **kwargs)
    for layer in layers(environment):
        if max_steps and is_gym(layer, "TimeLimit"):
            layer._max_episode_steps = max_steps
    return environment


NEVER_OWN = ("reflectrl", "gymnasium", "numpy")  # never the user's own code, even if run from a clone
SYSTEM_FOLDER = r"^/(dev|etc|proc|sys|usr/(lib|share))/|^(?i:\w:\\windows)\\"
NOT_DATA = re.compile(SYSTEM_FOLDER + r"|-packages|\.cache|__pycache__|\.(dist|egg)-info|\.pyc?$")


class Snapshot:
    """An import hook that serves the user's modules as a run first read them.

    Their files may have been edited since, or be on another machine.
    """

    def __init__(self, sources: dict[str, Any]) -> None:
        self._sources = sources  # each module's file and that file's content, by the module's name

    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        return _spec(name, *self._sources[name]) if name in self._sources else None


class OpenedFiles:
    """Records the files that Python opens between the calls of `watch` and `read_only`."""

    def __init__(self) -> None:
        self._is_written: dict[str, bool] = {}
        self._is_watching = False

    def watch(self) -> None:
        self._is_watching = True
        sys.addaudithook(self._note)

    def read_only(self) -> list[str]:
        """Stop recording, and return the user's data files that were read but not written."""
        self._is_watching = False
        not_own = _not_own()
        read = (file for file, is_written in self._is_written.items() if not is_written)
        return [file for file in read if not (NOT_DATA.search(file) or os.path.normcase(file).startswith(not_own))]

    def _note(self, event: str, arguments: Any) -> None:
        if event == "open" and self._is_watching and isinstance(arguments[0], (str, os.PathLike)):
            file, writes = str(Path(arguments[0]).absolute()), bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            self._is_written[file] = self._is_written.get(file, False) or writes


OPENED = OpenedFiles()


class _ContentLoader(SourceFileLoader):
    def __init__(self, name: str, file: str, content: bytes) -> None:
        super().__init__(name, file)
        self._content = content

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._content, self.path, "exec", dont_inherit=True)


def _spec(name: str, file: str, content: bytes) -> ModuleSpec | None:
    return spec_from_file_location(name, file, loader=_ContentLoader(name, file, content))


def own_modules() -> dict[str, ModuleType]:
    """Return the loaded modules that are the user's own: Python files outside any installed package."""
    not_own, own = _not_own(), {}
    for name, module in list(sys.modules.items()):
        file = str(vars(module).get("__file__")) if type(module) is ModuleType else ""
        installed = "-packages" in file or os.path.normcase(file).startswith(not_own) or name.split(".")[0] in NEVER_OWN
        if file.endswith(".py") and not installed and module.__name__ == name:
            own[name] = module
    return own


def _not_own() -> tuple[str, ...]:
    return tuple(map(os.path.normcase, [sysconfig.get_path("stdlib"), f"{Path(reflectrl.__file__).parent}{os.sep}"]))


def versions(names: list[str]) -> dict[str, str]:
    """Return the version of each of these top-level modules that is an installed package."""
    from importlib.metadata import PackageNotFoundError, version

    found = {}
    for name in set(names) - {"", "reflectrl"}:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
        if name not in found and "-packages" in str(getattr(sys.modules.get(name), "__file__", "")):
            found[name] = str(getattr(sys.modules[name], "__version__", ""))  # installed under another name
    return {name: found[name] for name in sorted(found) if found[name]}


def own_sources() -> dict[str, tuple[str, bytes]]:
    """Return the file and the content of each of the user's loaded modules, for a `Snapshot`."""
    files = {name: Path(str(module.__file__)) for name, module in own_modules().items()}
    return {name: (str(file), file.read_bytes()) for name, file in files.items() if file.is_file()}


def put_first(folder: Path) -> None:
    """Give the modules in `folder` priority over others of the same name, even those already imported."""
    sys.path.insert(0, str(folder))
    names = {name.split(".")[0] for name in sys.modules} - {"__main__", *NEVER_OWN}
    beaten = {name for name in names if (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists()}
    for name in [name for name in sys.modules if name.split(".")[0] in beaten]:
        del sys.modules[name]


def run_file(file: Path, factory: str, sources: dict[str, Any]) -> Callable[..., Any]:
    """Run `file` as the main script, without its `__main__` block, and return the factory that it defines."""
    put_first(file.parent)
    sys.argv[:] = [str(file)]
    # Under its own name, by which neighbours and multiprocessing's children import it.
    name = f"{file.stem}_" if file.stem in sys.modules else file.stem
    spec = _spec(name, str(file), sources[name][1] if name in sources else file.read_bytes())
    assert spec and spec.loader
    module = sys.modules[name] = sys.modules["__main__"] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise EnvironmentCreationError(
            f"Importing {file} failed with {describe_exception(error)}. Fix the file."
        ) from None
    factories = {key: value for key, value in vars(module).items() if callable(value)}
    if factory not in factories:
        raise InputError(f"{file} defines no function or class '{factory}'. {nearest(factory, factories)}")
    return factories[factory]
