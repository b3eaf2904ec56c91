"""Loading the model to fine-tune, in full or under a LoRA adapter, and saving the result."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoTokenizer

from reflectrl.base.errors import InputError
from reflectrl.models.local import is_adapter, load_causal_model, load_pretrained
from reflectrl.r3l.agent import Agent
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.team import ProcessGroup, layers

UNSTATED_CONTEXT_TOKENS = 32_768
# For a base model, which has no template of its own. It is saved with the checkpoint.
PLAIN_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% elif m.role == 'user' %}User: {{ m.content }}\nAssistant:"
    "{% else %}{{ m.content + '\n\n' }}{% endif %}{% endfor %}"
)


class Weights:
    """The model being fine-tuned, with its trainable weights and its reference copy for the KL penalty.

    It stays in evaluation mode: dropout would train another distribution than the one that sampled.
    """

    def __init__(self, name: str, settings: TrainSettings, team: ProcessGroup) -> None:
        self._team = team
        half = settings.precision == "bfloat16" or (
            settings.precision == "auto"
            and team.device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # What is trained stays in float32, since bfloat16 would round small updates away.
        model = load_causal_model(name, torch.bfloat16 if half and settings.lora_rank else torch.float32)
        tokenizer = load_pretrained(AutoTokenizer, name)
        if tokenizer.eos_token_id is None:
            raise InputError(f"The tokenizer of {name} has no end token, so no reply could end. Set its eos_token.")
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        self._from_adapter = is_adapter(name)
        self._adapter = _add_adapter(model, settings) if settings.lora_rank else None
        self._frozen = copy.deepcopy(model).requires_grad_(False) if settings.kl and not self._adapter else None
        model.eval()
        if settings.gradient_checkpointing:
            for layer in layers(model):  # the model's own switch works only in training mode
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        mixed_precision = half and not self._adapter
        team.place(model, mixed_precision)
        if self._frozen is not None:
            team.place(self._frozen, mixed_precision)
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        # A recomputed layer would fill its cache twice, and shards need as many passes in one process as in another.
        one_pass = settings.gradient_checkpointing or team.size > 1
        self.agent = Agent(model, tokenizer, _context_tokens(model, settings), mixed_precision, one_pass)

    @contextmanager
    def initial(self) -> Iterator[Any]:
        """Yield the model as it was before training, for the KL penalty."""
        if self._adapter is None:
            yield self._frozen
        else:
            with self._adapter.disable_adapter():
                yield self.agent.model

    def export(self, folder: Path) -> None:
        """Write a model or an adapter, and the tokenizer, for plain transformers or peft. Training can go on.

        Every process calls this, and the first writes.
        """
        model = self.agent.model
        if self._adapter and self._from_adapter:  # the new adapter fits no model that exists elsewhere
            saved, state = model, _merged(model)
        elif self._adapter:
            saved, state = self._adapter, {f"base_model.model.{name}": each for name, each in self.trained.items()}
        else:
            saved, state = model, model.state_dict(keep_vars=True)
        state = self._team.collect(state)
        if self._team.rank > 0:
            return
        unfinished, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "old"))
        shutil.rmtree(unfinished, ignore_errors=True)
        saved.save_pretrained(unfinished, state_dict=state)
        self.agent.tokenizer.save_pretrained(unfinished)
        if folder.exists():  # renamed first, so that a killed run never leaves half a model
            shutil.rmtree(replaced, ignore_errors=True)
            folder.rename(replaced)
        unfinished.rename(folder)
        shutil.rmtree(replaced, ignore_errors=True)


@torch.no_grad()
def _merged(model: Any) -> dict[str, torch.Tensor]:
    """Return the weights with LoRA added in. Peft's own merge would change the model that is being trained."""
    from peft.tuners.lora import LoraLayer

    state = {
        key.replace(".base_layer.", "."): value
        for key, value in model.state_dict(keep_vars=True).items()
        if ".lora_" not in key
    }
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            weight = state[f"{name}.weight"]
            state[f"{name}.weight"] = (weight + layer.get_delta_weight("default")).to(weight.dtype)
    return state


def _add_adapter(model: Any, settings: TrainSettings) -> Any:
    """Put LoRA into every linear layer of `model` itself, and return peft's handle on it."""
    from peft import LoraConfig, get_peft_model

    rank = settings.lora_rank
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"peft cannot put LoRA into this model: {error} Leave out --lora-rank.") from None


def _context_tokens(model: Any, settings: TrainSettings) -> int:
    own = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if own and settings.context_tokens and settings.context_tokens > own:
        raise InputError(f"The model reads at most {own:,} tokens. Lower --context-tokens, or leave it out.")
    return settings.context_tokens or own or UNSTATED_CONTEXT_TOKENS
