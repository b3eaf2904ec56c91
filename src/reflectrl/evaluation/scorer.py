"""Plays finished policies on common seeds in every scenario. Held-out scores, `eval`, `compare` and reports use it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

from reflectrl.evaluation.scorecard import UNNAMED, Played, Scorecard, StepsToKeep, play
from reflectrl.evaluation.settings import ProblemSettings
from reflectrl.evaluation.traces import StepTable
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.episodes import Backend
from reflectrl.rollouts.rig import Rig
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.scenarios import Scenario
from reflectrl.tasks.task import Task

# The roles of the policies that are scored together. The first is the one under test.
RESULT, START, IDLE = "result", "start", "doing_nothing"

# Takes a role, a scenario's name and a function that plays the episodes. A search answers from its journal if it can.
Recall = Callable[[str, str, Callable[[], Played]], Played]


@dataclass(frozen=True)
class Scorer:
    """Scores policies on one task, with its scenarios and limits."""

    task: Task
    scenarios: Sequence[Scenario]
    limits: Limits
    settings: ProblemSettings
    backends: Mapping[str, Backend] = field(default_factory=dict)  # back ends that are already open, by scenario

    def score(
        self,
        policies: Mapping[str, Policy],
        seeds: Sequence[int],
        *,
        traces: bool = False,
        steps: StepTable | None = None,
        recall: Recall = lambda role, scenario, work: work(),
    ) -> dict[str, Scorecard]:
        """Play every policy from every seed in every scenario, and return a scorecard under each policy's key.

        With `traces`, the first policy's median and worst episodes are kept for charts, and the others' episodes from
        the same seeds. `steps` gets every step.
        """
        played: dict[str, dict[str, Played]] = {role: {} for role in policies}
        for scenario in self.variants:
            task, leader = self.task_in(scenario), None
            on_steps = partial(steps.add, scenario.name) if steps else None
            with self.opened(scenario) as backend:
                for role, policy in policies.items():
                    keep = StepsToKeep(traces and role != IDLE, leader, on_steps)
                    work = partial(self._play, backend, task, policy, seeds, keep)
                    played[role][scenario.name] = recall(role, scenario.name, work)
                    leader = leader or played[role][scenario.name]
        return {
            role: Scorecard(seeds, each, self.limits.texts, self.settings.failure_return)
            for role, each in played.items()
        }

    @property
    def first_task(self) -> Task:
        """The task as it is in the first scenario."""
        return self.task_in(self.variants[0])

    @property
    def variants(self) -> Sequence[Scenario]:
        """The scenarios, or a single unnamed one if there are none."""
        return self.scenarios or [Scenario(UNNAMED)]

    def task_in(self, scenario: Scenario) -> Task:
        """Return the task with a scenario's arguments. A rig applies its scenarios itself."""
        return self.task if isinstance(self.settings.task, Rig) else scenario.apply(self.task)

    @contextmanager
    def opened(self, scenario: Scenario) -> Iterator[Callable[[], Backend]]:
        """Yield a function that returns the scenario's back end.

        It is started only when called, since a resumed run may find all its episodes in the journal.
        """
        with ExitStack() as ours:

            @cache
            def backend() -> Backend:
                if scenario.name in self.backends:
                    return self.backends[scenario.name]
                if isinstance(self.settings.task, Rig):
                    return self.settings.task.for_scenario(scenario.name)
                placement = self.settings.model_dump(include={"workers", "ray", "episode_timeout"})
                return ours.enter_context(closing(open_backend(self.task_in(scenario), **placement)))

            yield backend

    def _play(
        self, backend: Callable[[], Backend], task: Task, policy: Policy, seeds: Sequence[int], keep: StepsToKeep
    ) -> Played:
        return play(backend(), task, self.limits, policy, seeds, keep)
