"""Run a policy on a plant: give the fail-safe command on a bad reading, and start from the actuator's present value.

The exported C does the same, in `exporting/templates/policy.c.jinja`.
"""

from typing import Any

import numpy as np

TRANSFER_STEPS = 100  # the steps over which a bumpless start fades, unless the caller gives another number
PUSHES = 0.5, -0.5, 1e2, -1e2, 1e6, -1e6  # how far a reading is moved, in its own sizes, to find the commands' range
MAX_RAMP_STEPS = 100  # the most steps for which a rate limit is followed
CODE_TOLERANCE = 1e-6  # a reading equals a fault code within this share, so that one which was a float does too
JUMP = 0.1  # the share of a fault code by which the last sound reading must differ, so that a count can pass through it


def is_code(readings: Any, codes: Any) -> Any:
    """Return whether each reading equals one of the fault codes."""
    return (abs(readings[..., None] - codes) <= CODE_TOLERANCE * np.abs(codes)).any(axis=-1)


class Supervisor:
    """Wraps `step(memory, x)`, which gives a command within `low` and `high`, or NaN where it has none.

    A reading is bad unless it lies from `lowest` to `highest`, and also if it jumps to one of `codes` outside
    `usual_low` to `usual_high`. The last command is then held for `hold` steps, and after them the command is `safe`.
    `is_smooth` marks the commands that can take any value. `is_free` and `levels` are those of `ReadingTests`.
    `snapshot` is needed for a policy with memory, and `answer` for one that tests its readings.
    """

    def __init__(self, step: Any, hold: int, snapshot: Any = None, answer: Any = None, **arrays: Any) -> None:
        self.step, self.hold, self.snapshot, self.answer = step, hold, snapshot, answer
        self.low, self.high, self.safe = (np.array(arrays[name], float) for name in ("low", "high", "safe"))
        self.lowest, self.highest = np.array(arrays["lowest"], float), np.array(arrays["highest"], float)
        self.codes, self.usual = np.array(arrays["codes"], float), np.array([arrays["usual_low"], arrays["usual_high"]])
        self.is_smooth, self.middle = arrays["is_smooth"], arrays["middle"]
        self.is_free, self.levels = arrays["is_free"], arrays["levels"]

    def __call__(self, state: Any, x: Any) -> Any:
        """Return the command for these readings. `state` is an empty dict at first, and then holds the `status`."""
        self._begin(state)
        is_bad = ~(np.isfinite(x) & (self.lowest <= x) & (x <= self.highest))
        if self.codes.size and (is_unusual := (x < self.usual[0]) | (x > self.usual[1])).any():
            is_bad |= is_unusual & is_code(x, self.codes) & (abs(x - state["sound"]) > JUMP * abs(x))
        if is_bad.any():
            command = self._on_bad_reading(state, x, is_bad)
        else:
            command = self._transfer(state, x) if state["fades_in"] else self.step(state["memory"], x)
            has_failed = np.isnan(command)
            command = np.where(has_failed, self.safe, command)
            state.update(status="failed" if has_failed.any() else "ok", held=0, is_started=True)
        state.update(last=command, sound=np.where(is_bad, state["sound"], x))
        return command.copy()

    def start_from(self, state: Any, present: Any, steps: int = TRANSFER_STEPS) -> None:
        """Make the next command equal to `present`, and let the difference from the policy's own fade over `steps`."""
        if not np.isfinite(present).all() or steps < 0:
            raise ValueError("A start needs a finite value for each command, and 0 steps or more.")
        self._begin(state)
        present = np.where(self.is_smooth, np.clip(present, self.low, self.high), state["last"])
        state.update(last=present, offset=None, fades_in=int(steps), held=self.hold)

    def attempt(self, memory: Any, x: Any) -> Any:
        """Do a step, whose command is NaN if it fails."""
        try:
            with np.errstate(all="ignore"):
                return np.array(self.step(memory, x), float)
        except Exception as error:
            return getattr(error, "partial", np.full(len(self.safe), np.nan))

    def _begin(self, state: Any) -> None:
        if not state:
            state.update(memory={}, is_started=False, sound=self.middle, last=self.safe, held=self.hold, fades_in=0)

    def _on_bad_reading(self, state: Any, x: Any, is_bad: Any) -> Any:
        own, least, most = self.answer(self, state, x, is_bad) if self.answer else (self.safe * np.nan, -np.inf, np.inf)
        state["offset"] = None  # a transfer goes on from the command that is given now
        if not np.isnan(own).any():
            state.update(status="handled", held=0)
            return own
        held = np.clip(state["last"], least, most) if state["held"] < self.hold else self.safe * np.nan
        command = np.where(np.isnan(own), held, own)
        state.update(status="fail-safe" if np.isnan(command).any() else "holding", held=state["held"] + 1)
        return np.where(np.isnan(command), self.safe, command)

    def _transfer(self, state: Any, x: Any) -> Any:
        """Return the policy's command plus the fading offset, as far as the policy's trips and clamps allow.

        What they allow is found by trying the step with one reading moved, but never past a level of theirs.
        """
        memory = state["memory"]
        undo = self.snapshot(memory) if self.snapshot else memory.clear
        own = self.attempt(memory, x)
        wanted = state["last"] if state["offset"] is None else np.clip(own + state["offset"], self.low, self.high)
        wanted, command = np.where(self.is_smooth & ~np.isnan(own), wanted, own), own
        for entry in np.flatnonzero(self.is_free):
            for size in PUSHES:
                probe = np.array(x)
                probe[entry] += size * (abs(x[entry]) + 1)
                for level in (level for at, level in self.levels if at == entry):
                    if min(x[entry], probe[entry]) <= level <= max(x[entry], probe[entry]):
                        probe[entry] = x[entry] + 0.99 * (level - x[entry])
                undo()
                command = self._reach(memory, probe, wanted, command)
        undo()
        self.step(memory, x)
        state["fades_in"] -= 1
        state["offset"] = np.nan_to_num(command - own) * state["fades_in"] / (state["fades_in"] + 1)
        return command

    def _reach(self, memory: Any, x: Any, wanted: Any, command: Any) -> Any:
        """Move the command towards the wanted one, as far as the policy itself would go on these readings.

        They are repeated while that helps, so that a rate limit does not stop it.
        """
        gap, goes_on = np.inf, (abs(wanted - command) > 0).any()
        for _ in range(MAX_RAMP_STEPS):
            if not goes_on:
                break
            reached = self.attempt(memory, x)
            command = np.clip(wanted, np.fmin(command, reached), np.fmax(command, reached))
            gap, goes_on = abs(wanted - reached), ((command != wanted) & (abs(wanted - reached) < gap)).any()
        return command
