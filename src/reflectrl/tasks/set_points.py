"""Find the observations that are set points, and the measurements that follow them, from names and units."""

import re
from collections.abc import Sequence

SET_POINT_WORDS = {"setpoint", "sp", "ref", "reference", "target", "goal", "desired"}
# These count only beside a measurement of the same name: `speed_cmd` is a set point, and `last_cmd` is not.
AMBIGUOUS_WORDS = {"set", "command", "cmd"}


def find_set_points(names: Sequence[str], units: Sequence[str] = ()) -> dict[int, list[int]]:
    """Return the index of each set point, with the indices of the measurements that are most likely to follow it.

    A measurement of the same name is preferred, then one in the same unit, then the one that shares most words.
    All that tie are returned, for the caller to choose among.
    """
    words = [_words(name) for name in names]
    stems = [each - SET_POINT_WORDS - AMBIGUOUS_WORDS for each in words]
    plain = [each for each, stem in zip(words, stems, strict=True) if each == stem]
    is_set_point = [
        bool(each & SET_POINT_WORDS or (each & AMBIGUOUS_WORDS and stem in plain))
        for each, stem in zip(words, stems, strict=True)
    ]
    measured = [index for index, flag in enumerate(is_set_point) if not flag]

    def likeness(index: int, set_point: int) -> tuple[bool, bool, float]:
        stem, name = stems[set_point], words[index]
        return (
            stem == name,
            bool(units) and units[index] == units[set_point],
            len(stem & name) / (len(stem | name) or 1),
        )

    followers = {}
    for set_point in (index for index, flag in enumerate(is_set_point) if flag and measured):
        best = max(likeness(index, set_point) for index in measured)
        followers[set_point] = [index for index in measured if likeness(index, set_point) == best]
    return followers


def _words(name: str) -> set[str]:
    """Split a name at case changes, digits and punctuation. "Set point" counts as one word."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return set(re.findall(r"[^\W\d_]+|\d+", re.sub(r"set[\W_]point", "setpoint", spaced)))
