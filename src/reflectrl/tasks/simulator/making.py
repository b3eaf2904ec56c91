"""Making an environment from an id or a factory, whether it was written for Gymnasium or for Gym."""

from __future__ import annotations

import importlib
import inspect
import random
import sys
from importlib.util import find_spec
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError, describe_exception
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
