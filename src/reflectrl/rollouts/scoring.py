"""Scoring and showing a finished policy."""

import io
import os
from contextlib import closing
from dataclasses import replace
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.intervals import FEW_SAMPLES, errors_for_95
from reflectrl.policies.policy import Memory, Policy
from reflectrl.rollouts.remote import RemoteEnvironment
from reflectrl.runs.run import derive_seed
from reflectrl.tasks.task import Task

# Three ranges that never meet: `eval` counts up from 0, a search draws from the second, held-out scores from the third.
SEARCH_SEEDS = range(10**8, 10**9)
HELDOUT_SEEDS = range(10**9, 2 * 10**9)
MAX_FRAMES = 150
FRAME_SIDE = 360


def heldout_seeds(seed: int, count: int) -> np.ndarray:
    return HELDOUT_SEEDS[derive_seed("heldout", seed) % len(HELDOUT_SEEDS)] + np.arange(count)


def mean_interval(returns: Any, distinct: int | None = None) -> tuple[float, list[float] | None]:
    """The mean and its 95% interval, where `distinct` of the returns are independent: by default all.

    A few returns that are all equal say nothing of the spread, and get no interval.
    """
    mean, count = float(np.mean(returns)), distinct or len(returns)
    if count < 2 or (count < FEW_SAMPLES and not np.ptp(returns)):
        return mean, None
    margin = errors_for_95(count) * float(np.std(returns) / np.sqrt(count - 1))
    return mean, [mean - margin, mean + margin]


def animation(task: Task, policy: Policy, seed: int) -> bytes | None:
    """One episode as a GIF, or None, with a notice, where the task does not render."""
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
