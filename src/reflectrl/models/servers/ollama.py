"""`ollama:`, through the native API. Its OpenAI-compatible one cannot set the context size, and cuts prompts."""

import base64
import os
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Any

from reflectrl.models.chat import Request
from reflectrl.models.servers.endpoint import DEFAULT_TIMEOUT_SECONDS, Endpoint, NoAnswer
from reflectrl.models.servers.server import (
    DEFAULT_CONTEXT_TOKENS,
    Answer,
    Dialect,
    ServerModel,
    get_nested,
    positive_int,
)
from reflectrl.models.settings import ModelSettings

DEFAULT_PORT = 11434
# As a server's address these mean every interface, which a client cannot always connect to.
_THIS_MACHINE = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_THINKING_SWITCH = {"none": False, "off": False, "false": False, "on": True, "true": True}


def default_address() -> str:
    """Return the address in OLLAMA_HOST as Ollama reads it: it may be quoted, or lack its scheme, host or port."""
    value = os.environ.get("OLLAMA_HOST", "").strip().strip("\"'").strip()
    scheme, _, rest = ("https://ollama.com" if value == "ollama.com" else value).rpartition("://")
    place, slash, path = rest.partition("/")
    with suppress(ValueError):
        place = f"[{IPv6Address(place)}]"
    host, port = place.rsplit(":", 1) if ":" in place.rpartition("]")[2] else (place, "")
    if not (scheme or port):
        port = str(DEFAULT_PORT)
    return f"{scheme or 'http'}://{_THIS_MACHINE.get(host, host)}{port and ':'}{port}{slash}{path}".rstrip("/")


class OllamaModel(ServerModel):
    """A model that an Ollama server runs."""

    def __init__(self, model: str, settings: ModelSettings) -> None:
        url = (settings.base_url or default_address()).rstrip("/").removesuffix("/v1").removesuffix("/api")
        endpoint = Endpoint(url, settings.api_key_env or "OLLAMA_API_KEY", settings.timeout or DEFAULT_TIMEOUT_SECONDS)
        if settings.api_key_env:
            endpoint.require_key()
        super().__init__(f"ollama:{model}", endpoint, settings, Dialect(token_field="num_predict"))
        self._model = model
        self.unknown_model_remedy = f"Check that this is an Ollama server, and run `ollama pull {model}`."

    def probe(self) -> tuple[int | None, bool | None]:
        card = self.endpoint.probe("/api/show", {"model": self._model})
        family = get_nested(card, "model_info", "general.architecture")
        longest = positive_int(get_nested(card, "model_info", f"{family}.context_length"))
        abilities = card.get("capabilities")
        # Ollama reserves memory for the whole context, so the model's longest is too much to ask for.
        context = longest and min(longest, DEFAULT_CONTEXT_TOKENS)
        return context, "vision" in abilities if isinstance(abilities, list) else None

    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [dict(message) for message in request.messages]
        if request.images:
            messages[-1]["images"] = [base64.b64encode(image).decode() for image in request.images]
        options = self.dialect.options(
            num_ctx=self.context_tokens, num_predict=max_tokens, temperature=request.temperature, seed=request.seed
        )
        body = {"model": self._model, "messages": messages, "options": options, "stream": False, "truncate": False}
        effort = self.settings.reasoning_effort
        think = effort and _THINKING_SWITCH.get(effort.lower(), effort.lower())
        return body | self.dialect.options(format=schema, think=think)

    def send(self, body: dict[str, Any]) -> dict[str, Any]:
        answer = self.endpoint.fetch("/api/chat", body, self.endpoint.timeout)
        if "message" not in answer:
            raise NoAnswer("its answer is not a chat reply")
        return answer

    def read(self, answer: dict[str, Any]) -> Answer:
        cut_off = answer.get("done_reason") == "length" or answer.get("done") is False
        return Answer(
            get_nested(answer, "message", "content"), answer.get("prompt_eval_count"), answer.get("eval_count"), cut_off
        )
