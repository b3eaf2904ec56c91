"""Stage one of PDE (its Algorithm 1): with frozen weights, find prompts under which the policy succeeds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from reflectrl.runs.run import Run


@dataclass(frozen=True)
class Outcome:
    """What a prompt's rollouts gave. Success is the environment's verdict, never a model's."""

    successes: int
    episodes: int
    steps: int = 0  # environment steps, or generated tokens
    traces: Sequence[str] = ()  # episodes in words
    images: Sequence[str] = ()  # PNG files, relative to the run folder
    is_text: bool = False  # the policy reads or writes text, and the traces hold its answers


@dataclass(frozen=True)
class Trial:
    prompt: str
    round: int  # 0 for the original prompt
    outcome: Outcome
    summary: str

    @property
    def success_rate(self) -> float:
        return self.outcome.successes / self.outcome.episodes


class Supervisor(Protocol):
    def summarise(self, prompt: str, outcome: Outcome) -> str:
        """One sentence on what the policy attempted and what failed."""
        ...

    def propose(self, history: Sequence[Trial], count: int) -> list[str]:
        """Up to `count` prompts to try. `history[0]` is the original prompt's trial."""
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
    """The pool: proposals whose success rate is strictly above the threshold."""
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
