"""The flags of `reflectrl reward`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from reflectrl.models.settings import ModelSettings
from reflectrl.runs.settings import AbsolutePath, Reference


def _resolve_folder(value: Any) -> Any:
    """A Minari folder has no suffix, by which `Reference` would know it for a path."""
    return Path(value) if isinstance(value, str) and value and Path(value).expanduser().is_dir() else value


DataReference = Annotated[Reference, BeforeValidator(_resolve_folder)]


class RewardSettings(ModelSettings):
    data: DataReference = Field(description="The logs: an NPZ, HDF5 or CSV file, minari:ID or a Minari folder.")
    expert: DataReference = Field(None, description="One good episode or several, in any of the same formats.")
    describe: AbsolutePath | None = Field(None, description="A text file: the goal, and what each entry means.")
    method: Literal["prof", "otr", "seabo", "oracle", "bc"] = Field("prof", description="PROF, or a baseline.")
    seed: int = Field(0, ge=0, description="One seed gives one result.")
    observation_columns: tuple[str, ...] = Field((), description="A CSV column that is part of the observation.")
    action_columns: tuple[str, ...] = Field((), description="A CSV column that is part of the action.")
    encoding: str = Field("UTF-8", min_length=1, description="Of the CSV files, such as cp1252 or utf-16.")
    episode_steps: int | None = Field(
        None, ge=1, description="Cut longer episodes to this length. A continuous run is cut to the expert's."
    )

    candidates: int = Field(5, ge=1, le=1000, description="Programs written at first, and in each round.")
    rounds: int = Field(1, ge=0, le=100, description="Rounds of refinement by textual gradients.")
    tuning: int | None = Field(
        None, ge=0, le=100_000, description="Trials of each program's constants: 0, or 200 for `local` and `none`."
    )
    delta: float = Field(0.01, ge=0, description="An episode may beat the expert by this share, and count as beaten.")
    observation_noise: float = Field(0.05, ge=0, le=100, description="In standard deviations of the expert's entries.")
    action_noise: float = Field(0.05, ge=0, le=100, description="In standard deviations of the expert's entries.")
    copies: int = Field(10_000, ge=1, le=1_000_000, description="Noisy copies of the expert (H).")
    agreement: float = Field(0.25, ge=0, le=100, description="Weight of ordering episodes by nearness to the expert.")
    holdout: float = Field(0.2, ge=0, le=0.5, description="Share of episodes kept aside to catch gaming.")
    code_seconds: float = Field(60, gt=0, le=86_400, description="Processor time for one pass of one program.")
    termination: Literal["auto", "failure", "success"] = Field("auto", description="What a terminal step means.")

    train: Literal["iql", "td3+bc", "bc"] | None = Field(None, description="Go on to train a policy on the labels.")
    env: Reference = Field(None, description="A task, as for `search`, that scores the trained policy.")
    heldout_episodes: int = Field(100, ge=1, le=10**6, description="Episodes that score the trained policy.")
    updates: int = Field(50_000, ge=1, le=10**8, description="Gradient steps. The papers take 1,000,000.")
    batch_size: int = Field(128, ge=1, le=65_536, description="Transitions in one step.")
    hidden: int = Field(64, ge=1, le=4096, description="Units in each hidden layer.")
    learning_rate: float = Field(3e-3, gt=0, le=1, description="Adam's step size at first. It falls to zero.")
    discount: float = Field(0.99, ge=0, le=1, description="The discount factor.")
    target_rate: float = Field(0.05, gt=0, le=1, description="How fast the target networks follow.")
    expectile: float = Field(0.7, gt=0, lt=1, description="IQL's tau.")
    beta: float = Field(1.0, ge=0, description="IQL's inverse temperature.")
    focus: float = Field(10, ge=0, le=100, description="How far the actor favours the best episodes; 0 is uniform.")
    device: str = Field("auto", description="The torch device; auto is the GPU where there is one.")

    @property
    def learner(self) -> str | None:
        return "bc" if self.method == "bc" else self.train

    @classmethod
    def _calls_model(cls, values: dict[str, Any]) -> bool:
        return values.get("method", "prof") == "prof"

    @model_validator(mode="after")
    def _method_has_what_it_needs(self) -> Self:
        if self.expert is None and self.method in ("prof", "otr", "seabo"):
            raise ValueError("Give --expert, a file with at least one good episode")
        if self.describe is None and self.method == "prof" and self.model != "none":
            raise ValueError("Give --describe, a text file that tells the model the goal and what each entry means")
        if self.method == "bc" and self.train not in (None, "bc"):
            raise ValueError("--method bc makes no rewards to train on. Leave out --train")
        if self.env is not None and self.learner is None:
            raise ValueError("--env scores a trained policy. Add --train iql, or leave --env out")
        return self
