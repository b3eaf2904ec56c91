"""Stage one of PDE (its Algorithm 1): with frozen weights, find a pool of prompts under which the policy succeeds."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, Self

from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from reflectrl.base.errors import InputError
from reflectrl.base.files import read_text
from reflectrl.pde.task import MAX_PROMPT_CHARACTERS
from reflectrl.runs.run import Run
from reflectrl.runs.stored import FORMAT_VERSION, MAX_JSON_BYTES

POOL = "pool.json"
MAX_PROMPTS = 100_000
CANDIDATE_FORM = '{"prompt": "...", "successes": 1, "episodes": 1}'


class Candidate(BaseModel):
    """A proposed prompt and its score, as pool.json stores them."""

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
    """The content of pool.json: what discovery found, for which prompt and weights, and at what cost."""

    format: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    task: str
    original_prompt: str
    weights: str | None  # a hash of the weights; None for a policy that is not a torch module
    model: str | None = None
    episodes: int = Field(default=0, ge=0)  # the episodes that discovery spent
    steps: int = Field(default=0, ge=0)
    candidates: list[Candidate] = Field(max_length=MAX_PROMPTS)  # every proposal, the failed ones too

    def admitted(self, threshold: float) -> list[Candidate]:
        """Return the candidates whose success rate is strictly above the threshold, best first."""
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
    # A repeated prompt would be drawn twice as often, and the original more often than `alpha` says.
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


@dataclass(frozen=True)
class Outcome:
    """The result of one prompt's rollouts. Success is decided by the environment, never by a model."""

    successes: int
    episodes: int
    steps: int = 0  # environment steps, or generated tokens
    traces: Sequence[str] = ()  # episodes in words
    images: Sequence[str] = ()  # PNG files, relative to the run folder
    is_text: bool = False  # the policy reads or writes text, and the traces hold its answers


@dataclass(frozen=True)
class Trial:
    """A prompt that has been tried, with its outcome and the supervisor's summary."""

    prompt: str
    round: int  # 0 for the original prompt
    outcome: Outcome
    summary: str

    @property
    def success_rate(self) -> float:
        return self.outcome.successes / self.outcome.episodes


class Supervisor(Protocol):
    """The model that reviews rollouts and proposes prompts."""

    def summarise(self, prompt: str, outcome: Outcome) -> str:
        """Return one sentence on what the policy attempted and what failed."""
        ...

    def propose(self, history: Sequence[Trial], count: int) -> list[str]:
        """Return up to `count` prompts to try. `history[0]` is the original prompt's trial."""
        ...


def discover(
    original: str,
    roll_out: Callable[[str, int], Outcome],
    supervisor: Supervisor,
    run: Run,
    *,
    rounds: int,
    proposals: int,
    threshold: float = 0.0,
) -> list[Trial]:
    """Try the original prompt, then each round's proposals, and return every trial.

    `roll_out(prompt, trial_number)` is journalled here, so it must not write to the journal itself. A success
    does not end the search; a round without a new prompt does.
    """
    history: list[Trial] = []

    def try_prompt(prompt: str, round_number: int) -> None:
        def play() -> dict[str, Any]:
            return {"prompt": prompt, "round": round_number, "outcome": asdict(roll_out(prompt, len(history)))}

        outcome = Outcome(**run.recall("prompt_rollouts", prompt, play)["outcome"])
        history.append(Trial(prompt, round_number, outcome, supervisor.summarise(prompt, outcome)))
        run.record("prompt_trial", **asdict(history[-1]))
        run.progress("discovery", len(history), 1 + rounds * proposals, admitted=len(admitted(history, threshold)))

    try_prompt(original, 0)
    for round_number in range(1, rounds + 1):
        fresh = new_prompts(supervisor.propose(history, proposals), [trial.prompt for trial in history])
        if not fresh:
            break
        for prompt in fresh[:proposals]:
            try_prompt(prompt, round_number)
    return history


def admitted(history: Sequence[Trial], threshold: float = 0.0) -> list[Trial]:
    """Return the trials that join the pool: proposals whose success rate is strictly above the threshold."""
    return [trial for trial in history if trial.round > 0 and trial.success_rate > threshold]


def new_prompts(proposed: Iterable[str], tried: Iterable[str]) -> list[str]:
    """Trim the proposals and drop repeats. A change of case or a full stop does not make a prompt new."""

    def wording(prompt: str) -> str:
        return " ".join(prompt.casefold().split()).rstrip(". ")

    seen = {"", *map(wording, tried)}
    fresh = []
    for prompt in proposed:
        if wording(prompt) not in seen:
            seen.add(wording(prompt))
            fresh.append(prompt.strip())
    return fresh
