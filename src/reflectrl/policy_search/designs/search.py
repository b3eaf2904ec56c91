"""Search for a controller's structure: probe the plant, race complete designs, and then try single terms on the best.

`Rounds` holds each kind of round. `StructureSearch` decides which one is due, between the turns in which `Lineages`
tunes the winners' constants.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import TypeVar

import numpy as np

from reflectrl.policies.policy import PolicyForm
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.constraints import Clips
from reflectrl.policy_search.designs import probing
from reflectrl.policy_search.designs.blocks import Backlash
from reflectrl.policy_search.designs.constants import FEW_ACTUATORS, FEW_SEEDS, MANY_SEEDS, PHASE, PRICE, RATIO, ladder
from reflectrl.policy_search.designs.evidence import Evidence
from reflectrl.policy_search.designs.first_designs import plain_designs
from reflectrl.policy_search.designs.growth import Growth, Move, choose_moves
from reflectrl.policy_search.designs.guards import bounds, clamped, clipped, narrowed
from reflectrl.policy_search.designs.lineages import LONG_START, Lineages, Memoryless
from reflectrl.policy_search.designs.model_designs import model_designs
from reflectrl.policy_search.designs.observer import Weight, has_observer
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.numeric.tuner import Tuner
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer
from reflectrl.programs.constants import fits
from reflectrl.programs.subset import OutsideSubset
from reflectrl.rollouts.check import history_helps

T = TypeVar("T")
Round = Generator[Batch, None, T]  # yields batches to play, and returns its result

NAME = "blocks"
STEP, RUNGS = 0.4, 3  # a new term's likeliest size (see `Move`), and how many sizes are tried (varied)
BACKLASH = 0.06  # the likeliest play in a linkage, over the reach (varied)
MAX_POOL, LEAST_POOL = 48, 4  # the candidates that begin a race (varied)
NEARLY_LINEAR = 0.1  # a model with less misfit than this is not fitted a third time (varied)
CLEAR_LEAD = 1.645  # the lead that a change needs, in standard errors: a one-sided test at 5%
MAX_CLIPPED = 8  # a limit of size: the limits on commands that get a clip


class Rounds:
    """The kinds of round. Each is a generator that yields batches to play, sized by the remaining budget."""

    def __init__(self, context: Context, prober: probing.Prober) -> None:
        self._prober, self._cap = prober, context.settings.max_constants
        self._context, self._objective, self._seeds = context, context.objective, context.seeds
        self._random = context.random(NAME)
        self._limited = {
            wanted: [(int(index), level) for (role, index), level in context.limits.thresholds() if role == wanted]
            for wanted in ("obs", "action")
        }
        self.only_commands_limited = bool(self._limited["action"]) and not self._limited["obs"]
        self._structures: dict[PolicyForm, Structure] = {}
        self._trials: Counter[Term | Weight] = Counter()
        self._exhausted: set[PolicyForm] = set()  # programs on which every move has had all its trials

    def design(self, evidence: Evidence, leader: Candidate | None = None) -> Round[list[Candidate]]:
        """Race complete designs by successive halving. Return the best of a few kinds, and always one without observer.

        With a `leader`, the plant is first probed again under it, and only designs on the new model race.
        """
        if leader:
            growth = yield from self._observe_for_growth(evidence, replace(leader, outcomes={}), self._seeds.fresh(2))
            if growth is None:
                return []
            sizes = np.array([growth.swing(each) / 2 for each in evidence.actuators])
            evidence = yield from self._prober.closed_loop(growth.structure, sizes, growth.steps)
        modelled = model_designs(evidence, self._context.margins, self._cap, self._random)
        pool = [
            self._candidate(each, f"Designed on the plant's model, from {each.describe()}. {words}")
            for each, words in modelled
        ]
        if not leader:
            if (
                modelled
                and evidence.model
                and evidence.model.misfit > NEARLY_LINEAR / 2
                and not any(evidence.action.counts)
            ):
                linear = next((each for each, _ in modelled if not each.observer), modelled[0][0])
                for width in ladder(BACKLASH, RUNGS):
                    kicked = linear.plus({Term(each, Backlash()): width * each.reach for each in evidence.actuators})
                    pool.append(self._candidate(kicked, f"Built from {kicked.describe()}."))
            count = LEAST_POOL if pool and evidence.is_linear else self._pool_size(2 * PHASE)
            found = {each.source: each for each in islice(plain_designs(evidence, self._random), count)}
            pool += [self._candidate(each, f"Built from {each.describe()}.") for each in found.values()]
            pool = [*self._ask_model(Growth(evidence, evidence.blank(), evidence.episodes), None), *pool]
        remaining, seeds = self._context.state.remaining, list[int]()
        pool = [each for each in pool if fits(each.policy.describe(), self._cap)] or (
            [] if leader else [self._candidate(evidence.blank(), "Built from a constant command.")]
        )
        allowed = int(PHASE * remaining)
        pool = yield from self._play_and_rank(pool[:remaining], seeds, 2 if 2 * len(pool) < allowed else 1)
        while (more := max(len(seeds), 2)) + len(seeds) <= MANY_SEEDS:  # each stage doubles the seeds
            if (count := min(max(len(pool) // RATIO, LEAST_POOL), allowed // more)) < LEAST_POOL:
                break
            pool = yield from self._play_and_rank(self._diverse(pool, count, count // 2), seeds, more)
        winners = self._diverse(pool, 1 if leader else min(max(remaining // LEAST_TO_DESIGN, 1), RATIO), 1)
        return [*dict.fromkeys([*winners, *[each for each in pool if not has_observer(each.policy)][:1]])]

    def grow(self, evidence: Evidence, leader: Candidate) -> Round[list[Candidate]]:
        """Try single changes on the leader, and then the best of them at other sizes and together.

        Returns the winner only if, on seeds that did not select it, it clearly beats the leader by the price of its
        further terms. So a term that earns less than its price is dropped.
        """
        parent, seeds = replace(leader, outcomes={}), self._seeds.fresh(2)
        growth = (
            None
            if leader.policy.form in self._exhausted
            else (yield from self._observe_for_growth(evidence, parent, seeds))
        )
        if growth is None:
            return []
        max_trials = self._pool_size(PHASE / (len(seeds) + 1))
        plans = ([each] for move in self._in_order(growth) for each in growth.sized(move, self._step(move)))
        tried = dict(islice(self._children(growth, leader, plans), max_trials))
        if not tried:
            self._exhausted.add(leader.policy.form)
            return []
        self._trials.update({move.term for [move] in tried.values()})
        yield Batch(pool := [*self._ask_model(growth, leader), *tried], seeds)

        pool = self._objective.ranked(pool, seeds)[: max_trials // RATIO + 1]
        best = [move for each in pool[: len(pool) // RATIO + 1] for move in tried.get(each, ())]
        resized = [[replace(move, step=step)] for move in best if move.step for step in ladder(move.step, RUNGS)[1:]]
        together = [best[: place + 1] for place in range(1, len(best))]
        variants = dict(self._children(growth, leader, [*resized, *together]))
        yield Batch(list(variants), seeds)
        pool = self._objective.ranked([*pool, *variants], seeds)[: len(pool)]
        for more in (FEW_SEEDS, MANY_SEEDS - FEW_SEEDS):
            ranked = yield from self._play_and_rank([*pool, parent], seeds, more)
            pool = [each for each in ranked if each is not parent][: len(pool) // RATIO or 1]

        margin, error = (
            self._objective.lead(pool[0], parent, seeds[-MANY_SEEDS:]) if pool and not parent.failure else (0, 0)
        )
        added = len(self._structures[pool[0].policy.form].gains) - len(growth.structure.gains) if pool else 0
        if margin <= max(CLEAR_LEAD * error, 0) + added * PRICE * self._objective.returns(parent).std():
            return []
        for move in best:  # the runners-up get another chance, on the grown program
            del self._trials[move.term]
        return pool[:1]

    def guard(self, evidence: Evidence, leader: Candidate) -> Round[list[Candidate]]:
        """Try changes that help the leader to keep the limits, on its worst seeds, and return the safest.

        Limited commands are clipped first. Then a bound on a set point is tried, or else an override. The result need
        not beat the leader yet, since the other constants were tuned without it.
        """
        yield Batch([leader], [seed for seed in self._seeds.common[:MANY_SEEDS] if seed not in leader.outcomes])
        seeds = sorted(leader.outcomes, key=lambda seed: min(leader.outcomes[seed].margins, default=0))[:FEW_SEEDS]
        objective, best = self._objective, leader
        clips = self._limited["action"][:MAX_CLIPPED]
        for index in dict(clips):
            structure, reason = self._structure_of(evidence, best), "Now with a limited command clipped."
            levels = [level for command, level in clips if command == index]
            options = narrowed(structure, index, levels) if structure else ()
            yield Batch(pool := [self._candidate(each, reason, best) for each in options], seeds)
            best = min(objective.ranked(pool, seeds), key=lambda each: objective.violation(each, seeds), default=best)
        if best is leader or self._limited["obs"] or objective.violation(best, seeds):
            pool = self.with_bounds(evidence, best)
            if not pool and (
                growth := (yield from self._observe_for_growth(evidence, replace(best, outcomes={}), seeds))
            ):
                steps, count = ladder(STEP, RUNGS), self._pool_size(PHASE / 2 / FEW_SEEDS)
                plans = ([each] for step in steps for move in growth.overrides() for each in growth.sized(move, step))
                pool = [each for each, _ in islice(self._children(growth, best, plans), count)]
            yield Batch(pool, seeds)
            best = max(objective.ranked(pool, seeds), key=lambda each: self._safety(each, seeds), default=best)
        return [] if best is leader else [best]

    def with_bounds(self, evidence: Evidence, parent: Candidate) -> list[Candidate]:
        """Return the parent with each possible bound on a set point.

        A parent that was built from blocks gets the bound in its `Structure`, so that later rounds can still change its
        terms. Any other program gets it as a new first line.
        """
        own = self._structures.get(parent.policy.form)
        children = []
        for bound in bounds(evidence, self._limited["obs"]):
            reason = f"Now with a {bound.word} on {evidence.observation.names[bound.index]}."
            if own and not own.base and bound not in own.bounds:
                structure = replace(own.tuned(parent.policy), bounds=(*own.bounds, bound))
                children.append(self._candidate(structure, reason, parent))
            else:
                with suppress(OutsideSubset):
                    children.append(Candidate(clamped(parent.policy, bound), NAME, reason, parent))
        return children

    def with_clips(self, evidence: Evidence, parent: Candidate, clips: Clips) -> list[Candidate]:
        """Return the parent with these commands clipped, or nothing if its program cannot be extended."""
        structure, reason = self._structure_of(evidence, parent), "Clipped just inside a limit, for single precision."
        return [self._candidate(clipped(structure, clips), reason, parent)] if structure else []

    def _safety(self, candidate: Candidate, seeds: list[int]) -> tuple[float, float]:
        """Return a sort key: fewer violations first, and then more margin to the limits."""
        return -self._objective.violation(candidate, seeds), float(self._objective.margins(candidate, seeds).sum())

    def _children(
        self, growth: Growth, parent: Candidate | None, plans: Iterable[Sequence[Move]]
    ) -> Iterator[tuple[Candidate, Sequence[Move]]]:
        """Yield a candidate for each list of moves that changes the program and keeps it within the cap."""
        for moves in plans:
            with suppress(ValueError, OutsideSubset):  # design weights without a solution, or too long a program
                structure, changes = (
                    growth.after(moves),
                    " and ".join(each.describe(growth.structure) for each in moves),
                )
                if structure is not growth.structure and fits(structure.source, self._cap):
                    yield self._candidate(structure, f"Now {changes}.", parent), moves

    def _step(self, move: Move) -> float:
        return ladder(STEP, RUNGS)[self._trials[move.term] % RUNGS]

    def _in_order(self, growth: Growth) -> list[Move]:
        """Return the moves that have trials left, the least tried first."""
        moves = [move for move in growth.moves() if self._trials[move.term] < 2 * RUNGS]
        return sorted(moves, key=lambda move: self._trials[move.term])

    def _ask_model(self, growth: Growth, parent: Candidate | None) -> list[Candidate]:
        """Return candidates with the terms that the embedded model chooses, in every combination of signs."""
        adviser = self._context.adviser
        if not (adviser and adviser.embedded):
            return []
        moves, reason = choose_moves(adviser, self._context.task, growth.structure, self._in_order(growth))
        plans = product(*(growth.sized(move, STEP if parent else RATIO * STEP) for move in moves))
        return [replace(each, proposer="search", reason=reason) for each, _ in self._children(growth, parent, plans)]

    def _observe_for_growth(self, evidence: Evidence, leader: Candidate, seeds: list[int]) -> Round[Growth | None]:
        """Record the leader's episodes, and return the `Growth` that offers terms for it, or None if it takes none."""
        if (structure := self._structure_of(evidence, leader)) is None:
            return None
        yield Batch([leader], seeds, probing.record)
        episodes = evidence.in_ranks(probing.recall(leader.digest)) or evidence.episodes
        return Growth(evidence, structure, episodes, self._limited["obs"])

    def _structure_of(self, evidence: Evidence, candidate: Candidate) -> Structure | None:
        """Return the candidate's own structure if it is made of blocks, or else one with its program as the base."""
        policy = candidate.policy
        if policy.form in self._structures:
            return self._structures[policy.form].tuned(policy)
        return evidence.blank().around(
            self._context.protections.without_trips(policy), evidence.episodes[0].observations[0]
        )

    def _play_and_rank(self, pool: list[Candidate], seeds: list[int], count: int) -> Round[list[Candidate]]:
        """Play `count` new seeds, append them to `seeds`, and return the candidates ranked on all of `seeds`."""
        fresh = self._seeds.fresh(count)
        yield Batch(pool, fresh, details={"proposer": NAME})
        seeds += fresh
        return self._objective.ranked(pool, seeds)

    def _diverse(self, pool: Sequence[Candidate], count: int, most_alike: int) -> list[Candidate]:
        """Return the first `count` candidates, of which at most `most_alike` have the same kinds of block."""
        seen: Counter[frozenset[type]] = Counter()
        kept = []
        for each in pool:
            structure = self._structures[each.policy.form]
            kinds = frozenset([type(structure.observer), *(type(term.block) for term in structure.gains)])
            seen[kinds] += 1
            kept += [each] if seen[kinds] <= most_alike else []
        return kept[:count]

    def _candidate(self, structure: Structure, reason: str, parent: Candidate | None = None) -> Candidate:
        policy = structure.policy()
        self._structures[policy.form] = structure
        return Candidate(policy, NAME, reason, parent)

    def _pool_size(self, share: float) -> int:
        """Return how many candidates begin a race: this share of the remaining episodes, within bounds."""
        return min(max(round(share * self._context.state.remaining), LEAST_POOL), MAX_POOL)


LEAST_TO_GUARD, LEAST_TO_GROW, LEAST_TO_DESIGN = 40, 200, 300  # the episodes that each round needs left (varied)
MAX_REDESIGNS = 2  # (varied)
WELL_CONTROLLED = 0.75  # a reward this far from the probes' mean (0) to their best (1) is good control (varied)


class StructureSearch(GeneratorProposer):
    """The proposer that runs a round when one is due, and starts a lineage for each winner."""

    def __init__(
        self, context: Context, lineages: Lineages, prober: probing.Prober, memoryless: Memoryless | None
    ) -> None:
        self._objective, self._state, self._starts = context.objective, context.state, context.starts
        self._lineages, self._memoryless, self._rounds = lineages, memoryless, Rounds(context, prober)
        self._prober = prober
        self._evidence: Evidence | None = None
        self._has_designed = False
        self._probed: list[Tuner] = []  # the leaders under which the plant was probed again
        self._has_limits, self._guarded = bool(context.limits), set[Candidate]()
        self._ended = 0  # what had been spent when the last round ended
        self._winners: list[Candidate] = []

    def turn(self) -> Iterator[Batch]:
        if not self._is_due():
            return
        if self._memoryless and self._has_designed and self._evidence and not self._needs_guard():
            memoryless, self._memoryless = self._memoryless, None
            if self._may_do_without_memory(self._evidence):
                self._lineages.enter(memoryless, memoryless.best, LONG_START)
                return
        self._winners = yield from self._round()
        self._ended = self._state.spent
        for winner in self._winners:
            self._lineages.add(winner)

    def recommend(self) -> list[Candidate]:
        return self._winners[:1]

    def guards(self, candidate: Candidate, clips: Clips) -> list[Candidate]:
        """Return variants of a candidate that may keep the limits: with these clips, or else with bounds."""
        if not self._evidence:
            return []
        if clips:
            return self._rounds.with_clips(self._evidence, candidate, clips)
        return self._rounds.with_bounds(self._evidence, candidate)

    def _is_due(self) -> bool:
        """Return whether a round should be played now, rather than more tuning."""
        lineages, state = self._lineages, self._state
        if lineages.is_idle or not (lineages.tuners or lineages.has_newcomer):
            return True
        # Limits on commands are guarded before any tuning. Otherwise the tuner would keep them by lowering the gains,
        # where a clip costs less.
        if self._needs_guard() and (self._rounds.only_commands_limited or not lineages.has_newcomer):
            return True
        if lineages.has_newcomer:
            return False
        if not self._has_designed:  # probes that the model's evidence has paid for make a design cheap
            return self._prober.left >= (LEAST_TO_GUARD if self._prober.evidence else LEAST_TO_DESIGN)
        tuned = (state.spent - self._ended) * lineages.share(lineages.tuners[0])
        # Trials of single terms would find little among many loops, and each takes long to compile.
        may_grow = (
            state.remaining >= LEAST_TO_GROW and lineages.tuners[0].best.policy.form.action.size <= 2 * FEW_ACTUATORS
        )
        return self._may_redesign() or (may_grow and tuned >= PHASE * state.limit)

    def _may_redesign(self) -> bool:
        """Return whether the plant has a model, and a new leader may show it better than the last probes did."""
        latest = self._prober.evidence
        if not (latest and latest.model) or self._prober.left < LEAST_TO_GROW or len(self._probed) >= MAX_REDESIGNS:
            return False
        is_exact = self._probed and latest.model.misfit < NEARLY_LINEAR
        is_promising = latest.has_good_model or any(each.terminated for each in latest.episodes)
        return is_promising and not is_exact and self._lineages.tuners[0] not in self._probed

    def _needs_guard(self) -> bool:
        """Return whether there are limits, and neither the leader nor an ancestor has had a `guard` round."""
        leaders = self._lineages.tuners[:1] if self._has_limits and self._state.remaining >= LEAST_TO_GUARD else []
        return any(self._guarded.isdisjoint(each.start.ancestry()) for each in leaders)

    def _may_do_without_memory(self, evidence: Evidence) -> bool:
        """Return whether the observation seems to be the whole state, and the programs so far leave much to gain."""
        if evidence.stocks:  # the form of the best policy is known, and is among the first designs
            return False
        # Under limits, the incumbent may have given up return that the start shows to be within reach.
        scored = [each for each in (self._state.incumbent, *self._starts) if each and each.has_score and each.steps]
        if not scored:
            return True
        leader = max(scored, key=self._objective.value)
        steps = leader.steps / sum(len(outcome.returns) for outcome in leader.outcomes.values())
        return evidence.progress(self._objective.value(leader), steps) < WELL_CONTROLLED and not history_helps(
            evidence.episodes
        )

    def _round(self) -> Round[list[Candidate]]:
        """Play the next round, after probing if that has not been done, and return its winners."""
        rounds, tuners = self._rounds, self._lineages.tuners
        self._evidence = yield from self._prober.open_loop()
        if self._needs_guard():
            self._guarded.add(tuners[0].start)
            return (yield from rounds.guard(self._evidence, tuners[0].best))
        if not self._has_designed or not tuners:
            self._has_designed = True
            return (yield from rounds.design(self._evidence))
        if self._may_redesign():
            self._probed.append(tuners[0])
            return (yield from rounds.design(self._evidence, tuners[0].best))
        return (yield from rounds.grow(self._evidence, tuners[0].best))
