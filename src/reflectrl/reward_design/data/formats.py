"""Opening a data set by its name, and writing one."""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.errors import InputError, require_extra
from reflectrl.files import write_atomically
from reflectrl.reward_design.data.csv_columns import Columns
from reflectrl.reward_design.data.csv_logs import read_csv_log
from reflectrl.reward_design.data.dataset import SPELLINGS, Dataset, build_dataset
from reflectrl.reward_design.data.minari_sets import read_minari
from reflectrl.runs.stored import FORMAT_VERSION
from reflectrl.tabular import distinct_names, plain_name

MAX_ARRAY_BYTES = 8_000_000_000
KNOWN_KEYS = {"format"}.union(*SPELLINGS.values())


def load_dataset(reference: Any, columns: Columns | None = None) -> Dataset:
    """Read an NPZ, HDF5 or CSV file, a Minari id or folder, or a mapping of arrays."""
    if isinstance(reference, Mapping):
        return build_dataset(reference, "the given arrays")
    if not isinstance(reference, str | Path):
        raise InputError(f"A {type(reference).__name__} is not a data set. Give a path or a dict of arrays.")
    path = Path(reference).expanduser()
    suffix = path.suffix.lower()
    if str(reference).startswith("minari:") or path.is_dir():
        return read_minari(str(reference))
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path; a Minari data set is named minari:ID.")
    elif suffix == ".npz":
        arrays = _read_npz(path)
    elif suffix in (".h5", ".hdf5"):
        arrays = _read_hdf5(path)
    elif suffix in (".csv", ".tsv", ".txt"):
        return read_csv_log(path, columns or Columns())
    else:
        raise InputError(f"{path} is of a kind that reflectrl does not read. Save it as .npz, .hdf5 or .csv.")
    return build_dataset(arrays, str(reference))


def load_expert(reference: Any, data: Dataset, columns: Columns) -> Dataset:
    """Read the expert's episodes, with their entries in the order of the data's."""
    expert = load_dataset(reference, replace(columns, of_data=data.observation_names))
    theirs, ours = expert.transitions, data.transitions
    for name in ("observations", "actions"):
        if (width := getattr(theirs, name).shape[1]) != (expected := getattr(ours, name).shape[1]):
            raise InputError(
                f"The expert's {name} have {width} entries, but the data's have {expected}. "
                "Give episodes of the same task, with the same columns."
            )
    observed = _order(expert.observation_names, data.observation_names)
    acted = _order(expert.action_names, data.action_names)
    return replace(expert, transitions=theirs.with_entries(observed, acted))


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, format=FORMAT_VERSION, **arrays)
    write_atomically(path, content.getvalue())


def _order(theirs: Sequence[str], ours: Sequence[str]) -> list[int] | slice:
    theirs, ours = distinct_names(theirs), distinct_names(ours)
    if not (theirs and ours) or theirs == ours:
        return slice(None)
    if sorted(theirs) != sorted(ours):
        raise InputError(f"The expert has the columns {theirs}, but the data has {ours}. Name them alike.")
    return [theirs.index(name) for name in ours]


def _require_size(size: int, path: Path) -> None:
    if size > MAX_ARRAY_BYTES:
        raise InputError(f"{path} holds over {MAX_ARRAY_BYTES:,} bytes of arrays. Keep fewer episodes.")


def _read_npz(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            _require_size(sum(member.file_size for member in archive.infolist()), path)
        with np.load(path, allow_pickle=False) as file:
            arrays = {key: file[key] if plain_name(key) in KNOWN_KEYS else None for key in file}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Save plain arrays of numbers with numpy.savez.") from None
    version = np.asarray(arrays.get("format", FORMAT_VERSION))
    if version.dtype.kind == "i" and (version > FORMAT_VERSION).any():
        raise InputError(f"{path} was written by a newer release. Upgrade reflectrl to open it.")
    return arrays


def _read_hdf5(path: Path) -> dict[str, Any]:
    require_extra("offline", "h5py")
    import h5py

    try:
        with h5py.File(path, "r") as file:
            if "episode_0" in file:
                raise InputError(f"{path} is part of a Minari data set. Give the folder that holds data/.")
            known = [key for key in file if plain_name(key) in KNOWN_KEYS and isinstance(file[key], h5py.Dataset)]
            _require_size(sum(file[key].nbytes for key in known), path)
            return {key: file[key][()] if key in known else None for key in file}
    except (OSError, KeyError) as error:
        raise InputError(f"Cannot read {path} as HDF5: {error}. Is the file complete?") from None
