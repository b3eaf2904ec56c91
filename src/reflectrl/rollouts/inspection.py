"""Functions that run in an environment's own process, to find out whether a compiled kernel can replace it.

A kernel is either registered by the user or made from a transition table. In a table, `P[state][action]` lists
(probability, next state, reward, terminated), and `initial_state_distrib` gives the start. It is used only if the
environment's code is known to follow it: no test of behaviour can show that, since code may depart from its table late
or rarely.
"""

import pickle
from typing import Any

import gymnasium as gym
import numpy as np

from reflectrl.rollouts.registry import USER_KERNELS, full_name
from reflectrl.tasks.spaces import Layout

TRANSPARENT_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def table_of(environment: Any, observation: Layout, action: Layout, max_steps: int) -> Any:
    """Return the environment's transition table as plain data, or None if it has none that can be trusted."""
    bare = _bare(environment, max_steps)
    if not (hasattr(bare, "P") and hasattr(bare, "initial_state_distrib")):
        return None

    return read_table(bare, observation, action, max_steps)


def kernel_of(environment: Any, *layouts: Layout, max_steps: int, callers: bytes, has_kwargs: bool) -> Any:
    """Return the kernel registered for the environment's class, pickled, and its constants; or None.

    `callers` is a pickle of the kernels that were registered in the calling process.
    """
    bare = _bare(environment, max_steps)
    own = USER_KERNELS.get(type(bare))
    registered = own or pickle.loads(callers).get(full_name(type(bare)))
    if registered is None or (has_kwargs and not registered.constants):
        return None
    from reflectrl.tasks.hosts import by_value

    constants = np.array(registered.constants(bare) if registered.constants else (), np.float64)
    return by_value(registered._replace(constants=None)), constants


def _bare(environment: Any, max_steps: int) -> Any:
    """Return the unwrapped environment, or None if a wrapper or a replaced method could change an episode."""
    if {"reset", "step"} & getattr(environment, "__dict__", {}).keys():
        return None
    if not isinstance(environment, gym.Wrapper):
        return environment
    is_unreached_limit = type(environment) is gym.wrappers.TimeLimit and environment._max_episode_steps >= max_steps
    return _bare(environment.env, max_steps) if is_unreached_limit or type(environment) in TRANSPARENT_WRAPPERS else None
