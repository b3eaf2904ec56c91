"""Servers differ in what they accept. This starts with everything, and remembers what one of them refused."""

import re
from dataclasses import dataclass, field
from typing import Any

_BOUNDS = frozenset(
    {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
)
_OPTIONAL = ("temperature", "seed", "reasoning_effort", "think")
_TOKEN_FIELDS = ("max_tokens", "max_completion_tokens")
_TOO_LARGE = re.compile(r"too large|at most|less than|exceed|maximum|range")
FEWEST_REPLY_TOKENS = 256


@dataclass
class Dialect:
    token_field: str = "max_tokens"  # neither name works everywhere
    token_ceiling: int | None = None
    dropped: set[str] = field(default_factory=set)
    schema_refusals: int = 0
    _renamed: bool = False

    def schema(self, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        """The whole schema, then the schema without bounds, then none."""
        return (schema, _unbounded(schema), None)[self.schema_refusals]

    def options(self, **options: Any) -> dict[str, Any]:
        """Those that are set and were not refused."""
        return {name: value for name, value in options.items() if value is not None and name not in self.dropped}

    def give_way(self, complaint: str, sent: set[str], max_tokens: int, sent_schema: bool) -> str | None:
        """Change one thing after a refusal and say what, or return None when nothing is left to change."""
        complaint = complaint.lower()
        optional = [name for name in _OPTIONAL if name in sent]
        if self.token_field in complaint and self.token_field in _TOKEN_FIELDS:
            if _TOO_LARGE.search(complaint):
                if max_tokens > FEWEST_REPLY_TOKENS:
                    self.token_ceiling = max(max_tokens // 2, FEWEST_REPLY_TOKENS)
                    return f"asking for at most {self.token_ceiling} tokens"
            elif not self._renamed:
                self._renamed = True
                self.token_field = _TOKEN_FIELDS[self.token_field == _TOKEN_FIELDS[0]]
                return f"sending {self.token_field}"
        named = [name for name in optional if name in complaint]
        if sent_schema and not named:
            self.schema_refusals += 1
            return "leaving out " + ("the schema's bounds" if self.schema_refusals == 1 else "the schema")
        # The seed is the only option that nobody asked for, so it goes even if the server does not name it.
        if unwanted := named or [name for name in optional if name == "seed"]:
            self.dropped.add(unwanted[0])
            return f"leaving out {unwanted[0]}"
        return None


def _unbounded(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_unbounded(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: _unbounded(value) for key, value in schema.items() if key not in _BOUNDS or isinstance(value, dict)}
