"""`auto`: the model and a numeric search propose, and one race decides."""

from contextlib import suppress
from typing import Any

from reflectrl.models.budget import Budget
from reflectrl.policies.policy import PolicyForm
from reflectrl.policy_search.consulting import Consultant
from reflectrl.policy_search.evolution import Evolution
from reflectrl.policy_search.judge import BudgetSpent, Candidate, Judge, mean_return
from reflectrl.policy_search.planner import Planner
from reflectrl.policy_search.prompting import Prompter
from reflectrl.policy_search.race import Race
from reflectrl.policy_search.selection import retest
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.tasks.task import Task


class AutoSearch:
    def __init__(
        self,
        task: Task,
        form: PolicyForm,
        judge: Judge,
        budget: Budget,
        roles: tuple[Prompter, Prompter] | None,
        settings: SearchSettings,
    ) -> None:
        self._judge, self._budget = judge, budget
        self._race = race = Race(judge, task.facts.target)
        self._consultant = roles and Consultant(roles, form, judge, race, settings.history)
        self._best: Candidate | None = None
        self._numeric: Planner | Evolution
        if form.choices:
            self._numeric = Planner(form, judge, race, settings.seed, task.max_steps)
        else:
            self._numeric = Evolution(form, judge, race, settings.seed, 0 if settings.policy else settings.hidden)

    def run(self) -> tuple[Candidate | None, str]:
        """The policy chosen, and the reason for stopping."""
        judge, race = self._judge, self._race
        try:
            while not (reason := "target" if race.confirmed else judge.reason_to_stop(self._budget)):
                if self._consultant and self._consultant.is_due():
                    self._consult(self._consultant)
                else:
                    batch = self._numeric.step()
                    self._close(batch[0].proposer, mean_return(batch))
        except BudgetSpent:
            reason = "episodes"
        if race.confirmed:
            return race.incumbent, reason
        finalists, trusted = self._numeric.finalists()
        return retest(judge, finalists or judge.luckiest, trusted), reason

    def _consult(self, consultant: Consultant) -> None:
        race = self._race
        contested = race.incumbent is not None
        for candidate, story in consultant.consult(self._numeric.scales()):
            if candidate is None:
                self._close(None, None, **story, verdict="no usable reply")
                return
            with suppress(BudgetSpent):  # a paid reply belongs in the story, however far its race got
                race.challenge(candidate)
            self._judge.enter(candidate)
            story["revision" if story else "proposal"] = candidate.id
            self._close(candidate.proposer, candidate.mean, **story)
            if race.confirmed or self._judge.reason_to_stop(self._budget):
                return
            # An opening move has beaten nobody yet: the numeric search first measures it against chance.
            if race.incumbent is candidate and contested:
                self._numeric.recentre(candidate)

    def _close(self, proposer: str | None, reward: float | None, **story: Any) -> None:
        best = self._race.incumbent
        story.setdefault("verdict", "new best" if best is not self._best else "no gain")
        self._best = best
        self._judge.close_iteration(best, proposer=proposer, reward=reward, **story)
