"""Finding out whether a controller's actions depend on the computer's clock. It runs in the simulator's process."""

from __future__ import annotations

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterator

import numpy as np

from reflectrl.tasks.simulator.stepping import Stepper, builder
from reflectrl.tasks.spaces import Layout

CLOCKS = [name + unit for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
CALENDARS = ("datetime.now", "datetime.utcnow", "datetime.today")
STEPS = 50
SKIPPED_SECONDS = 10.0  # how far the clock is moved on at each step: more than a usual sample time


def clock_read(
    environment: Any, observation: Layout, action: Layout, runner: str, params: np.ndarray, max_steps: int
) -> list[str] | None:
    """Return [clock function, file name] if the controller's actions depend on the computer's clock, else None.

    Two copies of the controller get the same observations, and the clock of one skips ahead. A clock that cannot be
    shifted, such as `datetime.now`, counts as soon as it is read.
    """
    spy, differs = _ClockSpy(), False
    other_memory: dict[Any, Any] = {}

    def both(memory: dict[Any, Any], values: np.ndarray) -> np.ndarray:
        nonlocal differs
        with spy.over(0.0):
            first = step(memory, values)
        spy.steps += 1
        with spy.over(spy.steps * SKIPPED_SECONDS):
            second = step(other_memory, values)
        differs = differs or not np.array_equal(first, second)
        return first

    step = builder(runner)(params)
    outcome = Stepper(environment, observation, action, ()).play(both, 0, min(max_steps, STEPS), False)
    return spy.unshifted_read or (spy.shifted_read if differs or outcome.culprit == "policy" else None)


class _ClockSpy:
    """Shifts the clocks of the `time` module, and records the latest read of a shifted and of an unshifted clock."""

    def __init__(self) -> None:
        self.steps, self._ahead = 0, 0.0
        self.shifted_read: list[str] | None = None
        self.unshifted_read: list[str] | None = None
        self._real = {name: getattr(time, name) for name in CLOCKS}

    @contextmanager
    def over(self, ahead: float) -> Iterator[None]:
        """Run a block with the clocks `ahead` by this many seconds."""
        self._ahead, profiler = ahead, sys.getprofile()
        vars(time).update({name: self._shifted(name) for name in CLOCKS})
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(profiler)
            vars(time).update(self._real)
            self._ahead = 0.0  # a module may have kept the shifted clock

    def _shifted(self, name: str) -> Callable[..., Any]:
        def read(*instance: Any) -> Any:  # as a class's attribute it is called as a method
            self.shifted_read = _place(f"time.{name}", sys._getframe(1)) or self.shifted_read
            return self._real[name]() + (int(self._ahead * 1e9) if name.endswith("_ns") else self._ahead)

        return read

    def _note(self, frame: FrameType, event: str, function: Any) -> None:
        name = getattr(function, "__qualname__", "") if event == "c_call" else ""
        if name in CALENDARS or (name in self._real and function is self._real[name]):
            self.unshifted_read = _place(name if name in CALENDARS else f"time.{name}", frame) or self.unshifted_read


def _place(clock: str, frame: FrameType) -> list[str] | None:
    """Return [clock, file name] for a read, or None if our code, `logging` or an import made it."""
    file, caller = frame.f_code.co_filename, frame
    if file in (__file__, "<runner>"):
        return None
    while caller.f_back and caller.f_code.co_filename != __file__:
        if str(caller.f_globals.get("__name__")).startswith(("logging", "importlib", "_frozen_importlib")):
            return None
        caller = caller.f_back
    return [clock, "" if file.startswith("<") else Path(file).name]
