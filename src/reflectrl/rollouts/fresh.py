"""The score that is reported: what a policy earns on a fresh instance of the user's own environment."""

from collections.abc import Sequence

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Backend, Episodes
from reflectrl.rollouts.repeats import doubt, try_episode
from reflectrl.rollouts.routing import Routed
from reflectrl.rollouts.workers.call import Episode, Player
from reflectrl.tasks.task import Task

REPLAYS = 5
REPLAYS_OF_A_KERNEL = 200  # that mirrors the user's code, and may part from it only in rare states
TOLERANCE = 1e-6


def play_verified(
    backend: Backend, task: Task, policy: Policy, seeds: Sequence[int] | np.ndarray, record: bool = False
) -> tuple[Episodes, list[str]]:
    """The policy's episodes, and notes on whatever makes them doubtful.

    Some are played again on a fresh instance. If any differs, all are, and those are the ones returned.
    """
    seeds = np.asarray(seeds, np.int64)
    [claimed] = backend.evaluate([policy], seeds, record)
    if not isinstance(backend, Routed) or not len(seeds) or (claimed.failure and not backend.fast):
        return claimed, []
    general, player = backend.general, Player.of(policy)

    def replay(chosen: np.ndarray, record: bool) -> Episodes:
        general.close()
        return general.play([player], chosen[None], record, alone=True)[0]

    if claimed.failure:  # a fast back end cannot count failures by episode
        return replay(seeds, record), []
    is_users_kernel = backend.name == "compiled" and not task.is_trusted
    places = _telling_places(claimed, REPLAYS_OF_A_KERNEL if is_users_kernel else REPLAYS)
    if (place := _first_difference(claimed, places, replay(seeds[places], False))) is None:
        return claimed, []

    episode = Episode(player, int(seeds[place]))
    general.close()
    first = try_episode(general.first, episode, task.max_steps)
    cause = None if first.failure else doubt(general, [episode], task.max_steps, first)
    if task.is_live:
        return claimed, [cause or _disagreement(backend, task), "The score is this object's: another may earn less."]
    score = "The score is that of one fresh instance of the environment, and the search may have been misled."
    return replay(seeds, record), [f"{cause or _disagreement(backend, task)} {score}"]


def _telling_places(episodes: Episodes, count: int) -> np.ndarray:
    """Of the episodes that worked: the extremes, where a difference is likeliest, then the first ones."""
    worked = np.flatnonzero(np.isfinite(episodes.returns))
    if not len(worked):
        return worked
    returns, lengths = episodes.returns[worked], episodes.lengths[worked]
    extremes = worked[[returns.argmax(), returns.argmin(), lengths.argmax()]]
    return np.sort(list(dict.fromkeys([*extremes, *worked[:count]]))[:count])


def _first_difference(claimed: Episodes, places: np.ndarray, replayed: Episodes) -> int | None:
    if replayed.failure:
        return int(places[0])
    same = np.isclose(replayed.returns, claimed.returns[places], rtol=TOLERANCE, atol=TOLERANCE**2)
    same &= replayed.lengths == claimed.lengths[places]
    return None if same.all() else int(places[same.argmin()])


def _disagreement(backend: Routed, task: Task) -> str:
    if backend.fast:
        return f"The {backend.name} back end and {task.name} itself gave different returns for one seed."
    return f"{task.name} gave two different returns for one seed: its instances differ, or change as they are used."
