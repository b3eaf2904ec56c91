"""The settings of one baseline run."""

from typing import Any, Literal

from pydantic import Field

from reflectrl.policy_search.settings import DEFAULT_EPISODES
from reflectrl.runs.settings import Reference, Settings

Algorithm = Literal["ppo", "trpo", "a2c", "dqn", "sac", "td3", "ddpg"]


class BaselineSettings(Settings):
    task: Reference
    method: Algorithm
    episodes: int = Field(DEFAULT_EPISODES, ge=1, le=10**8)
    seed: int = Field(0, ge=0, lt=2**32)
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_steps: int | None = Field(None, ge=1)
    heldout_episodes: int = Field(100, ge=0, le=10**6)
    options: dict[str, Any] = Field(default_factory=dict, description="Keyword arguments of the learner.")
    normalize: bool = Field(False, description="Scale observations and rewards by running statistics.")
