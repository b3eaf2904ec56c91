"""The transitions that planning has seen, the policies that show it more, and the networks that it distils."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context
from reflectrl.policy_search.core.seeds import Stream
from reflectrl.policy_search.proposers.model_based.distillation import distil
from reflectrl.policy_search.proposers.model_based.transitions import Transitions, choices, digest
from reflectrl.policy_search.proposers.model_based.values import plan
from reflectrl.policy_search.spaces.scaled import Scales

EXPLORERS = 64
EXPLORER_STRENGTHS = (0.4, 7.0)  # in halves of an action's range
PATIENT_HORIZONS = 20
STRAYING = (0.0, 0.1, 0.3, 0.6)  # steps from a policy whose surroundings are to be seen


class TransitionBuffer:
    def __init__(self, context: Context, form: LinearForm, scales: Scales) -> None:
        self._context, self._form, self._scales = context, form, scales
        self._random = np.random.default_rng([context.seed, Stream.PLANNING])
        self._digests: list[dict[str, Any]] = []
        self._horizon = 1
        self._plans = 0

    def explorers(self) -> list[Candidate]:
        """Random policies of every strength, half of them linear."""
        form, scales = self._form, self._scales
        steps = self._random.normal(size=(EXPLORERS, form.size))
        layers = form.layers(steps)
        layers.bias[::2] = 0
        layers.output_weights[:] *= 0.3 * (self._random.random((EXPLORERS, 1, 1)) < 0.5)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs.T[:] *= np.geomspace(*EXPLORER_STRENGTHS, EXPLORERS)
        return [Candidate(Policy(form, each), "planner") for each in scales.middle(form) + scales.fold(form, steps)]

    def neighbours(self, policies: list[Policy]) -> list[Candidate]:
        """Each policy, and some near it."""
        near = []
        for policy in policies:
            form = policy.form
            assert isinstance(form, LinearForm)
            steps = self._random.normal(size=(len(STRAYING), form.size)) * np.array(STRAYING)[:, None]
            near += [Policy(form, params) for params in policy.params + self._scales.fold(form, steps)]
        return [Candidate(policy, "planner") for policy in near]

    def watch(self, batch: list[Candidate]) -> Iterator[Batch]:
        """Have each play an episode, and keep its transitions."""
        scales, rows = self._scales, self._context.seeds.rows(len(batch), 1, Stream.PLANNING)
        yield Batch(batch, rows, partial(digest, form=self._form, mean=scales.mean, deviation=scales.deviation))
        self._digests += [each.digest for each in batch if each.digest]
        self._horizon = max(self._horizon, *(each.steps // self._context.standing.plan.scenarios for each in batch))

    def networks(self, count: int) -> list[Policy]:
        """Networks that follow the best plan for all that has been seen."""
        if not self._digests:
            return []
        self._plans += 1
        fitted = self._context.run.recall("networks", len(self._digests), lambda: {"params": self._fit(count).tolist()})
        return [Policy(self._form, params) for params in fitted["params"]]

    def _fit(self, count: int) -> np.ndarray:
        form, scales, steps = self._form, self._scales, Transitions.of(self._digests)
        random = np.random.default_rng([self._context.seed, Stream.PLANNING, len(self._digests)])
        # The explorers reach much farther than the ES run, by whose states the steps were scaled.
        arrivals = steps.states + steps.changes
        middle, width = arrivals.mean(axis=0), np.where(np.ptp(arrivals, axis=0) > 0, arrivals.std(axis=0), 1.0)
        steps = steps._replace(states=(steps.states - middle) / width, changes=steps.changes / width)
        # Discounting hurries a plan. That helps to reach a goal, and then wastes effort on reaching it early.
        patient = steps.ends.any() and self._plans % 2 == 0
        horizon = self._horizon * (PATIENT_HORIZONS if patient else 1)
        with threadpool_limits(1):  # the fit magnifies the last bits, which vary with the number of threads
            examples = plan(steps, choices(form.action), horizon, random)
            params = np.array([distil(form, examples, random) for _ in range(count)])
        layers = form.layers(params)
        for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
            weights /= (scales.deviation * width)[:, None]
            bias -= (scales.mean + scales.deviation * middle) @ weights
        scales.scale_outputs(form, params)
        return np.asarray(params + scales.middle(form))
