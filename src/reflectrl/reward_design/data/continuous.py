"""Cutting a long run into episodes, since rewards are ranked by the returns of many that are alike in length."""

from dataclasses import replace

import numpy as np

from reflectrl.reward_design.data.dataset import Dataset, notice
from reflectrl.reward_design.data.transitions import Transitions

MIN_EPISODES = 5  # so that one can be kept aside
LONG_RUN = 4  # times the expert's length; a shorter stretch between two gaps is taken for an episode


def in_episodes(data: Dataset, expert: Dataset | None, steps: int | None) -> tuple[Dataset, Dataset]:
    """The data and the expert, cut every `steps`. By default, a continuous run is cut at the expert's length.

    With no expert, the data stands in for one.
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
    """No step is lost: each already holds its next observation."""
    places = np.arange(len(transitions)) - np.repeat(transitions.starts, transitions.lengths)
    ends = (places % steps == steps - 1) & ~transitions.terminals
    return replace(transitions, timeouts=transitions.timeouts | ends)
