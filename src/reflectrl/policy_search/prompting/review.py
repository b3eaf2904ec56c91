"""What `auto` tells a model about the task and about a candidate, for numbers and for programs alike."""

from collections.abc import Generator

import numpy as np

from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.objective import standard_error
from reflectrl.policy_search.core.proposer import Batch, Context
from reflectrl.policy_search.core.seeds import Stream
from reflectrl.policy_search.prompting.traces import describe_trace
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.loading import DEFAULT_MAX_STEPS

EVIDENCE = "evidence"  # the proposer to which the episodes that a model is shown are charged
EVIDENCE_EPISODES = 3
KNOWN_ENOUGH = 5  # episodes, among which a typical one and the worst can be picked and played again
AUTHORS = {"search": "you", "critic": "you", "start": "the user"}


def task_facts(context: Context) -> list[str]:
    """Sentences on what the task's own description leaves out."""
    task, standing, names = context.task, context.standing, context.scenarios
    if standing.time_limit or task.max_steps != DEFAULT_MAX_STEPS:
        facts = [f"An episode lasts at most {standing.time_limit or task.max_steps} steps."]
    else:  # the cap may be only ours
        facts = [f"The longest episode so far had {standing.longest} steps."] if standing.longest else []
    if task.facts.step_seconds:
        facts.append(f"A step is {task.facts.step_seconds:g} s.")
    sides = (task.observation.names, task.facts.observation_units), (task.action.names, task.facts.action_units)
    if units := [f"{name} in {unit}" for side in sides for name, unit in zip(*side, strict=False) if unit]:
        facts.append(f"Units: {', '.join(units)}.")
    if len(names) > 1:
        counted = "its mean return in the worst of them" if context.objective.worst else "its mean return over all"
        facts.append(f"There are {len(names)} variants of the plant ({', '.join(names)}). A score is {counted}.")
    return facts


def author(candidate: Candidate) -> str:
    """Nothing is called the model's that it did not write."""
    if candidate.proposer in AUTHORS:
        return f"written by {AUTHORS[candidate.proposer]}"
    origin = next((each for each in candidate.lineage() if each.proposer in AUTHORS), None)
    return f"made by an optimiser from one {author(origin)}" if origin else "found by an optimiser"


def describe_score(candidate: Candidate, context: Context) -> str:
    """The mean with its standard error and count, how its episodes ended, and its gap to the incumbent."""
    if not candidate.has_score:
        return f"failed: {candidate.failure}" if candidate.failure else "not played again"
    objective, incumbent, outcomes = context.objective, context.standing.incumbent, candidate.outcomes.values()
    returns, episodes = objective.returns(candidate), sum(len(each.returns) for each in outcomes)
    error = f" +- {standard_error(returns):.2g}" if len(returns) > 1 else ""
    parts = [f"{returns.mean():.5g}{error} in {episodes} episode{'s' * (episodes > 1)}"]
    if len(context.scenarios) > 1:
        means = np.mean([each.returns for each in outcomes], axis=0)
        parts.append(", ".join(f"{name} {mean:.5g}" for name, mean in zip(context.scenarios, means, strict=True)))
    if ended := sum(each.terminated for each in outcomes):
        parts.append(f"the environment terminated {ended}, and the mean length was {candidate.steps / episodes:.0f}")
    if failed := sum(each.failed for each in outcomes):
        parts.append(f"the simulator failed in {failed} ({candidate.fault})")
    if context.limits:
        parts.append(f"broke a limit on {sum(each.violation > 0 for each in outcomes)} of {len(outcomes)} seeds")
    if candidate is incumbent:
        parts.append("the best so far")
    elif incumbent and incumbent.has_score and (seeds := [*candidate.outcomes.keys() & incumbent.outcomes.keys()]):
        gaps = objective.returns(candidate, sorted(seeds)) - objective.returns(incumbent, sorted(seeds))
        error = f" +- {standard_error(gaps):.2g}" if len(seeds) > 1 else ""
        parts.append(f"{gaps.mean():+.3g}{error} against the best so far, on {len(seeds)} of the same seeds")
    return "; ".join(parts)


def has_failures(candidate: Candidate) -> bool:
    """Whether some episodes broke a limit or the simulator, or ended early and badly."""
    outcomes = list(candidate.outcomes.values())
    worst = min(outcomes, key=lambda each: sum(each.returns))
    return bool(worst.terminated) or any(each.violation or each.failed for each in outcomes)


def watch(
    subject: Candidate, context: Context, tokens: int, most: int = EVIDENCE_EPISODES
) -> Generator[Batch, None, Candidate]:
    """A copy of the candidate whose digest shows a typical episode and, where that differs, the worst."""
    objective, known = context.objective, [seed for seed, each in subject.outcomes.items() if not each.failed]
    if len(known) >= KNOWN_ENOUGH:
        known.sort(key=lambda seed: objective.key(subject, [seed]))
        seeds = [known[0], known[len(known) // 2]][-most:]
    else:
        seeds = context.seeds.fresh(most, Stream.EVIDENCE)
    watched = Candidate(subject.policy, EVIDENCE)
    seeds = seeds[: context.standing.remaining]
    yield Batch([watched], seeds, lambda episodes: _describe_episodes(episodes, context, tokens))
    return watched


def describe_breach(episodes: Episodes, context: Context, tokens: int) -> str:
    """The episode that broke the limits most, if any did."""
    violations = _violations(episodes, context) if context.limits else []
    if not any(violations):
        return ""
    return describe_trace(
        "Violating", episodes.trajectories[int(np.argmax(violations))], context.task, context.limits, tokens
    )


def _violations(episodes: Episodes, context: Context) -> list[float]:
    return [context.limits.measure(path.observations, path.actions, path.info)[0] for path in episodes.trajectories]


def _describe_episodes(episodes: Episodes, context: Context, tokens: int) -> str:
    limits, paths, returns = context.limits, episodes.trajectories, episodes.returns
    if not paths:
        return ""
    violations = _violations(episodes, context)
    order = np.lexsort((returns, np.negative(violations)))
    worst, median = order[0], order[len(order) // 2]
    shown = {"Median" if len(paths) > 1 else "One": median}
    is_alike = paths[worst].terminated == paths[median].terminated and np.isclose(returns[worst], returns[median], 0.1)
    if worst != median and (violations[worst] or not is_alike):
        shown["Worst"] = worst
    room = tokens // len(shown)
    return "\n\n".join(
        describe_trace(label, paths[place], context.task, limits, room) for label, place in shown.items()
    )
