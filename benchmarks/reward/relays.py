"""Ask for the replies that independent.toml replays, through relays that share no memory.

Each task has a folder in --relays, named by a number so that it gives no hint. In it, each draft and each revision has
a folder of its own, and so has the critique between them: p1, p2 and so on. Each needs its own chat, and gets ended.txt
when its part is done. In a task that is marked poor, the drafts are planted programs that lack the goal.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import reflectrl
from benchmarks.harness import entries
from benchmarks.reward.logs import HERE, files
from benchmarks.reward.planted import POOR, poor_drafts
from reflectrl.models.chat import Message, Reply, Request
from reflectrl.models.relay import ENDED, Relay
from reflectrl.models.replay import keep_replies
from reflectrl.models.settings import ModelSettings

MODEL = "a large general-purpose model, through the relay"
CANDIDATES, COPIES = 5, 1000


class SeparateRelays:
    """A model that asks for the drafts side by side, then for the loss and the gradient, and then for the revisions."""

    def __init__(self, folder: Path, drafts: Sequence[str]) -> None:
        """Any `drafts` stand in for the model's."""
        self._drafts = drafts
        self._unused, self._calls = (folder / f"p{number}" for number in count(1)), count()
        self._waiting: list[tuple[Path, Relay, Future[Reply]]] = []
        self._threads, self.folder = ThreadPoolExecutor(CANDIDATES), None

    def __call__(self, messages: list[Message]) -> str:
        request = Request(messages)
        # A rejected program goes back to its author, and the gradient follows the loss in one chat.
        if len(messages) > 2 or (call := next(self._calls)) == CANDIDATES + 1:
            return self._author.complete(request).text
        if call < len(self._drafts):
            return self._drafts[call]
        self.end()
        if not self._waiting:
            for _ in range(1 if call == CANDIDATES else CANDIDATES):
                relay = Relay(str(folder := next(self._unused)), ModelSettings())
                self._waiting.append((folder, relay, self._threads.submit(relay.complete, request)))
        self.folder, self._author, reply = self._waiting.pop(0)
        return reply.result().text

    def end(self) -> None:
        """Tell the latest author that no more prompts will come."""
        if self.folder:
            (self.folder / ENDED).write_text("No more prompts will come.\n")


def ask(name: str, folder: Path) -> None:
    """Run PROF on one data set and keep its replies. If this is repeated, the relays reuse theirs."""
    with TemporaryDirectory() as run:
        data, kept = name.removesuffix(POOR), HERE / "replies" / f"{name}.json"
        model = SeparateRelays(folder, poor_drafts(data) if name.endswith(POOR) else ())
        reflectrl.design_reward(**files(data), model=model, candidates=CANDIDATES, copies=COPIES, out=run)
        model.end()
        kept.unlink(missing_ok=True)
        keep_replies(run, kept, MODEL)


def main(relays: Path, tasks: Sequence[str] = tuple(entries(HERE / "independent.toml", "task"))) -> None:
    with ProcessPoolExecutor(len(tasks)) as pool:
        list(pool.map(ask, tasks, (relays / str(number) for number in count(1))))
