"""Reading what a model wrote. Every fault is a `BadReply` whose message tells the model what to fix."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from reflectrl.models.chat import BadReply, VectorFormat, encodable

MAX_JSON_STARTS = 200  # opening braces tried in one reply; keeps reading linear in its length

_THOUGHT_END = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]|<\|channel\|>final<\|message\|>", re.IGNORECASE)
_THOUGHT_START = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]|<\|channel\|>analysis", re.IGNORECASE)
_OBJECT_START = re.compile(r'\{\s*"')
_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)"
_INDEXED = re.compile(rf"params\\?\[ ?(\d{{1,9}}) ?\\?\][*`\"]{{0,3}} ?[:=][ \t*`]{{0,8}}({_NUMBER})", re.IGNORECASE)
_LISTED = re.compile(r"params[\"'*`]{0,3} ?[:=][\s*`]{0,20}\[([^\[\]]*)\]", re.IGNORECASE)
_REASON = re.compile(r"(?:reason|reasoning|explanation)[\"'*]{0,3} ?:(.*)", re.IGNORECASE | re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)  # models put real line breaks in strings


def strip_thoughts(text: str) -> str:
    """Keep only the answer. Some servers drop the opening tag, and a cut-off reply lacks the closing one."""
    return _THOUGHT_START.split(_THOUGHT_END.split(text)[-1], maxsplit=1)[0].strip()


def read_json(text: str) -> dict[str, Any]:
    """The last JSON object in `text`, which may stand in a code fence or in prose."""
    objects = list(_json_objects(text))
    if not objects:
        raise BadReply("The reply holds no valid JSON object. Answer with one JSON object.")
    return objects[-1]


def read_vector(text: str, form: VectorFormat) -> tuple[list[float], str]:
    """The parameters and the reason, from `{"params": [...], "reason": "..."}` or `params[0]: 1.5, ...`."""
    entries, reason = _find_vector(text, form.size)
    if len(entries) != form.size:
        raise BadReply(f'"params" has {len(entries)} numbers, but it needs exactly {form.size}.')
    values = [_finite(entry, index) for index, entry in enumerate(entries)]
    if form.choices is not None:
        for index, value in enumerate(values):
            if value not in form.choices:
                allowed = ", ".join(map(str, form.choices))
                raise BadReply(f"params[{index}] is {value:g}, but it must be one of: {allowed}.")
    return values, encodable(reason).strip()


def looks_unfinished(text: str) -> bool:
    """Whether the text stops inside a code block, a JSON object or a thought."""
    answer = strip_thoughts(text)
    return bool(text) and (not answer or answer.count("```") % 2 == 1 or answer.count("{") > answer.count("}"))


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    """The outermost objects, in order."""
    end = 0
    for brace in islice(_OBJECT_START.finditer(text), MAX_JSON_STARTS):
        if brace.start() >= end:
            try:
                found, end = _DECODER.raw_decode(text, brace.start())
            except (ValueError, RecursionError):
                continue
            yield found


def _find_vector(text: str, size: int) -> tuple[list[Any], str]:
    for answer in reversed(list(_json_objects(text))):
        fields = {key.lower(): value for key, value in answer.items()}
        if isinstance(params := fields.get("params"), list):
            if params and all(isinstance(row, list) for row in params):  # W written as a matrix
                params = [entry for row in params for entry in row]
            return params, str(fields.get("reason") or "")
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{NON-BREAKING HYPHEN}", "-")
    if listed := _LISTED.findall(text):  # not quite JSON: single quotes, a trailing comma, +1 or .5
        return listed[-1].replace(",", " ").split(), _loose_reason(_LISTED.sub("", text))
    if indexed := _INDEXED.findall(text):
        return _indexed_vector(indexed, size), _loose_reason(text)
    raise BadReply(f'The reply holds no parameters. Answer {{"params": [{size} numbers], "reason": "..."}}.')


def _indexed_vector(pairs: list[tuple[str, str]], size: int) -> list[str]:
    """The last full list. Prose before and after it may quote single entries, or an older vector."""
    runs: list[list[str]] = [[]]
    for index, value in pairs:
        if int(index) == 0:
            runs.append([value])
        elif int(index) == len(runs[-1]):
            runs[-1].append(value)
        else:
            runs.append([])
    if full := [run for run in runs if len(run) >= size]:
        return full[-1]
    by_index = {int(index): value for index, value in pairs}
    if len(pairs) == size and by_index.keys() == set(range(size)):
        return [by_index[index] for index in range(size)]
    raise BadReply(f"Give each of params[0] to params[{size - 1}] once, in order: exactly {size} numbers.")


def _loose_reason(text: str) -> str:
    if labelled := _REASON.search(text):
        return labelled[1].strip(" \n\"'*`}")
    prose = (line for line in text.splitlines() if re.search(r"[^\W\d]{2}", _INDEXED.sub("", line)))
    return "\n".join(line for line in prose if not line.startswith("```"))


def _finite(entry: Any, index: int) -> float:
    try:
        value = math.nan if isinstance(entry, bool) else float(entry)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise BadReply(f"params[{index}] is not a finite number. Write every entry as a plain number.")
    return value
