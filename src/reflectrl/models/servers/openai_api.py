"""`openai:`, `anthropic:` and `gemini:`: the chat completions API, through the openai SDK."""

import base64
import os
import time
from functools import cached_property
from typing import Any

from reflectrl.models.chat import Request
from reflectrl.models.servers.endpoint import (
    DEFAULT_TIMEOUT_SECONDS,
    Endpoint,
    NoAnswer,
    Refusal,
    parse_body,
    read_body,
)
from reflectrl.models.servers.server import Answer, Dialect, ServerModel, get_nested, positive_int
from reflectrl.models.settings import ModelSettings

HOSTS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
}
HOSTED_CONTEXT_TOKENS = 128_000
OLLAMA_CONTEXT_TOKENS = 4_096  # Ollama's default, which this API can neither set nor read; a longer prompt is cut
CONTEXT_FIELDS = (("max_model_len",), ("meta", "n_ctx"), ("context_length",))  # vLLM, llama.cpp, gateways


class OpenAIModel(ServerModel):
    """A model behind the chat completions API, whether hosted or on the user's own server."""

    unknown_model_remedy = "Check the name of the model, and --base-url, which usually ends in /v1."

    def __init__(self, provider: str, model: str, settings: ModelSettings) -> None:
        url = settings.base_url or (provider == "openai" and os.environ.get("OPENAI_BASE_URL")) or HOSTS[provider]
        url = url.rstrip("/").removesuffix("/chat/completions")
        endpoint = Endpoint(
            url, settings.api_key_env or f"{provider.upper()}_API_KEY", settings.timeout or DEFAULT_TIMEOUT_SECONDS
        )
        self._model, self._hosted = model, url in HOSTS.values()
        if self._hosted or settings.api_key_env:
            endpoint.require_key()
        dialect = Dialect(
            token_field="max_completion_tokens" if url == HOSTS["openai"] else "max_tokens",
            dropped=set() if provider == "openai" else {"seed"},
        )
        super().__init__(f"{provider}:{model}", endpoint, settings, dialect)

    def probe(self) -> tuple[int | None, bool | None]:
        if self._hosted:
            return HOSTED_CONTEXT_TOKENS, None
        listing = self.endpoint.probe("/models")
        models = listing["data"] if isinstance(listing.get("data"), list) else []
        # A server with one model answers to any name.
        card = get_nested([card for card in models if get_nested(card, "id") == self._model or len(models) == 1], 0)
        context = next(filter(None, (positive_int(get_nested(card, *path)) for path in CONTEXT_FIELDS)), None)
        if context is None and any(get_nested(each, "owned_by") == "library" for each in models):  # Ollama's mark
            context = OLLAMA_CONTEXT_TOKENS
        abilities = get_nested(listing, "models", 0, "capabilities") if len(models) == 1 else None  # llama.cpp
        return context, "multimodal" in abilities if isinstance(abilities, list) else None

    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [dict(message) for message in request.messages]
        if request.images:
            urls = (f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in request.images)
            pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            messages[-1]["content"] = [*pictures, {"type": "text", "text": messages[-1]["content"]}]
        body = {"model": self._model, "messages": messages, self.dialect.token_field: max_tokens}
        if schema:
            format_ = {"name": "reply", "schema": schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": format_}
        effort = self.settings.reasoning_effort
        if effort and self.name.startswith("anthropic:"):
            self.note_once("effort", "Anthropic's OpenAI-compatible endpoint ignores --reasoning-effort.")
        return body | self.dialect.options(temperature=request.temperature, seed=request.seed, reasoning_effort=effort)

    @cached_property
    def _client(self) -> Any:
        import openai

        endpoint = self.endpoint
        # Retries are ours, so that they are the same for every server.
        return openai.OpenAI(base_url=endpoint.url, api_key=endpoint.key or "none", max_retries=0)

    def send(self, body: dict[str, Any]) -> dict[str, Any]:
        import httpx2
        import openai

        create, timeout = self._client.chat.completions.with_streaming_response.create, self.endpoint.timeout
        deadline = time.monotonic() + timeout
        try:
            with create(**body, timeout=timeout) as response:
                answer = parse_body(read_body(response.iter_bytes(), deadline))
        except openai.APIStatusError as error:
            retry_after = error.response.headers.get("retry-after", "")
            raise Refusal(error.status_code, error.response.text, retry_after) from None
        except (openai.APITimeoutError, httpx2.TimeoutException):
            raise TimeoutError from None
        except (openai.APIError, httpx2.HTTPError) as error:
            raise NoAnswer(str(error.__cause__ or error)) from None
        if "choices" not in answer:
            raise NoAnswer("its answer is not a chat completion")
        return answer

    def read(self, answer: dict[str, Any]) -> Answer:
        text = get_nested(answer, "choices", 0, "message", "content")  # never the side field with the thoughts
        if isinstance(text, list):
            text = "".join(str(get_nested(part, "text") or "") for part in text if get_nested(part, "type") == "text")
        cut_off = get_nested(answer, "choices", 0, "finish_reason") == "length"
        prompt, completion, total = (
            positive_int(get_nested(answer, "usage", f"{part}_tokens")) for part in ("prompt", "completion", "total")
        )
        if prompt and total:  # Gemini bills thinking, but counts it only in the total
            completion = max(completion or 0, total - prompt)
        return Answer(text, prompt, completion, cut_off)
