"""`auto`'s own search as one lineage among the programs, for the plants on which plain feedback or a table is best."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

from reflectrl.policies.kinds import idle_policy
from reflectrl.policies.mlp import MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Proposer, Script
from reflectrl.policy_search.core.standing import Standing
from reflectrl.policy_search.proposers.structures.transcription import as_program

RACE_SEEDS = (2, 6, 12)  # of the panel; a challenger that is behind after any of them is out
RACE_SHARE = 0.15  # of its episodes


class _OwnStanding:
    """The search's budget, with a champion of its own."""

    def __init__(self, shared: Standing) -> None:
        self._shared = shared
        self.incumbent: Candidate | None = None
        self.leaders: list[Candidate] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)


class Memoryless(Script):
    """Stands where a tuner would. `best` is the search's champion, written out as a program."""

    converged = False

    def __init__(self, context: Context, make_search: Callable[[Context], Proposer]) -> None:
        """Raises `OutsideSubset` if the largest policy that the search may reach does not fit a program."""
        form = context.form
        largest = form if form.choices else MlpForm(form.observation, form.action, context.settings.hidden)
        as_program(Policy(largest, largest.random_params(context.random("size"))))
        self._context, self._own = context, _OwnStanding(context.standing)
        settings, standing = context.settings.model_copy(update={"policy": None}), cast(Standing, self._own)
        self._search = make_search(replace(context, settings=settings, standing=standing, starts=(), adviser=None))
        self.best = _written_out(Candidate(idle_policy(context.task.observation, context.task.action), "random"))
        self.spent = self._raced = 0

    def turn(self) -> Iterator[Batch]:
        standing = self._context.standing
        began, batch = standing.spent, self._search.ask()
        self.converged = batch is None
        while batch:
            yield batch
            is_decisive, batch = batch.decisive, self._search.tell(batch)
        searched = standing.spent
        if not self.converged and (is_decisive or self._raced <= RACE_SHARE * self.spent):
            for challenger in self._search.recommend():
                yield from self._race(challenger)
        self.spent, self._raced = self.spent + standing.spent - began, self._raced + standing.spent - searched

    def finalists(self) -> list[Candidate]:
        return [*map(_written_out, self._search.finalists())]

    def _race(self, challenger: Candidate) -> Iterator[Batch]:
        objective, champion = self._context.objective, self._own.incumbent
        for count in RACE_SEEDS if champion else RACE_SEEDS[:1]:
            seeds = self._context.seeds.panel[-count:]  # the lineages are ranked on the other end
            for each in filter(None, (champion, challenger)):
                yield Batch([each], [seed for seed in seeds if seed not in each.outcomes])
            if challenger.failure or (champion and objective.key(challenger, seeds) < objective.key(champion, seeds)):
                return
        if challenger is not champion:
            self._own.incumbent, self._own.leaders = challenger, [challenger, *self._own.leaders[:3]]
            self.best = _written_out(challenger)
            self._search.adopt(challenger)


def _written_out(candidate: Candidate) -> Candidate:
    reason = "a policy without memory, written as a program"
    return Candidate(as_program(candidate.policy), candidate.proposer, reason, trusted=candidate.trusted)
