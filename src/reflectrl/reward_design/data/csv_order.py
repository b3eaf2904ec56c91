"""Putting a log's rows in order and finding where its episodes end. Whatever is moved, dropped or cut is said."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from reflectrl.errors import InputError
from reflectrl.reward_design.data.dataset import notice


@dataclass(frozen=True)
class Log:
    """A file's rows. `values` has a matrix for each role, `step` and `time` among them where the file has those."""

    path: Path
    lines: np.ndarray
    episodes: np.ndarray | None  # the episode column's labels
    values: dict[str, np.ndarray]
    is_dated: bool  # whether `time` is the calendar's, and so never starts again

    def take(self, rows: np.ndarray) -> "Log":
        values = {role: matrix[rows] for role, matrix in self.values.items()}
        episodes = None if self.episodes is None else self.episodes[rows]
        return replace(self, lines=self.lines[rows], episodes=episodes, values=values)

    @property
    def clocks(self) -> dict[str, np.ndarray]:
        """The most telling first. Only dates say which episode came first."""
        roles = ("time", "step") if self.is_dated else ("step", "time")
        return {role: self.values[role][:, 0] for role in roles if role in self.values}

    @property
    def flagged(self) -> np.ndarray:
        return (self.values["terminals"][:, 0] != 0) | (self.values["timeouts"][:, 0] != 0)

    # Each of these has an entry for each row but the last, which compares it with the next.

    @property
    def same_episode(self) -> np.ndarray:
        return np.ones(len(self.lines) - 1, bool) if self.episodes is None else self.episodes[:-1] == self.episodes[1:]

    @property
    def same_moment(self) -> np.ndarray:
        return np.all([self.same_episode, *(np.diff(clock) == 0 for clock in self.clocks.values())], axis=0)

    @property
    def same_values(self) -> np.ndarray:
        alike = [np.isclose(matrix[:-1], matrix[1:], 0, 0, True).all(axis=1) for matrix in self.values.values()]
        return np.all([self.same_episode, *alike], axis=0)


def put_in_order(log: Log) -> Log:
    return _without_repeats(_sorted(log) if log.clocks else log)


def episode_ends(log: Log) -> np.ndarray:
    """The rows after which the episode column changes, the clock starts again, or rows are missing."""
    ends = ~log.same_episode
    if log.episodes is not None:
        _require_unbroken_episodes(log)
    for role, clock in log.clocks.items():
        ticks = np.diff(clock)
        open_ended = ~ends & ~log.flagged[:-1]
        restarts_are_usual = log.episodes is None and not (role == "time" and log.is_dated)
        longest = _longest_tick(ticks[open_ended], may_be_uneven=role == "time")
        jumps = open_ended & ((ticks > longest) | (ticks < 0) & (not restarts_are_usual))
        if jumps.any():
            notice(
                f"In {log.path}, the {role} jumps after line {log.lines[jumps.argmax()]} "
                f"({jumps.sum():,} in all). The episode is split at each gap, so that no transition spans one."
            )
        ends |= jumps | (ticks < 0)
    return np.append(ends, log.episodes is not None or ends.any())


def _sorted(log: Log) -> Log:
    moves = {role: np.sign(np.diff(clock))[log.same_episode] for role, clock in log.clocks.items()}
    trends = {role: moves[role].sum() for role in ("step", "time") if role in moves}
    ends_with_an_end = log.flagged[-1] and not log.flagged[0]
    newest_first = max(trends.values(), key=abs) < 0 and (log.is_dated or not ends_with_an_end)
    ordered = log.take(np.arange(len(log.lines))[::-1]) if newest_first else log
    leading, own = next(iter(moves.items()))
    is_shuffled = min((own < 0).sum(), (own > 0).sum()) > max(len(own) / 4, 1)
    if not (is_shuffled or log.is_dated):
        countdowns = [role for role, trend in trends.items() if (trend > 0 if newest_first else trend < 0)]
        ordered = replace(ordered, values=ordered.values | {role: -ordered.values[role] for role in countdowns})
    # Without any of these, a clock that goes back is the start of the next episode.
    if log.episodes is not None or log.is_dated or is_shuffled:
        ordered = _by_episode_and_clock(ordered, newest_first)
    if not np.array_equal(ordered.lines, log.lines):
        fault = "run newest first" if newest_first and not is_shuffled else "are out of order"
        notice(f"The rows of {log.path} {fault}. They are put in order of their {leading}.")
    return ordered


def _by_episode_and_clock(log: Log, is_reversed: bool) -> Log:
    """The sorted log, if that is needed and leaves no doubt. A clock that repeats an hour would be interleaved."""
    clock, *finer = log.clocks.values()
    labels = np.zeros(len(clock)) if log.episodes is None else log.episodes
    names, episodes = np.unique(labels, return_inverse=True)
    goes_back = (np.diff(clock) < 0) & log.same_episode
    if not (is_reversed or goes_back.any() or (~log.same_episode).sum() >= len(names)):
        return log
    starts = np.full(len(names), np.inf)
    np.minimum.at(starts, episodes, clock)
    lengths = np.char.str_len(names.astype(str))  # so that episode 10 follows episode 9
    keys = (*finer, clock, episodes, lengths[episodes], starts[episodes] * log.is_dated)
    result = log.take(np.lexsort(keys))
    outlives_its_end = result.flagged[:-1] & ~result.flagged[1:] & result.same_episode
    is_doubtful = _ties(result) > _ties(log) or (log.episodes is not None and outlives_its_end.any())
    return log if is_doubtful else result


def _ties(log: Log) -> int:
    return int((log.same_moment & ~log.same_values).sum())


def _without_repeats(log: Log) -> Log:
    """A steady plant repeats its values too, so only a fine clock, or every row being doubled, shows a repeat."""
    repeats, ties = log.same_values, _ties(log) if log.clocks else 0
    if not log.clocks or ties > len(repeats) / 100:
        is_doubled = len(repeats) % 2 and repeats[::2].all() and not repeats.all()
        repeats = (np.arange(len(repeats)) % 2 == 0) & bool(is_doubled)
    if ties:
        notice(
            f"In {log.path}, {ties:,} rows have the clock reading of the row before, but other values. They are read "
            "as consecutive steps. If they come from several machines, name the machine's column 'episode'."
        )
    if not repeats.any():
        return log
    notice(
        f"Line {log.lines[repeats.argmax() + 1]} of {log.path} is a duplicate. "
        f"Such rows are dropped ({repeats.sum():,} in all)."
    )
    return log.take(np.flatnonzero(np.append(True, ~repeats)))


def _longest_tick(ticks: np.ndarray, may_be_uneven: bool) -> float:
    """Half as long again as the usual tick, and longer still for a clock that is uneven anyway."""
    if not (ticks > 0).any():
        return np.inf
    median, usual = np.quantile(ticks[ticks > 0], [0.5, 0.8 if may_be_uneven else 0.5], method="lower")
    return float(1.5 * usual + 3 * (usual - median))


def _require_unbroken_episodes(log: Log) -> None:
    assert log.episodes is not None
    last = np.append(~log.same_episode, True)
    restarts = np.append(np.diff(log.clocks.get("step", log.lines * 0)) < 0, False) & ~log.flagged
    seen = set()
    for row in np.flatnonzero(last | restarts):
        if log.episodes[row] in seen or not last[row]:
            raise InputError(
                f"Near line {log.lines[row]} of {log.path}, the rows of episode '{log.episodes[row][:40]}' are out of "
                "order. Give each episode its own number, and sort the file by episode, then by step."
            )
        seen.add(log.episodes[row])
