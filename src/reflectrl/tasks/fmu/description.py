"""Reads what an FMU declares in its modelDescription.xml, for FMI 2 and 3, and works out the timing that this allows.

The timing is the length of a step and of an episode, and how a step is divided into calls of the FMU's solver.

FMPy's reader is not used: it drops the bounds of unsigned integers and the starts of an array of texts, and refuses
clock types and binary types.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element

from reflectrl.base.errors import InputError
from reflectrl.tasks.variables import TYPE_RANGES, Variable, Variables

MAX_VARIABLES = 1_000_000
NO_BOUND = 1e30  # tools write the largest float where they mean none
FMI2_TYPES = ("Real", "Integer", "Boolean", "String", "Enumeration")
LARGEST_TYPE_BOUND = 2**16  # a wider type's range is not used as the variable's bounds


@dataclass(frozen=True, eq=False)
class Model(Variables):
    """The parsed model description of an FMU."""

    header: Mapping[str, str]  # the attributes of <fmiModelDescription>
    identifier: str  # the name of the binary
    has_variable_step: bool
    internal_step: float | None  # FMI 3's fixedInternalStepSize
    is_once_per_process: bool
    experiment: Mapping[str, float]  # any of the default experiment's startTime, stopTime, stepSize and tolerance

    @property
    def is_fmi2(self) -> bool:
        return self.header["fmiVersion"].startswith("2.")


def parse_model(root: Element, path: Path) -> Model:
    """Parse a model description. Raises InputError for FMI 1 and for an FMU without co-simulation.

    The XML schema is not checked: many tools break it in small ways, and their FMUs run all the same.
    """
    version, interface = root.attrib["fmiVersion"], root.find("CoSimulation")
    if version.startswith("1."):
        raise InputError(f"{path} follows FMI 1.0. Export it again for FMI 2 or 3, as co-simulation.")
    if not version.startswith(("2.", "3.")):
        raise ValueError(f"Unsupported FMI version: {version}")
    if interface is None:
        kind = "scheduled execution" if root.find("ModelExchange") is None else "model exchange"
        raise InputError(f"{path} is for {kind} only, so it has no solver. Export it again as co-simulation.")
    elements = dict(_variables(root, path))
    variables = {variable.name: variable for group in elements.values() for variable in group}
    experiment = {
        key: number
        for key in ("startTime", "stopTime", "stepSize", "tolerance")
        for element in root.iterfind("DefaultExperiment")
        if (number := _number(element.get(key))) is not None and (number > 0 or key.endswith("Time"))
    }
    return Model(
        path,
        header=root.attrib,
        identifier=interface.attrib["modelIdentifier"],
        has_variable_step=bool(_number(interface.get("canHandleVariableCommunicationStepSize"))),
        internal_step=max(_number(interface.get("fixedInternalStepSize")) or 0, 0) or None,
        is_once_per_process=bool(_number(interface.get("canBeInstantiatedOnlyOncePerProcess"))),
        experiment=experiment,
        variables=variables,
        arrays={name: [x.name for x in group] for name, group in elements.items() if name not in variables and group},
    )


def _variables(root: Element, path: Path) -> Iterator[tuple[str, list[Variable]]]:
    """Yield each declared name and alias, with its scalar variables."""
    types = {each.get("name"): _typed(each) for each in root.iterfind("TypeDefinitions/*")}
    declared = root.findall("ModelVariables/*[@name]")
    starts = {each.get("valueReference"): each.get("start", "") for each in declared}
    sizing = {each.get("valueReference") for each in root.iterfind("ModelVariables/*/Dimension")}
    count, inputs = 0, set()
    for element in declared:
        lengths = (x.get("start") or starts[x.get("valueReference")] for x in element.iterfind("Dimension"))
        shape, aliases = list(map(int, lengths)), element.findall("Alias")
        if (count := count + math.prod(shape) * (1 + len(aliases))) > MAX_VARIABLES:
            raise InputError(f"{path} has over {MAX_VARIABLES:,} variables. Export it without its internal ones.")
        name = element.attrib["name"]
        group = list(_elements(element, types, shape, element.get("valueReference") in sizing))
        if group and group[0].can_vary:  # FMI 2 has no <Alias>: two names share a value reference
            group = [replace(x, is_alias=True) for x in group] if group[0].address in inputs else group
            inputs.add(group[0].address)
        yield name, group
        for alias in aliases:
            other, words = alias.attrib["name"], _words(alias.get("description"))
            renamed = [replace(x, name=other + x.name.removeprefix(name), is_alias=True) for x in group]
            yield other, [replace(x, description=words or x.description) for x in renamed]


def _elements(
    element: Element, types: Mapping[str | None, Element], shape: list[int], sizes_an_array: bool
) -> Iterator[Variable]:
    """Yield the scalar variables of one declaration: one, or one per element of an array."""
    typed, causality = _typed(element), element.get("causality", "local")
    kind = typed.tag if typed.tag != "Enumeration" else "Int64" if typed is element else "Integer"
    if kind in ("Binary", "Clock") or causality == "independent":
        return
    declared_type = types.get(typed.get("declaredType"), typed)
    attributes = declared_type.attrib | typed.attrib
    items = {int(item.attrib["value"]): item.get("name", "") for item in declared_type.iterfind("Item")}
    low, high = _bounds(kind, attributes)
    if items := {value: items[value] for value in sorted(items) if low <= value <= high}:
        low, high = min(items), max(items)

    is_parameter = causality in ("parameter", "structuralParameter")
    variability = element.get("variability")
    initial = element.get("initial", "exact" if is_parameter else "calculated")
    if causality == "input":
        initial = "exact"
    is_settable = initial == "exact" and variability != "constant" and not sizes_an_array
    # An "approx" start is only the first guess of an iteration, so the variable may begin elsewhere.
    starts = [] if initial == "approx" else _starts(typed)
    for place, index in enumerate(product(*(range(1, length + 1) for length in shape))):
        yield Variable(
            name=element.attrib["name"] + (f"[{','.join(map(str, index))}]" if index else ""),
            reference=int(element.attrib["valueReference"]),
            type=kind,
            causality=causality,
            can_start=is_settable,
            # A clocked variable takes values only when its clock ticks, and no clock is run.
            can_vary=(causality == "input" or (causality, variability) == ("parameter", "tunable"))
            and not element.get("clocks"),
            unit=_words(attributes.get("unit")),
            description=_words(element.get("description")),
            low=low,
            high=high,
            items=items,
            start=starts[place % len(starts)] if starts else None,
            place=place,
            size=math.prod(shape),
        )


def _typed(element: Element) -> Element:
    """Return the element with the type's attributes: a child in FMI 2, and the element itself in FMI 3."""
    return next((child for child in element if child.tag in FMI2_TYPES), element)


def _bounds(kind: str, attributes: Mapping[str, str]) -> tuple[float, float]:
    least, greatest = TYPE_RANGES.get(kind, (-math.inf, math.inf))
    low, high = _number(attributes.get("min")), _number(attributes.get("max"))
    if low is None:
        low = least if least >= -LARGEST_TYPE_BOUND else -math.inf
    if high is None:
        high = greatest if greatest <= LARGEST_TYPE_BOUND else math.inf
    return low, high


def _starts(typed: Element) -> list[float | str | None]:
    if typed.tag == "String":
        return [start.get("value") for start in typed.iterfind("Start")] or [typed.get("start")]
    return [_number(word, math.inf) for word in typed.get("start", "").split()]


def _number(text: str | None, limit: float = NO_BOUND) -> float | None:
    if not (text := (text or "").strip().lower()):
        return None
    number = float({"true": "1", "false": "0"}.get(text, text))
    return number if abs(number) < limit else None


def _words(text: str | None) -> str:
    return " ".join((text or "").split())


# Defaults for an FMU that suggests no experiment, or one with very many steps.
USUAL_STEP_SECONDS, USUAL_STEPS, MAX_STEPS = 0.1, 100, 200
MODELICA_INTERVALS = 500  # the steps of an experiment that names no step size
MAX_DEFAULT_SUBSTEPS = 1000  # the most substeps by default, for an FMU that takes calls of any length
MAX_SUBSTEPS = 1_000_000
SLACK = 1e-9


def default_timing(model: Model) -> tuple[float, int]:
    """Return the step in seconds and the number of steps of the FMU's default experiment.

    The step is lengthened if there would be more than `MAX_STEPS`.
    """
    duration = _duration(model)
    step = _own_step(model) or 0
    if not duration:
        return step or USUAL_STEP_SECONDS, USUAL_STEPS
    if 0 < step <= duration or _fixed_step(model):
        step *= math.ceil(duration / step / MAX_STEPS - SLACK)
    else:
        step = duration / USUAL_STEPS
    return float(f"{step:.12g}"), max(round(duration / step), 1)


def substeps_for(model: Model, seconds: float, asked: int | None) -> int:
    """Return the number of equal solver calls in a step. Raises InputError if the step does not fit a fixed one."""
    fixed = _fixed_step(model)
    if fixed is None:
        return asked or _usual_substeps(model, seconds)
    if not (count := _ratio(seconds, fixed)):
        near = sorted({max(rounded(seconds / fixed), 1) * fixed for rounded in (math.floor, math.ceil)})
        raise InputError(
            f"{model.path.name} takes fixed steps of {fixed:.12g} s, so it cannot simulate {seconds:.12g} s. "
            f"Give a multiple as step_seconds, such as {' or '.join(f'{each:.12g}' for each in near)}."
        )
    if asked:
        # Only an FMU that declares an internal step is known to take several in one call.
        if count % asked or (asked != count and not model.internal_step):
            raise InputError(
                f"{model.path.name} takes fixed steps of {fixed:.12g} s, which does not fit substeps = {asked}. "
                "Leave substeps out."
            )
        return asked
    if model.has_variable_step:
        return next(calls for calls in range(_usual_substeps(model, seconds), 0, -1) if count % calls == 0)
    calls = _ratio(seconds, _own_step(model) or fixed) or count
    if calls > MAX_SUBSTEPS:
        raise InputError(
            f"A step of {seconds:g} s is over {MAX_SUBSTEPS:,} of the fixed steps of {model.path.name}, which are "
            f"{fixed:g} s. Lower step_seconds, or export it with a longer step."
        )
    return calls


def call_length(seconds: float, substeps: int) -> float:
    """Return the seconds of one solver call, rounded so that 0.3 / 3 gives 0.1 and not 0.09999999999999999."""
    return float(f"{seconds / substeps:.15g}")


def stop_time(start: float, seconds: float, substeps: int, steps: int) -> float:
    """Return the time at which an episode ends, rounded up: an FMU may refuse a call that passes it at all."""
    length = call_length(seconds, substeps)
    return max(start + steps * seconds, start + (steps - 1) * seconds + (substeps - 1) * length + length)


def _usual_substeps(model: Model, seconds: float) -> int:
    """Return as many calls as the FMU's default experiment makes, since some take one Euler step per call."""
    step = model.experiment.get("stepSize")
    if step is None and model.has_variable_step and not model.internal_step:
        step = _duration(model) / MODELICA_INTERVALS
    return max(math.ceil(min(seconds / step - SLACK, MAX_DEFAULT_SUBSTEPS)), 1) if step else 1


def _fixed_step(model: Model) -> float | None:
    """Return the time of which every call must be a multiple, if there is one."""
    return model.internal_step or (None if model.has_variable_step else model.experiment.get("stepSize"))


def _own_step(model: Model) -> float | None:
    """Return the default experiment's step, or the internal step if the FMU cannot take that."""
    step, internal = model.experiment.get("stepSize"), model.internal_step
    return step if step and (not internal or _ratio(step, internal)) else internal


def _duration(model: Model) -> float:
    """Return the length of the default experiment in seconds, or 0."""
    start = model.experiment.get("startTime", 0)
    return max(model.experiment.get("stopTime", start) - start, 0)


def _ratio(seconds: float, step: float) -> int:
    """Return how many steps make up these seconds, or 0 if no whole number does."""
    count = round(min(seconds / step, 1e18))
    return count if math.isclose(count * step, seconds, rel_tol=SLACK) else 0
