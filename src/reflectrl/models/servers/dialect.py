"""Servers differ in what they accept. This starts with everything, and remembers what one of them refused."""

from dataclasses import dataclass, field
from typing import Any

_BOUNDS = frozenset(
    {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
)
_OPTIONAL = ("temperature", "seed", "reasoning_effort", "think")
_TOKEN_FIELDS = ("max_tokens", "max_completion_tokens")
FEWEST_REPLY_TOKENS = 256


@dataclass
class Dialect:
    token_field: str = "max_tokens"  # neither name works everywhere
    dropped: set[str] = field(default_factory=set)
    schema_refusals: int = 0
    _renamed: bool = False
    _lowered_caps: list[tuple[int, int]] = field(default_factory=list)  # each with its prompt's size

    def schema(self, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        """The whole schema, then the schema without bounds, then none."""
        return (schema, _unbounded(schema), None)[self.schema_refusals]

    def options(self, **options: Any) -> dict[str, Any]:
        """Those that are set and were not refused."""
        return {name: value for name, value in options.items() if value is not None and name not in self.dropped}

    def cap(self, prompt_tokens: int, wanted: int) -> int:
        """Servers count the prompt and the cap together, so a much shorter prompt is not held to a long one's cap."""
        return min([wanted, *(cap for prompt, cap in self._lowered_caps if prompt_tokens >= prompt / 2)])

    def lower_cap(self, prompt_tokens: int, refused: int) -> str | None:
        """Halve the cap and say so, or return None when no reply would fit."""
        if refused <= FEWEST_REPLY_TOKENS:
            return None
        cap = max(refused // 2, FEWEST_REPLY_TOKENS)
        self._lowered_caps.append((prompt_tokens, cap))
        return f"asking for at most {cap} tokens"

    def simplify(self, complaint: str, sent: set[str], sent_schema: bool) -> str | None:
        """Change one thing after a refusal and say what, or return None when nothing is left to change."""
        complaint = complaint.lower()
        if self.token_field in complaint and self.token_field in _TOKEN_FIELDS and not self._renamed:
            self._renamed = True
            self.token_field = _TOKEN_FIELDS[self.token_field == _TOKEN_FIELDS[0]]
            return f"sending {self.token_field}"
        optional = [name for name in _OPTIONAL if name in sent]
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
