"""What the model is shown of a prompt's rollouts: a sheet of frames and a line of words for each episode."""

import io
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from reflectrl.errors import RunError
from reflectrl.files import write_atomically
from reflectrl.prompt_exploration.discovery import Outcome
from reflectrl.prompt_exploration.episodes import Episode
from reflectrl.prompt_exploration.task import PromptTask
from reflectrl.runs.user_code import describe_exception

T = TypeVar("T")

FRAMES = "frames"
FRAME_PIXELS = 256
MOMENTS = 8  # of each episode
MAX_SHOWN_EPISODES = 10
MAX_CAPTION_CHARACTERS = 200
MAX_TEXT_CHARACTERS = 600  # of what a text policy reads or answers in one turn


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items in order, always with the last."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items)))[::-1]
    return [items[round(place)] for place in places]


def renders_frames(env: Any) -> bool:
    return getattr(env, "render_mode", None) == "rgb_array"


def take_frame(env: Any) -> Image.Image:
    try:
        pixels = np.asarray(env.render())
    except Exception as error:
        raise RunError(
            f"`render` failed with {describe_exception(error)}. Fix it, or make the environment without a render_mode."
        ) from error
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
        raise RunError(f"`render` gave {pixels.dtype} of shape {pixels.shape}. Return uint8 of (height, width, 3).")
    return ImageOps.contain(Image.fromarray(pixels).convert("RGB"), (FRAME_PIXELS, FRAME_PIXELS))


def tile(frames: Sequence[Image.Image]) -> bytes:
    """Numbered frames in two rows, as one PNG."""
    width, height = frames[0].size
    columns = math.ceil(len(frames) / 2)
    sheet = Image.new("RGB", (columns * width, min(len(frames), 2) * height), "white")
    pen = ImageDraw.Draw(sheet)
    for index, frame in enumerate(frames):
        left, top = index % columns * width, index // columns * height
        sheet.paste(frame, (left, top))
        pen.rectangle((left, top, left + width - 1, top + height - 1), outline="white", width=2)
        pen.text((left + 8, top + 4), str(index + 1), "white", font_size=20, stroke_width=2, stroke_fill="black")
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()


def observation_in_words(observation: Any) -> str:
    """The caption of a task that has none: the observation's numbers, without its images."""
    if isinstance(observation, Mapping):
        parts = {key: observation_in_words(value) for key, value in observation.items()}
        return ", ".join(f"{key} {text}" for key, text in parts.items() if text)
    if isinstance(observation, np.ndarray):
        return np.array2string(observation, precision=2, threshold=24) if observation.ndim < 2 else ""
    return str(observation)


def _leaves(value: Any) -> list[Any]:
    parts = list(value.values()) if isinstance(value, Mapping) else value
    return [leaf for part in parts for leaf in _leaves(part)] if isinstance(parts, list | tuple) else [value]


def is_text(observation: Any, action: Any) -> bool:
    """Whether a policy writes text, or reads nothing else. A robot's observation may hold its mission too."""
    reads, writes = ({isinstance(leaf, str) for leaf in _leaves(each)} for each in (observation, action))
    return True in writes or reads == {True}


def quoted(value: Any) -> str:
    """On one line. A long text loses its middle, since a question or a final answer often comes last."""
    text, half = " ".join(str(value).split()), MAX_TEXT_CHARACTERS // 2
    return json.dumps(text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}", ensure_ascii=False)


class Recorder:
    """Watches one prompt's episodes. A small model gets a single sheet, of four frames."""

    def __init__(self, task: PromptTask, episodes: Sequence[Episode], small_model: bool) -> None:
        self.task, self.episodes = task, episodes
        self.shown = {episode.seed for episode in episodes[:MAX_SHOWN_EPISODES]}
        self.filmed = {episodes[0].seed} if small_model else self.shown
        self.frames_per_sheet = 4 if small_model else MOMENTS
        self.moments: dict[int, list[tuple[str, Image.Image | None]]] = defaultdict(list)
        self.strides: dict[int, int] = defaultdict(lambda: 1)
        self.is_text = False

    def watch(self, episode: Episode, env: Any, observation: Any, last: bool) -> None:
        seed = episode.seed
        if seed not in self.shown or (len(episode.rewards) % self.strides[seed] and not last):
            return
        caption = self.task.caption(env) if self.task.caption else observation_in_words(observation)
        frame = take_frame(env) if seed in self.filmed and renders_frames(env) else None
        moments = self.moments[seed]
        self.is_text = self.is_text or (not episode.rewards and is_text(observation, episode.action))
        if not self.is_text:
            words = " ".join(str(caption).split())[:MAX_CAPTION_CHARACTERS]
        else:
            words = (
                f"ended with {quoted(caption)}"
                if last
                else f"given {quoted(caption)}, answered {quoted(episode.action)}"
            )
        moments.append((words, frame))
        # The length is not known in advance: halving the rate as it grows bounds memory and rendering.
        if len(moments) > 4 * MOMENTS and not last:
            del moments[1::2]
            self.strides[seed] *= 2

    def save(self, folder: Path, trial_number: int) -> Outcome:
        traces, images = [], []
        for index, episode in enumerate(self.episodes[:MAX_SHOWN_EPISODES]):
            captions, frames = zip(*self.moments[episode.seed], strict=True)
            story = " -> ".join(evenly_spaced([text for text, _ in groupby(captions)], MOMENTS))
            traces.append(f"{story} ({'success' if episode.success else 'failure'}, {len(episode.rewards)} steps)")
            if frames[0] is not None:
                images.append(f"{FRAMES}/{trial_number:03}-{index}.png")
                (folder / FRAMES).mkdir(exist_ok=True)
                write_atomically(folder / images[-1], tile(evenly_spaced(frames, self.frames_per_sheet)))
        successes = sum(episode.success for episode in self.episodes)
        steps = sum(len(episode.rewards) for episode in self.episodes)
        return Outcome(successes, len(self.episodes), steps, traces, images, self.is_text)
