"""Where an environment lives: in a process of its own or, if it must, in this one. Both take the same requests."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, redirect_stdout, suppress
from logging import getLogger
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

from reflectrl.errors import InputError, RunError
from reflectrl.processes.boot import UNFIT
from reflectrl.processes.child import Child, Gone
from reflectrl.tasks.simulator.making import Unmade
from reflectrl.tasks.simulator.service import CLOSED, CLOSING, EPISODE_BEGUN, Simulator, answer
from reflectrl.tasks.simulator.stepping import Fault

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
POLL_SECONDS = 0.1
CLOSING_SECONDS = 30
BRIEF_SECONDS = 3  # for a process that hangs, or has closed its environment, to end by itself

_running: set["Process"] = set()


class Lost(Fault):
    """The process crashed or hung."""

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class Host:
    """Takes one of `Simulator`'s requests at a time. Its `answer` raises InputError or Fault where that failed."""

    busy, is_open, episodes_begun = False, True, 0
    patience = float("inf")  # seconds, for an episode or any other request

    def send(self, method: str, **arguments: Any) -> None:
        raise NotImplementedError

    def has_news(self) -> bool:
        """Whether `answer` would return or raise at once."""
        return True

    def answer(self) -> Any:
        reply = self._reply()
        self.busy = False
        if "refusal" in reply:
            raise (Unmade if reply["unmade"] else InputError)(reply["refusal"])
        if "fault" in reply:
            raise Fault(reply["fault"])
        return reply["result"]

    def call(self, method: str, **arguments: Any) -> Any:
        self.send(method, **arguments)
        return self.answer()

    def settled(self) -> Self:
        """Wait for the answer. If that fails, close."""
        with ExitStack() as unless_answered:
            unless_answered.callback(self.close)
            self.answer()
            unless_answered.pop_all()
        return self

    def hang_up(self) -> None:
        """Begin to close, so that several can do so together."""

    def close(self) -> None:
        raise NotImplementedError

    def _reply(self) -> dict[str, Any]:
        raise NotImplementedError


class Here(Host):
    """In this process, with no protection. What the environment prints goes to stderr."""

    def __init__(self, make: Callable[..., Any], owned: bool) -> None:
        with redirect_stdout(sys.stderr):
            self._simulator = Simulator(make, owned)

    def send(self, method: str, **arguments: Any) -> None:
        with redirect_stdout(sys.stderr):
            self._last = answer(lambda: getattr(self._simulator, method)(**arguments))
        self.busy = True

    def close(self) -> None:
        self.is_open = False
        with redirect_stdout(sys.stderr):
            self._simulator.close()

    def _reply(self) -> dict[str, Any]:
        return self._last


class Process(Host):
    """In a child. Its first answer says that the environment has been made."""

    def __init__(self, payload: dict[str, Any], patience: float) -> None:
        self._name, self._python, self.patience = payload["name"], payload["python"], patience
        self._pulse, their_pulse = os.pipe()
        os.set_blocking(self._pulse, False)
        folder = payload["folder"] if Path(payload["folder"]).is_dir() else None  # not on every node of a cluster
        try:
            self._child = Child(
                "reflectrl.tasks.simulator.service:serve",
                ONE_THREAD | dict(os.environ),
                python=self._python,
                folder=folder,
                pass_fds=[their_pulse],
            )
        except OSError as error:
            os.close(self._pulse)
            if self._python:
                raise InputError(f"Cannot run {self._python}: {error.strerror}. Check --python.") from None
            raise RunError(f"Cannot start a process for {self._name}: {error}. Lower --workers.") from None
        finally:
            os.close(their_pulse)
        self._thread, self._last_pulse, self._hung, self._hung_up = threading.get_ident(), b"", False, False
        _running.add(self)
        self._post(payload | {"pulse": their_pulse})

    @classmethod
    def start(cls, payload: dict[str, Any], patience: float) -> "Process":
        """Start one and wait for it. Raises InputError or Fault if the environment cannot be made."""
        try:
            return cls(payload, patience).settled()
        except (InputError, Fault) as error:
            # A simulator may allow only one copy of itself, and a process may have been killed from outside.
            idle = [each for each in list(_running) if not each.busy and each._thread == threading.get_ident()]
            if not (idle or (isinstance(error, Lost) and not error.hung)):
                raise
        close_all(idle)
        return cls(payload, patience).settled()

    @property
    def is_fit(self) -> bool:
        return self.is_open and self._child.status is None

    def send(self, method: str, **arguments: Any) -> None:
        self._post([method, arguments])

    def fileno(self) -> int:
        return self._child.fileno()

    def has_news(self, seconds: float = 0) -> bool:
        if wait([self.fileno()], seconds) or self._child.status is not None:
            return True
        self._listen()
        return time.monotonic() - self._heard > self.patience

    def hang_up(self, interrupt: bool = True) -> None:
        """Unless told not to `interrupt`, what it is doing ends as if by Ctrl-C."""
        if not self._hung_up:
            self._hung_up, self._heard = True, time.monotonic()
            if self.busy and interrupt:
                self._child.interrupt()
            self._child.hang_up()

    def close(self) -> None:
        """Let it close its environment, however it was stopped, and then end all its processes."""
        if not self.is_open:
            return
        self.is_open = False
        _running.discard(self)
        try:
            self.hang_up()
            if not self._child.wait(BRIEF_SECONDS) and self._may_yet_close():
                getLogger(__name__).warning(f"Waiting for {self._name} to close. Ctrl-C ends it at once.")
                while not self._child.wait(BRIEF_SECONDS) and self._may_yet_close():
                    pass
        finally:
            self._child.kill()
            os.close(self._pulse)

    def _may_yet_close(self) -> bool:
        self._listen()
        is_stuck = self._last_pulse == CLOSED or (self._hung and self._last_pulse != CLOSING)
        return not is_stuck and time.monotonic() - self._heard < CLOSING_SECONDS

    def _post(self, message: Any) -> None:
        self._listen()
        self.busy, self.episodes_begun, self._heard = True, 0, time.monotonic()
        self._child.send(message)

    def _reply(self) -> dict[str, Any]:
        while not self.has_news(POLL_SECONDS):
            pass
        try:
            if wait([self.fileno()], 0):
                reply: dict[str, Any] = self._child.receive()
                return reply
            if self._child.status is not None:  # a process that it started still holds the channel
                raise self._child.gone()
        except Gone as gone:
            if self._python and self._child.status == UNFIT:
                raise InputError(f"{self._python} must be Python 3.8 or later, with NumPy. Check --python.") from None
            self._listen()
            raise Lost(f"the environment {gone}") from None
        self._hung = True
        raise Lost(f"the environment hung for over {self.patience:g} s", hung=True)

    def _listen(self) -> None:
        with suppress(BlockingIOError):
            if pulses := os.read(self._pulse, 65536):
                self.episodes_begun += pulses.count(EPISODE_BEGUN)
                self._last_pulse, self._heard = pulses[-1:], time.monotonic()


def close_all(hosts: Iterable[Host]) -> None:
    with ExitStack() as stack:
        for host in hosts:
            stack.callback(host.close)
            host.hang_up()
