"""Find a program's own answer to an observation with a bad reading, if the program tests some of its readings.

The exported C does the same, in `exporting/templates/bad_readings.c.jinja`.
"""

from collections import deque
from typing import Any

import numpy as np

from reflectrl.programs.runtime.snapshots import contents_of, parts_of, snapshot


def answer_bad_reading(loop: Any, state: Any, x: Any, is_bad: Any, caught: Any, inside: Any, latches: Any) -> Any:
    """Return the program's command, and the least and the greatest command that its protections would allow.

    The command is NaN in each entry that depends on a bad reading which the program does not test for. To find that
    out, the step is tried with other values in that reading's place. The step is remembered only if it leaves the same
    memory each time, with no new NaN or infinity. A latch is remembered if that one comes out the same each time.
    `loop` is the `Supervisor`, and the last three arguments are those of `ReadingTests`.
    """
    memory, far = state["memory"], 1e9
    wild_bits = np.where(x > np.clip(state["sound"], loop.lowest, loop.highest), 8, 16) * ~np.isnan(x)
    bits = np.where(np.isfinite(x), wild_bits, np.isnan(x) * 1 + (x == np.inf) * 2 + (x == -np.inf) * 4)
    is_untested = is_bad & (bits & caught == 0)
    undo, bad_before = snapshot(memory), _count_bad(_numbers(memory))

    def attempt(values: Any) -> Any:
        undo()
        return loop.attempt(memory, values), repr(_numbers(memory)), _latches(memory, latches)

    normal = np.where(np.array(caught) & (8 | 16), np.minimum(inside, far), state["sound"])
    probes = [np.where(is_untested, normal, x)] if is_untested.any() else []
    for entry in np.flatnonzero(is_untested):
        for value in (far, -far):
            probes.append(np.where(is_untested, -value, x))
            probes[-1][entry] = value
    tried = [attempt(probe) for probe in probes]
    # What a trip on the bad reading itself would command says nothing about what the other protections allow.
    trips = [is_untested & (np.select([each >= far, each <= -far], [8, 16]) & caught != 0) for each in probes]
    allowed = [each[0] for each, tripped in zip(tried, trips) if not tripped.any()]
    allowed.append(attempt(np.where(is_untested, state["sound"], x))[0])
    # If a finite reading of this sign would set off a protection, an earlier command must not be held.
    if not probes or (is_untested & (wild_bits & caught != 0)).any():
        allowed = [np.full(len(loop.safe), np.nan)]

    command, numbers, latched = attempt(x)
    command = np.where(np.all([command == each[0] for each in [(command,), *tried]], axis=0), command, np.nan)
    is_same = all(each[1] == numbers for each in tried) and _count_bad(_numbers(memory)) <= bad_before
    is_kept = is_same and not np.isnan(command).any()
    # A latch alone in the memory could make the program skip its own start-up.
    is_stepped = is_kept or (bool(latches) and not state["is_started"])
    if is_kept:  # the program has answered a finite reading as it is, but remembers the nearest sound one
        nearest = np.where(np.isfinite(x), np.clip(x, loop.lowest, loop.highest), x)
        attempt(np.where(is_bad & np.isfinite(x) & (nearest == x), state["sound"], nearest))  # for a code, the last
    elif is_stepped:
        attempt(np.where(is_bad, state["sound"], x))
    else:
        undo()
    state["is_started"], parts = True, parts_of(memory)
    for place in {*latched, *_latches(memory, latches)}:
        is_settled = is_stepped or all(each[2].get(place, ()) == latched.get(place, ()) for each in tried)
        if is_settled and place in latched:
            parts.get(place[0], {})[place[1]] = latched[place]
        elif is_settled:
            del parts[place[0]][place[1]]
    return command, np.fmin.reduce(allowed), np.fmax.reduce(allowed)


def _latches(memory: Any, names: Any) -> Any:
    """Return the value of each latch that is a single number or text, under its dict's path and its key."""
    tables = [(path, part) for path, part in parts_of(memory).items() if isinstance(part, dict)] if names else []
    found = {(path, key): part[key] for path, part in tables for key in names if key in part}
    return {place: value for place, value in found.items() if value is None or np.isscalar(value)}


def _numbers(memory: Any) -> Any:
    """Return every number and string that the program remembers."""
    found: Any = []
    values: Any
    for part in parts_of(memory).values():
        if isinstance(part, dict):
            values = [value for key, value in part.items() if key not in ("audit_in", "inf", "nan")]
        elif isinstance(part, np.ndarray):
            values = part.ravel().tolist()
        else:
            values = part if isinstance(part, (list, tuple, deque)) else contents_of(part) or ()
        found += [value for value in values if isinstance(value, (int, float, str, np.generic))]
    return found


def _count_bad(numbers: Any) -> int:
    return sum(not np.isfinite(each) for each in numbers if isinstance(each, (float, np.floating)))
