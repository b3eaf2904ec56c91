"""Functions that run in an environment's own process, to find out whether a compiled kernel can replace it.

A kernel is either registered by the user or made from a transition table. In a table, `P[state][action]` lists
(probability, next state, reward, terminated), and `initial_state_distrib` gives the start. It is used only if the
environment's code is known to follow it: no test of behaviour can show that, since code may depart from its table late
or rarely.
"""

import math
import pickle
import sys
from types import FunctionType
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
    return (
        _bare(environment.env, max_steps) if is_unreached_limit or type(environment) in TRANSPARENT_WRAPPERS else None
    )


FOLLOW_THEIR_TABLES = {
    "gymnasium.envs.toy_text.frozen_lake.FrozenLakeEnv",
    "gymnasium.envs.toy_text.cliffwalking.CliffWalkingEnv",
    "gymnasium.envs.toy_text.taxi.TaxiEnv",
    "reflectrl.tasks.envs.tabular.Maze",
    "reflectrl.tasks.envs.tabular.Nim",
}
# A subclass may define these, none of which takes part in an episode.
HARMLESS_ATTRIBUTES = {
    "__init__", "render", "close", "metadata", "__module__", "__doc__", "__annotations__", "__parameters__",
    "__firstlineno__", "__static_attributes__",
}  # fmt: skip


def read_table(environment: Any, observation: Layout, action: Layout, max_steps: int) -> dict[str, Any] | None:
    """Return the transition table as plain data, or None unless the environment does nothing but follow it."""
    if not _runs_known_code(environment) or getattr(environment, "fickle_passenger", False):
        return None
    states, actions = range(observation.combinations), range(int(action.low[0]), int(action.high[0]) + 1)
    try:
        listed = {(state, each): _outcomes(environment, state, each) for state in states for each in actions}
        outcomes = np.zeros((len(states), len(actions), max(map(len, listed.values())), 4))
        for (state, each), rows in listed.items():
            outcomes[state, each - actions.start, : len(rows)] = rows
        starts = np.cumsum(environment.initial_state_distrib, dtype=np.float64)
    except (LookupError, TypeError, ValueError):  # the general back end reports what is wrong
        return None
    if len(starts) != len(states) or not np.isin(outcomes[..., 1], states).all():  # compiled code checks no bounds
        return None
    outcomes[..., 0] = outcomes[..., 0].cumsum(axis=-1)
    horizon = environment.horizon if full_name(type(environment)).endswith(".tabular.Maze") else math.inf
    return {"starts": starts, "outcomes": outcomes, "horizon": float(horizon if horizon <= max_steps else math.inf)}


def is_unpatched(owner: type) -> bool:
    """Return whether every method of this class and its bases is still the one defined in its own file."""
    methods = [
        (getattr(member, "__func__", member), sys.modules[each.__module__].__file__)
        for each in owner.__mro__
        if each.__module__.startswith(("gymnasium.", "reflectrl."))
        for name, member in vars(each).items()
        if callable(member) and name not in HARMLESS_ATTRIBUTES
    ]
    return all(isinstance(method, FunctionType) and method.__code__.co_filename == file for method, file in methods)


def _runs_known_code(environment: Any) -> bool:
    """Return whether the environment is one that follows its table, with no method overridden or replaced."""
    lineage = type(environment).__mro__
    known = next((each for each in lineage if full_name(each) in FOLLOW_THEIR_TABLES), None)
    if known is None or not is_unpatched(known):
        return False
    added = [each for each in lineage if each not in known.__mro__]
    if added and known.__module__.startswith("reflectrl."):  # ours also read attributes that the table does not hold
        return False
    replaced = [name for name in vars(environment) if callable(getattr(known, name, None))]
    return not replaced and all(vars(each).keys() <= HARMLESS_ATTRIBUTES for each in added)


def _outcomes(environment: Any, state: int, action: int) -> Any:
    if hasattr(environment, "_outcomes"):  # one of reflectrl's own environments
        environment.s = state
        return environment._outcomes(action)
    table = environment.P
    if not {type(table), type(table[state]), type(table[state][action])} <= {dict, list, tuple}:
        raise TypeError("a container with code of its own may answer differently each time")
    return table[state][action]
