"""The policies tried, as the model reads them."""

import bisect
import math
from dataclasses import dataclass
from itertools import islice

import numpy as np

from reflectrl.models.tokens import estimate_tokens


def vector_text(vector: np.ndarray) -> str:
    return f"[{', '.join([f'{value + 0:.4g}' for value in vector.tolist()])}]"


def score_text(mean: float | None, episodes: int) -> str:
    """As the papers give it."""
    return "the simulation failed" if mean is None else f"{mean:.5g}" + (" (one episode)" if episodes == 1 else "")


@dataclass(frozen=True)
class Line:
    place: int
    score: float
    text: str
    tokens: int


class History:
    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self.tokens = 0  # of all lines
        self._lines: list[Line] = []
        self._best_first: list[Line] = []

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, vector: np.ndarray, mean: float | None, score: str, note: str = "") -> None:
        """`mean` ranks the line, and `score` is what it says."""
        text = f"{vector_text(vector)} -> {score}" + (f"\n{note}" if note else "")
        line = Line(len(self._lines), -math.inf if mean is None else mean, text, estimate_tokens(text) + 1)
        self._lines.append(line)
        self.tokens += line.tokens
        bisect.insort(self._best_first, line, key=lambda each: -each.score)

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
