"""Whether a reply gives the right answer: as text, as a quantity or as mathematics."""

import os
import re
import threading
from decimal import Decimal

from reflectrl.finetuning.tasks.protocol import tagged
from reflectrl.finetuning.tasks.quantities import read_quantity

CHECK_SECONDS = 5
# Read as mathematics, "dog" would equal "god", and 2024-01-02 would equal 2024-02-01.
WORDS = re.compile(r"(?=.*[^\W\d]\w)[^\W\d][^\\$=+*/^]*", re.DOTALL)
CODE = re.compile(r"\d+([-:\s]\d+)+|\d+([./]\d+){2,}")
BOXED = re.compile(r"\\boxed\{(?:\\text\w*\{)?([^{}]*)\}")
EMPHASIS = re.compile(r"(\*\*|`)(.+)\1\.?", re.DOTALL)
SPACED_THOUSANDS = re.compile(r"[-\u2212]?\d{1,3}(\s\d{3})+(\.\d+)?")


def is_correct(reply: str, answer: str) -> bool:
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
    return _equal_in_value(given if marked is None else _as_latex(given), answer)


def _equal_in_value(given: str, answer: str) -> bool:
    from math_verify import parse, verify

    # math-verify's time limit is an alarm signal, which only the main thread can have. What it uses in its place
    # on Windows fails, and every answer would count as wrong.
    has_alarm = os.name == "posix" and threading.current_thread() is threading.main_thread()
    seconds = CHECK_SECONDS if has_alarm else None
    wanted, found = (parse(text, parsing_timeout=seconds) for text in (_as_latex(_plain_number(answer)), given))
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
