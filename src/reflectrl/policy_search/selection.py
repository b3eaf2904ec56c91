"""Decides which candidate leads a search (the incumbent), and which one the search returns.

The best mean among many candidates is partly luck, so the result is chosen by a final re-test on fresh seeds. A
finalist is "trusted" if its proposer has more evidence for it than the re-test can gather, as for the average of many
samples of an evolution strategy. Only a clear lead beats it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from reflectrl.base.statistics import standard_error
from reflectrl.evaluation.ranking import Rank, rank
from reflectrl.policy_search.candidate import START, Candidate
from reflectrl.policy_search.constraints import Guards, LimitCorrection
from reflectrl.policy_search.evaluator import BudgetSpent, Evaluator
from reflectrl.policy_search.objective import LimitPenalty
from reflectrl.policy_search.proposer import Batch, Context
from reflectrl.policy_search.state import COMMON_SEEDS, Stream
from reflectrl.policy_search.warm_start import StartRule

MAX_LEADERS = 8
PENALTY_REVISIONS = 12  # how often in a search the penalty for limits is revised
MARGIN_CHECK_SHARE = 0.08  # the share of the budget for measuring the incumbent's margins at those revisions
MIN_EPISODES_EACH = 4  # the fewest episodes that a finalist plays in each round of the re-test
MIN_CONFIRMING, MAX_CONFIRMING = 50, 200  # the fewest and the most fresh seeds that confirm a target
CLEAR_LEAD = 2.5  # the lead, in standard errors, that is needed to beat a trusted finalist
IDLE_SHARE = 0.15  # the share of the re-test's episodes that is kept for the policy that does nothing
MAX_IDLE_SEEDS = 20  # the most seeds on which that policy is played
MIN_DEPTH = 4  # the fewest seeds on which a challenger can win a race
RACE_SHARE = 0.08  # the share of all episodes that routine races may use
EASING, RECOVERY = 3.0, 1.5  # the factors by which the optimisers' weight of the margins falls, and rises again


class Selection:
    """Ranks challengers by the episodes that they have already played, as the papers and the baselines do.

    It also holds what all methods share: confirming a target, adapting the penalty for limits, and the final re-test.
    """

    def __init__(self, context: Context, evaluator: Evaluator, target: float | None) -> None:
        self._context, self._evaluator, self._target = context, evaluator, target
        self._objective, self._state, self._seeds = context.objective, context.state, context.seeds
        self._revised = 1  # the first revision is skipped, to let the search find what controls the plant
        self._objective.penalty = LimitPenalty(len(context.limits), is_mild=context.settings.policy == "program")
        self._safest: list[Candidate] = []  # holds the safest challenger so far, if there is one
        self.confirmed = False  # whether the incumbent has reached the target on enough fresh episodes
        self._rule = StartRule(context, evaluator)
        self._rivals: list[Candidate] = []  # every challenger and finalist

    def admits(self, batch: Batch) -> bool:
        """Return whether the turn that ended with this batch may challenge the incumbent."""
        return True

    def confirmable(self, played: Sequence[Candidate]) -> list[Candidate]:
        """Return those of a turn's candidates that are confirmed to meet the target, recommended or not."""
        return []

    def revise_penalty(self) -> None:
        """Adapt the penalty for limits after a turn.

        The incumbent's margins are measured a fixed number of times in a search, whatever its budget.
        """
        objective, state, incumbent = self._objective, self._state, self._state.incumbent
        if not self._context.limits:
            return
        objective.rescale_penalty(self._evaluator.recent, state.best_return - state.worst_return)
        due = PENALTY_REVISIONS * state.spent // max(state.limit, 1)
        if due > self._revised and incumbent and incumbent.has_score:
            self._revised = due
            count = min(max(int(MARGIN_CHECK_SHARE * state.limit / PENALTY_REVISIONS), 1), state.remaining)
            self._play_fresh([incumbent], count, Stream.CONFIRM)
            objective.penalty.revise(objective.margins(incumbent))

    def challenge(self, candidate: Candidate) -> bool:
        """Let the candidate challenge the incumbent, and return whether it is now the incumbent."""
        state = self._state
        self.confirmed = self._confirms(candidate)
        ranked = self._objective.ranked([candidate] if self.confirmed else [*state.leaders, candidate])
        # A single episode is too little to beat a mean of several.
        state.leaders = sorted(ranked, key=lambda each: len(each.outcomes) <= 1)[:MAX_LEADERS]
        state.incumbent = next(iter(state.leaders), None)
        return state.incumbent is candidate

    def retest(self, finalists: Sequence[Candidate], guards: Guards | None = None) -> Candidate | None:
        """Spend the reserved episodes on the finalists, and return the best, unless doing nothing is better.

        Doing nothing is not tried on real hardware (a rig), which it might harm, or where only the start's numbers may
        change.
        """
        state = self._state
        state.open_reserve()
        self._objective.penalised = False
        may_idle = not (self._evaluator.on_rig or self._context.protections.tune_only_reason)
        wanted = may_idle * min(math.ceil(IDLE_SHARE * state.remaining), MAX_IDLE_SEEDS)
        self._rivals += finalists
        with state.holding_back(wanted):
            winner = self._successive_halving([*filter(self._rule.allows, finalists)], guards)
        winner = winner and self._against_idle(winner, min(wanted, state.remaining))
        if winner and not self._rule.allows(winner):  # the re-test has shown more of it
            others = [each for each in (state.incumbent, self._rule.start) if each and each is not winner]
            return self._objective.best(filter(self._rule.allows, others))
        return winner

    def decided_by(self, winner: Candidate) -> str | None:
        """Return what kept a rival from being the result: the rule about the `start`, the `margins`, or None."""
        objective, reason = self._objective, None
        for rival in dict.fromkeys(self._rivals if self._context.margins and winner.has_score else ()):
            if rival.failure or len(rival.outcomes) < MIN_DEPTH:
                continue
            common = [seed for seed in rival.outcomes if seed in winner.outcomes]
            seeds = common if len(common) >= MIN_DEPTH else None  # a corrected result has played other seeds
            theirs, ours = objective.undisturbed(rival, seeds), objective.undisturbed(winner, seeds)
            error = standard_error(theirs - ours) if seeds else math.hypot(*map(standard_error, (theirs, ours)))
            is_safe = not any(each.undisturbed_violation or each.failed for each in rival.outcomes.values())
            if objective.key(rival, seeds) > objective.key(winner, seeds):
                if rival in self._rule.refused:
                    return "start"
            elif is_safe and theirs.mean() - ours.mean() > CLEAR_LEAD * error:
                reason = "margins"
        return reason

    def _against_idle(self, winner: Candidate, count: int) -> Candidate:
        """Return the better of the winner and doing nothing.

        They are compared on `count` of the winner's seeds, spread evenly from its worst to its best.
        """
        objective, idle = self._objective, self._context.idle()
        played = sorted(
            winner.outcomes.keys() - objective.failing_seeds, key=lambda seed: objective.key(winner, [seed])
        )
        count = min(count, len(played))
        seeds = [played[(2 * place + 1) * len(played) // (2 * count)] for place in range(count)]
        if not seeds or idle.policy.identity == winner.policy.identity:
            return winner
        with suppress(BudgetSpent):
            self._evaluator.play(Batch([idle], seeds))
        return objective.best([winner, idle], list(idle.outcomes)) if idle.has_score else winner

    def _successive_halving(self, finalists: Sequence[Candidate], guards: Guards | None) -> Candidate | None:
        """Return the best finalist by successive halving. `finalists` come best first, which settles ties."""
        state, distinct = self._state, {each.policy.identity: each for each in reversed(finalists)}
        standby = sorted((each for each in distinct.values() if not each.failure), key=finalists.index)
        contenders = list(standby)
        if self._context.limits and contenders:
            contenders = LimitCorrection(self._context, self._evaluator, contenders).finalists(self._safest, guards)
        while len(contenders) > 1 and state.remaining < MIN_EPISODES_EACH * len(contenders) * _rounds(contenders):
            optional = [each for each in contenders[1:] if each.proposer != START]
            if not optional and state.remaining >= len(contenders):
                break
            contenders.remove((optional or contenders)[-1])
        seeds: list[int] = []
        with suppress(BudgetSpent):
            if len(contenders) == 1 and not contenders[0].outcomes:  # it has no rival, but the summary needs its return
                self._play_fresh(contenders, min(MIN_EPISODES_EACH, state.remaining), Stream.RETEST)
            while len(contenders) > 1 and (count := state.remaining // _rounds(contenders) // len(contenders)):
                seeds += self._play_fresh(contenders, count, Stream.RETEST)
                contenders = self._better_half(contenders, seeds)
        # If every finalist broke the simulation here, a policy that never has is better than none.
        return next((each for each in [*contenders, *standby, *self._evaluator.record_holders] if each.has_score), None)

    def _keep_if_safest(self, candidate: Candidate) -> None:
        """Keep the candidate for the final re-test if it is the safest challenger so far."""

        def safety(each: Candidate) -> tuple[Rank, bool, float]:
            objective, is_tried = self._objective, len(each.outcomes) >= MIN_EPISODES_EACH
            return rank(objective.failures(each), objective.violation(each)), is_tried, objective.value(each)

        self._safest = [max([candidate, *self._safest], key=safety)]

    def _better_half(self, contenders: list[Candidate], seeds: list[int]) -> list[Candidate]:
        """Return the half of the finalists that goes on to the next round.

        A trusted finalist and the user's start stay until the last round, because a rival's rare bad episodes take many
        seeds to show. The best so far always stays, so where places are short the worse of those two goes.
        """
        ranked = self._objective.ranked(contenders, seeds)
        if len(ranked) > 2:
            ranked[1:] = sorted(ranked[1:], key=lambda each: not (each.trusted or each.proposer == START))
        elif len(ranked) == 2:
            # A small budget leaves the re-test few seeds, so the start is compared on all that both have played.
            common = [seed for seed in ranked[0].outcomes if seed in ranked[1].outcomes]
            if any(each.proposer == START for each in ranked):
                ranked = self._objective.ranked(ranked, common)
            elif ranked[1].trusted and not self._leads_clearly(ranked[0], ranked[1], seeds):
                ranked.reverse()
        return ranked[: math.ceil(len(contenders) / 2)]

    def _leads_clearly(self, one: Candidate, other: Candidate, seeds: list[int]) -> bool:
        """Return whether `one` is ahead by `CLEAR_LEAD`, or ties on most seeds and is behind on none.

        The second catches rare bad episodes, of which a few never add up to many standard errors.
        """
        margin, error = self._objective.lead(one, other, seeds)
        gaps = self._objective.returns(one, seeds) - self._objective.returns(other, seeds)
        return margin > CLEAR_LEAD * error or (margin > 0 and gaps.min() == np.median(gaps) == 0)

    def _confirms(self, candidate: Candidate) -> bool:
        """Return whether fresh episodes put the mean two standard errors above the target.

        It stops playing as soon as the mean falls below the target.
        """
        target, seeds = self._target, list[int]()
        while target is not None and self._objective.reaches(candidate, target):
            if len(seeds) >= MIN_CONFIRMING:
                returns = self._objective.returns(candidate, seeds)
                if returns.mean() - 2 * standard_error(returns) >= target - 1e-9 * abs(target):
                    return self._rule.allows(candidate)
            count = min(len(seeds) // 3 + 1, max(MIN_CONFIRMING - len(seeds), 0) or MIN_CONFIRMING // 2)
            if len(seeds) >= MAX_CONFIRMING or count > self._state.remaining:
                break
            seeds += self._play_fresh([candidate], count, Stream.CONFIRM)
        return False

    def _play_fresh(self, candidates: list[Candidate], count: int, stream: Stream) -> list[int]:
        """Play the candidates on `count` new seeds, and return the seeds."""
        self._evaluator.play(Batch(candidates, seeds := self._seeds.fresh(count, stream)))
        return seeds


def _rounds(contenders: list[Candidate]) -> int:
    """Return how many halvings leave one finalist."""
    return math.ceil(math.log2(len(contenders)))


class Race(Selection):
    """Compares each challenger with the incumbent on common seeds, as `auto` and users' own methods do.

    A challenger gets more seeds only while it keeps up. Routine races together get a fixed share of the episodes.
    """

    def __init__(self, context: Context, evaluator: Evaluator, target: float | None) -> None:
        super().__init__(context, evaluator, target)
        self._objective.penalised = bool(context.limits)
        self._just_confirmed: Candidate | None = None  # so that its challenge does not confirm it again
        self._spent_confirming = 0  # the budget spent on confirming candidates that nobody recommended
        self._past_incumbents: list[Candidate] = []
        # The budget spent on races; earlier stages count as having used their whole share.
        self._spent = RACE_SHARE * context.state.spent

    def admits(self, batch: Batch) -> bool:
        return batch.decisive or self._spent <= RACE_SHARE * self._state.spent

    def confirmable(self, played: Sequence[Candidate]) -> list[Candidate]:
        """Confirm the turn's best candidate that seems to meet the target.

        One lucky episode often does, so these confirmations have their own share of the budget.
        """
        wants_program = self._context.settings.policy == "program"
        eligible = [each for each in played if each.policy.form.has_memory == wants_program]
        reaching = [each for each in eligible if self._objective.reaches(each, self._target)]
        if self.confirmed or not reaching or self._spent_confirming > 2 * RACE_SHARE * self._state.spent:
            return []
        before, best = self._state.spent, self._objective.best(reaching)
        self._just_confirmed = best if self._confirms(best) else None
        self._spent_confirming += self._state.spent - before
        return [best] if self._just_confirmed else []

    def challenge(self, candidate: Candidate) -> bool:
        state, order = self._state, self._order(candidate)
        before = state.spent
        if not candidate.outcomes:
            self._evaluator.play_missing([candidate], order[:1])
        self.confirmed = candidate is self._just_confirmed or self._confirms(candidate)
        # A candidate that has played many episodes is not dismissed after a few unlucky ones.
        proven = len(candidate.outcomes) > 4 * MIN_DEPTH
        won = self.confirmed or self._beats_incumbent(candidate, order, 3 * MIN_DEPTH if proven else 1)
        if won and not self._rule.allows(candidate):
            # Its margins cost more than the start allows, so the optimisers are sent after cheaper ones.
            won, self._objective.caution = False, self._objective.caution / EASING
        else:
            self._objective.caution = min(self._objective.caution * RECOVERY, 1.0)
            self._keep_if_safest(candidate)
        self._rivals.append(candidate)
        if won:
            state.incumbent, state.best_since = candidate, state.spent
            self._past_incumbents += [] if candidate in self._past_incumbents else [candidate]
        elif self._past_incumbents and (former := self._objective.best(self._past_incumbents)) is not state.incumbent:
            # More episodes have made the incumbent look worse than one that it replaced.
            state.incumbent = former if self._beats_incumbent(former, self._order(former)) else state.incumbent
        ranked = self._objective.ranked(self._past_incumbents)
        state.leaders = sorted(ranked, key=lambda each: each is not state.incumbent)[:MAX_LEADERS]
        # The model's challenges are limited by its calls, and must not crowd out the numeric search's.
        self._spent += 0 if candidate.is_from_model else state.spent - before
        return won

    def _order(self, candidate: Candidate) -> list[int]:
        """Return the common seeds in the order in which to race on them.

        Seeds that either side has played come first, because they cost less. Otherwise they are shuffled, so that the
        same few do not decide every comparison.
        """
        common_seeds, incumbent = self._seeds.common, self._state.incumbent
        order = np.random.default_rng([common_seeds[0], self._state.spent]).permutation(common_seeds).tolist()
        known = incumbent.outcomes if incumbent else {}
        return sorted(order, key=lambda seed: (seed not in candidate.outcomes, seed not in known))

    def _beats_incumbent(self, candidate: Candidate, order: list[int], count: int = 1) -> bool:
        """Return whether the candidate beats the incumbent.

        The race begins with `count` seeds, and doubles them until the candidate is behind, clearly ahead, or has played
        enough.
        """
        objective, rival = self._objective, self._state.incumbent
        # Early on, differences are large and the incumbent changes often.
        depth = min(max(self._state.spent // 40, MIN_DEPTH, count), COMMON_SEEDS)
        if rival and len(rival.outcomes) < depth // 2 and objective.returns(rival).std():
            # An incumbent with only a few episodes may have been lucky, so it gets more.
            self._evaluator.play_missing([rival], [seed for seed in order if seed not in rival.outcomes][:2])
        while rival and not (candidate.failure or rival.failure):
            self._evaluator.play_missing([candidate, rival], order[:count])
            if candidate.failure or rival.failure:
                break
            margin, error = objective.lead(candidate, rival, order[:count])
            if count < MIN_DEPTH:
                error = float(objective.returns(rival).std()) / math.sqrt(count)
            if margin == error == 0 and (count >= MIN_DEPTH or candidate.is_from_model):
                is_tried = len(candidate.outcomes) >= len(rival.outcomes)
                return is_tried and objective.key(candidate) > objective.key(rival)
            if margin < -0.5 * error:
                return False
            if count == depth or (count >= max(MIN_DEPTH, depth // 4) and margin > 4 * error):
                # A network is harder to read, so it must be clearly better.
                return margin > (2 * error if candidate.policy.form.hidden > rival.policy.form.hidden else 0)
            count = min(2 * count, depth)
        return not candidate.failure
