"""What an FMU says of itself, read without running any of its code."""

import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError, require_extra
from reflectrl.runs.settings import nearest

MAX_UNPACKED_BYTES = 4_000_000_000
MAX_DESCRIPTION_BYTES = 200_000_000
MAX_FILES = 100_000
MAX_VARIABLES = 1_000_000
DESCRIPTION = "modelDescription.xml"
NO_BOUND = 1e30  # tools write the largest float where they mean none
TYPE_BOUNDS: dict[str, tuple[float, ...]] = {
    "Boolean": (0, 1), "Int8": (-128, 127), "UInt8": (0, 255), "Int16": (-32_768, 32_767), "UInt16": (0, 65_535),
    "UInt32": (0, math.inf), "UInt64": (0, math.inf),
}  # fmt: skip


@dataclass(frozen=True)
class Variable:
    """One number, or one text. An FMI 3 array gives one for each element, named from 1 as in FMI 2: `A[1,2]`."""

    name: str
    reference: int
    type: str  # as in the name of the FMI function that gets it
    causality: str
    can_start: bool  # whether it takes a value before an episode
    can_vary: bool  # and during one
    unit: str
    description: str
    low: float
    high: float
    start: float | str | None
    place: int  # in its array
    size: int  # of its array

    @property
    def is_whole(self) -> bool:
        return not self.type.startswith(("Real", "Float", "String"))


@dataclass(frozen=True, eq=False)
class Model:
    path: Path
    declared: Any  # FMPy's ModelDescription
    variables: dict[str, Variable]
    arrays: dict[str, list[str]]  # the names of each array's elements

    @property
    def is_fmi2(self) -> bool:
        return bool(self.declared.fmiVersion == "2.0")

    def with_causality(self, causality: str) -> list[Variable]:
        return [variable for variable in self.variables.values() if variable.causality == causality]

    def experiment(self, attribute: str) -> float | None:
        """The default experiment's startTime, stopTime, stepSize or tolerance."""
        return _number(getattr(self.declared.defaultExperiment, attribute, None))

    def variable(self, name: str) -> Variable:
        if name not in self.variables:
            raise InputError(f"{self.path.name} has no variable '{name}'. {self.suggestion(name)}")
        return self.variables[name]

    def suggestion(self, name: str, *others: str) -> str:
        guess = nearest(name, [*others, *self.variables][:20_000])
        return guess if len(guess) < 300 else f"`reflectrl check {self.path.name}` lists them."


def read_model(path: str | Path) -> Model:
    """Refuses an FMU that cannot run here. A file is read again only if it has changed."""
    require_extra("fmu", "fmpy")
    path = Path(path).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    return _read(path, path.stat().st_mtime_ns)


@lru_cache(8)
def _read(path: Path, modified: int) -> Model:
    import fmpy

    try:
        with zipfile.ZipFile(path) as archive:
            files = _checked_files(archive, path)
        # Many tools break the schema in small ways, and their FMUs run all the same.
        declared = fmpy.read_model_description(str(path), validate=False)
        if sum(math.prod(each.shape) for each in declared.modelVariables) > MAX_VARIABLES:
            raise InputError(f"{path} has over {MAX_VARIABLES:,} variables. Export it without its internal ones.")
        elements = {each.name: list(_elements(each, declared.fmiVersion)) for each in declared.modelVariables}
    except InputError:
        raise
    except Exception as error:  # FMPy raises plain exceptions
        raise InputError(f"{path} is damaged, or is no FMU: {str(error).rstrip('.')}. Export it again.") from None
    variables = {variable.name: variable for group in elements.values() for variable in group}
    arrays = {
        name: [each.name for each in group] for name, group in elements.items() if name not in variables and group
    }
    model = Model(path, declared, variables, arrays)
    _require_runnable(model, files)
    return model


def _checked_files(archive: zipfile.ZipFile, path: Path) -> list[str]:
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    if DESCRIPTION not in sizes:
        raise InputError(f"{path} has no {DESCRIPTION} at its top. Export it again, or zip the folder's contents.")
    if sum(sizes.values()) > MAX_UNPACKED_BYTES or len(sizes) > MAX_FILES or sizes[DESCRIPTION] > MAX_DESCRIPTION_BYTES:
        raise InputError(
            f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes or {MAX_FILES:,} files, or its "
            f"{DESCRIPTION} to over {MAX_DESCRIPTION_BYTES:,} bytes. Export it with less data and fewer variables."
        )
    if damaged := archive.testzip():
        raise zipfile.BadZipFile(f"its {damaged} fails the checksum")
    return list(sizes)


def _require_runnable(model: Model, files: list[str]) -> None:
    import fmpy

    path, declared = model.path, model.declared
    if declared.fmiVersion == "1.0":
        raise InputError(f"{path} follows FMI 1.0. Export it again for FMI 2 or 3, as co-simulation.")
    if declared.coSimulation is None:
        kind = "model exchange" if declared.modelExchange else "scheduled execution"
        raise InputError(f"{path} is for {kind} only, so it has no solver. Export it again as co-simulation.")
    platform = fmpy.platform if model.is_fmi2 else fmpy.platform_tuple
    binary = f"binaries/{platform}/{declared.coSimulation.modelIdentifier}{fmpy.sharedLibraryExtension}"
    if binary not in files:
        others = {name.split("/")[1] for name in files if name.startswith("binaries/") and name.count("/") > 1}
        held = f"it has binaries for {', '.join(sorted(others - {platform}))}" if others - {platform} else "it has none"
        has_sources = any(name.startswith("sources/") and name.endswith(".c") for name in files)
        raise InputError(
            f"{path} has no binary for this platform, {platform}; {held}. Export it again for {platform}"
            + (f", or build its sources with `fmpy compile {path.name}`." if has_sources else ".")
        )


def _elements(declared: Any, version: str) -> Iterator[Variable]:
    kind = {"Enumeration": "Integer" if version == "2.0" else "Int64"}.get(declared.type, declared.type)
    if kind in ("Binary", "Clock") or declared.causality == "independent":
        return

    def inherited(attribute: str) -> Any:
        return getattr(declared, attribute) or getattr(declared.declaredType, attribute, None)

    low, high = _number(inherited("min")), _number(inherited("max"))
    choices = [int(item.value) for item in getattr(declared.declaredType, "items", ())] or TYPE_BOUNDS.get(kind, ())
    size = math.prod(declared.shape)
    starts = [declared.start] if kind == "String" else [_number(word) for word in (declared.start or "").split()]
    is_input = declared.causality == "input"
    has_start = declared.initial in ("exact", "approx") and declared.variability != "constant"
    for place, index in enumerate(product(*(range(1, length + 1) for length in declared.shape))):
        yield Variable(
            name=declared.name + (f"[{','.join(map(str, index))}]" if index else ""),
            reference=declared.valueReference,
            type=kind,
            causality=declared.causality,
            can_start=is_input or (has_start and declared.causality != "structuralParameter"),
            can_vary=is_input or (declared.causality, declared.variability) == ("parameter", "tunable"),
            unit=" ".join((inherited("unit") or "").split()),
            description=" ".join((declared.description or "").split()),
            low=min(choices, default=-math.inf) if low is None else low,
            high=max(choices, default=math.inf) if high is None else high,
            start=starts[place % len(starts)] if starts else None,
            place=place,
            size=size,
        )


def _number(text: str | None) -> float | None:
    if text is None:
        return None
    number = float({"true": "1", "false": "0"}.get(str(text).lower(), text))
    return number if abs(number) < NO_BOUND else None
