"""Playing episodes in worker processes, and telling a policy's failure from the simulator's."""

import math
import time
from collections import deque
from collections.abc import Sequence
from logging import getLogger
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

from reflectrl.base.errors import InputError, RunError
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import HOPELESS, Episodes, Trajectory, seed_rows
from reflectrl.tasks.hosts import POLL_SECONDS, Host, Lost, Process, close_all
from reflectrl.tasks.simulator.stepping import Fault, Outcome
from reflectrl.tasks.task import Task

# The episodes of one call: which are still to be played, and what they come to.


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


# One instance of the environment, which is made again whenever it has been lost.

UNMADE = "making"  # the culprit of an episode for which no environment could be made


class Worker:
    def __init__(self, task: Task, timeout: float, here: bool, host: Host | None = None) -> None:
        self.timeout, self.here, self.host = timeout, here, host
        self._task = task
        self._unmade: str | None = None

    @property
    def is_open(self) -> bool:
        return self.host is not None and self.host.is_open

    def opened(self) -> Host:
        if self.host is None or not self.host.is_open:
            self.host = self._task.open(self.timeout, self.here)
        self.host.patience = self.timeout
        return self.host

    def begin(self, episodes: Sequence[Episode], max_steps: int, record: bool) -> None:
        self._episodes, self._unmade = episodes, None
        try:
            host = self.opened()
        except (InputError, Fault) as error:
            self._unmade = str(error).removesuffix(" Check it and its kwargs.").rstrip(".")
            return
        runners: dict[str, int] = {}
        listed = [(runners.setdefault(player.runner, len(runners)), player.params, seed) for player, seed in episodes]
        host.send("play", runners=list(runners), episodes=listed, max_steps=max_steps, record=record)

    def has_news(self) -> bool:
        return self._unmade is not None or self.host is None or self.host.has_news()

    def finish(self) -> dict[int, Outcome]:
        """The outcomes that are known, by their place among the episodes begun. Only the last can be a failure."""
        if self._unmade is not None or self.host is None:
            return {0: Outcome(failure=self._unmade, culprit=UNMADE)}
        try:
            return {place: Outcome(*outcome) for place, outcome in enumerate(self.host.answer())}
        except Fault as fault:
            place = max(self.host.episodes_begun - 1, 0)
            self.close()
            hung = isinstance(fault, Lost) and fault.hung
            limit = ", the limit set by --episode-timeout" if hung else ""
            reason = f"{fault}{limit} (seed {self._episodes[place].seed})"
            return {place: Outcome(failure=reason, culprit="hang" if hung else "crash")}

    def play(self, episode: Episode, max_steps: int, record: bool = False) -> Outcome:
        self.begin([episode], max_steps, record)
        return self.finish()[0]

    def close(self) -> None:
        if self.host:
            self.host.close()


# Whether a failed episode stands, or the simulator itself is at fault.
#
# A failure stands only if it happens again between two episodes that work. So an outage, however short, or a process
# that was killed from outside, leaves no trace in a run's results.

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


# Sharing a call's episodes among workers that keep their environments.

PAYING_SECONDS = 1.0  # of stepping, after which more workers are worth their start-up
SHORTEST_SHARE_SECONDS = 0.005  # against about 0.3 ms of messages
LONGEST_SHARE_SECONDS = 0.25  # a crash loses the whole share
MAX_SHARE = 1024  # episodes; their pulses must fit in a pipe


class Share(NamedTuple):
    numbers: list[int]
    sent: float


class Doubt(NamedTuple):
    """Why an environment does not repeat itself."""

    note: str
    instances_differ: bool = False


class Workers:
    """Up to `limit` workers: as many as a call can use if `eager`, else one until more pay.

    With `here`, that one is this process: for an environment that needs no protection, or cannot leave.
    """

    def __init__(self, task: Task, limit: int = 1, timeout: float = 600, *, eager: bool = False, here: bool = True):
        self.name = "gymnasium" if here else "workers"
        self.task, self.diagnosis = task, Diagnosis(task.name)
        self.doubt: Doubt | None = None  # once a check has found one
        self._limit, self._timeout, self._eager = limit, timeout, eager
        self._seconds, self._episodes = 0.0, 0
        self._workers = [Worker(task, timeout, here)]
        self._starting: list[Process] = []

    @property
    def first(self) -> Worker:
        return self._workers[0]

    def evaluate(
        self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool = False
    ) -> list[Episodes]:
        return self.play([Player.of(policy) for policy in policies], seed_rows(policies, seeds), record)

    def play(self, players: Sequence[Player], seeds: np.ndarray, record: bool, alone: bool = False) -> list[Episodes]:
        """`seeds` has a row for each player. If `alone`, the first worker plays every episode, in order."""
        call, shares = Call(players, seeds), dict[Worker, Share]()
        try:
            while call.waiting or shares:
                if not alone:
                    self._staff(call, shares)
                self._hand_out(call, shares, record, [self.first] if alone else self._workers)
                if not any(worker.has_news() for worker in shares):
                    hosts: list[Any] = [worker.host for worker in shares]
                    wait(hosts if alone else hosts + self._starting, POLL_SECONDS)
                for worker in [worker for worker in shares if worker.has_news()]:
                    self._collect(call, shares.pop(worker), worker, record)
        except BaseException:
            self.close()  # answers still to come would be taken for the next call's
            raise
        return call.results(self.task, record)

    def ask(self, question: str, **arguments: Any) -> Any:
        """The answer of `Simulator.ask`, or None if the environment does not survive the question."""
        try:
            return self.first.opened().call("ask", question=question, arguments=arguments)
        except Fault:
            return self.first.close()

    def close(self) -> None:
        """Close every instance of the environment. A later call makes new ones."""
        starting, self._starting = self._starting, []
        for host in starting:
            host.hang_up(interrupt=False)  # a half-made environment cannot be closed
        hosts = [worker.host for worker in self._workers if worker.host]
        del self._workers[1:]
        close_all([*hosts, *starting])

    def _staff(self, call: Call, shares: dict[Worker, Share]) -> None:
        """Take on the processes that have started, and start more if they pay."""
        for host in [host for host in self._starting if host.has_news()]:
            self._starting.remove(host)
            self._take_on(host)
        self._workers[1:] = [worker for worker in self._workers[1:] if worker.is_open or worker in shares]
        if self.first.here and len(self._workers) > 1:
            self._workers.pop(0).close()  # while it steps, this process cannot serve the others
        now = time.monotonic()
        if self._eager or self._seconds + sum(now - share.sent for share in shares.values()) >= PAYING_SECONDS:
            wanted = min(self._limit, len(shares) + len(call.waiting))
            # The first goes ahead of the others, so that it gets a simulator's only seat.
            while self.first.is_open and len(self._workers) + len(self._starting) < wanted:
                self._starting.append(self.task.start_process(self._timeout))

    def _take_on(self, host: Process) -> None:
        try:
            host.answer()
            self._workers.append(Worker(self.task, self._timeout, False, self.task.prepare(host)))
        except (InputError, Fault) as error:  # some simulators allow only so many copies of themselves
            host.close()
            self._limit = len(self._workers) + len(self._starting)
            if not self._starting:
                getLogger(__name__).warning(f"Going on with {self._limit} worker(s). Another could not start: {error}")

    def _hand_out(self, call: Call, shares: dict[Worker, Share], record: bool, workers: list[Worker]) -> None:
        for worker in workers:
            if call.waiting and worker not in shares:
                numbers = call.take(self._share_size(call))
                shares[worker] = Share(numbers, time.monotonic())
                worker.begin([call.episode(number) for number in numbers], self.task.max_steps, record)

    def _share_size(self, call: Call) -> int:
        """Shares shrink towards the end of a call, so that the workers finish together."""
        pace = self._episodes / self._seconds if self._seconds else 1
        even = max(len(call.waiting) / len(self._workers), SHORTEST_SHARE_SECONDS * pace)
        return math.ceil(min(even, LONGEST_SHARE_SECONDS * pace, MAX_SHARE))

    def _collect(self, call: Call, share: Share, worker: Worker, record: bool) -> None:
        outcomes = {share.numbers[place]: outcome for place, outcome in worker.finish().items()}
        self._seconds += time.monotonic() - share.sent
        self._episodes += len(outcomes)
        for number, outcome in outcomes.items():
            episode, max_steps = call.episode(number), self.task.max_steps
            if outcome.failure and outcome.culprit != "policy":
                outcomes[number] = self.diagnosis.settle(worker, episode, max_steps, record, outcome)
            self.diagnosis.note(episode, max_steps, outcomes[number])
        call.finish(share.numbers, outcomes)
