"""The search over structures: it probes the plant, races whole designs, and then tries single terms."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import TypeVar

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.constraints import Clips
from reflectrl.policy_search.designs import probing
from reflectrl.policy_search.designs.evidence import Evidence
from reflectrl.policy_search.designs.first_designs import designs
from reflectrl.policy_search.designs.growth import Growth, Move, bounds, choose_moves, clamped, clipped, narrowed
from reflectrl.policy_search.designs.lineages import Lineages, Memoryless
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.proposer import Batch, Context, Script
from reflectrl.programs.subset import OutsideSubset
from reflectrl.rollouts.episodes import Trajectory

# The episodes that the search over structures plays: probes, a race of whole designs, and trials of single terms.

T = TypeVar("T")
Round = Generator[Batch, None, T]  # asks for episodes, and ends with what they showed

NAME = "blocks"
STEPS = (0.4, 0.12, 1.2)  # a new term's size at its first, second and third trial
RESIZES = (0.35, 2.5)  # of the terms that did best
CLEAR_LEAD = 1.5  # standard errors, on the seeds that did not pick the term
SURVEYED, HARDEST = 8, 3  # seeds that the leader plays, and those of them on which guards are compared
MAX_CLIPPED = 8
DITHER, DITHERED_PROBES = 0.5, 12


class Rounds:
    """Each round is sized by the episodes that remain."""

    def __init__(self, context: Context) -> None:
        self._context, self._objective, self._seeds = context, context.objective, context.seeds
        self._random = context.random(NAME)
        self._limited = {
            wanted: [(int(index), level) for (role, index), level in context.limits.thresholds() if role == wanted]
            for wanted in ("obs", "action")
        }
        self.only_commands_limited = bool(self._limited["action"]) and not self._limited["obs"]
        self._structures: dict[PolicyForm, Structure] = {}
        self._trials: Counter[Term] = Counter()
        self._exhausted: set[PolicyForm] = set()  # of programs on which every move has had all its trials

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
            moves = [Move(Term(each, probing.Dither(salts[each.index])), step=DITHER) for each in evidence.actuators]
            probes.append(growth.after(moves).policy())
        records = yield from self._record(probes, self._seeds.rows(len(probes)))
        return Evidence(self._context.task, evidence.actuators, [each for found in records for each in found], evidence)

    def design(self, evidence: Evidence, most: int, kept: int) -> Round[list[Candidate]]:
        """Successive halving of up to `most` designs. The winners, up to `kept`, are made of different blocks."""
        remaining = self._context.standing.remaining
        found = {each.source: each for each in islice(designs(evidence, self._random), self._share(0.2, 6, most))}
        short = [each for each in found.values() if each.is_short] or [evidence.blank()]
        field = [self._candidate(each, f"Built from {each.describe()}.") for each in short]
        field = [*self._consult(Growth(evidence, evidence.blank(), evidence.episodes), None), *field][:remaining]
        seeds: list[int] = []
        field = yield from self._heat(field, seeds, 1 if remaining < 1000 else 2)
        for count, more in ((len(field) // 3, 2), (len(field) // 6, 4)):
            if count > 1 and count * more <= remaining // 6:
                field = yield from self._heat(self._varied(field, count, max(count // 3, 1)), seeds, more)
        return self._varied(field, self._share(1 / 450, 1, kept), 1)

    def grow(self, evidence: Evidence, leader: Candidate) -> Round[list[Candidate]]:
        """Try terms on the leader, then the best at other sizes and together. The winner must clearly beat it."""
        parent, seeds = replace(leader, outcomes={}), self._seeds.fresh(2)
        growth = None if leader.policy.form in self._exhausted else (yield from self._watch(evidence, parent, seeds))
        if growth is None:
            return []
        room = self._share(1 / 25, 6, 36)
        plans = ([each] for move in self._in_order(growth) for each in growth.sized(move, self._step(move)))
        tried = dict(islice(self._children(growth, leader, plans), room))
        if not tried:
            self._exhausted.add(leader.policy.form)
            return []
        self._trials.update({move.term for [move] in tried.values()})
        yield Batch(field := [*self._consult(growth, leader), *tried], seeds)

        field = self._objective.ranked(field, seeds)[: room // 4 + 1]
        best = [move for each in field[: room // 8 + 1] for move in tried.get(each, ())]
        resized = [[replace(move, step=move.step * factor)] for move in best if move.step for factor in RESIZES]
        variants = dict(
            self._children(growth, leader, [*resized, *(best[:count] for count in (2, 3)[: len(best) - 1])])
        )
        yield Batch(list(variants), seeds)
        field = self._objective.ranked([*field, *variants], seeds)[: len(field)]
        for more in (3, 5):
            ranked = yield from self._heat([*field, parent], seeds, more)
            field = [each for each in ranked if each is not parent][:3]

        margin, error = self._objective.lead(field[0], parent, seeds[2:]) if field and not parent.failure else (0, 0)
        if margin <= CLEAR_LEAD * error:
            return []
        for move in best:  # the runners-up get another chance, on the grown program
            del self._trials[move.term]
        return field[:1]

    def guard(self, evidence: Evidence, leader: Candidate) -> Round[list[Candidate]]:
        """The leader with its limited commands clipped, and then with a bound on a set point or else an override.

        It need not be ahead yet, since the other constants were tuned to do without.
        """
        yield Batch([leader], [seed for seed in self._seeds.panel[:SURVEYED] if seed not in leader.outcomes])
        seeds = sorted(leader.outcomes, key=lambda seed: min(leader.outcomes[seed].margins, default=0))[:HARDEST]
        objective, best = self._objective, leader
        clips = self._limited["action"][:MAX_CLIPPED]
        for index in dict(clips):
            structure, reason = self._structure_of(evidence, best), "Now with a limited command clipped."
            levels = [level for command, level in clips if command == index]
            options = narrowed(structure, index, levels) if structure else ()
            yield Batch(field := [self._candidate(each, reason, best) for each in options], seeds)
            best = min(objective.ranked(field, seeds), key=lambda each: objective.violation(each, seeds), default=best)
        if best is leader or self._limited["obs"] or objective.violation(best, seeds):
            field = self.with_bounds(evidence, best)
            if not field and (growth := (yield from self._watch(evidence, replace(best, outcomes={}), seeds))):
                plans = ([each] for step in STEPS for move in growth.overrides() for each in growth.sized(move, step))
                field = [each for each, _ in islice(self._children(growth, best, plans), self._share(1 / 50, 2, 18))]
            yield Batch(field, seeds)
            best = max(objective.ranked(field, seeds), key=lambda each: self._safety(each, seeds), default=best)
        return [] if best is leader else [best]

    def with_bounds(self, evidence: Evidence, parent: Candidate) -> list[Candidate]:
        """A program of our own stays a structure, so that it can still grow within one function."""
        own = self._structures.get(parent.policy.form)
        children = []
        for bound in bounds(evidence):
            reason = f"Now with a {bound.word} on {evidence.observation.names[bound.index]}."
            if own and not own.base and bound not in own.bounds:
                structure = replace(own.tuned(parent.policy), bounds=(*own.bounds, bound))
                children.append(self._candidate(structure, reason, parent))
            else:
                with suppress(OutsideSubset):
                    children.append(Candidate(clamped(parent.policy, bound), NAME, reason, parent))
        return children

    def with_clips(self, evidence: Evidence, parent: Candidate, clips: Clips) -> list[Candidate]:
        structure, reason = self._structure_of(evidence, parent), "Clipped just inside a limit, for single precision."
        return [self._candidate(clipped(structure, clips), reason, parent)] if structure else []

    def _safety(self, candidate: Candidate, seeds: list[int]) -> tuple[float, float]:
        """Where nothing breaks a limit, the room that is left tells a useful guard from a useless one."""
        return -self._objective.violation(candidate, seeds), float(self._objective.margins(candidate, seeds).sum())

    def _children(
        self, growth: Growth, parent: Candidate | None, plans: Iterable[Sequence[Move]]
    ) -> Iterator[tuple[Candidate, Sequence[Move]]]:
        """A candidate for each plan that changes the program and leaves it short."""
        for moves in plans:
            structure = growth.after(moves)
            if structure is not growth.structure and structure.is_short:
                terms = " and ".join(structure.describe_term(move.term) for move in moves)
                yield self._candidate(structure, f"Now with {terms}.", parent), moves

    def _step(self, move: Move) -> float:
        return STEPS[self._trials[move.term] % len(STEPS)]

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
        plans = product(*(growth.sized(move, STEPS[0] if parent else STEPS[-1]) for move in moves))
        return [replace(each, proposer="search", reason=reason) for each, _ in self._children(growth, parent, plans)]

    def _watch(self, evidence: Evidence, leader: Candidate, seeds: list[int]) -> Round[Growth | None]:
        """How the leader's program could grow, if it can."""
        if (structure := self._structure_of(evidence, leader)) is None:
            return None
        yield Batch([leader], seeds, probing.record)
        episodes = evidence.in_ranks(probing.recall(leader.digest)) or evidence.episodes
        return Growth(evidence, structure, episodes, self._limited["obs"])

    def _structure_of(self, evidence: Evidence, candidate: Candidate) -> Structure | None:
        policy = candidate.policy
        if policy.form in self._structures:
            return self._structures[policy.form].tuned(policy)
        return evidence.blank().around(
            self._context.protections.without_trips(policy), evidence.episodes[0].observations[0]
        )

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


# The proposer of structures: when it probes, designs and grows, between the turns in which programs are tuned.

# Episodes that must be left for a round. Fewer are better spent on the constants of the programs that there are.
LEAST_TO_GUARD, LEAST_TO_GROW, LEAST_TO_DESIGN, LEAST_TO_REDESIGN = 40, 200, 300, 600
TUNING_BETWEEN_ROUNDS = 0.08  # of the budget
PLAIN_TURNS = 5  # it starts from nothing, so it needs longer to show what it can do
WELL_CONTROLLED = 0.75  # of the way from the probes' mean reward to their best


class StructureSearch(Script):
    def __init__(self, context: Context, lineages: Lineages, plain: Memoryless | None) -> None:
        self._objective, self._standing, self._starts = context.objective, context.standing, context.starts
        self._lineages, self._plain, self._rounds = lineages, plain, Rounds(context)
        self._evidence: Evidence | None = None
        self._has_designed = self._has_redesigned = False
        self._has_limits, self._guarded = bool(context.limits), set[Candidate]()
        self._ended = 0  # what had been spent when the last round ended
        self._winners: list[Candidate] = []

    def turn(self) -> Iterator[Batch]:
        if not self._is_due():
            return
        if self._plain and self._has_designed and self._evidence and not self._needs_guard():
            plain, self._plain = self._plain, None
            if self._may_do_without_memory(self._evidence):
                self._lineages.enter(plain, plain.best, PLAIN_TURNS)
                return
        self._winners = yield from self._round()
        self._ended = self._standing.spent
        for winner in self._winners:
            self._lineages.add(winner)

    def recommend(self) -> list[Candidate]:
        return self._winners[:1]

    def guards(self, candidate: Candidate, clips: Clips) -> list[Candidate]:
        if not self._evidence:
            return []
        if clips:
            return self._rounds.with_clips(self._evidence, candidate, clips)
        return self._rounds.with_bounds(self._evidence, candidate)

    def _is_due(self) -> bool:
        lineages, standing = self._lineages, self._standing
        if lineages.is_idle or not (lineages.tuners or lineages.has_newcomer):
            return True
        # A clip comes before any tuning, which would keep the limit by lowering the gains.
        if self._needs_guard() and (self._rounds.only_commands_limited or not lineages.has_newcomer):
            return True
        if lineages.has_newcomer or standing.remaining < (LEAST_TO_GROW if self._has_designed else LEAST_TO_DESIGN):
            return False
        tuned = (standing.spent - self._ended) * lineages.share(lineages.tuners[0])
        return not self._has_designed or tuned >= TUNING_BETWEEN_ROUNDS * standing.limit

    def _needs_guard(self) -> bool:
        """Whether there are limits, and neither the leader nor a forebear has been tried with a guard."""
        leaders = self._lineages.tuners[:1] if self._has_limits and self._standing.remaining >= LEAST_TO_GUARD else []
        return any(self._guarded.isdisjoint(each.start.lineage()) for each in leaders)

    def _may_do_without_memory(self, evidence: Evidence) -> bool:
        """Whether the observation seems to show the whole state, and the programs so far leave much to gain."""
        # Under limits, the incumbent may have given up return that the start shows to be within reach.
        scored = [each for each in (self._standing.incumbent, *self._starts) if each and each.has_score and each.steps]
        if not scored:
            return True
        leader = max(scored, key=self._objective.value)
        steps = leader.steps / sum(len(outcome.returns) for outcome in leader.outcomes.values())
        return not evidence.hides_state and evidence.progress(self._objective.value(leader), steps) < WELL_CONTROLLED

    def _round(self) -> Round[list[Candidate]]:
        rounds, tuners = self._rounds, self._lineages.tuners
        self._evidence = self._evidence or (yield from rounds.probe())
        if self._needs_guard():
            self._guarded.add(tuners[0].start)
            return (yield from rounds.guard(self._evidence, tuners[0].best))
        if not self._has_designed or not tuners:
            self._has_designed = True
            return (yield from rounds.design(self._evidence, most=60, kept=3))
        if self._has_redesigned or not self._evidence.dynamics or self._standing.remaining < LEAST_TO_REDESIGN:
            return (yield from rounds.grow(self._evidence, tuners[0].best))
        self._has_redesigned = True
        closer = yield from rounds.probe_under(self._evidence, tuners[0].best)
        return (yield from rounds.design(closer, most=40, kept=1))
