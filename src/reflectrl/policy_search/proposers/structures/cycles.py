"""Clocks among the observations, and periods in any series."""

from collections.abc import Sequence

import numpy as np

from reflectrl.policy_search.proposers.structures.signals import Cycle
from reflectrl.rollouts.episodes import Trajectory

LEAST_SHARE = 0.3  # of a series' variance that a sine must explain
LEAST_TURNS, LEAST_PERIOD = 1.8, 4


def clock(episodes: Sequence[Trajectory], index: int) -> tuple[float, Cycle | None] | None:
    """If the observation moves by the same tick at nearly every step: that tick, and its cycle if it wraps round."""
    changes = np.concatenate([np.diff(each.observations[:, index]) for each in episodes])
    tick = np.median(changes)
    is_tick = abs(changes - tick) <= 0.01 * abs(tick)
    if not tick or is_tick.mean() < 0.7:
        return None
    wraps = changes[~is_tick & (changes * tick < 0)]
    if not len(wraps):
        return (float(tick), None) if is_tick.mean() > 0.95 else None
    period = abs(np.median(wraps) - tick)
    return (float(tick), Cycle(index, float(f"{period:.5g}"))) if np.ptp(wraps) <= 0.02 * period else None


def find_period(series: Sequence[np.ndarray]) -> float | None:
    """The period in steps of a sine that explains much of each series beyond its trend, whatever its phase in each."""
    longest = max(map(len, series))
    if longest < 2 * LEAST_TURNS * LEAST_PERIOD:
        return None
    values = np.column_stack([each for each in series if len(each) == longest])
    steps = np.arange(longest)
    trend = np.linalg.qr(np.vander(steps / longest, 3))[0]
    values = values - trend @ (trend.T @ values)
    periods = 1 / np.linspace(LEAST_TURNS / longest, 1 / LEAST_PERIOD, 6 * longest)
    angles = 2 * np.pi * steps / periods[:, None]
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=2)
    waves = np.linalg.qr(waves - trend @ (trend.T @ waves))[0]
    shares = ((waves.transpose(0, 2, 1) @ values) ** 2).sum(axis=(1, 2)) / ((values**2).sum() + 1e-300)
    best = int(np.argmax(shares))
    if best == 0 or shares[best] < LEAST_SHARE:  # the slowest sine wins on any drift
        return None
    period = float(periods[best])
    return float(round(period)) if abs(period - round(period)) < 0.1 * period**2 / longest else round(period, 2)
