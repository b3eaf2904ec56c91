"""Limit the time and memory that a program in the subset may use.

A guarded operation either returns exactly what Python would, or stops the program.
"""

from __future__ import annotations

import math
import operator
import re
import time
from collections import deque
from itertools import islice
from typing import Any, Callable, Iterable

import numpy as np

MAX_TICKS = 100_000  # the most ticks in one call: passes of a loop, calls of a function, or hundreds of new entries
MAX_SECONDS = 2.0  # the most processor time in one call, for loops in which each pass is slow
MAX_ENTRIES = 1_000_000  # the most entries in one value, and in all that a program remembers
MAX_BITS = 4096  # the most bits in a whole number
ENTRIES_PER_TICK = 100
TICKS_PER_CLOCK_READING = 64

FLOATS = frozenset([float, np.float64, np.float32])
NUMBERS = FLOATS | {int, bool, np.int64, np.bool_, type(None)}
SEQUENCES = (list, tuple, deque, str, bytes)


class OverLimit(BaseException):
    """A program has passed a limit. This is no `Exception`, so that the program's `except Exception` misses it."""


class Meter:
    """Counts the work in one call of a program, and raises `OverLimit` when there is too much."""

    def __init__(self) -> None:
        self.ticks = 0
        self.stopped: OverLimit | None = None
        self._next_reading = TICKS_PER_CLOCK_READING
        self._deadline = math.inf

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the function with the count reset."""
        self.ticks, self.stopped = 0, None
        self._next_reading, self._deadline = TICKS_PER_CLOCK_READING, math.inf
        result = function(*arguments)
        if self.stopped:  # the program's bare `except` hid the stop
            raise self.stopped
        return result

    def tick(self, ticks: int = 1) -> bool:
        """Count some work. Returns True, so that it can stand in a condition."""
        self.ticks += ticks
        if self.ticks >= self._next_reading:
            self._check()
        return True

    def allocate(self, entries: float) -> None:
        """Count a new value with this many entries, before it is made."""
        if entries > MAX_ENTRIES:
            self.stop(f"this makes a value of over {MAX_ENTRIES:,} entries; keep lists, arrays and ranges small")
        self.tick(max(0, int(entries)) // ENTRIES_PER_TICK)

    def stop(self, reason: str) -> None:
        self.stopped, self._next_reading = self.stopped or OverLimit(reason), 0
        raise self.stopped

    def _check(self) -> None:
        if self.stopped or self.ticks > MAX_TICKS:
            self.stop(f"one call takes over {MAX_TICKS:,} loop passes and calls; make sure that every loop ends soon")
        now = time.thread_time()
        self._deadline = min(self._deadline, now + MAX_SECONDS)
        if now > self._deadline:
            self.stop(f"one call takes over {MAX_SECONDS:g} seconds; do less work in it")
        self._next_reading = self.ticks + TICKS_PER_CLOCK_READING


METER = Meter()


def count_entries(value: Any) -> int:
    """Return how many entries a value holds at all depths. Counting stops just over the limit."""
    total, waiting, seen = 0, [value], set()
    while waiting and total <= MAX_ENTRIES:
        value = waiting.pop()
        if isinstance(value, np.ndarray):
            total += value.size
        elif isinstance(value, (str, bytes, range)):
            total += len(value)
        elif isinstance(value, (list, tuple, deque, set, dict)) and id(value) not in seen:
            seen.add(id(value))
            total += len(value)
            entries = value.values() if isinstance(value, dict) else value
            if not NUMBERS.issuperset(map(type, entries)):
                waiting.extend(entries)
    return total


def broadcast_entries(*values: Any) -> float:
    """Return the size to which these arrays broadcast, or 0 unless one of several has two or more dimensions."""
    shapes = [value.shape[::-1] for value in values if isinstance(value, np.ndarray)]
    if len(shapes) < 2 or max(map(len, shapes)) < 2:
        return 0
    axes = range(max(map(len, shapes)))
    return math.prod(max(shape[axis] for shape in shapes if axis < len(shape)) for axis in axes)


def product_entries(left: Any, right: Any) -> float:
    """Return the number of entries in a matrix product."""
    inner = np.shape(left)[-1] if np.ndim(left) and np.ndim(right) else 1
    return np.size(left) * np.size(right) / max(inner, 1) ** 2


def require_bits(bits: float) -> None:
    if bits > MAX_BITS:
        METER.stop(f"this makes a whole number of over {MAX_BITS:,} bits; use floats, and keep powers small")


def bounded_list(values: Iterable[Any]) -> list[Any]:
    entries = list(islice(values, MAX_ENTRIES + 1))
    METER.allocate(len(entries))
    return entries


def _check_sum(left: Any, right: Any) -> None:
    joins = isinstance(left, SEQUENCES) and isinstance(right, SEQUENCES)
    METER.allocate(len(left) + len(right) if joins else broadcast_entries(left, right))


def _check_product(left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        require_bits(left.bit_length() + right.bit_length())
    for sequence, times in ((left, right), (right, left)):
        if isinstance(sequence, SEQUENCES) and isinstance(times, (int, np.integer)):
            METER.allocate(count_entries(sequence) * int(times))
    _check_broadcast(left, right)


def _check_power(base: Any, exponent: Any) -> None:
    if isinstance(base, int) and isinstance(exponent, int):
        require_bits((abs(base).bit_length() - 1) * exponent)
    _check_broadcast(base, exponent)


def _check_shift(number: Any, places: Any) -> None:
    if isinstance(number, int) and isinstance(places, int):
        require_bits(number.bit_length() + places)


def _check_remainder(left: Any, right: Any) -> None:
    if isinstance(left, (str, bytes)) and re.search(r"\d{3}|%\W*\*", repr(left)):
        METER.stop("a format must be short and constant, as in %.3f")
    _check_broadcast(left, right)


def _check_broadcast(left: Any, right: Any) -> None:
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray) and left.shape != right.shape:
        METER.allocate(broadcast_entries(left, right))


def _guarded(name: str, check: Callable[[Any, Any], None]) -> Callable[[Any, Any], Any]:
    operation = getattr(operator, f"__{name}__")

    def apply(left: Any, right: Any) -> Any:
        if type(left) not in FLOATS and type(right) not in FLOATS:  # with a float, nothing can grow
            check(left, right)
        return operation(left, right)

    return apply


_CHECKS: dict[str, Callable[[Any, Any], None]] = {
    "add": _check_sum,
    "mul": _check_product,
    "pow": _check_power,
    "lshift": _check_shift,
    "mod": _check_remainder,
    "matmul": lambda left, right: METER.allocate(product_entries(left, right)),
    **dict.fromkeys(["sub", "truediv", "floordiv", "and", "or", "xor", "rshift"], _check_broadcast),
}
OPERATORS = {
    **{prefix + name: _guarded(prefix + name, check) for name, check in _CHECKS.items() for prefix in ("", "i")},
    **{name: _guarded(name, _check_broadcast) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}
