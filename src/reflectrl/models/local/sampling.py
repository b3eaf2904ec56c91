"""Writing a reply under a grammar. Tokens that the grammar forces cost no forward pass."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from torch import Tensor

from reflectrl.base.errors import InputError
from reflectrl.models.chat import VectorFormat
from reflectrl.models.local.grammars import REST_OF_STRING, grid_ends, vector_grammar

# Which tokens a grammar allows next. It knows nothing of the network, so any sampler can use it:
#
# masker = Masker(tokenizer, vocabulary_size, end_tokens)
# constraint = masker.start('start: "yes" | "no"')      # one for each row of a batch
# logits.masked_fill_(~constraint.allowed(), -inf)
# constraint.advance(token)


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher, self._vocabulary_size = matcher, vocabulary_size

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> torch.Tensor:
        """A boolean for each token. End tokens are allowed where the reply may stop."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return torch.from_numpy(np.unpackbits(bits, count=self._vocabulary_size, bitorder="little").view(bool))

    def forced(self) -> list[int]:
        """The tokens that must come next, and so need no sampling. It does not advance."""
        return self._matcher.compute_ff_tokens()

    def advance(self, *tokens: int) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary_size)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The reply's grammar cannot be enforced: {self._matcher.get_error()[:300]}. Simplify it.")


class Masker:
    """Makes constraints for one tokeniser. Building it takes about a second, so keep it."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, end_tokens: Sequence[int]) -> None:
        self._vocabulary_size = vocabulary_size
        self._tokenizer = from_tokenizer(tokenizer, max(vocabulary_size, len(tokenizer)), list(end_tokens))

    def start(self, grammar: str) -> Constraint:
        """A constraint at the start of `grammar`, in llguidance's Lark dialect."""
        constraint = Constraint(LLMatcher(self._tokenizer, grammar, log_level=0), self._vocabulary_size)
        constraint._check()
        return constraint

    def decode(self, tokens: Sequence[int]) -> str:
        """The text exactly as the grammar saw it."""
        return self._tokenizer.decode_str(list(tokens))

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` in the middle of a reply."""
        return self._tokenizer.tokenize_str(text)


# Writing a reply under a grammar. Tokens that the grammar forces cost no step of their own.

TOP_TOKENS = 50  # prose is drawn from the likeliest tokens only, as `generate` does
MAX_REASON_TOKENS = 24
COLDEST = 1e-4  # stands in for a temperature of zero, and still ranks the second choices
_SENTENCE_END = re.compile(r'"|[^\W\d]{2}[.!?]$')


@dataclass
class Fork:
    """A place in a vector where the model has a choice, with the probability left behind each token."""

    tokens: np.ndarray
    log_mass: np.ndarray
    after: dict[int, "Fork"] = field(default_factory=dict)


@dataclass
class Sampler:
    logits: Callable[[Sequence[int]], Tensor]  # of the token after a reply's beginning
    masker: Masker
    end_tokens: Collection[int]
    temperature: float
    rng: np.random.Generator

    def text(
        self, grammar: str, limit: int, after: Sequence[int] = (), until: re.Pattern[str] | None = None
    ) -> tuple[list[int], bool]:
        """At most `limit` tokens that follow `after`, and whether the limit cut them off."""
        constraint = self.masker.start(grammar)
        reply: list[int] = []
        while not constraint.finished and not (until and until.search(self.masker.decode(reply))):
            if len(reply) >= limit:
                return reply[:limit], True
            if not (tokens := constraint.forced()):
                fork = self._fork(constraint, [*after, *reply])
                likeliest = np.sort(np.argpartition(fork.log_mass, -min(TOP_TOKENS, len(fork.tokens)))[-TOP_TOKENS:])
                tokens = [int(fork.tokens[likeliest[self._draw(fork.log_mass[likeliest])]])]
                if tokens[0] in self.end_tokens:
                    break
            constraint.advance(*tokens)
            reply += tokens
        return reply, False

    def vector(self, form: VectorFormat) -> tuple[str, int]:
        """A whole JSON reply with a vector that was not tried, and its length in tokens."""
        tokens, params = self._untried_vector(form)
        tokens += self.masker.encode(' "')
        words, cut_off = self.text(REST_OF_STRING, MAX_REASON_TOKENS, after=tokens, until=_SENTENCE_END)
        reason = self.masker.decode(words).partition('"')[0].strip() + ("..." if cut_off else "")
        return json.dumps({"params": params, "reason": reason}, ensure_ascii=False), len(tokens) + len(words)

    def _untried_vector(self, form: VectorFormat) -> tuple[list[int], list[float]]:
        """Sample without replacement: a repeat's probability is taken out, and the draw is made again.

        This is the model's own distribution given that the vector is new. Masking a repeat as it is written
        would instead only ever change its last digit. Forks that were already seen need no step.
        """
        tried = _excluded(form)
        start = self.masker.start(vector_grammar(form))
        root: dict[int, Fork] = {}
        while True:
            constraint, forks, choice = start.copy(), root, 0
            reply: list[int] = []
            path: list[tuple[Fork, int]] = []
            while not constraint.finished:
                if not (tokens := constraint.forced()):
                    if choice not in forks:
                        forks[choice] = self._fork(constraint, reply)
                    fork = forks[choice]
                    choice, forks = self._draw(fork.log_mass), fork.after
                    path.append((fork, choice))
                    tokens = [int(fork.tokens[choice])]
                constraint.advance(*tokens)
                reply += tokens
            params = json.loads(self.masker.decode(reply) + "null}")["params"]
            if tuple(params) not in tried:
                return reply, params
            _remove(path)

    def _fork(self, constraint: Constraint, reply: list[int]) -> Fork:
        tokens = np.flatnonzero(constraint.allowed().numpy())
        if len(tokens) == 1:
            return Fork(tokens, np.zeros(1))
        scores = np.nan_to_num(self.logits(reply).numpy()[tokens]).astype(float) / max(self.temperature, COLDEST)
        scores -= scores.max()
        return Fork(tokens, scores - np.log(np.exp(scores).sum()))

    def _draw(self, log_mass: np.ndarray) -> int:
        return int(np.argmax(log_mass + self.rng.gumbel(size=len(log_mass))))


def _remove(path: list[tuple[Fork, int]]) -> None:
    """Take one reply's probability out of every fork on its way."""
    log_share_left = -np.inf
    for fork, choice in reversed(path):
        before = np.logaddexp.reduce(fork.log_mass)
        fork.log_mass[choice] += log_share_left
        log_share_left = np.logaddexp.reduce(fork.log_mass) - before


def _excluded(form: VectorFormat) -> set[tuple[float, ...]]:
    """The tried vectors as a prompt shows them; none, if that would leave nothing to say."""
    low, high = grid_ends(form)
    tried = {tuple(round(float(value), form.decimals) for value in vector) for vector in form.tried}
    if form.choices is not None:
        values = len(set(form.choices))
        reachable = [vector for vector in tried if set(vector) <= set(form.choices)]
    else:
        values = high - low + 1
        reachable = [vector for vector in tried if all(low <= round(x * 10**form.decimals) <= high for x in vector)]
    return tried if len(reachable) < values**form.size else set()
