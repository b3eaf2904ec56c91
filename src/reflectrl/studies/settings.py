"""The keys of a study file that are the study's own. All its other keys are settings of its runs."""

from typing import Annotated, Any

from pydantic import Field, StrictInt, field_validator

from reflectrl.runs.settings import Settings


class StudySettings(Settings):
    tasks: list[Any] = Field(min_length=1)
    methods: list[Any] = Field(min_length=1)
    seeds: list[Annotated[StrictInt, Field(ge=0, lt=2**32)]] = Field([0], min_length=1)
    reference: str | None = None
    max_calls: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    max_cost: float | None = Field(None, ge=0)
    calls_per_minute: float | None = Field(None, ge=0.01)
    workers: int | None = Field(None, ge=1, le=1024)
    ray: str | None = None

    @field_validator("tasks", "methods", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @field_validator("seeds", mode="before")
    @classmethod
    def _seeds_are_listed(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple | range):  # `seeds = 3` could be a seed or a count
            raise ValueError("list them, as in seeds = [0, 1, 2]")
        return list(value)

    @field_validator("seeds")
    @classmethod
    def _seeds_differ(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is listed twice, and would count as two runs; remove one")
        return seeds


class AnalysisSettings(Settings):
    """Keys that may stand beside a run's settings, and say how it is analysed."""

    threshold: float | None = None
    salience_proposals: int = Field(0, ge=0)
