"""What a run may spend on models, and what it has spent."""

from collections import Counter
from typing import Any

from reflectrl.models.settings import ModelSettings
from reflectrl.runs.run import Run


class Budget:
    """The account that a run's advisers share. A resumed run rebuilds it by reading the journal again."""

    def __init__(self, settings: ModelSettings, run: Run) -> None:
        self._limits = settings
        self._run = run
        self._late = False
        self.advisers = 0
        self.calls_by_role: Counter[str] = Counter()
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.cost: float | None = None if settings.prompt_price is None and settings.completion_price is None else 0.0
        self.replay_ended = False
        self.replay_parted_at: int | None = None

    @property
    def calls(self) -> int:
        return self.calls_by_role.total()

    def charge(self, call: dict[str, Any]) -> None:
        """Count one "call" entry of the journal."""
        self.calls_by_role[call["role"]] += 1
        self.prompt_tokens += call["prompt_tokens"]
        self.completion_tokens += call["completion_tokens"]
        if "cost" in call:
            self.cost = (self.cost or 0.0) + call["cost"]

    def exhausted(self, calls: int = 1) -> str | None:
        """Why work that needs `calls` more calls must not start, or None. With `calls=0` only time counts.

        The size of a reply is not known beforehand, so the last call can overshoot the tokens and the money.
        """
        limits = self._limits
        if calls:
            if limits.max_calls is not None and self.calls + calls > limits.max_calls:
                return "max_calls"
            if limits.max_tokens is not None and self.prompt_tokens + self.completion_tokens >= limits.max_tokens:
                return "max_tokens"
            if limits.max_cost is not None and (self.cost or 0.0) >= limits.max_cost:
                return "max_cost"
            if self.replay_ended:
                return "replay_ended"
        self._late = self._late or self._run.out_of_time(limits.max_seconds)
        return "max_seconds" if self._late else None

    def summary(self) -> dict[str, Any]:
        spent = {
            "model_calls": self.calls,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "cost": None if self.cost is None else round(self.cost, 9),
        }
        return spent if self.replay_parted_at is None else spent | {"replay_parted_at_call": self.replay_parted_at}
