"""Policy search as a task: ProPS's fine-tuning of the model that proposes parameters (Zhou et al., arXiv 2511.21928).

A problem is the prompt of `search --method props` with one scored policy in its history.
"""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.models.chat import BadReply, VectorFormat
from reflectrl.models.grammars import vector_grammar
from reflectrl.models.replies import read_vector
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.llm.vectors import History, Prompter, score_text
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.loading import load_task

POLICIES, HELDOUT_POLICIES = 2000, 400
SPREAD = 10.0  # the spread of the shown policies' entries
ROLLOUTS = 20  # the episodes that score a shown policy
CALIBRATION_POLICIES = 50


def searcher_reward(proposed: float, shown: float) -> float:
    """Return the mean of ProPS's terms for quality and improvement, given returns that are scaled to [0, 1]."""
    improvement = proposed if shown == 0 else min(max(proposed * (proposed - shown) / shown, 0.0), 1.0)
    return (proposed + improvement) / 2


@dataclass
class Scored:
    """A policy and its mean return, which is None if the simulation failed."""

    policy: Policy
    mean: float | None


@dataclass
class Question:
    """The state of an episode."""

    problem: int
    shown: float  # the return of the policy in the prompt
    improved: bool = False


class Searcher:
    """A text task in which the model is shown one scored policy, and is rewarded for proposing a better one.

    Replies follow the grammar that `search` holds an embedded model to, so ProPS's format rewards are not needed.
    """

    rules = ""
    max_turns = 1
    heldout_problems, train_problems = range(HELDOUT_POLICIES), range(HELDOUT_POLICIES, POLICIES)

    def __init__(self, env: str = "MountainCarContinuous") -> None:
        """Open the control task `env`, which is any TASK of `reflectrl search`."""
        task = load_task(env)
        self._form = choose_form(task.observation, task.action)
        self._format = VectorFormat(self._form.size, choices=self._form.choices)
        self.grammar = vector_grammar(self._format)
        reader: Any = SimpleNamespace(name="the trained model", embedded=True, context_tokens=10**6)
        settings = SearchSettings.parse(task=env, method="props", model="local")
        self._prompter = Prompter(reader, task, Coordinates(self._form), settings)
        self._backend = open_backend(task, workers=1)
        self._shown = cache(self._draw)
        # ProPS scales returns from a fixed range for its one task. Here the range comes from the task itself.
        returns = [self._shown(problem).mean for problem in self.train_problems[:CALIBRATION_POLICIES]]
        scored = [value for value in returns if value is not None]
        self._worst = min(scored, default=0.0)
        self._best = max(scored, default=0.0) if task.facts.optimum is None else task.facts.optimum
        if self._best <= self._worst:
            self.close()
            raise InputError(f"Random policies all score alike on {task.name}. Give its `optimum` in a task file.")

    def reset(self, problem: int) -> tuple[Question, str]:
        shown, history = self._shown(problem), History()
        history.add(shown.policy.params, shown.mean, score_text(shown.mean, ROLLOUTS))
        return Question(problem, -np.inf if shown.mean is None else shown.mean), self._prompter.search_prompt(history)

    def step(self, state: Question, reply: str) -> tuple[str, float, bool]:
        try:
            params, _ = read_vector(reply, self._format)
        except BadReply as fault:
            return str(fault), 0.0, True
        # One episode, as in ProPS, from the same start for every proposal of a group.
        proposal = self._scored(Policy(self._form, params), [(POLICIES + state.problem) * ROLLOUTS])
        if proposal.mean is None:
            return "The simulation failed.", 0.0, True
        state.improved = proposal.mean > state.shown
        reward = searcher_reward(self._scaled(proposal.mean), self._scaled(state.shown))
        return f"That scores {proposal.mean:.5g}.", reward, True

    def solved(self, state: Question) -> bool:
        return state.improved

    def close(self) -> None:
        self._backend.close()

    def _draw(self, problem: int) -> Scored:
        rng, size, choices = np.random.default_rng(problem), self._form.size, self._format.choices
        params = rng.uniform(-SPREAD, SPREAD, size).round(1) if choices is None else rng.choice(choices, size)
        return self._scored(Policy(self._form, params), list(range(problem * ROLLOUTS, (problem + 1) * ROLLOUTS)))

    def _scored(self, policy: Policy, seeds: list[int]) -> Scored:
        [episodes] = self._backend.evaluate([policy], seeds)
        failed = episodes.failure or episodes.failures
        return Scored(policy, None if failed else sum(episodes.returns.tolist()) / len(seeds))

    def _scaled(self, value: float) -> float:
        return min(max((value - self._worst) / (self._best - self._worst), 0.0), 1.0)
