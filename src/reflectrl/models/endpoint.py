"""Reaches a model's server: its address and key, the ways in which a request fails, and the pauses between tries.

`RULES` says what to do about each error that servers are known to send. The SDKs' own retries are turned off, because
they repeat requests that may be billed without saying so.
"""

import json
import math
import os
import re
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from functools import cached_property
from logging import getLogger
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from reflectrl.base.errors import InputError, RunError
from reflectrl.models.settings import ModelSettings, check_url

if TYPE_CHECKING:
    import httpx2

MAX_READ_CHARACTERS = 10_000


class Action(Enum):
    """What to do about an error from the server."""

    WAIT = auto()  # send the same again after a pause
    SKIP = auto()  # this prompt or this draw failed, not the server: count an empty reply
    CUT_OFF = auto()  # count a reply that used up its cap
    LOST = auto()  # a gateway gave up waiting, and the model behind it may still bill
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
_CAP, _HIGH = r"max_?(completion|new|output)?_?tokens", r"(too large|at most|less than|exceed|maximum|range)"
OTHER_API = r"v1/responses|responses api|operation (does not work|is unsupported)"  # OpenAI, Azure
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
    Rule(range(400, 500), r"anthropic-workspace-id", Action.STOP, "Put your workspace's id in ANTHROPIC_WORKSPACE_ID."),
    Rule(range(300, 400), r"", Action.STOP, "It redirects, which could take a key elsewhere. Correct --base-url."),
    Rule((401,), r"", Action.STOP, "{key}"),
    Rule((400, 403), r"api[ _-]?key", Action.STOP, "{key}"),  # Gemini
    Rule((403,), r"", Action.STOP, "{key} Check that it may use this model, and from this country."),
    Rule((400, 404), OTHER_API, Action.SIMPLIFY),
    Rule((402,), r"", Action.STOP, _CREDIT),
    Rule(ANY, r"insufficient_quota|credit balance", Action.STOP, _CREDIT),  # OpenAI with 429, Anthropic with 400
    Rule((413, 429), r"too large.*(per min|TPM)", Action.LOWER_CAP, _ALLOWANCE),  # Groq and OpenAI count the cap
    Rule(INVALID, r"you requested.*(output|completion)", Action.LOWER_CAP, _CONTEXT),  # vLLM, OpenAI, OpenRouter
    Rule(INVALID, rf"{_CAP}.*{_HIGH}|{_HIGH}.*{_CAP}", Action.LOWER_CAP, _CONTEXT),
    Rule(INVALID, r"context[ _](length|size|window)|prompt is too long|input (length|token)", Action.STOP, _CONTEXT),
    Rule((413,), r"", Action.STOP, _CONTEXT),
    Rule(INVALID, r"at most [1-9]\d* image|too many images", Action.STOP, _FEWER_IMAGES, images=2),
    Rule(INVALID, r"image|multi-?modal|vision", Action.STOP, _NO_IMAGES, images=1),
    Rule((500,), r"(image|multi-?modal).*not supported", Action.STOP, _NO_IMAGES, images=1),  # llama.cpp
    Rule((500,), r"not supported", Action.SIMPLIFY),  # llama.cpp
    Rule(INVALID, r"", Action.SIMPLIFY),
    Rule((504, 520, 524), r"", Action.LOST),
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

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.text}"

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


class StreamError(Refusal):
    """An error that the server reports inside a response whose status was 200. Its own code gives the status."""

    def __init__(self, error: Any) -> None:
        text = json.dumps(error, default=str)
        if code := re.search(r'"code": "?([45]\d\d)\b', text):
            status = int(code[1])
        else:
            status = 429 if "rate_limit" in text else 400 if re.search("invalid_|context_length", text) else 502
        super().__init__(status, text)


class Unreachable(Exception):
    """The request reached no model: the connection was refused, or something else answered."""


class Lost(Exception):
    """The request was sent, but no whole reply came back. The server may bill it."""

    remedy = "Check the network, and any gateway's limit on the time of a request."


class Silence(Lost):
    """The server sent nothing for as long as the timeout."""

    remedy = "Raise --timeout."


@contextmanager
def sdk_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Raise an SDK's errors of these `kinds`, and those of its HTTP client, as one of the classes above."""
    import httpx2

    caught: tuple[type[Exception], ...] = (*kinds, httpx2.HTTPError, ValueError, RecursionError)
    try:
        yield
    except caught as error:
        cause = error.__cause__ if isinstance(error.__cause__, httpx2.HTTPError) else error
        response = getattr(error, "response", None)
        if isinstance(response, httpx2.Response) and not response.is_success:
            raise Refusal(response.status_code, response.text, response.headers.get("retry-after", "")) from None
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            raise Unreachable(str(cause)) from None
        if isinstance(cause, httpx2.TimeoutException):
            raise Silence("it fell silent") from None
        if isinstance(cause, kinds):
            raise StreamError(getattr(error, "body", None) or getattr(error, "details", None) or str(error)) from None
        raise Lost(str(cause)) from None


DEFAULT_TIMEOUT_SECONDS = 600
MAX_TRIES = 6
FEWER_TRIES = 3  # for requests that may be billed, and for a server that has never answered
FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 120
PROBE_SECONDS = 5
SHORTEST_KEY = 8  # anything shorter is a placeholder, and hiding it would garble replies
_log = getLogger(__name__)


@dataclass(frozen=True)
class Vendor:
    """The environment variable with a vendor's key, and the domains to which that key belongs."""

    key_variable: str
    domains: tuple[str, ...]

    def owns(self, url: str) -> bool:
        parts = urlsplit(url)
        return parts.scheme == "https" and any(f".{parts.hostname}".endswith(f".{each}") for each in self.domains)


class Endpoint:
    """The address of a model's server, with the key that may be sent there.

    The vendor's key goes to the vendor, and to `default_url`, which the environment may set beside the key. Any other
    address gets a key only if `api_key_env` names one.
    """

    def __init__(self, vendor: Vendor, default_url: str, settings: ModelSettings) -> None:
        try:
            parts = urlsplit(check_url(settings.base_url or default_url))
        except ValueError as error:
            raise InputError(f"Bad server address in the environment: {error}.") from None
        self.url = parts._replace(query="", fragment="").geturl().rstrip("/")
        self.query = dict(parse_qsl(parts.query))
        self.timeout = settings.timeout or DEFAULT_TIMEOUT_SECONDS
        self.is_hosted = vendor.owns(self.url)
        self.has_answered = False

        self._vendor = vendor
        is_default = parts[:2] == urlsplit(default_url)[:2]
        self.key_variable = settings.api_key_env or (vendor.key_variable if self.is_hosted or is_default else "")
        self.key = os.environ.get(self.key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError(f"{self.key_variable} holds characters that no key has. Copy the key again.")
        if not self.key and (self.is_hosted or settings.api_key_env):
            raise InputError(f"{self.key_variable} is not set. Put the key for {self.url} in it.")

    @property
    def key_remedy(self) -> str:
        """What to tell the user when the server refuses the key."""
        if self.key_variable:
            return f"Put a valid key in {self.key_variable}."
        return (
            f"No key was sent, since {self._vendor.key_variable} goes only to its vendor. "
            "Name the variable with this server's key in --api-key-env."
        )

    @cached_property
    def http(self) -> "httpx2.Client":
        """The HTTP client. Its timeout is for each read, and it follows no redirect, which would carry the key."""
        import httpx2

        return httpx2.Client(timeout=self.timeout, follow_redirects=False)

    @property
    def bearer(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def hide_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= SHORTEST_KEY else text

    def describe(self, failure: Exception) -> str:
        """Describe a failure on one line, with the key hidden."""
        return " ".join(self.hide_key(str(failure)).split())[:400].rstrip(".")

    def pause_after(self, failure: Exception, tries: int) -> None:
        """Wait before the next try, or raise `RunError` if there is to be none."""
        pause = FIRST_PAUSE_SECONDS * 2.0 ** (tries - 1)
        if isinstance(failure, Refusal):
            limit, remedy = MAX_TRIES, "Wait until it recovers."
            pause = pause if failure.pause is None else failure.pause
        elif isinstance(failure, Lost):
            limit, remedy = FEWER_TRIES, failure.remedy
        else:
            limit, remedy = MAX_TRIES if self.has_answered else FEWER_TRIES, "Start it, or correct --base-url."
        cause = self.describe(failure)
        if pause > MAX_PAUSE_SECONDS:
            raise RunError(f"The server at {self.url} asks for a pause of {pause:,.0f} s ({cause}). {remedy}") from None
        if tries >= limit:
            raise RunError(f"The server at {self.url} failed {tries} times ({cause}). {remedy}") from None
        if not isinstance(failure, Lost) and (tries == 1 or pause > 5):
            _log.warning("The server at %s failed (%s). Trying again in %g s.", self.url, cause, round(pause, 1))
        time.sleep(pause)

    def probe(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Make one quick, free request for facts about the model. Return its JSON, or None if it fails."""
        import httpx2

        method, timeout = "POST" if body else "GET", min(PROBE_SECONDS, self.timeout)
        with suppress(httpx2.HTTPError, ValueError, RecursionError):
            return self.http.request(method, self.url + path, json=body, headers=self.bearer, timeout=timeout).json()
        return None
