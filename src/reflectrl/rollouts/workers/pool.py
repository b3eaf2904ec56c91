"""Sharing a call's episodes among workers that keep their environments."""

import math
import time
from collections.abc import Callable, Sequence
from logging import getLogger
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reflectrl.errors import RunError
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Episodes, join, seed_rows
from reflectrl.rollouts.stepping import InProcess
from reflectrl.rollouts.workers.parcel import Undeliverable, pack
from reflectrl.rollouts.workers.process import POLL_SECONDS, Lost, Worker
from reflectrl.tasks.task import Task

PAYING_SECONDS = 1.0  # of stepping, after which more workers are worth their start-up
SHORTEST_SHARE_SECONDS = 0.005  # against about 0.3 ms of messages
MAX_SHARE = 1024  # episodes; their pulses must fit in a pipe
MAX_LOCAL_SHARE = 8


class Share(NamedTuple):
    owner: int  # the policy's place
    start: int  # among the seeds
    stop: int
    sent: float


class Call:
    """The episodes of one `evaluate`, handed out in order."""

    def __init__(self, policies: Sequence[Policy], seeds: np.ndarray, record: bool) -> None:
        self.policies, self.seeds, self.record = policies, seeds, record
        self.left, self._width = seeds.size, seeds.shape[1]
        self.parts: list[dict[int, Episodes]] = [{} for _ in policies]

    def take(self, most: int) -> Share:
        owner, start = self._next()
        stop = min(start + most, self._width)
        self.left -= stop - start
        return Share(owner, start, stop, time.monotonic())

    def arguments(self, share: Share) -> tuple[list[Policy], np.ndarray, bool]:
        return [self.policies[share.owner]], self.seeds[share.owner, share.start : share.stop], self.record

    def finish(self, share: Share, episodes: Episodes) -> None:
        self.parts[share.owner][share.start] = episodes
        if episodes.failure and self._next()[0] == share.owner:
            self.take(self._width)  # the rest of a failed policy is skipped

    def _next(self) -> tuple[int, int]:
        return divmod(self.seeds.size - self.left, self._width)


class Workers:
    """Up to `limit` workers: as many as a call can use if `eager`, else one until more pay.

    A `trusted` environment needs no protection, so it is stepped in this process until then.
    """

    def __init__(self, task: Task, limit: int, timeout: float, *, eager: bool, trusted: bool) -> None:
        self._limit, self._timeout, self._eager = limit, timeout, eager
        self._parcel, self._folder = pack(task), str(Path.cwd())
        self._seconds, self._episodes = 0.0, 0
        self._workers: list[Worker] = []
        self._local = InProcess(task) if trusted and not eager else None
        self.name = self._local.name if self._local else "workers"
        if not self._local:
            try:
                self._hire(1)
                if reason := _start_failure(self._workers[0]):
                    raise Undeliverable(reason)
            except BaseException:
                self.close()
                raise

    def evaluate(
        self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool = False
    ) -> list[Episodes]:
        call = Call(policies, seed_rows(policies, seeds), record)
        while call.left and self._local and self._seconds < PAYING_SECONDS:
            share = call.take(MAX_LOCAL_SHARE)
            self._finish(call, share, *self._local.evaluate(*call.arguments(share)))
        shares: dict[Worker, Share] = {}
        try:
            while call.left or shares:
                self._hand_out(call, shares)
                wait([worker.connection for worker in self._workers if worker.busy], POLL_SECONDS)
                for worker in [worker for worker in self._workers if worker.busy and worker.has_news()]:
                    if worker.started:
                        self._collect(call, shares.pop(worker), worker)
                    elif reason := _start_failure(worker):
                        self._do_without(worker, reason)
        finally:
            for worker in shares:  # interrupted: their answers would be taken for the next call's
                self._dismiss(worker)
        return [join([parts[start] for start in sorted(parts)]) for parts in call.parts]

    def inspect(self, question: Callable[[Any, Task], Any]) -> Any:
        """`question(environment, task)`, asked where it can do no harm. None if the environment does not survive."""
        if self._local:
            return self._local.inspect(question)
        if not self._workers:
            return None
        worker = self._workers[0]
        worker.send(("inspect", question))
        try:
            return worker.answer()
        except Lost:
            return self._dismiss(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.connection.close()  # so that they all wind down together
        while self._workers:
            self._dismiss(self._workers[0])
        if self._local:
            self._local.close()

    def _hand_out(self, call: Call, shares: dict[Worker, Share]) -> None:
        for worker in self._workers:
            if call.left and not worker.busy:
                shares[worker] = call.take(self._share_size(call))
                worker.send(("evaluate", *call.arguments(shares[worker])))
        now = time.monotonic()
        paying = self._eager or self._seconds + sum(now - share.sent for share in shares.values()) >= PAYING_SECONDS
        if call.left:
            self._hire(min(self._limit if paying else 1, len(shares) + call.left))

    def _share_size(self, call: Call) -> int:
        """Shares shrink towards the end of a call, so that the workers finish together."""
        shortest = SHORTEST_SHARE_SECONDS * self._episodes / self._seconds if self._seconds else 1
        return min(math.ceil(max(call.left / self._limit, shortest)), MAX_SHARE)

    def _collect(self, call: Call, share: Share, worker: Worker) -> None:
        try:
            [episodes] = worker.answer()
        except Lost as lost:
            seed = call.seeds[share.owner, share.start + max(worker.episodes_begun - 1, 0)]
            episodes = Episodes.failed(f"the environment {lost} (seed {seed})")
            self._dismiss(worker)
        self._finish(call, share, episodes)

    def _finish(self, call: Call, share: Share, episodes: Episodes) -> None:
        call.finish(share, episodes)
        self._seconds += time.monotonic() - share.sent
        self._episodes += share.stop - share.start

    def _hire(self, wanted: int) -> None:
        while len(self._workers) < wanted:
            try:
                self._workers.append(Worker(self._parcel, self._folder, self._timeout))
            except OSError as error:
                raise RunError(f"Cannot start worker {len(self._workers) + 1}: {error}. Lower --workers.") from None

    def _do_without(self, worker: Worker, reason: str) -> None:
        """Some simulators allow only so many copies of themselves."""
        self._dismiss(worker)
        self._limit = len(self._workers)
        if not self._workers:
            self._limit = 1
            raise RunError(f"The environment can no longer be made: {reason}. Fix that, then resume.")
        getLogger(__name__).warning(f"Going on with {self._limit} worker(s). Another could not start: {reason}")

    def _dismiss(self, worker: Worker) -> None:
        self._workers.remove(worker)
        worker.end()


def _start_failure(worker: Worker) -> str | None:
    try:
        reason: str | None = worker.answer()
    except Lost as lost:
        return f"it {lost}"
    return reason
