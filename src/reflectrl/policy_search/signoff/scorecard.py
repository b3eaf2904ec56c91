"""A policy's episodes in every scenario, and the figures that they give, alone or paired with another's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policy_search.signoff.playing import Played
from reflectrl.policy_search.signoff.statistics import count_distinct, mean_over_scenarios, upper_bound
from reflectrl.tasks.limits import FAR

MAX_LISTED_SEEDS = 1000
UNNAMED = ""  # the one scenario of a task that has none

Figures = dict[str, Any]


@dataclass(frozen=True)
class Scorecard:
    seeds: Sequence[int]
    played: dict[str, Played]  # by scenario
    limits: Sequence[str] = ()
    failure_return: float | None = None  # what a failed episode earns; by default the worst return seen

    @cached_property
    def failure(self) -> str | None:
        """Why there is no score, if there is none."""
        for name, played in self.played.items():
            is_void = self.failure_return is None and all(earned is None for earned in played.returns)
            if played.failure or is_void:
                cause = played.failure or played.first_fault or "no return was finite"
                return f"in the scenario '{name}', {cause}" if name else cause
        return None

    @cached_property
    def failed(self) -> np.ndarray:
        """A row for each scenario and a column for each seed."""
        return np.isnan(self._table("returns"))

    @cached_property
    def forfeit(self) -> float:
        """What a failed episode earns."""
        return float(np.nanmin(self._table("returns"))) if self.failure_return is None else self.failure_return

    @cached_property
    def returns(self) -> np.ndarray:
        """Like `failed`, with the forfeit for each failed episode."""
        return np.where(self.failed, self.forfeit, self._table("returns"))

    @cached_property
    def distinct(self) -> int:
        """The seeds that count in an interval or a bound."""
        return count_distinct(list(self.played.values()), len(self.seeds))

    @property
    def steps(self) -> int:
        return sum(sum(played.lengths) for played in self.played.values())

    @property
    def notes(self) -> list[str]:
        """Whatever makes the episodes themselves doubtful."""
        return list(dict.fromkeys(note for played in self.played.values() for note in played.notes))

    @property
    def worst_scenario(self) -> str:
        return list(self.played)[self.returns.mean(axis=1).argmin()]

    def require_score(self, name: object) -> None:
        if self.failure:
            raise InputError(f"{name} cannot be scored: {self.failure}. Fix that in the controller or the environment.")

    def only(self, scenario: str) -> "Scorecard":
        return Scorecard(self.seeds, {scenario: self.played[scenario]}, self.limits, self.forfeit)

    def figures(self) -> Figures:
        """JSON. What does not apply, or is not known, is None."""
        mean, interval = mean_over_scenarios(self.returns, self.distinct)
        violations, terminated = self._violations(), self._table("terminated")
        by_scenario = dict(zip(self.played, self.returns.mean(axis=1).tolist(), strict=True))
        return {
            "return": mean,
            "ci": interval,
            "sample": {"seeds": len(self.seeds), "distinct": self.distinct, "may_miss": upper_bound(0, self.distinct)},
            "by_scenario": None if UNNAMED in self.played else by_scenario,
            "violation_rate": violations and violations["count"] / violations["episodes"],
            "violations": violations,
            "failures": self._failures(),
            "terminated_rate": float(terminated.mean()) if terminated.size and self.steps else None,
            "length": self.steps / self.returns.size or None,
        }

    def against(self, other: "Scorecard", robust: str = "mean") -> Figures:
        """This policy's lead on common seeds: over all scenarios, or each policy in its own worst one.

        A failed episode earns the lower of the two forfeits, and loses to any that finished.
        """
        if robust == "worst":
            return self.only(self.worst_scenario).against(other.only(other.worst_scenario))
        forfeit = min(self.forfeit, other.forfeit)
        leads = np.where(self.failed, forfeit, self.returns) - np.where(other.failed, forfeit, other.returns)
        distinct = count_distinct([*self.played.values(), *other.played.values()], len(self.seeds))
        difference, interval = mean_over_scenarios(leads, distinct)
        ahead = np.where(self.failed == other.failed, leads, np.where(self.failed, -1, 1))
        counts = {"wins": ahead > 0, "losses": ahead < 0, "ties": ahead == 0}
        return {"difference": difference, "ci": interval} | {name: int(each.sum()) for name, each in counts.items()}

    def _table(self, field: str) -> np.ndarray:
        return np.array([getattr(played, field) for played in self.played.values()], float)

    def _violations(self) -> Figures | None:
        violations = self._table("violations")
        if not violations.size:
            return None
        least = self._table("margins").min(axis=0).tolist()
        broken = (violations > 0) | self.failed
        is_untested = min(least) >= FAR and not broken.any()
        return self._tally(broken) | {
            "failed": int(self.failed.sum()),
            "upper_bound": None if is_untested else upper_bound(float(broken.mean()), self.distinct),
            "margins": {text: each if each < FAR else None for text, each in zip(self.limits, least, strict=True)},
        }

    def _failures(self) -> Figures | None:
        cause = next((played.first_fault for played in self.played.values() if played.first_fault), None)
        return self._tally(self.failed) | {"cause": cause, "earn": self.forfeit} if self.failed.any() else None

    def _tally(self, marked: np.ndarray) -> Figures:
        seeds = [int(self.seeds[place]) for place in np.flatnonzero(marked.any(axis=0))[:MAX_LISTED_SEEDS]]
        tally = {"count": int(marked.sum()), "episodes": marked.size, "seeds": seeds}
        by_scenario = dict(zip(self.played, marked.sum(axis=1).tolist(), strict=True))
        return tally if UNNAMED in self.played else tally | {"by_scenario": by_scenario}
