"""A server's address and key, and getting one answer out of it with a bounded number of tries."""

import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from logging import getLogger
from typing import Any

from reflectrl.errors import InputError, RunError
from reflectrl.models.servers.refusals import Action, Refusal
from reflectrl.models.settings import check_url

DEFAULT_TIMEOUT_SECONDS = 300
MAX_TRIES = 6
FEWER_TRIES = 3  # after timeouts, which are slow, and for a server that has never answered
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
        if isinstance(failure, TimeoutError):
            return f"no reply within {self.timeout:g} s"
        text = f"HTTP {failure.status}: {failure.text}" if isinstance(failure, Refusal) else str(failure)
        return " ".join(self.hide_key(text).split())[:400].rstrip(".")

    def persist(self, send: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Call `send` until it answers. A refusal that waiting cannot cure is raised as it is."""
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
        """Seconds to wait before the next try, if there is to be one."""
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
        """POST `body`, or GET without one."""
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
        """What the server says about its model, if it cares to."""
        try:
            return self.fetch(path, body, min(PROBE_SECONDS, self.timeout))
        except (Refusal, NoAnswer, TimeoutError):
            return {}


def read_body(chunks: Iterable[bytes], deadline: float) -> str:
    """A client's own timeout is for each read, so a server that trickles would never meet it."""
    body = bytearray()
    for chunk in chunks:
        body += chunk
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(body) > MAX_BODY_BYTES:
            raise NoAnswer(f"its answer is over the limit of {MAX_BODY_BYTES:,} bytes")
    return body.decode(errors="replace")


def parse_body(body: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(answer := json.loads(body), dict):
            if answer.get("error"):  # gateways report an upstream failure with status 200
                raise Refusal(502, body)
            return answer
    raise NoAnswer("its answer is not a JSON object")
