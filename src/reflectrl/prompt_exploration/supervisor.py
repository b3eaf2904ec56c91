"""The model's two roles in discovery: it sums up a prompt's rollouts, and it proposes new prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from reflectrl.models.adviser import Adviser
from reflectrl.models.chat import BadReply, Request
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_json
from reflectrl.models.tokens import estimate_tokens
from reflectrl.prompt_exploration.discovery import Outcome, Trial, new_prompts

TEMPERATURE = 0.8
NEXT_TURN = "\n<next turn>\n"  # in a template, it parts the user's turns from example answers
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
SMALL_MODEL_DRAWS = 3  # for each proposal, since many are repeats
SMALL_MODEL_HISTORY = 3
SMALL_MODEL_TRACES = 2


def read_proposals(text: str, tried: Sequence[str]) -> list[str]:
    """The new prompts in `{"prompts": [...]}`, or in a bare list, which the paper asks for."""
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
    """Renders the templates `summarise` and `propose`, or `propose_one` for the embedded model."""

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
