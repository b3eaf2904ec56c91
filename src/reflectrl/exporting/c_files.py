"""The text of an exported policy in C: its header, its source and its self-check."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from reflectrl.base.errors import InputError, ReflectRLError
from reflectrl.compiler.c import CText, Names, braces, comment_lines, identifier, real_text
from reflectrl.compiler.ir import Home
from reflectrl.evaluation.entrants import is_controller_file, load_bench, load_entrants
from reflectrl.exporting.as_program import lowered
from reflectrl.exporting.vectors import Vectors
from reflectrl.policies.policy import Policy, describe_range, exact_number, whole_entries
from reflectrl.policies.storage import load_policy
from reflectrl.runs.stored import RECORD, StoredRun
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import TaskFile

# The control period and the units that go into exported C.


def load_with_sampling(source: Path, plant: dict[str, Any]) -> Policy:
    """The policy, with the period and units of the task that is given, or else of the task that it was found on."""
    if is_controller_file(source):
        return load_entrants([source], **plant).policies[0]
    policy = load_policy(source)
    if plant.get("task") is not None:
        bench = load_entrants([source], **plant).bench if (source / RECORD).exists() else load_bench({}, **plant)[0]
        return _with_facts(policy, bench.task.facts)
    run = source if source.is_dir() else source.parent
    if not policy.form.action.step_seconds and (run / RECORD).exists():
        # An earlier release's policy.json lacks them. Its run knows them from its held-out episodes, or from its task.
        with suppress(ReflectRLError):
            if (load_policy(run).identity, StoredRun(run).job) == (policy.identity, "search"):
                return _with_facts(policy, _traced(run, policy) or load_entrants([run], **plant).bench.task.facts)
    return policy


def _with_facts(policy: Policy, facts: TaskFile) -> Policy:
    form = policy.form
    period = facts.step_seconds or form.action.step_seconds
    observation = form.observation.measured(facts.observation_units or form.observation.units, period)
    action = form.action.measured(facts.action_units or form.action.units, period)
    return Policy(replace(form, observation=observation, action=action), policy.params)


def _traced(run: Path, policy: Policy) -> TaskFile | None:
    """As the journal recorded them, if it traced every signal."""
    for entry in StoredRun(run).entries("heldout"):
        for trace in (each for result in entry["data"]["results"] for each in result.get("traces", {}).values()):
            seen, taken = _units(trace["signals"], "obs"), _units(trace["signals"], "action")
            if (len(seen), len(taken)) == (policy.form.observation.size, policy.form.action.size):
                return TaskFile.parse(step_seconds=trace["step_seconds"], observation_units=seen, action_units=taken)
    return None


def _units(signals: Sequence[dict[str, Any]], role: str) -> tuple[str, ...]:
    return tuple(signal["unit"] for signal in signals if signal["role"] == role)


# What exported C needs on an AVR, such as an Arduino Uno: the functions that avr-libc lacks, and tables in flash.

MATH_INCLUDE = "\n#include <math.h>\n"
LARGE_TABLE = re.compile(r"^static const (?=[\w ]+\[\d\d+\] =)", re.MULTILINE)  # of ten entries or more
# Each body is C, accurate in the 32 bits that a double has there. A function may call those above it.
MISSING_FUNCTIONS = {
    "rint": """double whole = round(x);
    return fabs(whole - x) == 0.5 ? 2 * round(x / 2) : whole;""",
    "remainder": """double size = fabs(y), rest = fmod(fabs(x), 2 * size);
    if (rest > size / 2) rest -= rest - size >= size / 2 ? 2 * size : size;
    return signbit(x) ? -rest : rest;""",
    "exp2": """if (!(fabs(x) < 200)) return exp(x);
    return ldexp(exp((x - floor(x)) * 0.69314718), (int)floor(x));""",
    "log2": """int exponent;
    double fraction = frexp(x, &exponent);
    if (fraction < 0.75) fraction *= 2, exponent--;
    return exponent + log(fraction) * 1.44269504;""",
    "expm1": """double sum = 0;
    if (!(fabs(x) < 0.5)) return exp(x) - 1;
    for (int n = 9; n > 0; n--) sum = (sum + 1) * x / n;
    return sum;""",
    "log1p": """double sum = 1 + x;
    return sum == 1 || sum == INFINITY ? x : log(sum) * (x / (sum - 1));""",
    "asinh": """double size = fabs(x);
    return copysign(size > 1e4 ? log(size) + 0.69314718 : log1p(size + x * x / (1 + sqrt(1 + x * x))), x);""",
    "acosh": """if (x < 1) return NAN;
    return x > 1e4 ? log(x) + 0.69314718 : log1p(x - 1 + sqrt((x - 1) * (x + 1)));""",
    "atanh": """return copysign(log1p(2 * fabs(x) / (1 - fabs(x))) / 2, x);""",
    "erf": """double sum = 1; /* a series whose terms are all positive */
    if (fabs(x) > 4) return copysign(1, x);
    for (int n = 50; n > 0; n--) sum = 1 + sum * 2 * x * x / (2 * n + 1);
    sum *= 1.12837917 * x * exp(-x * x);
    return fabs(sum) > 1 ? copysign(1, x) : sum;""",
    "erfc": """double fraction = x; /* Laplace's continued fraction */
    if (!(x > 1)) return 1 - erf(x);
    for (int n = 50; n > 0; n--) fraction = x + n / (2 * fraction);
    return 0.56418958 * exp(-x * x) / fraction;""",
}


def for_avr(source: str) -> str:
    """The same C with what it uses of these, for an AVR alone. Most programs need nothing."""
    source, tables = LARGE_TABLE.subn("static const IN_FLASH ", source)
    supplied, callers = list[str](), source
    for name, body in reversed(MISSING_FUNCTIONS.items()):
        if re.search(rf"(?<![\w.]){name}f?\(", callers):
            supplied.insert(0, _function(name, body))
            callers += body
    if "HUGE_VAL" in source:
        supplied.insert(0, "#ifndef HUGE_VAL\n#define HUGE_VAL INFINITY\n#endif\n")
    additions = f"\n#ifdef __AVR__ /* what avr-libc lacks */\n{''.join(supplied)}#endif\n" if supplied else ""
    if tables:
        additions += (
            "\n#if defined(__AVR__) && !defined(__STRICT_ANSI__) && !defined(__cplusplus)\n"
            "#define IN_FLASH __flash\n#else\n#define IN_FLASH\n#endif\n"
        )
    return source.replace(MATH_INCLUDE, MATH_INCLUDE + additions, 1)


def _function(name: str, body: str) -> str:
    parameters = "double x, double y" if name == "remainder" else "double x"
    renamed = "".join(f"#undef {each}\n#define {each} avr_{name}\n" for each in (name, f"{name}f"))
    return f"{renamed}static inline double {name}({parameters})\n{{\n    {body}\n}}\n"


# The text of an exported policy in C: its header, its source, and its self-check.

MARK = "/* A policy exported by reflectrl."  # how each of these files begins
TOLERANCES = {"double": 1e-9, "float": 1e-3}  # of an action entry's largest value; errors add up in memory
MAX_NAMED_ENTRIES = 64  # unless they have units
MAX_DESCRIBED_LINES = 400
OWN_NAMES = ("act", "failed_line", "LOW", "HIGH", "IDLE", "WHOLE", "IN_FLASH")
INCLUDED_HEADERS = ("float", "math", "stdlib", "string")  # which one of ours must not hide


@dataclass(frozen=True)
class CFiles:
    policy: Policy
    stem: str  # of the files' names
    prefix: str  # of every public symbol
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
        """By file name."""
        largest = vectors.usual_sizes.clip(1e-6)
        recorded = {
            "firsts": braces(map(str, vectors.firsts)),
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
        form, (low, high, idle) = self.policy.form, self.policy.form.action_range
        whole = whole_entries(form.action)
        text = render(
            template,
            mark=MARK,
            stem=self.stem,
            prefix=self.prefix,
            PREFIX=self.prefix.upper(),
            real=self.real,
            f="f" * (self.real == "float"),
            code=self._code,
            description=comment_lines(self.policy.describe().rstrip())[:MAX_DESCRIBED_LINES],
            sizes=(form.observation.size, form.action.size),
            period=self.period,
            entries=self._entries,
            bounds={"LOW": self._numbers(low), "HIGH": self._numbers(high), "IDLE": self._numbers(idle)},
            whole=braces(str(int(each)) for each in whole) if any(whole) else None,
            **more,
        )
        return for_avr(text) if template in ("policy.c", "check.c") else text

    @property
    def period(self) -> float | None:
        return self.policy.form.action.step_seconds

    @cached_property
    def _public(self) -> list[str]:
        lower = (f"{self.prefix}_{name}" for name in ("state", "reset", "step", "self_check"))
        upper = "H", "OBSERVATION_SIZE", "ACTION_SIZE", "PERIOD_SECONDS"
        return [*lower, *(f"{self.prefix.upper()}_{name}" for name in upper)]

    @cached_property
    def _entries(self) -> dict[str, list[tuple[str, str]]]:
        """For the observation and for the action, each entry's name in C and its description."""
        names, form = Names(self._public), self.policy.form
        return {
            role: [
                (names.new(f"{self.prefix}_{_symbol(role, name, place)}".upper()), _described(layout, place))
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
        return CText(program, self.real, [*OWN_NAMES, *self._public, *entries])

    def _numbers(self, values: Iterable[float]) -> str:
        return braces(real_text(value, self.real) for value in values)

    def _rows(self, rows: Sequence[np.ndarray] | np.ndarray) -> list[str]:
        return [f"{{{', '.join(real_text(value, self.real) for value in row)}}}" for row in rows]


def _symbol(role: str, name: str, place: int) -> str:
    plain, short = identifier(name, "").strip("_") or str(place), role.removesuffix("ervation")
    return plain if plain.startswith(short) else f"{short}_{plain}"


def _described(layout: Layout, place: int) -> str:
    choices = ", ".join(f"{layout.low[0] + offset:g} is {name}" for offset, name in enumerate(layout.choice_names))
    bounds = f": {choices}" if choices else describe_range(layout.low[place], layout.high[place], exact_number)
    unit = "".join(layout.units[place : place + 1])
    return " ".join(comment_lines(layout.names[place][:200] + f" [{unit}]" * bool(unit) + bounds))[:400]


def render(template: str, **facts: Any) -> str:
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
