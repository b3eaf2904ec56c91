"""Plays on a fresh instance of an environment: to verify a finished policy's score, to film it, or step by step."""

import io
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.base.errors import RunError
from reflectrl.policies.policy import Memory, Policy
from reflectrl.rollouts.backends import RoutedBackend
from reflectrl.rollouts.check import find_nondeterminism, try_episode
from reflectrl.rollouts.episodes import Backend, Episodes, join
from reflectrl.rollouts.workers import Episode, Nondeterminism, Player
from reflectrl.runs.run import derive_seed
from reflectrl.tasks.simulator.stepping import SimulatorFault
from reflectrl.tasks.task import Task

STEP_SECONDS = 600


class RemoteEnvironment:
    """An environment whose observations and actions are flat vectors. A simulator's failure is a RunError."""

    def __init__(self, task: Task) -> None:
        self._name = task.name
        try:
            self._host = task.open(STEP_SECONDS, in_process=task.is_trusted)
        except SimulatorFault as fault:
            raise RunError(f"{self._name} failed: {fault}.") from None

    def reset(self, seed: int) -> np.ndarray:
        return np.asarray(self._call("reset", seed=seed))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        observation, reward, terminated, truncated = self._call("step", action=action)
        return observation, reward, terminated, truncated

    def render(self) -> tuple[np.ndarray | None, float | None]:
        """Return a frame, if the environment gives one, and its frames per second."""
        frame, rate = self._call("render")
        return frame, rate

    def close(self) -> None:
        self._host.close()

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            return self._host.call(method, **arguments)
        except SimulatorFault as fault:
            raise RunError(f"{self._name} failed: {fault}.") from None


# Three disjoint ranges: `eval` counts up from 0, a search draws from the second, held-out scores from the third.
SEARCH_SEEDS = range(10**8, 10**9)
HELDOUT_SEEDS = range(10**9, 2 * 10**9)
MAX_FRAMES = 150
FRAME_SIDE = 360


def heldout_seeds(seed: int, count: int) -> np.ndarray:
    """Return `count` consecutive seeds, derived from a run's seed, that no search plays."""
    return HELDOUT_SEEDS[derive_seed("heldout", seed) % len(HELDOUT_SEEDS)] + np.arange(count)


def animation(task: Task, policy: Policy, seed: int) -> bytes | None:
    """Return one episode as a GIF. If the task cannot be rendered, log a warning and return None."""
    # Frames need no screen or speaker, and SDL complains where there is none.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    kwargs = task.facts.kwargs if task.is_live else task.facts.kwargs | {"render_mode": "rgb_array"}
    rendering = replace(task, facts=task.facts.model_copy(update={"kwargs": kwargs}))
    try:
        with closing(RemoteEnvironment(rendering)) as environment:
            return _film(environment, policy, int(seed), task.max_steps)
    except Exception as error:  # renderers raise all kinds of errors on a machine without a display
        cause = "it takes no render_mode." if "TypeError" in str(error) and "render_mode" in str(error) else error
        getLogger(__name__).warning(f"{task.name} cannot be drawn here: {cause}")
        return None


def _film(environment: RemoteEnvironment, policy: Policy, seed: int, max_steps: int) -> bytes:
    """Play an episode and return it as a GIF. A long one is thinned to at most `MAX_FRAMES` frames."""
    from PIL import Image

    frames: list[Image.Image] = []
    observation, memory, stride, over = environment.reset(seed), Memory(), 1, False
    for step in range(max_steps + 1):
        if over or step % stride == 0:
            frame, rate = environment.render()
            if frame is None:
                raise ValueError("its render() gives no picture.")
            frames.append(Image.fromarray(frame))
            frames[-1].thumbnail((FRAME_SIDE, FRAME_SIDE))
        if over or step == max_steps:
            break
        if len(frames) > MAX_FRAMES:
            frames, stride = frames[::2], stride * 2
        observation, _, terminated, truncated = environment.step(policy.step(memory, observation))
        over = terminated or truncated
    file, milliseconds = io.BytesIO(), np.clip(1000 * stride / (rate or 30), 30, 250)
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    return file.getvalue()


REPLAYS = 5
REPLAYS_OF_A_KERNEL = 200  # more for a user's kernel, which may differ from the environment only in rare states
INSTANCES = 10  # if instances of the environment differ, the episodes are spread over this many
TOLERANCE = 1e-6


def play_verified(
    backend: Backend, task: Task, policy: Policy, seeds: Sequence[int] | np.ndarray, record: bool = False
) -> tuple[Episodes, list[str]]:
    """Return the policy's episodes as a fresh instance of the environment gives them, and any warnings.

    A few of the back end's episodes are replayed on a fresh instance. If any differs, or the task is already known not
    to be deterministic, all are played on fresh instances, and those are the ones returned.
    """
    seeds = np.asarray(seeds, np.int64)
    if not isinstance(backend, RoutedBackend) or not len(seeds):
        return backend.evaluate([policy], seeds, record)[0], []
    general, player = backend.general, Player.of(policy)

    def replay(chosen: np.ndarray, record: bool) -> Episodes:
        general.close()
        return general.play([player], chosen[None], record, alone=True)[0]

    if (found := general.nondeterminism) is None:
        [claimed] = backend.evaluate([policy], seeds, record)
        if claimed.failure:  # a fast back end cannot count failures by episode
            return replay(seeds, record) if backend.fast else claimed, []
        is_users_kernel = backend.name == "compiled" and not task.is_trusted
        places = _places_to_replay(claimed, REPLAYS_OF_A_KERNEL if is_users_kernel else REPLAYS)
        if (place := _first_difference(claimed, places, replay(seeds[places], False))) is None:
            return claimed, []
        found = _explain(backend, task, Episode(player, int(seeds[place])))

    if task.is_live:
        return replay(seeds, record), [f"{found.note} The score is this object's, and another may earn less."]
    stretches = np.array_split(seeds, min(INSTANCES, len(seeds)) if found.instances_differ else 1)
    scored = f"{len(stretches)} fresh instances" if len(stretches) > 1 else "one fresh instance"
    note = f"{found.note} The score is that of {scored}, and the search may have been misled."
    return join([replay(stretch, record) for stretch in stretches]), [note]


def _places_to_replay(episodes: Episodes, count: int) -> np.ndarray:
    """Return the indices of the episodes to replay: the extremes, where a difference is likeliest, then the first."""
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


def _explain(backend: RoutedBackend, task: Task, episode: Episode) -> Nondeterminism:
    """Return the reason why this episode gave two different results."""
    general = backend.general
    general.close()
    first = try_episode(general.first, episode, task.max_steps)
    if not first.failure and (found := find_nondeterminism(general, [episode], task.max_steps, first)):
        return found
    if backend.fast:
        return Nondeterminism(
            f"The {backend.name} back end and {task.name} itself gave different returns for one seed."
        )
    return Nondeterminism(
        f"{task.name} gave two returns for one seed: its instances differ, or change as they are used."
    )
