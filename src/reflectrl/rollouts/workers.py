"""The general back end: episodes on the task's own environment, shared among worker processes.

It also decides whether a failed episode is the policy's doing, or an outage of the simulator.
"""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from logging import getLogger
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from reflectrl.base.errors import InputError, RunError
from reflectrl.base.processes import system
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import MAX_INITIAL_FAILURES, Disturbances, Episodes, Seeds, Trajectory, seed_rows
from reflectrl.tasks.hosts import POLL_SECONDS, Host, ProcessHost, ProcessLost, by_value, close_all
from reflectrl.tasks.limits import Info, Signal
from reflectrl.tasks.simulator.stepping import Disturbance, Outcome, SimulatorFault
from reflectrl.tasks.task import MIN_MAKING_SECONDS, Task


class Player(NamedTuple):
    """A policy as plain data that another process can run: the source of its runner, and its parameters."""

    runner: str
    params: np.ndarray

    @classmethod
    def of(cls, policy: Policy) -> "Player":
        return cls(policy.runner, policy.params)


class Episode(NamedTuple):
    """An episode to be played."""

    player: Player
    seed: int
    disturbance: Disturbance | None = None


class EpisodeQueue:
    """The episodes of one `evaluate` call: those still waiting, and the outcomes so far.

    Episode `number` belongs to player `number // width`, and to that player's seed `number % width`. Episodes may end
    in any order. Only those after a player's certain failure are skipped, so the order does not change the result.
    """

    def __init__(self, players: Sequence[Player], seeds: np.ndarray, disturbances: Disturbances = None) -> None:
        self._players, self._seeds, self._width = players, seeds, seeds.shape[1]
        self._disturbances = np.broadcast_to(np.array(disturbances, object), seeds.shape)
        self._outcomes: list[Outcome | None] = [None] * seeds.size
        self.waiting = deque(range(seeds.size))

    def take(self, most: int) -> list[int]:
        """Remove up to `most` episodes from the queue, and return their numbers."""
        return [self.waiting.popleft() for _ in range(min(most, len(self.waiting)))]

    def episode(self, number: int) -> Episode:
        return Episode(
            self._players[number // self._width], int(self._seeds.flat[number]), self._disturbances.flat[number]
        )

    def finish(self, chunk: list[int], outcomes: dict[int, Outcome]) -> None:
        """Record the outcomes of a chunk, by episode number, and put its unplayed episodes back in the queue."""
        self.waiting.extendleft(number for number in reversed(chunk) if number not in outcomes)
        for number, outcome in outcomes.items():
            self._outcomes[number] = outcome
        for number in [number for number, outcome in outcomes.items() if outcome.failure]:
            owner = number // self._width
            if outcomes[number].culprit == "policy" or self._failed_from_start(owner):
                skipped = range(number, (owner + 1) * self._width)
                self.waiting = deque(other for other in self.waiting if other not in skipped)

    def results(self, task: Task, record: bool) -> list[Episodes]:
        return [self._result(owner, task, record) for owner in range(len(self._players))]

    def _failed_from_start(self, owner: int) -> bool:
        """Return whether the simulator failed in all of this player's first few episodes."""
        start = owner * self._width
        first = self._outcomes[start : start + MAX_INITIAL_FAILURES] if self._width >= MAX_INITIAL_FAILURES else [None]
        return all(outcome and outcome.failure and outcome.culprit != "policy" for outcome in first)

    def _result(self, owner: int, task: Task, record: bool) -> Episodes:
        played = [outcome for outcome in self._outcomes[owner * self._width : (owner + 1) * self._width] if outcome]
        failures = {place: outcome.failure for place, outcome in enumerate(played) if outcome.failure}
        if failures and self._failed_from_start(owner):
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
    """Convert a recorded outcome. An episode that recorded nothing gets no steps and one observation of zeros."""
    observations, actions, rewards, info, at_reset = outcome.recording or (
        np.zeros((1, task.observation.size)),
        np.empty((0, task.action.size)),
        np.empty(0),
        np.empty((0, len(task.info_keys))),
        np.empty(0),
    )
    columns = Info(zip(task.info_keys, info.T, strict=True))
    signals: list[Signal] = [("info", key) for key in task.info_keys]
    signals += [("action", place) for place in range(task.action.size)]
    columns.at_reset = {each: value for each, value in zip(signals, at_reset, strict=False) if not math.isnan(value)}
    return Trajectory(observations, actions, rewards, outcome.terminated, columns)


CREATION_FAILED = "making"  # the culprit of an episode for which no environment could be made


class Worker:
    """One instance of the environment, which is made again after a crash or a hang."""

    def __init__(self, task: Task, timeout: float, in_process: bool, host: Host | None = None) -> None:
        self.timeout, self.in_process, self.host = timeout, in_process, host
        self._task = task
        self._making_error: str | None = None

    @property
    def is_open(self) -> bool:
        return self.host is not None and self.host.is_open

    def opened(self) -> Host:
        """Return the host, making a new instance if there is none."""
        if self.host is None or not self.host.is_open:
            self.host = self._task.open(self.timeout, self.in_process)
        self.host.timeout = self.timeout
        return self.host

    def begin(self, episodes: Sequence[Episode], max_steps: int, record: bool) -> None:
        """Send episodes to be played, without waiting. `finish` collects them."""
        self._episodes, self._making_error = episodes, None
        try:
            host = self.opened()
        except (InputError, SimulatorFault) as error:
            self._making_error = str(error).removesuffix(" Check it and its kwargs.").rstrip(".")
            return
        runners: dict[str, int] = {}
        listed = [
            (
                runners.setdefault(player.runner, len(runners)),
                player.params,
                seed,
                disturbance and disturbance.to_json(),
            )
            for player, seed, disturbance in episodes
        ]
        host.send("play", runners=list(runners), episodes=listed, max_steps=max_steps, record=record)

    def has_reply(self) -> bool:
        return self._making_error is not None or self.host is None or self.host.has_reply()

    def finish(self) -> dict[int, Outcome]:
        """Wait for the episodes begun, and return the known outcomes by index. Only the last can be a failure."""
        if self._making_error is not None or self.host is None:
            return {0: Outcome(failure=self._making_error, culprit=CREATION_FAILED)}
        try:
            return {place: Outcome(*outcome) for place, outcome in enumerate(self.host.answer())}
        except SimulatorFault as fault:
            place = max(self.host.episodes_begun - 1, 0)
            self.close()
            hung = isinstance(fault, ProcessLost) and fault.hung
            limit = ", the limit set by --episode-timeout" if hung else ""
            reason = f"{fault}{limit} (seed {self._episodes[place].seed})"
            return {place: Outcome(failure=reason, culprit="hang" if hung else "crash")}

    def play(self, episode: Episode, max_steps: int, record: bool = False) -> Outcome:
        self.begin([episode], max_steps, record)
        return self.finish()[0]

    def close(self) -> None:
        if self.host:
            self.host.close()


ATTEMPTS = 6  # how often an episode that worked before is tried, since a simulator may also fail by chance
PAUSE_SECONDS = 0.2  # the pause between those attempts, which grows by this much each time


class KnownGood(NamedTuple):
    """An episode that has worked, with its return. Replaying it tests whether the simulator still works."""

    max_steps: int
    total: float
    episode: Episode


class FailureChecker:
    """Decides whether a failed episode counts against the policy, or the simulator itself is down.

    A failure counts only if it happens again between two episodes that work. An outage, however short, or a process
    that was killed from outside, therefore does not affect a run's results. Hangs are the exception: once one has
    recurred, later ones count without a replay.
    """

    def __init__(self, name: str) -> None:
        self.known_good: KnownGood | None = None
        self._name = name
        self._is_deterministic = True  # whether a seed has so far always given the same return
        self._can_hang = False

    def note(self, episode: Episode, max_steps: int, outcome: Outcome) -> None:
        """Remember the best whole episode so far, which is the least likely to fail by itself."""
        if not outcome.failure and (self.known_good is None or (max_steps, outcome.total) > self.known_good[:2]):
            self.known_good = KnownGood(max_steps, outcome.total, episode)

    def confirm(
        self, worker: Worker, episode: Episode, max_steps: int, record: bool, failed: Outcome, is_last: bool = False
    ) -> Outcome:
        """Replay a failed episode and return its confirmed outcome. Raises RunError if the simulator is down."""
        self._require_working(worker)
        if failed.culprit == "hang" and self._can_hang:  # waiting twice for every hang would cost too much
            return failed
        again = worker.play(episode, max_steps, record)
        if again.culprit == CREATION_FAILED and worker.host is None:  # this worker has never had an environment
            raise InputError(f"{again.failure}. Check it and its kwargs.")
        if again.culprit == CREATION_FAILED:
            raise RunError(f"{self._name} can no longer be made. {again.failure}. Fix that.")
        if again.failure and again.culprit != "policy":
            self._can_hang |= again.culprit == "hang"
            if again.failure != failed.failure and not is_last:  # either may have been an outage
                return self.confirm(worker, episode, max_steps, record, again, is_last=True)
            self._require_working(worker)
        return again

    def _require_working(self, worker: Worker) -> None:
        """Replay the known good episode, on new instances if need be. Raises RunError if it keeps failing.

        A failure may have broken the instance, so that one is kept only if it still gives the known return.
        """
        if self.known_good is None:
            return worker.close()
        max_steps, total, episode = self.known_good
        for attempt in range(ATTEMPTS):
            is_new = not worker.is_open
            outcome = worker.play(episode, max_steps)
            is_same = math.isclose(outcome.total, total)
            if not outcome.failure and (is_same or is_new or not self._is_deterministic):
                self._is_deterministic &= is_same
                return
            worker.close()
            if is_new and outcome.culprit == "hang":
                break
            time.sleep(PAUSE_SECONDS * attempt)
        raise RunError(
            f"{self._name} has stopped working: it now fails an episode that it ran before. The cause: "
            f"{outcome.failure}. Get the simulator running again."
        )


SECONDS_BEFORE_MORE_WORKERS = 1.0  # more workers are worth their start-up after this much time spent stepping
MIN_CHUNK_SECONDS = 0.005  # the shortest chunk; its messages take about 0.3 ms
MAX_CHUNK_SECONDS = 0.25  # the longest chunk, since a crash loses all of it
MAX_CHUNK = 1024  # the most episodes in a chunk, since their heartbeats must fit in a pipe


class Chunk(NamedTuple):
    """The episodes that were sent to one worker together, and when."""

    numbers: list[int]
    sent: float


class Nondeterminism(NamedTuple):
    """A finding that one seed does not always give one episode, with the warning to show."""

    note: str
    instances_differ: bool = False


QUICK_REMAKE_SECONDS = 0.05  # making an environment again may always take this long
MAX_REMAKE_EXCESS_SECONDS = 10  # beyond that, remaking may take this much longer in all than the episodes do


@dataclass
class Turns:
    """The state of the back ends of a task's scenarios, which take turns with one set of processes."""

    holder: "Workers | None" = None
    excess_seconds: float = 0.0
    have_ended: bool = False  # each back end now keeps processes of its own


class Workers:
    """A pool of up to `limit` workers that keep their environments between calls.

    If `eager`, it starts as many as a call can use. Otherwise it has one, until the time spent stepping justifies more.
    With `in_process`, the first worker is this process: for an environment that needs no isolation, or cannot be
    sent elsewhere. `sharing` is another scenario's pool, with which this one takes turns with the same processes.
    """

    def __init__(
        self,
        task: Task,
        limit: int = 1,
        timeout: float = 600,
        *,
        eager: bool = False,
        in_process: bool = True,
        sharing: "Workers | None" = None,
    ):
        self.name = "gymnasium" if in_process else "workers"
        self.task, self.failure_checker = task, FailureChecker(task.name)
        self.nondeterminism: Nondeterminism | None = None  # set once a check has found it
        self._limit, self._timeout, self._eager = limit, timeout, eager
        self._seconds, self._episodes = 0.0, 0
        self._workers = [Worker(task, timeout, in_process)]
        self._starting: list[ProcessHost] = []
        self._turns: Turns = sharing._turns if sharing else Turns()
        self._tested: WeakSet[Host] = WeakSet()  # the processes in which a remade environment has proved right

    @property
    def first(self) -> Worker:
        self._take_turn()
        return self._workers[0]

    def evaluate(
        self, policies: Sequence[Policy], seeds: Seeds, record: bool = False, disturbances: Disturbances = None
    ) -> list[Episodes]:
        players = [Player.of(policy) for policy in policies]
        return self.play(players, seed_rows(policies, seeds), record, disturbances=disturbances)

    def play(
        self,
        players: Sequence[Player],
        seeds: np.ndarray,
        record: bool,
        alone: bool = False,
        disturbances: Disturbances = None,
    ) -> list[Episodes]:
        """Play each player on its row of `seeds`. If `alone`, the first worker plays every episode, in order."""
        queue, chunks = EpisodeQueue(players, seeds, disturbances), dict[Worker, Chunk]()
        try:
            self._take_turn()
            while queue.waiting or chunks:
                if not alone:
                    self._grow_pool(queue, chunks)
                self._dispatch(queue, chunks, record, [self.first] if alone else self._workers)
                if not any(worker.has_reply() for worker in chunks):
                    hosts: list[Any] = [worker.host for worker in chunks]
                    system.wait_for_input(hosts if alone else hosts + self._starting, POLL_SECONDS)
                for worker in [worker for worker in chunks if worker.has_reply()]:
                    self._collect(queue, chunks.pop(worker), worker, record)
        except BaseException:
            self.close()  # answers still to come would be taken for the next call's
            raise
        return queue.results(self.task, record)

    def ask(self, question: str, **arguments: Any) -> Any:
        """Return the result of `Simulator.ask`, or None if the environment fails on it."""
        try:
            return self.first.opened().call("ask", question=question, arguments=arguments)
        except SimulatorFault:
            return self.first.close()

    def close(self) -> None:
        """Close every instance of the environment. A later call makes new ones, in new processes."""
        if (holder := self._turns.holder) and holder is not self and not self._turns.have_ended:
            holder.close()
        starting, self._starting = self._starting, []
        for host in starting:
            host.begin_closing(interrupt=False)  # a half-made environment cannot be closed
        hosts = [worker.host for worker in self._workers if worker.host]
        del self._workers[1:]
        close_all([*hosts, *starting])

    def _take_turn(self) -> None:
        """Take over the processes of the scenario that played last, and make this one's environment in them."""
        turns = self._turns
        last, turns.holder = turns.holder, self
        if last is None or last is self or turns.have_ended:
            return
        if self.failure_checker.known_good is None:  # a new process must first give an episode to test the others by
            return last.close()
        hosts = last._release()
        workers = [Worker(self.task, self._timeout, False, host) for host in hosts]
        if hosts and not self.first.in_process:
            self.first.host = workers.pop(0).host
        self._workers += workers
        began = time.monotonic()
        fault = self._remake(hosts)
        turns.excess_seconds = max(turns.excess_seconds + time.monotonic() - began - QUICK_REMAKE_SECONDS, 0)
        if fault or turns.excess_seconds > MAX_REMAKE_EXCESS_SECONDS:
            turns.have_ended = True
            cause = fault or "is slow to make"
            getLogger(__name__).warning(f"Each scenario gets processes of its own, because {self.task.name} {cause}.")
        if fault:
            self.close()

    def _release(self) -> list[Host]:
        """Give up the processes that work, and return them."""
        while self._starting:
            self._add_worker(self._starting.pop())
        hosts: list[Host] = []
        for worker in self._workers:
            if isinstance(worker.host, ProcessHost) and worker.host.is_alive:
                hosts.append(worker.host)
                worker.host = None
            elif not worker.in_process:
                worker.close()
        del self._workers[1:]
        return hosts

    def _remake(self, hosts: list[Host]) -> str | None:
        """Make our environment in place of another scenario's. Return what is wrong with it there, if anything."""
        assert self.failure_checker.known_good
        max_steps, total, episode = self.failure_checker.known_good
        try:
            for host in hosts:
                host.timeout = max(self._timeout, MIN_MAKING_SECONDS)
                host.send("remake", kwargs=self._pickled_kwargs)
            for host in hosts:
                self.task.prepare(host.wait_or_close())
        except (InputError, SimulatorFault):
            return "cannot be made twice in one process"
        for host in [host for host in hosts if host not in self._tested]:
            outcome = Worker(self.task, self._timeout, False, host).play(episode, max_steps)
            if outcome.failure or not math.isclose(outcome.total, total):
                return "gave another return in a process that had held another scenario"
            self._tested.add(host)
        return None

    @cached_property
    def _pickled_kwargs(self) -> bytes:
        return by_value(self.task.facts.kwargs)

    def _grow_pool(self, queue: EpisodeQueue, chunks: dict[Worker, Chunk]) -> None:
        """Add the processes that have finished starting to the pool, and start more if that would save time."""
        for host in [host for host in self._starting if host.has_reply()]:
            self._starting.remove(host)
            self._add_worker(host)
        self._workers[1:] = [worker for worker in self._workers[1:] if worker.is_open or worker in chunks]
        if self.first.in_process and len(self._workers) > 1:
            self._workers.pop(0).close()  # while it steps, this process cannot serve the others
        now = time.monotonic()
        if (
            self._eager
            or self._seconds + sum(now - chunk.sent for chunk in chunks.values()) >= SECONDS_BEFORE_MORE_WORKERS
        ):
            wanted = min(self._limit, len(chunks) + len(queue.waiting))
            # Wait until the first worker is open, in case the simulator allows only one copy of itself.
            while self.first.is_open and len(self._workers) + len(self._starting) < wanted:
                self._starting.append(self.task.start_process(self._timeout))

    def _add_worker(self, host: ProcessHost) -> None:
        try:
            host.answer()
            self._workers.append(Worker(self.task, self._timeout, False, self.task.prepare(host)))
        except (InputError, SimulatorFault) as error:  # some simulators allow only so many copies of themselves
            host.close()
            self._limit = len(self._workers) + len(self._starting)
            if not self._starting:
                getLogger(__name__).warning(f"Going on with {self._limit} worker(s). Another could not start: {error}")

    def _dispatch(self, queue: EpisodeQueue, chunks: dict[Worker, Chunk], record: bool, workers: list[Worker]) -> None:
        """Send a chunk of waiting episodes to each idle worker."""
        for worker in workers:
            if queue.waiting and worker not in chunks:
                numbers = queue.take(self._chunk_size(queue))
                chunks[worker] = Chunk(numbers, time.monotonic())
                worker.begin([queue.episode(number) for number in numbers], self.task.max_steps, record)

    def _chunk_size(self, queue: EpisodeQueue) -> int:
        """Return the size of the next chunk. Chunks shrink towards the end, so that workers finish together."""
        pace = self._episodes / self._seconds if self._seconds else 1
        even = max(len(queue.waiting) / len(self._workers), MIN_CHUNK_SECONDS * pace)
        return math.ceil(min(even, MAX_CHUNK_SECONDS * pace, MAX_CHUNK))

    def _collect(self, queue: EpisodeQueue, chunk: Chunk, worker: Worker, record: bool) -> None:
        """Take a worker's outcomes, confirm any failure of the simulator, and record them."""
        outcomes = {chunk.numbers[place]: outcome for place, outcome in worker.finish().items()}
        seconds = time.monotonic() - chunk.sent
        self._seconds += seconds
        self._turns.excess_seconds -= seconds
        self._episodes += len(outcomes)
        for number, outcome in outcomes.items():
            episode, max_steps = queue.episode(number), self.task.max_steps
            if outcome.failure and outcome.culprit != "policy":
                outcomes[number] = self.failure_checker.confirm(worker, episode, max_steps, record, outcome)
            self.failure_checker.note(episode, max_steps, outcomes[number])
        queue.finish(chunk.numbers, outcomes)
