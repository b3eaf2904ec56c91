"""The text of a policy exported as C: its header, its source and its self-check."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jinja2
import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.compiler.c import CText, Gain, Names, braces, comment_lines, identifier, real_text
from reflectrl.compiler.ir import Home
from reflectrl.exporting.avr import for_avr
from reflectrl.exporting.lowering import changeable_gains, lowered
from reflectrl.exporting.vectors import FADE_STEPS, Vectors
from reflectrl.policies.policy import Policy, describe_range, exact_number, whole_entries
from reflectrl.policies.supervision import arrays_of
from reflectrl.programs.runtime import supervisor
from reflectrl.tasks.spaces import Layout

MARK = "/* A policy exported by reflectrl."  # how each of these files begins
# The self-test's tolerance, as a share of an action entry's largest value; errors add up in memory.
TOLERANCES = {"double": 1e-9, "float": 1e-3}
MAX_NAMED_ENTRIES = 64  # the entries of a longer vector get no names, unless they have units
MAX_DESCRIBED_LINES = 400
OWN_NAMES = """
    act failed_line gains loop LOW HIGH SAFE WHOLE LOWEST HIGHEST TUNED CAUGHT INSIDE IN_FLASH between is_bad attempt
    differ short_of count_bad answer_bad_reading on_bad_reading reach transfer on_sound_readings
    USUAL_LOW USUAL_HIGH CODES nearest_sound
"""
INCLUDED_HEADERS = ("float", "math", "stdlib", "string")  # an exported header must not take one of these names


@dataclass(frozen=True)
class CFiles:
    """Renders the C files of one policy. `real` is the C type of its numbers, `double` or `float`.

    Creating it raises `InputError` for a name that C cannot use, or for a program that cannot be compiled.
    """

    policy: Policy
    stem: str  # the files' name, without a suffix
    prefix: str  # the prefix of every public symbol
    real: str

    def __post_init__(self) -> None:
        if self.real not in TOLERANCES:
            raise InputError(f"The precision is double or float, not '{self.real}'.")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", self.prefix):
            raise InputError("The prefix must be a C name: up to 40 ASCII letters, digits and _, from a letter on.")
        if not re.fullmatch(r"[\w][\w .+-]*", self.stem) or self.stem.lower() in INCLUDED_HEADERS:
            raise InputError(f"C cannot include a header named '{self.stem}.h'. Choose a plainer name for it.")
        self._code  # noqa: B018 (a program that cannot become C is refused now)

    def texts(self, vectors: Vectors) -> dict[str, str]:
        """Return the source, the header and the self-check, by file name."""
        largest = vectors.usual_sizes.clip(1e-6)
        recorded = {
            "firsts": braces(map(str, vectors.firsts)),
            "statuses": braces(map(str, vectors.statuses)),
            "present": self._numbers(vectors.present),
            "fade_steps": FADE_STEPS,
            "other_params": vectors.other_params,
            "observations": self._rows(vectors.observations),
            "actions": self._rows(vectors.actions),
            "tolerances": self._numbers(TOLERANCES[self.real] * largest),
            "shares": {name: real_text(share, self.real) for name, share in TOLERANCES.items()},
            "float_tolerances": self._numbers(TOLERANCES["float"] * largest),
        }
        return {
            f"{self.stem}.c": self.render("policy.c"),
            f"{self.stem}.h": self.render("policy.h"),
            f"{self.stem}_check.c": self.render("check.c", origin=vectors.origin, **recorded),
        }

    def render(self, template: str, **more: Any) -> str:
        """Fill in one template with the policy's code, sizes and bounds, and with `more`."""
        form, arrays = self.policy.form, arrays_of(self.policy)
        whole = whole_entries(form.action)
        text = render(
            template,
            mark=MARK,
            stem=self.stem,
            prefix=self.prefix,
            PREFIX=self.prefix.upper(),
            INPUTS=f"{self.prefix.upper()}_OBSERVATION_SIZE",
            OUTPUTS=f"{self.prefix.upper()}_ACTION_SIZE",
            real=self.real,
            f="f" * (self.real == "float"),
            code=self._code,
            description=comment_lines(self.policy.describe().rstrip())[:MAX_DESCRIBED_LINES],
            sizes=(form.observation.size, form.action.size),
            period=self.period,
            entries=self._entries,
            params=self.policy.params,
            arrays={name: self._numbers(values) for name, values in arrays.items() if name != "levels"},
            hold=self.policy.fail_safe.hold,
            fail_safe=[
                line.strip() for line in comment_lines(self.policy.fail_safe.describe(form.observation, form.action))
            ],
            codes=self.policy.fail_safe.has_codes and {"tolerance": supervisor.CODE_TOLERANCE, "jump": supervisor.JUMP},
            tests=self._tests,
            transfer={
                "steps": supervisor.TRANSFER_STEPS,
                "is_free": braces(str(int(each)) for each in arrays["is_free"]),
                "levels": [(entry, real_text(level, self.real)) for entry, level in arrays["levels"]],
                "pushes": self._numbers(supervisor.PUSHES),
                "ramp_steps": supervisor.MAX_RAMP_STEPS,
            },
            whole=braces(str(int(each)) for each in whole) if any(whole) else None,
            allowed_values=form.action.allowed_values,
            **more,
        )
        return for_avr(text) if template in ("policy.c", "check.c") else text

    @property
    def period(self) -> float | None:
        """The seconds between two steps, if the task gives them."""
        return self.policy.form.action.step_seconds

    @cached_property
    def gain_names(self) -> dict[int, str]:
        """The name of each parameter that is no protection's, by its place."""
        return changeable_gains(self.policy)

    @property
    def gains(self) -> list[Gain]:
        """The constants that can be changed at run time."""
        return self._code.gains

    @cached_property
    def _tests(self) -> dict[str, Any] | None:
        """The program's own tests of its readings as C, or None if it has none."""
        tests = self.policy.reading_tests
        return (
            {
                "caught": braces(map(str, tests.caught)),
                "inside": self._numbers(np.minimum(tests.inside, 1e9)),
                "has_latches": bool(tests.latches),
                "latches": [*filter(None, map(self._code.members_of, tests.latches))],
            }
            if tests.has_any
            else None
        )

    @cached_property
    def _public(self) -> list[str]:
        """The names that the header declares, which nothing else may take."""
        lower = (
            f"{self.prefix}_{name}"
            for name in ("state", "gains", "status", "reset", "start_from", "step", "self_check")
        )
        upper: tuple[str, ...] = "H", "OBSERVATION_SIZE", "ACTION_SIZE", "PERIOD_SECONDS", "HOLD_STEPS"
        upper += "OK", "HANDLED", "HOLDING", "FAIL_SAFE", "FAILED"
        return [*lower, *(f"{self.prefix.upper()}_{name}" for name in upper)]

    @cached_property
    def _entries(self) -> dict[str, list[tuple[str, str]]]:
        """The C name and the description of each entry of the observation and of the action."""
        names, form = Names(self._public), self.policy.form
        return {
            role: [
                (names.new(f"{self.prefix}_{_symbol(role, name, place)}".upper()), _entry_description(layout, place))
                for place, name in enumerate(layout.names if layout.size <= MAX_NAMED_ENTRIES or layout.units else ())
            ]
            for role, layout in (("observation", form.observation), ("action", form.action))
        }

    @cached_property
    def _code(self) -> CText:
        entries = [name for each in self._entries.values() for name, _ in each]
        program = lowered(self.policy)
        for member in program.at(Home.MEMORY):
            # The header is read after a processor's own, whose macros are in capitals: SP, PC, PORTA.
            member.name = identifier(member.name, "key").lower()
        return CText(program, self.real, [*OWN_NAMES.split(), *self._public, *entries], self.gain_names)

    def _numbers(self, values: Iterable[float]) -> str:
        return braces(real_text(value, self.real) for value in values)

    def _rows(self, rows: Sequence[np.ndarray] | np.ndarray) -> list[str]:
        return [f"{{{', '.join(real_text(value, self.real) for value in row)}}}" for row in rows]


def _symbol(role: str, name: str, place: int) -> str:
    plain, short = identifier(name, "").strip("_") or str(place), role.removesuffix("ervation")
    return plain if plain.startswith(short) else f"{short}_{plain}"


def _entry_description(layout: Layout, place: int) -> str:
    choices = ", ".join(f"{layout.low[0] + offset:g} is {name}" for offset, name in enumerate(layout.choice_names))
    bounds = f": {choices}" if choices else describe_range(layout.low[place], layout.high[place], exact_number)
    unit = "".join(layout.units[place : place + 1])
    return " ".join(comment_lines(layout.names[place][:200] + f" [{unit}]" * bool(unit) + bounds))[:400]


def render(template: str, **facts: Any) -> str:
    """Fill in the template of this name from the package's `templates` folder."""
    return _templates().get_template(f"{template}.jinja").render(facts)


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("reflectrl.exporting"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
