"""`auto`'s numeric proposer for linear and MLP policies: random screening, then CMA-ES, restarted on plateaus."""

import json
import math
import os
from dataclasses import replace

import numpy as np
from cmaes import CMA, SepCMA

from reflectrl.policies.describe import feature_names
from reflectrl.policies.policy import MAX_PARAMS, Policy, PolicyForm
from reflectrl.policy_search.judge import MODEL_PROPOSERS, Candidate, Judge
from reflectrl.policy_search.race import Race
from reflectrl.policy_search.whitening import Whitening

X = json.loads(os.environ.get("X", "{}"))
MAX_FULL_COVARIANCE = X.get("full", 60)
SCREENING_BATCH = 8
FINAL_SHARE = X.get("final", 0.3)


def cma(size: int, sigma: float, population: int | None, seed: int) -> CMA | SepCMA:
    """CMA-ES from the origin; its diagonal form when there are too many parameters to learn a covariance."""
    kind = CMA if size <= MAX_FULL_COVARIANCE else SepCMA
    return kind(np.zeros(size), sigma, seed=seed, population_size=population)


class Climb:
    """One run of CMA-ES."""

    def __init__(self, start: Policy, sigma: float, population: int, seed: int) -> None:
        self.form, self.centre = start.form, start.params.copy()
        self.optimiser = cma(self.form.size, sigma, population, seed)
        self.repeats = 1  # episodes that each sample is screened on
        self.wage = 0.0
        self.levels: list[float] = []  # each generation's score
        self.agreements: list[float] = []  # how well its ranking held on fresh seeds

    def stalled(self, span: float) -> bool:
        window = int(X.get("win", 8) + self.form.size * X.get("wind", 0.3))
        if len(self.levels) < 2 * window:
            return False
        earlier, later = np.mean(self.levels[-2 * window : -window]), np.mean(self.levels[-window:])
        return bool(later - earlier <= X.get("tol", 0.01) * span)


class Evolution:
    def __init__(self, form: PolicyForm, judge: Judge, race: Race, seed: int, hidden: int) -> None:
        """`hidden` is the size of the MLP that a stalled linear policy may grow into; 0 if it may not."""
        self._form, self._judge, self._race = form, judge, race
        larger = replace(form, kind="mlp", hidden=hidden)
        self._larger = larger if hidden and larger.size <= MAX_PARAMS else None
        self._random = np.random.default_rng(seed)
        self.whitening = Whitening(form)
        self._climb: Climb | None = None
        self._best_climb: Climb | None = None
        self._screened: list[Candidate] = []
        self._restarts = 0
        self._floor: float | None = None
        self._finishing = False

    def step(self) -> tuple[str, float | None]:
        """One batch of proposals. Returns their proposer and their mean return."""
        if self._climb is None:
            proposer, batch = "random", self._screen()
        else:
            proposer, batch = "cma", self._generation(self._climb)
            self._reconsider(self._climb)
        means = [candidate.mean for candidate in batch if candidate.mean is not None]
        return proposer, float(np.mean(means)) if means else None

    def recentre(self, candidate: Candidate) -> None:
        """Go on from a proposal that beat everything so far."""
        self._judge.evaluate([candidate], self._judge.fresh_seeds(1), self.whitening.digest)
        self.whitening.update([candidate.digest])
        self._start_from(candidate.policy, 0.3)
        self._screened = []
        self._best_climb = self._climb

    def scales(self) -> str:
        """The observation's statistics, for the model."""
        whitening = self.whitening
        entries = zip(feature_names(self._form), whitening.mean, whitening.deviation, strict=True)
        return (
            "; ".join(f"{name} {mean:.2g} +- {spread:.2g}" for name, mean, spread in entries)
            if self._floor is not None
            else ""
        )

    def favourite(self) -> Candidate | None:
        """The simpler policy is kept unless a network is clearly better."""
        incumbent = self._race.incumbent
        return self._race.best_linear() if self._larger and incumbent and incumbent.policy.form.hidden else None

    def _screen(self) -> list[Candidate]:
        form, random = self._form, self._random
        steps = random.normal(size=(SCREENING_BATCH // 2, form.size))
        # Half have no bias: they do nothing in the typical state, as a stabiliser must.
        form.layers(steps).bias[::2] = 0
        steps *= 10 ** random.uniform(X.get("lo", -1.5), X.get("hi", 0.7), (len(steps), 1))
        steps = np.concatenate([steps, -steps])
        batch = [
            Candidate(Policy(form, params), "random")
            for params in self.whitening.idle(form) + self.whitening.fold(form, steps)
        ]
        batch = batch[: self._judge.remaining]
        self._judge.evaluate(batch, self._judge.fresh_seeds(1), self.whitening.digest)
        self.whitening.update([candidate.digest for candidate in batch])
        self._screened += batch
        self._screened.sort(key=self._merit, reverse=True)
        if self._race.reaches_target(best := max(batch, key=self._merit)):
            self._race.challenge(best)
        if self._race.confirmed:
            return batch
        if self._floor is None and len(self._screened) >= 2 * SCREENING_BATCH:
            self._floor = float(np.median([each.rank() for each in self._screened if not each.failure] or [0]))
            if self._model_leads():
                return batch
        if self._race.incumbent is None:
            self._race.challenge(self._screened[0])
        if len(self._screened) >= X.get("screen", 32) * 2 ** min(self._restarts, 2):
            self._finish_screening()
        return batch

    def _model_leads(self) -> bool:
        """Whether the model's opening move beats chance. If so, the search goes on from it."""
        opening = self._race.incumbent
        if not opening or opening.proposer not in MODEL_PROPOSERS or opening.rank() <= self._screened[0].rank():
            return False
        self.recentre(opening)
        return True

    def _finish_screening(self) -> None:
        finalists = self._screened[:4]
        self._judge.evaluate(finalists, self._judge.fresh_seeds(2))
        winner = max(finalists, key=self._merit)
        self._race.challenge(winner)
        self._screened = []
        if self._form.size > X.get("big", 20):
            self._climb = self._new_climb(Policy(self._form, self.whitening.idle(self._form)), X.get("s0", 0.15))
            self._climb.wage = X.get("wage", 1.0)
        else:
            self._start_from(winner.policy, X.get("rel", 0.7))

    def _start_from(self, policy: Policy, relative_step: float) -> None:
        strength = self.whitening.strength(policy.form, policy.params)
        self._climb = self._new_climb(policy, relative_step * (strength or 1.0))

    def _new_climb(self, policy: Policy, sigma: float) -> Climb:
        population = int(X.get("pop", 1.5) * (4 + 3 * math.log(policy.form.size))) // 2 * 2
        return Climb(policy, sigma, population, int(self._random.integers(2**31)))

    def _merit(self, candidate: Candidate) -> tuple[float, float]:
        """Return first. Among equals, new states promise more, unless the return is the best there is."""
        score = candidate.rank()
        if self._climb and not candidate.failure:
            score -= self._climb.wage * candidate.steps / len(candidate.scores)
        reach = candidate.digest["reach"] if candidate.digest else 0.0
        at_ceiling = score >= self._judge.best_return > self._judge.worst_return
        return score, -reach if at_ceiling else reach

    def _generation(self, climb: Climb) -> list[Candidate]:
        judge, optimiser, form = self._judge, climb.optimiser, climb.form
        origin = optimiser.mean.copy()
        points = np.array([optimiser.ask() for _ in range(optimiser.population_size)])
        if X.get("mirror", 0):
            half = len(points) // 2
            points[half:] = 2 * origin - points[:half]
        batch = [
            Candidate(Policy(form, params), "cma")
            for params in climb.centre + self.whitening.fold(form, points - origin)
        ]
        seeds = judge.fresh_seeds(climb.repeats)
        judge.evaluate(batch, seeds, self.whitening.digest)
        ranked = sorted(batch, key=self._merit, reverse=True)
        contenders = ranked[: len(batch) // 2]
        climb.levels.append(
            float(np.mean([self._merit(each)[0] for each in contenders if not each.failure] or [judge.worst_return]))
        )
        if climb.repeats > 1 or len(climb.levels) % 4 == 0:
            fresh = judge.fresh_seeds(climb.repeats)
            judge.evaluate(contenders, fresh)
            again = np.array([[each.rank(seeds), each.rank(fresh)] for each in contenders if not each.failure])
            if len(again) > 2 and again.std(axis=0).min() > 0:
                climb.agreements.append(float(np.corrcoef(again.T)[0, 1]))
            ranked[: len(contenders)] = sorted(contenders, key=self._merit, reverse=True)
        optimiser.tell([(point, ranked.index(candidate)) for point, candidate in zip(points, batch, strict=True)])
        climb.centre = climb.centre + self.whitening.fold(form, optimiser.mean - origin)
        self.whitening.update([candidate.digest for candidate in batch])
        self._send_to_race(climb, ranked[0])
        if X.get("v"):
            strength = self.whitening.strength(form, climb.centre)
            print(
                judge.episodes, judge.steps, form.kind, climb.repeats, climb.wage, round(climb.levels[-1], 2), end=" "
            )
            print(round(optimiser._sigma, 3), round(strength, 2), self._race.incumbent.mean, flush=True)
        return batch

    def _send_to_race(self, climb: Climb, best: Candidate) -> None:
        race = self._race
        challengers = []
        if race.reaches_target(best) or (
            race.affordable and race.incumbent and best.rank() > race.incumbent.rank() and len(climb.levels) % 2
        ):
            challengers.append(best)
        if race.reaches_target(best) or race.affordable:
            challengers.insert(0, Candidate(Policy(climb.form, climb.centre), "cma"))
        for challenger in challengers:
            if race.challenge(challenger):
                self._best_climb = climb

    def _reconsider(self, climb: Climb) -> None:
        judge, incumbent = self._judge, self._race.incumbent
        if incumbent is None:
            return
        if not self._finishing and judge.remaining < FINAL_SHARE * judge.limit:
            self._finishing = True
            if self._best_climb:
                self._climb = self._best_climb
                self._climb.levels = []
            else:
                self._start_from(incumbent.policy, 0.2)
            return
        span = abs(incumbent.rank() - (self._floor or 0))
        if not (climb.stalled(span) or climb.optimiser.should_stop()):
            return
        noisy = np.mean(climb.agreements[-6:] or [1]) < X.get("ag", 0.5)
        if (
            noisy
            and climb is self._best_climb
            and climb.repeats < X.get("maxrep", 4)
            and not climb.optimiser.should_stop()
        ):
            climb.repeats *= 2
            climb.levels = climb.levels[-len(climb.levels) // 4 :]
            return
        self._restarts += 1
        if self._finishing:
            self._start_from(incumbent.policy, 0.1)
            self._climb.repeats = climb.repeats
        elif self._restarts % 2 == 0:
            self._start_from(self._grown(incumbent.policy), 0.2)
        else:
            self._climb = None

    def _grown(self, policy: Policy) -> Policy:
        """The same behaviour with hidden units to spare, where that is allowed."""
        if self._larger is None or policy.form.hidden:
            return policy
        form = self._larger
        params = self.whitening.fold(form, self._random.normal(size=form.size))
        params[: policy.form.size] = policy.params
        form.layers(params).output_weights[:] = 0
        return Policy(form, params)
