"""Exporting what a reward run made: its reward as a Gymnasium wrapper, and its labels as a Minari data set."""

import shutil
import warnings
from pathlib import Path

import numpy as np
from gymnasium import spaces

from reflectrl.base.errors import InputError, RunError, command, require_extra
from reflectrl.base.files import read_text, write_outputs
from reflectrl.exporting.c_files import render
from reflectrl.prof.data.dataset import Transitions, jumps_in
from reflectrl.prof.data.formats import load_dataset
from reflectrl.prof.job import PROGRAM, RELABELLED
from reflectrl.runs.stored import StoredRun


def write_wrapper(folder: Path, out: Path) -> Path:
    """Write a Python file that holds the run's reward.py and the class `LearnedReward`. It does not need reflectrl."""
    if out.suffix.lower() != ".py":
        raise InputError(f"A wrapper is Python, and {out.name} does not end in .py. Choose another --out.")
    program = read_text(_output(folder, PROGRAM)).rstrip()
    data = load_dataset(_output(folder, RELABELLED)).transitions
    sizes = {"observations": data.observations.shape[1], "actions": data.actions.shape[1]}
    write_outputs({out: render("wrapper.py", program=program, **sizes)})
    return out


def write_minari(folder: Path, name: str) -> Path:
    """Add the run's labelled episodes to Minari's local data sets under this id, and return the data set's folder."""
    labelled = load_dataset(_output(folder, RELABELLED))
    require_extra("offline", "minari", "h5py")
    import minari

    data, rewards, place = labelled.transitions, labelled.true_rewards, _free_place(name)
    if (
        rewards is None
        or (jumps_in(data.observations, data.next_observations) & ~data.terminals & ~data.timeouts).any()
    ):
        raise InputError(
            "Minari needs whole episodes with a reward at each step, and the steps of these logs do not follow one "
            f"another. Use {folder / RELABELLED}, which has the D4RL layout."
        )
    action_space, actions = _actions(data)
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=np.vstack([data.observations[rows], data.next_observations[rows[-1]]]),
            actions=actions[rows],
            rewards=rewards[rows].tolist(),
            terminations=data.terminals[rows].tolist(),
            truncations=data.timeouts[rows].tolist(),
        )
        for rows in data.by_episode(np.arange(len(data)))
    ]
    names = {"Observations": labelled.observation_names, "Actions": labelled.action_names}
    description = f"Logs with rewards from reflectrl's method `{StoredRun(folder).settings['method']}`."
    description += "".join(f" {role}: {', '.join(own)}." for role, own in names.items() if own)
    observation_space = spaces.Box(-np.inf, np.inf, data.observations.shape[1:], data.observations.dtype.type)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Minari asks for an author and a link
            minari.create_dataset_from_buffers(
                name, episodes, observation_space=observation_space, action_space=action_space, description=description
            )
    except BaseException as error:
        shutil.rmtree(place, ignore_errors=True)  # half a data set would keep its id taken
        if isinstance(error, OSError):
            raise RunError(f"Cannot write {place}: {error}. Make room, or set MINARI_DATASETS_PATH.") from None
        raise
    return place


def _output(folder: Path, name: str) -> Path:
    """Return one of a reward run's files, or raise an `InputError` that says why the run lacks it."""
    run = StoredRun(folder)
    if run.job != "reward":
        raise InputError(f"{folder} holds a run of `{run.job}`. Give the folder of a `reflectrl reward`.")
    if (folder / name).is_file():
        return folder / name
    if run.summary is None:
        raise InputError(f"{folder} has no {name} yet. Go on with `{command('resume', folder)}`.")
    raise InputError(f"{folder}, a run of --method {run.settings['method']}, has no {name}. Give one of --method prof.")


def _free_place(name: str) -> Path:
    """Return the folder in which Minari will keep a new data set with this id."""
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(name)
        place = Path(get_dataset_path(name))
    except (ValueError, TypeError):
        raise InputError(f"'{name}' is not a Minari id. Give one such as minari:plant/labelled-v0.") from None
    except OSError as error:
        raise InputError(f"Cannot use Minari's folder: {error}. Set MINARI_DATASETS_PATH to another.") from None
    if place.exists():
        raise InputError(f"Minari already has {name}. Raise its version, or run `minari delete {name}`.")
    return place


def _actions(data: Transitions) -> tuple[spaces.Space[np.ndarray] | spaces.Discrete, np.ndarray]:
    """Return the space of the logged actions, and the actions as its elements. Consecutive choices are discrete."""
    actions, choices = data.actions, data.action_choices()
    if choices is not None and np.ptp(choices) < len(choices):
        return spaces.Discrete(len(choices), start=int(choices[0])), actions[:, 0].astype(np.int64)
    return spaces.Box(actions.min(axis=0), actions.max(axis=0), dtype=actions.dtype.type), actions
