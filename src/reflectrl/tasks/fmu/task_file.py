"""From a task file whose env is an FMU to the facts of a task like any other."""

import math
import tomllib
from logging import getLogger
from typing import Any

from reflectrl.errors import InputError
from reflectrl.runs.settings import nearest
from reflectrl.tasks.fmu.archive import Model, read_model
from reflectrl.tasks.fmu.signals import are_numbers
from reflectrl.tasks.fmu.starter import default_timing, starter_task_file
from reflectrl.tasks.fmu.wiring import FmuKeys, Wiring
from reflectrl.tasks.task import TaskFile

PLANT = "reflectrl/Fmu-v0"
MAX_DEFAULT_SUBSTEPS = 1000
MAX_DESCRIPTION_CHARACTERS = 20_000
MAX_DESCRIBED = 60
MODELICA_INTERVALS = 500  # of an experiment that names no step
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
    if model.experiment("stopTime"):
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
    defaults: dict[str, Any] = {"start_seconds": model.experiment("startTime") or 0.0}
    defaults["tolerance"] = model.experiment("tolerance") or None
    if model.experiment("stepSize"):
        keys.setdefault("step_seconds", default_timing(model)[0])
    # Some FMUs take one Euler step for each call, so they are called as often as their own experiment does.
    if (own_step := _own_step(model)) and are_numbers([step := keys.get("step_seconds", "")]):
        defaults["substeps"] = max(math.ceil(min(step / own_step - 1e-9, MAX_DEFAULT_SUBSTEPS)), 1)
    return FmuKeys.parse(**defaults | keys)


def _own_step(model: Model) -> float | None:
    interface = model.declared.coSimulation
    if model.experiment("stepSize") or not model.experiment("stopTime"):
        return model.experiment("stepSize")
    is_free = interface.canHandleVariableCommunicationStepSize and not getattr(interface, "fixedInternalStepSize", None)
    return math.prod(default_timing(model)) / MODELICA_INTERVALS if is_free else None


def _unit(model: Model, name: str) -> str:
    return model.variables[name].unit if name in model.variables else "s" * (name == "time")


def _describe(wiring: Wiring) -> str:
    """What the FMU and the task file know, for the model."""
    model, keys = wiring.model, wiring.keys

    def line(name: str) -> str:
        unit, variable = _unit(model, name), model.variables.get(name)
        meaning = variable.description[:200] if variable else "a set point" * (name in wiring.set_points)
        notes = filter(None, [meaning, str(wiring.signals.get(name, ""))])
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
