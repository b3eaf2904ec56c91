"""How much each constant matters: the change in return when it alone is moved, replayed for the report."""

import time
from collections.abc import Sequence

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policy_search.signoff.bench import Bench
from reflectrl.rollouts.episodes import Backend, Episodes
from reflectrl.runs.blocks import Block, Chart, Paragraph, Series
from reflectrl.tasks.limits import Limits

STEP = 0.2  # of a constant's value
MAX_CONSTANTS, MAX_SEEDS = 24, 20
SECONDS = 20  # that a report may spend on this
DIRECTIONS = {f"{STEP:.0%} smaller": -1, f"{STEP:.0%} larger": 1}


def sensitivity(bench: Bench, policy: Policy, seeds: Sequence[int]) -> list[Block]:
    moved = _moved(policy)
    if not moved:
        return []
    policies, changes, breaking, fewest = [policy, *moved.values()], [], set(), MAX_SEEDS
    for scenario in bench.variants:
        with bench.opened(scenario) as backend:
            count = _affordable(backend(), policy, seeds[0], SECONDS / len(bench.variants) / len(policies))
            if not count:
                return [Paragraph("The simulator is too slow to measure each constant's sensitivity for this page.")]
            base, *others = backend().evaluate(policies, seeds[:count], bool(bench.limits))
        fewest = min(fewest, count, len(seeds))
        changes.append([_change(base, other) for other in others])
        usual = _violating(bench.limits, base)
        breaking |= {key for key, other in zip(moved, others, strict=True) if _violating(bench.limits, other) > usual}
    change = dict(zip(moved, np.mean(changes, axis=0).tolist(), strict=True))
    names = list(dict.fromkeys(name for name, _ in moved))
    series = [Series(way, names, [change.get((name, way), np.nan) for name in names], "bars") for way in DIRECTIONS]
    words = f"Each constant is moved alone, within its range, on {fewest} seeds. A whole number moves by at least 1."
    for label, keys in (
        ("Breaks a limit more often", breaking),
        ("Fails", {key for key in moved if np.isnan(change[key])}),
    ):
        words += f" {label}: {', '.join(' '.join(key) for key in moved if key in keys)}." if keys else ""
    return [Chart("Sensitivity", "", "change in mean return", series), Paragraph(words)]


def _moved(policy: Policy) -> dict[tuple[str, str], Policy]:
    """By the constant's name and the direction."""
    form, moved = policy.form, {}
    if form.choices is not None or form.size > MAX_CONSTANTS:
        return {}
    for place, value in enumerate(policy.params.tolist()):
        for way, sign in DIRECTIONS.items():
            name, new = form.describe_change(place, value, value).rpartition(":")[0], value * (1 + sign * STEP)
            if isinstance(form, ProgramForm):
                constant = form.constants[place]
                if constant.integer:
                    new = value + sign * np.copysign(max(1, round(STEP * abs(value))), value)
                new = np.clip(new, constant.low, constant.high)
            if new != value:
                moved[name, way] = Policy(form, np.where(np.arange(form.size) == place, new, policy.params))
    return moved


def _affordable(backend: Backend, policy: Policy, seed: int, seconds: float) -> int:
    """How many episodes fit in the time. The first is not counted, since it pays for the start."""
    backend.evaluate([policy], [seed])
    started = time.perf_counter()
    backend.evaluate([policy], [seed])
    return int(min(MAX_SEEDS, seconds / (time.perf_counter() - started + 1e-9)))


def _change(base: Episodes, other: Episodes) -> float:
    """A failed episode earns the worst return seen."""
    if base.failure or other.failure or np.isnan(returns := np.array([base.returns, other.returns])).all():
        return np.nan
    before, after = np.nan_to_num(returns, nan=np.nanmin(returns)).mean(axis=1)
    return float(after - before)


def _violating(limits: Limits, episodes: Episodes) -> int:
    paths = episodes.without_failures().trajectories
    broken = sum(limits.measure(path.observations, path.actions, path.info)[0] > 0 for path in paths)
    return broken + len(episodes.failures)
