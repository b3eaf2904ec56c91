"""The policies tried, as the model reads them."""

import bisect
import math
from dataclasses import dataclass
from itertools import islice

import numpy as np

from reflectrl.models.tokens import estimate_tokens


def vector_text(vector: np.ndarray) -> str:
    return f"[{', '.join([f'{value + 0:.4g}' for value in vector.tolist()])}]"


@dataclass(frozen=True)
class Line:
    place: int
    score: float
    text: str
    tokens: int


class History:
    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._lines: list[Line] = []
        self._best_first: list[Line] = []

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, vector: np.ndarray, mean: float | None, episodes: int, note: str = "") -> None:
        self._lines.append(line := self.line(vector, mean, episodes, note))
        bisect.insort(self._best_first, line, key=lambda each: -each.score)

    def line(self, vector: np.ndarray, mean: float | None, episodes: int, note: str = "") -> Line:
        if mean is None:
            outcome = "the simulation failed"
        else:
            outcome = f"{mean:.5g}" + (" (one episode)" if episodes == 1 else "")
        text = f"{vector_text(vector)} -> {outcome}" + (f"\n{note}" if note else "")
        return Line(len(self._lines), -math.inf if mean is None else mean, text, estimate_tokens(text) + 1)

    def text(self, tokens: int) -> str:
        """Oldest first. When not all fit, the best get half of the room and the latest get the rest."""
        chosen: dict[int, Line] = {}
        used = 0
        passes = [(islice(reversed(self._lines), self._limit), tokens)]
        if self._limit is None:
            passes.insert(0, (islice(self._best_first, None), tokens // 2))
        for lines, room in passes:
            for line in lines:
                if line.place not in chosen:
                    if used + line.tokens > room and chosen:
                        break
                    chosen[line.place] = line
                    used += line.tokens
        return "\n".join(chosen[place].text for place in sorted(chosen))
