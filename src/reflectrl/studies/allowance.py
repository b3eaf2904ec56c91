"""The one rate limit and spending cap that all of a study's runs share."""

import threading
import time
from typing import Any

from reflectrl.studies.grid import StudySettings

CAP_REACHED = "The study has reached its"


class Allowance:
    """A call is counted when it is admitted, so `max_calls` is exact.

    Its size is known only afterwards, so each worker can overshoot the tokens and the money by one call.
    """

    def __init__(self, limits: StudySettings) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._next_call_at = 0.0
        self.calls = 0
        self.tokens = 0
        self.cost = 0.0

    def refusal(self) -> str | None:
        """Why no more calls are admitted, or None while they are."""
        for name, spent in {"max_calls": self.calls, "max_tokens": self.tokens, "max_cost": self.cost}.items():
            cap = getattr(self._limits, name)
            if cap is not None and spent >= cap:
                return f"{CAP_REACHED} {name} = {cap:,.10g}. Raise it, and run the study again."
        return None

    def admit(self) -> float | None:
        """Book one call and return the seconds to wait before making it; None once a cap is reached."""
        with self._lock:
            if self.refusal():
                return None
            self.calls += 1
            if self._limits.calls_per_minute is None:
                return 0.0
            now = time.monotonic()
            turn = max(now, self._next_call_at)
            self._next_call_at = turn + 60 / self._limits.calls_per_minute
            return turn - now

    def charge(self, spent: dict[str, Any], settings: Any, calls: int = 0) -> None:
        """Add the tokens of a call or of a summary, at the prices in a run's settings."""
        prompt, completion = spent["prompt_tokens"], spent["completion_tokens"]
        with self._lock:
            self.calls += calls
            self.tokens += prompt + completion
            self.cost += (prompt * (settings.prompt_price or 0) + completion * (settings.completion_price or 0)) / 1e6
