"""The page of one paired replay."""

from reflectrl.runs.blocks import Section, Table
from reflectrl.runs.stored import StoredRun


def sections(run: StoredRun) -> list[Section]:
    rows = [[entry["data"][key] for key in ("proposal", "shown", "hidden")] for entry in run.entries("pair")]
    header = ["proposal", "revision, worst shown", "revision, worst hidden"]
    return [Section("Pairs", [Table(header, rows, "Mean returns on the same seeds.")])]
