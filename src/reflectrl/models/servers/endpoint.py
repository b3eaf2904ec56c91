"""HTTP requests to a model's server, with a bounded number of retries.

`RULES` says what to do about each error that servers are known to send.
"""

import json
import math
import os
import re
import time
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from itertools import count
from logging import getLogger
from typing import Any

from reflectrl.base.errors import InputError, RunError
from reflectrl.models.settings import check_url

MAX_READ_CHARACTERS = 10_000


class Action(Enum):
    """What to do about an error from the server."""

    WAIT = auto()  # send the same again after a pause
    SKIP = auto()  # this prompt or this draw failed, not the server: count an empty reply
    CUT_OFF = auto()  # count a reply that used up its cap
    LOWER_CAP = auto()  # ask for a shorter reply
    SIMPLIFY = auto()  # rename or leave out a part of the request
    STOP = auto()


@dataclass(frozen=True)
class Rule:
    """An `Action` for the errors that have one of these statuses and whose body matches `words`."""

    statuses: Container[int]
    words: str  # a regular expression that is sought in the body, ignoring case
    action: Action
    remedy: str = "Check the name of the model and its settings."  # told to the user if the action is no cure
    images: int = 0  # the rule applies only to a request with at least this many images


ANY, INVALID, BROKEN = range(1000), (400, 422), range(500, 600)
_CAP, _HIGH = r"max_(completion_|new_)?tokens", r"(too large|at most|less than|exceed|maximum|range)"
_KEY = "Put a valid key in {key}."
_CREDIT = "Check the account's credit."
_ALLOWANCE = "Raise the account's limit, or start a new run with a lower --context-tokens or --reply-tokens."
_CONTEXT = "Give the server a longer context, or start a new run with a lower --context-tokens."
_FEWER_IMAGES = "Let the server take {images} images in a prompt, or start a run with fewer --rollouts."
_NO_IMAGES = "This model seems not to read images. Choose one that does, or start a new run with --evidence text."

# The first rule that fits decides. Those whose answers quote the prompt or the reply come first.
RULES = (
    Rule(ANY, r"content_filter|content_policy|invalid_prompt", Action.SKIP),  # OpenAI, Azure
    Rule(ANY, r"requires moderation|flagged", Action.SKIP),  # OpenRouter, with 403
    Rule(ANY, r"error parsing tool call|token repeat limit", Action.SKIP),  # Ollama, with 500
    Rule(ANY, r"could not finish the message", Action.CUT_OFF),  # OpenAI, Azure
    Rule((401,), r"", Action.STOP, _KEY),
    Rule((400, 403), r"api[ _-]?key", Action.STOP, _KEY),  # Gemini
    Rule((403,), r"", Action.STOP, "Check that the key in {key} may use this model, and from this country."),
    Rule((402,), r"", Action.STOP, _CREDIT),
    Rule(ANY, r"insufficient_quota", Action.STOP, _CREDIT),  # OpenAI, with 429
    Rule((413, 429), r"too large.*(per min|TPM)", Action.LOWER_CAP, _ALLOWANCE),  # Groq and OpenAI count the cap
    Rule(INVALID, r"you requested.*(output|completion)", Action.LOWER_CAP, _CONTEXT),  # vLLM, OpenAI, OpenRouter
    Rule(INVALID, rf"{_CAP}.*{_HIGH}|{_HIGH}.*{_CAP}", Action.LOWER_CAP, _CONTEXT),
    Rule(INVALID, r"context[ _](length|size|window)|prompt is too long|input length", Action.STOP, _CONTEXT),
    Rule((413,), r"", Action.STOP, _CONTEXT),
    Rule(INVALID, r"at most [1-9]\d* image|too many images", Action.STOP, _FEWER_IMAGES, images=2),
    Rule(INVALID, r"image|multi-?modal|vision", Action.STOP, _NO_IMAGES, images=1),
    Rule((500,), r"(image|multi-?modal).*not supported", Action.STOP, _NO_IMAGES, images=1),  # llama.cpp
    Rule((500,), r"not supported", Action.SIMPLIFY),  # llama.cpp
    Rule(INVALID, r"", Action.SIMPLIFY),
    Rule((408, 409, 429, *BROKEN), r"", Action.WAIT),
    Rule(ANY, r"", Action.STOP, "{unknown_model}"),
)
# Gemini sends no Retry-After, and gives the wait in the body.
_STATED_WAIT = re.compile(r"(?:retryDelay\W{1,8}|(?:retry|try again) in )(\d{1,9}(?:\.\d+)?)s", re.IGNORECASE)


class Refusal(Exception):
    """An HTTP error from the server, with its status and body."""

    def __init__(self, status: int, body: str, retry_after: str = "") -> None:
        with suppress(ValueError, RecursionError):  # undoes escapes, behind which a key could hide
            body = json.dumps(json.loads(body), ensure_ascii=False)
        self.status, self.text, self._retry_after = status, body, retry_after

    def rule(self, images: int = 0) -> Rule:
        """Return the first of `RULES` that fits this error, for a request with that many images."""
        return next(
            rule
            for rule in RULES
            if self.status in rule.statuses
            and images >= rule.images
            and re.search(rule.words, self.text[:MAX_READ_CHARACTERS], re.IGNORECASE | re.DOTALL)
        )

    @property
    def pause(self) -> float | None:
        """The seconds that the server asks us to wait, if it says."""
        with suppress(ValueError):
            if math.isfinite(seconds := float(self._retry_after)):
                return max(seconds, 0)
        with suppress(ValueError):
            return max(parsedate_to_datetime(self._retry_after).timestamp() - time.time(), 0)
        stated = _STATED_WAIT.search(self.text)
        return float(stated[1]) + 1 if stated else None  # it may be rounded down


DEFAULT_TIMEOUT_SECONDS = 300
MAX_TRIES = 6
FEWER_TRIES = 3  # the tries after timeouts, which are slow, and for a server that has never answered
FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 120
PROBE_SECONDS = 5
MAX_BODY_BYTES = 20_000_000
SHORTEST_KEY = 8  # anything shorter is a placeholder, and hiding it would garble replies
_log = getLogger(__name__)


class NoAnswer(Exception):
    """The connection failed, or what came over it is not an answer."""


@dataclass
class Endpoint:
    """A server's address, its timeout, and the key that is read from the environment variable `key_variable`."""

    url: str
    key_variable: str
    timeout: float
    key: str = field(init=False, repr=False)
    _has_answered: bool = False

    def __post_init__(self) -> None:
        try:
            self.url = check_url(self.url).rstrip("/")
        except ValueError as error:
            raise InputError(f"Bad server address in the environment: {error}.") from None
        self.key = os.environ.get(self.key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError(f"{self.key_variable} holds characters that no key has. Copy the key again.")

    def require_key(self) -> None:
        if not self.key:
            raise InputError(f"{self.key_variable} is not set. Put the key for {self.url} in it.")

    def hide_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= SHORTEST_KEY else text

    def describe(self, failure: Exception) -> str:
        """Describe a failure on one line, with the key hidden."""
        if isinstance(failure, TimeoutError):
            return f"no reply within {self.timeout:g} s"
        text = f"HTTP {failure.status}: {failure.text}" if isinstance(failure, Refusal) else str(failure)
        return " ".join(self.hide_key(text).split())[:400].rstrip(".")

    def send_with_retries(self, send: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Call `send` until it answers or the tries run out. A refusal that waiting cannot cure is raised at once."""
        for tries in count(1):
            try:
                answer = send()
            except (Refusal, NoAnswer, TimeoutError) as failure:
                if isinstance(failure, Refusal) and failure.rule().action is not Action.WAIT:
                    raise
                time.sleep(self._pause_after(failure, tries))
            else:
                break
        self._has_answered = True
        return answer

    def _pause_after(self, failure: Exception, tries: int) -> float:
        """Return the seconds to wait before the next try, or raise `RunError` if there is to be none."""
        pause = FIRST_PAUSE_SECONDS * 2.0 ** (tries - 1)
        if isinstance(failure, Refusal):
            limit, remedy = MAX_TRIES, "Wait until it recovers."
            pause = pause if failure.pause is None else failure.pause
        elif isinstance(failure, TimeoutError):
            limit, remedy = FEWER_TRIES, "Raise --timeout."
        else:
            limit, remedy = MAX_TRIES if self._has_answered else FEWER_TRIES, "Start it, or correct --base-url."
        cause = self.describe(failure)
        if pause > MAX_PAUSE_SECONDS:
            raise RunError(f"The server at {self.url} asks for a pause of {pause:,.0f} s ({cause}). {remedy}") from None
        if tries >= limit:
            raise RunError(f"The server at {self.url} failed {tries} times ({cause}). {remedy}") from None
        if tries == 1 or pause > 5:
            _log.warning("The server at %s failed (%s). Trying again in %g s.", self.url, cause, round(pause, 1))
        return pause

    def fetch(self, path: str, body: dict[str, Any] | None, timeout: float) -> dict[str, Any]:
        """POST `body`, or GET without one, and return the JSON answer."""
        import httpx2

        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        deadline = time.monotonic() + timeout
        try:
            with httpx2.stream(
                "POST" if body else "GET", self.url + path, json=body, headers=headers, timeout=timeout
            ) as response:
                content = read_body(response.iter_bytes(), deadline)
        except httpx2.TimeoutException:
            raise TimeoutError from None
        except httpx2.HTTPError as error:
            raise NoAnswer(str(error)) from None
        if not response.is_success:
            raise Refusal(response.status_code, content, response.headers.get("retry-after", ""))
        return parse_body(content)

    def probe(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Make one quick request for facts about the model. Return an empty dict if it fails."""
        try:
            return self.fetch(path, body, min(PROBE_SECONDS, self.timeout))
        except (Refusal, NoAnswer, TimeoutError):
            return {}


def read_body(chunks: Iterable[bytes], deadline: float) -> str:
    """Read a response by a deadline. A client's own timeout is for each read, so a trickling server never meets it."""
    body = bytearray()
    for chunk in chunks:
        body += chunk
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(body) > MAX_BODY_BYTES:
            raise NoAnswer(f"its answer is over the limit of {MAX_BODY_BYTES:,} bytes")
    return body.decode(errors="replace")


def parse_body(body: str) -> dict[str, Any]:
    """Return the JSON object in a response. Raise `Refusal` if it reports an error, or `NoAnswer` if there is none."""
    with suppress(ValueError, RecursionError):
        if isinstance(answer := json.loads(body), dict):
            if answer.get("error"):  # gateways report an upstream failure with status 200
                raise Refusal(502, body)
            return answer
    raise NoAnswer("its answer is not a JSON object")
