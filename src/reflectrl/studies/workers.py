"""The places where a study's runs are done: this process, processes of its own, or a Ray cluster."""

import os
from logging import getLogger
from typing import Any, Protocol

from reflectrl.processes.child import Child, Gone
from reflectrl.studies.service import Actor, Listener, Message, carry_out
from reflectrl.tasks.hosts import CLOSING_SECONDS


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
