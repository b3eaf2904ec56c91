"""The steps that a survey has seen, the policies that show it more, and the networks that it can teach."""

from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.judge import Candidate, Judge, Stream
from reflectrl.policy_search.surveying.imitation import imitate
from reflectrl.policy_search.surveying.steps import Steps, choices, digest
from reflectrl.policy_search.surveying.values import plan
from reflectrl.policy_search.whitening import Whitening

ROAMERS = 64
ROAMER_STRENGTHS = (0.4, 7.0)  # in halves of an action's range
PATIENT_HORIZONS = 20
STRAYING = (0.0, 0.1, 0.3, 0.6)  # steps from a policy whose surroundings are to be seen


class Atlas:
    def __init__(self, form: PolicyForm, judge: Judge, whitening: Whitening, seed: int) -> None:
        self._form, self._judge, self._whitening, self._seed = form, judge, whitening, seed
        self._random = np.random.default_rng([seed, Stream.SURVEY])
        self._mean, self._deviation = whitening.mean, whitening.deviation  # the units of the steps
        self._digests: list[dict[str, Any]] = []
        self._horizon = 1
        self._plans = 0

    def roam(self) -> list[Candidate]:
        """Watch random policies of every strength, half of them linear."""
        form, whitening = self._form, self._whitening
        steps = self._random.normal(size=(ROAMERS, form.size))
        layers = form.layers(steps)
        layers.bias[::2] = 0
        layers.output_weights[:] *= 0.3 * (self._random.random((ROAMERS, 1, 1)) < 0.5)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs.T[:] *= np.geomspace(*ROAMER_STRENGTHS, ROAMERS)
        return self._watch([Policy(form, params) for params in whitening.idle(form) + whitening.fold(form, steps)])

    def stray_from(self, policies: list[Policy]) -> None:
        """Watch each policy, and some near it."""
        strays = []
        for policy in policies:
            steps = self._random.normal(size=(len(STRAYING), policy.form.size)) * np.array(STRAYING)[:, None]
            strays += [
                Policy(policy.form, params) for params in policy.params + self._whitening.fold(policy.form, steps)
            ]
        self._watch(strays)

    def teach(self, count: int) -> list[Policy]:
        """Networks that follow the best plan for all that has been seen."""
        if not self._digests:
            return []
        self._plans += 1
        taught = self._judge.run.recall("networks", len(self._digests), lambda: {"params": self._fit(count).tolist()})
        return [Policy(self._form, params) for params in taught["params"]]

    def _watch(self, policies: list[Policy]) -> list[Candidate]:
        batch = [Candidate(policy, "planner") for policy in policies]
        watch = partial(digest, form=self._form, mean=self._mean, deviation=self._deviation)
        self._judge.evaluate_in_groups(batch, 1, watch, len(batch), Stream.SURVEY)
        self._digests += [each.digest for each in batch if each.digest]
        self._horizon = max(self._horizon, *(each.steps for each in batch))
        return batch

    def _fit(self, count: int) -> np.ndarray:
        form, steps = self._form, Steps.of(self._digests)
        random = np.random.default_rng([self._seed, Stream.SURVEY, len(self._digests)])
        # Roaming reaches much farther than the climb, by whose states the steps were scaled.
        arrivals = steps.states + steps.changes
        middle, width = arrivals.mean(axis=0), np.where(np.ptp(arrivals, axis=0) > 0, arrivals.std(axis=0), 1.0)
        steps = steps._replace(states=(steps.states - middle) / width, changes=steps.changes / width)
        # Discounting hurries a plan. That helps to reach a goal, and then wastes effort on reaching it early.
        patient = steps.ends.any() and self._plans % 2 == 0
        horizon = self._horizon * (PATIENT_HORIZONS if patient else 1)
        with threadpool_limits(1):  # the fit magnifies the last bits, which vary with the number of threads
            lesson = plan(steps, choices(form.action), horizon, random)
            params = np.array([imitate(form, lesson, random) for _ in range(count)])
        layers = form.layers(params)
        for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
            weights /= (self._deviation * width)[:, None]
            bias -= (self._mean + self._deviation * middle) @ weights
        self._whitening.scale_outputs(form, params)
        return np.asarray(params + self._whitening.idle(form))
