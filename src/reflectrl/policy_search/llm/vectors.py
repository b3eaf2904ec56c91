"""Prompts that ask a language model for a vector of parameters, and the reading of its replies.

The model has two roles. In `search` it proposes a vector from the scores of earlier ones. As the `critic` it revises
a vector after seeing its episodes.
"""

import bisect
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.models.adviser import Adviser
from reflectrl.models.chat import BadReply, Request, VectorFormat, estimate_tokens
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_vector, strip_thoughts
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.llm.evidence import describe_episodes
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.settings import VARIANTS, EvidenceMode, SearchSettings, Variant
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.task import Task


def vector_text(vector: np.ndarray) -> str:
    """Return the vector as a prompt shows it, with four significant digits."""
    return f"[{', '.join([f'{value + 0:.4g}' for value in vector.tolist()])}]"


def score_text(mean: float | None, episodes: int) -> str:
    """Return a mean return as the papers' prompts show it."""
    return "the simulation failed" if mean is None else f"{mean:.5g}" + (" (one episode)" if episodes == 1 else "")


@dataclass(frozen=True)
class Line:
    """One policy's entry in the history. `place` is its position in order of time."""

    place: int
    score: float
    text: str
    tokens: int


class History:
    """The policies tried so far and their scores, as lines for a prompt. `limit` shows only so many of the latest."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self.tokens = 0  # the tokens of all the lines
        self._lines: list[Line] = []
        self._best_first: list[Line] = []

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, vector: np.ndarray, mean: float | None, score: str, note: str = "") -> None:
        """Add a line for a policy. `mean` ranks the line, and `score` is the text that it shows."""
        text = f"{vector_text(vector)} -> {score}" + (f"\n{note}" if note else "")
        line = Line(len(self._lines), -math.inf if mean is None else mean, text, estimate_tokens(text) + 1)
        self._lines.append(line)
        self.tokens += line.tokens
        bisect.insort(self._best_first, line, key=lambda each: -each.score)

    def text(self, tokens: int) -> str:
        """Return the lines, oldest first. If not all fit, the best get half of `tokens` and the latest the rest."""
        chosen: dict[int, Line] = {}
        used = 0
        passes = [(islice(reversed(self._lines), self._limit), tokens)]
        if self._limit is None:
            passes.insert(0, (islice(self._best_first, None), tokens // 2))
        for lines, room in passes:
            for line in lines:
                if line.place not in chosen:
                    if used + line.tokens > room and chosen:
                        break
                    chosen[line.place] = line
                    used += line.tokens
        return "\n".join(chosen[place].text for place in sorted(chosen))


# Token budgets, of which the evidence gets EVIDENCE_SHARE. In `auto` the history gets the rest. In the papers'
# methods it may fill the model's context.
EMBEDDED_ROOM = 600
CRITIC_ROOM = 2000
AUTO_ROOM = 4500  # larger, since `auto` makes a tenth as many calls
ONE_CALL_ROOM = 8000
MIN_HISTORY_LINES = 16
EVIDENCE_SHARE = 0.55
TOKENS_PER_NUMBER = 6
MAX_MAGNITUDE = 1e12
AUTO = Variant("critic", "median", knows_task=True)


class PromptTooLong(InputError):
    """Raised when not even one earlier policy fits in a prompt beside the fixed text."""


class Prompter:
    """Builds one model's prompts and reads its replies."""

    def __init__(
        self,
        adviser: Adviser,
        task: Task,
        coordinates: Coordinates,
        settings: SearchSettings,
        limits: Sequence[str] = (),
    ) -> None:
        self.adviser, self._task, self._coordinates = adviser, task, coordinates
        self._prompts = Prompts("reflectrl.policy_search", settings.prompts)
        self._full = settings.evidence == "full"
        variant = VARIANTS.get(settings.method, AUTO)
        form, on_grid = coordinates.form, variant is not AUTO
        self._format = VectorFormat(coordinates.size, choices=form.choices)
        if not on_grid:
            self._format = replace(self._format, low=-50.0, high=50.0)
        projected = coordinates.basis is not None
        self._facts: dict[str, Any] = {
            "size": coordinates.size,
            "choices": self._format.choices,
            "on_grid": on_grid,
            "step": task.facts.step if on_grid else None,
            "optimum": task.facts.optimum if on_grid else task.facts.target,
            "knows_task": variant.knows_task,
            "self_critique": variant.self_critique,
            "description": task.facts.description,
            "hint": task.facts.hint if settings.hints or settings.hint else "",
            "max_steps": task.max_steps,
            "policy": "" if projected else form.describe(),
            "observation_names": task.observation.names,
            "embedded": adviser.embedded,
            "facts": [f"An episode lasts at most {task.max_steps} steps."],
            "limits": limits,
            **dict.fromkeys(("progress", "evidence", "first_try", "scales", "author", "score", "calls_left"), ""),
            "has_failures": True,
        }
        available = self._available_tokens(settings, variant)
        self._room = self._choose_room(available, settings, variant)
        self._history_room = self._room if variant is AUTO else available
        self._warns_of_cut = variant is not AUTO and settings.history is None

    @property
    def evidence_tokens(self) -> int:
        return int((0.85 if self._full else EVIDENCE_SHARE) * self._room)

    def evidence(self, episodes: Episodes, mode: EvidenceMode) -> str:
        """Describe the episodes within the tokens that a prompt has for evidence."""
        return describe_episodes(episodes, self._task, mode, self.evidence_tokens, self._full)

    def search(self, history: History, tried: Sequence[Sequence[float]], **facts: Any) -> Candidate | None:
        """Ask for a new policy. Return None if there is no usable reply. `facts` are further template variables."""
        return self._ask("search", self.search_prompt(history, **facts), replace(self._format, tried=tried))

    def criticise(
        self,
        proposal: Candidate,
        mean: float,
        evidence: str,
        history: History,
        tau: float | None,
        tried: Sequence[Sequence[float]] = (),
        **facts: Any,
    ) -> Candidate | None:
        """Ask for a revision of `proposal`, given the evidence of its episodes. Return None if no reply is usable."""
        vector = vector_text(self._coordinates.vector(proposal.policy))
        prompt = self._prompt("critic", history, proposal=vector, mean=mean, evidence=evidence, tau=tau, **facts)
        return self._ask("critic", prompt, replace(self._format, tried=tried), proposal)

    def search_prompt(self, history: History, **facts: Any) -> str:
        return self._prompt("search", history, **facts)

    def _prompt(self, template: str, history: History, **facts: Any) -> str:
        facts = self._facts | facts
        room = self._history_room - estimate_tokens(facts["evidence"] + facts["first_try"] + facts["scales"])
        if self._warns_of_cut and history.tokens > room:
            self._warns_of_cut = False
            getLogger(__name__).warning(
                f"The history of {len(history)} policies no longer fits a prompt, so {self.adviser.name} now sees the "
                "best and the latest. --context-tokens and --prompt-tokens set the room."
            )
        return self._prompts.render(template, **facts, history=history.text(room))

    def _available_tokens(self, settings: SearchSettings, variant: Variant) -> int:
        """Return the tokens left beside the fixed text and the reply. This also finds a broken template early."""
        line = TOKENS_PER_NUMBER * self._coordinates.size
        fixed = estimate_tokens(self._prompts.render("search", **self._facts, history=""))
        if variant.second_call == "critic":
            critic = self._prompts.render("critic", **self._facts, history="", proposal="", mean=0.0, tau=0.0)
            fixed = max(fixed, estimate_tokens(critic) + line)
        fixed += 60  # headings, and the figures in the instructions
        context = self.adviser.context_tokens
        available = min(context - max(context // 4, line + 100), settings.prompt_tokens or context) - fixed
        if available < line:
            raise PromptTooLong(
                f"A prompt about {self._coordinates.size} parameters needs over {fixed + line:,} tokens, more than "
                f"fits for {self.adviser.name}. Raise --context-tokens or --prompt-tokens, or use --projection."
            )
        return available

    def _choose_room(self, available: int, settings: SearchSettings, variant: Variant) -> int:
        """Return the token budget of which the evidence gets its share."""
        line = TOKENS_PER_NUMBER * self._coordinates.size
        if self._full or settings.prompt_tokens:
            return available
        if self.adviser.embedded:
            return min(available, max(EMBEDDED_ROOM, 3 * line))
        room = AUTO_ROOM if variant is AUTO else CRITIC_ROOM if variant.second_call else ONE_CALL_ROOM
        return min(available, max(room, MIN_HISTORY_LINES * line))

    def reread(self, calls: Sequence[dict[str, Any]]) -> list[Candidate]:
        """Return a candidate for each journalled call whose reply is usable."""
        candidates = []
        for call in calls:
            with suppress(BadReply):
                candidates.append(self._read(call["role"], strip_thoughts(call["text"])))
        return candidates

    def _read(self, role: str, text: str, parent: Candidate | None = None) -> Candidate:
        vector, reason = read_vector(text, self._format)
        if max(map(abs, vector)) > MAX_MAGNITUDE:
            raise BadReply(f"Keep every number below {MAX_MAGNITUDE:g} in size.")
        return Candidate(self._coordinates.policy(np.array(vector)), role, reason, parent)

    def _ask(self, role: str, prompt: str, wanted: VectorFormat, parent: Candidate | None = None) -> Candidate | None:
        request = Request([{"role": "user", "content": prompt}], vector=wanted)
        return self.adviser.ask(role, request, lambda text: self._read(role, text, parent))
