"""What servers answer in place of a reply, and what to do about each answer."""

import json
import math
import re
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto

MAX_READ_CHARACTERS = 10_000


class Action(Enum):
    WAIT = auto()  # send the same again after a pause
    SKIP = auto()  # this prompt or this draw failed, not the server: count an empty reply
    CUT_OFF = auto()  # count a reply that used up its cap
    LOWER_CAP = auto()  # ask for a shorter reply
    SIMPLIFY = auto()  # rename or leave out a part of the request
    STOP = auto()


@dataclass(frozen=True)
class Rule:
    statuses: Container[int]
    words: str  # a regular expression, sought in the body whatever its case
    action: Action
    remedy: str = "Check the name of the model and its settings."  # told to the user if the action is no cure
    images: int = 0  # applies only to a request with at least so many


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
    """An HTTP error."""

    def __init__(self, status: int, body: str, retry_after: str = "") -> None:
        with suppress(ValueError, RecursionError):  # undoes escapes, behind which a key could hide
            body = json.dumps(json.loads(body), ensure_ascii=False)
        self.status, self.text, self._retry_after = status, body, retry_after

    def rule(self, images: int = 0) -> Rule:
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
