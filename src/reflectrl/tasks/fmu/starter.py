"""What `check plant.fmu` prints: the FMU's variables, and a task file to start from."""

import json
import math
import re
from typing import Any

from reflectrl.errors import InputError
from reflectrl.tasks.fmu.description import Model, Variable
from reflectrl.tasks.fmu.timing import default_timing

CAUSALITIES = {"inputs": "input", "outputs": "output", "parameters": "parameter"}
MAX_LISTED = 200
MAX_OBSERVED = 30


def survey(model: Model) -> dict[str, Any]:
    """The FMU's inputs, outputs and parameters, as JSON. A bound that it does not give is None."""
    return {
        heading: [
            {"name": x.name, "unit": x.unit, "min": _finite(x.low), "max": _finite(x.high), "start": x.start}
            | {"description": x.description}
            for x in model.with_causality(causality)
        ]
        for heading, causality in CAUSALITIES.items()
    }


def listing(model: Model) -> str:
    """The same as a table, in TOML comments, so that it can head the task file."""
    header = model.header
    tool = f", from {header['generationTool']}" if header.get("generationTool") else ""
    lines = [f"{header.get('modelName')}: FMI {header['fmiVersion']}, co-simulation{tool}"]
    for heading, variables in survey(model).items():
        rows = [[heading, "unit", "min", "max", "start", ""]]
        rows += [[_cell(value) for value in variable.values()] for variable in variables[:MAX_LISTED]]
        widths = [min(max(map(len, column)), 40) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)) for row in rows)] if variables else ["", f"no {heading}"]
        lines += [f"and {len(variables) - MAX_LISTED:,} more, which --json lists"] * (len(variables) > MAX_LISTED)
    return "".join(f"# {_printable(line)}".rstrip() + "\n" for line in lines)


def starter_task_file(model: Model) -> str:
    """It drives every input, observes the outputs, and holds the first of them at a set point."""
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
    spelt = held.name if re.fullmatch(r"[a-z_][\w.\[\]]*", held.name, re.I | re.ASCII) else repr(held.name)
    observed = dict.fromkeys([*(output.name for output in outputs[:MAX_OBSERVED]), held.name, set_point])
    step, steps = default_timing(model)
    entries = [
        ("env", str(model.path), "or relative to this file"),
        ("description", " ".join(model.header.get("description", "").split())[:2000], "tell the model the goal"),
        ("step_seconds", step, "between two actions"),
        ("max_steps", steps, "in an episode"),
        ("observe", list(observed), ""),
        *((f"drive.{_key(variable.name)}", *_bounds(variable)) for variable in inputs),
        (f"set.{set_point}", min(max(float(held.start or 0), held.low), held.high), "a guess"),
        ("reward", f"-({spelt} - {set_point}) ** 2", "a guess"),
    ]
    return "".join(f"{key} = {_toml(value)}{'  # ' * bool(remark)}{remark}\n" for key, value, remark in entries)


def _bounds(variable: Variable) -> tuple[list[float], str]:
    start = float(variable.start or 0)
    reach = abs(start) / 10 or 1
    low = variable.low if math.isfinite(variable.low) else min(start, variable.high) - reach
    high = variable.high if math.isfinite(variable.high) else max(start, variable.low) + reach
    remark = "" if (low, high) == (variable.low, variable.high) else "a guess: the FMU gives no bounds"
    if variable.has_gaps:
        remark = f"one of {_printable(variable.item_list)}"
    if variable.is_whole:
        return [math.floor(low), math.ceil(high)], remark
    return [x if x in (variable.low, variable.high) else float(f"{x:.6g}") for x in (low, high)], remark


def _key(name: str) -> str:
    return name if re.fullmatch(r"\w+", name, re.ASCII) else _toml(name)


def _toml(value: Any) -> str:
    """TOML writes texts, numbers and lists as JSON does."""
    return _printable(json.dumps(value, ensure_ascii=False))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _cell(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else "" if value is None else str(value)


def _finite(bound: float) -> float | None:
    return float(bound) if math.isfinite(bound) else None
