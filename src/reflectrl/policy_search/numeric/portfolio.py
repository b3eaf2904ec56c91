"""`auto`'s search over linear and MLP policies: two evolution strategies that take turns, and one round of planning.

The explorer is CMA-ES from a blank policy, and the refiner is NES from a good one. Both step in scaled coordinates.
Each one's current policy, its answer, is scored from time to time on the same seeds. That ranks them, and scheduler.py
shares the budget by rank.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reflectrl.policies.linear import LinearForm, MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.llm.review import EVIDENCE
from reflectrl.policy_search.numeric.coordinates import Scales
from reflectrl.policy_search.numeric.evolution import Cma, EvolutionRun, Nes
from reflectrl.policy_search.numeric.planning import ModelBasedPlanner
from reflectrl.policy_search.numeric.screening import Screening
from reflectrl.policy_search.objective import Objective
from reflectrl.policy_search.proposer import Batch, Context, Proposer
from reflectrl.policy_search.scheduler import Rival, next_due

NOISE = 1.5  # a difference below this many standard errors is ignored


@dataclass(eq=False)
class Member(Rival):
    """The explorer or the refiner, with its answers so far and the budget that it has used."""

    search: EvolutionRun
    answers: list[tuple[float, Candidate]]  # (share of the budget used so far, its policy then), oldest first

    @property
    def spent(self) -> float:
        return self.answers[-1][0]


@dataclass(frozen=True)
class Comparer:
    """Compares candidates on a fixed set of seeds."""

    objective: Objective
    seeds: Sequence[int]

    def lead(self, one: Candidate, other: Candidate) -> tuple[float, float]:
        """Return a lower and an upper bound on how far `one` is ahead, from the seeds that both have played."""
        if one.failure or other.failure:
            return (-math.inf, -math.inf) if one.failure else (math.inf, math.inf)
        seeds = [seed for seed in self.seeds if seed in one.outcomes and seed in other.outcomes]
        margin, error = self.objective.lead(one, other, seeds) if seeds else (0.0, math.inf)
        return margin - NOISE * error, margin + NOISE * error

    def keeps_up(self, one: Candidate, other: Candidate) -> bool:
        """Return whether `one` scored at least as well as `other`."""
        least, most = self.lead(one, other)
        return least >= -most  # the middle of the two bounds, which is the mean lead, is not negative

    def latest(self, member: Member) -> Candidate:
        """Return the better of a member's last two answers, since an optimiser's centre fluctuates."""
        return self.objective.best([each for _, each in member.answers[1:][-2:] or member.answers], self.seeds)

    def ranked(self, members: Sequence[Member]) -> list[Member]:
        """Return the members, best forecast first. Differences within the noise are ties, which keep their order.

        A forecast is a member's score plus what the latter half of its episodes gained, so that one which has stalled
        makes room for one that is catching up.
        """
        best = self.objective.best(map(self.latest, members), self.seeds)

        def forecast(member: Member) -> float:
            earlier = self.objective.best([x for spent, x in member.answers if spent <= member.spent / 2], self.seeds)
            (least, most), gain = self.lead(self.latest(member), best), self.lead(self.latest(member), earlier)[0]
            return min(max(least, 0.0), most) + (gain if 0 < gain < math.inf else 0.0)

        return sorted(members, key=forecast, reverse=True)


MAX_COMPARISON_SEEDS = 16  # the most seeds on which optimisers are compared
MAX_SLICE = 1 / 16  # the largest share of the budget that an optimiser uses before it is scored again
PLANNING_AT, REFINING_AT = 0.15, 0.6  # the shares of the budget after which each begins
STEP = 0.25  # the first step size: in halves of an action's range, or for the refiner relative to its start's strength
NEGLIGIBLE = 0.02  # a lead below this share of the incumbent's gain over random policies does not count

Turns = Iterator[Proposer | Batch]  # yields the proposer whose turn it is, or a batch that the portfolio needs


class Portfolio(Proposer):
    """Passes each of its turns to the screening, the explorer, the planner or the refiner."""

    def __init__(self, context: Context, form: LinearForm) -> None:
        self._context, self._form, self._state = context, form, context.state
        self._random = np.random.default_rng(context.seed)
        self._screening = Screening(context, form, self._random)
        self._comparer = Comparer(
            context.objective, context.seeds.common[: min(max(context.state.limit // 250, 4), MAX_COMPARISON_SEEDS)]
        )
        self._members: dict[str, Member] = {}
        self._planner: ModelBasedPlanner | None = None
        self._refiner_start: Candidate | None = None  # a good policy from elsewhere, for the refiner to start from
        self._refining_step = STEP
        self._turns, self._recommended = self._schedule(), list[Candidate]()

    @property
    def scales(self) -> Scales:
        """The scales of the leading evolution strategy, or of the screening before there is one."""
        return self._ranked()[0].search.scales if self._members else self._screening.scales

    def ask(self) -> Batch | None:
        self._turn = next(self._turns)
        return self._turn.ask() if isinstance(self._turn, Proposer) else self._turn

    def tell(self, batch: Batch) -> Batch | None:
        if isinstance(self._turn, Proposer):
            return self._turn.tell(batch)
        rival = self._state.incumbent  # a clear leader races even if races have used up their share
        batch.decisive = not rival or self._comparer.lead(batch.candidates[0], rival)[0] > 0
        return None

    def recommend(self) -> list[Candidate]:
        """Return the candidates to race. An optimiser's answer races only after `_score` has played it."""
        turn, rival = self._turn, self._state.incumbent
        if isinstance(turn, Proposer):
            self._recommended = turn.recommend()
        else:
            scored = [] if turn.digest else turn.candidates
            self._recommended = [each for each in scored if not rival or self._comparer.keeps_up(each, rival)]
        return self._recommended

    def adopt(self, incumbent: Candidate) -> None:
        """Queue an incumbent from another proposer as the refiner's next start."""
        self._refiner_start = None if incumbent in self._recommended else incumbent

    def finalists(self) -> list[Candidate]:
        """Return the planner's and the optimisers' best. A leading NES answer is trusted, as a mean of many samples."""
        answers = [each.search.answer() for each in self._ranked() if each.spent]
        for answer in answers[:1]:
            answer.trusted = answer.proposer == Nes.name
        planned = self._planner.finalists() if self._planner else []
        return [*planned, *answers, *map(self._comparer.latest, self._ranked())]

    def _schedule(self) -> Turns:
        """Yield every turn of the search: the screening, then the two optimisers, with planning in between."""
        context, screening = self._context, self._screening
        while not screening.is_over:
            yield screening
        yield from self._score(screening.idle)
        scales, bonus = screening.scales, screening.survival_bonus()
        explorer = EvolutionRun(
            context, Candidate(scales.blank(self._random), "idle"), Cma, STEP, scales, self._random, bonus
        )
        self._members["explorer"] = Member(explorer, [(0.0, screening.idle)])
        while True:
            if not self._planner and self._state.progress > PLANNING_AT:
                yield from self._plan()
            yield from self._refine()
            yield from self._run_next_optimiser()

    def _run_next_optimiser(self) -> Turns:
        """Run the optimiser that is next for a slice of the budget, and score its answer.

        Slices start short and grow, so that first answers come soon.
        """
        ranked, state = self._ranked(), self._state
        member = next_due(ranked)
        began, episodes = state.progress, state.spent
        until = began + min(max(member.spent / 2, MAX_SLICE / 8), MAX_SLICE)
        while state.progress < until or state.spent < episodes + 4 * len(self._comparer.seeds):
            yield member.search
        yield from self._score(answer := member.search.answer())
        if answer.failure and member is self._members["explorer"]:  # gains that break the plant may do well at half
            halved = (answer.policy.params + self.scales.middle(self._form)) / 2
            self._refiner_start = Candidate(Policy(self._form, halved), answer.proposer)
        # Many tasks show no progress for long, so at first the explorer has a leader's share whatever its rank.
        is_favoured = member is self._members["explorer"] and not (self._is_time_to_refine() or self._context.starts)
        member.charge(state.progress - began, 0 if is_favoured else ranked.index(member))
        member.answers.append((member.spent + state.progress - began, answer))

    def _plan(self) -> Turns:
        """Run the model-based planner. If its network is about as good as the incumbent, queue it for the refiner."""
        form, settings = self._form, self._context.settings
        network = form if settings.policy else MlpForm(form.observation, form.action, settings.hidden)
        self._planner = planner = ModelBasedPlanner(self._context, network, self.scales)
        while not planner.is_over:
            yield planner
        if (winner := planner.winner) and (incumbent := self._state.incumbent):
            yield from self._score(winner, incumbent)
            # A network that is further behind waits for the re-test.
            if self._comparer.lead(incumbent, winner)[1] < self._negligible(incumbent):
                self._refiner_start = winner

    def _refine(self) -> Turns:
        """Start or restart the refiner if there is a reason to.

        It starts from a queued policy; or from its last start with half the step size, if it has lost ground; or,
        late in the search, from an incumbent that is clearly ahead of it.
        """
        refiner = self._members.get("refiner")
        incumbent = next((each for each in self._state.leaders if not each.failure), None)
        start, self._refiner_start = self._refiner_start, None
        if not start and refiner and self._comparer.lead(refiner.answers[0][1], refiner.answers[-1][1])[0] > 0:
            start, self._refining_step = refiner.answers[0][1], self._refining_step / 2
        if not start and incumbent and self._is_time_to_refine():
            yield from self._score(incumbent)
            if not refiner or self._comparer.lead(incumbent, self._comparer.latest(refiner))[0] > self._negligible(
                incumbent
            ):
                start = incumbent
        if start:
            yield from self._refine_from(start)

    def _refine_from(self, start: Candidate) -> Turns:
        """Start the refiner from `start`, with scales from the states that this policy visits."""
        yield from self._score(start)
        if start.failure:
            return
        watched = Candidate(start.policy, EVIDENCE if start.is_from_model else start.proposer)
        yield Batch([watched], self._context.seeds.fresh(2), self._screening.scales.digest)
        scales = self._screening.scales.anew([watched.digest])
        step = self._refining_step * (scales.strength(start.policy) or 1.0)
        refiner = EvolutionRun(self._context, start, Nes, step, scales, self._random)
        self._members["refiner"] = Member(refiner, [(0.0, start)], charged=next_due(self._members.values()).charged)

    def _score(self, *candidates: Candidate) -> Turns:
        """Play each candidate on those of the comparer's seeds that it has not played yet."""
        for each in candidates:
            if not each.failure and (seeds := [seed for seed in self._comparer.seeds if seed not in each.outcomes]):
                yield Batch([each], seeds, details={"proposer": EVIDENCE} if each.is_from_model else {})

    def _ranked(self) -> list[Member]:
        """Return the members, best forecast first. The refiner wins ties."""
        members = [self._members[name] for name in sorted(self._members, key=lambda name: name != "refiner")]
        return self._comparer.ranked(members) if members else []

    def _is_time_to_refine(self) -> bool:
        """Return whether it is late in the budget, or one of the explorer's answers has failed."""
        answers = self._members["explorer"].answers
        return self._state.progress > REFINING_AT or any(each.failure for _, each in answers)

    def _negligible(self, incumbent: Candidate) -> float:
        return NEGLIGIBLE * abs(self._context.objective.value(incumbent) - self._screening.typical)
