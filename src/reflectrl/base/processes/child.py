"""Starting a child process, exchanging messages with it, and making sure that it ends with its parent."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectrl.base.processes import boot
from reflectrl.base.processes.wire import Channel

# The guard's input ends when we do, however we end. It then interrupts the child, gives it three seconds to tidy up,
# and kills the group: the child and all that the child started. A line from us skips to the last step.
GUARD = """
if ! read line && kill -s INT $0; then
    ticks=0
    while [ $((ticks += 1)) -le 30 ] && kill -0 $0; do sleep 0.1; done
fi
kill -s KILL 0
"""
EXIT_SECONDS = 5


class ChildEnded(Exception):
    """The child has ended. The message, such as "exited with status 3", completes a sentence about it."""


class Child:
    """A process that runs `service(channel)`, named as `module:function`, in a group that Ctrl-C does not reach.

    Under this interpreter it has our import path. Another `python` keeps its own.
    """

    def __init__(
        self,
        service: str,
        environment: Mapping[str, str],
        *,
        python: str | None = None,
        folder: str | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        search_path = None if python else [str(Path(entry).absolute()) for entry in sys.path]
        command = [python or sys.executable, "-u", boot.__file__, json.dumps(search_path), service]
        pipe, null = subprocess.PIPE, subprocess.DEVNULL
        options: dict[str, Any] = {"process_group": 0, "pass_fds": pass_fds} if os.name == "posix" else {}
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=folder, env=environment, **options)
        assert self._process.stdout and self._process.stdin
        self.pid, self._channel = self._process.pid, Channel(self._process.stdout, self._process.stdin)
        self._guard = None
        if os.name == "posix":
            guard = ["/bin/sh", "-c", GUARD, str(self.pid)]
            self._guard = subprocess.Popen(guard, stdin=pipe, stdout=null, stderr=null, process_group=self.pid)

    @property
    def status(self) -> int | None:
        """The exit status, or None while the child runs."""
        return self._process.poll()

    def fileno(self) -> int:
        """Return a file descriptor that becomes readable when a message arrives."""
        return self._channel.incoming.fileno()

    def send(self, message: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` reports how the child ended
            self._channel.send(message)

    def receive(self) -> Any:
        """Wait for the next message, and raise if the child has ended."""
        try:
            return self._channel.receive()
        except EOFError:
            self.wait(EXIT_SECONDS)
            raise self.gone() from None

    def gone(self) -> ChildEnded:
        """Return the exception that says how the child ended."""
        if (status := self.status) is None:
            return ChildEnded("stopped answering")
        return ChildEnded(f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}")

    def interrupt(self) -> None:
        """Send the child a Ctrl-C."""
        self._process.send_signal(signal.SIGINT if self._guard else signal.SIGTERM)

    def hang_up(self) -> None:
        """Close the channel, which asks the child to end."""
        self._channel.close()

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether the child has ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.status is not None

    def kill(self) -> None:
        """End the child now, with every process that it started."""
        guard, self._guard = self._guard, None
        if guard:
            guard.communicate(b"\n")
        self._process.kill()  # in case it left the group
        self._process.wait()
        self.hang_up()
