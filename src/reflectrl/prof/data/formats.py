"""Reading a data set from an NPZ, HDF5 or CSV file or from Minari, and writing one as NPZ."""

import io
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.base.csv_files import distinct_names, plain_name
from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.files import write_atomically
from reflectrl.prof.data.csv_columns import Columns
from reflectrl.prof.data.csv_logs import read_csv_log
from reflectrl.prof.data.dataset import SPELLINGS, Dataset, Keys, build_dataset
from reflectrl.runs.stored import FORMAT_VERSION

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
    """Write the arrays and the format's version to an NPZ file, atomically."""
    content = io.BytesIO()
    np.savez(content, format=FORMAT_VERSION, **arrays)
    write_atomically(path, content.getvalue())


def _order(theirs: Sequence[str], ours: Sequence[str]) -> list[int] | slice:
    """Return the order of the expert's columns that matches the data's names."""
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


def read_minari(reference: str) -> Dataset:
    """Read `minari:ID`, or a Minari data set's folder. Nested observations and actions are flattened."""
    name = reference.removeprefix("minari:")
    folder = Path(name).expanduser()
    if folder.is_dir():
        folder = folder / "data" if (folder / "data").is_dir() else folder
        if not (folder / "metadata.json").is_file():
            raise InputError(f"{name} is a folder, but no Minari data set. Give the .npz, .hdf5 or .csv file in it.")
    require_extra("offline", "minari", "h5py")
    import minari

    try:
        stored = minari.MinariDataset(folder) if folder.is_dir() else minari.load_dataset(name)
        episodes = [_steps(episode, name) for episode in stored.iterate_episodes()]
        arrays = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
        keys = {"observation": _entry_keys(stored[0].observations), "action": _entry_keys(stored[0].actions)}
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"Minari has no local data set '{name}'. Fetch it with `minari download {name}`.") from None
    except ImportError as error:  # Minari's own message names the package, and how to install it
        raise InputError(f"Cannot read the Minari data set {name}: {error}.") from None
    except (OSError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise InputError(f"Cannot read the Minari data set {name}: {error}. Is it complete and numeric?") from None
    in_dicts = {role: own for role, own in keys.items() if any(isinstance(key, str) for path in own for key in path)}
    return replace(build_dataset(arrays, reference), keys=in_dicts)


def _steps(episode: Any, name: str) -> dict[str, np.ndarray]:
    """Return one Minari episode as arrays in the D4RL layout."""
    observations, actions = (np.hstack(list(_parts(each).values())) for each in (episode.observations, episode.actions))
    if len(observations) != len(actions) + 1:
        raise InputError(
            f"Episode {episode.id} of {name} has {len(observations)} observations for {len(actions)} actions, "
            "so its final observation is missing. Fetch a newer version of the data set, or repair it."
        )
    last = np.arange(len(actions)) == len(actions) - 1
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": actions,
        "rewards": episode.rewards,
        "terminals": last & np.asarray(episode.terminations, bool),
        "timeouts": last,
    }


def _entry_keys(steps: Any) -> list[Keys]:
    return [path for path, part in _parts(steps).items() for _ in range(part.shape[1])]


def _parts(steps: Any, path: Keys = ()) -> dict[Keys, np.ndarray]:
    """Return each array of a nested space by its keys, with one row for each step. A dict's keys are sorted."""
    if not isinstance(steps, dict | tuple):
        return {path: np.reshape(steps, (len(steps), math.prod(np.shape(steps)[1:])))}
    keys: list[Any] = sorted(steps) if isinstance(steps, dict) else list(range(len(steps)))
    return {inner: part for key in keys for inner, part in _parts(steps[key], (*path, key)).items()}
