"""Sizing a prompt without a tokeniser, so that it is built the same way for every model and in a replay."""

import string

from reflectrl.models.chat import Reply, Request

_SYMBOLS = (string.digits + string.punctuation + "\n").encode()
_ASCII = bytes(range(128))
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def estimate_tokens(text: str) -> int:
    """A count that errs high: small models spend a token on each digit and symbol, and prompts are full of them."""
    data = text.encode(errors="replace")
    words = data.translate(None, _SYMBOLS)
    foreign = len(words.translate(None, _ASCII))
    spaces_before_digits = data.translate(_DIGITS_TO_ZERO).count(b" 0")
    return len(data) - len(words) + spaces_before_digits + (len(words) + 2 * foreign + 3) // 4


def estimate_prompt(request: Request) -> int:
    return sum(estimate_tokens(message["content"]) for message in request.messages)


def estimate_reply(request: Request, text: str) -> Reply:
    """The reply of a model that reports no counts."""
    return Reply(text, estimate_prompt(request), estimate_tokens(text))
