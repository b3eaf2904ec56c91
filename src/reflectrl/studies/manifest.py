"""study.json: which runs a study consists of, and where they lie."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError
from reflectrl.files import write_json
from reflectrl.runs.stored import FORMAT_VERSION, read_json

MANIFEST = "study.json"


@dataclass(frozen=True)
class Listing:
    """One run of a study."""

    task: str
    label: str
    method: str
    model: str
    seed: int
    job: str
    folder: str  # relative to the study's folder
    threshold: float | None
    swept: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    name: str
    reference: str  # the label that the others are tested against
    runs: list[Listing]
    skipped: list[str]  # why some methods are left out on some tasks
    errors: dict[str, str] = field(default_factory=dict)  # by folder

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        stored = read_json(folder / MANIFEST)
        try:
            runs = [Listing(**run) for run in stored["runs"]]
            return cls(stored["name"], stored["reference"], runs, stored["skipped"], stored["errors"])
        except (KeyError, TypeError):
            raise InputError(f"{folder / MANIFEST} is not a reflectrl study. Move it, or use another folder.") from None
