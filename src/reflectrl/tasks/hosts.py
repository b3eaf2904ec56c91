"""Hosts for an environment: a child process that isolates crashes and hangs, or this process if need be.

Both kinds take the requests of `Simulator`. A `Payload` carries what a child needs to make the environment.
"""

import os
import pickle
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from logging import getLogger
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from reflectrl.base.errors import InputError, RunError
from reflectrl.base.processes import system
from reflectrl.base.processes.boot import UNSUITABLE_PYTHON
from reflectrl.base.processes.child import Child, ChildEnded
from reflectrl.runs.user_code import is_factory_reference, split_reference
from reflectrl.tasks.simulator.making import EnvironmentCreationError, own_modules
from reflectrl.tasks.simulator.service import CLOSED, CLOSING, EPISODE_BEGUN, Simulator, answer
from reflectrl.tasks.simulator.stepping import SimulatorFault

BUILT_IN_ENTRY_POINTS = ("gymnasium.envs.", "reflectrl.tasks.envs.")  # environments that we trust not to crash or hang
PROTOCOL = 4  # the newest pickle protocol that every supported Python reads


@dataclass(frozen=True)
class Payload:
    """What another process needs to make a task's environment. It is never written to disk."""

    # Alternative pickles of (source, Gymnasium's registry), which the child tries in order. With `file`, the source is
    # the name of its factory. They are plain data unless the caller gave or registered Python objects.
    objects: list[bytes]
    file: str | None
    folder: str  # the working folder
    python: str | None
    sources: dict[str, Any] = field(default_factory=dict)  # the user's modules, as the first process read them

    def message(self, name: str, kwargs: dict[str, Any], max_steps: int | None) -> dict[str, Any]:
        """Return the first message to a new process, which tells it what to make."""
        return vars(self) | {"name": name, "kwargs": by_value(kwargs), "max_steps": max_steps}


def pack(source: Any, python: str | None) -> Payload:
    """Return the payload for an id, a `file.py:factory` or a factory, to be made under the interpreter `python`."""
    file = None
    if isinstance(source, str) and is_factory_reference(source):
        path, source = split_reference(source)
        file = str(path)
    if python:
        if not isinstance(source, str):
            raise InputError("Another interpreter cannot be given a Python object. Give a file.py:factory or an id.")
        return Payload([pickle.dumps((source, {}), PROTOCOL)], file, str(Path.cwd()), _interpreter(python))
    # The first pickle includes the caller's own code: a script cannot be imported without running it, and another
    # machine lacks the files. The second refers to that code by name. The third leaves out the registry.
    own = own_modules()
    specs = {name: _with_creator(spec, own) for name, spec in gym.registry.items()}
    objects = []
    for registry, modules in ((specs, own), (gym.registry, {}), ({}, own)):
        with suppress(InputError):
            objects.append(by_value((source, registry), modules))
    return Payload(objects or [by_value((source, {}))], file, str(Path.cwd()), None)


def by_value(thing: Any, modules: dict[str, ModuleType] | None = None) -> bytes:
    """Pickle `thing` with the code of these modules included (by default the user's own), so it loads without them."""
    try:
        with _pickled_by_value(own_modules() if modules is None else modules):
            pickled: bytes = cloudpickle.dumps(thing, PROTOCOL)
    except Exception as error:  # a user's object may raise anything
        raise InputError(f"It cannot be copied ({type(error).__name__}: {error}). Give a file.py:factory.") from None
    return pickled


def is_built_in(source: Any) -> bool:
    """Return whether `source` is an id that can only name one of Gymnasium's environments or ours."""
    if not isinstance(source, str) or ":" in source or is_factory_reference(source):
        return False
    named = [spec for name, spec in gym.registry.items() if source in (name, name.rpartition("-v")[0])]
    return all(str(spec.entry_point).startswith(BUILT_IN_ENTRY_POINTS) for spec in named)


def _interpreter(python: str) -> str:
    """Return the absolute path of the interpreter that --python names."""
    found = shutil.which(Path(python).expanduser())
    if found is None:
        raise InputError(f"There is no interpreter {python}. Give --python a path such as {sys.executable}.")
    return os.path.abspath(found)  # noqa: PTH100 (a virtual environment's is a link, which must not be followed)


def _with_creator(spec: EnvSpec, own: dict[str, ModuleType]) -> EnvSpec:
    """Replace an entry point in the user's own code by the class itself, so that it is pickled by value."""
    if isinstance(spec.entry_point, str) and spec.entry_point.partition(":")[0] in ("__main__", *own):
        with suppress(AttributeError):  # it is registered but not defined, which matters only to those who make it
            creator: Any = load_env_creator(spec.entry_point)
            return replace(spec, entry_point=creator)
    return spec


@contextmanager
def _pickled_by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    # Cloudpickle always pickles `__main__` by value.
    added = modules.keys() - cloudpickle.list_registry_pickle_by_value() - {"__main__"}
    for name in added:
        cloudpickle.register_pickle_by_value(modules[name])
    try:
        yield
    finally:
        for name in added:
            cloudpickle.unregister_pickle_by_value(modules[name])


ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
POLL_SECONDS = 0.1
CLOSING_SECONDS = 30
BRIEF_SECONDS = 3  # how long a process that hangs, or has closed its environment, gets to end by itself

_running: set["ProcessHost"] = set()


class ProcessLost(SimulatorFault):
    """The environment's process crashed or hung."""

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class Host:
    """Holds one environment, and takes one of `Simulator`'s requests at a time."""

    busy, is_open, episodes_begun = False, True, 0
    timeout = float("inf")  # the seconds allowed for an episode or any other request

    def send(self, method: str, **arguments: Any) -> None:
        """Begin a request: a call of the `Simulator` method of this name."""
        raise NotImplementedError

    def has_reply(self) -> bool:
        """Return whether `answer` would return or raise without waiting."""
        return True

    def answer(self) -> Any:
        """Wait for the request's result.

        Raises InputError for bad input, and SimulatorFault if the simulator failed.
        """
        reply = self._reply()
        self.busy = False
        if "refusal" in reply:
            raise (EnvironmentCreationError if reply["unmade"] else InputError)(reply["refusal"])
        if "fault" in reply:
            raise SimulatorFault(reply["fault"])
        return reply["result"]

    def call(self, method: str, **arguments: Any) -> Any:
        """Send a request and return its result."""
        self.send(method, **arguments)
        return self.answer()

    def wait_or_close(self) -> Self:
        """Wait for the pending answer and return this host. If the request failed, close the host and raise."""
        with ExitStack() as unless_answered:
            unless_answered.callback(self.close)
            self.answer()
            unless_answered.pop_all()
        return self

    def begin_closing(self) -> None:
        """Begin to close without waiting, so that several hosts can close in parallel."""

    def close(self) -> None:
        raise NotImplementedError

    def _reply(self) -> dict[str, Any]:
        raise NotImplementedError


class InProcessHost(Host):
    """Runs the environment in this process, unprotected from crashes and hangs. What it prints goes to stderr."""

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


class ProcessHost(Host):
    """Runs the environment in a child process. Its first answer says that the environment has been made.

    The child sends a heartbeat as each episode begins. The timeout thus applies to each episode of a request, and a
    crash can be traced to its episode.
    """

    def __init__(self, payload: dict[str, Any], timeout: float) -> None:
        self._name, self._python, self.timeout = payload["name"], payload["python"], timeout
        folder = payload["folder"] if Path(payload["folder"]).is_dir() else None  # a cluster's node may lack it
        service, environment = "reflectrl.tasks.simulator.service:serve", ONE_THREAD | dict(os.environ)
        try:
            self._child = Child(service, environment, python=self._python, folder=folder)
        except OSError as error:
            if self._python:
                raise InputError(f"Cannot run {self._python}: {error.strerror}. Check --python.") from None
            raise RunError(f"Cannot start a process for {self._name}: {error}. Lower --workers.") from None
        self._thread, self._last_heartbeat, self._timed_out, self._is_closing = threading.get_ident(), b"", False, False
        _running.add(self)
        self._post(payload)

    @classmethod
    def start(cls, payload: dict[str, Any], timeout: float) -> "ProcessHost":
        """Start a process and wait for its environment, with one retry. Raises InputError or SimulatorFault."""
        try:
            return cls(payload, timeout).wait_or_close()
        except (InputError, SimulatorFault) as error:
            # A simulator may allow only one copy of itself, and a process may have been killed from outside.
            idle = [each for each in list(_running) if not each.busy and each._thread == threading.get_ident()]
            if not (idle or (isinstance(error, ProcessLost) and not error.hung)):
                raise
        close_all(idle)
        return cls(payload, timeout).wait_or_close()

    @property
    def is_alive(self) -> bool:
        return self.is_open and self._child.status is None

    def send(self, method: str, **arguments: Any) -> None:
        self._post([method, arguments])

    def fileno(self) -> int:
        return self._child.fileno()

    def has_reply(self, seconds: float = 0) -> bool:
        if system.wait_for_input([self], seconds) or self._child.status is not None:
            return True
        self._read_heartbeats()
        return time.monotonic() - self._last_heard_at > self.timeout

    def begin_closing(self, interrupt: bool = True) -> None:
        """Ask the process to end. With `interrupt`, a request under way is stopped as if by Ctrl-C."""
        if not self._is_closing:
            self._is_closing, self._last_heard_at = True, time.monotonic()
            if self.busy and interrupt:
                self._child.interrupt()
            self._child.hang_up()

    def close(self) -> None:
        """Give the process time to close its environment, then kill it and every process that it started."""
        if not self.is_open:
            return
        self.is_open = False
        _running.discard(self)
        try:
            self.begin_closing()
            if not self._child.wait(BRIEF_SECONDS) and self._may_yet_close():
                getLogger(__name__).warning(f"Waiting for {self._name} to close. Ctrl-C ends it at once.")
                while not self._child.wait(BRIEF_SECONDS) and self._may_yet_close():
                    pass
        finally:
            self._child.kill()

    def _may_yet_close(self) -> bool:
        """Return whether it is worth waiting longer for the process to close its environment."""
        self._read_heartbeats()
        # Waiting is useless if the environment is closed already, or if it hung and has not begun to close.
        is_hopeless = self._last_heartbeat == CLOSED or (self._timed_out and self._last_heartbeat != CLOSING)
        return not is_hopeless and time.monotonic() - self._last_heard_at < CLOSING_SECONDS

    def _post(self, message: Any) -> None:
        self._read_heartbeats()
        self.busy, self.episodes_begun, self._last_heard_at = True, 0, time.monotonic()
        self._child.send(message)

    def _reply(self) -> dict[str, Any]:
        while not self.has_reply(POLL_SECONDS):
            pass
        try:
            if system.wait_for_input([self], 0):
                reply: dict[str, Any] = self._child.receive()
                return reply
            if self._child.status is not None:  # a process that it started still holds the channel
                raise ChildEnded.with_status(self._child.status)
        except ChildEnded as gone:
            if self._python and self._child.status == UNSUITABLE_PYTHON:
                raise InputError(f"{self._python} must be Python 3.8 or later, with NumPy. Check --python.") from None
            self._read_heartbeats()
            raise ProcessLost(f"the environment {gone}") from None
        self._timed_out = True
        raise ProcessLost(f"the environment hung for over {self.timeout:g} s", hung=True)

    def _read_heartbeats(self) -> None:
        """Read the heartbeats that have arrived."""
        if heartbeats := self._child.heartbeats():
            self.episodes_begun += heartbeats.count(EPISODE_BEGUN)
            self._last_heartbeat, self._last_heard_at = heartbeats[-1:], time.monotonic()


def close_all(hosts: Iterable[Host]) -> None:
    """Close several hosts in parallel."""
    with ExitStack() as stack:
        for host in hosts:
            stack.callback(host.close)
            host.begin_closing()
