"""pool.json: what discovery found, for which prompt and weights, and at what cost."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from reflectrl.errors import InputError
from reflectrl.prompt_exploration.task import MAX_PROMPT_CHARACTERS
from reflectrl.runs.stored import FORMAT_VERSION, read_json

POOL = "pool.json"
MAX_PROMPTS = 100_000


class Candidate(BaseModel):
    prompt: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_PROMPT_CHARACTERS)]
    successes: int = Field(ge=0)
    episodes: int = Field(ge=1)
    summary: str = ""

    @property
    def success_rate(self) -> float:
        return self.successes / self.episodes


class Pool(BaseModel):
    format: int = FORMAT_VERSION
    task: str
    original_prompt: str
    weights: str | None  # a hash; None for a policy that is not a torch module
    model: str | None = None
    episodes: int = Field(default=0, ge=0)  # what discovery spent
    steps: int = Field(default=0, ge=0)
    candidates: list[Candidate] = Field(max_length=MAX_PROMPTS)  # every proposal, the failed ones too

    def admitted(self, threshold: float) -> list[Candidate]:
        """Those whose success rate is strictly above the threshold, best first."""
        passed = [candidate for candidate in self.candidates if candidate.success_rate > threshold]
        return sorted(passed, key=lambda candidate: -candidate.success_rate)


def load_pool(path: Path, original_prompt: str, weights: str | None) -> Pool:
    """Read a pool, or a run folder's, and refuse one that was found for another prompt or other weights."""
    path = path / POOL if path.is_dir() else path
    try:
        pool = Pool.model_validate(read_json(path))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"{path} is not a pool ({place}: {fault['msg']}). Give an explore run's {POOL}.") from None
    if pool.original_prompt != original_prompt:
        raise InputError(
            f"{path} was found for {pool.original_prompt!r}, not {original_prompt!r}. Run discovery again."
        )
    if pool.weights and weights and pool.weights != weights:
        raise InputError(
            f'{path} was found for other weights. Run discovery again or, to use it anyway, set its "weights" to null.'
        )
    return pool
