"""The model being trained, as a chat partner: it encodes conversations, samples replies and scores them."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from jinja2 import TemplateError

from reflectrl.errors import InputError
from reflectrl.finetuning.reader import History, Reader, Tokens, can_share_prefixes, common_length
from reflectrl.models.local.loading import CHAT_OPTIONS
from reflectrl.models.local.masking import Constraint, Masker

Conversation = tuple[str, ...]  # the system message, then the user's and the model's in turn
DIVERGED = "The model's numbers are no longer finite. Start a new run with a lower --learning-rate."
WORTH_SHARING = 0.75  # the part of the work that may remain, for shared prefixes to pay for their extra passes


@dataclass(frozen=True)
class Turn:
    """A reply as it was sampled, and the context to score it in."""

    context: Tokens
    reply: Tokens
    grammar: str | None = None


def pack(turns: Sequence[Turn]) -> list[tuple[Tokens, list[int]]]:
    """Rows of tokens, each with the positions of its replies.

    A turn joins the row before it only if its context continues that row token for token. A template that
    rewrites earlier turns, or a reply that tokenises otherwise than it was sampled, starts a new row.
    """
    rows: list[tuple[Tokens, list[int]]] = []
    for turn in turns:
        continues = rows and turn.context[: len(rows[-1][0])] == rows[-1][0]
        earlier = rows.pop()[1] if continues else []
        tokens = turn.context + turn.reply
        rows.append((tokens, [*earlier, *range(len(turn.context), len(tokens))]))
    return rows


def draw(logits: torch.Tensor, temperature: float, uniforms: Sequence[float]) -> list[int]:
    """One token for each row, by inverting its distribution, so that a row's draw does not depend on the batch."""
    if temperature == 0:
        return logits.argmax(-1).tolist()
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    totals = cumulative[:, -1:]
    if totals.isnan().any():
        raise InputError(DIVERGED)
    levels = torch.tensor([1 - uniform for uniform in uniforms], device=logits.device)[:, None] * totals
    return torch.searchsorted(cumulative, levels)[:, 0].tolist()


class Agent:
    def __init__(
        self, model: Any, tokenizer: Any, context_tokens: int, mixed_precision: bool = False, recomputes: bool = False
    ) -> None:
        self.model, self.tokenizer, self.context_tokens = model, tokenizer, context_tokens
        self._mixed_precision = mixed_precision
        self._shares = can_share_prefixes(model) and not recomputes  # a recomputed layer would fill its cache twice
        stops = model.generation_config.eos_token_id
        stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self.stop_ids = [token for token in dict.fromkeys(stops) if token is not None]
        self._vocabulary_size = model.get_output_embeddings().weight.shape[0]
        self._compiled: dict[str, Constraint] = {}
        self.encode = lru_cache(maxsize=4096)(self._encode)

    def _encode(self, conversation: Conversation) -> Tokens:
        """The tokens after which the model writes its next reply."""
        system, *rest = conversation
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(rest)]
        opening = [{"role": "system", "content": system}] if system else []
        try:
            text = self.tokenizer.apply_chat_template(opening + messages, **CHAT_OPTIONS)
        except TemplateError as error:
            if not system:
                raise InputError(f"The model's chat template failed: {error}. Fix it, or choose another.") from None
            return self._encode(("", f"{system}\n\n{rest[0]}", *rest[1:]))  # some templates have no system role
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_reply(self, text: str) -> Tokens:
        """A reply that somebody else wrote, as if this model had."""
        return (*self.tokenizer.encode(text, add_special_tokens=False), *self.stop_ids[:1])

    def decode(self, reply: Tokens) -> str:
        text: str = self.tokenizer.decode(reply, skip_special_tokens=True)
        return text

    def constraint(self, grammar: str) -> Constraint:
        """A reply's start in `grammar`, which is compiled only once."""
        if grammar not in self._compiled:
            self._compiled[grammar] = self._masker.start(grammar)
        return self._compiled[grammar].copy()

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer, self._vocabulary_size, self.stop_ids)

    def history(self) -> History | None:
        """What `sample` keeps from one turn to the next, if this model can keep anything."""
        return History(self.model) if can_share_prefixes(self.model) else None

    @torch.no_grad()
    def sample(
        self,
        contexts: Sequence[Tokens],
        seeds: Sequence[str],
        temperature: float,
        max_tokens: int,
        grammars: Sequence[str] | None = None,
        history: History | None = None,
    ) -> list[Tokens]:
        """A reply to each context, with its end token unless it was cut off. A finished row leaves the batch."""
        replies: list[list[int]] = [[] for _ in contexts]
        streams = [random.Random(seed) for seed in seeds]
        constraints = [self.constraint(grammar) for grammar in grammars or ()]
        rows = list(range(len(contexts)))
        with self._precision():
            if history:
                reader, logits = history.start(contexts)
            else:
                reader = Reader(self.model)
                logits = reader.start(contexts, predict=True)
            for _ in range(max_tokens):
                logits = logits.float()
                if constraints:
                    allowed = torch.stack([constraints[row].allowed() for row in rows])
                    logits.masked_fill_(~allowed.to(logits.device), -torch.inf)
                tokens = draw(logits, temperature, [streams[row].random() for row in rows])
                for row, token in zip(rows, tokens, strict=True):
                    replies[row].append(token)
                    if constraints and token not in self.stop_ids:
                        constraints[row].advance(token)
                going = [place for place, token in enumerate(tokens) if token not in self.stop_ids]
                if not going or len(replies[rows[0]]) == max_tokens:
                    break
                if len(going) < len(rows):
                    reader.select(going)
                    rows = [rows[place] for place in going]
                logits = reader.read([(tokens[place],) for place in going], [[0]] * len(rows))
        return [tuple(reply) for reply in replies]

    def log_probs(
        self, episodes: Sequence[Sequence[Turn]], temperature: float, model: Any = None
    ) -> list[torch.Tensor]:
        """For each episode, the log-probability of every reply token under the distribution that samples it."""
        rows = [row for turns in episodes for row in pack(turns)]
        with self._precision():
            logits = _logits_before(self.model if model is None else model, rows, self._shares).float()
        if temperature != 1:
            logits = logits / temperature
        turns = [turn for episode in episodes for turn in episode]
        if any(turn.grammar for turn in turns):
            allowed = torch.stack([row for turn in turns for row in self._allowed_along(turn)])
            logits = logits.masked_fill(~allowed.to(logits.device), -torch.inf)
        targets = torch.tensor([token for turn in turns for token in turn.reply], device=logits.device)
        log_probs = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return list(log_probs.split([sum(len(turn.reply) for turn in episode) for episode in episodes]))

    def _allowed_along(self, turn: Turn) -> Iterator[torch.Tensor]:
        """What could have been sampled in place of each token of the reply."""
        constraint = self.constraint(turn.grammar) if turn.grammar else None
        for token in turn.reply:
            yield constraint.allowed() if constraint else torch.ones(self._vocabulary_size, dtype=torch.bool)
            if constraint and token not in self.stop_ids:
                constraint.advance(token)

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._mixed_precision)


def _logits_before(model: Any, rows: Sequence[tuple[Tokens, list[int]]], may_share: bool) -> torch.Tensor:
    """The logits that predict the rows' marked tokens. A prompt that rows share is read, and differentiated, once."""
    prefixes = [tokens[: marked[0] - 1] for tokens, marked in rows]
    shares = may_share and _sharing_pays(prefixes, rows)
    reader = Reader(model, remember=shares)
    if shares:
        reader.start(prefixes, predict=False)
    starts = [len(prefix) if shares else 0 for prefix in prefixes]
    return reader.read(
        [tokens[start:-1] for (tokens, _), start in zip(rows, starts, strict=True)],
        [[position - 1 - start for position in marked] for (_, marked), start in zip(rows, starts, strict=True)],
    )


def _sharing_pays(prefixes: Sequence[Tokens], rows: Sequence[tuple[Tokens, list[int]]]) -> bool:
    distinct = list(set(prefixes))
    common = common_length(distinct)
    rest = max(len(tokens) - len(prefix) for (tokens, _), prefix in zip(rows, prefixes, strict=True))
    work = common + len(distinct) * (max(map(len, distinct)) - common) + len(rows) * rest
    return all(prefixes) and work < WORTH_SHARING * len(rows) * max(len(tokens) for tokens, _ in rows)
