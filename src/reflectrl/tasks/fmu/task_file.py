"""From a task file whose env is an FMU to the facts of a task like any other."""

import math
import tomllib
from logging import getLogger
from typing import Any

from reflectrl.errors import InputError
from reflectrl.runs.settings import nearest
from reflectrl.tasks.fmu.archive import read_model
from reflectrl.tasks.fmu.description import Model
from reflectrl.tasks.fmu.starter import starter_task_file
from reflectrl.tasks.fmu.timing import default_timing, substeps_for
from reflectrl.tasks.fmu.wiring import FmuKeys, Wiring
from reflectrl.tasks.task import TaskFile

PLANT = "reflectrl/Fmu-v0"
MAX_DESCRIPTION_CHARACTERS = 20_000
MAX_DESCRIBED = 60
FMU_ONLY_KEYS = FmuKeys.model_fields.keys() - TaskFile.model_fields.keys()


def common_keys(table: dict[str, Any]) -> dict[str, Any]:
    """The keys that any task file may have. One that is of neither sort is refused."""
    known = [*FmuKeys.model_fields, *TaskFile.model_fields]
    if unknown := [key for key in table if key not in known]:
        raise InputError(f"Unknown setting '{unknown[0]}'. {nearest(unknown[0], known)}")
    return {key: value for key, value in table.items() if key not in FMU_ONLY_KEYS}


def fmu_facts(written: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The task's keys, with `PLANT`'s arguments as its kwargs. `given` are the keys that flags override."""
    model = read_model(written["env"])
    if not written.keys() & FMU_ONLY_KEYS:
        written = {"name": model.path.stem} | tomllib.loads(starter_task_file(model)) | written
        getLogger(__name__).warning(
            f"Nothing says what {model.path.name} is for, so the reward is a guess: {written['reward']}. "
            f"To state your own, edit the task file that `reflectrl check {model.path.name}` prints."
        )
    table = written | given
    keys = _read_keys(table, model)
    overrides = written.get("kwargs", {}) | given.get("kwargs", {})
    wiring = Wiring(model, keys, overrides)
    description = f"{table.get('description', '')}\n\n{_describe(wiring)}".strip()
    facts: dict[str, Any] = {"step_seconds": keys.step_seconds}
    for role, names in (("observation", wiring.observed), ("action", list(wiring.driven))):
        facts |= {f"{role}_names": names, f"{role}_units": [_unit(model, name) for name in names]}
    if model.experiment.get("stopTime"):
        facts["max_steps"] = max(round(math.prod(default_timing(model)) / keys.step_seconds), 1)
    facts |= common_keys(table) | {"env": str(model.path)}
    arguments = {"fmu_file": str(model.path), "fmu_keys": keys.model_dump(mode="json")}
    return facts | {"description": description[:MAX_DESCRIPTION_CHARACTERS], "kwargs": overrides | arguments}


def _read_keys(table: dict[str, Any], model: Model) -> FmuKeys:
    if "step" in table and "step_seconds" not in table:
        raise InputError("`step` is the size of a search's moves. Give the time between two actions as step_seconds.")
    keys = {key: value for key, value in table.items() if key in FmuKeys.model_fields}
    keys |= {key: [keys[key]] for key in ("observe", "drive") if isinstance(keys.get(key), str)}
    if isinstance(keys.get("drive"), list):  # within the FMU's own bounds
        keys["drive"] = dict.fromkeys(map(str, keys["drive"]))
    experiment = model.experiment
    defaults = {"start_seconds": experiment.get("startTime", 0.0), "tolerance": experiment.get("tolerance")}
    if "stepSize" in experiment:
        defaults["step_seconds"] = default_timing(model)[0]
    parsed = FmuKeys.parse(**defaults | keys)
    substeps = substeps_for(model, parsed.step_seconds, parsed.substeps if "substeps" in keys else None)
    return parsed.model_copy(update={"substeps": substeps})


def _unit(model: Model, name: str) -> str:
    return model.variables[name].unit if name in model.variables else "s" * (name == "time")


def _describe(wiring: Wiring) -> str:
    """What the FMU and the task file know, for the model."""
    model, keys = wiring.model, wiring.keys

    def line(name: str) -> str:
        unit, variable = _unit(model, name), model.variables.get(name)
        meaning = variable.description[:200] if variable else "a set point" * (name in wiring.set_points)
        items = f"the nearest of {variable.item_list}" if variable and variable.has_gaps else ""
        notes = filter(None, [meaning, items, str(wiring.signals.get(name, ""))])
        return f"- {name}{f' [{unit}]' * bool(unit)}: {'; '.join(notes)}".removesuffix(": ")

    unseen = [name for name in dict.fromkeys([*wiring.signals, *wiring.needed]) if name not in wiring.observed]
    groups = {
        "Observed": wiring.observed,
        "Driven": list(wiring.driven),
        "Not observed": [name for name in unseen if name not in wiring.driven],
    }
    lines = [f"A step is {keys.step_seconds:g} s. Its reward is {keys.reward}."]
    lines += [f"The episode stops when {keys.stop}."] * bool(keys.stop)
    for heading, names in groups.items():
        lines += [f"{heading}:", *map(line, names[:MAX_DESCRIBED])] * bool(names)
    return "\n".join(lines)
