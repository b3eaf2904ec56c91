"""Writing a reply under a grammar. Tokens that the grammar forces cost no step of their own."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from reflectrl.models.chat import VectorFormat
from reflectrl.models.local.grammars import REST_OF_STRING, grid_ends, vector_grammar
from reflectrl.models.local.masking import Constraint, Masker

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
