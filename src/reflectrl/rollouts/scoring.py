"""Scoring and showing a finished policy."""

import io
import os
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.runs.run import derive_seed
from reflectrl.runs.user_code import describe_exception
from reflectrl.tasks.task import Task, is_live

# Three ranges that never meet: `eval` counts up from 0, a search draws from the second, held-out scores from the third.
SEARCH_SEEDS = range(10**8, 10**9)
HELDOUT_SEEDS = range(10**9, 2 * 10**9)
MAX_FRAMES = 150
FRAME_SIDE = 360


def heldout_seeds(seed: int, count: int) -> np.ndarray:
    return HELDOUT_SEEDS[derive_seed("heldout", seed) % len(HELDOUT_SEEDS)] + np.arange(count)


def mean_interval(returns: Any) -> tuple[float, list[float] | None]:
    """The mean, and its 95% Student interval unless there is only one return."""
    from scipy.special import stdtrit

    mean = float(np.mean(returns))
    if len(returns) < 2:
        return mean, None
    margin = float(stdtrit(len(returns) - 1, 0.975) * np.std(returns, ddof=1) / np.sqrt(len(returns)))
    return mean, [mean - margin, mean + margin]


def animation(task: Task, policy: Policy, seed: int) -> bytes | None:
    """One episode as a GIF, or None, with a notice, where the task does not render."""
    try:
        return _film(task, policy, seed)
    except Exception as error:  # renderers raise all kinds of errors on a machine without a display
        lacks_mode = isinstance(error, TypeError) and "render_mode" in str(error)
        cause = "it takes no render_mode." if lacks_mode else describe_exception(error)
        getLogger(__name__).warning(f"{task.name} cannot be drawn here: {cause}")
        return None


def _film(task: Task, policy: Policy, seed: int) -> bytes:
    from PIL import Image

    # Frames need no screen or speaker, and SDL complains where there is none.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    environment = task.make() if is_live(task.source) else task.make(render_mode="rgb_array")
    frames: list[Image.Image] = []
    stride = 1
    try:
        observation, _ = environment.reset(seed=int(seed))
        over = False
        for step in range(task.max_steps + 1):
            if over or step % stride == 0:
                frames.append(Image.fromarray(np.asarray(environment.render(), np.uint8)))
                frames[-1].thumbnail((FRAME_SIDE, FRAME_SIDE))
            if over or step == task.max_steps:
                break
            if len(frames) > MAX_FRAMES:
                frames, stride = frames[::2], stride * 2
            observation, _, terminated, truncated, _ = environment.step(policy.act(observation))
            over = terminated or truncated
        milliseconds = 1000 * stride / (environment.metadata.get("render_fps") or 30)
    finally:
        if not is_live(task.source):
            environment.close()
    file = io.BytesIO()
    frames[0].save(
        file, "GIF", save_all=True, append_images=frames[1:], duration=np.clip(milliseconds, 30, 250), loop=0
    )
    return file.getvalue()
