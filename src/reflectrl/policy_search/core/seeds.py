"""A search's seeds. They come in streams, so that what one purpose gets does not depend on the others."""

from collections import Counter
from enum import IntEnum

from reflectrl.rollouts.scoring import SEARCH_SEEDS
from reflectrl.runs.run import derive_seed

SEEDS_PER_STREAM = 10**8
PANEL_SIZE = 64


class Stream(IntEnum):
    SEARCH = 0
    RETEST = 1
    PANEL = 2
    CONFIRM = 3
    EVIDENCE = 4
    PLANNING = 5


class Seeds:
    def __init__(self, seed: int) -> None:
        self._first = SEARCH_SEEDS[derive_seed("search", seed) % SEEDS_PER_STREAM]
        self._drawn: Counter[int] = Counter()
        self.panel = self.fresh(PANEL_SIZE, Stream.PANEL)  # on which every race is run

    def fresh(self, count: int, stream: Stream = Stream.SEARCH) -> list[int]:
        start = self._first + stream * SEEDS_PER_STREAM + self._drawn[stream]
        self._drawn[stream] += count
        return list(range(start, start + count))

    def rows(self, count: int, group: int = 1, stream: Stream = Stream.SEARCH) -> list[list[int]]:
        """One episode for each of `count` candidates, with a fresh seed for every `group` of them."""
        seeds = self.fresh(-(-count // group), stream)
        return [[seeds[place // group]] for place in range(count)]
