"""The score that is reported: what a policy earns on a fresh instance of the user's own environment."""

from collections.abc import Sequence

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Backend, Episodes, join
from reflectrl.rollouts.repeats import doubt, try_episode
from reflectrl.rollouts.routing import Routed
from reflectrl.rollouts.workers.call import Episode, Player
from reflectrl.rollouts.workers.pool import Doubt
from reflectrl.tasks.task import Task

REPLAYS = 5
REPLAYS_OF_A_KERNEL = 200  # that mirrors the user's code, and may part from it only in rare states
INSTANCES = 10  # that share the episodes, where no two are alike
TOLERANCE = 1e-6


def play_verified(
    backend: Backend, task: Task, policy: Policy, seeds: Sequence[int] | np.ndarray, record: bool = False
) -> tuple[Episodes, list[str]]:
    """The policy's episodes, and notes on whatever makes them doubtful.

    Some are played again on a fresh instance. If any differs, or the opening check had a doubt, all are, and those are
    the ones returned.
    """
    seeds = np.asarray(seeds, np.int64)
    if not isinstance(backend, Routed) or not len(seeds):
        return backend.evaluate([policy], seeds, record)[0], []
    general, player = backend.general, Player.of(policy)

    def replay(chosen: np.ndarray, record: bool) -> Episodes:
        general.close()
        return general.play([player], chosen[None], record, alone=True)[0]

    if (found := general.doubt) is None:
        [claimed] = backend.evaluate([policy], seeds, record)
        if claimed.failure:  # a fast back end cannot count failures by episode
            return replay(seeds, record) if backend.fast else claimed, []
        is_users_kernel = backend.name == "compiled" and not task.is_trusted
        places = _telling_places(claimed, REPLAYS_OF_A_KERNEL if is_users_kernel else REPLAYS)
        if (place := _first_difference(claimed, places, replay(seeds[places], False))) is None:
            return claimed, []
        found = _explain(backend, task, Episode(player, int(seeds[place])))

    if task.is_live:
        return replay(seeds, record), [f"{found.note} The score is this object's, and another may earn less."]
    stretches = np.array_split(seeds, min(INSTANCES, len(seeds)) if found.instances_differ else 1)
    scored = f"{len(stretches)} fresh instances" if len(stretches) > 1 else "one fresh instance"
    note = f"{found.note} The score is that of {scored}, and the search may have been misled."
    return join([replay(stretch, record) for stretch in stretches]), [note]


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


def _explain(backend: Routed, task: Task, episode: Episode) -> Doubt:
    """Why this episode came out in two ways."""
    general = backend.general
    general.close()
    first = try_episode(general.first, episode, task.max_steps)
    if not first.failure and (found := doubt(general, [episode], task.max_steps, first)):
        return found
    if backend.fast:
        return Doubt(f"The {backend.name} back end and {task.name} itself gave different returns for one seed.")
    return Doubt(f"{task.name} gave two returns for one seed: its instances differ, or change as they are used.")
