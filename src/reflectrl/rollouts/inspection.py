"""Questions that are put to an environment in its own process, to learn whether a kernel can stand for it."""

import pickle
from typing import Any

import gymnasium as gym
import numpy as np

from reflectrl.rollouts.registry import USER_KERNELS, full_name
from reflectrl.tasks.spaces import Layout

IDLE_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def table_of(environment: Any, observation: Layout, action: Layout, max_steps: int) -> Any:
    bare = _bare(environment, max_steps)
    if not (hasattr(bare, "P") and hasattr(bare, "initial_state_distrib")):
        return None
    from reflectrl.rollouts.compiled.rules import read_table

    return read_table(bare, observation, action, max_steps)


def kernel_of(environment: Any, *layouts: Layout, max_steps: int, callers: bytes, has_kwargs: bool) -> Any:
    """The kernel registered for the environment's class, pickled, and its constants. `callers` holds the caller's."""
    bare = _bare(environment, max_steps)
    own = USER_KERNELS.get(type(bare))
    registered = own or pickle.loads(callers).get(full_name(type(bare)))
    if registered is None or (has_kwargs and not registered.constants):
        return None
    from reflectrl.tasks.hosts import by_value

    constants = np.array(registered.constants(bare) if registered.constants else (), np.float64)
    return by_value(registered._replace(constants=None)), constants


def _bare(environment: Any, max_steps: int) -> Any:
    """The environment inside its wrappers, or None if a wrapper or a replaced method could change an episode."""
    if {"reset", "step"} & getattr(environment, "__dict__", {}).keys():
        return None
    if not isinstance(environment, gym.Wrapper):
        return environment
    idle_limit = type(environment) is gym.wrappers.TimeLimit and environment._max_episode_steps >= max_steps
    return _bare(environment.env, max_steps) if idle_limit or type(environment) in IDLE_WRAPPERS else None
