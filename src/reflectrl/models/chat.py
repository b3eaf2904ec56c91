"""What every language model looks like to a method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Message = dict[str, str]  # role and content
MAX_REASON_CHARACTERS = 1_500


@dataclass(frozen=True)
class VectorFormat:
    """Asks for `{"params": [...], "reason": "..."}`."""

    size: int
    low: float = -6.0
    high: float = 6.0
    decimals: int = 1
    choices: Sequence[int] | None = None  # a table's allowed entries; overrides the range
    tried: Sequence[Sequence[float]] = ()  # a constrained model never repeats one of these

    def schema(self) -> dict[str, Any]:
        """The JSON schema for a server. It leaves the range to the prompt, where it is advice and not a rule."""
        params: dict[str, Any] = {"type": "array", "items": {"type": "number"}}
        if self.choices is not None:
            params["items"] = {"type": "integer", "enum": [int(choice) for choice in self.choices]}
        params |= {"minItems": self.size, "maxItems": self.size}
        return {
            "type": "object",
            "properties": {"params": params, "reason": {"type": "string", "maxLength": MAX_REASON_CHARACTERS}},
            "required": ["params", "reason"],
            "additionalProperties": False,
        }


@dataclass(frozen=True)
class Request:
    """One call. The formats only constrain a model that can be constrained: describe them in the prompt too."""

    messages: Sequence[Message]
    images: Sequence[bytes] = ()  # PNG files, shown with the last message
    vector: VectorFormat | None = None
    schema: dict[str, Any] | None = None  # JSON schema
    grammar: str | None = None  # llguidance's Lark dialect; only the embedded model uses it
    max_tokens: int | None = None  # the answer's length; a server's model gets room to think on top
    temperature: float | None = None
    seed: int = 0

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return self.vector.schema() if self.vector else self.schema


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    completion_tokens: int
    cut_off: bool = False


def encodable(text: str) -> str:
    """Without lone surrogates, which JSON and undecodable file names can hold, and no tokenizer or file takes."""
    return text.encode(errors="replace").decode()


class BadReply(ValueError):
    """Raised by a reply's parser. The message goes back to the model, so it says what to fix."""


class ChatModel(Protocol):
    name: str
    embedded: bool  # small, slow and constrained: wants short prompts

    @property
    def context_tokens(self) -> int: ...

    @property
    def sees_images(self) -> bool: ...

    def complete(self, request: Request) -> Reply:
        """Raise `RunError` once bounded retries have failed."""
        ...
