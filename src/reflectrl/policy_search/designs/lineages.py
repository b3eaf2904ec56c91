"""Share the tuning budget among programs. A lineage is one program structure, with the tuner of its constants.

A new lineage first gets a fixed number of turns. After that, scheduler.py shares the budget by rank. A lineage gets
none once it has converged or a program derived from it is ahead. The last part of the budget goes to the leader alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from reflectrl.policies.kinds import idle_policy
from reflectrl.policies.linear import MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import START, Candidate
from reflectrl.policy_search.designs.constants import MANY_SEEDS, PHASE
from reflectrl.policy_search.designs.observer import has_observer
from reflectrl.policy_search.designs.transcription import as_program
from reflectrl.policy_search.numeric.tuner import Tuner
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer, Proposer
from reflectrl.policy_search.scheduler import RATIO, Rival, next_due
from reflectrl.policy_search.state import SearchState


class _PrivateState:
    """A view of the search's state that shares its budget, but has an incumbent of its own."""

    def __init__(self, shared: SearchState) -> None:
        self._shared = shared
        self.incumbent: Candidate | None = None
        self.leaders: list[Candidate] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)


class Memoryless(GeneratorProposer):
    """Runs `auto`'s search over linear, MLP and table policies as one lineage, in the place of a tuner.

    It serves the plants on which a policy without memory is best. It holds no race of its own: `Lineages` ranks
    what it recommends with all the other programs, and tells it which of them came first.
    """

    converged = False

    def __init__(self, context: Context, make_search: Callable[[Context], Proposer]) -> None:
        """Raises `OutsideSubset` if the largest policy that the search may reach does not fit a program."""
        form = context.form
        largest = form if form.choices else MlpForm(form.observation, form.action, context.settings.hidden)
        as_program(Policy(largest, largest.random_params(context.random("size"))))
        self._context, self._own = context, _PrivateState(context.state)
        settings, state = context.settings.model_copy(update={"policy": None}), cast(SearchState, self._own)
        self._search = make_search(replace(context, settings=settings, state=state, starts=(), adviser=None))
        self.best = _transcribed(Candidate(idle_policy(context.task.observation, context.task.action), "random"))
        self._latest: list[Candidate] = []  # what the search last recommended
        self._originals: dict[Candidate, Candidate] = {}  # the policy that each recommended program was written from

    def turn(self) -> Iterator[Batch]:
        batch = self._search.ask()
        self.converged = batch is None
        while batch:
            yield batch
            batch = self._search.tell(batch)
        if not self.converged:
            self._latest = self._search.recommend()[:1] or self._latest
            self._own.incumbent = self._own.incumbent or next(iter(self._latest), None)  # planning needs one at once

    def recommend(self) -> list[Candidate]:
        """Return the best so far, and as programs the search's own choice and its latest recommendation."""
        known = {each.policy.identity for each in self._originals.values()}
        offered = {each.policy.identity: each for each in (*self._search.finalists()[:1], *self._latest)}
        fresh = {_transcribed(each): each for identity, each in offered.items() if identity not in known}
        self._originals |= fresh
        return [self.best, *fresh]

    def adopt(self, incumbent: Candidate) -> None:
        """Make this program the best, and the policy that it was written from the search's own incumbent."""
        if incumbent is not self.best:
            self.best, original = incumbent, self._originals[incumbent]
            self._own.incumbent, self._own.leaders = original, [original, *self._own.leaders]

    def finalists(self) -> list[Candidate]:
        return [replace(_transcribed(each), trusted=each.trusted) for each in self._search.finalists()]


def _transcribed(candidate: Candidate) -> Candidate:
    reason = "a policy without memory, written as a program"
    return Candidate(as_program(candidate.policy), candidate.proposer, reason)


MAX_RUNNING = 4  # the lineages that share the budget (varied)
TURN, LEAST_TURN = 1 / 32, 10  # the share of the budget in one turn, and its fewest episodes (varied)
LONG_START = 5  # the first turns of the user's start, and of the search without memory, which starts blank (varied)
FIRST_TURNS = {START: LONG_START, "search": 2, "critic": 2}  # a new lineage's turns, by proposer; the default is 1


@dataclass(eq=False)
class Lineage(Rival):
    """One program structure, its tuner, and what the tuner has been given."""

    start: Candidate
    search: Tuner | Memoryless
    first_turns: int
    is_ranked: bool = False


class Lineages(GeneratorProposer):
    """The proposer that gives each turn to one lineage's tuner, and keeps the lineages ranked."""

    def __init__(self, context: Context) -> None:
        self._context, self._state = context, context.state
        self._lineages: list[Lineage] = []  # best first, then those that have had no turn
        self._recommended: list[Candidate] = []

    def add(self, candidate: Candidate) -> None:
        """Start a lineage that tunes this candidate."""
        self.enter(Tuner(self._context, candidate), candidate, FIRST_TURNS.get(candidate.proposer, 1))

    def enter(self, search: Tuner | Memoryless, start: Candidate, first_turns: int) -> None:
        """Add a lineage with its own search. It starts level with the running lineage that is charged least."""
        charged = min((each.charged for each in self._still_tuning()[:MAX_RUNNING]), default=0.0)
        self._lineages.append(Lineage(start, search, first_turns, charged=charged))

    @property
    def tuners(self) -> list[Tuner]:
        """The tuners of the programs that have not failed, best first."""
        return [each.search for each in self._not_failed() if isinstance(each.search, Tuner)]

    @property
    def has_newcomer(self) -> bool:
        return any(each.first_turns for each in self._still_tuning())

    @property
    def is_idle(self) -> bool:
        return not self._still_tuning()

    def without_observer(self, result: Candidate) -> Candidate | None:
        """Return the best program without an observer, if the result has one."""
        others = (each.search.best for each in self._not_failed() if not has_observer(each.search.best.policy))
        return next(others, None) if has_observer(result.policy) else None

    def share(self, tuner: Tuner) -> float:
        """Return this tuner's share of the episodes, where the leader's is 1."""
        return RATIO ** -float([each.search for each in self._not_failed()].index(tuner))

    def turn(self) -> Iterator[Batch]:
        state = self._state
        while running := self._still_tuning():
            contenders = running[: MAX_RUNNING if state.remaining > (PHASE + TURN) * state.limit else 1]
            newcomers = [each for each in running if each.first_turns]
            lineage = newcomers[0] if newcomers else next_due(contenders)
            began = state.spent
            yield from self._tune(lineage.search)
            lineage.charge(0 if newcomers else state.spent - began, running.index(lineage))
            lineage.first_turns, lineage.is_ranked = max(lineage.first_turns - 1, 0), True
            yield from self._rank()
            if state.spent > began or not lineage.search.converged:
                return

    def recommend(self) -> list[Candidate]:
        leaders = [each.search.best for each in self._not_failed()[:1]]
        fresh, self._recommended = [each for each in leaders if each not in self._recommended], leaders
        return fresh

    def finalists(self) -> list[Candidate]:
        leader, rest = self._not_failed()[:1], self._not_failed()[1:2]
        return [one for each in leader for one in (*each.search.finalists(), each.search.best)] + [
            each.search.best for each in rest
        ]

    def _tune(self, search: Tuner | Memoryless) -> Iterator[Batch]:
        state = self._state
        until = state.spent + max(TURN * state.limit, LEAST_TURN)
        while state.spent < until and state.remaining and not search.converged and (batch := search.ask()):
            while batch:
                yield batch
                batch = search.tell(batch)

    def _rank(self) -> Iterator[Batch]:
        """Rank what the lineages recommend on the first seeds of the races, so that a race can reuse these episodes."""
        count = min(max(round(TURN * self._state.limit / 2), 2), MANY_SEEDS)
        seeds, ranked = self._context.seeds.common[:count], [each for each in self._lineages if each.is_ranked]
        owners = {candidate: each.search for each in ranked for candidate in each.search.recommend()}
        if len(owners) < 2:
            return
        for one in owners:
            yield Batch([one], [seed for seed in seeds if seed not in one.outcomes])
        order = self._context.objective.ranked([*owners], seeds)
        for each in ranked:
            each.search.adopt(next((one for one in order if owners[one] is each.search), each.search.best))
        ranked.sort(key=lambda each: [*order, each.search.best].index(each.search.best))
        self._lineages = ranked + [each for each in self._lineages if not each.is_ranked]

    def _not_failed(self) -> list[Lineage]:
        return [each for each in self._lineages if not each.search.best.failure]

    def _still_tuning(self) -> list[Lineage]:
        """Return the lineages that have not failed or converged, and that no better one descends from."""
        running, superseded = [], set[Candidate]()
        for each in self._not_failed():
            running += [] if each.search.converged or each.start in superseded else [each]
            superseded.update(each.start.ancestry())
        return running
