"""Sampling a reply under a grammar.

`Masker` and `Constraint` say which tokens the grammar allows next. They know nothing of the network, so training uses
them too. `Sampler` draws the reply, and tokens that the grammar forces cost it no forward pass.
"""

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


class Constraint:
    """The state of one reply in its grammar. Mask the logits with `allowed`, draw a token, and `advance` by it."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher, self._vocabulary_size = matcher, vocabulary_size

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> torch.Tensor:
        """Return a boolean mask of the tokens that may come next. End tokens are allowed where the reply may stop."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return torch.from_numpy(np.unpackbits(bits, count=self._vocabulary_size, bitorder="little").view(bool))

    def forced(self) -> list[int]:
        """Return the tokens that must come next, and so need no sampling. It does not advance."""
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
        """Return a constraint at the start of `grammar`, which is in llguidance's Lark dialect."""
        constraint = Constraint(LLMatcher(self._tokenizer, grammar, log_level=0), self._vocabulary_size)
        constraint._check()
        return constraint

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens exactly as the grammar saw it."""
        return self._tokenizer.decode_str(list(tokens))

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text` as they would be in the middle of a reply."""
        return self._tokenizer.tokenize_str(text)


TOP_TOKENS = 50  # prose is drawn from the likeliest tokens only, as `generate` does
MAX_REASON_TOKENS = 24
COLDEST = 1e-4  # stands in for a temperature of zero, and still ranks the second choices
_SENTENCE_END = re.compile(r'"|[^\W\d]{2}[.!?]$')


@dataclass
class ChoiceNode:
    """A node in the tree of replies: the allowed tokens, and the log probability that is left under each."""

    tokens: np.ndarray
    log_mass: np.ndarray
    after: dict[int, "ChoiceNode"] = field(default_factory=dict)


@dataclass
class Sampler:
    """Draws free text or a parameter vector from a function that gives next-token logits."""

    logits: Callable[[Sequence[int]], Tensor]  # returns the logits of the next token, given the reply so far
    masker: Masker
    end_tokens: Collection[int]
    temperature: float
    rng: np.random.Generator

    def text(
        self, grammar: str, limit: int, after: Sequence[int] = (), until: re.Pattern[str] | None = None
    ) -> tuple[list[int], bool]:
        """Return at most `limit` tokens that follow `after`, and whether the limit cut them off."""
        constraint = self.masker.start(grammar)
        reply: list[int] = []
        while not constraint.finished and not (until and until.search(self.masker.decode(reply))):
            if len(reply) >= limit:
                return reply[:limit], True
            if not (tokens := constraint.forced()):
                node = self._choice_node(constraint, [*after, *reply])
                likeliest = np.sort(np.argpartition(node.log_mass, -min(TOP_TOKENS, len(node.tokens)))[-TOP_TOKENS:])
                tokens = [int(node.tokens[likeliest[self._draw(node.log_mass[likeliest])]])]
                if tokens[0] in self.end_tokens:
                    break
            constraint.advance(*tokens)
            reply += tokens
        return reply, False

    def vector(self, form: VectorFormat) -> tuple[str, int]:
        """Return a whole JSON reply with a vector that was not tried, and its length in tokens."""
        tokens, params = self._untried_vector(form)
        tokens += self.masker.encode(' "')
        words, cut_off = self.text(REST_OF_STRING, MAX_REASON_TOKENS, after=tokens, until=_SENTENCE_END)
        reason = self.masker.decode(words).partition('"')[0].strip() + ("..." if cut_off else "")
        return json.dumps({"params": params, "reason": reason}, ensure_ascii=False), len(tokens) + len(words)

    def _untried_vector(self, form: VectorFormat) -> tuple[list[int], list[float]]:
        """Sample without replacement: a repeat's probability is taken out, and the draw is made again.

        This is the model's own distribution given that the vector is new. Masking a repeat as it is written
        would instead only ever change its last digit. Nodes that were already seen need no step.
        """
        tried = _excluded(form)
        start = self.masker.start(vector_grammar(form))
        root: dict[int, ChoiceNode] = {}
        while True:
            constraint, nodes, choice = start.copy(), root, 0
            reply: list[int] = []
            path: list[tuple[ChoiceNode, int]] = []
            while not constraint.finished:
                if not (tokens := constraint.forced()):
                    if choice not in nodes:
                        nodes[choice] = self._choice_node(constraint, reply)
                    node = nodes[choice]
                    choice, nodes = self._draw(node.log_mass), node.after
                    path.append((node, choice))
                    tokens = [int(node.tokens[choice])]
                constraint.advance(*tokens)
                reply += tokens
            params = json.loads(self.masker.decode(reply) + "null}")["params"]
            if tuple(params) not in tried:
                return reply, params
            _remove_probability(path)

    def _choice_node(self, constraint: Constraint, reply: list[int]) -> ChoiceNode:
        tokens = np.flatnonzero(constraint.allowed().numpy())
        if len(tokens) == 1:
            return ChoiceNode(tokens, np.zeros(1))
        scores = np.nan_to_num(self.logits(reply).numpy()[tokens]).astype(float) / max(self.temperature, COLDEST)
        scores -= scores.max()
        return ChoiceNode(tokens, scores - np.log(np.exp(scores).sum()))

    def _draw(self, log_mass: np.ndarray) -> int:
        return int(np.argmax(log_mass + self.rng.gumbel(size=len(log_mass))))


def _remove_probability(path: list[tuple[ChoiceNode, int]]) -> None:
    """Subtract one reply's probability from every node on its path."""
    log_share_left = -np.inf
    for node, choice in reversed(path):
        before = np.logaddexp.reduce(node.log_mass)
        node.log_mass[choice] += log_share_left
        log_share_left = np.logaddexp.reduce(node.log_mass) - before


def _excluded(form: VectorFormat) -> set[tuple[float, ...]]:
    """Return the tried vectors, rounded as a prompt shows them, or none if no other vector is possible."""
    low, high = grid_ends(form)
    tried = {tuple(round(float(value), form.decimals) for value in vector) for vector in form.tried}
    if form.choices is not None:
        values = len(set(form.choices))
        reachable = [vector for vector in tried if set(vector) <= set(form.choices)]
    else:
        values = high - low + 1
        reachable = [vector for vector in tried if all(low <= round(x * 10**form.decimals) <= high for x in vector)]
    return tried if len(reachable) < values**form.size else set()
