"""The places where a study's runs are done: this process, processes of its own, or a Ray cluster."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from logging import getLogger
from typing import Any, Protocol

from reflectrl.studies.service import Actor, Listener, Message, carry_out

# Ctrl-C reaches the whole process group, and it is the study's to handle.
_CHILD = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from reflectrl.studies.service import serve_parent; serve_parent()"
)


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
        self._environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._process: Any = None

    def run(self, order: Message, listener: Listener) -> str | None:
        pipe = subprocess.PIPE
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD], stdin=pipe, stdout=pipe, text=True, env=self._environment
        )
        process: Any = self._process

        def exchange(message: Any) -> Any:
            print(json.dumps(message), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            return _converse(exchange, order, listener)
        except (OSError, ValueError):
            self.close()
            return f"Its process died with status {process.wait()}: a crash in the simulator, or too little memory."

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            for pipe in (process.stdin, process.stdout):
                with suppress(OSError):
                    pipe.close()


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
