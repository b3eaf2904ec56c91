"""The LLM proposer: when `auto` asks the model for numbers, and what it shows it. Calls follow their yield."""

from collections.abc import Callable, Iterator
from functools import partial

from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.objective import standard_error
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.core.race import MIN_DEPTH
from reflectrl.policy_search.core.seeds import Stream
from reflectrl.policy_search.prompting.history import History
from reflectrl.policy_search.prompting.vectors import Prompter
from reflectrl.policy_search.spaces.projected import Coordinates

EVIDENCE_EPISODES = 3
FIRST_PATIENCE = 150  # episodes without a new incumbent that count as a plateau


class LlmProposer(Script):
    """A search call, and in the next turn a critic's. Each such pair doubles the wait, but a win ends it."""

    def __init__(self, context: Context, scales: Callable[[], str]) -> None:
        assert context.adviser and context.critic
        self._context, self._scales, self._budget = context, scales, context.adviser.budget
        self._searcher = Prompter(context.adviser, context.task, Coordinates(context.form), context.settings)
        self._critic = Prompter(context.critic, context.task, Coordinates(context.form), context.settings)
        self._history = History(context.settings.history)
        self._tried: list[list[float]] = []
        self._unread = self._searcher.reread(context.unread)
        self._latest: Candidate | None = None
        self._rival: Candidate | None = None  # the incumbent when the latest pair of calls began
        self._critic_is_next = False
        self._patience = self._asked_at = 0
        for candidate, mean, count in context.earlier:
            if candidate.is_from_model and count:
                self._remember(candidate, mean, count)

    def turn(self) -> Iterator[Batch]:
        standing = self._context.standing
        critic_is_next, self._critic_is_next = self._critic_is_next, False
        if self._unread:
            yield self._proposal(self._unread.pop(), "proposal")
        elif critic_is_next and (subject := self._worth_criticising()) and not self._budget.exhausted():
            yield from self._criticise(subject)
        elif standing.spent - max(self._asked_at, standing.crowned_at) >= self._patience:
            yield from () if self._budget.exhausted() else self._search()

    def recommend(self) -> list[Candidate]:
        return [self._latest] if self._latest else []

    def adopt(self, incumbent: Candidate) -> None:
        if incumbent is self._latest and self._rival:
            self._patience = 0

    def _search(self) -> Iterator[Batch]:
        self._rival = self._context.standing.incumbent
        self._asked_at, self._patience = self._context.standing.spent, max(FIRST_PATIENCE, 2 * self._patience)
        self._note(self._latest, self._rival)
        proposal = self._searcher.search(self._history, self._tried, scales=self._scales())
        self._critic_is_next = proposal is not None
        yield self._proposal(proposal, "proposal")

    def _criticise(self, subject: Candidate) -> Iterator[Batch]:
        objective = self._context.objective
        self._note(self._latest)
        self._latest = None
        watched = Candidate(subject.policy, "evidence")  # a copy, so that the incumbent's own digest stays
        seeds = self._context.seeds.fresh(EVIDENCE_EPISODES, Stream.EVIDENCE)
        yield Batch([watched], seeds, partial(self._critic.evidence, mode="median"))
        if (mean := objective.mean(watched)) is not None:
            revision = self._critic.criticise(subject, mean, watched.digest, self._history, None, self._tried)
            batch = self._proposal(revision, "revision")
            batch.story |= {"proposal": subject, "proposal_returns": objective.returns(watched).tolist()}
            batch.story |= {"evidence": watched.digest, "evidence_mode": "median"}
            yield batch

    def _proposal(self, candidate: Candidate | None, role: str) -> Batch:
        """The race plays it."""
        self._latest = candidate
        if candidate is None:
            return Batch([], story={"proposer": None, "reward": None, "verdict": "no usable reply"})
        return Batch([candidate], listed=True, decisive=True, story={role: candidate})

    def _worth_criticising(self) -> Candidate | None:
        """The incumbent, unless the model cannot write its kind or its returns cannot be told from the target."""
        context, incumbent = self._context, self._context.standing.incumbent
        if incumbent is None or incumbent.policy.form != context.form:
            return None
        target, returns = context.task.facts.target, context.objective.returns(incumbent)
        at_target = (
            target is not None and len(returns) >= MIN_DEPTH and returns.mean() + standard_error(returns) >= target
        )
        return None if at_target else incumbent

    def _note(self, *candidates: Candidate | None) -> None:
        for each in filter(None, candidates):
            self._remember(each, self._context.objective.mean(each), len(each.outcomes))

    def _remember(self, candidate: Candidate, mean: float | None, count: int) -> None:
        params = candidate.policy.params
        if candidate.policy.form == self._context.form and params.tolist() not in self._tried:
            self._history.add(params, mean, count)
            self._tried.append(params.tolist())
