"""Whether a failed episode stands, or the simulator itself is at fault.

A failure stands only if it happens again between two episodes that work. So an outage, however short, or a process
that was killed from outside, leaves no trace in a run's results.
"""

import math
import time
from typing import NamedTuple

from reflectrl.errors import InputError, RunError
from reflectrl.rollouts.workers.call import Episode
from reflectrl.rollouts.workers.worker import UNMADE, Worker
from reflectrl.tasks.simulator.stepping import Outcome

ATTEMPTS = 6  # at an episode that worked before: a simulator may also fail by chance
PAUSE_SECONDS = 0.2  # grows with each attempt


class KnownGood(NamedTuple):
    max_steps: int
    total: float
    episode: Episode


class Diagnosis:
    def __init__(self, name: str) -> None:
        self.known_good: KnownGood | None = None
        self._name = name
        self._repeats = True  # whether a seed has so far always given the same return
        self._can_hang = False

    def note(self, episode: Episode, max_steps: int, outcome: Outcome) -> None:
        """Keep the best whole episode so far, as the least likely to fail by itself."""
        if not outcome.failure and (self.known_good is None or (max_steps, outcome.total) > self.known_good[:2]):
            self.known_good = KnownGood(max_steps, outcome.total, episode)

    def settle(
        self, worker: Worker, episode: Episode, max_steps: int, record: bool, failed: Outcome, is_last: bool = False
    ) -> Outcome:
        """The episode's true outcome, with the worker fit to go on. Raises RunError in an outage."""
        self._require_working(worker)
        if failed.culprit == "hang" and self._can_hang:  # waiting twice for every hang would cost too much
            return failed
        again = worker.play(episode, max_steps, record)
        if again.culprit == UNMADE and worker.host is None:  # it never could be
            raise InputError(f"{again.failure}. Check it and its kwargs.")
        if again.culprit == UNMADE:
            raise RunError(f"{self._name} can no longer be made. {again.failure}. Fix that.")
        if again.failure and again.culprit != "policy":
            self._can_hang |= again.culprit == "hang"
            if again.failure != failed.failure and not is_last:  # either may have been an outage
                return self.settle(worker, episode, max_steps, record, again, is_last=True)
            self._require_working(worker)
        return again

    def _require_working(self, worker: Worker) -> None:
        """A failure may have broken the instance. It is kept only if it still gives a known episode's return."""
        if self.known_good is None:
            return worker.close()
        max_steps, total, episode = self.known_good
        for attempt in range(ATTEMPTS):
            is_new = not worker.is_open
            outcome = worker.play(episode, max_steps)
            is_same = math.isclose(outcome.total, total)
            if not outcome.failure and (is_same or is_new or not self._repeats):
                self._repeats &= is_same
                return
            worker.close()
            if is_new and outcome.culprit == "hang":
                break
            time.sleep(PAUSE_SECONDS * attempt)
        raise RunError(
            f"{self._name} has stopped working: it now fails an episode that it ran before. The cause: "
            f"{outcome.failure}. Get the simulator running again."
        )
