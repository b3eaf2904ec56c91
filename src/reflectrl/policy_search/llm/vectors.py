"""The model's two roles in the papers, search and critic: what each is told, and how its reply is read."""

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

# The policies tried, as the model reads them.


def vector_text(vector: np.ndarray) -> str:
    return f"[{', '.join([f'{value + 0:.4g}' for value in vector.tolist()])}]"


def score_text(mean: float | None, episodes: int) -> str:
    """As the papers give it."""
    return "the simulation failed" if mean is None else f"{mean:.5g}" + (" (one episode)" if episodes == 1 else "")


@dataclass(frozen=True)
class Line:
    place: int
    score: float
    text: str
    tokens: int


class History:
    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self.tokens = 0  # of all lines
        self._lines: list[Line] = []
        self._best_first: list[Line] = []

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, vector: np.ndarray, mean: float | None, score: str, note: str = "") -> None:
        """`mean` ranks the line, and `score` is what it says."""
        text = f"{vector_text(vector)} -> {score}" + (f"\n{note}" if note else "")
        line = Line(len(self._lines), -math.inf if mean is None else mean, text, estimate_tokens(text) + 1)
        self._lines.append(line)
        self.tokens += line.tokens
        bisect.insort(self._best_first, line, key=lambda each: -each.score)

    def text(self, tokens: int) -> str:
        """Oldest first. When not all fit, the best get half of the room and the latest get the rest."""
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


# The model's two roles, search and critic: what each is told, and how its reply becomes a candidate.

# Tokens of which evidence gets its share. In `auto` the history gets the rest; in the papers, all that the context has.
EMBEDDED_ROOM = 600
CRITIC_ROOM = 2000
AUTO_ROOM = 4500  # it makes a tenth as many calls
ONE_CALL_ROOM = 8000
MIN_HISTORY_LINES = 16
EVIDENCE_SHARE = 0.55
TOKENS_PER_NUMBER = 6
MAX_MAGNITUDE = 1e12
AUTO = Variant("critic", "median", knows_task=True)


class PromptTooLong(InputError):
    """Not even one earlier policy fits beside the fixed text."""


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
        return describe_episodes(episodes, self._task, mode, self.evidence_tokens, self._full)

    def search(self, history: History, tried: Sequence[Sequence[float]], **facts: Any) -> Candidate | None:
        """`facts` fill the template, as they do in `criticise`."""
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
        """Beside the fixed text and the reply. Rendering here also finds a broken template before any call."""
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
        line = TOKENS_PER_NUMBER * self._coordinates.size
        if self._full or settings.prompt_tokens:
            return available
        if self.adviser.embedded:
            return min(available, max(EMBEDDED_ROOM, 3 * line))
        room = AUTO_ROOM if variant is AUTO else CRITIC_ROOM if variant.second_call else ONE_CALL_ROOM
        return min(available, max(room, MIN_HISTORY_LINES * line))

    def reread(self, calls: Sequence[dict[str, Any]]) -> list[Candidate]:
        """The usable replies among journalled calls."""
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
