"""The registry of kernels that users write to run their own environments as machine code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from reflectrl.base.errors import InputError


class UserKernel(NamedTuple):
    """The arguments of `register_kernel` for one environment class."""

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    state_size: int
    constants: Callable[[Any], Any] | None


USER_KERNELS: dict[type, UserKernel] = {}


def full_name(owner: type) -> str:
    """Return a name for a class that is the same in every process."""
    return f"{owner.__module__}.{owner.__name__}"


def register_kernel(
    environment_class: type,
    *,
    reset: Callable[..., None],
    step: Callable[..., tuple[float, bool]],
    state_size: int,
    constants: Callable[[Any], Any] | None = None,
) -> None:
    """Run the episodes of `environment_class` as machine code. See examples/custom_kernel.py.

    Numba compiles `reset(state, constants, rng)` and `step(state, action, constants, rng) -> (reward, terminated)`.
    Both change `state`, a vector of `state_size` floats, zero at a reset, that begins with the observation.
    `action` is a vector too, and `rng` is seeded like the environment's `np_random`. `constants(environment)` returns
    the numbers that differ between instances. The kernel is used only if it reproduces a few real episodes.

    Examples:
        >>> import gymnasium
        >>> class Tank(gymnasium.Env):
        ...     pass  # your environment, whose level starts at random and moves by a tenth of the action
        >>> def reset(state, constants, rng):
        ...     state[0] = rng.uniform(-1.0, 1.0)
        >>> def step(state, action, constants, rng):
        ...     state[0] += 0.1 * action[0]
        ...     return -abs(state[0]), False
        >>> reflectrl.register_kernel(Tank, reset=reset, step=step, state_size=1)
    """
    if not isinstance(environment_class, type):
        raise InputError("register_kernel takes the environment's class, not an instance or an id.")
    USER_KERNELS[environment_class] = UserKernel(reset, step, state_size, constants)
