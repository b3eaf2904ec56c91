"""Translates requests and streamed answers for the APIs of OpenAI, Azure, Anthropic, Gemini and Ollama.

Each goes through its vendor's SDK, except Ollama. There we use the native API, since the OpenAI-compatible one cannot
set the context size, and cuts prompts.
"""

import base64
import json
import os
import re
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from ipaddress import IPv6Address
from typing import Any
from urllib.parse import urlsplit

from reflectrl.base.errors import InputError, require_extra
from reflectrl.models.chat import Request
from reflectrl.models.endpoint import OTHER_API, Endpoint, Refusal, StreamError, Unreachable, Vendor, sdk_errors
from reflectrl.models.server import (
    DEFAULT_CONTEXT_TOKENS,
    THINKING_BUDGETS,
    Answer,
    Dialect,
    ServerModel,
    get_nested,
    positive_int,
    split_system,
)
from reflectrl.models.settings import ModelSettings

OPENAI = Vendor("OPENAI_API_KEY", ("api.openai.com",))
AZURE = Vendor("AZURE_OPENAI_API_KEY", ("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"))
OLLAMA_CONTEXT_TOKENS = 4_096  # Ollama's default, which this API can neither set nor read; a longer prompt is cut
CONTEXT_FIELDS = (("max_model_len",), ("meta", "n_ctx"), ("context_length",))  # vLLM, llama.cpp, gateways


class OpenAIModel(ServerModel):
    """A model at OpenAI, at Azure or on a compatible server.

    OpenAI itself gets Responses and all others Chat Completions, unless the address ends in the path of one of them, or
    the server says that the model needs the other.
    """

    unknown_model_remedy = "Check the name of the model, and --base-url, which usually ends in /v1."

    def __init__(self, provider: str, model: str, settings: ModelSettings) -> None:
        if provider == "azure":
            endpoint = _azure_endpoint(model, settings)
            self.unknown_model_remedy = "Check the name of the deployment, and the resource's address."
        else:
            endpoint = Endpoint(OPENAI, os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1", settings)
        url, endpoint.url = endpoint.url, re.sub("/(chat/completions|responses)$", "", endpoint.url)
        self._uses_responses = url.endswith("/responses") or (OPENAI.owns(url) and url == endpoint.url)
        self._has_switched = False
        self._is_vendors = endpoint.is_hosted or provider == "azure" or bool(endpoint.query)
        dialect = Dialect(token_field="max_completion_tokens" if self._is_vendors else "max_tokens")
        super().__init__(f"{provider}:{model}", endpoint, settings, dialect)

    def probe(self) -> tuple[int | None, bool | None]:
        if self._is_vendors:
            return super().probe()
        listing = self.endpoint.probe("/models")
        models = listing["data"] if isinstance(get_nested(listing, "data"), list) else []
        # A server with one model answers to any name.
        card = get_nested([card for card in models if get_nested(card, "id") == self.model or len(models) == 1], 0)
        context = next(filter(None, (positive_int(get_nested(card, *path)) for path in CONTEXT_FIELDS)), None)
        if context is None and any(get_nested(each, "owned_by") == "library" for each in models):  # Ollama's mark
            context = OLLAMA_CONTEXT_TOKENS
        abilities = get_nested(listing, "models", 0, "capabilities") if len(models) == 1 else None  # llama.cpp
        return context, "multimodal" in abilities if isinstance(abilities, list) else None

    def simplify(self, complaint: str, sent_schema: bool) -> str | None:
        if not re.search(OTHER_API, complaint, re.IGNORECASE) or self._has_switched:
            return super().simplify(complaint, sent_schema)
        self._uses_responses, self._has_switched = not self._uses_responses, True
        self.endpoint.url = self.endpoint.url.partition("/deployments/")[0]  # Azure's Responses lie beside those
        return f"using the {'Responses' if self._uses_responses else 'Chat Completions'} API"

    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [dict(message) for message in request.messages]
        text, effort, options = messages[-1]["content"], self.settings.reasoning_effort, self.dialect.options
        urls = [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in request.images]
        format_ = {"name": "reply", "schema": schema, "strict": True}
        body: dict[str, Any] = {"model": self.model, **options(temperature=request.temperature)}
        if self._uses_responses:
            pictures: list[Any] = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
            messages[-1]["content"] = [*pictures, {"type": "input_text", "text": text}] if urls else text
            body |= {"input": messages, "max_output_tokens": max_tokens, "store": False}
            body |= {"text": {"format": {"type": "json_schema", **format_}}} if schema else {}
            body |= options(reasoning={"effort": effort} if effort else None)
        else:
            pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            messages[-1]["content"] = [*pictures, {"type": "text", "text": text}] if urls else text
            body |= {"messages": messages, self.dialect.token_field: max_tokens}
            body |= {"response_format": {"type": "json_schema", "json_schema": format_}} if schema else {}
            usage = None if "stream" in self.dialect.dropped else {"include_usage": True}
            body |= options(seed=request.seed, reasoning_effort=effort, stream_options=usage)
        # The SDK always hands back the open response, even from a server that has refused to stream.
        return body | {"stream": True, "extra_body": {"stream": bool(options(stream=True))}}

    @cached_property
    def _client(self) -> Any:
        import openai

        endpoint = self.endpoint
        return openai.OpenAI(
            api_key=endpoint.key or "none",
            default_query=endpoint.query,
            default_headers={"api-key": endpoint.key} if endpoint.query else {},  # for Azure's dated APIs
            http_client=endpoint.http,
            timeout=endpoint.timeout,
            max_retries=0,
        )

    def stream(self, body: dict[str, Any]) -> Generator[Any, None, None]:
        import openai

        self._client.base_url = self.endpoint.url
        api = self._client.responses if self._uses_responses else self._client.chat.completions
        with sdk_errors(openai.APIError), api.create(**body) as events:
            if "event-stream" in events.response.headers.get("content-type", ""):
                yield from (each.to_dict(warnings=False) for each in events if isinstance(each, openai.BaseModel))
            else:
                yield self._as_event(events.response.read())

    def _as_event(self, content: bytes) -> Any:
        """Return the answer of a server that does not stream as a stream's one event."""
        try:
            whole = json.loads(content)
        except ValueError:
            whole = None
        if get_nested(whole, "error"):  # gateways report an upstream failure with status 200
            raise Refusal(502, json.dumps(whole))
        if get_nested(whole, "output" if self._uses_responses else "choices") is None:
            raise Unreachable("its answer is not a model's reply")
        if self._uses_responses:
            return {"type": "response.completed", "response": whole}
        choice = {key: get_nested(whole, "choices", 0, key) for key in ("message", "finish_reason", "error")}
        choice |= {"delta": choice["message"], "finish_reason": choice["finish_reason"] or "stop"}
        return {"choices": [choice], "usage": whole.get("usage")}

    def read(self, event: Any, answer: Answer) -> None:
        if self._uses_responses:
            _read_response(event, answer)
            # llama.cpp calls a response complete even if the cap ended it.
            answer.cut_off |= (positive_int(answer.completion_tokens) or 0) >= self.cap
        else:
            _read_chunk(event, answer)


def _azure_endpoint(deployment: str, settings: ModelSettings) -> Endpoint:
    """Return the endpoint of an Azure resource. A bare address gets the path of the API."""
    default = os.environ.get("AZURE_OPENAI_ENDPOINT", "")
    if not (settings.base_url or default):
        raise InputError("Azure needs the address of your resource. Give --base-url, or set AZURE_OPENAI_ENDPOINT.")
    endpoint = Endpoint(AZURE, default, settings)
    if urlsplit(endpoint.url).path in ("", "/openai"):
        path = f"deployments/{deployment}" if endpoint.query else "v1"
        endpoint.url = f"{endpoint.url.removesuffix('/openai')}/openai/{path}"
    return endpoint


def _read_chunk(chunk: Any, answer: Answer) -> None:
    """Read one event of Chat Completions."""
    choice = get_nested(chunk, "choices", 0)
    delta, reason = get_nested(choice, "delta"), get_nested(choice, "finish_reason")
    text = get_nested(delta, "content")
    if isinstance(text, list):
        text = "".join(str(get_nested(part, "text") or "") for part in text if get_nested(part, "type") == "text")
    answer.add(text, get_nested(delta, "reasoning_content") or get_nested(delta, "reasoning"))
    if reason:
        answer.is_whole, answer.cut_off, answer.filtered = True, reason == "length", reason == "content_filter"
    answer.waived_error = get_nested(choice, "error") or (reason == "error" and "the reply broke off")
    prompt, completion, total = (
        positive_int(get_nested(chunk, "usage", f"{part}_tokens")) for part in ("prompt", "completion", "total")
    )
    if prompt and total:  # Gemini's compatible address bills thinking, but counts it only in the total
        completion = max(completion or 0, total - prompt)
    if prompt or completion:
        answer.prompt_tokens, answer.completion_tokens = prompt, completion


def _read_response(event: Any, answer: Answer) -> None:
    """Read one event of Responses. The last event repeats the whole text."""
    kind, response = get_nested(event, "type"), get_nested(event, "response")
    if kind == "error":
        raise StreamError(event)
    if kind == "response.output_text.delta":
        answer.add(event.get("delta"))
    elif kind in ("response.completed", "response.incomplete", "response.failed"):
        answer.prompt_tokens = get_nested(response, "usage", "input_tokens")
        answer.completion_tokens = get_nested(response, "usage", "output_tokens")
        if kind == "response.failed":
            raise StreamError(get_nested(response, "error"))
        if not answer.text:
            for item in get_nested(response, "output") or ():
                for part in get_nested(item, "content") or ():
                    answer.add(get_nested(part, "type") == "output_text" and part.get("text"))
        reason = get_nested(response, "incomplete_details", "reason")
        answer.is_whole, answer.filtered = True, reason == "content_filter"
        answer.cut_off = not answer.filtered and (kind == "response.incomplete" or bool(reason))


ANTHROPIC = Vendor("ANTHROPIC_API_KEY", ("api.anthropic.com",))
FEWEST_THINKING_TOKENS = 1_024
PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicModel(ServerModel):
    """A Claude model at Anthropic, or behind a gateway that speaks its API."""

    def __init__(self, model: str, settings: ModelSettings) -> None:
        require_extra("anthropic", "anthropic")
        endpoint = Endpoint(ANTHROPIC, "https://api.anthropic.com", settings)
        endpoint.url = endpoint.url.removesuffix("/messages").removesuffix("/v1")
        # This API refuses the bounds in a schema, so they are left out from the start.
        super().__init__(f"anthropic:{model}", endpoint, settings, Dialect(token_field="", schema_refusals=1))

    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        system, messages = split_system(request)
        if request.images:
            sources = ({"media_type": "image/png", "data": base64.b64encode(png).decode()} for png in request.images)
            pictures = [{"type": "image", "source": {"type": "base64", **source}} for source in sources]
            messages[-1]["content"] = [*pictures, {"type": "text", "text": messages[-1]["content"]}]
        body: dict[str, Any] = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "stream": True}
        # The SDK has no argument for the temperature, which only the older models take.
        body["extra_body"] = self.dialect.options(temperature=request.temperature)
        effort = (self.settings.reasoning_effort or "").lower()
        body |= self._thinking(effort, max_tokens) if effort else {}
        output = self.dialect.options(effort=None if effort in ("", "none") else effort)
        output |= {"format": {"type": "json_schema", "schema": schema}} if schema else {}
        return body | ({"output_config": output} if output else {}) | ({"system": system} if system else {})

    def _thinking(self, effort: str, max_tokens: int) -> dict[str, Any]:
        """Return the option that turns thinking on or off. A model that refuses adaptive thinking gets a budget."""
        if effort == "none":
            return self.dialect.options(thinking={"type": "disabled"})
        if self.dialect.options(adaptive=True):
            return {"thinking": {"type": "adaptive"}}
        budget = min(THINKING_BUDGETS.get(effort, THINKING_BUDGETS["high"]), max_tokens * 3 // 4)
        thinking = {"type": "enabled", "budget_tokens": budget}
        return self.dialect.options(thinking=thinking if budget >= FEWEST_THINKING_TOKENS else None)

    @cached_property
    def _client(self) -> Any:
        import anthropic

        endpoint, workspace = self.endpoint, os.environ.get("ANTHROPIC_WORKSPACE_ID", "").strip()
        return anthropic.Anthropic(
            base_url=endpoint.url,
            api_key=endpoint.key or "none",  # without one, the SDK would look for other credentials
            default_headers={"anthropic-workspace-id": workspace} if workspace else {},
            http_client=endpoint.http,
            timeout=endpoint.timeout,
            max_retries=0,
        )

    def stream(self, body: dict[str, Any]) -> Generator[Any, None, None]:
        import anthropic

        with sdk_errors(anthropic.APIError), self._client.messages.create(**body) as events:
            yield from (each.to_dict(warnings=False) for each in events if isinstance(each, anthropic.BaseModel))

    def read(self, event: Any, answer: Answer) -> None:
        delta = get_nested(event, "delta")
        answer.add(get_nested(delta, "text"), get_nested(delta, "thinking"))
        if usage := get_nested(event, "message", "usage"):
            answer.prompt_tokens = sum(positive_int(get_nested(usage, name)) or 0 for name in PROMPT_COUNTS)
        if reason := get_nested(delta, "stop_reason"):
            answer.is_whole, answer.filtered = True, reason == "refusal"
            answer.cut_off = reason in ("max_tokens", "model_context_window_exceeded")
            answer.completion_tokens = get_nested(event, "usage", "output_tokens")


GEMINI = Vendor("GEMINI_API_KEY", ("generativelanguage.googleapis.com",))
LEVELS = ("minimal", "low", "medium", "high")


class GeminiModel(ServerModel):
    """A Gemini model at Google, or behind a gateway that speaks its API."""

    def __init__(self, model: str, settings: ModelSettings) -> None:
        require_extra("gemini", "google", "google.genai")
        endpoint = Endpoint(GEMINI, "https://generativelanguage.googleapis.com", settings)
        endpoint.url = re.sub("/v1(beta)?(/openai)?$", "", endpoint.url)
        super().__init__(f"gemini:{model}", endpoint, settings, Dialect(token_field=""))

    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        system, messages = split_system(request)
        contents: list[dict[str, Any]] = [
            {"role": "model" if each["role"] == "assistant" else "user", "parts": [{"text": each["content"]}]}
            for each in messages
        ]
        contents[-1]["parts"][:0] = [{"inline_data": {"mime_type": "image/png", "data": png}} for png in request.images]
        config = self.dialect.options(temperature=request.temperature, seed=request.seed)
        config |= {"max_output_tokens": max_tokens, "system_instruction": system or None}
        config |= {"thinking_config": self._thinking(), "automatic_function_calling": {"disable": True}}
        config |= {"response_mime_type": "application/json", "response_json_schema": schema} if schema else {}
        return {"model": self.model, "contents": contents, "config": config}

    def _thinking(self) -> dict[str, Any] | None:
        """Return the settings of thinking. A model that refuses a level gets a budget."""
        options, effort = self.dialect.options, (self.settings.reasoning_effort or "").lower()
        config = options(thinking_level=effort.upper() if effort in LEVELS else None)
        config = config or options(budget=THINKING_BUDGETS.get(effort, THINKING_BUDGETS["high"]) if effort else None)
        config = {"thinking_budget": config["budget"]} if "budget" in config else config
        # Streamed thoughts keep the connection from falling silent.
        return config | {"include_thoughts": effort != "none"} if options(thinking=True) else None

    @cached_property
    def _client(self) -> Any:
        from google import genai

        endpoint = self.endpoint
        # The SDK tells the server its timeout, which the server would take as a limit on the whole reply.
        endpoint.http.event_hooks["request"].append(lambda request: request.headers.pop("X-Server-Timeout", None))
        http: Any = {"base_url": endpoint.url, "httpx_client": endpoint.http, "timeout": int(1000 * endpoint.timeout)}
        return genai.Client(api_key=endpoint.key or "none", vertexai=False, http_options=http)

    def stream(self, body: dict[str, Any]) -> Generator[Any, None, None]:
        from google.genai.errors import APIError

        models = self._client.models
        with sdk_errors(APIError):
            yield from (each.model_dump(mode="json") for each in models.generate_content_stream(**body))

    def read(self, event: Any, answer: Answer) -> None:
        candidate = get_nested(event, "candidates", 0)
        for part in get_nested(candidate, "content", "parts") or ():
            answer.add(**{"thoughts" if part["thought"] else "text": part["text"]})
        if reason := get_nested(candidate, "finish_reason") or get_nested(event, "prompt_feedback", "block_reason"):
            answer.is_whole, answer.cut_off = True, reason == "MAX_TOKENS"
            answer.filtered = reason not in ("STOP", "MAX_TOKENS")
        if usage := event["usage_metadata"]:
            answer.prompt_tokens = usage["prompt_token_count"]
            written = (positive_int(usage[f"{part}_token_count"]) or 0 for part in ("candidates", "thoughts"))
            answer.completion_tokens = sum(written)


OLLAMA = Vendor("OLLAMA_API_KEY", ("ollama.com",))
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
        endpoint = Endpoint(OLLAMA, default_address(), settings)
        endpoint.url = endpoint.url.removesuffix("/v1").removesuffix("/api")
        super().__init__(f"ollama:{model}", endpoint, settings, Dialect(token_field="num_predict"))
        self.unknown_model_remedy = f"Check that this is an Ollama server, and run `ollama pull {model}`."

    def probe(self) -> tuple[int | None, bool | None]:
        card = self.endpoint.probe("/api/show", {"model": self.model})
        family = get_nested(card, "model_info", "general.architecture")
        longest = positive_int(get_nested(card, "model_info", f"{family}.context_length"))
        abilities = get_nested(card, "capabilities")
        # Ollama reserves memory for the whole context, so the model's longest is too much to ask for.
        context = longest and min(longest, DEFAULT_CONTEXT_TOKENS)
        return context, "vision" in abilities if isinstance(abilities, list) else None

    def body(self, request: Request, schema: dict[str, Any] | None, max_tokens: int) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [dict(message) for message in request.messages]
        if request.images:
            messages[-1]["images"] = [base64.b64encode(image).decode() for image in request.images]
        options = {"num_ctx": self.context_tokens, "num_predict": max_tokens}
        options |= self.dialect.options(temperature=request.temperature, seed=request.seed)
        body = {"model": self.model, "messages": messages, "options": options, "stream": True, "truncate": False}
        effort = self.settings.reasoning_effort
        think = effort and _THINKING_SWITCH.get(effort.lower(), effort.lower())
        return body | self.dialect.options(think=think) | ({"format": schema} if schema else {})

    def stream(self, body: dict[str, Any]) -> Generator[Any, None, None]:
        url, headers = f"{self.endpoint.url}/api/chat", self.endpoint.bearer
        with sdk_errors(), self.endpoint.http.stream("POST", url, json=body, headers=headers) as response:
            if not response.is_success:
                response.read()
                response.raise_for_status()
            # Not `iter_lines`, which also splits at the Unicode line breaks that JSON may hold.
            pending = b""
            for chunk in response.iter_bytes():
                *lines, pending = (pending + chunk).split(b"\n")
                yield from (json.loads(line) for line in lines if line.strip())
            if pending.strip():
                yield json.loads(pending)

    def read(self, event: Any, answer: Answer) -> None:
        answer.add(get_nested(event, "message", "content"), get_nested(event, "message", "thinking"))
        if reason := get_nested(event, "done_reason") or get_nested(event, "done"):
            answer.is_whole, answer.cut_off = True, reason == "length"
            answer.prompt_tokens, answer.completion_tokens = event.get("prompt_eval_count"), event.get("eval_count")
