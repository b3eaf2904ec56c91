"""What a model that writes programs is told about the plant: its documentation, and what probing it has shown."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from reflectrl.identification.process import OutputModel, Path, fit_process
from reflectrl.identification.state_space import Record, StateSpace
from reflectrl.models.chat import estimate_tokens
from reflectrl.policy_search.designs.blocks import Schedule
from reflectrl.policy_search.designs.evidence import Evidence
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.set_points import find_set_points
from reflectrl.tasks.task import Task

GOOD_FIT = 0.7  # a fit that explains less of a response than this would mislead, and is not shown
MAX_MISFIT, MAX_GAIN_FACTOR = 0.5, 5.0  # what a gain that differs between episodes may account for
EXACT_FIT = 0.95  # one fit to all episodes that explains this much leaves no room for lags or delays that vary
NEGLIGIBLE = 0.03  # an input whose effect is below this share of the largest on an output is left out
SHORTEST_SHOWN = 0.25  # in steps; 2% of such a lag's response is left at the next reading
MAX_GAIN_ERROR = 0.25  # the standard error, as a share of the gain, up to which a disturbance's path is shown
VARIES = 0.08  # a fitted figure varies between episodes if its range exceeds this share of its size
# Each fit takes tenths of a second, and each line of it tokens.
MAX_OUTPUTS, MAX_INPUTS, MAX_COMPARED_OUTPUTS, MAX_COMPARED_EPISODES = 10, 4, 4, 6
MAX_STATES = 8  # the largest model that is written out as matrices
RESPONSE_POINTS = 10
NORMAL_MEDIAN = 0.6745  # the median magnitude of a standard normal number
LEFT_OUT_SECTIONS = re.compile(r"#+ *(version history|references|credits|vectorized)", re.IGNORECASE)


def documentation(task: Task, tokens: int) -> str:
    """Return the docstring of one of Gymnasium's environments, without its history, its code and its links.

    It is empty for any other task, and for one that has a description.
    """
    spec = gym.registry.get(task.source) if isinstance(task.source, str) and task.is_trusted else None
    if task.facts.description or not spec or not isinstance(spec.entry_point, str):
        return ""
    # The section on arguments matters only if one is set, since that may change the spaces and the rewards.
    given = {key: value for key, value in (spec.kwargs | task.facts.kwargs).items() if isinstance(value, int | float)}
    kept = [f"It is made with {', '.join(f'{key}={value}' for key, value in given.items())}."] * bool(given)
    for section in re.split(r"\n(?=## )", inspect.cleandoc(load_env_creator(spec.entry_point).__doc__ or "")):
        if not LEFT_OUT_SECTIONS.match(section) and (given or not section.startswith("## Arguments")):
            section = re.sub(r"(```|''').*?(```|\Z)|^[|: -]+$", "", section, flags=re.DOTALL | re.MULTILINE)
            kept += re.sub(r"\[([^]]*)]\(http[^)]*\)", r"\1", section).splitlines()
    lines = [" ".join(line.split()).replace(" | ", "|") for line in kept if line.strip()]
    totals = np.cumsum([estimate_tokens(line) + 1 for line in lines])
    return "\n".join(lines[: int((totals <= tokens).sum())])


def describe_plant(evidence: Evidence, task: Task) -> list[str]:
    """Return lines on the plant's responses, noise and outside signals, the most useful first.

    There are none unless a linear model explains the probes.
    """
    model, names = evidence.model, task.observation.names
    is_ordered = all(list(each.choices) == sorted(each.choices) for each in evidence.actuators)
    if not (evidence.is_measured and model and is_ordered and model.misfit <= MAX_MISFIT):
        return []
    driven, steps = [each.index for each in evidence.driven], model.step_response(max(evidence.steps // 2, 2))
    times = np.unique(np.geomspace(1, _useful_steps(model, steps), RESPONSE_POINTS).round().astype(int))
    # A gain that varies with a reading or between episodes would blur the lags and delays, so it is taken out first.
    both = zip(evidence.responses, evidence.means, strict=True)
    probes = [(u * evidence.plant_gains(mean, evidence.schedules)[: len(u)], y) for (u, y), mean in both]
    factors = evidence.gain_factors.clip(1 / MAX_GAIN_FACTOR, MAX_GAIN_FACTOR)
    fits, loose, responses = [], [], []
    for place in map(driven.index, outputs := main_outputs(evidence)):
        effects = abs(steps[:, place]).max(axis=0) * [each.reach for each in evidence.actuators]
        inputs = [each for each in np.argsort(-effects)[:MAX_INPUTS] if effects[each] > NEGLIGIBLE * effects.max()]
        commands, name = [task.action.names[each] for each in inputs], names[driven[place]]
        for command, series in zip(commands, steps[times - 1, place].T[inputs], strict=True):
            responses.append(f"  {name} from {command}: {' '.join(f'{each:.3g}' for each in series)}")
        records = [(u[:, inputs], y[:, [place]]) for u, y in probes]
        levelled = [(u * factor, y) for (u, y), factor in zip(records, factors, strict=True)]
        if inputs and not evidence.is_unstable and (found := _fitted(levelled, task)):
            fits.append(f"- {_equation(name, commands, found)}")
            loose += [(name, commands, records, found.fit)] * (found.fit < EXACT_FIT)
    if not fits and model.misfit > 1 - GOOD_FIT:
        return []
    is_exact, gains = len(fits) == len(outputs) and not loose, "the overall gain is the same"
    if np.ptp(factors) > VARIES:
        gains = f"the overall gain is {_span(factors.round(2))} times the above"
    return [
        *fits,
        *(_matrices(model, [names[each] for each in driven], task) if len(fits) < len(outputs) else []),
        f"- From episode to episode, {gains}{', and lags and delays are the same' * is_exact}.",
        *(line for each in loose[:MAX_COMPARED_OUTPUTS] for line in _variations(task, *each)),
        *_schedules(evidence, task),
        *_early_ends(evidence),
        *_without_probing(evidence, task),
        *(_outside(names[each.index], evidence.means, each.index) for each in evidence.outside[:MAX_OUTPUTS]),
        f"- Step responses: the change that a unit step of a command makes after {', '.join(map(str, times))} steps.",
        *responses,
    ]


def main_outputs(evidence: Evidence) -> list[int]:
    """Return the observations that the commands move, first those that the reward is about."""
    goals = [each.index for each in evidence.goals]
    return sorted((each.index for each in evidence.driven), key=lambda index: index not in goals)[:MAX_OUTPUTS]


def describe_responses(path: Trajectory, task: Task, outputs: Sequence[int]) -> list[str]:
    """Return the transfer functions that explain these observations well, in one episode of an experiment."""
    moved = np.flatnonzero(np.ptp(path.actions, axis=0))
    commands, lines = [task.action.names[each] for each in moved], []
    for index in outputs[:MAX_COMPARED_OUTPUTS] if 0 < len(moved) <= MAX_INPUTS else ():
        if found := _fitted([(path.actions[:, moved], path.observations[:-1, [index]])], task):
            lines.append(f"Fitted to this episode: {_equation(task.observation.names[index], commands, found)}")
    return lines


def _fitted(records: Sequence[Record], task: Task) -> OutputModel | None:
    if not (records := [each for each in records if len(each[0]) > 1]):
        return None
    [found] = fit_process(records, _step(task)).outputs
    found = replace(found, paths=tuple(path and _plainer(path, _step(task)) for path in found.paths))
    return found if found.fit >= GOOD_FIT and any(found.paths) else None


def _plainer(path: Path, step: float) -> Path:
    """Return the path without a second lag that a zero cancels, or that readings cannot tell from a delay."""
    for place, lag in enumerate(path.lags if len(path.lags) > 1 else ()):
        others = path.lags[:place] + path.lags[place + 1 :]
        if abs(path.zero - lag) < NEGLIGIBLE * lag:
            return replace(path, lags=others, zero=0.0)
        if lag < SHORTEST_SHOWN * step:
            return replace(path, lags=others, delay=path.delay + lag)
    return path


def _step(task: Task) -> float:
    return task.facts.step_seconds or 1.0


def _terms(inputs: Sequence[str], paths: Sequence[Path | None]) -> str:
    return " + ".join(f"[{path}] {name}" for name, path in zip(inputs, paths, strict=True) if path)


def _equation(name: str, inputs: Sequence[str], found: OutputModel) -> str:
    return f"{name} = {_terms(inputs, found.paths)}, with a fit of {found.fit:.0%}."


def _useful_steps(model: StateSpace, responses: np.ndarray) -> int:
    """Return the steps until the responses have settled, or until an unstable mode has grown about 20-fold."""
    is_moving = (abs(responses - responses[-1]) > 0.02 * abs(responses).max(axis=0)).any(axis=(1, 2))
    growth = max(np.log(abs(model.poles).max(initial=1.0)), 1e-9)
    return int(min(np.flatnonzero(is_moving).max(initial=0) + 2, 3 / growth + 2, len(responses)))


def _variations(task: Task, name: str, commands: Sequence[str], records: Sequence[Record], joint: float) -> list[str]:
    """Return which figures of each path differ when the episodes are fitted one by one, better than `joint`."""
    apart = (_fitted([each], task) for each in records[:MAX_COMPARED_EPISODES])
    fits = [each for each in apart if each and each.fit > joint]
    lines, step = [], _step(task)
    for place, command in enumerate(commands):
        paths = [path for each in fits if (path := each.paths[place]) and path.gain_error < VARIES]
        if len(paths := [path for path in paths if path.integrator == paths[0].integrator]) > 1:
            ranges = [
                f"{figure} {min(values):.3g} to {max(values):.3g}"
                for figure, values in _figures(paths).items()
                if np.ptp(values) > max(VARIES * np.abs(values).max(), 0 if figure == "gain" else step / 2)
            ]
            verdict = f"{', '.join(ranges)}; the rest is the same" if ranges else "gain, lags and delay are the same"
            lines.append(f"- {name} from {command}, in {len(paths)} episodes fitted apart: {verdict}.")
    return lines


def _figures(paths: Sequence[Path]) -> dict[str, list[float]]:
    """Return figures that do not depend on whether a fit spent a short time on a second lag or on the delay."""
    return {
        "gain": [each.gain for each in paths],
        "main lag": [1 / each.resonance[0] if each.resonance else max(each.lags, default=0.0) for each in paths],
        "delay with any second lag": [each.delay + sum(each.lags[1:]) for each in paths],
    }


def _matrices(model: StateSpace, outputs: Sequence[str], task: Task) -> list[str]:
    """Return the state-space model, for a plant that gains and lags do not describe, such as an unstable one."""
    if len(model.a) > MAX_STATES or len(outputs) > MAX_OUTPUTS or model.misfit > 1 - GOOD_FIT:
        return []
    a, b, c = ([[float(f"{x:.5g}") for x in row] for row in each] for each in (model.a, model.b, model.c))
    poles = ", ".join(f"{each:.4g}" if each.imag else f"{each.real:.4g}" for each in model.poles.tolist())
    return [
        f"- With a fit of {1 - model.misfit:.0%}: x[k+1] = A x[k] + B u[k], y[k] = C x[k], where y is "
        f"({', '.join(outputs)}), and u is ({', '.join(task.action.names)}), delayed by {list(model.delays)} steps. "
        f"The poles are {poles}.\n  A = {a}\n  B = {b}\n  C = {c}"
    ]


def _schedules(evidence: Evidence, task: Task) -> list[str]:
    lines = []
    for term, exponent in evidence.schedules.items():
        assert isinstance(term.block, Schedule)
        index, command = term.block.signal.index, term.actuator.index
        readings = np.concatenate([each.observations[:-1, index] for each in evidence.means])
        factors = np.concatenate([evidence.plant_gains(each, {term: exponent})[:, command] for each in evidence.means])
        ends = (f"{factors[at]:.3g} times at {readings[at]:.4g}" for at in (readings.argmin(), readings.argmax()))
        name, reading = task.action.names[command], task.observation.names[index]
        lines.append(f"- The gain of {name} varies with {reading}: {', '.join(ends)}.")
    return lines


def _early_ends(evidence: Evidence) -> list[str]:
    """Return a caution if most probes ended early, as on an unstable plant."""
    lengths = [len(each.rewards) for each in evidence.episodes if each.terminated]
    if 2 * len(lengths) <= len(evidence.episodes):
        return []
    return [f"- Most of these episodes ended after about {np.median(lengths):.0f} steps, so they show nothing later."]


def _without_probing(evidence: Evidence, task: Task) -> list[str]:
    """Return what each output does without the random commands: its levels, its noise, and what else moves it."""
    names, means, lines = task.observation.names, evidence.means, []
    no_loads = {*find_set_points(names), *(getattr(each, "reference", None) for each in evidence.goals)}
    outside = [x.index for x in evidence.outside if x not in evidence.clocks and x.index not in no_loads][:MAX_INPUTS]
    held = ", ".join(f"{task.action.names[each.index]}={each.centre:.4g}" for each in evidence.actuators)
    whole = np.array([each.observations[:-1] for each in means if len(each.rewards) == evidence.steps])
    has_loads = len(whole) > 1 and not evidence.is_unstable
    for index in main_outputs(evidence):
        # Second differences leave only the white noise, and their median ignores jumps.
        bends = np.concatenate([np.diff(each.observations[:, index], 2) for each in means])
        line = f"- {names[index]} starts at {_span([each.observations[0, index] for each in means])}"
        line += f", and its noise is at most about {np.median(abs(bends)) / NORMAL_MEDIAN / np.sqrt(6):.2g}."
        if has_loads:
            # The mean of all episodes holds the start-up transient, which is neither a load nor a measured disturbance.
            changes = whole - whole.mean(axis=0)
            load = changes[..., index].std(axis=1).mean()
            if outside:
                [found] = fit_process([(x[:, outside], x[:, [index]]) for x in changes], _step(task)).outputs
                sure = [path if path and path.gain_error < MAX_GAIN_ERROR else None for path in found.paths]
                if any(sure):
                    load, line = found.load, f"{line} It also follows {_terms([names[x] for x in outside], sure)}."
            line += f" It ends at {_span(whole[:, -1, index])}, and unmeasured causes move it by about {load:.2g}."
        lines.append(line)
    return [
        f"- With the commands held at {held} (noise and movement are standard deviations):",
        *(f"  {x}" for x in lines),
    ]


def _outside(name: str, episodes: Sequence[Trajectory], index: int) -> str:
    """Return how a signal that the commands do not move behaves."""
    series = [each.observations[:-1, index] for each in episodes]
    changes, times = np.concatenate([*map(np.diff, series)]), {(*np.flatnonzero(np.diff(each)) + 2,) for each in series}
    manner = "did not change within an episode"
    if count := np.count_nonzero(changes):
        often = "in every step" if count > 0.9 * len(changes) else f"once in {len(changes) / count:.0f} steps"
        if len(times) == 1 < len(series) and count <= RESPONSE_POINTS * len(series):
            often = f"at t={', '.join(map(str, times.pop()))}"
        manner = f"changes {often}, by {abs(changes).sum() / count:.2g} on average"
    return f"- {name} does not respond to the commands. It was seen at {_span(np.concatenate(series))}, and {manner}."


def _span(values: Sequence[float] | np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{each:.4g}" for each in (np.min(values), np.max(values))))
