"""The language model being trained: it encodes conversations, samples replies and scores their tokens.

Its forward passes take rows of unequal length, read a shared prefix only once, and give logits only where wanted.
"""

import copy
import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError

from reflectrl.base.errors import InputError
from reflectrl.models.inference import Constraint, Masker
from reflectrl.models.local import CHAT_OPTIONS

Tokens = tuple[int, ...]
MIN_COMMON_TOKENS = 32  # a shorter common beginning does not pay for a pass of its own
MAX_PADDED_WIDTH = 2  # a cache that padding has made this many times as wide as its longest row is rebuilt


def can_share_prefixes(model: Any) -> bool:
    """Return whether rows may have padding in the middle, as sharing a prefix requires.

    Only full attention with rotary positions is unaffected by it.
    """
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or ())
    windowed = not layer_types and getattr(config, "sliding_window", None)
    recurrent = getattr(model, "_is_stateful", False)
    return hasattr(config, "rope_parameters") and layer_types <= {"full_attention"} and not (windowed or recurrent)


def _common_tokens(rows: Sequence[Tokens]) -> int:
    return len(commonprefix(rows))  # noqa: RUF071 (these are not paths)


def common_length(rows: Sequence[Tokens]) -> int:
    """Return how many leading tokens of the rows to read only once. Each row keeps at least one of its own."""
    length = min(_common_tokens(rows), min(map(len, rows)) - 1)
    return length if len(rows) > 1 and length >= MIN_COMMON_TOKENS else 0


class Reader:
    """A batch of rows that a model reads piece by piece, with their key-value cache.

    Masks and positions come from the rows' lengths, never from a pad id.
    """

    def __init__(self, model: Any, remember: bool = True) -> None:
        self._model, self._remember = model, remember
        self._device = model.device
        # A purely recurrent model takes a mask of the new tokens only.
        self._attends = model.config.model_type not in ("mamba", "mamba2", "falcon_mamba")
        self._cache: Any = None
        self._seen: torch.Tensor | None = None  # (rows, tokens so far), 0 for padding

    def read(self, rows: Sequence[Tokens], wanted: Sequence[Sequence[int]], pad_left: bool = False) -> torch.Tensor:
        """Append tokens to each row.

        Return the logits at the `wanted` positions, row after row: (positions, vocabulary).
        """
        width = max(map(len, rows))
        ids, present = np.zeros((2, len(rows), width), np.int64)
        picked: list[int] = []
        for number, (row, positions) in enumerate(zip(rows, wanted, strict=True)):
            start = width - len(row) if pad_left else 0
            ids[number, start : start + len(row)] = row
            present[number, start : start + len(row)] = 1
            picked += [number * width + start + position for position in positions]
        mask = torch.from_numpy(present).to(self._device)
        self._seen = mask if self._seen is None else torch.cat([self._seen, mask], dim=1)
        index = torch.tensor(picked, dtype=torch.long, device=self._device)
        # Picking inside the model keeps whatever it does to its logits afterwards, such as Gemma's soft cap.
        with self._model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: inputs[0].flatten(0, 1).index_select(0, index)[None]
        ):
            output = self._model(
                input_ids=torch.from_numpy(ids).to(self._device),
                attention_mask=self._seen if self._attends else mask,
                position_ids=(self._seen.cumsum(1)[:, -width:] - 1).clamp(min=0),
                cache=self._cache,
                use_cache=self._remember,
            )
        self._cache = output.cache if self._remember else None
        logits: torch.Tensor = output.logits[0]
        return logits

    def start(self, rows: Sequence[Tokens], predict: bool) -> torch.Tensor:
        """Read the rows' first tokens, and what they share only once.

        With `predict`, return the next token's logits.
        """
        numbers = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        distinct = list(numbers)
        if can_share_prefixes(self._model) and (common := common_length(distinct)):
            self.read([distinct[0][:common]], [[]])
            self.select([0] * len(distinct))
            distinct = [row[common:] for row in distinct]
        logits = self.read(distinct, [[len(row) - 1] if predict else [] for row in distinct], pad_left=True)
        if len(distinct) == len(rows):
            return logits
        order = [numbers[row] for row in rows]
        self.select(order)
        return logits[order] if predict else logits

    def select(self, rows: Sequence[int]) -> None:
        """Keep only these rows. A row may be named more than once."""
        assert self._seen is not None
        index = torch.tensor(rows, device=self._device)
        self._cache.reorder_cache(index)
        self._seen = self._seen[index]

    def rewind(self, lengths: Sequence[int]) -> None:
        """Keep this many tokens of each row. The rest becomes padding."""
        assert self._seen is not None
        self._seen = self._seen * (self._seen.cumsum(1) <= torch.tensor(lengths, device=self._device)[:, None])

    def branch(self, rows: Sequence[int]) -> "Reader":
        """Return a copy that has only these rows, and leave this one unchanged."""
        other = copy.copy(self)
        other._cache = copy.deepcopy(self._cache)
        other.select(rows)
        return other

    @property
    def width(self) -> int:
        return 0 if self._seen is None else self._seen.shape[1]


class History:
    """The cache of the previous turn's contexts, so that a turn costs only its new tokens.

    Needs `can_share_prefixes`.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._reader = model, Reader(model)
        self._rows: list[Tokens] = []  # the rows, in sorted order

    def start(self, rows: Sequence[Tokens]) -> tuple[Reader, torch.Tensor]:
        """Return a reader that has read these rows, and the logits of each row's next token."""
        distinct = sorted(set(rows))
        if 0 < self._reader.width <= MAX_PADDED_WIDTH * max(map(len, distinct)):
            lengths, numbers = zip(*map(self._longest_match, distinct), strict=True)
            self._reader.select(numbers)
            self._reader.rewind(lengths)
            new = [row[length:] for row, length in zip(distinct, lengths, strict=True)]
            logits = self._reader.read(new, [[len(row) - 1] for row in new], pad_left=True)
        else:
            self._reader = Reader(self._model)
            logits = self._reader.start(distinct, predict=True)
        self._rows = distinct
        order = [bisect_left(distinct, row) for row in rows]
        return self._reader.branch(order), logits[order]

    def _longest_match(self, row: Tokens) -> tuple[int, int]:
        """Return (tokens in common, row number) for the closest cached row: a neighbour in sorted order."""
        place = bisect_left(self._rows, row)
        neighbours = range(max(place - 1, 0), min(place + 1, len(self._rows)))
        return max((_common_tokens([self._rows[number], row[:-1]]), number) for number in neighbours)


Conversation = tuple[str, ...]  # the system message, then the user's and the model's in turn
DIVERGED = "The model's numbers are no longer finite. Start a new run with a lower --learning-rate."
WORTH_SHARING = 0.75  # prefixes are shared only if that cuts the work to this share, since it takes extra passes


@dataclass(frozen=True)
class Turn:
    """A reply as it was sampled, and the context to score it in."""

    context: Tokens
    reply: Tokens
    grammar: str | None = None


def pack(turns: Sequence[Turn]) -> list[tuple[Tokens, list[int]]]:
    """Join an episode's turns into rows of tokens, each with the positions of its replies.

    A turn joins the row before it only if its context continues that row token for token. A template that rewrites
    earlier turns, or a reply that tokenises otherwise than it was sampled, starts a new row.
    """
    rows: list[tuple[Tokens, list[int]]] = []
    for turn in turns:
        continues = rows and turn.context[: len(rows[-1][0])] == rows[-1][0]
        earlier = rows.pop()[1] if continues else []
        tokens = turn.context + turn.reply
        rows.append((tokens, [*earlier, *range(len(turn.context), len(tokens))]))
    return rows


def draw(logits: torch.Tensor, temperature: float, uniforms: Sequence[float]) -> list[int]:
    """Sample a token for each row by inverting its distribution, so that a row's draw does not depend on the batch."""
    if temperature == 0:
        return logits.argmax(-1).tolist()
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    totals = cumulative[:, -1:]
    if totals.isnan().any():
        raise InputError(DIVERGED)
    levels = torch.tensor([1 - uniform for uniform in uniforms], device=logits.device)[:, None] * totals
    return torch.searchsorted(cumulative, levels)[:, 0].tolist()


class Agent:
    """A causal language model and its tokenizer, used as a chat policy."""

    def __init__(
        self, model: Any, tokenizer: Any, context_tokens: int, mixed_precision: bool = False, one_pass: bool = False
    ) -> None:
        """With `one_pass`, `log_probs` calls the model exactly once, and so shares no prefix."""
        self.model, self.tokenizer, self.context_tokens = model, tokenizer, context_tokens
        self._mixed_precision = mixed_precision
        self._shares = can_share_prefixes(model) and not one_pass
        stops = model.generation_config.eos_token_id
        stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self.stop_ids = [token for token in dict.fromkeys(stops) if token is not None]
        self._vocabulary_size = model.get_output_embeddings().weight.shape[0]
        self._compiled: dict[str, Constraint] = {}
        self.encode = lru_cache(maxsize=4096)(self._encode)

    def _encode(self, conversation: Conversation) -> Tokens:
        """Return the tokens after which the model writes its next reply."""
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
        """Return the tokens of a reply that was written elsewhere, as if this model had sampled it."""
        return (*self.tokenizer.encode(text, add_special_tokens=False), *self.stop_ids[:1])

    def decode(self, reply: Tokens) -> str:
        text: str = self.tokenizer.decode(reply, skip_special_tokens=True)
        return text

    def constraint(self, grammar: str) -> Constraint:
        """Return a new constraint for one reply in `grammar`, which is compiled only once."""
        if grammar not in self._compiled:
            self._compiled[grammar] = self._masker.start(grammar)
        return self._compiled[grammar].copy()

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer, self._vocabulary_size, self.stop_ids)

    def history(self) -> History | None:
        """Return a cache for `sample` to keep between turns, or None if this model cannot use one."""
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
        """Sample a reply to each context. It ends with the end token, unless it was cut off at `max_tokens`."""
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
        """Return, for each episode, the log-probability of every reply token under the sampling distribution."""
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
        """Yield, for each token of the reply, the mask of tokens that the grammar allowed in its place."""
        constraint = self.constraint(turn.grammar) if turn.grammar else None
        for token in turn.reply:
            yield constraint.allowed() if constraint else torch.ones(self._vocabulary_size, dtype=torch.bool)
            if constraint and token not in self.stop_ids:
                constraint.advance(token)

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._mixed_precision)


def _logits_before(model: Any, rows: Sequence[tuple[Tokens, list[int]]], may_share: bool) -> torch.Tensor:
    """Return the logits that predict the rows' marked tokens. A shared prompt is read and differentiated once."""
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
    """Return whether reading shared prefixes once saves enough work to be worth the extra passes."""
    distinct = list(set(prefixes))
    common = common_length(distinct)
    rest = max(len(tokens) - len(prefix) for (tokens, _), prefix in zip(rows, prefixes, strict=True))
    work = common + len(distinct) * (max(map(len, distinct)) - common) + len(rows) * rest
    return all(prefixes) and work < WORTH_SHARING * len(rows) * max(len(tokens) for tokens, _ in rows)
