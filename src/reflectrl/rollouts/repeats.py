"""Whether one seed gives one episode, on one instance of the environment and on the next, and if not, why not."""

from contextlib import suppress

import numpy as np

from reflectrl.rollouts.workers.call import Episode
from reflectrl.rollouts.workers.pool import Doubt, Workers
from reflectrl.rollouts.workers.worker import Worker
from reflectrl.tasks.simulator.stepping import Fault, Outcome


def try_episode(worker: Worker, episode: Episode, max_steps: int) -> Outcome:
    """Recorded. After a failure the instance is replaced, and a process that died gets a second chance."""
    outcome = worker.play(episode, max_steps, record=True)
    if outcome.culprit == "crash":
        outcome = worker.play(episode, max_steps, record=True)
    if outcome.failure:
        worker.close()
    return outcome


def doubt(general: Workers, episodes: list[Episode], max_steps: int, first: Outcome) -> Doubt | None:
    """Why the task does not repeat itself, if it does not.

    `first` is what the first of `episodes` has just come to. The others help to tell two instances apart.
    """
    task, worker = general.task, general.first
    again = try_episode(worker, episodes[0], max_steps)
    is_steady = is_same(first, again) or again.failure is not None
    if not is_steady and (wrapper := _unsteady_wrapper(worker, episodes[0].seed, first)):
        return Doubt(
            f"The wrapper {wrapper} of {task.name} carries state from one episode to the next, so a policy earns "
            "something else on a fresh instance than in the search. Remove the wrapper, since the search scales "
            "observations and rewards by itself, or give it fixed statistics."
        )
    is_alike = is_steady
    if not (task.is_live or (task.is_trusted and is_steady)):
        ours = [first, *(try_episode(worker, episode, max_steps) for episode in episodes[1:] if is_steady)]
        general.close()
        theirs = [try_episode(worker, episode, max_steps) for episode in episodes[: len(ours)]]
        is_alike = all(is_same(a, b) or a.failure or b.failure for a, b in zip(ours, theirs, strict=True))
    if is_steady and is_alike:
        return None
    if is_steady:
        return Doubt(
            f"Two instances of {task.name} differ: they gave different episodes from one seed, so a policy found on "
            "one may fail on the next. Draw what varies in reset(), from self.np_random, or fix it in the factory.",
            instances_differ=True,
        )
    remedy = "Call super().reset(seed=seed), and draw only from self.np_random."
    if is_alike:
        remedy = "It carries state from one episode to the next: clear all of it in reset()."
    return Doubt(f"{task.name} gave two different episodes from one seed, so runs will not repeat. {remedy}")


def is_same(a: Outcome, b: Outcome) -> bool:
    """But for the last bits, in which a solver with several threads may differ."""
    if a.length != b.length or not (a.tape and b.tape):
        return False
    return all(np.allclose(x, y, rtol=1e-9, atol=1e-12) for x, y in zip(a.tape[:3], b.tape[:3], strict=True))


def _unsteady_wrapper(worker: Worker, seed: int, outcome: Outcome) -> str | None:
    with suppress(Fault):
        name: str | None = worker.opened().call("unsteady_wrapper", actions=outcome.tape[1], seed=seed)
        return name
    worker.close()
    return None
