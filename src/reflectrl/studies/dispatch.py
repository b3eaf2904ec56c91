"""Doing a study's runs, several at a time, in this process, in child processes or on Ray."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from logging import getLogger
from pathlib import Path
from typing import Any, Protocol

import gymnasium as gym

from reflectrl.base.errors import InputError
from reflectrl.base.processes.child import Child, Gone
from reflectrl.jobs import MOVABLE_SETTINGS
from reflectrl.rollouts.backends import cores as local_cores
from reflectrl.rollouts.cluster import connected
from reflectrl.runs.settings import PYTHON_OBJECT
from reflectrl.studies.allowance import Allowance
from reflectrl.studies.grid import StudySettings
from reflectrl.studies.plan import Assignment
from reflectrl.studies.service import Actor, Listener, Message, carry_out
from reflectrl.tasks.hosts import CLOSING_SECONDS, STOCK

# The places where a study's runs are done: this process, processes of its own, or a Ray cluster.


class Worker(Protocol):
    def run(self, order: Message, listener: Listener) -> str | None:
        """None when the run finished, else what stopped it."""
        ...

    def close(self) -> None: ...


class InProcess:
    """For tasks and models that are Python objects, which no other process can be given."""

    run = staticmethod(carry_out)

    def close(self) -> None:
        pass


class Process:
    """A process that does one run after another. If a run kills it, the next run gets a new one."""

    def __init__(self, threads: int) -> None:
        self._environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        self._child: Child | None = None

    def run(self, order: Message, listener: Listener) -> str | None:
        child = self._child = self._child or Child("reflectrl.studies.service:serve_parent", self._environment)

        def exchange(message: Any) -> Any:
            child.send(message)
            return child.receive()

        try:
            return _converse(exchange, order, listener)
        except (Gone, ValueError) as error:  # the second if the study has closed it meanwhile
            self.close()
            return f"Its process died: it {error}, perhaps for want of memory."

    def close(self) -> None:
        """A run that is under way first closes its simulators."""
        child, self._child = self._child, None
        if child:
            try:
                child.interrupt()
                child.wait(CLOSING_SECONDS)
            finally:
                child.kill()


class RayActor:
    """The same, on one CPU of the cluster that this process is connected to."""

    def __init__(self) -> None:
        self._actor: Any = None

    def run(self, order: Message, listener: Listener) -> str | None:
        import ray

        actor = self._actor = self._actor or ray.remote(num_cpus=1)(Actor).remote()
        try:
            return _converse(lambda message: ray.get(actor.exchange.remote(message)), order, listener)
        except ray.exceptions.RayError as error:
            self.close()
            return f"Its Ray worker died ({type(error).__name__}): a crash in the simulator, or a lost node."

    def close(self) -> None:
        import ray

        actor, self._actor = self._actor, None
        if actor:
            ray.kill(actor)


def _converse(exchange: Any, order: Message, listener: Listener) -> str | None:
    message = exchange(order)
    while message["kind"] != "done":
        message = exchange(listener(message))
    for notice in message["notices"]:
        getLogger(__name__).warning(notice)
    error: str | None = message["error"]
    return error


# Doing a study's runs, several at a time, under one allowance.

# Told of each run that ends, with what stopped it; and of nothing, about once a second.
Observer = Callable[[Assignment | None, str | None], None]


class Dispatcher:
    def __init__(self, study: StudySettings, folder: Path, allowance: Allowance) -> None:
        self._study, self._folder, self._allowance = study, folder.resolve(), allowance
        self._stopping = threading.Event()
        self._shares_cores = False

    def run(self, chains: list[list[Assignment]], observer: Observer) -> None:
        """`observer` is only called from this thread."""
        assignments = [assignment for chain in chains for assignment in chain]
        if any(map(_needs_this_process, assignments)):
            if self._study.ray:
                raise InputError(
                    "Python objects cannot go to a Ray cluster. Give a file.py:factory and a model's spec."
                )
            for chain in chains:
                for assignment, error in self._follow(chain, InProcess()):
                    observer(assignment, error)
            return
        with ExitStack() as stack:
            if self._study.ray:
                cores = int(stack.enter_context(connected(self._study.ray)).cluster_resources().get("CPU", 1))
            else:
                cores = local_cores()
            # The embedded model uses every core by itself, and each copy of it takes memory.
            embedded = not self._study.ray and any(one.listing.model.startswith("local") for one in assignments)
            count = min(self._study.workers or (1 if embedded else cores), len(chains))
            self._shares_cores = count > 1 or bool(self._study.ray)
            workers: list[Worker] = [
                RayActor() if self._study.ray else Process(max(1, cores // count)) for _ in range(count)
            ]
            for worker in workers:
                stack.callback(worker.close)
            stack.callback(self._stopping.set)
            self._share_out(chains, workers, observer)

    def _share_out(self, chains: list[list[Assignment]], workers: list[Worker], observer: Observer) -> None:
        waiting: queue.SimpleQueue[list[Assignment]] = queue.SimpleQueue()
        for chain in chains + [[]] * len(workers):  # an empty chain sends a worker home
            waiting.put(chain)
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work(worker: Worker) -> None:
            try:
                with closing(worker):
                    while not self._stopping.is_set() and (chain := waiting.get()):
                        for news in self._follow(chain, worker):
                            ended.put(news)
            except BaseException as error:
                ended.put(error)

        for worker in workers:
            threading.Thread(target=work, args=(worker,), daemon=True).start()
        left = sum(map(len, chains))
        while left:
            try:
                news = ended.get(timeout=1)
            except queue.Empty:
                news = None, None
            if isinstance(news, BaseException):
                raise news
            left -= news[0] is not None
            observer(*news)

    def _follow(self, chain: list[Assignment], worker: Worker) -> Iterator[tuple[Assignment, str | None]]:
        error = None
        for assignment in chain:
            error = "The search that it replays did not finish." if error else self._attempt(assignment, worker)
            yield assignment, error

    def _attempt(self, assignment: Assignment, worker: Worker) -> str | None:
        def listener(message: Message) -> str | None:
            if message["kind"] == "call":
                self._allowance.charge(message, assignment.settings)
                return None
            pause = self._allowance.admit()
            if pause is None:
                return self._allowance.refusal()
            return "The study was stopped." if self._stopping.wait(pause) else None

        folder = self._folder / assignment.listing.folder
        if assignment.calls and not folder.exists() and (refusal := self._allowance.refusal()):
            return refusal
        objects = _python_objects(assignment)
        settings = assignment.settings.model_dump(mode="json") | objects
        if self._shares_cores and "workers" in settings:
            settings["workers"] = 1
        changes = {key: value for key, value in settings.items() if key in MOVABLE_SETTINGS} | objects
        order = {"job": assignment.listing.job, "settings": settings, "changes": changes, "folder": str(folder)}
        return worker.run(order, listener)


def _needs_this_process(assignment: Assignment) -> bool:
    """Whether the run has a Python object, or a Gymnasium id that the caller registered."""
    spec = gym.registry.get(str(assignment.settings.task))
    return bool(_python_objects(assignment) or (spec and not str(spec.entry_point).startswith(STOCK)))


def _python_objects(assignment: Assignment) -> dict[str, Any]:
    recorded = assignment.settings.model_dump(mode="json")
    return {
        key: getattr(assignment.settings, key)
        for key, value in recorded.items()
        if str(value).startswith(PYTHON_OBJECT)
    }
