"""The episodes of one call: which are still to be played, and what they come to."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import HOPELESS, Episodes, Trajectory
from reflectrl.tasks.simulator.stepping import Outcome
from reflectrl.tasks.task import Task


class Player(NamedTuple):
    """A policy as plain data."""

    runner: str
    params: np.ndarray

    @classmethod
    def of(cls, policy: Policy) -> "Player":
        return cls(policy.form.runner, policy.params)


class Episode(NamedTuple):
    player: Player
    seed: int


class Call:
    """Episode `number` belongs to player `number // width`, and to that player's seed `number % width`.

    Episodes may end in any order. Only those after a player's certain failure are skipped, so the result is the same.
    """

    def __init__(self, players: Sequence[Player], seeds: np.ndarray) -> None:
        self._players, self._seeds, self._width = players, seeds, seeds.shape[1]
        self._outcomes: list[Outcome | None] = [None] * seeds.size
        self.waiting = deque(range(seeds.size))

    def take(self, most: int) -> list[int]:
        return [self.waiting.popleft() for _ in range(min(most, len(self.waiting)))]

    def episode(self, number: int) -> Episode:
        return Episode(self._players[number // self._width], int(self._seeds.flat[number]))

    def finish(self, share: list[int], outcomes: dict[int, Outcome]) -> None:
        """Take in the outcomes of a share, by number. The rest of it waits again."""
        self.waiting.extendleft(number for number in reversed(share) if number not in outcomes)
        for number, outcome in outcomes.items():
            self._outcomes[number] = outcome
        for number in [number for number, outcome in outcomes.items() if outcome.failure]:
            owner = number // self._width
            if outcomes[number].culprit == "policy" or self._is_hopeless(owner):
                skipped = range(number, (owner + 1) * self._width)
                self.waiting = deque(other for other in self.waiting if other not in skipped)

    def results(self, task: Task, record: bool) -> list[Episodes]:
        return [self._result(owner, task, record) for owner in range(len(self._players))]

    def _is_hopeless(self, owner: int) -> bool:
        start = owner * self._width
        first = self._outcomes[start : start + HOPELESS] if self._width >= HOPELESS else [None]
        return all(outcome and outcome.failure and outcome.culprit != "policy" for outcome in first)

    def _result(self, owner: int, task: Task, record: bool) -> Episodes:
        played = [outcome for outcome in self._outcomes[owner * self._width : (owner + 1) * self._width] if outcome]
        failures = {place: outcome.failure for place, outcome in enumerate(played) if outcome.failure}
        if failures and self._is_hopeless(owner):
            return Episodes.failed(failures[0])
        if own := [reason for place, reason in failures.items() if played[place].culprit == "policy"]:
            return Episodes.failed(own[0], by_policy=True)
        return Episodes(
            np.array([outcome.total for outcome in played], float),
            np.array([outcome.length for outcome in played], np.int64),
            [trajectory(outcome, task) for outcome in played] if record else [],
            terminated=np.array([outcome.terminated for outcome in played], bool),
            failures=failures,
        )


def trajectory(outcome: Outcome, task: Task) -> Trajectory:
    """Of an episode that left no trace, it has no step, and zeros for its only observation."""
    observations, actions, rewards, info = outcome.tape or (
        np.zeros((1, task.observation.size)),
        np.empty((0, task.action.size)),
        np.empty(0),
        np.empty((0, len(task.info_keys))),
    )
    return Trajectory(
        observations, actions, rewards, outcome.terminated, dict(zip(task.info_keys, info.T, strict=True))
    )
