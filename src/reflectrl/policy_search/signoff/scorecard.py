"""A policy's episodes in every scenario, and the figures that they give, alone or paired with another's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policy_search.signoff.playing import Played
from reflectrl.policy_search.signoff.statistics import mean_over_scenarios, mean_return, upper_bound
from reflectrl.tasks.limits import FAR

MAX_LISTED_SEEDS = 1000
UNNAMED = ""  # the one scenario of a task that has none

Figures = dict[str, Any]


@dataclass(frozen=True)
class Scorecard:
    seeds: Sequence[int]
    played: dict[str, Played]  # by scenario
    limits: Sequence[str] = ()
    failure_return: float | None = None  # what a failed episode earns; None leaves it out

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
    def returns(self) -> np.ndarray:
        """A row for each scenario and a column for each seed. NaN where an episode is left out."""
        earned = self._table("returns")
        return earned if self.failure_return is None else np.where(np.isnan(earned), self.failure_return, earned)

    @property
    def steps(self) -> int:
        return sum(sum(played.lengths) for played in self.played.values())

    @property
    def notes(self) -> list[str]:
        """Whatever makes the episodes themselves doubtful."""
        return list(dict.fromkeys(note for played in self.played.values() for note in played.notes))

    @property
    def worst_scenario(self) -> str:
        return list(self.played)[np.nanmean(self.returns, axis=1).argmin()]

    def require_score(self, name: object) -> None:
        if self.failure:
            raise InputError(f"{name} cannot be scored: {self.failure}. Fix that in the controller or the environment.")

    def only(self, scenario: str) -> "Scorecard":
        return Scorecard(self.seeds, {scenario: self.played[scenario]}, self.limits, self.failure_return)

    def figures(self) -> Figures:
        """JSON. What does not apply, or is not known, is None."""
        mean, interval = mean_return(self.returns)
        violations, terminated = self._violations(), self._table("terminated")
        by_scenario = dict(zip(self.played, np.nanmean(self.returns, axis=1).tolist(), strict=True))
        return {
            "return": mean,
            "ci": interval,
            "by_scenario": None if UNNAMED in self.played else by_scenario,
            "violation_rate": violations and violations["count"] / violations["episodes"],
            "violations": violations,
            "failures": self._failures(),
            "terminated_rate": float(terminated.mean()) if terminated.size and self.steps else None,
            "length": self.steps / self.returns.size or None,
        }

    def against(self, other: "Scorecard", robust: str = "mean") -> Figures | None:
        """This policy's lead on common seeds: over all scenarios, or each policy in its own worst one.

        None if the two have no finished episode in common in some scenario.
        """
        if robust == "worst":
            return self.only(self.worst_scenario).against(other.only(other.worst_scenario))
        leads = self.returns - other.returns
        if np.isnan(leads).all(axis=1).any():
            return None
        difference, interval = mean_over_scenarios(leads)
        reach = np.nanmax([self.returns, other.returns]) - np.nanmin([self.returns, other.returns])
        interval = interval and np.clip(interval, -reach, reach).tolist()
        counts = {"wins": leads > 0, "losses": leads < 0, "ties": leads == 0}
        return {"difference": difference, "ci": interval} | {name: int(each.sum()) for name, each in counts.items()}

    def _table(self, field: str) -> np.ndarray:
        return np.array([getattr(played, field) for played in self.played.values()], float)

    def _violations(self) -> Figures | None:
        violations = self._table("violations")
        if not violations.size:
            return None
        least = self._table("margins").min(axis=0).tolist()
        return self._tally(violations > 0) | {
            "upper_bound": upper_bound(float((violations > 0).mean()), len(self.seeds)),
            "margins": {text: each if each < FAR else None for text, each in zip(self.limits, least, strict=True)},
        }

    def _failures(self) -> Figures | None:
        failed = np.isnan(self._table("returns"))
        cause = next((played.first_fault for played in self.played.values() if played.first_fault), None)
        return self._tally(failed) | {"cause": cause, "earn": self.failure_return} if failed.any() else None

    def _tally(self, marked: np.ndarray) -> Figures:
        seeds = [int(self.seeds[place]) for place in np.flatnonzero(marked.any(axis=0))[:MAX_LISTED_SEEDS]]
        tally = {"count": int(marked.sum()), "episodes": marked.size, "seeds": seeds}
        by_scenario = dict(zip(self.played, marked.sum(axis=1).tolist(), strict=True))
        return tally if UNNAMED in self.played else tally | {"by_scenario": by_scenario}
