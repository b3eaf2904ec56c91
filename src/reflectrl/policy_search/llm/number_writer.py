"""Asks a language model for the parameters of a linear, table or MLP policy, as one of `auto`'s proposers."""

from collections.abc import Callable, Iterator
from typing import Any

from reflectrl.base.statistics import standard_error
from reflectrl.policies.kinds import idle_policy
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.llm import review
from reflectrl.policy_search.llm.vectors import History, Prompter
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer
from reflectrl.policy_search.selection import MIN_DEPTH
from reflectrl.tasks.loading import DEFAULT_MAX_STEPS

FIRST_WAIT = 150  # this many episodes without a new incumbent count as a plateau
REASON_CHARACTERS = 300


class ParameterWriter(GeneratorProposer):
    """Makes a search call and, in its next turn, a critic call about the incumbent.

    It calls first of all, and then whenever the search has stalled. The wait doubles with each pair of calls, so a
    useless model costs few episodes. A proposal that beats the incumbent resets the wait to zero.
    """

    def __init__(self, context: Context, scales: Callable[[], str]) -> None:
        assert context.adviser and context.critic
        self._context, self._scales, self._budget = context, scales, context.adviser.budget
        self._searcher, self._critic = (
            Prompter(adviser, context.task, Coordinates(context.form), context.settings, context.limits.texts)
            for adviser in (context.adviser, context.critic)
        )
        self._unused = self._searcher.reread(context.unused_calls)
        self._latest: Candidate | None = None
        self._rival: Candidate | None = None  # the incumbent when the latest pair of calls began
        self._critic_is_next = False
        self._wait = self._asked_at = 0
        self._known: dict[bytes, Candidate] = {}  # the candidates by their parameters, so that no vector has two scores
        self._remember(*(each for each, _, _ in context.earlier if each.is_from_model))

    def turn(self) -> Iterator[Batch]:
        state = self._context.state
        critic_is_next, self._critic_is_next = self._critic_is_next, False
        is_due = state.spent - max(self._asked_at, state.best_since) >= self._wait
        if self._unused:
            yield self._proposal(self._unused.pop(), "proposal")
        elif critic_is_next and (subject := self._worth_criticising()) and not self._budget.exhausted():
            yield from self._criticise(subject)
        elif is_due and not self._budget.exhausted():
            yield from self._search()

    def recommend(self) -> list[Candidate]:
        return [self._latest] if self._latest else []

    def adopt(self, incumbent: Candidate) -> None:
        if incumbent is self._latest and self._rival:
            self._wait = 0

    def _search(self) -> Iterator[Batch]:
        """Ask the model for a new policy, given the scores of earlier ones."""
        context, state = self._context, self._context.state
        if not state.spent and context.task.max_steps == DEFAULT_MAX_STEPS and state.remaining > 1:
            # The step limit may be only our default, so play one episode to tell the model the real length.
            idle = Candidate(idle_policy(context.task.observation, context.task.action), review.EVIDENCE)
            yield Batch([idle], context.seeds.common[:1])
        self._rival, self._asked_at = state.incumbent, state.spent
        self._wait = max(FIRST_WAIT, 2 * self._wait)
        self._remember(self._rival)
        proposal = self._searcher.search(self._history(), self._tried(), scales=self._scales(), **self._facts())
        self._critic_is_next = proposal is not None
        yield self._proposal(proposal, "proposal")

    def _criticise(self, subject: Candidate) -> Iterator[Batch]:
        """Record episodes of `subject`, and ask the critic to revise it."""
        context, objective = self._context, self._context.objective
        self._latest = None
        watched = yield from review.record_evidence(subject, context, self._critic.evidence_tokens)
        if watched.has_score:
            facts = self._facts() | {"author": review.author(subject), "has_failures": review.has_failures(subject)}
            facts["score"] = review.describe_score(subject, context)
            evidence, mean = watched.digest or "", objective.value(subject)
            revision = self._critic.criticise(subject, mean, evidence, self._history(), None, self._tried(), **facts)
            batch = self._proposal(revision, "revision")
            batch.details |= {"proposal": subject, "proposal_returns": objective.returns(watched).tolist()}
            batch.details |= {"evidence": evidence, "evidence_mode": "median"}
            yield batch

    def _proposal(self, candidate: Candidate | None, role: str) -> Batch:
        """Return a batch without seeds, which journals the candidate. The race then plays it."""
        self._latest = candidate
        if candidate is None:
            return Batch([], details={"proposer": None, "reward": None, "verdict": "no usable reply"})
        self._remember(candidate)
        return Batch([candidate], listed=True, decisive=True, details={role: candidate})

    def _worth_criticising(self) -> Candidate | None:
        """Return the incumbent, or None if the model cannot write its form or it is within noise of the target."""
        context, incumbent = self._context, self._context.state.incumbent
        if incumbent is None or not incumbent.has_score or incumbent.policy.form != context.form:
            return None
        target, returns = context.task.facts.target, context.objective.returns(incumbent)
        is_close = (
            target is not None and len(returns) >= MIN_DEPTH and returns.mean() + standard_error(returns) >= target
        )
        return None if is_close and not context.objective.violation(incumbent) else incumbent

    def _remember(self, *candidates: Candidate | None) -> None:
        """Add candidates to those that the model's history shows."""
        for each in filter(None, candidates):
            if each.policy.form == self._context.form:
                known = self._known.setdefault(key := each.policy.params.tobytes(), each)
                self._known[key] = each if each is self._context.state.incumbent else known

    def _tried(self) -> list[list[float]]:
        return [each.policy.params.tolist() for each in self._known.values()]

    def _history(self) -> History:
        """Return the history for a prompt. It is rebuilt for each call, since races add episodes."""
        context, history = self._context, History(self._context.settings.history)
        earlier = {each: mean for each, mean, _ in context.earlier if mean is not None}
        for each in self._known.values():
            is_old = each in earlier and not each.outcomes
            score = f"{earlier[each]:.5g}" if is_old else review.describe_score(each, context)
            gave_reason = each.reason and not self._searcher.adviser.embedded
            note = f"  {review.author(each)}" + (f": {each.reason[:REASON_CHARACTERS]}" if gave_reason else "")
            history.add(each.policy.params, earlier[each] if is_old else context.objective.mean(each), score, note)
        return history

    def _facts(self) -> dict[str, Any]:
        calls_left = self._context.state.plan.calls - self._budget.calls
        return {"facts": review.task_facts(self._context), "calls_left": calls_left}
