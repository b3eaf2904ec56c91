"""Writing the IR as C99 that needs only math.h and keeps the program's own names.

Users' words reach the C only through `Names` and `comment_lines`, so that they cannot become code.
"""

import math
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from reflectrl.compiler.clocks import Clocks
from reflectrl.compiler.ir import (
    Assign,
    Expr,
    For,
    Home,
    If,
    Jump,
    Kind,
    Literal,
    Load,
    Op,
    Program,
    Return,
    Statement,
    Variable,
    loads,
    variables_of,
    walk,
)

MAX_NAME = 40
# Reserved words of C up to C23 and of C++ (which may include the header), and lower-case names that compilers and
# common headers define.
KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const constexpr
    continue decltype default delete do double else enum explicit export extern false float for friend goto if inline
    int long main mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    requires restrict return short signed sizeof static static_assert struct switch template this thread_local throw
    true try typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq
    errno i386 linux math_errhandling mips powerpc signgam sparc sun unix
    cdecl complex far hyper imaginary interface interrupt near noreturn pascal small stderr stdin stdout
"""
MATH_FUNCTIONS = """
    abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh drem erf erfc exp exp10 exp2 expm1 fabs fdim
    finite floor fma fmax fmin fmod fpclassify frexp gamma hypot ilogb isfinite isgreater isgreaterequal isinf isless
    islessequal islessgreater isnan isnormal isunordered j0 j1 jn ldexp lgamma llrint llround log log10 log1p log2 logb
    lrint lround modf nan nearbyint nextafter nexttoward pow remainder remquo rint round scalb scalbln scalbn signbit
    significand sin sincos sinh sqrt square tan tanh tgamma trunc y0 y1 yn
"""
MACROS = """
    DOMAIN EOF HUGE I INFINITY MAXFLOAT NAN NULL OVERFLOW PLOSS SING TLOSS UNDERFLOW
    ARDUINO AVR DEBUG ESP32 ESP8266 F_CPU MSP430 NDEBUG WIN32 WIN64
"""
RESERVED = {
    *KEYWORDS.split(),
    *MACROS.split(),
    *(name + end for name in MATH_FUNCTIONS.split() for end in ("", "f", "l")),
}
RESERVED_SHAPES = re.compile(
    r"(FP|FLT|DBL|LDBL|HUGE|MATH|avr)_\w*[^_]|M_([12]_\w*[^_]|E|PI\w*[^_]|PI|(LN|LOG|SQRT)\w*[^_])|\w*_t"
)


def identifier(words: str, fallback: str = "value") -> str:
    """Return the words as ASCII letters, digits and single underscores, beginning with a letter."""
    plain = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", plain)[:MAX_NAME].strip("_")
    return name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")


class Names:
    """Hands out identifiers that differ from each other and from everything that C defines."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = RESERVED | set(taken)

    def new(self, words: str, fallback: str = "value") -> str:
        """Return an unused identifier that resembles these words."""
        stem = identifier(words, fallback)
        name, number = stem + "_" * bool(stem in RESERVED or RESERVED_SHAPES.fullmatch(stem)), 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}" + "_" * bool(RESERVED_SHAPES.fullmatch(f"{stem}_{number}"))
        self._taken.add(name)
        return name


def comment_lines(text: str) -> list[str]:
    """Return text as lines that are safe inside /* */: no delimiters, trigraphs, splices or control codes."""
    lines = []
    for line in text.split("\n"):
        visible = "".join(character if character.isprintable() else " " for character in line.expandtabs(4))
        safe = re.sub(r"(?<=/)(?=\*)|(?<=\*)(?=/)|(?<=\?)(?=\?)", " ", visible)
        lines += textwrap.wrap(safe, 116, subsequent_indent="    ") or [""]
    return [line + " ." * line.endswith("\\") for line in lines]


INDENT = "    "
CHOICE, OR, AND, RELATION, SUM, PRODUCT, UNARY, ATOM = range(8)  # precedence, from the loosest to the tightest
INFIX = {
    "or": ("||", OR), "and": ("&&", AND), "lt": ("<", RELATION), "le": ("<=", RELATION), "gt": (">", RELATION),
    "ge": (">=", RELATION), "eq": ("==", RELATION), "ne": ("!=", RELATION), "add": ("+", SUM), "sub": ("-", SUM),
    "mul": ("*", PRODUCT), "div": ("/", PRODUCT), "quot": ("/", PRODUCT), "rem": ("%", PRODUCT),
    "bitand": ("&", CHOICE), "bitor": ("|", CHOICE), "bitxor": ("^", CHOICE),  # so that they always get parentheses
}  # fmt: skip
# math.h's fmin and fmax treat NaN as neither Python nor NumPy does.
HELPERS = {
    "smaller": "static {real} smaller({real} a, {real} b) {{ return b < a ? b : a; }}",
    "larger": "static {real} larger({real} a, {real} b) {{ return b > a ? b : a; }}",
    "minimum": "static {real} minimum({real} a, {real} b) {{ return b < a || b != b ? b : a; }}",
    "maximum": "static {real} maximum({real} a, {real} b) {{ return b > a || b != b ? b : a; }}",
    "fewer": "static long long fewer(long long a, long long b) {{ return b < a ? b : a; }}",
    "more": "static long long more(long long a, long long b) {{ return b > a ? b : a; }}",
    "magnitude": "static long long magnitude(long long a) {{ return a < 0 ? -a : a; }}",
}
HELPER_FOR = {
    Kind.REAL: {"min": "smaller", "max": "larger", "minimum": "minimum", "maximum": "maximum"},
    Kind.INT: {"min": "fewer", "max": "more", "abs": "magnitude"},
}
TEMPLATE_NAMES = ("state", "obs", "action")
WHOLE_TYPES = {"int": 2**15, "long": 2**31, "long long": math.inf}  # the magnitude that each holds on any processor


def real_text(value: float, real: str) -> str:
    """Return a C constant of type `real` that reads back as the same number."""
    with np.errstate(over="ignore"):
        number = np.float32(value) if real == "float" else float(value)
    if math.isnan(number):
        return "NAN" if real == "float" else "(double)NAN"
    if math.isinf(number):
        return "-" * bool(number < 0) + ("INFINITY" if real == "float" else "HUGE_VAL")
    return f"{number!s}{'f' * (real == 'float')}"


def braces(entries: Iterable[str]) -> str:
    """Return the entries as a C initialiser, wrapped if it is long."""
    line = ", ".join(entries)
    if len(line) <= 60:
        return f"{{{line}}}"
    return (
        "{\n"
        + textwrap.fill(line, 116, initial_indent=INDENT, subsequent_indent=INDENT, break_on_hyphens=False)
        + "\n}"
    )


class Gain(NamedTuple):
    """A constant that lies in `state->gains`, where it can be changed at run time."""

    member: str
    real: str
    size: int | None
    places: list[int]  # each entry's place among the policy's parameters

    def text(self, params: Sequence[float] | np.ndarray) -> str:
        """Return its C initialiser for these parameters."""
        texts = [real_text(params[place], self.real) for place in self.places]
        return braces(texts) if self.size else texts[0]


class CText:
    """The C of one program, in the pieces from which a template builds `int act(state, obs, action)`.

    `members` declares the state, `tunable` and `fixed` the constants, and `helpers` the small functions that `body`
    calls. No name in `taken` is used. Of the parameters whose places are `changeable`, those that no size or check
    rests on are `gains`, which `body` reads from the state.

    A clock held in float would stop advancing within hours. So even when `real` is float, clocks are computed in double
    until they enter a sine, a comparison or the action.
    """

    def __init__(
        self, program: Program, real: str, taken: Iterable[str] = (), changeable: Collection[int] = ()
    ) -> None:
        self._real, self._helpers, self._texts = real, set[str](), dict[int, str]()
        self._clocks, self._base = Clocks(program), real
        self._doubles = self._clocks.needing_double() if real == "float" else set()
        self.clock_line = self._clocks.periodic_line(self._clocks.unbounded)
        self._program, self._scope = (
            program,
            Names([*taken, *HELPERS, *(f"{name}_double" for name in HELPERS), *TEMPLATE_NAMES]),
        )
        members = Names(taken)
        self._names = {each: f"state->{members.new(each.name, 'key')}" for each in program.at(Home.MEMORY)}
        self._names |= {each: each.name for each in program.at(Home.OBSERVATION) + program.at(Home.ACTION)}
        self._names |= {each: self._scope.new(each.name) for each in program.at(Home.CONSTANT)}
        self._undeclared = set(program.at(Home.LOCAL))
        self._counters = {each.counter for each in walk(program.body) if isinstance(each, For)}
        self._free_counters: list[str] = []

        self.members = [self._declared(each).replace("state->", "") + ";" for each in program.at(Home.MEMORY)]
        self.remembered = [
            (self._names[each].removeprefix("state->"), each.size, each.kind == Kind.REAL)
            for each in program.at(Home.MEMORY)
        ]
        constants = program.at(Home.CONSTANT)
        assumed = {None, *(place for formula in program.assumptions for place in formula.places())}
        is_tunable = {each: assumed.isdisjoint(value.parameter for value in each.values) for each in constants}
        uses = Counter(value.parameter for each in constants for value in each.values)
        free = {place for place in changeable if uses[place] == 1} - assumed
        gains = [each for each in constants if free.issuperset(value.parameter for value in each.values)]
        gains.sort(key=lambda each: each.values[0].parameter or 0)
        gain_names = Names()
        self.gains = [self._gain(each, gain_names) for each in gains]

        is_used = {"state": program.at(Home.MEMORY) or gains, "obs": program.at(Home.OBSERVATION)}
        self.body = [f"(void){name};" for name, used in is_used.items() if not used]
        self.body += [
            f"const {gain.real} {'*' * bool(gain.size)}{self._names[each]} = state->gains.{gain.member};"
            for each, gain in zip(gains, self.gains, strict=True)
        ]
        self.body += self._block(program.body)
        self.tunable = [self._constant(each) for each in constants if is_tunable[each] and each not in gains]
        self.fixed = [self._constant(each) for each in constants if not is_tunable[each]]
        if self._texts:
            self.fixed.append(f"enum {braces(f'{name} = {number}' for number, name in sorted(self._texts.items()))};")
        self.helpers = [text.format(real=real) for name, text in HELPERS.items() if name in self._helpers]
        self.helpers += [
            text.format(real="double").replace(name, f"{name}_double", 1)
            for name, text in HELPERS.items()
            if f"{name}_double" in self._helpers
        ]

    def members_of(self, key: str) -> list[str]:
        """Return the members of the state that hold this key of the memory, or none unless it is a single number."""
        memory, key = self._program.at(Home.MEMORY), identifier(key, "key").lower()
        owners = ["", *(f"{each.name[4:]}_" for each in memory if each.name.startswith("has_"))]  # dicts within it
        names = {form.format(owner + key) for owner in owners for form in ("{}", "has_{}", "{}_is_none")}
        found = [each for each in memory if each.name in names]
        is_single = any(not each.name.startswith("has_") for each in found) and not any(each.size for each in found)
        return [self._names[each].removeprefix("state->") for each in found if is_single]

    def _gain(self, variable: Variable, names: Names) -> Gain:
        # In lower case, as the header is read after a processor's own, whose macros are in capitals.
        places = [value.parameter for value in variable.values if value.parameter is not None]
        return Gain(names.new(variable.name.lower()), self._real_of(variable), variable.size, places)

    def _real_of(self, variable: Variable) -> str:
        return "double" if variable in self._doubles else self._base

    @contextmanager
    def _working_in(self, real: str) -> Iterator[None]:
        outer, self._real = self._real, real
        yield
        self._real = outer

    def _type(self, kind: Kind, largest: float) -> str:
        if kind == Kind.REAL:
            return self._real
        return next((name for name, capacity in WHOLE_TYPES.items() if largest < capacity), "long long")

    def _type_of(self, value: Expr) -> str:
        return self._type(value.type.kind, max(-value.type.low, value.type.high))

    def _capacity(self, whole: Expr) -> float:
        return WHOLE_TYPES[self._type_of(whole)]

    def _declared(self, variable: Variable) -> str:
        size = f"[{variable.size}]" if variable.size else ""
        with self._working_in(self._real_of(variable)):
            return f"{self._type(variable.kind, variable.largest)} {self._names[variable]}{size}"

    def _constant(self, variable: Variable) -> str:
        is_real, real = variable.kind == Kind.REAL, self._real_of(variable)
        texts = [real_text(each.value, real) if is_real else str(int(each.value)) for each in variable.values]
        return f"static const {self._declared(variable)} = {braces(texts) if variable.size else texts[0]};"

    # Statements

    def _block(self, body: list[Statement]) -> list[str]:
        """Return the lines of a block, with each local declared as late and as far inside as it can be."""
        lines, uses = [], [variables_of([statement]) for statement in body]
        last_use = {variable: place for place, used in enumerate(uses) for variable in used}
        for place, statement in enumerate(body):
            new = [each for each in uses[place] if each in self._undeclared and each not in self._counters]
            if isinstance(statement, If | For):
                new = [each for each in new if last_use[each] > place or not _stays_inside(each, statement)]
            defined = statement.variable if isinstance(statement, Assign) and _defines(statement) else None
            for variable in new:
                self._undeclared.remove(variable)
                self._names[variable] = self._scope.new(variable.name)
                if variable is not defined:
                    lines.append(f"{self._declared(variable)} = {'{0}' if variable.size else '0'};")
            lines += self._statement(statement, defined in new)
        return lines

    def _statement(self, statement: Statement, declares: bool) -> list[str]:
        match statement:
            case Assign(variable, index, value):
                target = self._declared(variable) if declares else self._element(variable, index)
                with self._working_in(self._real_of(variable)):
                    return [f"{target} = {self._text(value)};"]
            case If(test, [Return() | Jump() as jump], []):
                return [f"if ({self._text(test)}) {self._statement(jump, False)[0]}"]
            case If(test, first, second):
                lines = [f"if ({self._text(test)}) {{", *self._indented(first)]
                if len(second) == 1 and isinstance(second[0], If):
                    chained = self._block(second)
                    if chained[0].startswith("if") and chained[0].endswith("{"):
                        return [*lines, f"}} else {chained[0]}", *chained[1:]]
                    return [*lines, "} else {", *(INDENT + line for line in chained), "}"]
                return lines + (["} else {", *self._indented(second), "}"] if second else ["}"])
            case For(counter, count, inner):
                free = [name for name in self._free_counters if name.startswith(counter.name)]
                name = self._names[counter] = free[0] if free else self._scope.new(counter.name)
                self._free_counters = [each for each in self._free_counters if each != name]
                head = f"for ({self._declared(counter)} = 0; {name} < {self._text(count, SUM)}; {name}++) {{"
                lines = [head, *self._indented(inner), "}"]
                self._free_counters.insert(0, name)
                return lines
            case Return(line):
                return [f"return {line};"]
        return [f"{statement.value};"]

    def _indented(self, body: list[Statement]) -> list[str]:
        return [INDENT + line for line in self._block(body)]

    # Expressions

    def _element(self, variable: Variable, index: Expr | None) -> str:
        return self._names[variable] + (f"[{self._text(index)}]" if index else "")

    def _text(self, value: Expr, tightness: int = CHOICE) -> str:
        """Return an expression, in parentheses if it binds less tightly than `tightness`."""
        text, own = self._expression(value)
        return text if own >= tightness else f"({text})"

    def _expression(self, value: Expr) -> tuple[str, int]:
        """Return an expression and how tightly it binds."""
        kind = value.type.kind
        match value:
            case Literal(number) if kind == Kind.TEXT:
                if number not in self._texts:
                    self._texts[int(number)] = self._scope.new(self._program.texts[int(number)].upper(), "TEXT")
                return self._texts[int(number)], ATOM
            case Literal(number):
                text = real_text(number, self._real) if kind == Kind.REAL else str(int(number))
                return text, UNARY if text.startswith("-") else ATOM
            case Load(variable, index):
                is_as_stored = (kind == Kind.REAL) == (variable.kind == Kind.REAL)
                is_as_stored &= kind != Kind.REAL or self._real_of(variable) == self._real
                return (f"({self._type_of(value)})" * (not is_as_stored) + self._element(variable, index)), ATOM - (
                    not is_as_stored
                )
        real = self._real_for(value)
        with self._working_in(real):
            text, tightness = self._operation(value)
        if kind != Kind.REAL or real == self._real:
            return text, tightness
        return f"({self._real})" + (text if tightness >= UNARY else f"({text})"), UNARY

    def _real_for(self, op: Op) -> str:
        """Return the C type in which an operation is computed."""
        if self._base == "double" or not self._clocks.timed:
            return self._base
        is_kept = self._real == "double" and op.type.kind == Kind.REAL and not self._clocks.is_sensed(op)
        return "double" if is_kept or any(map(self._clocks.is_timed, op.operands)) else self._base

    def _operation(self, op: Op) -> tuple[str, int]:
        name, first, last = op.name, op.operands[0], op.operands[-1]
        if name in INFIX:
            sign, tightness = INFIX[name]
            # Compilers warn about && within ||, and about comparisons of comparisons.
            least = {OR: RELATION, RELATION: SUM, CHOICE: UNARY}.get(tightness, tightness)
            left = self._text(first, OR if name == getattr(first, "name", "") == "or" else least)
            if op.type.kind == Kind.INT and max(map(self._capacity, op.operands)) < self._capacity(op):
                left = f"({self._type_of(op)}){self._text(first, UNARY)}"
            return f"{left} {sign} {self._text(last, max(least, tightness + 1))}", tightness
        match name:
            case "choose":
                return " ".join(
                    [self._text(first, OR), "?", self._text(op.operands[1], OR), ":", self._text(last)]
                ), CHOICE
            case "not" if isinstance(first, Op) and first.name in ("eq", "ne"):
                return self._expression(Op("eq" if first.name == "ne" else "ne", first.operands, op.type))
            case "not" | "neg":
                return {"not": "!", "neg": "-"}[name] + self._text(first, ATOM), UNARY
            case "convert":
                return f"({self._type_of(op)}){self._text(first, UNARY)}", UNARY
            case "single":
                return f"({self._real})(float){self._text(first, UNARY)}", UNARY
        if function := HELPER_FOR[first.type.kind].get(name):
            function += "_double" * (first.type.kind == Kind.REAL and self._real != self._base)
            self._helpers.add(function)
        function = function or ("fabs" if name == "abs" else name) + "f" * (
            self._real == "float" and name != "isfinite"
        )
        text = f"{function}({', '.join(map(self._text, op.operands))})"
        return (f"{text} != 0", RELATION) if name == "isfinite" else (text, ATOM)


def _defines(statement: Assign) -> bool:
    """Return whether an assignment sets the whole variable without reading it."""
    return not statement.index and all(load.variable is not statement.variable for load in loads(statement.value))


def _stays_inside(variable: Variable, statement: If | For) -> bool:
    """Return whether a variable that nothing later uses can be declared within this statement."""
    if isinstance(statement, If):
        parts: list[list[Statement]] = [[If(statement.test, [], [])], statement.body, statement.otherwise]
        return [variable in variables_of(part) for part in parts] in ([False, True, False], [False, False, True])
    first = next((each for each in statement.body if variable in variables_of([each])), None)
    is_set_first = isinstance(first, Assign) and first.variable is variable and _defines(first)
    return is_set_first and all(load.variable is not variable for load in loads(statement.count))
