"""The length of a step and of an episode, and how a step is divided into calls of the FMU's solver."""

import math

from reflectrl.base.errors import InputError
from reflectrl.tasks.fmu.description import Model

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
