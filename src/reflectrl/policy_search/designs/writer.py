"""Build the text of a program piece by piece: safe and distinct names, named constants, and the lines of `act`."""

import builtins
import keyword
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby

from reflectrl.tasks.spaces import Layout

# For the reader: a longer observation is read by index, a longer sum as a slice, and a longer name is cut.
MAX_UNPACKED, MAX_SUMMED, MAX_NAME = 8, 3, 40
TIME_RANGE = 100  # the tuner may lengthen a time by this factor (varied)
IMPORTS = {"import math": "math", "import numpy as np": "np"}
_RESERVED = {*dir(builtins), *keyword.kwlist, "act", "obs", "memory", "math", "np"}


def number(value: float) -> str:
    """Return a float literal of seven significant digits, enough for a small difference on a large offset."""
    return repr(float(f"{value:.7g}") + 0.0)


def rounded(value: float, scale: float) -> float:
    """Round `value` to the decimal place of the second significant digit of `scale`."""
    return round(float(value), 1 - math.floor(math.log10(scale)))


def minus(expression: str, offset: float) -> str:
    """Return the text of `expression - offset`."""
    return f"({expression} {'-' if offset > 0 else '+'} {number(abs(offset))})" if offset else expression


class Writer:
    """Collects the constants and lines of one program.

    Each constant and variable has a key, and is written only the first time that its key is asked for. A `preferred`
    name gets a suffix if it is taken. `values` overrides the defaults of constants, by key.
    """

    def __init__(
        self,
        observation: Layout,
        action: Layout,
        values: Mapping[Hashable, float],
        taken: Iterable[str] = (),
        step_seconds: float | None = None,
    ) -> None:
        self._step_seconds = step_seconds
        self._values, self._taken = values, _RESERVED | set(taken)
        self._names: dict[Hashable, str] = {}
        names = ["obs[0]"] if observation.names == ("obs",) else observation.names
        self._stems = [self._claim(name) for name in names]
        self._is_named = [name != f"obs[{place}]" for place, name in enumerate(names)]
        self._read: set[int] = set()
        self.commands = [self._claim(name) for name in action.names]
        self.applied = [*self.commands]  # the names under which blocks read the commands, once they are clipped
        self.keys: dict[str, Hashable] = {}  # the key of each constant, by its name
        self.constants: list[str] = []
        self.lines: list[str] = []
        self.updates: list[str] = []  # lines that come after the commands, because they use them

    def stem(self, index: int) -> str:
        """Return the name of an observation entry, from which related names are derived."""
        return self._stems[index]

    def reading(self, index: int) -> str:
        """Return the expression that reads an observation entry."""
        if not self._is_named[index]:
            return f"obs[{index}]"
        self._read.add(index)
        return self._stems[index]

    def readings(self, indices: Sequence[int]) -> list[str]:
        """Return the terms of a sum of observation entries. A long run of consecutive entries becomes one slice."""
        runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
        sums = [
            [f"sum(obs[{run[0]}:{run[-1] + 1}])"] if len(run) > MAX_SUMMED else [*map(self.reading, run)]
            for run in runs
        ]
        return [part for parts in sums for part in parts]

    def step(self, period: float) -> str:
        """Return the name of a step counter that wraps at `period`, so that it stays exact in single precision."""
        lines = '@ = memory.get("@", 0.0)', f'memory["@"] = (@ + 1) % {number(period)}'
        return self.variable(("step", period), "step", *lines)

    def constant(
        self, key: Hashable, preferred: str, default: float, bounds: tuple[float, float] | None = None, unit: str = ""
    ) -> str:
        """Declare a tunable constant, with a range if `bounds` is given, and return its name."""
        if key not in self._names:
            name = self._names[key] = self._claim(preferred.upper())
            self.keys[name] = key
            mark = f"  # {unit and unit + ', '}in [{number(bounds[0])}, {number(bounds[1])}]" if bounds else ""
            self.constants.append(f"{name} = {number(self._values.get(key, default))}{mark}")
        return self._names[key]

    def position(self, key: Hashable, preferred: str, default: float, reach: float) -> str:
        """Declare a constant such as a threshold or a phase, which the tuner may move by `reach` either way."""
        value = self._values.get(key, default)
        return self.constant(key, preferred, value, (rounded(value - reach, reach), rounded(value + reach, reach)))

    def time(self, key: Hashable, preferred: str, steps: float, least: float) -> str:
        """Declare a tunable time of at least `least` steps, and return the expression for it in steps.

        It is written in seconds if the length of a step is known.
        """
        unit, step = self._step_seconds or 1.0, ""
        if self._step_seconds:
            step = self.fixed("DT", number(unit), "seconds in a step")
        value = float(f"{steps * unit:.5g}")
        name = self.constant(
            key,
            preferred,
            value,
            (min(least * unit, value), float(f"{TIME_RANGE * value:.1g}")),
            "seconds" if step else "steps",
        )
        return f"({name} / {step})" if step else name

    def fixed(self, preferred: str, value: str, words: str) -> str:
        """Declare a constant that is not tuned, with `words` as its comment, and return its name."""
        if preferred not in self._names:
            name = self._names[preferred] = self._claim(preferred)
            self.constants.append(f"{name} = {value}\n".replace("\n", f"  # {words}, fixed\n", 1).rstrip())
        return self._names[preferred]

    def variable(self, key: Hashable, preferred: str, *lines: str, update: str | None = None) -> str:
        """Return the name of a variable, and add the lines that compute it, in which `@` stands for that name.

        `update` is a line that runs after the commands have been computed.
        """
        if key not in self._names:
            name = self._names[key] = self._claim(preferred)
            self.lines += [line.replace("@", name) for line in lines]
            self.updates += [update.replace("@", name)] if update else []
        return self._names[key]

    def program(
        self, returned: Sequence[str], commands: Sequence[str] = (), prelude: str = "", opening: Sequence[str] = ()
    ) -> str:
        """Return the whole program. `commands` are the lines that compute the commands, and `opening` starts `act`."""
        result = returned[0] if len(returned) == 1 else f"[{', '.join(returned)}]"
        body = [*opening, *self._unpacking(), *self.lines, *commands, *self.updates, f"return {result}"]
        imports = [line for line, word in IMPORTS.items() if re.search(rf"\b{word}\.", " ".join(body))]
        paragraphs = [
            "\n".join(line for line in imports if line not in prelude.splitlines()),
            prelude,
            "\n".join(self.constants),
            "\n    ".join(["def act(obs, memory):", *body]),
        ]
        return "\n\n".join(filter(None, paragraphs)) + "\n"

    def _unpacking(self) -> list[str]:
        read = sorted(self._read)
        if read and 1 < len(self._stems) <= MAX_UNPACKED:
            return [f"{', '.join(self._stems)} = obs"]
        names, entries = (self._stems[index] for index in read), (f"obs[{index}]" for index in read)
        return [f"{', '.join(names)} = {', '.join(entries)}"] if read else []

    def _claim(self, preferred: str) -> str:
        """Return an unused identifier that is close to `preferred`, and reserve it."""
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"\[(\d+)]", r"\1", preferred)))[:MAX_NAME].rstrip("_")
        stem = stem if stem[:1].isalpha() else f"x{stem}"
        name, copies = stem, 1
        while name in self._taken:
            copies += 1
            name = f"{stem}_{copies}"
        self._taken.add(name)
        return name
