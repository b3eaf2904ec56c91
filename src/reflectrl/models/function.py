"""Any Python callable from messages to text, as a model."""

import inspect
from collections.abc import Callable
from contextlib import suppress

from reflectrl.errors import RunError
from reflectrl.models.chat import Reply, Request
from reflectrl.models.tokens import estimate_reply
from reflectrl.runs.settings import name_of
from reflectrl.runs.user_code import describe_exception

DEFAULT_CONTEXT_TOKENS = 32_768


class FunctionModel:
    """Calls `function(messages)`. A function with a parameter named `images` is given the PNG files too."""

    embedded = False

    def __init__(self, function: Callable[..., str | None], context_tokens: int | None) -> None:
        self._function = function
        self.name: str = name_of(function)
        self.context_tokens = context_tokens or DEFAULT_CONTEXT_TOKENS
        self.sees_images = False
        with suppress(ValueError):  # a builtin may have no signature
            self.sees_images = "images" in inspect.signature(function).parameters

    def complete(self, request: Request) -> Reply:
        images = {"images": list(request.images)} if self.sees_images else {}
        try:
            text = self._function([dict(message) for message in request.messages], **images)
        except Exception as error:
            raise RunError(f"The model {self.name} raised {describe_exception(error)}.") from error
        if not isinstance(text, str | None):
            raise RunError(f"The model {self.name} returned a {type(text).__name__}. Make it return the reply's text.")
        return estimate_reply(request, text or "")
