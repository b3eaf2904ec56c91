"""The text about a policy's episodes that R2PO's critic and ProPS+ are shown, cut to a budget of tokens."""

from typing import Any

import numpy as np

from reflectrl.models.chat import estimate_tokens
from reflectrl.policy_search.settings import EvidenceMode
from reflectrl.rollouts.episodes import Episodes, Trajectory
from reflectrl.tasks.task import Task

THREE_TRAJ_EDGE = 25  # the steps that the `three-traj` ablation shows at each end of an episode
COMPACT_STEPS = 60  # the most steps that are shown without `--evidence full`


def nearest_index(returns: Any, centre: float) -> int:
    """Return the index of the return that is nearest `centre`, the first on a tie."""
    distances = np.abs(np.asarray(returns) - centre)
    # The tolerance makes the two middle returns tie, which rounding would otherwise decide.
    return int(np.argmax(distances <= distances.min() * (1 + 1e-9)))


def median_index(returns: Any) -> int:
    """Return the index of the return that is nearest the median."""
    return nearest_index(returns, float(np.median(returns)))


def count_successes(returns: Any, optimum: float) -> int:
    """Return how many returns reach the optimum, to within a thousandth."""
    return int(np.sum(np.asarray(returns) >= optimum - max(1e-6, 1e-3 * max(1.0, abs(optimum)))))


def derive_tau(optimum: float | None, worst: float, best: float) -> float | None:
    """Return a default for R2PO's threshold tau_c, above which the critic should change little.

    It lies 95% of the way from the worst return seen to the optimum, or to the best return seen if the optimum is
    unknown. It is None if there is no such range.
    """
    top = best if optimum is None else optimum
    return top - 0.05 * (top - worst) if top > worst else None


def shown_steps(length: int, room: int) -> list[int]:
    """Return up to `room` steps of an episode: half from its end, a sixth from its start, the rest evenly between."""
    if length <= room:
        return list(range(length))
    tail, head = (room + 1) // 2, room // 6
    between = np.linspace(head - 1, length - tail, room - tail - head + 2)[1:-1].round().astype(int)
    return sorted({*range(head), *between.tolist(), *range(length - tail, length)})


def describe_episodes(episodes: Episodes, task: Task, mode: EvidenceMode, tokens: int, full: bool = False) -> str:
    """Return the critic's evidence: the episodes that `mode` selects and, in R2PO's own mode, statistics of all."""
    returns = episodes.returns
    if mode == "median":
        chosen = {"Median": median_index(returns)}
    elif mode == "three":
        chosen = {"Worst": int(returns.argmin()), "Median": median_index(returns), "Best": int(returns.argmax())}
    else:
        chosen = {"Representative": nearest_index(returns, returns.mean())}
    parts = [_statistics(episodes, task.facts.optimum)] if mode == "median" or not episodes.trajectories else []
    if episodes.trajectories:
        room = (tokens - sum(map(estimate_tokens, parts))) // len(chosen)
        parts += [
            describe_episode(label, episodes.trajectories[index], task, room, full, edges_only=mode == "three")
            for label, index in chosen.items()
        ]
    return "\n\n".join(parts)


def describe_path(trajectory: Trajectory, task: Task, steps: int = 12) -> str:
    """Return a table policy's episode on one line, for ProPS+'s history."""
    states = task.observation.index(trajectory.observations)
    moves = [
        f"{states[step]}:{_numbers(trajectory.actions[step])}:{trajectory.rewards[step]:.3g}"
        for step in shown_steps(len(trajectory.rewards), steps)
    ]
    sample = f"{len(moves)} of {len(trajectory.rewards)} steps"
    return f"  first episode, {sample} as state:action:reward: {' '.join(moves)}, then state {states[-1]}"


def _statistics(episodes: Episodes, optimum: float | None) -> str:
    returns, lengths = episodes.returns, episodes.lengths
    lines = [
        f"Return over {len(returns)} episodes: mean {returns.mean():.5g}, min {returns.min():.5g}, "
        f"max {returns.max():.5g}.",
        f"Length: mean {lengths.mean():.4g}, min {lengths.min()}, max {lengths.max()}.",
    ]
    if optimum is not None:
        successes = count_successes(returns, optimum)
        lines.append(f"Reached {optimum:g}: {successes} episodes. Fell short: {len(returns) - successes}.")
    return "\n".join(lines)


def describe_episode(label: str, trajectory: Trajectory, task: Task, tokens: int, full: bool, edges_only: bool) -> str:
    """Return one episode as a labelled table, with steps left out to fit `tokens`. The last step is always shown."""
    length = len(trajectory.rewards)
    columns = f"step: {', '.join(task.observation.names)} | action | {'next observation' if full else 'reward'}"
    cause = "the environment terminated it" if trajectory.terminated else "it hit the time limit"
    ending = f"After {length} steps {cause}, at: {_numbers(trajectory.observations[-1])}"

    def row(step: int) -> str:
        outcome = trajectory.observations[step + 1] if full else trajectory.rewards[step : step + 1]
        cells = map(_numbers, (trajectory.observations[step], trajectory.actions[step], outcome))
        return f"{step}: {' | '.join(cells)}"

    def text(room: int) -> str:
        steps = shown_steps(length, room)
        if edges_only and length > room:
            steps = [*range(room // 2), *range(length - (room + 1) // 2, length)]
        sample = f", {len(steps)} of its steps" if len(steps) < length else ""
        title = f"{label} episode (return {trajectory.rewards.sum():.5g}{sample})"
        return "\n".join([title, columns, *map(row, steps), ending])

    room = min(length, 2 * THREE_TRAJ_EDGE if edges_only else length if full else COMPACT_STEPS)
    room = max(
        1, min(room, (tokens - estimate_tokens(columns + ending) - 20) // (estimate_tokens(row(length - 1)) + 1))
    )
    while (excess := estimate_tokens(shown := text(room)) / max(tokens, 1)) > 1 and room > 1:
        room = max(1, min(room - 1, int(room / excess)))
    return shown


def _numbers(values: np.ndarray) -> str:
    return ", ".join(
        [f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e6 else f"{value:.3g}" for value in values.tolist()]
    )
