"""Forward passes over rows of unequal length, giving logits only where they are wanted."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

Tokens = tuple[int, ...]
MIN_COMMON_TOKENS = 32  # a shorter common beginning does not pay for a pass of its own
MAX_PADDED_WIDTH = 2  # times the longest row; a cache that padding has made wider is read anew


def can_share_prefixes(model: Any) -> bool:
    """Sharing leaves padding inside a row, which only full attention with rotary positions is blind to."""
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or ())
    windowed = not layer_types and getattr(config, "sliding_window", None)
    recurrent = getattr(model, "_is_stateful", False)
    return hasattr(config, "rope_parameters") and layer_types <= {"full_attention"} and not (windowed or recurrent)


def _common_tokens(rows: Sequence[Tokens]) -> int:
    return len(commonprefix(rows))  # noqa: RUF071 (these are not paths)


def common_length(rows: Sequence[Tokens]) -> int:
    """How much of the rows' common beginning to read once. Each row keeps a token of its own."""
    length = min(_common_tokens(rows), min(map(len, rows)) - 1)
    return length if len(rows) > 1 and length >= MIN_COMMON_TOKENS else 0


class Reader:
    """A batch that a model reads piece by piece. Masks and positions come from lengths, never from a pad id."""

    def __init__(self, model: Any, remember: bool = True) -> None:
        self._model, self._remember = model, remember
        self._device = model.device
        # A purely recurrent model takes a mask of the new tokens only.
        self._attends = model.config.model_type not in ("mamba", "mamba2", "falcon_mamba")
        self._cache: Any = None
        self._seen: torch.Tensor | None = None  # (rows, tokens so far), 0 for padding

    def read(self, rows: Sequence[Tokens], wanted: Sequence[Sequence[int]], pad_left: bool = False) -> torch.Tensor:
        """Continue each row. Returns the logits at its `wanted` positions, row after row: (positions, vocabulary)."""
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
        """Read the beginning of each row, and what rows share only once. With `predict`, the next token's logits."""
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
        """Go on with these rows only. A row may be named more than once."""
        assert self._seen is not None
        index = torch.tensor(rows, device=self._device)
        self._cache.reorder_cache(index)
        self._seen = self._seen[index]

    def rewind(self, lengths: Sequence[int]) -> None:
        """Keep this many tokens of each row. The rest becomes padding."""
        assert self._seen is not None
        self._seen = self._seen * (self._seen.cumsum(1) <= torch.tensor(lengths, device=self._device)[:, None])

    def branch(self, rows: Sequence[int]) -> "Reader":
        """A reader that goes on with these rows, and leaves this one where it is."""
        other = copy.copy(self)
        other._cache = copy.deepcopy(self._cache)
        other.select(rows)
        return other

    @property
    def width(self) -> int:
        return 0 if self._seen is None else self._seen.shape[1]


class History:
    """The contexts of the last turn, as read, so that a turn costs only its new tokens. Needs `can_share_prefixes`."""

    def __init__(self, model: Any) -> None:
        self._model, self._reader = model, Reader(model)
        self._rows: list[Tokens] = []  # sorted

    def start(self, rows: Sequence[Tokens]) -> tuple[Reader, torch.Tensor]:
        """A reader at the end of these rows, and the logits of each one's next token."""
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
        """How many of its tokens have been read, and in which row: always a neighbour in sorted order."""
        place = bisect_left(self._rows, row)
        neighbours = range(max(place - 1, 0), min(place + 1, len(self._rows)))
        return max((_common_tokens([self._rows[number], row[:-1]]), number) for number in neighbours)
