"""The stress test: a finished policy's margins, and a fixed list of disturbed cases. docs/stress.md defines it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.evaluation.robustness import GAINS, Loop, sensor_noise, set_point_pairs, tracking, travel
from reflectrl.evaluation.scorer import RESULT, START, UNNAMED, Figures, Scorer
from reflectrl.evaluation.stress_wording import LONG, NOISE, OFFSET, OUTAGE, STUCK, UNDISTURBED, WILD
from reflectrl.evaluation.traces import trace_of
from reflectrl.policies.kinds import idle_policy
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.backends import open_general
from reflectrl.rollouts.episodes import MAX_INITIAL_FAILURES, Backend, Episodes
from reflectrl.rollouts.rig import Rig
from reflectrl.runs.run import Run
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.scenarios import Scenario
from reflectrl.tasks.simulator.stepping import Disturbance, Fault, continuous_commands
from reflectrl.tasks.task import Task

MAX_SEEDS = 10
EPISODES_FOR_A_SEED = 600  # a search's stress test gets one seed, of some 45 episodes, for this many of its own
MIN_EPISODES = 100  # a search that played fewer, with its held-out ones, gets no stress test
MAX_SCENARIOS = 3  # the most that a search's stress test plays
MAX_SIGNALS = 8  # the most commands, and the most sensors, that get cases of their own
LOAD = 0.1  # the constant offset, as a share of a command's range
WILD_READING = -32768.0
HORIZONS = 10
RECOVERY = (0.25, 2.5)  # in this last share of an episode, a step may cost this multiple of an undisturbed one


def require_continuous(task: Task) -> None:
    """Raise InputError if the task has no command that a stress test can disturb."""
    if not continuous_commands(task.action).any():
        raise InputError(f"The stress test is for continuous commands, and {task.name} has none. Leave out --stress.")


def stress_test(
    scorer: Scorer,
    policies: Mapping[str, Policy],
    seeds: Sequence[int],
    recall: Callable[[str, str, Callable[[], Figures]], Figures] = lambda role, scenario, work: work(),
) -> dict[str, Figures]:
    """Test each policy on the first few seeds in each of the scorer's scenarios, and return its figures by its key."""
    seeds, found = seeds[:MAX_SEEDS], {role: dict[str, Figures]() for role in policies}
    for scenario in scorer.variants:
        with scorer.opened(scenario) as backend:
            for role, policy in policies.items():
                work = partial(_test, scorer, scenario, backend, policy, seeds)
                found[role][scenario.name] = recall(role, scenario.name, work)
    return {role: _merged(each) | {"seeds": len(seeds)} for role, each in found.items()}


def stress_search(
    run: Run, scorer: Scorer, policy: Policy, start: Policy | None, seeds: Sequence[int], summary: Figures, spent: int
) -> Figures | None:
    """Test a search's result and its start through the journal, and return the summary's `stress`.

    Its size follows the episodes that the search `spent`. Of many scenarios, it plays those in which `summary` shows
    the result doing worst. There is none on a rig, for discrete commands, or without a held-out score.
    """
    means = summary["heldout_by_scenario"] or {UNNAMED: 0}
    spent += len(seeds) * len(means)
    can_be_disturbed = continuous_commands(scorer.task.action).any() and not isinstance(scorer.settings.task, Rig)
    if summary["heldout_return"] is None or spent < MIN_EPISODES or not can_be_disturbed:
        return None
    worst = sorted(means, key=means.__getitem__)[: min(MAX_SCENARIOS, spent // MIN_EPISODES)]
    scorer = replace(scorer, scenarios=[each for each in scorer.scenarios if each.name in worst])
    seeds = seeds[: math.ceil(spent / EPISODES_FOR_A_SEED / len(worst))]

    policies, done = {RESULT: policy} | ({START: start} if start else {}), count()

    def recall(role: str, scenario: str, work: Callable[[], Figures]) -> Figures:
        run.progress("stress test", next(done), len(policies) * len(worst))
        return run.recall("stress", [role, scenario], lambda: {"role": role, "scenario": scenario} | work())

    found = stress_test(scorer, policies, seeds, recall)
    return found[RESULT] | {START: found.get(START)}


def stored_tests(run: StoredRun) -> dict[tuple[str, str], Figures]:
    """Return the latest stress test in a run's journal of each role in each scenario, with its sweeps and traces."""
    return {(test["role"], test["scenario"]): test for test in run.data("stress")}


def _test(
    scorer: Scorer, scenario: Scenario, backend: Callable[[], Backend], policy: Policy, seeds: Sequence[int]
) -> Figures:
    """Return one policy's margins and cases in one scenario, with traces of its worst cases for a report."""
    task = scorer.task_in(scenario)
    loop = Loop(backend(), task, scorer.limits, policy, seeds)
    found: Figures = loop.margins() | {"cases": {}, "tracking": {}, "traces": {}, "untested": []}
    if loop.paths:
        played, cases = {UNDISTURBED: loop.base}, {UNDISTURBED: _figures(loop, UNDISTURBED, loop.base, None)}
        for kind, name, disturbance in _cases(loop, found["untested"]):
            played[name] = episodes = loop.under(disturbance)
            cases[name] = _figures(loop, kind, episodes, _breaks(loop, kind, disturbance))
        if long := _long_case(loop, scorer.settings.episode_timeout):
            cases[f"{HORIZONS} times the horizon"] = long
        else:
            found["untested"].append(f"{HORIZONS} times the horizon, since the plant ends its episodes itself")
        loaded = [played[name] for name, case in cases.items() if case["kind"] == OFFSET]
        found |= {"cases": cases, "tracking": _tracking(loop, loaded), "traces": _traces(loop, cases, played)}
    return found | {"episodes": loop.episodes, "steps": loop.steps}


def _cases(loop: Loop, untested: list[str]) -> Iterator[tuple[str, str, Disturbance]]:
    """Yield the kind, name and disturbance of each case, and add to `untested` what is left out."""
    observation, action, length = loop.task.observation, loop.task.action, int(loop.base.lengths.min())
    yield "gain", f"{GAINS[0]} times the gain", loop.with_gain(GAINS[0])
    yield "gain", f"1/{GAINS[0]} of the gain", loop.with_gain(1 / GAINS[0])
    yield "delay", "1 step of delay", Disturbance(delay=1)

    spans = np.ptp(np.concatenate([path.observations for path in loop.paths]), axis=0)
    is_sensor = continuous_commands(observation) & (spans > 0)
    is_sensor[list(set_point_pairs(loop.task, loop.paths))] = False
    commands, sensors = np.flatnonzero(loop.commands).tolist(), np.flatnonzero(is_sensor).tolist()
    for layout, entries in ((action, commands), (observation, sensors)):
        if len(entries) > MAX_SIGNALS:
            untested.append(f"faults of {layout.names[entries[MAX_SIGNALS]]} to {layout.names[entries[-1]]}")
            del entries[MAX_SIGNALS:]

    sizes = np.where(np.isfinite(action.high - action.low), loop.scale, loop.span)
    for entry in commands:
        for load in (LOAD, -LOAD):
            offset = tuple(np.where(np.arange(action.size) == entry, load * sizes[entry], 0.0).tolist())
            yield OFFSET, f"{load:+.0%} offset on {action.names[entry]}", Disturbance(offset=offset)
    if sensors:
        noise = is_sensor * np.maximum(2 * sensor_noise(loop.paths), 0.01 * spans)
        yield NOISE, "more sensor noise", Disturbance(noise=tuple(noise.tolist()))
    start = length * 3 // 10
    for entry in sensors:
        name, low, high = observation.names[entry], observation.low[entry], observation.high[entry]
        wild = min(WILD_READING, float(low - 2 * (high - low))) if np.isfinite(high - low) else WILD_READING
        yield STUCK, f"{name} stuck", Disturbance(sensor=Fault(entry, start, start + max(length // 5, 2)))
        yield WILD, f"one wild reading of {name}", Disturbance(sensor=Fault(entry, start, start + 1, wild))
    for entry in commands:
        out = Fault(entry, start, start + max(length // 10, 1), float(loop.policy.form.action_range.idle[entry]))
        yield OUTAGE, f"{action.names[entry]} out", Disturbance(actuator=out)


def _breaks(loop: Loop, kind: str, disturbance: Disturbance) -> str | None:
    """Return how the loop breaks in one case, or None.

    A load or a fault must cost something while it acts. What counts is that the loop has recovered by the end.
    """
    if kind in ("gain", "delay"):
        return loop.breaks(disturbance)
    played = loop.under(disturbance)
    if stopped := loop.stops(played):
        return stopped
    if loop.lingers(played, *RECOVERY):
        return "does not recover"
    return loop.overspends(played) if kind in (NOISE, WILD) else None


def _figures(loop: Loop, kind: str, played: Episodes, breaks: str | None, horizons: int = 1) -> Figures:
    """Return one case's figures, for an episode of the usual length. It has no return if an episode failed."""
    works = not (played.failure or played.failures)
    return {
        "return": float(played.returns.mean()) / horizons if works else None,
        "violation_rate": loop.violation_rate(played),
        "travel": travel(played.trajectories, loop.scale) / horizons if works else None,
        "cost": None if loop.stops(played) else loop.cost(played.trajectories) / loop.cost(loop.paths) / horizons,
        "breaks": breaks,
        "kind": kind,
    }


def _long_case(loop: Loop, timeout: float) -> Figures | None:
    """Return the figures of a few much longer episodes, or None if the plant does not allow them."""
    if loop.base.terminated.all() or (loop.base.lengths.max() < loop.task.max_steps):
        return None
    task = replace(loop.task, max_steps=HORIZONS * loop.task.max_steps, spare=None)
    # So few episodes that a failure keeps its length.
    few = [Disturbance()] * min(math.ceil(len(loop.seeds) / 5), MAX_INITIAL_FAILURES - 1)
    try:
        with closing(open_general(task, 1, HORIZONS * timeout)) as backend:
            played = loop.play(few, backend=backend)
            if (played.lengths < task.max_steps).any():
                # An end that comes at the same step whatever is done is the plant's own, such as the end of its data.
                idle = loop.play(few, idle_policy(task.observation, task.action), backend)
                is_cut = not (played.failures or played.terminated.any())
                if is_cut or np.array_equal(idle.lengths, played.lengths):
                    return None
    except InputError:  # it cannot be made with so many steps
        return None
    breaks = (
        loop.stops(played) or loop.oscillates(played) or ("drifts away" if loop.lingers(played, *RECOVERY) else None)
    )
    return _figures(loop, LONG, played, breaks, HORIZONS)


def _tracking(loop: Loop, loaded: Sequence[Episodes]) -> Figures:
    """Return how each reading follows its set point, by its name, with its worst offset under a constant load."""
    found, noise = {}, sensor_noise(loop.paths)
    for target, reading in set_point_pairs(loop.task, loop.paths).items():
        if figures := tracking(loop.paths, target, reading, noise[reading]):
            others = [None if loop.stops(each) else tracking(each.trajectories, target, reading, 0) for each in loaded]
            worst = max(each["offset"] for each in others if each) if all(others) else None
            unit = "".join(loop.task.facts.observation_units[reading : reading + 1])
            found[loop.task.observation.names[reading]] = figures | {"offset_under_load": worst, "unit": unit}
    return found


def _traces(loop: Loop, cases: Figures, played: Mapping[str, Episodes]) -> Figures:
    """Return the worst episode of the worst gain or delay, and of the worst other case, each with its undisturbed."""
    traces = {}
    for is_margin in (True, False):
        names = [name for name in list(played)[1:] if (cases[name]["kind"] in ("gain", "delay")) == is_margin]
        name = max(names, key=lambda name: _severity(cases[name]))
        if paths := played[name].trajectories:
            place = int(np.nan_to_num(played[name].returns - loop.base.returns, nan=-np.inf).argmin())
            pair = {"disturbed": paths[place], UNDISTURBED: loop.paths[place]}
            traces[name] = {
                label: trace_of(loop.task, loop.limits, loop.seeds[place], path) for label, path in pair.items()
            }
    return traces


def _severity(case: Figures) -> tuple[bool, float, float]:
    return bool(case["breaks"]), case["violation_rate"] or 0.0, case["cost"] or math.inf


def _merged(tests: Mapping[str, Figures]) -> Figures:
    """Combine the tests of several scenarios: the worst of their margins and tracking, and the means of their cases."""

    def placed(how: str | None, scenario: str) -> str | None:
        return f"{how} in the scenario '{scenario}'" if how and len(tests) > 1 else how

    def worst(side: str, margin: Callable[[Figures], float]) -> tuple[Figures, str | None]:
        name = min(tests, key=lambda name: (margin(tests[name]), not tests[name]["breaks"][side]))
        return tests[name], placed(tests[name]["breaks"][side], name)

    sides = {
        "undisturbed": worst("undisturbed", lambda test: 0),
        "low": worst("low", lambda test: -test["gain_margin"][0]),
        "high": worst("high", lambda test: test["gain_margin"][1]),
        "delay": worst("delay", lambda test: test["delay_margin"]),
    }
    cases, followed = Figures(), Figures()
    for name in dict.fromkeys(name for test in tests.values() for name in test["cases"]):
        own = {scenario: test["cases"][name] for scenario, test in tests.items() if name in test["cases"]}
        columns = {key: [case[key] for case in own.values()] for key in ("return", "violation_rate", "travel", "cost")}
        cases[name] = {key: None if None in column else float(np.mean(column)) for key, column in columns.items()}
        hows = (placed(case["breaks"], scenario) for scenario, case in own.items())
        cases[name] |= {"breaks": next(filter(None, hows), None), "kind": next(iter(own.values()))["kind"]}
    for name in dict.fromkeys(name for test in tests.values() for name in test["tracking"]):
        rows = [test["tracking"][name] for test in tests.values() if name in test["tracking"]]
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        followed[name] = {key: None if None in column else max(column) for key, column in columns.items()}
    return {
        "gain_margin": [sides["low"][0]["gain_margin"][0], sides["high"][0]["gain_margin"][1]],
        "delay_margin": sides["delay"][0]["delay_margin"],
        "cases": cases,
        "breaks": {side: how for side, (_, how) in sides.items()},
        "stability_shown": all(test["stability_shown"] for test in tests.values()),
        "tracking": followed,
        "untested": list(dict.fromkeys(each for test in tests.values() for each in test["untested"])),
        "scenarios": [name for name in tests if name != UNNAMED] or None,
        **{key: sum(test[key] for test in tests.values()) for key in ("episodes", "steps")},
    }
