"""Carries out a study's runs, several at a time, under one shared budget.

A worker does one run after another: in this process, in a child process, or on a Ray cluster. Before each model call it
asks the `Dispatcher`, which holds the budget. An order is a message with a run's `job`, `settings` and `folder`, and
the `changes` that apply if it is resumed. The worker's side of the exchange comes first here.
"""

import logging.handlers
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from logging import getLogger
from pathlib import Path
from typing import Any, Protocol

import gymnasium as gym

from reflectrl.base.errors import InputError, ReflectRLError, RunError
from reflectrl.base.processes.child import Child, ChildEnded
from reflectrl.base.processes.wire import Channel
from reflectrl.jobs import MOVABLE_SETTINGS, resume, start
from reflectrl.models.costs import cost_of
from reflectrl.rollouts.backends import cores as local_cores
from reflectrl.rollouts.cluster import connected
from reflectrl.runs.run import Event
from reflectrl.runs.settings import PYTHON_OBJECT, name_of
from reflectrl.runs.stored import RECORD
from reflectrl.runs.user_code import describe_exception
from reflectrl.studies.grid import StudySettings
from reflectrl.studies.kinds import KINDS
from reflectrl.studies.outcomes import CAP_REACHED
from reflectrl.studies.plan import PlannedRun
from reflectrl.tasks.hosts import BUILT_IN_ENTRY_POINTS, CLOSING_SECONDS

Message = dict[str, Any]
Listener = Callable[[Message], str | None]  # told before and after each call; returns a reason to refuse it


def start_or_resume(order: Message, listener: Listener) -> str | None:
    """Start or resume one run. Return None when it finished, and otherwise what stopped it."""

    def callback(event: Event) -> None:
        if event.kind in ("calling", "call") and not event.replayed:
            tokens = {key: event.data.get(key) for key in ("prompt_tokens", "completion_tokens", "cost")}
            if refusal := listener({"kind": event.kind, **tokens}):
                raise RunError(refusal)

    folder = Path(order["folder"])
    if not folder.parent.is_dir():
        return f"A worker cannot see {folder.parent}. Choose an --out on a file system that all machines share."
    try:
        if (folder / RECORD).exists():
            resume(folder, callback=callback, **order["changes"])
        else:
            start(order["job"], order["settings"], folder, callback)
    except ReflectRLError as error:
        # Prefer the cause: the outer message only adds how to resume a single run.
        return str(error.__cause__ if isinstance(error.__cause__, RunError) else error)
    except (Exception, SystemExit) as error:  # the user's code may raise anything, and the study goes on
        return describe_exception(error)
    return None


def serve(receive: Callable[[], Any], send: Callable[[Message], None]) -> None:
    """Carry out orders for ever. Each message that is sent gets exactly one answer."""

    def ask(message: Message) -> Any:
        send(message)
        return receive()

    notices: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.getLogger("reflectrl").handlers = [logging.handlers.QueueHandler(notices)]
    order = receive()
    while True:
        error = start_or_resume(order, ask)
        order = ask({"kind": "done", "error": error, "notices": [notices.get().msg for _ in range(notices.qsize())]})


def serve_parent(channel: Channel) -> None:
    """Serve in a child process, until the study interrupts it or ends."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt), suppress(EOFError, BrokenPipeError):  # the interrupt may follow the hang-up
        serve(channel.receive, channel.send)
    os._exit(0)  # without waiting for a thread that waits for a model


class Actor:
    """A Ray actor that runs `serve` in a thread, and passes messages to and from it."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=serve, args=(self._inbox.get, self._outbox.put), daemon=True).start()

    def exchange(self, message: Any) -> Message:
        self._inbox.put(message)
        return self._outbox.get()


# Called with each run that ends and what stopped it, and about once a second with (None, None).
Observer = Callable[[PlannedRun | None, str | None], None]


class SharedBudget:
    """The one rate limit and spending cap that all of a study's runs share.

    A call is counted when it is admitted, so `max_calls` is exact. Its size is known only afterwards, so near a cap on
    tokens or money the calls take turns, and only the last one passes the cap.
    """

    def __init__(self, limits: StudySettings) -> None:
        self._limits = limits
        self._lock = threading.Condition()
        self._next_call_at = 0.0
        self._under_way: set[str] = set()  # the runs that are waiting for a reply
        self._largest = {"max_tokens": 0.0, "max_cost": 0.0}  # the most that one call has taken
        self.calls = 0
        self.tokens = 0
        self.cost = 0.0

    def refusal(self) -> str | None:
        """Return why no more calls are admitted, or None while they are."""
        for name, spent in {"max_calls": self.calls, "max_tokens": self.tokens, "max_cost": self.cost}.items():
            cap = getattr(self._limits, name)
            if cap is not None and spent >= cap:
                return f"{CAP_REACHED} {name} = {cap:,.10g}. Raise it, and run the study again."
        return None

    def admit(self, run: str) -> float | None:
        """Count one call of a run, and return the seconds to wait before making it. Return None at a cap."""
        with self._lock:
            self._lock.wait_for(self._has_room)
            if self.refusal():
                return None
            self.calls += 1
            self._under_way.add(run)
            if self._limits.calls_per_minute is None:
                return 0.0
            now = time.monotonic()
            turn = max(now, self._next_call_at)
            self._next_call_at = turn + 60 / self._limits.calls_per_minute
            return turn - now

    def charge(self, call: dict[str, Any], settings: Any, calls: int = 0) -> None:
        """Add a call's tokens and cost. Prices in the run's settings come before the cost that the call recorded."""
        tokens, cost = (call["prompt_tokens"], call["completion_tokens"]), call.get("cost")
        if cost is None or None not in (settings.prompt_price, settings.completion_price):
            cost = cost_of(name_of(settings.model), settings, *tokens) or 0.0
        with self._lock:
            self.calls += calls
            self.tokens += sum(tokens)
            self.cost += cost
            for name, spent in {"max_tokens": sum(tokens), "max_cost": cost}.items():
                self._largest[name] = max(self._largest[name], spent)

    def release(self, run: str) -> None:
        """Note that the run's call has been charged, or has failed."""
        with self._lock:
            self._under_way.discard(run)
            self._lock.notify_all()

    def _has_room(self) -> bool:
        """Return whether the calls under way will leave the caps unspent, if each is as large as the largest so far."""
        for name, spent in {"max_tokens": self.tokens, "max_cost": self.cost}.items():
            cap, expected = getattr(self._limits, name), len(self._under_way) * self._largest[name]
            if self._under_way and cap is not None and (not self.tokens or spent + expected >= cap):
                return False
        return True


class Worker(Protocol):
    """A place where runs are done, one after another."""

    def run(self, order: Message, listener: Listener) -> str | None:
        """Start or resume a run. Return None when it finished, and otherwise what stopped it."""
        ...

    def close(self) -> None: ...


class InProcessWorker:
    """A worker in this process, for tasks and models that are Python objects and so cannot be sent to another."""

    run = staticmethod(start_or_resume)

    def close(self) -> None:
        pass


class ProcessWorker:
    """A worker in a child process. If a run kills the process, the next run gets a new one."""

    def __init__(self, threads: int) -> None:
        self._environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        self._child: Child | None = None

    def run(self, order: Message, listener: Listener) -> str | None:
        child = self._child = self._child or Child("reflectrl.studies.dispatch:serve_parent", self._environment)

        def exchange(message: Any) -> Any:
            child.send(message)
            return child.receive()

        try:
            return _exchange_until_done(exchange, order, listener)
        except (ChildEnded, ValueError) as error:  # ValueError if the study has closed the channel meanwhile
            self.close()
            return f"Its process died: it {error}, perhaps for want of memory."

    def close(self) -> None:
        """End the process, after giving a run that is under way time to close its simulators."""
        child, self._child = self._child, None
        if child:
            try:
                child.interrupt()
                child.wait(CLOSING_SECONDS)
            finally:
                child.kill()


class RayWorker:
    """A worker on one CPU of the Ray cluster that this process is connected to."""

    def __init__(self) -> None:
        self._actor: Any = None

    def run(self, order: Message, listener: Listener) -> str | None:
        import ray

        actor = self._actor = self._actor or ray.remote(num_cpus=1)(Actor).remote()
        try:
            return _exchange_until_done(lambda message: ray.get(actor.exchange.remote(message)), order, listener)
        except ray.exceptions.RayError as error:
            self.close()
            return f"Its Ray worker died ({type(error).__name__}): a crash in the simulator, or a lost node."

    def close(self) -> None:
        import ray

        actor, self._actor = self._actor, None
        if actor:
            ray.kill(actor)


def _exchange_until_done(exchange: Any, order: Message, listener: Listener) -> str | None:
    """Send the order, answer the worker's messages about model calls, and return what stopped the run, if anything."""
    message = exchange(order)
    while message["kind"] != "done":
        message = exchange(listener(message))
    for notice in message["notices"]:
        getLogger(__name__).warning(notice)
    error: str | None = message["error"]
    return error


class Dispatcher:
    """Hands a study's runs to workers, and admits or refuses each of their model calls."""

    def __init__(self, study: StudySettings, folder: Path, budget: SharedBudget) -> None:
        self._study, self._folder, self._budget = study, folder.resolve(), budget
        self._stopping = threading.Event()
        self._shares_cores = False

    def run(self, chains: list[list[PlannedRun]], observer: Observer) -> None:
        """Carry out the chains of runs, each in its own order. `observer` is only called from this thread."""
        runs = [run for chain in chains for run in chain]
        if any(map(_needs_this_process, runs)):
            if self._study.ray:
                raise InputError(
                    "Python objects cannot go to a Ray cluster. Give a file.py:factory and a model's spec."
                )
            for chain in chains:
                for run, error in self._run_chain(chain, InProcessWorker()):
                    observer(run, error)
            return
        with ExitStack() as stack:
            if self._study.ray:
                cores = int(stack.enter_context(connected(self._study.ray)).cluster_resources().get("CPU", 1))
            else:
                cores = local_cores()
            # A large network uses every core by itself, and each copy of it takes memory.
            is_large = KINDS[self._study.job].one_at_a_time or any(
                one.listing.model.startswith("local") for one in runs
            )
            count = min(self._study.workers or (1 if is_large and not self._study.ray else cores), len(chains))
            self._shares_cores = count > 1 or bool(self._study.ray)
            workers: list[Worker] = [
                RayWorker() if self._study.ray else ProcessWorker(max(1, cores // count)) for _ in range(count)
            ]
            for worker in workers:
                stack.callback(worker.close)
            stack.callback(self._stopping.set)
            self._run_in_threads(chains, workers, observer)

    def _run_in_threads(self, chains: list[list[PlannedRun]], workers: list[Worker], observer: Observer) -> None:
        """Drive each worker from a thread of its own, and pass on the end of each run to `observer`."""
        waiting: queue.SimpleQueue[list[PlannedRun]] = queue.SimpleQueue()
        for chain in chains + [[]] * len(workers):  # an empty chain tells a worker to stop
            waiting.put(chain)
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work(worker: Worker) -> None:
            try:
                with closing(worker):
                    while not self._stopping.is_set() and (chain := waiting.get()):
                        for event in self._run_chain(chain, worker):
                            ended.put(event)
            except BaseException as error:
                ended.put(error)

        for worker in workers:
            threading.Thread(target=work, args=(worker,), daemon=True).start()
        left = sum(map(len, chains))
        while left:
            try:
                event = ended.get(timeout=1)
            except queue.Empty:
                event = None, None
            if isinstance(event, BaseException):
                raise event
            left -= event[0] is not None
            observer(*event)

    def _run_chain(self, chain: list[PlannedRun], worker: Worker) -> Iterator[tuple[PlannedRun, str | None]]:
        """Yield each run of the chain with what stopped it. None is started after one that did not finish."""
        error = None
        for run in chain:
            error = "The search that it replays did not finish." if error else self._run_one(run, worker)
            yield run, error

    def _run_one(self, run: PlannedRun, worker: Worker) -> str | None:
        """Have the worker start or resume one run, and return what stopped it, if anything."""

        def listener(message: Message) -> str | None:
            if message["kind"] == "call":
                self._budget.charge(message, run.settings)
                self._budget.release(run.listing.folder)
                return None
            pause = self._budget.admit(run.listing.folder)
            if pause is None:
                return self._budget.refusal()
            return "The study was stopped." if self._stopping.wait(pause) else None

        folder = self._folder / run.listing.folder
        if run.calls and not folder.exists() and (refusal := self._budget.refusal()):
            return refusal
        objects = _python_objects(run)
        settings = run.settings.model_dump(mode="json") | objects
        if self._shares_cores and "workers" in settings:
            settings["workers"] = 1
        if "concurrent_calls" in settings and (self._study.max_tokens, self._study.max_cost) != (None, None):
            settings["concurrent_calls"] = 1  # near a cap, a run's second call would wait for its first for ever
        changes = {key: value for key, value in settings.items() if key in MOVABLE_SETTINGS} | objects
        order = {"job": run.listing.job, "settings": settings, "changes": changes, "folder": str(folder)}
        try:
            return worker.run(order, listener)
        finally:
            self._budget.release(run.listing.folder)


def _needs_this_process(run: PlannedRun) -> bool:
    """Return whether the run has a Python object, or a Gymnasium id that the caller registered."""
    spec = gym.registry.get(str(getattr(run.settings, "env", None) or getattr(run.settings, "task", "")))
    return bool(_python_objects(run) or (spec and not str(spec.entry_point).startswith(BUILT_IN_ENTRY_POINTS)))


def _python_objects(run: PlannedRun) -> dict[str, Any]:
    """Return the run's settings that are Python objects, which JSON holds only by name."""
    recorded = run.settings.model_dump(mode="json")
    return {key: getattr(run.settings, key) for key, value in recorded.items() if str(value).startswith(PYTHON_OBJECT)}
