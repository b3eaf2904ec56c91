"""The episodes that the search over structures plays: probes, a race of whole designs, and trials of single terms."""

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context
from reflectrl.policy_search.proposers.structures import probing
from reflectrl.policy_search.proposers.structures.choosing import choose_moves
from reflectrl.policy_search.proposers.structures.designs import designs
from reflectrl.policy_search.proposers.structures.evidence import Evidence
from reflectrl.policy_search.proposers.structures.growth import Growth, Move
from reflectrl.policy_search.proposers.structures.structure import Structure, Term
from reflectrl.rollouts.episodes import Trajectory

T = TypeVar("T")
Round = Generator[Batch, None, T]  # asks for episodes, and ends with what they showed

NAME = "blocks"
STEPS = (0.4, 0.12, 1.2)  # a new term's size at its first, second and third trial
RESIZES = (0.35, 2.5)  # of the terms that did best
CLEAR_LEAD = 1.5  # standard errors, on the seeds that did not pick the term
DITHER, DITHERED_PROBES = 0.5, 12


class Rounds:
    """Each round is sized by the episodes that remain."""

    def __init__(self, context: Context) -> None:
        self._context, self._objective, self._seeds = context, context.objective, context.seeds
        self._random = context.random(NAME)
        self._structures: dict[PolicyForm, Structure] = {}
        self._trials: Counter[Term] = Counter()

    def probe(self) -> Round[Evidence]:
        """Random commands: first of falling size, to find what the plant bears, and then of that size."""
        task, count = self._context.task, self._share(0.1, 1, 24)
        shares = probing.SHARES[: max(count // 2, 1) if 0 in task.action.counts else 1]
        ladder = [probing.probe(task.observation, task.action, share, 0, self._random) for share in shares]
        trials = dict(zip(shares, (yield from self._record(ladder, self._seeds.fresh(1))), strict=True))
        share, more = probing.bearable_share(task.action, trials), count - len(shares) if any(trials.values()) else 0
        probes = [probing.probe(task.observation, task.action, share, 1 + each, self._random) for each in range(more)]
        records = [trials[share], *(yield from self._record(probes, self._seeds.rows(more)))]
        return Evidence(task, probing.actuators(task.action, share), [each for found in records for each in found])

    def probe_under(self, evidence: Evidence, leader: Candidate) -> Round[Evidence]:
        """Noise on top of the leader's commands, since random ones may have driven the plant far from its work."""
        growth = yield from self._watch(evidence, replace(leader, outcomes={}), self._seeds.fresh(2))
        if growth is None:
            return evidence
        probes = []
        for salts in self._random.integers(100, 1000, (DITHERED_PROBES, len(evidence.actuators))).tolist():
            moves = [Move(Term(each, probing.Dither(salts[each.index])), 0) for each in evidence.actuators]
            probes.append(next(growth.together(moves, DITHER)).policy())
        records = yield from self._record(probes, self._seeds.rows(len(probes)))
        return Evidence(self._context.task, evidence.actuators, [each for found in records for each in found], evidence)

    def design(self, evidence: Evidence, most: int, kept: int) -> Round[list[Candidate]]:
        """Successive halving of up to `most` designs. The winners, up to `kept`, are made of different blocks."""
        remaining = self._context.standing.remaining
        found = {each.source: each for each in islice(designs(evidence, self._random), self._share(0.2, 6, most))}
        field = [self._candidate(each, each.describe()) for each in found.values() if each.is_short]
        field = [*self._consult(Growth(evidence, evidence.blank(), evidence.episodes), None), *field][:remaining]
        seeds: list[int] = []
        field = yield from self._heat(field, seeds, 1 if remaining < 1000 else 2)
        for count, more in ((len(field) // 3, 2), (len(field) // 6, 4)):
            if count > 1 and count * more <= remaining // 6:
                field = yield from self._heat(self._varied(field, count, max(count // 3, 1)), seeds, more)
        return self._varied(field, self._share(1 / 450, 1, kept), 1)

    def grow(self, evidence: Evidence, leader: Candidate) -> Round[list[Candidate]]:
        """Try terms on the leader and resize the best of them. The winner must be clearly ahead of the leader."""
        parent, seeds = replace(leader, outcomes={}), self._seeds.fresh(2)
        growth = yield from self._watch(evidence, parent, seeds)
        if growth is None:
            return []
        origins: dict[Candidate, tuple[Move, float, int]] = {}  # the move, its step, and which of its signs

        def offspring(move: Move, step: float) -> list[Candidate]:
            reason = f"{'now with' if move.replaces else 'adds'} {growth.structure.describe_term(move.term)}"
            variants = enumerate(growth.variants(move, step))
            made = {
                self._candidate(each, reason, leader): (move, step, sign) for sign, each in variants if each.is_short
            }
            origins.update(made)
            return list(made)

        room, field = self._share(1 / 25, 6, 36), list[Candidate]()
        for move in self._in_order(growth):
            field += offspring(move, STEPS[self._trials[move.term] % len(STEPS)]) if len(field) < room else []
        self._trials.update({origins[each][0].term for each in field})
        yield Batch(field := [*self._consult(growth, leader), *field], seeds)

        field = self._objective.ranked(field, seeds)[: room // 4 + 1]
        resized = [
            each
            for move, step, sign in (origins[each] for each in field[: len(field) // 2 + 1] if each in origins)
            for factor in (() if move.replaces else RESIZES)
            for each in offspring(move, step * factor)[sign : sign + 1]
        ]
        yield Batch(resized, seeds)
        field = self._objective.ranked(field + resized, seeds)[: len(field)]
        for count, more in ((len(field), 3), (3, 5)):
            field = yield from self._heat(
                [*[each for each in field if each is not parent][:count], parent], seeds, more
            )
        if not field or field[0] is parent:
            return []
        margin, error = (1.0, 0.0) if parent.failure else self._objective.lead(field[0], parent, seeds[2:])
        if margin <= CLEAR_LEAD * error:
            return []
        for each in field:  # the runners-up get another chance, on the grown program
            self._trials.pop(origins[each][0].term if each in origins else None, None)
        return field[:1]

    def _in_order(self, growth: Growth) -> list[Move]:
        """Each trial of a move counts against it as much as being rarer by one."""
        moves = [move for move in growth.moves() if self._trials[move.term] < 2 * len(STEPS)]
        return sorted(moves, key=lambda move: move.rarity + self._trials[move.term])

    def _consult(self, growth: Growth, parent: Candidate | None) -> list[Candidate]:
        """The terms that the embedded model would add together, with each of their signs."""
        adviser = self._context.adviser
        if not (adviser and adviser.embedded):
            return []
        options = [move for move in self._in_order(growth) if not move.replaces]
        moves, reason = choose_moves(adviser, self._context.task, growth.structure, options)
        structures = growth.together(moves, STEPS[0] if parent else STEPS[-1]) if moves else ()
        return [
            replace(self._candidate(each, reason, parent), proposer="search") for each in structures if each.is_short
        ]

    def _watch(self, evidence: Evidence, leader: Candidate, seeds: list[int]) -> Round[Growth | None]:
        """How the leader's program could grow, if it can."""
        policy = leader.policy
        if policy.form in self._structures:
            structure: Structure | None = self._structures[policy.form].tuned(policy)
        else:
            structure = evidence.blank().around(policy, evidence.episodes[0].observations[0])
        if structure is None:
            return None
        yield Batch([leader], seeds, probing.record)
        return Growth(evidence, structure, evidence.in_ranks(probing.recall(leader.digest)) or evidence.episodes)

    def _record(self, policies: Sequence[Policy], seeds: list[int] | list[list[int]]) -> Round[list[list[Trajectory]]]:
        probes = [Candidate(each, "probe") for each in policies]
        yield Batch(probes, seeds, probing.record)
        return [probing.recall(each.digest) for each in probes]

    def _heat(self, field: list[Candidate], seeds: list[int], count: int) -> Round[list[Candidate]]:
        """Play `count` more seeds, which join `seeds`, and rank the field on them all."""
        fresh = self._seeds.fresh(count)
        yield Batch(field, fresh, story={"proposer": NAME})
        seeds += fresh
        return self._objective.ranked(field, seeds)

    def _varied(self, field: Sequence[Candidate], count: int, most_alike: int) -> list[Candidate]:
        """The first `count`, of which no more than `most_alike` are made of the same kinds of block."""
        seen: Counter[frozenset[type]] = Counter()
        kept = []
        for each in field:
            kinds = frozenset(type(term.block) for term in self._structures[each.policy.form].gains)
            seen[kinds] += 1
            kept += [each] if seen[kinds] <= most_alike else []
        return kept[:count]

    def _candidate(self, structure: Structure, reason: str, parent: Candidate | None = None) -> Candidate:
        policy = structure.policy()
        self._structures[policy.form] = structure
        return Candidate(policy, NAME, reason, parent)

    def _share(self, part: float, least: int, most: int) -> int:
        return min(max(round(part * self._context.standing.remaining), least), most)
