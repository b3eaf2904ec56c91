"""Sharing a call's episodes among workers that keep their environments."""

import math
import time
from collections.abc import Sequence
from logging import getLogger
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Episodes, seed_rows
from reflectrl.rollouts.workers.call import Call, Player
from reflectrl.rollouts.workers.diagnosis import Diagnosis
from reflectrl.rollouts.workers.worker import Worker
from reflectrl.tasks.hosts import POLL_SECONDS, Process, close_all
from reflectrl.tasks.simulator.stepping import Fault
from reflectrl.tasks.task import Task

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
