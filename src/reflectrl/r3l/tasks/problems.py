"""The user's own problems and answers, from JSON lines or CSV, checked with math-verify."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import count
from logging import getLogger
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from reflectrl.base.csv_tables import MAX_TABLE_BYTES, plain_name, read_table
from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.files import read_text
from reflectrl.models.chat import encodable
from reflectrl.r3l.tasks.answers import is_correct
from reflectrl.r3l.tasks.protocol import tagged
from reflectrl.runs.run import fingerprint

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
