"""One worker process, seen from its parent."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from reflectrl.errors import RunError
from reflectrl.rollouts.workers.parcel import Parcel

# Unlike multiprocessing's, this start-up never imports the user's script, which therefore needs no __main__ guard.
START = """
import sys
channel, pulse, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from reflectrl.errors import RunError
from reflectrl.rollouts.workers.serve import serve
serve(int(channel), int(pulse))
"""
# Its input ends when we do, however we end. It then kills its group: the worker and all that the worker started.
GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
POLL_SECONDS = 0.1
MIN_START_SECONDS = 120
CLOSING_SECONDS = 5


class Lost(Exception):
    """The worker crashed or hung. The message completes "the environment ..."."""


class Worker:
    def __init__(self, parcel: Parcel, folder: str, timeout: float) -> None:
        self.connection, their_connection = Pipe()
        self._pulse, their_pulse = os.pipe()
        os.set_blocking(self._pulse, False)
        theirs = (their_connection.fileno(), their_pulse)
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", START, *map(str, theirs), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=2,
            cwd=folder,
            env=ONE_THREAD | dict(os.environ),
            pass_fds=theirs,
            process_group=self._guard.pid,
        )
        their_connection.close()
        os.close(their_pulse)
        self._timeout, self.started = timeout, False
        self.send(parcel)

    def send(self, request: Any) -> None:
        self._count_pulses()
        self.busy, self.episodes_begun, self._heard = True, 0, time.monotonic()
        with suppress(ConnectionError):  # `answer` tells how it ended
            self.connection.send(request)

    def has_news(self, wait: float = 0) -> bool:
        """Whether `answer` would return or raise at once."""
        if self.connection.poll(wait) or self._process.poll() is not None:
            return True
        self._count_pulses()
        return time.monotonic() - self._heard > self._patience

    def answer(self) -> Any:
        """The reply to the last request. The first says what kept the environment from being made, if anything."""
        while not self.has_news(POLL_SECONDS):
            pass
        if self.connection.poll():
            with suppress(EOFError, OSError):
                reply = self.connection.recv()
                self.busy, self.started = False, True
                if isinstance(reply, RunError):
                    raise reply
                return reply
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(CLOSING_SECONDS)
        self._count_pulses()
        status = self._process.poll()
        if status is None:
            raise Lost(f"hung for over {self._patience:g} s, the limit set by --episode-timeout")
        raise Lost(f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}")

    def end(self) -> None:
        """An idle worker may first close its environment."""
        self.connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if self.busy else CLOSING_SECONDS)
        finally:
            self._guard.communicate(b"\n")
            self._process.kill()  # in case it left the group
            self._process.wait()
            os.close(self._pulse)

    @property
    def _patience(self) -> float:
        return self._timeout if self.started else max(self._timeout, MIN_START_SECONDS)

    def _count_pulses(self) -> None:
        with suppress(BlockingIOError):
            if pulses := os.read(self._pulse, 65536):
                self.episodes_begun += len(pulses)
                self._heard = time.monotonic()
