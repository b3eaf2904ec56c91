"""`replay:DIR`: the replies of an earlier run, in place of a model."""

from collections import defaultdict
from typing import Any

from reflectrl.errors import InputError
from reflectrl.models.chat import Reply, Request
from reflectrl.runs.run import fingerprint
from reflectrl.runs.stored import StoredRun


class Recording:
    """A run's models and calls. Each role gets its own replies back in order, whichever model gave them."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._models: list[dict[str, Any]] = []
        self._calls: dict[str, list[tuple[str, Reply]]] = defaultdict(list)
        for entry in StoredRun(folder).entries("model", "call"):
            data = entry["data"]
            if entry["kind"] == "model":
                self._models.append(data)
            else:
                reply = Reply(data["text"], data["prompt_tokens"], data["completion_tokens"], data["cut_off"])
                self._calls[data["role"]].append((fingerprint(data["messages"]), reply))
        if not self._models:
            raise InputError(f"The run in {folder} used no model, so there is nothing to replay. Use --model none.")

    def model(self, index: int) -> dict[str, Any]:
        """The "model" entry of the adviser that was opened at this position."""
        return self._models[min(index, len(self._models) - 1)]

    def reply(self, role: str, index: int) -> Reply | None:
        calls = self._calls[role]
        return calls[index][1] if index < len(calls) else None

    def matches(self, role: str, index: int, request: Request) -> bool:
        """Whether the recorded reply answered this very prompt."""
        return self._calls[role][index][0] == fingerprint(list(request.messages))
