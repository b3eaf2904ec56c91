"""When `auto` asks the model, and what it shows it. Calls follow their yield."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from reflectrl.policies.policy import PolicyForm
from reflectrl.policy_search.history import History
from reflectrl.policy_search.judge import Candidate, Judge, Stream
from reflectrl.policy_search.prompting import Prompter
from reflectrl.policy_search.race import Race

EVIDENCE_EPISODES = 3
FIRST_PATIENCE = 150  # episodes without a new incumbent that count as a plateau


class Consultant:
    def __init__(
        self, roles: tuple[Prompter, Prompter], form: PolicyForm, judge: Judge, race: Race, history: int | None
    ) -> None:
        self._searcher, self._critic = roles
        self._form, self._judge, self._race = form, judge, race
        self._history = History(history)
        self._tried: list[list[float]] = []
        self._patience = 0
        self._asked_at = 0

    def is_due(self) -> bool:
        waited = self._judge.episodes - max(self._asked_at, self._race.crowned_at)
        return waited >= self._patience and self._can_call()

    def consult(self, scales: str) -> Iterator[tuple[Candidate | None, dict[str, Any]]]:
        """The search role's candidate and then the critic's, each with its story. The caller races each in turn."""
        race = self._race
        before = race.incumbent
        self._remember(before)
        self._asked_at, self._patience = self._judge.episodes, max(FIRST_PATIENCE, 2 * self._patience)
        proposal = self._searcher.search(self._history, self._tried, scales=scales)
        yield proposal, {}
        self._remember(proposal)

        subject = race.incumbent
        if subject and subject.policy.form == self._form and not race.statistically_at_target() and self._can_call():
            watch = partial(self._critic.evidence, mode="median")
            seeds = self._judge.fresh_seeds(EVIDENCE_EPISODES, Stream.EVIDENCE)
            # A copy, so that the numeric search finds its own records unchanged.
            watched = Candidate(subject.policy, "evidence")
            self._judge.evaluate([watched], seeds, watch)
            if not watched.failure:
                revision = self._critic.criticise(watched, watched.digest, self._history, None, self._tried)
                story = {"proposal": subject.id, "proposal_returns": watched.returns.tolist()}
                yield revision, story | {"evidence": watched.digest, "evidence_mode": "median"}
                self._remember(revision)

        # Each turn doubles the wait for the next, but a win earns another at once.
        if before and race.incumbent is not before:
            self._patience = 0

    def _can_call(self) -> bool:
        return not self._searcher.adviser.budget.exhausted()

    def _remember(self, candidate: Candidate | None) -> None:
        if candidate and candidate.policy.form == self._form and candidate.policy.params.tolist() not in self._tried:
            self._history.add(candidate.policy.params, candidate)
            self._tried.append(candidate.policy.params.tolist())
