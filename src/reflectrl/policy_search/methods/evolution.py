"""`auto`'s search over linear and MLP policies: which of screening, an ES run and planning gets the next episodes."""

from collections.abc import Generator, Iterator

import numpy as np

from reflectrl.policies.kinds import MAX_PARAMS
from reflectrl.policies.linear import LinearForm
from reflectrl.policies.mlp import MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Proposer
from reflectrl.policy_search.proposers.cma import Cma
from reflectrl.policy_search.proposers.es_run import PLATEAU, EsRun, only_chooses
from reflectrl.policy_search.proposers.model_based.planner import ModelBasedPlanner
from reflectrl.policy_search.proposers.nes import Nes
from reflectrl.policy_search.proposers.screening import SCREENED, Screening
from reflectrl.policy_search.spaces.whitened import Whitening

NOISE_PROBE = 32  # episodes; the race alone may never have met a rare failure
MAX_GUESSABLE = 24  # parameters; with more, a random policy's luck says little
FIRST_STEP = 0.3  # from the idle policy, in halves of an action's range
NEAR, FAR, WIDE = 0.35, 0.7, 1.8  # steps from any other policy, relative to its strength
POLISH_STEP, POLISH_NARROWING = 0.2, 8  # from a policy that is good already, and how far that may be divided
NOISE = 0.02  # a spread of returns above this share of the gain over chance calls for NES
LOSS = 0.5  # of the gain over chance; widened steps that lose more are too wide
FINISH_EARLY, FINISH_LATE = 0.4, 0.15  # the share of the budget in which the best run settles

Turn = Proposer | Batch  # whose turn it is, or episodes that the course itself needs


class Evolution(Proposer):
    """Hands each turn on as `_course` says. A winner from elsewhere begins a new course."""

    def __init__(self, context: Context, form: LinearForm) -> None:
        self._context, self._form = context, form
        self._objective, self._standing = context.objective, context.standing
        larger = MlpForm(form.observation, form.action, context.settings.hidden)
        self._larger = larger if not context.settings.policy and larger.size <= MAX_PARAMS else None
        self._random = np.random.default_rng(context.seed)
        self._planner = ModelBasedPlanner(context, self._larger or form)
        self.whitening = Whitening.of(form)  # the latest
        self._chance: float | None = None  # what a random policy earns
        self._is_noisy = False  # once it is, new runs use NES
        self._best_run: EsRun | None = None
        self._settling: EsRun | None = None
        self._polished: Candidate | None = None
        self._screenings = self._plateaus = 0
        self._turns = self._course()
        self._active, self._recommended = Proposer(), list[Candidate]()

    def ask(self) -> Batch | None:
        is_due = not self._context.limits and self._planner.is_due(self.whitening, stalled=self._plateaus > 0)
        turn = self._planner if is_due else next(self._turns)
        self._active = turn if isinstance(turn, Proposer) else Proposer()
        return turn.ask() if isinstance(turn, Proposer) else turn

    def tell(self, batch: Batch) -> Batch | None:
        following = self._active.tell(batch)
        if isinstance(self._active, Screening | EsRun):
            self.whitening = self._active.whitening
        return following

    def recommend(self) -> list[Candidate]:
        self._recommended = self._active.recommend()
        return self._recommended

    def adopt(self, incumbent: Candidate) -> None:
        if incumbent is self._planner.winner:
            self._turns = self._course(self._polish(incumbent))
        elif incumbent not in self._recommended and self._chance is not None:
            self._turns = self._course_from(incumbent)
        elif isinstance(self._active, EsRun):
            self._best_run = self._active

    def finalists(self) -> list[Candidate]:
        """The settled centre is trusted, being the mean of many samples."""
        answers = [self._settling.answer()] if self._settling else []
        for answer in answers:
            answer.trusted = True
        return answers + self._planner.finalists()

    # The course

    def _course(self, run: EsRun | None = None) -> Iterator[Turn]:
        """ES runs, each until it stalls. In the last stretch of the budget, the best of them settles."""
        run = run or (yield from self._screen())
        while True:
            yield run
            if not (incumbent := self._standing.incumbent):
                continue
            stalled = run.stalled(self._gained(incumbent))
            if self._standing.remaining < self._finishing_share(run, incumbent, stalled) * self._standing.limit:
                break
            if stalled or self._has_outgrown_linear(run, incumbent):
                run = yield from self._leave_plateau(run, incumbent)

        self._is_noisy, stretch = True, max(self._standing.remaining, 1)
        run = self._settling = self._with_nes(self._best_run or run, incumbent, finishing=True)
        while True:
            before = self._standing.spent
            yield run
            run.settle((self._standing.spent - before) / stretch)

    def _course_from(self, candidate: Candidate) -> Iterator[Turn]:
        yield from self._course((yield from self._recentre(candidate)))

    def _screen(self) -> Generator[Turn, None, EsRun]:
        """A run from the best random policy if that stands out, and else from doing nothing."""
        form, screening = self._form, Screening(self._context, self.whitening, self._random)
        while not screening.is_over:
            yield screening
            if self._chance is None and len(screening.ranked) >= SCREENED // 2:
                self._chance, opening = screening.typical, self._standing.incumbent
                # An opening move has beaten nobody yet, so it is first measured against chance.
                is_ahead = opening and self._objective.best([screening.ranked[0], opening]) not in screening.ranked
                if opening and (is_ahead or opening in self._context.starts):
                    return (yield from self._recentre(opening))
        self._screenings += 1
        if (winner := screening.winner) and screening.stands_out() and form.size <= MAX_GUESSABLE:
            self._is_noisy |= screening.won_by_luck
            run = self._run_from(winner.policy, winner, WIDE if self._is_noisy else FAR)
        else:
            run = self._run(Policy(form, self.whitening.idle(form)), None, Cma(form.size, FIRST_STEP, self._random))
            # Every third start leaves the survival bonus in, since lasting may be the very point.
            run.survival_bonus = screening.survival_bonus() if self._screenings % 3 else 0.0
        self._best_run = run if winner is self._standing.incumbent else self._best_run or run
        return run

    def _recentre(self, candidate: Candidate) -> Generator[Turn, None, EsRun]:
        """A run from a policy that came from elsewhere, once the states that it visits are known."""
        watched = Candidate(candidate.policy, candidate.proposer, outcomes=dict(candidate.outcomes))
        yield Batch([watched], self._context.seeds.fresh(1), self.whitening.digest, story={"proposer": "evidence"})
        if candidate in self._context.starts:  # tuned already, so its own states set the scale and steps are small
            self.whitening = self.whitening.updated([watched.digest], memory=0.2)
            return self._polish(candidate)
        self.whitening = self.whitening.updated([watched.digest])
        self._best_run = self._run_from(candidate.policy, candidate, NEAR)
        return self._best_run

    def _leave_plateau(self, run: EsRun, incumbent: Candidate) -> Generator[Turn, None, EsRun]:
        """Under noise, NES takes over from CMA-ES. Otherwise fresh starts and hidden units take turns."""
        standing, gained = self._standing, self._gained(incumbent)
        may_be_trapped = bool(self._is_far_from_target(incumbent) or run.survival_bonus)
        if not self._is_noisy:
            yield Batch([incumbent], self._context.seeds.fresh(min(NOISE_PROBE, standing.remaining)))
        self._is_noisy |= any(self._objective.returns(each).std() > NOISE * gained for each in standing.leaders[:4])
        if self._is_noisy and isinstance(run.strategy, Cma) and run is self._best_run:
            return self._with_nes(run, incumbent)
        self._plateaus += 1
        # Fresh starts come first in a trap, and a staircase has many.
        if self._plateaus % 3 if only_chooses(self._form) else self._plateaus % 2 == may_be_trapped:
            return (yield from self._screen())
        if self._planner.winner and self._planner.winner is not self._polished:
            return self._polish(self._planner.winner)
        return self._run_from(self._grown(incumbent.policy), incumbent, NEAR)

    # What it goes by

    def _gained(self, incumbent: Candidate) -> float:
        return abs(self._objective.value(incumbent) - (self._chance or 0.0))

    def _is_far_from_target(self, incumbent: Candidate) -> bool:
        target = self._context.task.facts.target
        return target is not None and target - self._objective.value(incumbent) > 0.1 * self._gained(incumbent)

    def _finishing_share(self, run: EsRun, incumbent: Candidate, stalled: bool) -> float:
        """Settling early would cut short a run that gains fast, or give up on a target that is still far off."""
        gains_fast = isinstance(run.strategy, Cma) and run is self._best_run and not stalled
        return FINISH_LATE if gains_fast or self._is_far_from_target(incumbent) else FINISH_EARLY

    def _has_outgrown_linear(self, run: EsRun, incumbent: Candidate) -> bool:
        """Noisy samples score higher as their steps shrink, which hides a plateau. The incumbents do not."""
        form = run.form
        may_grow = self._larger and not form.hidden and form.size <= MAX_GUESSABLE and not only_chooses(form)
        if not may_grow or isinstance(run.strategy, Cma) or self._is_far_from_target(incumbent):
            return False
        if not (earlier := run.end_stretch(incumbent)):
            return False
        seeds = [seed for seed in incumbent.outcomes if seed in earlier.outcomes]
        return bool(seeds) and self._objective.lead(incumbent, earlier, seeds)[0] <= PLATEAU * self._gained(incumbent)

    # The kinds of run

    def _run(self, start: Policy, parent: Candidate | None, strategy: Cma | Nes) -> EsRun:
        return EsRun(self._context, start, parent, strategy, self.whitening, self._random)

    def _run_from(self, start: Policy, parent: Candidate, relative_step: float) -> EsRun:
        sigma = relative_step * (self._strength(start) or 1.0)
        return self._run(start, parent, (Nes if self._is_noisy else Cma)(start.form.size, sigma, self._random))

    def _polish(self, good: Candidate) -> EsRun:
        run = self._run(good.policy, good, Nes(good.policy.form.size, POLISH_STEP, self._random))
        run.polishes, self._polished = True, good
        run.probe(self._objective.value(good) - LOSS * self._gained(good), POLISH_NARROWING)
        self._best_run = run if good is self._standing.incumbent else self._best_run
        return run

    def _with_nes(self, earlier: EsRun, incumbent: Candidate, finishing: bool = False) -> EsRun:
        """Go on from a run with the strategy that weighs returns."""
        form, gained = earlier.form, self._gained(incumbent)
        if isinstance(earlier.strategy, Nes):
            run, earlier.whitening = earlier, self.whitening
        elif only_chooses(form):
            run = self._run_from(incumbent.policy, incumbent, NEAR if finishing else WIDE)
            run.survival_bonus = earlier.survival_bonus
        else:
            start = incumbent if incumbent.policy.form == form else earlier.answer()
            spread, widening = earlier.strategy.spread(), 1.0
            varies = self._objective.returns(incumbent).std() > NOISE * gained
            if form.size <= MAX_GUESSABLE and (varies or not finishing):
                # Its shape is worth keeping, but its steps have grown too small to feel the nearest cliff.
                widening = self._strength(start.policy) * float(np.sqrt(len(spread) / (spread**2).sum()))
            run = self._run(start.policy, start, Nes(form.size, widening * spread, self._random))
            run.survival_bonus = 0.0 if finishing else earlier.survival_bonus
            if widening > 1:
                run.probe(self._objective.value(incumbent) - LOSS * gained, widening)
        self._best_run = run
        return run

    def _strength(self, policy: Policy) -> float:
        assert isinstance(policy.form, LinearForm)
        return self.whitening.strength(policy.form, policy.params)

    def _grown(self, policy: Policy) -> Policy:
        """The same behaviour with hidden units to spare, where that is allowed."""
        if self._larger is None or policy.form.hidden:
            return policy
        form = self._larger
        params = self.whitening.fold(form, self._random.normal(size=form.size))
        params[: policy.form.size] = policy.params
        form.layers(params).output_weights[:] = 0
        return Policy(form, params)
