"""Minari's data sets, whose observations and actions may be nested."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.errors import InputError, require_extra
from reflectrl.reward_design.data.dataset import Dataset, Keys, build_dataset


def read_minari(reference: str) -> Dataset:
    """Read `minari:ID`, or a data set's folder."""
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
    """Each array, with one row a step. The parts of a Dict space follow in the order of their keys."""
    if not isinstance(steps, dict | tuple):
        return {path: np.reshape(steps, (len(steps), math.prod(np.shape(steps)[1:])))}
    keys: list[Any] = sorted(steps) if isinstance(steps, dict) else list(range(len(steps)))
    return {inner: part for key in keys for inner, part in _parts(steps[key], (*path, key)).items()}
