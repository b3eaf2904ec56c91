"""What all servers share: sizing a request, dropping the options that are refused, and checking the answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, partial
from logging import getLogger
from typing import Any

from reflectrl.base.errors import RunError
from reflectrl.models.chat import Reply, Request, estimate_prompt, estimate_tokens
from reflectrl.models.servers.endpoint import Action, Endpoint, Refusal, Rule
from reflectrl.models.settings import ModelSettings

_BOUNDS = frozenset(
    {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
)
_OPTIONAL = ("temperature", "seed", "reasoning_effort", "think")
_TOKEN_FIELDS = ("max_tokens", "max_completion_tokens")
FEWEST_REPLY_TOKENS = 256


@dataclass
class Dialect:
    """The request options that one server accepts. It starts with all of them, and remembers what was refused."""

    token_field: str = "max_tokens"  # servers differ in what they call this field
    dropped: set[str] = field(default_factory=set)
    schema_refusals: int = 0
    _renamed: bool = False
    _lowered_caps: list[tuple[int, int]] = field(default_factory=list)  # each lowered cap, with its prompt's size

    def schema(self, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return the schema to send: all of it at first, without bounds after one refusal, and none after two."""
        return (schema, _unbounded(schema), None)[self.schema_refusals]

    def options(self, **options: Any) -> dict[str, Any]:
        """Return those of the options that are set and were not refused."""
        return {name: value for name, value in options.items() if value is not None and name not in self.dropped}

    def cap(self, prompt_tokens: int, wanted: int) -> int:
        """Return the cap on a reply's tokens: `wanted`, or a lower one that an earlier refusal forced.

        Servers count the prompt and the cap together, so a much shorter prompt is not held to a long one's cap.
        """
        return min([wanted, *(cap for prompt, cap in self._lowered_caps if prompt_tokens >= prompt / 2)])

    def lower_cap(self, prompt_tokens: int, refused: int) -> str | None:
        """Halve the cap and return a description of that, or return None when no reply would fit."""
        if refused <= FEWEST_REPLY_TOKENS:
            return None
        cap = max(refused // 2, FEWEST_REPLY_TOKENS)
        self._lowered_caps.append((prompt_tokens, cap))
        return f"asking for at most {cap} tokens"

    def simplify(self, complaint: str, sent: set[str], sent_schema: bool) -> str | None:
        """Change one option after a refusal and return a description of that, or None when nothing is left."""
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
        # The user did not ask for the seed, so it is dropped even if the server's error does not name it.
        if unwanted := named or [name for name in optional if name == "seed"]:
            self.dropped.add(unwanted[0])
            return f"leaving out {unwanted[0]}"
        return None


def _unbounded(schema: Any) -> Any:
    """Return a JSON schema without its bounds on sizes and values."""
    if isinstance(schema, list):
        return [_unbounded(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: _unbounded(value) for key, value in schema.items() if key not in _BOUNDS or isinstance(value, dict)}


DEFAULT_CONTEXT_TOKENS = 16_384
ANSWER_TOKENS = 1_024
THINKING_TOKENS = 8_192
# The estimate errs high, but never by this much: below it, the server has dropped part of the prompt.
TRUNCATED_SHARE, TRUNCATED_FROM_TOKENS = 0.45, 2_000
_log = getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """A server's fields as it sent them, any of which may be missing or of the wrong type."""

    text: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    cut_off: bool = False


class ServerModel(ABC):
    """A model behind HTTP. A subclass translates requests and answers for one API."""

    embedded = False
    unknown_model_remedy: str

    def __init__(self, name: str, endpoint: Endpoint, settings: ModelSettings, dialect: Dialect) -> None:
        self.name, self.endpoint, self.settings, self.dialect = name, endpoint, settings, dialect
        self._noted: set[str] = set()

    @abstractmethod
    def probe(self) -> tuple[int | None, bool | None]:
        """Return the context size and whether the model sees images, each None if the server does not tell."""

    @abstractmethod
    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        """Return the JSON body of a request."""

    @abstractmethod
    def send(self, body: dict[str, Any]) -> dict[str, Any]:
        """Send the body once and return the answer. Raise `Refusal`, `NoAnswer` or `TimeoutError` if that fails."""

    @abstractmethod
    def read(self, answer: dict[str, Any]) -> Answer:
        """Pick the text and the token counts out of an answer."""

    @cached_property
    def _probed(self) -> tuple[int | None, bool | None]:
        return self.probe()

    @property
    def context_tokens(self) -> int:
        return self.settings.context_tokens or self._probed[0] or DEFAULT_CONTEXT_TOKENS

    @property
    def sees_images(self) -> bool:
        return self._probed[1] is not False

    def complete(self, request: Request) -> Reply:
        """Return the reply to a request, simplifying the request each time the server refuses it."""
        estimate = estimate_prompt(request)
        while True:  # this ends, because there are only so many parts of a request to drop
            schema = self.dialect.schema(request.json_schema)
            cap = self.dialect.cap(estimate, self._reply_room(request, estimate))
            body = self.body(request, schema, cap)
            try:
                return self._reply(self.read(self.endpoint.send_with_retries(partial(self.send, body))), estimate)
            except Refusal as refusal:
                rule, change = refusal.rule(len(request.images)), None
                cause = f"The server at {self.endpoint.url} refused the request ({self.endpoint.describe(refusal)})."
                match rule.action:
                    case Action.SKIP:
                        self.note_once(rule.words, f"{cause} This counts as an empty reply.")
                        return Reply("", estimate, 0)
                    case Action.CUT_OFF:
                        return Reply("", estimate, cap, cut_off=True)
                    case Action.LOWER_CAP:
                        change = self.dialect.lower_cap(estimate, cap)
                    case Action.SIMPLIFY:
                        change = self.dialect.simplify(refusal.text, {*body, *body.get("options", ())}, bool(schema))
                if change is None:
                    raise RunError(f"{cause} {self._remedy(rule, request)}") from None
                _log.warning("%s From now on, %s.", cause, change)

    def note_once(self, topic: str, text: str) -> None:
        """Log a warning, unless one on this topic was logged before."""
        if topic not in self._noted:
            self._noted.add(topic)
            _log.warning(text)

    def _reply_room(self, request: Request, prompt_tokens: int) -> int:
        answer = request.max_tokens or ANSWER_TOKENS + (8 * request.vector.size if request.vector else 0)
        left = max(self.context_tokens - prompt_tokens, FEWEST_REPLY_TOKENS)
        return self.settings.reply_tokens or min(answer + THINKING_TOKENS, left)

    def _remedy(self, rule: Rule, request: Request) -> str:
        key, images = self.endpoint.key_variable, len(request.images)
        return rule.remedy.format(key=key, images=images, unknown_model=self.unknown_model_remedy)

    def _reply(self, answer: Answer, estimate: int) -> Reply:
        text = self.endpoint.hide_key(answer.text) if isinstance(answer.text, str) else ""
        prompt_tokens = positive_int(answer.prompt_tokens) or estimate
        if estimate > TRUNCATED_FROM_TOKENS and prompt_tokens < TRUNCATED_SHARE * estimate:
            self.note_once(
                "truncation",
                f"The server counted {prompt_tokens} tokens in a prompt of about {estimate}, so it probably dropped "
                "part of it. Give it a longer context (for Ollama, use --model ollama:NAME), or lower "
                "--context-tokens.",
            )
        return Reply(
            text, prompt_tokens, positive_int(answer.completion_tokens) or estimate_tokens(text), answer.cut_off
        )


def positive_int(value: Any) -> int | None:
    """Return `value` if it is a plausible count, and None otherwise."""
    return value if type(value) is int and 0 < value < 2**31 else None


def get_nested(value: Any, *path: str | int) -> Any:
    """Return `value[path[0]][path[1]]...`, or None where a server left something out."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value
