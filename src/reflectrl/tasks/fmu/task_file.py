"""The task file of an FMU: writing the starter file that `check plant.fmu` prints, and reading one into a task."""

import math
import re
import tomllib
from collections.abc import Sequence
from logging import getLogger
from typing import Any

import numpy as np
from pydantic import Field

from reflectrl.base.errors import InputError, command
from reflectrl.tasks.fmu.archive import read_model
from reflectrl.tasks.fmu.description import MAX_SUBSTEPS, Model, default_timing, substeps_for
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import TaskFile
from reflectrl.tasks.variables import Variable
from reflectrl.tasks.wiring import (
    PlantKeys,
    Wiring,
    common_keys,
    in_formula,
    printable,
    read_keys,
    task_file_text,
    toml_key,
)

CAUSALITIES = {"inputs": "input", "outputs": "output", "parameters": "parameter"}
MAX_LISTED = 200
MAX_OBSERVED = 30


class FmuKeys(PlantKeys):
    """The keys of an FMU's task file."""

    substeps: int = Field(
        1, ge=1, le=MAX_SUBSTEPS, description="Calls of the FMU's solver in each step. Default: from the FMU."
    )
    start_seconds: float = Field(0.0, description="The FMU's start time. Default: from the default experiment.")
    tolerance: float | None = Field(
        None, gt=0, description="The solver's tolerance. Default: from the default experiment."
    )


def survey(model: Model) -> dict[str, Any]:
    """Return the FMU's inputs, outputs and parameters as JSON. A bound that it does not give is None."""
    return {
        heading: [
            {"name": x.name, "unit": x.unit, "min": _finite(x.low), "max": _finite(x.high), "start": x.start}
            | {"description": x.description}
            for x in model.with_causality(causality)
        ]
        for heading, causality in CAUSALITIES.items()
    }


def listing(model: Model) -> str:
    """Return the `survey` as a table in TOML comments, so that it can head the task file."""
    header = model.header
    tool = f", from {header['generationTool']}" if header.get("generationTool") else ""
    lines = [f"{header.get('modelName')}: FMI {header['fmiVersion']}, co-simulation{tool}"]
    for heading, variables in survey(model).items():
        rows = [[heading, "unit", "min", "max", "start", ""]]
        rows += [[_cell(value) for value in variable.values()] for variable in variables[:MAX_LISTED]]
        widths = [min(max(map(len, column)), 40) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)) for row in rows)] if variables else ["", f"no {heading}"]
        lines += [f"and {len(variables) - MAX_LISTED:,} more, which --json lists"] * (len(variables) > MAX_LISTED)
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)


def starter_task_file(model: Model) -> str:
    """Return a task file that drives every input, observes the outputs, and holds one at a set point."""
    numeric = [x for x in model.variables.values() if x.type != "String" and not x.is_alias]
    drivable = [x for x in numeric if x.can_vary and x.low < x.high]
    inputs = [x for x in drivable if x.causality == "input"] or drivable
    outputs = [x for x in numeric if x.causality == "output"] or [x for x in numeric if x.causality == "local"]
    for role, variables in (("input or tunable parameter", inputs), ("output", outputs)):
        if not variables:
            raise InputError(f"{model.path} has no {role}, so no controller can be connected. Export it with one.")
    held = next((output for output in outputs if not output.is_whole), outputs[0])
    set_point = re.sub(r"\W+", "_", held.name, flags=re.ASCII).strip("_") + "_setpoint"
    while set_point in model.variables or not set_point.isidentifier():
        set_point = "_" + set_point
    spelt = in_formula(held.name)
    observed = dict.fromkeys([*(output.name for output in outputs[:MAX_OBSERVED]), held.name, set_point])
    step, steps = default_timing(model)
    entries = [
        ("env", str(model.path), "or relative to this file"),
        ("description", " ".join(model.header.get("description", "").split())[:2000], "tell the model the goal"),
        ("step_seconds", step, "between two actions"),
        ("max_steps", steps, "in an episode"),
        ("observe", list(observed), ""),
        *((f"drive.{toml_key(variable.name)}", *_bounds(variable)) for variable in inputs),
        (f"set.{set_point}", min(max(float(held.start or 0), held.low), held.high), "a guess"),
        ("reward", f"-({spelt} - {set_point}) ** 2", "a guess"),
    ]
    return task_file_text(entries)


def _bounds(variable: Variable) -> tuple[list[float], str]:
    """Return an input's range for the starter file, and a remark. A bound that the FMU does not give is guessed."""
    start = float(variable.start or 0)
    reach = abs(start) / 10 or 1
    low = variable.low if math.isfinite(variable.low) else min(start, variable.high) - reach
    high = variable.high if math.isfinite(variable.high) else max(start, variable.low) + reach
    remark = "" if (low, high) == (variable.low, variable.high) else "a guess: the FMU gives no bounds"
    if variable.has_gaps:
        remark = f"one of {printable(variable.item_list)}"
    if variable.is_whole:
        return [math.floor(low), math.ceil(high)], remark
    return [x if x in (variable.low, variable.high) else float(f"{x:.6g}") for x in (low, high)], remark


def _cell(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else "" if value is None else str(value)


def _finite(bound: float) -> float | None:
    return float(bound) if math.isfinite(bound) else None


PLANT = "reflectrl/Fmu-v0"
STORED_SIGNALS = "fmu_stored_signals"  # an argument of PLANT that comes from a run's policy, not from its task
FMU_ONLY_KEYS = FmuKeys.model_fields.keys() - TaskFile.model_fields.keys()


def fmu_facts(written: dict[str, Any], given: dict[str, Any], stored_spaces: Sequence[Layout] = ()) -> dict[str, Any]:
    """Return the keys of an ordinary task, with the FMU environment's arguments as its kwargs.

    `written` is the task file's table, and `given` are the keys that flags override. `stored_spaces` are the
    observation and the action of the run that the task is loaded for, if there is one.
    """
    model = read_model(written["env"])
    stored = _stored_signals(model, *stored_spaces) if stored_spaces else {}
    if not written.keys() & FMU_ONLY_KEYS:
        written = {"name": model.path.stem} | tomllib.loads(starter_task_file(model)) | stored | written
        getLogger(__name__).warning(
            f"Nothing says what {model.path.name} is for, so the reward is a guess: {written['reward']}. "
            f"To state your own, edit the task file that `{command('check', model.path.name)}` prints."
        )
    table = written | given
    keys = _read_keys(table, model)
    overrides = written.get("kwargs", {}) | given.get("kwargs", {})
    wiring = Wiring(model, keys, overrides, stored)
    facts = wiring.facts(table.get("description", ""))
    if model.experiment.get("stopTime"):
        facts["max_steps"] = max(round(math.prod(default_timing(model)) / keys.step_seconds), 1)
    facts |= common_keys(table, FmuKeys) | {"env": str(model.path), "description": facts["description"]}
    arguments = {"fmu_file": str(model.path), "fmu_keys": keys.model_dump(mode="json")}
    arguments |= {STORED_SIGNALS: stored} if stored else {}
    return facts | {"kwargs": overrides | arguments}


def _stored_signals(model: Model, observation: Layout, action: Layout) -> dict[str, Any]:
    """Return a stored policy's `observe` and `drive` if it uses an alias, which no default connects. Else nothing."""
    variables = model.variables
    uses_alias = any(variables[name].is_alias for name in (*observation.names, *action.names) if name in variables)
    if not (uses_alias and variables.keys() >= set(action.names)):
        return {}
    bounds = zip(action.names, np.column_stack([action.low, action.high]).tolist(), strict=True)
    drive = {name: [*map(int, span)] if variables[name].is_whole else span for name, span in bounds}
    return {"observe": list(observation.names), "drive": drive}


def _read_keys(table: dict[str, Any], model: Model) -> FmuKeys:
    """Parse the keys that only an FMU's task file has, with defaults from the FMU's own experiment."""
    experiment = model.experiment
    defaults = {"start_seconds": experiment.get("startTime", 0.0), "tolerance": experiment.get("tolerance")}
    if "stepSize" in experiment:
        defaults["step_seconds"] = default_timing(model)[0]
    parsed = read_keys(table, FmuKeys, defaults)
    substeps = substeps_for(model, parsed.step_seconds, parsed.substeps if "substeps" in table else None)
    return parsed.model_copy(update={"substeps": substeps})
