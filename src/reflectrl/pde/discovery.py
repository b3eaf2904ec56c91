"""Stage one of PDE (its Algorithm 1): with frozen weights, find a pool of prompts under which the policy succeeds.

A supervising model summarises a prompt's rollouts and proposes new prompts. It is shown a sheet of frames and a line of
words for each episode.
"""

import io
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle, groupby
from pathlib import Path
from typing import Annotated, Any, Protocol, Self, TypeVar

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from reflectrl.base.errors import InputError, RunError
from reflectrl.base.files import read_text, write_atomically
from reflectrl.models.adviser import Adviser
from reflectrl.models.chat import BadReply, Request, estimate_tokens
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_json
from reflectrl.pde.task import MAX_PROMPT_CHARACTERS, Episode, PromptTask
from reflectrl.runs.run import Run
from reflectrl.runs.stored import FORMAT_VERSION, MAX_JSON_BYTES
from reflectrl.runs.user_code import describe_exception

POOL = "pool.json"
MAX_PROMPTS = 100_000
CANDIDATE_FORM = '{"prompt": "...", "successes": 1, "episodes": 1}'


class Candidate(BaseModel):
    """A proposed prompt and its score, as pool.json stores them."""

    prompt: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_PROMPT_CHARACTERS)]
    successes: int = Field(ge=0)
    episodes: int = Field(ge=1)
    summary: str = ""

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.successes > self.episodes:
            raise ValueError("more successes than episodes")
        return self

    @property
    def success_rate(self) -> float:
        return self.successes / self.episodes


class Pool(BaseModel):
    """The content of pool.json: what discovery found, for which prompt and weights, and at what cost."""

    format: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    task: str
    original_prompt: str
    weights: str | None  # a hash of the weights; None for a policy that is not a torch module
    model: str | None = None
    episodes: int = Field(default=0, ge=0)  # the episodes that discovery spent
    steps: int = Field(default=0, ge=0)
    candidates: list[Candidate] = Field(max_length=MAX_PROMPTS)  # every proposal, the failed ones too

    def admitted(self, threshold: float) -> list[Candidate]:
        """Return the candidates whose success rate is strictly above the threshold, best first."""
        passed = [candidate for candidate in self.candidates if candidate.success_rate > threshold]
        return sorted(passed, key=lambda candidate: -candidate.success_rate)


def load_pool(path: Path, original_prompt: str, weights: str | None) -> Pool:
    """Read a pool, or a run folder's, and refuse one that was found for another prompt or other weights."""
    path = path / POOL if path.is_dir() else path
    try:
        pool = Pool.model_validate_json(read_text(path, MAX_JSON_BYTES))
    except ValidationError as error:
        fault = error.errors()[0]
        place, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if (place, fault["type"]) == ("format", "less_than_equal"):
            raise InputError(f"{path} was written by a newer release. Upgrade reflectrl to open it.") from None
        remedy = f"Correct it, or give an explore run's {POOL}."
        if place.startswith("candidates."):
            remedy = f"Write each candidate as {CANDIDATE_FORM}."
        raise InputError(f"{path} is not a pool ({place or 'the file'}: {cause}). {remedy}") from None
    # A repeated prompt would be drawn twice as often, and the original more often than `alpha` says.
    counts = Counter([pool.original_prompt, *(candidate.prompt for candidate in pool.candidates)])
    if repeats := [prompt for prompt, count in counts.items() if count > 1]:
        raise InputError(f"{path} holds the prompt {repeats[0]!r} twice. Remove the candidate that repeats it.")
    if pool.original_prompt != original_prompt:
        raise InputError(
            f"{path} was found for {pool.original_prompt!r}, not {original_prompt!r}. Run discovery again."
        )
    if pool.weights and weights and pool.weights != weights:
        raise InputError(
            f'{path} was found for other weights. Run discovery again or, to use it anyway, set its "weights" to null.'
        )
    return pool


@dataclass(frozen=True)
class Outcome:
    """The result of one prompt's rollouts. Success is decided by the environment, never by a model."""

    successes: int
    episodes: int
    steps: int = 0  # environment steps, or generated tokens
    traces: Sequence[str] = ()  # episodes in words
    images: Sequence[str] = ()  # PNG files, relative to the run folder
    is_text: bool = False  # the policy reads or writes text, and the traces hold its answers


@dataclass(frozen=True)
class Trial:
    """A prompt that has been tried, with its outcome and the supervisor's summary."""

    prompt: str
    round: int  # 0 for the original prompt
    outcome: Outcome
    summary: str

    @property
    def success_rate(self) -> float:
        return self.outcome.successes / self.outcome.episodes


class Supervisor(Protocol):
    """The model that reviews rollouts and proposes prompts."""

    def summarise(self, prompt: str, outcome: Outcome) -> str:
        """Return one sentence on what the policy attempted and what failed."""
        ...

    def propose(self, history: Sequence[Trial], count: int) -> list[str]:
        """Return up to `count` prompts to try. `history[0]` is the original prompt's trial."""
        ...


def discover(
    original: str,
    roll_out: Callable[[str, int], Outcome],
    supervisor: Supervisor,
    run: Run,
    *,
    rounds: int,
    proposals: int,
    threshold: float = 0.0,
) -> list[Trial]:
    """Try the original prompt, then each round's proposals, and return every trial.

    `roll_out(prompt, trial_number)` is journalled here, so it must not write to the journal itself. A success
    does not end the search; a round without a new prompt does.
    """
    history: list[Trial] = []

    def try_prompt(prompt: str, round_number: int) -> None:
        def play() -> dict[str, Any]:
            return {"prompt": prompt, "round": round_number, "outcome": asdict(roll_out(prompt, len(history)))}

        outcome = Outcome(**run.recall("prompt_rollouts", prompt, play)["outcome"])
        history.append(Trial(prompt, round_number, outcome, supervisor.summarise(prompt, outcome)))
        run.record("prompt_trial", **asdict(history[-1]))
        run.progress("discovery", len(history), 1 + rounds * proposals, admitted=len(admitted(history, threshold)))

    try_prompt(original, 0)
    for round_number in range(1, rounds + 1):
        fresh = new_prompts(supervisor.propose(history, proposals), [trial.prompt for trial in history])
        if not fresh:
            break
        for prompt in fresh[:proposals]:
            try_prompt(prompt, round_number)
    return history


def admitted(history: Sequence[Trial], threshold: float = 0.0) -> list[Trial]:
    """Return the trials that join the pool: proposals whose success rate is strictly above the threshold."""
    return [trial for trial in history if trial.round > 0 and trial.success_rate > threshold]


def new_prompts(proposed: Iterable[str], tried: Iterable[str]) -> list[str]:
    """Trim the proposals and drop repeats. A change of case or a full stop does not make a prompt new."""

    def wording(prompt: str) -> str:
        return " ".join(prompt.casefold().split()).rstrip(". ")

    seen = {"", *map(wording, tried)}
    fresh = []
    for prompt in proposed:
        if wording(prompt) not in seen:
            seen.add(wording(prompt))
            fresh.append(prompt.strip())
    return fresh


T = TypeVar("T")

FRAMES = "frames"
FRAME_PIXELS = 256
MOMENTS = 8  # the moments that are shown of each episode
MAX_SHOWN_EPISODES = 10
MAX_CAPTION_CHARACTERS = 200
MAX_TEXT_CHARACTERS = 600  # the most that is shown of what a text policy reads or answers in one turn


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced items, in order and always with the last."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items)))[::-1]
    return [items[round(place)] for place in places]


def renders_frames(env: Any) -> bool:
    return getattr(env, "render_mode", None) == "rgb_array"


def take_frame(env: Any) -> Image.Image:
    """Render the environment as a small image. Raises RunError if it gives no RGB array."""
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
    """Return one PNG with the frames numbered and arranged in two rows."""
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
    """Return the observation's numbers as text, without its images: the caption of a task that has none."""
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
    """Return whether a policy writes text, or reads only text.

    A robot's observation may hold text among its numbers.
    """
    reads, writes = ({isinstance(leaf, str) for leaf in _leaves(each)} for each in (observation, action))
    return True in writes or reads == {True}


def quoted(value: Any) -> str:
    """Return a value as one quoted line.

    A long text loses its middle, since a question or an answer often comes last.
    """
    text, half = " ".join(str(value).split()), MAX_TEXT_CHARACTERS // 2
    return json.dumps(text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}", ensure_ascii=False)


class Recorder:
    """Collects captions and frames from one prompt's episodes. A small model gets a single sheet of four frames."""

    def __init__(self, task: PromptTask, episodes: Sequence[Episode], small_model: bool) -> None:
        self.task, self.episodes = task, episodes
        self.shown = {episode.seed for episode in episodes[:MAX_SHOWN_EPISODES]}
        self.filmed = {episodes[0].seed} if small_model else self.shown
        self.frames_per_sheet = 4 if small_model else MOMENTS
        self.moments: dict[int, list[tuple[str, Image.Image | None]]] = defaultdict(list)
        self.strides: dict[int, int] = defaultdict(lambda: 1)
        self.is_text = False

    def watch(self, episode: Episode, env: Any, observation: Any, last: bool) -> None:
        """Record this step's caption and frame, if it is one of the steps that are sampled."""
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
        """Write the sheets of frames into the run folder, and return the prompt's outcome."""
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


TEMPERATURE = 0.8
NEXT_TURN = "\n<next turn>\n"  # in a template, this separates the user's turns from example answers
MAX_PROPOSAL_CHARACTERS = 400
MAX_SUMMARY_CHARACTERS = 400
SCHEMA = {
    "type": "object",
    "properties": {"prompts": {"type": "array", "items": {"type": "string"}}},
    "required": ["prompts"],
    "additionalProperties": False,
}
# The embedded model's replies are held to a form, never to particular words.
ONE_INSTRUCTION = r"start: / ?[A-Z][a-z]{0,13}( [a-z]{1,14},?){2,19} [a-z]{1,14}\./"
SMALL_MODEL_DRAWS = 3  # the most draws for each proposal, since many are repeats
SMALL_MODEL_HISTORY = 3
SMALL_MODEL_TRACES = 2


def read_proposals(text: str, tried: Sequence[str]) -> list[str]:
    """Return the new prompts in a reply: `{"prompts": [...]}`, or the bare list that the paper asks for."""
    try:
        proposed = read_json(text).get("prompts")
    except BadReply:
        proposed = read_json('{"prompts": ' + text[text.find("[") : text.rfind("]") + 1] + "}").get("prompts")
    if not isinstance(proposed, list) or not all(isinstance(prompt, str) for prompt in proposed):
        raise BadReply('"prompts" must be a list of strings.')
    lines = [line for line in map(_one_line, proposed) if len(line) <= MAX_PROPOSAL_CHARACTERS]
    if fresh := new_prompts(lines, tried):
        return fresh
    raise BadReply("Each of these was tried before, or is empty or too long. Use other words, and few of them.")


def check_templates(prompts: Prompts, goal: str, description: str) -> None:
    """Fill each template with a made-up trial, so that a mistyped name shows before anything is paid for."""
    outcome = Outcome(0, 10, 10, ["an episode"] * 10, ["a sheet"] * 10)
    values = {"goal": goal, "description": description}
    prompts.render("summarise", **values, prompt=goal, outcome=outcome, images=0, small=False, traces=outcome.traces)
    for template in ("propose", "propose_one"):
        prompts.render(template, **values, count=1, feedback=True, history=[Trial(goal, 0, outcome, "It failed.")])


def _one_line(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


@dataclass(frozen=True)
class ModelSupervisor:
    """A language model as supervisor, with the templates `summarise` and `propose` (`propose_one` if embedded)."""

    adviser: Adviser
    prompts: Prompts
    goal: str
    folder: Path  # the run folder, which holds the images
    description: str = ""
    show_frames: bool = False
    feedback: bool = True  # without it, the model learns nothing about the rollouts

    def summarise(self, prompt: str, outcome: Outcome) -> str:
        if not self.feedback:
            return ""
        small = self.adviser.embedded
        images = [(self.folder / name).read_bytes() for name in outcome.images] if self.show_frames else []
        traces = [] if images and not outcome.is_text else outcome.traces[: SMALL_MODEL_TRACES if small else None]
        values = {"prompt": prompt, "outcome": outcome, "images": len(images), "small": small}
        messages = self._messages("summarise", "traces", traces, values)
        request = Request(messages, images, max_tokens=32 if small else 200, temperature=0.2)
        return self.adviser.ask("summarise", request, lambda text: _one_line(text)[:MAX_SUMMARY_CHARACTERS]) or ""

    def propose(self, history: Sequence[Trial], count: int) -> list[str]:
        tried = [trial.prompt for trial in history]
        values = {"count": count, "feedback": self.feedback}
        # Last in the list are those most worth showing: the latest and, with feedback, the best.
        ranked = sorted(history, key=lambda trial: self.feedback and trial.success_rate)
        if not self.adviser.embedded:
            messages = self._messages("propose", "history", ranked, values)
            request = Request(messages, schema=SCHEMA, max_tokens=100 + 60 * count, temperature=TEMPERATURE)
            return self.adviser.ask("propose", request, partial(read_proposals, tried=tried)) or []
        # Asked for a list, a small model writes one line several times over.
        messages = self._messages("propose_one", "history", ranked[-SMALL_MODEL_HISTORY:], values)
        request = Request(messages, grammar=ONE_INSTRUCTION, max_tokens=64, temperature=TEMPERATURE)
        proposed: list[str] = []
        for _ in range(SMALL_MODEL_DRAWS * count):
            if len(proposed) < count:
                proposed += new_prompts([self.adviser.ask("propose", request, _one_line) or ""], tried + proposed)
        return proposed

    def _messages(self, template: str, name: str, items: Sequence[Any], values: dict[str, Any]) -> list[dict[str, str]]:
        """Fill the template, dropping the first of `items` until it takes at most half the context."""
        values = values | {"goal": self.goal, "description": self.description}
        while True:
            text = self.prompts.render(template, **values, **{name: items})
            if len(items) <= 1 or estimate_tokens(text) <= self.adviser.context_tokens // 2:
                turns = zip(cycle(("user", "assistant")), text.split(NEXT_TURN))
                return [{"role": role, "content": content} for role, content in turns]
            items = items[max(1, len(items) // 10) :]
