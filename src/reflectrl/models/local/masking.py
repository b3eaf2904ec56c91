"""Which tokens a grammar allows next. It knows nothing of the network, so any sampler can use it:

masker = Masker(tokenizer, vocabulary_size, end_tokens)
constraint = masker.start('start: "yes" | "no"')      # one for each row of a batch
logits.masked_fill_(~constraint.allowed(), -inf)
constraint.advance(token)
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from reflectrl.errors import InputError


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
