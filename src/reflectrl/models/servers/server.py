"""What a call to any server goes through: sizing, giving way to refusals, and checking the answer."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from logging import getLogger
from typing import Any

from reflectrl.errors import RunError
from reflectrl.models.chat import Reply, Request
from reflectrl.models.servers.dialect import FEWEST_REPLY_TOKENS, Dialect
from reflectrl.models.servers.endpoint import Endpoint, Refusal
from reflectrl.models.settings import ModelSettings
from reflectrl.models.tokens import estimate_tokens

DEFAULT_CONTEXT_TOKENS = 16_384
ANSWER_TOKENS = 1_024
THINKING_TOKENS = 8_192
# The estimate errs high, but never by this much: below it, the server has dropped part of the prompt.
TRUNCATED_SHARE, TRUNCATED_FROM_TOKENS = 0.45, 2_000
_OVERFLOW = re.compile(r"context[ _](length|size|window)|prompt is too long|input length", re.IGNORECASE)
_FILTERED = re.compile(r"content_filter|content_policy|invalid_prompt")
_IMAGES = re.compile(r"image|multi-?modal|vision", re.IGNORECASE)
_IMAGE_LIMIT = re.compile(r"at most [1-9]\d* image|too many images", re.IGNORECASE)
_log = getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """A server's fields as it sent them, any of which may be missing or of the wrong type."""

    text: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    cut_off: bool = False


class ServerModel(ABC):
    embedded = False
    unknown_model_remedy: str

    def __init__(self, name: str, endpoint: Endpoint, settings: ModelSettings, dialect: Dialect) -> None:
        self.name, self.endpoint, self.settings, self.dialect = name, endpoint, settings, dialect
        self._warned = False

    @abstractmethod
    def probe(self) -> tuple[int | None, bool | None]:
        """The context size and whether the model sees images, as far as the server tells."""

    @abstractmethod
    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]: ...

    @abstractmethod
    def send(self, body: dict[str, Any]) -> dict[str, Any]:
        """One try. Raises `Refusal`, `NoAnswer` or `TimeoutError`."""

    @abstractmethod
    def read(self, answer: dict[str, Any]) -> Answer: ...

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
        estimate = sum(estimate_tokens(message["content"]) for message in request.messages)
        while True:  # ends, because a dialect has only so much to give up
            schema = self.dialect.schema(request.json_schema)
            max_tokens = self._reply_room(request, estimate)
            body = self.body(request, schema, max_tokens)
            try:
                return self._reply(self.read(self.endpoint.persist(partial(self.send, body))), estimate)
            except Refusal as refusal:
                if _FILTERED.search(refusal.text):  # about this prompt, not the server: it costs one call
                    return Reply("", estimate, 0)
                remedy = self._remedy(refusal, request)
                sent = {*body, *body.get("options", ())}
                change = None if remedy else self.dialect.give_way(refusal.text, sent, max_tokens, schema is not None)
                cause = f"The server at {self.endpoint.url} refused the request ({self.endpoint.describe(refusal)})."
                if change is None:
                    raise RunError(f"{cause} {remedy or 'Check the name of the model and its settings.'}") from None
                _log.warning("%s From now on, %s.", cause, change)

    def _reply_room(self, request: Request, prompt_tokens: int) -> int:
        answer = request.max_tokens or ANSWER_TOKENS + (8 * request.vector.size if request.vector else 0)
        left = max(self.context_tokens - prompt_tokens, FEWEST_REPLY_TOKENS)
        room = self.settings.reply_tokens or min(answer + THINKING_TOKENS, left)
        return min(room, self.dialect.token_ceiling or room)

    def _remedy(self, refusal: Refusal, request: Request) -> str | None:
        """What only the user can put right."""
        if refusal.status in (401, 403) or re.search(r"api[ _-]?key", refusal.text, re.IGNORECASE):
            return f"Put a valid key in {self.endpoint.key_variable}."
        if refusal.status in (402, 429):
            return "Check the account's credit."
        if refusal.status not in (400, 413, 422, 500):
            return self.unknown_model_remedy
        if refusal.status == 413 or (_OVERFLOW.search(refusal.text) and self.dialect.token_field not in refusal.text):
            return "Give the server a longer context, or start a new run with a lower --context-tokens."
        if len(request.images) > 1 and _IMAGE_LIMIT.search(refusal.text):
            return (
                f"Let the server take {len(request.images)} images in a prompt, or start a run with fewer --rollouts."
            )
        if request.images and _IMAGES.search(refusal.text):
            return "This model seems not to read images. Choose one that does, or start a new run with --evidence text."
        return None

    def _reply(self, answer: Answer, estimate: int) -> Reply:
        text = self.endpoint.hide_key(answer.text) if isinstance(answer.text, str) else ""
        prompt_tokens = positive(answer.prompt_tokens) or estimate
        if estimate > TRUNCATED_FROM_TOKENS and prompt_tokens < TRUNCATED_SHARE * estimate and not self._warned:
            self._warned = True
            _log.warning(
                "The server counted %d tokens in a prompt of about %d, so it probably dropped part of it. Give it a "
                "longer context (for Ollama, use --model ollama:NAME), or lower --context-tokens.",
                *(prompt_tokens, estimate),
            )
        return Reply(text, prompt_tokens, positive(answer.completion_tokens) or estimate_tokens(text), answer.cut_off)


def positive(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 2**31 else None


def dig(value: Any, *path: str | int) -> Any:
    """`value[path[0]][path[1]]...`, or None where a server left something out."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value
