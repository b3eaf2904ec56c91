"""pool.json: what discovery found, for which prompt and weights, and at what cost."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from reflectrl.errors import InputError
from reflectrl.files import read_text
from reflectrl.prompt_exploration.task import MAX_PROMPT_CHARACTERS
from reflectrl.runs.stored import FORMAT_VERSION, MAX_JSON_BYTES

POOL = "pool.json"
MAX_PROMPTS = 100_000
CANDIDATE_FORM = '{"prompt": "...", "successes": 1, "episodes": 1}'


class Candidate(BaseModel):
    prompt: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_PROMPT_CHARACTERS)]
    successes: int = Field(ge=0)
    episodes: int = Field(ge=1)
    summary: str = ""

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.successes > self.episodes:
            raise ValueError("more successes than episodes")
        return self

    @property
    def success_rate(self) -> float:
        return self.successes / self.episodes


class Pool(BaseModel):
    format: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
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
        pool = Pool.model_validate_json(read_text(path, MAX_JSON_BYTES))
    except ValidationError as error:
        fault = error.errors()[0]
        place, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if (place, fault["type"]) == ("format", "less_than_equal"):
            raise InputError(f"{path} was written by a newer release. Upgrade reflectrl to open it.") from None
        remedy = f"Correct it, or give an explore run's {POOL}."
        if place.startswith("candidates."):
            remedy = f"Write each candidate as {CANDIDATE_FORM}."
        raise InputError(f"{path} is not a pool ({place or 'the file'}: {cause}). {remedy}") from None
    # A repeat would be drawn twice as often, and the original more often than alpha says.
    counts = Counter([pool.original_prompt, *(candidate.prompt for candidate in pool.candidates)])
    if repeats := [prompt for prompt, count in counts.items() if count > 1]:
        raise InputError(f"{path} holds the prompt {repeats[0]!r} twice. Remove the candidate that repeats it.")
    if pool.original_prompt != original_prompt:
        raise InputError(
            f"{path} was found for {pool.original_prompt!r}, not {original_prompt!r}. Run discovery again."
        )
    if pool.weights and weights and pool.weights != weights:
        raise InputError(
            f'{path} was found for other weights. Run discovery again or, to use it anyway, set its "weights" to null.'
        )
    return pool
