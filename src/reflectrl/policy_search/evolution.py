"""`auto`'s numeric proposer for linear and MLP policies: screen at random, climb, and change course on a plateau."""

import numpy as np

from reflectrl.policies.kinds import MAX_PARAMS
from reflectrl.policies.mlp import MlpForm
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.climb import PLATEAU, Climb, only_chooses
from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.race import Race
from reflectrl.policy_search.screening import Screening
from reflectrl.policy_search.selection import lead
from reflectrl.policy_search.strategies import MeanStrategy, RankStrategy
from reflectrl.policy_search.surveying.survey import Survey
from reflectrl.policy_search.whitening import Whitening

SCREENED = 32
NOISE_PROBE = 32  # episodes; the race alone may never have met a rare failure
MAX_GUESSABLE = 24  # parameters; with more, a random policy's luck says little
FIRST_STEP = 0.3  # from the idle policy, in halves of an action's range
NEAR, FAR, WIDE = 0.35, 0.7, 1.8  # steps from any other policy, relative to its strength
POLISH_STEP, POLISH_NARROWING = 0.2, 8  # from a network that has learnt a plan, and how far that may be divided
NOISE = 0.02  # a spread of returns above this share of the gain over chance calls for MeanStrategy
LOSS = 0.5  # of the gain over chance; widened steps that lose more are too wide
FINISH_EARLY, FINISH_LATE = 0.4, 0.15  # the share of the budget in which the best climb settles


class Evolution:
    def __init__(self, form: PolicyForm, judge: Judge, race: Race, seed: int, hidden: int) -> None:
        """`hidden` is the size of the MLP that a stalled linear policy may grow into; 0 if it may not."""
        self._form, self._judge, self._race = form, judge, race
        larger = MlpForm(form.observation, form.action, hidden)
        self._larger = larger if hidden and larger.size <= MAX_PARAMS else None
        self._random = np.random.default_rng(seed)
        self._whitening = Whitening(form)
        self._current: Screening | Climb = self._new_screening()
        self._best_climb: Climb | None = None
        self._chance: float | None = None  # what a random policy earns
        self._fresh_starts = self._plateaus = 0
        self._noisy = self._has_polished = False
        self._finish = 0  # the episodes that were left when the finish began
        self._survey = Survey(self._larger or form, judge, race, self._whitening, seed)

    def step(self) -> list[Candidate]:
        """Propose and evaluate one batch."""
        if self._survey.is_due(stalled=self._plateaus > 0):
            batch = self._survey.round()
            if (winner := self._survey.winner) and winner is self._race.incumbent:
                self._polish(winner)
            if batch:
                return batch
        return self._screen(self._current) if isinstance(self._current, Screening) else self._climb(self._current)

    def recentre(self, candidate: Candidate) -> None:
        """Go on from a proposal that beat everything so far."""
        self._judge.evaluate([candidate], self._judge.fresh_seeds(1), self._whitening.digest)
        self._whitening.update([candidate.digest])
        self._best_climb = self._start(candidate.policy, NEAR)

    def scales(self) -> str:
        """The observation's statistics, for the model."""
        entries = zip(self._form.feature_names, self._whitening.mean, self._whitening.deviation, strict=True)
        return "; ".join(f"{name} {a:.2g} +- {b:.2g}" for name, a, b in entries) if self._whitening.is_measured else ""

    def finalists(self) -> tuple[list[Candidate], Candidate | None]:
        """Who enters the final re-test, and who wins unless clearly beaten: the well-tried centre."""
        answer = self._current.answer() if self._finish and isinstance(self._current, Climb) else None
        leaders = self._race.leaders
        return [*filter(None, [answer, *leaders[:1], self._survey.finalist]), *leaders[1:]], answer

    def _screen(self, screening: Screening) -> list[Candidate]:
        race, batch = self._race, screening.draw()
        best = max(batch, key=Candidate.rank)
        if race.reaches_target(best) or race.incumbent is None:
            race.challenge(best)
        if race.confirmed or len(screening.ranked) < SCREENED // 2:
            return batch
        opening = race.incumbent if self._chance is None else None
        self._chance = screening.typical if self._chance is None else self._chance
        if opening and opening.is_from_model and opening.rank() > screening.ranked[0].rank():
            self.recentre(opening)
        elif len(screening.ranked) >= SCREENED:
            self._start_afresh(screening)
        return batch

    def _start_afresh(self, screening: Screening) -> None:
        form = self._form
        winner, by_luck = screening.final()
        won = winner is not None and self._race.challenge(winner)
        if winner and screening.stands_out() and form.size <= MAX_GUESSABLE:
            self._noisy |= by_luck
            climb = self._start(winner.policy, WIDE if self._noisy else FAR)
        else:
            # Every third start leaves the wage in, since lasting may be the very point.
            wage = 0.0 if self._fresh_starts % 3 == 2 else screening.wage()
            strategy = RankStrategy(form.size, FIRST_STEP, self._random)
            climb = self._current = Climb(Policy(form, self._whitening.idle(form)), strategy, wage)
        self._best_climb = climb if won else self._best_climb or climb
        self._fresh_starts += 1

    def _climb(self, climb: Climb) -> list[Candidate]:
        race, before = self._race, self._judge.episodes
        batch = climb.generation(self._judge, self._whitening, self._random)
        best = max(batch, key=Candidate.rank)
        if race.affordable(near_target=race.reaches_target(best)):
            remarkable = race.reaches_target(best) or not race.incumbent or best.rank() > race.incumbent.returns.max()
            for challenger in [climb.answer(), best][: 1 + remarkable]:
                self._best_climb = climb if race.challenge(challenger) else self._best_climb
        if self._finish:
            climb.settle((self._judge.episodes - before) / self._finish)
        if race.incumbent and not race.confirmed and not self._finish:
            self._reconsider(climb, race.incumbent)
        return batch

    def _reconsider(self, climb: Climb, incumbent: Candidate) -> None:
        judge, race = self._judge, self._race
        gained = self._gained(incumbent)
        stalled, by_rank = climb.stalled(gained), isinstance(climb.strategy, RankStrategy)
        # Settling early would cut short a fast climb, or give up on a target that is still far off.
        far_off = race.target is not None and race.target - incumbent.rank() > 0.1 * gained
        late = far_off or (by_rank and climb is self._best_climb and not stalled)
        stalled |= not (by_rank or far_off) and self._has_outgrown_linear(climb, incumbent)
        if judge.remaining < (FINISH_LATE if late else FINISH_EARLY) * judge.limit:
            self._finish, self._noisy = max(judge.remaining, 1), True
            self._refine(self._best_climb or climb, incumbent)
        elif stalled:
            if not self._noisy:
                judge.evaluate([incumbent], judge.fresh_seeds(min(NOISE_PROBE, judge.remaining)))
            self._noisy |= any(each.returns.std() > NOISE * gained for each in race.leaders[:4])
            if self._noisy and by_rank and climb is self._best_climb:
                self._refine(climb, incumbent)
                return
            self._change_course(incumbent, may_be_trapped=bool(far_off or climb.wage))

    def _has_outgrown_linear(self, climb: Climb, incumbent: Candidate) -> bool:
        """Noisy samples score higher as their steps shrink, which hides a plateau. The incumbents do not."""
        form = climb.form
        if not self._larger or form.hidden or form.size > MAX_GUESSABLE or only_chooses(form):
            return False
        if not (earlier := climb.end_stretch(incumbent)):
            return False
        seeds = [seed for seed in incumbent.scores if seed in earlier.scores]
        return bool(seeds) and lead(incumbent, earlier, seeds)[0] <= PLATEAU * self._gained(incumbent)

    def _change_course(self, incumbent: Candidate, may_be_trapped: bool) -> None:
        """Fresh starts and hidden units take turns. Fresh starts come first in a trap, and a staircase has many."""
        self._plateaus += 1
        if self._plateaus % 3 if only_chooses(self._form) else self._plateaus % 2 == may_be_trapped:
            self._current = self._new_screening()
        elif self._survey.winner and not self._has_polished:
            self._polish(self._survey.winner)
        else:
            self._start(self._grown(incumbent.policy), NEAR)

    def _polish(self, network: Candidate) -> None:
        strategy = MeanStrategy(network.policy.form.size, POLISH_STEP, self._random)
        self._current = climb = Climb(network.policy, strategy, polishes=True)
        climb.probe(network.rank() - LOSS * self._gained(network), POLISH_NARROWING)
        self._best_climb = climb if network is self._race.incumbent else self._best_climb
        self._has_polished = True

    def _refine(self, climb: Climb, incumbent: Candidate) -> None:
        """Go on from `climb` with the strategy that weighs returns."""
        if isinstance(climb.strategy, MeanStrategy):
            self._current = climb
        elif only_chooses(climb.form):
            self._start(incumbent.policy, NEAR if self._finish else WIDE).wage = climb.wage
        else:
            start = incumbent.policy if incumbent.policy.form == climb.form else climb.answer().policy
            spread = climb.strategy.spread()
            widening = 1.0
            varies = incumbent.returns.std() > NOISE * self._gained(incumbent)
            if climb.form.size <= MAX_GUESSABLE and (varies or not self._finish):
                # Its shape is worth keeping, but its steps have grown too small to feel the nearest cliff.
                strength = self._whitening.strength(start.form, start.params)
                widening = strength * float(np.sqrt(len(spread) / (spread**2).sum()))
            strategy = MeanStrategy(climb.form.size, widening * spread, self._random)
            self._current = Climb(start, strategy, 0.0 if self._finish else climb.wage)
            if widening > 1:
                self._current.probe(incumbent.rank() - LOSS * self._gained(incumbent), widening)
        assert isinstance(self._current, Climb)
        self._best_climb = self._current

    def _start(self, policy: Policy, relative_step: float) -> Climb:
        sigma = relative_step * (self._whitening.strength(policy.form, policy.params) or 1.0)
        kind = MeanStrategy if self._noisy else RankStrategy
        self._current = Climb(policy, kind(policy.form.size, sigma, self._random))
        return self._current

    def _gained(self, incumbent: Candidate) -> float:
        return abs(incumbent.rank() - (self._chance or 0.0))

    def _new_screening(self) -> Screening:
        return Screening(self._form, self._judge, self._whitening, self._random)

    def _grown(self, policy: Policy) -> Policy:
        """The same behaviour with hidden units to spare, where that is allowed."""
        if self._larger is None or policy.form.hidden:
            return policy
        form = self._larger
        params = self._whitening.fold(form, self._random.normal(size=form.size))
        params[: policy.form.size] = policy.params
        form.layers(params).output_weights[:] = 0
        return Policy(form, params)
