"""Turns a model's spec, such as `ollama:NAME`, into the model, and checks that it works.

Only `check_model`, which is `reflectrl check --model`, loads weights or calls a model.
"""

from typing import Any

from reflectrl.base.errors import InputError, RunError
from reflectrl.models.chat import ChatModel, FunctionModel, Request
from reflectrl.models.costs import cost_of, require_prices
from reflectrl.models.local import LocalModel
from reflectrl.models.relay import Relay
from reflectrl.models.replay import Recording
from reflectrl.models.replies import strip_thoughts
from reflectrl.models.server import ServerModel
from reflectrl.models.settings import ModelSettings
from reflectrl.models.vendors import AnthropicModel, GeminiModel, OllamaModel, OpenAIModel
from reflectrl.runs.settings import nearest

PROVIDERS = ("none", "local", "ollama", "openai", "azure", "anthropic", "gemini", "relay", "replay")


def find_model(settings: ModelSettings, vision: bool = False) -> ChatModel | Recording | None:
    """Return the model that the settings name, or None for `none`, after checking its spec, key, extra and price.

    It writes nothing, so it can also check a second model before the run begins.
    """
    model = _named_model(settings, vision)
    if settings.max_cost is not None and not isinstance(model, Recording | None):
        require_prices(settings)
    return model


def _named_model(settings: ModelSettings, vision: bool) -> ChatModel | Recording | None:
    spec = settings.model
    if callable(spec):
        return FunctionModel(spec, settings.context_tokens)
    if not isinstance(spec, str):
        raise InputError("A model is a spec such as ollama:gpt-oss:20b, or a callable from messages to text.")
    provider, _, name = spec.partition(":")
    if provider not in PROVIDERS:
        remedy = nearest(provider, PROVIDERS)
        raise InputError(f"Unknown kind of model '{provider}'. {remedy} A model is written KIND:NAME.")
    if spec == "none":
        return None
    if provider == "none" or not (name or provider == "local"):
        raise InputError(f"The model '{spec}' is incomplete. Write it like ollama:gpt-oss:20b or replay:runs/first.")
    if provider == "relay":
        return Relay(name, settings)
    if provider == "replay":
        return Recording(name)
    if provider == "local":
        return LocalModel(name, settings, vision)
    if provider == "ollama":
        return OllamaModel(name, settings)
    if provider == "anthropic":
        return AnthropicModel(name, settings)
    return GeminiModel(name, settings) if provider == "gemini" else OpenAIModel(provider, name, settings)


PROMPT = "Answer with the one word: ready"
EMBEDDED_TOKENS = 8
LONGER_REPLIES = " Give a higher --reply-tokens (--reflection-tokens in train), or a lower --reasoning-effort."


def check_model(settings: ModelSettings) -> dict[str, Any]:
    """Call the model once, to show whether the key, the name and a run's cap on a reply work. Return what was found."""
    model = find_model(settings)
    if model is None or isinstance(model, Relay | Recording):
        raise InputError(f"'{settings.model}' has no model to call. Give one such as openai:NAME or ollama:NAME.")
    findings: dict[str, Any] = {"model": model.name, "context_tokens": model.context_tokens}
    messages, length = [{"role": "user", "content": PROMPT}], EMBEDDED_TOKENS if model.embedded else None
    reply = model.complete(Request(messages, max_tokens=length, temperature=settings.temperature))
    if reply.failure:
        raise RunError(reply.failure)
    if reply.cut_off and not model.embedded:
        raise RunError(f"{model.name} answers, but even a reply of one word was cut off.{LONGER_REPLIES}")
    if not (answer := strip_thoughts(reply.text)):
        raise RunError(f"{model.name} sent an empty reply. Check that it is a chat model.")
    if isinstance(model, ServerModel):
        key = model.endpoint.key_variable if model.endpoint.key else "none"
        findings |= {"server": model.endpoint.url, "key": key, "reply_tokens": model.cap}
        findings["refused_options"] = sorted(model.dialect.dropped)
    tokens = reply.prompt_tokens, reply.completion_tokens
    cost = cost_of(model.name, settings, *tokens)
    return findings | {"reply": " ".join(answer.split())[:80], "tokens": sum(tokens), "cost": cost}
