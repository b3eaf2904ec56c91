"""`export`: the suffix of the file decides what is written."""

import tempfile
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError, ReflectRLError, RunError
from reflectrl.exporting import c_files, fmu
from reflectrl.exporting.library import build_library, find_compiler
from reflectrl.exporting.trial import Findings, find_simulator, try_out
from reflectrl.exporting.vectors import record_vectors
from reflectrl.files import require_replaceable, write_outputs
from reflectrl.policies.source import policy_source
from reflectrl.policies.storage import load_policy
from reflectrl.policy_search.signoff.entrants import is_controller_file, load_entrants
from reflectrl.tasks.task import TaskFile

NO_COMPILER = "No C compiler was found, so the C is untested{}. Install gcc or clang, or name one in CC."


def export(folder: str | Path, *, out: str | Path = "policy.py", **options: Any) -> Path:
    """Write a search's policy, or a controller file, as Python (.py), C (.c, with its .h) or an FMU (.fmu).

    C is compiled and scored on the simulator beside Python; if they differ, that is a RunError. `options` are the
    command's flags: `precision`, `prefix`, `episodes`, `task`, `python`.
    """
    paths, findings = write_export(folder, out, **options)
    for note in findings.notes:
        getLogger(__name__).info(note)
    require_faithful(findings)
    return paths[0]


def write_export(
    source: str | Path,
    out: str | Path,
    *,
    precision: str = "double",
    prefix: str = "policy",
    episodes: int | None = None,
    **plant: Any,
) -> tuple[list[Path], Findings]:
    source, out, findings = Path(source).expanduser(), Path(out).expanduser(), Findings()
    suffix = out.suffix.lower()
    if suffix not in (".py", ".c", ".fmu"):
        raise InputError(f"The suffix of --out decides the format, and {out.name} has none of .py, .c and .fmu.")
    if suffix == ".py" and (precision, prefix) != ("double", "policy"):
        raise InputError("--precision and --prefix are for C. Give an --out that ends in .c or .fmu.")
    beside = [out.with_suffix(".h"), out.with_name(f"{out.stem}_check.c")] if suffix == ".c" else []
    require_replaceable([out, *beside])
    policy = load_entrants([source], **plant).policies[0] if is_controller_file(source) else load_policy(source)
    if suffix == ".py":
        contents: list[str | bytes] = [policy_source(policy)]
    else:
        files = c_files.CFiles(policy, out.stem if suffix == ".c" else prefix, prefix, precision)
        contents = _tried(files, suffix == ".fmu", source, episodes, plant, findings)
    write_outputs(dict(zip([out, *beside], contents, strict=True)))
    return [out, *beside], findings


def require_faithful(findings: Findings) -> None:
    if findings.faults:
        raise RunError(f"{' '.join(findings.faults)} Do not deploy it as it is; if it is in float, try double.")


def _tried(
    files: c_files.CFiles, as_fmu: bool, source: Path, episodes: int | None, plant: dict[str, Any], findings: Findings
) -> list[str | bytes]:
    simulator, compiler = find_simulator(source, episodes, plant, findings), find_compiler()
    facts, seen, binary = simulator.bench.task.facts if simulator else TaskFile.parse(), [], None
    try:
        seen = simulator.observations(files.policy) if simulator else []
    except ReflectRLError as error:
        findings.notes.append(f"The simulator was not run: {error}")
        simulator = None
    vectors = record_vectors(files.policy, seen, files.real)
    if not compiler:
        findings.notes.append(NO_COMPILER.format(" and the FMU holds only sources" * as_fmu))
    else:
        with tempfile.TemporaryDirectory(prefix="reflectrl-export-") as scratch:
            try:
                if as_fmu:
                    binary = build_library(compiler, fmu.fmu_sources(files, facts), Path(scratch, "fmu")).read_bytes()
                try_out(files, vectors, simulator, compiler, Path(scratch), findings)
            except ReflectRLError as error:
                findings.notes.append(f"The C is not fully tested: {error}")
    return [fmu.fmu_archive(files, facts, binary)] if as_fmu else [*files.texts(vectors).values()]
