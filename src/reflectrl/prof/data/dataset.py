"""Holds logged episodes, and makes them from arrays in the D4RL layout after checking those.

A method sees only `Transitions`, which have no rewards. The user is told of whatever is dropped or assumed.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.base.csv_files import plain_name
from reflectrl.base.errors import InputError

MAX_CHOICES = 64


@dataclass(frozen=True)
class Transitions:
    """Steps as rows, episode after episode. The last row of each episode is a terminal or a timeout."""

    observations: np.ndarray
    actions: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray

    def __len__(self) -> int:
        return len(self.actions)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(self.terminals | self.timeouts), prepend=-1)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def episode_count(self) -> int:
        return len(self.lengths)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def returns(self, rewards: np.ndarray) -> np.ndarray:
        """Return the undiscounted sum of each episode's rewards."""
        return np.add.reduceat(rewards, self.starts, dtype=np.float64)

    def by_episode(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split an array that has a row for each step into one array for each episode."""
        return np.split(rows, self.starts[1:])

    def rows_of(self, episodes: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that belong to these episodes."""
        return np.repeat(np.isin(np.arange(self.episode_count), episodes), self.lengths)

    def select(self, episodes: np.ndarray) -> "Transitions":
        """Return only these episodes, in the data's order."""
        rows = self.rows_of(episodes)
        return Transitions(**{name: array[rows] for name, array in self.arrays().items()})

    def with_entries(self, observed: Any, acted: Any) -> "Transitions":
        """Return the transitions with the observation's and the action's entries in another order."""
        observations, following = self.observations[:, observed], self.next_observations[:, observed]
        return replace(self, observations=observations, next_observations=following, actions=self.actions[:, acted])

    def action_choices(self) -> np.ndarray | None:
        """Return the logged actions if they are a few whole numbers in one column, or else None."""
        if self.actions.shape[1] > 1 or (self.actions % 1).any():
            return None
        choices = np.unique(self.actions)
        return choices if len(choices) <= MAX_CHOICES else None

    def digest(self) -> str:
        """Return a hash of the contents, by which a resumed run notices that its data has changed."""
        digest = hashlib.sha256()
        for array in self.arrays().values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


MAX_ENTRIES = 2048
MAX_MAGNITUDE = 1e30
MIN_EPISODES = 5  # the fewest episodes, so that one can be held out
LONG_RUN = 4  # a continuous log is cut up if a stretch between gaps is over this many times the expert's length
SPELLINGS = {
    "observations": ("observations", "observation", "obs", "states"),
    "actions": ("actions", "action", "acts"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states"),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "dones", "done"),
    "timeouts": ("timeouts", "timeout", "time_out", "truncations", "truncated"),
    "rewards": ("rewards", "reward"),
    "observation_names": ("observation_names",),
    "action_names": ("action_names",),
}
Keys = tuple[str | int, ...]  # the path to an array, through dicts and tuples
notice = getLogger(__name__).warning


@dataclass(frozen=True)
class Dataset:
    """The transitions of one file, with its true rewards and its column names if it has them."""

    transitions: Transitions
    true_rewards: np.ndarray | None  # used by the oracle, and to judge a finished design
    observation_names: tuple[str, ...]  # empty if the file has none
    action_names: tuple[str, ...]
    # For "observation" and "action", if they were dicts: the keys under which each entry lay.
    keys: Mapping[str, list[Keys]] = field(default_factory=dict)
    is_continuous: bool = False  # whether it marks no episodes: it is one run, split at most by gaps


def build_dataset(stored: Mapping[str, Any], source: str) -> Dataset:
    """Check the arrays of `source` and cut them into episodes."""
    arrays = _known_arrays(stored, source)
    observations = _matrix(arrays, "observations", source)
    actions = _matrix(arrays, "actions", source)
    terminals, timeouts = (_flags(arrays, name, len(actions), source) for name in ("terminals", "timeouts"))
    ends = _episode_ends(terminals | timeouts, source)
    kept = np.ones(len(actions), bool)

    if "next_observations" in arrays:
        following = _matrix(arrays, "next_observations", source)
        _require_rows(observations, "observations", len(actions), source)
        if following.shape != observations.shape:
            raise InputError(
                f"In {source}, next_observations has shape {following.shape}, but observations has "
                f"{observations.shape}. Make them equal, or leave next_observations out."
            )
        jumps = jumps_in(observations, following)
        kept = _until_first_terminal(terminals, timeouts | jumps, source)
        ends |= _unmarked_ends(jumps & ~ends, source)
    elif len(observations) == len(actions) + ends.sum():  # each episode has its final observation too
        rows = np.arange(len(actions)) + np.cumsum(ends) - ends
        observations, following = observations[rows], observations[rows + 1]
    else:
        _require_rows(observations, "observations", len(actions), source)
        following = np.where(ends[:, None], observations, np.roll(observations, -1, axis=0))
        kept = _until_first_terminal(terminals, timeouts, source)
        # A terminal step stays, since a learner needs to see it.
        cut_short = kept & ends & ~terminals
        fates = {"a timeout's last step is dropped": cut_short, "a terminal step repeats its own": kept & terminals}
        for fate, steps in fates.items():
            if steps.any():
                notice(f"{source} has no next observations, so {fate} ({steps.sum():,} in all).")
        kept &= ~cut_short
        ends = ends | np.roll(cut_short, -1)
        if not kept.any():
            raise InputError(f"Every episode of {source} is one row long. Check its episode ends.")

    columns = (observations, actions, following, terminals, ends & ~terminals)
    rewards = _true_rewards(arrays, len(actions), source)
    return Dataset(
        Transitions(*(columns if kept.all() else (column[kept] for column in columns))),
        None if rewards is None else rewards[kept],
        _names(arrays, "observation_names", observations.shape[1], source),
        _names(arrays, "action_names", actions.shape[1], source),
        is_continuous=not (terminals | timeouts).any(),
    )


def _known_arrays(stored: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the arrays under their standard names, whichever of `SPELLINGS` the file uses."""
    keys = {plain_name(str(key)): key for key in stored}
    arrays = {}
    for name, spellings in SPELLINGS.items():
        if found := [keys[spelling] for spelling in spellings if spelling in keys]:
            arrays[name] = stored[found[0]]
        elif name in ("observations", "actions"):
            held = ", ".join(list(keys)[:20]) or "nothing"
            raise InputError(f"{source} has no array '{name}'; it holds: {held}. Add or rename one.")
    return arrays


def _numbers(arrays: dict[str, Any], name: str, source: str) -> np.ndarray:
    try:
        array = np.asarray(arrays[name])
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"In {source}, {name} is not an array of numbers. Store one row of numbers for each step.")
    return array


def _matrix(arrays: dict[str, Any], name: str, source: str) -> np.ndarray:
    """Return the named array as finite floats, with one row for each step."""
    array = _numbers(arrays, name, source)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim > 2 or not array.size or array.shape[1] > MAX_ENTRIES:
        raise InputError(
            f"In {source}, {name} has shape {array.shape}. Store one row for each step, episode after episode, "
            f"with 1 to {MAX_ENTRIES:,} entries."
        )
    array = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    if not -MAX_MAGNITUDE < array.min() <= array.max() < MAX_MAGNITUDE:  # NaN fails too
        row, column = np.argwhere(~(np.abs(array) < MAX_MAGNITUDE))[0]
        value = str(array[row, column]).replace("nan", "NaN")
        raise InputError(f"In {source}, {name}[{row}, {column}] is {value}. Repair it, or remove that episode.")
    return array


def _require_rows(array: np.ndarray, name: str, rows: int, source: str) -> None:
    if len(array) != rows:
        raise InputError(
            f"In {source}, {name} has {len(array):,} rows, but actions has {rows:,}. Store one row for each step."
        )


def _column(arrays: dict[str, Any], name: str, rows: int, source: str) -> np.ndarray:
    array = _numbers(arrays, name, source)
    _require_rows(array, name, rows, source)
    if array.size != rows:
        raise InputError(f"In {source}, {name} has shape {array.shape}. Store one value for each step.")
    return array.ravel()


def _flags(arrays: dict[str, Any], name: str, rows: int, source: str) -> np.ndarray:
    if name not in arrays:
        return np.zeros(rows, bool)
    flags = _column(arrays, name, rows, source)
    if len(wrong := np.flatnonzero((flags != 0) & (flags != 1))):
        raise InputError(f"In {source}, {name}[{wrong[0]}] is {flags[wrong[0]]}. Use 1 on a last step, else 0.")
    return flags.astype(bool)


def _episode_ends(marked: np.ndarray, source: str) -> np.ndarray:
    if marked.any() and not marked[-1]:
        steps = np.argmax(marked[::-1])
        notice(f"The last {steps:,} steps of {source} have no episode end. They are kept, as an episode cut short.")
    return np.append(marked[:-1], True)


def _until_first_terminal(terminals: np.ndarray, resets: np.ndarray, source: str) -> np.ndarray:
    """Return a mask of the rows to keep, which drops those after an episode's first terminal.

    Some data sets, such as D4RL's AntMaze, play on at the goal and mark every step there terminal.
    """
    runs_on = terminals[:-1] & terminals[1:] & ~resets[:-1]
    if terminals.all() or not resets.any() or runs_on.sum() <= terminals.sum() / 2:
        return np.ones(len(terminals), bool)
    earlier = np.cumsum(terminals) - terminals
    kept = earlier == np.maximum.accumulate(np.where(np.append(True, resets[:-1]), earlier, 0))
    notice(
        f"In {source}, episodes go on after a terminal step, and mark many more. Each is ended at its first, "
        f"and the {(~kept).sum():,} steps after those are dropped."
    )
    return kept


def jumps_in(observations: np.ndarray, following: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose next observation is not the following row's, as happens at a reset."""
    jumps = np.append((following[:-1] != observations[1:]).any(axis=1), False)
    rows = np.flatnonzero(jumps)
    jumps[rows] = ~np.isclose(following[rows], observations[rows + 1], rtol=1e-3, atol=1e-4).all(axis=1)
    return jumps


def _unmarked_ends(jumps: np.ndarray, source: str) -> np.ndarray:
    """Return the jumps that are taken for episode ends. If they are very frequent, none is."""
    if jumps.sum() > len(jumps) / 4:
        notice(f"In {source}, next_observations often differs from the next row's observation. Are the rows in order?")
        return np.zeros_like(jumps)
    if jumps.any():
        notice(
            f"In {source}, the observation jumps at {jumps.sum():,} rows with no episode end, first at row "
            f"{jumps.argmax()}. They are taken as timeouts."
        )
    return jumps


def _true_rewards(arrays: dict[str, Any], rows: int, source: str) -> np.ndarray | None:
    if "rewards" not in arrays:
        return None
    rewards = _column(arrays, "rewards", rows, source).astype(np.float64)
    if not np.isfinite(rewards).all():
        notice(f"In {source}, rewards[{np.isfinite(rewards).argmin()}] is NaN or infinite, so its rewards are ignored.")
        return None
    return rewards


def _names(arrays: dict[str, Any], key: str, width: int, source: str) -> tuple[str, ...]:
    names = np.ravel(arrays.get(key, ()))
    if len(names) not in (0, width):
        raise InputError(f"In {source}, {key} has {len(names)} names for {width} entries. Give one for each.")
    return tuple(name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names)


def in_episodes(data: Dataset, expert: Dataset | None, steps: int | None) -> tuple[Dataset, Dataset]:
    """Return the data and the expert, with episodes cut to at most `steps`.

    Rewards are ranked by the returns of many episodes of like length, so by default a continuous run is cut at the
    expert's length. With no expert, the data stands in for one.
    """
    logged = data.transitions
    if steps is None and expert is not None and data.is_continuous:
        usual = int(np.median(expert.transitions.lengths))
        if logged.episode_count == 1 or logged.lengths.max() > LONG_RUN * usual:
            steps = max(min(usual, len(logged) // MIN_EPISODES), 1)
    if steps is None:
        return data, expert or data
    data = replace(data, transitions=_cut(logged, steps))
    count = data.transitions.episode_count
    notice(f"The data is cut into {count:,} episodes of at most {steps:,} steps. --episode-steps sets that length.")
    if expert is None or expert.transitions.lengths.max() <= steps:
        return data, expert or data
    # The expert's lowest return is the mark to beat, and a short remainder would set it.
    pieces = _cut(expert.transitions, steps)
    is_remainder = (pieces.lengths < steps) & ~np.isin(pieces.starts, expert.transitions.starts)
    kept = pieces.select(np.flatnonzero(~is_remainder))
    notice(f"The expert's episodes are cut alike, and the {len(pieces) - len(kept):,} steps left over are not used.")
    return data, replace(expert, transitions=kept, true_rewards=None)


def _cut(transitions: Transitions, steps: int) -> Transitions:
    """Mark a timeout every `steps` steps of an episode. No step is lost, since each holds its next observation."""
    places = np.arange(len(transitions)) - np.repeat(transitions.starts, transitions.lengths)
    ends = (places % steps == steps - 1) & ~transitions.terminals
    return replace(transitions, timeouts=transitions.timeouts | ends)
