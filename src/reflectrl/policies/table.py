"""A table policy: one parameter for each state, which is the action taken there."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Memory, PolicyForm, Step, element_name
from reflectrl.policies.source import array_text, compiler_text, described_text, runner_text, step_text

STATE_CHECK = "if (x < FIRST_STATE).any() or (x > LAST_STATE).any():", '    raise ValueError("No such state.")'


@dataclass(frozen=True)
class TableForm(PolicyForm):
    """A lookup table for finite observation and action spaces."""

    kind: ClassVar[str] = "table"
    dtype: ClassVar[type] = np.int64

    @property
    def size(self) -> int:
        return self.observation.combinations

    @cached_property
    def choices(self) -> range:
        """The values of an entry: the action itself if that is one number, or else its index among all combinations."""
        first = int(self.action.low[0]) if self.action.size == 1 else 0
        return range(first, first + self.action.combinations)

    def random_params(self, random: np.random.Generator, scale: float = 1.0) -> np.ndarray:
        return random.choice(self.choices, self.size)

    def takes(self, params: np.ndarray) -> bool:
        return bool(np.isin(params, self.choices).all())

    def respond(self, step: Step, memory: Memory, values: np.ndarray) -> np.ndarray:
        if not ((self.observation.low <= values) & (values <= self.observation.high)).all():
            state = ", ".join(f"{value:g}" for value in values)
            raise InputError(f"The table has no state {state}. Give one from the observation space.")
        return step(memory, values)

    @cached_property
    def runner(self) -> str:
        return runner_text(self._step_text("params"), "int64")

    def python(self, params: np.ndarray) -> str:
        return described_text(self._step_text(array_text(params), *STATE_CHECK), self.text(params))

    def compiler_source(self, params: np.ndarray) -> str:
        """Return the same step for the compiler."""
        return compiler_text(self._step_text(str(params.tolist()), *STATE_CHECK))

    def _step_text(self, table: str, *first_lines: str) -> str:
        observation, action = self.observation, self.action
        arrays = {
            "FIRST_STATE": observation.low,
            "LAST_STATE": observation.high,
            "STATE_STRIDES": observation.strides,
            "FIRST_ACTION": action.low,
            "ACTION_STRIDES": action.strides,
            "ACTION_COUNTS": action.counts,
        }
        body = [
            "index = TABLE[int((x - FIRST_STATE) @ STATE_STRIDES)]" + _shift(self.choices.start),
            "return index // ACTION_STRIDES % ACTION_COUNTS + FIRST_ACTION",
        ]
        return step_text({"TABLE": table}, arrays, [*first_lines, *body])

    def describe(self) -> str:
        entries = zip(self.observation.names, self.observation.low, self.observation.strides, strict=True)
        state = " + ".join(_index_term(name, low, stride) for name, low, stride in entries)
        actions = ", ".join(f"{entry} ({self.action_name(entry)})" for entry in self.choices)
        return (
            f"The policy is a table with {self.size} entries: params[i] is the action taken where i = {state}.\n"
            f"Actions: {actions}."
        )

    def text(self, params: np.ndarray) -> str:
        return "\n".join(f"{self.state_name(state)} -> {self.action_name(entry)}" for state, entry in enumerate(params))

    def describe_change(self, place: int, old: Any, new: Any) -> str:
        return f"{self.state_name(place)}: {self.action_name(old)} \N{RIGHTWARDS ARROW} {self.action_name(new)}"

    def state_name(self, state: int) -> str:
        return element_name(self.observation, state)

    def action_name(self, entry: int) -> str:
        return element_name(self.action, entry - self.choices.start)


def _index_term(name: str, low: float, stride: int) -> str:
    term = f"({name} {'-' if low > 0 else '+'} {abs(low):g})" if low else name
    return term if stride == 1 else f"{stride}*{term}"


def _shift(start: int) -> str:
    return f" {'-' if start > 0 else '+'} {abs(start)}" if start else ""
