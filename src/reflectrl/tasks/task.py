"""A task: how to make an environment, and what is known about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium as gym
from pydantic import Field

from reflectrl.runs.settings import Settings
from reflectrl.runs.user_code import is_factory_reference, load_factory
from reflectrl.tasks.spaces import Layout

Source = str | Callable[..., Any] | gym.Env[Any, Any]  # an id or file.py:factory; a factory; a live environment


class TaskFile(Settings):
    """The keys of a TOML task file, and of each entry of the catalogue."""

    env: str = ""
    name: str = ""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    max_steps: int | None = Field(None, ge=1)
    description: str = Field("", max_length=20_000)
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    hint: str = Field("", max_length=20_000)
    optimum: float | None = None
    target: float | None = None
    tau_c: float | None = None
    warmup: int = Field(20, ge=0)
    step: float = Field(1.0, gt=0)
    policy: Literal["linear", "table", "mlp", "program"] | None = None
    start: str | None = None
    limit: str | tuple[str, ...] = ()
    scenario: Any = None
    robust: Literal["mean", "worst"] | None = None
    max_env_steps: int | None = Field(None, ge=1)
    python: str | None = None
    failure_return: float | None = None
    step_seconds: float | None = Field(None, gt=0)
    observation_units: tuple[str, ...] = ()
    action_units: tuple[str, ...] = ()


def make_environment(source: Source, kwargs: dict[str, Any], max_steps: int | None = None) -> gym.Env[Any, Any]:
    if isinstance(source, str) and not is_factory_reference(source):
        import reflectrl.tasks.envs  # noqa: F401  (registers our environments)

        return gym.make(source, max_episode_steps=max_steps, disable_env_checker=True, **kwargs)
    if isinstance(source, str):
        source = load_factory(source)
    environment: gym.Env[Any, Any] = source if is_live(source) else source(**kwargs)  # type: ignore[operator,assignment]
    return environment


def is_live(source: Any) -> bool:
    """Whether `source` is an environment itself, which belongs to the caller and exists only once."""
    return hasattr(source, "step") and not isinstance(source, type)


@dataclass(frozen=True)
class Task:
    name: str
    source: Source
    facts: TaskFile
    max_steps: int  # whoever steps the environment enforces this
    observation: Layout
    action: Layout
    info_keys: tuple[str, ...] = ()  # the entries of `info` that a recorded episode keeps
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # kwargs drawn from each episode's seed
    source_hash: str | None = None  # of the simulator's own source files

    def make(self, **extra_kwargs: Any) -> gym.Env[Any, Any]:
        return make_environment(self.source, self.facts.kwargs | extra_kwargs, self.max_steps)
