"""A new process for each episode, for an FMU that keeps state outside its instance, as generated embedded code does."""

import os
import signal
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError
from reflectrl.base.processes.child import Child, Gone
from reflectrl.base.processes.wire import Channel
from reflectrl.tasks.fmu.archive import read_model, unpacked
from reflectrl.tasks.fmu.description import Model
from reflectrl.tasks.fmu.simulation import Simulation, SolverFailure

CAN_FORK = hasattr(os, "fork")  # which takes milliseconds, where a new interpreter takes a second


class Crash(SolverFailure):
    """The FMU crashed or exited its process."""


class IsolatedSimulation:
    """A `Simulation` in a child process, which `close` ends.

    It is for an FMU that keeps state outside its instance, as generated embedded code does.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._is_busy = model, False
        self._process: Child | Fork | None = None
        self._open()

    def start(self, time: float, stop: float, tolerance: float | None, values: Mapping[str, Any]) -> None:
        if self._process is None:
            self._open()
        self._call("start", time, stop, tolerance, values)

    def advance(self, time: float, seconds: float, substeps: int) -> bool:
        return bool(self._call("advance", time, seconds, substeps))

    def read(self, names: Iterable[str]) -> dict[str, float]:
        return dict(self._call("read", list(names)))

    def write(self, values: Mapping[str, Any]) -> None:
        self._call("write", values)

    def close(self) -> None:
        try:
            if self._process and not self._is_busy:
                with suppress(SolverFailure):
                    self._call("close")
        finally:
            if self._process:
                self._process.kill()
            self._process = None

    def _open(self) -> None:
        folder = unpacked(self._model)
        self._process = Fork() if CAN_FORK else Child(f"{__name__}:serve", os.environ)
        try:
            self._call(str(self._model.path), str(folder))
        except BaseException:
            self._is_busy = True  # there is no simulation to close
            self.close()
            raise

    def _call(self, *request: Any) -> Any:
        assert self._process
        self._is_busy = True
        self._process.send(request)
        try:
            reply = self._process.receive()
        except Gone as gone:
            raise Crash(f"the FMU {gone}") from None
        self._is_busy = False
        if "refusal" in reply:
            raise InputError(reply["refusal"])
        if "failure" in reply:
            raise SolverFailure(reply["failure"])
        return reply["result"]


class Fork:
    """A fork of this process that runs `serve`. It has the same methods as a `Child`."""

    def __init__(self) -> None:
        requests, replies = os.pipe(), os.pipe()
        ours = Channel(os.fdopen(replies[0], "rb"), os.fdopen(requests[1], "wb"))
        theirs = Channel(os.fdopen(requests[0], "rb"), os.fdopen(replies[1], "wb"))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # it needs none of our threads
            self._pid = os.fork()
        if not self._pid:
            try:
                ours.close()
                serve(theirs)
            finally:
                os._exit(1)  # the parent's exit handlers would remove the unpacked FMU
        theirs.close()
        self._channel, self._has_ended = ours, False

    def send(self, message: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` tells how it ended
            self._channel.send(message)

    def receive(self) -> Any:
        try:
            return self._channel.receive()
        except EOFError:
            status = self.kill()
        raise Gone(f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}")

    def kill(self) -> int:
        """End the process, and return its exit status."""
        if self._has_ended:
            return 0
        self._has_ended = True
        os.kill(self._pid, signal.SIGKILL)
        self._channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def serve(channel: Channel) -> None:
    """Run a `Simulation` for the parent process.

    The first request is an FMU's path and its unpacked folder. Each later one is a method's name and its arguments.
    """
    simulation = None
    with suppress(EOFError):
        while True:
            first, *rest = channel.receive()
            reply: dict[str, Any] = {"result": None}
            try:
                if simulation is None:
                    simulation = Simulation(read_model(first), Path(*rest))
                else:
                    reply["result"] = getattr(simulation, first)(*rest)
            except InputError as error:
                reply = {"refusal": str(error)}
            except Exception as error:  # as it would in the worker itself, it fails the episode
                reply = {"failure": str(error)}
            channel.send(reply)
