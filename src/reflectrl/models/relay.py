"""`relay:DIR`: prompts go out as files and replies come back as files, for a model that has no API."""

import math
import re
import time
import zlib
from contextlib import suppress
from functools import cache
from logging import getLogger
from pathlib import Path

from filelock import FileLock

from reflectrl.base.errors import InputError, RunError, command
from reflectrl.base.files import read_text, write_atomically
from reflectrl.models.chat import DEFAULT_CONTEXT_TOKENS, Reply, Request, encodable, estimate_reply
from reflectrl.models.replies import looks_unfinished
from reflectrl.models.settings import ModelSettings
from reflectrl.runs.run import Run, fingerprint

LOCK, ENDED = ".relay.lock", "ended.txt"
ENDED_START = "The run in"
POLL_SECONDS = 0.1
# A reply is read once it has stayed the same for this long.
SETTLE_SECONDS, UNFINISHED_SETTLE_SECONDS = 1.0, 10.0
_NUMBERED = re.compile(r"(\d{4,9})\.(?:prompt|reply)\b", re.IGNORECASE)
_REPLY_SUFFIXES = (".reply.md", ".reply.md.txt", ".reply.txt")  # Notepad and TextEdit add their own
_log = getLogger(__name__)


class Relay:
    """A model whose prompts are written to a folder as NNNN.prompt.md, and answered there as NNNN.reply.md.

    The folder is the only state. A call finds its files by the prompt's text, so any number of runs can share it.
    """

    embedded = False
    sees_images = True

    def __init__(self, folder: str, settings: ModelSettings) -> None:
        self._folder = Path(folder)
        if self._folder.is_file():
            raise InputError(f"{folder} is a file. Give relay: a folder, or use replay: for kept replies.")
        self._timeout = settings.timeout or math.inf
        self.name = f"relay:{self._folder.name}"
        self.context_tokens = settings.context_tokens or DEFAULT_CONTEXT_TOKENS

    def open(self, run: Run) -> None:
        """Create the folder, and arrange for ended.txt to be written there when the run ends."""
        try:
            if (ended := self._folder / ENDED).exists() and not ended.read_bytes().startswith(ENDED_START.encode()):
                raise InputError(f"The relay would overwrite {ended}. Move it, or choose another folder.")
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / LOCK).touch()
            (self._folder / ENDED).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to the folder {self._folder}: {error.strerror}. Choose another.") from None
        run.closing.push(lambda failure, *_: self._write_end_notice(run.folder.resolve(), finished=failure is None))

    def complete(self, request: Request) -> Reply:
        with FileLock(self._folder / LOCK):
            stem = self._find(request) or self._write_prompt(request)
        return estimate_reply(request, self._wait(stem))

    def _write_end_notice(self, run: Path, finished: bool) -> None:
        stopped = f"stopped early. If `{command('resume', run)}` takes it up, replies saved meanwhile are used."
        with suppress(OSError):  # the notice must not cost the run its result
            write_atomically(self._folder / ENDED, f"{ENDED_START} {run} has {'finished.' if finished else stopped}\n")

    def _find(self, request: Request) -> str | None:
        """Return the number of the file that already holds this prompt, or None."""
        for path in sorted(self._folder.glob("[0-9]*.prompt.md")):
            stem = path.name.partition(".")[0]
            if path.read_text("utf-8-sig", errors="replace").split() == _prompt_text(request, stem).split():
                return stem
        return None

    def _write_prompt(self, request: Request) -> str:
        """Write the prompt under a number that no earlier prompt or reply has, and return that number."""
        taken = (int(found[1]) for path in self._folder.iterdir() if (found := _NUMBERED.match(path.name)))
        stem = f"{max(taken, default=0) + 1:04d}"
        for name, image in zip(_image_names(request, stem), request.images, strict=True):
            write_atomically(self._folder / name, image)
        write_atomically(self._folder / f"{stem}.prompt.md", _prompt_text(request, stem))
        return stem

    def _wait(self, stem: str) -> str:
        watch = _ReplyWatch(self._folder, stem)
        deadline = time.monotonic() + self._timeout
        if not watch.has_begun:
            _explain_once(self._folder)
            _log.warning("Waiting for the reply to %s.", self._folder / f"{stem}.prompt.md")
        while (text := watch.settled_text()) is None:
            if time.monotonic() > deadline and not watch.has_begun:
                path = self._folder / f"{stem}.reply.md"
                raise RunError(f"No reply came within {self._timeout:g} s. Save it as {path}.")
            (self._folder / ENDED).unlink(missing_ok=True)  # left by another run
            time.sleep(POLL_SECONDS)
        return text


class _ReplyWatch:
    """Polls a reply file that a person or a program may still be writing."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._reported_fault = ""
        self._text, self._fault, age = self._read()
        self._changed_at = time.monotonic() - age

    @property
    def has_begun(self) -> bool:
        return bool(self._text)

    def settled_text(self) -> str | None:
        """Return the reply once it has stopped changing, and None until then."""
        text, fault, _ = self._read()
        if (text, fault) != (self._text, self._fault):
            self._text, self._fault, self._changed_at = text, fault, time.monotonic()
        needed = UNFINISHED_SETTLE_SECONDS if looks_unfinished(text) else SETTLE_SECONDS
        if time.monotonic() - self._changed_at < needed:
            return None
        if fault and fault != self._reported_fault:
            self._reported_fault = fault
            _log.warning("%s The run goes on waiting.", fault)
        return text or None

    def _read(self) -> tuple[str, str, float]:
        """Return the text so far, the reason if it cannot be read, and its age in seconds."""
        saved = {path.name.lower(): path for path in self._folder.glob(f"{self._stem}.*")}
        for path in filter(None, (saved.get(self._stem + suffix) for suffix in _REPLY_SUFFIXES)):
            try:
                if text := read_text(path).strip():
                    return text, "", max(time.time() - path.stat().st_mtime, 0)
            except (InputError, OSError) as error:
                return "", str(error), 0
        return "", "", 0


def _image_names(request: Request, stem: str) -> list[str]:
    return [f"{stem}.image{number}.png" for number in range(1, len(request.images) + 1)]


def _prompt_text(request: Request, stem: str) -> str:
    headed = len(request.messages) > 1
    parts = [f"# {message['role'].title()}\n\n" * headed + message["content"] for message in request.messages]
    if request.images:
        parts.append("The images, in order: " + " ".join(f"![{name}]({name})" for name in _image_names(request, stem)))
    # Tells apart two calls with the same words, each of which wants a reply of its own.
    parts.append(f"<!-- call {fingerprint([request.seed, [zlib.crc32(image) for image in request.images]])} -->\n")
    return encodable("\n\n".join(parts))


@cache
def _explain_once(folder: Path) -> None:
    _log.warning(
        "Prompts appear in %s. Give each NNNN.prompt.md, with any images that it names, to your model in a new chat, "
        "and save the whole answer beside it as NNNN.reply.md. You can stop with Ctrl-C, answer later and resume.",
        folder,
    )
