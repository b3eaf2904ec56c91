"""Running an FMU's binary, in this process or in a child. Only this module knows how FMI 2 and 3 are called."""

import math
import os
import signal
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from ctypes import byref
from functools import cache
from pathlib import Path
from typing import Any

import fmpy
from fmpy import fmi2, fmi3
from fmpy.fmi1 import FMICallException

from reflectrl.base.errors import InputError
from reflectrl.base.processes.child import Child, ChildEnded
from reflectrl.base.processes.wire import Channel
from reflectrl.tasks.fmu.archive import read_model, unpacked
from reflectrl.tasks.fmu.description import Model, call_length

STATUSES = {fmi2.fmi2Discard: "discard", fmi2.fmi2Error: "error", fmi2.fmi2Fatal: "fatal"}
MAX_LOG_CHARACTERS = 300
ACCESS_VIOLATION = 0xC0000005 - 2**32  # the exit status that Windows gives a crash, as a signed number

_log_messages: deque[str] = deque(maxlen=3)  # the FMU's latest warnings and errors


class SolverFailure(Exception):
    """The FMU could not go on. Like any exception from a simulator, it fails one episode."""


class Simulation:
    """One loaded FMU, and its current instance."""

    def __init__(self, model: Model, folder: Path) -> None:
        """Load the binary from `folder`, which holds the unpacked FMU."""
        self._model, self._has_instance, self._may_terminate = model, False, False
        self.is_corrupted = False  # set by a fatal error, after which the standard allows no call on any instance
        self._arrays: dict[int, list[Any]] = {}  # FMI 3 sets an array only as a whole
        kind = fmi2.FMU2Slave if model.is_fmi2 else fmi3.FMU3Slave
        try:
            with chdir("."):  # FMPy leaves the working folder, and does not come back if loading fails
                self._fmu = kind(
                    guid=model.header.get("guid" if model.is_fmi2 else "instantiationToken", ""),
                    modelIdentifier=model.identifier,
                    unzipDirectory=str(folder),
                )
        except Exception as error:
            raise InputError(
                f"The binary of {model.path} does not load: {str(error).rpartition('. ')[2].replace(str(folder), '')}. "
                "Install what it needs, or export it again for this system."
            ) from None

    def start(self, time: float, stop: float, tolerance: float | None, values: Mapping[str, Any]) -> None:
        """Begin an episode with these start values, on a new instance: not every FMU's reset clears everything."""
        self.close()
        _log_messages.clear()
        self._arrays.clear()
        self._stop = stop
        # The standard gives each causality its own time to be set.
        inputs: dict[str, Any] = {}
        structure: dict[str, Any] = {}
        starts: dict[str, Any] = {}
        groups = {"input": inputs, "structuralParameter": structure}
        for name, value in values.items():
            groups.get(self._model.variables[name].causality, starts)[name] = value
        with self._reporting("while starting"):
            self._instantiate()
            if structure:
                self._fmu.enterConfigurationMode()
                self.write(structure)
                self._fmu.exitConfigurationMode()
            self.write(starts)
            if self._model.is_fmi2:
                self._fmu.setupExperiment(tolerance, time, stop)
                self._fmu.enterInitializationMode()
            else:
                self._fmu.enterInitializationMode(tolerance, time, stop)
            self.write(inputs)
            self._fmu.exitInitializationMode()

    def advance(self, time: float, seconds: float, substeps: int) -> bool:
        """Simulate `seconds` from `time`. Return False if the FMU ends the simulation before the stop time."""
        length = call_length(seconds, substeps)
        with self._reporting(f"at {time:g} s"):
            for done in range(substeps):
                if (ended_at := self._do_step(time + done * length, length)) is not None:
                    return math.isclose(ended_at, self._stop, rel_tol=1e-12, abs_tol=length / 1000)
        return True

    def read(self, names: Iterable[str]) -> dict[str, float]:
        values, scalars = {}, defaultdict(list)
        with self._reporting("while being read"):
            for variable in map(self._model.variables.__getitem__, names):
                if variable.size == 1:
                    scalars[variable.type].append(variable)
                else:
                    array = getattr(self._fmu, f"get{variable.type}")([variable.reference], variable.size)
                    values[variable.name] = float(array[variable.place])
            for kind, variables in scalars.items():
                numbers = getattr(self._fmu, f"get{kind}")([variable.reference for variable in variables])
                values |= {variable.name: float(x) for variable, x in zip(variables, numbers, strict=True)}
        return values

    def write(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            variable = self._model.variables[name]
            array = [value] if variable.size == 1 else self._array(name)
            array[variable.place] = value
            with self._reporting(f"on being given {name} = {value}"):
                setter = getattr(self._fmu, f"set{variable.type}")
                setter([variable.reference], [round(x) for x in array] if variable.is_whole else array)

    def close(self) -> None:
        """Free the instance. The library stays loaded, because many crash on being unloaded."""
        if self._may_terminate:
            with suppress(FMICallException):
                self._fmu.terminate()
        if self._has_instance:
            (self._fmu.fmi2FreeInstance if self._model.is_fmi2 else self._fmu.fmi3FreeInstance)(self._fmu.component)
        self._has_instance = self._may_terminate = False

    def _instantiate(self) -> None:
        try:
            self._fmu.instantiate(**{"callbacks": _fmi2_callbacks()} if self._model.is_fmi2 else {"logMessage": _log})
        except Exception:
            raise SolverFailure(f"the FMU refused to make an instance{_log_excerpt()}") from None
        self._has_instance = self._may_terminate = True

    def _array(self, element: str) -> list[Any]:
        """Return the values last written to the array that this element belongs to."""
        model = self._model
        reference, blank = model.variables[element].reference, "" if model.variables[element].type == "String" else 0
        starts = (model.variables[name].start or blank for name in model.arrays[element.rpartition("[")[0]])
        return self._arrays.get(reference) or self._arrays.setdefault(reference, list(starts))

    def _do_step(self, time: float, seconds: float) -> float | None:
        """Call the solver once. Return the time at which the FMU ended the simulation, or None."""
        if not self._model.is_fmi2:
            _, has_ended, _, reached = self._fmu.doStep(time, seconds)
            return float(reached) if has_ended else None
        try:
            self._fmu.doStep(time, seconds)
        except FMICallException as failure:
            with suppress(FMICallException):
                if failure.status == fmi2.fmi2Discard and self._fmu.getBooleanStatus(fmi2.fmi2Terminated):
                    reached = -math.inf
                    with suppress(FMICallException):  # not every FMU says when
                        reached = self._fmu.getRealStatus(fmi2.fmi2LastSuccessfulTime)
                    return reached
            raise
        return None

    @contextmanager
    def _reporting(self, when: str) -> Iterator[None]:
        """Turn a failed FMI call into a `SolverFailure` that quotes the FMU's log."""
        try:
            yield
        except FMICallException as failure:
            self._may_terminate = False
            if failure.status == fmi2.fmi2Fatal:
                self._has_instance, self.is_corrupted = False, True
            status = STATUSES.get(failure.status, failure.status)
            raise SolverFailure(f"the FMU failed {when}: {failure.function} gave '{status}'{_log_excerpt()}") from None
        except OSError:  # on Windows, ctypes catches a crash, though the FMU may have spoilt this process's memory
            os._exit(ACCESS_VIOLATION)


def _log_excerpt() -> str:
    return f", and it logged: {' '.join(' '.join(_log_messages).split())}" if _log_messages else ""


def _log(*arguments: Any) -> None:
    *_, status, _, message = arguments
    if status != fmi2.fmi2OK and message:
        _log_messages.append(message.decode(errors="replace")[-MAX_LOG_CHARACTERS:])


@cache
def _fmi2_callbacks() -> Any:
    callbacks = fmi2.fmi2CallbackFunctions()
    callbacks.logger = fmi2.fmi2CallbackLoggerTYPE(_log)
    callbacks.allocateMemory = fmi2.fmi2CallbackAllocateMemoryTYPE(fmpy.calloc)
    callbacks.freeMemory = fmi2.fmi2CallbackFreeMemoryTYPE(fmpy.free)
    with suppress(OSError):  # FMPy's proxy fills in a message's %s and %g, on the platforms that it is built for
        from fmpy.logging import addLoggerProxy

        addLoggerProxy(byref(callbacks))
    return callbacks


CAN_FORK = hasattr(os, "fork")  # a fork takes milliseconds, where a new interpreter takes a second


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
            self._is_busy = True  # makes `close` skip the simulation, which was never made
            self.close()
            raise

    def _call(self, *request: Any) -> Any:
        assert self._process
        self._is_busy = True
        self._process.send(request)
        try:
            reply = self._process.receive()
        except ChildEnded as gone:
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
        # The child needs none of our threads.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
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
        with suppress(BrokenPipeError):  # `receive` reports how the child ended
            self._channel.send(message)

    def receive(self) -> Any:
        try:
            return self._channel.receive()
        except EOFError:
            raise ChildEnded.with_status(self.kill()) from None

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
            except Exception as error:  # any error fails the episode, as it would in the worker itself
                reply = {"failure": str(error)}
            channel.send(reply)
