"""What all servers share: sizing a request, dropping the options that are refused, and reading the streamed answer."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from logging import getLogger
from typing import Any, Self

from reflectrl.base.errors import RunError
from reflectrl.models.chat import Reply, Request, estimate_prompt, estimate_tokens
from reflectrl.models.endpoint import Action, Endpoint, Lost, Refusal, Rule, StreamError, Unreachable
from reflectrl.models.settings import ModelSettings

_BOUNDS = frozenset(
    {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
)
_TOKEN_FIELDS = ("max_tokens", "max_completion_tokens")
FEWEST_REPLY_TOKENS = 256


@dataclass
class Dialect:
    """The request options that one server accepts. It starts with all of them, and remembers what was refused."""

    token_field: str = "max_tokens"  # servers differ in what they call this field
    dropped: set[str] = field(default_factory=set)
    schema_refusals: int = 0
    sent: list[str] = field(default_factory=list)  # the options in the latest request
    _renamed: bool = False
    _lowered_caps: list[tuple[int, int]] = field(default_factory=list)  # each lowered cap, with its prompt's size

    def schema(self, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return the schema to send: all of it at first, without bounds after one refusal, and none after two."""
        return (schema, _unbounded(schema), None)[self.schema_refusals]

    def options(self, **options: Any) -> dict[str, Any]:
        """Return those of the options that are set and were not refused."""
        kept = {name: value for name, value in options.items() if value is not None and name not in self.dropped}
        self.sent += kept
        return kept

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

    def simplify(self, complaint: str, sent_schema: bool) -> str | None:
        """Change one option after a refusal and return a description of that, or None when nothing is left."""
        complaint = complaint.lower()
        if self.token_field in complaint and self.token_field in _TOKEN_FIELDS and not self._renamed:
            self._renamed = True
            self.token_field = _TOKEN_FIELDS[self.token_field == _TOKEN_FIELDS[0]]
            return f"sending {self.token_field}"
        named = [name for name in self.sent if re.search(rf"(?<![a-z]){name.replace('_', '.?')}", complaint)]
        if sent_schema and not named:
            self.schema_refusals += 1
            return "leaving out " + ("the schema's bounds" if self.schema_refusals == 1 else "the schema")
        # The user did not ask for these, so they are dropped even if the server's error does not name them.
        if unwanted := named or [name for name in self.sent if name in ("seed", "stream_options")]:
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
HOSTED_CONTEXT_TOKENS = 128_000
ANSWER_TOKENS = 1_024
THINKING_TOKENS = 25_000  # the least that OpenAI's guide to reasoning advises
MOST_DOUBLINGS = 2
# What an effort means to the models that take only a number of tokens to think in.
THINKING_BUDGETS = {"none": 0, "minimal": 1_024, "low": 1_024, "medium": 8_192, "high": 24_576}
# A stream with this many characters for each token of the cap, and this many more, comes from a server that ignores it.
RUNAWAY_CHARACTERS = 20, 10_000
# The estimate errs high, but never by this much: below it, the server has dropped part of the prompt.
TRUNCATED_SHARE, TRUNCATED_FROM_TOKENS = 0.45, 2_000
_log = getLogger(__name__)


@dataclass
class Answer:
    """What a server has streamed so far. Its token counts may be missing or of the wrong type."""

    text: str = ""
    thoughts: str = ""
    prompt_tokens: Any = None
    completion_tokens: Any = None
    is_whole: bool = False  # whether the server has said that the reply is over
    cut_off: bool = False
    filtered: bool = False
    waived_error: Any = None  # an error in the form in which OpenRouter reports those that it does not bill

    def add(self, text: Any = None, thoughts: Any = None) -> None:
        self.text += text if isinstance(text, str) else ""
        self.thoughts += thoughts if isinstance(thoughts, str) else ""


class ServerModel(ABC):
    """A model behind HTTP. A subclass translates requests and events for one API."""

    embedded = False
    unknown_model_remedy = "Check the name of the model, and any --base-url."

    def __init__(self, name: str, endpoint: Endpoint, settings: ModelSettings, dialect: Dialect) -> None:
        self.name, self.endpoint, self.settings, self.dialect = name, endpoint, settings, dialect
        self.model = name.partition(":")[2]
        self.cap = 0  # the most tokens that the latest request asked for
        self._noted: set[str] = set()
        self._losses: list[Lost] = []  # those since the last whole reply

    def fork(self) -> Self:
        """Return a copy for a request in another thread. It shares the connections, and what is known so far."""
        other = copy.copy(self)
        other.dialect, other._losses = copy.deepcopy(self.dialect), []
        return other

    def probe(self) -> tuple[int | None, bool | None]:
        """Return the context size and whether the model sees images, each None if the server does not tell."""
        return HOSTED_CONTEXT_TOKENS, None

    @abstractmethod
    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        """Return the fields of a request."""

    @abstractmethod
    def stream(self, body: dict[str, Any]) -> Generator[Any, None, None]:
        """Send the request once, and yield its events as JSON. Raise `Refusal`, `Lost` or `Unreachable`."""

    @abstractmethod
    def read(self, event: Any, answer: Answer) -> None:
        """Add what one event says to the answer."""

    def simplify(self, complaint: str, sent_schema: bool) -> str | None:
        """Change the next request after a refusal and return a description of that, or None when nothing is left."""
        return self.dialect.simplify(complaint, sent_schema)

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
        """Return the reply to a request, simplifying the request each time the server refuses it.

        At most one request that may be billed is sent. If it is lost, the reply says so, and the caller may ask again.
        """
        if self._losses:
            self.endpoint.pause_after(self._losses[-1], len(self._losses))
        estimate = estimate_prompt(request)
        while True:  # this ends, because there are only so many parts of a request to drop
            self.dialect.sent.clear()
            schema = self.dialect.schema(request.json_schema)
            self.cap = self.dialect.cap(estimate, self._reply_room(request, estimate))
            try:
                return self._send(self.body(request, schema, self.cap), estimate)
            except Refusal as refusal:
                rule, change = refusal.rule(len(request.images)), None
                cause = f"The server at {self.endpoint.url} refused the request ({self.endpoint.describe(refusal)})."
                match rule.action:
                    case Action.SKIP:
                        self.note_once(rule.words, f"{cause} This counts as an empty reply.")
                        return Reply("", estimate, 0)
                    case Action.CUT_OFF:
                        return Reply("", estimate, self.cap, cut_off=True)
                    case Action.LOWER_CAP:
                        change = self.dialect.lower_cap(estimate, self.cap)
                    case Action.SIMPLIFY:
                        change = self.simplify(refusal.text, bool(schema))
                if change is None:
                    raise RunError(f"{cause} {self._remedy(rule, request)}") from None
                _log.warning("%s From now on, %s.", cause, change)

    def note_once(self, topic: str, text: str) -> None:
        """Log a warning, unless one on this topic was logged before."""
        if topic not in self._noted:
            self._noted.add(topic)
            _log.warning(text)

    def _send(self, body: dict[str, Any], estimate: int) -> Reply:
        """Send a request, and again after each failure that costs nothing. Raise a refusal that waiting cannot cure."""
        for tries in count(1):
            answer = Answer()
            try:
                self._receive(body, answer)
                break
            except Unreachable as failure:
                self.endpoint.pause_after(failure, tries)
            except Lost as failure:
                return self._lost(failure, Reply("", estimate, self.cap))  # the model may have gone on to its cap
            except Refusal as refusal:
                action = refusal.rule().action
                if action is Action.LOST:
                    return self._lost(Lost(refusal), Reply("", estimate, self.cap))
                broke_off = isinstance(refusal, StreamError) and refusal.status >= 500 and action is Action.WAIT
                if broke_off or answer.text or answer.thoughts:
                    spent = replace(self._reply(answer, estimate), text="", counts=not answer.waived_error)
                    return spent if action is Action.SKIP else self._lost(Lost(refusal), spent)
                if action is not Action.WAIT:
                    raise
                self.endpoint.pause_after(refusal, tries)
        self.endpoint.has_answered, self._losses = True, []
        return self._reply(answer, estimate)

    def _receive(self, body: dict[str, Any], answer: Answer) -> None:
        """Read the whole stream into `answer`, or raise. What was read before a failure stays there."""
        with closing(self.stream(body)) as events:
            for event in events:
                self.read(event, answer)
                if error := answer.waived_error or get_nested(event, "error"):
                    raise StreamError(error)
                if len(answer.text) + len(answer.thoughts) > RUNAWAY_CHARACTERS[0] * self.cap + RUNAWAY_CHARACTERS[1]:
                    answer.cut_off = True
                    return
        if not answer.is_whole:
            raise Lost("its stream ended before the reply did")

    def _lost(self, failure: Lost, spent: Reply) -> Reply:
        """Return the reply that stands for a lost request, with the tokens that may be billed for it."""
        self._losses.append(failure)
        cause = f"The server at {self.endpoint.url} gave no whole reply ({self.endpoint.describe(failure)})."
        tokens = spent.prompt_tokens + spent.completion_tokens
        _log.warning("%s It may bill the request, so %s tokens count against the budget.", cause, f"{tokens:,}")
        return replace(spent, cut_off=False, failure=f"{cause} {failure.remedy}")

    def _reply_room(self, request: Request, prompt_tokens: int) -> int:
        """Return the cap on a reply: the answer and room to think, which doubles after a cut-off."""
        answer = request.max_tokens or ANSWER_TOKENS + (8 * request.vector.size if request.vector else 0)
        wanted = answer + THINKING_TOKENS * 2 ** min(request.cut_offs, MOST_DOUBLINGS)
        # A context size that we only guessed does not hold back a model that needs more.
        if self.settings.context_tokens or self._probed[0] or not request.cut_offs:
            wanted = min(wanted, max(self.context_tokens - prompt_tokens, FEWEST_REPLY_TOKENS))
        return self.settings.reply_tokens or wanted

    def _remedy(self, rule: Rule, request: Request) -> str:
        key, images = self.endpoint.key_remedy, len(request.images)
        return rule.remedy.format(key=key, images=images, unknown_model=self.unknown_model_remedy)

    def _reply(self, answer: Answer, estimate: int) -> Reply:
        text = "" if answer.filtered else self.endpoint.hide_key(answer.text)
        prompt_tokens = positive_int(answer.prompt_tokens) or estimate
        if estimate > TRUNCATED_FROM_TOKENS and prompt_tokens < TRUNCATED_SHARE * estimate:
            self.note_once(
                "truncation",
                f"The server counted {prompt_tokens} tokens in a prompt of about {estimate}, so it probably dropped "
                "part of it. Give it a longer context (for Ollama, use --model ollama:NAME), or lower "
                "--context-tokens.",
            )
        written = positive_int(answer.completion_tokens) or estimate_tokens(answer.thoughts + answer.text)
        return Reply(text, prompt_tokens, written, answer.cut_off)


def split_system(request: Request) -> tuple[str, list[dict[str, Any]]]:
    """Return the system prompt and copies of the other messages, for the APIs that take them apart."""
    system = "\n\n".join(each["content"] for each in request.messages if each["role"] == "system")
    return system, [dict(each) for each in request.messages if each["role"] != "system"]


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
