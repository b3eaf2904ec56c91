"""The formats of a request, as grammars in llguidance's Lark dialect."""

import json
import math
from typing import Any

from reflectrl.models.chat import VectorFormat

ANY_TEXT = r"start: /(?s:.*)/"
REST_OF_STRING = r'start: /[^"\\\x00-\x1f]+/ /"[},\n]{0,2}/'  # a tokeniser glues the quote to what follows
MAX_STRING_CHARACTERS = 200
MAX_ARRAY_ITEMS = 8
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def vector_grammar(form: VectorFormat) -> str:
    """Return the grammar of a vector reply up to `"reason":`, with `size` entries on the format's grid."""
    if form.choices is not None:
        number = "|".join(str(int(choice)) for choice in form.choices)
    else:
        low, high = grid_ends(form)
        signs = [("-", max(-high, 1), -low), ("", max(low, 0), high)]
        number = "|".join(
            sign + pattern for sign, least, most in signs for pattern in _magnitudes(least, most, form.decimals)
        )
    others = f'(", " NUMBER){{{form.size - 1}}}' if form.size > 1 else ""
    return f'start: "{{\\"params\\": [" NUMBER {others} "], \\"reason\\":"\nNUMBER: /{number}/'


def grid_ends(form: VectorFormat) -> tuple[int, int]:
    """Return the ends of the format's range as integers, in units of the last decimal place."""
    scale = 10**form.decimals
    low = math.ceil(round(form.low * scale, 6))
    return low, max(low, math.floor(round(form.high * scale, 6)))


def schema_grammar(schema: dict[str, Any]) -> str:
    """Return the grammar of one-line JSON that fits a schema. Strings and arrays get bounds, so that the reply ends."""
    return f"start: %json {json.dumps(_bounded(schema) | {'x-guidance': _LAYOUT})}"


def _bounded(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_bounded(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: value if key in ("const", "enum") else _bounded(value) for key, value in schema.items()}
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "string" in kinds and not schema.keys() & {"const", "enum"}:
        schema.setdefault("maxLength", max(MAX_STRING_CHARACTERS, schema.get("minLength", 0)))
    if "array" in kinds:
        schema.setdefault("maxItems", max(MAX_ARRAY_ITEMS, schema.get("minItems", 0)))
    if "object" in kinds and "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def _magnitudes(low: int, high: int, decimals: int) -> list[str]:
    """Return regular expressions that together match the decimals from low / 10^decimals to high / 10^decimals."""
    patterns = []
    while low <= high:
        free = 0  # trailing digits that can take any value
        while low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high and (low or free < decimals):
            free += 1
        digits = list(str(low).zfill(decimals + 1))
        digits[len(digits) - free :] = ["[0-9]"] * free
        if decimals:
            digits.insert(-decimals, r"\.")
        patterns.append("".join(digits))
        low += 10**free
    return patterns
