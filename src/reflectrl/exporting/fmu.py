"""Exported C wrapped as an FMI 2.0 co-simulation FMU, the version that the most tools import."""

import hashlib
import io
import sys
import uuid
import zipfile
from collections.abc import Iterator
from typing import Any

from reflectrl.exporting.c_files import CFiles, render
from reflectrl.programs.c import braces
from reflectrl.programs.subset import printable
from reflectrl.tasks.task import TaskFile

COMMENT = b"A policy exported by reflectrl."  # of the archive, and so the file's last bytes
BINARY = {"darwin": "darwin64/{}.dylib", "win32": "win64/{}.dll"}.get(sys.platform, "linux64/{}.so")


def fmu_sources(files: CFiles, facts: TaskFile) -> dict[str, str]:
    texts = {f"{files.stem}.{suffix}": files.render(f"policy.{suffix}") for suffix in "ch"}
    starts = braces(repr(each["start"]) for each in _variables(files, facts) if each["causality"] == "input")
    wrapper = files.render("fmu.c", guid=_guid(files), period=facts.step_seconds or 0.0, starts=starts)
    return texts | {f"{files.stem}_fmu.c": wrapper}


def fmu_archive(files: CFiles, facts: TaskFile, binary: bytes | None) -> bytes:
    """With the sources, so that a tool on another platform can build it, and this machine's binary if there is one."""
    sources, variables = fmu_sources(files, facts), list(_variables(files, facts))
    description = render(
        "modelDescription.xml",
        prefix=files.prefix,
        guid=_guid(files),
        period=facts.step_seconds,
        sources=[name for name in sources if name.endswith(".c")],
        units=sorted({variable["unit"] for variable in variables} - {""}),
        variables=variables,
    )
    members = {"modelDescription.xml": description, **{f"sources/{name}": text for name, text in sources.items()}}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = COMMENT
        for name, content in (
            members | ({f"binaries/{BINARY.format(files.prefix)}": binary} if binary else {})
        ).items():
            member = zipfile.ZipInfo(name)  # with no date, so that the same policy gives the same file
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _variables(files: CFiles, facts: TaskFile) -> Iterator[dict[str, Any]]:
    form, taken = files.policy.form, {"failed_line"}
    sides = ("input", form.observation, facts.observation_units), ("output", form.action, facts.action_units)
    for causality, layout, units in sides:
        for place, words in enumerate(layout.names):
            name = _plain(words) or causality
            while name in taken:
                name += f"_{causality}"
            taken.add(name)
            start = min(max(0.0, layout.low[place]), layout.high[place])
            unit = _plain(units[place]) if len(units) == layout.size else ""
            yield {"name": name, "causality": causality, "unit": unit, "start": float(start)}


def _plain(words: str) -> str:
    return " ".join(printable(words).split())


def _guid(files: CFiles) -> str:
    digest = hashlib.sha256((files.render("policy.c") + files.render("policy.h")).encode()).digest()
    return f"{{{uuid.UUID(bytes=digest[:16])}}}"
