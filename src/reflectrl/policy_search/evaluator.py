"""Plays a search's episodes: charges them to the budget, journals them and stores them on their candidates.

A candidate's `fault` is an error of the simulator, which costs one episode. Its `failure` is the reason why it was
dropped: an error of the policy itself, or too many faults. A rig is a plant whose episodes the user runs and reports
through ask and tell, such as real hardware.
"""

import math
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import policy_to_json
from reflectrl.policy_search.candidate import IDLE, Candidate, Disturbed, Outcome
from reflectrl.policy_search.margins import FAILED_LOSS, Case, good_reward_of, ringing, schedule, standing_effect
from reflectrl.policy_search.proposer import Batch, Context
from reflectrl.policy_search.protections import UNPROTECTED
from reflectrl.programs.constants import fits
from reflectrl.rollouts.episodes import Backend, Episodes
from reflectrl.rollouts.rig import Rig
from reflectrl.tasks.limits import FAR

FAILURES_BEFORE_GIVING_UP = 200
RECORD_HOLDERS_KEPT, RECENT_KEPT = 8, 200
TOLERATED_FAILURES = 0.05  # the share of a policy's episodes in which it may break the simulator

Result = dict[str, Any]  # one policy's episodes in one scenario, as the journal holds them
Pairs = list[tuple[Candidate, list[int]]]  # candidates, each with its seeds


class BudgetSpent(Exception):
    """Raised when the episodes that were asked for would exceed the budget."""


class Evaluator:
    """The only part of a search that runs the simulator. It also drops candidates that fail."""

    def __init__(self, backends: Mapping[str, Backend], context: Context) -> None:
        """`backends` has one back end for each scenario, or one named "" if there are no scenarios."""
        self._backends, self._context, self._state = backends, context, context.state
        # A rig's episodes are costly, so each policy's are journalled as soon as they are in, with its parameters.
        self.on_rig = any(isinstance(backend, Rig) for backend in backends.values())
        self._failures = 0
        self._severities = {case.name: case.severity for row in schedule(context.margins) for case in row}
        self._best_episode = (-math.inf, 0.0)  # under margins, the best undisturbed return and its good steps' reward
        # The return of a failed episode, fixed for each seed so that a seed on which all fail favours nobody.
        self._failure_returns: dict[int, float] = {}
        self._completed_seeds: set[int] = set()  # seeds that some policy has played to the end
        self.record_holders: list[Candidate] = []  # the candidates that set a new best single return, newest first
        self.recent: deque[tuple[Candidate, list[int]]] = deque(maxlen=RECENT_KEPT)  # the latest plays, with seeds

    def play_missing(self, candidates: Sequence[Candidate], seeds: Sequence[int]) -> None:
        """Play each candidate on those of the seeds that it has not played yet."""
        for candidate in candidates:
            self.play(Batch([candidate], [seed for seed in seeds if seed not in candidate.outcomes]))

    def play(self, batch: Batch) -> None:
        """Play every candidate that has not failed, with the start's protections added.

        Near the end of a budget of steps, seeds are played one at a time, since an episode's length is not known
        beforehand. Raises `BudgetSpent` when the next ones do not fit.
        """
        protected = {each: self._protected(each, batch) for each in batch.candidates}
        rows: Sequence[Any] = batch.seeds if np.ndim(batch.seeds) == 2 else [batch.seeds] * len(batch.candidates)
        pairs = [(each, list(row)) for each, row in zip(batch.candidates, rows, strict=True) if not each.failure]
        state, per_seed = self._state, len(self._backends) * (1 + len(self._cases(batch)))
        episodes = per_seed * sum(len(row) for _, row in pairs)
        if not episodes:
            return
        if state.episodes + episodes > state.episode_limit:
            raise BudgetSpent
        if not self._steps_allow(episodes):
            parts = [[(each, [seed])] for each, row in pairs for seed in row]
        else:
            parts = [[pair] for pair in pairs] if self.on_rig else [pairs]
        for part in parts:
            if not self._steps_allow(per_seed):
                raise BudgetSpent
            policies = [protected[each] for each, _ in part]
            by_scenario = [self._play_or_recall(name, part, policies, batch) for name in self._backends]
            for (candidate, seeds), *results in zip(part, *by_scenario, strict=True):
                self._charge(candidate, seeds, results, per_seed)
        for candidate, _ in pairs:
            if candidate.fault and not candidate.failure and self._breaks_the_simulator(candidate):
                self._drop(candidate, candidate.fault)

    def _protected(self, candidate: Candidate, batch: Batch) -> Policy:
        """Return the candidate's policy inside the start's protections. One that cannot take them fails.

        So does a program with too many constants, unless it is only an experiment on the plant.
        """
        protections = self._context.protections
        policy = (protections.apply if candidate.proposer == IDLE else protections.playable)(candidate.policy)
        cap = self._context.settings.max_constants if batch.disturbed is True else None
        if policy is None:
            candidate.failure = UNPROTECTED
        elif cap and policy.form.has_memory and not fits(policy.describe(), cap):
            candidate.failure = f"it names more than {cap} numbers, which is the most that --max-constants allows"
        return policy or candidate.policy

    def _cases(self, batch: Batch) -> list[list[Case]]:
        """Return a row of cases for each disturbed episode that follows an undisturbed one of this batch."""
        rows = schedule(self._context.margins)
        if isinstance(batch.disturbed, str):
            return [[case] for case in {each for row in rows for each in row if each.name == batch.disturbed}]
        return rows if batch.disturbed else []

    def _steps_allow(self, episodes: int) -> bool:
        """Return whether the budget of steps has room for this many episodes of full length."""
        return self._state.steps + episodes * self._context.task.max_steps <= self._state.step_limit

    def _play_or_recall(self, scenario: str, pairs: Pairs, policies: list[Policy], batch: Batch) -> list[Result]:
        """Play the candidates in one scenario and return their results. A resumed run reads them from its journal."""
        candidates, seeds = [each for each, _ in pairs], [row for _, row in pairs]
        backend, digest, cases = self._backends[scenario], batch.digest, self._cases(batch)

        def compute() -> dict[str, Any]:
            played = backend.evaluate(policies, np.array(seeds), bool(digest or self._context.limits or cases))
            results = [self._result(episodes, len(seeds[0])) for episodes in played]
            for row in cases:
                disturbed = self._play_disturbed(backend, row, policies, seeds, played, results)
            if cases and isinstance(batch.disturbed, str):
                played = disturbed
            if digest:
                for place in sorted(range(len(played)), key=lambda place: _badness(results[place]))[: batch.watched]:
                    if (working := played[place].without_failures()).returns.size:
                        results[place]["digest"] = digest(working)
            entry: dict[str, Any] = {"proposers": [each.proposer for each in candidates], "results": results}
            entry |= {"episodes": len(seeds) * len(seeds[0]) * (1 + len(cases))}
            entry |= {"scenario": scenario} if scenario else {}
            return entry | ({"policies": [*map(policy_to_json, policies)], "seeds": seeds} if self.on_rig else {})

        # The key uses single precision, since two machines' linear algebra may differ in the last bits.
        checksums = [zlib.crc32(policy.params.astype(np.float32).tobytes()) for policy in policies]
        key = [checksums, seeds, scenario] if scenario else [checksums, seeds]
        results: list[Result] = self._context.run.recall("evaluation", key, compute)["results"]
        return results

    def _play_disturbed(
        self,
        backend: Backend,
        row: list[Case],
        policies: list[Policy],
        seeds: list[list[int]],
        undisturbed: list[Episodes],
        results: list[Result],
    ) -> list[Episodes]:
        """Play each seed again with its case from the row. Return the episodes, and add them to the `results`.

        A policy that failed as a whole is not played again.
        """
        action, played = self._context.task.action, list(undisturbed)
        if not (places := [place for place, each in enumerate(undisturbed) if not each.failure]):
            return played
        cases = {place: [row[seed % len(row)] for seed in seeds[place]] for place in places}
        disturbances = [
            [
                case.disturbance(seed, path, action)
                for case, seed, path in zip(cases[place], seeds[place], undisturbed[place].trajectories, strict=True)
            ]
            for place in places
        ]
        found = backend.evaluate([policies[place] for place in places], np.array(seeds)[places], True, disturbances)
        for place, episodes in zip(places, found, strict=True):
            played[place], paths = episodes, undisturbed[place].trajectories
            result = self._result(replace(episodes, by_policy=False), len(paths))
            result["cases"] = [case.name for case in cases[place]]
            result["standing"], result["ringing"] = [None] * len(paths), [0.0] * len(paths)
            for at, (case, earned) in enumerate(zip(cases[place], result["returns"], strict=True)):
                if case.load and earned is not None:
                    result["standing"][at] = standing_effect(paths[at], episodes.trajectories[at])
                if case.delay and earned is not None:
                    result["ringing"][at] = ringing(paths[at], episodes.trajectories[at], action)
            results[place].setdefault("disturbed", []).append(result)
            results[place]["good_rewards"] = [*map(good_reward_of, paths)]
        return played

    def _result(self, episodes: Episodes, count: int) -> Result:
        """Return one policy's episodes as the journal stores them.

        `failure` is an error of the policy, which ends it. An episode in which only the simulator failed has None for
        its return, and the error is under `fault`.
        """
        if episodes.failure and episodes.by_policy:
            return {"returns": [], "lengths": [], "failure": episodes.failure}
        if episodes.failure:
            return {"returns": [None] * count, "lengths": [0] * count, "failure": None, "fault": episodes.failure}
        result: Result = {
            "returns": [None if math.isnan(value) else value for value in episodes.returns.tolist()],
            "lengths": episodes.lengths.tolist(),
            "failure": None,
            "terminated": episodes.terminated.astype(int).tolist(),
        }
        if episodes.failures:
            result["fault"] = next(iter(episodes.failures.values()))
        if limits := self._context.limits:
            paths = episodes.trajectories
            result["limits"] = [limits.measure(path.observations, path.actions, path.info) for path in paths]
        return result

    def _charge(self, candidate: Candidate, seeds: list[int], results: list[Result], per_seed: int) -> None:
        """Count one candidate's results, one for each scenario, against the budget, and store them on it."""
        state = self._state
        state.proposals[candidate.proposer] += not candidate.outcomes and candidate.id is None
        self.recent.append((candidate, seeds))
        state.charge(candidate.proposer, len(seeds) * per_seed, sum(map(steps_of, results)))
        for result in results:
            state.longest = max(state.longest, *result["lengths"], 0)
            endings = zip(result["lengths"], result.get("terminated", ()), result["returns"], strict=False)
            ran_out = [length for length, terminated, value in endings if not terminated and value is not None]
            state.time_limit = max(state.time_limit, *ran_out, 0)
        failure = next((result["failure"] for result in results if result["failure"]), None)
        if not failure and (earned := [value for each in results for value in each["returns"] if value is not None]):
            state.worst_return = min(state.worst_return, *earned)
            if max(earned) > state.best_return:
                state.best_return, self.record_holders = (
                    max(earned),
                    [candidate, *self.record_holders][:RECORD_HOLDERS_KEPT],
                )
        if not failure:
            candidate.outcomes.update(zip(seeds, self._outcomes(seeds, results), strict=True))
            self._completed_seeds.update(seed for seed in seeds if not candidate.outcomes[seed].failed)
            self._context.objective.failing_seeds -= self._completed_seeds.intersection(seeds)
            candidate.fault = next((result["fault"] for result in results if "fault" in result), candidate.fault)
        if failure:
            self._drop(candidate, failure)
        elif watched := [result for result in results if "digest" in result]:
            # There is most to learn from the scenario that goes worst.
            candidate.digest = max(watched, key=_badness)["digest"]
            candidate.digests = tuple(result["digest"] for result in watched)

    def _outcomes(self, seeds: list[int], results: list[Result]) -> Iterator[Outcome]:
        """Yield an outcome for each seed, combining its episodes in all scenarios."""

        def by_seed(key: str) -> list[tuple[Any, ...]]:
            return list(zip(*(result[key] for result in results if key in result), strict=True)) or [()] * len(seeds)

        columns = map(by_seed, ("returns", "lengths", "terminated", "limits"))
        for place, (seed, returns, lengths, terminated, measured) in enumerate(zip(seeds, *columns, strict=True)):
            if failed := returns.count(None):
                returns = tuple(self._failure_return(seed) if value is None else value for value in returns)
            outcome = Outcome(returns, sum(lengths), sum(terminated), failed)
            if measured:
                violations, margins = zip(*measured, strict=True)
                least = tuple(map(min, zip(*margins, strict=True)))
                outcome = outcome._replace(violation=sum(violations), margins=least)
            elif self._context.limits:  # the episode failed before any step was recorded, so no margin is known
                outcome = outcome._replace(margins=(FAR,) * len(self._context.limits))
            yield self._with_disturbed(outcome, seed, place, results)

    def _with_disturbed(self, outcome: Outcome, seed: int, place: int, results: list[Result]) -> Outcome:
        """Return the outcome with any disturbed episodes, which are at `place` in each scenario's result.

        A disturbed episode that fails counts as a collapse and not as a failure. Otherwise a simulator that gives up on
        an unstable loop could leave the search without any policy.
        """
        if not all("disturbed" in result for result in results):
            return outcome
        disturbed, least = list[Disturbed](), outcome.margins
        for value, result in zip(outcome.returns, results, strict=True):
            if result["returns"][place] is not None:
                self._best_episode = max(self._best_episode, (value, result["good_rewards"][place]))
            for each in result["disturbed"]:
                if (earned := each["returns"][place]) is None:
                    earned = min(self._failure_return(seed), value - FAILED_LOSS * abs(value))
                violation, margins = each["limits"][place] if "limits" in each else (0.0, least)
                least = tuple(map(min, least, margins))
                case, standing, rings = (each[key][place] for key in ("cases", "standing", "ringing"))
                steps, severity = result["lengths"][place], self._severities[case]
                disturbed.append(Disturbed(case, earned, value, steps, standing, violation, rings, severity))
        self._context.objective.good_reward = self._best_episode[1]
        violation = outcome.violation + sum(each.violation for each in disturbed)
        return outcome._replace(violation=violation, margins=least, disturbed=tuple(disturbed))

    def _failure_return(self, seed: int) -> float:
        """Return what a failed episode earns: --failure-return, or else the worst return seen."""
        given, worst = self._context.settings.failure_return, self._state.worst_return
        if given is not None:
            return given
        return self._failure_returns.setdefault(seed, worst) if worst < math.inf else 0.0

    def _breaks_the_simulator(self, candidate: Candidate) -> bool:
        """Return whether the simulator fails so often under this candidate that it must be dropped.

        That is so if it fails on most seeds, or too often on seeds that other policies complete. A rare failure only
        lowers its rank.
        """
        failed = [seed for seed, each in candidate.outcomes.items() if each.failed]
        count = len(candidate.outcomes)
        if 2 * len(failed) > count:
            return True
        avoidable = sum(map(self._can_be_completed, failed))
        return self._context.settings.failure_return is None and avoidable > TOLERATED_FAILURES * count

    def _can_be_completed(self, seed: int) -> bool:
        """Return whether some policy completes an episode from this seed.

        If none has yet, the policy that does nothing tries it once. That is not done on a rig, where seeds mean
        nothing.
        """
        failing_seeds, can_try = self._context.objective.failing_seeds, self._state.remaining > 0 and not self.on_rig
        if can_try and seed not in self._completed_seeds and seed not in failing_seeds:
            failing_seeds.add(seed)  # `_charge` removes it again when some policy completes it
            self.play(Batch([self._context.idle()], [seed]))
        return seed not in failing_seeds

    def _drop(self, candidate: Candidate, reason: str) -> None:
        """Drop a candidate. Stop the search if many have failed and none has ever worked."""
        candidate.failure = reason
        if candidate.proposer == IDLE:  # expected on an unstable plant, so no warning
            return
        self._failures += 1
        if self._failures == 1:
            getLogger(__name__).warning(f"A policy failed, and the search goes on without it: {reason}.")
        if self._failures >= FAILURES_BEFORE_GIVING_UP and not self.record_holders:
            raise InputError(f"Every policy failed: {reason}. Fix the environment, then start a new run.")


def steps_of(result: Result) -> int:
    """Return the simulator steps of a result's episodes, with the disturbed ones."""
    return sum(sum(each["lengths"]) for each in (result, *result.get("disturbed", ())))


def _badness(result: Result) -> tuple[float, float, float]:
    """Return a sort key that is higher for more failed episodes, then more violation, then a lower return."""
    returns = result["returns"]
    failed = returns.count(None) if returns else math.inf
    return failed, sum(violation for violation, _ in result.get("limits", ())), -sum(filter(None, returns))
