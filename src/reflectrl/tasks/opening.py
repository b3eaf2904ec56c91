"""Making a task's environment for the first time, to learn its spaces."""

import hashlib
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from logging import getLogger
from pathlib import Path
from typing import Any

import gymnasium as gym

from reflectrl.errors import InputError
from reflectrl.runs.inputs import (
    Inputs,
    digest,
    files_given,
    files_named_in,
    imported_names,
    installed_version,
    neighbours,
    without_outputs,
)
from reflectrl.runs.user_code import is_factory_reference
from reflectrl.tasks.hosts import Here, Process
from reflectrl.tasks.payload import Payload, is_stock, pack
from reflectrl.tasks.simulator.making import Unmade
from reflectrl.tasks.simulator.stepping import Fault
from reflectrl.tasks.task import Source, TaskFile, is_live, make_environment


@dataclass(frozen=True)
class Opening:
    description: dict[str, Any]  # `Simulator.describe`'s
    payload: Payload | None = None
    process: Process | None = None  # still holds the environment
    files_read: list[str] = field(default_factory=list)  # while it was made
    packages: dict[str, str] = field(default_factory=dict)  # the version of each that its code imports


def open_first(source: Source, facts: TaskFile, name: str, patience: float) -> Opening:
    """In a process of its own, unless the environment is one that we trust or that cannot leave this one."""
    if is_live(source) and facts.kwargs:
        raise InputError("env_kwargs cannot change an environment that already exists. Pass its factory instead.")
    if facts.python and os.name != "posix":
        raise InputError("--python needs Linux or macOS. On Windows, use WSL.")
    if not facts.python and (is_live(source) or os.name != "posix"):
        return Opening(_describe_here(source, facts, name))
    if not facts.python and is_stock(source):
        return Opening(_describe_here(source, facts, name), pack(source, None))
    try:
        return _in_process(pack(source, facts.python), facts, name, patience)
    except InputError as error:
        # A Python object, or an id that the caller registered, may need something that only this process has.
        if facts.python or (isinstance(source, str) and (":" in source or is_factory_reference(source))):
            raise
        description = _describe_here(source, facts, name)
        getLogger(__name__).warning(
            f"{name} runs in this process, where a crash or a hang ends the run, because it cannot be made in "
            f"another. {error}"
        )
        return Opening(description)
    except Fault as fault:
        raise Unmade(f"Making {name} failed: {fault}. Check that it runs by itself.") from None


def inputs_of(opening: Opening, facts: TaskFile) -> Inputs:
    """The simulator's modules, those that it imports only later, its data files, an FMU, and its packages."""
    loaded = {Path(file): content for file, content in (opening.payload.sources if opening.payload else {}).values()}
    sources = {file: content.decode(errors="replace").removeprefix("\ufeff") for file, content in loaded.items()}
    if opening.payload and (script := Path(opening.payload.file or "")) in sources:
        sources |= dict(neighbours(sources[script], script).values())
    arguments = without_outputs(facts.kwargs, sources.values())
    given = files_given([facts.env, arguments], {file.parent for file in sources})
    files = Inputs.of_files([*sources, *map(Path, opening.files_read), *files_named_in(sources), *given])
    # Ours are stepped in this process, by the library that holds them.
    library = "fmpy" if "fmu_file" in facts.kwargs else "gymnasium"
    stock = [library, *["mujoco"] * ("mujoco" in str(getattr(gym.registry.get(facts.env), "entry_point", "")))]
    versions = opening.packages if opening.process else {name: installed_version(name) or "" for name in stock}
    return files | Inputs({str(file.resolve()): digest(content) for file, content in loaded.items()}, versions)


def source_hash(payload: Payload | None, facts: TaskFile) -> str | None:
    """Of the user's modules that making the environment imported, and of a model file. Moving them changes nothing."""
    contents = [content for _, content in payload.sources.values()] if payload else []
    if Path(facts.env).suffix and Path(facts.env).is_file():
        contents.append(Path(facts.env).read_bytes())
    digests = sorted(hashlib.sha256(content).digest() for content in contents)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else None


def _in_process(payload: Payload, facts: TaskFile, name: str, patience: float) -> Opening:
    process = Process.start(payload.message(name, facts.kwargs, facts.max_steps) | {"is_first": True}, patience)
    with ExitStack() as unless_described:
        unless_described.callback(process.close)
        description, sources = process.call("describe"), process.call("sources")
        texts = (content.decode(errors="replace").removeprefix("\ufeff") for _, content in sources.values())
        imported = {name.partition(".")[0] for text in texts for name in imported_names(text)}
        files, packages = process.call("dependencies", imported=sorted(imported))
        opening = Opening(description, replace(payload, sources=sources), process, files, packages)
        unless_described.pop_all()
    return opening


def _describe_here(source: Source, facts: TaskFile, name: str) -> dict[str, Any]:
    make = partial(make_environment, source, facts.kwargs, facts.max_steps, name)
    with closing(Here(make, owned=not is_live(source))) as host:
        try:
            description: dict[str, Any] = host.call("describe")
        except Fault as fault:
            raise InputError(f"The spaces of {name} cannot be read: {fault}. Fix that.") from None
    return description
