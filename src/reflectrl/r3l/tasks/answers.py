"""Checking whether a reply gives the right answer: as text, as a quantity with a unit, or as mathematics."""

import os
import re
import threading
from dataclasses import dataclass
from decimal import Decimal

from reflectrl.r3l.tasks.protocol import tagged

MAX_CHARACTERS = 200
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SPELLINGS = {
    "$": "dollar usd", "€": "euro eur", "£": "pound gbp lb", "m": "meter metre", "km": "kilometer kilometre",
    "cm": "centimeter centimetre", "g": "gram", "kg": "kilogram", "l": "liter litre", "s": "second sec",
    "min": "minute", "h": "hour hr", "ft": "foot feet", "/": "per",
}  # fmt: skip
_SYMBOLS = {
    word + plural: symbol for symbol, words in _SPELLINGS.items() for word in words.split() for plural in ("", "s")
}
_QUANTITY = re.compile(
    r"(?P<sign>[-\u2212]?)(?P<currency>[$€£¥₹]?) ?"
    r"(?P<number>[-\u2212]?(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d+)?(?:e[-+]?\d{1,3}|/\d+)?)"
    rf"(?: (?P<scale>{'|'.join(SCALES)})\b)?(?P<percent> ?(?:%|per ?cent\b))?(?: (?P<unit>(?:[^\W\d]|[$€£¥₹°]).*?))?\.?"
)
_UNIT = re.compile(r"(?:[^\W\d]|[ $€£¥₹°/'.-]|\^\{?-?\d\}?)*")
# Words after which the number is no longer the whole answer: hedges, more arithmetic, dates and variables.
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and|to|not|no|but|maybe|than|least|most|below|plus|minus|negative|point|factorial"
    r"|pi|π|sqrt|root|sin|cos|tan|log|ln|half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten)ths?"
    rf"|one|two|three|four|five|six|seven|eight|nine|ten|(?:{'|'.join(SCALES)})(?:th)?s?|bn|lakh|crore"
    r"|january|february|march|april|may|june|july|august|september|october|november|december"
    r"|(?-i:[b-eiknprtx-zM]|[a-cx-z]{2}))\b|^(?:squared|cubed|(?-i:a)$)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Quantity:
    """A number with its unit, such as `5 dollars`, whose letters math-verify would take for variables."""

    number: str  # the number, as LaTeX
    unit: tuple[str, ...]
    is_exact: bool  # False for `5 or 6` and `5 squared`

    def agrees_in_unit(self, other: "Quantity") -> bool:
        """Return whether the units match. No unit is converted, and a bare number matches any."""
        return not (self.unit and other.unit) or self.unit == other.unit


def read_quantity(text: str) -> Quantity | None:
    """Parse `text`, or its last boxed part, as one quantity. Return None if it is anything else."""
    text = re.sub(r"\\(?:text\w*|mathrm)\{([^{}]*)\}", r" \1", text)
    if boxed := re.fullmatch(r".*\\boxed\{([^{}]*)\}[\s$.\\\])]*", text, re.DOTALL):
        text = boxed[1]
    text = " ".join(re.sub(r"\\(?=[$%])", "", re.sub(r"\\[ ,;]", " ", text)).split())
    found = _QUANTITY.fullmatch(text) if len(text) <= MAX_CHARACTERS else None
    if not found:
        return None
    number = found["sign"] + re.sub(r"[, ]", "", found["number"])
    if found["scale"]:
        number += rf" \times {SCALES[found['scale']]}"
    if found["percent"]:
        number += r"\%"
    unit = found["unit"] or ""
    words = re.findall(r"\w+|[$€£¥₹/]", f"{found['currency']} {unit}".casefold())
    symbols = tuple(dict.fromkeys(_SYMBOLS.get(word) or word[:1] + word[1:].removesuffix("s") for word in words))
    return Quantity(number, symbols, bool(_UNIT.fullmatch(unit)) and not _CHANGES_THE_VALUE.search(unit))


CHECK_SECONDS = 5
# Read as mathematics, "dog" would equal "god", and 2024-01-02 would equal 2024-02-01.
WORDS = re.compile(r"(?=.*[^\W\d]\w)[^\W\d][^\\$=+*/^]*", re.DOTALL)
CODE = re.compile(r"\d+([-:\s]\d+)+|\d+([./]\d+){2,}")
BOXED = re.compile(r"\\boxed\{(?:\\text\w*\{)?([^{}]*)\}")
EMPHASIS = re.compile(r"(\*\*|`)(.+)\1\.?", re.DOTALL)
SPACED_THOUSANDS = re.compile(r"[-\u2212]?\d{1,3}(\s\d{3})+(\.\d+)?")
ANY_ORDER = re.compile(
    r"\b(any order|roots|zeros|solutions|(find|list|enter|give|name) all|(all|possible) values)\b", re.I
)
IN_ORDER = re.compile(
    r"\b(sort(ed)?|(ascending|descending|increasing|decreasing|in) order|(smallest|least|largest|greatest) to)\b", re.I
)


def is_correct(reply: str, answer: str, problem: str = "") -> bool:
    """Return whether a reply's final answer equals `answer`.

    A list such as `1, 2, 3` must keep its order, unless the `problem` asks for a set, such as all roots.
    """
    any_order = bool(ANY_ORDER.search(problem)) and not IN_ORDER.search(problem)
    reply = reply.rpartition("</think>")[2]
    marked = tagged(reply, "answer")
    given = reply if marked is None else marked
    if emphasised := EMPHASIS.fullmatch(given):
        given = emphasised[2]
    if _plain(given) == _plain(answer):
        return True
    answer = _plain_number(answer)
    if WORDS.fullmatch(answer) or CODE.fullmatch(answer):
        return any(_plain(boxed) == _plain(answer) for boxed in BOXED.findall(given)[-1:])
    wanted, found = read_quantity(answer), read_quantity(given)
    if wanted and wanted.is_exact:
        if found and not (found.is_exact and found.agrees_in_unit(wanted)):
            return False
        answer = wanted.number
    if found and found.is_exact:
        return _equal_in_value(f"${_plain_number(found.number)}$", answer)
    return _equal_in_value(given if marked is None else _as_latex(given), answer, any_order)


def _equal_in_value(given: str, answer: str, any_order: bool = False) -> bool:
    """Return whether math-verify finds the two expressions equal."""
    from math_verify import parse, verify
    from sympy import FiniteSet

    # math-verify's time limit is an alarm signal, which only the main thread can have. What it uses in its place
    # on Windows fails, and every answer would count as wrong.
    has_alarm = os.name == "posix" and threading.current_thread() is threading.main_thread()
    seconds = CHECK_SECONDS if has_alarm else None
    wanted, found = (parse(text, parsing_timeout=seconds) for text in (_as_latex(_plain_number(answer)), given))
    is_list = "," in answer and not re.search(r"\\\{|^\$?\{|\\pm|=", answer)
    if is_list and not any_order and wanted and isinstance(wanted[0], FiniteSet):
        wanted = parse(f"$({answer.strip('$')})$", parsing_timeout=seconds)
    return bool(verify(wanted, found, timeout_seconds=seconds))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


def _plain_number(text: str) -> str:
    """Respell the numbers that math-verify misreads: it takes the e of 1e-05 for Euler's number."""
    if re.fullmatch(r"-?\d+(\.\d+)?e[-+]?\d{1,3}", text):
        return format(Decimal(text), "f")
    return "".join(text.split()) if SPACED_THOUSANDS.fullmatch(text) else text


def _as_latex(text: str) -> str:
    return text if "$" in text or "\\boxed" in text else f"${text}$"
