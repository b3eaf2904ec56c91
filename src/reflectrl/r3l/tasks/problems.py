"""Makes a task of the user's own problems and answers, from JSON lines or CSV.

A reply is compared with the answer as text, as a quantity with a unit, or as mathematics through math-verify.
"""

import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import count
from logging import getLogger
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from reflectrl.base.csv_files import MAX_TABLE_BYTES, plain_name, read_table
from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.files import read_text
from reflectrl.models.chat import encodable
from reflectrl.r3l.tasks.protocol import tagged
from reflectrl.runs.run import fingerprint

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


PROBLEM_NAMES = ("problem", "question", "prompt", "input", "instruction")
CONTEXT_NAMES = re.compile(r"instruction|context|passage|background|input")
CHOICE_NAMES = re.compile(r"choices|options|(choice|option)_?[a-z\d]|[a-e]")
ANSWER_NAMES = ("answer", "final_answer", "ground_truth", "target", "output", "solution")
RULES = "Solve the problem. End your reply with the final answer, as in <answer>42</answer>."
MAX_HELDOUT = 500
SYSTEM = "System message"  # the key of a chat-style row's; no column has it, since their names are made lower-case
DECIMAL_COMMA = re.compile(r"[-\u2212]?(\d+|\d{1,3}([.\s]\d{3})+),\d+")

Problem = tuple[str, str]  # a question and its answer


def _csv_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    table = read_table(path, lambda name: name in PROBLEM_NAMES + ANSWER_NAMES, "the columns problem and answer")
    names = table.names
    for line, cells in table.rows():
        if table.separator == ";":  # as spreadsheets write where the decimal mark is a comma
            cells = [c.replace(".", "").replace(",", ".") if DECIMAL_COMMA.fullmatch(c) else c for c in cells]
        yield line, dict(zip(names, cells, strict=True))


def _json_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(read_text(path, MAX_TABLE_BYTES).split("\n"), 1):
        if not text.strip():
            continue
        try:
            # Numbers stay as they were written.
            record = {plain_name(k): v for k, v in json.loads(text, parse_int=str, parse_float=str).items()}
        except (ValueError, AttributeError, RecursionError):
            raise InputError(
                f'Line {line} of {path} is no JSON object. Write each line as {{"problem": "...", "answer": "..."}}'
            ) from None
        yield line, _without_chat(record, f"Line {line} of {path}")


def _without_chat(record: dict[str, Any], place: str) -> dict[str, Any]:
    """Return a chat-style row as a plain one. A last message of the assistant is its answer, unless it has another."""
    match record.get("reward_model"):
        case {"ground_truth": truth}:  # verl's layout
            record = {"ground_truth": truth} | record
    name = next((name for name in (*PROBLEM_NAMES, "messages") if name in record), "")
    if not isinstance(record.get(name), list):
        return record
    record, system, turns = dict(record), [], []
    for message in record.pop(name):
        match message:
            case {"role": str(role), "content": str(text)} if plain_name(role) == "system":
                system.append(text)
            case {"role": str(role), "content": str(text)} if plain_name(role) in ("user", "assistant"):
                turns.append((plain_name(role), text))
            case _:
                raise InputError(
                    f'{place} has a message that cannot be read. Write each as {{"role": "user", "content": "..."}}, '
                    "with the role system, user or assistant."
                )
    if turns and turns[-1][0] == "assistant":
        reply = turns.pop()[1]
        if not record.keys() & ANSWER_NAMES:
            record["answer"] = tagged(reply, "answer") or reply
    texts = [text if len(turns) == 1 else f"{role.capitalize()}: {text}" for role, text in turns]
    return record | {"problem": "\n\n".join(texts), SYSTEM: encodable("\n\n".join(system))}


READERS = {".jsonl": _json_records, ".ndjson": _json_records, ".csv": _csv_records, ".tsv": _csv_records}


def _shared_system_message(path: Path) -> str | None:
    """Return the system message that every row of a file has, if there is one."""
    messages = (record.get(SYSTEM) for _, record in READERS[path.suffix.lower()](path))
    first = next(messages, None)
    return first if first and all(message == first for message in messages) else None


def read_problems(path: Path, context: Sequence[str] | None = None, rules: str = RULES) -> list[Problem]:
    """Read (problem, answer) pairs from a file.

    `context` names the other columns that are shown with a problem. By default they are recognised by their names.
    A row's system message is shown before its problem, unless it is the `rules`.
    """
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} is no file of problems. Give one that ends in {', '.join(READERS)}.")
    problems = []
    records = list(READERS[path.suffix.lower()](path))
    if missing := [name for name in context or () if not any(plain_name(name) in record for _, record in records)]:
        raise InputError(f"{path} has no column '{missing[0]}'. Check the list of names under `context`.")
    counts_from_zero = any(record.get(name) == "0" for _, record in records for name in ANSWER_NAMES)
    for line, record in records:
        if record.get("instruction") and record.get("input") == "":  # Alpaca's layout
            del record["input"]
        problem, answer = (_field(record, names, f"Line {line} of {path}") for names in (PROBLEM_NAMES, ANSWER_NAMES))
        if not (answer := answer.rpartition("####")[2].strip()):  # GSM8K puts the answer after its working
            raise InputError(
                f"Line {line} of {path} has no answer after its ####. Add one. If a spreadsheet wrote #### for a "
                "number, widen its column and save again."
            )
        parts = _context(record, context, answer, first=0 if counts_from_zero else 1)
        before = [text for name, text in parts.items() if not CHOICE_NAMES.fullmatch(name)]
        if record.get(SYSTEM) not in (None, "", rules):
            before.insert(0, record[SYSTEM])
        after = [text for name, text in parts.items() if CHOICE_NAMES.fullmatch(name)]
        problems.append((encodable("\n".join([*before, problem, *after])), answer))
    if not problems:
        raise InputError(f"{path} holds no problems. Add one on each line, with its answer.")
    return problems


def _context(record: dict[str, Any], names: Sequence[str] | None, answer: str, first: int) -> dict[str, str]:
    """Return the text of each column that is shown with the problem. Choices are labelled as the answer names them."""
    if names is None:
        own = next(name for name in PROBLEM_NAMES if name in record)
        names = [
            name for name in record if name != own and (CONTEXT_NAMES.fullmatch(name) or CHOICE_NAMES.fullmatch(name))
        ]
        if sum(len(name) == 1 for name in names) == 1:  # a lone `a` is no list of choices, and may be the answer
            names = [name for name in names if len(name) > 1]
    parts = {}
    for name in map(plain_name, names):
        match record.get(name):
            case None | "":
                pass
            case {"label": list(labels), "text": list(texts)}:  # ARC, CommonsenseQA
                parts[name] = "\n".join(map("{}. {}".format, labels, texts))
            case list(choices) if name in ("choices", "options") and answer not in choices:
                marks = count(first) if answer.isdigit() else ascii_uppercase
                parts[name] = "\n".join(map("{}. {}".format, marks, choices))
            case value:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                parts[name] = f"{name.capitalize()}: {text}"
    return parts


def _field(record: dict[str, Any], names: Sequence[str], place: str) -> str:
    value = next((record[name] for name in names if name in record), None)
    if isinstance(value, bool):
        return json.dumps(value)
    if not (isinstance(value, str) and value.strip()):
        raise InputError(f"{place} has no {names[0]}. Give a text or a number under one of: {', '.join(names)}.")
    return encodable(value.strip())


class Problems:
    """A text task made from a file. Each turn is one attempt, and its feedback never reveals the answer."""

    max_turns = 1

    def __init__(
        self,
        path: Path,
        heldout: str | Sequence[str] | None = None,
        rules: str | None = None,
        context: Sequence[str] | None = None,
    ) -> None:
        require_extra("train", "math_verify")
        self.rules = (_shared_system_message(path) or RULES) if rules is None else rules
        context = [context] if isinstance(context, str) else context
        problems = read_problems(path, context, self.rules)
        if not heldout:
            # Split by a hash of the text, so that neither the seed nor the file's order changes a problem's side.
            by_text = dict(sorted(problems, key=lambda problem: fingerprint(problem[0])))
            sets = {"": list(by_text.items())[: min(max(len(by_text) // 5, 1), MAX_HELDOUT)]}
        else:
            files = [Path(file).expanduser() for file in ([heldout] if isinstance(heldout, str | Path) else heldout)]
            sets = {file.stem: read_problems(file, context, self.rules) for file in files}
            if len(sets) < len(files):
                raise InputError("Two `heldout` files have the same name, which is also their set's. Rename one.")
        self.heldout_problems = sets if len(sets) > 1 else next(iter(sets.values()))
        kept_out = {text for each in sets.values() for text, _ in each}
        self.train_problems = [problem for problem in problems if problem[0] not in kept_out]
        if not self.train_problems:
            raise InputError(f"Every problem of {path} is held out, so none is left to train on. Add more.")
        if heldout and (overlap := len(problems) - len(self.train_problems)):
            getLogger(__name__).warning("%d problems are also held out, and are left out of training.", overlap)

    def reset(self, problem: Problem) -> tuple[Problem, str]:
        return problem, problem[0]

    def step(self, state: Problem, reply: str) -> tuple[str, float, bool]:
        problem, answer = state
        return ("That is right.", 1.0, True) if is_correct(reply, answer, problem) else ("That is wrong.", 0.0, False)
